"""Bounded nonlinear least squares by Levenberg-Marquardt, with standard errors."""

import dataclasses
import functools
import math
from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from .._solver.errors import SolverError
from .arguments import Array
from .columns import column_lengths, triangle

Evaluate = Callable[[Array], tuple[Array, Array]]

_RANK_CUTOFF = 1e-10  # of the largest singular value, once the columns have unit length
_MOST_REJECTIONS = 12


@dataclasses.dataclass(frozen=True, eq=False)
class Solution:
    x: Array
    residual: Array
    jacobian: Array
    converged: bool  # a further step would gain next to nothing
    message: str  # why the search ended
    evaluations: int

    @property
    def cost(self) -> float:
        """The sum of the squared residuals."""
        return float(self.residual @ self.residual)

    @property
    def variance(self) -> float:
        """Of one residual, as the fit estimates it; infinite if no degree of freedom is left."""
        freedom = len(self.residual) - len(self.x)
        return max(self.cost, 1e-300) / freedom if freedom > 0 else math.inf

    @functools.cached_property
    def unit_covariance(self) -> Array:
        """(J^T J)^-1, with an infinite diagonal for unknowns that the data leave open."""
        lengths = column_lengths(self.jacobian)
        square = np.vstack([triangle(self.jacobian) / lengths, np.zeros((len(lengths),) * 2)])
        _, values, vectors = np.linalg.svd(square[: len(lengths)])
        kept = values > _RANK_CUTOFF * values.max(initial=0)
        root = vectors[kept] / values[kept, None] / lengths
        covariance = root.T @ root
        undetermined = np.flatnonzero((vectors[~kept] ** 2).sum(0) > 1e-8)
        covariance[undetermined, undetermined] = math.inf
        return covariance

    @property
    def stderr(self) -> Array:
        """For independent residuals of equal variance. Bounds play no part in it."""
        unit = np.diag(self.unit_covariance)
        return np.sqrt(np.where(np.isinf(unit), 1.0, self.variance) * unit)


def least_squares(
    evaluate: Evaluate,
    x: ArrayLike,
    lower: ArrayLike = -math.inf,
    upper: ArrayLike = math.inf,
    *,
    tolerance: float = 0.01,
    resolution: float = 0.0,
    max_evaluations: int = 100,
    least_gain: float = 0.0,
) -> Solution:
    """Minimises |residual|^2 over lower <= x <= upper. The units of x do not matter.

    Args:
        evaluate: From x to the residual (n,) and its Jacobian (n, len(x)). A trial step is refused
            where it raises SolverError or is not finite; at the start, that raises SolverError.
        x: The start, which is clipped to the bounds.
        tolerance: It has converged when the Gauss-Newton step is this many standard errors long.
        resolution: The error of one residual as `evaluate` computes it, such as a solver's
            tolerance. Nothing smaller is chased.
        max_evaluations: After these it gives up, with the best point so far.
        least_gain: It also gives up once three steps lower the cost by less than this share.
    """
    point = np.clip(np.asarray(x, dtype=np.float64), lower, upper)
    low, high = (np.broadcast_to(np.asarray(b, np.float64), point.shape) for b in (lower, upper))
    residual, jacobian = evaluate(point)
    if not is_sound(residual, jacobian):
        raise SolverError("the model is not finite at the starting values")
    count, evaluations, damping = len(residual), 1, 1e-4
    lengths, costs = np.zeros(len(point)), [math.inf] * 3

    def ended(converged: bool, message: str) -> Solution:
        return Solution(point, residual, jacobian, converged, message, evaluations)

    while True:
        cost = residual @ residual
        # An unknown whose effect fades keeps some of its damping, or it would run away.
        lengths = np.maximum(lengths / 2, column_lengths(jacobian))
        model = _LinearModel(point, residual, jacobian, lengths, low, high)
        gain, variance = model.best_gain(), cost / max(count - len(point), 1)
        if gain <= tolerance**2 * variance + count * resolution**2 or not cost:
            return ended(True, "converged")
        costs.append(float(cost))
        if cost > (1 - least_gain) * costs[-4]:
            return ended(False, "the fit creeps too slowly")
        for rejection in range(_MOST_REJECTIONS):
            if evaluations >= max_evaluations:
                return ended(False, f"the fit was still improving after {evaluations} evaluations")
            trial = model.move(damping)
            promised, found = model.gain(trial), _try(evaluate, trial)
            evaluations += 1
            if found and cost - found[0] @ found[0] < promised / 2:
                # A straight step leaves a curved valley. A second one, from there, finds it again.
                onward = _LinearModel(trial, *found, lengths, low, high)
                second = onward.move(damping)
                if cost - found[0] @ found[0] + onward.gain(second) > promised / 2:
                    evaluations += 1
                    again = _try(evaluate, second)
                    if again and again[0] @ again[0] < found[0] @ found[0]:
                        trial, found = second, again
            if found and (drop := cost - found[0] @ found[0]) > 0:
                agreement = min(float(drop) / max(promised, 1e-300), 1.0)
                damping *= max(0.1, 1 - (2 * agreement - 1) ** 3)
                point, (residual, jacobian) = trial, found
                break
            damping = max(damping * 2.0 ** (rejection + 2), model.least_useful_damping)
        else:
            # The cost itself is only known to within the residuals' error.
            blur = 2 * math.sqrt(cost * count) * resolution + 1e-14 * cost
            is_exact = math.sqrt(gain) <= 1e-13 * np.linalg.norm(point * lengths)
            if gain <= 0.1 * variance + blur or is_exact:
                return ended(True, "converged")
            return ended(False, "no step lowers the misfit, although its slope is not zero")


class _LinearModel:
    """|r + J step|^2 round a point, reduced to the size of the step, which is in `lengths`."""

    def __init__(
        self,
        point: Array,
        residual: Array,
        jacobian: Array,
        lengths: Array,
        low: Array,
        high: Array,
    ) -> None:
        reduced = triangle(jacobian, residual)
        self._matrix, self._offset = reduced[:, :-1] / lengths, reduced[:, -1]
        self._point, self._lengths, self._low, self._high = point, lengths, low, high
        slope = self._offset @ self._matrix
        self._unpressed = ~(((point <= low) & (slope >= 0)) | ((point >= high) & (slope <= 0)))
        self._factors: dict[bytes, tuple[Array, Array, Array]] = {}

    @property
    def least_useful_damping(self) -> float:
        return float(self._factor(self._unpressed)[1].min(initial=1) ** 2)

    def gain(self, trial: Array) -> float:
        change = self._matrix @ ((trial - self._point) * self._lengths)
        return float(-change @ (2 * self._offset + change))

    def best_gain(self) -> float:
        """Of the undamped step, in the unknowns that are not pressed against a bound."""
        return float(((self._offset @ self._factor(self._unpressed)[0]) ** 2).sum())

    def move(self, damping: float) -> Array:
        """The next point. Unknowns that reach a bound stay there, and the rest are solved again."""
        free, trial = self._unpressed.copy(), self._point.copy()
        while free.any():
            left, values, right = self._factor(free)
            offset = self._offset + self._matrix @ ((trial - self._point) * self._lengths * ~free)
            step = ((offset @ left) * values / (values**2 + damping)) @ right
            wanted = trial.copy()
            wanted[free] = self._point[free] - step / self._lengths[free]
            allowed = wanted.clip(self._low, self._high)
            if (allowed == wanted).all():
                return wanted
            shares = np.full(len(trial), math.inf)
            np.divide(allowed - trial, wanted - trial, out=shares, where=allowed != wanted)
            first = shares.argmin()
            trial = (trial + shares[first] * (wanted - trial)).clip(self._low, self._high)
            trial[first], free[first] = allowed[first], False
        return trial

    def _factor(self, free: np.ndarray) -> tuple[Array, Array, Array]:
        if (key := free.tobytes()) not in self._factors:
            left, values, right = np.linalg.svd(self._matrix[:, free], full_matrices=False)
            kept = values > _RANK_CUTOFF * values.max(initial=0)
            self._factors[key] = left[:, kept], values[kept], right[kept]
        return self._factors[key]


def _try(evaluate: Evaluate, x: Array) -> tuple[Array, Array] | None:
    try:
        residual, jacobian = evaluate(x)
    except SolverError:
        return None
    return (residual, jacobian) if is_sound(residual, jacobian) else None


def is_sound(residual: Array, jacobian: Array) -> bool:
    """Whether their squares are finite."""
    ends = (end(initial=0) for each in (residual, jacobian) for end in (each.min, each.max))
    return all(abs(end) < 1e150 for end in ends)
