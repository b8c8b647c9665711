"""The family of right-hand sides that `estimate_order` tries, and the fit of one of them."""

import dataclasses
import itertools
import math
from typing import NamedTuple

import numpy as np

from .. import sampled
from .._solver.errors import SolverError
from .arguments import LOWEST_ORDER, Array
from .data import Data
from .noise import correlation_length
from .polynomial import Polynomial, monomials
from .progress import Tick
from .simulation import Fitted, Simulation, Unknowns

FINEST_MISFIT = 5e-8  # of the states' range: a closer fit is the solver's error, and no better
_START_ORDERS = 6
SMOOTH = 5.0  # residuals that are more correlated than this are the model's own error
_WHITE = 2.0  # residuals that are less correlated than this are noise


class Degrees(NamedTuple):
    """The size of a polynomial right-hand side."""

    states: int = 0  # the total degree in the states
    time: int = 0  # of an added polynomial in time
    drift: int = 0  # in time, of the coefficients of the linear terms
    inputs: int = 0  # the total degree of the terms that hold an input

    @property
    def is_mixed(self) -> bool:
        """Whether it depends on both the states and time."""
        return self.states > 0 and self.time + self.drift > 0

    def exponents(self, dim: int, inputs: int) -> list[tuple[int, ...]]:
        def term(*factors: int) -> tuple[int, ...]:
            return tuple(factors.count(variable) for variable in range(dim + inputs + 1))

        time, product = dim + inputs, itertools.combinations_with_replacement
        terms = [term(*f) for n in range(self.states + 1) for f in product(range(dim), n)]
        terms += [term(*[time] * n) for n in range(1, self.time + 1)]
        terms += [term(i, *[time] * n) for n in range(1, self.drift + 1) for i in range(dim)]
        mixed = (f for n in range(1, self.inputs + 1) for f in product(range(time), n))
        return terms + [term(*f) for f in mixed if f[-1] >= dim]


@dataclasses.dataclass(frozen=True, eq=False)
class Candidate:
    """What is kept of a fitted model, in the units of normalised data."""

    degrees: Degrees
    values: Unknowns
    unknowns: int
    misfit: Array  # (dim,): the root mean square of each state's residuals
    correlation: float  # how many neighbouring residuals count as one
    alpha_stderr: Array  # as if they were independent
    converged: bool
    residuals: Array  # shaped like the data

    @property
    def is_exact(self) -> bool:
        return bool(self.misfit.max() <= FINEST_MISFIT)

    @property
    def leaves_noise(self) -> bool:
        return self.correlation < _WHITE or self.is_exact


class Normalisation:
    """`data` has time in [0, 1], and states and inputs in [-1, 1], which changes no order."""

    def __init__(self, data: Data) -> None:
        self._centre, self.radius = centre, radius = _frame(data.y, data.y0)
        middle, reach = _frame(np.zeros(1) if data.inputs is None else data.inputs)
        data = data.in_units(radius, reach, centre, middle)
        if data.inputs is not None:
            varies = np.ptp(data.inputs, (0, 1)) > 1e-9  # the constant term covers the others
            inputs = data.inputs[..., varies] if varies.any() else None
            data = dataclasses.replace(data, inputs=inputs)
        self.data = data

    def restored(self, y: Array) -> Array:
        return y * self.radius + self._centre


def _frame(*arrays: Array | None) -> tuple[Array, Array]:
    """The middle and half the range of each column."""
    rows = np.vstack([x.reshape(-1, x.shape[-1]) for x in arrays if x is not None])
    low, high = np.nanmin(rows, 0), np.nanmax(rows, 0)
    return (high + low) / 2, np.where(high - low > 1e-12 * np.abs(high), (high - low) / 2, 1.0)


class Fitter:
    """Fits models of any `Degrees` to the same normalised data."""

    def __init__(
        self,
        data: Data,
        alpha_bounds: tuple[float, float],
        shared: bool,
        roughness: Array,
        tick: Tick,
    ) -> None:
        self.noise_profile = np.ones(data.y.shape)  # how the noise varies, round a size of 1
        self._most_noise = 30 * roughness
        self.data, self._alpha_bounds, self._tick = data, alpha_bounds, tick
        self.inputs = 0 if data.inputs is None else data.inputs.shape[2]
        self._orders = 1 if shared else data.dim
        low, high = max(alpha_bounds[0], LOWEST_ORDER), alpha_bounds[1]
        count = _START_ORDERS * math.ceil(high - low)
        self._start_orders = np.linspace(high, low, count, endpoint=False)
        self._paths = [_path(data, row) for row in range(data.batch)]
        self._integrals: dict[tuple[int, ...], Array] = {}

    def unknowns(self, degrees: Degrees) -> int:
        data = self.data
        initial = (data.y0 is None) + (self._alpha_bounds[1] > 1)
        terms = len(degrees.exponents(data.dim, self.inputs))
        return (terms + initial * data.batch) * data.dim + self._orders

    def fit(
        self, degrees: Degrees, guides: list[Candidate], noise: Array, evaluations: int
    ) -> Candidate | None:
        """Starts from a guide or a regression, whichever fits best. None if they all blow up."""
        self._tick()
        model = Polynomial(degrees.exponents(self.data.dim, self.inputs))
        close = [guide.misfit.min() for guide in guides if guide.leaves_noise]
        rtol = float(np.clip(min(close, default=0) / 30, 2 * FINEST_MISFIT, 1e-4))
        typical = np.ones(self.data.dim * len(model.exponents))
        simulation = Simulation(self.data, model.make_f, typical, rtol)
        starts = [self._imitation(guide, model) for guide in guides]
        if not (guides and guides[0].leaves_noise):
            starts += self._regressions(model)
        weights = 1 / (noise * self.noise_profile)
        start = min(starts, key=lambda x: simulation.cost(x, weights)) if starts[1:] else starts[0]
        try:
            fitted = simulation.fit(
                start,
                simulation.bounds(start, self._alpha_bounds),
                weights,
                tolerance=0.2,
                max_evaluations=evaluations,
            )
        except SolverError:
            return None
        return self._summary(degrees, fitted, noise, simulation.weighted_residuals(fitted) * noise)

    def _imitation(self, guide: Candidate, model: Polynomial) -> Unknowns:
        """The guide's values, with the terms that the model lacks expressed by those it has."""
        terms = model.exponents
        own = guide.degrees.exponents(self.data.dim, self.inputs)
        change = np.array([[mine == theirs for theirs in own] for mine in terms], dtype=float)
        if (lacking := ~change.any(0)).any():
            points = np.vstack(self._paths)
            points = points[:: 1 + len(points) // 1000]
            lost = monomials(points, np.array(own)[lacking])
            change[:, lacking] = np.linalg.lstsq(monomials(points, terms), lost, 1e-6)[0]
        matrix = guide.values.parameters.reshape(self.data.dim, -1) @ change.T
        return guide.values._replace(parameters=matrix.ravel())

    def _regressions(self, model: Polynomial) -> list[Unknowns]:
        """Solves y = y0 + I^alpha f(t, y) along the data, at each of a few orders.

        Its own residual cannot choose among them: under noise it falls to 0 with the order.
        """
        data, library = self.data, self._library(model)
        tables = np.zeros((len(library), data.dim, library.shape[-1]))
        y0 = np.zeros((len(library), data.batch, data.dim))
        errors = np.zeros((len(library), data.dim))
        for state in range(data.dim):
            y, seen = data.y[..., state], data.observed[..., state]
            for order, integrals in enumerate(library):
                if data.y0 is None:
                    level = np.nanmean(y, 1)
                    means = integrals.mean(1, where=seen[..., None])
                else:
                    level, means = data.y0[:, state], np.zeros((data.batch, integrals.shape[-1]))
                matrix, target = (integrals - means[:, None])[seen], (y - level[:, None])[seen]
                # The cutoff keeps out huge coefficients that cancel only along the data.
                found = np.linalg.lstsq(matrix.T @ matrix, matrix.T @ target, 1e-11)[0]
                tables[order, state], y0[order, :, state] = found, level - means @ found
                errors[order, state] = np.sum((matrix @ found - target) ** 2)
        choices = [np.full(data.dim, order) for order in range(len(library))]
        if self._orders > 1:
            choices.append(errors.argmin(0))
        states = np.arange(data.dim)
        return [
            Unknowns(
                tables[choice, states].ravel(),
                self._start_orders[choice[: self._orders]],
                y0[choice, :, states].T,
                np.zeros(y0.shape[1:]),
            )
            for choice in choices
        ]

    def _library(self, model: Polynomial) -> Array:
        """Each term's integral along the data: (orders, batch, times, terms)."""
        terms = model.exponents
        if new := [term for term in terms if term not in self._integrals]:
            count = self.data.t.shape[1]
            rows = [
                sampled.integral(monomials(path, new), path[:, -1], self._start_orders, dim=0)
                for path in self._paths
            ]
            integrals = np.stack([row.numpy(force=True)[:, -count:] for row in rows], 1)
            self._integrals.update(zip(new, np.moveaxis(integrals, -1, 0), strict=True))
        return np.stack([self._integrals[term] for term in terms], -1)

    def _summary(
        self, degrees: Degrees, fitted: Fitted, noise: Array, residuals: Array
    ) -> Candidate:
        data, solution = self.data, fitted.solution
        misfit = misfit_of(residuals)
        orders = len(fitted.values.parameters) + np.arange(self._orders)
        covariance = solution.unit_covariance[:, orders]
        stderr = np.full(self._orders, math.inf)
        if np.isfinite(covariance).all():
            # Noise that is larger where the order is decided counts for more than its average.
            pull = (solution.jacobian @ covariance) ** 2
            even = np.broadcast_to((misfit / noise) ** 2, data.y.shape)[data.observed]
            variance = np.maximum(even @ pull, solution.residual**2 @ pull)
            stderr = np.sqrt(variance * len(even) / (len(even) - len(solution.x)))
        correlation = correlation_length(residuals / misfit)
        if (misfit > np.maximum(self._most_noise, FINEST_MISFIT)).any():
            correlation = max(correlation, SMOOTH)  # however ragged they look, they are not noise
        return Candidate(
            degrees,
            fitted.values,
            len(solution.x),
            misfit,
            correlation,
            stderr,
            solution.converged,
            residuals,
        )


def misfit_of(residuals: Array) -> Array:
    return np.maximum(np.sqrt(np.nanmean(residuals**2, (0, 1))), FINEST_MISFIT)


def _path(data: Data, row: int) -> Array:
    """The states, inputs and time from t0 on, without gaps: (times, variables)."""
    times, inputs = data.from_start(row)
    states = np.vstack([data.start[row], data.part([row]).filled[0, 1 - len(times) :]])
    return np.column_stack([states, *([] if inputs is None else [inputs]), times])
