"""The quadratures behind the operators of functions.

All three operators rest on the fractional integral I^c of h, the m-th derivative of f: m = 0 and
c = alpha for the integral, m = ceil(alpha) and c = m - alpha for the derivatives. Factors
1 / Gamma(c) are written c / Gamma(c + 1), which has no pole at an integer order, c = 0.
Results are (orders, intervals, outputs).
"""

import functools

import numpy as np
import torch
from torch import Tensor

from .._arguments import can_branch_on
from .._kernels.gauss_jacobi import beta_rule, beta_rules
from .._kernels.quadrature import weighted_sum
from .integrand import Integrand, Intervals
from .panels import PRECISIONS, Panels, choose_panels


@functools.cache
def _legendre(count: int) -> np.ndarray:
    return np.stack(beta_rule(1.0, 1.0, count))


def _sum(values: Tensor, weights: Tensor, length: Tensor, power: Tensor) -> Tensor:
    orders, _, count, outputs = values.shape
    length = length if outputs == 1 else length.repeat_interleave(outputs)
    return weighted_sum(values.flatten(2), weights, length, power).view(orders, count, outputs)


class Rule:
    """I^c of the m-th derivative of `f`, for a float64 vector `c`, in the dtype of `like`."""

    def __init__(self, f: Integrand, m: int, c: Tensor, nodes: int, like: Tensor):
        self.f, self.m = f, m
        fractions, weights = beta_rules(c, torch.ones_like(c), nodes)
        scale = torch.exp(-torch.lgamma(c + 1))
        self.fractions = fractions.flatten().to(like)
        self.weights = (weights * scale[:, None]).to(like)
        self.c, self.inverse_gamma = c.to(like), (c * scale).to(like)

    def plain(self, intervals: Intervals, share: Tensor | None = None) -> Tensor:
        """The Gauss-Jacobi rule, on the last `share` of each interval."""
        rows = intervals.before_end(self.fractions, share)
        values = self.f(rows, self.m).unflatten(0, self.weights.shape)
        length = intervals.length if share is None else intervals.length * share
        return _sum(values, self.weights, length, self.c)

    def power_law(self, values: Tensor, length: Tensor, twice: bool = False) -> Tensor:
        """values * length^(c-1) / Gamma(c), or with `twice` that term's derivative in length."""
        weights = self.inverse_gamma * (self.c - 1) if twice else self.inverse_gamma
        values = values.expand(len(self.c), 1, -1, -1)
        return _sum(values, weights[:, None], length, self.c - (2 if twice else 1))

    def adaptive(
        self, intervals: Intervals, powers: list[float], rtol: float, caputo: bool
    ) -> tuple[Tensor, Tensor | None]:
        """I^c h to `rtol`, less the boundary term of integrating by parts.

        That term is `power_law(g(x) - g(0))`, with g the derivative before h, and x the fraction
        where the end panel begins. `caputo` adds it, and otherwise g(x) is returned beside.
        """
        f, m = self.f, self.m
        cuts = choose_panels(f, m, intervals, powers, rtol)
        if cuts is None:
            start = None if caputo or m == 0 else initial_value(f, m - 1, intervals)
            return self.plain(intervals), start
        begin, inner = cuts
        total = self.plain(intervals, 1 - begin)
        if m == 0:
            return self._add_inner(total, intervals, inner, None), None
        cut = begin.nonzero()[:, 0]
        first, last, _ = parts = intervals.take(cut)
        at_cut = f(first + begin[cut, None] * (last - first), m - 1)
        joint = total.new_zeros(total.shape[1:]).index_put((cut,), at_cut)
        total = self._add_inner(total, intervals, inner, joint)
        if caputo:
            rise = at_cut - initial_value(f, m - 1, parts)
            return total.index_add(1, cut, self.power_law(rise, parts.length)), None
        whole = (begin == 0).nonzero()[:, 0]
        if len(whole):
            joint = joint.index_put((whole,), initial_value(f, m - 1, intervals.take(whole)))
        return total, joint

    def _add_inner(
        self, total: Tensor, intervals: Intervals, panels: Panels, joint: Tensor | None
    ) -> Tensor:
        """Add the inner panels, by parts where there is a `joint` value to subtract."""
        v, weights = total.new_tensor(_legendre(PRECISIONS[total.dtype].nodes))
        power, scale = self.c, self.inverse_gamma
        if joint is not None:
            power, scale = power - 1, scale * (power - 1)
        total = total.transpose(0, 1)
        for piece in panels.pieces(len(v)):
            rows, distance, density = piece.inner_nodes(intervals, v)
            values = self.f(rows, max(self.m - 1, 0))
            values = values if joint is None else values - joint[piece.owner]
            kernel = density * torch.exp((power - 1)[:, None, None] * distance.log())
            length = intervals.length[piece.owner]
            sums = _sum(kernel[..., None] * values, scale[:, None] * weights, length, power)
            # Unlike index_add, this adds in a fixed order on a GPU.
            total = total.index_put((piece.owner,), sums.transpose(0, 1), accumulate=True)
        return total.transpose(0, 1)


def initial_value(f: Integrand, derivative: int, intervals: Intervals) -> Tensor:
    """A derivative of `f` at the lower limit. Where that reads 0 / 0, its limit from above."""
    first, last, _ = intervals
    values = f(first, derivative)
    if not can_branch_on(values) or values.isfinite().all():
        return values
    if not values.isinf().any():
        limits = torch.finfo(first.dtype)
        along = torch.arange(first.shape[1], device=first.device) == f.axis
        step = along * (limits.eps * first.detach().abs()).clamp(min=limits.tiny**0.5)
        values = f(first + step, derivative)
        with torch.no_grad():
            drift = (f(first + 16 * step, derivative) - values).abs()
            size = torch.maximum(values.abs(), f(last, derivative).abs().nan_to_num(0, 0))
            if (drift <= limits.eps**0.5 * size).all():
                return values
    what = "the first derivative of fn" if derivative else "fn"
    raise ValueError(f"{what} is not finite at t0, so a derivative of this order does not exist")
