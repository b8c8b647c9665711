"""Fits one form to the samples by simulation, with the initial state and the edges left free."""

import functools
import itertools
import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.polynomial import chebyshev

from ..._learning.arguments import Array
from ..._learning.least_squares import least_squares
from ..._solver.errors import SolverError
from .forms import Family, Guess
from .mesh import STAGES, Mesh
from .samples import Noise, Samples
from .simulator import Dynamics, Edges, Simulation, edge_functionals
from .smoothing import Spline
from .space import derivative_orders, make_space

_ORDER_STEP = 1e-6  # backward, so that it never crosses an integer
_CHUNK = 2048  # samples whose rows of the Jacobian exist at once


class Resolution(NamedTuple):
    nodes: int  # in space
    edge_terms: int  # of the polynomial in time that an edge follows
    level: int  # of the mesh


def edge_basis(t: Array, count: int) -> Array:
    return chebyshev.chebvander(2 * np.sqrt(t) - 1, count - 1)


@dataclass(frozen=True, eq=False)
class Fit(Guess):
    """A guess after its refit.

    `curvature` is the Gram matrix of the weighted Jacobian in all of `values`, with the residual as
    its last column, once the initial state and the edges have been projected out.
    """

    simulation: Simulation
    edge_rows: list[int]
    edge_series: Array  # (edge_terms, rows)
    fitted: Array  # at the samples
    cost: float  # chi-square
    curvature: Array

    @property
    def nuisances(self) -> int:
        return self.simulation.initial.size + self.edge_series.size


class Refitter:
    """Fits at one resolution, under one model of the noise."""

    def __init__(
        self, samples: Samples, family: Family, noise: Noise, resolution: Resolution
    ) -> None:
        self.samples, self.family, self.noise, self.resolution = samples, family, noise, resolution
        # The chi-square of one unit of the information criterion: 1, unless data are nearly exact.
        self.unit = 1 + noise.allowance / family.term_price
        self.space = make_space(samples.x, samples.period, resolution.nodes)
        self.mesh = Mesh(samples.earliest, resolution.level)
        self.edge_basis = edge_basis(self.mesh.times[1:], resolution.edge_terms)

    def fit(self, guess: Guess, near: Spline | Simulation, evaluations: int = 20) -> Fit:
        """Starts from `guess`, and from the initial state and edges of the field `near`."""
        trial = _Trial(self, guess, near)
        form, orders = guess.form, [i for i in trial.unknowns if i < 2]
        lower, upper = np.full((2, len(trial.start)), [[-math.inf], [math.inf]])
        for place, order in enumerate(orders, trial.nuisances):
            lower[place], upper[place] = (form.alpha, form.beta)[order]  # type: ignore[misc]
        # The residual is compressed to one entry more than there are unknowns. So the fit ends when
        # a step would gain a small part of the chi-square of one sample.
        limits: dict[str, Any] = {
            "tolerance": 0.3 / math.sqrt(len(self.samples.u)),
            "resolution": math.sqrt(1e-4 * self.noise.allowance / len(trial.start)),
        }
        least_squares(trial, trial.start, lower, upper, max_evaluations=evaluations, **limits)
        assert trial.best is not None
        return trial.best

    def simulate(self, fit: Fit) -> Array:
        """The fit's model at this resolution, at the samples."""
        trial = _Trial(self, fit, fit.simulation)
        return self.observe(trial.simulate(trial.start).simulation.u[..., None])[0]

    def observe(self, fields: Array) -> tuple[Array, Array]:
        """Takes (mesh times, nodes, columns) with u last. Gives u at the samples, and the Gram
        matrix of the weighted columns there, with the residual in the place of u."""
        fitted, gram = np.empty(len(self.samples.u)), np.zeros(fields.shape[-1:] * 2)
        weights = self.noise.weights
        for part, first, places, to_samples in self._chunks:
            at_places = self._to_places[places] @ fields[first : first + STAGES + 1]
            rows = to_samples @ at_places.reshape(-1, len(gram))
            fitted[part] = rows[:, -1] / weights[part]
            rows[:, -1] -= self.samples.u[part] * weights[part]
            gram += rows.T @ rows
        return fitted, gram

    @functools.cached_property
    def _to_places(self) -> Array:
        return self.space.interpolation(np.unique(self.samples.x))

    @functools.cached_property
    def _chunks(self) -> list[tuple[slice, int, np.ndarray, Any]]:
        """Runs of samples in one panel. On a grid they share few places, which saves most work."""
        from scipy import sparse

        samples, chunks = self.samples, []
        firsts, weights = self.mesh.locate(samples.t)
        weights *= self.noise.weights[:, None]
        cuts = {*np.flatnonzero(np.diff(firsts)) + 1, *range(0, len(firsts), _CHUNK), len(firsts)}
        for part in itertools.starmap(slice, itertools.pairwise(sorted(cuts))):
            places, which = np.unique(samples.ranks[1][part], return_inverse=True)
            columns = which[:, None] + len(places) * np.arange(STAGES + 1)
            entries = (
                weights[part].ravel(),
                columns.ravel(),
                np.arange(len(which) + 1) * (STAGES + 1),
            )
            to_samples = sparse.csr_array(entries, shape=(len(which), len(places) * (STAGES + 1)))
            chunks.append((part, firsts[part.start], places, to_samples))
        return chunks


class _Point(NamedTuple):
    values: Array
    edge_series: Array
    simulation: Simulation


class _Trial:
    """One form's residual and Jacobian. Its unknowns: the initial state, the edges, the model."""

    def __init__(self, refitter: Refitter, guess: Guess, near: Spline | Simulation) -> None:
        self._refitter, self._form = refitter, guess.form
        space, family, form = refitter.space, refitter.family, guess.form
        self._values, self.unknowns = np.zeros_like(guess.values), family.unknowns(form)
        self._values[self.unknowns] = guess.values[self.unknowns]
        self._values[0] = np.clip(guess.values[0], *form.alpha)
        self._values[1] = np.clip(guess.values[1], *form.beta) if form.beta else family.usual_beta
        self._u = near.at(refitter.mesh.times, space.nodes)
        initial = np.zeros((math.ceil(form.alpha[1]), space.size))
        initial[0] = self._u[0]
        if isinstance(near, Simulation) and len(near.initial) == len(initial):
            initial = near.initial @ near.space.interpolation(space.nodes).T
        self._rows = self._edge_rows()
        at_edges = self._u[1:] @ edge_functionals(space, self._rows).T
        series = np.linalg.lstsq(refitter.edge_basis, at_edges, None)[0]
        self._states, self.nuisances = initial.size, initial.size + series.size
        self.start: Array = np.concatenate(
            [initial.ravel(), series.ravel(), self._values[self.unknowns]]
        )
        self.best: Fit | None = None

    def simulate(self, point: Array, will_respond: bool = False) -> _Point:
        refitter, values = self._refitter, self._values.copy()
        initial, series, values[self.unknowns] = np.split(point, [self._states, self.nuisances])
        initial = initial.reshape(-1, refitter.space.size)
        series = series.reshape(refitter.resolution.edge_terms, len(self._rows))
        edges = Edges(refitter.space, self._rows, refitter.edge_basis @ series)
        dynamics = self._dynamics(values)
        simulation = Simulation(
            dynamics, refitter.mesh, values[0], initial, edges, self._u, will_respond
        )
        return _Point(values, series, simulation)

    def __call__(self, point: Array) -> tuple[Array, Array]:
        """A residual and Jacobian with few rows, and the same Gram matrix as the true ones."""
        values, series, simulation = self.simulate(point, will_respond=True)
        with np.errstate(all="ignore"):
            fitted, gram = self._refitter.observe(self._tangents(values, simulation))
        if not np.abs(gram).max() < 1e250:
            raise SolverError("the model overflows")
        count = self.nuisances
        self._add_prior(gram, simulation.initial[0])
        cost = float(gram[-1, -1])
        norms = np.sqrt(gram.diagonal()) + 1e-100
        unit = gram / norms / norms[:, None] + 1e-11 * np.eye(len(gram))
        if self.best is None or cost < self.best.cost:
            rest = np.linalg.cholesky(unit).T[count:, count:] * norms[count:]
            found = simulation, self._rows, series, fitted, cost, rest.T @ rest
            self.best, self._u = Fit(self._form, values, *found), simulation.u
        used = [*range(count), *(count + each for each in self.unknowns), -1]
        root = np.linalg.cholesky(unit[np.ix_(used, used)]).T * norms[used]
        return root[:, -1], root[:, :-1]

    def _add_prior(self, gram: Array, state: Array) -> None:
        """Expect an initial state of the data's size, or a wrong model could hide huge values
        between the samples. Whatever else they cannot see of the nuisances stays where it is."""
        samples, nodes, count = self._refitter.samples, np.arange(len(state)), self.nuisances
        weight = 16 * self._refitter.unit / (len(state) * np.ptp(samples.u) ** 2)
        offset = state - samples.u.mean()
        gram[range(count), range(count)] += weight
        gram[nodes, -1] = gram[-1, nodes] = gram[-1, nodes] + weight * offset
        gram[-1, -1] += weight * offset @ offset

    def _dynamics(self, values: Array) -> Dynamics:
        refitter, support = self._refitter, self._form.support
        family, name = refitter.family, refitter.samples.name
        coefficients = (values[2:] * family.units(values[1]))[list(support)]
        return Dynamics(
            refitter.space, name, family.library.select(support), coefficients, values[1]
        )

    def _edge_rows(self) -> list[int]:
        """Both edges' values are free functions of time. Higher orders need slopes as well."""
        if self._refitter.samples.period:
            return []
        dynamics = self._dynamics(self._values)
        orders = derivative_orders(dynamics.name)
        with np.errstate(all="ignore"):
            partials = {
                orders.get(each): value for each, value in dynamics.partials(self._u).items()
            }
        if 4 in partials:
            return [0, -1, 1, -2]
        return [0, -1, 1 if partials[3].mean() > 0 else -2] if 3 in partials else [0, -1]

    def _tangents(self, values: Array, simulation: Simulation) -> Array:
        """The derivatives of u in the nuisances and in all of `values`, and then u itself."""
        refitter, count, u = self._refitter, self.nuisances, simulation.u[1:]
        mesh, family, size = refitter.mesh, refitter.family, refitter.space.size
        fields = np.zeros((*simulation.u.shape, count + len(values) + 1))
        forcing, nodes, derivative = fields[1:], np.arange(size), mesh.derivative(values[0])
        for row, rate in enumerate((derivative @ simulation.powers).T):
            forcing[:, nodes, row * size + nodes] = rate[:, None]
        slope = (mesh.derivative(values[0] - _ORDER_STEP) - derivative) / _ORDER_STEP
        forcing[..., count] = slope @ (u - simulation.powers @ simulation.initial)
        dynamics, lowered = self._dynamics(values), values.copy()
        if self._form.beta:
            lowered[1] -= _ORDER_STEP
            forcing[..., count + 1] = (dynamics(u) - self._dynamics(lowered)(u)) / _ORDER_STEP
        columns = replace(dynamics, terms=family.library).columns(u) * family.units(values[1])
        forcing[..., count + 2 : -1] = np.where(np.isfinite(columns).all((0, 1)), columns, 0)
        at_edges = np.zeros((len(forcing), len(self._rows), fields.shape[-1]))
        at_edges[..., self._states : count] = np.kron(
            refitter.edge_basis[:, None], np.eye(len(self._rows))
        )
        simulation.respond(forcing, at_edges)
        fields[0, nodes, nodes], fields[..., -1] = 1, simulation.u
        return fields
