"""An input with jumps, as the explicit fixed-step methods take it."""

import numpy as np
import torch
from torch import Tensor

from .._arguments import can_branch_on
from .._kernels.scheme import Steps, on_device
from .._switches import locate
from .grid import onto_grid
from .inputs import Jumps, side_by_side
from .interpolation import at_places
from .problem import Problem

_ON_GRID = 1e-3  # of a step: an explicit method takes a time this near to a point to be at it


def _like(values: np.ndarray, samples: Tensor) -> Tensor:
    """(rows, times) numbers as one more input."""
    values = values.astype(np.float64 if samples.dtype is torch.float64 else np.float32)
    return on_device(values.ravel(), samples.device).view(*values.shape, 1)


def held_on_grid(problem: Problem, steps: Steps) -> Tensor:
    """The input from each point of the grid on, which is all that the rectangle rule needs."""
    samples, jumps = problem.samples, problem.jumps
    assert samples is not None and jumps
    knots = onto_grid(problem, steps, _ON_GRID)
    points, rows = steps.h * np.arange(steps.count + 1.0)[None], np.arange(len(knots))[:, None]
    with np.errstate(divide="ignore", invalid="ignore"):  # a short row's last time repeats
        first, _, _, share = locate(knots, points, rows)
    low, high = at_places(samples, first), at_places(jumps.before, first + 1)
    return torch.lerp(low, high, _like(np.nan_to_num(share), samples)).contiguous()


class BothSides:
    """For "pece", whose history holds one value of f for both sides of a point of the grid.

    At the point that ends a step with a jump, the corrector gets f with the old input. The history
    gets the mean of f with the old and with the new input, weighted so that its integral is right
    wherever the jump lies in the step. That keeps the order, at a distance from the jump, and f
    sees no input that never was. Its inputs are the new, the old, and the weight of the old.
    """

    def __init__(self, problem: Problem, jumps: Jumps, steps: Steps) -> None:
        self._problem, new = problem, held_on_grid(problem, steps)
        self._width = new.shape[2]
        rows, places = np.nonzero(jumps.at)
        own = rows % len(problem.times), places
        points = np.ceil(onto_grid(problem, steps, _ON_GRID)[own] / steps.h - _ON_GRID / 2)
        cells = rows, points.astype(np.int64).clip(max=steps.count)
        shape = len(jumps.at), steps.count + 1
        counts, weights, firsts = np.zeros(shape), np.zeros(shape), np.zeros(shape, np.int64)
        np.add.at(counts, cells, 1)
        counts[:, 0] = 0  # the start has one side
        np.add.at(weights, cells, 0.5 - (points - (problem.times[own] - steps.t0) / steps.h))
        np.maximum.at(firsts, cells, jumps.at.shape[1] - 1 - places)  # counted from the end
        old = at_places(jumps.before, jumps.at.shape[1] - 1 - firsts)
        old = torch.where(_like(counts, new) > 0, old, new)
        weight = _like(np.where(counts > 0, weights / counts.clip(1), 0), new)
        at_guesses, at_states = (
            side_by_side(x) for x in ([old, old, 0 * weight], [new, old, weight])
        )
        self.at_points = side_by_side([new, new, 0 * weight])
        both = torch.stack([at_guesses, at_states], 2)
        self.at_evaluations = both.flatten(1, 2)[:, 1:-1].contiguous()

    def problem(self, is_called: bool) -> Problem:
        """With an f that takes those inputs. One that is called need not always be called twice."""
        problem, f, width = self._problem, self._problem.f, self._width

        def weighted(t: Tensor, y: Tensor, u: Tensor) -> Tensor:
            new, old, weight = u[:, :width].clone(), u[:, width:-1].clone(), u[:, -1]
            if is_called and weight.is_cpu and can_branch_on(weight) and not weight.any():
                return problem.checked(f(t, y, new))
            values = problem.checked(f(t.clone(), y.clone(), new)), problem.checked(f(t, y, old))
            return torch.lerp(*values, weight.reshape(-1, *[1] * (y.ndim - 1)))

        return problem._replace(f=weighted)
