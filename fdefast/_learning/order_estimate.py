"""What `estimate_order` returns."""

import dataclasses
import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from .arguments import Array
from .data import Data
from .figures import new_figure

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

    def plot(self, path: str | os.PathLike[str] | None = None) -> "Figure":
        """Draws the data and the interval, and saves them to `path` if there is one."""

        canvas = new_figure(path is not None)
        above, below = canvas.subplots(2, height_ratios=(5, 1))
        for times, values in zip(self._data.t, self._data.y, strict=True):
            above.set_prop_cycle(None)  # a colour for each state
            above.plot(times, values, ".", ms=4)
        above.set(xlabel="t", ylabel="data")
        above.set_title(str(self), fontsize="medium", wrap=True)
        orders, intervals = np.atleast_1d(self.alpha), np.reshape(self.interval, (-1, 2))
        for row, (alpha, interval) in enumerate(zip(orders, intervals, strict=True)):
            below.plot(interval, [row, row], "|-", alpha, row, "o", color=f"C{row}", clip_on=False)
        below.set(xlim=self._bounds, xlabel="order, with its 95 % interval")
        below.set(ylim=(-1, len(orders)), yticks=[])
        if path is not None:
            canvas.savefig(path, dpi=120)
        return canvas

    def to_json(self, path: str | os.PathLike[str] | None = None) -> str:
        """The attributes as JSON text, which is written to `path` if there is one."""
        names = ("alpha", "interval", "identified", "adequate", "y0", "message")
        values = {name: np.asarray(getattr(self, name)).tolist() for name in names}
        text = json.dumps({"format": "fdefast.order", "version": 1, **values})
        if path is not None:
            Path(path).write_text(text, encoding="utf-8")
        return text
