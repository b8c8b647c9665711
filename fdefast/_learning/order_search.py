"""Searches the polynomial right-hand sides by BIC, and weighs the orders that they find."""

import math
from collections.abc import Iterator

import numpy as np

from .data import Array
from .order_models import FINEST_MISFIT, Candidate, Degrees, Fitter

_HIGHEST = Degrees(states=10, time=14, drift=4, inputs=3)
_FIRST = (Degrees(1), Degrees(2), Degrees(0, 1), Degrees(0, 3), Degrees(1, 2))
# A step of one degree may gain nothing where a leap gains much, as under a periodic force.
_LEAPS = (
    *(Degrees(3), Degrees(5), Degrees(0, 6), Degrees(1, 5), Degrees(1, 1, 1), Degrees(2, 4)),
    *(Degrees(1, 9), Degrees(3, 7), Degrees(2, 2, 2), Degrees(2, 12)),
)
_MOST_MODELS, _MOST_UNKNOWNS = 45, 160
_WORTH_EXPANDING = 6.0  # units of BIC above the best
_WHITE = 2.0  # residuals that are less correlated than this are noise
_FEWEST_INDEPENDENT = 8


class Search:
    """Fits the small models, leaps while structure is left, then steps out from the best."""

    def __init__(self, fitter: Fitter) -> None:
        self.data, self._fitter = fitter.data, fitter
        self._counts = self.data.observed.sum((0, 1))
        self._count = int(self._counts.sum())
        self._tried: set[Degrees] = set()
        self.candidates: list[Candidate] = []
        self._try(Degrees())
        for degrees in (*_FIRST, *_LEAPS):
            if degrees in _FIRST or not self.adequate:
                self._try(degrees._replace(inputs=min(fitter.inputs, 1)))
        while len(self._tried) < _MOST_MODELS and (degrees := next(self._untried(), None)):
            self._try(degrees)

    @property
    def best(self) -> Candidate:
        return self.candidates[self._scores().argmin()]

    @property
    def adequate(self) -> bool:
        """Whether the best model leaves only noise, or next to nothing."""
        best = self.best
        return bool(best.correlation < _WHITE or best.misfit.max() < 30 * FINEST_MISFIT)

    @property
    def moves(self) -> bool:
        """Whether the data are clearly more than a constant and noise."""
        y = self.data.y
        spread = np.nanmean((y - np.nanmean(y, 1, keepdims=True)) ** 2, (0, 1))
        still = self._score(np.sqrt(spread + FINEST_MISFIT**2), y.shape[0] * y.shape[2])
        return bool(still > self._scores().min() + self._reach)

    def interval(self) -> Array:
        """(orders, 2): every order at which some model's BIC is within reach of the best."""
        from scipy.special import stdtrit

        best, scores, penalty = self.best, self._scores(), math.log(self._independent)
        ends = []
        for candidate, score in zip(self.candidates, scores - scores.min(), strict=True):
            steps = np.subtract(candidate.degrees, best.degrees)
            if steps.min() == 0 and steps.sum() == 1:
                # With several states one more degree is many terms, of which few may be needed.
                score -= (candidate.unknowns - best.unknowns - 1) * max(penalty - 2, 0)
            if score < self._reach:
                share = min(1, math.sqrt(self._reach - score) / 1.96)
                quantile = stdtrit(max(self._independent - candidate.unknowns, 3), 0.975)
                # Correlated residuals are fewer independent ones, and fix the order less well.
                stderr = candidate.alpha_stderr * math.sqrt(self._count / self._independent)
                ends += [
                    candidate.values.alpha + side * share * quantile * stderr for side in (-1, 1)
                ]
        return np.column_stack([np.min(ends, 0), np.max(ends, 0)])

    @property
    def _independent(self) -> float:
        """How many independent values the data are worth, going by the whitest residuals."""
        correlation = min(candidate.correlation for candidate in self.candidates)
        return max(self._count / correlation, min(_FEWEST_INDEPENDENT, self._count))

    @property
    def _reach(self) -> float:
        """More than one unknown costs, so that the next larger models always have a say."""
        return max(math.log(self._independent) + 2.5, 7.0)

    def _score(self, misfit: Array, unknowns: int | np.ndarray) -> Array:
        deviance = 2 * np.log(misfit) @ self._counts * self._independent / self._count
        crowding = self._count / np.maximum(self._count - unknowns, 1)
        return deviance + unknowns * math.log(self._independent) * crowding

    def _scores(self) -> Array:
        misfits = np.array([candidate.misfit for candidate in self.candidates])
        return self._score(misfits, np.array([candidate.unknowns for candidate in self.candidates]))

    def _untried(self) -> Iterator[Degrees]:
        scores = self._scores()
        for index in scores.argsort():
            if scores[index] > scores.min() + _WORTH_EXPANDING:
                return
            yield from filter(self._is_new, _neighbours(self.candidates[index].degrees))

    def _is_new(self, degrees: Degrees) -> bool:
        return (
            degrees not in self._tried
            and (self._fitter.inputs > 0 or not degrees.inputs)
            and (degrees.states > 0 or not degrees.drift)
            and self._fitter.unknowns(degrees) <= min(_MOST_UNKNOWNS, 0.7 * self._count)
        )

    def _try(self, degrees: Degrees) -> None:
        if self.candidates and not self._is_new(degrees):
            return
        self._tried.add(degrees)
        near, noise = None, np.ones(self.data.dim)
        if self.candidates:
            ranked = [self.candidates[index] for index in self._scores().argsort()]
            inner = (other for other in ranked if all(np.less_equal(other.degrees, degrees)))
            near, noise = next(inner), ranked[0].misfit
        if candidate := self._fitter.fit(degrees, near, np.maximum(noise / noise.max(), 1e-2)):
            self.candidates.append(candidate)


def _neighbours(degrees: Degrees) -> Iterator[Degrees]:
    """Steps of two get past a power that symmetry rules out."""
    for step, names in ((1, Degrees._fields), (-1, Degrees._fields), (2, ("states", "time"))):
        for name in names:
            if 0 <= (degree := getattr(degrees, name) + step) <= getattr(_HIGHEST, name):
                yield degrees._replace(**{name: degree})
