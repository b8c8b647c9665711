"""What `fit` returns: the values with their standard errors, predictions and a plot."""

import dataclasses
from typing import TYPE_CHECKING, Any

import numpy as np

from .arguments import Array
from .figures import Target, draw_curves, finished, height_of_curves, new_figure
from .prediction import Predictor

if TYPE_CHECKING:
    from matplotlib.figure import Figure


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
    _predictor: Predictor = dataclasses.field(repr=False)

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

    def predict(self, t: Any = None, *, y0: Any = None, inputs: Any = None) -> Array:
        """The model's solution, from `t0` on, with the axes of the data.

        Args:
            t: Increasing times: (times,) or (batch, times). By default the data's.
            y0: Another state at `t0` than the fitted one, with no initial slope.
            inputs: Samples at `t`. By default the fitted data's, as far as they reach.
        """
        return self._predictor(t, y0, inputs)

    def plot(self, path: Target = None) -> "Figure":
        """Draws the data, the model and the residuals, and saves them to `path` if there is one."""
        data = self._predictor.data
        figure = new_figure(path, height=height_of_curves(data))
        draw_curves(figure, data, self._predictor)
        values = {"alpha": self.alpha} | self.params
        shown = [f"{name} = {_spelt(x, 4)}" for name, x in values.items() if np.size(x) <= 4]
        return finished(figure, path, "Not converged\n" * (not self.converged) + ", ".join(shown))


def _spelt(value: Any, digits: int) -> str:
    return np.array2string(np.asarray(value), formatter={"all": lambda x: f"{x:.{digits}g}"})
