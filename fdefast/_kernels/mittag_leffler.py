"""The Mittag-Leffler kernels as a differentiable function of double-precision tensors."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad

from .._torch_internals import is_transformed, outside_torch_func, set_forward_mode
from . import ops
from .native import launch
from .tracking import is_tracked


def _fake(z: Tensor, alpha: Tensor, beta: Tensor, derivatives: bool) -> Tensor:
    shape = torch.broadcast_tensors(z, alpha, beta)[0].shape
    return z.new_empty((3, *shape) if derivatives else shape)


def _compute(z: Tensor, alpha: Tensor, beta: Tensor, derivatives: bool) -> Tensor:
    shared = alpha.numel() == beta.numel() == 1
    z, each_alpha, each_beta = torch.broadcast_tensors(z, alpha, beta)
    shape = (3, *z.shape) if derivatives else z.shape
    if z.numel() == 0:
        return z.new_empty(shape)
    made = launch(
        "mittag_leffler_derivatives" if derivatives else "mittag_leffler",
        alpha,
        count=z.numel(),
        shared=int(shared),
        re=z.real.contiguous(),
        im=z.imag.resolve_neg().contiguous() if z.is_complex() else None,
        alpha=(alpha if shared else each_alpha).contiguous(),
        beta=(beta if shared else each_beta).contiguous(),
    )
    return (torch.complex(made["re"], made["im"]) if z.is_complex() else made["re"]).view(shape)


_op = ops.define(
    "mittag_leffler(Tensor z, Tensor alpha, Tensor beta, bool derivatives) -> Tensor",
    _compute,
    _fake,
)


def _derivatives(inputs: Sequence[Tensor], wanted: Sequence[bool]) -> Iterator[tuple[int, Tensor]]:
    """The index of each wanted input among z, alpha and beta, with E's derivative in it."""
    run = _MittagLeffler.apply if is_transformed() else _op
    parts = run(*(x.detach() for x in inputs), True)
    if wanted[0]:
        yield 0, _differentiable_slope(parts[0], *inputs)
    missing = "derivative of mittag_leffler's gradient in alpha or beta"
    for index in (1, 2):
        if wanted[index]:
            yield index, ops.final(parts[index], missing, *inputs)


def _differentiable_slope(slope: Tensor, z: Tensor, alpha: Tensor, beta: Tensor) -> Tensor:
    if not torch.is_grad_enabled():
        return ops.final(slope, "second derivative of mittag_leffler under no_grad", z, alpha, beta)
    # This identity for dE/dz cancels at large z, so it lends only its graph to the kernel's value.
    shifted = alpha + beta
    twin = (evaluate(z, alpha, shifted - 1) + (1 - beta) * evaluate(z, alpha, shifted)) / alpha
    return slope + torch.where(twin.isfinite(), twin - twin.detach(), 0)


def _chain(change: Tensor, derivative: Tensor) -> Tensor:
    """Their product, to which an entry that overflowed and was then masked out adds nothing."""
    return change * torch.where((change == 0) & ~derivative.isfinite(), 0, derivative)


class _MittagLeffler(torch.autograd.Function):
    """The op with its rules. With `derivatives`, the inputs are detached and only vmap applies."""

    @staticmethod
    def forward(z: Tensor, alpha: Tensor, beta: Tensor, derivatives: bool) -> Tensor:
        return _op(z, alpha, beta, derivatives)

    @staticmethod
    def vmap(info: Any, dims: tuple[int | None, ...], *arguments: Any) -> tuple[Tensor, int]:
        *inputs, derivatives = arguments
        rank = max(x.ndim - (dim is not None) for x, dim in zip(inputs, dims, strict=False))
        for index, (x, dim) in enumerate(zip(inputs, dims, strict=False)):
            if dim is not None:  # the batch becomes one more axis to broadcast over
                inputs[index] = x.movedim(dim, 0)[:, *[None] * (rank + 1 - x.ndim)]
        return _MittagLeffler.apply(*inputs, derivatives), int(derivatives)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs[:3])
        ctx.save_for_forward(*inputs[:3])
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        inputs = ctx.saved_tensors
        grads: list[Tensor | None] = [None] * 4
        if grad is not None:
            for index, derivative in _derivatives(inputs, ctx.needs_input_grad):
                x, product = inputs[index], _chain(grad, derivative.conj())
                grads[index] = (product if x.is_complex() else product.real).sum_to_size(x.shape)
        return tuple(grads)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        # Torch turns forward mode off in here, so an outer jvp would see a constant.
        with set_forward_mode(True):
            inputs = [forward_ad.unpack_dual(x).primal for x in ctx.saved_tensors]
            derivatives = _derivatives(inputs, [t is not None for t in tangents])
            return sum(_chain(tangents[index], derivative) for index, derivative in derivatives)


def evaluate(z: Tensor, alpha: Tensor, beta: Tensor) -> Tensor:
    """E(z), broadcast, for float64 `alpha` and `beta` and a float64 or complex128 `z`."""
    return (_MittagLeffler.apply if is_tracked(z, alpha, beta) else _op)(z, alpha, beta, False)


def evaluate_array(z: np.ndarray, alpha: float, beta: float) -> np.ndarray:
    """E(z) for a float64 array that is not empty, without the overhead of an op."""
    with outside_torch_func():
        re, a, b = (torch.from_numpy(np.array(x, np.float64, order="C")) for x in (z, alpha, beta))
        made = launch("mittag_leffler", re, count=z.size, shared=1, re=re, alpha=a, beta=b)
        return made["re"].numpy().reshape(z.shape)
