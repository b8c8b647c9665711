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

from .integrand import Integrand, Intervals, rows_per_call

MOST_PANELS = 8192  # that one interval may have under test at once
_CROWDED = 64  # panels of one interval, from which on rounding noise is suspected
_MOST_LIVE = 2**18  # panels of all intervals in one round
_EARLY_ROUNDS = 4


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

    def where(self, mask: Tensor) -> "Panels":
        index = mask.nonzero().squeeze(1)
        return Panels(*(x.index_select(0, index) for x in self))

    def pieces(self, rows_each: int) -> list["Panels"]:
        step = max(1, rows_per_call(self.low.device) // rows_each)
        count = self.low.shape[0]
        if count <= step:
            return [self] if count else []
        return [Panels(*piece) for piece in zip(*(x.split(step) for x in self), strict=True)]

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


def _applied(matrix: Tensor, values: Tensor) -> Tensor:
    return (matrix @ values.flatten(1)).view(-1, *values.shape[1:])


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
    level: Tensor  # the magnitude of the function


class _Probe:
    """Samples the integrand on panels at Chebyshev points."""

    def __init__(self, f: Integrand, derivative: int, intervals: Intervals):
        self.f, self.derivative, self.intervals = f, derivative, intervals
        length = intervals.length
        self.eps = _eps(length)
        self.v, self.tail, self.steps = map(
            length.new_tensor, _chebyshev(PRECISIONS[length.dtype].probes)
        )

    def _tail(self, values: Tensor) -> Tensor:
        return _applied(self.tail, values).abs_().amax(0)

    def blur(self, panels: Panels, own: Intervals | None = None) -> Tensor:
        """The rounding of positions, as a share of each panel's width."""
        first, _, length = own or self.intervals.take(panels.owner)
        position = first[:, self.f.axis].abs() + panels.high * length
        return (self.eps * position / ((panels.high - panels.low) * length)).nan_to_num()[:, None]

    def test(self, ends: Panels, inner: Panels | None = None) -> _Verdict:
        probes = len(self.v)
        verdicts = [self._test_end(piece) for piece in ends.pieces(probes)]
        verdicts += [self._test_inner(piece) for piece in inner.pieces(probes)] if inner else []
        return (
            _Verdict(*map(torch.cat, zip(*verdicts, strict=True))) if verdicts[1:] else verdicts[0]
        )

    def _test_end(self, panels: Panels) -> _Verdict:
        intervals, width = self.intervals.take(panels.owner), (1 - panels.low)[:, None]
        rows = intervals.before_end(self.v, width[:, 0])
        # Only the left side of a kink or jump at the very end counts.
        rows[0] = torch.nextafter(rows[0], intervals.first)
        *lower, integrand = self.f.derivatives(rows, self.derivative)
        highest, lowest = integrand.amax(0), integrand.amin(0)
        largest, blur = torch.maximum(highest, -lowest), self.blur(panels, intervals)
        noise = 2 * self.eps * largest + blur * (highest - lowest)
        size, error = integrand.abs().mean(0), self._tail(integrand) - noise
        if not lower:
            return _Verdict(size, error, largest)
        length, values = intervals.length[:, None], lower[-1]
        reach, value = width * length, values.abs().amax(0)
        # A jump or steep front between two probes shows only in the values. Unlike noise, it is
        # local or large. Slopes, whose jumps are a network's kinks, get the keener test.
        gaps = values.diff(dim=0).addcmul_(reach, _applied(self.steps, integrand)).abs_()
        front = gaps.amax(0)
        is_local = (gaps > front / 1000).sum(0) <= len(gaps) // 4
        large = reach * largest if len(lower) == 1 else math.sqrt(self.eps) * value.amax(0)
        hidden = (is_local | (front > large)) * (
            front - 16 * reach * (error + noise) - 16 * self.eps * value
        )
        hidden = hidden - 4 * blur * reach * largest
        # A split cannot gain more than the rounding of the values, which it brings in.
        error = error * length - self.eps * value / width / len(gaps)
        error = torch.maximum(error, hidden / width)
        return _Verdict(size * length, error.masked_fill(length == 0, 0), value)

    def _test_inner(self, panels: Panels) -> _Verdict:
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
        noise = 2 * self.eps * size + 2 * self.blur(panels).clamp(max=1 / 256) * variation
        error = self._tail(change) - noise
        return _Verdict(
            variation if self.derivative else size,
            error,
            size / (panels.high - panels.low)[:, None],
        )


class _Search:
    """Judges panels against what is known so far of their intervals."""

    def __init__(self, probe: _Probe, powers: list[float], rtol: float):
        self.probe, self.rtol, length = probe, rtol, probe.intervals.length
        self.precision = PRECISIONS[length.dtype]
        self.power = length.new_tensor(sorted({min(powers), max(powers)}))
        # Per interval and output: the size of the accepted panels, and the level at a first look.
        self.settled = length.new_zeros(len(length), probe.f.shape.numel(), len(self.power))
        self.level = length.new_zeros(self.settled.shape[:2])

    def judge(self, panels: Panels, verdict: _Verdict, depth: int) -> tuple[Panels, Panels]:
        """The panels that pass, and those that must be split."""
        probe, (owner, low, high), (size, error, level) = self.probe, panels, verdict
        at_end, width = (high == 1)[:, None], (high - low)[:, None]
        if depth < _EARLY_ROUNDS:
            self.level.scatter_reduce_(
                0, owner[:, None].expand_as(level), level.nan_to_num(0, 0), "amax"
            )

        distance = torch.where(at_end, width, 1 - high[:, None] + width / 2)
        weight = (distance ** (self.power - ~at_end * (2 if probe.derivative else 1)))[:, None]
        size = size.nan_to_num(0, 0)[..., None] * weight
        scale = self.settled.index_put((owner,), size, accumulate=True)[owner]
        # A function that is small by cancellation has the noise of its values elsewhere.
        crowd = torch.bincount(owner)[owner]
        error = error - probe.eps * width * (crowd > _CROWDED)[:, None] * self.level.amax(0)
        error = error.nan_to_num(math.inf, math.inf)
        share = torch.where(error[..., None] > 0, error[..., None] * weight / scale, 0).amax((1, 2))
        good = share <= self.rtol
        if depth and not good.all():
            # Where rounding stops the splitting, kinks and jumps pass, but poles do not.
            finest = probe.blur(panels)[:, 0] > 1 / 16
            bounded = torch.where(at_end, error < math.inf, error <= 10 * width * self.level[owner])
            good |= finest & (bounded.all(1) | (share <= math.sqrt(self.rtol)))
            singular = ~good & (finest | (width[:, 0] < self.precision.narrowest))
            self._require_progress(panels, singular, ~good & (crowd > MOST_PANELS))
        passed = panels.where(good)
        self.settled.index_put_((passed.owner,), size[good], accumulate=True)
        return passed, panels.where(~good)

    def _require_progress(self, panels: Panels, singular: Tensor, crowded: Tensor) -> None:
        if not (singular | crowded).any():
            return
        owner, low, _ = panels.where(singular if singular.any() else crowded)
        first, _, length = (x[owner[0]] for x in self.probe.intervals)
        start = first[self.probe.f.axis]
        if singular.any():
            raise ValueError(
                f"fn is too singular near {(start + low[0] * length).item():.6g}: the integral "
                f"does not exist, or {length.dtype} cannot resolve it"
            )
        raise ValueError(
            f"fn oscillates too fast or is too noisy before t = {(start + length).item():.6g}: "
            f"{MOST_PANELS} panels do not reach rtol={self.rtol:g}. Raise rtol, or pass nodes= for "
            f"a fixed rule"
        )


@torch.no_grad()
def choose_panels(
    f: Integrand, derivative: int, intervals: Intervals, powers: list[float], rtol: float
) -> tuple[Tensor, Panels] | None:
    """Where each interval's end panel begins, and all the inner panels; None if none is cut.

    The integrand is the `derivative`-th of `f`, times (1 - x)^(power - 1) for each of `powers`. On
    inner panels a derivative is integrated by parts.
    """
    intervals = Intervals(*(x.detach() for x in intervals))
    probe, length = _Probe(f, derivative, intervals), intervals.length
    owners = torch.arange(len(length), device=length.device)
    whole = Panels(owners, torch.zeros_like(length), torch.ones_like(length))
    verdict = probe.test(whole)
    if (verdict.error <= rtol * verdict.size.nan_to_num(0, 0)).all():
        return None
    search = _Search(probe, powers, rtol)
    passed, failed = search.judge(whole, verdict, 0)
    if not len(failed.owner):
        return None
    waiting, kept = [(failed.split(), 1)], [passed]
    while waiting:
        live, depth = waiting.pop()
        if len(live.owner) > _MOST_LIVE:
            # Finishing some intervals first bounds the memory, and fails early where it must fail.
            is_early = 2 * live.owner < live.owner.min() + live.owner.max()
            waiting += [(live.where(~is_early), depth), (live.where(is_early), depth)]
            continue
        ends, inner = live.where(live.high == 1), live.where(live.high < 1)
        passed, failed = search.judge(_joined([ends, inner]), probe.test(ends, inner), depth)
        kept.append(passed)
        if len(failed.owner):
            waiting.append((failed.split(), depth + 1))
    panels = _joined(kept)
    ends = panels.where(panels.high == 1)
    return length.index_put((ends.owner,), ends.low), panels.where(panels.high < 1)
