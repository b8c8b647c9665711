"""The step-by-step history sum alone, beside a matrix-vector product over the stored history."""

import torch

from fdefast._kernels.scheme import Modes, Steps
from fdefast._kernels.stepper import Stepper

from .harness import duration, print_table, seconds, verdict

BLOCK = 16  # as in history_tables.h


def bytes_per_step(modes: int, item: int) -> float:
    """What a step of "euler" must read and write for one column, if nothing stays in a cache."""
    sample_in_and_out = 3 * item  # f, the next point, the stored state
    scheme = (6 + 4) * item  # its rows, read and written
    block = ((BLOCK - 1) / 2 + 2) * item  # the latest samples, and what older ones add
    folding = (2 * modes * 8 + 2 * BLOCK * item) / BLOCK
    return sample_in_and_out + scheme + block + folding


def measure(device: str, dtype: torch.dtype, columns: int, steps: int) -> list[str]:
    x = torch.randn(1, columns, dtype=dtype, device=device)
    alpha = torch.tensor(0.8, device=device)
    scheme = Modes(Steps(0.0, 0.01, steps, 1), alpha)
    modes = len(scheme.arguments(x)["rates"]) // 2

    def ours() -> None:
        stepper = Stepper(scheme, x, None)
        for _ in range(steps):
            stepper.advance(x)

    history, weights = x.new_empty(steps, columns), x.new_ones(steps)

    def plain() -> None:
        for n in range(steps):
            history[n] = x[0]
            torch.addmv(x[0], history[: n + 1].T, weights[steps - n - 1 :])

    our_time, plain_time = (seconds(work, device, 0.3) for work in (ours, plain))
    target = torch.empty_like(history)
    copy = 2 * history.nbytes / seconds(lambda: target.copy_(history), device, 0.1)
    share = bytes_per_step(modes, x.itemsize) * columns * steps / our_time / copy
    is_large = device == "cuda" and columns >= 1 << 20
    return [
        *(f"{steps} x {columns:,}, {str(dtype)[6:]}", duration(plain_time), duration(our_time)),
        *(f"{plain_time / our_time:.1f}x", f"1x {verdict(our_time <= plain_time)}"),
        *(
            (f"{share:.2f} of {copy / 1e9:,.0f} GB/s", f"0.5 {verdict(share >= 0.5)}")
            if is_large
            else ("", "")
        ),
    ]


def run(device: str) -> None:
    large = 1 << 22 if device == "cuda" else 1 << 16
    sizes = [(torch.float32, 256, 512), (torch.float32, large, 256), (torch.float64, large, 256)]
    header = ["steps x columns", "torch", "fdefast", "ratio", "target", "bandwidth", "target"]
    print_table("Step-by-step history sum", header, [measure(device, *size) for size in sizes])
