"""Diffusion by the method of lines, D^0.7 u = 0.1 laplacian(u) to t = 1, forward plus backward.

Ten times the unknowns may take 15 times as long, 100 x 100 points 5 s, and Ctrl-C a second.
"""

import functools
import itertools
import math
import signal
import time
from collections.abc import Callable

import torch
from torch.nn.functional import conv2d, pad

import fdefast

from .harness import duration, print_table, race, seconds, verdict

Operator = Callable[[torch.Tensor], torch.Tensor]
ORDER, RATE, STEP = 0.7, 0.1, 0.01
MOST_GROWTH, MOST_SECONDS, MOST_DEAFNESS = 15, 5.0, 1.0


def fixed_edges(u: torch.Tensor) -> torch.Tensor:
    if u.dim() == 2:
        return pad(u, (1, 1)).diff(2)
    return pad(u, (1, 1)).diff(2) + pad(u, (0, 0, 1, 1)).diff(2, 1)


def periodic(u: torch.Tensor) -> torch.Tensor:
    return sum(u.roll(1, axis) + u.roll(-1, axis) - 2 * u for axis in range(1, u.dim()))


def convolved(u: torch.Tensor) -> torch.Tensor:
    return conv2d(u[:, None], u.new_tensor([[[[0, 1, 0], [1, -4, 1], [0, 1, 0]]]]), padding=1)[:, 0]


def diffuse(
    operator: Operator, shape: tuple[int, ...], dtype: torch.dtype, method: str, rough: bool = False
) -> float:
    """Returns the error, where the start is the grid's lowest wave."""
    cells = shape[0] + (operator is not periodic)
    angle = (2 if operator is periodic else 1) * math.pi / cells
    wave = torch.sin(angle * torch.arange(1, shape[0] + 1, dtype=torch.float64))
    start = wave if len(shape) == 1 else wave[:, None] * wave
    if rough:
        start = torch.rand(shape, generator=torch.Generator().manual_seed(0))
    y0 = start[None].to(dtype).requires_grad_()
    rate, t = torch.tensor(RATE, dtype=dtype, requires_grad=True), torch.linspace(0, 1, 11).to(y0)
    options = {} if method == "adaptive" else {"method": method, "h": STEP}
    y = fdefast.solve(lambda t, u: rate * cells**2 * operator(u), t, y0, ORDER, **options)
    y.square().sum().backward()
    value = RATE * len(shape) * (2 * cells * math.sin(angle / 2)) ** 2
    decay = fdefast.mittag_leffler(-value * t.double() ** ORDER, ORDER)
    return (y[0].detach() - decay.view(-1, *[1] * len(shape)) * start).abs().max().item()


def longest_deafness(work: Callable[[], object]) -> float:
    """The longest that a signal has to wait for its handler."""
    handled = [time.perf_counter()]
    before = signal.signal(signal.SIGALRM, lambda *_: handled.append(time.perf_counter()))
    signal.setitimer(signal.ITIMER_REAL, 0.01, 0.01)
    try:
        work()
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)
    return max(b - a for a, b in itertools.pairwise([*handled, time.perf_counter()]))


def name_of(operator: Operator, shape: tuple[int, ...]) -> str:
    return f"{operator.__name__.replace('_', ' ')}, {' x '.join(f'{n:,}' for n in shape)}"


def growth() -> None:
    ways = [("adaptive", torch.float64), ("adaptive", torch.float32)]
    ways += [("trapezoid", torch.float64), ("l1", torch.float64)]
    rows = []
    for shapes, operator, (method, dtype) in itertools.product(
        [((1000,), (10_000,)), ((32, 32), (100, 100))], [fixed_edges, periodic], ways
    ):
        works = [functools.partial(diffuse, operator, shape, dtype, method) for shape in shapes]
        error = works[1]()
        small, large = race(*works, budget=1)
        ratio = large / small * 10 * math.prod(shapes[0]) / math.prod(shapes[1])
        met = ratio <= MOST_GROWTH and large <= MOST_SECONDS
        way = f"{method}, {str(dtype).removeprefix('torch.')}"
        times = duration(large), duration(small), f"{ratio:.1f}"
        rows.append([name_of(operator, shapes[1]), way, f"{error:.0e}", *times, verdict(met)])
    header = ["grid", "method", "error", "time", "a tenth of it", "growth", "target"]
    print_table("Diffusion, and the same on 1,000 or 32 x 32 points", header, rows)


def others() -> None:
    rows = []
    for operator, shape, rough in [
        (periodic, (400,), False),
        (fixed_edges, (50, 50), False),
        (fixed_edges, (100, 100), True),
        (convolved, (100, 100), False),
    ]:
        taken = seconds(
            functools.partial(diffuse, operator, shape, torch.float64, "adaptive", rough)
        )
        name = name_of(operator, shape) + ", from noise" * rough
        rows.append([name, duration(taken), verdict(taken <= MOST_SECONDS)])
    print_table("Other grids and starts, by the default method", ["grid", "time", "target"], rows)


def interruption() -> None:
    rows = []
    for shape in [(10_000,), (300, 300)]:
        work = functools.partial(diffuse, fixed_edges, shape, torch.float32, "adaptive")
        wait = longest_deafness(work)
        rows.append([name_of(fixed_edges, shape), duration(wait), verdict(wait <= MOST_DEAFNESS)])
    print_table("The longest wait for Ctrl-C", ["grid", "wait", "target"], rows)


def run(device: str) -> None:
    growth()
    others()
    interruption()
