"""Fits a right-hand side's parameters, orders and initial states by solving the equation."""

import dataclasses
import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from .._solver.errors import SolverError
from .._solver.sensitivity import MakeF, Sensitivity, Trajectory
from .arguments import LOWEST_ORDER, Array
from .data import Data
from .least_squares import Solution, least_squares
from .progress import Tick

_MOST_JACOBIAN_ENTRIES = 10**8
_FARTHEST = 1e9, 1e3  # that a scaled coefficient, and a scaled initial state, may go


class Unknowns(NamedTuple):
    """A value for everything that a simulation depends on; or its bound, or its standard error."""

    parameters: Array  # (parameters,)
    alpha: Array  # (1,) if the states share it, or else (dim,)
    y0: Array  # (batch, dim)
    dy0: Array  # (batch, dim); it counts where the order is above 1

    def flat(self) -> Array:
        return np.concatenate([np.ravel(part) for part in self])

    def like(self, flat: Array) -> "Unknowns":
        """The inverse of `flat`."""
        first, second = len(self.parameters), len(self.parameters) + len(self.alpha)
        y0, dy0 = flat[second:].reshape(2, *self.y0.shape)
        return Unknowns(flat[:first], flat[first:second], y0, dy0)


@dataclasses.dataclass(frozen=True, eq=False)
class Fitted:
    values: Unknowns
    solution: Solution  # in the entries of values.flat() that were free
    free: np.ndarray

    @property
    def stderr(self) -> Unknowns:
        """0 for what was held fixed, and infinite for what the data leave open."""
        flat = np.zeros(len(self.free))
        flat[self.free] = self.solution.stderr
        return self.values.like(flat)


class Simulation:
    """D^alpha y = make_f(p)(t, y[, inputs]) at the times of `data`, from its t0.

    The model is recorded once, at the typical `parameters`. See `Sensitivity` for `make_f`.
    """

    def __init__(self, data: Data, make_f: MakeF, parameters: ArrayLike, rtol: float = 1e-6):
        self.data, self.rtol, self._observed = data, rtol, data.observed
        self._solvers: list[Sensitivity] = []
        made: dict[bytes, Sensitivity] = {}
        for row in range(data.batch):
            times, inputs = data.from_start(row)
            key = times.tobytes() + (b"" if inputs is None else inputs.tobytes())
            if key not in made:
                u = None if inputs is None else inputs[None]
                made[key] = Sensitivity(make_f, parameters, times, data.dim, u=u, rtol=rtol)
            self._solvers.append(made[key])

    def unknowns(self, parameters: ArrayLike, alpha: ArrayLike) -> Unknowns:
        """These values, with the data's own start and no initial slope."""
        p, orders = (np.array(x, dtype=np.float64).ravel() for x in (parameters, alpha))
        return Unknowns(p, orders, self.data.start, np.zeros(self.data.start.shape))

    def states(self, at: Unknowns) -> Array:
        """The solution, shaped like data.y. Raises SolverError where it blows up."""
        return np.stack([self._solve(at, row, False).y for row in range(self.data.batch)])

    @np.errstate(over="ignore")
    def cost(self, at: Unknowns, weights: Array) -> float:
        """The sum of the squared weighted residuals; infinite where the solution blows up."""
        try:
            return float(np.nansum(((self.states(at) - self.data.y) * weights) ** 2))
        except SolverError:
            return math.inf

    def linearise(self, at: Unknowns, weights: ArrayLike, free: np.ndarray) -> tuple[Array, Array]:
        """weights * (solution - data) where observed, and its Jacobian in at.flat()[free]."""
        data, shared = self.data, len(at.parameters) + len(at.alpha)
        weights = np.broadcast_to(weights, data.y.shape)
        residual = np.empty(self._observed.sum())
        jacobian, column_of, end = np.zeros((len(residual), free.sum())), free.cumsum() - 1, 0
        for row, seen in enumerate(self._observed):
            run, own = self._solve(at, row, True), shared + row * data.dim + np.arange(data.dim)
            # In the order of the solver's columns: the parameters, y0, the orders.
            places = np.insert(np.arange(shared), len(at.parameters), own)
            rows, scale = slice(end, end := end + seen.sum()), weights[row][seen]
            residual[rows] = (run.y - data.y[row])[seen] * scale
            wanted = run.jacobian[seen][:, free[places]]
            jacobian[rows, column_of[places[free[places]]]] = wanted * scale[:, None]
            for state in np.flatnonzero(free[own + at.y0.size] & (at.alpha > 1)):
                slope = self._slope_effect(at, row, int(state), run.y)
                jacobian[rows, column_of[own[state] + at.y0.size]] = slope[seen] * scale
        return residual, jacobian

    def bounds(
        self, at: Unknowns, alpha_bounds: tuple[ArrayLike, ArrayLike], is_scaled: bool = True
    ) -> tuple[Unknowns, Unknowns]:
        """Free parameters, y0 free unless the data give it, dy0 free if the order may pass 1.

        Where data and terms are of size 1, values far beyond that are kept out: an unknown that
        has lost its effect would run away, and the solver takes long to fail on such a model.
        """
        coefficient, state = _FARTHEST if is_scaled else (math.inf, math.inf)

        def side(sign: float, orders: ArrayLike) -> Unknowns:
            far = np.full(at.y0.shape, sign * state)
            return Unknowns(
                np.full(len(at.parameters), sign * coefficient),
                np.where(np.asarray(orders) > 0, orders, LOWEST_ORDER) * np.ones(len(at.alpha)),
                far if self.data.y0 is None else self.data.y0,
                np.full(
                    far.shape, np.where(np.asarray(alpha_bounds[1]) > 1, sign * coefficient, 0)
                ),
            )

        return side(-1, alpha_bounds[0]), side(1, alpha_bounds[1])

    def fit(
        self,
        start: Unknowns,
        bounds: tuple[Unknowns, Unknowns],
        weights: ArrayLike,
        *,
        tolerance: float = 0.01,
        max_evaluations: int = 100,
        least_gain: float = 0.0,
        tick: Tick = lambda: None,
    ) -> Fitted:
        """Least squares from `start`. Raises SolverError if the start itself cannot be solved.

        Args:
            bounds: The lower and the upper ones. An entry whose two are equal is held there.
            weights: One over the noise, broadcast to data.y.
            tolerance, max_evaluations, least_gain: As for `least_squares`.
            tick: Called before each solve.
        """
        lower, upper = (side.flat() for side in bounds)
        free, flat = lower < upper, start.flat().clip(lower, upper)
        require_room(self.data, int(free.sum()))
        scales = np.asarray(weights)

        def filled(x: Array) -> Unknowns:
            values = flat.copy()
            values[free] = x
            return start.like(values)

        def evaluate(x: Array) -> tuple[Array, Array]:
            tick()
            return self.linearise(filled(x), scales, free)

        peaks = np.nanmax(np.abs(self.data.y), 1, keepdims=True) * scales
        solution = least_squares(
            evaluate,
            flat[free],
            lower[free],
            upper[free],
            tolerance=tolerance,
            resolution=0.1 * self.rtol * math.sqrt(np.mean(peaks**2)),
            max_evaluations=max_evaluations,
            least_gain=least_gain,
        )
        return Fitted(filled(solution.x), solution, free)

    def weighted_residuals(self, fitted: Fitted) -> Array:
        """Shaped like data.y, with NaN where that is missing."""
        residuals = np.full(self._observed.shape, math.nan)
        residuals[self._observed] = fitted.solution.residual
        return residuals

    def _solve(self, at: Unknowns, row: int, jacobian: bool) -> Trajectory:
        solver, samples = self._solvers[row], slice(-self.data.t.shape[1], None)
        run = solver(at.parameters, at.y0[row], at.alpha, dy0=at.dy0[row], jacobian=jacobian)
        return Trajectory(run.y[samples], run.jacobian[samples], run.parameters)

    def _slope_effect(self, at: Unknowns, row: int, state: int, y: Array) -> Array:
        """A difference quotient, since the solver has no tangent in dy0."""
        step, moved = self.rtol**0.5 * self.data.scale[state] / self.data.span, at.dy0.copy()
        moved[row, state] += step
        return (self._solve(at._replace(dy0=moved), row, False).y - y) / step


def require_room(data: Data, unknowns: int) -> None:
    if (entries := data.observed.sum() * unknowns) > _MOST_JACOBIAN_ENTRIES:
        raise ValueError(
            f"y is too large: its values times the {unknowns} unknowns make {entries:,}, "
            f"and the limit is {_MOST_JACOBIAN_ENTRIES:,}. Thin the data out, or give y0."
        )
