"""Radau collocation in time, on [0, 1], with panels that are graded toward the start."""

import functools
import math

import numpy as np
from numpy.polynomial import legendre
from numpy.typing import NDArray

from ..._learning.arguments import Array
from .space import legendre_integrals

STAGES = 4
_EVEN_PANELS = 8
_POINTS = np.append(np.sort(legendre.legroots([0] * (STAGES - 1) + [-1, 1]))[:-1], 1.0)
_ANALYSIS = np.linalg.inv(legendre.legvander(_POINTS, STAGES - 1))
_ANALYSIS_WITH_START = np.linalg.inv(legendre.legvander(np.append(-1.0, _POINTS), STAGES))
_GAUSS_POINTS, _GAUSS_WEIGHTS = legendre.leggauss(20)
_GAUSS_MOMENTS = _GAUSS_WEIGHTS[:, None] * legendre.legvander(_GAUSS_POINTS, STAGES - 1) @ _ANALYSIS


class Mesh:
    """`times` holds 0 and then each panel's stages, the last of which is the panel's end.

    Args:
        earliest: The first time after 0 at which the solution must be right.
        level: The number of panels is proportional to it.
    """

    def __init__(self, earliest: float, level: int) -> None:
        # Panels are even in t + log(t): they grow geometrically until they reach their full width.
        floor = earliest / (4 * level)
        t = np.append(0.0, np.geomspace(floor / 10, 1, 400))
        stretched = level * (_EVEN_PANELS * t + np.log1p(t / floor) / math.sqrt(level))
        self.panels = math.ceil(stretched[-1])
        self._breaks = np.interp(np.linspace(0, stretched[-1], self.panels + 1), stretched, t)
        self._half_widths = np.diff(self._breaks) / 2
        self.times = np.append(0.0, self._within_panels(_POINTS))
        self.derivative = functools.lru_cache(maxsize=4)(self._derivative)

    def integral(self, alpha: float) -> Array:
        """The matrix of I^alpha on the stages, which is lower triangular in blocks."""
        panel = np.arange(self.panels)
        later, earlier = np.nonzero(panel[:, None] > panel)
        stages = self.times[1:].reshape(-1, STAGES, 1)
        lags = stages[later] - self._within_panels(_GAUSS_POINTS)[earlier, None]
        weights = self._half_widths[earlier, None, None] / math.gamma(alpha)
        blocks = np.zeros((self.panels, STAGES, self.panels, STAGES))
        blocks[later, :, earlier] = lags ** (alpha - 1) @ _GAUSS_MOMENTS * weights
        own = legendre_integrals(_POINTS, STAGES, alpha) @ _ANALYSIS
        blocks[panel, :, panel] = self._half_widths[:, None, None] ** alpha * own
        return blocks.reshape(self.panels * STAGES, -1)

    def locate(self, t: Array) -> tuple[NDArray[np.intp], Array]:
        """For each time, where its panel starts in `times`, and the weights from there on."""
        panel = (np.searchsorted(self._breaks, t) - 1).clip(0, self.panels - 1)
        points = (t - self._breaks[panel]) / self._half_widths[panel] - 1
        return panel * STAGES, legendre.legvander(points, STAGES) @ _ANALYSIS_WITH_START

    def interpolate(self, values: Array, t: Array) -> Array:
        """From rows at `times` to rows at `t`."""
        first, weights = self.locate(t)
        return np.einsum("ij,ijk->ik", weights, values[first[:, None] + np.arange(STAGES + 1)])

    def _derivative(self, alpha: float) -> Array:
        """The inverse of `integral`: Caputo's derivative, once the initial terms are taken off."""
        return np.linalg.inv(self.integral(alpha)).astype(float)

    def _within_panels(self, points: Array) -> Array:
        return self._breaks[:-1, None] + self._half_widths[:, None] * (1 + points)
