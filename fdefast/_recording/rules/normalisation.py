"""Normalisation layers, and softmax."""

from collections.abc import Sequence

import torch

from ..symbols import Symbol
from ..trace import Unsupported
from .arithmetic import affine, clamp, detach, exp, per_channel, sqrt, where
from .reductions import mean, norm, total
from .registry import Dims, rule, smooth


@rule()
def normalize(x: Symbol, p: float = 2, dim: Dims = 1, eps: float = 1e-12) -> Symbol:
    return x / clamp(norm(x, p, dim, True), eps)


@rule()
@smooth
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


def _over_rms(x: Symbol, dims: Dims, eps: float) -> Symbol:
    return x / sqrt(mean(x * x, dims, True) + eps)


def _standardised(x: Symbol, dims: Dims, eps: float) -> Symbol:
    return _over_rms(x - mean(x, dims, True), dims, eps)


@rule()
def layer_norm(
    x: Symbol,
    normalized_shape: Sequence[int],
    weight: Symbol | None = None,
    bias: Symbol | None = None,
    eps: float = 1e-5,
) -> Symbol:
    return affine(_standardised(x, range(-len(normalized_shape), 0), eps), weight, bias)


@rule()
def group_norm(
    x: Symbol,
    num_groups: int,
    weight: Symbol | None = None,
    bias: Symbol | None = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> Symbol:
    groups = _standardised(x.moved("reshape", x.shape[0], num_groups, -1), -1, eps)
    return affine(
        groups.moved("reshape", x.shape), *(v and per_channel(v, x) for v in (weight, bias))
    )


@rule()
def rms_norm(
    x: Symbol,
    normalized_shape: Sequence[int],
    weight: Symbol | None = None,
    eps: float | None = None,
) -> Symbol:
    eps = torch.finfo(x.builder.dtype).eps if eps is None else eps
    return affine(_over_rms(x, range(-len(normalized_shape), 0), eps), weight, None)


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
    centre, variance = per_channel(running_mean, x), per_channel(running_var, x)
    weight, bias = (v and per_channel(v, x) for v in (weight, bias))
    spread = sqrt(variance.moved("expand", x.shape) + eps)
    return affine((x - centre) / spread, weight, bias)
