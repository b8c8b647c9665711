"""Turns the alarms of an explicit scheme into an error, where they are true."""

import math

import torch

from .._arguments import can_branch_on, can_read, plain
from .._kernels.scheme import Steps
from .errors import SolverError
from .problem import Problem

_REMEDY = "Pass a smaller h"


def first_weight(alpha: torch.Tensor, h: float) -> torch.Tensor:
    """h^a / Gamma(a + 1): the weight of the latest value of f in the predictor."""
    return torch.exp(alpha * math.log(h) - torch.lgamma(alpha + 1))


def check_states(
    problem: Problem,
    steps: Steps,
    inputs: torch.Tensor | None,
    states: torch.Tensor,
    alarms: torch.Tensor,
) -> None:
    if not can_read(alarms):
        return
    if not can_branch_on(alarms):  # under vmap, f cannot be probed at a step of our choosing
        if not plain(alarms).isfinite().all():
            raise SolverError(f"the solution is not finite by the last time. {_REMEDY}.")
        return
    count = problem.y0.numel()
    latest = alarms.tolist()[0] if count == 1 else alarms[:count].max().item()
    if math.isnan(latest):
        raise not_finite(problem, steps, states)
    if latest:
        step = min(int(latest), steps.count)
        with torch.no_grad():
            _probe(problem, steps, inputs, states[:, : step + 1], alarms.view(4, *problem.y0.shape))


def not_finite(problem: Problem, steps: Steps, states: torch.Tensor) -> Exception:
    for name, value in (("y0", problem.y0), ("dy0", problem.dy0)):
        if value is not None and not value.isfinite().all():
            return ValueError(f"{name} must be finite")
    finite = states.isfinite().flatten(2).all(2).all(0)
    time = steps.time(int(finite.sum()) - 1)
    return SolverError(
        f"the solution is not finite after t = {time:.6g}. Either the step h = {steps.h:.3g} is "
        "too long for a stiff problem, or the true solution blows up, or f gives NaN there. "
        f"{_REMEDY}; if the time stays the same, the cause is in f.",
        time,
    )


def _probe(
    problem: Problem,
    steps: Steps,
    inputs: torch.Tensor | None,
    states: torch.Tensor,
    alarms: torch.Tensor,
) -> None:
    """Raises if, at the last of `states`, the scheme feeds a disturbance back as a larger one.

    This is a power iteration on secants of f at one time, so rough forcing does not show in it.
    """
    step, y, alpha = states.shape[1] - 1, states[:, -1], problem.alpha
    # At a gain of 1, a mode D^a y = -k y is on the edge of the scheme's stability region.
    share = 1 / (alpha + 1) if steps.stages == 2 else (1 - alpha / 2).clamp(min=0.5)
    weight = (first_weight(alpha, steps.h) * share).to(y)
    _, jump, peaks, rough_steps = alarms
    axes = tuple(range(1, y.ndim))
    scale = torch.maximum(peaks, jump.abs()).clamp(min=torch.finfo(y.dtype).tiny)

    def f(point: torch.Tensor) -> torch.Tensor:
        u = None if inputs is None else inputs[:, step]
        # The same random numbers in every call, and none used up.
        with torch.random.fork_rng([y.device] if y.is_cuda else []), torch.enable_grad():
            value = problem.f(*problem.arguments(steps.time(step), point.clone(), u))
        return problem.checked(value).detach()

    def size(v: torch.Tensor) -> torch.Tensor:
        return (v / scale).abs().amax(axes, keepdim=True)

    def gain_along(direction: torch.Tensor) -> torch.Tensor:
        """Over two rounds, which cancels the mixed units of an oscillator."""
        response = weight * (f(y + direction) - centre)
        first = size(response) / size(direction)
        agrees = (response * direction / scale / scale).sum(axes, keepdim=True) >= 0
        again = (torch.where(agrees, response, -response) / first).nan_to_num(0, 0, 0)
        second = size(weight * (f(y + again) - centre)) / size(again)
        return (first * second).sqrt().nan_to_num(0).flatten()

    centre = f(y)
    gain = torch.maximum(gain_along(jump), gain_along(-jump))
    if not (gain > 0.4).any():
        return
    # Where the gain holds up for a larger disturbance, errors grow without bound. Oscillating modes
    # leave the stability region at a lower gain, so for them the growth itself is the evidence.
    lasting_gain = torch.minimum(gain, gain_along(8 * jump))
    largest, earlier = peaks.amax(axes), states[:, : max(step - 16, 0) + 1].abs().flatten(1).amax(1)
    exploded = (largest > 30 * earlier) & (earlier > 0)
    # Otherwise f saturates or jumps. That counts if it keeps the solution swinging widely.
    persists = (rough_steps.amax(axes) > 7) | (step < steps.count)
    swings = persists & (jump.abs().amax(axes) > 0.1 * largest)
    unstable = (lasting_gain > 0.9) | ((lasting_gain > 0.4) & exploded) | ((gain > 0.9) & swings)
    if unstable.any():
        time = steps.time(step)
        safe = steps.h * (0.3 / gain[unstable].max().item()) ** (1 / alpha.min().item())
        raise SolverError(
            f"the explicit method is unstable by t = {time:.6g}: the problem is too stiff for the "
            f"step h = {steps.h:.3g}. {_REMEDY}, about {safe:.2g}.",
            time,
        )
