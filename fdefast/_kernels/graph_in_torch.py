"""A recorded f on a graph in plain torch, for second derivatives."""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from .graph import Edges, Value
from .graph_field import GraphProgram
from .torch_graph import TorchGraph


def field_in_torch(
    program: GraphProgram, numbers: tuple[float, ...], dtype: torch.dtype, tensors: Sequence[Tensor]
) -> TorchGraph:
    phased, graph = program.phased, program.graph
    further: dict[Value, Callable[..., Tensor]] = {}

    def by_row(place: int) -> Tensor:
        index = phased.tensor_at[place]
        own, x = phased.per_row[index], tensors[index]
        assert own
        return x.movedim(own.axis, 0)[..., None].flatten(1)

    for value in graph.needed_for([graph.result]):
        if value.op in ("spread", "sloped"):
            further[value] = _sloped if value.op == "sloped" else lambda x: x
        elif value.edges and value.edges.is_full:
            count = program.counts[value.edges.columns]
            further[value] = functools.partial(_of_all, value.op == "largest", count)
        elif value.edges:
            weights = [by_row(place) for place in value.edges.weights]
            further[value] = _product(program, value.edges, weights, value.op == "largest")
        elif value.op == "rows":
            assert value.places is not None
            further[value] = functools.partial(lambda x: x, by_row(value.places.item()))
    pairs = zip(tensors, phased.per_row, strict=True)
    parts = [x.new_zeros(1) if own else x.reshape(-1) for x, own in pairs]
    parts.append(torch.tensor(numbers, dtype=dtype, device="cpu"))
    learnt = np.repeat([x.requires_grad for x in parts], list(map(len, parts)))
    return TorchGraph(graph, torch.cat(parts), learnt, further=further)


def _sloped(top: Tensor, zero: Tensor, mean: Tensor) -> Tensor:
    return top + torch.where(mean.isfinite(), mean - mean.detach(), zero)


def _of_all(is_largest: bool, count: int, x: Tensor) -> Tensor:
    rows = x.expand(count, -1)
    return rows.detach().amax(0, keepdim=True) if is_largest else rows.sum(0, keepdim=True)


def _product(
    program: GraphProgram, edges: Edges, weights: list[Tensor], is_largest: bool
) -> Callable[[Tensor], Tensor]:
    _, starts, sources, order = program.compressed(edges)
    rows, columns = program.counts[edges.rows], program.counts[edges.columns]
    targets = torch.repeat_interleave(starts.diff().long())
    entries = functools.reduce(torch.mul, weights).index_select(0, order) if weights else None

    def product(x: Tensor) -> Tensor:
        terms = x.expand(columns, -1).index_select(0, sources)
        if is_largest:
            least, index = x.new_full((rows, x.shape[1]), -math.inf), targets[:, None]
            return least.scatter_reduce_(0, index.expand_as(terms), terms.detach(), "amax")
        terms = terms if entries is None else terms * entries
        return x.new_zeros(rows, x.shape[1]).index_add_(0, targets, terms)

    return product
