"""Activation functions."""

import contextlib
import math

from ..symbols import Symbol
from .arithmetic import exp, per_channel, scaled, sigmoid, tanh, where
from .registry import RULES, continuous, rule


@rule()
@continuous
def elu(x: Symbol, alpha: float = 1.0) -> Symbol:
    return x.apply("elu") if alpha == 1 else where(x > 0, x, x.apply("elu") * alpha)


@rule()
@continuous
def celu(x: Symbol, alpha: float = 1.0) -> Symbol:
    with x.builder.continuous(smooth=True):
        bounded = where(x > abs(alpha), 0, x)  # the branch that is not taken must not overflow
    return where(x > 0, x, (bounded / alpha).apply("expm1") * alpha)


@rule()
@continuous
def leaky_relu(x: Symbol, negative_slope: float = 0.01) -> Symbol:
    return where(x > 0, x, x * negative_slope)


@rule()
def softplus(x: Symbol, beta: float = 1.0, threshold: float = 20.0) -> Symbol:
    z = scaled(x, beta)
    # It jumps by exp(-threshold), which is negligible from the default on.
    with x.builder.continuous(smooth=True) if threshold >= 20 else contextlib.nullcontext():
        is_linear = z > threshold
    curved = exp(where(is_linear, threshold, z)).apply("log1p")
    return where(is_linear, x, scaled(curved, 1 / beta))


@rule()
def gelu(x: Symbol, approximate: str = "none") -> Symbol:
    if approximate == "tanh":
        return x * sigmoid(x * (x * x * 0.044715 + 1) * math.sqrt(8 / math.pi))
    return x * ((x * math.sqrt(0.5)).apply("erf") * 0.5 + 0.5)


@rule()
@continuous
def hardtanh(x: Symbol, min_val: float = -1.0, max_val: float = 1.0) -> Symbol:
    return where(x <= min_val, min_val, where(x >= max_val, max_val, x))


@rule()
@continuous
def prelu(x: Symbol, weight: Symbol) -> Symbol:
    return where(x > 0, x, x * per_channel(weight, x))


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
