"""How a discovered field is simulated and drawn."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..._learning.arguments import Array, float_array, read_axis
from ..._solver.errors import SolverError
from ..equation import Model
from ..result import Setting
from ..terms import Library
from .data import FieldData
from .mesh import Mesh
from .refit import edge_basis
from .simulator import Dynamics, Edges, Simulation
from .space import Space, make_space

_TOLERANCE = 1e-4  # between two meshes, of which the finer is some thirty times better
_LEVELS = (1, 2, 4, 8, 16, 32)
_NODES_FOR_NEW_STATES = 129


@dataclass(frozen=True, eq=False)
class FieldSetting(Setting):
    """The samples as they were given. A model's `details` hold its initial state at the nodes of
    its space and, between edges, the series in time that they follow."""

    kind = "field"

    t: Array
    x: Array
    y: Array
    period: float | None
    t0: float
    span: float  # from t0 to the last sample that is not missing
    extent: Array  # the lowest and highest x of those samples

    @classmethod
    def of(cls, field: FieldData) -> "FieldSetting":
        t, x, _ = field.samples()
        x = x if field.y0 is None else field.x
        span, extent = float(t.max() - field.t0), np.array([x.min(), x.max()])
        return cls(field.t, field.x, field.y, field.period, field.t0, span, extent)

    def simulate(  # type: ignore[override]
        self,
        model: Model,
        library: Library,
        t: Any = None,
        *,
        x: Any = None,
        y0: Callable[[Array], Any] | Any = None,
        edges: Any = None,
    ) -> Array:
        """On the grid of `t` and `x`, or with neither, laid out as the data.

        Args:
            y0: Another initial state: a function of x, or its values at `x`.
            edges: The values at the left and the right edge, each a number or a function of t.
        """
        times, rows = np.unique(self.t if t is None else read_axis("t", t), return_inverse=True)
        places = np.unique(self.x) if x is None else read_axis("x", x)
        if times[0] < self.t0:
            raise ValueError(f"t must not be before the start at {self.t0}, but holds {times[0]}")
        is_inside = bool(self.period) | ((places >= self.extent[0]) & (places <= self.extent[1]))
        if x is not None and not is_inside.all():
            raise ValueError(f"x must lie between the edges at {self.extent.tolist()}")
        if edges is not None and (self.period or np.shape(edges)[:1] != (2,)):
            raise ValueError("edges must be a pair (left, right), and the domain must be bounded")
        # Nothing is known of a bounded field beyond its last sample and its outermost ones.
        is_known = (times - self.t0 <= self.span * (1 + 1e-9)) | bool(self.period or edges)
        if t is not None and not is_known.all():
            raise ValueError(
                f"the edges are known only up to t = {self.t0 + self.span}: "
                "give edges=(left, right) to go further"
            )
        simulation, span = self._solve(model, library, times[is_known] - self.t0, places, y0, edges)
        on_mesh = np.full((len(times), simulation.space.size), np.nan)
        on_mesh[is_known] = simulation.mesh.interpolate(
            simulation.u, (times[is_known] - self.t0) / span
        )
        to_places = np.where(is_inside[:, None], simulation.space.interpolation(places), np.nan)
        if t is None and x is None and self.y.ndim == 1:
            return np.sum(on_mesh[rows] * to_places[np.searchsorted(places, self.x)], 1)
        return (on_mesh @ to_places.T)[rows if t is not None or self.y.ndim == 2 else slice(None)]

    def plot(self, model: Model | None, library: Library, figure: Any) -> None:
        panels = {"data": self.y}
        if model is not None:
            with contextlib.suppress(SolverError):  # then the data are drawn alone
                simulated = self.simulate(model, library)
                panels |= {"model": simulated, "data - model": self.y - simulated}
        figure.set_size_inches(3.8 * len(panels) + 1, 3.8)
        axes = figure.subplots(1, len(panels), sharex=True, sharey=True, squeeze=False)[0]
        for axis, (title, values) in zip(axes, panels.items(), strict=True):
            colours: dict[str, Any] = {"vmin": np.nanmin(self.y), "vmax": np.nanmax(self.y)}
            if title == "data - model":
                largest = np.nanmax(np.abs(values))
                colours = {"vmin": -largest, "vmax": largest, "cmap": "RdBu_r"}
            if values.ndim == 2:
                drawn = axis.pcolormesh(self.x, self.t, values, shading="nearest", **colours)
            else:
                drawn = axis.scatter(self.x, self.t, 6, values, **colours)
            drawn.set_rasterized(True)
            axis.set(title=title, xlabel="x")
            figure.colorbar(drawn)
        axes[0].set_ylabel("t")

    def _solve(
        self, model: Model, library: Library, t: Array, x: Array, y0: Any, edges: Any
    ) -> tuple[Simulation, float]:
        """The solution and its span of time, on finer and finer meshes until two agree."""
        equation, span = model.equations[0], float(t[-1]) or self.span
        space, initial = self._start(model, x, y0)
        initial = initial * (span / self.span) ** np.arange(len(initial))[:, None]
        offered = {term.name: term for term in library}
        terms = Library(offered.get(name, name) for name in equation.terms)
        coefficients = np.array(list(equation.terms.values())) * span**equation.alpha
        dynamics = Dynamics(space, equation.state, terms, coefficients, equation.beta or 2.0)
        earliest = float(np.clip(t[t > 0].min(initial=span) / span, 1e-6, 0.02))
        shown, former, reason = t[:: len(t) // 500 + 1] / span, np.array(np.inf), ""
        for level in _LEVELS:
            mesh = Mesh(earliest, level)
            held = self._edges(model, space, mesh.times[1:] * span, edges)
            try:
                simulation = Simulation(dynamics, mesh, equation.alpha, initial, held)
            except SolverError as error:
                reason = str(error)
                continue
            values, reason = mesh.interpolate(simulation.u, shown), "its steps do not converge"
            if np.sqrt(np.mean((values - former) ** 2)) <= _TOLERANCE * np.abs(values).max():
                return simulation, span
            former = values
        raise SolverError(f"the model cannot be simulated up to t = {self.t0 + span}: {reason}")

    def _start(self, model: Model, x: Array, y0: Any) -> tuple[Space, Array]:
        from scipy.interpolate import CubicSpline

        initial = model.details["initial"]
        if y0 is None:
            return make_space(self.extent, self.period, initial.shape[1]), initial
        space = make_space(self.extent, self.period, max(initial.shape[1], _NODES_FOR_NEW_STATES))
        state = float_array("y0", y0(space.nodes) if callable(y0) else y0)
        if (
            state.shape != (space.nodes if callable(y0) else x).shape
            or not np.isfinite(state).all()
        ):
            raise ValueError("y0 must be a function of x, or hold a finite value for each x")
        if not callable(y0):
            places, first = np.unique(x, return_index=True)
            state, ends = state[first], "periodic" if self.period else "not-a-knot"
            if self.period:
                within = places < places[0] + self.period * (1 - 1e-9)
                places = np.append(places[within], places[0] + self.period)
                state = np.append(state[within], state[0])
            state = CubicSpline(places, state, bc_type=ends)(space.nodes)
        return space, np.stack([state, 0 * state])[: len(initial)]

    def _edges(self, model: Model, space: Space, t: Array, given: Any) -> Edges:
        rows, series = model.details["edge_rows"].astype(int).tolist(), model.details["edge_series"]
        if given is None:
            values = edge_basis(t / self.span, len(series)) @ series
        elif len(rows) > 2:
            raise ValueError("edges gives two values, but an equation of this order needs more")
        else:
            sides = [float_array("edges", e(self.t0 + t) if callable(e) else e) for e in given]
            values = np.column_stack([side + 0 * t for side in sides])
        return Edges(space, rows, values)
