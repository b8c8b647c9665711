"""A gradient penalty and a Hessian-vector product, each with its solve, beside FDEint."""

import functools
import random
from collections.abc import Callable, Sequence

import torch
from FDEint import FDEint

import fdefast

from .harness import duration, print_table, race, verdict
from .training_step import WORKLOADS, Workload, model

Solver = Callable[..., torch.Tensor]
Step = Callable[[], Sequence[torch.Tensor]]
# At their full size, FDEint needs 13 GB or more for these.
_SMALLER = {"long": {"times": 2000}, "wide": {"batch": 128}}
SOLVERS: dict[str, Solver] = {
    "pece": functools.partial(fdefast.solve, method="pece"),
    "pece, native=False": functools.partial(fdefast.solve, method="pece", native=False),
    "default": fdefast.solve,
    "default, native=False": functools.partial(fdefast.solve, native=False),
}


def penalty(work: Workload, solver: Solver, device: str) -> Step:
    """The gradient, in the order and the weights, of a loss and the size of its gradient in y0."""
    net, t, y0, alpha = model(work, device)
    y0.requires_grad_()

    def step() -> Sequence[torch.Tensor]:
        loss = solver(lambda t, y: net(y), t, y0, alpha).square().mean()
        (slope,) = torch.autograd.grad(loss, y0, create_graph=True)
        return torch.autograd.grad(loss + slope.square().sum(), [alpha, *net.parameters()])

    return step


def hessian_product(work: Workload, solver: Solver, device: str) -> Step:
    """In the order and the weights."""
    net, t, y0, alpha = model(work, device)
    learnt = [alpha, *net.parameters()]
    direction = [torch.randn_like(x) for x in learnt]

    def step() -> Sequence[torch.Tensor]:
        loss = solver(lambda t, y: net(y), t, y0, alpha).square().mean()
        gradients = torch.autograd.grad(loss, learnt, create_graph=True)
        total = sum((x * v).sum() for x, v in zip(gradients, direction, strict=True))
        return torch.autograd.grad(total, learnt)

    return step


def check(task: Callable[[Workload, Solver, str], Step], work: Workload, device: str) -> None:
    """On the first steps only, as in training_step."""
    start = work._replace(times=40)
    ours, theirs = (
        torch.cat([x.flatten() for x in task(start, solver, device)()])
        for solver in (SOLVERS["pece"], FDEint)
    )
    known = theirs.isfinite()  # FDEint's second derivative in the order alone is NaN
    ours, theirs = ours[known], theirs[known]
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-3 * theirs.abs().max().item())


def random_product(
    seed: int, activation: Callable[..., torch.Tensor], dtype: torch.dtype, **options: float
) -> torch.Tensor:
    """Of the Hessian of a small random network, in y0, the order and the weights."""
    torch.manual_seed(seed)
    draw = random.Random(seed)
    width, hidden = draw.choice([1, 2, 4]), draw.choice([4, 16, 32])
    t = torch.linspace(0, draw.choice([0.5, 2, 5]), draw.choice([2, 11, 51]), dtype=torch.float64)
    values = [torch.randn(draw.choice([1, 4]), width), torch.tensor(draw.uniform(0.3, 0.99))]
    values += [torch.randn(width, hidden), torch.randn(hidden)]
    values += [torch.randn(hidden, width) / hidden**0.5]
    direction = [torch.randn_like(x).to(dtype) for x in values]
    y0, alpha, W, b, V = learnt = [x.to(dtype).requires_grad_() for x in values]
    y = fdefast.solve(lambda t, y: activation(y @ W + b) @ V - y, t, y0, alpha, **options)
    gradients = torch.autograd.grad(y.sin().sum(), learnt, create_graph=True)
    return torch.cat([x.flatten() for x in torch.autograd.grad(gradients, learnt, direction)])


def error_table() -> None:
    rows, seeds = [], range(40)
    for activation in (torch.tanh, torch.relu):
        exact = [random_product(seed, activation, torch.float64, rtol=1e-11) for seed in seeds]
        for dtype in (torch.float32, torch.float64):
            errors = [
                (random_product(seed, activation, dtype) - x).abs().max() / x.abs().max()
                for seed, x in zip(seeds, exact, strict=True)
            ]
            figures = [f"{torch.stack(errors).quantile(q):.0e}" for q in (0.5, 0.9, 1)]
            rows.append([f"{activation.__name__}, {dtype}", *figures])
    header = ["network", "median", "nine in ten", "worst"]
    print_table("The default method's error, over the largest entry", header, rows)


def speed_tables(device: str) -> None:
    for title, task in (("A gradient penalty", penalty), ("A Hessian's product", hessian_product)):
        rows = []
        for name, work in WORKLOADS.items():
            if work.cpu_target is None:
                continue
            work = work._replace(**_SMALLER.get(name, {}))
            check(task, work, device)
            steps = [task(work, solver, device) for solver in (FDEint, *SOLVERS.values())]
            peer, *ours = race(*steps, device=device)
            cells = [f"{duration(time)}, {peer / time:.1f}x" for time in ours]
            rows.append([name, duration(peer), *cells, f"1x {verdict(max(ours) <= peer)}"])
        print_table(title, ["workload", "FDEint", *SOLVERS, "target"], rows)


def run(device: str, *sections: str) -> None:
    if not sections or "speed" in sections:
        speed_tables(device)
    if not sections or "errors" in sections:
        error_table()
