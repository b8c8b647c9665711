"""Gauss-Jacobi rules on [-1, 1]."""

import math
import numbers
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._arguments import float_tensor, moved, require_all
from .._kernels.gauss_jacobi import LARGEST_EXPONENT, MOST_NODES, beta_rule, beta_rules


def gauss_jacobi(n: int, a: Any, b: Any) -> tuple[Tensor, Tensor]:
    """The nodes `x` and weights `w` of the n-point Gauss-Jacobi rule.

        sum_j w[j] f(x[j]) = int_{-1}^{1} (1 - x)^a (1 + x)^b f(x) dx

    for every polynomial `f` of degree below `2 n`, as `scipy.special.roots_jacobi`.

    Args:
        n: the number of nodes, at most 4,096.
        a, b: exponents in (-1, 100]. Numbers, arrays or tensors that broadcast together.

    Returns:
        `x`, ascending, and `w`, both `(..., n)` and differentiable once in `a` and `b`. They have
        the dtype and device of the tensors among `a` and `b`, and are float64 where there is none.
    """
    n = node_count("n", n)
    are_numbers = all(isinstance(x, float | int) and -1 < x <= LARGEST_EXPONENT for x in (a, b))
    if are_numbers and not torch.compiler.is_compiling():
        u, w = beta_rule(b + 1.0, a + 1.0, n)
        w *= math.exp(_log_mass(b + 1.0, a + 1.0, math.lgamma))
        return torch.from_numpy(2 * u - 1), torch.from_numpy(w)
    dtypes = [x.dtype for x in (a, b) if isinstance(x, Tensor) and x.is_floating_point()]
    dtype = torch.promote_types(dtypes[0], dtypes[-1]) if dtypes else torch.float64
    a, b = float_tensor("a", a), float_tensor("b", b)
    for name, exponent in (("a", a), ("b", b)):
        valid = (exponent > -1) & (exponent <= LARGEST_EXPONENT)
        require_all(valid, exponent, f"{name} must be in (-1, {LARGEST_EXPONENT}]")
    device = b.device if a.is_cpu else a.device
    p, q = moved(b, device, torch.float64) + 1, moved(a, device, torch.float64) + 1
    try:
        p, q = torch.broadcast_tensors(p, q)
    except RuntimeError:
        raise ValueError(
            f"a and b must broadcast together, got shapes {tuple(a.shape)} and {tuple(b.shape)}"
        ) from None
    nodes, weights = (x.view(*p.shape, n) for x in beta_rules(p.flatten(), q.flatten(), n))
    mass = _log_mass(p, q, torch.lgamma).exp()
    return (2 * nodes - 1).to(dtype), (mass[..., None] * weights).to(dtype)


def _log_mass(p: Any, q: Any, lgamma: Callable[[Any], Any]) -> Any:
    """Of the weight function with exponents q - 1 and p - 1."""
    both = p + q
    return (both - 1) * math.log(2) + lgamma(p) + lgamma(q) - lgamma(both)


def node_count(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if not 1 <= int(value) <= MOST_NODES:
        raise ValueError(f"{name} must be from 1 to {MOST_NODES}, got {value}")
    return int(value)
