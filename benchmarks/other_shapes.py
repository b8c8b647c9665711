"""Networks and equations that nothing was tuned to, beside FDEint: there should be no cliffs."""

import itertools
from collections.abc import Callable, Iterator

import torch
from FDEint import FDEint
from torch import nn

import fdefast

from .harness import duration, print_table, seconds

Case = tuple[str, Callable[..., torch.Tensor], list[torch.Tensor], tuple[int, ...], torch.dtype]
TIMES = 200


def network(*widths: int, activation: type[nn.Module] = nn.Tanh, norm: bool = False) -> nn.Module:
    layers: list[nn.Module] = []
    for inputs, outputs in itertools.pairwise(widths[:-1]):
        layers += [nn.Linear(inputs, outputs), *[nn.LayerNorm(outputs)] * norm, activation()]
    return nn.Sequential(*layers, nn.Linear(*widths[-2:]))


def cases(device: str) -> Iterator[Case]:
    def of(name, net, batch, dtype=torch.float32, call=lambda net, t, y: net(y)):
        net.to(device, dtype)
        shape = (batch, net[-1].out_features)
        return name, lambda t, y: call(net, t, y), list(net.parameters()), shape, dtype

    def timed(net, t, y):
        return net(torch.cat([t, y], 1))

    for batch in (1, 3, 7, 21, 100):
        yield of(
            "2-50-50-2 with t, SiLU", network(3, 50, 50, 2, activation=nn.SiLU), batch, call=timed
        )
    yield of("5-37-19-5 GELU", network(5, 37, 19, 5, activation=nn.GELU), 1)
    yield of("4-64-64-4 float64", network(4, 64, 64, 4), 1, torch.float64)
    yield of("4-64-64-4 float64", network(4, 64, 64, 4), 64, torch.float64)
    yield of("4-64-64-4 layer norm", network(4, 64, 64, 4, norm=True), 64)
    yield of("8-300-300-8 softplus", network(8, 300, 300, 8, activation=nn.Softplus), 1)
    yield of("8-512-512-8", network(8, 512, 512, 8), 32)
    yield of("1-10-1", network(1, 10, 1), 4096)
    yield of("16-33-16 residual", network(16, 33, 16), 10, call=lambda net, t, y: net(y + net(y)))

    p = torch.tensor([1.0, 2.8, 0.27], device=device, requires_grad=True)

    def lorenz(t, y):
        a, b, c = y[:, 0], y[:, 1], y[:, 2]
        return torch.stack([p[0] * (b - a), a * (p[1] - c) - b, a * b - p[2] * c], 1)

    def diffusion(t, y):
        return p[0] * (y.roll(1, 1) - 2 * y + y.roll(-1, 1)) - y**3

    yield "Lorenz", lorenz, [p], (1, 3), torch.float32
    yield "Lorenz", lorenz, [p], (2048, 3), torch.float32
    yield "reaction and diffusion, 2,000 points", diffusion, [p], (1, 2000), torch.float32
    net, edges = network(8, 32, 8).to(device), torch.rand(200, 200, device=device) / 200
    yield (
        "graph network, nodes as rows",
        lambda t, y: net(edges @ y),
        [*net.parameters()],
        (200, 8),
        torch.float32,
    )


def row(device: str, name, f, tensors, shape, dtype) -> list[str]:
    y0 = torch.randn(shape, dtype=dtype, device=device) / 2
    t = torch.arange(TIMES, dtype=dtype) / 256
    alpha = torch.tensor(0.8, dtype=dtype, device=device, requires_grad=True)

    def step(solver: Callable[..., torch.Tensor], **options: object) -> Callable[[], object]:
        return lambda: torch.autograd.grad(
            solver(f, t, y0, alpha, **options).square().mean(), [alpha, *tensors]
        )

    peer, ours = step(FDEint, dtype=dtype), step(fdefast.solve, method="pece")
    torch.testing.assert_close(ours(), peer(), rtol=2e-2, atol=1e-3)
    peer_time, our_time = seconds(peer, device, 0), seconds(ours, device, 0.3)
    path = "compiled" if fdefast.last_path().compiled else "called"
    return [
        name,
        f"{shape[0]:,}",
        path,
        duration(peer_time),
        duration(our_time),
        f"{peer_time / our_time:.1f}x",
    ]


def run(device: str) -> None:
    torch.manual_seed(0)
    header = ["f", "batch", "path", "FDEint", "fdefast", "ratio"]
    print_table(
        f"A training step over {TIMES} times", header, [row(device, *x) for x in cases(device)]
    )
