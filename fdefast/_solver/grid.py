"""The even grid of a fixed-step method, and the way between it and the user's times."""

import functools
import math
import os

import numpy as np
import torch

from .._kernels.native import keep_if_captured
from .._kernels.scheme import Steps
from .._torch_internals import is_transformed
from . import tuning
from .interpolation import Interpolation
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
        gaps = np.diff(times)
        h, source = float(gaps[gaps > 0].min()), "the smallest spacing of t"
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


def onto_grid(problem: Problem, steps: Steps, share: float = 0.0) -> Times:
    """The times from the start. Those within their rounding, or that share of a step, of a point
    of the grid are moved onto it."""
    offsets, end = problem.times - steps.t0, steps.t0 + steps.h * steps.count
    rounding = min(4 * problem.time_eps * max(abs(steps.t0), abs(end)), steps.h / 4)
    points = steps.h * np.rint(offsets / steps.h)
    is_near = abs(offsets - points) <= max(rounding, share * steps.h)
    return np.where(is_near, points, offsets)


def times_are_grid(problem: Problem, steps: Steps) -> bool:
    """Whether interpolating would change nothing that the state's dtype can show."""
    eps = problem.time_eps if problem.y0.dtype is torch.float32 else math.ulp(1.0)
    return _is_grid(problem, steps, eps)


def kept_points(problem: Problem, steps: Steps) -> np.ndarray | None:
    """The points of the grid round the output times; None if all may as well be kept."""
    if problem.y0.numel() < tuning.LARGE_STATE or problem.times.size > steps.count:
        return None
    places = ((problem.times - steps.t0) / steps.h).ravel().clip(max=steps.count)
    return np.unique([0, *np.floor(places), *np.ceil(places), steps.count]).astype(np.int64)


def _moved(
    problem: Problem,
    steps: Steps,
    values: torch.Tensor,
    onto_grid: bool,
    kept: np.ndarray | None = None,
) -> torch.Tensor:
    times = problem.times
    if kept is None:
        if times_are_grid(problem, steps):
            return values
    elif _are_points(problem, steps, kept):
        return values
    # Remembering spares a training loop the search, and a CUDA graph the copy to the device.
    is_large = times.size + onto_grid * len(times) * steps.count > 200_000
    make = _interpolation if is_large or is_transformed() else _remembered_interpolation
    points = None if kept is None else kept.tobytes()
    interpolation = make(
        times.tobytes(), len(times), steps, points, onto_grid, values.dtype, values.device
    )
    keep_if_captured(values, interpolation)
    return interpolation.of(values)


def _are_points(problem: Problem, steps: Steps, points: np.ndarray) -> bool:
    times, own = problem.times, steps.t0 + steps.h * points
    return times.shape == (1, len(own)) and bool((abs(times - own) <= np.spacing(abs(own))).all())


@torch.inference_mode(False)  # a later solve may need to save these for backward
def _interpolation(
    times: bytes,
    rows: int,
    steps: Steps,
    points: bytes | None,
    onto_grid: bool,
    dtype: torch.dtype,
    device: torch.device,
) -> Interpolation:
    # Measured from the start, times lose no digits to it.
    own = torch.from_numpy(np.frombuffer(times).reshape(rows, -1) - steps.t0)
    indices = np.arange(steps.count + 1) if points is None else np.frombuffer(points, np.int64)
    grid = torch.from_numpy(steps.h * indices[None])
    known, wanted = (own, grid) if onto_grid else (grid, own)
    return Interpolation.between(known, wanted, dtype, device)


_remembered_interpolation = functools.lru_cache(maxsize=8)(_interpolation)


def inputs_on_grid(problem: Problem, samples: torch.Tensor, steps: Steps) -> torch.Tensor:
    return _moved(problem, steps, samples, onto_grid=True).contiguous()


def states_at_times(
    problem: Problem, states: torch.Tensor, steps: Steps, kept: np.ndarray | None = None
) -> torch.Tensor:
    return _moved(problem, steps, states, False, kept)
