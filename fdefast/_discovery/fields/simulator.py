"""Solves D_t^alpha u = F(u) for a field, and its linearisation for many forcings at once.

A refit needs the solution's Jacobian in some hundred unknowns, most of them the initial state. On
a fixed mesh these all share each panel's factorisation, which for a linear periodic equation splits
into one small system a wave.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ..._learning.arguments import Array
from ..._solver.errors import SolverError
from ..terms import Library
from .mesh import STAGES, Mesh
from .space import Periodic, Space

_PanelSolver = Callable[[Array], Array]  # on (STAGES, nodes, columns)

_TOLERANCE = 1e-7  # of Newton's last step, as a share of the field's size
_STALE = 1e-3  # a step after which the Jacobian is made anew
_MOST_ITERATIONS = 12


@dataclass(frozen=True, eq=False)
class Dynamics:
    """The right-hand side F, on a space. Fields have their nodes along the last axis."""

    space: Space
    name: str
    terms: Library
    coefficients: Array
    beta: float

    @functools.cached_property
    def operators(self) -> dict[str, Array]:
        variables = [self.name, *self.terms.variables]
        return {each: self.space.operator(each, self.name, self.beta) for each in variables}

    @functools.cached_property
    def is_linear(self) -> bool:
        return all(
            term.powers is not None and list(term.powers.values()) in ([], [1])
            for term in self.terms
        )

    def variables(self, u: Array) -> dict[str, Array]:
        return {each: u @ matrix.T for each, matrix in self.operators.items()}

    def columns(self, u: Array) -> Array:
        """Each term's values, along a new last axis."""
        return self.terms(self.variables(u))

    def __call__(self, u: Array) -> Array:
        return self.columns(u) @ self.coefficients

    def partials(self, u: Array) -> dict[str, Array]:
        """The derivative of F in each variable, point by point."""
        variables = self.variables(u)
        partials = {each: np.zeros_like(u) for each in variables}
        for term, coefficient in zip(self.terms, self.coefficients, strict=True):
            for each in term.variables:
                step = 1e-6 * (np.abs(variables[each]).max() or 1.0)
                above, below = (
                    term(variables | {each: variables[each] + h}) for h in (step, -step)
                )
                partials[each] += (above - below) * (coefficient / (2 * step))
        return partials


class Edges:
    """Prescribed `values`, (stages of the mesh, rows), which replace the equations at `rows`."""

    def __init__(self, space: Space, rows: list[int], values: Array) -> None:
        self.rows, self.values, self.functionals = rows, values, edge_functionals(space, rows)
        # The other equations may be off along these directions, as in Galerkin's method. Merely
        # dropping the equation next to an edge would make u_xxx unstable.
        directions = (self.functionals / space.quadrature).T
        self._shares = directions @ np.linalg.inv(directions[rows])

    def impose(self, equations: Array, conditions: Array) -> Array:
        """Put the conditions into `equations`, which are (stages, nodes, columns)."""
        if len(self.rows) > 2:
            equations -= self._shares @ equations[:, self.rows]
        equations[:, self.rows] = conditions
        return equations


def edge_functionals(space: Space, rows: list[int]) -> Array:
    """Rows 0 and -1 hold the value at an edge; rows 1 and -2, the slope there, in like units."""
    slopes = space.derivative(1) * (space.length / 32)
    values = space.derivative(0)
    known = {0: values[0], -1: values[-1], 1: slopes[0], -2: slopes[-1]}
    return np.array([known[row] for row in rows]).reshape(len(rows), space.size)


class Simulation:
    """The solution, as `u` (mesh times, nodes). Raises SolverError where there is none.

    Args:
        initial: The state at time 0, and for `alpha > 1` its rate in a second row.
        guess: Something close to `u`, which saves iterations.
        will_respond: Keep the factorisations, which are large, for one call of `respond`.
    """

    def __init__(
        self,
        dynamics: Dynamics,
        mesh: Mesh,
        alpha: float,
        initial: Array,
        edges: Edges,
        guess: Array | None = None,
        will_respond: bool = False,
    ) -> None:
        self.space, self.mesh, self.initial = dynamics.space, mesh, initial
        self._dynamics, self._edges, self._derivative = dynamics, edges, mesh.derivative(alpha)
        self.by_waves = dynamics.is_linear and isinstance(self.space, Periodic)
        self._solvers: list[_PanelSolver] = []
        self.powers = mesh.times[1:, None] ** np.arange(len(initial))
        self.u = np.empty((len(mesh.times), self.space.size))
        self.u[0] = initial[0]
        source, stages = self._derivative @ self.powers @ initial, self.u[1:]
        with np.errstate(all="ignore"):
            for first in range(0, len(stages), STAGES):
                own = slice(first, first + STAGES)
                stages[own] = self.u[first] if guess is None else guess[1:][own]
                memory = self._derivative[own, :first] @ stages[:first]
                solver = self._settle(own, source[own] - memory)
                if will_respond:
                    self._solvers.append(solver)

    def at(self, t: Array, x: Array) -> Array:
        """The solution on the grid of `t` and `x`."""
        return self.mesh.interpolate(self.u, t) @ self.space.interpolation(x).T

    def respond(self, forcing: Array, at_edges: Array) -> None:
        """Overwrite `forcing`, (stages, nodes, columns), with the changes of u that it causes
        together with `at_edges`, the changes of the prescribed values."""
        flat = forcing.reshape(len(forcing), -1)
        for first, solve in zip(range(0, len(flat), STAGES), self._solvers, strict=True):
            own = slice(first, first + STAGES)
            flat[own] -= self._derivative[own, :first] @ flat[:first]
            forcing[own] = solve(self._edges.impose(forcing[own], at_edges[own]))
        self._solvers.clear()

    def _settle(self, own: slice, source: Array) -> _PanelSolver:
        """Newton's method on one panel, in place."""
        u, block, edges = self.u[1:][own], self._derivative[own, own], self._edges
        change = np.inf
        for _ in range(_MOST_ITERATIONS):
            residual = source + self._dynamics(u) - block @ u
            at_edges = edges.values[own] - u @ edges.functionals.T
            if change > _STALE:
                solve = self._factor(block, u)
            step = solve(edges.impose(residual[..., None], at_edges[..., None]))[..., 0]
            u += step
            change = np.abs(step).max() / (max(np.abs(u).max(), np.abs(self.u[0]).max()) or 1.0)
            if not np.isfinite(change):
                break
            if change < _TOLERANCE or self._dynamics.is_linear:
                return solve
        share = self.mesh.times[own.start]
        raise SolverError(f"the field blows up or is too steep after {share:.0%} of the time span")

    def _factor(self, block: Array, u: Array) -> _PanelSolver:
        from scipy.linalg.lapack import dgetrf, dgetrs

        dynamics, size = self._dynamics, self.space.size
        if self.by_waves:
            return self._factor_by_waves(block)
        matrix = np.zeros((STAGES, size, STAGES, size))
        nodes, stages = np.arange(size), np.arange(STAGES)
        matrix[:, nodes, :, nodes] = block
        matrix[stages, :, stages] -= self._linear_part if dynamics.is_linear else self._jacobians(u)
        conditions = np.kron(np.eye(STAGES)[:, None], self._edges.functionals).astype(float)
        square = self._edges.impose(matrix.reshape(STAGES, size, -1), conditions)
        # The transpose has LAPACK's layout, so it is factored where it lies.
        factors, pivots, _ = dgetrf(square.reshape(STAGES * size, -1).T, overwrite_a=True)

        def solve(right: Array) -> Array:
            solved = dgetrs(factors, pivots, right.reshape(STAGES * size, -1), trans=1)[0]
            return solved.reshape(right.shape)

        return solve

    def _factor_by_waves(self, block: Array) -> _PanelSolver:
        from scipy import fft

        symbol = fft.rfft(self._linear_part[:, 0])
        inverses = np.linalg.inv(block - symbol[:, None, None] * np.eye(STAGES))
        return lambda right: fft.irfft(
            (inverses @ fft.rfft(right, axis=1).swapaxes(0, 1)).swapaxes(0, 1), len(right[0]), 1
        )

    def _jacobians(self, u: Array) -> Array:
        operators = self._dynamics.operators
        partials = self._dynamics.partials(u)
        return np.sum([partials[each][..., None] * operators[each] for each in partials], 0)

    @functools.cached_property
    def _linear_part(self) -> Array:
        dynamics = self._dynamics
        matrix = np.zeros((self.space.size, self.space.size))
        for term, coefficient in zip(dynamics.terms, dynamics.coefficients, strict=True):
            for each in term.variables:
                matrix += coefficient * dynamics.operators[each]
        return matrix
