"""What a recorded f does to one trajectory, as a graph of vectors."""

import functools
from collections.abc import Container, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]
UNIFORM = 0  # the width of a single number that stands for a vector of any width
ONE_ROW = -1  # the domain of a sum or a maximum over all rows


class Matrix(NamedTuple):
    """The map x -> A x + bias, with A and bias at these offsets in the pool."""

    offset: int
    rows: int
    columns: int
    transposed: bool  # the pool holds A column by column
    bias: int | None = None

    def starts(self) -> Indices:
        """The first places of A and of the bias."""
        return np.array([at for at in (self.offset, self.bias) if at is not None])

    def transpose(self) -> "Matrix":
        return Matrix(self.offset, self.columns, self.rows, not self.transposed)


class Edges(NamedTuple):
    """A sparse matrix from the rows of one domain to those of another: nodes, say, or edges.

    Its entries are known only when f runs, so this names the lists of indices and the weights.
    With neither list it is all ones, and leads to or from ONE_ROW.
    """

    rows: int  # the domain of the product; 0 is the state's
    columns: int
    targets: int | None  # each entry's row; None stands for 0, 1, 2, ...
    sources: int | None  # and its column
    weights: tuple[int, ...] = ()  # an entry is the product of the tensors at these places
    entries: int = 0  # for "weighted" and "dots": the domain with a row for each entry

    @property
    def picks(self) -> bool:
        """Whether each row of the product is a copy of one row."""
        return self.targets is None and self.sources is not None and not self.weights

    @property
    def scatters(self) -> bool:
        return self.targets is not None and self.sources is None

    @property
    def is_full(self) -> bool:
        return self.targets is None and self.sources is None

    def transpose(self) -> "Edges":
        return Edges(self.columns, self.rows, self.sources, self.targets, *self[4:])


class Terms(NamedTuple):
    """Slots of `source`, each to be added to a slot of another vector."""

    source: "Value"
    slots: Indices
    targets: Indices


@dataclass(eq=False)
class Value:
    """One vector, and the op that makes it."""

    op: str
    width: int
    operands: tuple["Value", ...] = ()
    # "constant": (1 or batch, width) positions in the pool. For "rows", a tensor with a row for
    # each node or edge, and for the weights of an "aggregate": one place that stands for each.
    places: Indices | None = None
    terms: tuple[Terms, ...] = ()  # "gather"
    matrix: Matrix | None = None  # "linear" and "outer"
    edges: Edges | None = None  # of the ops that read other rows

    def reading(self, operands: Sequence["Value"]) -> "Value":
        """A copy with other operands."""
        terms = [term._replace(source=x) for term, x in zip(self.terms, operands, strict=False)]
        return replace(self, operands=tuple(operands), terms=tuple(terms))


class Graph:
    """Values in an order in which they can be computed.

    The numbers that they use lie in one pool: f's tensors end to end, then the Python numbers that
    may differ from call to call, then `literals`.
    """

    def __init__(self, pool_size: int, state_width: int, input_width: int) -> None:
        self.pool_size = pool_size
        self.literals: list[float] = [0.0]
        self.time = Value("time", 1)
        self.state = Value("state", state_width)
        self.inputs = Value("inputs", input_width)
        self.values = [self.time, self.state, self.inputs]
        self.result = self.state
        # Of the values that the result needs: the comparisons, floors and remainders at whose steps
        # it may jump, and the values at which it stays continuous but is not smooth.
        self.switches: list[Value] = []
        self.kinks: list[Value] = []
        self._known: dict[object, Value] = {}

    def copy(self) -> "Graph":
        other = Graph.__new__(Graph)
        other.__dict__.update(
            self.__dict__,
            literals=list(self.literals),
            values=list(self.values),
            _known=dict(self._known),
        )
        return other

    @property
    def needs_cpu(self) -> bool:
        return any(value.op == "mittag_leffler" for value in self.values)

    def add(self, value: Value, key: object = None) -> Value:
        """Append a value, unless one with the same key is there already."""
        if key is not None and self._known.setdefault(key, value) is not value:
            return self._known[key]
        self.values.append(value)
        return value

    def place_of(self, literal: float) -> int:
        if literal not in self.literals:
            self.literals.append(literal)
        return self.pool_size + self.literals.index(literal)

    def constant(self, places: Indices, uniform: bool = False) -> Value:
        value = Value("constant", UNIFORM if uniform else places.shape[1], places=places)
        return self.add(value, (value.width, places.tobytes()))

    def apply(self, op: str, *operands: Value | float) -> Value:
        """An op that works element by element."""
        values = tuple(
            x if isinstance(x, Value) else self.constant(np.array([[self.place_of(x)]]), True)
            for x in operands
        )
        return self.add(Value(op, max(x.width for x in values), values), (op, *values))

    def total(self, parts: list[Value]) -> Value:
        return functools.reduce(functools.partial(self.apply, "add"), parts)

    def gather(self, width: int, terms: list[Terms]) -> Value:
        """A vector whose slots are sums of slots of others; one with no term is zero."""
        if len(terms) == 1:
            source, slots, targets = terms[0]
            everything = np.arange(width)
            if source.width == width and all(
                np.array_equal(x, everything) for x in (slots, targets)
            ):
                return source
        key = (width, *((s, slots.tobytes(), targets.tobytes()) for s, slots, targets in terms))
        sources = tuple(term.source for term in terms)
        return self.add(Value("gather", width, sources, terms=tuple(terms)), key)

    def linear(self, x: Value, matrix: Matrix) -> Value:
        """The matrix applied to each run of `matrix.columns` slots."""
        width = x.width // matrix.columns * matrix.rows
        return self.add(Value("linear", width, (x,), matrix=matrix), (x, matrix))

    def aggregate(self, x: Value, edges: Edges, partner: Value | None = None) -> Value:
        """The sparse matrix times the rows of x. For `partner`, see csrc/graph/sparse.h."""
        operands, places = (x, partner) if partner else (x,), np.array([edges.weights], np.int64)
        value = Value("aggregate", x.width, operands, places, edges=edges)
        return self.add(value, (operands, edges))

    def largest(self, x: Value, edges: Edges) -> Value:
        """As `aggregate`, with the maximum in place of the sum. It passes no gradient."""
        return self.add(Value("largest", x.width, (x,), edges=edges), ("largest", x, edges))

    def weighted(self, x: Value, weights: Value, edges: Edges) -> Value:
        """As `aggregate`, with computed entries: one slot for each head, an equal part of x."""
        return self.add(Value("weighted", x.width, (x, weights), edges=edges))

    def dots(self, a: Value, b: Value, edges: Edges, heads: int) -> Value:
        """For each entry and head, the dot product of a at its row and b at its column."""
        return self.add(Value("dots", heads, (a, b), edges=edges))

    def rows(self, place: int, width: int) -> Value:
        """One of f's tensors, which has a row for each node or edge."""
        return self.add(Value("rows", width, places=np.array([[place]])), ("rows", place))

    def needed_for(self, results: list[Value], given: Container[Value] = ()) -> list[Value]:
        needed = set(results)
        for value in reversed(self.values):
            if value in needed and value not in given:
                needed.update(value.operands)
        return [value for value in self.values if value in needed]
