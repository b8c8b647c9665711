"""Turns a problem and its options into the settings of the collocation kernels."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np
import torch

from .._arguments import positive_number, real_tensor
from .._kernels.collocation import PANEL_NUMBERS, Outcome, node_table
from .._kernels.scheme import Steps
from .errors import SolverError
from .grid import memory_of
from .interpolation import interpolate
from .problem import Problem, Times

IMPLICIT_STAGES = {"trapezoid": 2, "l1": 1}
_WIDEST_UNSEEN_PULSE = 1 / 20  # of the span
_MOST_PANELS = 10_000_000


class Control(NamedTuple):
    """What the adaptive method is asked for."""

    rtol: float
    atol: float
    breakpoints: Times
    max_step: float


def _rounding(problem: Problem) -> float:
    """The relative rounding of f's values."""
    device = problem.y0.device.type
    narrowed = problem.dtype is torch.float32 and torch.is_autocast_enabled(device)
    return torch.finfo(torch.get_autocast_dtype(device) if narrowed else problem.dtype).eps


def _or_wider(problem: Problem) -> str:
    return "" if problem.dtype is torch.float64 else ", or solve in float64"


def make_control(
    problem: Problem, rtol: Any, atol: Any, breakpoints: Any, max_step: Any
) -> Control:
    def tolerance(name: str, value: Any) -> float:
        is_zero = isinstance(value, int | float) and value == 0
        return 0.0 if is_zero else positive_number(name, value)

    eps = _rounding(problem)
    absolute = 0.0 if atol is None else tolerance("atol", atol)
    if rtol is None:
        relative = 1e-8 if problem.dtype is torch.float64 else max(1e-4, 8 * eps)
    else:
        relative = tolerance("rtol", rtol)
    if relative >= 1:
        raise ValueError(f"rtol must be below 1, not {relative}")
    least = max(8 * eps, 1e-13)
    if relative < least and not absolute:
        raise SolverError(
            f"rtol = {relative:.3g} cannot be met at the precision of f, whose rounding allows "
            f"{least:.2g}. Raise rtol{_or_wider(problem)}.",
            float(problem.times[0, 0]),
        )
    jumps = np.zeros(0)
    if breakpoints is not None:
        jumps = real_tensor("breakpoints", breakpoints).detach().cpu().double().numpy().ravel()
        if not np.isfinite(jumps).all():
            raise ValueError("breakpoints must be finite")
    cap = math.inf if max_step in (None, math.inf) else positive_number("max_step", max_step)
    if (problem.times.max() - problem.times[0, 0]) / cap > _MOST_PANELS:
        raise ValueError(f"max_step, {cap:.3g}, makes more than {_MOST_PANELS:,} steps: raise it")
    return Control(relative, absolute, jumps, cap)


@functools.cache
def _widest_gap(stages: int) -> float:
    return float(np.diff(node_table(stages)[:stages].numpy()).max())


class Plan:
    """`arguments` is what the kernels' Plan reads, but for the orders and the way to f."""

    def __init__(
        self, problem: Problem, how: Control | Steps, variable: bool, highest_order: float
    ) -> None:
        self.problem, self.how = problem, how
        self.t0 = float(problem.times[0, 0])
        offsets = problem.times - self.t0
        span, eps = float(offsets[:, -1].max()), _rounding(problem)
        self.knots, self.samples = _on_shared_knots(offsets, problem.samples)
        if isinstance(how, Steps):
            self.stages, self.rtol, atol = how.stages, eps, 0.0
            steps, longest, span = how.count, how.h, how.h * how.count
            stops = np.array([[span, -math.inf, math.inf]])
        else:
            self.rtol, atol, steps = how.rtol, how.atol, 0
            rough = how.rtol or (1e-4 if eps > 1e-10 else 1e-8)
            self.stages = 5 if rough >= 1e-5 else 8 if rough >= 1e-9 else 12
            unseen = 0.99 * span * _WIDEST_UNSEEN_PULSE / _widest_gap(self.stages)
            longest, stops = min(how.max_step, unseen), self._stops(how.breakpoints, span)
        # Above order 1 the history's terms grow and cancel, so it needs every digit.
        history_error = max(self.rtol * 1e-3, 1e-16) if highest_order <= 1 else 1e-16
        self.panel = torch.zeros(PANEL_NUMBERS, dtype=torch.float64, device="cpu")
        self.arguments: dict[str, Any] = {
            "stages": self.stages,
            "nodes": node_table(self.stages),
            "differential": variable or self.stages == 1,
            "variable": variable,
            "span": span,
            "digits": -math.log(min(history_error, 1e-6)),
            "batch": len(problem.y0),
            "width": problem.y0[0].numel(),
            "times": torch.from_numpy(offsets),
            "time_rows": len(offsets),
            "time_count": offsets.shape[1],
            "stops": torch.from_numpy(stops),
            "stop_count": len(stops),
            "steps": steps,
            "t0": self.t0,
            "rtol": self.rtol,
            "atol": atol,
            "eps": eps,
            "max_step": longest,
            "watched_from": max(1e-100 * span, min(1e-6 * span, float(offsets[:, 1].min()))),
            "most_bytes": memory_of(torch.device("cpu")) / 4,
            "panel": self.panel,
            "knots": torch.from_numpy(self.knots),
            "knot_count": len(self.knots),
            "input_rows": 0 if self.samples is None else len(self.samples),
        }

    def _stops(self, jumps: Times, span: float) -> np.ndarray:
        """Rows of where a panel must end, and the earliest and latest time for f until then."""
        real = np.float64 if self.problem.dtype is torch.float64 else np.float32
        end = float(self.problem.times[:, -1].max())
        if self.samples is None and not len(jumps):
            return np.array([[span, -math.inf, np.nextafter(real(end), real(-math.inf))]])
        jumps = np.append(np.unique(jumps[(jumps > self.t0) & (jumps < end)]), end)
        offsets = np.union1d(jumps - self.t0, self._kinks())
        latest, earliest = np.full(len(offsets), np.inf), np.full(len(offsets) + 1, -np.inf)
        at = np.searchsorted(offsets, jumps - self.t0)
        latest[at] = np.nextafter(jumps.astype(real), real(-np.inf))
        earliest[at + 1] = np.nextafter(jumps.astype(real), real(np.inf))
        return np.column_stack([offsets, earliest[:-1], latest])

    def _kinks(self) -> Times:
        if self.samples is None:
            return np.zeros(0)
        if self.samples.requires_grad and torch.is_grad_enabled():
            return self.knots[1:-1]
        moves = (self.samples.diff(dim=1) != 0).any(2).any(0).cpu().numpy()
        return self.knots[1:-1][moves[1:] | moves[:-1]]

    def explain(self, outcome: Outcome, offset: float) -> Exception:
        for name, value in (("y0", self.problem.y0), ("dy0", self.problem.dy0)):
            if value is not None and not value.isfinite().all():
                return ValueError(f"{name} must be finite")
        time = self.t0 + offset
        wider = _or_wider(self.problem)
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
            Outcome.JUMPY: "f jumps with y so often that the steps have become too short to "
            "finish. If it is noisy (it computes in a narrower dtype, say), raise rtol above the "
            "noise. If it switches, as sign(y) does, smooth it. Or pass h.",
        }
        return SolverError(f"the solve stopped at t = {time:.9g}: {causes[outcome]}", time)


def _on_shared_knots(
    offsets: Times, samples: torch.Tensor | None
) -> tuple[Times, torch.Tensor | None]:
    """The same piecewise linear input, on times that all rows share."""
    if samples is None or len(offsets) == 1:
        return offsets[0], samples
    knots = np.unique(offsets)
    rows = samples.expand(len(offsets), -1, -1)
    return knots, interpolate(rows, torch.from_numpy(offsets), torch.from_numpy(knots[None]))
