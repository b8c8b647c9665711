"""The order of a fractional equation whose right-hand side is unknown.

A flexible right-hand side can fit one curve at any order, but only at the true order is it smooth.
So small polynomials are fitted by simulation, each with its own order, and BIC chooses among them.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import numpy as np

from .arguments import LOWEST_ORDER, Array, read_alpha_bounds
from .data import Data, read_data
from .noise import noise_profile, roughness
from .order_estimate import OrderEstimate
from .order_models import SMOOTH, Fitter, Normalisation
from .order_search import NEXT_TO_NOTHING, Search
from .progress import Tick, counter
from .threads import one_thread

MOST_STATES, FEWEST_SAMPLES = 4, 8
_MOST_TRAJECTORIES, _MOST_CUTS = 12, 3
_WIDEST_IDENTIFIED, _WIDEST_SHARP = 0.4, 0.004
_FEWEST_IN_A_PART, _FEWEST_IN_A_CLEAN_PART = 40, 16
_CLEAR_EVIDENCE = 10.0  # of noise that grows with y, in units of chi-square
_AMBIGUOUS = "not identified, since very different orders fit the data as well"


def estimate_order(
    t: Any,
    y: Any,
    *,
    inputs: Any = None,
    t0: float | None = None,
    y0: Any = None,
    shared: bool = True,
    alpha_bounds: tuple[float, float] = (0.0, 1.0),
    progress: bool | None = None,
) -> OrderEstimate:
    """The order alpha of D^alpha y = f(t, y, inputs), with f unknown.

    It assumes that f is smooth, that `y` holds the whole state, that the order is constant, that
    the process has no past before `t0`, and that the noise is in the measurements alone.

    Args:
        t: Increasing times, even or not: (times,) or (batch, times).
        y: (times,), (times, dim) or (batch, times, dim), with up to 4 states. NaN marks a missing
            value. Of more than 12 trajectories, 12 are used, spread over the batch.
        inputs: Samples at `t`, shaped like `y`, which are interpolated linearly.
        t0: When the process began, if that is before the first sample.
        y0: The state at `t0`. Knowing it narrows the interval; otherwise it is estimated.
        shared: Whether all the states have the same order.
        alpha_bounds: Where the order may lie. Above 1, the initial slope is estimated too.
        progress: Whether to show progress. None shows it after five seconds.
    """
    data = read_data(t, y, inputs=inputs, t0=t0, y0=y0, least_samples=FEWEST_SAMPLES)
    return order_of(data, read_alpha_bounds(alpha_bounds), shared, progress)


@one_thread()
def order_of(
    data: Data, alpha_bounds: tuple[float, float], shared: bool, progress: bool | None
) -> OrderEstimate:
    """`estimate_order` on data that have been read."""
    if data.dim > MOST_STATES:
        raise ValueError(
            f"y may have up to {MOST_STATES} states, not {data.dim}. "
            "Several trajectories go along the first of three axes: (batch, times, dim)."
        )
    if (fewest := data.observed.sum(1).min(1).max()) < FEWEST_SAMPLES:
        raise ValueError(
            f"y needs a trajectory with {FEWEST_SAMPLES} values of each state, not {fewest}"
        )
    rows = data.fullest_rows(_MOST_TRAJECTORIES)
    chosen, start, count = data.part(rows), data.start.copy(), 1 if shared else data.dim
    alpha = np.full(count, np.clip(1.0, *alpha_bounds))
    interval = np.tile(alpha_bounds, (count, 1))
    doubt, adequate = "not identified, since the data are constant", True
    if (moves := chosen.moves).any():
        chosen = _with_still_states_as_inputs(chosen)
        with counter(progress, "models fitted") as tick:
            job = _Job(alpha_bounds, shared, roughness(chosen, 6, 0.7), tick)
            finding = _find(chosen, job)
        doubt, adequate, own = finding.doubt, finding.adequate, [True] if shared else moves
        alpha[own], interval[own] = finding.alpha, finding.interval
        if data.y0 is None:
            start[np.ix_(rows, moves)] = finding.y0
        if not (doubt or np.all(own)):
            doubt = f"not identified for {data.names[moves.argmin()]}, which is constant"
    message = doubt or "identified"
    if not adequate:
        message += "; no smooth right-hand side fits down to independent noise"
    return OrderEstimate(
        float(alpha[0]) if shared else alpha,
        tuple(interval[0].tolist()) if shared else interval,
        not doubt,
        adequate,
        data.one_time(start),
        message,
        alpha_bounds,
        data,
    )


def _with_still_states_as_inputs(data: Data) -> Data:
    """They have no order, and a fit would blow their rounding up into huge coefficients."""
    if (moves := data.moves).all():
        return data
    inputs = [data.filled[..., ~moves], *([] if data.inputs is None else [data.inputs])]
    y0 = None if data.y0 is None else data.y0[:, moves]
    return dataclasses.replace(data, y=data.y[..., moves], inputs=np.concatenate(inputs, 2), y0=y0)


class _Job(NamedTuple):
    alpha_bounds: tuple[float, float]
    shared: bool
    noise: Array  # each state's, roughly
    tick: Tick


class _Finding(NamedTuple):
    alpha: Array  # (orders,)
    interval: Array  # (orders, 2)
    y0: Array
    unknowns: int
    is_exact: bool  # or next to it
    adequate: bool
    doubt: str  # why the order is not identified, if it is not
    is_final: bool = False  # a longer stretch has been tried, and did worse

    @property
    def is_trusted(self) -> bool:
        return self.adequate and not self.doubt

    def spanning(self, orders: list[Array]) -> "_Finding":
        ends = np.column_stack([self.interval, *orders])
        doubt = _AMBIGUOUS if np.ptp(ends, axis=1).max() > _WIDEST_IDENTIFIED else self.doubt
        return self._replace(interval=np.column_stack([ends.min(1), ends.max(1)]), doubt=doubt)

    def beats(self, longer: "_Finding") -> bool:
        """Whether to prefer this finding to the one from a longer stretch of the data."""
        if self.is_trusted and self.is_exact:  # a large polynomial can be exact at a wrong order
            return not (longer.is_exact and longer.unknowns <= self.unknowns + 2)
        (low, high), (other_low, other_high) = self.interval.T, longer.interval.T
        refines = (low <= other_high) & (other_low <= high) & (high - low < other_high - other_low)
        return self.is_trusted and not longer.adequate and bool(refines.all())


def _find(data: Data, job: _Job, cuts: int = 0) -> _Finding:
    """From all the data, or from a beginning of them where that serves better.

    The future has no effect on the past, so a beginning obeys the same equation. It spans less of
    the right-hand side, and is too short for chaos to carry a simulation away.
    """
    frame, alpha_bounds = Normalisation(data), job.alpha_bounds
    is_clean = (job.noise / frame.radius).max() < NEXT_TO_NOTHING

    @functools.cache
    def from_beginning() -> _Finding | None:
        count = (data.t - data.t0 <= data.span / 4).sum(1).min()
        fewest = _FEWEST_IN_A_CLEAN_PART if is_clean else _FEWEST_IN_A_PART
        if cuts == _MOST_CUTS or data.observed[:, :count].sum(1).min() < fewest:
            return None
        part = data.part(times=slice(count))
        return _find(part, job, cuts + 1) if part.moves.all() else None

    fitter = Fitter(frame.data, alpha_bounds, job.shared, job.noise / frame.radius, job.tick)
    search = Search(fitter)
    if is_clean and not cuts and search.stops_at_flawed_start():
        return _finding(search, frame, alpha_bounds)
    may_be_chaotic = data.dim > 1 and search.lost
    looks_early = may_be_chaotic or (is_clean and not search.best.is_exact)
    if looks_early and (early := from_beginning()):
        is_sharp = early.is_exact and np.ptp(early.interval, axis=1).max() < _WIDEST_SHARP
        if early.is_trusted and (may_be_chaotic or is_sharp or early.is_final):
            return early
    search.deepen()
    is_noisy = search.best.correlation < SMOOTH and not is_clean
    if is_noisy and np.ptp(profile := _noise_profile(data, search.best.residuals)):
        fitter.noise_profile = profile
        search = Search(fitter)
        search.deepen()
    found = _finding(search, frame, alpha_bounds)
    if (looks_early or not found.adequate) and (early := from_beginning()) and early.beats(found):
        found = early._replace(is_final=early.is_exact)
    if looks_early and is_clean and not cuts:  # only a large model is exact, perhaps by chance
        found = found.spanning(search.orders_if_start_is_flawed())
    return found


def _noise_profile(data: Data, residuals: Array) -> Array:
    """Shaped like the data, with a mean square of 1 for each state."""
    states = zip(np.moveaxis(residuals, 2, 0), np.moveaxis(data.filled, 2, 0), strict=True)
    profile = np.stack([noise_profile(*state, evidence=_CLEAR_EVIDENCE) for state in states], 2)
    return profile / np.sqrt(np.mean(profile**2, (0, 1)))


def _finding(search: Search, frame: Normalisation, alpha_bounds: tuple[float, float]) -> _Finding:
    best, (low, high) = search.preferred, alpha_bounds
    alpha, y0 = best.values.alpha, frame.restored(best.values.y0)
    interval = search.interval() if search.moves else np.tile(alpha_bounds, (len(alpha), 1))
    interval[interval[:, 0] <= LOWEST_ORDER, 0] = low  # the search goes no lower, but the order may
    interval = interval.clip(low, high)
    doubt, is_exact = _doubt(search, interval, high - low), best.misfit.max() < NEXT_TO_NOTHING
    return _Finding(alpha, interval, y0, best.unknowns, is_exact, search.adequate, doubt)


def _doubt(search: Search, interval: Array, allowed_width: float) -> str:
    if not search.moves:
        return "not identified, since no model fits the data clearly better than a constant"
    width = np.ptp(interval, axis=1).max()
    if width > _WIDEST_IDENTIFIED or width >= allowed_width:
        return _AMBIGUOUS
    if search.preferred.values.alpha.min() <= LOWEST_ORDER:
        return "not identified, since the fit runs to order 0, where any curve fits"
    if not (search.best.converged or search.best.misfit.max() < NEXT_TO_NOTHING):
        return "not identified, since the best fit did not converge"
    return ""
