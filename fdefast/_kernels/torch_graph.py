"""Evaluates a graph in torch, so that autograd can take derivatives of any order.

A value's tensor is (..., slots). Its leading axes are those of the points, or broadcast to them.
"""

import functools
from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from . import mittag_leffler
from .graph import Graph, Indices, Matrix, Value


def _mittag_leffler(*operands: Tensor) -> Tensor:
    return mittag_leffler.evaluate(*(x.double() for x in operands)).to(operands[0].dtype)


_COMPARISONS = {"less": torch.lt, "less_equal": torch.le, "equal": torch.eq}
_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    **{op: getattr(torch, op) for op in ("add", "subtract", "multiply", "divide", "remainder")},
    **{op: getattr(torch, op) for op in ("abs", "sqrt", "exp", "expm1", "sin", "cos", "erf")},
    **{op: getattr(torch, op) for op in ("log", "log1p", "log2", "log10", "relu", "tanh")},
    **_COMPARISONS,
    "power": torch.pow,
    "sigmoid": torch.sigmoid,
    "elu": functional.elu,
    "where": lambda a, b, c: torch.where(a.bool(), b, c),
    "floor": lambda a: a.detach().floor(),
    "floor_divide": lambda a, b: torch.floor_divide(a.detach(), b.detach()),
    "detach": lambda a, b: (a + b).detach(),
    "single": lambda a: a.float().to(a.dtype),
    "mittag_leffler": _mittag_leffler,
}

Tensors = dict[Value, Tensor]
# Gets each value, its tensor and the earlier ones, and returns the tensor to go on with.
Amend = Callable[[Value, Tensor, Tensors], Tensor]


class TorchGraph:
    """A graph with its numbers.

    `numbers` is the graph's pool without the literals, and `learnt` says which of them need a
    gradient. `rows` has the row of the batch for each point; by default the points are the batch.
    `further` has the functions of the values that only an f on a graph has.
    """

    def __init__(
        self,
        graph: Graph,
        numbers: Tensor,
        learnt: NDArray[np.bool_],
        rows: Tensor | None = None,
        further: dict[Value, Callable[..., Tensor]] | None = None,
    ) -> None:
        self._graph, self._dtype = graph, numbers.dtype
        self._pool = torch.cat([numbers, numbers.new_tensor(graph.literals)])
        self._learnt = np.append(learnt[: len(numbers)], np.zeros(len(graph.literals), bool))
        self._constants: Tensors = {}
        self._steps: list[tuple[Value, Callable[..., Tensor]]] = []
        for value in graph.needed_for([graph.result]):
            if further and value in further:
                self._steps.append((value, further[value]))
            elif value.places is not None:
                own = self._pool_for(value.places)[self._indices(value.places)]
                self._constants[value] = own if rows is None or len(own) == 1 else own[rows]
            elif value.op == "gather":
                self._steps.append((value, self._gather(value)))
            elif value.matrix:
                self._steps.append((value, self._linear(value.matrix)))
            elif value.operands:
                self._steps.append((value, _FUNCTIONS[value.op]))

    def __call__(
        self, time: Tensor, state: Tensor, inputs: Tensor | None = None, amend: Amend | None = None
    ) -> Tensor:
        graph = self._graph
        tensors = self._constants | {graph.time: time, graph.state: state}
        if inputs is not None:
            tensors[graph.inputs] = inputs
        for value, function in self._steps:
            made = function(*[tensors[x] for x in value.operands])
            made = made.to(self._dtype) if value.op in _COMPARISONS else made
            tensors[value] = amend(value, made, tensors) if amend else made
        result = tensors[graph.result]
        return result if result.shape == state.shape else result.expand(state.shape)

    def _indices(self, indices: Indices) -> Tensor:
        return torch.tensor(indices, device=self._pool.device)

    def _pool_for(self, places: Indices | slice) -> Tensor:
        return self._pool if self._learnt[places].any() else self._pool.detach()

    def _run(self, start: int, count: int) -> Tensor:
        own = slice(start, start + count)
        return self._pool_for(own)[own]

    def _linear(self, matrix: Matrix) -> Callable[[Tensor], Tensor]:
        offset, rows, columns, transposed, at = matrix
        flat = self._run(offset, rows * columns)
        weight = flat.view(columns, rows) if transposed else flat.view(rows, columns).T
        product: Callable[[Tensor, Tensor], Tensor] = torch.mm
        if at is not None:
            product = functools.partial(torch.addmm, self._run(at, rows))

        def linear(x: Tensor) -> Tensor:
            if x.shape[1:] == (columns,):
                return product(x, weight)
            return product(x.reshape(-1, columns), weight).view(*x.shape[:-1], -1)

        return linear

    def _gather(self, value: Value) -> Callable[..., Tensor]:
        zeros = self._pool.new_zeros(1, value.width)
        if not value.terms:
            return lambda: zeros
        picks = [self._pick(term.slots, max(term.source.width, 1)) for term in value.terms]
        targets = np.concatenate([term.targets for term in value.terms])
        places = None if np.array_equal(targets, np.arange(value.width)) else self._indices(targets)

        def gather(*sources: Tensor) -> Tensor:
            parts = [pick(x) for pick, x in zip(picks, sources, strict=True)]
            joined = parts[0]
            if len(parts) > 1:
                if len({x.shape[:-1] for x in parts}) > 1:
                    points = np.broadcast_shapes(*[x.shape[:-1] for x in parts])
                    parts = [x.expand(*points, -1) for x in parts]
                joined = torch.cat(parts, -1)
            if places is None:
                return joined
            return zeros.expand(*joined.shape[:-1], -1).index_add(-1, places, joined)

        return gather

    def _pick(self, slots: Indices, width: int) -> Callable[[Tensor], Tensor]:
        if np.array_equal(slots, np.arange(width)):
            return lambda x: x
        indices = self._indices(slots)
        return lambda x: x.index_select(-1, indices)
