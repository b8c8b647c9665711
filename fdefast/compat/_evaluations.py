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
from torch.overrides import TorchFunctionMode

from .._kernels.tracking import kept_in_memory
from .._recording.kinds import Kind, kind_of, name_of
from .._recording.trace import tensors_in
from .._solver.autograd_graphs import Call, Edge, traced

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
        self._count, self._device = count, device
        self._notes: list[_Note] = []
        self._written: list[tuple[UntypedStorage, ...]] = []
        self._is_autocast = torch.is_autocast_enabled(device.type)
        self._autocast_dtype = torch.get_autocast_dtype(device.type)

    def note(self, evaluate: Callable[[], Tensor], arguments: list[Tensor]) -> Tensor:
        """`evaluate()`, which calls f on `arguments` and may empty that list."""
        rows = {"point": arguments[1].detach().clone(), **_generator_states(self._device)}
        start = arguments[1].grad_fn
        with _Watch() as watch:
            call = self._traced(evaluate, None)
        captured = []
        for node, index in _exits(call):
            if _is_leaf(node):
                captured.append(weakref.ref(node.variable))
            elif node is not start:
                self.is_complete &= (node, index) in watch.inputs
                captured += [watch.inputs[node, index]] if self.is_complete else []
        watch.written.pop(call.value.untyped_storage(), None)
        self._notes.append(_Note(rows | {"sample": _sample(call.value)}, watch.written, captured))
        return call.value

    def settle(self) -> None:
        """Moves the notes into the tables. The graphs of their values must be gone."""
        for rows, written, captured in self._notes:
            for key, row in (*rows.items(), *written.items()):
                if key not in self.tables:
                    self.tables[key] = row.new_empty(self._count, *row.shape)
                self.tables[key][len(self._written)] = row
            self._written.append(tuple(written))
            for reference in captured:
                if (tensor := reference()) is not None:
                    edge = torch.autograd.graph.get_gradient_edge(tensor)
                    self.captured[edge.node, edge.output_nr] = tensor
        self._notes.clear()

    @contextlib.contextmanager
    def repeated(self, index: int, f: Callable[[Tensor], Tensor], tables: Tables) -> Iterator[Call]:
        """The evaluation with its graph. Until the exit, all that f changes is as it was then."""
        now: dict[Any, Tensor] = {key: _bytes(key).clone() for key in self._written[index]}
        now |= _generator_states(self._device)
        _restore({key: tables[key][index] for key in now})
        try:
            leaf = tables["point"][index].detach().requires_grad_()
            call = self._traced(lambda: f(leaf.clone()), leaf)
            is_known = all(edge in self.captured or _is_leaf(edge[0]) for edge in _exits(call))
            if not is_known or not self._agrees(_sample(call.value), tables["sample"][index], leaf):
                raise RuntimeError(_NOT_REPEATED)
            yield call
        finally:
            _restore(now)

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


class _Watch(TorchFunctionMode):
    """Finds the tensor behind each edge of a graph, and saves each storage before it is written."""

    def __init__(self) -> None:
        self.inputs: dict[Edge, weakref.ref[Tensor]] = {}
        self.written: weakref.WeakKeyDictionary[UntypedStorage, Tensor]
        self.written = weakref.WeakKeyDictionary()

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling() or (kind := kind_of(func)) is Kind.QUERY:
            return func(*args, **kwargs)
        tensors, name = tensors_in((*args, *kwargs.values())), name_of(func)
        for x in tensors:
            if (node := x.grad_fn) is not None:
                self.inputs[node, x.output_nr] = weakref.ref(x)
        if kind is Kind.IN_PLACE or (kind is Kind.IMPURE and name.endswith("_")):
            self._save(tensors_in(args[:1]))
        elif "batch_norm" in name or "instance_norm" in name:  # their running statistics
            self._save([x for x in tensors if x.ndim == 1 and not x.requires_grad])
        elif "out" in kwargs:
            self._save(tensors_in([kwargs["out"]]))
        return func(*args, **kwargs)

    def _save(self, targets: list[Tensor]) -> None:
        for x in targets:
            is_buffer = x.grad_fn is None and x.layout is torch.strided
            if is_buffer and (storage := x.untyped_storage()) not in self.written:
                self.written[storage] = _bytes(storage).clone()


def _exits(call: Call) -> list[Any]:
    return [edge for exits in call.exits.values() for _, edge in exits]


def _is_leaf(node: object) -> bool:
    return hasattr(node, "variable")


def _sample(value: Tensor) -> Tensor:
    return value.detach().flatten()[:: value.numel() // _SAMPLES | 1].clone()


def _bytes(storage: UntypedStorage) -> Tensor:
    """Writing through this leaves the versions of the storage's tensors as they are."""
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _generator_states(device: torch.device) -> dict[Hashable, Tensor]:
    states: dict[Hashable, Tensor] = {torch.default_generator: torch.get_rng_state()}
    if device.type == "cuda":
        generator = torch.cuda.default_generators[device.index]
        states[generator] = generator.get_state()
    return states


def _restore(contents: dict[Any, Tensor]) -> None:
    for key, row in contents.items():
        if isinstance(key, torch.Generator):
            key.set_state(row.clone())  # it must be a whole tensor
        else:
            _bytes(key).copy_(row)
