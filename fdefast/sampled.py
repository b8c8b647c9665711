"""Fractional derivatives and integrals of samples, from the first sample's time on.

All four operators take the same arguments:

    y       samples, real or complex: a tensor, or anything that NumPy reads as an array
    t       their increasing times, even or not, or one number: the spacing of an even grid
    alpha   the order, in (0, 2]; a 1-D array of orders adds a leading axis to the result
    dim     the axis of `y` along which time runs

Each returns a tensor of the shape, dtype and device of `y`, differentiable in `y` and `alpha`, in
time and memory linear in the number of samples. At an integer order, the value and the gradient are
the limits from below.
"""

import math
from collections.abc import Callable

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from ._kernels.causal_sum import Rule, causal_sum
from ._operators.samples import Samples, read_samples

__all__ = ["caputo", "grunwald_letnikov", "integral", "riemann_liouville"]

_Data = Tensor | ArrayLike
# A derivative of the samples, at orders that all round up to the given whole number.
_Scheme = Callable[[Samples, Tensor, int], Tensor]


def caputo(y: _Data, t: _Data, alpha: _Data, *, dim: int = -1) -> Tensor:
    """The Caputo derivative, with lower limit t[0] and m = ceil(alpha):

        1 / Gamma(m - alpha)  int_{t[0]}^t  (t - s)^(m - alpha - 1) y^(m)(s) ds.

    Up to order 1 this is the L1 scheme: exact for the broken line through the samples, with error
    O(h^(2 - alpha)) on smooth data. Beyond, it is exact for parabolas, with error O(h^(3 - alpha)).
    The result is 0 at t[0]. See `fdefast.sampled` for the arguments.
    """
    return _derivative(_caputo, _read(y, t, alpha, dim))


def riemann_liouville(y: _Data, t: _Data, alpha: _Data, *, dim: int = -1) -> Tensor:
    """The Riemann-Liouville derivative, with lower limit t[0] and m = ceil(alpha):

        (d/dt)^m  1 / Gamma(m - alpha)  int_{t[0]}^t  (t - s)^(m - alpha - 1) y(s) ds.

    It is `caputo` plus y^(k)(t[0]) (t - t[0])^(k - alpha) / Gamma(k + 1 - alpha) for each k < m.
    At t[0] it is infinite, unless y[0] is 0 or the order is an integer: then it is 0 there.
    See `fdefast.sampled` for the arguments.
    """
    return _derivative(_riemann_liouville, _read(y, t, alpha, dim))


def grunwald_letnikov(y: _Data, t: _Data, alpha: _Data, *, dim: int = -1) -> Tensor:
    """The Grunwald-Letnikov derivative, with lower limit t[0]. On a grid of spacing h it is

        h^-alpha  sum_{k <= n}  (-1)^k binomial(alpha, k) y[n - k],

    which tends to the Riemann-Liouville derivative with error O(h), and is finite at t[0]. An
    uneven grid has no such sum beyond n = 0, so there the result is that limit, as in
    `riemann_liouville`. See `fdefast.sampled` for the arguments.
    """
    return _derivative(_grunwald_letnikov, _read(y, t, alpha, dim))


def integral(y: _Data, t: _Data, alpha: _Data, *, dim: int = -1) -> Tensor:
    """The Riemann-Liouville integral, with lower limit t[0]:

        1 / Gamma(alpha)  int_{t[0]}^t  (t - s)^(alpha - 1) y(s) ds.

    This is the product trapezoid rule: exact for the broken line through the samples, with error
    O(h^2) on smooth data. See `fdefast.sampled` for the arguments.
    """
    data = _read(y, t, alpha, dim)
    if data.highest <= 1:
        return data.deliver(_integral(data))
    # The kernel grows, and every weight has the rounding error of the largest. So the sums run in
    # float64, and the first hundredth of the span is done again on its own, and so on.
    data, pieces = data._replace(values=data.values.double()), []
    while data.length > 1:
        early = data.within(data.grid.span / 100)
        kept = early.length if early.length > 1 else 0
        pieces.append(_integral(data).narrow(data.dim, kept, data.length - kept))
        data = early
    return data.deliver(torch.cat(pieces[::-1], data.dim))


def _read(y: _Data, t: _Data, alpha: _Data, dim: int) -> Samples:
    return read_samples(y, t, alpha, dim, names=("t", "alpha"), most=2)


def _derivative(scheme: _Scheme, data: Samples) -> Tensor:
    if data.highest <= 1:
        return data.deliver(scheme(data, data.orders, 1))
    if data.length < 3:
        raise ValueError(f"alpha above 1 needs 3 samples of y along dim, but it has {data.length}")
    if data.lowest > 1:
        return data.deliver(scheme(data, data.orders, 2))
    low = data.orders <= 1
    first = scheme(data, torch.where(low, data.orders, 1), 1)
    second = scheme(data, torch.where(low, 2, data.orders), 2)
    return data.deliver(torch.where(data.aligned(low[:, None]) > 0, first, second))


def _steps(data: Samples) -> Tensor:
    """The grid's steps as a row, or its one spacing."""
    times = data.grid.times
    return data.orders.new_full((1, 1), data.grid.h) if times is None else times.diff()[None]


def _slopes(data: Samples, count: int) -> Tensor:
    """The slopes between the first `count` samples."""
    rises = data.values.narrow(data.dim, 0, count).diff(dim=data.dim)
    if data.grid.times is None:
        return rises.div_(data.grid.h)
    return rises / data.aligned(_steps(data)[:, : count - 1])


def _curvatures(data: Samples, count: int) -> Tensor:
    """The second derivatives of the parabolas through each three of the first `count` samples."""
    bends = _slopes(data, count).diff(dim=data.dim)
    if data.grid.times is None:
        return bends.div_(data.grid.h)
    times = data.grid.times[None, :count]
    return bends / data.aligned((times[:, 2:] - times[:, :-2]) / 2)


def _trapezoid(data: Samples, orders: Tensor, earlier: Tensor, newest: Tensor) -> Tensor:
    """The integral to each t[n] of the broken line through earlier[:n] and then newest[n]."""
    a = orders[:, None]
    weights = torch.exp(a * _steps(data).log() - torch.lgamma(a + 2)).to(earlier.dtype)
    weights = torch.nn.functional.pad(weights.expand(-1, data.length - 1), (1, 0))
    history = causal_sum(earlier, orders, data.grid, Rule.TRAPEZOID, data.dim)
    return torch.addcmul(history, data.aligned(weights), newest)


def _integral(data: Samples) -> Tensor:
    earlier = data.values.narrow(data.dim, 0, data.length - 1)
    return _trapezoid(data, data.orders, earlier, data.values)


def _caputo(data: Samples, orders: Tensor, whole: int) -> Tensor:
    if whole == 1:
        return causal_sum(data.values, 1 - orders, data.grid, Rule.SLOPES, data.dim)
    # The curvature at t[n] needs the next sample, so the one before it ends the integral to t[n].
    inner = _curvatures(data, data.length)
    first = inner.narrow(data.dim, 0, 1)
    delayed = torch.cat([first, first, inner], data.dim)
    return _trapezoid(data, 2 - orders, delayed.narrow(data.dim, 1, data.length - 1), delayed)


def _after_start(data: Samples, orders: Tensor, whole: int) -> Tensor:
    """The Riemann-Liouville derivative from t[1] on."""
    times, a = data.grid.times, orders[:, None]
    if times is None:
        elapsed = torch.arange(1, data.length, dtype=a.dtype, device=a.device) * data.grid.h
    else:
        elapsed = times[1:] - times[0]
    # (t - t[0])^-a / Gamma(2 - a), in a form with no pole at the integers
    power = (2 - a) * torch.exp(-a * elapsed.log() - torch.lgamma(3 - a))
    result = _caputo(data, orders, whole).narrow(data.dim, 1, data.length - 1)
    if whole == 2:
        slope = _slopes(data, 2) - _curvatures(data, 3) * data.aligned(_steps(data)[:, :1] / 2)
        result = torch.addcmul(result, data.aligned(power * elapsed), slope)
    return torch.addcmul(result, data.aligned(power * (1 - a)), data.values.narrow(data.dim, 0, 1))


def _riemann_liouville(data: Samples, orders: Tensor, whole: int) -> Tensor:
    a = orders.detach()[:, None]
    sign = data.aligned(((1 - a) * (2 - a)).sign()) * data.values.detach().narrow(data.dim, 0, 1)
    start = torch.where(sign == 0, 0, sign * math.inf)
    return torch.cat([start, _after_start(data, orders, whole)], data.dim)


def _grunwald_letnikov(data: Samples, orders: Tensor, whole: int) -> Tensor:
    first = data.values.narrow(data.dim, 0, 1)
    if data.grid.times is not None:
        start = first * data.aligned(_steps(data)[:, :1] ** -orders[:, None])
        return torch.cat([start, _after_start(data, orders, whole)], data.dim)
    # Whole differences first, so that the weights of the rest are positive and nothing cancels.
    differences = data.values
    for _ in range(whole):
        differences = differences.diff(dim=data.dim, prepend=torch.zeros_like(first))
        differences.div_(data.grid.h)
    sums = causal_sum(differences, whole - orders, data.grid, Rule.GRUNWALD, data.dim)
    return sums.narrow(data.dim, 1, data.length).contiguous()
