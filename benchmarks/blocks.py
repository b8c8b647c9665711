"""Graph and image blocks beside torchfde: forward and backward to the last state, in float32.

`python -m benchmarks blocks` runs every section, and `blocks:sparse,memory` the ones named.
`blocks:classifier=cora.npz` trains the example on a file.
"""

import itertools
import subprocess
import sys
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fdefast
from examples import graph_classifier
from fdefast import compat

from .harness import duration, print_table, race, verdict

try:
    import torchfde
except ImportError:
    torchfde = None

ORDER, STEPS = 0.7, 40
EPOCHS_TIMED = 20
METHODS = ("predictor", "corrector", "l1", "gl", "trap", "glmulti")
NODES, LINKS, FEATURES = 2708, 5278, 80  # Cora's nodes and links: 13,264 edges with the self-loops


class Block(NamedTuple):
    f: nn.Module
    y0: torch.Tensor
    h: float

    @property
    def tensors(self) -> list[torch.Tensor]:
        """What gets a gradient."""
        return [self.y0, *self.f.parameters()]


def random_edges() -> torch.Tensor:
    """(2, edges), sorted: each link both ways, and self-loops. As in Cora, a few nodes are hubs."""
    popularity = torch.arange(1.0, NODES + 1)[torch.randperm(NODES)] ** -0.5
    ends = torch.multinomial(popularity, 4 * LINKS, replacement=True).view(2, -1).sort(0).values
    links = ends[:, ends[0] != ends[1]].unique(dim=1)
    links = links[:, torch.randperm(links.shape[1])[:LINKS]]
    return torch.cat([links, links.flip(0), torch.arange(NODES).expand(2, -1)], 1).unique(dim=1)


class Diffusion(nn.Module):
    """sigmoid(a) (A y - y), where A takes a mean over the edges that end at each node."""

    def __init__(self) -> None:
        super().__init__()
        i, j = random_edges()
        self.i, self.j, self.w = nn.Buffer(i), nn.Buffer(j), nn.Buffer(1 / i.bincount()[i])
        self.a = nn.Parameter(torch.tensor(0.0))

    def forward(self, t: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        return self.a.sigmoid() * (self.spread(y) - y)


class Sparse(Diffusion):
    def __init__(self) -> None:
        super().__init__()
        with warnings.catch_warnings(action="ignore"):  # torch calls CSR a beta feature
            matrix = torch.sparse_coo_tensor(torch.stack([self.i, self.j]), self.w, (NODES, NODES))
            self.matrix = nn.Buffer(matrix.to_sparse_csr())

    def spread(self, y: torch.Tensor) -> torch.Tensor:
        return self.matrix @ y


class Scatter(Diffusion):
    def __init__(self) -> None:
        super().__init__()
        self.w = nn.Parameter(self.w)

    def spread(self, y: torch.Tensor) -> torch.Tensor:
        return torch.zeros_like(y).index_add(0, self.i, y[self.j] * self.w[:, None])


class Attention(Diffusion):
    """The weights are a softmax, over each node's edges, of products of queries and keys."""

    def __init__(self) -> None:
        super().__init__()
        self.query, self.key = nn.Linear(FEATURES, 16), nn.Linear(FEATURES, 16, bias=False)

    def spread(self, y: torch.Tensor) -> torch.Tensor:
        scores = (self.query(y)[self.i] * self.key(y)[self.j]).sum(1, keepdim=True) / 4
        scores = (scores - scores.detach().max()).exp()
        w = scores / y.new_zeros(len(y), 1).index_add(0, self.i, scores)[self.i]
        return torch.zeros_like(y).index_add(0, self.i, y[self.j] * w)


class Convolutions(nn.Sequential):
    def __init__(self) -> None:
        super().__init__()
        for _ in range(2):
            self.extend([nn.GroupNorm(8, 32), nn.ReLU(), nn.Conv2d(32, 32, 3, padding=1)])

    def forward(self, t: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        return super().forward(y)


def _block(kind: type[nn.Module], shape: tuple[int, ...], h: float, device: str) -> Block:
    torch.manual_seed(0)
    return Block(kind().to(device), torch.randn(shape).to(device).requires_grad_(), h)


def sparse(device: str = "cpu") -> Block:
    return _block(Sparse, (NODES, FEATURES), 1.0, device)


def scatter(device: str = "cpu") -> Block:
    return _block(Scatter, (NODES, FEATURES), 1.0, device)


def attention(device: str = "cpu") -> Block:
    return _block(Attention, (NODES, FEATURES), 1.0, device)


def conv(device: str = "cpu", images: int = 64) -> Block:
    return _block(Convolutions, (images, 32, 6, 6), 0.1, device)


BLOCKS = {"sparse": sparse, "scatter": scatter, "attention": attention, "conv": conv}


def with_gradients(block: Block, last: torch.Tensor) -> list[torch.Tensor]:
    return [last.detach(), *torch.autograd.grad(last.square().mean(), block.tensors)]


def by_solve(block: Block, steps: int = STEPS) -> list[torch.Tensor]:
    f, y0, h = block
    states = fdefast.solve(f, [0, steps * h], y0, ORDER, h, method="euler")
    return with_gradients(block, states[:, -1])


def by_fdeint(
    fdeint: Callable[..., torch.Tensor], method: str, block: Block, steps: int = STEPS
) -> list[torch.Tensor]:
    f, y0, h = block
    beta = torch.tensor([0.3, ORDER]) if method == "glmulti" else ORDER
    return with_gradients(block, fdeint(f, y0, beta, steps * h, h, method))


def bare_calls(block: Block, steps: int = STEPS) -> None:
    """The calls of f and their backward passes, each alone: what no solver that calls f avoids."""
    time, cotangent = block.y0.new_zeros(()), torch.ones_like(block.y0)
    for _ in range(steps):
        torch.autograd.grad(block.f(time, block.y0), block.tensors, cotangent)


def assert_agree(ours: list[torch.Tensor], peers: list[torch.Tensor]) -> None:
    """The last states, and as many gradients as the peer has. Those of ReLU jump with rounding."""
    for index, (our, peer) in enumerate(zip(ours, peers, strict=False)):
        error = float((our - peer).norm() / peer.norm())
        assert error < (1e-2 if index else 1e-4), f"result {index} differs by {error:.1e}"


def speed(name: str, device: str) -> None:
    block, rows = BLOCKS[name](device), []
    for steps in (STEPS, 4):
        works = [
            partial(by_solve, block, steps),
            partial(by_fdeint, torchfde.fdeint, "predictor", block, steps),
            partial(by_fdeint, torchfde.fdeint_adjoint, "predictor-f", block, steps),
            partial(bare_calls, block, steps),
        ]
        assert_agree(works[0](), works[1]())
        times = ours, plain, adjoint, bare = race(*works, device=device, budget=steps / 5)
        gain, overhead = min(plain, adjoint) / ours, ours / bare
        target, met = "1x torchfde", gain >= 1
        if steps == STEPS and device == "cpu" and name in ("sparse", "scatter"):
            target, met = "3x torchfde", gain >= 3
        elif steps == STEPS and device == "cpu" and name == "attention":
            target, met = "2x torchfde", gain >= 2
        elif steps == STEPS and device == "cpu" and name == "conv":
            target, met = "1x torchfde, 1.15 of bare", met and overhead <= 1.15
        path = "compiled" if fdefast.last_path().compiled else "called"
        ratios = [f"{plain / ours:.2f}x, {adjoint / ours:.2f}x", f"{overhead:.2f}"]
        rows.append([steps, path, *map(duration, times), *ratios, target, verdict(met)])
    header = ["steps", "path", "fdefast", "torchfde", "its adjoint", "bare f", "gains", "of bare"]
    print_table(f'{name}, by "euler"', [*header, "target", ""], rows)


def methods(device: str) -> None:
    """The same program with the two imports. The adjoints are held to each other."""
    rows = []
    for (name, build), method in itertools.product(BLOCKS.items(), METHODS):
        block, row, gains = build(device), [name, method], []
        for steps in (STEPS, 4):
            ours, peer = (
                partial(by_fdeint, module.fdeint, method, block, steps)
                for module in (compat, torchfde)
            )
            expected = peer()
            assert_agree(ours(), expected)
            works = [ours, peer]
            if method not in ("corrector", "glmulti"):  # for which torchfde has no adjoint
                works += [
                    partial(by_fdeint, module.fdeint_adjoint, f"{method}-f", block, steps)
                    for module in (compat, torchfde)
                ]
                assert_agree(works[2](), expected)
                assert_agree(works[2](), works[3]()[:1])
            times = race(*works, device=device, budget=steps / 20)
            own = [min(times[1::2]) / times[0], *([times[3] / times[2]] if times[2:] else [])]
            row += [duration(times[0]), *(f"{gain:.2f}x" for gain in own), *[""] * (2 - len(own))]
            gains += own
        rows.append([*row, "1x", verdict(min(gains) >= 1)])
    columns = ["fdeint", "gain", "adjoint's gain"]
    header = ["f", "method", *(f"{n} steps: {x}" for n in (STEPS, 4) for x in columns), "target"]
    print_table("fdefast.compat, beside the faster of torchfde's modes", [*header, ""], rows)


def _checkpoint_inside(block: Block) -> list[torch.Tensor]:
    f = nn.Module()
    f.inner, f.forward = block.f, partial(checkpoint, block.f, use_reentrant=False)
    return by_solve(block._replace(f=f))


# Each way to train conv, and whether it is held to the memory of the first.
WAYS = {
    "torchfde's adjoint": (lambda b: by_fdeint(torchfde.fdeint_adjoint, "predictor-f", b), False),
    "torchfde": (lambda b: by_fdeint(torchfde.fdeint, "predictor", b), False),
    "fdeint": (lambda b: by_fdeint(compat.fdeint, "predictor", b), False),
    "fdeint_adjoint": (lambda b: by_fdeint(compat.fdeint_adjoint, "predictor-f", b), True),
    "solve, a checkpoint inside f": (_checkpoint_inside, True),
}


def peak_megabytes(way: str, device: str) -> float:
    """What a training step adds to a new process, once a small one has loaded the libraries."""

    def resident(field: str) -> int:
        return 1024 * int(Path("/proc/self/status").read_text().split(field)[1].split()[0])

    torch.set_num_threads(1)
    work = WAYS[way][0]
    work(conv(device, images=2))
    block = conv(device, images=128)
    before = torch.cuda.memory_allocated() if device == "cuda" else resident("VmRSS:")
    work(block)
    peak = torch.cuda.max_memory_allocated() if device == "cuda" else resident("VmHWM:")
    return (peak - before) / 1e6


def memory(device: str) -> None:
    def measured(way: str) -> float:
        program = f"import {__name__} as blocks; print(blocks.peak_megabytes({way!r}, {device!r}))"
        return float(subprocess.check_output([sys.executable, "-c", program]))

    peaks = {way: measured(way) for way in WAYS}
    limit, rows = peaks["torchfde's adjoint"], []
    for way, peak in peaks.items():
        target = [f"{limit:.0f} MB", verdict(peak <= limit)] if WAYS[way][1] else ["", ""]
        rows.append([way, f"{peak:.0f} MB", *target])
    print_table("Peak memory of conv with 128 images", ["", "memory", "target", ""], rows)


def classifier(device: str, file: str | None = None) -> None:
    """The example, which runs on the CPU, with each import. It generates a graph if given none."""
    if device != "cpu":
        return
    torch.manual_seed(0)
    graph = graph_classifier.loaded(file) if file else graph_classifier.generated()
    works = [
        partial(graph_classifier.train, graph, EPOCHS_TIMED, solver=module.fdeint)
        for module in (compat, torchfde)
    ]
    accuracy = graph_classifier.train(graph, graph_classifier.EPOCHS).test
    ours, peer = (EPOCHS_TIMED / spent for spent in race(*works, budget=10))
    rows = [
        ["epochs a second", f"{ours:.1f}", "", ""],
        ["torchfde's", f"{peer:.1f}", "", ""],
        ["ratio", f"{ours / peer:.2f}x", "2.5x", verdict(ours / peer >= 2.5)],
        ["test accuracy", f"{accuracy:.1%}", "81%", verdict(accuracy >= 0.81)],
    ]
    print_table(
        f"The graph classifier on {file or 'a generated graph'}", ["", "", "target", ""], rows
    )


SECTIONS: dict[str, Callable[..., None]] = {name: partial(speed, name) for name in BLOCKS}
SECTIONS |= {"methods": methods, "memory": memory, "classifier": classifier}


def run(device: str, *sections: str) -> None:
    chosen = [section.split("=", 1) for section in sections or SECTIONS]
    if unknown := [name for name, *_ in chosen if name not in SECTIONS]:
        sys.exit(f"blocks has the sections {', '.join(SECTIONS)}, but not {unknown[0]}")
    if torchfde is None:
        print("\nblocks: skipped, because torchfde cannot be imported")
        return
    for name, *arguments in chosen:
        SECTIONS[name](device, *arguments)
