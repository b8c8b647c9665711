"""Operators on samples against pycaputo, and the whole-sequence sum against plain torch."""

import importlib.util
from functools import partial

import numpy as np
import torch
from torch import Tensor

from fdefast import sampled
from fdefast._kernels.causal_sum import Grid, Rule, causal_sum

from .harness import duration, print_table, seconds, verdict

ALPHA = 0.7
LARGEST_MATRIX = 4096  # steps; beyond, the FFT wins on even grids and the matrix takes too long
BUDGET = 0.1  # seconds for each of the many timings against plain torch

# The shape, the axis of time, and whether the grid is even.
SHAPES = [
    ((10_000,), 0, True),
    ((1_000_000,), 0, True),
    ((256, 4096), 1, True),
    ((4096, 256), 0, True),
    ((4096, 256), 1, True),
    ((16_384, 50), 1, True),
    ((50, 16_384), 0, True),
    ((2000,), 0, False),
    ((8192, 100), 1, False),
    ((500, 500), 1, False),
]


def _rises(lags: Tensor, alpha: Tensor) -> Tensor:
    """The kernel's integrals between neighbouring lags, in float64, where they cancel least."""
    powers = torch.where(lags > 0, lags, 1) ** alpha * (lags > 0)
    return powers.diff() * torch.exp(-torch.lgamma(alpha + 1))


def _even_weights(x: Tensor, alpha: Tensor, grid: Grid, dim: int) -> Tensor:
    lags = torch.arange(1, x.shape[dim] + 1, dtype=alpha.dtype, device=x.device) * grid.h
    powers = torch.exp(alpha * lags.log() - torch.lgamma(alpha + 1))
    return powers.diff(prepend=powers.new_zeros(1)).to(x.dtype)


def by_matrix(x: Tensor, alpha: Tensor, grid: Grid, dim: int) -> Tensor:
    if grid.times is None:
        steps = x.shape[dim]
        padded = torch.nn.functional.pad(_even_weights(x, alpha, grid, dim), (steps - 1, 0))
        matrix = padded.unfold(0, steps, 1).flip(1)
    else:
        matrix = -_rises(grid.times[1:, None] - grid.times, alpha).to(x.dtype)
    return matrix @ x if dim == 0 else x @ matrix.T


def by_fft(x: Tensor, alpha: Tensor, grid: Grid, dim: int) -> Tensor:
    from scipy.fft import next_fast_len

    steps = x.shape[dim]
    size = next_fast_len(2 * steps, real=True)
    symbol = torch.fft.rfft(_even_weights(x, alpha, grid, dim), size)
    spectrum = torch.fft.rfft(x.movedim(dim, -1), size) * symbol
    return torch.fft.irfft(spectrum, size)[..., :steps].movedim(-1, dim)


def compiled(x: Tensor, alpha: Tensor, grid: Grid, dim: int) -> Tensor:
    return causal_sum(x.unsqueeze(0), alpha, grid, Rule.RECTANGLE, dim + 1).squeeze(0)


def _time(form, x: Tensor, alpha: Tensor, grid: Grid, dim: int, backward: bool) -> float:
    work = partial(form, x, alpha, grid, dim)
    if not backward:
        with torch.no_grad():
            return seconds(work, x.device.type, BUDGET)
    gradient = torch.ones_like(work())
    return seconds(lambda: torch.autograd.grad(work(), (x, alpha), gradient), x.device.type, BUDGET)


def _row(
    shape: tuple[int, ...], dim: int, even: bool, dtype: torch.dtype, device: str
) -> list[str]:
    steps = shape[dim]
    x = torch.randn(shape, dtype=dtype, device=device, requires_grad=True)
    alpha = torch.tensor([ALPHA], dtype=torch.float64, device=device, requires_grad=True)
    times = torch.linspace(0, 1, steps + 1, dtype=torch.float64, device=device) ** 2
    grid = Grid(1 / steps, 1.0) if even else Grid(steps**-2.0, 1.0, times)
    forms = {"FFT": by_fft} if even else {}
    if steps <= LARGEST_MATRIX:
        forms["matrix"] = by_matrix
    ours = compiled(x, alpha, grid, dim).narrow(dim, 1, steps)
    for form in forms.values():
        torch.testing.assert_close(ours, form(x, alpha, grid, dim), rtol=1e-4, atol=1e-5)

    axes = " x ".join(f"{n:,}{' t' if axis == dim else ''}" for axis, n in enumerate(shape))
    row, ratios = [axes, "even" if even else "graded", str(dtype).removeprefix("torch.")], []
    for backward in (False, True):
        own = _time(compiled, x, alpha, grid, dim, backward)
        best, name = min((_time(f, x, alpha, grid, dim, backward), n) for n, f in forms.items())
        ratios.append(best / own)
        row += [duration(own), f"{best / own:.1f}x {name}"]
    return [*row, verdict(min(ratios) >= 1)]


def against_torch(device: str) -> None:
    shapes = SHAPES
    if device == "cuda":  # sizes at which the card, not the launches, takes the time
        shapes = [*SHAPES, ((10_000_000,), 0, True), ((65_536, 256), 1, True)]
    print_table(
        "Whole-sequence history sum against the best plain-torch form (t marks the axis of time)",
        ["Shape", "Grid", "Type", "Forward", "Speed-up", "With backward", "Speed-up", "Target 1x"],
        [_row(*s, dtype, device) for s in shapes for dtype in (torch.float32, torch.float64)],
    )


def against_pycaputo() -> None:
    if importlib.util.find_spec("pycaputo") is None:
        print("\nSampled Caputo against pycaputo: skipped, as pycaputo is not installed")
        return
    from pycaputo.differentiation import caputo, diff
    from pycaputo.grid import Points, make_uniform_points

    even = make_uniform_points(10_000, a=0.0, b=1.0)
    rows = []
    for name, points, target in [("even", even, 500), ("graded", Points(0.0, 1.0, even.x**3), 10)]:
        y = np.sqrt(points.x)
        ours = partial(sampled.caputo, y, points.x, ALPHA)
        theirs = partial(diff, caputo.L1(alpha=ALPHA), y, points)
        np.testing.assert_allclose(ours().numpy()[1:], theirs()[1:], rtol=1e-6)
        own, peer = seconds(ours, budget=0.3), seconds(theirs)
        speedup = [f"{peer / own:.0f}x", f"{target}x", verdict(peer / own >= target)]
        rows.append([name, duration(own), duration(peer), *speedup])
    header = ["Grid", "fdefast", "pycaputo", "Speed-up", "Target", ""]
    print_table("Sampled Caputo derivative, 10,000 samples, float64", header, rows)


def growth(device: str) -> None:
    def cost(count: int, grading: int) -> float:
        t = torch.linspace(0, 1, count, dtype=torch.float64, device=device) ** grading
        return seconds(partial(sampled.caputo, t.sin(), t, ALPHA), device, 0.5)

    rows = []
    for name, grading in [("even", 1), ("graded", 2)]:
        short, long = cost(100_000, grading), cost(1_000_000, grading)
        ratio = [f"{long / short:.1f}x", "15x at most", verdict(long <= 15 * short)]
        rows.append([name, duration(short), duration(long), *ratio])
    header = ["Grid", "100,000", "1,000,000", "Ratio", "Target", ""]
    print_table("Sampled Caputo derivative, growth with the samples, float64", header, rows)


def run(device: str) -> None:
    if device == "cpu":
        against_pycaputo()
    growth(device)
    against_torch(device)
