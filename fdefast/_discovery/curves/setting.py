"""Measured curves: how an ODE model of them is evaluated, simulated and drawn."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from ..._learning.arguments import Array
from ..._learning.data import Data, read_inputs, read_start, read_times
from ..._solver.errors import SolverError
from ..._solver.solve import solve
from ..equation import Model
from ..result import Setting
from ..terms import Library


def right_hand_side(
    library: Library, names: Sequence[str], weights: torch.Tensor, units: Array, t0: float
) -> Callable[..., torch.Tensor]:
    """f(t, y[, inputs]) = terms @ weights, in ops that the compiled solver runs.

    `names` and `units` are those of the states, the inputs and last the time, which runs from t0.
    """
    used = [(index, name) for index, name in enumerate(names) if name in library.variables]
    scales = torch.from_numpy(units)

    def f(t: torch.Tensor, y: torch.Tensor, *inputs: torch.Tensor) -> torch.Tensor:
        values = torch.cat([y, *inputs, t], 1) * scales
        variables = {name: values[:, index : index + 1] for index, name in used}
        if "t" in variables:
            variables["t"] = variables["t"] + t0
        terms = [
            term(variables) if term.variables else torch.ones_like(t) * term({}) for term in library
        ]
        return torch.cat(terms, 1) @ weights

    return f


@dataclasses.dataclass(frozen=True, eq=False)
class Curves(Setting, kind="curves"):
    t: Array  # (batch, times)
    y: Array  # (batch, times, dim)
    inputs: Array | None
    t0: float
    names: list[str]
    input_names: list[str]
    ndim: int  # of y as it was given

    @classmethod
    def of(cls, data: Data) -> "Curves":
        names = list(data.names), list(data.input_names)
        return cls(data.t, data.y, data.inputs, data.t0, *names, data.ndim)

    def simulate(self, model: Model, library: Library, t: Any = None, **options: Any) -> Array:
        y = self._solve(model, library, t, **options)
        return y if self.ndim == 3 or len(y) > 1 else y[0] if self.ndim == 2 else y[0, :, 0]

    def plot(self, model: Model | None, library: Library, figure: Any) -> None:
        figure.set_figheight(max(4.8, 1.8 * len(self.names)))
        panels = figure.subplots(len(self.names), sharex=True, squeeze=False)[:, 0]
        try:
            fitted = None if model is None else self._solve(model, library)
        except SolverError:
            fitted = None
        for state, (panel, name) in enumerate(zip(panels, self.names, strict=True)):
            lines = {"data": panel.plot(self.t.T, self.y[..., state].T, ".", color="0.6", ms=4)[0]}
            if fitted is not None:
                lines["model"] = panel.plot(self.t.T, fitted[..., state].T, color="C3")[0]
            panel.set_ylabel(name)
        panels[0].legend(lines.values(), lines)
        panels[-1].set_xlabel("t")
        elapsed = self.t - self.t0
        if elapsed.min() > 0 and np.median(elapsed) < 0.02 * elapsed.max() and self.t0 == 0:
            panels[-1].set_xscale("log")

    def _solve(
        self, model: Model, library: Library, t: Any = None, y0: Any = None, inputs: Any = None
    ) -> Array:
        dim = len(self.names)
        if y0 is None:
            start, slope = model.start, model.details.get("dy0", np.zeros(model.start.shape))
        else:
            start = read_start(y0, len(y0) if np.ndim(y0) == 2 else len(self.y), dim)
            slope = np.zeros(start.shape)
        times = read_times(self.t if t is None else np.atleast_1d(t), len(start))
        if times.min() < self.t0:
            if times.min() < self.t0 - 1e-6 * abs(self.t0):
                raise ValueError(f"t must not begin before the process does, at {self.t0}")
            times = times.clip(self.t0)
        f = self._function(model, library)
        alpha = torch.tensor([equation.alpha for equation in model.equations], dtype=torch.float64)
        runs = []
        for row, (knots, values) in enumerate(self._inputs(times, inputs)):
            grid = np.unique([self.t0, *times[row], *knots[knots < times[row, -1]]])
            u = None
            if self.input_names:
                u = np.stack([np.interp(grid, knots, series) for series in values.T], 1)[None]
            dy0 = slope[row][None] if alpha.max() > 1 else None
            y = solve(f, grid - self.t0, start[row][None], alpha, u=u, dy0=dy0)
            runs.append(y.detach().numpy()[0, np.searchsorted(grid, times[row])])
        return np.stack(runs)

    def _function(self, model: Model, library: Library) -> Callable[..., torch.Tensor]:
        names = [*self.names, *self.input_names, "t"]
        used = Library(
            term for term in library if any(term.name in each.terms for each in model.equations)
        )
        if rates := [name for name in used.variables if name not in names]:
            raise SolverError(f"an equation with {rates[0]} on its right cannot be simulated")
        used = used or Library(["1"])
        weights = [[each.terms.get(name, 0.0) for each in model.equations] for name in used.names]
        matrix = torch.tensor(weights, dtype=torch.float64)
        return right_hand_side(used, names, matrix, np.ones(len(names)), self.t0)

    def _inputs(self, times: Array, given: Any) -> list[tuple[Array, Array]]:
        """For each trajectory, the times at which its inputs are known, and their values."""
        if self.inputs is None:
            if given is not None:
                raise ValueError("inputs were given, but the equation was found without any")
            return [(np.zeros(0), np.zeros(0))] * len(times)
        if given is not None:
            values = read_inputs(given, times)
            if values.shape[2] != len(self.input_names):
                raise ValueError(f"inputs must have a column for each of {self.input_names}")
            return list(zip(times, values, strict=True))
        rows = np.arange(len(times)) * (len(self.t) > 1)
        if len(self.t) not in (1, len(times)) or (times[:, -1] > self.t[rows, -1]).any():
            raise ValueError(
                "the measured inputs do not cover this run: give inputs=, sampled at t"
            )
        return list(zip(self.t[rows], self.inputs[rows], strict=True))
