"""The checks that learning and discovery share, so that their options and errors agree."""

import numbers
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

Array = NDArray[np.float64]
LOWEST_ORDER = 0.02  # stands in for a bound of 0, where there is no equation left


def float_array(name: str, value: Any) -> Array:
    """A float64 copy, with NaN for whatever pandas or a masked array calls missing."""
    if isinstance(value, torch.Tensor):
        value = (value.double() if value.is_floating_point() else value).numpy(force=True)
    try:
        kinds = np.asarray(value).dtype.kind
        if kinds in "mM":
            raise TypeError("give dates and durations as numbers, in a unit of your choice")
        if kinds not in "fiubO":
            raise TypeError(f"its type is {np.asarray(value).dtype}")
        if hasattr(value, "to_numpy") and kinds == "O":
            value = value.astype("Float64").to_numpy(np.float64, na_value=np.nan)
        if np.ma.isMaskedArray(value):
            value = np.ma.filled(value.astype(np.float64), np.nan)
        return np.array(value, dtype=np.float64, order="C")
    except (TypeError, ValueError, RuntimeError) as error:
        cause = "pad shorter rows with NaN" if "inhomogeneous" in str(error) else error
        raise TypeError(f"{name} must be a rectangular array of real numbers: {cause}") from None


def finite_array(name: str, value: Any) -> Array:
    array = float_array(name, value)
    if not np.isfinite(array).all():
        raise ValueError(f"{name} must be finite")
    return array


def read_axis(name: str, values: Any) -> Array:
    axis = np.atleast_1d(finite_array(name, values))
    if axis.ndim != 1 or not axis.size:
        raise ValueError(f"{name} must be 1-D and not empty, not shape {axis.shape}")
    return axis


def require_increasing(name: str, values: Array) -> None:
    """Along the last axis."""
    rows = np.atleast_2d(values)
    if (backward := np.argwhere(np.diff(rows) <= 0)).size:
        row, at = backward[0]
        raise ValueError(
            f"{name} must be strictly increasing, but {rows[row, at + 1]} follows {rows[row, at]} "
            f"at index {at + 1}: sort the samples, and average those with the same {name}"
        )


def one_number(name: str, value: Any) -> float:
    array = float_array(name, value)
    if array.size != 1 or not np.isfinite(array).all():
        raise ValueError(f"{name} must be one finite number, not {value}")
    return array.item()


def not_negative(name: str, value: Any) -> float:
    if (number := one_number(name, value)) < 0:
        raise ValueError(f"{name} must not be negative, not {number}")
    return number


def whole_number(name: str, value: Any, least: int = 0) -> int:
    if not isinstance(value, numbers.Integral) or int(value) < least:
        raise ValueError(f"{name} must be a whole number from {least} up, not {value!r}")
    return int(value)


def one_of(name: str, value: Any, choices: Iterable[Any]) -> Any:
    if not isinstance(value, str | numbers.Integral) or value not in list(choices):
        raise ValueError(f"{name} must be one of {list(choices)}, not {value!r}")
    return value


def read_alpha_bounds(bounds: Any) -> tuple[float, float]:
    """The range of a learnt order. A lower bound of 0 stands for "anything positive"."""
    pair = float_array("alpha_bounds", bounds)
    if pair.shape != (2,) or not 0 <= pair[0] < pair[1] <= 2:
        raise ValueError(
            f"alpha_bounds must be (low, high) with 0 <= low < high <= 2, not {bounds}"
        )
    if pair[1] <= LOWEST_ORDER:
        raise ValueError(f"alpha_bounds must reach above {LOWEST_ORDER}, not {bounds}")
    return float(pair[0]), float(pair[1])


def read_t0(t0: Any, first: float) -> float:
    """When the process began, given the time of the first sample."""
    origin = first if t0 is None else one_number("t0", t0)
    with np.errstate(over="ignore"):
        if float(np.float32(origin)) == first:  # that sample, but for float32's rounding
            return first
    if origin > first:
        raise ValueError(f"t0 must be at or before the first time, {first}, not {origin}")
    return origin
