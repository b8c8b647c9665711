"""Smooth features of time alone that are so narrow that a step could pass over them.

They come from an op that flattens out on both sides: an exponential, a reciprocal or a high power
round an extremum of its argument, or a sigmoid where its argument passes zero.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .._kernels.graph import Indices, Value
from .evaluation import Flags, Floats
from .roots import NO_CHANGES, Changes, Search
from .signals import Condition, Signals, TimeDerivatives, degrees

_WIDEST = 1 / 20  # of the span. A step's nodes are closer than this, so they see wider features.
_DROP = 3.0  # in the logarithm of its height, from a feature's middle to its edge
# Distances at which to look for the drop. One would not do, since the next pulse may lie there.
_PROBES = _WIDEST / 2 * np.array([1, 0.62, 0.38, 0.15, 0.06, 0.01])
_CELLS = 160  # of the span, on which to rule out features cheaply
# The factor that makes the argument of a sigmoid equal _DROP where it has all but levelled off.
_FRONTS = {"tanh": 1.0, "sigmoid": 0.5, "erf": 1.5, "exp": 0.5}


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
        if op in _FRONTS and degree[operands[0]] and (op != "exp" or value in inside):
            add(operands[0], do("multiply", operands[0], _FRONTS[op]), True, flags)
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
    slots = _steep_slots(search, feature)
    if not len(slots):
        return [NO_CHANGES]
    found = [search.changes(middle, slots) for middle in feature.middles]
    return [changes.select(_is_narrow(search, feature, changes)) for changes in found]


def _steep_slots(search: Search, feature: Feature) -> Indices:
    """Those whose height may change fast enough. An ordinary network of t has none."""
    numbers, middle = search.numbers, feature.middles[0]
    cuts = np.linspace(numbers.t0, search.end, _CELLS + 1)
    if middle.reads_inputs:
        cuts = np.union1d(cuts, numbers.t0 + numbers.knots)
    rows = np.arange(search.batch if middle.differs_by_row(numbers) else 1)
    ends = np.tile([cuts[:-1], cuts[1:]], len(rows))
    low, high = feature.height.over(numbers, ends, rows.repeat(len(cuts) - 1), None)[0]
    is_steep = ~(high - low < _DROP / (_PROBES[0] * _CELLS + 1))
    return middle.slots[is_steep.any(0)[middle.slots]]


def _is_narrow(search: Search, feature: Feature, changes: Changes) -> Flags:
    numbers, times = search.numbers, changes.times
    probes = times[:, None] + search.span * np.concatenate([[0], -_PROBES, _PROBES])
    if feature.middles[0].reads_inputs:  # steps end on the knots, so only the space between counts
        first = numbers.segments(times)[0][:, None]
        probes = probes.clip(*(numbers.t0 + numbers.knots[first + k] for k in (0, 1)))
    rows, slots = (x.repeat(probes.shape[1]) for x in (changes.rows.clip(0), changes.slots))
    heights: Floats = feature.height.at(numbers, probes.ravel(), rows, slots).reshape(probes.shape)
    middle, beside = heights[:, :1], heights[:, 1:]
    drops = abs(beside) - abs(middle) if feature.is_front else middle - beside
    early, late = np.split(drops > _DROP, 2, axis=1)
    return np.logical_and(early.any(1), late.any(1))
