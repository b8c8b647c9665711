"""Turns the alarms of an explicit scheme into an error, where they are true."""

import math

import torch

from .._kernels.scheme import Steps
from .errors import SolverError
from .problem import Problem, can_read, plain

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
    if plain(alarms).ndim > 1:  # under vmap, f cannot be probed at a step of our choosing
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
            _probe(problem, steps, inputs, states[:, : step + 1], alarms.view(3, *problem.y0.shape))


def not_finite(problem: Problem, steps: Steps, states: torch.Tensor) -> Exception:
    for name, value in (("y0", problem.y0), ("dy0", problem.dy0)):
        if value is not None and not value.isfinite().all():
            return ValueError(f"{name} must be finite")
    finite = states.isfinite().flatten(2).all(2).all(0)
    time = steps.time(int(finite.sum()) - 1)
    return SolverError(
        f"the solution is not finite after t = {time:.6g}. Either the step h = {steps.h:.3g} is too "
        f"long for a stiff problem, or the true solution blows up, or f gives NaN there. {_REMEDY}; "
        "if the time stays the same, the cause is in f.",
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
    _, jump, peaks = alarms
    scale = torch.maximum(peaks, jump.abs()).clamp(min=torch.finfo(y.dtype).tiny)

    def f(point: torch.Tensor) -> torch.Tensor:
        u = None if inputs is None else inputs[:, step]
        # The same random numbers in every call, and none used up.
        with torch.random.fork_rng([y.device] if y.is_cuda else []), torch.enable_grad():
            value = problem.f(*problem.arguments(steps.time(step), point.clone(), u))
        return problem.checked(value).detach()

    def size(v: torch.Tensor) -> torch.Tensor:
        return (v / scale).abs().amax(tuple(range(1, v.ndim)), keepdim=True)

    centre, disturbance, gains = f(y), jump, []
    for _ in range(4):
        response = weight * (f(y + disturbance) - centre)
        gains.append(size(response) / size(disturbance))
        agrees = (response * jump / scale / scale).sum(tuple(range(1, y.ndim)), keepdim=True) >= 0
        scaled = torch.where(agrees, response, -response) / gains[-1]
        disturbance = scaled.nan_to_num(0, 0, 0)
    gain = (gains[-1] * gains[-2]).sqrt().nan_to_num(0).flatten()  # a pair cancels mixed units
    if not (gain > 0.4).any():
        return
    # Oscillating modes leave the region sooner; then the growth itself is the evidence.
    earlier = states[:, : max(step - 16, 0) + 1].abs().amax(1).flatten(1).amax(1)
    exploded = (peaks.flatten(1).amax(1) > 30 * earlier) & (earlier > 0)
    unstable = (gain > 0.9) | ((gain > 0.4) & exploded)
    if unstable.any():
        time = steps.time(step)
        safe = steps.h * (0.3 / gain[unstable].max().item()) ** (1 / alpha.min().item())
        raise SolverError(
            f"the explicit method is unstable by t = {time:.6g}: the problem is too stiff for the "
            f"step h = {steps.h:.3g}. {_REMEDY}, about {safe:.2g}.",
            time,
        )
