"""A field's samples as a list, what their noise is like, and whether a residual is only noise."""

import functools
import itertools
import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ..._learning.arguments import Array
from .data import FieldData

# Of the field's standard deviation. Smaller effects may be a solver's error, ours or the data's.
PRECISION = 2e-4
_FALSE_ALARMS = 1e-5  # of each test of a residual


@dataclass(frozen=True, eq=False)
class Samples:
    """Sorted by time, which runs from 0 to 1. A given initial state is among them, as `exact`."""

    t: Array
    x: Array
    u: Array
    exact: NDArray[np.bool_]
    span: float  # of the time, in the user's unit
    period: float | None
    name: str

    @classmethod
    def of(cls, field: FieldData) -> "Samples":
        t, x, u = field.samples()
        exact = np.zeros(len(t), bool)
        if field.y0 is not None:
            known = np.full_like(field.x, field.t0), field.x, field.y0, np.ones(len(field.x), bool)
            t, x, u, exact = map(np.append, known, (t, x, u, exact))
        order, span = np.lexsort((x, t)), float(t.max() - field.t0)
        t = (t[order] - field.t0) / span
        return cls(t, x[order], u[order], exact[order], span, field.period, field.name)

    @functools.cached_property
    def scale(self) -> float:
        return float(self.u.std())

    @functools.cached_property
    def length(self) -> float:
        return self.period or float(np.ptp(self.x))

    @functools.cached_property
    def earliest(self) -> float:
        """A time after 0 that next to no sample precedes."""
        return float(np.clip(np.quantile(self.t[self.t > 0], 0.005), 1e-6, 0.02))

    @functools.cached_property
    def ranks(self) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
        """Each sample's place among the different times, and among the different x."""
        return np.unique(self.t, return_inverse=True)[1], np.unique(self.x, return_inverse=True)[1]

    @functools.cached_property
    def counts(self) -> tuple[int, int]:
        """Of different times, and of different x."""
        return int(self.ranks[0].max()) + 1, int(self.ranks[1].max()) + 1


@dataclass(frozen=True, eq=False)
class Noise:
    """The samples' variances: the noise's own, raised to floors that no fit need get below."""

    weights: Array  # inverse standard deviations
    padding: Array  # the share of each variance that is floor
    allowance: float  # the chi-square of an error of `PRECISION`

    @classmethod
    def of(cls, samples: Samples, fitted: Array, unknowns: int, given: float = 0.0) -> "Noise":
        """Fits a variance `a + b u^2` to the residuals, by maximum likelihood."""
        measured, floor = ~samples.exact, (PRECISION * samples.scale) ** 2
        squares = (samples.u - fitted)[measured] ** 2 + 1e-6 * floor
        shape = (fitted / (np.abs(fitted).max() or 1.0)) ** 2

        def level(offset: float) -> float:
            return float(np.mean(squares / (shape[measured] + offset)))

        def deviance(offset: float) -> float:
            spread = math.log(level(offset)) + np.log(shape[measured] + offset).mean()
            return len(squares) * spread + 10 * (offset < 100)  # equal variances unless it shows

        offset = min(np.geomspace(1e-7, 1e3, 21), key=deviance)
        size = level(offset) * len(squares) / max(len(squares) - unknowns, len(squares) / 4)
        # Where u is nearly 0, a few samples would otherwise outweigh all the rest.
        variance = np.maximum(size * (shape + max(offset, 1e-5)), given**2)
        variance = np.where(measured, variance, 1e-4 * variance.mean()) + floor
        padding = (1 - size * (shape + offset) / variance).clip(0)
        return cls(variance**-0.5, padding, len(variance) * floor / float(variance.mean()))

    def leaves_pattern(self, samples: Samples, fitted: Array) -> bool:
        """Whether neighbouring residuals agree more than noise would, in boxes of any shape.

        Each box's squared sum is compared with its own sum of squares, so this needs neither the
        noise's level nor its distribution.
        """
        from scipy.special import chdtrc

        # Errors below the floors were not fitted, so they are drowned in noise of that size.
        drowning = np.sqrt(self.padding) * np.random.default_rng(0).standard_normal(len(fitted))
        z = ((samples.u - fitted) * self.weights + drowning)[~samples.exact]
        squares, fourths = z**2, z**4
        ranks = [rank[~samples.exact] for rank in samples.ranks]
        sides = [[*2 ** np.arange((count - 1).bit_length()), count] for count in samples.counts]
        for rows, columns in itertools.product(*sides):
            if not 12 <= rows * columns <= len(z):
                continue
            row, column = ranks[0] * rows // samples.counts[0], ranks[1] * columns
            box = row * columns + column // samples.counts[1]
            sizes, sums, powers, peaks = (np.bincount(box, v) for v in (None, z, squares, fourths))
            used = (sizes > 1) & (powers > 1e-100)
            sizes, sums, powers, peaks = sizes[used], sums[used], powers[used], peaks[used]
            if np.sum((sums**2 - powers) / (sizes - 1)) <= 2 * self.allowance:
                continue
            # With random signs, each ratio has mean 1 and twice this variance.
            spread = np.mean(1 - peaks / powers**2) + 1e-12
            if chdtrc(len(sums) / spread, np.sum(sums**2 / powers) / spread) < _FALSE_ALARMS:
                return True
        return False
