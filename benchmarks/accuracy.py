"""The adaptive method's accuracy and cost, long horizons, and a work-precision plot."""

import importlib.util
import math
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from FDEint import FDEint
from scipy.special import erfcx

import fdefast

from .harness import duration, print_table, race, seconds, verdict
from .training_step import WORKLOADS, extra_megabytes, training_step

F64 = torch.float64
PLOT = Path("work_precision.png")
DEFAULT_CALL_TARGETS = {"tiny": 50, "deep": 50, "fine": 50, "long": 50, "batch": 5, "wide": 5}


class Problem(NamedTuple):
    f: Callable  # for torch and NumPy alike
    slope: Callable  # df/dy, for pycaputo
    y0: float
    alpha: float
    end: float
    exact: Callable[[np.ndarray], np.ndarray]


def _diethelm(t, y):
    """Diethelm, Ford and Freed's nonlinear test equation, at order 1/2."""
    forcing = (
        40320 / math.gamma(8.5) * t**7.5
        - 3 * math.gamma(5.25) / math.gamma(4.75) * t**3.75
        + 2.25 * math.gamma(1.5)
    )
    return forcing + (1.5 * t**0.25 - t**4) ** 3 - abs(y) ** 1.5


def _relaxed(t: np.ndarray) -> np.ndarray:
    return fdefast.mittag_leffler(torch.from_numpy(-10 * t**0.8), 0.8).numpy()


PROBLEMS = {
    "relaxation": Problem(lambda t, y: -10 * y, lambda t, y: -10 + 0 * y, 1, 0.8, 5, _relaxed),
    "diethelm": Problem(
        *(_diethelm, lambda t, y: -1.5 * abs(y) ** 0.5, 0, 0.5, 1),
        lambda t: t**8 - 3 * t**4.25 + 2.25 * t**0.5,
    ),
    "stiff": Problem(
        *(lambda t, y: -1e4 * y, lambda t, y: -1e4 + 0 * y, 1, 0.5, 5),
        lambda t: erfcx(1e4 * t**0.5),
    ),
}


class Point(NamedTuple):
    error: float  # the largest, over all output times
    seconds: float


def _measure(problem: Problem, work: Callable[[], tuple], device: str = "cpu") -> Point:
    runs = []
    cost = seconds(lambda: runs.append(work()), device, budget=0.1)
    t, y = (np.asarray(torch.as_tensor(x).cpu(), dtype=float).ravel() for x in runs[0])
    return Point(abs(y - problem.exact(t)).max(), cost)


def with_torch(problem: Problem, solver: Callable, steps: int, device: str, **options) -> Point:
    t = torch.linspace(0, problem.end, steps + 1, dtype=F64)
    if "rtol" in options:  # the start too, which an even grid would skip
        t = torch.cat([t[:1], t[1] * torch.logspace(-4, -0.1, 40, dtype=F64), t[1:]])
    y0, t = torch.full((1, 1), problem.y0, dtype=F64, device=device), t.to(device)
    alpha = torch.tensor(problem.alpha, dtype=F64, device=device)
    return _measure(
        problem, lambda: (t, solver(problem.f, t, y0, alpha, dtype=F64, **options)), device
    )


def with_pycaputo(problem: Problem, steps: int) -> Point:
    """Its implicit trapezoid on a graded grid."""
    from pycaputo.controller import make_graded_controller
    from pycaputo.derivatives import CaputoDerivative
    from pycaputo.events import StepAccepted
    from pycaputo.fode.caputo import Trapezoidal
    from pycaputo.stepping import evolve

    def work() -> tuple:
        control = make_graded_controller(0.0, problem.end, nsteps=steps, alpha=problem.alpha)
        start = (np.array([float(problem.y0)]),)
        method = Trapezoidal(
            (CaputoDerivative(problem.alpha),), control, problem.f, start, problem.slope
        )
        events = [x for x in evolve(method, dtinit=control.dtinit) if isinstance(x, StepAccepted)]
        return np.array([x.t for x in events]), np.array([x.y for x in events])

    return _measure(problem, work)


def work_precision(problem: Problem, device: str) -> dict[str, list[Point]]:
    def fixed(method: str) -> list[Point]:
        counts = (300, 3000, 30_000)
        return [with_torch(problem, fdefast.solve, n, device, method=method) for n in counts]

    tolerances = 10.0 ** -np.arange(2, 13, 2)
    curves = {
        "fdefast adaptive": [
            with_torch(problem, fdefast.solve, 500, device, rtol=x) for x in tolerances
        ],
        "fdefast trapezoid": fixed("trapezoid"),
    }
    if problem is not PROBLEMS["stiff"]:  # where explicit steps give NaN
        curves["fdefast pece"] = fixed("pece")
        curves["FDEint"] = [with_torch(problem, FDEint, n, device) for n in (100, 300, 1000)]
    if importlib.util.find_spec("pycaputo"):
        curves["pycaputo"] = [with_pycaputo(problem, n) for n in (64, 256, 1024)]
    return curves


def draw(results: dict[str, dict[str, list[Point]]]) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(12, 4), layout="constrained")
    names = list(results["relaxation"])
    for axes, (title, curves) in zip(
        figure.subplots(1, 3, sharey=True), results.items(), strict=True
    ):
        for name, points in curves.items():
            axes.loglog(*zip(*points, strict=True), "o-", color=f"C{names.index(name)}", label=name)
        axes.set(title=title, xlabel="largest error")
        axes.grid(alpha=0.3)
    figure.axes[0].set_ylabel("seconds")
    figure.axes[0].legend()
    figure.savefig(PLOT, dpi=110)
    print(f"\nThe work-precision plot is in {PLOT}")


def _brusselator(t: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    x, z = y.unbind(1)
    return torch.stack([1 - 4 * x + x * x * z, 3 * x - x * x * z], 1)


def accuracy_table(device: str) -> None:
    points = {
        name: with_torch(x, fdefast.solve, 500, device, rtol=1e-11) for name, x in PROBLEMS.items()
    }
    rows = [
        [name, f"{error:.1e}", duration(cost), f"1e-11 {verdict(error <= 1e-11)}"]
        for name, (error, cost) in points.items()
    ]
    y0 = torch.tensor([1.2, 2.8], dtype=F64, device=device)

    def brusselator() -> torch.Tensor:
        return fdefast.solve(_brusselator, [0, 220], y0, [1.3, 0.8], dy0=[1, 0])[0, -1]

    error = abs(brusselator().cpu().numpy() - [1.0097684171, 2.1581264031]).max()
    cost = duration(seconds(brusselator, device))
    rows.append(["brusselator", f"{error:.1e}", cost, f"1e-7 {verdict(error <= 1e-7)}"])
    if importlib.util.find_spec("pycaputo"):
        steps = 64
        while (peer := with_pycaputo(PROBLEMS["relaxation"], steps)).error > 1e-4:
            steps = round(steps * max(1.05, (peer.error / 1e-4) ** 0.5))
        ratio = peer.seconds / points["relaxation"].seconds
        figures = f"{peer.error:.1e}", f"{duration(peer.seconds)}, {ratio:.0f}x ours"
        rows.append(["relaxation, pycaputo", *figures, f"10x {verdict(ratio >= 10)}"])
    print_table("Accuracy", ["problem", "largest error", "time", "target"], rows)


def default_call_table(device: str, names: list[str]) -> None:
    rows = []
    for name in names:
        work, target = WORKLOADS[name], DEFAULT_CALL_TARGETS[name]
        peer = seconds(training_step(work, FDEint, device), device)

        def cells(target: int, work=work, peer=peer, **options: object) -> list[str]:
            cost = seconds(training_step(work, fdefast.solve, device, **options), device, 0.5)
            return [
                duration(cost),
                f"{peer / cost:,.1f}x",
                f"{target:,}x {verdict(peer / cost >= target)}",
            ]

        rows.append([name, duration(peer), *cells(target), *cells(1, native=False)])
        if name == "long":
            rows.append(["long, pece", duration(peer), *cells(1500, method="pece"), "", "", ""])
    header = ["workload", "FDEint", "fdefast", "ratio", "target", "native=False", "ratio", "target"]
    print_table("The default call, forward and backward", header, rows)


def kink_table(device: str) -> None:
    rows = []
    for name, work in WORKLOADS.items():
        if work.cpu_target is None:
            continue
        variants = [
            work._replace(activations=(activation,) * len(work.activations))
            for activation in (torch.nn.ReLU, torch.nn.Tanh)
        ]
        relu, tanh = race(
            *(training_step(x, fdefast.solve, device) for x in variants), device=device
        )
        target = f"3x {verdict(relu <= 3 * tanh)}"
        rows.append([name, duration(relu), duration(tanh), f"{relu / tanh:.1f}x", target])
    header = ["workload", "ReLU", "tanh", "ratio", "target"]
    print_table("The default call, by the network's activation", header, rows)


def long_horizon_table(device: str) -> None:
    work = WORKLOADS["long"]
    short, long = (
        seconds(training_step(work._replace(times=n), fdefast.solve, device, method="pece"), device)
        for n in (100_000, 1_000_000)
    )
    figures = [("time", duration(short), duration(long), long / short)]
    if device == "cpu" and sys.platform == "linux":
        short, long = (extra_megabytes("long", "fdefast", n / work.times) for n in (1e5, 1e6))
        figures.append(("extra memory", f"{short:.1f} MB", f"{long:.1f} MB", long / short))
    rows = [[*cells, f"{ratio:.1f}x", f"13x {verdict(ratio <= 13)}"] for *cells, ratio in figures]
    header = ["", "100,000 steps", "1,000,000 steps", "ratio", "target"]
    print_table("PECE on 3 states, with the gradient", header, rows)


def run(device: str) -> None:
    accuracy_table(device)
    default_call_table(device, list(DEFAULT_CALL_TARGETS))
    kink_table(device)
    long_horizon_table(device)
    draw({name: work_precision(problem, device) for name, problem in PROBLEMS.items()})
