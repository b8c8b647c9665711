"""The arguments of `discover`, checked, as the methods receive them."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._learning.data import Array, float_array
from .terms import Library

METHODS = ("refit", "surrogate")
LEAST_FIELD_SAMPLES = 50

Tick = Callable[[], object]


@dataclass(frozen=True, eq=False)
class Options:
    """Equal bounds fix an order. The lower bounds are positive."""

    library: Library
    alpha_bounds: tuple[float, float]
    beta_bounds: tuple[float, float]
    noise: Array | None  # each state's standard deviation, if the user knows it
    seed: int
    progress: bool | None
    penalty: float = 3e-3  # this and the next are the surrogate method's
    activation: str | None = None

    @contextlib.contextmanager
    def counter(self, what: str, total: int | None = None) -> Iterator[Tick]:
        """Gives a function to call after each piece of work. Only long runs show it by default."""
        from tqdm import tqdm

        delay = 0 if self.progress else 5
        hidden = self.progress is False
        with tqdm(desc=what, total=total, delay=delay, disable=hidden, leave=False) as bar:
            yield bar.update


@dataclass(frozen=True, eq=False)
class FieldData:
    """A field's samples, as they were given: on a grid, y is (times, points); else all are (n,)."""

    t: Array
    x: Array
    y: Array  # NaN where missing
    period: float | None
    t0: float
    y0: Array | None  # on the grid's x
    name: str

    @property
    def on_grid(self) -> bool:
        return self.y.ndim == 2

    def samples(self) -> tuple[Array, Array, Array]:
        """t, x and y of the values that are not missing, each (n,)."""
        t, x, y = np.broadcast_arrays(self.t[:, None] if self.on_grid else self.t, self.x, self.y)
        seen = ~np.isnan(y)
        return t[seen], x[seen], y[seen]


def read_field(t: Any, x: Any, y: Any, period: Any, t0: Any, y0: Any, name: str) -> FieldData:
    times, places, values = float_array("t", t), float_array("x", x), float_array("y", y)
    shapes = (times.shape + places.shape, times.shape if times.shape == places.shape else None)
    if times.ndim != 1 or places.ndim != 1 or values.shape not in shapes:
        raise ValueError(
            "a field's y must be (times, points) for 1-D t and x, or t, x and y must all be (n,); "
            f"got t {times.shape}, x {places.shape} and y {values.shape}"
        )
    for label, axis in {"t": times, "x": places}.items():
        if not np.isfinite(axis).all():
            raise ValueError(f"{label} must be finite")
        if values.ndim == 2 and (np.diff(axis) <= 0).any():
            raise ValueError(f"{label} must be strictly increasing on a grid")
        if len(np.unique(axis)) < 5:
            raise ValueError(f"{label} needs at least 5 different values to discover a field")
    if np.isinf(values).any():
        raise ValueError("y holds an infinity: mark missing values with NaN")
    if (count := int((~np.isnan(values)).sum())) < LEAST_FIELD_SAMPLES:
        raise ValueError(f"y needs at least {LEAST_FIELD_SAMPLES} values of a field, not {count}")
    if period is not None:
        period = one_number("period", period)
        if period < np.ptp(places) * (1 - 1e-6):
            raise ValueError(f"period must span x, which covers {np.ptp(places)}, not {period}")
    origin = float(times.min()) if t0 is None else one_number("t0", t0)
    if origin > times.min():
        raise ValueError(f"t0 must be at or before the first time {times.min()}, not {origin}")
    start = None if y0 is None else float_array("y0", y0)
    if start is not None and (
        values.ndim != 2 or start.shape != places.shape or not np.isfinite(start).all()
    ):
        raise ValueError("a field's y0 must hold a finite value for each x of a grid")
    return FieldData(times, places, values, period, origin, start, name)


def read_method(method: Any) -> str:
    if method not in (None, *METHODS):
        raise ValueError(f"method must be one of {', '.join(METHODS)}, not {method!r}")
    return method or METHODS[0]


def one_number(name: str, value: Any) -> float:
    array = float_array(name, value)
    if array.size != 1 or not np.isfinite(array).all():
        raise ValueError(f"{name} must be one finite number, not {value}")
    return array.item()


def read_axis(name: str, values: Any) -> Array:
    axis = np.atleast_1d(float_array(name, values))
    if axis.ndim != 1 or not axis.size or not np.isfinite(axis).all():
        raise ValueError(f"{name} must be a 1-D array of finite numbers, not shape {axis.shape}")
    return axis
