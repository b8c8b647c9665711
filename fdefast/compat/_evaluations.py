"""Keeps what it takes to repeat each evaluation of f, and none of its autograd graph.

That is its point, the states of torch's generators, and the contents of the tensors that it wrote
to, as batch norm and spectral norm do. Each kind has one table for the whole solve: small objects
that outlive each call would split the heap between f's activations, and double the memory.
"""

import contextlib
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage
from torch.nn.parameter import is_lazy

from .._kernels import native
from .._kernels.tracking import kept_in_memory
from .._solver.autograd_graphs import Call, Edge, traced
from .._solver.writes import Writes, bytes_of
from .._torch_internals import version_of

Tables = Mapping[Hashable, Tensor]  # a row for each evaluation

_SAMPLES = 251  # about as many entries of f's value are compared
_NOT_REPEATED = (
    "func did not repeat itself in the backward pass of fdeint_adjoint. It has changed since the "
    "solve, reads Python state that its calls change, or draws random numbers from a generator "
    "other than torch's default. Use fdeint, which calls it only in the forward pass."
)


class _Note(NamedTuple):
    """Of one evaluation. What f made for itself drops out once the graph is gone."""

    rows: dict[Hashable, Tensor]
    written: Mapping[UntypedStorage, Tensor]  # weakly held, with their bytes before the call
    captured: list[weakref.ref[Tensor]]


class Evaluations:
    def __init__(self, count: int, device: torch.device) -> None:
        self.tables: dict[Hashable, Tensor] = {}
        self.captured: dict[Edge, Tensor] = {}  # the tensors that f uses, which need a gradient
        self.is_complete = True  # or TorchScript or the like has hidden one that is no leaf
        self.initialises = False  # f writes to a parameter, as a lazy module does just once
        self._count, self._device = count, device
        self._generators = [torch.default_generator]
        if device.type == "cuda":
            self._generators.append(torch.cuda.default_generators[device.index])
        self._notes: list[_Note] = []
        self._changed: list[list[Any]] = []  # by each evaluation: generators and storages
        self._writes_to_y = False
        self._is_autocast = torch.is_autocast_enabled(device.type)
        self._autocast_dtype = torch.get_autocast_dtype(device.type)

    def note(self, evaluate: Callable[[], Tensor], arguments: list[Tensor]) -> Tensor:
        """`evaluate()`, which calls f on `arguments` and may empty that list."""
        t, y = (x.detach() for x in arguments)
        start, version, rows = arguments[1].grad_fn, version_of(y), dict[Hashable, Tensor]()
        if self.tables:
            self.tables["point"][len(self._changed)] = y
        else:  # f may yet be compiled, and need no tables
            rows["point"] = y.clone()
        states = [generator.get_state() for generator in self._generators]
        with _Watch() as watch:
            call = self._traced(evaluate, None)
        self.initialises |= watch.writes_parameter
        self._writes_to_y |= version_of(y) != version
        for generator, state in zip(self._generators, states, strict=True):
            if not torch.equal(state, generator.get_state()):
                rows[generator] = state
        for x in (t, y, call.value) if watch.written else ():
            watch.written.pop(x.untyped_storage(), None)
        captured = []
        for node, index in _exits(call):
            if (node, index) in self.captured or node is start:
                continue
            if _is_leaf(node):
                captured.append(weakref.ref(node.variable))
            elif (node, index) in watch.inputs:
                captured.append(watch.inputs[node, index])
            else:
                self.is_complete = False
        rows["sample"] = _sample(call.value) if self.tables else _sample(call.value).clone()
        self._notes.append(_Note(rows, watch.written, captured))
        return call.value

    def settle(self) -> None:
        """Moves the notes into the tables. The graphs of their values must be gone."""
        for rows, written, captured in self._notes:
            rows.update(written.items())
            for key, row in rows.items():
                if key not in self.tables:
                    self.tables[key] = native.empty((self._count, *row.shape), row)
                self.tables[key][len(self._changed)] = row
            self._changed.append([key for key in rows if not isinstance(key, str)])
            for reference in captured:
                if (tensor := reference()) is not None:
                    edge = torch.autograd.graph.get_gradient_edge(tensor)
                    self.captured[edge.node, edge.output_nr] = tensor
        self._notes.clear()

    @contextlib.contextmanager
    def repeated(
        self, index: int, f: Callable[[Tensor], Tensor], tables: Tables
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """The value with its graph, and the point. Until the exit, what f changes is as it was."""
        now = {key: _exchange(key, tables[key][index]) for key in self._changed[index]}
        try:
            leaf = tables["point"][index].detach().requires_grad_()
            call = self._traced(lambda: f(leaf.clone() if self._writes_to_y else leaf), leaf)
            is_known = all(edge in self.captured or _is_leaf(edge[0]) for edge in _exits(call))
            if not is_known or not self._agrees(_sample(call.value), tables["sample"][index], leaf):
                raise RuntimeError(_NOT_REPEATED)
            yield call.value, leaf
        finally:
            for key, contents in now.items():
                _exchange(key, contents)

    def _traced(self, evaluate: Callable[[], Tensor], leaf: Tensor | None) -> Call:
        # Autocast's cache would hand later calls a piece of an earlier call's graph.
        kind, dtype = self._device.type, self._autocast_dtype
        autocast: Any = contextlib.nullcontext()
        if self._is_autocast or torch.is_autocast_enabled(kind):
            autocast = torch.autocast(kind, dtype, self._is_autocast, cache_enabled=False)
        with torch.enable_grad(), kept_in_memory(), autocast:
            return traced(evaluate, leaf, finds_exits=True)

    def _agrees(self, sample: Tensor, first: Tensor, point: Tensor) -> bool:
        """To half the digits, since sums on a GPU have no fixed order."""
        if torch.equal(sample, first):
            return True
        eps = torch.finfo(self._autocast_dtype if self._is_autocast else sample.dtype).eps
        scale = first.abs().max() + point.abs().max()
        return bool((sample - first).abs().max() <= eps**0.5 * scale)


class _Watch(Writes):
    """Also finds the tensor behind each edge of a graph."""

    def __init__(self) -> None:
        super().__init__()
        self.inputs: dict[Edge, weakref.ref[Tensor]] = {}

    def note_inputs(self, tensors: list[Tensor]) -> None:
        for x in tensors:
            if not is_lazy(x) and (node := x.grad_fn) is not None:
                self.inputs[node, x.output_nr] = weakref.ref(x)


def _exits(call: Call) -> list[Any]:
    return [edge for exits in call.exits.values() for _, edge in exits]


def _is_leaf(node: object) -> bool:
    return hasattr(node, "variable")


def _sample(value: Tensor) -> Tensor:
    return value.detach().flatten()[:: value.numel() // _SAMPLES | 1]


def _exchange(holder: torch.Generator | UntypedStorage, contents: Tensor) -> Tensor:
    """Gives it these contents, and returns those that it had."""
    if isinstance(holder, torch.Generator):
        before = holder.get_state()
        holder.set_state(contents.clone())  # which reads a view from the start of its storage
    else:
        before = bytes_of(holder).clone()
        bytes_of(holder).copy_(contents)
    return before
