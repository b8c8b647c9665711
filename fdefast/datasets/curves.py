"""Curves with a known equation, from exact solutions or from another scheme than discovery's."""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np
import torch

from .._discovery.curves.setting import right_hand_side
from .._discovery.equation import Equation
from .._discovery.terms import Library
from .._learning.arguments import Array, not_negative, one_of
from .._operators.mittag_leffler import mittag_leffler
from .._solver.solve import solve

_SOILS = {"clay": (0.371, 10.745, 3.010), "silt": (0.562, 14.910, 5.681)}


@dataclasses.dataclass(frozen=True, eq=False)
class CurveCase:
    """Samples `y` at the times `t` of the solution of `equations` from `y0` at time 0."""

    t: Array = dataclasses.field(repr=False)
    y: Array = dataclasses.field(repr=False)
    y0: Array
    equations: tuple[Equation, ...]


def kelvin(points: int = 56, noise: float = 0.01, seed: int = 0, soil: str = "clay") -> CurveCase:
    """Synthetic creep, D^alpha u = b - k u from u(0) = 0, as in the discovery paper's Table 1.

    The times are 8 s^3 for uniform random s, and `noise` is Gaussian, as a share of each value.
    """
    one_of("soil", soil, _SOILS)
    noise = not_negative("noise", noise)
    (alpha, load, stiffness), random = _SOILS[soil], np.random.default_rng(seed)
    t = np.sort(8 * random.random(points) ** 3)
    relaxed = mittag_leffler(torch.from_numpy(-stiffness * t**alpha), alpha).numpy()
    y = load / stiffness * (1 - relaxed) * (1 + noise * random.standard_normal(points))
    return CurveCase(t, y, np.zeros(1), (Equation("u", alpha, {"1": load, "u": -stiffness}),))


def lorenz(
    orders: Sequence[float] = (0.9, 0.95, 0.85), noise: float = 0.01, seed: int = 0
) -> CurveCase:
    """2,001 points on [0, 10]. `noise` is Gaussian, as a share of each state's spread."""
    return _with_noise(_system("lorenz", tuple(orders)), noise, seed)


def lotka_volterra(
    orders: Sequence[float] = (0.9, 0.8), noise: float = 0.01, seed: int = 0
) -> CurveCase:
    """501 points on [0, 20]. `noise` is Gaussian, as a share of each state's spread."""
    return _with_noise(_system("lotka_volterra", tuple(orders)), noise, seed)


# Each equation's terms, the start, the last time and the number of points.
_SYSTEMS = {
    "lorenz": (
        (
            {"u0": -10.0, "u1": 10.0},
            {"u0": 28.0, "u1": -1.0, "u0*u2": -1.0},
            {"u2": -8 / 3, "u0*u1": 1.0},
        ),
        (-8.0, 7.0, 27.0),
        10.0,
        2001,
    ),
    "lotka_volterra": (
        ({"u0": 1.0, "u0*u1": -0.5}, {"u1": -1.5, "u0*u1": 0.75}),
        (5.0, 1.0),
        20.0,
        501,
    ),
}


@functools.lru_cache(maxsize=8)
def _system(name: str, orders: tuple[float, ...]) -> CurveCase:
    sides, start, end, points = _SYSTEMS[name]
    if len(orders) != len(sides):
        raise ValueError(f"orders must hold {len(sides)} numbers, not {len(orders)}")
    states = [f"u{index}" for index in range(len(sides))]
    library = Library(term for side in sides for term in side)
    weights = np.array([[side.get(term, 0.0) for side in sides] for term in library.names])
    f = right_hand_side(
        library, [*states, "t"], torch.from_numpy(weights), np.ones(len(sides) + 1), 0
    )
    t, y0 = np.linspace(0, end, points), np.array(start)
    y = solve(f, t, y0, np.array(orders), h=end / 100_000, method="pece")[0].numpy()
    return CurveCase(t, y, y0, tuple(map(Equation, states, orders, sides)))


def _with_noise(case: CurveCase, noise: float, seed: int) -> CurveCase:
    noise = not_negative("noise", noise)
    errors = noise * case.y.std(0) * np.random.default_rng(seed).standard_normal(case.y.shape)
    return CurveCase(case.t.copy(), case.y + errors, case.y0.copy(), case.equations)
