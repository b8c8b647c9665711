"""Evaluates the values of a graph in float64 with NumPy, at many points at once.

A value's array is (points or 1, slots), after any leading axes of the arithmetic in use.
"""

import functools
import weakref
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from .._kernels.graph import Graph, Indices, Matrix, Value
from .knots import Segments, locate

Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]
Arrays = dict[Value, Floats]
COMPARISONS = frozenset({"less", "less_equal", "equal"})
ROUNDINGS = frozenset({"floor", "remainder", "floor_divide"})
BENDS = frozenset({"relu", "abs", "elu"})
_NUMBERS_AT_ONCE = 1 << 21  # over all values; more points are taken in parts


def _erf(x: Floats) -> Floats:
    return torch.from_numpy(np.array(x)).erf().numpy()


def _mittag_leffler(derivative: int | None, *operands: Floats) -> Floats:
    """E(z, alpha, beta), or its derivative in one of them."""
    tensors = (torch.from_numpy(np.array(x)) for x in operands)
    made = torch.ops.fdefast.mittag_leffler(*tensors, derivative is not None)
    return (made if derivative is None else made[derivative]).numpy()


FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{op: getattr(np, op) for op in ("add", "subtract", "multiply", "divide", "power", "abs")},
    **{op: getattr(np, op) for op in ("sqrt", "exp", "expm1", "log", "log1p", "sin", "cos")},
    **{op: getattr(np, op) for op in ("tanh", "log2", "log10", *ROUNDINGS)},
    "mittag_leffler": functools.partial(_mittag_leffler, None),
    "mittag_leffler_by_z": functools.partial(_mittag_leffler, 0),
    "mittag_leffler_by_alpha": functools.partial(_mittag_leffler, 1),
    "mittag_leffler_by_beta": functools.partial(_mittag_leffler, 2),
    "single": lambda a: a.astype(np.float32).astype(float),
    "less": lambda a, b: (a < b).astype(float),
    "less_equal": lambda a, b: (a <= b).astype(float),
    "equal": lambda a, b: (a == b).astype(float),
    "where": lambda a, b, c: np.where(a != 0, b, c),
    "detach": np.add,
    "erf": _erf,
    "relu": lambda a: np.maximum(a, 0.0),
    "sigmoid": lambda a: 1 / (1 + np.exp(-a)),
    "elu": lambda a: np.where(a > 0, a, np.expm1(a)),
    "relu_slope": lambda a, b: np.where(a <= 0, 0.0, b),
    "tanh_slope": lambda a, b: b * (1 - a * a),
    "sigmoid_slope": lambda a, b: b * a * (1 - a),
    "elu_slope": lambda a, b: np.where(a > 0, b, b * (a + 1)),
}


class Numbers(NamedTuple):
    """What a graph reads in one solve, beside the time and the state."""

    pool: Floats
    t0: float
    knots: Floats  # (1 or batch, knots), from t0
    samples: Floats | None  # (1 or batch, knots, inputs)

    @staticmethod
    def of(
        graph: Graph, pool: torch.Tensor, t0: float, knots: Floats, samples: torch.Tensor | None
    ) -> "Numbers":
        """The pool gets this graph's literals, which differ from those of a program's copy."""
        numbers = np.concatenate([as_floats(pool)[: graph.pool_size], graph.literals])
        return Numbers(numbers, t0, knots, None if samples is None else as_floats(samples))

    def matrix(self, matrix: Matrix) -> Floats:
        offset, rows, columns, transposed, _ = matrix
        flat = self.pool[offset : offset + rows * columns]
        return flat.reshape(columns, rows).T if transposed else flat.reshape(rows, columns)

    def segments(self, times: Floats, rows: Indices) -> Segments:
        return locate(self.knots, times - self.t0, rows)

    def samples_round(self, first: Indices, rows: Indices) -> tuple[Floats, Floats]:
        assert self.samples is not None
        row = rows if len(self.samples) > 1 else 0
        return self.samples[row, first], self.samples[row, first + 1]


def as_floats(x: torch.Tensor | Floats) -> Floats:
    return np.asarray(x.numpy(force=True) if isinstance(x, torch.Tensor) else x, np.float64)


def outcome(switch: Value, arrays: Arrays) -> Floats:
    """The whole number that says which branch a switch is on."""
    if switch.op == "remainder":
        return np.floor_divide(*(arrays[x] for x in switch.operands))
    return arrays[switch]


def parts(count: int, width: int) -> Iterator[slice]:
    """Runs of `count` points, each of which fits in memory with `width` numbers a point."""
    step = max(1, _NUMBERS_AT_ONCE // width)
    return (slice(start, start + step) for start in range(0, max(count, 1), step))


def total_width(values: Sequence[Value]) -> int:
    return sum([value.width for value in values])


class Routing(NamedTuple):
    """A gather, from its sources laid end to end with a zero after them."""

    columns: Indices  # ordered by the slot that they go to
    starts: Indices | None  # of each slot's run of columns; None if each has one
    reads_zero: bool


_routings: weakref.WeakKeyDictionary[Value, Routing] = weakref.WeakKeyDictionary()


def routing(value: Value) -> Routing:
    if value not in _routings:
        offsets = np.cumsum([0, *(max(x.width, 1) for x in value.operands)])
        targets = [term.targets for term in value.terms]
        empty = np.setdiff1d(np.arange(value.width), np.concatenate([[], *targets]))
        columns = [term.slots + offset for term, offset in zip(value.terms, offsets, strict=False)]
        columns.append(np.full(len(empty), offsets[-1]))
        slots = np.concatenate([*targets, empty])
        order = np.argsort(slots, kind="stable")
        starts = np.searchsorted(slots[order], np.arange(value.width))
        _routings[value] = Routing(
            np.concatenate(columns)[order],
            None if len(slots) == value.width else starts,
            bool(len(empty)),
        )
    return _routings[value]


def gather(value: Value, sources: list[Floats], slots: Indices | None = None) -> Floats:
    """With `slots`, only that one slot of each point."""
    columns, starts, reads_zero = routing(value)
    sources = [*sources, np.zeros((1, 1))] if reads_zero else sources
    joined = sources[0]
    if len(sources) > 1:
        shape = np.broadcast_shapes(*(x.shape[:-1] for x in sources))
        joined = np.concatenate([np.broadcast_to(x, (*shape, x.shape[-1])) for x in sources], -1)
    if starts is None:
        return joined[..., columns] if slots is None else pick(joined, columns[slots])
    sums = np.add.reduceat(joined[..., columns], starts, axis=-1)
    return sums if slots is None else pick(sums, slots)


def pick(x: Floats, slots: Indices) -> Floats:
    """One slot of each point."""
    if x.shape[-1] == 1:
        return x
    return x[..., np.arange(len(slots)) if x.shape[-2] > 1 else 0, slots][..., None]


def times_matrix(x: Floats, matrix: Floats, bias: Floats | float = 0.0) -> Floats:
    product = x.reshape(-1, matrix.shape[1]) @ matrix.T + bias
    return product.reshape(*x.shape[:-1], x.shape[-1] // matrix.shape[1] * len(matrix))


class Points:
    """Times and rows of the batch at which to evaluate.

    With `slots`, the values in `narrow` are worked out in that one slot of each point alone, so
    that a search among a thousand dose times does not cost a thousand numbers a point.
    """

    def __init__(
        self,
        numbers: Numbers,
        times: Floats,
        rows: Indices,
        slots: Indices | None = None,
        narrow: Container[Value] = (),
    ) -> None:
        self.numbers, self.times, self.rows, self.slots = numbers, times, rows, slots
        self.narrow = () if slots is None else narrow

    def evaluate(
        self,
        values: Sequence[Value],
        given: Arrays | None = None,
        amend: Callable[[Value, Floats], Floats] | None = None,
    ) -> Arrays:
        """The state is zero unless it is `given`. `amend` may replace each value as it is made."""
        arrays = dict(given or {})
        for value in values:
            if value not in arrays:
                slots = self.slots if value in self.narrow else None
                made = self._compute(value, [arrays[x] for x in value.operands], slots)
                arrays[value] = amend(value, made) if amend else made
        return arrays

    def _compute(self, value: Value, operands: list[Floats], slots: Indices | None) -> Floats:
        match value.op:
            case "constant":
                assert value.places is not None
                places = value.places
                if slots is not None and places.shape[1] > 1:
                    places = places[self.rows if len(places) > 1 else 0, slots][:, None]
                elif len(places) > 1:
                    places = places[self.rows]
                return self.numbers.pool[places]
            case "time":
                return self.times[..., None]
            case "state":
                return np.zeros((1, value.width))
            case "inputs":
                return self.inputs()
            case "input_slopes":
                first, start, end, _ = self.segment
                low, high = self.numbers.samples_round(first, self.rows)
                return (high - low) / (end - start)[:, None]
            case "gather":
                return self.gather(value, operands, slots)
            case "linear":
                assert value.matrix
                at, pool = value.matrix.bias, self.numbers.pool
                bias = 0.0 if at is None else pool[at : at + value.matrix.rows]
                return self.linear(operands[0], self.numbers.matrix(value.matrix), bias)
        return self.apply(value, operands if slots is None else [pick(x, slots) for x in operands])

    @functools.cached_property
    def segment(self) -> Segments:
        return self.numbers.segments(self.times, self.rows)

    def inputs(self) -> Floats:
        first, _, _, share = self.numbers.segments(self.times, self.rows)
        low, high = self.numbers.samples_round(first, self.rows)
        return low + share[..., None] * (high - low)

    def gather(self, value: Value, sources: list[Floats], slots: Indices | None) -> Floats:
        return gather(value, sources, slots)

    def linear(self, x: Floats, matrix: Floats, bias: Floats | float) -> Floats:
        return times_matrix(x, matrix, bias)

    def apply(self, value: Value, operands: list[Floats]) -> Floats:
        return FUNCTIONS[value.op](*operands)
