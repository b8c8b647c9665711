"""The discovery paper's Algorithm 1: reconstruct, differentiate, and search by STRidge."""

import dataclasses
import math
from collections.abc import Callable

import numpy as np
import torch
from numpy.polynomial import chebyshev
from torch import Tensor

from .._learning.arguments import Array
from .._learning.data import Data
from .._learning.progress import counter
from .._operators.functions import caputo
from .._solver.errors import SolverError
from ..spectral import weyl
from .curves.discover import why_nothing_to_learn
from .curves.setting import Curves
from .equation import Equation, Model
from .fields.data import FieldData
from .fields.refit import edge_basis
from .fields.setting import FieldSetting
from .fields.space import make_space
from .network import Network
from .options import Options
from .orders import search_orders
from .regression import Regression
from .result import Discovery, Setting

Function = Callable[[Tensor], Tensor]
Columns = Callable[[float], Array]

_PRECISION = 0.02  # of the data's spread: the misfit that a network's derivatives account for
_BLUR = 3e-3  # a network cannot tell an order from an integer this close
_TABLE = 9  # orders at which a derivative is computed; it is analytic in between
_NODES, _EDGE_TERMS = 129, 10


def surrogate_curves(data: Data, options: Options) -> Discovery:
    if data.batch > 1:
        raise ValueError('method="surrogate" takes one trajectory: y must be (times, dim)')
    setting = Curves.of(data)
    if reason := why_nothing_to_learn(data):
        return Discovery([], False, setting, options.library, reason)
    t, y = (data.t[0] - data.t0) / data.span, data.y[0]
    if data.y0 is not None:
        t, y = np.append(0, t), np.vstack([data.y0, y])
    curves = [
        _reconstruct(lambda at: 2 * at**0.35 - 1, t[:, None], values, 6, "tanh", options)
        for values in y.T
    ]
    times = np.quantile(t, np.linspace(0.15, 0.95, 400))
    points, variables = torch.from_numpy(times[:, None]), {"t": data.t0 + data.span * times}
    for name, curve in zip(data.names, curves, strict=True):
        rates = _derivatives(curve, points, 0, 2, data.span)
        variables |= dict(zip((name, f"{name}_t", f"{name}_tt"), rates, strict=True))
    for name, values in zip(
        data.input_names, () if data.inputs is None else data.inputs[0].T, strict=True
    ):
        variables[name] = np.interp(variables["t"], data.t[0], values)
    columns, equations = options.library(variables), []
    for name, curve in zip(data.names, curves, strict=True):
        target = _caputo_table(curve, points, 0, options.alpha_bounds, data.span)
        equations.append(_alternate(name, target, lambda beta: columns, (2, 2), options))
    start = [float(curve(torch.zeros(1, 1, dtype=torch.float64))) for curve in curves]
    model = Model(tuple(equations), np.array([start]) if data.y0 is None else data.y0)
    left = np.stack([curve(torch.from_numpy(t[:, None])).numpy() for curve in curves], 1) - y
    return _judged(model, setting, data.y[0], np.sqrt(np.nanmean(left**2, 0)), options)


def surrogate_field(field: FieldData, options: Options) -> Discovery:
    setting, (t, x, y) = FieldSetting.of(field), field.samples()
    if np.ptp(y) <= 1e-12 * np.abs(y).max():
        return Discovery([], False, setting, options.library, "the data are constant")
    equation, u = field_equation(field, options)
    nodes, times = (
        make_space(setting.extent, field.period, _NODES).nodes,
        np.linspace(0, 1, 200) ** 2,
    )
    # A bounded field's edges follow the reconstruction.
    edges = [u(field.t0 + setting.span * times, end) for end in setting.extent]
    series = np.linalg.lstsq(edge_basis(times, _EDGE_TERMS), np.transpose(edges), None)[0]
    held = 0 if field.period else 2
    details = {
        "initial": u(field.t0, nodes)[None],
        "edge_rows": np.array([0.0, -1.0])[:held],
        "edge_series": series[:, :held],
    }
    model = Model((equation,), details["initial"][0], details=details)
    noise = np.sqrt(np.mean((u(t, x) - y) ** 2, keepdims=True))
    return _judged(model, setting, field.y.reshape(-1, 1), noise, options)


def field_equation(field: FieldData, options: Options) -> tuple[Equation, Callable[..., Array]]:
    """The equation, and the reconstruction u(t, x)."""
    (t, x, y), name = field.samples(), field.name
    if field.y0 is not None:
        t, x, y = (
            np.append(0 * field.x + field.t0, t),
            np.append(field.x, x),
            np.append(field.y0, y),
        )
    span, left, length = t.max() - field.t0, x.min(), field.period or np.ptp(x)

    def scaled(t: Array | float, x: Array | float) -> Array:
        return np.stack(np.broadcast_arrays((t - field.t0) / span, (x - left) / length), -1)

    def features(at: Tensor) -> Tensor:
        # The root lets the network follow a start like t^alpha.
        time, angle = 2 * at[:, 0] ** 0.7 - 1, 2 * math.pi * at[:, 1]
        place = [angle.cos(), angle.sin()] if field.period else [6 * at[:, 1] - 3]
        return torch.stack([time, *place], 1)

    u = _reconstruct(features, scaled(t, x), y, 14, "gaussian", options)
    # A network is least accurate at the rim of its data, so the regression keeps away from it.
    grid = np.meshgrid(np.linspace(0.2, 0.93, 20), np.arange(96) / 96, indexing="ij")
    whole, inner = torch.from_numpy(np.stack(grid, -1)), slice(13, 84)
    points = whole[:, inner].flatten(0, 1)
    names = [name, *(f"{name}_{'x' * order}" for order in range(1, 5))]
    variables = dict(zip(names, _derivatives(u, points, 1, 4, length), strict=True))
    values, places = u(whole.flatten(0, 1)).reshape(20, 96), length * grid[1][0]
    flip = points.new_tensor([1.0, -1.0]), points.new_tensor([0.0, 1.0])

    def fractional(is_mirrored: bool) -> Columns:
        if field.period:
            axes = [1] * is_mirrored
            return lambda beta: (
                weyl(values.flip(axes), places, beta).flip(axes)[:, inner].numpy().ravel()
            )
        if not is_mirrored:
            return _caputo_table(u, points, 1, options.beta_bounds, length)
        mirrored = points * flip[0] + flip[1]
        return _caputo_table(
            lambda at: u(at * flip[0] + flip[1]), mirrored, 1, options.beta_bounds, length
        )

    sides = {f"D_x^beta {name}": False, f"D_-x^beta {name}": True}
    tables = {
        key: fractional(side) for key, side in sides.items() if key in options.library.variables
    }
    equation = _alternate(
        name,
        _caputo_table(u, points, 0, options.alpha_bounds, span),
        lambda beta: options.library(variables | {key: at(beta) for key, at in tables.items()}),
        options.beta_bounds if tables else (2, 2),
        options,
    )
    return equation, lambda t, x: u(torch.from_numpy(scaled(t, x))).numpy()


def _reconstruct(
    features: Function, points: Array, values: Array, width: int, activation: str, options: Options
) -> Function:
    seen = ~np.isnan(values)
    inputs, size = features(torch.from_numpy(points[seen])), np.abs(values[seen]).max() or 1.0
    network = Network(inputs.shape[1], width, options.activation or activation, options.seed)
    with counter(options.progress, "training") as tick:
        network.fit(inputs, values[seen] / size, tick)
    return lambda at: size * network(features(at))


@torch.enable_grad()
def _derivatives(u: Function, points: Tensor, axis: int, highest: int, unit: float) -> list[Array]:
    at = points.clone().requires_grad_()
    found = [u(at)]
    for _ in range(highest):
        found.append(torch.autograd.grad(found[-1].sum(), at, create_graph=True)[0][:, axis] / unit)
    return [each.detach().numpy() for each in found]


def _caputo_table(
    u: Function, points: Tensor, axis: int, bounds: tuple[float, float], unit: float
) -> Columns:
    """The derivative at any order, from one batched Gauss-Jacobi evaluation at Chebyshev orders."""
    low, high = bounds
    spread = (1 + np.cos(np.linspace(0, np.pi, _TABLE))) / 2
    orders = np.unique((low + (high - low) * spread).clip(low, high))
    with torch.no_grad():
        table = caputo(u, points, torch.from_numpy(orders), wrt=axis, rtol=1e-5).numpy()
    if low == high:
        return lambda order: table.ravel() / unit**order
    middle, half = (low + high) / 2, (high - low) / 2
    series = chebyshev.chebfit((orders - middle) / half, table, len(orders) - 1)
    return lambda order: chebyshev.chebval((order - middle) / half, series) / unit**order


def _alternate(
    state: str, target: Columns, columns: Columns, betas: tuple[float, float], options: Options
) -> Equation:
    library = options.library
    has_rate = np.array([f"{state}_t" in term.variables for term in library])
    degrees = np.array([term.degree or 0 for term in library])
    prices = options.penalty * (1 + degrees.clip(1)) / 2  # of two equal fits, the simpler wins
    is_curve = not any("_x" in name for name in library.variables)

    def regress(orders: Array) -> tuple[float, Array]:
        alpha, problem = orders[0], Regression(columns(orders[1]), target(orders[0]))
        fits = []
        for support in problem.path((1e-8, 1e-3)):
            coefficients, left = problem.refit(support)
            # Any curve has D^alpha u = u - u(0) near order 0, and D^alpha u = u_t near order 1.
            # What is left then shrinks with the distance from that order, which is divided out.
            distance = (alpha if is_curve else 1) * (
                1 - alpha if has_rate[list(support)].any() else 1
            )
            if distance > 0:
                fits.append((left / distance**2 + prices[list(support)].sum(), coefficients))
        return min(fits, key=lambda fit: fit[0])

    bounds = [options.alpha_bounds, betas]
    orders = search_orders(lambda at: regress(at)[0], bounds, seed=options.seed, tolerance=2e-4)
    orders = np.where(np.abs(orders - orders.round()) < _BLUR, orders.round(), orders)
    orders = orders.clip(*np.transpose(bounds))
    terms = {name: float(c) for name, c in zip(library.names, regress(orders)[1], strict=True) if c}
    if orders[1] == 2:
        for name in (f"D_x^beta {state}", f"D_-x^beta {state}"):
            if name in terms:
                terms[f"{state}_xx"] = terms.get(f"{state}_xx", 0.0) + terms.pop(name)
    beta = float(orders[1]) if any("^beta" in name for name in terms) else None
    return Equation(state, float(orders[0]), terms, beta)


def _judged(model: Model, setting: Setting, y: Array, noise: Array, options: Options) -> Discovery:
    """Compares the equation's solution with the data `y`, which is (samples, states)."""
    library = options.library
    if not any(equation.terms for equation in model.equations):
        return Discovery([], False, setting, library, "no term is worth its penalty")
    if (noise > 0.9 * np.nanstd(y, 0)).all():
        return Discovery([], False, setting, library, "the data cannot be told from noise")
    try:
        left = setting.simulate(model, library).reshape(y.shape) - y
    except SolverError as error:
        return Discovery([model], False, setting, library, f"it cannot be checked, since {error}")
    misfit, noise = (
        np.sqrt(np.nanmean(left**2, 0)),
        noise if options.noise is None else options.noise,
    )
    model = dataclasses.replace(model, rms=float(np.sqrt(np.mean(misfit**2))))
    excess = misfit / np.hypot(1.15 * noise, _PRECISION * np.nanstd(y, 0))
    if excess.max() <= 1:
        return Discovery([model], True, setting, library)
    worst = excess.argmax()
    verdict = (
        f"its solution misses the data by {misfit[worst]:.2g}, and the noise is {noise[worst]:.2g}"
    )
    return Discovery([model], False, setting, library, verdict)
