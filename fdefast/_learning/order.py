"""The order of a fractional equation whose right-hand side is unknown.

A flexible right-hand side can fit one curve at any order, but only at the true order is it smooth.
So small polynomials are fitted by simulation, each with its own order, and BIC chooses among them.
"""

import dataclasses
from typing import Any

import numpy as np

from .data import Array, Data, read_alpha_bounds, read_data
from .order_models import Fitter, Normalisation
from .order_search import Search
from .simulation import LOWEST_ORDER

MOST_STATES, FEWEST_SAMPLES = 4, 8
_MOST_TRAJECTORIES = 12
_WIDEST_IDENTIFIED = 0.4
_FEWEST_IN_A_PART = 60


@dataclasses.dataclass(frozen=True, eq=False)
class OrderEstimate:
    """What `estimate_order` found.

    Attributes:
        alpha: The order of the best model; with `shared=False` an array, one for each state.
        interval: The 95 % interval (low, high); with `shared=False` an array of shape (dim, 2).
        identified: False where the data do not settle the order. Then do not rely on `alpha`.
        adequate: Whether the best model leaves only noise. If not, the interval is widened for it.
        y0: The state at `t0`, shaped like one time of `y`.
        message: The verdict in words.
    """

    alpha: Any
    interval: Any
    identified: bool
    adequate: bool
    y0: Array
    message: str

    def __str__(self) -> str:
        pairs = zip(np.atleast_1d(self.alpha), np.reshape(self.interval, (-1, 2)), strict=True)
        orders = "; ".join(f"{a:.4f} (95 %: {low:.4f} to {high:.4f})" for a, (low, high) in pairs)
        return f"order {orders}: {self.message}"


def estimate_order(
    t: Any,
    y: Any,
    *,
    inputs: Any = None,
    t0: float | None = None,
    y0: Any = None,
    shared: bool = True,
    alpha_bounds: tuple[float, float] = (0.0, 1.0),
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
    """
    data = read_data(t, y, inputs=inputs, t0=t0, y0=y0, least_samples=FEWEST_SAMPLES)
    return order_of(data, read_alpha_bounds(alpha_bounds), shared)


def order_of(data: Data, alpha_bounds: tuple[float, float], shared: bool = True) -> OrderEstimate:
    """`estimate_order` on data that have been read."""
    if data.dim > MOST_STATES:
        raise ValueError(
            f"y may have up to {MOST_STATES} states, not {data.dim}. "
            "Several trajectories go along the first of three axes: (batch, times, dim)."
        )
    if (fewest := data.observed.sum(1).min(1).max()) < FEWEST_SAMPLES:
        raise ValueError(
            f"y needs a trajectory with at least {FEWEST_SAMPLES} values of each state, not {fewest}"
        )
    rows = _chosen_rows(data)
    search, frame = _search(data.part(rows), alpha_bounds, shared)
    alpha, (low, high) = search.best.values.alpha, alpha_bounds
    interval = search.interval() if search.moves else np.tile(alpha_bounds, (len(alpha), 1))
    if low < LOWEST_ORDER:  # the search ended at its floor, so the order may be anything below
        interval[interval[:, 0] <= LOWEST_ORDER, 0] = low
    interval = interval.clip(low, high)
    doubt = _doubt(search, interval, high - low)
    start = data.start.copy()
    if data.y0 is None:
        start[rows] = frame.restored(search.best.values.y0)
    message = doubt or "identified"
    if not search.adequate:
        message += "; no smooth right-hand side fits down to independent noise"
    return OrderEstimate(
        float(alpha[0]) if shared else alpha,
        tuple(interval[0].tolist()) if shared else interval,
        not doubt,
        search.adequate,
        data.as_given(start[:, None]).squeeze(int(data.ndim == 3)),
        message,
    )


def _chosen_rows(data: Data) -> np.ndarray:
    """Those with the most values, spread evenly over the batch where they tie."""
    spread = np.linspace(0, data.batch - 1, _MOST_TRAJECTORIES).round()
    ranks = np.lexsort([np.isin(np.arange(data.batch), spread), data.observed.sum(1).min(1)])
    return np.sort(ranks[-_MOST_TRAJECTORIES:])


def _search(
    data: Data, alpha_bounds: tuple[float, float], shared: bool
) -> tuple[Search, Normalisation]:
    """On all the data; or, if nothing fits those, on the longest beginning that something fits.

    The future has no effect on the past, so a beginning obeys the same equation. It spans less of
    the right-hand side, and is too short for chaos to carry a simulation away.
    """
    whole, count = None, data.t.shape[1]
    while True:
        part = data.part(times=slice(count))
        frame = Normalisation(part)
        search = Search(Fitter(frame.data, alpha_bounds, shared))
        whole = whole or (search, frame)
        if search.adequate and search.moves:
            return search, frame
        count //= 4
        if search.adequate or data.observed[:, :count].sum(1).min() < _FEWEST_IN_A_PART:
            return whole


def _doubt(search: Search, interval: Array, allowed_width: float) -> str:
    """Why the order is not identified, or nothing."""
    if not search.moves:
        return "not identified, since a constant fits the data as well"
    width = np.ptp(interval, axis=1).max()
    if width > _WIDEST_IDENTIFIED or width >= allowed_width:
        return "not identified, since very different orders fit the data as well"
    if search.best.values.alpha.min() <= LOWEST_ORDER:
        return "not identified, since the fit runs to order 0, where any curve fits"
    return ""
