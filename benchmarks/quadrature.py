"""Gauss-Jacobi rules, and the operators of functions: python -m benchmarks.quadrature [device]."""

from collections.abc import Callable

import torch
from scipy.special import roots_jacobi
from torch import Tensor

import fdefast
from fdefast._kernels.quadrature import place_nodes, weighted_sum

from .harness import duration, print_table, seconds, verdict

SPEED_HEADER = ("Work", "Peer", "Its time", "fdefast", "Ratio", "Target", "")


def _race(
    work: str, peer: str, theirs: list[Callable], ours: Callable, target: float, device: str
) -> tuple[str, ...]:
    """The product against the fastest of several forms of the peer."""
    best = min(seconds(form, device, 0.3) for form in theirs)
    own = seconds(ours, device, 0.3)
    ratio = best / own
    times = duration(best), duration(own)
    return work, peer, *times, f"{ratio:.1f}x", f"{target:g}x", verdict(ratio >= target)


def _golub_welsch(n: int, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    k = torch.arange(1, n, device=a.device)
    a, b = a[:, None], b[:, None]
    s = 2 * k + a + b
    diagonal = torch.cat([(b - a) / (a + b + 2), (b * b - a * a) / (s * (s + 2))], 1)
    beside = 2 / s * (k * (k + a) * (k + b) * (k + a + b) / (s * s - 1)).sqrt()
    x, vectors = torch.linalg.eigh(diagonal.diag_embed() + beside.diag_embed(-1))
    mass = 2 ** (a + b + 1) * ((a + 1).lgamma() + (b + 1).lgamma() - (a + b + 2).lgamma()).exp()
    return x, mass * vectors[:, 0] ** 2


def _rule_rows(device: str) -> list[tuple[str, ...]]:
    a = torch.linspace(-0.95, 0.95, 1000, dtype=torch.float64, device=device)
    b, pairs = torch.zeros_like(a), [(value, 0.0) for value in a.tolist()]
    learnt = a.clone().requires_grad_()
    torch.testing.assert_close(fdefast.gauss_jacobi(16, a, b), _golub_welsch(16, a, b))

    def scipy_rules() -> object:
        return [roots_jacobi(16, *pair) for pair in pairs]

    def torch_rules() -> object:
        return _golub_welsch(16, a, b)

    def ours() -> object:
        return fdefast.gauss_jacobi(16, a, b)

    def with_slopes() -> object:
        return fdefast.gauss_jacobi(16, learnt, b)

    work = "1,000 sixteen-point rules"
    return [
        _race(work, "roots_jacobi", [scipy_rules], ours, 50, device),
        _race("the same, with derivatives", "roots_jacobi", [scipy_rules], with_slopes, 50, device),
        _race(work, "torch eigh", [torch_rules], ours, 1, device),
    ]


def _place_and_sum_row(points: int, nodes: int, dtype: torch.dtype, device: str) -> tuple[str, ...]:
    def leaf(*shape: int) -> Tensor:
        return (0.1 + torch.rand(shape, dtype=dtype, device=device)).requires_grad_()

    leaves = t, span, x, w, power = leaf(points), leaf(points), leaf(nodes), leaf(1, nodes), leaf(1)
    seed = torch.rand(points, dtype=dtype, device=device)

    def step(forward: Callable[[], Tensor]) -> Callable[[], object]:
        return lambda: torch.autograd.grad(forward().view(-1), leaves, seed)

    def as_product() -> Tensor:
        return span**power * (
            w @ (torch.stack([torch.ones_like(x), x], 1) @ torch.stack([t, span]))
        )

    forms = [
        step(lambda: span**power * (w @ torch.addcmul(t, x[:, None], span))),
        step(lambda: span**power * (torch.addcmul(t[:, None], x, span[:, None]) @ w[0])),
        step(as_product),
    ]
    ours = step(lambda: weighted_sum(place_nodes(t, span, x)[None], w, span, power))
    torch.testing.assert_close(ours(), forms[0](), rtol=1e-3, atol=1e-3)
    work = f"place and sum, with backward: {points:,} x {nodes}, {str(dtype)[6:]}"
    target = 2 if device == "cpu" and points == 100_000 else 1
    return _race(work, "plain torch", forms, ours, target, device)


def _accuracy_rows(device: str) -> list[tuple[str, ...]]:
    t = torch.tensor([0.01, 1.0, 7.0], dtype=torch.float64, device=device)
    value_error = gradient_error = 0.0
    for p in (0.1, 0.2, 0.5, 0.9, 1.1, 1.5, 2.0, 3.3, 5.0):
        orders = [0.1, 0.5, 0.8, 0.99, 1.0] + ([1.01, 1.5, 1.9, 2.0] if p > 1 else [])
        alpha, power = t.new_tensor(orders, requires_grad=True), t.new_tensor(p)
        found = fdefast.caputo(lambda s, p=p: s**p, t, alpha)
        left = (power - alpha)[:, None]
        exact = (left + 1) * t**left * ((power + 1).lgamma() - (left + 2).lgamma()).exp()
        value_error = max(value_error, (found / exact - 1).abs().max().item())
        slope, true = (torch.autograd.grad(y[:, -1].sum(), alpha)[0] for y in (found, exact))
        gradient_error = max(gradient_error, (slope / true - 1).abs().max().item())
    return [
        ("value", f"{value_error:.1e}", "1e-8", verdict(value_error <= 1e-8)),
        ("order gradient", f"{gradient_error:.1e}", "1e-6", verdict(gradient_error <= 1e-6)),
    ]


def run(device: str) -> None:
    torch.manual_seed(0)
    header = ("Quantity", "Largest relative error", "Target", "")
    print_table(
        "Caputo derivative of t^p, p from 0.1 to 5, float64", header, _accuracy_rows(device)
    )
    rows = _rule_rows(device) + [
        _place_and_sum_row(points, 16, dtype, device)
        for points in (100_000, 1_000_000)
        for dtype in (torch.float32, torch.float64)
    ]
    print_table("Gauss-Jacobi quadrature", SPEED_HEADER, rows)
