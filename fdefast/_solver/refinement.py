"""Refines a solve until it agrees with its check, in the values and then in the gradients.

The check is a second solve with fewer nodes on the same steps (csrc/collocation/check.h). The
gradients are checked in the backward pass, since only there is the loss known.
"""

import math
from typing import NamedTuple

import numpy as np
import torch

from .._kernels.collocation import Onset, Outcome, Panel, Report
from .errors import SolverError
from .floors import JITTER, NETWORK, SHAPELESS, with_random_signs
from .launcher import Gradients, Launcher
from .plan import or_wider
from .problem import Times
from .right_side import Block, Mesh, Solution

_MOST_ROUNDS = 16
_MOST_GROWTH = 64  # of the number of steps, unless they stay below:
_FEW_STEPS = {False: 200_000, True: 5_000}  # by whether f is called
_TIGHTENING = 0.003  # in each round, of the errors that shorter steps do not lessen
_PATIENCE = 2  # rounds without progress, after which rounding is suspected
_MOST_SETBACKS = 6  # and after which a gradient is given up; an oscillation may take a few
_EXPLAINED = 0.25  # the share of an error that its panels must explain, to be cut alone
_FEWEST_ROUNDINGS = 1000  # of time, across a front whose slope is still to be trusted
_ABOVE_NOISE = 4  # a difference of this many times the jitter's effect is rounding too


class _Errors(NamedTuple):
    """Of the gradients, over what is allowed."""

    whole: float  # the largest difference to the check
    local: Times  # of each panel by itself; empty if they were not looked for

    @property
    def total(self) -> float:
        """The panels' errors have any sign, so they add up as a random walk."""
        return math.sqrt(self.local @ self.local)

    @property
    def worst(self) -> float:
        return max(self.whole, self.total)


_UNKNOWN = np.zeros(0)


def cut(mesh: Mesh, pieces: np.ndarray, graded_pieces: int) -> Mesh:
    """Each panel in that many even pieces. One that starts at a singularity is graded instead."""
    start, end, onset = mesh.panels.T[[Panel.START, Panel.END, Panel.ONSET]]
    # The number of pieces that stay above the rounding of time.
    room = (end - start) / np.maximum(2**-50 * end, 1e-280)
    is_graded = (onset != Onset.SMOOTH) & (pieces > 1)
    # The solution is smoother by one order after a kink, and there may be very many.
    graded = np.where(onset == Onset.KINK, max(2, graded_pieces // 3), graded_pieces)
    counts = np.where(is_graded, np.minimum(graded, np.log2(room)), np.minimum(pieces, room))
    counts = counts.clip(1).astype(np.int64)
    firsts = np.append(0, np.cumsum(counts))
    owners = np.repeat(np.arange(len(counts)), counts)
    rank, count = np.arange(len(owners)) - firsts[owners], counts[owners]
    shares = np.where(is_graded[owners], 2.0 ** (rank - count), rank / count)
    panels, inner = mesh.panels[owners], np.flatnonzero(rank)
    cuts = (start[owners] + shares * (end - start)[owners])[inner]
    panels[inner, Panel.START] = panels[inner - 1, Panel.END] = cuts
    panels[inner, Panel.ONSET] = Onset.SMOOTH
    return Mesh(firsts[mesh.starts], panels)


def _is_too_fine(launcher: Launcher, mesh: Mesh, first: Solution) -> bool:
    few = _FEW_STEPS[launcher.side.arguments["called"]]
    return len(mesh.panels) > max(few, _MOST_GROWTH * len(first.mesh.panels))


def checked_values(launcher: Launcher, first: Solution, states: torch.Tensor) -> Solution:
    """Halves the steps of the tiles that fail their check, until none does."""
    plan, solution, setbacks, longest = launcher.plan, first, 0, 0.0
    for _ in range(_MOST_ROUNDS):
        if solution.error <= 1:
            return solution
        mesh, fails = solution.mesh, solution.reports[:, Report.ERROR] > 1
        pieces = 1 + np.repeat(fails, np.diff(mesh.starts))
        mesh = cut(mesh, pieces, plan.tuning.checks.graded_pieces)
        if setbacks == _PATIENCE or _is_too_fine(launcher, mesh, first):
            break
        launcher.rejected += solution.steps
        before, solution = solution, launcher.solve(states, mesh, solution.tightening * _TIGHTENING)
        # Once the two have parted for good, progress shows only in when they part.
        longest = max(longest, _held_until(before))
        lasts_longer = _held_until(solution) > 1.05 * longest
        setbacks += not (solution.error < before.error / 1.5 or lasts_longer)
    time = plan.t0 + max(longest, _held_until(solution))
    raise SolverError(
        f"the solution cannot be held to its tolerance beyond t = {time:.6g}: the problem "
        "amplifies rounding too much, as a chaotic one does. End t earlier, raise rtol"
        f"{or_wider(launcher.side.dtype)}. Or, for a trajectory that is typical rather than "
        "exact, pass method='local'.",
        time,
    )


def _held_until(solution: Solution) -> float:
    return float(solution.reports[:, Report.HELD_UNTIL].min())


def checked_gradients(
    launcher: Launcher, first: Solution, cotangent: torch.Tensor, share: float
) -> Gradients:
    """Gradients that are each within `share` of their largest entry, or within their floor."""
    plan, side, checks = launcher.plan, launcher.side, launcher.plan.tuning.checks
    resolved = _with_fronts_resolved(launcher, first)
    gradients = launcher.gradients(resolved, cotangent, side.probes_integrand)
    is_network = sum([block.values.shape[1] for block in gradients.of_f]) >= NETWORK
    share *= checks.network_share if is_network else checks.gradient_share
    if not gradients.blocks or _errors(gradients, share, 0.0).worst <= 1:
        return gradients
    floor: Times | float = 0.0
    if is_network:
        floor = share * checks.cancellation * _random_sizes(launcher, resolved, cotangent)
    before, expected, setbacks = math.inf, 0.0, 0
    for _ in range(_MOST_ROUNDS):
        errors = _errors(gradients, share, floor)
        stagnates = errors.worst > max(1, before / 2)
        setbacks += stagnates
        # A gradient that is zero but for rounding differs from its check by its own size.
        if (stagnates and setbacks >= _PATIENCE) or errors.whole * share > SHAPELESS:
            noise = _noise(launcher, first, gradients, cotangent, share)
            errors = _errors(gradients, share, np.maximum(floor, noise))
            # On the first, long steps the noise may be more than need be, so refine once.
            if before == math.inf and not is_network:
                expected = math.inf
        if max(errors.worst, expected) <= 1:
            return gradients
        if math.isnan(errors.worst):
            break
        solution, before = gradients.solution, errors.worst
        # If the panels' own errors do not explain the whole, it has come from everywhere.
        pieces, expected = np.full(len(solution.mesh.panels), 2), 0.0
        if errors.worst > 1 and _EXPLAINED * errors.whole < errors.total:
            pieces = _pieces(errors, checks.most_pieces).clip(1 + stagnates)
            # At a kink the two solutions may agree by chance, and the error falls only as h.
            expected = errors.whole / checks.most_pieces * side.traits.has_kinks
        mesh = cut(solution.mesh, pieces, checks.graded_pieces)
        if setbacks > _MOST_SETBACKS or _is_too_fine(launcher, mesh, first):
            break
        solution = _solve_again(launcher, first, mesh, solution.tightening * _TIGHTENING)
        gradients = launcher.gradients(solution, cotangent, side.probes_integrand or setbacks > 0)
    local = _errors(gradients, share, floor).local
    worst = plan.t0 + gradients.solution.mesh.panels[local.argmax() if local.size else 0, 0]
    raise SolverError(
        f"the gradient cannot be held to its tolerance; it is roughest near t = {worst:.6g}. A "
        "derivative of f may be singular there, as that of a root is at zero, or f may be noisy. "
        f"Smooth f, raise rtol{or_wider(launcher.side.dtype)}; or pass h.",
        worst,
    )


def _with_fronts_resolved(launcher: Launcher, first: Solution) -> Solution:
    """A steep front in f that lies between two nodes is in neither solution's gradient."""
    plan, solution = launcher.plan, first
    while (flags := launcher.side.unresolved(solution)) is not None and flags.any():
        start, end = solution.mesh.panels[flags, : Panel.END + 1].T
        is_lost = end - start <= _FEWEST_ROUNDINGS * launcher.side.eps * end
        mesh = cut(solution.mesh, np.where(flags, plan.tuning.checks.most_pieces, 1), 2)
        if is_lost.any() or _is_too_fine(launcher, mesh, first):
            time = plan.t0 + start[is_lost.argmax()]
            raise SolverError(
                f"f is so steep at t = {time:.6g} that its rounding hides the gradient there. Make "
                f"that front less steep{or_wider(launcher.side.dtype)}.",
                time,
            )
        solution = _solve_again(launcher, first, mesh, _TIGHTENING)
    return solution


def halved(launcher: Launcher, first: Solution, solution: Solution) -> Solution:
    """In the backward pass: the solution with every step cut in two."""
    pieces, checks = np.full(len(solution.mesh.panels), 2), launcher.plan.tuning.checks
    mesh = cut(solution.mesh, pieces, checks.graded_pieces)
    return _solve_again(launcher, first, mesh, solution.tightening * _TIGHTENING)


def _solve_again(
    launcher: Launcher, first: Solution, mesh: Mesh, tightening: float, jitter: float = 0
) -> Solution:
    with launcher.as_in_forward_pass():
        solution = launcher.solve(None, mesh, tightening, jitter)
        for _ in range(_PATIENCE):
            if solution.error == math.inf:  # the check has left f's domain
                mesh = cut(solution.mesh, np.full(len(solution.mesh.panels), 2), 2)
                solution = launcher.solve(None, mesh, tightening, jitter)
        if solution.error == math.inf:
            raise launcher.plan.explain(Outcome.NOT_FINITE, _held_until(solution))
        launcher.prepare_adjoint(solution, first)
    return solution


def _errors(gradients: Gradients, share: float, floor: Times | float) -> _Errors:
    blocks, starts, first = gradients.blocks, [], 0
    for block in blocks:
        starts.append(block.starts + first)
        first += block.values.shape[1]
    values = np.concatenate([block.values for block in blocks], 1)
    with np.errstate(all="ignore"):
        values[1] -= values[0]
        size, difference = np.maximum.reduceat(np.abs(values), np.concatenate(starts), axis=1)
        allowed = share * size + (floor + 1e-300)
        allowed[0] += gradients.floor
        whole = float((difference / allowed).max())
        if gradients.adjoint_errors is None:
            return _Errors(whole, _UNKNOWN)
        local, first = gradients.adjoint_errors / share, 0
        for block in blocks:
            own, first = allowed[first : first + len(block.starts)], first + len(block.starts)
            if block.errors is not None:
                local = np.fmax(local, (block.errors / own).max(1))
    return _Errors(whole, np.fmin(np.fmax(local, 0), 1e100))


def _pieces(errors: _Errors, most: int) -> np.ndarray:
    """Into how many to cut each panel, so that their errors add up to half of what is allowed."""
    goal = (min(errors.total / max(errors.whole, 1), 1) / 2) ** 2
    # The largest error that may stay, if all larger ones are brought down to it.
    ordered, count = np.sort(errors.local) ** 2, len(errors.local)
    kept = int(np.searchsorted(np.cumsum(ordered) + ordered * np.arange(count)[::-1], goal))
    level = math.sqrt((goal - ordered[:kept].sum()) / max(count - kept, 1))
    return np.ceil(errors.local / max(level, 1e-100)).clip(1, most)


def _largest_entries(blocks: list[Block], rows: list[Times]) -> Times:
    """For each tensor, the largest magnitude in its part of a row that goes with its block."""
    pairs = zip(rows, blocks, strict=True)
    return np.concatenate([np.maximum.reduceat(abs(row), block.starts) for row, block in pairs])


def _random_sizes(launcher: Launcher, solution: Solution, cotangent: torch.Tensor) -> Times:
    blocks = launcher.gradients(solution, with_random_signs(cotangent), False).blocks
    return _largest_entries(blocks, [block.values[0] for block in blocks])


def _noise(
    launcher: Launcher, first: Solution, gradients: Gradients, cotangent: torch.Tensor, share: float
) -> Times | float:
    """For each tensor, what rounding does to its gradient: the effect of other roundings."""
    solution, jitter = gradients.solution, JITTER * launcher.side.eps
    again = _solve_again(launcher, first, solution.mesh, solution.tightening, jitter)
    states, moved = solution.arrays["tape"], again.arrays["tape"]
    # On an unstable equilibrium the jitter leads to another solution, which says nothing of this.
    if len(moved) != len(states) or (moved - states).abs().max() > share * states.abs().max():
        return 0.0
    factor = math.sqrt(2)  # changes every rounding of the adjoint
    others = launcher.gradients(again, cotangent * factor, False).blocks
    pairs = zip(gradients.blocks, others, strict=True)
    changes = [abs(own.values - other.values / factor).max(0) for own, other in pairs]
    return _ABOVE_NOISE * _largest_entries(others, changes)
