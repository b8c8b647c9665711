"""The default method for curves: the weak form proposes, refits choose, and residuals judge."""

import math
from collections.abc import Callable

import numpy as np

from .._learning.data import Array, Data
from .._learning.simulation import Unknowns
from .curves import Curves
from .equation import Equation, Interval, Model
from .options import Options
from .refit import PLAUSIBLE, Fit, Form, Search
from .regression import independent_columns
from .residuals import examine
from .result import Discovery
from .scaled import Scaled
from .terms import Library
from .weak_form import WeakForm

_MOST_COEFFICIENTS = 1000
# Simulated data carry their solver's error. That much misfit is forgiven, as a share of the state's
# spread, but only where any model of fewer terms is far worse: a series gains little with each term.
_SOLVER_ERROR, _CLEAR_LEAD = 1e-3, 30.0


def discover_curves(data: Data, options: Options) -> Discovery:
    setting, offered = Curves.of(data), options.library
    known = {*data.names, *data.input_names, "t"}
    library = Library(term for term in offered if known.issuperset(term.variables))
    notes = []
    if left_out := [term.name for term in offered if term not in library]:
        notes.append(
            f"{', '.join(left_out)} took no part: with derivatives on its right, an equation "
            "cannot be solved and compared with the data"
        )
    if not library:
        raise ValueError('library holds only derivatives, which need method="surrogate"')
    if len(library) * data.dim > _MOST_COEFFICIENTS:
        raise ValueError(
            f"library is too large: {len(library)} terms for each of {data.dim} states, and the "
            f"limit is {_MOST_COEFFICIENTS} in all"
        )
    if reason := why_nothing_to_learn(data):
        return Discovery([], False, setting, offered, reason, notes)
    scaled = Scaled(data, library)
    with options.counter("models fitted") as tick:
        search = _search(scaled, options, tick)
        fits, adequate = _plausible(search)
        if any(not fit.form.terms for fit in fits) and adequate:
            reason = "a constant explains the data as well as any equation"
            return Discovery([], False, setting, offered, reason, notes)
        fits = [fit for fit in fits if fit.form.terms]
        if not fits:
            reason = "no combination of the terms follows the data better than a constant"
            return Discovery([], False, setting, offered, reason, notes)
        models = _models(search, fits)
    verdict = "" if adequate else _describe_misfit(search, fits[0])
    return Discovery(models, adequate, setting, offered, verdict, notes + _notes(search, fits[0]))


def why_nothing_to_learn(data: Data) -> str:
    moves = np.nanmax(data.y, 1) - np.nanmin(data.y, 1) > 1e-12 * np.nanmax(np.abs(data.y), 1)
    if not moves.any():
        return "the data are constant"
    centred = np.moveaxis(data.y - np.nanmean(data.y, 1, keepdims=True), 2, 0)
    spectra = [examine([row[~np.isnan(row)] for row in state]) for state in centred]
    if data.t.shape[1] >= 30 and all(spectrum.is_white for spectrum in spectra):
        return "the data cannot be told from noise about a constant"
    return ""


def _search(scaled: Scaled, options: Options, tick: Callable[[], object]) -> Search:
    data = scaled.data
    search = Search(scaled, options, np.maximum(scaled.noise, 1e-3 * data.scale), tick)
    still = Unknowns(np.zeros(0), np.ones(data.dim), data.start, np.zeros(data.start.shape))
    low, high = options.alpha_bounds
    whole = (int(low <= 1 <= high),) * data.dim
    search.fit(Form(frozenset(), whole), np.zeros((data.dim, len(scaled.library))), still)
    weak, ranked = WeakForm(scaled), []
    for state in range(data.dim):
        ranked.append(weak.propose(state, options.alpha_bounds))
        tick()
    # The best proposal for every state, and then the runners-up for one state at a time.
    favourites = [proposals[0] for proposals in ranked]
    mixes = [favourites] + [
        [*favourites[:state], other, *favourites[state + 1 :]]
        for state, proposals in enumerate(ranked)
        for other in proposals[1 : 16 if data.dim == 1 else 3]
    ]
    for mix in mixes:
        coefficients = np.array([proposal.coefficients for proposal in mix])
        terms = frozenset((int(state), int(term)) for state, term in np.argwhere(coefficients))
        start = still._replace(
            alpha=np.array([proposal.alpha for proposal in mix]),
            y0=np.array([proposal.start for proposal in mix]).T,
        )
        form = Form(terms, (0,) * data.dim)
        fit = search.fit(form, coefficients, start)
        if fit is None or not search.closest.is_white:
            search.fit(form, coefficients, start, gradually=True)
        if data.dim > 1 and search.closest.is_white and search.closest.form.terms:
            break
    for _ in range(3):
        search.climb()
        previous, search = search, search.reweighted()
        if search is previous:
            break
    return search


def _plausible(search: Search) -> tuple[list[Fit], bool]:
    """The candidates, best first, and whether the first is adequate."""
    ranked, sizes = search.ranked(), search.best_of_each_size()
    fits = [fit for score, fit in ranked if score < ranked[0][0] + PLAUSIBLE] or [ranked[0][1]]
    adequate = bool(_explained(search, fits[0]).all())
    if not adequate or (search.options.noise is not None and not fits[0].is_white):
        for smaller, fit in zip(sizes, sizes[1:], strict=False):
            lead = _misfit(search, smaller).max() / _misfit(search, fit).max()
            is_close = _misfit(search, fit) < _SOLVER_ERROR * (lead > _CLEAR_LEAD)
            if (is_close | _explained(search, fit)).all():
                return [fit], True
    if not adequate:
        # Without a likelihood to trust, a smaller model that fits less well stays in the running.
        fits += sizes[::-1]
    distinct: dict[frozenset[tuple[int, int]], Fit] = {}
    for fit in fits:
        distinct.setdefault(fit.form.terms, fit)
    return list(distinct.values()), adequate


def _misfit(search: Search, fit: Fit) -> Array:
    return np.sqrt(np.nanmean(fit.residual**2, (0, 1))) / search.data.scale + 1e-300


def _explained(search: Search, fit: Fit) -> np.ndarray:
    """For each state, whether only noise is left."""
    misfit, given = _misfit(search, fit), search.options.noise
    if given is not None:
        margin = 1.1 + 3 / np.sqrt(2 * search.data.observed.sum((0, 1)))
        return misfit < margin * given / search.scaled.given.scale
    # On a short record misfit can pass for noise, but not for far more than the data's roughness.
    rough = search.scaled.noise / search.data.scale
    is_small = (misfit < 6 * rough) | (search.data.t.shape[1] > 100)
    return (np.array([spectrum.is_white for spectrum in fit.spectra]) & is_small) | (misfit < 1e-5)


def _describe_misfit(search: Search, fit: Fit) -> str:
    scaled, misfit = search.scaled, _misfit(search, fit)
    state = int(np.argmax(misfit * ~_explained(search, fit)))
    left = examine([row[~np.isnan(row)] for row in fit.residual[..., state]])
    given, unit = search.options.noise, scaled.state_units[state]
    noise = left.noise * unit if given is None else given[state]
    return (
        f"the best leaves a systematic misfit in {scaled.names[state]}, with an rms of "
        f"{left.rms * unit:.2g} against a noise of {noise:.2g}"
    )


def _models(search: Search, fits: list[Fit]) -> list[Model]:
    """An order's interval spans every plausible model, since the choice of terms moves it too."""
    dim, best = search.data.dim, fits[0]
    ranked = search.ranked()
    scores = {fit.form: score for score, fit in ranked}
    rivals = [fit for score, fit in ranked if score < scores[best.form] + PLAUSIBLE]
    if any(best.form.whole):
        freed = search.fit(Form(best.form.terms, (0,) * dim), best.coefficients, best.values)
        rivals += [freed] if freed else []
    ends = np.array([_order_intervals(search, fit) for fit in (*fits, *rivals)])
    spans = list(zip(ends[..., 0].min(0).tolist(), ends[..., 1].max(0).tolist(), strict=True))
    models = []
    for fit in fits:
        orders = spans if fit is best else _order_intervals(search, fit)
        units = search.scaled.state_units
        slope = fit.values.dy0 * (fit.values.alpha > 1) * units / search.scaled.given.span
        models.append(
            Model(
                tuple(_equation(search, fit, state, orders[state]) for state in range(dim)),
                fit.values.y0 * units,
                float(np.sqrt(np.nanmean((fit.residual * units) ** 2))),
                max(scores[fit.form] - scores[best.form], 0.0),
                {"dy0": slope} if slope.any() else {},
            )
        )
    return models


def _covariance(search: Search, fit: Fit) -> Array:
    """Of the coefficients and then the orders, times the square of the 95 % quantile."""
    from scipy import special

    solution, free = fit.fitted.solution, fit.fitted.free
    independent = sum(spectrum.independent for spectrum in fit.spectra)
    quantile = special.stdtrit(max(independent - len(solution.x), 2), 0.975)
    factor = max(solution.variance, 1e-300) * search.count / independent * quantile**2
    covariance = np.zeros((len(free), len(free)))
    with np.errstate(invalid="ignore"):
        covariance[np.ix_(free, free)] = solution.unit_covariance * factor
    return covariance


def _order_intervals(search: Search, fit: Fit) -> list[Interval]:
    reach = np.sqrt(fit.values.like(np.diag(_covariance(search, fit))).alpha)
    ends = fit.values.alpha[:, None] + reach[:, None] * [-1, 1]
    return [(low, high) for low, high in ends.clip(*search.options.alpha_bounds).tolist()]


def _equation(search: Search, fit: Fit, state: int, order: Interval) -> Equation:
    scaled, covariance = search.scaled, _covariance(search, fit)
    units = scaled.coefficient_units(fit.values.alpha)[state]
    terms, intervals = {}, {"alpha": order}
    for place, (owner, term) in enumerate(np.argwhere(fit.chosen)):
        if owner == state:
            # The unit of a coefficient holds time^-alpha, so the order's error is part of its own.
            value, both = fit.values.parameters[place], [place, len(fit.values.parameters) + state]
            gradient = np.array([1, -value * math.log(scaled.given.span)])
            block = covariance[np.ix_(both, both)]
            reach = (
                abs(gradient @ block @ gradient) ** 0.5 if np.isfinite(block).all() else math.inf
            )
            name, unit = scaled.library[term].name, units[term]
            terms[name] = float(value * unit)
            intervals[name] = float((value - reach) * unit), float((value + reach) * unit)
    return Equation(scaled.names[state], float(fit.values.alpha[state]), terms, None, intervals)


def _notes(search: Search, fit: Fit) -> list[str]:
    """Dependences among the terms, sought along the fitted solution, where no noise hides them."""
    scaled, given = search.scaled, search.scaled.given
    smooth = (scaled.filled + np.nan_to_num(fit.residual)) * scaled.state_units
    inputs = [] if given.inputs is None else [given.inputs]
    values = np.concatenate([smooth, *inputs, given.t[..., None]], 2)[given.observed.all(2)]
    columns = scaled.library(dict(zip(scaled.names, values.T, strict=True)))
    notes = []
    if len(columns) > 2 * len(scaled.library) and np.isfinite(columns).all():
        notes = independent_columns(columns, scaled.library.names, 1e-6)[1][:3]
    for name, order in zip(scaled.names, fit.values.alpha, strict=False):
        low, high = search.options.alpha_bounds
        if low < high and order in (low, high) and order not in (1, 2):
            notes.append(f"the order of {name} is at the end of its range, {order:g}")
    return notes
