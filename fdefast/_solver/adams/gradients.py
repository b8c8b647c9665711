"""Takes the gradients of ever finer solves, until they agree with those of the solve before."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .. import floors
from ..not_finite import are_finite, may_overflow, stored_entries
from ..plan import Plan
from .ladder import Ladder, Level
from .sides import Gradients, Side

_OF_START, _OWN = 2, 4  # in Gradients: those of y0 and dy0, and all before those of f's tensors
_ABOVE_NOISE = 10  # a difference of this many times the effect of other roundings is rounding too


class Refinement(NamedTuple):
    plan: Plan
    side: Side
    ladder: Ladder
    levels: tuple[Level, Level]  # of the forward pass's check and solution
    share: float  # of its largest entry, by which a gradient may be off


def checked_gradients(
    refinement: Refinement, cotangent: Tensor, kept: Sequence[Tensor]
) -> Gradients | None:
    """None if no explicit solve gives them. `kept` are both solves' points, for a called f."""
    plan, side, ladder, (coarse, fine), _ = refinement
    first_method, (first_points, points) = coarse.method, kept or (None, None)

    def on_first(seeds: Tensor) -> Gradients | None:
        return side.gradients(first_method, first_points, seeds)

    check = on_first(cotangent)
    judge = _Judge(refinement, cotangent, check, on_first)
    may_be_infinite = may_overflow(plan) or not are_finite(cotangent)
    trend = 0.0  # the error that the last two solves predict; it guards against agreement by chance
    while True:
        found, difference = side.gradients(fine.method, points, cotangent), math.inf
        for gradients in (found, check) if may_be_infinite else ():
            if gradients and not are_finite(*gradients):  # shorter steps would not help
                return gradients
        if check and found:
            allowance = min(ladder.gradient_allowance(coarse, fine), 1.0)
            difference = judge.difference(found, check, allowance)
            if difference <= allowance and trend <= 1:
                return found
        if (finer := ladder.after_gradients(coarse, fine, difference)) is None:
            return None
        trend = ladder.gradient_trend(coarse, fine, difference, finer)
        coarse, check, fine = fine, found, finer
        if kept:
            if (solved := side.solve(fine.method, None)) is None:
                return None
            points = solved.points


class _Judge:
    """Each floor costs one more backward pass on the coarsest steps, so it waits until needed."""

    def __init__(
        self,
        refinement: Refinement,
        cotangent: Tensor,
        first: Gradients | None,
        on_first: Callable[[Tensor], Gradients | None],
    ) -> None:
        self._tuning, self._share = refinement.plan.tuning, refinement.share
        self._cotangent, self._first, self._on_first = cotangent, first, on_first
        self._floor: np.ndarray | float = 1e-300
        self._has_random_sizes = self._has_noise = False

    def difference(self, found: Gradients, check: Gradients, allowance: float) -> float:
        """The largest of any tensor, in its tolerances."""
        sizes, gaps = _largest_entries(found), _largest_entries(_differences(found, check))
        counts = np.array([0 if x is None else x.numel() for x in found])
        shares = self._share * np.where(counts < floors.NETWORK, self._tuning.adams.scalar_share, 1)

        def worst() -> float:
            return float((gaps / (shares * sizes + self._floor)).max())

        is_network = counts[_OWN:].sum() >= floors.NETWORK
        if is_network and not self._has_random_sizes and worst() > allowance:
            self._has_random_sizes = True
            if random := self._on_first(floors.with_random_signs(self._cotangent)):
                self._floor += shares * self._tuning.checks.cancellation * _largest_entries(random)
        # A gradient that is zero but for rounding differs from its check by its own size.
        if not self._has_noise and (gaps > floors.SHAPELESS * sizes).any() and worst() > allowance:
            self._has_noise, factor = True, math.sqrt(2)  # it changes every rounding
            if self._first and (other := self._on_first(self._cotangent * factor)):
                noise = _largest_entries(_differences(self._first, other, 1 / factor))
                noise[:_OF_START] = 0  # collocation can resolve one that has only decayed
                self._floor += _ABOVE_NOISE * noise
        return worst()


def _differences(left: Gradients, right: Gradients, factor: float = 1) -> Gradients:
    pairs = zip(left, right, strict=True)
    return [None if x is None or y is None else x.add(y, alpha=-factor) for x, y in pairs]


def _largest_entries(gradients: Gradients) -> np.ndarray:
    """With one wait for each device."""
    sizes = np.zeros(len(gradients))
    tensors = {k: stored_entries(x) for k, x in enumerate(gradients) if x is not None}
    for device in {x.device for x in tensors.values()}:
        if own := {k: x for k, x in tensors.items() if x.device == device and x.numel()}:
            sizes[list(own)] = torch.stack([x.abs().max().double() for x in own.values()]).tolist()
    return sizes
