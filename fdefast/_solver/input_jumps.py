"""An input with jumps, as each kind of method needs it."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._arguments import can_branch_on
from .._kernels.scheme import Steps, on_device
from .._torch_internals import outside_torch_func
from .inputs import Jumps, side_by_side
from .interpolation import Interpolation, at_places
from .problem import Problem
from .times import Times, rounding_of

# For collocation a jump is a ramp that ends at its time. f is never evaluated in it, or within the
# margin round it. Both are in roundings of that time.
_RAMP, _MARGIN = 4, 2
_ON_GRID = 1e-3  # of a step: an explicit method takes a time this near to a point to be at it


class Ramps(NamedTuple):
    """One for each jump."""

    starts: Times  # from the first time
    ends: Times
    before: Times  # the latest time at which f may be evaluated on the left
    after: Times  # and the earliest on the right
    rows: np.ndarray  # -1 where it holds for all


def ramps_of(problem: Problem, offsets: Times, is_adaptive: bool) -> Ramps:
    """Where the input jumps, or would if a sample that needs a gradient changed.

    Fixed steps get every jump that could be, so that they do not depend on the samples.
    """
    assert problem.jumps and problem.samples is not None
    at, t0 = problem.jumps.at, problem.times.item(0)
    if is_adaptive and not (problem.samples.requires_grad and torch.is_grad_enabled()):
        at = at & (problem.samples != problem.jumps.before).any(2).cpu().numpy()
    if len(offsets) == 1:
        at = np.logical_or.reduce(at, keepdims=True)
    rows, places = np.nonzero(at & (offsets > 0))
    ends = offsets[rows, places]
    unit = rounding_of(t0 + ends, t0)
    before, after = t0 + ends - (_RAMP + _MARGIN) * unit, t0 + ends + _MARGIN * unit
    return Ramps(ends - _RAMP * unit, ends, before, after, rows - (len(offsets) == 1))


def onto_grid(problem: Problem, steps: Steps, share: float = 0.0) -> Times:
    """The times from the start. Those within their rounding, or that share of a step, of a point
    of the grid are moved onto it."""
    offsets, end = problem.times - steps.t0, steps.t0 + steps.h * steps.count
    rounding = min(4 * problem.time_eps * max(abs(steps.t0), abs(end)), steps.h / 4)
    points = steps.h * np.rint(offsets / steps.h)
    is_near = abs(offsets - points) <= max(rounding, share * steps.h)
    return np.where(is_near, points, offsets)


def inputs_from(problem: Problem, offsets: Times, wanted: Times) -> Tensor:
    """The input from each wanted time on. `offsets` stand for the problem's times."""
    samples, jumps = problem.samples, problem.jumps
    assert samples is not None
    with outside_torch_func():
        known, new = torch.from_numpy(offsets), torch.from_numpy(wanted[None])
        interpolation = Interpolation.between(known, new, samples.dtype, known.device)
        before, after, share = (x.numpy() for x in interpolation)
    low, high = at_places(samples, before), at_places(jumps.before if jumps else samples, after)
    return torch.lerp(low, high, _like(share, samples))


def _like(values: np.ndarray, samples: Tensor) -> Tensor:
    """(rows, times) numbers as one more input."""
    values = values.astype(np.float64 if samples.dtype is torch.float64 else np.float32)
    return on_device(values.ravel(), samples.device).view(*values.shape, 1)


def held_on_grid(problem: Problem, steps: Steps) -> Tensor:
    """The input from each point of the grid on, which is all that the rectangle rule needs."""
    offsets = onto_grid(problem, steps, _ON_GRID)
    return inputs_from(problem, offsets, steps.h * np.arange(steps.count + 1.0)).contiguous()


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
