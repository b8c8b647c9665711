"""A gradient penalty and a Hessian-vector product, each with its solve, beside FDEint."""

import functools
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


def run(device: str) -> None:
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
