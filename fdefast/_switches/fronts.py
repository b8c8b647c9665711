"""Steep fronts that a solution crosses between two nodes, so that no node sees their slope.

A front is a sigmoid, or the ramp between two bounds on one argument. Those behind a layer, that is
a matrix product with several outputs, are left out: a network's activations are many and broad.
"""

from typing import NamedTuple

import numpy as np
import torch

from .._kernels.graph import Graph
from .analysis import analyse
from .evaluation import Flags, Floats, Numbers, Points, as_floats, parts, total_width
from .peaks import DROP, FRONTS

_ABOVE_SLOPE = 16  # an argument jumps where it changes this many times faster than on either side


class Front(NamedTuple):
    """Along a solution. A ramp lies between -1 and 1; a sigmoid is scaled as in FRONTS."""

    positions: Floats  # (points, any)
    is_ramp: bool


def on_ramp(x: Floats, a: Floats, b: Floats) -> Floats:
    """The position of x between two bounds; NaN where they are equal."""
    return (2 * x - a - b) / np.where(a == b, np.nan, b - a)


def straddle(one: Floats, other: Floats, is_ramp: bool) -> Flags:
    """Whether a front lies between two positions, neither of which sees its slope."""
    low, high = np.minimum(one, other), np.maximum(one, other)
    edge, least = (1, 0) if is_ramp else (0, DROP)
    return (low <= -edge) & (high >= edge) & (high - low > least)


def skipped(fronts: list[Front], times: Floats, eps: float) -> Flags:
    """For each gap between successive points, whether a front lies unresolved in it."""
    found = np.zeros(len(times) - 1, bool)
    for z, is_ramp in fronts:
        gaps, columns = np.nonzero(straddle(z[:-1], z[1:], is_ramp))
        if len(gaps):
            found[gaps[~_jumps(z, times, gaps, columns, eps)]] = True
    return found


def _jumps(z: Floats, times: Floats, gaps: np.ndarray, columns: np.ndarray, eps: float) -> Flags:
    """An argument that jumps over its front, as at a new set point, has no slope to miss."""
    # Over a shorter reach, rounding makes a staircase of any argument.
    reach = np.maximum(times[gaps + 1] - times[gaps], eps**0.5 * (times[-1] - times[0]))
    near = np.array([gaps, gaps + 1])
    before = np.searchsorted(times, times[gaps] - reach, side="right") - 1
    far = np.array([before, np.searchsorted(times, times[gaps + 1] + reach)]).clip(0, len(z) - 1)
    slopes = abs((z[far, columns] - z[near, columns]) / (times[far] - times[near]))
    change = abs(z[gaps + 1, columns] - z[gaps, columns])
    return np.greater(change, _ABOVE_SLOPE * np.fmax(*slopes) * reach)


def skipped_fronts(
    graph: Graph,
    pool: torch.Tensor,
    rows: range,
    times: Floats,
    states: torch.Tensor,
    knots: Floats,
    samples: torch.Tensor | None,
    eps: float,
    t0: float,
) -> Flags:
    """`skipped`, for the fronts in the state of a recorded f. See first_state_jump."""
    analysis = analyse(graph)
    numbers, y = Numbers.of(analysis.graph, pool, t0, knots, samples), as_floats(states)
    values, found = analysis.front_values, np.zeros(len(times) - 1, bool)
    for part in parts(len(rows), len(times) * total_width(values)):
        own = np.array(rows[part])
        points = Points(numbers, times.repeat(len(own)), np.tile(own, len(times)))
        with np.errstate(all="ignore"):
            arrays = points.evaluate(values, {graph.state: y[:, part].reshape(-1, y.shape[2])})
            every = [
                (FRONTS[x.op] * arrays[x.operands[0]][:, slots], False)
                for x, slots in analysis.sigmoids.items()
            ]
            for x, (slots, bounds) in analysis.ramps.items():
                levels = np.sort(np.broadcast_arrays(*(arrays[b] for b in bounds)), axis=0)
                every += [(z[:, slots], True) for z in on_ramp(arrays[x], levels[:-1], levels[1:])]
            fronts = [Front(z.reshape(len(times), -1), is_ramp) for z, is_ramp in every]
            found |= skipped(fronts, times, eps)
    return found
