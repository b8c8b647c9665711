"""What `fit` returns: the values with their standard errors, predictions and a plot."""

import dataclasses
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from .._solver.solve import solve
from .arguments import Array, float_array
from .data import Data, read_inputs, read_start, read_times
from .figures import new_figure

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_CURVE_POINTS = 400


@dataclasses.dataclass(frozen=True, eq=False)
class FitResult:
    """A fitted model. Numbers are floats, and anything larger is a NumPy array.

    Attributes:
        alpha: The order, or one for each state.
        params: The parameters, by name.
        y0, dy0: The state at `t0` and its slope, which is 0 unless the order is above 1.
        stderr: The standard errors of `params`, "alpha" and "y0", and of "dy0" if the order is
            above 1. They are 0 for what was held fixed, and infinite for what the data leave open.
        residuals: The data minus the model, shaped like `y`.
        converged: If False, the values are only the best that was reached.
        message: Why the fit ended, and what sits on a bound or is left open.
    """

    alpha: Any
    params: dict[str, Any]
    y0: Any
    dy0: Any
    stderr: dict[str, Any]
    residuals: Array = dataclasses.field(repr=False)
    converged: bool
    message: str
    _f: Callable[..., torch.Tensor] = dataclasses.field(repr=False)
    _data: Data = dataclasses.field(repr=False)

    @property
    def rms(self) -> float:
        """The root mean square of the residuals."""
        return float(np.sqrt(np.nanmean(self.residuals**2)))

    def __str__(self) -> str:
        values = {"alpha": self.alpha, **self.params, "y0": self.y0, "dy0": self.dy0}
        lines = [f"{self.message}; RMS residual {self.rms:.3g}"]
        for name, error in self.stderr.items():
            spread = f"+- {_spelt(error, 2)}" if np.any(error) else "(fixed)"
            lines.append(f"  {name} = {_spelt(values[name], 6)} {spread}")
        return "\n".join(lines)

    def predict(self, t: Any, *, inputs: Any = None, y0: Any = None) -> Array:
        """The model's solution at the times `t`, from `t0` on, with the axes of the data.

        Args:
            t: Increasing times: (times,) or (batch, times).
            inputs: Samples at `t`. By default the fitted data's, as far as they reach.
            y0: Another state at `t0` than the fitted one.
        """
        data = self._data
        times = read_times(np.atleast_1d(float_array("t", t)), data.batch)
        if times.min() < data.t0:
            raise ValueError(f"t must not be before t0 = {data.t0}, but it starts at {times.min()}")
        if inputs is not None:
            samples = read_inputs(inputs, times)
            if samples.shape[2] != len(data.input_names):
                raise ValueError(
                    f"inputs has {samples.shape[2]} columns, but the model {len(data.input_names)}"
                )
            data = dataclasses.replace(data, t=times, inputs=samples)
        elif data.inputs is not None and (times[:, -1] > data.t[:, -1]).any():
            raise ValueError(f"t goes past the inputs, which end at {data.t.max()}: pass inputs=")
        starts = self._rows(self.y0) if y0 is None else read_start(y0, data.batch, data.dim)
        rows = [self._solution(data, row, times[row], starts[row]) for row in range(data.batch)]
        return data.as_given(np.stack(rows))

    def plot(self, path: str | os.PathLike[str] | None = None) -> "Figure":
        """Draws the data, the model and the residuals, and saves them to `path` if there is one."""

        data = self._data
        canvas = new_figure(path is not None)
        above, below = canvas.subplots(2, sharex=True, height_ratios=(3, 1))
        residuals, starts = self.residuals.reshape(data.y.shape), self._rows(self.y0)
        for row, times in enumerate(data.t):
            fine = np.union1d(times, np.linspace(data.t0, times[-1], _CURVE_POINTS))
            curve = self._solution(data, row, fine, starts[row])
            for state, name in enumerate(data.names):
                colour = f"C{row if data.dim == 1 else state}"
                above.plot(times, data.y[row, :, state], ".", color=colour, alpha=0.35, ms=4)
                above.plot(fine, curve[:, state], color=colour, label=None if row else name)
                below.plot(times, residuals[row, :, state], ".", color=colour, ms=3)
        if 0 < 1000 * data.t.min() < data.t.max() and np.median(data.t) < data.t.max() / 30:
            above.set(xscale="log", xlim=(data.t.min(), data.t.max()))
        verdict = "" if self.converged else " (not converged)"
        above.set_title(f"order {_spelt(self.alpha, 4)}{verdict}")
        above.legend()
        below.axhline(0, color="black", linewidth=0.5)
        below.set(xlabel="t", ylabel="residual")
        if path is not None:
            canvas.savefig(path, dpi=120)
        return canvas

    def _rows(self, value: Any) -> Array:
        return np.reshape(value, (self._data.batch, self._data.dim))

    @torch.no_grad()
    def _solution(self, data: Data, row: int, times: Array, y0: Array) -> Array:
        grid, u = np.union1d(times, [data.t0]), None
        if len(grid) == 1:
            return y0[None]
        if data.inputs is not None:
            knots = data.t[row]
            grid = np.union1d(grid, knots[knots < times[-1]])
            u = np.stack([np.interp(grid, knots, x) for x in data.inputs[row].T], -1)[None]
        start, slope = (torch.tensor(x, device="cpu") for x in (y0, self._rows(self.dy0)[row]))
        y = solve(self._f, grid, start, self.alpha, u=u, dy0=slope)
        return y[0].numpy()[np.searchsorted(grid, times)]


def _spelt(value: Any, digits: int) -> str:
    return np.array2string(np.asarray(value), formatter={"all": lambda x: f"{x:.{digits}g}"})
