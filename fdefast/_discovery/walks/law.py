"""The walk behind D_t^alpha u = -v u_x + d u_xx + p D_x^beta u + q D_-x^beta u."""

import math
from typing import Any, NamedTuple

import numpy as np

from ..._learning.arguments import Array
from ..._operators.mittag_leffler import mittag_leffler
from ..._solver.errors import SolverError
from ..equation import Equation

DRIFT, DIFFUSION, FORWARD, BACKWARD = TERMS = "u_x", "u_xx", "D_x^beta u", "D_-x^beta u"

_DENSITY_POINTS, _POINTS_A_WIDTH = 2**17, 64


class Law(NamedTuple):
    """Jumps have the exponent -spread k^beta (1 + i skew tan(pi beta / 2)) at k > 0."""

    alpha: float = 1.0
    beta: float = 2.0
    spread: float = 0.0
    skew: float = 0.0
    velocity: float = 0.0
    diffusion: float = 0.0

    @classmethod
    def of(cls, equation: Equation) -> "Law":
        drift, diffusion, forward, backward = (equation.terms.get(name, 0.0) for name in TERMS)
        beta, both = equation.beta or 2.0, forward + backward
        spread, skew = -both * math.cos(math.pi * beta / 2), (forward - backward) / (both or 1)
        if not equation.terms.keys() <= {*TERMS} or min(spread, diffusion) < 0:
            raise SolverError("no random walk has a density that follows this equation")
        return cls(equation.alpha, beta, spread, skew, -drift, diffusion)

    def terms(self) -> dict[str, float]:
        half = -self.spread / math.cos(math.pi * self.beta / 2) / 2
        values = -self.velocity, self.diffusion, half * (1 + self.skew), half * (1 - self.skew)
        return dict(zip(TERMS, values, strict=True))

    def in_units(self, length: float, time: float) -> "Law":
        """The law in units in which its present ones measure `length` and `time`."""
        rate = time**-self.alpha
        return self._replace(
            spread=self.spread * length**self.beta * rate,
            velocity=self.velocity * length * rate,
            diffusion=self.diffusion * length**2 * rate,
        )

    def transform(self, k: Array, t: float) -> Any:
        """The mean of exp(-ik X(t))."""
        size, turn = np.abs(k), np.sign(k) * self.skew * math.tan(math.pi * self.beta / 2)
        jumps = self.spread * size**self.beta * (1 + 1j * turn)
        exponent = -(jumps + 1j * k * self.velocity + self.diffusion * k**2) * t**self.alpha
        return np.exp(exponent) if self.alpha == 1 else mittag_leffler(exponent, self.alpha)

    def density(self, t: float, x: Array) -> Array:
        """Of the displacement after the time `t`."""
        clock, law, centre = t**self.alpha, self, 0.0
        width = (self.spread * clock) ** (1 / self.beta) + math.sqrt(self.diffusion * clock)
        if self.alpha == 1:
            law, centre = self._replace(velocity=0.0), self.velocity * t
        else:
            width += abs(self.velocity) * clock
        step = width / _POINTS_A_WIDTH
        k = 2 * np.pi * np.fft.rfftfreq(_DENSITY_POINTS, step)
        values = np.fft.fftshift(np.fft.irfft(law.transform(k, t))).clip(0) / step
        places = centre + step * (np.arange(_DENSITY_POINTS) - _DENSITY_POINTS // 2)
        return np.interp(x, places, values, 0.0, 0.0)

    def sample(self, t: Array, tracks: int, random: np.random.Generator) -> Array:
        """Displacements at increasing times, (tracks, times)."""
        from scipy.stats import levy_stable

        is_steady = self.alpha == 1 or not t[-1]
        clocks = [t if is_steady else self._clock(t, random) for _ in range(tracks)]
        waits = np.diff(clocks, prepend=0.0)
        steps = random.normal(self.velocity * waits, np.sqrt(2 * self.diffusion * waits))
        if self.spread:
            jumps = levy_stable.rvs(self.beta, self.skew, size=waits.shape, random_state=random)
            steps += (self.spread * waits) ** (1 / self.beta) * jumps
        return np.cumsum(steps, 1)

    def _clock(self, t: Array, random: np.random.Generator) -> Array:
        """How long a particle that rests has been moving: the inverse of a stable subordinator."""
        from scipy.stats import levy_stable

        count, reached = max(1000, 4 * len(t)), np.zeros(1)
        tick = t[-1] ** self.alpha / count
        scale = (tick * math.cos(math.pi * self.alpha / 2)) ** (1 / self.alpha)
        while reached[-1] < t[-1]:
            rests = scale * levy_stable.rvs(self.alpha, 1, size=2 * count, random_state=random)
            reached = np.append(reached, reached[-1] + np.cumsum(rests))
        return tick * np.searchsorted(reached, t)
