"""The even grid of a fixed-step method, and the way between it and the user's times."""

import functools
import math
import os

import numpy as np
import torch

from .._kernels.scheme import Steps
from .problem import Problem, Times

MOST_STEPS = 50_000_000


def make_steps(problem: Problem, h: float | None, stages: int) -> Steps:
    """Steps of `h`, or of the smallest spacing, that reach the last time."""
    times, eps = problem.times, problem.time_eps
    t0, end = times.item(0), max(times[:, -1].tolist())
    span, rounding = end - t0, 2 * eps * max(abs(t0), abs(end))
    source = "h"
    if h is None:
        even = Steps(t0, span / (times.shape[1] - 1), times.shape[1] - 1, stages)
        if _is_grid(problem, even, eps):
            return check_size(problem, even, "the spacing of t")
        h, source = float(np.diff(times).min()), "the smallest spacing of t"
    ratio = min(span / h, 1e300)
    # Rounding in t or h must neither add a step nor drop one.
    count = max(1, round(ratio))
    if abs(ratio - count) <= 32 * min(eps, 2e-7) * ratio + min(rounding / h, 0.05):
        return check_size(problem, Steps(t0, span / count, count, stages), source)
    return check_size(problem, Steps(t0, h, math.ceil(ratio) or 1, stages), source)


@functools.cache
def memory_of(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def check_size(problem: Problem, steps: Steps, source: str) -> Steps:
    y0 = problem.y0
    # With a gradient: the states, the guesses, the states' gradient and the loss's own copy.
    needed = (
        float(steps.count + 1) * y0.numel() * y0.itemsize * (4 if torch.is_grad_enabled() else 1)
    )
    if steps.count > MOST_STEPS:
        excess = f"the limit is {MOST_STEPS:,}"
    elif needed > memory_of(y0.device):
        excess = f"they need {needed / 1e9:,.0f} GB, more than {y0.device} has"
    else:
        return steps
    raise ValueError(
        f"{source}, {steps.h:.3g}, makes {steps.count:.3g} steps, and {excess}: pass a larger h"
    )


def _is_grid(problem: Problem, steps: Steps, eps: float) -> bool:
    """Whether the times are the grid's points, but for their rounding."""
    times, end = problem.times, steps.time(steps.count)
    tolerance = min(4 * eps * max(abs(steps.t0), abs(end)), steps.h / 4)
    distance = max(problem.unevenness, abs(times.item(-1) - end))
    return times.shape[1] == steps.count + 1 and distance <= tolerance


def grid_times(steps: Steps) -> Times:
    return steps.t0 + steps.h * np.arange(steps.count + 1)


def times_are_grid(problem: Problem, steps: Steps) -> bool:
    """Whether interpolating would change nothing that the state's dtype can show."""
    eps = problem.time_eps if problem.y0.dtype is torch.float32 else math.ulp(1.0)
    return _is_grid(problem, steps, eps)


def interpolate(values: torch.Tensor, known: torch.Tensor, wanted: torch.Tensor) -> torch.Tensor:
    """(rows, known, ...) values at the times `wanted`, linearly, and constant beyond the ends.

    Both sets of times have one row, or one for each row of the result.
    """
    rows = max(len(known), len(wanted))
    wanted = wanted.expand(rows, -1).contiguous()
    after = torch.searchsorted(known[0] if len(known) == 1 else known, wanted, right=True)
    after = after.clamp(1, known.shape[1] - 1)
    start, end = (known.expand(rows, -1).gather(1, index) for index in (after - 1, after))
    share = ((wanted - start) / (end - start)).clamp(0, 1).to(values)
    after = after.to(values.device)
    if rows == 1:
        low, high = (values.index_select(1, index[0]) for index in (after - 1, after))
    else:
        row = torch.arange(len(values), device=values.device)[:, None]
        low, high = values[row, after - 1], values[row, after]
    return torch.lerp(low, high, share.reshape(*share.shape, *[1] * (values.ndim - 2)))


def _offsets(problem: Problem, steps: Steps) -> tuple[torch.Tensor, torch.Tensor]:
    """The user's times and the grid's, from the start, where no digits are lost to it."""
    grid = steps.h * np.arange(steps.count + 1.0)
    return torch.from_numpy(problem.times - steps.t0), torch.from_numpy(grid[None])


def inputs_on_grid(problem: Problem, samples: torch.Tensor, steps: Steps) -> torch.Tensor:
    if times_are_grid(problem, steps):
        return samples.contiguous()
    return interpolate(samples, *_offsets(problem, steps)).contiguous()


def states_at_times(problem: Problem, states: torch.Tensor, steps: Steps) -> torch.Tensor:
    if times_are_grid(problem, steps):
        return states
    times, grid = _offsets(problem, steps)
    return interpolate(states, grid, times)
