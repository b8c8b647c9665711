"""Discovery of ODEs, and the surrogate method, beside the discovery paper's Tables 1 to 7.

benchmarks.field_discovery has the default method's figures for Tables 2, 3 and 5. The error is the
paper's: the mean relative error of orders and coefficients. Times are CPU seconds on any device.
"""

import argparse
import math
import statistics
import time
from functools import partial

import torch

import fdefast
from benchmarks.field_discovery import FRACTIONAL, SEEDS, WALK, error
from benchmarks.harness import duration, print_table, seconds, verdict
from fdefast import datasets

NOISES = (0.0, 0.05, 0.25)


def curve_error(equations, case) -> float:
    """Infinite where the terms are wrong."""
    if [set(each.terms) for each in equations] != [set(each.terms) for each in case.equations]:
        return math.inf
    pairs = []
    for found, truth in zip(equations, case.equations, strict=True):
        pairs += [(found.alpha, truth.alpha)]
        pairs += [(found.terms[name], value) for name, value in truth.terms.items()]
    return statistics.mean(abs(value / exact - 1) for value, exact in pairs)


def timed(work, *arguments, **options):
    start = time.process_time()
    return work(*arguments, **options), time.process_time() - start


def curves(title, cases, seeds, **options) -> None:
    """A case is a name, a generator, the paper's error, our target and the share to get right."""
    rows = []
    for name, make, paper, target, share in cases:
        errors, among, adequate, times = [], 0, 0, []
        for case in (make(seed=seed) for seed in range(seeds)):
            found, spent = timed(fdefast.discover, case.t, case.y, progress=False, **options)
            errors.append(curve_error(found.equations, case))
            among += any(curve_error(m.equations, case) < math.inf for m in found.candidates)
            adequate += found.adequate
            times.append(spent)
        median, right = statistics.median(errors), sum(map(math.isfinite, errors))
        met = median <= target and right >= share * seeds if target else among >= share * seeds
        counts = [f"{count}/{seeds}" for count in (right, among, adequate)]
        spent = duration(statistics.median(times))
        rows.append([name, f"{median:.4f}", target or "", paper, *counts, spent, verdict(met)])
    header = ["data", "error", "target", "paper", "right terms", "among candidates", "adequate"]
    print_table(f"{title}, medians of {seeds} seeds", [*header, "time", ""], rows)


def kelvin(seeds: int) -> None:
    cases = [
        ("clay, 56 points", datasets.kelvin, 0.151, 0.012, 0.85),
        ("clay, 15 points", partial(datasets.kelvin, 15), 0.151, None, 1),
        ("silt, 43 points", partial(datasets.kelvin, 43, soil="silt"), 0.256, None, 0.95),
    ]
    curves("Kelvin creep (Table 1; ours synthetic, the paper's measured)", cases, seeds, t0=0, y0=0)


def systems(make, all_orders, seeds: int) -> None:
    cases = [(f"orders {orders}", partial(make, orders), "", 0.01, 0.95) for orders in all_orders]
    curves(f"{make.__name__} at 1 % noise", cases, seeds)


def on_field(make, noise: float, seed: int = 0, **options):
    field = make(noise, 3000, seed)
    options |= {"x": field.x, "period": field.period, "method": "surrogate", "progress": False}
    found, spent = timed(fdefast.discover, field.t, field.u, **options)
    return found.equations[0], spent


def surrogate(seeds: int) -> None:
    seeds, rows = min(seeds, 3), []
    for noise, paper in zip(NOISES, (0.008, 0.014, 0.041), strict=True):
        runs = [on_field(datasets.advection_diffusion, noise, seed) for seed in range(seeds)]
        errors = [error(equation, FRACTIONAL) for equation, _ in runs]
        median, longest = statistics.median(errors), max(spent for _, spent in runs)
        right = f"{sum(map(math.isfinite, errors))}/{seeds}"
        met = verdict(median <= 2 * paper and max(errors) < math.inf and longest < 60)
        rows.append(
            [f"{noise:.0%}", f"{median:.4f}", 2 * paper, paper, right, duration(longest), met]
        )
    header = ["noise", "error", "target", "paper", "right terms", "time (target 60 s)", ""]
    print_table(f"Surrogate, 3,000 samples (Table 2), medians of {seeds} seeds", header, rows)


def surrogate_elsewhere(seeds: int) -> None:
    case, path = datasets.kelvin(), datasets.levy_walk(100_000)
    creep = fdefast.discover(case.t, case.y, t0=0, y0=0, method="surrogate").equations
    walk = fdefast.discover_walk(path, method="surrogate").equations[0]
    rows = [
        ["Kelvin (Table 1)", creep[0], f"{curve_error(creep, case):.3f}", 0.151],
        ["walk, 100,000 steps (Table 3)", walk, f"{error(walk, WALK):.3f}", 0.029],
    ]
    print_table("Surrogate, one seed", ["data", "equation", "error", "paper"], rows)


def dl_pde(seeds: int) -> None:
    table_4 = "-0.964 u_x + 0.416 u_xx", "1.270 u_xx", "-0.569 u_x"
    table_5 = "-0.999 u_x + 0.250 u_xx", "-0.996 u_x + 0.236 u_xx", "-0.995 u_x + 0.217 u_xx"
    rows = [
        [name, f"{noise:.0%}", on_field(make, noise, alpha=1, beta=2)[0], f"u_t = {paper}"]
        for name, make, papers in (
            ("fractional (Table 4)", datasets.advection_diffusion, table_4),
            ("integer (Table 5)", datasets.integer_field, table_5),
        )
        for noise, paper in zip(NOISES, papers, strict=True)
    ]
    print_table("Surrogate at integer orders", ["field", "noise", "ours", "paper's DL-PDE"], rows)


def penalties(seeds: int) -> None:
    papers = {0: "11 / 11 / 10", 1e-5: "2 / 3 / 7", 1e-4: "2 / 2 / 4", 1e-3: "2 / 2 / 2"}
    rows = []
    for penalty, paper in (papers | {1e-2: "1 / 1 / 1"}).items():
        found = [on_field(datasets.advection_diffusion, p, penalty=penalty)[0] for p in NOISES]
        rows.append([penalty, " / ".join(str(len(each.terms)) for each in found), paper])
    title = "Terms kept at 0 / 5 / 25 % noise, of a true 2 (Table 6; the penalties' scales differ)"
    print_table(title, ["penalty", "ours", "paper"], rows)


def quadrature(seeds: int) -> None:
    rows = []
    for name, step, paper in (
        ("differences, step 0.1", 0.1, "17.35, 8.1 ms"),
        ("differences, step 0.01", 0.01, "163.19, 780 ms"),
        ("Gauss-Jacobi, 5 nodes", 0.1, "1.85, 0.28 ms"),
        ("Gauss-Jacobi, default", 0.1, ""),
    ):
        t = torch.arange(0, 10 + step / 2, step, dtype=torch.float64)
        work = partial(fdefast.caputo, torch.sqrt, t, 0.8, nodes=5 if "nodes" in name else None)
        if "differences" in name:
            work = partial(fdefast.sampled.caputo, t.sqrt(), t, 0.8)
        miss = (work()[1:] - math.gamma(1.5) / math.gamma(0.7) * t[1:] ** -0.3).norm()
        rows.append([name, f"{miss:.2g}", duration(seconds(work, budget=0.1)), paper])
    title = "D^0.8 t^0.5 on (0, 10] (Table 7; the paper states no range, and misprints the answer)"
    print_table(title, ["method", "l2 error", "time", "paper's error and time"], rows)


PARTS = {
    "kelvin": kelvin,
    "lotka_volterra": partial(systems, datasets.lotka_volterra, [(0.9, 0.8), (0.7, 0.7)]),
    "lorenz": partial(systems, datasets.lorenz, [(0.9, 0.95, 0.85), (0.995,) * 3]),
    "surrogate": surrogate,
    "surrogate_elsewhere": surrogate_elsewhere,
    "dl_pde": dl_pde,
    "penalties": penalties,
    "quadrature": quadrature,
}


def run(device: str, seeds: int = SEEDS, only: tuple[str, ...] = tuple(PARTS)) -> None:
    for name in only:
        PARTS[name](seeds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=SEEDS)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=tuple(PARTS))
    run("cpu", **vars(parser.parse_args()))
