"""Stand-ins for f's tensors, whose entries say where each number comes from.

Indexing, stacking and reshaping are replayed on these by torch itself, so views and in-place
writes behave as they did in f. Arithmetic checks that all trajectories are treated alike and apart,
and adds one value to the graph.

An entry is (row << 32) + slot for a tracked number, and -1 - place for one in the pool.
"""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from .._kernels.graph import Graph, Indices, Matrix, Terms, Value
from .trace import Unsupported

_ROW = 32
ROWS_MIXED = "it mixes the rows of the batch, or treats them differently"
_EMPTY = "it computes with an empty tensor"
_MOST_ENTRIES = 1 << 27
_COMPARISONS = frozenset({"less", "less_equal", "equal"})
_STEPS = _COMPARISONS | {"floor", "remainder", "floor_divide"}
_SELECTIONS = frozenset({"where", "floor", "abs", "relu", "detach"})  # they make no new digits
_BENDS = frozenset({"relu", "abs", "elu"})


class Symbol:
    def __init__(
        self, builder: "Builder", entries: torch.Tensor, offset: int | None = None
    ) -> None:
        self.builder, self.entries = builder, entries
        self.offset = offset  # in the pool, where this is a whole constant tensor
        self.dtype = builder.dtype  # of f's tensor; a rule's own symbols keep the state's

    def of(self, dtype: torch.dtype) -> "Symbol":
        self.dtype = dtype
        return self

    @property
    def shape(self) -> torch.Size:
        return self.entries.shape

    @property
    def ndim(self) -> int:
        return self.entries.ndim

    def moved(self, how: str, *arguments: Any) -> "Symbol":
        return Symbol(self.builder, getattr(self.entries, how)(*arguments))

    def apply(self, op: str, *others: Any) -> "Symbol":
        return self.builder.apply(op, self, *others)

    def __add__(self, other: Any) -> "Symbol":
        return self.apply("add", other)

    def __sub__(self, other: Any) -> "Symbol":
        return self.apply("subtract", other)

    def __rsub__(self, other: Any) -> "Symbol":
        return self.builder.apply("subtract", other, self)

    def __mul__(self, other: Any) -> "Symbol":
        return self.apply("multiply", other)

    def __truediv__(self, other: Any) -> "Symbol":
        return self.apply("divide", other)

    def __rtruediv__(self, other: Any) -> "Symbol":
        return self.builder.apply("divide", other, self)

    def __neg__(self) -> "Symbol":
        return self * -1

    def __lt__(self, other: Any) -> "Symbol":
        return self.apply("less", other)

    def __le__(self, other: Any) -> "Symbol":
        return self.apply("less_equal", other)

    def __gt__(self, other: Any) -> "Symbol":
        return self.builder.apply("less", other, self)

    def __ge__(self, other: Any) -> "Symbol":
        return self.builder.apply("less_equal", other, self)

    __radd__, __rmul__ = __add__, __mul__


class Builder:
    """Grows a graph from arithmetic on symbols."""

    def __init__(self, graph: Graph, batch: int, tensor_places: int, dtype: torch.dtype) -> None:
        self.graph, self.batch, self.dtype = graph, batch, dtype
        self.unrounded: list[Value] = []  # values that are right only if nothing in them rounds
        self._working_dtype = dtype
        self._singles: set[Value] = set()  # known to fit float32
        self._tensor_places = tensor_places  # Python numbers come after these
        self._row_parts = np.arange(batch)[:, None] << _ROW
        self._first_slots: dict[Value, int] = {}
        self._slot_count = 0
        self._shared_slots: list[int] = []  # equal in all rows, so row 0's entry stands for any
        self._steps: list[Value] | None = graph.switches  # where the ops in _STEPS are listed

    @contextlib.contextmanager
    def continuous(self, smooth: bool = False) -> Iterator[None]:
        """Within this, comparisons only choose between pieces that meet, at a kink or smoothly."""
        outer = self._steps
        self._steps = None if smooth or outer is None else self.graph.kinks
        try:
            yield
        finally:
            self._steps = outer

    @contextlib.contextmanager
    def working_in(self, dtype: torch.dtype) -> Iterator[None]:
        """Within this, arithmetic is that of `dtype`: the state's, float32, or integers."""
        self._working_dtype = dtype
        try:
            yield
        finally:
            self._working_dtype = self.dtype

    def tracked(self, value: Value, shape: tuple[int, ...], order: Indices | None = None) -> Symbol:
        """The symbol of a value. `order` lists its positions, row by row."""
        if value not in self._first_slots:
            self._first_slots[value] = self._slot_count
            self._slot_count += value.width
        by_row = (self._row_parts + (self._first_slots[value] + np.arange(value.width))).ravel()
        if order is not None:
            by_row[order] = by_row.copy()
        return Symbol(self, torch.from_numpy(by_row.reshape(shape)))

    def constant(self, offset: int, shape: tuple[int, ...]) -> Symbol:
        entries = -1 - offset - np.arange(math.prod(shape))
        return Symbol(self, torch.from_numpy(entries.reshape(shape)), offset)

    def symbol(self, x: Symbol | float) -> Symbol:
        return x if isinstance(x, Symbol) else self.constant(self.graph.place_of(float(x)), ())

    def shared(self, x: Symbol) -> Symbol:
        """x[0], where the rows of x are known to be equal. Every row may then use it."""
        self._shared_slots += x.entries[0].flatten().tolist()
        return x.moved("select", 0, 0)

    def _belongs_to_no_row(self, shape: tuple[int, ...], *entries: Any) -> bool:
        """Whether these are all shared or constant, and none of their axes can be the batch."""
        return (
            bool(self._shared_slots)
            and self.batch not in shape
            and all(((x < 0) | np.isin(x, self._shared_slots)).all() for x in entries)
        )

    def _for_each_row(self, x: Symbol | float, shape: tuple[int, ...]) -> Symbol:
        return self.symbol(x).moved("expand", self.batch, *shape)

    def apply(self, op: str, *operands: Symbol | float) -> Symbol:
        entries = np.broadcast_arrays(*(self.symbol(x).entries.numpy() for x in operands))
        shape = entries[0].shape
        if math.prod(shape) > _MOST_ENTRIES:
            raise Unsupported("its intermediate results are so large that calling it is faster")
        if self._belongs_to_no_row(shape, *entries):
            return self.shared(self.apply(op, *(self._for_each_row(x, shape) for x in operands)))
        order = self._order(np.maximum.reduce([self._unless_shared(x) for x in entries]))
        by_row = [self._by_row(x.reshape(-1, 1), order) for x in entries]
        values = [self._number(x) or self.value(x) for x in by_row]
        if not any(value.width for value in values):
            values[0] = self.value(by_row[0])
        rounds = self._working_dtype.is_floating_point and self._working_dtype is not self.dtype
        result = self.graph.apply(op, *map(self._single, values) if rounds else values)
        if self._steps is not None and op in _STEPS:
            self._steps.append(result)
        elif self._steps is not None and op in _BENDS:
            self.graph.kinks.append(result)
        if op in _COMPARISONS or (rounds and op in _SELECTIONS):
            self._singles.add(result)
        if not self._working_dtype.is_floating_point:
            self.unrounded += [value for value in values if value.op == "constant"]
            self.unrounded += [result] if op in ("add", "subtract", "multiply") else []
        return self.tracked(self._single(result) if rounds else result, shape, order)

    def finish(self, result: Symbol) -> None:
        """Gives the graph its result, and lists once each switch and kink that this depends on."""
        graph = self.graph
        graph.result = self.value(result.entries.reshape(self.batch, -1).numpy())
        needed, switches = graph.needed_for([graph.result]), set(graph.switches)
        kinks = set(graph.kinks) - switches
        graph.switches = [value for value in needed if value in switches]
        graph.kinks = [value for value in needed if value in kinks]

    def sum_last(self, x: Symbol) -> Symbol:
        if self._belongs_to_no_row(x.shape[:-1], x.entries.numpy()):
            return self.shared(self.sum_last(self._for_each_row(x, x.shape)))
        by_row, order = self._vectors(x)
        length = x.shape[-1]
        total = self.value(by_row, length)
        if self._working_dtype is not self.dtype:
            self.unrounded.append(total)
        return self.tracked(total, x.shape[:-1], order)

    def linear(self, x: Symbol, matrix: Matrix) -> Symbol:
        """The matrix applied along the last axis."""
        if self._belongs_to_no_row(x.shape[:-1], x.entries.numpy()):
            return self.shared(self.linear(self._for_each_row(x, x.shape), matrix))
        by_row, order = self._vectors(x)
        if order is not None:
            order = (order[:, None] * matrix.rows + np.arange(matrix.rows)).ravel()
        value = self.graph.linear(self.value(by_row), matrix)
        return self.tracked(value, (*x.shape[:-1], matrix.rows), order)

    def value(self, by_row: Indices, run: int = 1) -> Value:
        """The value whose slots are the sums of each `run` columns of (batch, width) entries."""
        if self._shared_slots:
            by_row = by_row + self._row_parts * np.isin(by_row, self._shared_slots)
        first = by_row[0]
        tracked = first >= 0
        expected = np.where(tracked, first + self._row_parts, np.minimum(by_row, -1))
        if first.max() >> _ROW > 0 or not np.array_equal(by_row, expected):
            raise Unsupported(ROWS_MIXED)
        columns = np.flatnonzero(tracked)
        sources, starts = list(self._first_slots), np.array(list(self._first_slots.values()))
        owners = np.searchsorted(starts, first[columns], side="right") - 1
        terms = []
        for owner in np.unique(owners):
            own = columns[owners == owner]
            terms.append(Terms(sources[owner], first[own] - starts[owner], own // run))
        if not tracked.all():
            places = -1 - by_row[:, ~tracked]
            constant = self.graph.constant(places[:1] if (places == places[0]).all() else places)
            terms.append(
                Terms(constant, np.arange(constant.width), np.flatnonzero(~tracked) // run)
            )
        return self.graph.gather(len(first) // run, terms)

    def _single(self, value: Value) -> Value:
        """The value, rounded to float32."""
        if value not in self._singles:
            value = self.graph.apply("single", value)
            self._singles.add(value)
        return value

    def _number(self, by_row: Indices) -> Value | None:
        """The value for entries that are all one Python number."""
        place = -1 - by_row[0, 0]
        if place >= self._tensor_places and (by_row == by_row[0, 0]).all():
            return self.graph.constant(np.array([[place]]), uniform=True)
        return None

    def _vectors(self, x: Symbol) -> tuple[Indices, Indices | None]:
        """The entries by row, with the vectors along the last axis kept whole, and their order."""
        entries = x.entries.numpy()
        if not entries.size:
            raise Unsupported(_EMPTY)
        order = self._order(self._unless_shared(entries).max(-1))
        return self._by_row(entries.reshape(-1, x.shape[-1]), order), order

    def _unless_shared(self, entries: Indices) -> Indices:
        """Shared entries, like constants, say nothing of the row."""
        if not self._shared_slots:
            return entries
        return np.where(np.isin(entries, self._shared_slots), -1, entries)

    def _order(self, entries: Indices) -> Indices | None:
        """The positions sorted by row; None if they are in order, which is assumed of constants."""
        rows = entries.ravel() >> _ROW
        if not rows.size or rows.size % self.batch:
            raise Unsupported(ROWS_MIXED if rows.size else _EMPTY)
        if rows.min() < 0 or (rows[:-1] <= rows[1:]).all():
            return None
        return np.argsort(rows, kind="stable")

    def _by_row(self, items: Indices, order: Indices | None) -> Indices:
        return (items if order is None else items[order]).reshape(self.batch, -1)
