"""Smooth features of time alone that are so narrow that a step could pass over them.

They come from an op that flattens out on both sides: an exponential, a reciprocal or a high power
round an extremum of its argument, or a sigmoid where its argument passes zero.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .._kernels.graph import Value
from .evaluation import Flags, Floats
from .roots import NO_CHANGES, Changes, Region, Search
from .signals import Condition, Signals, TimeDerivatives, degrees

_WIDEST = 1 / 20  # of the span. A step's nodes are closer than this, so they see wider features.
DROP = 3.0  # in the logarithm of its height, from a feature's middle to its edge
# Distances at which to look for the drop. One would not do, since the next pulse may lie there.
_PROBES = _WIDEST / 2 * np.array([1, 0.62, 0.38, 0.15, 0.06, 0.01])
_SUBCELLS = (1, 4, 16)  # bounds tighten as a cell is cut finer, which is cheaper than a search
# The factor that makes the argument of a sigmoid equal DROP where it has all but levelled off.
FRONTS = {"tanh": 1.0, "sigmoid": 0.5, "erf": 1.5, "exp": 0.5}


class Feature(NamedTuple):
    argument: Value
    # Its logarithm for a peak, whose middle is a maximum. A front's middle is where this is near 0.
    height: Signals
    is_front: bool
    middles: list[Condition]  # they change at every place that may be one


def features_of(derivatives: TimeDerivatives, on_time_alone: dict[Value, Flags]) -> list[Feature]:
    graph, features = derivatives.graph, []
    do: Callable[..., Value] = graph.apply
    degree = degrees(graph.needed_for([graph.result]))
    # An exponential inside one of these makes a sigmoid by hand, as in 1 / (1 + exp(-t)).
    outer = [x for x in on_time_alone if x.op in ("divide", "log", "log1p", "exp", "power")]
    inside = set(graph.needed_for([x.operands[x.op == "divide"] for x in outer]))

    def add(argument: Value, height: Value, is_front: bool, flags: Flags) -> None:
        signs = [argument] if is_front else []
        signs += [derivatives.of(argument)] if degree[argument] > 1 else []
        slots = np.flatnonzero(flags)
        if signs:
            middles = [Condition(derivatives, do("less", 0.0, x), slots) for x in signs]
            features.append(Feature(argument, Signals(graph, [height]), is_front, middles))

    for value, flags in on_time_alone.items():
        op, operands = value.op, value.operands
        if op in FRONTS and degree[operands[0]] and (op != "exp" or value in inside):
            add(operands[0], do("multiply", operands[0], FRONTS[op]), True, flags)
        if op in ("exp", "expm1"):
            add(operands[0], operands[0], False, flags)
        elif op == "power":
            height = do("multiply", operands[1], do("log", do("abs", operands[0])))
            add(operands[degree[operands[1]] > 0], height, False, flags)
    # The numerator may depend on the state.
    for value in graph.needed_for([graph.result]):
        if value.op == "divide" and (below := value.operands[1]) in on_time_alone:
            height = do("multiply", do("log", do("abs", below)), -1.0)
            add(below, height, False, on_time_alone[below])
    return features


def find_peaks(search: Search, feature: Feature) -> list[Changes]:
    region = _steep_region(search, feature)
    slots = np.intersect1d(feature.middles[0].slots, region.flags.nonzero()[2])
    if not len(slots):
        return [NO_CHANGES]
    found = [search.changes(middle, slots, region) for middle in feature.middles]
    return [changes.select(_is_narrow(search, feature, changes)) for changes in found]


def _steep_region(search: Search, feature: Feature) -> Region:
    """The cells round which the height may drop enough. An ordinary network has none."""
    numbers, middle = search.numbers, feature.middles[0]
    cuts = np.linspace(numbers.t0, search.end, round(2 / _WIDEST) + 1)
    knots = numbers.t0 + numbers.knots[:, 1:-1] if middle.reads_inputs else cuts[:0]
    cuts = np.union1d(cuts, knots)
    cells = np.arange(len(cuts) - 1)
    is_knot = np.isin(cuts, knots) & (len(knots) == 1)  # of every row
    around = np.array([cells - ~is_knot[:-1], cells, cells + ~is_knot[1:]]).clip(0, cells[-1])
    shape = (
        search.batch if middle.differs_by_row(numbers) else 1,
        len(cells),
        feature.height.width,
    )
    low, high, is_steep = np.empty(shape), np.empty(shape), np.ones(shape, bool)
    for count in _SUBCELLS:
        row, cell = np.nonzero(is_steep.any(2))
        if len(row):
            inner = np.linspace(cuts[cell], cuts[cell + 1], count + 1)
            ends = np.array([inner[:-1].ravel(), inner[1:].ravel()])
            bounds = feature.height.over(numbers, ends, np.tile(row, count), None)
            lows, highs = bounds.reshape(2, count, len(row), -1)
            low[row, cell], high[row, cell] = lows.min(0), highs.max(0)
            is_steep = ~(high[:, around].max(1) - low[:, around].min(1) <= DROP)
    return Region(cuts, is_steep)


def _is_narrow(search: Search, feature: Feature, changes: Changes) -> Flags:
    numbers, times = search.numbers, changes.times
    probes = times[:, None] + search.span * np.concatenate([[0], -_PROBES, _PROBES])
    if feature.middles[0].reads_inputs:  # steps end on the knots, so only the space between counts
        _, start, end, _ = numbers.segments(times, changes.rows.clip(0))
        probes = probes.clip(numbers.t0 + start[:, None], numbers.t0 + end[:, None])
    rows, slots = (x.repeat(probes.shape[1]) for x in (changes.rows.clip(0), changes.slots))
    heights: Floats = feature.height.at(numbers, probes.ravel(), rows, slots).reshape(probes.shape)
    middle, beside = heights[:, :1], heights[:, 1:]
    drops = abs(beside) - abs(middle) if feature.is_front else middle - beside
    early, late = np.split(drops > DROP, 2, axis=1)
    return np.logical_and(early.any(1), late.any(1))
