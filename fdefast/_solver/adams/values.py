"""Solves with ever more steps, until every number agrees with the solve before."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ..._switches import Traits
from ..floors import JITTER
from ..plan import Plan
from .ladder import Ladder, Level
from .sides import Solved
from .weights import Adams, Peaks

_NEAR_ONE = 0.01  # only at an order this close to 1 can a number decay to its own rounding
_NOISE_SHARE = 0.25  # of the tolerance, that one sample of the effect of rounding may take
_FRONT_GROWTH = 8  # over the second half of the steps, of a number that a front is just reaching
# Of the largest number: the least size of one that starts at zero in a network with kinks. A ReLU
# that only just opens gives it the small difference of far larger terms, and their errors.
_WAKING_SHARE = 0.01


class Result(NamedTuple):
    solved: Solved
    steps: int
    # Gradients have a looser tolerance, so they start from the first two solves that nearly agreed.
    levels: tuple[Level, Level]
    points: list[Tensor]  # of those two, if f is called


def checked_values(
    plan: Plan, traits: Traits, ladder: Ladder, solve: Callable[[Adams], Solved | None]
) -> Result | None:
    coarse, tuning, outputs = ladder.first(), plan.tuning.adams, plan.problem.times.shape[1]
    if coarse is None:
        return None
    check, fine = solve(coarse.method), ladder.finer(coarse, tuning.first_ratio)
    close, trend = None, math.inf
    while fine:
        solved, difference = solve(fine.method), math.inf
        if check and solved:
            allowance = ladder.allowance(coarse, fine)
            jittered = fine.method._replace(jitter=JITTER * torch.finfo(solved.states.dtype).eps)
            measured = _difference(plan, traits, solved, check, allowance, partial(solve, jittered))
            if measured is None:
                return None
            difference = measured
            # Two solves may agree by chance, so the two before must have led up to it.
            error = max(difference / allowance, trend)
            if not close and error <= tuning.gradient_start:
                points = [x.points for x in (check, solved) if x.points is not None]
                close = (coarse.without_probes(), fine.without_probes()), points
            if close and error <= 1:
                states = solved.states[:, :outputs].clone(memory_format=torch.contiguous_format)
                return Result(solved._replace(states=states), fine.method.steps, *close)
        finer = ladder.after(coarse, fine, difference)
        trend = ladder.trend(coarse, fine, difference, finer) if finer else math.inf
        coarse, check, fine = fine, solved, finer
    return None


def _allowed(plan: Plan, traits: Traits, growth: Peaks) -> Tensor:
    """The error that the contract allows each number."""
    largest, limits = growth.peak.max(), torch.finfo(growth.peak.dtype)
    floor = (growth.peak >= _FRONT_GROWTH * growth.early_peak) * (2**-52 * largest)
    if traits.has_kinks and traits.has_layers:
        floor += plan.rtol * (_WAKING_SHARE * largest - growth.peak).clamp_(min=0)
    floor *= growth.start == 0
    return floor.add_(growth.peak, alpha=plan.rtol).add_(plan.atol + limits.tiny / limits.eps)


def _difference(
    plan: Plan,
    traits: Traits,
    solved: Solved,
    check: Solved,
    allowance: float,
    with_jitter: Callable[[], Solved | None],
) -> float | None:
    """The largest of any number, in its tolerances. None if rounding alone passes them."""
    allowed, margin = _allowed(plan, traits, solved.growth), plan.tuning.steps.noise_margin
    gap, rounding = _largest_gap(plan, solved, check), margin * plan.eps * solved.growth.peak.max()
    errors = gap / allowed
    failing = torch.where(errors > allowance, gap, 0).max()
    difference, beyond_rounding = torch.stack([errors.max(), failing - rounding]).tolist()
    if not math.isfinite(difference + beyond_rounding):
        return math.inf
    may_dip = abs(plan.problem.alpha.item() - 1) <= _NEAR_ONE
    if beyond_rounding > 0 or (difference <= allowance and not may_dip):
        return difference
    # Other roundings show a number that is only the difference of far larger ones, which is allowed
    # its noise. They also show one that dips to its rounding and grows back.
    again = with_jitter()
    if again is None:
        return None
    noise = _largest_gap(plan, solved, again)
    allowed += (margin * noise).clamp_(max=rounding)
    # Shorter steps would not lessen that, but only give two solves more chances to agree.
    return (gap / allowed).max().item() if (noise <= _NOISE_SHARE * allowed).all() else None


def _largest_gap(plan: Plan, one: Solved, other: Solved) -> Tensor:
    gaps = (one.states - other.states).abs_()
    gaps[:, plan.problem.times.shape[1] :] /= plan.tuning.adams.probe_share
    return gaps.amax(1)
