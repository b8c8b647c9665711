"""Fits a model of known form: its parameters, its order and its initial state."""

import contextlib
import functools
import inspect
import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from .._solver.errors import SolverError
from .arguments import Array, finite_array, float_array, read_alpha_bounds, whole_number
from .data import Data, read_data
from .fit_result import FitResult
from .noise import correlation_length
from .prediction import Predictor
from .progress import Tick, counter
from .simulation import Fitted, Simulation, Unknowns
from .threads import one_thread

_RTOL = 1e-8
_EXACT = 1e-6  # of each state's spread
_WHITE = 3.0  # residuals that are more correlated than this may mean a local minimum
_RESERVED = ("alpha", "y0", "dy0")
_Bounds = tuple[Unknowns, Unknowns]


@one_thread()
def fit(
    f: Callable[..., torch.Tensor],
    t: Any,
    y: Any,
    params: Mapping[str, Any] | None = None,
    alpha: Any = 0.9,
    *,
    bounds: Mapping[str, tuple[Any, Any]] | None = None,
    alpha_bounds: tuple[float, float] = (0.0, 1.0),
    fixed: Iterable[str] = (),
    inputs: Any = None,
    t0: float | None = None,
    y0: Any = None,
    sigma: Any = None,
    max_evaluations: int = 300,
    progress: bool | None = None,
) -> FitResult:
    """Fits D^alpha y = f(t, y, p) to data, by least squares on the solver's exact derivatives.

    A fit that does not converge warns, and has `converged` False.

    Args:
        f: As for `solve`, with a dict `p` of float64 CPU tensors; with inputs, f(t, y, p, u).
        t: Increasing times, even or not: (times,) or (batch, times).
        y: (times,), (times, dim) or (batch, times, dim). NaN marks a missing value.
        params: Each parameter's starting value, a number or an array.
        alpha: The starting order: one number, or one for each state.
        bounds: (low, high) for some of `params`, with None for no bound.
        alpha_bounds: Where the order may lie. Above 1, the initial slope is estimated too.
        fixed: The names of those among `params` and "alpha" that keep their starting value.
        inputs: Samples at `t`, shaped like `y`, which are interpolated linearly.
        t0: When the process began, if that is before the first sample.
        y0: The state at `t0`. By default it is estimated, for each trajectory.
        sigma: The noise of each value, up to a common factor; it broadcasts to `y`. By default
            each state has a noise level of its own, which is estimated.
        max_evaluations: How many solves one descent may take.
        progress: Whether to show progress. None shows it after five seconds.
    """
    if not callable(f):
        raise TypeError(f"f must be callable, not {type(f).__name__}")
    max_evaluations = whole_number("max_evaluations", max_evaluations, 1)
    data = read_data(t, y, inputs=inputs, t0=t0, y0=y0)
    _require_arguments(f, data.inputs is not None)
    model = _Model(f, {} if params is None else params)
    held = {fixed} if isinstance(fixed, str) else set(fixed)
    if unknown := held - {*model.shapes, "alpha"}:
        raise ValueError(f"fixed names {sorted(unknown)}, but may name {[*model.shapes, 'alpha']}")
    orders, order_range = _read_orders(alpha, alpha_bounds, "alpha" in held, data.dim)
    low, high = model.limits(bounds or {}, held)
    weights = None if sigma is None else _read_weights(sigma, data)

    simulation = Simulation(data, model.make_f, model.start, _RTOL)
    start = simulation.unknowns(model.start, orders)
    lower, upper = simulation.bounds(start, order_range, is_scaled=False)
    limits = lower._replace(parameters=low), upper._replace(parameters=high)
    if (free := (limits[0].flat() < limits[1].flat()).sum()) > data.observed.sum():
        raise ValueError(f"y has {data.observed.sum()} values, too few for {free} unknowns")
    with counter(progress, "solves") as tick:
        fitted = _Descents(simulation, model, limits, weights, max_evaluations, tick).best(start)
    result = _result(fitted, simulation, model, limits, np.ndim(float_array("alpha", alpha)) == 0)
    if not result.converged:
        warnings.warn(f"fit {result.message}", RuntimeWarning, stacklevel=2)
    return result


class _Model:
    """The user's f, with its named parameters laid out in one vector."""

    def __init__(self, f: Callable[..., torch.Tensor], params: Mapping[str, Any]) -> None:
        if not isinstance(params, Mapping):
            raise TypeError(
                f"params must be a dict of starting values, not {type(params).__name__}"
            )
        values = {name: finite_array(f"params[{name!r}]", x) for name, x in params.items()}
        if taken := [name for name in values if name in _RESERVED]:
            raise ValueError(f"params cannot be called any of {_RESERVED}: rename {taken[0]!r}")
        self._f, self.shapes = f, {name: value.shape for name, value in values.items()}
        self.start = np.concatenate([np.zeros(0), *(value.ravel() for value in values.values())])

    def named(self, flat: Any) -> dict[str, Any]:
        """Views of an array's or a tensor's parts."""
        parts, end = {}, 0
        for name, shape in self.shapes.items():
            parts[name] = flat[end : (end := end + math.prod(shape))].reshape(shape)
        return parts

    def make_f(self, flat: torch.Tensor) -> Callable[..., torch.Tensor]:
        return functools.partial(self._call, self.named(flat))  # unlike a lambda, it pickles

    def _call(self, p: dict[str, Any], t: torch.Tensor, y: torch.Tensor, *u: Any) -> torch.Tensor:
        return self._f(t, y, p, *u)

    def limits(self, bounds: Mapping[str, tuple[Any, Any]], held: set[str]) -> tuple[Array, Array]:
        if not isinstance(bounds, Mapping):
            raise TypeError(f"bounds must be a dict of (low, high), not {type(bounds).__name__}")
        flat = np.full(len(self.start), -math.inf), np.full(len(self.start), math.inf)
        low, high, start = map(self.named, (*flat, self.start))
        for name, pair in bounds.items():
            if name not in start:
                raise ValueError(
                    f"bounds names {name!r}, but params has {list(start)}; for the order, use "
                    "alpha_bounds"
                )
            try:
                for side, value in zip((low, high), pair, strict=True):
                    side[name][...] = side[name] if value is None else float_array("it", value)
            except (TypeError, ValueError) as error:
                raise ValueError(f"bounds[{name!r}] must be (low, high): {error}") from None
            if not ((low[name] <= start[name]) & (start[name] <= high[name])).all():
                raise ValueError(f"params[{name!r}] is {start[name]}, outside its bounds {pair}")
        for name in held - {"alpha"}:
            low[name][...] = high[name][...] = start[name]
        return flat


def _require_arguments(f: Callable[..., torch.Tensor], has_inputs: bool) -> None:
    names = ["t", "y", "p", "u"][: 3 + has_inputs]
    with contextlib.suppress(ValueError):  # not every callable has a signature
        try:
            inspect.signature(f).bind(*names)
        except TypeError as error:
            raise TypeError(f"f must take ({', '.join(names)}), but: {error}") from None


def _read_orders(alpha: Any, bounds: Any, held: bool, dim: int) -> tuple[Array, tuple[Any, Any]]:
    orders = float_array("alpha", alpha).ravel()
    if len(orders) not in (1, dim):
        raise ValueError(f"alpha must be one number or {dim}, one a state, not {len(orders)}")
    low, high = (0.0, 2.0) if held else read_alpha_bounds(bounds)
    if not ((orders > 0) & (low <= orders) & (orders <= high)).all():
        raise ValueError(
            f"alpha must be positive and within alpha_bounds, ({low:g}, {high:g}), not {alpha}"
        )
    return orders, (orders, orders) if held else (low, high)


def _read_weights(sigma: Any, data: Data) -> Array:
    noise, shape = float_array("sigma", sigma), data.as_given(data.y).shape
    try:
        noise = np.broadcast_to(noise, shape).reshape(data.y.shape)
    except ValueError:
        raise ValueError(f"sigma must broadcast to y's shape {shape}, not {noise.shape}") from None
    if not ((noise > 0) & np.isfinite(noise))[data.observed].all():
        raise ValueError("sigma must be positive and finite wherever y has a value")
    return 1 / np.where(data.observed, noise, math.inf)


class _Descents:
    """Descends from the user's start and, if that ends badly, from a few others."""

    def __init__(
        self,
        simulation: Simulation,
        model: _Model,
        limits: _Bounds,
        weights: Array | None,
        max_evaluations: int,
        tick: Tick,
    ) -> None:
        self._simulation, self._model, self._limits = simulation, model, limits
        self._data, self._evaluations, self._tick = simulation.data, max_evaluations, tick
        self._estimates_noise = weights is None and self._data.dim > 1
        self._weights = np.broadcast_to(
            1 / self._data.scale if weights is None else weights, self._data.y.shape
        )

    def best(self, start: Unknowns) -> Fitted:
        best, failure = None, None
        for point in self._starts(start):
            try:
                found = self._descend(point)
            except SolverError as error:
                failure = failure or error
                continue
            # Of two descents into the same minimum, keep the one that converged.
            margin = 1e-6 * (found.solution.converged - 0.5)
            if best is None or found.solution.cost < best.solution.cost * (1 + margin):
                best = found
            if self._is_settled(best):
                break
        if best is None:
            message = f"f cannot be solved at the starting params and alpha: {failure}"
            raise SolverError(message, failure.time if failure else None) from None
        return self._reweighted(best) if self._estimates_noise else best

    def _starts(self, start: Unknowns) -> Iterator[Unknowns]:
        yield start
        # Early times alone have fewer minima, and come before a blow-up.
        point = start
        for count in self._data.t.shape[1] // np.array([16, 8, 4, 2]):
            part = self._data.part(times=slice(count))
            if part.observed.sum(1).all() and part.observed.sum() > 2 * len(start.flat()):
                with contextlib.suppress(SolverError):
                    point = self._descend(point, part).values
        if point is not start:
            yield point
        low, high = (side.alpha for side in self._limits)
        if (low < high).any():
            yield from (start._replace(alpha=low + share * (high - low)) for share in (0.3, 0.7))

    def _descend(self, start: Unknowns, part: Data | None = None) -> Fitted:
        simulation = self._simulation
        if part is not None:
            simulation = Simulation(part, self._model.make_f, start.parameters, 100 * _RTOL)
        return simulation.fit(
            start,
            self._limits,
            weights=self._weights[:, : simulation.data.t.shape[1]],
            tolerance=1e-3 if part is None else 0.5,
            max_evaluations=self._evaluations if part is None else min(self._evaluations, 30),
            tick=self._tick,
        )

    def _is_settled(self, fitted: Fitted) -> bool:
        residuals = self._simulation.weighted_residuals(fitted)
        size = float(np.nanmax(np.abs(residuals) / self._weights / self._data.scale))
        return fitted.solution.converged and (
            size < _EXACT or correlation_length(residuals) < _WHITE
        )

    def _reweighted(self, fitted: Fitted) -> Fitted:
        """Weighs each state by its own residuals, until the weights have settled."""
        for _ in range(5):
            sizes = np.sqrt(np.nanmean(self._simulation.weighted_residuals(fitted) ** 2, (0, 1)))
            noise = np.maximum(sizes / self._weights[0, 0], _EXACT * self._data.scale)
            change = noise * self._weights[0, 0]
            if change.max() < 1.02 * change.min():
                break
            self._weights = np.broadcast_to(1 / noise, self._data.y.shape)
            fitted = self._descend(fitted.values)
        return fitted


def _result(
    fitted: Fitted, simulation: Simulation, model: _Model, limits: _Bounds, one_order: bool
) -> FitResult:
    data, values = simulation.data, fitted.values

    def labelled(unknowns: Unknowns) -> dict[str, Any]:
        entries = {
            "alpha": unknowns.alpha[0] if one_order else unknowns.alpha,
            **model.named(unknowns.parameters),
            "y0": data.one_time(unknowns.y0),
            "dy0": data.one_time(unknowns.dy0),
        }
        return {name: x if np.ndim(x) else float(x) for name, x in entries.items()}

    found, stderr = labelled(values), labelled(fitted.stderr)
    if values.alpha.max() <= 1:
        del stderr["dy0"]
    low, high = (side.flat() for side in limits)
    pressed = fitted.free & ((values.flat() <= low) | (values.flat() >= high))
    remarks = {
        "on a bound": [name for name, x in labelled(values.like(pressed)).items() if np.any(x)],
        "left open by the data": [name for name, x in stderr.items() if np.isinf(x).any()],
    }
    solution = fitted.solution
    verdict = "converged" if solution.converged else f"did not converge: {solution.message}"
    notes = [f"{remark}: {', '.join(names)}" for remark, names in remarks.items() if names]
    f = model.make_f(torch.tensor(values.parameters, device="cpu"))
    return FitResult(
        found["alpha"],
        {name: found[name] for name in model.shapes},
        found["y0"],
        found["dy0"],
        stderr,
        data.as_given(data.y - simulation.states(values)),
        solution.converged,
        "; ".join([verdict, *notes]),
        Predictor(data, f, values.alpha, values.y0, values.dy0),
    )
