"""The default method for curves: the weak form proposes, refits choose, and residuals judge."""

import dataclasses
import itertools
import math

import numpy as np

from ..._learning.arguments import Array
from ..._learning.data import Data, even_spacing
from ..._learning.noise import examine
from ..._learning.progress import Tick, counter
from ..._learning.simulation import Simulation, Unknowns, require_room
from ..._solver.errors import SolverError
from ..equation import PLAUSIBLE
from ..options import Options
from ..regression import independent_columns
from ..result import Discovery
from ..terms import Library
from .estimates import describe, remarks
from .proposals import SPARSE, Proposal, WeakForm
from .scaled import Scaled
from .search import EXACT, Fit, Form, Search
from .setting import Curves

_MOST_GROWTH = 1e5  # of a change in the start
_MOST_COEFFICIENTS = 1000
_MOST_GRADUAL = 5  # proposals that get a second, gradual fit although the first did not fail
# Data from a fixed-step solver carry its error. On their even grid this misfit is forgiven, as a
# share of the state's spread, but only if any model of fewer terms is far worse: a series gains
# little with each term.
_SOLVER_ERROR, _CLEAR_LEAD = 1e-3, 30.0
_SLIGHT = 0.01  # of the spread: a misfit that few instruments could tell from their own error


def discover_curves(data: Data, options: Options, fallback: Library | None = None) -> Discovery:
    """`fallback` is a larger library, whose outcome counts only if it is adequate and sparse.

    It is tried where no model is adequate, or only a long one that may be a series for another.
    """
    require_room(data, data.start.size if data.y0 is None else 1)
    with np.errstate(over="ignore"), counter(options.progress, "models fitted") as tick:
        found = _discover(data, options, tick)
        if fallback and found.candidates and not _is_simple(found):
            closest = min(model.rms for model in found.candidates)
            wider = _discover(data, dataclasses.replace(options, library=fallback), tick, closest)
            if _is_simple(wider):
                return wider
    return found


def _is_simple(found: Discovery) -> bool:
    return found.adequate and all(len(each.terms) <= SPARSE for each in found.equations)


def _discover(data: Data, options: Options, tick: Tick, rival: float | None = None) -> Discovery:
    """Given a `rival` model's rms, it goes on only if a short proposal clearly does better."""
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
    measured = [data.y] if data.inputs is None else [data.y, data.inputs]
    if any((np.nanmax(each, (0, 1)) == np.nanmin(each, (0, 1))).any() for each in measured):
        # A constant variable only makes copies of other terms.
        terms = scaled.terms(scaled.data.t, scaled.filled, scaled.data.inputs)
        kept = independent_columns(terms.reshape(-1, len(library)), library.names)[0]
        if 0 < len(kept) < len(library):
            copies = ", ".join(term.name for term in library if term not in library.select(kept))
            notes.append(
                f"a variable is constant, so {copies} depend on other terms and were left out"
            )
            scaled = Scaled(data, library.select(kept))
    weak, proposals = WeakForm(scaled), []
    for state in range(data.dim):
        ranked = weak.propose(state, options.alpha_bounds)
        short = [each for each in ranked if np.count_nonzero(each.coefficients) <= SPARSE + 1]
        proposals.append(ranked if rival is None else short or ranked[:1])
        tick()
    if found := _before_chaos(scaled, [ranked[0] for ranked in proposals], options, tick):
        return dataclasses.replace(found, setting=setting)
    search = _fit_proposals(scaled, proposals, options, tick)
    closest = search.closest
    if rival is not None and not closest.is_white and closest.rms(scaled.state_units) > 0.8 * rival:
        return Discovery([], False, setting, offered, "these terms do no better", notes)
    search = _climbed(search)
    fits, adequate = _plausible(search)
    if not any(fit.form.terms for fit in fits) or (
        adequate and not all(fit.form.terms for fit in fits)
    ):
        reason = "no equation of these terms follows the data better than a constant"
        return Discovery([], False, setting, offered, reason, notes)
    fits = [fit for fit in fits if fit.form.terms]
    models = describe(search, fits)
    verdict = "" if adequate else _describe_misfit(search, fits[0])
    if adequate and not _explained(search, fits[0]).all():
        share = _misfit(search, fits[0]).max()
        notes.append(f"a smooth misfit of {share:.1e} of the spread is taken for the data's error")
    notes += remarks(search, fits[0], models[0], adequate)
    return Discovery(models, adequate, setting, offered, verdict, notes)


def why_nothing_to_learn(data: Data) -> str:
    if not data.moves.any():
        return "the data are constant"
    if data.t.shape[1] < 30:
        return ""
    # Any fast decay fits a jump within the first few samples, so they prove nothing.
    later = np.moveaxis(data.y[:, 3:], 2, 0)
    if (~np.isnan(later)).sum(2).min() > 3 and all(
        examine(state - np.nanmean(state, 1, keepdims=True)).is_white for state in later
    ):
        return "the data cannot be told from noise about a constant"
    return _echo(data)


def _echo(data: Data) -> str:
    """Names an input that copies a state, wiggle for wiggle: any fast relaxation would fit that."""
    if data.inputs is None:
        return ""
    wiggles = (np.diff(each, 4, 1).reshape(-1, each.shape[2]).T for each in (data.y, data.inputs))
    states, inputs = map(zip, (data.names, data.input_names), wiggles)
    for (state, ours), (name, theirs) in itertools.product(states, inputs):
        ratios = theirs[np.abs(ours) > 0] / ours[np.abs(ours) > 0]
        if (
            len(ratios) > 20
            and np.mean(np.abs(ratios - (r := np.median(ratios))) < 0.01 * abs(r)) > 0.75
        ):
            return f"the input {name} copies {state}, noise and all, so it is no cause: drop it"
    return ""


def _before_chaos(
    scaled: Scaled, favourites: list[Proposal], options: Options, tick: Tick
) -> Discovery | None:
    """No simulation follows a chaotic record for long, so only its beginning is refitted.

    The weak form, which does see the whole record, must agree on the terms.
    """
    data, (_, coefficients, start) = scaled.data, _combined(favourites)
    chosen = coefficients != 0
    if data.dim + len(data.input_names) < 3 or not chosen.any(1).all():
        return None
    simulation = Simulation(data, scaled.make_f(chosen), coefficients[chosen])
    at = start._replace(parameters=coefficients[chosen])
    is_start = at.like(np.zeros(len(at.flat())))._replace(y0=np.ones(at.y0.shape)).flat() > 0
    try:
        growth = np.abs(simulation.linearise(at, 1.0, is_start)[1]).max(1)
    except SolverError:
        return None
    lost = np.nonzero(data.observed)[1][growth > _MOST_GROWTH]
    if not len(lost) or lost.min() < 100 or not data.observed[:, : lost.min()].any(1).all():
        return None
    found = _discover(scaled.given.part(times=slice(lost.min())), options, tick)
    terms = [set(scaled.library.select(np.flatnonzero(row)).names) for row in chosen]
    if not found.adequate or terms != [set(equation.terms) for equation in found.equations]:
        return None
    end = scaled.given.t[:, lost.min() - 1].min()
    note = f"the system is chaotic, so its simulation follows the data only up to t = {end:.4g}"
    return dataclasses.replace(found, notes=[*found.notes, note])


def _combined(mix: list[Proposal]) -> tuple[Form, Array, Unknowns]:
    coefficients = np.array([proposal.coefficients for proposal in mix])
    terms = frozenset((int(state), int(term)) for state, term in np.argwhere(coefficients))
    y0 = np.array([proposal.start for proposal in mix]).T
    orders = np.array([proposal.alpha for proposal in mix])
    return Form(terms, (0,) * len(mix)), coefficients, Unknowns(np.zeros(0), orders, y0, 0 * y0)


def _fit_proposals(
    scaled: Scaled, ranked: list[list[Proposal]], options: Options, tick: Tick
) -> Search:
    data = scaled.data
    search = Search(scaled, options, np.maximum(scaled.noise, 1e-3 * data.scale), tick)
    still = Unknowns(np.zeros(0), np.ones(data.dim), data.start, np.zeros(data.start.shape))
    low, high = options.alpha_bounds
    whole = (int(low <= 1 <= high),) * data.dim
    search.fit(Form(frozenset(), whole), np.zeros((data.dim, len(scaled.library))), still)
    # The best proposal for every state, and then the runners-up for one state at a time.
    favourites = [proposals[0] for proposals in ranked]
    mixes = [favourites] + [
        [*favourites[:state], other, *favourites[state + 1 :]]
        for state, proposals in enumerate(ranked)
        for other in proposals[1 : 16 if data.dim == 1 else 3]
    ]
    for rank, mix in enumerate(mixes):
        form, coefficients, start = _combined(mix)
        fit = search.fit(form, coefficients, start)
        if not search.closest.is_white and (fit is None or rank < _MOST_GRADUAL):
            search.fit(form, coefficients, start, gradually=True)
        if data.dim > 1 and search.closest.is_white and search.closest.form.terms:
            break
    if data.dim > 1:
        # Along one trajectory products can imitate linear terms, too unlike for a climb to reach.
        linear = [
            next((each for each in own if not each.coefficients[~scaled.is_linear].any()), own[0])
            for own in ranked
        ]
        if (baseline := _combined(linear))[0] not in search.fits:
            search.fit(*baseline)
    return search


def _climbed(search: Search) -> Search:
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
    if _misfit(search, fits[0]).max() < EXACT:
        fits = [fit for fit in fits if not fit.form.terms > fits[0].form.terms]
    adequate = bool(_explained(search, fits[0]).all())
    if not adequate or (search.options.noise is not None and not fits[0].is_white):
        is_grid = all(even_spacing(times) for times in search.data.t)
        for smaller, fit in itertools.pairwise(sizes):
            lead = _misfit(search, smaller).max() / _misfit(search, fit).max()
            is_close = _misfit(search, fit) < _SOLVER_ERROR * (is_grid and lead > _CLEAR_LEAD)
            if (is_close | _explained(search, fit)).all():
                return [fit], True
    if not adequate:
        # Without a likelihood to trust, a smaller model that fits less well stays in the running.
        fits += sizes[::-1]
        # So does the closest linear one, as the usual baseline.
        linear = [fit for _, fit in ranked if not fit.chosen[:, ~search.scaled.is_linear].any()]
        fits += sorted(linear, key=lambda fit: fit.cost)[:1]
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
    is_small = misfit < 6 * rough
    if search.data.t.shape[1] > 100:  # then a spike is what has the spectrum of noise
        squares = np.nan_to_num(fit.residual * fit.weights).reshape(-1, len(misfit)) ** 2
        is_small |= np.sort(squares, 0)[-5:].sum(0) < 0.9 * squares.sum(0)
    return (np.array([spectrum.is_white for spectrum in fit.spectra]) & is_small) | (misfit < EXACT)


def _describe_misfit(search: Search, fit: Fit) -> str:
    scaled, misfit = search.scaled, _misfit(search, fit)
    state = int(np.argmax(misfit * ~_explained(search, fit)))
    left = examine(fit.residual[..., state])
    given, unit = search.options.noise, scaled.state_units[state]
    noise = (
        min(left.noise, scaled.noise[state] or math.inf) * unit if given is None else given[state]
    )
    verdict = (
        f"the best leaves a systematic misfit in {scaled.names[state]}, with an rms of "
        f"{left.rms * unit:.2g} against a noise of {noise:.2g}"
    )
    if given is None and misfit.max() < _SLIGHT:
        verdict += (
            f". That is only {misfit[state]:.2%} of the spread: if the data were smoothed or "
            "digitised, give the error that they may have as the noise"
        )
    return verdict
