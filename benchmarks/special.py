"""The Mittag-Leffler function: its speed beside pymittagleffler's, and its error against mpmath."""

import functools
import importlib
import importlib.util

import numpy as np
import torch

import fdefast
from tests import mittag_leffler_reference as exact

from .harness import duration, print_table, seconds, verdict

POINTS = 100_000


def run(device: str) -> None:
    _speed(device)
    _gradients(device)
    _accuracy(device)


def _arguments() -> dict[str, np.ndarray]:
    random = np.random.default_rng(0)
    radius, angle = random.uniform(0, 10, POINTS), random.uniform(-np.pi, np.pi, POINTS)
    return {
        "negative axis": -np.linspace(0, 50, POINTS),
        "complex, abs(z) < 10": radius * np.exp(1j * angle),
    }


def _speed(device: str) -> None:
    has_peer = importlib.util.find_spec("pymittagleffler") is not None
    rows = []
    for (name, z), target in zip(_arguments().items(), (10, 4), strict=True):
        on_device = torch.from_numpy(z).to(device)
        for alpha in (0.3, 0.8, 1.7):
            ours = seconds(functools.partial(fdefast.mittag_leffler, on_device, alpha), device, 0.2)
            compared = ["not installed", "", f"{target}x", ""]
            if has_peer:
                function = importlib.import_module("pymittagleffler").mittag_leffler
                peer = seconds(functools.partial(function, z, alpha, 1.0), budget=0)
                ratio = peer / ours
                compared = [duration(peer), f"{ratio:.0f}x", f"{target}x", verdict(ratio >= target)]
            rows.append([name, alpha, duration(ours), *compared])
    print_table(
        f"Mittag-Leffler, {POINTS:,} points, float64, {torch.get_num_threads()} CPU thread(s)",
        ["z", "alpha", f"fdefast ({device})", "pymittagleffler", "speed-up", "target", ""],
        rows,
    )


def _gradients(device: str) -> None:
    def with_backward(*inputs: torch.Tensor) -> None:
        torch.autograd.grad(fdefast.mittag_leffler(*inputs).real.sum(), inputs)

    one, each = torch.tensor(0.8), torch.linspace(0.1, 2, POINTS)
    runs = torch.linspace(0.1, 2, 100).repeat_interleave(POINTS // 100)
    rows = []
    for name, z in _arguments().items():
        for label, alpha in (("one", one), ("100, a row each", runs), ("one a point", each)):
            inputs = [x.to(device) for x in (torch.from_numpy(z), alpha, torch.tensor(1.0))]
            forward = seconds(functools.partial(fdefast.mittag_leffler, *inputs), device, 0.2)
            leaves = [x.detach().requires_grad_() for x in inputs]
            both = seconds(functools.partial(with_backward, *leaves), device, 0.2)
            rows.append([name, label, duration(forward), duration(both)])
    print_table(
        f"Mittag-Leffler with gradients in z, alpha and beta, {POINTS:,} points, on {device}",
        ["z", "orders", "forward", "forward and backward"],
        rows,
    )


def _accuracy(device: str) -> None:
    rows = []
    for name, points, error, target in (
        ("orders 0.1 to 2, abs(z) to 50", exact.disc_points(300), exact.scaled_error, 1e-11),
        ("orders to 1, z to -1e6", exact.negative_axis_points(300), exact.relative_error, 1e-9),
    ):
        values = fdefast.mittag_leffler(*(torch.from_numpy(x).to(device) for x in points))
        worst = max(map(error, values.tolist(), *points))
        rows.append([name, f"{worst:.1e}", f"{target:.0e}", verdict(worst <= target)])
    print_table(
        f"Mittag-Leffler against mpmath, 300 random points a row, on {device}",
        ["range", "largest error", "target", ""],
        rows,
    )
