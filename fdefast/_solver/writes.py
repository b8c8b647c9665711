"""Finds the tensors that a call of f writes to, as batch norm and spectral norm do."""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode

from .._recording.kinds import Kind, kind_of, name_of
from .._recording.trace import tensors_in
from .._torch_internals import is_wrapped_by_torch_func


class Writes(TorchFunctionMode):
    """Saves each storage before it is written. f's temporaries drop out as they die."""

    def __init__(self) -> None:
        self.written: weakref.WeakKeyDictionary[UntypedStorage, Tensor]
        self.written = weakref.WeakKeyDictionary()
        self.writes_parameter = False

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if (kind := kind_of(func)) is Kind.QUERY:
            return func(*args, **kwargs)
        tensors, name = tensors_in((*args, *kwargs.values())), name_of(func)
        self.note_inputs(tensors)
        if kind is Kind.IN_PLACE or (kind is Kind.IMPURE and name.endswith("_")):
            self._save(tensors_in(args[:1]))
        elif "batch_norm" in name or "instance_norm" in name:  # their running statistics
            self._save([x for x in tensors if x.ndim == 1 and not x.requires_grad])
        elif "out" in kwargs:
            self._save(tensors_in([kwargs["out"]]))
        return func(*args, **kwargs)

    def note_inputs(self, tensors: list[Tensor]) -> None:
        """Of each torch function, for a subclass."""

    def _save(self, targets: list[Tensor]) -> None:
        for x in targets:
            self.writes_parameter |= isinstance(x, nn.Parameter)
            if is_lazy(x) or is_wrapped_by_torch_func(x):
                continue
            is_buffer = x.grad_fn is None and x.layout is torch.strided
            if is_buffer and (storage := x.untyped_storage()) not in self.written:
                self.written[storage] = bytes_of(storage).clone()


@contextlib.contextmanager
def undoing_writes() -> Iterator[Writes]:
    """Gives a watch for one call. What that wrote to gets its old contents back at the exit."""
    writes = Writes()
    try:
        yield writes
    finally:
        for storage, contents in writes.written.items():
            if storage.nbytes() == len(contents):  # or it was made for an `out=`
                bytes_of(storage).copy_(contents)


def bytes_of(storage: UntypedStorage) -> Tensor:
    """Writing through this leaves the versions of the storage's tensors as they are."""
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
