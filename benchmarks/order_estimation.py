"""The errors, intervals and times of `estimate_order`, and the time of `fit`.

The fits run on the CPU whatever the device. Times are processor time on one thread.
"""

import argparse
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

import fdefast
from benchmarks.harness import duration, print_table, verdict
from fdefast.datasets import case_study

PAPER_ORDERS = {1: (0.4, 0.5, 0.8, 0.99), 3: (0.5, 0.8, 0.99), 4: (0.5, 0.8, 0.99)}
# f, y0, the order and the last time, with 300 samples
EQUATIONS: dict[str, tuple[Callable, float, float, float]] = {
    "-2y / (1 + y)": (lambda t, y: -2 * y / (1 + y), 2.0, 0.72, 4),
    "-y log y": (lambda t, y: -y * y.log(), 0.1, 0.85, 6),
    "exp(-y) - 0.2": (lambda t, y: (-y).exp() - 0.2, 0.0, 0.45, 5),
    "1 - sinh y": (lambda t, y: 1 - y.sinh(), -1.5, 0.62, 3),
    "-y^1.5": (lambda t, y: -(y**1.5), 2.0, 0.35, 5),
    "cos t - tanh y": (lambda t, y: t.cos() - y.tanh(), 1.5, 0.77, 3),
}


class Curve(NamedTuple):
    name: str
    alpha: float
    t: np.ndarray
    y: np.ndarray

    def estimate(self, seed: int | None = None, given: bool = False) -> tuple:
        """From clean data, or from 1 % noise if there is a seed. Also gives the time."""
        noise = 0 if seed is None else np.random.default_rng(seed).standard_normal(len(self.t))
        y, start = self.y + 0.01 * self.y.std() * noise, time.process_time()
        order = fdefast.estimate_order(self.t, y, y0=self.y[0] if given else None)
        return order, time.process_time() - start


def paper_curves() -> Iterator[Curve]:
    for number, orders in PAPER_ORDERS.items():
        for alpha in orders:
            case = case_study(number, alpha)
            yield Curve(f"case {number}", alpha, case.t.numpy(), case.y.numpy())


def other_curves() -> Iterator[Curve]:
    for name, (f, y0, alpha, end) in EQUATIONS.items():
        t = np.linspace(0, end, 300)
        y = fdefast.solve(f, t, np.array([y0]), alpha, rtol=1e-10)
        yield Curve(name, alpha, t, y.numpy().ravel())


def errors(curves: Sequence[Curve], noisy_targets: bool) -> None:
    rows = []
    for curve in curves:
        order, longest = curve.estimate()
        figures = [abs(order.alpha - curve.alpha)]
        for given in (True, False):
            runs = [curve.estimate(seed, given) for seed in range(10)]
            figures.append(np.median([abs(order.alpha - curve.alpha) for order, _ in runs]))
            longest = max(longest, *(seconds for _, seconds in runs))
        met = figures[0] <= 0.002 and longest < 2
        met &= not noisy_targets or (figures[1] <= 0.02 and figures[2] <= 0.04)
        cells = [f"{figures[0]:.1e}", *(f"{x:.4f}" for x in figures[1:]), duration(longest)]
        rows.append([curve.name, curve.alpha, *cells, verdict(met)])
    given, free = (" (0.02)", " (0.04)") if noisy_targets else ("", "")
    header = ["clean (0.002)", f"noisy, y0 given{given}", f"noisy{free}", "longest (2 s)"]
    title = "Error of the order (target); noisy is the median of 10 seeds at 1 %"
    print_table(title, ["equation", "order", *header, ""], rows)


def coverage(curves: Sequence[Curve], runs: int) -> None:
    rows = []
    for curve in curves:
        orders = [curve.estimate(1000 + run, given=run % 2 == 1)[0] for run in range(runs)]
        low, high = np.transpose([order.interval for order in orders])
        held = np.sum((low <= curve.alpha) & (curve.alpha <= high))
        cells = [held, f"{np.median(high - low):.3f}", sum(order.identified for order in orders)]
        rows.append([curve.name, curve.alpha, *cells, verdict(held >= 0.85 * runs)])
    print_table(
        f"95 % intervals in {runs} runs at 1 % noise, half of them with y0 given",
        ["equation", "order", "held the truth (85 %)", "median width", "identified", ""],
        rows,
    )


def creep() -> None:
    """A synthetic creep curve over eight decades of time, beside SciPy on its closed form."""
    from scipy.optimize import curve_fit

    def kelvin(t: np.ndarray, alpha: float, k: float, b: float, start: float) -> np.ndarray:
        return b / k + (start - b / k) * fdefast.mittag_leffler(-k * t**alpha, alpha)

    t = np.geomspace(1e-4, 1e4, 500)
    y = kelvin(t, 0.27, 0.14, 0.33, 0.69) + 1e-3 * np.random.default_rng(0).standard_normal(500)
    expected = curve_fit(kelvin, t, y, [0.3, 0.1, 0.3, 0.7], bounds=(0, 1))[0][0]
    start = time.process_time()
    result = fdefast.fit(lambda t, y, p: p["b"] - p["k"] * y, t, y, {"k": 1.0, "b": 1.0}, t0=0)
    seconds = time.process_time() - start
    met = abs(result.alpha - expected) < 1e-4 and seconds < 1
    print_table(
        "fit of D^a e = b - k e to 500 samples, from a = 0.9 and k = b = 1",
        ["order", "SciPy's on the closed form", "time (1 s)", ""],
        [[f"{result.alpha:.5f}", f"{expected:.5f}", duration(seconds), verdict(met)]],
    )


def run(device: str, runs: int = 100) -> None:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    paper, others = list(paper_curves()), list(other_curves())
    paper[0].estimate()  # the first call imports SciPy
    errors(paper, noisy_targets=True)
    errors(others, noisy_targets=False)
    coverage([curve for curve in paper if curve.alpha == 0.5] + others, runs)
    creep()
    torch.set_num_threads(threads)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=100, help="for each equation's coverage")
    run("cpu", parser.parse_args().runs)
