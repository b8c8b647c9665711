"""Timing and tables, shared by the benchmarks."""

import statistics
import time
from collections.abc import Callable, Sequence

import torch

clock = time.perf_counter


def seconds(work: Callable[[], object], device: str = "cpu", budget: float = 1.0) -> float:
    """The median time of `work`, after a warm-up call, over about `budget` seconds."""

    def once() -> float:
        start = clock()
        work()
        if device == "cuda":
            torch.cuda.synchronize()
        return clock() - start

    first = once()
    times = [first if first > 3 else once()]  # a warm-up changes nothing in a call that long
    while sum(times) < budget and len(times) < 2000:
        times.append(once())
    return statistics.median(times)


def race(*works: Callable[[], object], device: str = "cpu", budget: float = 3.0) -> list[float]:
    """The median time of each, taken in turns, so that a drift in the machine's speed hits all."""
    rounds, start = [], clock()
    while not rounds or clock() - start < budget:
        rounds.append([seconds(work, device, 0.05) for work in works])
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def duration(value: float) -> str:
    if value >= 0.9995:
        return f"{value:.2f} s"
    return f"{value * 1e3:.3g} ms" if value >= 0.9995e-3 else f"{value * 1e6:.3g} us"


def verdict(met: bool) -> str:
    return "met" if met else "MISSED"


def print_table(title: str, header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """Print a Markdown table, as docs/benchmarks.md holds them."""
    cells = [[str(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    print(f"\n{title}\n")
    for row in cells:
        padded = (cell.ljust(width) for cell, width in zip(row, widths, strict=True))
        print(f"| {' | '.join(padded)} |", flush=True)
