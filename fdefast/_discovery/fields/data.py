"""Checks a field's measurements, once."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ..._arguments import positive_number
from ..._learning.arguments import Array, finite_array, float_array, read_t0, require_increasing

_LEAST_SAMPLES = 50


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
    times, places, values = finite_array("t", t), finite_array("x", x), float_array("y", y)
    shapes = (times.shape + places.shape, times.shape if times.shape == places.shape else None)
    if times.ndim != 1 or places.ndim != 1 or values.shape not in shapes:
        raise ValueError(
            "a field's y must be (times, points) for 1-D t and x, or t, x and y must all be (n,); "
            f"got t {times.shape}, x {places.shape} and y {values.shape}"
        )
    if values.ndim == 2:
        require_increasing("t", times)
        require_increasing("x", places)
    if np.isinf(values).any():
        raise ValueError("y holds an infinity: mark missing values with NaN")
    if (count := int((~np.isnan(values)).sum())) < _LEAST_SAMPLES:
        raise ValueError(f"y needs at least {_LEAST_SAMPLES} values of a field, not {count}")
    if period is not None:
        period = positive_number("period", period)
        if period < np.ptp(places) * (1 - 1e-6):
            raise ValueError(f"period must span x, which covers {np.ptp(places)}, not {period}")
    start = None if y0 is None else float_array("y0", y0)
    if start is not None and (
        values.ndim != 2 or start.shape != places.shape or not np.isfinite(start).all()
    ):
        raise ValueError("a field's y0 must hold a finite value for each x of a grid")
    field = FieldData(times, places, values, period, read_t0(t0, float(times.min())), start, name)
    if min(len(np.unique(axis)) for axis in field.samples()[:2]) < 5:
        raise ValueError("y needs values at 5 times and 5 places, at least, to discover a field")
    return field
