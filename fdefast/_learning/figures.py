"""Where results draw themselves."""

import contextlib
import dataclasses
import os
import textwrap
from typing import TYPE_CHECKING, Any

import numpy as np

from .._solver.errors import SolverError
from .arguments import Array
from .data import Data
from .prediction import Predictor

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Target = str | os.PathLike[str] | None

_CURVE_POINTS = 400
_MOST_TRAJECTORIES = 10  # one for each colour
_LETTERS_AN_INCH, _LINE_HEIGHT = 11, 0.17


def new_figure(path: Target, width: float = 7.0, height: float = 4.8) -> "Figure":
    """Only pyplot's figures can be shown, but it keeps each one alive and may open a window."""
    if path is not None:
        from matplotlib.figure import Figure

        return Figure((width, height), layout="constrained")
    from matplotlib import pyplot

    return pyplot.figure(figsize=(width, height), layout="constrained")


def finished(figure: "Figure", path: Target, title: str = "") -> "Figure":
    """Adds the title, wrapped to fit, and saves the figure to `path` if there is one."""
    if title:
        letters = int(_LETTERS_AN_INCH * figure.get_figwidth())
        lines = [part for line in title.splitlines() for part in textwrap.wrap(line, letters)]
        figure.set_figheight(figure.get_figheight() + _LINE_HEIGHT * len(lines))
        figure.suptitle(as_text("\n".join(lines)), fontsize="medium")
    if path is not None:
        figure.savefig(path, dpi=120)
    return figure


def as_text(words: str) -> str:
    """Matplotlib would take what lies between two dollar signs for a formula."""
    return words.replace("$", r"\$")


def draw_curves(figure: Any, data: Data, model: Predictor | None = None) -> None:
    """A panel for each state, and below it the residuals if the model can be solved."""
    rows = data.fullest_rows(_MOST_TRAJECTORIES)
    times, part = data.t[rows], data.part(rows)
    elapsed = times - data.t0
    is_log = np.median(elapsed) < 0.03 * data.span
    spaced = np.geomspace if is_log else np.linspace
    fine = data.t0 + spaced(elapsed[elapsed > 0].min() * is_log, elapsed.max(1), _CURVE_POINTS).T
    fine[:, -1] = times[:, -1]  # rounding must not take it past the inputs
    curves = None
    if model is not None:
        model = dataclasses.replace(model, data=part, y0=model.y0[rows], dy0=model.dy0[rows])
        with contextlib.suppress(SolverError):
            curves = model.states(fine), part.y - model.states()
    ratios = [3] if curves is None else [3, 1]
    axes = figure.subplots(
        len(ratios) * data.dim, sharex=True, squeeze=False, height_ratios=ratios * data.dim
    )
    origin = data.t0 * is_log
    size = 4 if times.shape[1] > 100 else 8
    dots = {"linestyle": "", "marker": ".", "markersize": size, "rasterized": True}
    for state, (above, *below) in enumerate(axes.reshape(data.dim, -1)):
        lines = {"data": above.plot(times.T - origin, part.y[..., state].T, alpha=0.6, **dots)[0]}
        above.set_ylabel(as_text(textwrap.fill(data.names[state], 22)))
        if curves is not None:
            lines["model"] = above.plot(fine.T - origin, curves[0][..., state].T, "k", lw=1)[0]
            below[0].plot(times.T - origin, curves[1][..., state].T, alpha=0.6, **dots)
            below[0].axhline(0, color="black", linewidth=0.5)
            below[0].set_ylabel("residual")
        if not state:
            shown = f"{len(rows)} of {data.batch} trajectories" if len(rows) < data.batch else None
            above.legend(lines.values(), lines, title=shown, loc=_free_corner(part.y[0, :, 0]))
    axes[-1, 0].set_xlabel(f"time since t = {origin:g}" if origin else "t")
    if is_log:
        axes[-1, 0].set_xscale("log", nonpositive="mask")


def _free_corner(y: Array) -> str:
    """Matplotlib's own search looks at every point, which takes long on a large record."""
    late = y[~np.isnan(y)][-max(np.sum(~np.isnan(y)) // 5, 1) :]
    return "lower right" if late.mean() > (np.nanmin(y) + np.nanmax(y)) / 2 else "upper right"


def height_of_curves(data: Data) -> float:
    return 2.2 + 2.3 * data.dim
