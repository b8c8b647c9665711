"""Finds a part of a function that autograd cannot follow, and whose slope would count as zero.

Leaving autograd is often harmless, as for an index or the shift in a softmax. So it only raises a
suspicion, and the function's values decide.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._arguments import can_branch_on

_EXITS = frozenset(
    {Tensor.detach, Tensor.detach_, torch.detach, Tensor.data.__get__}  # type: ignore[attr-defined]
    | {Tensor.numpy, Tensor.__array__, Tensor.item, Tensor.tolist, Tensor.__float__}
    | {torch.tensor, Tensor.new_tensor}
)
_PLACES = 16  # that are tested, spread over the intervals and along them
_WIDTHS = (2**-5, 2**-9, 2**-13)  # as shares of an interval: wide beats rounding, narrow curvature
# Over steps of such different lengths, neither rounding, aliasing nor the error of the trapezoid
# rule can pass for one slope.
_STEPS = tuple(1.3**k for k in range(10))
_SCATTER = 0.25  # the most by which the steps may disagree on a missing slope, as a share of it
# A smaller share of the slope may be missing because fn is approximate, as a nested operator is.
_LEAST = {torch.float32: 1e-3, torch.float64: 1e-6}


class ExitWatch(TorchFunctionMode):
    """Notes whether any value leaves autograd."""

    has_seen_exit = False

    def call(self, fn: Callable[[Tensor], Tensor], points: Tensor) -> Tensor:
        with torch.set_grad_enabled(True), self:
            return fn(points)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Gradients are also off inside an autograd.Function, whose backward may be the last.
        if func in _EXITS or not torch.is_grad_enabled():
            self.has_seen_exit = True
        return func(*args, **(kwargs or {}))


@torch.no_grad()
def require_true_slopes(
    derivatives: Callable[[Tensor], list[Tensor]], first: Tensor, last: Tensor, axis: int
) -> None:
    """Raise unless each of the `derivatives` of some rows is the slope of the one before it.

    The rows are taken between `first` and `last`, which differ along `axis`.
    """
    if not (len(last) and can_branch_on(first) and can_branch_on(last)):
        return
    rows = _stencils(first.detach(), last.detach(), axis)
    steps, found = rows[..., axis, None].diff(dim=0), derivatives(rows)
    for order in range(1, len(found)):
        slopes, rises = found[order], found[order - 1].diff(dim=0)
        missing = rises / steps - (slopes[1:] + slopes[:-1]) / 2
        mean, sizes = missing.mean(0), slopes.abs().amax(0)
        # Values that stand still may have lost their change to rounding.
        is_steady = (((missing - mean).abs() < _SCATTER * mean.abs()) & (rises != 0)).all(0)
        is_wrong = is_steady & (
            mean.abs() > _LEAST[rows.dtype] * (sizes + sizes.nanmedian(0).values)
        )
        if can_branch_on(is_wrong) and is_wrong.any():
            stencil, output = is_wrong.nonzero()[0]
            given = slopes[:, stencil, output].mean()
            raise ValueError(
                f"autograd cannot follow all of fn: near {rows[0, stencil, axis]:.6g} its "
                f"derivative of order {order} is {given + mean[stencil, output]:.4g}, but autograd "
                f"gives {given:.4g}. Write fn in torch operations, without detach() or NumPy, or "
                f"use fdefast.sampled on its values. Gradients in alpha, t and t0 take one "
                f"derivative more than the result itself."
            )


def _stencils(first: Tensor, last: Tensor, axis: int) -> Tensor:
    """Short runs of rows inside the intervals, as (points, stencils, inputs)."""
    by_length = (last - first)[:, axis].argsort()
    shares = (torch.arange(_PLACES).to(last) + 0.5) / _PLACES
    chosen = by_length[(shares * len(last)).long()]
    offsets = last.new_tensor((0, *_STEPS)).cumsum(0) / sum(_STEPS) - 0.5
    fractions = shares + offsets[:, None, None] * last.new_tensor(_WIDTHS)[:, None]
    return (first[chosen] + fractions[..., None] * (last - first)[chosen]).flatten(1, 2)
