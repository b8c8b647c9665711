"""The gradient that comes from moving the time of a jump.

A jump of f by J at t* adds -mu . J to dLoss/dt*, and a margin g that passes its level there gives
dt*/dp = -(dg/dp) / (dg/dt).

Switches that flip together are flipped one after another, in the graph's order. Each is credited
with the change of f since the one before it, so the shares add up to the whole jump.
"""

import numpy as np
import torch

from .._kernels import derivatives
from .._kernels.graph import Graph, Indices, Value
from .analysis import Analysis, analyse, places_of
from .evaluation import Flags, Floats, Numbers, Points, as_floats, outcome, parts, total_width
from .find import Switches
from .signals import STEPS, Condition


def moving(
    graph: Graph, switches: Switches, learnt_mask: torch.Tensor, samples_learnt: bool
) -> Flags:
    """The jumps whose time may depend on the learnt places of the pool, or on learnt samples."""
    if not switches.jumps.any():
        return switches.jumps
    analysis, learnt = analyse(graph), learnt_mask.numpy()
    places = analysis.traits.time_places
    if not (samples_learnt and analysis.reads_inputs) and not learnt[places].any():
        return np.zeros_like(switches.jumps)

    def moves(condition: Condition) -> bool:
        reached = {condition.margin}
        for value in reversed(condition.signals.values):
            if value in reached and value.op not in STEPS and value.op != "detach":
                reached.update(value.operands[value.op == "where" :])
        places = places_of(list(reached))
        is_learnt = learnt[places[places < graph.pool_size]].any()
        return bool(is_learnt or (samples_learnt and graph.inputs in reached))

    return switches.jumps & np.array(list(map(moves, analysis.conditions)))[switches.conditions]


def switch_gradients(
    graph: Graph,
    switches: Switches,
    chosen: Indices,
    pool: torch.Tensor,
    knots: Floats,
    samples: torch.Tensor | None,
    states: torch.Tensor,
    costates: torch.Tensor,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The gradients of all places in the pool, and of the samples if a chosen jump reads them.

    `states` and `costates` are (chosen, batch, width): y at each chosen jump, and the gradient of
    an impulse added to f there.
    """
    analysis, chosen = analyse(graph), np.asarray(chosen)
    numbers = Numbers.of(analysis.graph, pool, switches.t0, knots, samples)
    y, mu = as_floats(states), as_floats(costates)
    before, after, counts = _groups(switches)
    of_pool, of_samples = np.zeros(len(pool)), None
    rows = switches.rows[chosen, None]
    applies = ((rows < 0) | (rows == np.arange(y.shape[1]))) & counts[chosen, None]
    for index in np.unique(switches.conditions[chosen]):
        condition = analysis.conditions[index]
        reverse = _Reverse(analysis, condition)
        if condition.reads_inputs and of_samples is None:
            of_samples = np.zeros_like(numbers.samples)
        all_own, all_rows = np.nonzero(applies & (switches.conditions[chosen, None] == index))
        for part in parts(len(all_own), total_width(analysis.values)):
            own, rows = all_own[part], all_rows[part]
            entries = chosen[own]
            slots, sides = switches.slots[entries], np.array([before[entries], after[entries]])
            with np.errstate(all="ignore"):
                jumps = _jumps(analysis, numbers, condition.value, sides, rows, slots, y[own, rows])
                times, slopes = _slopes(numbers, condition, switches, entries, rows)
                weights = np.where(slopes != 0, (mu[own, rows] * jumps).sum(1) / slopes, 0.0)
                points = Points(reverse.numbers(pool, numbers), times, rows)
                reverse.accumulate(points, slots, weights, of_pool, of_samples)
    return torch.from_numpy(of_pool), None if of_samples is None else torch.from_numpy(of_samples)


def _groups(switches: Switches) -> tuple[Floats, Floats, Flags]:
    """For each entry, the times round all that coincide with it; and whether it counts, which is
    once in a group for each row and slot of a condition."""
    order = np.argsort(switches.before, kind="stable")
    before, after = switches.before[order], np.maximum.accumulate(switches.after[order])
    breaks = before[1:] >= after[:-1]
    groups = np.empty(len(order), np.int64)
    groups[order] = np.append(0, breaks.cumsum())
    keys = np.array([groups, switches.conditions, switches.rows, switches.slots])
    order = np.lexsort(keys)
    counts = np.empty(len(order), bool)
    counts[order] = np.append(True, np.diff(keys[:, order]).any(0))
    return before[np.append(True, breaks)][groups], after[np.append(breaks, True)][groups], counts


def _jumps(
    analysis: Analysis,
    numbers: Numbers,
    switch: Value,
    sides: Floats,
    rows: Indices,
    slots: Indices,
    states: Floats,
) -> Floats:
    """The change of f when this slot of the switch flips, after those that come before it."""
    graph, values = analysis.graph, analysis.values
    early, late = (Points(numbers, times, rows) for times in sides)
    timed = {x: flags for x, flags in analysis.on_time_alone.items() if x in analysis.switches}
    needed = graph.needed_for(list(timed))
    old, new = early.evaluate(needed), late.evaluate(needed)
    earlier = set(values[: values.index(switch)])
    flips = {x: outcome(x, old) != outcome(x, new) for x in timed}

    def result(flipped: Indices) -> Floats:
        def amend(value: Value, computed: Floats) -> Floats:
            if value not in timed:
                return computed
            is_due = (
                np.arange(value.width) < flipped[:, None] if value is switch else value in earlier
            )
            # One that ends as it began must not flicker because its operand is a rounding off.
            is_set = np.where(flips[value], is_due, value.op != "remainder")
            return np.where(is_set & timed[value], new[value], computed)

        return early.evaluate(values, {graph.state: states}, amend)[graph.result]

    return result(slots + 1) - result(slots)


def _slopes(
    numbers: Numbers, condition: Condition, switches: Switches, entries: Indices, rows: Indices
) -> tuple[Floats, Floats]:
    """A time beside each root and the margin's slope there, on the steeper side of any kink."""
    sides, slots = (switches.before[entries], switches.after[entries]), switches.slots[entries]
    slopes = [condition.with_slope.at(numbers, times, rows, slots)[2] for times in sides]
    early, late = (np.where(np.isfinite(x), x, 0.0) for x in slopes)
    is_late = abs(late) >= abs(early)
    return np.where(is_late, sides[1], sides[0]), np.where(is_late, late, early)


class _Reverse:
    """The vector-Jacobian product of a condition's margin."""

    def __init__(self, analysis: Analysis, condition: Condition) -> None:
        self.graph = graph = analysis.graph.copy()
        graph.result = condition.margin
        self.reverse = reverse = derivatives.reverse(graph, lambda _: True, condition.reads_inputs)
        factors = [x for outer in reverse.outer_products for x in outer.operands]
        results = [*filter(None, [reverse.inputs]), *reverse.constants.values(), *factors]
        self.values = graph.needed_for(results)

    def numbers(self, pool: torch.Tensor, numbers: Numbers) -> Numbers:
        return numbers._replace(pool=Numbers.of(self.graph, pool, 0, numbers.knots, None).pool)

    def accumulate(
        self,
        points: Points,
        slots: Indices,
        weights: Floats,
        of_pool: Floats,
        of_samples: Floats | None,
    ) -> None:
        reverse, count = self.reverse, len(slots)
        seeds = np.where(np.arange(reverse.seed.width) == slots[:, None], weights[:, None], 0.0)
        arrays = points.evaluate(self.values, {reverse.seed: seeds})

        def read(value: Value) -> Floats:
            # A slot without a seed adds nothing, even where its own slope is infinite.
            x = np.broadcast_to(arrays[value], (count, value.width))
            return np.where(np.isnan(x) & np.isfinite(weights)[:, None], 0.0, x)

        for constant, gradient in reverse.constants.items():
            assert constant.places is not None
            if constant.width:  # the others are Python numbers
                places = constant.places[points.rows if len(constant.places) > 1 else [0] * count]
                in_tensors = places < self.graph.pool_size
                np.add.at(of_pool, places[in_tensors], read(gradient)[in_tensors])
        for outer in reverse.outer_products:
            assert outer.matrix
            offset, rows, columns, transposed, bias = outer.matrix
            left = read(outer.operands[0]).reshape(-1, rows)
            product = left.T @ read(outer.operands[1]).reshape(-1, columns)
            of_pool[offset : offset + product.size] += (
                product.T if transposed else product
            ).ravel()
            if bias is not None:
                of_pool[bias : bias + rows] += left.sum(0)
        if reverse.inputs:
            assert of_samples is not None
            first, _, _, share = points.segment
            row = points.rows % len(of_samples)
            for knot, weight in ((first, 1 - share), (first + 1, share)):
                np.add.at(of_samples, (row, knot), weight[:, None] * read(reverse.inputs))
