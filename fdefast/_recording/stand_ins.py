"""Rewrites the trace of an f on a graph so that it holds nothing of the graph's size.

The nodes are the rows of such an f, and so are the edges, in a *domain* of their own. The axis of
each tensor along which its rows lie gets a stand-in length of a few rows, and each call that reads
other rows becomes a `Product` or a `Reduction`. One program then serves every graph.

Where a number of rows equals another length, the axis is a guess. The replay checks every shape,
so a wrong guess only means that f is called.
"""

import itertools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from .._kernels.graph import Edges
from .._kernels.graph_field import EdgeLists
from .kinds import Kind, kind_of, name_of
from .row_axes import MIXED, Rows, aligned, constant_rows, dense_strides, inherited
from .trace import (
    CONSTANT,
    FLAG,
    INDICES,
    NUMBER,
    SEQUENCE,
    SLICE,
    SPARSE,
    TAKE_ANY_NUMBER,
    TRACKED,
    Signature,
    Trace,
    Unsupported,
    unexpanded,
)

_SCATTERS = frozenset(
    {"index_add", "index_add_", "scatter_add", "scatter_add_", "scatter_reduce", "scatter_reduce_"}
)
_REDUCTIONS = {x: x for x in ("sum", "mean", "amax", "amin")} | {"max": "amax", "min": "amin"}
_PRODUCTS = frozenset({"matmul", "__matmul__", "mm", "mv", "_sparse_mm"})
_PRODUCTS_WITH_BASE = frozenset({"addmm", "addmm_", "_sparse_addmm"})
_TAKE_MATRICES = _PRODUCTS | {"linear", "einsum", "__rmatmul__"}
_TAKE_A_SHAPE = frozenset({"view", "reshape", "expand", "broadcast_to", "new_zeros", "new_empty"})
_EVERYTHING = (SLICE, None, None, None)


@dataclass(frozen=True)
class Product:
    """Stands for a call. Its arguments are x, base, alpha, beta and values, and its result is
    beta base + alpha A x, with A along `axis`. The base and A's values may be None.

    For scatter_reduce, `reduce` and `include_self` say what takes the place of the sum.
    """

    edges: Edges
    axis: int
    reduce: str = "sum"
    include_self: bool = True


@dataclass(frozen=True)
class Reduction:
    """Stands for a call that reduces all rows. Its arguments are x, and how many there are."""

    reduce: str
    domain: int
    dims: tuple[int, ...]  # the rows' first
    keepdim: bool


class StandIns(NamedTuple):
    rows: int  # the stand-in length, which divides no other
    shapes: tuple[torch.Size, ...]  # of the tracked tensors
    domains: tuple[int | None, ...]  # of each constant that has rows
    counts: int  # how many domains there are. Their lengths follow f's numbers in the pool.


def as_key(indices: np.ndarray) -> tuple[tuple[int, ...], tuple[int, ...]]:
    return tuple(indices.ravel().tolist()), indices.shape


def is_zero(x: torch.Tensor) -> bool:
    return not x.requires_grad and not torch.count_nonzero(x)


def _is(x: Any, kind: int) -> bool:
    return type(x) is tuple and x[0] == kind


def _leaves(items: Any) -> list[Any]:
    leaves = []
    for x in items:
        if type(x) is tuple and x[0] in (SEQUENCE, SLICE):
            leaves += _leaves(x[2] if x[0] == SEQUENCE else x[1:])
        else:
            leaves.append(x)
    return leaves


def _operands(call: Any) -> list[Any]:
    return _leaves((*call[1], *dict(call[2]).values()))


def _bound(call: Any, *names: str) -> list[Any]:
    """The arguments of these names, which are the function's first, in order."""
    named = dict(zip(names, call[1], strict=False)) | dict(call[2])
    return [named.get(name) for name in names]


def _selection(call: Any, shapes: list[torch.Size]) -> tuple[Any, int, int] | None:
    """x, the axis and the list of indices, if the call picks from x along one axis."""
    name = name_of(call[0])
    if name not in ("index_select", "gather", "__getitem__"):
        return None
    x, dim, index = _bound(call, "input", "dim", "index")
    if name == "__getitem__":
        items = dim[2] if _is(dim, SEQUENCE) and dim[1] is tuple else (dim,)
        chosen = [k for k, item in enumerate(items) if item is not ... and item != _EVERYTHING]
        if len(chosen) != 1:
            return None
        dim, index = chosen[0] - len(items) * (... in items[: chosen[0]]), items[chosen[0]]
    if _is(x, TRACKED) and _is(index, INDICES) and index[2] in (torch.int64, torch.int32):
        return (x, dim % len(shapes[x[1]]), index[1]) if shapes[x[1]] and type(dim) is int else None
    return None


def needs_graph(call: Any, shapes: list[torch.Size]) -> bool:
    if name_of(call[0]) in _SCATTERS:
        return True
    if selection := _selection(call, shapes):  # of other rows, without doubt
        shape, batch = shapes[selection[0][1]], shapes[1][0]
        return selection[1] == 0 and shape[0] == batch > 1 and shape.count(batch) == 1
    return False


class Rewriter:
    """On the assumption that the state's nodes lie along `axis`."""

    def __init__(self, signature: Signature, trace: Trace, axis: int) -> None:
        self.signature, self.trace, self.shapes, self.axis = signature, trace, trace.shapes, axis
        self.nodes = nodes = Rows(axis, signature.arguments[1][axis])
        self.counts = [nodes.length]  # of each domain
        self.edge_lists: dict[int, np.ndarray] = {}
        self.constants: dict[int, Rows | None] = {}
        self.are_zero: dict[int, bool] = {}
        # t and u have rows only where the nodes are the batch.
        others = None if axis else nodes
        self.tracked: list[Rows | None] = [others, nodes, others][: len(signature.arguments)]

    def rewritten(self) -> tuple[Signature, EdgeLists]:
        signature, trace = self.signature, self.trace
        calls = [self._product(call) or self._local(call) for call in signature.calls]
        result, lists = signature.result, self.edge_lists
        if not lists or not _is(result, TRACKED) or self.tracked[result[1]] != self.nodes:
            raise Unsupported(MIXED)
        if self.axis and len(signature.arguments) > 2:
            raise Unsupported("it has an input u, and a graph whose nodes are not y's first axis")
        roles = [self.constants.get(index) for index in range(len(signature.constants))]
        tensors = list(zip([*self.shapes, *signature.constants], self.tracked + roles, strict=True))
        rows = self._stand_in(tensors, calls)
        shapes = [
            torch.Size([*shape[: own.axis], rows, *shape[own.axis + 1 :]]) if own else shape
            for shape, own in tensors
        ]
        tracked, domains = shapes[: len(self.shapes)], [x and self._domain(x.length) for x in roles]
        keys = [None if k in lists else as_key(x) for k, x in enumerate(trace.indices)]
        rewritten = signature._replace(
            arguments=tuple(tracked[: len(signature.arguments)]),
            calls=tuple([self._resized(call, tracked) for call in calls]),
            constants=tuple(shapes[len(tracked) :]),
            indices=tuple(keys),
            stand_ins=StandIns(rows, tuple(tracked), tuple(domains), len(self.counts)),
        )
        return rewritten, EdgeLists(self.counts, lists)

    def _domain(self, count: int) -> int:
        if count not in self.counts:
            self.counts.append(count)
        return self.counts.index(count)

    def _shape(self, x: Any) -> torch.Size:
        return self.shapes[x[1]] if x[0] == TRACKED else self.signature.constants[x[1]]

    def _assign(self, x: Any, rows: Rows | None) -> None:
        """Notes where a tensor's rows lie, which must be where they lay before."""
        if x[0] == TRACKED and x[1] == len(self.tracked):
            self.tracked.append(rows)
        known = self.tracked[x[1]] if x[0] == TRACKED else self.constants.setdefault(x[1], rows)
        if known != rows:
            raise Unsupported(MIXED)

    # Calls that read other rows

    def _product(self, call: Any) -> Any:
        """The call as a Product or a Reduction, if it is one."""
        name = name_of(call[0])
        if name in _SCATTERS:
            return self._scatter(call)
        if name in _REDUCTIONS:
            return self._reduction(call)
        if self.trace.uses_sparse and any(_is(x, SPARSE) for x in _operands(call)):
            return self._sparse_product(call)
        if selection := _selection(call, self.shapes):
            x, axis, index = selection
            if (rows := self.tracked[x[1]]) and rows.axis == axis:
                sources = self._edge_list(call, index, axis, x, self.shapes[call[3][0][0]])
                if name == "__getitem__" and sources.min(initial=0) < 0:
                    self.edge_lists[index] = np.where(sources < 0, sources + rows.length, sources)
                return self._as_product(call, axis, (None, index), x)
        return None

    def _scatter(self, call: Any) -> Any:
        source = "source" if name_of(call[0]).startswith("index") else "src"
        base, dim, index, x, alpha = _bound(call, "input", "dim", "index", source, "alpha")
        if not _is(index, INDICES) or _is(x, INDICES) or type(dim) is not int or not self._shape(x):
            raise _unsupported(call)
        axis = dim % len(self._shape(x))
        self._edge_list(call, index[1], axis, base, self._shape(x))
        if "reduce" not in name_of(call[0]):
            return self._as_product(call, axis, (index[1], None), x, base, alpha)
        *_, reduce, flag = _bound(call, "input", "dim", "index", "src", "reduce", "include_self")
        if reduce not in _REDUCTIONS:
            raise _unsupported(call)
        product, *rest = self._as_product(call, axis, (index[1], None), x, base)
        return Product(product.edges, axis, _REDUCTIONS[reduce], flag != (FLAG, False)), *rest

    def _reduction(self, call: Any) -> Any:
        name, results = name_of(call[0]), call[3]
        x, dim, keepdim = _bound(call, "input", "dim", "keepdim")
        if not _is(x, TRACKED) or not (rows := self.tracked[x[1]]):
            return None
        if name in ("max", "min") and len(call[1]) + len(call[2]) > 1:  # of two, or with indices
            return None
        named, ndim = dict(call[2]), len(self.shapes[x[1]])
        dim, keepdim = named.get("axis", dim), named.get("keepdims", keepdim)
        chosen = (dim is not None and _leaves([dim])) or range(ndim)
        if any(type(axis) is not int for axis in chosen):
            return None
        dims = {axis % ndim for axis in chosen}
        if rows.axis not in dims or results[0][2] is not self.signature.dtype:
            return None
        self._assign((TRACKED, results[0][0]), None)
        domain, order = self._domain(rows.length), (rows.axis, *sorted(dims - {rows.axis}))
        reduction = Reduction(_REDUCTIONS[name], domain, order, keepdim == (FLAG, True))
        return reduction, (x, (NUMBER, len(self.trace.numbers) + domain)), (), results

    def _sparse_product(self, call: Any) -> Any:
        name, base, alpha, beta = name_of(call[0]), None, None, None
        if name in _PRODUCTS_WITH_BASE:
            base, a, b, beta, alpha = _bound(call, "input", "mat1", "mat2", "beta", "alpha")
        elif name in _PRODUCTS and len(call[1]) == 2 and not call[2]:
            a, b = call[1]
        else:
            raise _unsupported(call)
        matrix, x = (a, b) if _is(a, SPARSE) else (b, a)
        if not _is(matrix, SPARSE) or _is(x, SPARSE) or _is(base, SPARSE):
            raise _unsupported(call)
        _, values, rows, columns, _ = matrix
        for index in (rows, columns):
            self.edge_lists[index] = np.asarray(self.trace.indices[index], np.int64)
        self._assign(values, Rows(0, len(self.edge_lists[rows])))
        last = len(self._shape(x)) - 1
        axis, lists = (max(last - 1, 0), (rows, columns)) if x is b else (last, (columns, rows))
        return self._as_product(call, axis, lists, x, base, alpha, beta, values)

    def _edge_list(
        self, call: Any, index: int, axis: int, nodes: Any, edges: torch.Size
    ) -> np.ndarray:
        """One index for each edge, which takes a whole row of `nodes` to or from `edges`."""
        values, whole = self.trace.indices[index], self._shape(nodes)
        if name_of(call[0]).startswith(("gather", "scatter")):
            if values.shape != edges or whole != (*edges[:axis], whole[axis], *edges[axis + 1 :]):
                raise _unsupported(call)
            first = tuple([slice(None if k == axis else 1) for k in range(len(edges))])
            if (unexpanded(values) != values[first]).any():
                raise Unsupported(f"{name_of(call[0])} has an index that varies along a row")
            values = values[first].reshape(-1)
        if values.shape != (edges[axis : axis + 1] if len(edges) == len(whole) else None):
            raise _unsupported(call)
        self.edge_lists[index] = np.require(values, np.int64, ["C", "W"])
        return self.edge_lists[index]

    def _as_product(
        self,
        call: Any,
        axis: int,
        lists: tuple[int | None, int | None],
        x: Any,
        base: Any = None,
        alpha: Any = None,
        beta: Any = None,
        values: Any = None,
    ) -> Any:
        ((index, _, dtype),) = results = call[3]
        if dtype is not self.signature.dtype:
            raise Unsupported(f"{name_of(call[0])} gives {dtype}, not the state's dtype")
        shape = self.shapes[index]
        rows, columns = Rows(axis, shape[axis]), Rows(axis, self._shape(x)[axis])
        self._assign(x, columns)
        self._assign((TRACKED, index), rows)
        if base is not None:
            self._assign(base, aligned(self._shape(base), shape, rows))
        edges = Edges(self._domain(rows.length), self._domain(columns.length), *lists)
        factors = [1 if factor is None else factor for factor in (alpha, beta)]
        return Product(edges, axis), (x, self._unless_zero(base), *factors, values), (), results

    def _unless_zero(self, x: Any) -> Any:
        """None for a constant of zeros, which would otherwise be read at every evaluation."""
        if _is(x, CONSTANT):
            self.are_zero[x[1]] = is_zero(self.trace.constants[x[1]])
            if self.are_zero[x[1]]:
                return None
        return x

    # Calls that keep to their rows

    def _local(self, call: Any) -> Any:
        func, args, _, results = call
        name, everything = name_of(func), _operands(call)
        is_new = name.startswith("new_")
        operands = args[:1] if kind_of(func) is Kind.LIKE or is_new else everything
        given = [
            (self.shapes[x[1]], rows)
            for x in operands
            if _is(x, TRACKED) and (rows := self.tracked[x[1]]) and not is_new
        ]
        if len({rows.length for _, rows in given}) > 1:
            raise Unsupported(MIXED)
        for index, _, _ in results:
            if index == len(self.tracked):
                shape = self.shapes[index]
                self.tracked.append(inherited(shape, *given[0]) if given else self._guess(shape))
            if rows := self.tracked[index]:
                given.append((self.shapes[index], rows))
        for x in everything:
            if _is(x, CONSTANT):
                is_matrix = name in _TAKE_MATRICES or (name in _PRODUCTS_WITH_BASE and x != args[0])
                self._assign(x, constant_rows(self._shape(x), given, is_matrix))
        if func is torch.clone and args and not self._unless_zero(args[0]):
            return torch.zeros_like, args, (), results
        return call

    def _guess(self, shape: torch.Size) -> Rows | None:
        """The rows of a tensor that was not made from one with rows."""
        for axis in (self.axis, *range(len(shape))):
            if axis < len(shape) and shape[axis] in self.counts and shape[axis] != 1:
                return Rows(axis, shape[axis])
        is_like_state = len(shape) == len(self.shapes[1]) and shape[self.axis] != 1
        return Rows(self.axis, shape[self.axis]) if is_like_state else None

    # The stand-ins

    def _stand_in(self, tensors: list[tuple[torch.Size, Rows | None]], calls: list[Any]) -> int:
        """A prime that divides no other length, so that no reshaping can be mistaken for rows. It
        is above every index that f writes to, and every shift, so that those stand out."""
        lengths = {
            length
            for shape, rows in tensors
            for axis, length in enumerate(shape)
            if length and (not rows or axis != rows.axis)
        }
        largest, indices = 1, self.trace.indices
        for call in calls:
            if name_of(call[0]) in ("__setitem__", "roll"):
                for x in _operands(call):
                    values = indices[x[1]] if _is(x, INDICES) else x
                    if isinstance(values, int | np.ndarray):
                        largest = max(largest, int(np.abs(values).max(initial=0)))
        # Indices that are no edges pick features, so none is a mask of the nodes or a list of them.
        others = [x for k, x in enumerate(indices) if k not in self.edge_lists]
        widest = max(shape.numel() // max(rows.length, 1) for shape, rows in tensors if rows)
        if max([largest, *(x.size for x in others)]) > widest:
            raise Unsupported(MIXED)
        return next(
            n
            for n in itertools.count(largest + 1)
            if all(length % n for length in lengths)
            and all(n % k for k in range(2, math.isqrt(n) + 1))
        )

    def _resized(self, call: Any, shapes: list[torch.Size]) -> Any:
        func, args, kwargs, results = call
        name = name_of(func)
        if name in _TAKE_A_SHAPE and args and type(args[-1]) is not torch.dtype:
            args = args[0], (SEQUENCE, tuple, tuple(shapes[results[0][0]]))
            kwargs = tuple([pair for pair in kwargs if pair[0] not in ("size", "shape")])
        elif name in TAKE_ANY_NUMBER:  # as in y / len(y)
            first, counts = len(self.trace.numbers), self.counts
            args = tuple([(NUMBER, first + counts.index(x)) if x in counts else x for x in args])
        resized = [
            (index, dense_strides(shapes[index], real), dtype) for index, real, dtype in results
        ]
        return func, args, kwargs, tuple(resized)


def _unsupported(call: Any) -> Unsupported:
    return Unsupported(f"it calls {name_of(call[0])} in an unsupported form")
