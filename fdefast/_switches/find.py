"""The switches, kinks and peaks of a recorded f that depend on time alone."""

from typing import NamedTuple

import numpy as np
import torch

from .._kernels.graph import Graph, Indices
from .analysis import Analysis, analyse
from .evaluation import Flags, Floats, Numbers
from .peaks import find_peaks
from .roots import NO_CHANGES, Search


class Switches(NamedTuple):
    """Sorted by time. Entries may coincide. The arrays may be shared: do not change them."""

    times: Floats
    before: Floats  # the machine is surely on the old side here, in float64
    after: Floats
    rows: Indices  # -1 where it holds for all
    slots: Indices
    jumps: Flags  # False for kinks and peaks
    singular: Flags  # False for peaks
    conditions: Indices  # among those of the graph's analysis; -1 for peaks
    t0: float


_NO_FLAGS = np.zeros(0, bool)
_NONE = Switches(*NO_CHANGES, _NO_FLAGS, _NO_FLAGS, NO_CHANGES.rows, 0.0)


def find_switches(
    graph: Graph,
    batch: int,
    pool: torch.Tensor,
    t0: float,
    end: float,
    knots: Floats,
    samples: torch.Tensor | None,
) -> Switches:
    """All that lie strictly between t0 and the end. `knots` are measured from t0."""
    analysis = analyse(graph)
    if not analysis.traits.has_time_switches:
        return _NONE
    numbers = Numbers.of(analysis.graph, pool, t0, knots, samples)
    # A training loop repeats the search, mostly with new numbers that it does not read.
    key = [batch, t0, end, numbers.pool[analysis.traits.time_places].tobytes()]
    if analysis.reads_inputs:
        assert numbers.samples is not None
        key += [knots.tobytes(), numbers.samples.tobytes()]
    last = analysis.last_search
    if last is None or last[0] != key:
        with np.errstate(all="ignore"):
            last = analysis.last_search = key, _search(analysis, Search(numbers, batch, end))
    return last[1]


def _search(analysis: Analysis, search: Search) -> Switches:
    found, owners = [], []
    for index, condition in enumerate(analysis.conditions):
        search.found[condition.value] = search.changes(condition, condition.slots)
        if condition.value in analysis.reported:
            found.append(search.found[condition.value])
            owners.append(index)
    for feature in analysis.features:
        found += find_peaks(search, feature)
    owners += [-1] * (len(found) - len(owners))
    columns = [np.concatenate(x) for x in zip(*found, strict=True)]
    order = np.argsort(columns[0], kind="stable")
    times, before, after, rows, slots = (x[order] for x in columns)
    conditions = np.repeat(owners, [len(x.times) for x in found])[order]
    is_switch = np.array([*(x.value in analysis.switches for x in analysis.conditions), False])
    jumps, t0 = is_switch[conditions], search.numbers.t0
    return Switches(times, before, after, rows, slots, jumps, conditions >= 0, conditions, t0)
