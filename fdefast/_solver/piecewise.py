"""A sampled input as the collocation methods take it: piecewise linear, also where it jumps.

A jump becomes a ramp, a few roundings wide, that ends at its time. f is never evaluated in it.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._kernels.graph import Indices
from .._switches import locate
from .interpolation import at_places
from .problem import Problem
from .times import Times, rounding_of

_RAMP, _MARGIN = 4, 2  # in roundings of the time: a ramp's width, and how far f is kept from it


class Ramps(NamedTuple):
    """One for each jump."""

    ends: Times  # from the first time
    before: Times  # the latest time at which f may be evaluated on the left
    after: Times  # and the earliest on the right
    rows: Indices  # -1 where it holds for all


def piecewise_input(
    problem: Problem, offsets: Times, is_adaptive: bool
) -> tuple[Times, Tensor | None, Ramps | None]:
    """The knots, (1 or batch, knots), the input at them, and its ramps."""
    knots, samples, ramps = offsets, problem.samples, None
    if samples is None or (len(offsets) == 1 and not problem.jumps):
        return offsets[:1], samples, None
    is_kept = np.diff(problem.times, prepend=-np.inf) > 0
    if problem.jumps:
        at, before, t0 = problem.jumps.at, problem.jumps.before, problem.times.item(0)
        # Fixed steps end at every jump that could be, so that they do not depend on the samples.
        if is_adaptive and not (samples.requires_grad and torch.is_grad_enabled()):
            at = at & (samples != before).any(2).cpu().numpy()
        at = (np.logical_or.reduce(at) if len(offsets) == 1 else at) & (offsets > 0)
        times = t0 + offsets
        unit = rounding_of(times, t0)
        limits = times - (_RAMP + _MARGIN) * unit, times + _MARGIN * unit
        ramps = Ramps(offsets[at], limits[0][at], limits[1][at], at.nonzero()[0] - (len(at) == 1))
        knots = np.stack([offsets - _RAMP * unit, offsets], 2).reshape(len(at), -1)
        samples = torch.stack([before, samples], 2).flatten(1, 2)
        if problem.jumps.is_flat:
            is_kept[:, 1:] = at[:, 1:]
        is_kept = np.stack([at, is_kept], 2).reshape(knots.shape)
    # No knot may repeat: the samples' gradient is checked knot by knot, and the share that a node
    # gives to the second of two does not converge. So every row goes on, level, beyond the end.
    counts = is_kept.sum(1, keepdims=True)
    ranks = np.arange(counts.max() + 1)[None]
    kept = np.argsort(~is_kept, axis=1, kind="stable")
    kept = np.take_along_axis(kept, np.minimum(ranks, counts - 1), 1)
    knots = np.where(ranks < counts, np.take_along_axis(knots, kept, 1), (1 + ranks) * knots.max())
    return np.maximum.accumulate(knots, 1), at_places(samples, kept), ramps


def inputs_at(samples: Tensor, knots: Times, offsets: Times, rows: Indices) -> Tensor:
    """The input at offsets and rows that broadcast together."""
    first, _, _, share = locate(knots, offsets, rows)
    index, own = torch.from_numpy(first), torch.from_numpy(rows) if len(samples) > 1 else 0
    shares = torch.from_numpy(share).to(samples)[..., None]
    return torch.lerp(samples[own, index], samples[own, index + 1], shares)
