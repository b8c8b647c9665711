"""Jumps of a recorded f at switches that depend on the state."""

import functools

import numpy as np
import torch

from .._kernels.graph import Graph, Indices, Value
from .analysis import Analysis, analyse
from .evaluation import (
    FUNCTIONS,
    ROUNDINGS,
    Arrays,
    Floats,
    Numbers,
    Points,
    as_floats,
    outcome,
    parts,
    pick,
    total_width,
)
from .jumps import Flips, Reading


def first_state_jump(
    graph: Graph,
    pool: torch.Tensor,
    rows: range,
    times: torch.Tensor | Floats,
    states: torch.Tensor | Floats,
    knots: Floats,
    samples: torch.Tensor | None,
    eps: float,
    t0: float,
) -> float | None:
    """The time of the first jump between successive points of a solution, if there is one.

    `states` is (times, rows, width), `knots` are measured from t0, and `eps` is f's rounding.
    """
    analysis = analyse(graph)
    if not analysis.traits.has_state_switches:
        return None
    numbers, t = Numbers.of(analysis.graph, pool, t0, knots, samples), as_floats(times)
    y = as_floats(states).reshape(len(t), len(rows), -1)
    field = _Field(analysis, numbers, eps, (t[0], t[-1]))
    for part in parts(len(t) - 1, len(rows) * total_width(analysis.values)):
        nodes = slice(part.start, part.stop + 1)
        with np.errstate(all="ignore"):
            found = field.jumps(t[nodes], y[nodes], np.array(rows))
        if found:
            return min(found)
    return None


class _Field:
    def __init__(
        self, analysis: Analysis, numbers: Numbers, eps: float, limits: tuple[float, float]
    ) -> None:
        self.analysis, self.numbers, self.eps, self.limits = analysis, numbers, eps, limits
        self.of_state = {x for x in analysis.values if analysis.on_state[x].any()}
        self.switches = [x for x in analysis.graph.switches if x in self.of_state]

    def jumps(self, times: Floats, states: Floats, rows: Indices) -> list[float]:
        """Times of jumps, among them the first."""
        shape, found = states.shape[:2], []
        points = (
            times.repeat(len(rows)),
            np.tile(rows, len(times)),
            states.reshape(-1, states.shape[2]),
        )
        arrays = self._evaluate(self.analysis.graph.needed_for(self.switches), *points)
        for switch in self.switches:
            outcomes = outcome(switch, arrays).reshape(*shape, -1)
            flips = (abs(np.diff(outcomes, axis=0)) > 0) & self.analysis.on_state[switch]
            every = np.array(np.nonzero(flips))
            for part in parts(every.shape[1], total_width(self.analysis.values)):
                node, row, slots = every[:, part]
                if len(node):
                    ends = np.array([node, node + 1])
                    probe = functools.partial(self._read, switch, rows[row], slots)
                    rounds = switch.op in ROUNDINGS
                    search = Flips(
                        probe, times[ends], states[ends, row], rounds, self.limits, self.eps
                    )
                    found.append(search.first_jump())
        return [time for time in found if time is not None]

    def _evaluate(
        self, values: list[Value], times: Floats, rows: Indices, states: Floats
    ) -> Arrays:
        # Pieces that meet only to the rounding of float32 constants need that rounding beside them.
        def rounded(value: Value, x: Floats) -> Floats:
            is_single = self.eps > np.finfo(float).eps and value in self.of_state
            return FUNCTIONS["single"](x) if is_single else x

        state = self.analysis.graph.state
        given = {state: rounded(state, states)}
        return Points(self.numbers, times, rows).evaluate(values, given, rounded)

    def _read(
        self,
        switch: Value,
        rows: Indices,
        slots: Indices,
        which: Indices,
        times: Floats,
        states: Floats,
    ) -> Reading:
        arrays = self._evaluate(self.analysis.values, times, rows[which], states)
        a, b = arrays[switch.operands[0]], arrays[switch.operands[-1]]
        margins = a if switch.op == "floor" else a / b if switch.op in ROUNDINGS else b - a
        outcomes, margins = (
            pick(x, slots[which])[:, 0] for x in (outcome(switch, arrays), margins)
        )
        return Reading(outcomes, margins, arrays[self.analysis.graph.result])
