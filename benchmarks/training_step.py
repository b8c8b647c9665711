"""One training step, forward and backward, beside FDEint on the same scheme and step."""

import functools
import operator
import subprocess
import sys
from collections.abc import Callable
from typing import NamedTuple

import torch
from FDEint import FDEint
from torch import nn

import fdefast

from .harness import duration, print_table, race, verdict

solve = functools.partial(fdefast.solve, method="pece")


class Workload(NamedTuple):
    widths: tuple[int, ...]
    activations: tuple[type[nn.Module], ...]
    times: int
    batch: int
    cpu_target: int | None
    gpu_target: int


WORKLOADS = {
    "tiny": Workload((1, 10, 1), (nn.ReLU,), 500, 1, 400, 50),
    "deep": Workload((1, 128, 128, 1), (nn.ELU, nn.Tanh), 300, 1, 100, 50),
    "fine": Workload((1, 64, 64, 1), (nn.ReLU, nn.ReLU), 1500, 1, 300, 50),
    "long": Workload((3, 32, 3), (nn.Tanh,), 8000, 1, 300, 50),
    "batch": Workload((4, 64, 64, 4), (nn.Tanh, nn.Tanh), 500, 64, 20, 50),
    "wide": Workload((64, 64, 64), (nn.Tanh,), 100, 1024, 25, 10),
    "batch 4096": Workload((4, 64, 64, 4), (nn.Tanh, nn.Tanh), 500, 4096, None, 10),
}


def model(
    work: Workload, device: str
) -> tuple[nn.Module, torch.Tensor, torch.Tensor, torch.Tensor]:
    """The network, t, y0 and a learnt order."""
    torch.manual_seed(0)
    layers = [nn.Linear(*work.widths[:2])]
    for activation, *shape in zip(work.activations, work.widths[1:], work.widths[2:], strict=False):
        layers += [activation(), nn.Linear(*shape)]
    net = nn.Sequential(*layers).to(device)
    y0 = torch.randn(work.batch, work.widths[0]).to(device)
    t = (torch.arange(work.times) / 256).to(device)
    return net, t, y0, torch.tensor(0.8, device=device, requires_grad=True)


def training_step(
    work: Workload, solver: Callable[..., torch.Tensor], device: str, **options: object
) -> Callable[[], tuple[torch.Tensor, ...]]:
    """A function that takes the step, and returns the loss and the order's gradient."""
    net, t, y0, alpha = model(work, device)
    learnt = [alpha, *net.parameters()]

    def step() -> tuple[torch.Tensor, ...]:
        for tensor in learnt:
            tensor.grad = None
        loss = solver(lambda t, y: net(y), t, y0, alpha, **options).square().mean()
        loss.backward()
        return loss.detach(), alpha.grad

    return step


def extra_megabytes(name: str, solver: str, scale: float = 1) -> float:
    """The growth of a new process's peak memory over one step."""
    command = [sys.executable, "-m", __spec__.name, name, solver, str(scale)]
    return float(subprocess.run(command, capture_output=True, check=True, text=True).stdout)


def _print_extra_megabytes(name: str, solver: str, scale: str) -> None:
    work, call = WORKLOADS[name], FDEint if solver == "FDEint" else solve
    training_step(work._replace(times=3, batch=1), call, "cpu")()
    with open("/proc/self/clear_refs", "w") as reset:  # a child inherits its parent's peak
        reset.write("5")
    before = _peak_megabytes()
    training_step(work._replace(times=round(work.times * float(scale))), call, "cpu")()
    print(_peak_megabytes() - before)


def _peak_megabytes() -> float:
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) / 1024


def check(work: Workload, device: str) -> None:
    """On the first steps only: over many, FDEint's float32 weights lose their digits."""
    start = work._replace(times=40)
    ours, theirs = (training_step(start, solver, device)() for solver in (solve, FDEint))
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-6)


def speed_table(device: str) -> None:
    rows = []
    for name, work in WORKLOADS.items():
        target = work.cpu_target if device == "cpu" else work.gpu_target
        if target is None:
            continue
        ours = training_step(work, solve, device)
        called = training_step(work, solve, device, native=False)
        peer = training_step(work, FDEint, device)
        check(work, device)
        torch.testing.assert_close(ours(), called(), rtol=1e-3, atol=0)
        peer_time, our_time, called_time = race(peer, ours, called, device=device)
        ratio, called_ratio = peer_time / our_time, peer_time / called_time
        rows.append(
            [
                *(name, duration(peer_time), duration(our_time)),
                *(f"{ratio:,.0f}x", f"{target}x {verdict(ratio >= target)}"),
                *(
                    duration(called_time),
                    f"{called_ratio:.1f}x",
                    f"2x {verdict(called_ratio >= 2)}",
                ),
            ]
        )
    header = ["workload", "FDEint", "fdefast", "ratio", "target", "native=False", "ratio", "target"]
    print_table("One training step", header, rows)


def cpu_table() -> None:
    def step(name: str, threads: int = 1, **options: object) -> Callable[[], object]:
        work = training_step(WORKLOADS[name], solve, "cpu", **options)
        return lambda: (torch.set_num_threads(threads), work())

    share = operator.truediv(*race(step("wide", method="euler"), step("wide")))
    rows = [["wide: euler / pece", f"{share:.2f}", f"0.6 {verdict(share <= 0.6)}"]]
    for name in ("batch", "wide"):
        gain = operator.truediv(*race(step(name), step(name, 2)))
        rows.append([f"{name}: two threads", f"{gain:.2f}x", f"1.6x {verdict(gain >= 1.6)}"])
    for name in ("long", "wide") if sys.platform == "linux" else ():
        ours, peer = extra_megabytes(name, "fdefast"), extra_megabytes(name, "FDEint")
        figure = f"{ours:,.1f} MB against {peer:,.0f} MB"
        rows.append([f"{name}: extra memory", figure, f"1/8 {verdict(ours <= peer / 8)}"])
        growth = extra_megabytes(name, "fdefast", 10)
        rows.append([f"{name}: with ten times the steps", f"{growth:,.1f} MB", "linear"])
    print_table("Methods, threads and memory", ["", "measured", "target"], rows)


def run(device: str) -> None:
    speed_table(device)
    if device == "cpu":
        cpu_table()


if __name__ == "__main__":  # the new process of extra_megabytes
    torch.set_num_threads(1)
    _print_extra_megabytes(*sys.argv[1:])
