"""Every public function at a tiny, a usual and a ten-times size, beside its peer: no slow corner.

Functions of tensors run on strided inputs, in float32 and float64, with and without gradients.
"""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from FDEint import FDEint
from pycaputo import differentiation, grid, quadrature
from pycaputo.differentiation import caputo, grunwald_letnikov, riemann_liouville
from pycaputo.quadrature.riemann_liouville import Trapezoidal
from pymittagleffler import mittag_leffler
from scipy import integrate, special

import fdefast
from fdefast import datasets, sampled, spectral

from .harness import duration, print_table, seconds
from .other_shapes import network

ALPHA = 0.63
Work = Callable[[], object]


class Variant(NamedTuple):
    dtype: torch.dtype
    gradients: bool

    def tensor(self, values: object, learnt: bool = True) -> torch.Tensor:
        values = torch.as_tensor(values, dtype=self.dtype)
        strided = torch.stack([values, values], -1)[..., 0]
        return strided.requires_grad_(learnt and self.gradients)

    def call(self, function: Callable[..., torch.Tensor], *arguments: object) -> Work:
        if not self.gradients:
            return torch.no_grad()(lambda: function(*arguments))
        return lambda: function(*arguments).sum().backward()


class Row(NamedTuple):
    name: str
    unit: str
    sizes: tuple[int, int, int]
    ours: Callable[[int, Variant], Work]
    peer_name: str = ""
    peer: Callable[[int, Variant], Work | None] = lambda size, variant: None
    has_variants: bool = True


def in_numpy(make: Callable[[int], Work]) -> Callable[[int, Variant], Work | None]:
    """A peer without gradients."""
    return lambda size, variant: None if variant.gradients else make(size)


def solver_rows() -> Iterator[Row]:
    def step(solver: Callable, times: int, v: Variant, batch=5, widths=(3, 27, 3), **options):
        torch.manual_seed(0)
        net = network(*widths).to(v.dtype)
        t = v.tensor(np.arange(times) / 256, learnt=False)
        y0 = v.tensor(torch.randn(batch, widths[0]))
        solve = partial(solver, dtype=v.dtype, **options)
        return v.call(solve, lambda t, y: net(y), t, y0, v.tensor(ALPHA))

    def of_batch(solver: Callable, **options: object) -> Callable[[int, Variant], Work]:
        return lambda batch, v: step(solver, 30, v, batch, (2, 7, 2), **options)

    sizes, peer = (4, 170, 1700), ("FDEint", partial(step, FDEint))
    for name, options in {
        "solve": {},
        "solve, pece": {"method": "pece"},
        "solve, euler": {"method": "euler"},
        "solve, trapezoid": {"method": "trapezoid"},
        "solve, l1": {"method": "l1"},
        "solve, pece, called": {"method": "pece", "native": False},
    }.items():
        yield Row(name, "times", sizes, partial(step, fdefast.solve, **options), *peer)
    yield Row("compat.FDEint", "times", sizes, partial(step, fdefast.compat.FDEint), *peer)
    sizes, peer = (3, 3000, 30_000), ("FDEint", of_batch(FDEint))
    yield Row("solve, 2-7-2", "systems", sizes, of_batch(fdefast.solve), *peer)
    yield Row("solve, pece, 2-7-2", "systems", sizes, of_batch(fdefast.solve, h=1 / 256), *peer)


def operator_rows() -> Iterator[Row]:
    def points(count: int) -> np.ndarray:
        return np.linspace(0.1, 3, count)

    def of_sine(operator: Callable) -> Callable[[int, Variant], Work]:
        return lambda n, v: v.call(operator, torch.sin, v.tensor(points(n)), v.tensor(ALPHA))

    def quad(function: Callable, power: float) -> Callable[[int, Variant], Work | None]:
        weighted = partial(integrate.quad, function, 0, weight="alg", wvar=(0, power))
        return in_numpy(lambda n: lambda: [weighted(end) for end in points(n)])

    for operator, peer in (
        (fdefast.caputo, quad(np.cos, -ALPHA)),
        (fdefast.riemann_liouville, quad(np.cos, -ALPHA)),
        (fdefast.integral, quad(np.sin, ALPHA - 1)),
    ):
        sizes = (3, 1300, 13_000)
        yield Row(operator.__name__, "points", sizes, of_sine(operator), "scipy quad", peer)

    def rules(count: int, v: Variant) -> Work:
        return v.call(lambda a: fdefast.gauss_jacobi(11, a, 0.2)[1], v.tensor(points(count)))

    peer = in_numpy(lambda n: lambda: [special.roots_jacobi(11, a, 0.2) for a in points(n)])
    yield Row("gauss_jacobi", "rules", (1, 170, 1700), rules, "scipy", peer)

    def relaxed(count: int, v: Variant) -> Work:
        return v.call(fdefast.mittag_leffler, v.tensor(-7 * points(count)), v.tensor(ALPHA))

    peer = in_numpy(lambda n: partial(mittag_leffler, -7 * points(n), ALPHA, 1.0))
    yield Row("mittag_leffler", "points", (3, 7000, 70_000), relaxed, "pymittagleffler", peer)


def sample_rows() -> Iterator[Row]:
    def ours(operator: Callable, count: int, v: Variant) -> Work:
        t = np.arange(count) / count
        return v.call(operator, v.tensor(np.sin(t)), v.tensor(t, learnt=False), v.tensor(ALPHA))

    def pycaputo(apply: Callable, method: object, count: int) -> Work:
        return partial(apply, method, np.sin, grid.make_uniform_points(count, a=0.0, b=1.0))

    def by_numpy(symbol: Callable, count: int) -> Work:
        y = np.sin(np.arange(count) / count)
        k = partial(np.fft.rfftfreq, count, 1 / count / (2 * np.pi))
        return lambda: np.fft.irfft(symbol(k()) * np.fft.rfft(y), count)

    diff = partial(pycaputo, differentiation.diff)
    for operator, peer in {
        sampled.caputo: partial(diff, caputo.L1(ALPHA)),
        sampled.riemann_liouville: partial(diff, riemann_liouville.L1(ALPHA)),
        sampled.grunwald_letnikov: partial(diff, grunwald_letnikov.GrunwaldLetnikov(ALPHA)),
        sampled.integral: partial(pycaputo, quadrature.quad, Trapezoidal(-ALPHA)),
    }.items():
        name, sizes = f"sampled.{operator.__name__}", (9, 700, 7000)
        yield Row(name, "samples", sizes, partial(ours, operator), "pycaputo", in_numpy(peer))
    for operator, symbol in {
        spectral.weyl: lambda k: (1j * k) ** ALPHA,
        spectral.riesz: lambda k: -(k**ALPHA),
    }.items():
        name, sizes = f"spectral.{operator.__name__}", (10, 7000, 70_000)
        peer = in_numpy(partial(by_numpy, symbol))
        yield Row(name, "samples", sizes, partial(ours, operator), "NumPy FFT", peer)


def data_rows() -> Iterator[Row]:
    def creep(points: int) -> tuple[np.ndarray, np.ndarray]:
        case = datasets.kelvin(points, soil="silt")
        return case.t, case.y

    def train(points: int) -> Work:
        def work() -> None:
            torch.manual_seed(0)
            model = fdefast.NeuralFDE(fdefast.MLP([1, 13, 1]))
            fdefast.train(model, *data, epochs=100, t0=0, progress=False)

        data = creep(points)
        return work

    def fit(points: int) -> Work:
        def kelvin(t, y, p):
            return p["load"] - p["stiffness"] * y

        return partial(fdefast.fit, kelvin, *creep(points), {"load": 9, "stiffness": 3}, t0=0)

    def field(samples: int) -> Work:
        t, x, u, period = datasets.advection_diffusion(0.05, samples, alpha=0.7, beta=1.6)
        return partial(fdefast.discover, t, u, x=x, period=period, progress=False)

    def stridge(rows: int) -> Work:
        library = np.random.default_rng(0).standard_normal((rows, 13))
        return partial(fdefast.stridge, library[:, :12], library[:, 10:] @ [1, -2, 0.01])

    def of_curve(function: Callable, **options: object) -> Callable[[int], Work]:
        return lambda points: partial(function, *creep(points), t0=0, **options)

    def walk(steps: int) -> Work:
        return partial(fdefast.discover_walk, datasets.levy_walk(steps, beta=1.6))

    points = (20, 300, 3000)
    for name, unit, sizes, make in (
        ("train, 100 epochs", "points", points, train),
        ("fit", "points", points, fit),
        ("estimate_order", "points", points, of_curve(fdefast.estimate_order)),
        ("discover, a curve", "points", points, of_curve(fdefast.discover, progress=False)),
        ("discover, a field", "samples", (600, 1700, 17_000), field),
        ("discover_walk", "steps", (1000, 30_000, 300_000), walk),
        ("stridge", "rows", (30, 7000, 70_000), stridge),
    ):
        yield Row(name, unit, sizes, lambda n, v, make=make: make(n), has_variants=False)


def measure(row: Row) -> list[str]:
    variants = [
        Variant(*v) for v in itertools.product((torch.float64, torch.float32), (False, True))
    ]
    cells, slowest = [], []
    for size in row.sizes:
        times, ratios = [], []
        for variant in variants if row.has_variants else variants[:1]:
            times.append(seconds(row.ours(size, variant), budget=0.05))
            if peer := row.peer(size, variant):
                ratios.append(seconds(peer, budget=0.05) / times[-1])
        slowest.append(max(times))
        cells.append(duration(max(times)) + (f", {min(ratios):,.1f}x" if ratios else ""))
    sizes = " / ".join(f"{size:,}" for size in row.sizes)
    return [
        row.name,
        f"{sizes} {row.unit}",
        *cells,
        f"{slowest[2] / slowest[1]:.1f}",
        row.peer_name,
    ]


def run(device: str) -> None:
    header = ["function", "sizes", "tiny", "usual", "ten times", "growth", "peer"]
    for title, rows in (
        ("Solving", solver_rows()),
        ("Operators", itertools.chain(operator_rows(), sample_rows())),
        ("Learning and discovery", data_rows()),
    ):
        table = [measure(row) for row in rows]
        print_table(f"{title}: the slowest variant, and the lowest speed-up", header, table)
