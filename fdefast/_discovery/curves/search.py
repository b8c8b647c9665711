"""Chooses among ODE models by fitting their solutions to the data, and looks for better ones."""

import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..._learning.arguments import Array
from ..._learning.columns import triangle
from ..._learning.least_squares import is_sound
from ..._learning.noise import Spectrum, examine, noise_profile
from ..._learning.progress import Tick
from ..._learning.simulation import Fitted, Simulation, Unknowns
from ..._solver.errors import SolverError
from ..equation import PLAUSIBLE
from ..options import Options
from ..regression import Regression, nearby_supports
from .scaled import Scaled

_MOST_FITS = 120  # in one climb
_LEAST_GAIN = 0.02  # of the cost, in three steps of a fit that leaves misfit
EXACT = 1e-5  # of a state's spread: a smaller misfit is the solver's, or the data's rounding


class Form(NamedTuple):
    """What a fit holds fixed."""

    terms: frozenset[tuple[int, int]]  # (state, term)
    whole: tuple[int, ...]  # each state's order where it is held at an integer, or else 0


@dataclasses.dataclass(eq=False)
class Fit:
    form: Form
    chosen: np.ndarray  # (dim, terms)
    fitted: Fitted
    residual: Array  # solution - data, shaped as the data
    weights: Array
    is_explored: bool = False

    @property
    def values(self) -> Unknowns:
        return self.fitted.values

    @property
    def cost(self) -> float:
        return self.fitted.solution.cost

    @property
    def coefficients(self) -> Array:
        matrix = np.zeros(self.chosen.shape)
        matrix[self.chosen] = self.values.parameters
        return matrix

    def rms(self, units: Array) -> float:
        return float(np.sqrt(np.nanmean((self.residual * units) ** 2)))

    @functools.cached_property
    def spectra(self) -> list[Spectrum]:
        """Of each state's weighted residual."""
        states = np.moveaxis(self.residual * self.weights, 2, 0)
        return [examine(state) for state in states]

    @property
    def is_white(self) -> bool:
        return all(spectrum.is_white for spectrum in self.spectra)


class Search:
    """The fits made so far, under one model of the noise."""

    def __init__(self, scaled: Scaled, options: Options, noise: Array, tick: Tick) -> None:
        self.scaled, self.options, self.tick = scaled, options, tick
        self.data = data = scaled.data
        self.weights = np.broadcast_to(1 / np.maximum(noise, EXACT * data.scale), data.y.shape)
        self.count = int(data.observed.sum())
        self.fits: dict[Form, Fit] = {}
        self._tries: dict[Form, int] = {}
        self._rtol = float(np.clip(1e-4 / self.weights.max(), 1e-9, 1e-6))
        self._floor = float(np.mean((EXACT * data.scale * self.weights) ** 2))
        self._shape = data.dim, len(scaled.library)
        low, high = options.alpha_bounds
        self._integers = [order for order in (1, 2) if low <= order <= high and low < high]
        # Among equally good terms the one of lower degree wins, and then the earlier one.
        self._surcharges = [
            1.5 * max((term.degree or 0) - 1, 0) + 1e-3 * index
            for index, term in enumerate(scaled.library)
        ]

    @property
    def closest(self) -> Fit:
        return min(self.fits.values(), key=lambda fit: fit.cost)

    @property
    def independent(self) -> float:
        """The number of values, or fewer where even the closest fit leaves smooth misfit."""
        return sum(spectrum.independent for spectrum in self.closest.spectra)

    def ranked(self) -> list[tuple[float, Fit]]:
        count = self.independent
        scores = [(self._score(fit.form, fit.cost, count), fit) for fit in self.fits.values()]
        return sorted(scores, key=lambda pair: pair[0])

    def fit(
        self, form: Form, coefficients: Array, start: Unknowns, *, gradually: bool = False
    ) -> Fit | None:
        """Fits from (dim, terms) coefficients, and keeps the result if it is the form's best.

        `gradually` fits ever longer stretches, so that an oscillation cannot slip a period.
        """
        self.tick()
        self._tries[form] = self._tries.get(form, 0) + 1
        chosen = self._chosen(form)
        values, times = start._replace(parameters=coefficients[chosen]), self.data.t.shape[1]
        for share in (0.1, 0.2, 0.35, 0.5, 0.7) if gradually else ():
            length = int(share * times)
            if self.data.observed[:, :length].sum() >= 5 * len(values.flat()):
                with contextlib.suppress(SolverError):
                    values = self._fit_first(length, form, chosen, values).values
        try:
            fitted = self._fit_first(times, form, chosen, values)
        except SolverError:
            return self.fits.get(form)
        if form not in self.fits or fitted.solution.cost < self.fits[form].cost:
            residual = np.full(self.data.y.shape, np.nan)
            residual[self.data.observed] = fitted.solution.residual
            self.fits[form] = Fit(form, chosen, fitted, residual / self.weights, self.weights)
        return self.fits[form]

    def climb(self) -> None:
        """Explores around every plausible fit, until none has a promising neighbour."""
        last = sum(self._tries.values()) + _MOST_FITS
        while sum(self._tries.values()) < last:
            ranked = self.ranked()
            waiting = [fit for score, fit in ranked[:8] if score < ranked[0][0] + PLAUSIBLE]
            # Misfit may only give way to two or three more terms together.
            if (
                not self.closest.is_white
                and self.closest.chosen.sum() < ranked[0][1].chosen.sum() + 4
            ):
                waiting.append(self.closest)
            fit = next((fit for fit in waiting if not fit.is_explored), None)
            if fit is None:
                return
            self._explore(fit, ranked[0][0])

    def reweighted(self) -> "Search":
        """A search under the noise that the best fit leaves, or this one if that is the same."""
        ranked = self.ranked()
        best, noise = ranked[0][1], np.empty(self.data.y.shape)
        observed = self.data.observed
        jacobian = best.fitted.solution.jacobian / self.weights[observed][:, None]
        for state in range(self.data.dim):
            residual = best.residual[..., state]
            level = self.scaled.filled[..., state] + np.nan_to_num(residual)
            profile = noise_profile(residual, level, jacobian[observed.nonzero()[2] == state])
            shaped = examine(residual / profile)
            if not shaped.is_white:
                profile = np.ones(residual.shape)
            noise[..., state] = profile * np.sqrt(np.nanmean((residual / profile) ** 2))
        search = Search(self.scaled, self.options, noise, self.tick)
        change = search.weights / self.weights
        if change.max() < 1.2 * change.min() and search._rtol > self._rtol / 10:
            return self
        plausible = [fit for score, fit in ranked if score < ranked[0][0] + 3 * PLAUSIBLE]
        for fit in dict.fromkeys(plausible[:20] + self.best_of_each_size()):
            search.fit(fit.form, fit.coefficients, fit.values)
        return search if search.fits else self

    def best_of_each_size(self) -> list[Fit]:
        """Up to the size of the best fit, smallest first."""
        fits = [fit for _, fit in self.ranked()]
        by_size = {len(fit.form.terms): fit for fit in reversed(fits)}
        return [by_size[size] for size in sorted(by_size) if size <= len(fits[0].form.terms)]

    def _chosen(self, form: Form) -> np.ndarray:
        chosen = np.zeros(self._shape, dtype=bool)
        for entry in form.terms:
            chosen[entry] = True
        return chosen

    def _score(self, form: Form, cost: float, count: float) -> float:
        """The extended BIC, for `count` independent values with noise of an unknown size."""
        orders = form.whole.count(0) if self._integers else 0
        unknowns = len(form.terms) + orders
        if unknowns + (self.data.y0 is None) * self.data.start.size > self.count - 3:
            return math.inf
        price = math.log(count) + 2 * math.log(self._shape[1])
        prices = sum(price + self._surcharges[term] for _, term in form.terms)
        # Fitted unknowns use up some of the noise, which matters on short records.
        variance = max(cost / (self.count - unknowns / 2), self._floor)
        return count * math.log(variance) + prices + orders * max(math.log(count), 4.0)

    def _fit_first(self, length: int, form: Form, chosen: np.ndarray, start: Unknowns) -> Fitted:
        data = self.data.part(times=slice(length))
        simulation = Simulation(data, self.scaled.make_f(chosen), start.parameters, self._rtol)
        bounds = simulation.bounds(start, self._order_bounds(form))
        is_whole = length == self.data.t.shape[1]
        # Where every model misfits, many crawl along valleys for gains that change no verdict.
        misfits = bool(self.fits) and not self.closest.is_white
        return simulation.fit(
            start,
            bounds,
            weights=self.weights[:, :length],
            tolerance=0.05 if is_whole else 0.5,
            max_evaluations=40 if is_whole else 12,
            least_gain=_LEAST_GAIN if misfits else 0.0,
        )

    def _order_bounds(self, form: Form) -> tuple[Array, Array]:
        whole, (low, high) = np.array(form.whole), self.options.alpha_bounds
        return np.where(whole, whole, low), np.where(whole, whole, high)

    @functools.cached_property
    def _with_every_term(self) -> Simulation:
        make_f = self.scaled.make_f(np.ones(self._shape, dtype=bool))
        return Simulation(self.data, make_f, np.zeros(math.prod(self._shape)), self._rtol)

    def _explore(self, fit: Fit, best_score: float) -> None:
        """Scores all neighbours from one Jacobian, and refits those that promise most."""
        fit.is_explored = True
        simulation, count = self._with_every_term, self.independent
        at = fit.values._replace(parameters=fit.coefficients.ravel())
        lower, upper = (side.flat() for side in simulation.bounds(at, self.options.alpha_bounds))
        free, size = lower < upper, len(at.parameters)
        try:
            residual, jacobian = simulation.linearise(at, self.weights, free)
        except SolverError:
            return
        if not is_sound(residual, jacobian):
            return
        reduced = triangle(jacobian, residual)
        matrix = np.zeros((len(reduced), len(free)))
        matrix[:, free] = reduced[:, :-1]
        lengths = np.linalg.norm(matrix, axis=0).clip(1e-300)
        forecasts = []
        for form in self._neighbours(fit, matrix / lengths, reduced[:, -1], lengths):
            flat, moving = at.flat(), free.copy()
            moving[:size] = False
            moving[[state * self._shape[1] + term for state, term in form.terms]] = True
            flat[:size] *= moving[:size]
            for state in np.flatnonzero(form.whole):
                flat[size + state], moving[size + state] = form.whole[state], False
            offset = reduced[:, -1] + matrix @ (flat - at.flat())
            step = np.linalg.lstsq(matrix[:, moving] / lengths[moving], -offset, 1e-10)[0]
            flat[moving] += step / lengths[moving]
            left = reduced[:, -1] + matrix @ (flat - at.flat())
            score = self._score(form, float(left @ left), count)
            known = self.fits.get(form)
            reached = self._score(form, known.cost, count) if known else math.inf
            if score < reached - 2 and self._tries.get(form, 0) < 3:
                forecasts.append((score, form, at.like(flat)))
        forecasts.sort(key=lambda forecast: forecast[0])
        for rank, (score, form, values) in enumerate(forecasts[:8]):
            if score > best_score + 1.5 * PLAUSIBLE and (rank > 1 or fit.is_white):
                break
            # A forecast may leap too far, and the fit's own values are then the safer start.
            kept = at.parameters * self._chosen(form).ravel()
            starts = [
                each.clip(lower, upper)
                for each in (values.flat(), at._replace(parameters=kept).flat())
            ]
            starts.sort(key=lambda start: simulation.cost(at.like(start), self.weights))
            attempts = [(at.like(start), False) for start in starts]
            if fit.is_white and score < best_score:  # near chaos, a sound forecast can slip
                attempts.append((at.like(values.flat().clip(lower, upper)), True))
            for start, gradually in attempts:
                coefficients = start.parameters.reshape(self._shape)
                found = self.fit(form, coefficients, start, gradually=gradually)
                if found and (
                    not fit.is_white or self._score(form, found.cost, count) < score + 20
                ):
                    break
            if found:
                best_score = min(best_score, self._score(form, found.cost, count))

    def _neighbours(
        self, fit: Fit, matrix: Array, residual: Array, lengths: Array
    ) -> Iterator[Form]:
        """One order held or let go, or other terms in one equation.

        Those are the best that add, drop or exchange a term, or are chosen afresh. `matrix` is the
        Jacobian in every unknown, with its columns divided by `lengths`.
        """
        (terms, whole), (dim, size) = fit.form, self._shape
        is_free = np.asarray(matrix.any(0))
        is_free[: dim * size] = fit.chosen.ravel()
        is_free[dim * size + np.flatnonzero(whole)] = False
        for state, chosen in enumerate(fit.chosen):
            own, others = slice(state * size, (state + 1) * size), is_free.copy()
            others[own] = False
            target = matrix[:, own] @ (fit.coefficients[state] * lengths[own]) - residual
            both = np.column_stack([matrix[:, own], target])
            both -= matrix[:, others] @ np.linalg.lstsq(matrix[:, others], both, 1e-10)[0]
            problem, present = (
                Regression(both[:, :-1], both[:, -1]),
                np.flatnonzero(chosen).tolist(),
            )
            found = {*nearby_supports(tuple(present), size), *problem.grown(len(present), 4)}
            found.update(problem.grown(len(present), 2, self.scaled.is_linear))
            kept = frozenset(entry for entry in terms if entry[0] != state)
            ranked = sorted(found, key=lambda each: (len(each), problem.refit(each)[1], each))
            for _, alike in itertools.groupby(ranked, len):
                for support in itertools.islice(alike, 12):
                    if list(support) != present:
                        yield Form(kept | {(state, term) for term in support}, whole)
        for state, held in enumerate(whole):
            for order in {0, *self._integers} - {held}:
                yield Form(terms, (*whole[:state], order, *whole[state + 1 :]))
