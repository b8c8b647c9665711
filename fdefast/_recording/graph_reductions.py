"""Sums, means and maxima over the edges of each node, or over all rows.

A maximum is the op "largest", which has no gradient. Around it, "sloped" gives it that of the mean
of the operands that attain it, which is how torch shares a gradient among ties.
"""

import numpy as np

from .._kernels.derivatives import differentiated_for
from .._kernels.graph import ONE_ROW, Edges, Graph, Terms, Value


def _widened(graph: Graph, x: Value, width: int) -> Value:
    """Each slot of x repeated, to fill `width`."""
    slots = np.arange(x.width).repeat(width // x.width)
    return graph.gather(width, [Terms(x, slots, np.arange(width))])


def _run_sums(graph: Graph, x: Value, width: int) -> Value:
    """The transpose of `_widened`."""
    targets = np.arange(width).repeat(x.width // width)
    return graph.gather(width, [Terms(x, np.arange(x.width), targets)])


def _larger(graph: Graph, a: Value, b: Value) -> Value:
    """Without a gradient. A NaN in either comes through."""
    do = graph.apply
    kept = do("where", do("less", a, b), b, do("where", do("equal", b, b), a, b))
    return do("detach", kept, 0.0)


def edge_count(graph: Graph, edges: Edges, width: int) -> Value:
    """Of each node, in every slot."""
    one = graph.constant(np.array([[graph.place_of(1.0)]]))
    return _widened(graph, graph.aggregate(one, edges), width)


def maximum_at_nodes(
    graph: Graph, x: Value, base: Value, edges: Edges, include_self: bool
) -> Value:
    """As scatter_reduce has it. There even a base that is left out takes its share of a tie."""
    do, count = graph.apply, edge_count(graph, edges, x.width)
    if x.edges and x.edges.picks:
        direct = edges._replace(columns=x.edges.columns, sources=x.edges.sources)
        top = graph.largest(x.operands[0], direct)
    else:
        top = graph.largest(x, edges)
    if include_self:
        top = _larger(graph, top, base)
    else:
        top = do("where", count, top, do("detach", base, 0.0))
    attains = do("equal", x, graph.aggregate(top, edges.transpose()))
    base_attains = do("equal", base, top)
    own = do("where", base_attains, base, 0.0)
    total = do(
        "add",
        graph.aggregate(do("where", attains, x, 0.0), edges),
        own if include_self else do("where", count, 0.0, own),
    )
    ties = do("add", graph.aggregate(attains, edges), base_attains)
    return do("sloped", top, 0.0, do("divide", total, ties))


def sum_of_all(graph: Graph, x: Value, domain: int, width: int) -> Value:
    """Over the rows, and over the runs of slots that make x wider than `width`."""
    total = graph.aggregate(_run_sums(graph, x, width), Edges(ONE_ROW, domain, None, None))
    return graph.apply("spread", total)


def maximum_of_all(graph: Graph, x: Value, domain: int, width: int) -> Value:
    """Likewise."""
    do, top = graph.apply, x
    while (run := top.width // width) > 1:
        slots, half = np.arange(top.width).reshape(width, run), (run + 1) // 2
        low, high = (
            graph.gather(part.size, [Terms(top, part.ravel(), np.arange(part.size))])
            for part in (slots[:, :half], slots[:, -half:])
        )
        top = _larger(graph, low, high)
    top = do("spread", graph.largest(top, Edges(ONE_ROW, domain, None, None)))
    attains = do("equal", x, _widened(graph, top, x.width))
    total = sum_of_all(graph, do("where", attains, x, 0.0), domain, width)
    return do("sloped", top, 0.0, do("divide", total, sum_of_all(graph, attains, domain, width)))


def kinked_maxima(graph: Graph) -> list[Value]:
    """Those through which the state has a gradient. A detached one only steadies a softmax."""
    maxima = [x for x in differentiated_for(graph, graph.result) if x.op == "sloped"]
    return [x for x in maxima if graph.state in differentiated_for(graph, x)]
