"""Torch's arithmetic in terms of the machine's ops. A rule has its torch function's signature."""

import contextlib
import functools
import math
import operator
import string
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .._kernels.graph import Matrix
from .symbols import Builder, Symbol
from .trace import Unsupported

RULES: dict[str, Any] = {}
Dims = int | Sequence[int] | None
Operand = Symbol | float


def rule(*names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        RULES.update(dict.fromkeys(names or (function.__name__,), function))
        return function

    return register


def _continuous(function: Callable[..., Symbol], smooth: bool = False) -> Callable[..., Symbol]:
    """For a rule whose comparisons make kinks. All others count as switches, where f may jump."""

    @functools.wraps(function)
    def marked(x: Symbol, *arguments: Any, **options: Any) -> Symbol:
        with x.builder.continuous(smooth):
            return function(x, *arguments, **options)

    return marked


_smooth = functools.partial(_continuous, smooth=True)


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
@_continuous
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
@_continuous
def maximum(a: Symbol, b: Symbol) -> Symbol:
    return where(a < b, b, where(a > b, a, (a + b) / 2))  # a tie shares the gradient


@rule()
@_continuous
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


def _scaled(x: Any, factor: Operand) -> Any:
    return x if factor == 1 else x * factor


RULES |= {
    "add": lambda a, other, *, alpha=1: a + _scaled(other, alpha),
    "sub": lambda a, other, *, alpha=1: a - _scaled(other, alpha),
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
    "addcmul": lambda a, b, c, *, value=1: a + _scaled(b * c, value),
    "addcdiv": lambda a, b, c, *, value=1: a + _scaled(b / c, value),
    "clamp_min": lambda x, min: clamp(x, min),
    "clamp_max": lambda x, max: clamp(x, None, max),
    "max": _of_two(maximum),
    "min": _of_two(minimum),
    "masked_fill": lambda x, mask, value: where(mask, value, x),
}
COMPARISONS: dict[str, Callable[..., Symbol]] = {
    "lt": operator.lt,
    "le": operator.le,
    "gt": operator.gt,
    "ge": operator.ge,
    "eq": lambda a, b: a.apply("equal", b),
    "ne": lambda a, b: 1 - a.apply("equal", b),
}
# On booleans, which the machine holds as 0 and 1.
LOGIC: dict[str, Callable[..., Symbol]] = {
    "logical_not": lambda a: 1 - a,
    "logical_and": operator.mul,
    "logical_or": lambda a, b: where(a, 1, b),
    "logical_xor": lambda a, b: (a - b) * (a - b),
    "any": _smooth(lambda a, *axes, **options: total(a, *axes, **options) > 0),
    "all": _smooth(lambda a, *axes, **options: total(1 - a, *axes, **options) < 1),
}
RULES |= COMPARISONS | LOGIC
SYNONYMS = {
    "subtract": "sub", "multiply": "mul", "divide": "div", "true_divide": "div", "negative": "neg",
    "__rtruediv__": "__rdiv__", "__pow__": "pow", "__ipow__": "pow", "__mod__": "remainder",
    "__imod__": "remainder", "__floordiv__": "floor_divide", "__ifloordiv__": "floor_divide",
    "absolute": "abs", "expit": "sigmoid", "clip": "clamp", "fix": "trunc", "sgn": "sign",
    "__eq__": "eq", "__ne__": "ne", "not_equal": "ne", "less": "lt", "less_equal": "le",
    "greater": "gt", "greater_equal": "ge", "mm": "matmul", "bmm": "matmul", "mv": "matmul",
    "dot": "matmul", "__matmul__": "matmul",
}  # fmt: skip
# What these mean where their result is boolean.
SYNONYMS_FOR_BOOLEANS = {
    **{
        spelling.format(op): f"logical_{op}"
        for op in ("and", "or", "xor")
        for spelling in ("__{}__", "__i{}__", "__r{}__", "bitwise_{}")
    },
    "__invert__": "logical_not",
    "bitwise_not": "logical_not",
    "mul": "logical_and",
    "add": "logical_or",
}


# Activations


@rule()
@_continuous
def elu(x: Symbol, alpha: float = 1.0) -> Symbol:
    return x.apply("elu") if alpha == 1 else where(x > 0, x, x.apply("elu") * alpha)


@rule()
@_continuous
def celu(x: Symbol, alpha: float = 1.0) -> Symbol:
    return where(x > 0, x, (where(x > 0, 0, x) / alpha).apply("expm1") * alpha)


@rule()
@_continuous
def leaky_relu(x: Symbol, negative_slope: float = 0.01) -> Symbol:
    return where(x > 0, x, x * negative_slope)


@rule()
def softplus(x: Symbol, beta: float = 1.0, threshold: float = 20.0) -> Symbol:
    z = _scaled(x, beta)
    # It jumps by exp(-threshold), which is negligible from the default on.
    with x.builder.continuous(smooth=True) if threshold >= 20 else contextlib.nullcontext():
        is_linear = z > threshold
    curved = exp(where(is_linear, threshold, z)).apply("log1p")
    return where(is_linear, x, _scaled(curved, 1 / beta))


@rule()
def gelu(x: Symbol, approximate: str = "none") -> Symbol:
    if approximate == "tanh":
        return x * sigmoid(x * (x * x * 0.044715 + 1) * math.sqrt(8 / math.pi))
    return x * ((x * math.sqrt(0.5)).apply("erf") * 0.5 + 0.5)


@rule()
@_continuous
def hardtanh(x: Symbol, min_val: float = -1.0, max_val: float = 1.0) -> Symbol:
    return where(x <= min_val, min_val, where(x >= max_val, max_val, x))


@rule()
@_continuous
def prelu(x: Symbol, weight: Symbol) -> Symbol:
    return where(x > 0, x, x * _per_channel(weight, x))


@rule()
def glu(x: Symbol, dim: int = -1) -> Symbol:
    value, gate = (Symbol(x.builder, half) for half in x.entries.chunk(2, dim))
    return value * sigmoid(gate)


RULES |= {
    "selu": lambda x: elu(x, 1.6732632423543772) * 1.0507009873554805,
    "silu": lambda x: x * sigmoid(x),
    "mish": lambda x: x * tanh(softplus(x, threshold=40)),
    "log_sigmoid": lambda x: -softplus(-x, threshold=40),
    "softsign": lambda x: x / (x.apply("abs") + 1),
    "tanhshrink": lambda x: x - tanh(x),
    "relu6": lambda x: hardtanh(x, 0, 6),
    "hardswish": lambda x: x * hardtanh(x + 3, 0, 6) / 6,
}


# Reductions and normalisation


@rule("sum")
def total(x: Symbol, dim: Dims = None, keepdim: bool = False) -> Symbol:
    if x.ndim == 0:
        return x.moved("clone")
    chosen = [dim] if isinstance(dim, int) else dim or range(x.ndim)
    dims = sorted(d % x.ndim for d in chosen)
    kept = [d for d in range(x.ndim) if d not in dims]
    result = x.builder.sum_last(x.moved("permute", *kept, *dims).moved("flatten", len(kept)))
    shape = [1 if d in dims else size for d, size in enumerate(x.shape)]
    return result.moved("reshape", shape) if keepdim else result


@rule()
def mean(x: Symbol, *arguments: Any, **options: Any) -> Symbol:
    result = total(x, *arguments, **options)
    return result / (x.shape.numel() // result.shape.numel())


@rule("norm", "vector_norm")
def norm(
    x: Symbol, p: Any = None, dim: Dims = None, keepdim: bool = False, *, ord: Any = None
) -> Symbol:
    p = p if ord is None else ord
    one_axis = isinstance(dim, int)
    if not (p in (None, "fro") or (p == 2 and one_axis)):
        raise TypeError
    squares = total(x * x, dim, keepdim)
    return where(squares, sqrt(where(squares, squares, 1)), 0)  # no gradient at 0, as in torch


@rule()
def normalize(x: Symbol, p: float = 2, dim: Dims = 1, eps: float = 1e-12) -> Symbol:
    return x / clamp(norm(x, p, dim, True), eps)


@rule()
def diff(x: Symbol, n: int = 1, dim: int = -1) -> Symbol:
    for _ in range(n):
        length = x.shape[dim] - 1
        x = x.moved("narrow", dim, 1, length) - x.moved("narrow", dim, 0, length)
    return x


@rule()
@_smooth
def softmax(x: Symbol, dim: int, _stacklevel: int = 0) -> Symbol:
    if dim is None:
        raise TypeError
    top = detach(x)
    while (length := top.shape[dim]) > 1:
        half = (length + 1) // 2
        low, high = (top.moved("narrow", dim, start, half) for start in (0, length - half))
        top = where(low < high, high, low)
    grown = exp(x - top)
    return grown / total(grown, dim, True)


def _per_channel(values: Symbol, x: Symbol) -> Symbol:
    return values.moved("reshape", -1, *[1] * (x.ndim - 2))


def _affine(x: Symbol, weight: Symbol | None, bias: Symbol | None) -> Symbol:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


@rule()
def layer_norm(
    x: Symbol,
    normalized_shape: Sequence[int],
    weight: Symbol | None = None,
    bias: Symbol | None = None,
    eps: float = 1e-5,
) -> Symbol:
    dims = range(-len(normalized_shape), 0)
    centred = x - mean(x, dims, True)
    return _affine(centred / sqrt(mean(centred * centred, dims, True) + eps), weight, bias)


@rule()
def batch_norm(
    x: Symbol,
    running_mean: Symbol,
    running_var: Symbol,
    weight: Symbol | None = None,
    bias: Symbol | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Symbol:
    if training:
        raise Unsupported("it uses batch norm in training mode, which mixes the rows of the batch")
    centre, variance = _per_channel(running_mean, x), _per_channel(running_var, x)
    weight, bias = (v and _per_channel(v, x) for v in (weight, bias))
    spread = sqrt(variance.moved("expand", x.shape) + eps)
    return _affine((x - centre) / spread, weight, bias)


# Products


def _as_matrix(x: Symbol, transposed: bool, bias: int | None = None) -> Matrix | None:
    if x.offset is None or x.ndim != 2:
        return None
    rows, columns = reversed(x.shape) if transposed else x.shape
    return Matrix(x.offset, rows, columns, transposed, bias)


@rule()
def matmul(a: Symbol, b: Symbol) -> Symbol:
    if matrix := _as_matrix(b, True):
        return a.builder.linear(a, matrix)
    if matrix := _as_matrix(a, False):
        if b.ndim == 1:
            return a.builder.linear(b, matrix)
        return a.builder.linear(b.moved("transpose", -1, -2), matrix).moved("transpose", -1, -2)
    if b.ndim == 1:
        return total(a * b, -1)
    if a.ndim == 1:
        return total(a.moved("unsqueeze", -1) * b, -2)
    return total(a.moved("unsqueeze", -1) * b.moved("unsqueeze", -3), -2)


@rule()
def linear(input: Symbol, weight: Symbol, bias: Symbol | None = None) -> Symbol:
    offset = bias.offset if bias and bias.shape == weight.shape[:1] else None
    if matrix := _as_matrix(weight, False, offset):
        return _affine(input.builder.linear(input, matrix), None, bias if offset is None else None)
    return _affine(matmul(input, weight.moved("t")), None, bias)


@rule()
def einsum(equation: str, *operands: Any) -> Symbol:
    factors = operands[0] if isinstance(operands[0], list | tuple) else operands
    left, arrow, output = equation.replace(" ", "").partition("->")
    inputs = left.split(",")
    spare = "".join(axis for axis in string.ascii_letters if axis not in equation)
    counts = [x.ndim - len(own.replace("...", "")) for x, own in zip(factors, inputs, strict=True)]
    inputs = [own.replace("...", spare[:n][::-1]) for own, n in zip(inputs, counts, strict=True)]
    output = output.replace("...", spare[: max(counts)][::-1])
    if not arrow or any(len(set(axes)) < len(axes) for axes in inputs):
        raise TypeError
    axes = "".join(dict.fromkeys(output + "".join(inputs)))

    def aligned(x: Symbol, own: str) -> Symbol:
        missing = "".join(axis for axis in axes if axis not in own)
        padded = x.entries.reshape(*x.shape, *[1] * len(missing))
        return Symbol(x.builder, padded.permute([(own + missing).index(axis) for axis in axes]))

    product = functools.reduce(operator.mul, map(aligned, factors, inputs))
    summed = range(len(output), len(axes))
    return total(product, summed) if summed else product


@rule()
def cross(a: Symbol, other: Symbol, dim: int) -> Symbol:
    if dim is None:
        raise TypeError

    def turned(x: Symbol, by: int) -> Symbol:
        return Symbol(x.builder, torch.roll(x.entries, -by, dim))

    return turned(a, 1) * turned(other, 2) - turned(a, 2) * turned(other, 1)


RULES |= {
    "__rmatmul__": lambda a, b: matmul(b, a),
    "addmm": lambda bias, a, b: matmul(a, b) + bias,
}
