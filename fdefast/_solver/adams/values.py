"""Solves with ever more steps, until every number agrees with the solve before."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ..floors import JITTER
from ..plan import Plan
from .ladder import Ladder, Level
from .sides import Solved
from .weights import Adams

_NEAR_ONE = 0.01  # only at an order this close to 1 can a number decay to its own rounding
_FRONT_GROWTH = 8  # over the second half of the steps, of a number that a front is just reaching


class Result(NamedTuple):
    solved: Solved
    steps: int
    # Gradients have a looser tolerance, so they start from the first two solves that nearly agreed.
    levels: tuple[Level, Level]
    points: list[Tensor]  # of those two, if f is called


def checked_values(
    plan: Plan, ladder: Ladder, solve: Callable[[Adams], Solved | None]
) -> Result | None:
    coarse = ladder.first()
    if coarse is None:
        return None
    check, fine = solve(coarse.method), ladder.finer(coarse, plan.tuning.adams.first_ratio)
    close = None
    while fine:
        solved, difference = solve(fine.method), math.inf
        if check and solved:
            allowance = ladder.allowance(coarse, fine)
            jittered = fine.method._replace(jitter=JITTER * torch.finfo(solved.states.dtype).eps)
            difference = _difference(plan, solved, check, allowance, partial(solve, jittered))
            if not close and difference <= allowance * plan.tuning.adams.gradient_start:
                close = (coarse, fine), [x.points for x in (check, solved) if x.points is not None]
            if close and difference <= allowance:
                return Result(solved, fine.method.steps, *close)
        coarse, check, fine = fine, solved, ladder.after(coarse, fine, difference)
    return None


def _difference(
    plan: Plan,
    solved: Solved,
    check: Solved,
    allowance: float,
    with_jitter: Callable[[], Solved | None],
) -> float:
    """The largest of any number, in its tolerances."""
    growth, margin = solved.growth, plan.tuning.steps.noise_margin
    largest, limits = growth.peak.max(), torch.finfo(growth.peak.dtype)
    is_front = (growth.start == 0) & (growth.peak >= _FRONT_GROWTH * growth.early_peak)
    allowed = (plan.rtol * growth.peak).add_(plan.atol + limits.tiny / limits.eps)
    allowed += is_front * (2**-52 * largest)
    gap, rounding = _largest_gap(solved, check), margin * plan.eps * largest
    errors = gap / allowed
    failing = torch.where(errors > allowance, gap, 0).max()
    difference, beyond_rounding = torch.stack([errors.max(), failing - rounding]).tolist()
    if not math.isfinite(difference + beyond_rounding):
        return math.inf
    if beyond_rounding > 0 or (difference <= allowance and not _may_have_died_out(plan, solved)):
        return difference
    # Other roundings show a number that is only the difference of far larger ones, which is allowed
    # its noise. They also bring back one that has rounded to zero, if it should have grown again.
    again = with_jitter()
    if again is None:
        return math.inf
    noise = _largest_gap(solved, again)
    allowed += (margin * noise).clamp_(max=rounding)
    return (torch.maximum(gap, noise) / allowed).max().nan_to_num(math.inf, math.inf).item()


def _largest_gap(one: Solved, other: Solved) -> Tensor:
    return (one.states - other.states).abs_().amax(1)


def _may_have_died_out(plan: Plan, solved: Solved) -> bool:
    if abs(plan.problem.alpha.item() - 1) > _NEAR_ONE:
        return False
    rounding = plan.tuning.steps.noise_margin * plan.eps * solved.growth.peak
    return bool((solved.states[:, -1].abs() < rounding).any())
