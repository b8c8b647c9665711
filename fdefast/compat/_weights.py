"""torchfde's methods as convolutions of the values of f, which is what the solver sums.

"predictor" and "corrector" are the Adams methods of Diethelm, Ford and Freed (2004), and have that
form already. The others remember the states:

    c_0 y_(m+1) + c_1 y_m + ... + c_m y_1 + s_m y_0 = F_m.

With power series C, S and F, the states y_1, y_2, ... are the coefficients of (F - y_0 S) / C.
A short memory of M steps drops the terms that are more than M steps before y_(m+1).
"""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from .._kernels.scheme import Steps
from .._kernels.tableau import Convolution
from .._kernels.tracking import is_tracked
from .._solver.weights import increments, product_rules

ADAMS = ("predictor", "corrector")
METHODS = (*ADAMS, "l1", "gl", "trap", "glmulti")
_MOST_REMEMBERED_STEPS = 100_000  # which bounds the cache's memory


class Method(NamedTuple):
    """The tensors are float64, on the CPU. All but "glmulti" have one term."""

    name: str
    memory: int  # in steps, and at most their count
    h: Tensor
    orders: Tensor  # (terms,)
    coefficients: Tensor  # (terms,)


def convolution(method: Method, steps: Steps) -> Convolution:
    """The method's weights for the values of f."""
    name, memory, *tensors = method
    if is_tracked(*tensors) or steps.count > _MOST_REMEMBERED_STEPS:
        return _convolution(method, steps)
    return _remembered(name, memory, steps, *(tuple(x.tolist()) for x in tensors[1:]))


@functools.lru_cache(maxsize=16)
@torch.inference_mode(False)  # a later solve may need to save these for backward
def _remembered(name: str, memory: int, steps: Steps, *terms: tuple[float, ...]) -> Convolution:
    tensors = (torch.tensor(x, dtype=torch.float64, device="cpu") for x in (steps.h, *terms))
    return _convolution(Method(name, memory, *tensors), steps)


def _convolution(method: Method, steps: Steps) -> Convolution:
    if method.name in ADAMS:
        return _adams(method, steps)
    c, s = _series(method, steps.count)
    lags = _reciprocal(c[:-1])
    start = -_product(lags, s, steps.count)[:, None]
    return Convolution(lags[None], start, torch.zeros_like(start), c.new_zeros(1))


def recurrence(method: Method, count: int) -> Convolution:
    """The weights for the states themselves, as a scheme with two stages.

    The first evaluation of a step must return the state, which so enters the history and is also
    the next point. The second returns f there.
    """
    c, s = _series(method, count)
    zeros = torch.zeros_like(s)
    return Convolution(
        lags=torch.stack([torch.cat([s.new_ones(1), zeros[1:]]), -c[1:] / c[0]]),
        start=torch.stack([zeros, (c[1:] - s) / c[0]], 1),
        first=torch.stack([zeros, zeros], 1),
        newest=torch.stack([zeros[0], 1 / c[0]]),
    )


def _series(method: Method, count: int) -> tuple[Tensor, Tensor]:
    """`count` + 1 coefficients of C, and `count` of S."""
    k = torch.arange(count + 1, dtype=torch.float64, device="cpu")
    c, s = (_grunwald_letnikov if method.name.startswith("gl") else _piecewise_linear)(method, k)
    return c * (k <= method.memory), (s * (k < method.memory))[:-1]


def _adams(method: Method, steps: Steps) -> Convolution:
    whole = product_rules(steps, method.orders[0], method.h)
    recent = torch.arange(steps.count, device="cpu") < method.memory
    return whole._replace(lags=whole.lags * recent, first=whole.first * recent[:, None])


def _grunwald_letnikov(method: Method, k: Tensor) -> tuple[Tensor, Tensor]:
    """C is the sum over the terms of coefficient ((1 - z) / h)^order."""
    ratios = (k - method.orders[:, None]) / (k + 1)
    binomials = torch.cat([torch.ones_like(ratios[:, :1]), ratios], 1).cumprod(1)
    c = (method.coefficients * method.h**-method.orders) @ binomials
    return c[:-1], c[1:]


def _piecewise_linear(method: Method, k: Tensor) -> tuple[Tensor, Tensor]:
    """The derivative of the states' interpolant: Caputo's for "l1", Riemann-Liouville's for "trap".

    They differ by y_0 t^-beta / Gamma(1 - beta).
    """
    beta = method.orders[0]
    rises = increments(1 - beta, len(k))
    c, s = rises.diff(prepend=k.new_zeros(1)), -rises
    if method.name == "trap":
        s = s + (1 - beta) * (k + 1) ** -beta
    scale = method.h**beta * torch.lgamma(2 - beta).exp()
    return c / scale, s / scale


def _product(a: Tensor, b: Tensor, count: int) -> Tensor:
    """The first `count` coefficients of the product of two power series."""
    size = 2 ** (len(a) + len(b) - 1).bit_length()
    return torch.fft.irfft(torch.fft.rfft(a, size) * torch.fft.rfft(b, size), size)[:count]


def _reciprocal(c: Tensor) -> Tensor:
    """1 / C by Newton's iteration, r + r (1 - C r), which doubles the known coefficients."""
    r = 1 / c[:1]
    while len(r) < len(c):
        count = min(2 * len(r), len(c))
        residual = _product(c[:count], r, count)[len(r) :]
        r = torch.cat([r, -_product(r, residual, len(residual))])
    return r
