"""The default call on large states, beside the cheapest "pece" that is as accurate.

Forward and backward to the last state, in float32. Errors are measured as the contract measures
them, against the default call at a tolerance ten times tighter.
"""

import itertools
from collections.abc import Callable
from functools import partial

import torch
from FDEint import FDEint
from torch import nn

import fdefast

from . import blocks
from .blocks import ORDER, STEPS, Block, with_gradients
from .harness import duration, print_table, race, verdict
from .training_step import WORKLOADS, training_step

RTOL, SYSTEMS = 1e-4, 30_000
MOST_STEPS = 640  # of "pece"; with more, conv's graphs would take over 10 GB


class Network(nn.Sequential):
    def forward(self, t: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        return super().forward(y)


class PredatorAndPrey(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.rates = nn.Parameter(torch.tensor([-1.0, 1.0]))

    def forward(self, t: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        return self.rates * y * (y.flip(1) - 1)


def _tiny(make: Callable[[], nn.Module], start: Callable[..., torch.Tensor], device: str) -> Block:
    torch.manual_seed(0)
    return Block(make().to(device), start(SYSTEMS, 2).to(device).requires_grad_(), 5 / STEPS)


def _network(activation: type[nn.Module]) -> nn.Module:
    return Network(nn.Linear(2, 16), activation(), nn.Linear(16, 2))


BLOCKS = {
    **{name: blocks.BLOCKS[name] for name in ("sparse", "scatter", "conv")},
    "tiny predators": partial(_tiny, PredatorAndPrey, lambda *shape: 0.5 + torch.rand(shape)),
    "tiny tanh": partial(_tiny, partial(_network, nn.Tanh), torch.randn),
    "tiny ReLU": partial(_tiny, partial(_network, nn.ReLU), torch.randn),
}


def solved(block: Block, **options: float) -> list[torch.Tensor]:
    f, y0, h = block
    return with_gradients(block, fdefast.solve(f, [0, STEPS * h], y0, ORDER, **options)[:, -1])


def error_measure(block: Block) -> Callable[[list[torch.Tensor]], float]:
    """The worst error of any number or gradient, over what the contract allows."""
    f, y0, h = block
    with torch.no_grad():
        path = fdefast.solve(f, torch.arange(STEPS + 1) * h, y0, ORDER, h / 4)
    peak, (last, *gradients) = path.abs().amax(1), solved(block, rtol=RTOL / 10)

    def error(results: list[torch.Tensor]) -> float:
        pairs = zip(results[1:], gradients, strict=True)
        errors = [(x - y).abs().max() / y.abs().max() / 10 for x, y in pairs]
        return float(max(((results[0] - last).abs() / peak).max(), *errors)) / RTOL

    return error


def beside_pece(name: str, device: str) -> list[object]:
    block = BLOCKS[name](device)
    error = error_measure(block)
    ours, path = error(solved(block)), fdefast.last_path()
    for steps in (round(STEPS * 2 ** (k / 2)) for k in itertools.count()):
        pece = partial(solved, block, h=STEPS * block.h / steps)
        if (theirs := error(pece())) <= 1 or steps >= MOST_STEPS:
            break
    our_time, pece_time = race(partial(solved, block), pece, device=device)
    ratio = our_time / pece_time
    return [
        *(name, path.evaluations, f"{ours:.2g}", duration(our_time)),
        *(2 * steps, f"{theirs:.2g}", duration(pece_time)),
        *(
            f"{'' if theirs <= 1 else 'under '}{ratio:.2f}",
            f"3 {verdict(ratio <= 3 and ours <= 1)}",
        ),
    ]


def beside_fdeint(name: str, device: str) -> list[object]:
    steps = [training_step(WORKLOADS[name], call, device) for call in (fdefast.solve, FDEint)]
    (loss, _), (peer, _) = (step() for step in steps)
    assert abs(loss / peer - 1) < 1e-3
    ours, theirs = race(*steps, device=device)
    target = f"20x {verdict(theirs >= 20 * ours)}" if device == "cuda" else ""
    return [name, duration(ours), duration(theirs), f"{theirs / ours:.0f}x", target]


def run(device: str, *names: str) -> None:
    header = ["", "evaluations", "error", "default", "evaluations", "error", '"pece"', "ratio"]
    rows = [beside_pece(name, device) for name in names or BLOCKS]
    print_table("The default call; errors are over what is allowed", [*header, "target"], rows)
    rows = [beside_fdeint(name, device) for name in ("batch", "wide")]
    print_table(
        "The default call beside FDEint", ["", "fdefast", "FDEint", "ratio", "target"], rows
    )
