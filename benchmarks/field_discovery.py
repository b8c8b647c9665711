"""Discovery of fields and walks with default settings, beside the discovery paper's figures.

The error is the paper's: the mean relative error of the orders and the coefficients. Discovery runs
on the CPU whatever the device. Times are CPU seconds, so set OMP_NUM_THREADS=1 for one core's.
"""

import argparse
import functools
import math
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import fdefast
from benchmarks.harness import duration, print_table, verdict
from fdefast import Equation, datasets

SEEDS = 20
FRACTIONAL = Equation("u", 0.8, {"u_x": -1.0, "D_x^beta u": 0.5}, 1.7)
INTEGER = Equation("u", 1.0, {"u_x": -1.0, "u_xx": 0.25})
BURGERS = Equation("u", 0.8, {"u*u_x": -1.0, "D_x^beta u": 0.3}, 1.7)
BOUNDED = Equation("u", 0.8, {"u_x": -1.0, "u_xx": 0.5})
WALK = Equation("u", 1.0, {"D_x^beta u": 0.5}, 1.8)


class Case(NamedTuple):
    name: str
    make: Callable[..., object]  # from a seed
    truth: Equation
    target: float
    paper: str = ""
    seconds: float = math.inf


def error(found: Equation, truth: Equation) -> float:
    """Infinite where the terms are wrong. `u_xx` counts as of order 2."""
    if found.terms.keys() != truth.terms.keys():
        return math.inf
    pairs = [(found.alpha, truth.alpha), (found.beta or 2, truth.beta or 2)]
    pairs += [(found.terms[name], value) for name, value in truth.terms.items()]
    return statistics.mean(abs(value / exact - 1) for value, exact in pairs)


def tables() -> dict[str, list[Case]]:
    def field(make: Callable, truth: Equation, paper: list[str]) -> list[Case]:
        grid = zip((0, 0.05, 0.25), (0.0005, 0.002, 0.006), ("",) * 3, strict=True)
        scattered = zip((0, 0.05, 0.25), (0.001, 0.005, 0.02), paper, strict=True)
        return [
            Case(
                f"{name}, {noise:.0%} noise",
                functools.partial(make, noise, count),
                truth,
                *rest,
                2.5,
            )
            for name, count, rows in (("grid", None, grid), ("3,000 samples", 3000, scattered))
            for noise, *rest in rows
        ]

    # Table 5 prints equations without their errors: alpha, the two coefficients and beta.
    printed = [(0.984, -1.029, 0.210, 1.944), (0.980, -1.028, 0.212, 1.985)]
    printed.append((0.964, -1.048, 0.148, 1.896))
    table_5 = [
        f"{error(Equation('u', alpha, {'u_x': drift, 'u_xx': spread}, beta), INTEGER):.3f}"
        for alpha, drift, spread, beta in printed
    ]
    return {
        "Advection-diffusion (the paper's Table 2)": field(
            datasets.advection_diffusion, FRACTIONAL, ["0.008", "0.014", "0.041"]
        ),
        "Integer orders (Table 5)": field(datasets.integer_field, INTEGER, table_5),
        "Levy walk (Table 3)": [
            Case(
                f"{steps:,} steps",
                functools.partial(datasets.levy_walk, steps),
                WALK,
                goal,
                "0.029",
            )
            for steps, goal in ((10_000, 0.01), (100_000, 0.004))
        ],
        "Beyond the paper": [
            Case("Burgers, 1% noise", functools.partial(datasets.burgers, 0.01), BURGERS, 0.01),
            Case(
                "bounded, 5% noise", functools.partial(datasets.bounded_field, 0.05), BOUNDED, 0.02
            ),
        ],
    }


def measure(case: Case, seeds: int) -> list[object]:
    errors, times, adequate, covered = [], [], 0, []
    for seed in range(seeds):
        data, start = case.make(seed=seed), time.process_time()
        if isinstance(data, datasets.Field):
            found = fdefast.discover(data.t, data.u, x=data.x, period=data.period, progress=False)
        else:
            found = fdefast.discover_walk(data)
        times.append(time.process_time() - start)
        equation, truth = found.equations[0], case.truth
        errors.append(error(equation, truth))
        adequate += found.adequate
        exact = {"alpha": truth.alpha, "beta": truth.beta or 2} | truth.terms
        covered += [a <= exact.get(name, 0) <= b for name, (a, b) in equation.intervals.items()]
    median, right = statistics.median(errors), sum(map(math.isfinite, errors))
    seconds = statistics.median(times)
    met = median <= case.target and right >= 0.95 * seeds and seconds < case.seconds
    counts = f"{right}/{seeds}", f"{adequate}/{seeds}", f"{statistics.mean(covered):.0%}"
    limit = "" if math.isinf(case.seconds) else duration(case.seconds)
    spent = f"{duration(seconds)} ({duration(max(times[1:] or times))})"
    return [
        case.name,
        f"{median:.1e}",
        case.target,
        case.paper,
        *counts,
        spent,
        limit,
        verdict(met),
    ]


def run(device: str, seeds: int = SEEDS, only: str = "") -> None:
    header = ["data", "error", "target", "paper", "right terms", "adequate", "in interval"]
    for title, cases in tables().items():
        if only in title:
            rows = [measure(case, seeds) for case in cases]
            print_table(
                f"{title}, medians of {seeds} seeds",
                [*header, "time (longest)", "target", ""],
                rows,
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=SEEDS)
    parser.add_argument("--only", default="", help="a part of one table's title")
    run("cpu", **vars(parser.parse_args()))
