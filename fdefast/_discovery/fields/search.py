"""Chooses among forms by refitting them: from the proposals, on to their promising neighbours."""

import contextlib
import math
from collections.abc import Callable

import numpy as np

from ..._learning.data import Array
from ..._solver.errors import SolverError
from .forms import STATIC, Family, Form, Guess
from .refit import Fit, Refitter, Resolution
from .samples import Noise, Samples
from .simulator import Simulation
from .smoothing import Spline

PLAUSIBLE = 6.0  # units of the information criterion
_MOST_ROUNDS, _REFITS_A_ROUND, _LOOK_AHEAD = 8, 6, 3
_MOST_NODES, _MOST_NODES_BY_WAVES, _MOST_EDGE_TERMS = 129, 257, 64
_HIGHEST_LEVEL = 8


class Search:
    """Holds the fits so far, all at one resolution and under one model of the noise."""

    def __init__(
        self,
        samples: Samples,
        family: Family,
        spline: Spline,
        given_noise: float,
        tick: Callable[[], object],
    ) -> None:
        self._samples, self._family, self._spline = samples, family, spline
        self._given_noise, self._tick = given_noise, tick
        noise = Noise.of(samples, spline.at_samples(), spline.coefficients.size, given_noise)
        nodes = 33 if spline.shape[1] < 65 else 65
        room = len(samples.u) // 6
        edge_terms = max(min(8, samples.counts[0] // 2, room // 2), 3)
        resolution = Resolution(min(nodes, room) | 1, edge_terms, 1)
        self._refitter = Refitter(samples, family, noise, resolution)
        self._fits: dict[Form, Fit] = {}
        self._tried: set[Form] = set()
        self._try(Guess(STATIC, np.append([1.0, 2.0], np.zeros(len(family.library)))), spline)

    @property
    def best(self) -> Fit:
        return min(self._fits.values(), key=self.score)

    @property
    def noise(self) -> Noise:
        return self._refitter.noise

    @property
    def unit(self) -> float:
        """The chi-square of one unit of the criterion: 1, unless the data are nearly exact."""
        return 1 + self.noise.allowance / self._family.term_price

    def score(self, fit: Fit) -> float:
        return fit.cost / self.unit + self._family.price(fit.form) + 2 * fit.nuisances

    def leaves_pattern(self) -> bool:
        return self.noise.leaves_pattern(self._samples, self.best.fitted)

    def run(self, proposals: list[Guess]) -> None:
        for guess in proposals:
            self._try(guess, self._spline, 12)
        tuned = None
        for _ in range(_MOST_ROUNDS):
            # Neighbours at the coarse resolution come first, if the best form is still far off.
            if tuned is None or self.best.cost < 0.8 * tuned:
                self._tune()
                tuned = self.best.cost
            leader = self.best
            for guess in self._promising(leader)[:_REFITS_A_ROUND]:
                self._try(guess, leader.simulation)
                if self.best is not leader:
                    break
            else:
                return

    def plausible(self) -> list[Fit]:
        """The fits that the data cannot tell from the best, best first."""
        best = self.best

        def margin(fit: Fit) -> float:
            # Unlike forms absorb different noise in their nuisances, which blurs their difference.
            apart = np.sum(((fit.fitted - best.fitted) * self.noise.weights) ** 2)
            blur = math.sqrt(2 * max(apart - abs(fit.cost - best.cost), 0))
            return PLAUSIBLE + 3 * blur / self.unit

        fits = sorted(self._fits.values(), key=self.score)
        return [fit for fit in fits if self.score(fit) - self.score(best) <= margin(fit)]

    def _try(self, guess: Guess, near: Spline | Simulation, evaluations: int = 20) -> None:
        self._tried.add(guess.form)
        with contextlib.suppress(SolverError):
            self._fits[guess.form] = self._refitter.fit(guess, near, evaluations)
        self._tick()

    def _tune(self) -> None:
        """Learn the noise from the best fit, and refine for as long as that changes the fit."""
        best, former, refitter = self.best, self._fits, self._refitter
        reach = self.score(best) + self._reach(best)
        rivals = [fit for fit in former.values() if fit is not best and self.score(fit) < reach]
        with contextlib.suppress(SolverError):
            for _ in range(3):
                noise = Noise.of(self._samples, best.fitted, best.nuisances, self._given_noise)
                weighted = Refitter(self._samples, self._family, noise, refitter.resolution)
                best, refitter = weighted.fit(best, best.simulation), weighted
                cost = best.cost
                while finer := self._refined(best, refitter):
                    best, refitter = finer
                    self._tick()
                if best.cost > 0.8 * cost or noise.allowance > len(noise.weights) / 2:
                    break
        self._refitter, self._fits, self._tried = refitter, {best.form: best}, {best.form}
        for rival in rivals:
            if len(rival.form.support) <= len(best.form.support):
                self._try(rival, best.simulation)

    def _refined(self, fit: Fit, refitter: Refitter) -> tuple[Fit, Refitter] | None:
        samples, noise, now = self._samples, refitter.noise, refitter.resolution
        slack = 0.1 * noise.allowance

        def at(**changes: int) -> Refitter:
            return Refitter(samples, self._family, noise, now._replace(**changes))

        if now.level < _HIGHEST_LEVEL:
            finer = at(level=2 * now.level)
            if np.sum(((finer.simulate(fit) - fit.fitted) * noise.weights) ** 2) > 2 + slack:
                return finer.fit(fit, fit.simulation), finer
        by_waves = fit.simulation.by_waves
        most = min(_MOST_NODES_BY_WAVES if by_waves else _MOST_NODES, samples.counts[1] | 1)
        wanted = {"nodes": min(2 * now.nodes - 1, most)}
        if fit.edge_rows:
            wanted["edge_terms"] = min(2 * now.edge_terms, _MOST_EDGE_TERMS, samples.counts[0])
        for name, size in reversed(wanted.items()):
            if getattr(now, name) < size < len(samples.u) / 6:
                finer = at(**{name: size})
                found = finer.fit(fit, fit.simulation, 2)
                # More unknowns always absorb some noise, and some of a wrong form's misfit.
                if fit.cost - found.cost > 2 * (found.nuisances - fit.nuisances) + slack:
                    return finer.fit(found, found.simulation), finer
        return None

    def _reach(self, fit: Fit) -> float:
        """How far above the fit's score a form that is no larger may seem, and yet be plausible."""
        return PLAUSIBLE + 3 * fit.nuisances / self.unit

    def _promising(self, fit: Fit) -> list[Guess]:
        """The untried forms that the fit's linearisation expects to be plausible, best first."""
        expected: dict[Form, tuple[float, Array]] = {}
        support = fit.form.support
        for _ in range(_LOOK_AHEAD):
            for form in self._family.neighbours(support):
                if form not in expected:
                    cost, values = self._predict(fit, form)
                    expected[form] = cost / self.unit + self._family.price(form), values
            if support == (support := min(expected, key=lambda form: expected[form][0]).support):
                break
        own = expected[fit.form][0]

        def is_promising(form: Form) -> bool:
            is_other = (
                len(form.support) <= len(fit.form.support) and form.support != fit.form.support
            )
            margin = self._reach(fit) if is_other else PLAUSIBLE + 2
            return form not in self._tried and expected[form][0] < own + margin

        forms = sorted(filter(is_promising, expected), key=lambda form: expected[form][0])
        return [Guess(form, expected[form][1]) for form in forms]

    def _predict(self, fit: Fit, form: Form) -> tuple[float, Array]:
        """The chi-square and the values of another form, to first order."""
        free, values = self._family.unknowns(form), fit.values.copy()
        values[2:] *= np.isin(np.arange(len(values) - 2), form.support)
        ranges = {0: form.alpha} | ({1: form.beta} if form.beta else {})
        if not fit.form.beta:  # a term that is absent says nothing of its order
            free = [each for each in free if each != 1]
        norms = np.sqrt(fit.curvature.diagonal()) + 1e-100
        unit = fit.curvature / norms / norms[:, None]
        while True:
            for order, ends in ranges.items():
                values[order] = min(max(values[order], ends[0]), ends[1])
            step = np.append(values - fit.values, 1.0) * norms
            system = unit[free][:, free] + 1e-10 * np.eye(len(free))
            step[free] -= np.linalg.solve(system, unit[free] @ step)
            values[free] = (fit.values + step[:-1] / norms[:-1])[free]
            outside = [i for i, (low, high) in ranges.items() if not low <= values[i] <= high]
            if not outside:
                return float(step @ unit @ step), values
            free = [each for each in free if each not in outside]
