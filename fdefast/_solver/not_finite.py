"""A backward pass that gets a cotangent which is not finite, or overflows, gives NaN.

That is routine in float16, and tells a GradScaler to skip the step and lower its scale.
"""

import math

import torch
from torch import Tensor

from .._kernels.cotangents import Gradients
from .plan import Plan

_HALF_EPS = torch.finfo(torch.float16).eps


def may_overflow(plan: Plan) -> bool:
    """Whether f computes in float16, which ends at 65504."""
    return plan.eps == _HALF_EPS


def are_finite(*tensors: Tensor | None) -> bool:
    return all(is_finite(stored_entries(x)) for x in tensors if x is not None)


def is_finite(dense: Tensor) -> bool:
    """A sum is the quickest test, but may overflow by itself."""
    return math.isfinite(abs(dense.sum().item())) or bool(dense.isfinite().all())


def stored_entries(gradient: Tensor) -> Tensor:
    if gradient.layout is torch.strided:
        return gradient
    return (gradient.coalesce() if gradient.is_sparse else gradient).values()


def as_nan(gradients: Gradients) -> list[Tensor | None]:
    return [None if x is None else x * math.nan for x in gradients]
