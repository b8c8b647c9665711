"""Searches the polynomial right-hand sides by BIC, and weighs the orders that they find."""

import math
from collections.abc import Iterator

import numpy as np

from .arguments import Array
from .order_models import SMOOTH, Candidate, Degrees, Fitter, misfit_of

_HIGHEST = Degrees(states=10, time=14, drift=4, inputs=3)
_FIRST = (Degrees(1), Degrees(2), Degrees(0, 1), Degrees(0, 3), Degrees(1, 2))
# A step of one degree may gain nothing where a leap gains much, as under a periodic force.
_LEAPS = (
    *(Degrees(3), Degrees(5), Degrees(0, 6), Degrees(1, 5), Degrees(1, 1, 1), Degrees(2, 4)),
    *(Degrees(1, 3, 3), Degrees(1, 9), Degrees(3, 7), Degrees(3, 2, 2), Degrees(2, 12)),
)
_MOST_MODELS, _MOST_UNKNOWNS = 45, 160
_WORTH_EXPANDING = 4.0  # units of BIC above the best
NEXT_TO_NOTHING = 1e-5  # of the states' range
_HIDDEN_ERROR = 3.0  # times the smooth misfit that is seen
_CLOSE = 2e-3  # of the states' range
_TRUE_GAIN = 5.0  # the least factor by which terms that are really there lower a close misfit
# A curved f is seldom a polynomial, and powers that the noise hides still shift the order. So the
# models with one and two more powers always get these shares of their intervals.
_HIGHER_POWERS = {1: 1.0, 2: 0.75}
_FEWEST_INDEPENDENT = 8
_EVALUATIONS, _FURTHER_EVALUATIONS = 20, 100  # for any model, and for a contender that needs them


class Search:
    """Fits the small models at once, and the larger ones in `deepen`."""

    def __init__(self, fitter: Fitter) -> None:
        self.data, self._fitter = fitter.data, fitter
        self._counts = self.data.observed.sum((0, 1))
        self._count = int(self._counts.sum())
        self._tried: set[Degrees] = set()
        self._finished: set[Degrees] = set()
        self.candidates: list[Candidate] = []
        self._spread = _spread(self.data.y, fitter.noise_profile)
        self._try(Degrees())
        for degrees in _FIRST:
            if degrees.states == 1 or self.data.dim == 1 or not self.adequate:
                self._try(degrees)

    def stops_at_flawed_start(self) -> bool:
        """Keeps only a small model, if there is one that misses just the first samples.

        A coarse solver or a slow instrument spoils those, and a large model would fit them at a
        wrong order. True curvature of f differs: there, two more unknowns gain a large factor.
        """
        for states in range(1, 5 if self.data.dim == 1 else 3):
            own = self._try(Degrees(states))
            if own is None or own.leaves_noise:
                return False
            if own.misfit.max() < _CLOSE and own.correlation <= SMOOTH:
                larger = map(self._try, (Degrees(states + 2), Degrees(states, 2)))
                if all(not c or c.misfit.max() > own.misfit.max() / _TRUE_GAIN for c in larger):
                    self.candidates = [own]
                    return True
        return False

    def orders_if_start_is_flawed(self) -> list[Array]:
        """Those of the small models that miss little but the first samples."""
        return [
            own.values.alpha
            for own in self.candidates
            if own.misfit.max() < 3 * _CLOSE and own.correlation <= SMOOTH and sum(own.degrees) <= 8
        ]

    def deepen(self) -> None:
        """Leaps while structure is left, then steps out from the best models."""
        for degrees in _LEAPS:
            if not self.best.leaves_noise:
                self._try(degrees)
        while self._finish_one() or self._try_one():
            pass

    @property
    def best(self) -> Candidate:
        return self.candidates[self._scores().argmin()]

    @property
    def preferred(self) -> Candidate:
        """The best model, unless a plausible one depends on the states alone or on time alone.

        Along one curve, terms in both nearly cancel, and can mimic a change of the order.
        """
        if self.best.is_exact or not self.best.leaves_noise:
            return self.best
        is_mixed = [candidate.degrees.is_mixed for candidate in self.candidates]
        handicap = math.log(self._independent) * np.array(is_mixed)
        return self.candidates[(self._scores() + handicap).argmin()]

    @property
    def adequate(self) -> bool:
        """Whether the best model leaves only noise, or next to nothing."""
        best = self.best
        return bool(best.leaves_noise or best.misfit.max() < NEXT_TO_NOTHING)

    @property
    def lost(self) -> bool:
        """Whether no model so far follows even the outline of the data."""
        return not self.adequate and bool((self.best.misfit / self._spread).max() > 0.4)

    @property
    def moves(self) -> bool:
        """Whether the data are clearly more than a constant and noise."""
        still = self._score(self._spread, self.data.batch * self.data.dim)
        return bool(still > self._scores().min() + self._reach)

    def interval(self) -> Array:
        """(orders, 2): every order at which some model's BIC is within reach of the best."""
        best, scores, penalty = self.best, self._scores(), math.log(self._independent)
        is_curved = self.data.dim == 1 and best.degrees.states > 1 and not best.is_exact
        ends = []
        if best.is_exact or best.correlation >= SMOOTH:
            # The fit has absorbed more error than it shows, and that may all be in the order.
            bias = _HIDDEN_ERROR * best.alpha_stderr * math.sqrt(self._count)
            ends = [best.values.alpha - bias, best.values.alpha + bias]
        for candidate, score in zip(self.candidates, scores - scores.min(), strict=True):
            steps = np.subtract(candidate.degrees, best.degrees)
            if steps.min() == 0 and steps.sum() == 1:
                # With several states one more degree is many terms, of which few may be needed.
                score -= (candidate.unknowns - best.unknowns - 1) * max(penalty - 2, 0)
            share = min(1, math.sqrt(max(self._reach - score, 0)) / 1.96)
            if is_curved and not steps[1:].any():
                share = max(share, _HIGHER_POWERS.get(steps[0], 0))
            if share:
                quantile = _student_quantile(max(self._independent - candidate.unknowns, 3))
                # Correlated residuals are fewer independent ones, and fix the order less well.
                stderr = candidate.alpha_stderr * math.sqrt(self._count / self._independent)
                ends += [
                    candidate.values.alpha + side * share * quantile * stderr for side in (-1, 1)
                ]
        return np.column_stack([np.min(ends, 0), np.max(ends, 0)])

    @property
    def _independent(self) -> float:
        """How many independent values the data are worth, going by the whitest residuals."""
        correlation = min(1 if c.is_exact else c.correlation for c in self.candidates)
        return max(self._count / correlation, min(_FEWEST_INDEPENDENT, self._count))

    @property
    def _reach(self) -> float:
        """More than one unknown costs, so that the next larger models always have a say."""
        return max(math.log(self._independent) + 2.5, 7.0)

    def _score(self, misfit: Array, unknowns: int | np.ndarray) -> Array:
        deviance = 2 * np.log(misfit) @ self._counts * self._independent / self._count
        # Unknowns cost more as they use up the independent values.
        crowding = 1 / np.maximum(1 - unknowns / self._independent, 1 / 3)
        return deviance + unknowns * math.log(self._independent) * crowding

    def _scores(self) -> Array:
        misfits = np.array([candidate.misfit for candidate in self.candidates])
        return self._score(misfits, np.array([candidate.unknowns for candidate in self.candidates]))

    def _contenders(self) -> list[Candidate]:
        scores = self._scores()
        ranks = scores.argsort()
        return [self.candidates[i] for i in ranks if scores[i] < scores.min() + _WORTH_EXPANDING]

    def _try_one(self) -> bool:
        """Fits a neighbour of a contender, if there is a new one."""
        for rank, own in enumerate(self._contenders()):
            for degrees in _neighbours(own.degrees, far=not (rank or own.is_exact)):
                if self._is_new(degrees) and len(self._tried) < _MOST_MODELS:
                    self._try(degrees)
                    return True
            if own.is_exact:
                break
        return False

    def _finish_one(self) -> bool:
        """Goes on with the best model, or one just below it, if its fit was cut short."""
        best = self.best
        for index, own in enumerate(self.candidates):
            steps = np.subtract(best.degrees, own.degrees)
            is_close = steps.min() >= 0 and steps.sum() <= best.leaves_noise
            if is_close and not own.converged and own.degrees not in self._finished:
                self._finished.add(own.degrees)
                self.candidates[index] = self._fit(own.degrees, _FURTHER_EVALUATIONS) or own
                return True
        return False

    def _is_new(self, degrees: Degrees) -> bool:
        return (
            degrees not in self._tried
            and (self._fitter.inputs > 0) == (degrees.inputs > 0)
            and (degrees.states > 0 or not degrees.drift)
            and self._fitter.unknowns(degrees) <= min(_MOST_UNKNOWNS, 0.7 * self._count)
        )

    def _try(self, degrees: Degrees) -> Candidate | None:
        """The model's fit, which is made once; None if it is too large or blows up."""
        if self._fitter.inputs:
            degrees = degrees._replace(inputs=max(degrees.inputs, 1))
        if not self.candidates or self._is_new(degrees):
            self._tried.add(degrees)
            if candidate := self._fit(degrees, _EVALUATIONS):
                self.candidates.append(candidate)
        return next((c for c in self.candidates if c.degrees == degrees), None)

    def _fit(self, degrees: Degrees, evaluations: int) -> Candidate | None:
        """From the best model that it contains, and from the best of all."""
        guides, noise = [], np.ones(self.data.dim)
        if self.candidates:
            ranked = [self.candidates[index] for index in self._scores().argsort()]
            inner = next(other for other in ranked if all(np.less_equal(other.degrees, degrees)))
            guides = [inner] if inner is ranked[0] else [inner, ranked[0]]
            noise = np.maximum(ranked[0].misfit / ranked[0].misfit.max(), 1e-2)
        return self._fitter.fit(degrees, guides, noise, evaluations)


def _spread(y: Array, profile: Array) -> Array:
    """The misfit of the best constant for each trajectory."""
    weights = ~np.isnan(y) / profile**2
    level = np.nansum(y * weights, 1, keepdims=True) / weights.sum(1, keepdims=True)
    return misfit_of((y - level) / profile)


def _student_quantile(freedom: float) -> float:
    """At 97.5 %, by its series in 1 / freedom; importing SciPy would outlast most searches."""
    return float(np.polyval([1.59, 2.556, 2.823, 2.372, 1.96], 1 / freedom))


def _neighbours(degrees: Degrees, far: bool) -> Iterator[Degrees]:
    """Far steps get past a power that symmetry rules out, and from mixed models to unmixed."""
    size = degrees.states + degrees.time + degrees.drift
    if far and degrees.is_mixed and size < 6:
        for n in (size, size + 1):
            yield from (Degrees(n, 0, 0, degrees.inputs), Degrees(0, n, 0, degrees.inputs))
    steps = (-1, Degrees._fields), (1, Degrees._fields), (2, ("states", "time") if far else ())
    for step, names in steps:
        for name in names:
            if 0 <= (degree := getattr(degrees, name) + step) <= getattr(_HIGHEST, name):
                yield degrees._replace(**{name: degree})
