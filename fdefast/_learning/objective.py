"""The mean squared error of a model on data, its gradient, and the steps that it is solved with."""

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._kernels.scheme import Steps
from .._solver.errors import SolverError
from .._solver.fixed_step import STAGES, states_on_grid
from .._solver.problem import Problem, make_problem
from .._torch_internals import norm_of_each
from .arguments import Array
from .data import Data, even_spacing
from .model import STEP_OPTIONS, NeuralFDE
from .workers import Workers

_SUBSTEPS = (1, 2, 4, 8, 16, 32)  # of PECE between samples; the last only checks the one before
# The solver's error may be this share of the data's spread, or that share of the misfit.
_OF_SPREAD, _OF_MISFIT = 5e-3, 0.1


class Objective:
    """Holds this process's share of the trajectories. Its results are over everyone's."""

    def __init__(
        self, model: NeuralFDE, data: Data, dy0: Array | None, like: Tensor, workers: Workers
    ) -> None:
        self.model, self._workers = model, workers
        times, y, inputs = _from_origin(data)
        seen = ~np.isnan(y)
        self.counts: list[int] = seen.sum((0, 2)).tolist()  # of the values at each time
        self._count = sum(self.counts)
        self.spread = like.new_tensor(data.scale)
        self.landmarks = like.new_tensor([0, 0.5, 1]) * data.span + data.t0
        self.start = like.new_tensor(data.start).contiguous()
        self.start_is_open = torch.tensor(~seen[:, 0] & (data.y0 is None), device=like.device)

        self._rows = rows = slice(workers.rank, None, workers.size)
        shared = (times == times[0]).all()
        self._spacing = even_spacing(times[0]) if shared else None
        is_grid = False
        if self._spacing:
            grid = data.t0 + self._spacing * np.arange(times.shape[1])
            # Times that were float32 are the grid but for rounding, and need no interpolation.
            is_grid = np.abs(grid - times[0]).max() < 1e-3 * self._spacing
            times = grid[None] if is_grid else times
        self._t = torch.tensor(times[0] if shared else times[rows], device="cpu")
        self._y = like.new_tensor(np.nan_to_num(y[rows]))
        self._seen = None if seen.all() else like.new_tensor(seen[rows])
        self._inputs = None if inputs is None else like.new_tensor(inputs[rows])
        self._dy0 = None if dy0 is None else like.new_tensor(dy0[rows])

        named = any(model.options.get(name) is not None for name in STEP_OPTIONS)
        self._chooses_steps = bool(self._spacing) and not named and isinstance(model.order, Tensor)
        self._steps: dict[str, Any] = {}
        self.solver = "the model's own options" if named else "adaptive"
        is_bare = type(model) is NeuralFDE and not model.options and like.itemsize >= 4
        self._is_plain = is_grid and is_bare and inputs is None and workers.size == 1
        self._problem: Problem | None = None

    def attempt(self, learnt: Sequence[Tensor], only_at: int | None = None) -> float:
        """Sets the gradients and returns the loss, over all samples or those of one time."""
        for tensor in learnt:
            tensor.grad = None
        failure = SolverError("the loss or its gradient is not finite")
        try:
            loss = self._backward(only_at)
        except SolverError as error:  # the other processes must hear of it before anyone raises
            failure, loss = error, self._y.new_full((), math.nan)
        except ValueError:  # which is how solve refuses an order or a start of NaN
            if _all_finite(learnt):
                raise
            loss = self._y.new_full((), math.nan)
        loss = self._workers.total(loss, learnt)
        if not _all_finite([loss, *[tensor.grad for tensor in learnt if tensor.grad is not None]]):
            raise failure
        return loss.item()

    def _backward(self, only_at: int | None) -> Tensor:
        """This process's part of the loss. Its slope is by hand, as autograd's is slow."""
        if only_at is None:
            self._problem = None  # the order may take a step now
            solution, count = self._solution(self._steps), self._count
            error = self._misfit(solution.detach())
            slope = error * (2 / count)
        else:
            solution, count = self._states_until(only_at), self.counts[only_at]
            error = self._misfit(solution.detach()[:, -1], only_at)
            slope = torch.zeros_like(solution)
            torch.mul(error, 2 / count, out=slope[:, -1])
        if solution.requires_grad:
            solution.backward(slope)
        error = error.flatten()
        return error.dot(error) / count

    def _misfit(self, solution: Tensor, at: int | slice = slice(None)) -> Tensor:
        error = solution - self._y[:, at]
        return error if self._seen is None else error * self._seen[:, at]

    def _solution(self, steps: dict[str, Any], times: int | None = None) -> Tensor:
        if not len(self._y):  # there are more processes than trajectories
            return self._y
        inputs = None if self._inputs is None else self._inputs[:, :times]
        start = self.start if self._workers.size == 1 else self.start[self._rows]
        return self.model(self._t[..., :times], start, inputs, self._dy0, **steps)

    def _states_until(self, index: int) -> Tensor:
        """States that end at a sample.

        Pre-training asks this for every sample. Checking solve's arguments each time would be a
        fifth of the work, so where only the number of steps changes they are checked once an epoch.
        """
        if not (self._is_plain and self._spacing and self._steps):
            return self._solution(self._steps, index + 1)
        if self._problem is None:
            f, alpha = self.model.f, self.model.alpha
            self._problem = make_problem(f, self._t, self.start, alpha, None, self._dy0, None)
        h = self._steps["h"]
        count = index * round(self._spacing / h)
        steps = Steps(self._problem.times.item(0), h, count, STAGES["pece"])
        return states_on_grid(self._problem, steps, native=None, progress=False)

    def choose_steps(self) -> bool:
        """Takes the longest PECE step that halving confirms. Returns whether that is a change."""
        if not (self._chooses_steps and self._spacing):
            return False
        before, self._steps, self.solver = self._steps, {}, "adaptive"
        with torch.no_grad(), _evaluating(self.model):
            spacing = self._spacing
            solutions = (self._pece(spacing / substeps) for substeps in _SUBSTEPS)
            for substeps, pair in zip(_SUBSTEPS, itertools.pairwise(solutions), strict=False):
                if self._agree(*pair):
                    self._steps = {"method": "pece", "h": spacing / substeps}
                    where = f"with {substeps} steps a sample" if substeps > 1 else "on the grid"
                    self.solver = f"pece {where}"
                    break
        return self._steps != before

    def _pece(self, h: float) -> Tensor:
        try:
            return self._solution({"method": "pece", "h": h})
        except SolverError:
            return torch.full_like(self._y, math.nan)

    def _agree(self, coarse: Tensor, fine: Tensor) -> bool:
        # The method is at least of first order, so its error is at most twice the difference.
        errors = torch.stack([2 * (coarse - fine), self._misfit(fine)]) / self.spread
        squares = self._workers.total(errors.square().sum((1, 2)))
        error, misfit = (squares / (len(self.start) * len(self.counts))).sqrt()
        return bool(
            (error <= (_OF_MISFIT * misfit).clamp(min=_OF_SPREAD)).all() & error.isfinite().all()
        )


def _all_finite(tensors: Sequence[Tensor]) -> bool:
    return math.isfinite(sum(torch.stack(norm_of_each(list(tensors), 1)).tolist()))


@contextlib.contextmanager
def _evaluating(model: torch.nn.Module) -> Iterator[None]:
    """Without dropout, and without moving batch norm's statistics."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        for module, mode in modes:
            module.training = mode


def _from_origin(data: Data) -> tuple[Array, Array, Array | None]:
    """The times, states and inputs, with t0 as every row's first time."""
    late = data.t[:, 0] > data.t0
    if not late.any():
        return data.t, data.y, data.inputs
    # Rows that begin at t0 get their extra, unobserved time at the end instead.
    count = data.t.shape[1]
    source = (np.arange(count + 1) - late[:, None]).clip(0, count - 1)
    rows, extra = np.arange(data.batch), np.where(late, 0, count)
    times, y = data.t[rows[:, None], source], data.y[rows[:, None], source]
    times[rows, extra] = np.where(late, data.t0, times[:, -1] + 1e-3 * data.span)
    y[rows, extra] = math.nan
    return times, y, None if data.inputs is None else data.inputs[rows[:, None], source]
