"""Arithmetic that torch does in another dtype than the state's, which is all that the machine has.

Booleans are held as 0 and 1. Float32 arithmetic beside a float64 state rounds its operands and
results, which for + - * / gives the very bits of float32. Integers, and float32 sums, whose order
torch leaves open, are compiled only where bounds show that nothing is rounded at all.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from .._kernels.graph import Value
from .rules import Operand, trunc
from .symbols import Symbol

# The functions that can be compiled in float32 or in integers, whatever the state's dtype.
EXACT = frozenset(
    {"add", "sub", "__rsub__", "mul", "div", "__rdiv__", "reciprocal", "neg", "square", "sum"}
    | {"where", "masked_fill", "heaviside", "sign", "abs", "relu", "detach", "data"}
    | {"clamp", "clamp_min", "clamp_max", "maximum", "minimum", "max", "min"}
    | {"floor", "ceil", "round", "trunc", "frac", "remainder", "fmod", "floor_divide"}
    | {"__rmod__", "__rfloordiv__"}
)
_FLOAT32_DIGITS = 2.0**24
_INT32_LIMIT = 2.0**31


def converted(x: Operand, dtype: torch.dtype, state: torch.dtype) -> Operand:
    """What x becomes when it is cast to `dtype`, or written into a tensor of it."""
    if not isinstance(x, Symbol):
        return x if dtype is state else torch.tensor(float(x), dtype=torch.float64).to(dtype).item()
    if dtype in (state, x.dtype) or x.dtype is torch.bool:
        return x
    if dtype is torch.bool:
        return 1 - x.apply("equal", 0)
    if dtype.is_floating_point:
        return x.apply("single")
    return trunc(x) if x.dtype.is_floating_point else x


def common_dtype(a: Operand, b: Operand) -> torch.dtype:
    """The dtype in which torch compares these."""
    first, second = (
        torch.empty((1,) * x.ndim, dtype=x.dtype) if isinstance(x, Symbol) else x for x in (a, b)
    )
    return torch.result_type(first, second)


class _Bound(NamedTuple):
    """Every number of a value is a multiple of `unit`, a power of two, and at most `size`."""

    unit: float
    size: float


def are_exact(values: Sequence[Value], pool: NDArray[np.float64]) -> bool:
    """Whether these fit float32 and int32 for all t and y, and so do all their partial sums."""

    @functools.cache
    def bound(value: Value) -> _Bound:
        if value.places is not None:
            return _bound_of_numbers(pool[value.places])
        if value.op in ("less", "less_equal", "equal"):
            return _Bound(1, 1)
        if value.op not in _BOUNDED:
            return _Bound(0, math.inf)
        operands = value.operands[value.op == "where" :]
        units, sizes = zip(*map(bound, operands), strict=True)
        match value.op:
            case "add" | "subtract":
                return _Bound(min(units), sum(sizes))
            case "multiply":
                return _Bound(math.prod(units), math.prod(sizes))
            case "gather":
                counts = np.bincount(np.concatenate([term.targets for term in value.terms]))
                return _Bound(min(units), max(sizes) * int(counts.max()))
            case "remainder":
                return _Bound(min(units), sizes[1])
            case "floor":
                return _Bound(1, sizes[0] + 1)
            case "floor_divide":
                return _Bound(1, sizes[0] / units[1] + 1 if units[1] else math.inf)
        return _Bound(min(units), max(sizes))

    return all(
        size <= unit * _FLOAT32_DIGITS and size < _INT32_LIMIT for unit, size in map(bound, values)
    )


_BOUNDED = frozenset(
    {"add", "subtract", "multiply", "gather", "remainder", "floor", "floor_divide"}
    | {"where", "abs", "relu", "detach", "single"}
)


def _bound_of_numbers(numbers: NDArray[np.float64]) -> _Bound:
    if not np.isfinite(numbers).all():
        return _Bound(0, math.inf)
    fractions, exponents = np.frexp(abs(numbers[numbers != 0]))
    digits = np.ldexp(fractions, 53).astype(np.int64)
    lowest_bits = np.ldexp((digits & -digits).astype(float), exponents - 53)
    return _Bound(float(lowest_bits.min(initial=_INT32_LIMIT)), float(abs(numbers).max()))
