"""The Caputo history sum over whole sequences, on even and uneven grids."""

import enum
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from . import ops
from .native import launch, processor
from .tracking import is_tracked

WIDEST_GRID = 1e100  # the span over the shortest step; the number of modes grows with its logarithm
MOST_STEPS = 2**31 - 1
_CHUNK = 64  # as in csrc/core/causal_tile.h
_LARGEST_MATRIX = 1024  # steps; beyond, following the modes of an uneven grid is cheaper


class Rule(enum.IntEnum):
    """What the integrand does between samples, the first three numbered as in the kernels."""

    RECTANGLE = 0  # it is x[j] from t[j] to t[j + 1]
    TRAPEZOID = 1  # it is linear
    GRUNWALD = 2  # the Grunwald-Letnikov sum, on even grids and for orders up to 1
    SLOPES = 3  # it is the slope of the broken line through x: RECTANGLE on the differences


class Grid(NamedTuple):
    """Increasing times, with what a launch must know of them without asking the device."""

    h: float  # the shortest step
    span: float
    times: Tensor | None = None  # float64; None where all steps are h


def _shape(x: Tensor, alpha: Tensor, dim: int, rule: int, adjoint: bool) -> list[int]:
    shape = [len(alpha), *x.shape[1:]]
    if rule != Rule.SLOPES:
        shape[dim] += -1 if adjoint else 1
    return shape


def _is_short(steps: int, series: int, inner: int) -> bool:
    """Whether the CPU is faster with a series to each lane, as in csrc/core/causal_short.h."""
    return series >= 1024 and steps <= (_CHUNK if inner >= 16 else 12)


def _compute(
    x: Tensor,
    alpha: Tensor,
    t: Tensor | None,
    h: float,
    span: float,
    dim: int,
    rule: int,
    adjoint: bool,
    slope: bool,
) -> Tensor:
    shape, of_slopes = _shape(x, alpha, dim, rule, adjoint), rule == Rule.SLOPES
    steps = x.shape[dim] - (adjoint or of_slopes)
    if steps == 0 or 0 in shape:
        return x.new_zeros(shape)
    series, inner = math.prod(shape[1:]) // shape[dim], math.prod(shape[dim + 1 :])
    short = _is_short(steps, series, inner) and not processor(x.device).on_gpu
    arguments: dict[str, Any] = {
        "x": x.contiguous(),
        "input_per_order": x.shape[0] > 1,
        "alpha": alpha.contiguous(),
        "orders": shape[0],
        "series": series,
        "steps": steps,
        "inner": inner,
        "short": short,
        "h": h,
        "rule": Rule.RECTANGLE if of_slopes else rule,
        "of_slopes": of_slopes,
        "adjoint": adjoint,
        "slope": slope,
    }
    if t is None and not short:
        kernel = "causal_sum"
        arguments |= launch("chunk_tables", x, **arguments)
    elif t is None or (steps <= _LARGEST_MATRIX and series >= 4 * steps):  # which repay the matrix
        kernel = "causal_product"
        identity = torch.eye(steps, dtype=x.dtype, device=x.device)[None]
        sums = _compute(identity, alpha, t, h, span, 2, arguments["rule"], False, slope)[..., 1:]
        if of_slopes:
            sums = (sums / (h if t is None else t.diff()[:, None])).to(x.dtype)
        padding = (0, -steps % _CHUNK) * 2
        arguments["matrix"] = pad(sums.mT.flip(1, 2) if adjoint else sums, padding).contiguous()
    else:
        kernel = "uneven_causal_sum"
        arguments |= {"t": t.contiguous(), "span": span}
    made = launch(kernel, x, **arguments)
    if "sums" not in made:  # long series were cut into segments, and only their totals are known
        made = launch(kernel, x, totals=made["totals"], **arguments)
    if of_slopes and adjoint:
        shape[dim] = 1
        zeros = x.new_zeros(shape)
        shape[dim] = steps
        return made["sums"].view(shape).diff(dim=dim, prepend=zeros, append=zeros).neg_()
    return made["sums"].resize_(shape)  # a view could not be changed in place later


def _fake(x: Tensor, alpha: Tensor, *settings: Any) -> Tensor:
    _, _, _, dim, rule, adjoint, _ = settings
    return x.new_empty(_shape(x, alpha, dim, rule, adjoint))


_OP = ops.define(
    "causal_sum(Tensor x, Tensor alpha, Tensor? t, float h, float span, int dim, int rule, "
    "bool adjoint, bool slope) -> Tensor",
    _compute,
    _fake,
)


@dataclass  # torch 2.11 cannot compile a frozen one
class _Map:
    """One of four linear maps: the sum or its d/dalpha, as it stands or transposed."""

    h: float
    span: float
    dim: int
    rule: int
    adjoint: bool = False
    slope: bool = False

    def transposed(self) -> "_Map":
        return _Map(self.h, self.span, self.dim, self.rule, not self.adjoint, self.slope)

    def differentiated(self) -> "_Map":
        if self.slope:
            raise NotImplementedError("fdefast has no second derivative of a sum in its order")
        return _Map(self.h, self.span, self.dim, self.rule, self.adjoint, True)

    def __call__(self, x: Tensor, alpha: Tensor, t: Tensor | None) -> Tensor:
        return (_CausalSum.apply if is_tracked(x, alpha) else _CausalSum.forward)(x, alpha, t, self)


def _dots(a: Tensor, b: Tensor) -> Tensor:
    """The inner product at each order."""
    if len(a) == 1:  # no array of products to allocate
        return torch.dot(a.reshape(-1), b.reshape(-1))[None]
    return (a * b).sum(tuple(range(1, a.ndim)))


class _CausalSum(torch.autograd.Function):
    """Each derivative of a map is another of the four, so it is differentiable in turn."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, alpha: Tensor, t: Tensor | None, map: _Map) -> Tensor:
        return _OP(x, alpha, t, map.h, map.span, map.dim, map.rule, map.adjoint, map.slope)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        *tensors, ctx.map = inputs
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> Any:
        x, alpha, t = ctx.saved_tensors
        of_x = of_alpha = None
        if gradient is not None and ctx.needs_input_grad[0]:
            of_x = ctx.map.transposed()(gradient, alpha, t).sum_to_size(x.shape)
        if gradient is not None and ctx.needs_input_grad[1]:
            of_alpha = _dots(gradient, ctx.map.differentiated()(x, alpha, t)).to(alpha.dtype)
        return of_x, of_alpha, None, None

    @staticmethod
    def jvp(ctx: Any, dx: Tensor | None, dalpha: Tensor | None, *_: None) -> Any:
        x, alpha, t = ctx.saved_tensors
        change = 0 if dx is None else ctx.map(dx, alpha, t)
        if dalpha is not None:
            dalpha = dalpha.to(x.dtype).view(-1, *[1] * (x.ndim - 1))
            change = change + dalpha * ctx.map.differentiated()(x, alpha, t)
        return change


def causal_sum(x: Tensor, alpha: Tensor, grid: Grid, rule: Rule, dim: int) -> Tensor:
    """The fractional integral of `x` from t[0] to each t[n], from the samples before n alone.

    `alpha` holds float64 orders in [0, 2]. `x` is float32 or float64, with a leading axis of one
    entry or of one for each order, and time along `dim >= 1`. The result has an entry for each
    order, and one more time than `x`, since it starts with the empty sum. The trapezoid rule's term
    in x[n] itself, x[n] (t[n] - t[n - 1])^alpha / Gamma(alpha + 2), is left to the caller.
    Under `Rule.SLOPES`, `x` has a sample at every time, and the slope before n takes x[n].

    Time and memory are linear in the length. Up to order 1 each weight is good to rounding; beyond,
    errors are relative to the largest weight.
    """
    return _Map(grid.h, grid.span, dim, int(rule))(x, alpha, grid.times)
