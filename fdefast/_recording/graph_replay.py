"""Replays the trace of an f on a graph, as stand_ins.py has rewritten it."""

import functools
import itertools
import math
from typing import Any

import numpy as np
import torch

from .._kernels.graph import Edges, Graph, Indices, Value
from .._kernels.phases import PerRow, PhasedProgram
from . import trace
from .graph_reductions import (
    edge_count,
    kinked_maxima,
    maximum_at_nodes,
    maximum_of_all,
    sum_of_all,
)
from .row_axes import MIXED
from .stand_ins import Product, Reduction
from .symbols import ROWS_MIXED, Builder, Symbol
from .trace import Signature, Unsupported
from .translate import Replay, Translation


@functools.lru_cache(maxsize=64)
def translate_on_graph(
    signature: Signature, numbers: int, aliases: tuple[int, ...]
) -> Translation | str:
    """The program, or the reason why there is none."""
    try:
        with torch.device("cpu"):
            return _GraphReplay(signature, numbers).translation(aliases)
    except Unsupported as reason:
        return MIXED if str(reason) == ROWS_MIXED else str(reason)


class _GraphBuilder(Builder):
    """Its batch is the stand-in rows, which may lie along any axis."""

    def along(self, axis: int, value: Value, shape: torch.Size) -> Symbol:
        """The symbol of a value, as a contiguous tensor with its rows along `axis`."""
        by_row = self.tracked(value, (shape[axis], *shape[:axis], *shape[axis + 1 :]))
        return by_row.moved("movedim", 0, axis).moved("contiguous")

    def rows_of(self, x: Symbol, axis: int) -> Value:
        return self.value(x.entries.movedim(axis, 0).reshape(self.batch, -1).numpy())

    def sum_last(self, x: Symbol) -> Symbol:
        if x.shape[-1] % self.batch == 0:  # even equal rows, since there are more than these
            raise Unsupported(MIXED)
        return super().sum_last(x)

    def value(self, by_row: Indices, run: int = 1) -> Value:
        if ((by_row < 0) & (by_row != by_row[0])).any():  # constants with rows are tracked
            raise Unsupported(MIXED)
        return super().value(by_row, run)


class _GraphReplay(Replay):
    builder: _GraphBuilder

    def _start(self, numbers: int) -> None:
        signature = self.signature
        self.rows, self.shapes, domains, counts = signature.stand_ins
        time, state, *inputs = signature.arguments
        self.axis = state.index(self.rows)
        self.per_row = [
            None if domain is None else PerRow(domain, shape.index(self.rows))
            for shape, domain in zip(signature.constants, domains, strict=True)
        ]
        # A tensor with rows has one place in the pool, which only stands for it.
        self.sizes = [
            1 if own else shape.numel()
            for shape, own in zip(signature.constants, self.per_row, strict=True)
        ]
        self.offsets = [0, *itertools.accumulate(self.sizes)]
        input_width = inputs[0][1] if inputs else 0
        graph = Graph(self.offsets[-1] + numbers + counts, state.numel() // self.rows, input_width)
        self.builder = builder = _GraphBuilder(graph, self.rows, self.offsets[-1], signature.dtype)
        now = builder.shared(builder.tracked(graph.time, (self.rows,)))
        self.tracked = [
            now.moved("expand", time).moved("clone"),
            builder.along(self.axis, graph.state, state),
            *(builder.tracked(graph.inputs, shape) for shape in inputs),
        ]

    def _finish(self, result: Symbol) -> PhasedProgram:
        self.builder.finish(result.moved("movedim", self.axis, 0))
        self.builder.graph.kinks += kinked_maxima(self.builder.graph)
        return PhasedProgram(self.builder.graph, self.axis, self.sizes, self.per_row)

    def _argument(self, x: Any) -> Any:
        match x:
            case (trace.CONSTANT, index, dtype) if own := self.per_row[index]:
                shape, place = self.signature.constants[index], self.offsets[index]
                rows = self.builder.graph.rows(place, shape.numel() // self.rows)
                return self.builder.along(own.axis, rows, shape).of(dtype)
        return super()._argument(x)

    def _run(self, func: Any, args: list[Any], kwargs: dict[str, Any], results: Any) -> None:
        indices = [index for index, _, _ in results]
        if isinstance(func, Product) and indices[0] < len(self.tracked):
            self.written.add(indices[0])
        super()._run(func, args, kwargs, results)
        if any(self.tracked[index].shape != self.shapes[index] for index in indices):
            raise Unsupported(MIXED)

    def _compute(
        self, func: Any, name: str, args: list[Any], kwargs: dict[str, Any], dtype: torch.dtype
    ) -> Symbol:
        if isinstance(func, Reduction):
            return self._reduced(func, *args)
        if not isinstance(func, Product):
            return super()._compute(func, name, args, kwargs, dtype)
        x, base, alpha, beta, values = args
        builder, edges = self.builder, func.edges
        if base is not None and (beta == 0 or (base.entries == builder.symbol(0).entries).all()):
            base = None
        if func.reduce != "sum" or (base is not None and not func.include_self):
            return self._scatter_reduced(func, x, base)
        if values is not None:
            edges = edges._replace(weights=(_weight(builder.rows_of(values, 0)),))
        rows = builder.rows_of(x, func.axis)
        value = builder.graph.aggregate(rows, edges) if edges.sources is not None else None
        result = builder.along(func.axis, value or _scattered(builder.graph, rows, edges), x.shape)
        result = result if alpha == 1 else result * alpha
        if base is None:
            return result
        base = base.moved("expand", result.shape)
        return result + (base if beta == 1 else base * beta)

    def _scatter_reduced(self, func: Product, x: Symbol, base: Symbol | None) -> Symbol:
        builder, graph, do = self.builder, self.builder.graph, self.builder.graph.apply
        rows = builder.rows_of(x, func.axis)
        own = builder.rows_of(base or builder.symbol(0).moved("expand", x.shape), func.axis)
        if func.reduce in ("amax", "amin"):
            signed = functools.partial(_signed, graph, func.reduce)
            top = maximum_at_nodes(graph, signed(rows), signed(own), func.edges, func.include_self)
            return builder.along(func.axis, signed(top), x.shape)
        value, count = _scattered(graph, rows, func.edges), edge_count(graph, func.edges, own.width)
        if func.include_self:
            value = do("divide", do("add", value, own), do("add", count, 1.0))
        else:
            if func.reduce == "mean":
                value = do("divide", value, do("where", count, count, 1.0))
            value = do("where", count, value, own)
        return builder.along(func.axis, value, x.shape)

    def _reduced(self, func: Reduction, x: Symbol, count: Symbol) -> Symbol:
        builder, graph = self.builder, self.builder.graph
        kept = [axis for axis in range(x.ndim) if axis not in func.dims]
        rows = builder.rows_of(x.moved("permute", func.dims[0], *kept, *func.dims[1:]), 0)
        shape = [
            1 if k in func.dims else n for k, n in enumerate(x.shape) if func.keepdim or k in kept
        ]
        width = math.prod(shape)
        if func.reduce in ("amax", "amin"):
            signed = functools.partial(_signed, graph, func.reduce)
            value = signed(maximum_of_all(graph, signed(rows), func.domain, width))
        else:
            value = sum_of_all(graph, rows, func.domain, width)
        result = builder.shared(builder.tracked(value, (self.rows, *shape)))
        return result / count / (rows.width // width) if func.reduce == "mean" else result


def _signed(graph: Graph, reduce: str, x: Value) -> Value:
    """A minimum is the maximum of the negatives, negated."""
    return graph.apply("multiply", x, -1.0) if reduce == "amin" else x


def _weight(x: Value) -> Any:
    """The place of the tensor with one number for each row that x repeats, if there is one."""
    if len(x.terms) == 1 and np.array_equal(x.terms[0].targets, np.arange(x.width)):
        x = x.operands[0]
    return int(x.places[0, 0]) if x.op == "rows" and x.places is not None and x.width == 1 else None


def _factored(x: Value) -> tuple[Value, Value] | None:
    """x as a message times a factor that is a weight or is the same for all edges."""
    if x.op == "multiply":
        for message, factor in (x.operands, x.operands[::-1]):
            is_factor = factor.op == "constant" or _weight(factor) is not None
            if is_factor and message.op != "constant":
                return message, factor
    return None


def _is_linear(x: Value) -> bool:
    """Whether x is a weighted sum of rows that were picked from elsewhere."""
    if x.op in ("add", "subtract"):
        return all(map(_is_linear, x.operands))
    if parts := _factored(x):
        return _is_linear(parts[0])
    return x.edges is not None and x.edges.picks


def _scattered(graph: Graph, x: Value, edges: Edges) -> Value:
    """The sum of the messages x at their targets. Linear ones are never written out."""
    if x.edges and x.edges.picks:
        fused = edges._replace(columns=x.edges.columns, sources=x.edges.sources)
        return graph.aggregate(x.operands[0], fused)
    if parts := _factored(x):
        message, factor = parts
        if factor.op == "constant":
            return graph.apply("multiply", _scattered(graph, message, edges), factor)
        return _scattered(graph, message, edges._replace(weights=(*edges.weights, _weight(factor))))
    if _is_linear(x):
        return graph.apply(x.op, *(_scattered(graph, term, edges) for term in x.operands))
    return graph.aggregate(x, edges)
