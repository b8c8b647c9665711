"""The times at which a step must end, as rows of `Stop` in csrc/collocation/plan.h."""

import math
from typing import Any

import numpy as np
import torch

from .._kernels.collocation import Onset
from .._switches import Switches
from .piecewise import Ramps
from .problem import Problem, Times


def _rows(offsets: Times, before: Any, after: Any, onset: Any, row: Any = -1) -> Times:
    return np.column_stack(np.broadcast_arrays(offsets, before, after, onset, row))


def ends(span: float, latest: float = math.inf) -> Times:
    """The start and the end. f is not evaluated after the time `latest`."""
    start = [0, math.inf, -math.inf, Onset.JUMP, -1]
    return np.array([start, [span, latest, -math.inf, Onset.SMOOTH, -1]])


def at_breakpoints(problem: Problem, times: Times, real: type[np.floating]) -> Times:
    """f is kept one rounding of the type `real` away from each."""
    t0 = problem.times.item(0)
    times = times[(times > t0) & (times < problem.times[:, -1].max())]
    before, after = (np.nextafter(times.astype(real), real(side)) for side in (-np.inf, np.inf))
    return _rows(times - t0, before, after, Onset.JUMP)


def at_knots(problem: Problem) -> Times:
    """Where a sampled input bends, or would if a sample that needs a gradient changed."""
    samples, offsets = problem.samples, problem.times - problem.times.item(0)
    assert samples is not None
    is_shared, bends = len(offsets) == 1, offsets[:, 1:] < offsets[:, -1].max()
    if not (samples.requires_grad and torch.is_grad_enabled()):
        before = problem.jumps.before if problem.jumps else samples
        moves = (before[:, 1:] != samples[:, :-1]).any(2)
        moves = moves.any(0, keepdim=True) if is_shared else moves
        moves_next = torch.nn.functional.pad(moves[:, 1:], (0, 1))
        bends = bends & (moves | moves_next).cpu().numpy()
    rows, places = np.nonzero(bends)
    return _rows(offsets[rows, places + 1], np.inf, -np.inf, Onset.KINK, rows - is_shared)


def at_ramps(ramps: Ramps) -> Times:
    return _rows(ramps.ends, ramps.before, ramps.after, Onset.JUMP, ramps.rows)


def onto_ramps(stops: Times, ramps: Ramps) -> Times:
    """What switches within a ramp does so at the input's jump."""
    if len(ramps.ends):
        ends, first = np.unique(ramps.ends, return_index=True)
        nearest = np.searchsorted((ends[1:] + ends[:-1]) / 2, stops[:, 0])
        widths = (ramps.after - ramps.before)[first[nearest]]
        stops[:, 0] = np.where(
            abs(stops[:, 0] - ends[nearest]) <= widths, ends[nearest], stops[:, 0]
        )
    return stops


def at_switches(problem: Problem, switches: Switches, moving: np.ndarray | bool) -> Times:
    """A jump within the rounding of an output time is taken to be at that time.

    Just after a jump the solution rises as t^alpha, so that rounding would show in the output.
    """
    outputs, times = np.unique(problem.times), switches.times
    nearest = outputs[np.searchsorted((outputs[1:] + outputs[:-1]) / 2, times)]
    is_near = switches.jumps & (abs(nearest - times) <= problem.time_eps * abs(times))
    # Both edges of a pulse that is narrower than that rounding must stay where they are.
    distinct = np.unique(times)
    gaps = np.diff(distinct, prepend=-np.inf, append=np.inf)
    alone = np.minimum(gaps[1:], gaps[:-1])[np.searchsorted(distinct, times)]
    times = np.where(is_near & (alone > 2 * problem.time_eps * abs(times)), nearest, times)
    return _rows(
        times - outputs[0],
        np.where(switches.singular, switches.before, np.inf),
        np.where(switches.singular, switches.after, -np.inf),
        np.where(
            moving, Onset.MOVING_JUMP, np.where(switches.jumps, Onset.JUMP, switches.singular)
        ),
        switches.rows,
    )


def in_order(*stops: Times) -> Times:
    joined = np.concatenate(stops)
    return joined[np.argsort(joined[:, 0], kind="stable")]
