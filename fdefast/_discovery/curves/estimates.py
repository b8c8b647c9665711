"""Turns fits into models in the user's units, with intervals and remarks."""

import math

import numpy as np

from ..._learning.arguments import Array
from ..equation import PLAUSIBLE, Equation, Interval, Model
from ..regression import independent_columns
from ..terms import monomial
from .scaled import Scaled
from .search import Fit, Form, Search


def describe(search: Search, fits: list[Fit]) -> list[Model]:
    """An order's interval spans every plausible model, since the choice of terms moves it too."""
    dim, best = search.data.dim, fits[0]
    ranked = search.ranked()
    scores = {fit.form: score for score, fit in ranked}
    rivals = [fit for score, fit in ranked if score < scores[best.form] + PLAUSIBLE]
    if any(best.form.whole):
        freed = search.fit(Form(best.form.terms, (0,) * dim), best.coefficients, best.values)
        rivals += [freed] if freed else []
    ends = np.array([_order_intervals(search, fit) for fit in (*fits, *rivals)])
    ends = np.concatenate([ends, *_with_higher_powers(search, best)])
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
                fit.rms(units),
                max(scores[fit.form] - scores[best.form], 0.0),
                {"dy0": slope} if slope.any() else {},
            )
        )
    return models


def _with_higher_powers(search: Search, best: Fit) -> list[Array]:
    """The order's interval once a lone state gets its next power or two.

    Its terms may be the start of a series for some other function, and the order then makes up for
    what the series lacks, by far more than its standard error.
    """
    scaled, name = search.scaled, search.scaled.names[0]
    terms = scaled.library.select(np.flatnonzero(best.chosen[0]))
    powers = [term.powers[name] for term in terms if term.powers and set(term.powers) == {name}]
    if scaled.data.dim > 1 or not powers or any(term.powers is None for term in terms):
        return []
    higher = [monomial({name: max(powers) + step}) for step in (1, 2)[: 1 + (len(powers) > 2)]]
    if search.count < 3 * (len(terms) + len(higher)):
        return []
    wider = Search(
        Scaled(scaled.given, terms + higher), search.options, 1 / search.weights, search.tick
    )
    coefficients = np.append(best.values.parameters, np.zeros(len(higher)))[None]
    form = Form(frozenset((0, term) for term in range(coefficients.size)), (0,))
    fit = wider.fit(form, coefficients, best.values)
    return [np.array([_order_intervals(wider, fit)])] if fit else []


def _covariance(search: Search, fit: Fit) -> Array:
    """Of the coefficients and then the orders, times the square of the 95 % quantile."""
    from scipy import special

    solution, free = fit.fitted.solution, fit.fitted.free
    independent = sum(spectrum.independent for spectrum in fit.spectra)
    quantile = special.stdtrit(max(independent - len(solution.x), 2), 0.975)
    factor = solution.variance * search.count / independent * quantile**2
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


def remarks(search: Search, fit: Fit, model: Model, adequate: bool) -> list[str]:
    notes, (low, high) = _dependences(search, fit, adequate), search.options.alpha_bounds
    for equation in model.equations if low < high else ():
        start, end = equation.intervals["alpha"]
        if equation.alpha in (low, high) and equation.alpha not in (1, 2):
            notes.append(f"the order of {equation.state} is at the end of its range")
        elif (
            adequate and equation.terms and max(equation.alpha - start, end - equation.alpha) > 0.08
        ):
            notes.append(
                f"the order of {equation.state} may be anywhere from {start:.2f} to {end:.2f}"
            )
    for equation in model.equations if adequate else ():
        library = [term for term in search.scaled.library if term.name in equation.terms]
        is_curved = any(term.degree and term.degree > 1 for term in library)
        if is_curved and len(library) >= max(4, 0.75 * len(search.scaled.library)):
            notes.append(
                f"the equation of {equation.state} needs most of the terms on offer, so it may "
                "be a series for a function that the library lacks"
            )
    return notes


def _dependences(search: Search, fit: Fit, adequate: bool) -> list[str]:
    """Sought along an adequate solution, where no noise hides them, or else in the data."""
    scaled, given = search.scaled, search.scaled.given
    states = (scaled.filled + adequate * np.nan_to_num(fit.residual)) * scaled.state_units
    inputs = [] if given.inputs is None else [given.inputs]
    values = np.concatenate([states, *inputs, given.t[..., None]], 2)[given.observed.all(2)]
    columns = scaled.library(dict(zip(scaled.names, values.T, strict=True)))
    if len(columns) < 2 * len(scaled.library) or not np.isfinite(columns).all():
        return []
    # A fitted solution is about this far from the true one.
    error = adequate * math.sqrt(np.nanmean(fit.residual**2) / search.count)
    return independent_columns(columns, scaled.library.names, min(max(error, 1e-7), 1e-3))[1][:3]
