"""Elementwise arithmetic, bounds and roundings."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from ..symbols import Builder, Symbol
from .registry import RULES, Operand, continuous, rule


def _primitive(op: str) -> Callable[[Symbol], Symbol]:
    return lambda x: x.apply(op)


exp, sqrt, tanh, sigmoid = map(_primitive, ("exp", "sqrt", "tanh", "sigmoid"))
RULES |= {
    op: _primitive(op)
    for op in (
        *("floor", "abs", "sqrt", "exp", "expm1", "log", "log1p", "log2", "log10"),
        *("sin", "cos", "erf", "relu", "tanh", "sigmoid"),
    )
}


@rule("detach", "data")
def detach(x: Symbol) -> Symbol:
    return x.apply("detach", 0)  # runs as x + 0


@rule()
def where(condition: Symbol, input: Operand, other: Operand) -> Symbol:
    return condition.apply("where", input, other)


@rule("pow")
def power(x: Operand, exponent: Operand) -> Symbol:
    if isinstance(exponent, Symbol):
        return exponent.builder.apply("power", x, exponent)
    assert isinstance(x, Symbol)
    if exponent < 0 and -exponent in (0.5, 1, 2, 3, 4):
        return 1 / power(x, -exponent)
    if exponent == 0.5:
        return sqrt(x)
    if exponent in range(1, 9):
        return functools.reduce(operator.mul, [x] * int(exponent))
    return x.apply("power", exponent)


@functools.cache
def _slope_at_a_bound(is_tensor: bool) -> float:
    """Of clamp, in x. It is 1 up to torch 2.13; then 0 at a number, and 1/2 at a tensor."""
    with torch.inference_mode(False), torch.enable_grad():
        x = torch.zeros(1, dtype=torch.float32, requires_grad=True)
        clamped = x.clamp(min=x.detach()) if is_tensor else x.clamp(min=0)
        return torch.autograd.grad(clamped, x)[0].item()


def _limited(x: Symbol, bound: Operand, beyond: Callable[..., Symbol], slope: float) -> Symbol:
    """`beyond` compares x with the bound. A NaN in either comes through."""
    if not isinstance(bound, Symbol) and not math.isnan(bound):
        reached = {operator.lt: operator.le, operator.gt: operator.ge}[beyond]
        return where((beyond if slope else reached)(x, bound), bound, x)
    tie = x * slope + _in_rows_of(x, bound) * (1 - slope)
    return where(beyond(x, bound), bound, where(beyond(bound, x), x, tie))


@rule()
@continuous
def clamp(x: Symbol, min: Operand | None = None, max: Operand | None = None) -> Symbol:
    are_tensors = all(isinstance(bound, Symbol | None) for bound in (min, max))
    slope = _slope_at_a_bound(are_tensors)
    clamped = x if min is None else _limited(x, min, operator.lt, slope)
    clamped = clamped if max is None else _limited(clamped, max, operator.gt, slope)
    if not isinstance(min, Symbol) or not isinstance(max, Symbol):
        return clamped
    # Between equal bounds torch shares nothing, and up to 2.13 the lower one has no gradient.
    with x.builder.continuous(smooth=True):
        lower = _in_rows_of(x, min)
        below = detach(lower) if slope == 1 else lower
        pinched = where(x < min, below, where(x > max, max, x))
        return where(lower.apply("equal", max), pinched, clamped)


def _in_rows_of(x: Symbol, other: Operand) -> Symbol:
    """`other`, broadcast with x. Arithmetic on constants alone would belong to no row."""
    return where(x, other, other)


@rule()
@continuous
def maximum(a: Symbol, b: Symbol) -> Symbol:
    return where(a < b, b, where(a > b, a, (a + b) / 2))  # a tie shares the gradient


@rule()
@continuous
def minimum(a: Symbol, b: Symbol) -> Symbol:
    return where(a < b, a, where(a > b, b, (a + b) / 2))


def _signs(x: Symbol) -> Symbol:
    """-1 or 1. Unlike abs, x times this has a slope at 0."""
    with x.builder.continuous(smooth=True):
        return where(x < 0, -1, 1)


@rule()
def trunc(x: Symbol) -> Symbol:
    return _signs(x) * (_signs(x) * x).apply("floor")


@rule()
def remainder(a: Operand, other: Operand) -> Symbol:
    return _builder_of(a, other).apply("remainder", a, other)


@rule()
def floor_divide(a: Operand, other: Operand) -> Symbol:
    return _builder_of(a, other).apply("floor_divide", a, other)


@rule()
def fmod(a: Symbol, other: Operand) -> Symbol:
    if isinstance(other, Symbol):
        other = _in_rows_of(a, other)
    size = _signs(other) * other if isinstance(other, Symbol) else abs(other)
    return _signs(a) * remainder(_signs(a) * a, size)


@rule()
def div(a: Any, other: Operand, *, rounding_mode: str | None = None) -> Symbol:
    if rounding_mode == "floor":
        return floor_divide(a, other)
    return trunc(a / other) if rounding_mode == "trunc" else a / other


@rule("round")
def nearest(x: Symbol) -> Symbol:
    """Halves go to the even neighbour."""
    below = x.apply("floor")
    fraction = x - below
    with x.builder.continuous(smooth=True):  # ties lie on the switch that follows
        is_tie, is_odd = fraction.apply("equal", 0.5), remainder(below, 2)
    return below + where(is_tie, is_odd, fraction > 0.5)


@rule()
def heaviside(x: Symbol, values: Symbol) -> Symbol:
    return where(x.apply("equal", 0), values, x > 0)


@rule("fdefast._operators.mittag_leffler.mittag_leffler")
def mittag_leffler(z: Operand, alpha: Operand, beta: Operand) -> Symbol:
    return _builder_of(z, alpha, beta).apply("mittag_leffler", z, alpha, beta)


@rule("fdefast._recording.shared_time.shared_time")
def shared_time(t: Symbol) -> Symbol:
    return t.builder.shared(t).moved("reshape", ())


def _builder_of(*operands: Operand) -> Builder:
    return next(x.builder for x in operands if isinstance(x, Symbol))


def _of_two(function: Callable[[Symbol, Symbol], Symbol]) -> Callable[..., Symbol]:
    def checked(a: Symbol, other: Symbol) -> Symbol:
        if not isinstance(other, Symbol):
            raise TypeError
        return function(a, other)

    return checked


def scaled(x: Any, factor: Operand) -> Any:
    return x if factor == 1 else x * factor


RULES |= {
    "add": lambda a, other, *, alpha=1: a + scaled(other, alpha),
    "sub": lambda a, other, *, alpha=1: a - scaled(other, alpha),
    "mul": lambda a, other: a * other,
    "neg": operator.neg,
    "__rsub__": lambda a, b: b - a,
    "__rdiv__": lambda a, b: 1 / a * b,  # as torch rounds it
    "__rmod__": lambda a, b: remainder(b, a),
    "__rfloordiv__": lambda a, b: floor_divide(b, a),
    "frac": lambda x: x - trunc(x),
    "__rpow__": lambda a, b: power(b, a),
    "reciprocal": lambda x: 1 / x,
    "square": lambda x: x * x,
    "rsqrt": lambda x: 1 / sqrt(x),
    "exp2": lambda x: power(2, x),
    "tan": lambda x: x.apply("sin") / x.apply("cos"),
    "sinh": lambda x: (x.apply("expm1") - (-x).apply("expm1")) / 2,
    "cosh": lambda x: (exp(x) + exp(-x)) / 2,
    "sign": lambda x: (x > 0) - (x < 0),
    "ceil": lambda x: -(-x).apply("floor"),
    "lerp": lambda a, end, weight: a + (end - a) * weight,
    "addcmul": lambda a, b, c, *, value=1: a + scaled(b * c, value),
    "addcdiv": lambda a, b, c, *, value=1: a + scaled(b / c, value),
    "clamp_min": lambda x, min: clamp(x, min),
    "clamp_max": lambda x, max: clamp(x, None, max),
    "max": _of_two(maximum),
    "min": _of_two(minimum),
    "masked_fill": lambda x, mask, value: where(mask, value, x),
}


def per_channel(values: Symbol, x: Symbol) -> Symbol:
    return values.moved("reshape", -1, *[1] * (x.ndim - 2))


def affine(x: Symbol, weight: Symbol | None, bias: Symbol | None) -> Symbol:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias
