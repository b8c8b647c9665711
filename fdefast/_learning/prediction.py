"""Solves a model that was fitted to data, at other times or from another state."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from .._solver.solve import solve
from .arguments import Array, float_array
from .data import Data, read_inputs, read_start, read_times

_Samples = tuple[Array, Array]  # times, and the inputs there


@dataclasses.dataclass(frozen=True, eq=False)
class Predictor:
    """D^alpha y = f(t, y[, inputs]) from the data's t0, with `y0` and `dy0` as (batch, dim)."""

    data: Data
    f: Callable[..., torch.Tensor]
    alpha: Array
    y0: Array
    dy0: Array

    def __call__(self, t: Any = None, y0: Any = None, inputs: Any = None) -> Array:
        """Takes a user's arguments, and gives the axes of the user's data."""
        y = self.states(t, y0, inputs)
        return y if len(y) > 1 else self.data.as_given(y)

    @torch.no_grad()
    def states(self, t: Any = None, y0: Any = None, inputs: Any = None) -> Array:
        """(batch, times, dim). A new `y0` starts with no slope, and may have another batch."""
        data, starts, slopes = self.data, self.y0, self.dy0
        if y0 is not None:
            starts = read_start(
                y0, len(y0) if np.ndim(y0) == 2 and len(y0) > 1 else data.batch, data.dim
            )
            slopes = np.zeros(starts.shape)
        times = read_times(data.t if t is None else np.atleast_1d(float_array("t", t)), len(starts))
        if times.min() < data.t0 - 1e-6 * data.span and np.float32(data.t0) != times.min():
            raise ValueError(f"t must not be before t0 = {data.t0}, but it starts at {times.min()}")
        times = times.clip(data.t0)
        rows = zip(times, starts, slopes, self._inputs(times, inputs), strict=True)
        return np.stack([self._solution(*row) for row in rows])

    def _solution(self, times: Array, y0: Array, dy0: Array, inputs: _Samples | None) -> Array:
        grid, u = np.union1d(times, [self.data.t0]), None
        if len(grid) == 1:
            return np.tile(y0, (len(times), 1))
        if inputs is not None:
            knots, values = inputs
            grid = np.union1d(grid, knots[knots < times[-1]])
            u = np.stack([np.interp(grid, knots, series) for series in values.T], 1)[None]
        start, slope = (torch.tensor(x, device="cpu") for x in (y0, dy0))
        # A fitted model may be chaotic, and its own uncertainty far exceeds the solver's.
        y = solve(self.f, grid, start, self.alpha, u=u, dy0=slope, method="local")
        return y[0].numpy()[np.searchsorted(grid, times)]

    def _inputs(self, times: Array, given: Any) -> Sequence[_Samples | None]:
        data = self.data
        if given is not None:
            values = read_inputs(given, times)
            if values.shape[2] != len(data.input_names):
                raise ValueError(
                    f"inputs has {values.shape[2]} columns, but the model {len(data.input_names)}"
                )
            return list(zip(times, values, strict=True))
        if data.inputs is None:
            return [None] * len(times)
        if data.batch not in (1, len(times)):
            raise ValueError(f"the inputs are those of {data.batch} trajectories: pass inputs=")
        rows = np.arange(len(times)) % data.batch
        if (times[:, -1] > data.t[rows, -1]).any():
            raise ValueError(f"t goes past the inputs, which end at {data.t.max()}: pass inputs=")
        return list(zip(data.t[rows], data.inputs[rows], strict=True))
