"""Functions of time within a graph, their slopes, and the conditions that they decide."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from .._kernels.derivatives import times_slope
from .._kernels.graph import Graph, Indices, Terms, Value
from .evaluation import BENDS, COMPARISONS, ROUNDINGS, Floats, Numbers, Points, parts, pick
from .intervals import Intervals, is_exact

STEPS = COMPARISONS | {"floor", "floor_divide"}  # constant between their jumps
_WHOLE = frozenset({"gather", "linear"})  # ops that read all slots of their operands


class TimeDerivatives:
    """Extends a graph by derivatives in time, between switches and with the state held still."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._slopes: dict[Value, Value | None] = {  # None stands for zero
            graph.time: graph.constant(np.array([[graph.place_of(1.0)]])),
            graph.inputs: graph.add(Value("input_slopes", graph.inputs.width)),
        }

    def of(self, result: Value) -> Value:
        for value in self.graph.needed_for([result], self._slopes):
            if value not in self._slopes:
                self._slopes[value] = None if value.op in STEPS else self._chain_rule(value)
        return self._slopes[result] or self.graph.gather(result.width, [])

    def _chain_rule(self, value: Value) -> Value | None:
        graph = self.graph
        slopes = {k: slope for k, x in enumerate(value.operands) if (slope := self._slopes[x])}
        if value.op == "where":
            slopes.pop(0, None)
        if not slopes or value.op == "detach":
            return slopes.get(0)
        if value.matrix:
            return graph.linear(slopes[0], value.matrix._replace(bias=None))
        if value.edges:
            return graph.aggregate(slopes[0], value.edges)
        if value.op == "gather":
            terms = [Terms(slope, *value.terms[k][1:]) for k, slope in slopes.items()]
            return graph.gather(value.width, terms)
        shares = [_times_slope(graph, value, k, slope) for k, slope in slopes.items()]
        return functools.reduce(functools.partial(graph.apply, "add"), shares)


def _times_slope(graph: Graph, y: Value, which: int, g: Value) -> Value:
    """As `times_slope`, but also for the ops that only derivatives have."""
    if y.op.startswith("mittag_leffler_by_"):  # unknown, so a search goes by values alone
        return graph.apply("multiply", g, math.nan)
    if not y.op.endswith("_slope"):
        return times_slope(graph, y, which, g)
    do, (a, b) = graph.apply, y.operands
    match y.op, which:
        case _, 1:
            return do(y.op, a, g)
        case "tanh_slope", _:
            factor = do("multiply", a, -2.0)
        case "sigmoid_slope", _:
            factor = do("subtract", 1.0, do("add", a, a))
        case _:  # of relu, whose result is never negative, or of elu
            factor = do("less", a, 0.0)
    return do("multiply", g, do("multiply", b, factor))


class Signals:
    """Values of one width, with all that they need."""

    def __init__(self, graph: Graph, results: Sequence[Value]) -> None:
        self.results, self.width = results, results[0].width
        self.values = graph.needed_for(list(results))
        whole = {graph.time, graph.state, graph.inputs}
        for value in reversed(self.values):
            if value.op in ("linear", "input_slopes"):
                whole.add(value)
            if value in whole or value.op in _WHOLE:
                whole.update(value.operands)
        # A slot of these affects only the same slot of the results.
        self.narrow = set(self.values) - whole
        self._cost = sum([1 if x in self.narrow else x.width for x in self.values])

    def at(self, numbers: Numbers, times: Floats, rows: Indices, slots: Indices | None) -> Floats:
        """(results, points), or (results, points, width) without `slots`."""
        return self._evaluate(Points, numbers, times, rows, slots)

    def over(self, numbers: Numbers, ends: Floats, rows: Indices, slots: Indices | None) -> Floats:
        """As `at`, for (2, points) intervals. The bounds form a new second axis."""
        return self._evaluate(Intervals, numbers, ends, rows, slots)

    def _evaluate(
        self,
        kind: type[Points],
        numbers: Numbers,
        times: Floats,
        rows: Indices,
        slots: Indices | None,
    ) -> Floats:
        width = self.width if slots is None else 1
        out = np.empty((len(self.results), *times.shape, width))
        for part in parts(len(rows), self._cost + width * len(self.narrow)):
            own = None if slots is None or self.width == 1 else slots[part]
            points = kind(numbers, times[..., part], rows[part], own, self.narrow)
            arrays = points.evaluate(self.values)
            for target, result in zip(out, self.results, strict=True):
                target[..., part, :] = arrays[result] if own is None else pick(arrays[result], own)
        return out if slots is None else out[..., 0]


class Condition:
    """An outcome in whole numbers, which changes where a margin passes a level.

    For a comparison or a kink, the outcome is 0 or 1 and the level is 0. For a rounding, the
    outcome becomes n at the level n.
    """

    def __init__(self, derivatives: TimeDerivatives, value: Value, slots: Indices) -> None:
        graph = derivatives.graph
        self.value, self.slots = value, slots  # those that depend on time alone
        self.rounds = value.op in ROUNDINGS
        operands = value.operands
        if value.op in COMPARISONS:
            outcome, self.margin = value, graph.apply("subtract", *operands[::-1])
        elif value.op in BENDS:
            outcome, self.margin = graph.apply("less", 0.0, *operands), operands[0]
        elif value.op == "floor":
            outcome, self.margin = value, operands[0]
        else:
            outcome = graph.apply("floor_divide", *operands)
            self.margin = graph.apply("divide", *operands)
        self.signals = Signals(graph, [outcome, self.margin])
        values = self.signals.values
        self.is_affine = degrees(values)[self.margin] <= 1
        self.is_exact = all(map(is_exact, values))
        self.reads_inputs = graph.inputs in values
        self.has_own_rows = any(x.places is not None and len(x.places) > 1 for x in values)
        self.with_slope = Signals(graph, [outcome, self.margin, derivatives.of(self.margin)])

    def differs_by_row(self, numbers: Numbers) -> bool:
        samples = numbers.samples
        return self.has_own_rows or (self.reads_inputs and samples is not None and len(samples) > 1)


def degrees(values: Sequence[Value]) -> dict[Value, int]:
    """Between switches and knots, 0 for what is constant in time, 1 if affine, and otherwise 2."""
    found: dict[Value, int] = {}
    for value in values:
        given = [found[x] for x in value.operands]
        highest = max(given, default=int(value.op in ("time", "inputs")))
        match value.op:
            case op if op in STEPS:
                found[value] = 0
            case "multiply":
                found[value] = min(sum(given), 2)
            case "divide":
                found[value] = 2 if given[1] else given[0]
            case "add" | "subtract" | "remainder" | "where" | "abs" | "relu" | "detach":
                found[value] = highest
            case "gather" | "linear" | "time" | "inputs" | "single":
                found[value] = highest
            case _:
                found[value] = 2 if highest else 0
    return found
