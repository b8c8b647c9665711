"""Calls f without keeping what autograd saves, and calls it again when the backward pass asks.

Unlike torch.utils.checkpoint, this is exact where f writes to tensors of its own, as batch norm
and spectral norm do, and it raises where the second call gives another value. The recorder sees
none of it, so f is compiled as it would be otherwise.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.autograd.graph import saved_tensors_hooks
from torch.overrides import TorchFunctionMode

from .._recording.kinds import Kind, kind_of, name_of
from .._recording.trace import tensors_in
from .._torch_internals import is_transformed, unwatched, version_of

Function = Callable[[Tensor, Tensor], Tensor]
Contents = dict[UntypedStorage, UntypedStorage]  # a copy of each storage

_SAMPLES = 251  # about as many entries of f's value are compared
_NOT_REPEATED = (
    "func did not repeat itself in the backward pass of fdeint_adjoint. It has changed since the "
    "solve, reads Python state that its calls change, or draws random numbers from a generator "
    "other than torch's default. Use fdeint, which calls it only in the forward pass."
)
_OVERWRITTEN = "func changes a tensor in place that is needed for its gradient"


def call_recomputed(f: Function, t: Tensor, y: Tensor) -> Tensor:
    if not torch.is_grad_enabled() or is_transformed():
        return f(t, y)
    return _Evaluation(f, t, y).first_call(t, y)


class _Slot:
    """What a node of the graph holds in place of a saved tensor."""

    __slots__ = ("__weakref__", "tensor")
    tensor: Tensor | None


class _Evaluation:
    """The nodes of f's graph keep this alive until they have run. It holds none of them."""

    def __init__(self, f: Function, t: Tensor, y: Tensor) -> None:
        self._f, self._is_first_call = f, True
        self._slots: list[weakref.ref[_Slot]] = []
        with unwatched():
            self._arguments = [(x.detach().clone(), x.requires_grad) for x in (t, y)]
            self._device = device = y.device
        self._generators = _generator_states(device)
        self._is_autocast = torch.is_autocast_enabled(device.type)
        self._autocast_dtype = torch.get_autocast_dtype(device.type)

    def first_call(self, t: Tensor, y: Tensor) -> Tensor:
        try:
            with saved_tensors_hooks(self._pack, self._unpack), _Writes() as writes:
                value = self._f(t, y)
        finally:
            self._is_first_call = False
            self._fill([None] * len(self._slots))
        with unwatched():
            # What f made for itself is gone by now, so the rest outlives the call.
            own = [_storage(x) for x in (t, y, value)]
            self._contents = {key: copy for key, copy in writes.before.items() if key not in own}
            self._sample = _sample(value)
        return value

    def _pack(self, tensor: Tensor) -> _Slot:
        slot = _Slot()
        slot.tensor = tensor  # f may differentiate something itself
        self._slots.append(weakref.ref(slot))
        return slot

    def _unpack(self, slot: _Slot) -> Any:
        if slot.tensor is None:
            self._fill(self._saved_again())
        tensor = slot.tensor
        if not self._is_first_call:
            slot.tensor = None
        return tensor

    def _fill(self, tensors: list[Any]) -> None:
        for reference, tensor in zip(self._slots, tensors, strict=True):
            if slot := reference():
                slot.tensor = tensor

    def _saved_again(self) -> list[Tensor]:
        saved: list[Tensor] = []
        versions: list[int] = []

        def pack(tensor: Tensor) -> Tensor:
            tensor = tensor.detach()
            is_restored = self._contents and _storage(tensor) in self._contents
            saved.append(tensor.clone() if is_restored else tensor)
            versions.append(version_of(saved[-1]))
            return saved[-1]

        with (
            _as_it_was(self._device, self._generators, self._contents),
            torch.enable_grad(),
            torch.autocast(self._device.type, self._autocast_dtype, self._is_autocast),
            saved_tensors_hooks(pack, lambda tensor: tensor),
        ):
            t, y = (
                x.detach().requires_grad_(is_needed).clone() for x, is_needed in self._arguments
            )
            with _Writes():  # torch.compile must meet the same modes as before
                sample = _sample(self._f(t, y))
        if len(saved) != len(self._slots) or not self._is_repeated(sample):
            raise RuntimeError(_NOT_REPEATED)
        if list(map(version_of, saved)) != versions:  # the hooks have switched torch's check off
            raise RuntimeError(_OVERWRITTEN)
        return saved

    def _is_repeated(self, sample: Tensor) -> bool:
        """To half the digits, since sums on a GPU have no fixed order."""
        if torch.equal(sample, self._sample):
            return True
        y, _ = self._arguments[1]
        eps = torch.finfo(self._autocast_dtype if self._is_autocast else sample.dtype).eps
        scale = sample.abs().max() + y.abs().max()
        return bool((sample - self._sample).abs().max() <= eps**0.5 * scale)


class _Writes(TorchFunctionMode):
    """Copies each storage that is not part of a graph, before the first write to it."""

    def __init__(self) -> None:
        self.before: weakref.WeakKeyDictionary[UntypedStorage, UntypedStorage]
        self.before = weakref.WeakKeyDictionary()

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if not torch.compiler.is_compiling() and (targets := _targets(func, args, kwargs)):
            with unwatched():
                for x in targets:
                    storage = _storage(x) if x.grad_fn is None else None
                    if storage is not None and storage not in self.before:
                        self.before[storage] = storage.clone()
        return func(*args, **kwargs)


def _targets(func: Any, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    """The tensors that a call may write to."""
    name, kind = name_of(func), kind_of(func)
    if kind is Kind.IN_PLACE or (kind is Kind.IMPURE and name.endswith("_")):
        return tensors_in(args[:1])
    if "batch_norm" in name or "instance_norm" in name:  # their running statistics
        with unwatched():
            tensors = tensors_in((*args, *kwargs.values()))
            return [x for x in tensors if x.ndim == 1 and not x.requires_grad]
    return tensors_in([kwargs["out"]]) if "out" in kwargs else []


def _storage(x: Tensor) -> UntypedStorage | None:
    return x.untyped_storage() if x.layout is torch.strided else None


def _sample(value: Tensor) -> Tensor:
    return value.detach().flatten()[:: value.numel() // _SAMPLES | 1].clone()


def _generator_states(device: torch.device) -> list[Tensor]:
    own = [] if device.type == "cpu" else [torch.get_device_module(device).get_rng_state(device)]
    return [torch.get_rng_state(), *own]


@contextlib.contextmanager
def _as_it_was(device: torch.device, states: list[Tensor], contents: Contents) -> Iterator[None]:
    """Within this, the generators have these states and the storages these contents."""

    def restore(states: list[Tensor], contents: Contents) -> None:
        torch.set_rng_state(states[0])
        for state in states[1:]:
            torch.get_device_module(device).set_rng_state(state, device)
        for storage, copy in contents.items():
            storage.copy_(copy)

    now = _generator_states(device), {storage: storage.clone() for storage in contents}
    restore(states, contents)
    try:
        yield
    finally:
        restore(*now)
