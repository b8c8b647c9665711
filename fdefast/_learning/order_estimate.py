"""What `estimate_order` returns."""

import dataclasses
import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from .arguments import Array
from .data import Data
from .figures import Target, as_text, draw_curves, finished, height_of_curves, new_figure

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclasses.dataclass(frozen=True, eq=False)
class OrderEstimate:
    """What `estimate_order` found.

    Attributes:
        alpha: The order of the best model; with `shared=False` an array, one for each state.
        interval: The 95 % interval (low, high); with `shared=False` an array of shape (dim, 2).
        identified: False where the data do not settle the order. Then do not rely on `alpha`.
        adequate: Whether the best model leaves only noise. If not, the interval is widened for it.
        y0: The state at `t0`, shaped like one time of `y`.
        message: The verdict in words.
    """

    alpha: Any
    interval: Any
    identified: bool
    adequate: bool
    y0: Array
    message: str
    _bounds: tuple[float, float] = dataclasses.field(repr=False)
    _data: Data = dataclasses.field(repr=False)

    def __str__(self) -> str:
        pairs = zip(np.atleast_1d(self.alpha), np.reshape(self.interval, (-1, 2)), strict=True)
        orders = "; ".join(f"{a:.4f} (95 %: {low:.4f} to {high:.4f})" for a, (low, high) in pairs)
        return f"order {orders}: {self.message}"

    def plot(self, path: Target = None) -> "Figure":
        """Draws the data and the interval, and saves them to `path` if there is one."""
        orders, intervals = np.atleast_1d(self.alpha), np.reshape(self.interval, (-1, 2))
        heights = 0.8 * height_of_curves(self._data), 0.7 + 0.25 * len(orders)
        figure = new_figure(path, height=sum(heights))
        above, below = figure.subfigures(2, squeeze=False, height_ratios=heights).flat
        draw_curves(above, self._data)
        axis = below.subplots()
        for row, (alpha, interval) in enumerate(zip(orders, intervals, strict=True)):
            axis.plot(interval, [row, row], "k|-", alpha, row, "k.", clip_on=False, markersize=10)
        axis.set(xlim=self._bounds, xlabel="order, with its 95 % interval", ylim=(len(orders), -1))
        names = self._data.names if np.ndim(self.alpha) else ()
        axis.set_yticks(range(len(names)), [as_text(name) for name in names])
        return finished(figure, path, str(self))

    def to_json(self, path: Target = None) -> str:
        """The attributes as JSON text, which is written to `path` if there is one."""
        names = ("alpha", "interval", "identified", "adequate", "y0", "message")
        values = {name: np.asarray(getattr(self, name)).tolist() for name in names}
        text = json.dumps({"format": "fdefast.order", "version": 1, **values})
        if path is not None:
            Path(path).write_text(text, encoding="utf-8")
        return text
