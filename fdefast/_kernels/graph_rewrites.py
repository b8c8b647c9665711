"""Rewrites an f on a graph so that its phases move fewer numbers. The values stay the same."""

import functools
from collections import Counter

import numpy as np

from .graph import Edges, Graph, Indices, Terms, Value


def fused(original: Graph) -> Graph:
    """A copy in which attention stores one number for each edge and head, and no features."""
    graph, copies = original.copy(), dict[Value, Value]()
    for value in original.needed_for([original.result]):
        copy = value
        if any(copies[x] is not x for x in value.operands):
            copy = graph.add(value.reading([copies[x] for x in value.operands]))
        copies[value] = _as_dots(graph, copy) or _as_weighted(graph, copy) or copy
    graph.result = copies[original.result]
    return graph


def _selected(graph: Graph, x: Value, slots: Indices) -> Value:
    return graph.gather(len(slots), [Terms(x, slots, np.arange(len(slots)))])


def _selection(x: Value) -> Terms | None:
    """The term of a gather that only copies slots of one value."""
    is_one = len(x.terms) == 1 and np.array_equal(x.terms[0].targets, np.arange(x.width))
    return x.terms[0] if is_one else None


def _picked(graph: Graph, x: Value) -> tuple[Value, Edges] | None:
    """The value from whose rows x has one for each edge, if there is one."""
    if (term := _selection(x)) and (inner := _picked(graph, term.source)):
        return _selected(graph, inner[0], term.slots), inner[1]
    return (x.operands[0], x.edges) if x.edges and x.edges.picks else None


def _as_dots(graph: Graph, x: Value) -> Value | None:
    """For sums over the features of a[i] * b[j]."""
    if len(x.terms) != 1 or x.operands[0].op != "multiply":
        return None
    product, slots, targets = x.terms[0]
    lengths = np.bincount(targets, minlength=x.width)
    first, second = (_picked(graph, factor) for factor in product.operands)
    if not first or not second or lengths[0] < 2 or (lengths != lengths[0]).any():
        return None
    (a, i), (b, j), slots = first, second, slots[np.argsort(targets, kind="stable")]
    edges = Edges(i.columns, j.columns, i.sources, j.sources, entries=i.rows)
    return graph.dots(_selected(graph, a, slots), _selected(graph, b, slots), edges, x.width)


def _by_heads(graph: Graph, x: Value) -> Value | None:
    """One slot of x for each head, if x repeats that over the head's features."""
    if not (term := _selection(x)):
        return None
    run = np.gcd.reduce([x.width, *(np.flatnonzero(np.diff(term.slots)) + 1)])
    return _selected(graph, term.source, term.slots[::run]) if run > 1 else None


def _as_weighted(graph: Graph, x: Value) -> Value | None:
    """For the sum at each node of w * y[j], where f computes w."""
    edges = x.edges
    if not edges or not edges.scatters or x.op != "aggregate" or x.operands[0].op != "multiply":
        return None

    def summed(message: Value, weights: Value) -> Value | None:
        if picked := _picked(graph, message):
            y, j = picked
            matrix = Edges(edges.rows, j.columns, edges.targets, j.sources, entries=j.rows)
            return graph.weighted(y, weights, matrix)
        if message.op in ("add", "subtract") and all(_picked(graph, y) for y in message.operands):
            return graph.apply(
                message.op, *filter(None, [summed(y, weights) for y in message.operands])
            )
        return None

    for message, factor in (x.operands[0].operands, x.operands[0].operands[::-1]):
        if weights := _by_heads(graph, factor):
            for place in edges.weights:
                given = _selected(graph, graph.rows(place, 1), np.zeros(weights.width, np.int64))
                weights = graph.apply("multiply", weights, given)
            if result := summed(message, weights):
                return result
    return None


def scale_before_products(graph: Graph) -> None:
    """Turns a result such as c (A y - y) into A (c y) - c y, for the sake of the reverse.

    That then applies A's transpose to the seed itself, and has c's gradient without forming A y.
    """
    users = Counter(y for x in graph.needed_for([graph.result]) for y in x.operands)

    def scaled(x: Value, factors: list[Value]) -> Value:
        return functools.reduce(functools.partial(graph.apply, "multiply"), factors, x)

    def pushed(x: Value, factors: list[Value]) -> Value | None:
        """x times the factors. None if x is not linear in a product that nothing else uses."""
        if users[x] > 1:
            return None
        if x.edges and x.op in ("aggregate", "weighted") and x.edges.columns == 0:
            y, *weights = x.operands
            numbers = [_as_number(graph, factor, w.width) for w in weights for factor in factors]
            if numbers and all(numbers):  # the weights are the fewer
                return graph.weighted(y, scaled(weights[0], [*filter(None, numbers)]), x.edges)
            return graph.add(x.reading([scaled(y, factors), *weights]))
        if x.op in ("add", "subtract") and all(y.width for y in x.operands):
            terms = [pushed(y, factors) for y in x.operands]
            if any(terms):
                pairs = zip(terms, x.operands, strict=True)
                return graph.apply(x.op, *(term or scaled(y, factors) for term, y in pairs))
        if x.op == "multiply":
            factor, other = x.operands if x.operands[0].op == "constant" else x.operands[::-1]
            if factor.op == "constant":
                return pushed(other, [*factors, factor])
        return None

    graph.result = pushed(graph.result, []) or graph.result


def _as_number(graph: Graph, constant: Value, width: int) -> Value | None:
    """The constant with another width, if all its slots hold one number."""
    places = constant.places
    assert places is not None
    if (places != places[0, 0]).any():
        return None
    return graph.constant(places[:, :width]) if constant.width else constant
