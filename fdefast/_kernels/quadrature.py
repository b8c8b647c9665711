"""Placing a rule's nodes on many intervals and summing over them, as differentiable ops.

The kernels give values and first gradients. The plain torch forms serve torch.func, higher
derivatives and devices without kernels.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._torch_internals import is_transformed
from . import ops
from .native import empty, has_kernels, launch
from .tracking import is_tracked


def _launch(kernel: str, shape: tuple[int, ...], **tensors: Tensor) -> dict[str, Tensor]:
    orders, nodes, width = shape
    dense = {name: tensor.contiguous() for name, tensor in tensors.items()}
    like = next(iter(dense.values()))
    return launch(kernel, like, orders=orders, nodes=nodes, width=width, **dense)


def _place_compute(base: Tensor, span: Tensor, fractions: Tensor) -> Tensor:
    shape = (1, fractions.numel(), base.numel())
    placed = empty((shape[1], *base.shape), base)
    _launch("place_nodes", shape, base=base, span=span, fractions=fractions, placed=placed)
    return placed


def _place_backward_compute(grad: Tensor, span: Tensor, fractions: Tensor) -> tuple[Tensor, ...]:
    shape = (1, fractions.numel(), span.numel())
    made = _launch("place_nodes_backward", shape, grad=grad, span=span, fractions=fractions)
    grad_fractions = made["parts"].view(-1, shape[1]).sum(0)
    return made["grad_base"].view_as(span), made["grad_span"].view_as(span), grad_fractions


def _sum_compute(values: Tensor, weights: Tensor, length: Tensor, power: Tensor) -> Tensor:
    made = _launch(
        "weighted_sum", values.shape, values=values, weights=weights, length=length, power=power
    )
    # Unlike a view, the resized array can be changed in place.
    return made["total"].resize_(values.shape[0], values.shape[2])


def _sum_backward_compute(
    grad: Tensor, values: Tensor, weights: Tensor, length: Tensor, power: Tensor
) -> tuple[Tensor, ...]:
    orders, nodes, width = values.shape
    grad_values = empty(values.shape, values)
    made = _launch(
        "weighted_sum_backward",
        values.shape,
        grad=grad,
        values=values,
        weights=weights,
        length=length,
        power=power,
        grad_values=grad_values,
    )
    grad_length = made["grad_length"]
    return (
        grad_values,
        grad_length if orders == 1 else grad_length.view(orders, width).sum(0),
        made["parts"].view(-1, orders, nodes + 1).sum(0),
    )


_place = ops.define(
    "place_nodes(Tensor base, Tensor span, Tensor fractions) -> Tensor",
    _place_compute,
    lambda base, span, fractions: base.new_empty(*fractions.shape, *base.shape),
)
_place_backward = ops.define(
    "place_nodes_backward(Tensor grad, Tensor span, Tensor fractions) -> (Tensor, Tensor, Tensor)",
    _place_backward_compute,
    lambda grad, span, fractions: tuple(grad.new_empty(x.shape) for x in (span, span, fractions)),
)
_sum = ops.define(
    "weighted_sum(Tensor values, Tensor weights, Tensor length, Tensor power) -> Tensor",
    _sum_compute,
    lambda values, weights, length, power: values.new_empty(*power.shape, *length.shape),
)
_sum_backward = ops.define(
    "weighted_sum_backward(Tensor grad, Tensor values, Tensor weights, Tensor length, Tensor power)"
    " -> (Tensor, Tensor, Tensor)",
    _sum_backward_compute,
    lambda grad, values, weights, length, power: (
        grad.new_empty(values.shape),
        grad.new_empty(length.shape),
        grad.new_empty(weights.shape[0], weights.shape[1] + 1),
    ),
)


def _plain_place(base: Tensor, span: Tensor, fractions: Tensor) -> Tensor:
    return base + fractions.view(-1, *[1] * base.ndim) * span


def _plain_sum(values: Tensor, weights: Tensor, length: Tensor, power: Tensor) -> Tensor:
    is_empty, power = length == 0, power[:, None]
    total = (weights[..., None] * values).sum(1)
    limit = torch.where((power > 0) | (total == 0), 0, total.detach() * math.inf)
    scale = length.masked_fill(is_empty, 1) ** power
    return torch.where(is_empty & (power != 0), limit, total * scale)


def _plain_backward(form: Callable[..., Tensor], ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
    return torch.func.vjp(form, *ctx.saved_tensors)[1](grad)


class _Place(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(*inputs)
        return _place(*inputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, ...]:
        if torch.is_grad_enabled():
            return _plain_backward(_plain_place, ctx, *grads)
        return _place_backward(*grads, *ctx.saved_tensors[1:])


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(*inputs)
        return _sum(*inputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, ...]:
        if torch.is_grad_enabled():
            return _plain_backward(_plain_sum, ctx, *grads)
        grad_values, grad_length, grad_rule = _sum_backward(*grads, *ctx.saved_tensors)
        return grad_values, grad_rule[:, :-1], grad_length, grad_rule[:, -1]


def _is_compiled(tensor: Tensor) -> bool:
    return has_kernels(tensor.device) and tensor.numel() > 0 and not is_transformed()


def place_nodes(base: Tensor, span: Tensor, fractions: Tensor) -> Tensor:
    """`base + fractions[j] * span` along a new first axis. `base` and `span` have one shape."""
    if not _is_compiled(base):
        return _plain_place(base, span, fractions)
    return (_Place.apply if is_tracked(base, span, fractions) else _place)(base, span, fractions)


def weighted_sum(values: Tensor, weights: Tensor, length: Tensor, power: Tensor) -> Tensor:
    """`length[e] ** power[k] * sum_j weights[k, j] * values[k, j, e]`, as (k, e).

    Where `length` is 0 the value is the limit, and the infinite gradients are left out.
    """
    inputs = values, weights, length, power
    if not _is_compiled(values):
        return _plain_sum(*inputs)
    return (_Sum.apply if is_tracked(*inputs) else _sum)(*inputs)
