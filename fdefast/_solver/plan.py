"""Turns a problem and its options into the settings of the collocation kernels."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from .._arguments import autocast_dtype, positive_number, real_tensor
from .._kernels.collocation import Outcome, node_table, nodes
from .._kernels.scheme import Steps
from . import stops, tuning
from .errors import SolverError
from .grid import memory_of, onto_grid
from .piecewise import piecewise_input
from .problem import Problem, Times

IMPLICIT_STAGES = {"trapezoid": 2, "l1": 1}
# Down to each rtol, the nodes of a step and of its check. With one node fewer, the check's error
# is often much like the solution's. But two fewer of twelve would set off needless refinements.
_STAGES = ((1e-5, 6, 4), (1e-9, 8, 6), (0, 12, 11))
_WIDEST_UNSEEN_PULSE = 1 / 20  # of the span
_MOST_PANELS = 10_000_000
_LOOSEST = 1e-2  # the share that atol counts as, for states that are all but zero


class Control(NamedTuple):
    """What the adaptive method is asked for."""

    rtol: float
    atol: float
    breakpoints: Times
    max_step: float
    is_checked: bool  # by a second solve
    asked_rtol: float | None  # None leaves it to the rounding of f

    def for_called_f(self, problem: Problem) -> "Control":
        """Autocast lowers a called f, but not a compiled one."""
        eps = _called_rounding(problem)
        return self._replace(rtol=_relative(problem, self.asked_rtol, self.atol, eps))


def _called_rounding(problem: Problem) -> float:
    lowered = problem.dtype is torch.float32 and autocast_dtype(problem.y0.device)
    return torch.finfo(lowered or problem.dtype).eps


def or_wider(dtype: torch.dtype) -> str:
    return "" if dtype is torch.float64 else ", or solve in float64"


def make_control(
    problem: Problem, rtol: Any, atol: Any, breakpoints: Any, max_step: Any, is_checked: bool
) -> Control:
    def tolerance(name: str, value: Any) -> float:
        is_zero = isinstance(value, int | float) and value == 0
        return 0.0 if is_zero else positive_number(name, value)

    absolute = 0.0 if atol is None else tolerance("atol", atol)
    asked = None if rtol is None else tolerance("rtol", rtol)
    relative = _relative(problem, asked, absolute, torch.finfo(problem.dtype).eps)
    jumps = np.zeros(0)
    if breakpoints is not None:
        jumps = real_tensor("breakpoints", breakpoints).double().numpy(force=True).ravel()
        if not np.isfinite(jumps).all():
            raise ValueError("breakpoints must be finite")
    cap = math.inf if max_step in (None, math.inf) else positive_number("max_step", max_step)
    if (problem.times.max() - problem.times[0, 0]) / cap > _MOST_PANELS:
        raise ValueError(f"max_step, {cap:.3g}, makes more than {_MOST_PANELS:,} steps: raise it")
    return Control(relative, absolute, jumps, cap, is_checked, asked)


def _relative(problem: Problem, rtol: float | None, atol: float, eps: float) -> float:
    """The relative tolerance for an f that rounds by `eps`."""
    if rtol is None:
        return 1e-8 if problem.dtype is torch.float64 else max(1e-4, 8 * eps)
    if rtol >= 1:
        raise ValueError(f"rtol must be below 1, not {rtol}")
    least = max(8 * eps, 1e-13)
    if rtol < least and not atol:
        raise SolverError(
            f"rtol = {rtol:.3g} cannot be met at the precision of f, whose rounding allows "
            f"{least:.2g}. Raise rtol{or_wider(problem.dtype)}.",
            float(problem.times[0, 0]),
        )
    return rtol


@functools.cache
def _widest_gap(stages: int) -> float:
    return float(np.diff(nodes(stages)).max())


@functools.cache
def _as_tensor(constants: tuning.Steps) -> torch.Tensor:
    return torch.tensor(constants, dtype=torch.float64, device="cpu")


class Plan:
    """`arguments` is what the kernels' Plan reads, but for the orders and what depends on f."""

    def __init__(
        self,
        problem: Problem,
        how: Control | Steps,
        variable: bool,
        highest_order: float,
        eps: float | None = None,
    ) -> None:
        self.problem, self.how, self.tuning = problem, how, tuning.TUNING
        self.t0 = problem.times.item(0)
        offsets = (
            onto_grid(problem, how)
            if problem.jumps and isinstance(how, Steps)
            else problem.times - self.t0
        )
        self.span, self.eps = max(offsets[:, -1].tolist()), eps or torch.finfo(problem.dtype).eps
        self.knots, self.samples, self.ramps = piecewise_input(
            problem, offsets, isinstance(how, Control)
        )
        self.highest_order, self.check_stages = highest_order, 0
        if isinstance(how, Steps):
            self.stages, self.rtol, self.atol = how.stages, self.eps, 0.0
            steps, longest, self.span = how.count, how.h, how.h * how.count
        else:
            self.rtol, self.atol, steps = how.rtol, how.atol, 0
            rough = how.rtol or (1e-4 if self.eps > 1e-10 else 1e-8)
            self.stages, fewer = next(x[1:] for x in _STAGES if rough >= x[0])
            self.check_stages = fewer if how.is_checked else 0
            unseen = 0.99 * self.span * _WIDEST_UNSEEN_PULSE / _widest_gap(self.stages)
            longest = min(how.max_step, unseen)
        self.arguments: dict[str, Any] = {
            "stages": self.stages,
            "nodes": node_table(self.stages),
            "check_stages": self.check_stages,
            "check_nodes": node_table(self.check_stages or 1),
            "tuning": _as_tensor(self.tuning.steps),
            "differential": variable or self.stages == 1,
            "variable": variable,
            "span": self.span,
            "batch": len(problem.y0),
            "width": problem.y0.numel() // len(problem.y0),
            "times": torch.from_numpy(offsets),
            "time_rows": len(offsets),
            "time_count": offsets.shape[1],
            "steps": steps,
            "allows_fronts": False,
            "may_jump": False,
            "t0": self.t0,
            "max_step": longest,
            "most_bytes": memory_of(torch.device("cpu")) / 4,
            "knots": torch.from_numpy(self.knots),
            "knot_rows": len(self.knots),
            "knot_count": self.knots.shape[1],
            "input_rows": 0 if self.samples is None else len(self.samples),
        }

    def for_called_f(self) -> "Plan":
        problem, how = self.problem, self.how
        eps = _called_rounding(problem)
        if eps == self.eps:
            return self
        how = how.for_called_f(problem) if isinstance(how, Control) else how
        return Plan(problem, how, self.arguments["variable"], self.highest_order, eps)

    def accuracy(
        self, eps: float, has_kinks: bool, strictness: float = 1, tightening: float = 1
    ) -> dict[str, float]:
        """The tolerances of a step, for an f that rounds by `eps`.

        `strictness` scales them all. `tightening` scales those of the errors that a shorter step
        does not lessen: the history's, and the iteration's.
        """
        checks, rtol, atol, polish = self.tuning.checks, eps, 0.0, 0.0
        if isinstance(self.how, Control):
            share = checks.kink_share if has_kinks else checks.step_share
            least = min(share * self.rtol, 8 * eps)
            rtol, atol = max(strictness * share * self.rtol, least, 2 * eps), share * self.atol
            polish = checks.dip_accuracy if tightening == 1 else rtol * tightening
        # Above order 1 the history's terms grow and cancel, so it needs every digit.
        history_error = 1e-3 * self.rtol * strictness * tightening * (self.highest_order <= 1)
        digits = -math.log(min(max(history_error, 1e-16), 1e-6))
        is_smooth = not has_kinks and strictness == tightening == 1
        share = checks.value_share if is_smooth else checks.rough_share
        whole = {"check_rtol": share * max(self.rtol, 1e-13), "check_atol": share * self.atol}
        return {"eps": eps, "rtol": rtol, "atol": atol, "polish": polish, "digits": digits} | whole

    def gradient_share(self, largest_state: Callable[[], float], has_kinks: bool) -> float:
        """The share of its largest entry by which a gradient may be off."""
        rtol = self.rtol
        if self.atol:  # it counts by its share of the largest state
            rtol += self.atol / max(largest_state(), self.atol / _LOOSEST)
        return max(10 * rtol, math.sqrt(rtol) / 10 * has_kinks)

    def stops(self, dtype: torch.dtype, *further: Times) -> dict[str, Any]:
        """Where steps must end, for an f that gets its times in that dtype."""
        rows = stops.ends(self.span)
        if self.ramps:
            further += (stops.at_ramps(self.ramps),)
        if isinstance(self.how, Control):
            real = np.float64 if dtype is torch.float64 else np.float32
            # A jump at the last time has no effect yet.
            rows[1, 1] = np.nextafter(real(self.t0 + self.span), real(-math.inf))
            if len(self.how.breakpoints):
                further += (stops.at_breakpoints(self.problem, self.how.breakpoints, real),)
            jumps = self.problem.jumps
            if self.samples is not None and not (jumps and jumps.is_flat):
                further += (stops.at_knots(self.problem),)
        rows = stops.in_order(rows, *further) if further else rows
        return {"stops": torch.from_numpy(rows), "stop_count": len(rows)}

    def node_times(self, panels: Times, stages: int) -> tuple[Times, Times]:
        """(panels, stages): as offsets from the start, and as f sees them."""
        start, end, earliest, latest = panels.T[:4, :, None]
        lengths = end - start
        if isinstance(self.how, Steps):  # as Plan::length
            end = np.minimum(end, self.span)
            is_whole = abs(end - start - self.how.h) <= 2.0**-50 * end
            lengths = np.where(is_whole, self.how.h, end - start)
        return self.within(start + lengths * nodes(stages), earliest, latest)

    def within(self, offsets: Times, earliest: Times, latest: Times) -> tuple[Times, Times]:
        """The offsets and their times, kept on one side of the jumps beyond those limits."""
        times = np.minimum(np.maximum(self.t0 + offsets, earliest), latest)
        return np.where(times == self.t0 + offsets, offsets, times - self.t0), times

    def resolves_time(self, eps: float) -> bool:
        """Whether times that round by `eps` place a step to within the tolerance."""
        rounded = eps * max(abs(self.t0), abs(self.t0 + self.span))
        return isinstance(self.how, Steps) or rounded <= max(self.rtol, 1e-4) * self.span

    def explain(self, outcome: Outcome, offset: float) -> Exception:
        for name, value in (("y0", self.problem.y0), ("dy0", self.problem.dy0)):
            if value is not None and not value.isfinite().all():
                return ValueError(f"{name} must be finite")
        time = self.t0 + offset
        wider = or_wider(self.problem.dtype)
        causes = {
            Outcome.NOT_FINITE: "f or its gradient is not finite there. Look for a logarithm, "
            "root or quotient outside its domain, or an overflow.",
            Outcome.COLLAPSED: "the step has shrunk to the rounding of time. Most likely the "
            "solution blows up there, or f is singular: end t earlier, or check the model.",
            Outcome.STALLED: "the steps have become too short to finish. f may be noisy, or switch "
            f"back and forth with y: smooth it, raise rtol or atol{wider}; or pass h.",
            Outcome.DIVERGED: "the implicit equations of a step do not converge. The solution "
            "may blow up there, or f be noisy; if not, pass a smaller h or max_step.",
            Outcome.TOO_LARGE: "the steps no longer fit in memory. Raise rtol, split the batch, "
            "or solve under torch.no_grad().",
            Outcome.ROUNDED: "above order 1, rounding in the history grows with the span, and has "
            "passed the tolerance. Raise rtol.",
            Outcome.HIDDEN: "a component that starts at zero stays below the rounding of the "
            "others. Pass atol.",
            Outcome.NEEDS_DOUBLE: "the terms of f cancel so far, as on a very fine grid, that "
            f"their rounding passes the tolerance. Raise rtol{wider}.",
            Outcome.JUMPY: "f jumps with y so often that the steps have become too short to "
            "finish. If it is noisy (it computes in a narrower dtype, say), raise rtol above the "
            "noise. If it switches, as sign(y) does, smooth it. Or pass h.",
        }
        error = SolverError(f"the solve stopped at t = {time:.9g}: {causes[outcome]}", time)
        error.outcome = outcome
        return error
