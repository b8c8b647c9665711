"""Batches of Gauss-Jacobi rules as a differentiable op."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._torch_internals import outside_torch_func
from . import ops
from .native import has_kernels, launch
from .tracking import is_tracked

# Within these limits the kernel's polynomials cannot overflow.
MOST_NODES = 4096
LARGEST_EXPONENT = 100


def _compute(p: Tensor, q: Tensor, n: int, with_slopes: bool) -> tuple[Tensor, Tensor, Tensor]:
    if not has_kernels(p.device):
        nodes, weights, slopes = _compute(p.cpu(), q.cpu(), n, with_slopes)
        return nodes.to(p.device), weights.to(p.device), slopes.to(p.device)
    rules = len(p)
    made = launch(
        "gauss_jacobi",
        p,
        p=p.contiguous(),
        q=q.contiguous(),
        rules=rules,
        n=n,
        with_slopes=with_slopes,
    )
    # Forward mode and in-place ops refuse views that a Function returns.
    slopes = made["slopes"].resize_(2 * with_slopes, 2, rules, n)
    return made["nodes"].resize_(rules, n), made["weights"].resize_(rules, n), slopes


def _fake(p: Tensor, q: Tensor, n: int, with_slopes: bool) -> tuple[Tensor, Tensor, Tensor]:
    shape = (p.shape[0], n)
    return p.new_empty(shape), p.new_empty(shape), p.new_empty(2 * with_slopes, 2, *shape)


_rules = ops.define(
    "gauss_jacobi(Tensor p, Tensor q, int n, bool with_slopes) -> (Tensor, Tensor, Tensor)",
    _compute,
    _fake,
)


class _Rules(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(p: Tensor, q: Tensor, n: int) -> tuple[Tensor, Tensor, Tensor]:
        return _rules(p, q, n, True)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.mark_non_differentiable(output[2])
        ctx.save_for_backward(output[2], *inputs[:2])
        ctx.save_for_forward(output[2], *inputs[:2])

    @staticmethod
    def _slopes(ctx: Any) -> Tensor:
        slopes, p, q = ctx.saved_tensors
        return ops.final(slopes, "second derivative in a Jacobi exponent or an order", p, q)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor, None]:
        of_nodes, of_weights = _Rules._slopes(ctx)
        grad_p, grad_q = (of_nodes * grads[0] + of_weights * grads[1]).sum(-1)
        return grad_p, grad_q, None

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> tuple[Tensor, Tensor, None]:
        nodes, weights = (_Rules._slopes(ctx) * torch.stack(tangents[:2])[..., None]).sum(1)
        return nodes, weights, None


def beta_rules(p: Tensor, q: Tensor, n: int) -> tuple[Tensor, Tensor]:
    """Gauss rules for the densities proportional to u^(p-1) (1-u)^(q-1) on [0, 1].

    `p` and `q` are float64 vectors. Nodes and weights are (len(p), n), and each row of weights sums
    to 1. At p = 0 the rule and its derivative are the limits from above.
    """
    if is_tracked(p, q):
        return _Rules.apply(p, q, n)[:2]
    return _rules(p, q, n, False)[:2]


def beta_rule(p: float, q: float, n: int) -> tuple[np.ndarray, np.ndarray]:
    """One such rule, without the overhead of an op."""
    with outside_torch_func():
        of_p, of_q = torch.from_numpy(np.array([p])), torch.from_numpy(np.array([q]))
        made = launch("gauss_jacobi", of_p, p=of_p, q=of_q, rules=1, n=n, with_slopes=False)
        return made["nodes"].numpy(), made["weights"].numpy()
