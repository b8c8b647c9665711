"""Chooses among forms by refitting them: from the proposals, on to their promising neighbours."""

import contextlib
import math
from collections.abc import Callable, Iterator

import numpy as np

from ..._learning.arguments import Array
from ..._learning.progress import Tick
from ..._solver.errors import SolverError
from ..equation import PLAUSIBLE
from .forms import STATIC, Family, Form, Guess, Range
from .refit import Fit, Refitter, Resolution
from .samples import Noise, Samples
from .simulator import Simulation
from .smoothing import Spline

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
        tick: Tick,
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
        self._tuned_cost = math.inf
        self._try(Guess(STATIC, np.append([1.0, 2.0], np.zeros(len(family.library)))), spline)

    @property
    def best(self) -> Fit:
        return min(self._fits.values(), key=self.score)

    @property
    def noise(self) -> Noise:
        return self._refitter.noise

    @property
    def unit(self) -> float:
        return self._refitter.unit

    def score(self, fit: Fit) -> float:
        return fit.cost / self.unit + self._family.price(fit.form) + 2 * fit.nuisances

    def leaves_pattern(self) -> bool:
        return self.noise.leaves_pattern(self._samples, self.best.fitted)

    def run(self, proposals: list[Guess]) -> None:
        """Find the best forms of the offered terms."""
        for guess in proposals:
            self._try(guess, self._spline, 12)
        self._tune()
        self._descend(self._leads)

    def challenge(self, proposals: list[Guess]) -> list[Fit]:
        """After `run`, the plausible fits once other common terms are on offer too, best first."""
        family, chosen = self._family, set(self.best.form.support)
        for guess in proposals:
            if not chosen <= set(guess.form.support):  # the linearisation will speak for these
                self._try(guess, self.best.simulation, 12)

        def leads(leader: Fit) -> Iterator[tuple[Guess, Fit]]:
            is_ahead = not family.is_offered(leader.form)
            for guess, excess in self._untried(leader, len(family.library))[:_REFITS_A_ROUND]:
                is_longer = len(guess.form.support) > len(chosen)
                if excess < (0 if is_ahead or is_longer else PLAUSIBLE):
                    yield guess, leader

        self._descend(leads)
        return self.plausible()

    def plausible(self) -> list[Fit]:
        """The fits that the data cannot tell from the best, best first."""
        best = self.best

        def margin(fit: Fit) -> float:
            if set(fit.form.support) >= set(best.form.support):
                return PLAUSIBLE
            # Unlike forms absorb different noise in their nuisances, which blurs their difference.
            apart = np.sum(((fit.fitted - best.fitted) * self.noise.weights) ** 2)
            blur = math.sqrt(2 * max(apart - abs(fit.cost - best.cost), 0))
            return PLAUSIBLE + 3 * blur / self.unit

        fits = sorted(self._fits.values(), key=self.score)
        return [fit for fit in fits if self.score(fit) - self.score(best) <= margin(fit)]

    def _descend(self, leads: Callable[[Fit], Iterator[tuple[Guess, Fit]]]) -> None:
        """Refit the leads of the best fit, each from its origin, until none takes its place."""
        for _ in range(_MOST_ROUNDS):
            if self.best.cost < 0.8 * self._tuned_cost:
                self._tune()
            leader = self.best
            for guess, origin in leads(leader):
                self._try(guess, origin.simulation)
                if self.best is not leader:
                    break
            else:
                return

    def _leads(self, leader: Fit) -> Iterator[tuple[Guess, Fit]]:
        """The neighbours that may be plausible, and then the simpler forms of rivals."""
        offered, own = self._family.offered, leader.form.support

        def margin(form: Form) -> float:
            is_other = len(form.support) <= len(own) and form.support != own
            return self._reach(leader) if is_other else PLAUSIBLE + 2

        untried = self._untried(leader, offered)
        near = [guess for guess, excess in untried if excess < margin(guess.form)]
        yield from ((guess, leader) for guess in near[:_REFITS_A_ROUND])
        for rival in self._rivals():
            yield from (
                (guess, rival) for guess, excess in self._untried(rival, 0)[:1] if excess < 0
            )

    def _try(self, guess: Guess, near: Spline | Simulation, evaluations: int = 20) -> None:
        self._tried.add(guess.form)
        with contextlib.suppress(SolverError):
            self._fits[guess.form] = self._refitter.fit(guess, near, evaluations)
        self._tick()

    def _tune(self) -> None:
        """Learn the noise from the best fit, and refine for as long as that changes the fit."""
        best, rivals, refitter = self.best, self._rivals(), self._refitter
        with contextlib.suppress(SolverError):
            for turn in range(3):
                noise = Noise.of(self._samples, best.fitted, best.nuisances, self._given_noise)
                if turn and np.abs(np.log(noise.weights / refitter.noise.weights)).mean() < 0.05:
                    break
                weighted = Refitter(self._samples, self._family, noise, refitter.resolution)
                best, refitter = weighted.fit(best, best.simulation), weighted
                while finer := self._refined(best, refitter):
                    best, refitter = finer
                    self._tick()
        self._refitter, self._fits, self._tried = refitter, {best.form: best}, {best.form}
        self._tuned_cost = best.cost
        for rival in rivals:
            self._try(rival, best.simulation)

    def _rivals(self) -> list[Fit]:
        """The nearest fits that lack one of the best fit's terms, and are at most a term larger."""
        best, *others = sorted(self._fits.values(), key=self.score)
        terms, reach = set(best.form.support), self.score(best) + self._reach(best)
        return [
            fit
            for fit in others
            if terms - set(fit.form.support)
            and len(fit.form.support) <= len(terms) + 1
            and self.score(fit) < reach
        ][:_REFITS_A_ROUND]

    def _refined(self, fit: Fit, refitter: Refitter) -> tuple[Fit, Refitter] | None:
        samples, noise, now = self._samples, refitter.noise, refitter.resolution
        slack = 0.1 * noise.allowance

        def at(**changes: int) -> Refitter:
            return Refitter(samples, self._family, noise, now._replace(**changes))

        if now.level < _HIGHEST_LEVEL:
            finer = at(level=2 * now.level)
            if np.sum(((finer.simulate(fit) - fit.fitted) * noise.weights) ** 2) > 2 + slack:
                return finer.fit(fit, fit.simulation), finer
        # Waves that the places cannot show still matter, where they feed back into longer ones.
        most = _MOST_NODES_BY_WAVES if fit.simulation.by_waves else _MOST_NODES
        most = min(most, max(samples.counts[1] | 1, 65))
        wanted = {"nodes": min(2 * now.nodes - 1, most)}
        if fit.edge_rows:
            wanted["edge_terms"] = min(2 * now.edge_terms, _MOST_EDGE_TERMS, samples.counts[0])
        for name, size in reversed(wanted.items()):
            if getattr(now, name) < size < len(samples.u) / 6:
                finer = at(**{name: size})
                found = finer.fit(fit, fit.simulation, 2)
                # Each further unknown absorbs a unit of noise, but that does not move the model.
                added, moved = found.nuisances - fit.nuisances, found.values - fit.values
                gain = fit.cost - found.cost - added - 2 * math.sqrt(added)
                if max(gain, float(moved @ found.curvature[:-1, :-1] @ moved) - 1.5) > slack:
                    return finer.fit(found, found.simulation), finer
        return None

    def _reach(self, fit: Fit) -> float:
        """How far above the fit's score a form that is no larger may seem, and yet be plausible."""
        return PLAUSIBLE + 3 * fit.nuisances / self.unit

    def _untried(self, fit: Fit, count: int) -> list[tuple[Guess, float]]:
        """Forms near the fit's, of the first `count` terms and its own, best first. Each comes with
        the score above the fit's that the fit's linearisation expects of it."""
        expected: dict[Form, tuple[float, Array]] = {}
        family, support = self._family, fit.form.support
        for _ in range(_LOOK_AHEAD):
            for form in family.neighbours(support, count):
                # A term that is absent is linearised at one order, and says nothing of others.
                is_blind = form.beta and not fit.form.beta and not _holds(form.beta, fit.values[1])
                if form not in expected and not is_blind:
                    cost, values = self._predict(fit, form)
                    expected[form] = cost / self.unit + family.price(form), values
            if support == (support := min(expected, key=lambda form: expected[form][0]).support):
                break
        forms = [form for form in expected if form not in self._tried]
        forms.sort(key=lambda form: expected[form][0])
        own = expected[fit.form][0]
        return [(Guess(form, expected[form][1]), expected[form][0] - own) for form in forms]

    def _predict(self, fit: Fit, form: Form) -> tuple[float, Array]:
        """The chi-square and the values of another form, to first order."""
        free, values = self._family.unknowns(form), fit.values.copy()
        values[2:] *= np.isin(np.arange(len(values) - 2), form.support)
        ranges = {0: form.alpha} | ({1: form.beta} if form.beta else {})
        if not fit.form.beta:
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
            outside = [i for i, ends in ranges.items() if not _holds(ends, values[i])]
            if not outside:
                return float(step @ unit @ step), values
            free = [each for each in free if each not in outside]


def _holds(ends: Range, order: float) -> bool:
    return ends[0] <= order <= ends[1]
