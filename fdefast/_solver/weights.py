"""The weights of "euler" and "pece" in closed form, for a solve of a few steps."""

import functools

import numpy as np
import torch

from .._kernels.scheme import Steps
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
    weights = product_rules(steps, alpha.to("cpu", torch.float64), steps.h)
    points = None if kept is None else np.array(kept)
    return Tableau.of_convolution(steps, weights, points, is_judged * len(Growth._fields))


def product_rules(steps: Steps, alpha: torch.Tensor, h: torch.Tensor | float) -> Convolution:
    """The product rectangle rule, and then the product trapezoid rule in each further stage."""
    k, corrections = torch.arange(steps.count, dtype=torch.float64, device="cpu"), steps.stages - 1
    scale = h**alpha / torch.lgamma(alpha + 1).exp()
    newest, rises = scale / (alpha + 1), increments(alpha + 1, len(k) + 1)
    first = newest * ((alpha + 1) * (k + 1) ** alpha - rises[1:])
    rectangle, trapezoid = scale * increments(alpha, len(k)), newest * rises.diff()
    return Convolution(
        lags=torch.stack([rectangle, *[trapezoid] * corrections]),
        start=k.new_ones(len(k), steps.stages),
        first=torch.stack([torch.zeros_like(k), *[first] * corrections], 1),
        newest=torch.stack([torch.zeros_like(newest), *[newest] * corrections]),
    )


def increments(power: torch.Tensor, count: int) -> torch.Tensor:
    """(k + 1)^power - k^power for k below `count`, without cancellation. 0^power is always 0."""
    k = torch.arange(1, count, dtype=torch.float64, device="cpu")
    return torch.cat([k.new_ones(1), k**power * torch.expm1(power * torch.log1p(1 / k))])
