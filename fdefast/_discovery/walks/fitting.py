"""Fits laws to the empirical characteristic function of displacements."""

import itertools
import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..._learning.arguments import Array
from ..._learning.least_squares import Solution, least_squares
from .law import Law

BOUNDS = {
    "alpha": (0.05, 1.0),
    "beta": (0.1, 2.0),
    "spread": (1e-12, math.inf),
    "skew": (-1.0, 1.0),
    "velocity": (-math.inf, math.inf),
    "diffusion": (0.0, math.inf),
}
_FREQUENCIES = 12


def width(values: Array) -> float:
    """A typical distance from the median, which neither tails nor repeated values upset."""
    distances = np.abs(values - np.median(values))
    return float(np.median(distances[distances > 0])) if distances.any() else 1.0


class Displacements:
    """Independent displacements over one stretch of time, as their characteristic function."""

    def __init__(self, values: Array, time: float) -> None:
        self.time, self.count, self.median = time, len(values), float(np.median(values))
        # The slope of log(-log |phi|) over log k is a first guess at beta.
        probes = np.array([0.25, 1.0]) / width(values)
        decay = -np.log(np.abs(self._empirical(values, probes)).clip(1e-3, 1 - 1e-9))
        self.beta = float(np.clip(math.log(decay[1] / decay[0]) / math.log(4), 0.3, 2))
        self.spread = float(decay[1] / probes[1] ** self.beta)
        exponents = np.linspace(0.12, 2, _FREQUENCIES) ** 2
        self._k = (exponents / self.spread) ** (1 / self.beta)
        self._observed = self._empirical(values, self._k)
        self._whitener = np.eye(2 * _FREQUENCIES) * math.sqrt(self.count)

    def weigh_by(self, law: Law) -> None:
        """Takes the covariance from a law. The samples' own is correlated with their mean."""
        k, mean = self._k, law.transform(self._k, self.time)
        plain = law.transform(k[:, None] + k, self.time) - np.outer(mean, mean)
        mixed = law.transform(k[:, None] - k, self.time) - np.outer(mean, mean.conj())
        plus, minus = (plain + mixed) / 2, (plain - mixed) / 2
        covariance = np.block([[plus.real, minus.imag], [plus.imag, -minus.real]])
        # Directions of least variance rest on a few rare jumps, and so are far from Gaussian.
        covariance += (1e-5 + 4 / self.count) * np.eye(len(covariance))
        self._whitener = np.linalg.inv(np.linalg.cholesky(covariance / self.count))

    def residual(self, law: Law) -> Array:
        miss = law.transform(self._k, self.time) - self._observed
        return self._whitener @ np.concatenate([miss.real, miss.imag])

    def chance(self, law: Law) -> float:
        """Of a misfit as large as this, were the law true."""
        from scipy.special import chdtrc

        self.weigh_by(law)
        return float(chdtrc(2 * _FREQUENCIES, np.sum(self.residual(law) ** 2)))

    @staticmethod
    def _empirical(values: Array, k: Array) -> Array:
        return np.array([np.exp(-1j * each * values).mean() for each in k])


class Form(NamedTuple):
    """A law's free attributes. Unless it is free, jumps have the given skew."""

    free: tuple[str, ...]
    skew: float


@dataclass(frozen=True, eq=False)
class Fit:
    form: Form
    law: Law
    solution: Solution
    score: float


def fit_laws(groups: list[Displacements], has_rests: bool) -> list[Fit]:
    """Every form's fit, best first. The last group's time is 1."""
    starts = {form: _start(form, groups) for form in _forms(has_rests)}
    pilot = min((_fit(*each, groups) for each in starts.items()), key=lambda fit: fit.solution.cost)
    for group in groups:
        group.weigh_by(pilot.law)
    fits = [_fit(*each, groups) for each in starts.items()]
    # Jumps of order 2 are diffusion, which has a form of its own.
    fits = [fit for fit in fits if "beta" not in fit.form.free or fit.law.beta < 2]
    return sorted(fits, key=lambda fit: fit.score)


def _forms(has_rests: bool) -> list[Form]:
    jumps = [Form(("beta", "spread"), skew) for skew in (0.0, 1.0, -1.0)]
    jumps.append(Form(("beta", "spread", "skew"), 0.0))
    noises = jumps + [Form((*form.free, "diffusion"), form.skew) for form in (Form((), 0), *jumps)]
    clocks = [(), ("alpha",)] if has_rests else [()]
    return [
        Form(clock + drift + noise.free, noise.skew)
        for clock, drift, noise in itertools.product(clocks, [(), ("velocity",)], noises)
    ]


def _start(form: Form, groups: list[Displacements]) -> Law:
    last, free = groups[-1], form.free
    law = Law(alpha=0.7 if "alpha" in free else 1.0, skew=form.skew)
    length, share = last.spread ** (1 / last.beta), 0.5 if {"beta", "diffusion"} <= {*free} else 1
    if "beta" in free:
        beta = min(last.beta, 0.95) if last.beta < 1 else min(max(last.beta, 1.05), 1.9)
        law = law._replace(beta=beta, spread=share * length**beta)
    if "diffusion" in free:
        law = law._replace(diffusion=share * length**2)
    if "velocity" in free:  # skewed jumps move the median as well
        shift = form.skew * math.tan(math.pi * law.beta / 2) * law.spread ** (1 / law.beta)
        law = law._replace(velocity=last.median - shift)
    return law


def _fit(form: Form, start: Law, groups: list[Displacements]) -> Fit:
    def law_at(point: Array) -> Law:
        return start._replace(**dict(zip(form.free, point.tolist(), strict=True)))

    def residual(point: Array) -> Array:
        # The groups follow the same particles, so together they are worth at least one of them.
        law = law_at(point)
        return np.concatenate([group.residual(law) for group in groups]) / math.sqrt(len(groups))

    def evaluate(point: Array) -> tuple[Array, Array]:
        here, steps = residual(point), np.where(point + 1e-7 > upper, -1e-7, 1e-7)
        return here, (
            np.array([residual(point + step) for step in np.diag(steps)]) - here
        ).T / steps

    lower, upper = np.array([BOUNDS[name] for name in form.free]).T
    point = [getattr(start, name) for name in form.free]
    solution = least_squares(evaluate, point, lower, upper, max_evaluations=40)
    score = solution.cost + len(form.free) * math.log(groups[-1].count)
    return Fit(form, law_at(solution.x), solution, score)
