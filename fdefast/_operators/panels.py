"""Cuts each interval into panels on which one Gauss rule is enough.

Positions are fractions x of an interval. The end panel touches x = 1 and takes the Gauss-Jacobi
rule. The inner panels take the Gauss-Legendre rule, and the one at x = 0 takes it in v, with
x = width * v^grading, which smooths a start like x^p. A panel is split until the last Chebyshev
coefficients of its integrand are negligible. The search keeps no graph, and serves all orders.
"""

import functools
import math
from typing import NamedTuple

import numpy as np
import torch
from numpy.polynomial import chebyshev
from torch import Tensor

from fdefast._operators.integrand import Integrand, Intervals, rows_per_call

MOST_PANELS = 8192  # that one interval may have under test at once
_CROWDED = 64  # panels of one interval, from which on rounding noise is suspected


class Precision(NamedTuple):
    rtol: float
    probes: int  # Chebyshev points that test a panel
    nodes: int  # Gauss nodes that then integrate it
    grading: int
    narrowest: float  # panel at x = 0


PRECISIONS = {
    torch.float32: Precision(1e-5, 17, 10, 3, 1e-28),
    torch.float64: Precision(1e-10, 33, 20, 5, 1e-200),
}


class Panels(NamedTuple):
    owner: Tensor  # the index of each panel's interval
    low: Tensor
    high: Tensor

    def take(self, index: Tensor | slice) -> "Panels":
        return Panels(self.owner[index], self.low[index], self.high[index])

    def pieces(self, rows_each: int) -> list["Panels"]:
        step = max(1, rows_per_call(self.low.device) // rows_each)
        return [self.take(slice(i, i + step)) for i in range(0, len(self.low), step)]

    def split(self) -> "Panels":
        cut = torch.where(self.low == 0, self.high / 4, (self.low + self.high) / 2)
        return _joined([Panels(self.owner, self.low, cut), Panels(self.owner, cut, self.high)])

    def inner_nodes(self, intervals: Intervals, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """For points `v` of [0, 1] in each inner panel: the rows of inputs, 1 - x, and dx/dv."""
        first, last, _ = intervals.take(self.owner)
        grading, graded = PRECISIONS[v.dtype].grading, self.low == 0
        width, v = self.high - self.low, v[:, None]
        offset = width * torch.where(graded, v**grading, v)
        density = width * torch.where(graded, grading * v ** (grading - 1), 1)
        # No node may round to the lower limit, where the function or its slope can be infinite.
        margin = (graded[:, None] & (first != last)) * first.detach().abs() * _eps(first)
        rows = torch.addcmul(first + margin, (self.low + offset)[..., None], last - first)
        return rows, (1 - self.low) - offset, density


def _joined(groups: list[Panels]) -> Panels:
    return Panels(*map(torch.cat, zip(*groups, strict=True)))


def _eps(tensor: Tensor) -> float:
    return torch.finfo(tensor.dtype).eps


@functools.cache
def _chebyshev(count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Points of [0, 1], and the maps from values to last coefficients and to stepwise integrals."""
    points = chebyshev.chebpts2(count)
    transform = np.linalg.inv(chebyshev.chebvander(points, count - 1))
    primitive = chebyshev.chebvander(points, count) @ chebyshev.chebint(transform) / 2
    return (points + 1) / 2, transform[-3:], np.diff(primitive, axis=0)


class _Verdict(NamedTuple):
    """Per panel and output, before the kernel's weight."""

    size: Tensor  # of the integral
    error: Tensor  # of the integral, beyond what rounding explains
    largest: Tensor  # value of the function


class _Search:
    def __init__(self, f: Integrand, derivative: int, intervals: Intervals):
        self.f, self.derivative, self.intervals = f, derivative, intervals
        length = intervals.length
        self.eps = _eps(length)
        self.v, self.tail, self.steps = map(
            length.new_tensor, _chebyshev(PRECISIONS[length.dtype].probes)
        )

    def _tail(self, values: Tensor) -> Tensor:
        return torch.tensordot(self.tail, values, 1).abs().amax(0)

    def _blur(self, panels: Panels) -> Tensor:
        """The rounding of positions, as a share of each panel's width."""
        first, _, length = self.intervals.take(panels.owner)
        position = first[:, self.f.axis].abs() + panels.high * length
        return (self.eps * position / ((panels.high - panels.low) * length)).nan_to_num()[:, None]

    def test_end(self, panels: Panels) -> _Verdict:
        intervals, width = self.intervals.take(panels.owner), (1 - panels.low)[:, None]
        rows = intervals.before_end(width, self.v)
        # Only the left side of a kink or jump at the very end counts.
        rows[0] = torch.nextafter(rows[0], intervals.first)
        *lower, integrand = self.f.derivatives(rows, self.derivative)
        highest, lowest = integrand.amax(0), integrand.amin(0)
        largest = torch.maximum(highest, -lowest)
        noise = 2 * self.eps * largest + self._blur(panels) * (highest - lowest)
        size, error = integrand.abs().mean(0), self._tail(integrand) - noise
        if not lower:
            return _Verdict(size, error, largest)
        length, values = intervals.length[:, None], lower[-1]
        reach, value = width * length, values.abs().amax(0)
        # A steep front between two probes shows only in the values. Unlike noise, it is local.
        gaps = (values.diff(dim=0) + reach * torch.tensordot(self.steps, integrand, 1)).abs()
        front = gaps.amax(0)
        is_local = (gaps > front / 1000).sum(0) <= len(gaps) // 4
        hidden = is_local * (front - 16 * reach * (error + noise) - 16 * self.eps * value)
        hidden = hidden - 4 * self._blur(panels) * reach * largest
        # A split cannot gain more than the rounding of the values, which it brings in.
        error = error * length - self.eps * value / width / len(gaps)
        error = torch.maximum(error, hidden / width)
        return _Verdict(size * length, error.masked_fill(length == 0, 0), value)

    def test_inner(self, panels: Panels) -> _Verdict:
        rows, _, density = panels.inner_nodes(self.intervals, self.v)
        rows[0] = torch.where(panels.low[:, None] == 0, rows[1], rows[0])
        values = self.f(rows, max(self.derivative - 1, 0))
        if not values.isfinite().all():
            where = rows[~values.isfinite().all(-1)][0, self.f.axis].item()
            what = "fn" if self.derivative < 2 else "the derivative of fn"
            raise ValueError(f"{what} is not finite at {where:.6g}, between t0 and t")
        density = density[..., None]
        change = (values - values[-1]) * density
        size = (values * density).abs().mean(0)
        variation = change.abs().mean(0)
        noise = 2 * self.eps * size + 2 * self._blur(panels).clamp(max=1 / 256) * variation
        error = self._tail(change) - noise
        return _Verdict(variation if self.derivative else size, error, values[-1].abs())


@torch.no_grad()
def choose_panels(
    f: Integrand, derivative: int, intervals: Intervals, powers: list[float], rtol: float
) -> tuple[Tensor, Panels]:
    """Where each interval's end panel begins, and all the inner panels.

    The integrand is the `derivative`-th of `f`, times (1 - x)^(power - 1) for each of `powers`. On
    inner panels a derivative is integrated by parts.
    """
    intervals = Intervals(*(x.detach() for x in intervals))
    search, length = _Search(f, derivative, intervals), intervals.length
    precision, count = PRECISIONS[length.dtype], len(length)
    power = length.new_tensor(sorted({min(powers), max(powers)}))
    owners = torch.arange(count, device=length.device)
    live = Panels(owners, torch.zeros_like(length), torch.ones_like(length))
    settled = length.new_zeros(count, f.shape.numel(), len(power))
    largest, kept = settled[0, :, 0].clone(), []
    while len(live.owner):
        at_end = live.high == 1
        ends, inner = live.take(at_end), live.take(~at_end)
        verdicts = [search.test_end(piece) for piece in ends.pieces(precision.probes)]
        verdicts += [search.test_inner(piece) for piece in inner.pieces(precision.probes)]
        size, error, value = map(torch.cat, zip(*verdicts, strict=True))
        live = _joined([ends, inner])
        at_end, width = live.high == 1, live.high - live.low

        distance = torch.where(at_end, width, 1 - (live.low + live.high) / 2)[:, None]
        weight = (distance ** (power - (~at_end)[:, None] * (2 if derivative else 1)))[:, None]
        size = size.nan_to_num(0, 0)[..., None] * weight
        scale = settled.index_put((live.owner,), size, accumulate=True)[live.owner]

        # A function that is small by cancellation has the noise of its values elsewhere.
        largest = torch.maximum(largest, value.nan_to_num(0, 0).amax(0))
        crowd = torch.bincount(live.owner)[live.owner]
        error = error - (search.eps * width * (crowd > _CROWDED))[:, None] * largest
        excess = error.nan_to_num(math.inf, math.inf)[..., None] * weight
        good = (excess <= rtol * scale).flatten(1).all(1)
        if not good.all():
            # Where rounding stops the splitting, kinks and jumps pass, but poles do not.
            last = (search._blur(live)[:, 0] > 1 / 16) | (width < precision.narrowest)
            last &= width < 1
            tolerable = (excess <= math.sqrt(rtol) * scale).flatten(1).all(1)
            beside_end = (1 - live.high < 64 * width) & excess.isfinite().flatten(1).all(1)
            good |= last & (tolerable | beside_end)
            _require_progress(search, live, ~good & last, ~good & (crowd > MOST_PANELS), rtol)
        kept.append(live.take(good))
        settled.index_put_((kept[-1].owner,), size[good], accumulate=True)
        live = live.take(~good).split()
    panels = _joined(kept)
    ends = panels.take(panels.high == 1)
    return torch.index_put(length, (ends.owner,), ends.low), panels.take(panels.high < 1)


def _require_progress(
    search: _Search, panels: Panels, singular: Tensor, crowded: Tensor, rtol: float
) -> None:
    if not (singular | crowded).any():
        return
    owner, low, _ = panels.take(singular if singular.any() else crowded)
    first, last, length = search.intervals.take(owner[0])
    if singular.any():
        raise ValueError(
            f"fn is too singular near {(first[search.f.axis] + low[0] * length).item():.6g}: the "
            f"integral does not exist, or {length.dtype} cannot resolve it"
        )
    raise ValueError(
        f"fn oscillates too fast or is too noisy before t = {last[search.f.axis].item():.6g}: "
        f"{MOST_PANELS} panels do not reach rtol={rtol:g}. Raise rtol, use float64, or pass "
        f"nodes= for a fixed rule"
    )
