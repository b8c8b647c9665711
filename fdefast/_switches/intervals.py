"""Interval arithmetic: bounds on all that the machine may compute over a stretch of time.

An interval is an array whose first axis holds the lower and the upper bound; an array without that
axis is an exact number. NaN stands for "unknown". Rounding is monotone, so the bounds of a
correctly rounded op need no margin. The other ops get one, since the machine rounds differently.
"""

import functools
import itertools
from collections.abc import Callable

import numpy as np

from .._kernels.graph import Indices, Value
from .evaluation import FUNCTIONS, Floats, Points, gather, routing, times_matrix
from .knots import Segments

_ERROR = 8 * np.finfo(float).eps  # relative, between the machine's functions and NumPy's
_OUTWARD = np.array([-1.0, 1.0]).reshape(2, 1, 1)
_LOGARITHMS = ("log", "log1p", "log2", "log10")
_SAMPLES = 17  # of an op that has no rule
# The inexact ops, with the range that they keep to.
_RANGES = {
    **dict.fromkeys(("sin", "cos", "tanh", "erf"), (-1, 1)),
    **dict.fromkeys((*_LOGARITHMS, "power", "mittag_leffler"), (-np.inf, np.inf)),
    **dict.fromkeys(("expm1", "elu"), (-1, np.inf)),
    "exp": (0, np.inf),
    "sigmoid": (0, 1),
}
_INCREASING = frozenset(
    {"add", "detach", "floor", "sqrt", "exp", "expm1", "single", *_LOGARITHMS}
    | {"erf", "relu", "tanh", "sigmoid", "elu"}
)


def is_exact(value: Value) -> bool:
    """Whether the machine and NumPy give the same bits."""
    if value.op == "gather":
        return routing(value).starts is None
    return value.op not in _RANGES and value.op not in ("linear", "inputs")


class Intervals(Points):
    """`times` is (2, points). No interval may have a knot of the input inside it."""

    @functools.cached_property
    def segment(self) -> Segments:
        return self.numbers.segments(self.times.mean(0), self.rows)

    def inputs(self) -> Floats:
        low, high = self.numbers.samples_round(self.segment.first, self.rows)
        error = np.where(low == high, 0, _ERROR * (abs(low) + abs(high)))
        return _hull(*super().inputs()) + _OUTWARD * error

    def gather(self, value: Value, sources: list[Floats], slots: Indices | None) -> Floats:
        sums = gather(value, sources, slots)
        if is_exact(value):
            return sums
        return sums + _OUTWARD * _ERROR * gather(value, [abs(x) for x in sources], slots)

    def linear(self, x: Floats, matrix: Floats, bias: Floats | float) -> Floats:
        low, high = bounds(x)
        centre, radius = (low + high) / 2, (high - low) / 2
        spread = times_matrix(radius + _ERROR * abs(centre), abs(matrix), _ERROR * np.abs(bias))
        return times_matrix(centre, matrix, bias) + _OUTWARD * spread

    def apply(self, value: Value, operands: list[Floats]) -> Floats:
        op = value.op
        if op in _INCREASING or all(x.ndim == 2 for x in operands):
            result = FUNCTIONS[op](*operands)
        elif op == "multiply" and value.operands[0] is value.operands[1]:
            result = _abs(operands[0]) ** 2
        elif op in _RULES:
            result = _RULES[op](*map(bounds, operands))
        else:
            result = _sampled(op, *map(bounds, operands))
        if op == "sqrt" or op in _LOGARITHMS:  # partly outside the domain
            result = np.where(np.isnan(bounds(result)[0]), np.nan, result)
        if op not in _RANGES:
            return result
        # The machine's power is exp(b log a), whose error grows with the exponent.
        error = _ERROR * (1 + abs(np.log(abs(result))).clip(0, 750)) if op == "power" else _ERROR
        return (result * (1 + _OUTWARD * np.sign(result) * error)).clip(*_RANGES[op])


def bounds(x: Floats) -> Floats:
    return x if x.ndim == 3 else np.broadcast_to(x, (2, *x.shape))


def _hull(*candidates: Floats) -> Floats:
    return np.array([functools.reduce(end, candidates) for end in (np.minimum, np.maximum)])


def _corners(op: str, *operands: Floats) -> Floats:
    """For an op that is monotone in each operand."""
    return _hull(*itertools.starmap(FUNCTIONS[op], itertools.product(*operands)))


def _sampled(op: str, *operands: Floats) -> Floats:
    """For a smooth op with no rule: its samples, widened by their largest second difference."""
    samples = FUNCTIONS[op](*(np.linspace(x[0], x[1], _SAMPLES) for x in operands))
    return _hull(*samples) + _OUTWARD * abs(np.diff(samples, 2, axis=0)).max(0)


def _holds_zero(a: Floats) -> np.ndarray:
    return ~((a[0] > 0) | (a[1] < 0))


def _abs(a: Floats) -> Floats:
    return np.array([np.maximum(np.maximum(a[0], -a[1]), 0), np.maximum(-a[0], a[1])])


def _quotient(op: str, a: Floats, b: Floats) -> Floats:
    return np.where(_holds_zero(b), _OUTWARD * np.inf, _corners(op, a, b))


def _remainder(a: Floats, b: Floats) -> Floats:
    low, high = _quotient("floor_divide", a, b)
    return np.where(low == high, _corners("remainder", a, b), _hull(0 * a[0], *b))


def _power(a: Floats, b: Floats) -> Floats:
    corners = _corners("power", a, b)
    across_zero = _hull(*corners, np.power(0 * a[0], b[0]))
    result = np.where(_holds_zero(a), across_zero, corners)
    return np.where((a[0] < 0) & ((b[0] != b[1]) | ((b[0] < 0) & (a[1] >= 0))), np.nan, result)


def _wave(op: str, crest: float, a: Floats) -> Floats:
    """sin or cos, which has a maximum at `crest` turns."""
    turns = a / (2 * np.pi) - crest
    turns = turns + _OUTWARD * _ERROR * (abs(turns) + 1) * (a[1] > a[0])
    low, high = _corners(op, a)
    has_trough, has_crest = (np.floor(x[0]) != np.floor(x[1]) for x in (turns + 0.5, turns))
    return np.array([np.where(has_trough, -1, low), np.where(has_crest, 1, high)])


def _outcome(surely: np.ndarray, surely_not: np.ndarray) -> Floats:
    return np.array([surely, ~surely_not], float)


def _equal(a: Floats, b: Floats) -> Floats:
    return _outcome((a[0] == b[1]) & (a[1] == b[0]), (a[1] < b[0]) | (b[1] < a[0]))


def _where(a: Floats, b: Floats, c: Floats) -> Floats:
    is_zero = (a[0] == 0) & (a[1] == 0)
    return np.where(is_zero, c, np.where(_holds_zero(a), _hull(*b, *c), b))


def _bell_slope(op: str, top: float, a: Floats, b: Floats) -> Floats:
    """b times a function of a whose only extremum is at `top`."""
    return _hull(*_corners(op, a, b), *_corners(op, np.clip(top, a[0], a[1])[None], b))


_RULES: dict[str, Callable[..., Floats]] = {
    "subtract": lambda a, b: a - b[::-1],
    **{op: functools.partial(_corners, op) for op in ("multiply", "relu_slope", "elu_slope")},
    **{op: functools.partial(_quotient, op) for op in ("divide", "floor_divide")},
    "remainder": _remainder,
    "power": _power,
    "abs": _abs,
    "sin": functools.partial(_wave, "sin", 0.25),
    "cos": functools.partial(_wave, "cos", 0.0),
    "less": lambda a, b: _outcome(a[1] < b[0], a[0] >= b[1]),
    "less_equal": lambda a, b: _outcome(a[1] <= b[0], a[0] > b[1]),
    "equal": _equal,
    "where": _where,
    "tanh_slope": functools.partial(_bell_slope, "tanh_slope", 0.0),
    "sigmoid_slope": functools.partial(_bell_slope, "sigmoid_slope", 0.5),
}
