"""How a discovered walk is sampled and drawn."""

import contextlib
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..._learning.arguments import Array, read_axis, whole_number
from ..._solver.errors import SolverError
from ..equation import Model
from ..result import Setting
from ..terms import Library
from .law import Law

_MOST_DRAWN = 10  # tracks


@dataclass(frozen=True, eq=False)
class WalkSetting(Setting):
    """`path` is (times,) or (tracks, times), with NaN where a position is missing."""

    kind = "walk"

    path: Array
    dt: float

    def simulate(  # type: ignore[override]
        self,
        model: Model,
        library: Library,
        t: Any = None,
        *,
        tracks: int | None = None,
        seed: int | None = 0,
        x: Any = None,
    ) -> Array:
        """New paths from 0 at time 0, or with `x` their density there, (times, points)."""
        law, on_data = (
            Law.of(model.equations[0]),
            np.arange(self.path.shape[-1], dtype=float) * self.dt,
        )
        if x is not None:
            times = on_data[-1:] if t is None else read_axis("t", t)
            if (times <= 0).any():
                raise ValueError("t must be positive: at time 0 all the density is at one point")
            return np.array([law.density(time, read_axis("x", x)) for time in times])
        times = on_data if t is None else read_axis("t", t)
        if (np.diff(times, prepend=0.0) < 0).any():
            raise ValueError("t must rise from 0 or later")
        count = (
            len(np.atleast_2d(self.path)) if tracks is None else whole_number("tracks", tracks, 1)
        )
        paths = law.sample(times, count, np.random.default_rng(seed))
        return paths[0] if tracks is None and self.path.ndim == 1 else paths

    def plot(self, model: Model | None, library: Library, figure: Any) -> None:
        figure.set_size_inches(10, 4)
        (left, right), paths = figure.subplots(1, 2), np.atleast_2d(self.path)
        times = self.dt * np.arange(paths.shape[1])
        # The steps of a particle that rests depend on their time, so its whole way is shown.
        lag = len(times) - 1 if model is not None and model.equations[0].alpha < 1 else 1
        moves = (paths[:, lag:] - paths[:, :-lag]).ravel()
        moves = moves[~np.isnan(moves)]
        shown = np.quantile(moves, [0.002, 0.998])
        counts, bins = np.histogram(moves, 60, (shown[0], shown[1]))
        right.stairs(counts / len(moves) / np.diff(bins), bins, fill=True, label="data")
        if model is not None:
            with contextlib.suppress(SolverError):  # no walk has this equation
                sampled = self.simulate(model, library, tracks=_MOST_DRAWN)
                left.plot(times, sampled.T, "C1", alpha=0.4, linewidth=0.7)[0].set_label("model")
                x = np.linspace(bins[0], bins[-1], 400)
                right.plot(x, self.simulate(model, library, times[lag], x=x)[0], "C1")
        drawn = paths[:_MOST_DRAWN]
        starts = np.take_along_axis(drawn, np.isfinite(drawn).argmax(1)[:, None], 1)
        left.plot(times, (drawn - starts).T, "C0", linewidth=1)[0].set_label("data")
        left.set(xlabel="t", ylabel="displacement")
        right.set(
            xlabel=f"displacement over a time of {times[lag]:g}", ylabel="density", yscale="log"
        )
        right.set_ylim(bottom=0.3 / len(moves) / (bins[1] - bins[0]))
        left.legend(loc="upper left")
