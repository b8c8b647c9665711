"""The derivative of every op, and the reverse of a whole graph."""

import math
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

from .graph import Graph, Indices, Terms, Value

# Ops through which no gradient passes.
_FLAT = frozenset({"less", "less_equal", "equal", "floor", "floor_divide", "detach", "largest"})
# And the operands that only choose.
_CHOOSERS = frozenset({("where", 0), ("relu_slope", 0)})


def times_slope(graph: Graph, y: Value, which: int, g: Value) -> Value:
    """g times the derivative of the elementwise y in one of its operands, with torch's choices
    at kinks."""
    do = graph.apply
    a, b = y.operands[0], y.operands[-1]
    match y.op, which:
        case ("add" | "spread" | "sloped", _) | ("subtract" | "remainder" | "single", 0):
            return g
        case "subtract", 1:
            return do("subtract", 0.0, g)
        case "multiply", _:
            return do("multiply", g, y.operands[1 - which])
        case "divide", 0:
            return do("divide", g, b)
        case "divide", 1:
            return do("multiply", do("divide", g, b), do("subtract", 0.0, y))
        case "remainder", 1:
            return do("multiply", g, do("subtract", 0.0, do("floor_divide", a, b)))
        case "power", 0:
            slope = do("multiply", b, do("power", a, do("subtract", b, 1.0)))
            return do("multiply", g, do("where", b, slope, 0.0))
        case "power", 1:
            return do("multiply", g, do("where", a, do("multiply", y, do("log", a)), 0.0))
        case "where", 1:
            return do("where", a, g, 0.0)
        case "where", 2:
            return do("where", a, 0.0, g)
        case "abs", _:
            return do("multiply", g, do("subtract", do("less", 0.0, a), do("less", a, 0.0)))
        case "sqrt", _:
            return do("divide", g, do("add", y, y))
        case "exp", _:
            return do("multiply", g, y)
        case "expm1", _:
            return do("multiply", g, do("add", y, 1.0))
        case "log", _:
            return do("divide", g, a)
        case "log2" | "log10", _:
            return do("divide", g, do("multiply", a, math.log(2 if y.op == "log2" else 10)))
        case "log1p", _:
            return do("divide", g, do("add", a, 1.0))
        case "sin", _:
            return do("multiply", g, do("cos", a))
        case "cos", _:
            return do("multiply", g, do("subtract", 0.0, do("sin", a)))
        case "erf", _:
            bell = do("exp", do("multiply", a, do("subtract", 0.0, a)))
            return do("multiply", g, do("multiply", bell, 2 / math.sqrt(math.pi)))
        case "mittag_leffler", _:
            slope = do(f"mittag_leffler_by_{('z', 'alpha', 'beta')[which]}", *y.operands)
            return do("where", g, do("multiply", g, slope), 0.0)  # it may overflow where unused
        case "relu" | "tanh" | "sigmoid" | "elu", _:
            return do(f"{y.op}_slope", y, g)
        case "relu_slope" | "tanh_slope" | "sigmoid_slope" | "elu_slope", 1:
            return do(y.op, a, g)
        case "tanh_slope", 0:
            return do("multiply", do("multiply", g, b), do("multiply", a, -2.0))
        case "sigmoid_slope", 0:
            return do("multiply", do("multiply", g, b), do("subtract", 1.0, do("add", a, a)))
        case "elu_slope", 0:
            return do("where", do("less", 0.0, a), 0.0, do("multiply", g, b))
    raise AssertionError(f"no derivative for operand {which} of {y.op}")


def differentiated_for(graph: Graph, result: Value) -> list[Value]:
    """The values that a gradient of `result` reaches."""
    return graph.needed_for([result], {x for x in graph.values if x.op in _FLAT})


def gated_kinks(graph: Graph, forward: list[Value]) -> set[Value]:
    """The ReLUs, absolute values and two-way choices whose slopes may be gates.

    A gate passes gradients on the wrong side of its kink too, so no root or logarithm may follow.
    And the gates of nested choices on one margin, as in a maximum, would multiply.
    """
    singular: set[Value] = set()
    for value in reversed(forward):
        if value.op in ("sqrt", "log", "log2", "log10", "power") or (
            value in singular and not value.matrix
        ):
            singular.update(value.operands)
        elif value.op == "divide":
            singular.add(value.operands[1])
    choices = {x for x in forward if x.op == "where"}
    nested = {
        y
        for x in choices
        for branch in choices.intersection(x.operands)
        if set(x.operands[0].operands) == set(branch.operands[0].operands)
        for y in (x, branch)
    }
    bends = {x for x in graph.kinks if x.op in ("relu", "abs")}
    kinks = {x for x in graph.kinks if x.op in ("less", "less_equal")}
    return (bends | {x for x in choices - nested if x.operands[0] in kinks}) - singular


def _times_gate(graph: Graph, y: Value, which: int, g: Value, gates: list[Value]) -> Value:
    """As times_slope. A gate is a copy of a margin, which the solver replaces by its step."""
    do = graph.apply

    def gate(margin: Value) -> Value:
        copy = Value("detach", margin.width, (margin, *do("add", margin, 0.0).operands[1:]))
        if (known := graph.add(copy, ("gate", margin))) is copy:
            gates.append(copy)
        return known

    x = y.operands[0]
    if y.op == "relu":
        return do("multiply", g, gate(x))
    if y.op == "abs":
        return do("multiply", g, do("subtract", gate(x), gate(do("subtract", 0.0, x))))
    is_strict = x.op == "less"
    step = gate(do("subtract", *(x.operands[::-1] if is_strict else x.operands)))
    return do("multiply", g, step if is_strict == (which == 1) else do("subtract", 1.0, step))


class Reverse(NamedTuple):
    """The values that turn `seed`, the gradient of a graph's result, into the other gradients."""

    seed: Value
    state: Value
    inputs: Value | None
    constants: dict[Value, Value]
    outer_products: list[Value]  # for matrices and biases, and for the entries of sparse ones
    gates: list[Value]  # see csrc/collocation/gates.h


def reverse(
    graph: Graph, is_learnt: Callable[[Indices], bool], of_inputs: bool, with_gates: bool = False
) -> Reverse:
    """Extend the graph by its reverse. `is_learnt` says if places in the pool need gradients."""
    forward = graph.needed_for([graph.result])
    gated, gates = gated_kinks(graph, forward) if with_gates else set(), list[Value]()

    def has_learnt_numbers(value: Value) -> bool:
        if value.matrix:
            return is_learnt(value.matrix.starts())
        return value.places is not None and is_learnt(value.places)

    active = {graph.state, graph.inputs} if of_inputs else {graph.state}
    for value in forward:
        if has_learnt_numbers(value) or (
            value.op not in _FLAT and not active.isdisjoint(value.operands)
        ):
            active.add(value)

    whole: dict[Value, list[Value]] = defaultdict(list)
    scattered: dict[Value, list[Terms]] = defaultdict(list)

    def gradient(value: Value) -> Value:
        parts = whole[value]
        if scattered[value] or not parts:
            parts = [*parts, graph.gather(value.width, scattered[value])]
        return graph.total(parts)

    seed = graph.add(Value("seed", graph.result.width))
    whole[graph.result].append(seed)
    constants, outer_products = {}, []
    for value in reversed(forward):
        is_leaf = value in (graph.state, graph.inputs)
        if is_leaf or value not in active or not (whole[value] or scattered[value]):
            continue
        g = gradient(value)
        if value.op in ("constant", "rows"):
            constants[value] = g
        elif value.matrix:
            (x,) = value.operands
            if has_learnt_numbers(value):
                outer_products.append(graph.add(Value("outer", 0, (g, x), matrix=value.matrix)))
            whole[x].append(graph.linear(g, value.matrix.transpose()))
        elif value.edges and value.op == "weighted":
            x, weights = value.operands
            whole[x].append(graph.weighted(g, weights, value.edges.transpose()))
            whole[weights].append(graph.dots(g, x, value.edges, weights.width))
        elif value.edges and value.op == "dots":
            a, b = value.operands
            whole[a].append(graph.weighted(b, g, value.edges))
            whole[b].append(graph.weighted(a, g, value.edges.transpose()))
        elif value.edges:
            (x,) = value.operands
            partner = x if has_learnt_numbers(value) else None
            whole[x].append(graph.aggregate(g, value.edges.transpose(), partner))
            outer_products += whole[x][-1:] if partner else []
        elif value.op == "gather":
            for source, slots, targets in value.terms:
                scattered[source].append(Terms(g, targets, slots))
        else:
            for which, operand in enumerate(value.operands):
                if operand in active and (value.op, which) not in _CHOOSERS:
                    whole[operand].append(
                        _times_gate(graph, value, which, g, gates)
                        if value in gated and value.operands[0].width
                        else times_slope(graph, value, which, g)
                    )
    inputs = gradient(graph.inputs) if of_inputs else None
    return Reverse(seed, gradient(graph.state), inputs, constants, outer_products, gates)


def changes_through_operands(
    graph: Graph, value: Value, changes: dict[Value, Value], gates: list[Value] | None = None
) -> list[Value]:
    """The terms of a value's change, for those of earlier values. With `gates`, it is gated."""
    moved = [
        (which, changes[x])
        for which, x in enumerate(value.operands)
        if x in changes and value.op not in _FLAT and (value.op, which) not in _CHOOSERS
    ]
    if value.matrix:
        return [graph.linear(change, value.matrix._replace(bias=None)) for _, change in moved]
    if value.op == "gather" and moved:
        terms = [value.terms[which]._replace(source=change) for which, change in moved]
        return [graph.gather(value.width, terms)]
    if gates is not None and value.operands[0].width:
        return [_times_gate(graph, value, which, change, gates) for which, change in moved]
    return [times_slope(graph, value, which, change) for which, change in moved]


def tangent(graph: Graph, with_gates: bool) -> Reverse:
    """Extend the graph by its Jacobian in the state, where `reverse` has the transpose."""
    forward = graph.needed_for([graph.result])
    gated, gates = gated_kinks(graph, forward) if with_gates else set(), list[Value]()
    seed = graph.add(Value("seed", graph.state.width))
    changes = {graph.state: seed}
    for value in forward:
        own = gates if value in gated else None
        if parts := changes_through_operands(graph, value, changes, own):
            changes[value] = graph.total(parts)
    result = changes.get(graph.result) or graph.gather(graph.result.width, [])
    return Reverse(seed, result, None, {}, [], gates)


def reused(graph: Graph, reverse: Reverse, with_result: bool) -> list[Value]:
    """The computed values of the forward graph that its reverse reads."""
    forward = [*graph.needed_for([graph.result]), *reverse.gates]
    results = [reverse.state, reverse.inputs, *reverse.constants.values(), *reverse.outer_products]
    read = set(
        graph.needed_for([*filter(None, results), *[graph.result] * with_result], set(forward))
    )
    return [value for value in forward if value in read and value.operands]
