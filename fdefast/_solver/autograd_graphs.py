"""The autograd graphs of a called function, and the gradients of the tensors that it captures.

Nobody tells us which tensors those are. They show as the edges that leave the graph of a call.
Hooks on our side of each edge take a gradient off it, or put one on, so that the user's own graph
sees nothing of the passes that only check.
"""

import collections
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.autograd.graph import GradientEdge, Node

from .._torch_internals import is_leaf_without_hooks, next_sequence_number, sequence_number

Edge = tuple[Node, int]
Totals = dict[Edge, torch.Tensor]


class Call(NamedTuple):
    value: torch.Tensor
    leaf: torch.Tensor | None  # its argument, if that has a gradient
    exits: dict[Node, list[tuple[int, Edge]]]  # for a node, its inputs that come from outside


def traced(
    function: Callable[[], torch.Tensor], leaf: torch.Tensor | None, finds_exits: bool
) -> Call:
    first = next_sequence_number()
    value = function()
    exits: dict[Node, list[tuple[int, Edge]]] = {}
    if not (finds_exits and value.requires_grad):
        return Call(value, leaf, exits)
    if not value.grad_fn or sequence_number(value.grad_fn) not in range(
        first, next_sequence_number()
    ):
        value = value.view_as(value)  # it is a captured tensor itself, and needs a node of ours
    own = range(first, next_sequence_number())
    waiting: list[Any] = [value.grad_fn]
    seen = set(waiting)
    while waiting:
        node = waiting.pop()
        for position, (source, index) in enumerate(node.next_functions):
            if source is None or source in seen:
                continue
            if sequence_number(source) in own:
                seen.add(source)
                waiting.append(source)
            elif leaf is None or getattr(source, "variable", None) is not leaf:
                exits.setdefault(node, []).append((position, (source, index)))
    return Call(value, leaf, exits)


def _edges_of(call: Call) -> dict[Edge, None]:
    return {edge: None for exits in call.exits.values() for _, edge in exits}


def _hook_exits(
    calls: Iterable[Call], exchange: Callable[[Edge, torch.Tensor], torch.Tensor | None]
) -> Iterator[Any]:
    for call in calls:
        for node, exits in call.exits.items():

            def hook(gradients: Any, _: Any, exits: Any = exits) -> Any:
                changed = list(gradients)
                for position, edge in exits:
                    if changed[position] is not None:
                        changed[position] = exchange(edge, changed[position])
                return tuple(changed)

            yield node.register_hook(hook)


def products(
    calls: Sequence[Call], seeds: torch.Tensor, edges: Sequence[Edge] = ()
) -> tuple[list[torch.Tensor], Totals]:
    """Vector-Jacobian products: for each call's leaf, and summed over the calls for each edge."""
    leaves = [call.leaf for call in calls if call.leaf is not None]
    # Given seeds, autograd imports SymPy, which takes longer than most solves.
    with torch.enable_grad():
        values = torch.stack([call.value for call in calls])
        total = (values * seeds.to(values)).sum()
    totals: Totals = {}
    if not total.requires_grad or not (leaves or edges):
        return [torch.zeros_like(leaf) for leaf in leaves], totals

    def take(edge: Edge, gradient: torch.Tensor) -> torch.Tensor | None:
        if edge in totals:
            totals[edge] = totals[edge] + gradient
            return None
        totals[edge] = gradient
        return torch.zeros_like(gradient)  # users' hooks expect a tensor

    # Leaves without hooks cannot tell that they were asked, and asking is faster.
    is_unseen = all(is_leaf_without_hooks(node) for node, _ in edges)
    handles = [] if is_unseen else list(_hook_exits(calls, take))
    try:
        inputs: list[Any] = [*leaves, *(GradientEdge(*edge) for edge in edges)]
        found = torch.autograd.grad(total, inputs, retain_graph=True, allow_unused=True)
    finally:
        for handle in handles:
            handle.remove()
    if is_unseen:
        totals = {x: y for x, y in zip(edges, found[len(leaves) :], strict=True) if y is not None}
    pairs = zip(found, leaves, strict=False)
    return [torch.zeros_like(leaf) if x is None else x for x, leaf in pairs], totals


def _entries(gradient: torch.Tensor) -> np.ndarray:
    dense = gradient.to_dense()
    real = torch.view_as_real(dense.resolve_conj()) if dense.is_complex() else dense
    return real.reshape(-1).to("cpu", torch.float64).numpy()


def largest_entries(edges: Sequence[Edge], totals: Totals) -> list[float]:
    return [np.abs(_entries(totals[x])).max(initial=0) if x in totals else 0.0 for x in edges]


Flow = list[torch.Tensor | None]  # the gradient of each edge


class Graphs:
    """The calls of a function for a solution, for its check, and at any further points."""

    def __init__(
        self, sides: list[list[Call]], further: Sequence[Call], first: "Graphs | None"
    ) -> None:
        """`first` is that of the solution which this one refines."""
        self.sides, self.further = sides, further
        calls = [*itertools.chain(*sides), *further]
        counts = collections.Counter(edge for call in calls for edge in _edges_of(call))
        # An edge of a single call leads to a leaf that the call made.
        shared = [edge for edge, count in counts.items() if count > 1]
        self.edges: list[Edge] = first.edges if first else shared
        self.has_new_edges = not set(self.edges).issuperset(shared)
        # Autograd passes through these calls. Without a check, they carry the gradients. With one,
        # those are known by then, and one call for each edge is enough to deliver them.
        self._outer = list(sides[0] if len(sides) == 1 else sides[0][:1])
        missing = set(self.edges).difference(*map(_edges_of, self._outer))
        for call in itertools.takewhile(lambda _: missing, calls):
            if not missing.isdisjoint(_edges_of(call)):
                missing.difference_update(_edges_of(call))
                self._outer.append(call)
        self.seeds: list[torch.Tensor] = []  # for each side, the gradient of each call's value
        self._handles: list[Any] = []

    def source(self) -> torch.Tensor:
        return torch.stack([call.value for call in self._outer]).cpu()

    def gradients(self) -> tuple[Flow, np.ndarray, np.ndarray]:
        """From the seeds: the solution's flow; the edges' gradients end to end, with a row for each
        side; and where each edge starts."""
        if not self.edges or len(self.sides) == 1:
            return [], np.zeros((len(self.sides), 0)), np.zeros(0, np.int64)
        sides = [
            products(*side, self.edges)[1] for side in zip(self.sides, self.seeds, strict=True)
        ]
        flow = [sides[0].get(edge) for edge in self.edges]
        parts = []
        for edge in self.edges:
            rows = [_entries(side[edge]) if edge in side else np.zeros(1) for side in sides]
            parts.append(
                np.stack(np.broadcast_arrays(*rows)) if all(map(len, rows)) else np.zeros((2, 1))
            )
        return flow, np.hstack(parts), np.cumsum([0, *(part.shape[1] for part in parts[:-1])])

    def source_gradient(self) -> torch.Tensor:
        """The seeds; or, with a check, zeros that `deliver` adds to on their way."""
        if len(self.sides) == 1:
            return self.seeds[0]
        value = self._outer[0].value
        return torch.zeros(len(self._outer), *value.shape, dtype=value.dtype, device="cpu")

    def deliver(self, gradients: Sequence[torch.Tensor | None]) -> None:
        """Adds these, one for each edge, to the next gradients that leave the source's graph."""
        for handle in self._handles:
            handle.remove()
        waiting = {x: y for x, y in zip(self.edges, gradients, strict=False) if y is not None}

        def give(edge: Edge, gradient: torch.Tensor) -> torch.Tensor:
            return waiting.pop(edge) + gradient if edge in waiting else gradient

        self._handles = list(_hook_exits(self._outer, give)) if waiting else []
