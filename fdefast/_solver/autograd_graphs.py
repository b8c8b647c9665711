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

from .._torch_internals import (
    after_backward_pass,
    backward_pass_id,
    is_leaf_without_hooks,
    next_sequence_number,
    sequence_number,
)

Edge = tuple[Node, int]
Totals = dict[Edge, torch.Tensor]


Exits = dict[Node, list[tuple[int, Edge]]]  # for a node, its inputs that come from outside


class Call(NamedTuple):
    value: torch.Tensor
    leaf: torch.Tensor | None  # its argument, if that has a gradient
    own: range  # the sequence numbers of its nodes
    exits: Exits  # empty until they are looked for


def traced(
    function: Callable[[], torch.Tensor], leaf: torch.Tensor | None, finds_exits: bool
) -> Call:
    first = next_sequence_number()
    value = function()
    own = range(first, next_sequence_number())
    if value.requires_grad and not (value.grad_fn and sequence_number(value.grad_fn) in own):
        value = value.view_as(value)  # it is a captured tensor itself, and needs a node of ours
        own = range(first, next_sequence_number())
    call = Call(value, leaf, own, {})
    if finds_exits:
        _find_exits(call)
    return call


def _walk(
    roots: Iterable[Node | None], is_inside: Callable[[Node, int], bool]
) -> tuple[set[Node], Exits]:
    """The nodes that the roots lead to, and the edges at which the way ends."""
    waiting: list[Any] = [x for x in roots if x]
    seen, exits = set(waiting), Exits()
    while waiting:
        node = waiting.pop()
        for position, (source, index) in enumerate(node.next_functions):
            if source is None or source in seen:
                continue
            if is_inside(source, index):
                seen.add(source)
                waiting.append(source)
            else:
                exits.setdefault(node, []).append((position, (source, index)))
    return seen, exits


def _walk_call(call: Call) -> tuple[set[Node], Exits]:
    own, leaf = call.own, call.leaf

    def is_inside(node: Node, _: int) -> bool:
        return sequence_number(node) in own or getattr(node, "variable", node) is leaf

    return _walk([call.value.grad_fn], is_inside)


def uses_each(value: torch.Tensor, edges: Sequence[Edge]) -> bool:
    """Unlike `traced`, this needs no sequence numbers, which a GPU's backward thread has anew."""
    # A leaf that has been frozen since the solve takes no gradient.
    known = {x for x in edges if not hasattr(x[0], "variable") or x[0].variable.requires_grad}
    exits = _walk([value.grad_fn], lambda node, index: (node, index) not in known)[1]
    return known == {edge for found in exits.values() for _, edge in found}


def nodes_of(call: Call) -> set[Node]:
    return _walk_call(call)[0]


def _find_exits(call: Call) -> None:
    call.exits.update(_walk_call(call)[1])


def _edges_of(call: Call) -> dict[Edge, None]:
    return {edge: None for exits in call.exits.values() for _, edge in exits}


def _hook_exits(
    graphs: Iterable[Exits], exchange: Callable[[Edge, torch.Tensor], torch.Tensor | None]
) -> Iterator[Any]:
    for graph in graphs:
        for node, exits in graph.items():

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
    if not total.requires_grad or not (leaves or edges):
        return [torch.zeros_like(leaf) for leaf in leaves], {}
    found, totals = _partials(total, leaves, edges, (call.exits for call in calls), False)
    pairs = zip(found, leaves, strict=True)
    return [torch.zeros_like(leaf) if x is None else x for x, leaf in pairs], totals


def differentiated(
    edges: Sequence[Edge], total: torch.Tensor | float, leaves: Sequence[torch.Tensor], twice: bool
) -> tuple[Sequence[torch.Tensor | None], "Flow"]:
    """The gradients in some leaves and for each edge, of a sum over calls or their gradients.

    With `twice`, they can be differentiated again.
    """
    if not (isinstance(total, torch.Tensor) and total.requires_grad and (leaves or edges)):
        return [None] * len(leaves), [None] * len(edges)
    known = set(edges)

    def walk(*tensors: torch.Tensor | None) -> tuple[set[Node], Exits]:
        roots = [x.grad_fn for x in tensors if x is not None]
        return _walk(roots, lambda node, index: (node, index) not in known)

    found, totals = _partials(total, leaves, edges, (walk(x)[1] for x in [total]), twice)
    # Autograd would raise only if such a node led to the leaves, which it does not.
    if twice and any(x.name().endswith("::Error") for x in walk(*found, *totals.values())[0]):
        raise NotImplementedError(
            "solve has no second derivative of an f that uses a once_differentiable Function"
        )
    return found, [totals.get(edge) for edge in edges]


def _partials(
    total: torch.Tensor,
    leaves: Sequence[torch.Tensor],
    edges: Sequence[Edge],
    exits: Iterable[Exits],
    create_graph: bool,
) -> tuple[Sequence[torch.Tensor | None], Totals]:
    """No gradient flows from one edge on to another from which it is derived."""
    totals: Totals = {}

    def take(edge: Edge, gradient: torch.Tensor) -> torch.Tensor | None:
        if edge in totals:
            totals[edge] = totals[edge] + gradient
            return None
        totals[edge] = gradient
        return torch.zeros_like(gradient)  # users' hooks expect a tensor

    # Leaves without hooks cannot tell that they were asked, and asking is faster.
    is_unseen = all(is_leaf_without_hooks(node) for node, _ in edges)
    handles = [] if is_unseen else list(_hook_exits(exits, take))
    try:
        inputs: list[Any] = [*leaves, *(GradientEdge(*edge) for edge in edges)]
        found = torch.autograd.grad(
            total, inputs, retain_graph=True, create_graph=create_graph, allow_unused=True
        )
    except RuntimeError as error:
        if "use_reentrant" in str(error):
            raise NotImplementedError(
                "solve cannot differentiate a reentrant checkpoint inside f: pass "
                "use_reentrant=False to torch.utils.checkpoint"
            ) from error
        raise
    finally:
        for handle in handles:
            handle.remove()
    if is_unseen:
        totals = {x: y for x, y in zip(edges, found[len(leaves) :], strict=True) if y is not None}
    return found[: len(leaves)], totals


def _entries(gradient: torch.Tensor) -> np.ndarray:
    dense = gradient.detach().to_dense()
    real = torch.view_as_real(dense.resolve_conj()) if dense.is_complex() else dense
    return real.reshape(-1).to("cpu", torch.float64).numpy()


def largest_entry(gradient: torch.Tensor) -> float:
    return np.abs(_entries(gradient)).max(initial=0)


def largest_entries(edges: Sequence[Edge], totals: Totals) -> list[float]:
    return [largest_entry(totals[x]) if x in totals else 0.0 for x in edges]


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
        self._waiting: dict[int, Totals] = {}  # for each backward pass, what is to be delivered
        self._knows_edges = len(sides) > 1

    def deliver_through(self, other: "Graphs") -> None:
        """For calls made in a backward pass, which only the calls of `other` are part of."""
        self.edges, self._outer, self._waiting = other.edges, other._outer, other._waiting

    def find_edges(self) -> None:
        """Without a check, only second derivatives need them."""
        if not self._knows_edges:
            for call in self.sides[0]:
                _find_exits(call)
            self.edges = list({edge: None for call in self.sides[0] for edge in _edges_of(call)})
            self._knows_edges = True

    def are_repeated_by(self, calls: Sequence[Call], side: int) -> bool:
        """Whether new calls at the same points use as many of the same tensors."""
        pairs = zip(calls, self.sides[side], strict=True)
        known = set(self.edges)
        for call in calls:
            if not call.exits:
                _find_exits(call)
        return all(
            len(new := _edges_of(call)) == len(old := _edges_of(before))
            and known & set(new) == known & set(old)
            for call, before in pairs
        )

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

    def flow(self) -> Flow:
        """The solution's, from the seeds."""
        totals = products(self.sides[0], self.seeds[0], self.edges)[1]
        return [totals.get(edge) for edge in self.edges]

    def source_gradient(self) -> torch.Tensor:
        """The seeds; or, with a check, zeros."""
        return self.seeds[0] if len(self.sides) == 1 else self.zeros()

    def zeros(self) -> torch.Tensor:
        """A gradient of the source, for `deliver` to add to on its way."""
        value = self._outer[0].value
        return torch.zeros(len(self._outer), *value.shape, dtype=value.dtype, device="cpu")

    def deliver(self, gradients: Sequence[torch.Tensor | None]) -> None:
        """Adds these, one for each edge, to what leaves the source's graph in this pass."""
        given = {x: y for x, y in zip(self.edges, gradients, strict=False) if y is not None}
        if not given:
            return
        task, passes = backward_pass_id(), self._waiting
        if task in passes:
            waiting = passes[task]
            waiting |= {x: waiting[x] + y if x in waiting else y for x, y in given.items()}
            return

        def give(edge: Edge, gradient: torch.Tensor) -> torch.Tensor:
            if backward_pass_id() != task:
                return gradient
            # With create_graph they are zeros, which a second derivative need not pass through.
            own = gradient.detach() if torch.is_grad_enabled() else gradient
            return given.pop(edge) + own if edge in given else own

        def finish() -> None:
            passes.pop(task).clear()
            for handle in handles:
                handle.remove()

        passes[task] = given
        handles = list(_hook_exits([call.exits for call in self._outer], give))
        after_backward_pass(finish)
