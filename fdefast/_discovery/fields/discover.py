"""From a field's samples to the result: the search, the verdict and the equations' intervals."""

import math

import numpy as np

from ..._learning.arguments import Array
from ..._learning.progress import counter
from ..equation import Equation, Interval, Model, span_intervals
from ..options import Options
from ..result import Discovery
from ..spelling import spell
from .data import FieldData
from .forms import STATIC, Family
from .proposals import propose
from .refit import Fit
from .samples import PRECISION, Samples
from .search import Search
from .setting import FieldSetting
from .smoothing import smooth
from .space import fractional_variables

_LEAST_PLACES = 8
_ENOUGH_TO_SEE_CHANGE = 500  # samples; among fewer, only a model that fits may reveal it
_STEADY = "no change with time stands out from the noise"


def discover_field(field: FieldData, options: Options) -> Discovery:
    samples, setting = Samples.of(field), FieldSetting.of(field)

    def nothing(reason: str) -> Discovery:
        return Discovery([], False, setting, options.library, reason)

    if samples.scale <= 1e-12 * np.abs(samples.u).max():
        return nothing("the data are constant")
    family, random = Family(samples, options), np.random.default_rng(options.seed)
    given = 0.0 if options.noise is None else float(options.noise[0])
    with counter(options.progress, "models fitted") as tick:
        spline = smooth(samples, random)
        search = Search(samples, family, spline, given, tick)
        if len(samples.u) >= _ENOUGH_TO_SEE_CHANGE and not search.leaves_pattern():
            return nothing(_STEADY)
        inside, outside = propose(samples, family, spline, random)
        search.run(inside)
        models = _candidates(search, family, samples)
        is_static = any(fit.form == STATIC for fit in search.plausible())
        verdict = _doubt(search, family, samples, given)
        notes = [] if verdict else _ambiguities(models)
        if not verdict and not is_static:
            rivals = search.challenge(outside)
            verdict, note = _judge_rivals(search, family, rivals, models)
            notes = [] if verdict else notes + note
    if is_static:
        return nothing(verdict or _STEADY)
    return Discovery(models, not verdict, setting, options.library, verdict, notes)


def _doubt(search: Search, family: Family, samples: Samples, given: float) -> str:
    """Why the best fit is not to be trusted, if it is not."""
    rms = _rms(search.best, samples)
    if search.leaves_pattern():
        return f"the best model misses the data by {rms:.3g}, in a pattern that noise lacks"
    if given and rms > given * (1.1 + 3 / math.sqrt(len(samples.u))) + PRECISION * samples.scale:
        return f"the best model misses the data by {rms:.3g}, and their noise is {given:.3g}"
    if samples.counts[1] < _LEAST_PLACES:
        return f"with fewer than {_LEAST_PLACES} places, what lies between them can mimic any term"
    best = search.best
    terms = [2 + term for term in best.form.support]
    errors = _errors(best, family.unknowns(best.form), np.eye(len(best.values))[terms], search.unit)
    if (np.abs(best.values[terms]) < errors).any():
        return "the data leave its coefficients open, as when a field merely follows its edges"
    return ""


def _judge_rivals(
    search: Search, family: Family, rivals: list[Fit], models: list[Model]
) -> tuple[str, list[str]]:
    """A verdict if terms that the library lacks beat the best model, or a note if they match it."""
    (best,), own = models[0].equations, [model.equations[0].terms.keys() for model in models]
    has_offered = any(family.is_offered(fit.form) for fit in rivals)
    for fit in rivals if not search.leaves_pattern() else ():
        equation = _equation(fit, family, best.state, search.unit)
        if family.is_offered(fit.form) or equation.terms.keys() in own:  # u_xx is D_x^2 u
            continue
        replaces = best.terms.keys() - equation.terms.keys() - _twins(best.state)
        if fit is rivals[0] and (
            replaces or not has_offered or len(equation.terms) < len(best.terms)
        ):
            return f"terms that the library lacks explain the data better, as in {equation}", []
        if replaces:
            return "", [f"terms that the library lacks do as well, as in {equation}"]
    return "", []


def _twins(name: str) -> set[str]:
    """An order just short of 2 is no other term than u_xx."""
    return {f"{name}_xx", *fractional_variables(name)}


def _rms(fit: Fit, samples: Samples) -> float:
    return float(np.sqrt(np.mean((samples.u - fit.fitted)[~samples.exact] ** 2)))


def _candidates(search: Search, family: Family, samples: Samples) -> list[Model]:
    """The plausible models. The first one's intervals span those of the others."""
    models: dict[object, Model] = {}
    for fit in search.plausible():
        equation, simulation = _equation(fit, family, samples.name, search.unit), fit.simulation
        details = {
            "initial": simulation.initial,
            "edge_rows": np.array(fit.edge_rows, float),
            "edge_series": fit.edge_series,
        }
        model = Model(
            (equation,),
            simulation.at(np.zeros(1), np.unique(samples.x))[0],
            _rms(fit, samples),
            search.score(fit) - search.score(search.best),
            details,
        )
        if equation.terms:
            models.setdefault((frozenset(equation.terms), equation.alpha % 1 == 0), model)
    span_intervals(list(models.values()))
    return list(models.values())


def _equation(fit: Fit, family: Family, name: str, variance: float) -> Equation:
    alpha, beta = map(float, fit.values[:2])
    free, coefficients = family.unknowns(fit.form), family.coefficients(fit.values)
    # The coefficients' units move with the orders, so the orders' errors reach them.
    units = family.coefficients(np.append([alpha, beta], np.ones_like(coefficients)))
    gradients = np.diag(np.append([1.0, 1.0], units))
    for order in (0, 1):
        moved = fit.values + 1e-6 * (np.arange(len(fit.values)) == order)
        gradients[2:, order] = (family.coefficients(moved) - coefficients) / 1e-6
    errors = _errors(fit, free, gradients, variance)
    intervals = {"alpha": _alpha_interval(fit, family, variance)}
    is_whole = beta == 2 and all(family.library[i].function is None for i in fit.form.support)
    has_beta = fit.form.beta is not None and not is_whole
    if has_beta:
        low, high = min(family.betas)[0], max(family.betas)[1]
        intervals["beta"] = max(beta - errors[1], low), min(beta + errors[1], high)
    terms: dict[str, float] = {}
    for index in fit.form.support:
        term, error = family.library[index].name, errors[2 + index]
        for variable in fractional_variables(name) if is_whole else ():
            term = term.replace(variable, f"{name}_xx")
        terms[term] = terms.get(term, 0.0) + float(coefficients[index])
        intervals[term] = terms[term] - error, terms[term] + error
    return Equation(name, alpha, terms, beta if has_beta else None, intervals)


def _errors(fit: Fit, free: list[int], gradients: Array, variance: float) -> list[float]:
    """Half the 95 % interval of each function of the values whose gradient is a row."""
    gram = fit.curvature[np.ix_(free, free)]
    norms = np.sqrt(gram.diagonal()) + 1e-100
    rows = gradients[:, free] / norms
    spread = np.linalg.solve(gram / norms / norms[:, None] + 1e-13 * np.eye(len(free)), rows.T)
    return (1.96 * np.sqrt(variance * np.abs(np.sum(rows * spread.T, 1)))).tolist()


def _alpha_interval(fit: Fit, family: Family, variance: float) -> Interval:
    """Also for an order that is reported as an integer: how far from it might it be?"""
    free = sorted({0, *family.unknowns(fit.form)})
    alpha, error = fit.values[0], _errors(fit, free, np.eye(len(fit.values))[:1], variance)[0]
    low, high = min(family.alphas)[0], max(ends[1] for ends in family.alphas)
    return float(max(alpha - error, low)), float(min(alpha + error, high))


def _ambiguities(models: list[Model]) -> list[str]:
    """A sentence on each rival of the best model that has other terms in the place of its own."""
    best, notes = models[0].equations[0], []
    for (rival,) in (model.equations for model in models[1:4]):
        ours, theirs = (
            {name: value for name, value in one.terms.items() if name not in other.terms}
            for one, other in ((best, rival), (rival, best))
        )
        if ours and theirs and not {*ours, *theirs} <= _twins(best.state):
            notes.append(
                f"the terms are dependent on these data: {spell(ours)} acts as {spell(theirs)}"
            )
    return notes
