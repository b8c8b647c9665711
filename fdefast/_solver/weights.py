"""The weights of "euler" and "pece" in closed form, for a solve of a few steps."""

import functools

import numpy as np
import torch

from .._kernels.scheme import Steps, first_weight
from .._kernels.tableau import Convolution, Tableau
from .growth import Growth


def even_tableau(
    steps: Steps, alpha: torch.Tensor, kept: np.ndarray | None, is_judged: bool
) -> Tableau:
    """For one order. A training loop with a fixed one gets the same table again."""
    points = None if kept is None else tuple(kept.tolist())
    if alpha.requires_grad and torch.is_grad_enabled():
        return _even_tableau(steps, alpha, points, is_judged)
    return _remembered(steps, alpha.item(), points, is_judged)


@functools.lru_cache(maxsize=16)
@torch.inference_mode(False)
def _remembered(
    steps: Steps, alpha: float, kept: tuple[int, ...] | None, is_judged: bool
) -> Tableau:
    return _even_tableau(
        steps, torch.tensor(alpha, dtype=torch.float64, device="cpu"), kept, is_judged
    )


def _even_tableau(
    steps: Steps, alpha: torch.Tensor, kept: tuple[int, ...] | None, is_judged: bool
) -> Tableau:
    weights = product_rules(steps, alpha.to("cpu", torch.float64))
    points = None if kept is None else np.array(kept)
    return Tableau.of_convolution(steps, weights, points, is_judged * len(Growth._fields))


def product_rules(steps: Steps, alpha: torch.Tensor) -> Convolution:
    """The product rectangle rule and, with two stages, the product trapezoid rule after it."""
    lag = torch.arange(steps.count + 1, dtype=alpha.dtype, device=alpha.device)
    scale = first_weight(alpha, steps.h)
    # (k + 1)^a - k^a, without a difference of nearly equal powers
    boxes = torch.cat([lag[1:2], lag[1:] ** alpha * torch.expm1(alpha * torch.log1p(1 / lag[1:]))])
    ones = lag.new_ones(steps.count, steps.stages)
    if steps.stages == 1:
        return Convolution(scale * boxes[None, :-1], ones, 0 * ones, lag[:1])
    # (k + 1)^(a + 1) - k^(a + 1), over a + 1: the mean of t^a from k to k + 1
    powers = torch.cat([lag[:1], lag[1:] ** alpha])
    means = (powers + (lag + 1) * boxes) / (alpha + 1)
    lags = torch.stack([boxes[:-1], means.diff()])
    first = torch.stack([0 * lag[1:], powers[1:] - means[1:]], 1)
    return Convolution(scale * lags, ones, scale * first, scale * means[0] * lag[:2])
