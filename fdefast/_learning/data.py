"""Checks users' measurements, once, and holds them in the form that learning trusts."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .arguments import Array, finite_array, float_array, read_t0, require_increasing


@dataclasses.dataclass(frozen=True, eq=False)
class Data:
    """Measured trajectories, as read-only float64 arrays. `read_data` makes it."""

    t: Array  # (batch, times), finite and increasing along each row
    y: Array  # (batch, times, dim), NaN where missing; each trajectory has some of each state
    inputs: Array | None  # (batch, times, inputs), with its gaps filled linearly
    t0: float  # when the process began: at or before every sample
    y0: Array | None  # (batch, dim), the state at t0, if the user gave it
    names: tuple[str, ...]  # of the states
    input_names: tuple[str, ...]
    ndim: int  # of y as it was given

    @property
    def batch(self) -> int:
        return self.y.shape[0]

    @property
    def dim(self) -> int:
        return self.y.shape[2]

    @property
    def observed(self) -> NDArray[np.bool_]:
        return ~np.isnan(self.y)

    @property
    def span(self) -> float:
        return float(self.t.max()) - self.t0

    @property
    def scale(self) -> Array:
        """(dim,): each state's standard deviation; if it is constant, its size, or else 1."""
        spread, size = np.nanstd(self.y, (0, 1)), np.nanmax(np.abs(self.y), (0, 1))
        return np.where(spread > 1e-12 * size, spread, np.where(size > 0, size, 1.0))

    @property
    def moves(self) -> NDArray[np.bool_]:
        """(dim,): whether a state changes by more than rounding in any trajectory."""
        change = np.nanmax(self.y, 1) - np.nanmin(self.y, 1)
        return np.any(change > 1e-12 * np.nanmax(np.abs(self.y), 1), 0)

    @property
    def filled(self) -> Array:
        """y with its gaps filled linearly."""
        return _without_gaps(self.t, self.y)

    @property
    def start(self) -> Array:
        """(batch, dim): y0 if it was given, or else the first value seen of each state."""
        if self.y0 is not None:
            return self.y0
        return np.take_along_axis(self.y, self.observed.argmax(1)[:, None], 1)[:, 0]

    def from_start(self, row: int) -> tuple[Array, Array | None]:
        """A trajectory's times and inputs for a solver, whose last outputs then match the samples.

        If t0 is before the first sample it is put in front, and the inputs keep their first value.
        """
        times = self.t[row]
        rows = np.arange(-int(self.t0 < times[0]), len(times)).clip(0)
        inputs = None if self.inputs is None else self.inputs[row, rows]
        return np.append(self.t0, times[rows[1:]]), inputs

    def fullest_rows(self, most: int) -> np.ndarray:
        """The trajectories with the most values, spread evenly over the batch where they tie."""
        spread = np.linspace(0, self.batch - 1, most).round()
        ranks = np.lexsort([np.isin(np.arange(self.batch), spread), self.observed.sum(1).min(1)])
        return np.sort(ranks[-most:])

    def part(self, rows: Any = slice(None), times: slice = slice(None)) -> "Data":
        """Some of the trajectories, at some of the times."""
        return dataclasses.replace(
            self,
            t=self.t[rows, times],
            y=self.y[rows, times],
            inputs=None if self.inputs is None else self.inputs[rows, times],
            y0=None if self.y0 is None else self.y0[rows],
        )

    def in_units(
        self, unit: Array, input_unit: Array, zero: Any = 0, input_zero: Any = 0
    ) -> "Data":
        """The same data in other units, with time running from 0 to 1."""
        return dataclasses.replace(
            self,
            t=(self.t - self.t0) / self.span,
            y=(self.y - zero) / unit,
            inputs=None if self.inputs is None else (self.inputs - input_zero) / input_unit,
            t0=0.0,
            y0=None if self.y0 is None else (self.y0 - zero) / unit,
        )

    def as_given(self, y: Any) -> Any:
        """An array or tensor of shape (batch, times, dim), with the axes of the user's y."""
        return y if self.ndim == 3 else y[0] if self.ndim == 2 else y[0, :, 0]

    def one_time(self, y: Array) -> Array:
        """An array of shape (batch, dim), with the axes of the user's y at one time."""
        return y if self.ndim == 3 else y[0] if self.ndim == 2 else y[0, 0]


def read_data(
    t: Any,
    y: Any,
    *,
    inputs: Any = None,
    t0: Any = None,
    y0: Any = None,
    names: Sequence[str] | None = None,
    least_samples: int = 2,
) -> Data:
    """Takes NumPy, pandas, torch or lists, and raises ValueError or TypeError for bad data.

    Args:
        t: Increasing times, even or not: (times,) or (batch, times), with or without a last 1.
        y: (times,), (times, dim) or (batch, times, dim). NaN marks a missing value.
        inputs: Samples at `t`: (times,), (times, inputs) or (batch, times, inputs).
        t0: When the process began; by default at the first sample.
        y0: The state at `t0`: a number, (dim,) or (batch, dim).
        names: Of the states. By default y's column names, or else u, or u0, u1, ...
            Inputs go by their column names, or else v, or v0, v1, ...
        least_samples: How many values of each state there must be, over all trajectories.
    """
    values = float_array("y", y)
    states = _with_three_axes("y", values)
    batch, count, dim = states.shape
    times = read_times(t, batch)
    if times.shape[1] != count:
        is_rows = values.ndim == 2 and values.shape[1] == times.shape[1]
        hint = ": pass y.T if its rows are states, or y[..., None] if they are trajectories"
        raise ValueError(
            f"y must be (times,), (times, dim) or (batch, times, dim) for the {times.shape[1]} "
            f"times of t, not shape {values.shape}{hint * is_rows}"
        )
    seen = (~np.isnan(states)).sum(1)
    if (fewest := seen.sum(0).min()) < least_samples:
        raise ValueError(f"y needs at least {least_samples} values of each state, but has {fewest}")
    if not seen.all():
        row, state = np.argwhere(seen == 0)[0]
        raise ValueError(f"y has no value of state {state} in trajectory {row}")
    forcing = None if inputs is None else read_inputs(inputs, times)
    state_names = _names(y, dim, "u") if names is None else read_names(names, dim)
    input_names = () if forcing is None else _names(inputs, forcing.shape[2], "v")
    start = None if y0 is None else read_start(y0, batch, dim)
    states.flags.writeable = False
    origin = read_t0(t0, float(times.min()))
    return Data(times, states, forcing, origin, start, state_names, input_names, values.ndim)


def read_times(t: Any, batch: int) -> Array:
    """`t` as (batch, times)."""
    times = given = float_array("t", t)
    if times.ndim > 1 and times.shape[-1] == 1:
        times = times[..., 0]
    if times.ndim not in (1, 2) or times.shape[:-1] not in ((), (1,), (batch,)) or not times.size:
        raise ValueError(
            f"t must be (times,) or (batch, times) for a batch of {batch}, not shape {given.shape}"
        )
    times = np.atleast_2d(times)
    if not np.isfinite(times).all():
        raise ValueError("t must be finite: drop the samples that have no time")
    require_increasing("t", times)
    return np.broadcast_to(times, (batch, times.shape[1]))


def read_inputs(inputs: Any, times: Array) -> Array:
    """Samples at `times`, which is (batch, times), as (batch, times, inputs) without gaps."""
    given = float_array("inputs", inputs)
    samples = _with_three_axes("inputs", given)
    if len(samples) not in (1, len(times)) or samples.shape[1] != times.shape[1]:
        raise ValueError(
            "inputs must be (times,), (times, inputs) or (batch, times, inputs), for "
            f"{times.shape[1]} times and a batch of {len(times)}, not shape {given.shape}"
        )
    if (empty := np.argwhere(np.isnan(samples).all(1))).size:
        raise ValueError(f"inputs has no value of input {empty[0, 1]} in trajectory {empty[0, 0]}")
    samples = _without_gaps(times, samples)
    return np.broadcast_to(samples, (*times.shape, samples.shape[2]))


def read_start(value: Any, batch: int, dim: int, name: str = "y0") -> Array:
    """A value for each state of each trajectory, as (batch, dim)."""
    start = finite_array(name, value)
    if dim == 1 and start.shape == (batch,):
        start = start[:, None]
    if start.shape not in ((), (1,), (dim,), (1, dim), (batch, dim)):
        raise ValueError(f"{name} must be ({dim},) or ({batch}, {dim}), not shape {start.shape}")
    return np.broadcast_to(start, (batch, dim))


def even_spacing(times: Array) -> float | None:
    """The step of 1-D times, if they lie on an even grid but for jitter."""
    spacing = (times[-1] - times[0]) / (len(times) - 1)
    distance = np.abs(times - times[0] - spacing * np.arange(len(times))).max()
    return float(spacing) if distance < spacing / 10 else None


def _without_gaps(times: Array, samples: Array) -> Array:
    filled = samples.copy()
    for row, column in np.argwhere(np.isnan(samples).any(1)):
        known = ~np.isnan(series := filled[row, :, column])
        series[:] = np.interp(times[row], times[row, known], series[known])
    return filled


def _with_three_axes(name: str, values: Array) -> Array:
    if not 1 <= values.ndim <= 3 or not values.size:
        raise ValueError(f"{name} must have 1 to 3 axes and not be empty, not shape {values.shape}")
    if np.isinf(values).any():
        raise ValueError(f"{name} holds an infinity: mark missing values with NaN")
    return values if values.ndim == 3 else values.reshape(1, len(values), -1)


def _names(table: Any, count: int, letter: str) -> tuple[str, ...]:
    labels = list(getattr(table, "columns", [getattr(table, "name", None)]))
    if len(labels) == count and all(isinstance(label, str) and label.strip() for label in labels):
        return tuple(label.strip() for label in labels)
    return (letter,) if count == 1 else tuple(f"{letter}{index}" for index in range(count))


def read_names(names: Sequence[str], count: int) -> tuple[str, ...]:
    given = (names,) if isinstance(names, str) else tuple(names) if np.iterable(names) else ()
    if len(given) != count or not all(isinstance(name, str) and name for name in given):
        raise ValueError(f"names must be one string for each state, {count} in all, not {names!r}")
    return given
