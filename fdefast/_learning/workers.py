"""The processes that train one model together; usually there is one."""

import atexit
import dataclasses
import hashlib
import os
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from .data import Data

T = TypeVar("T")
_ARRAYS = ("t", "y", "inputs", "y0")


class Workers:
    """Joins the default process group, and starts it where torchrun has only described it."""

    def __init__(self, device: torch.device, wanted: bool) -> None:
        self.rank, self.size = 0, 1
        if not (wanted and dist.is_available()):
            return
        if not dist.is_initialized() and dist.is_torchelastic_launched():
            if int(os.environ.get("WORLD_SIZE", 1)) == 1:
                return
            if device.type == "cuda":
                torch.cuda.set_device(device)
            dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
            atexit.register(_leave)
        if dist.is_initialized():
            self.rank, self.size = dist.get_rank(), dist.get_world_size()

    def whole(self, data: Data) -> Data:
        """Everyone's trajectories: `data` itself if all have the same, else joined by rank."""
        if self.size == 1 or len(set(self._gather(_fingerprint(data)))) == 1:
            return data
        parts = self._gather(data)
        if len({(part.t0, *map(_row_shape, _arrays(part))) for part in parts}) > 1:
            raise ValueError(
                "the processes' data must agree in t0 and in the number of times, states and "
                "inputs, and all or none must give y0"
            )
        columns = zip(_ARRAYS, zip(*map(_arrays, parts), strict=True), strict=True)
        joined: Any = {name: np.concatenate(rows) for name, rows in columns if rows[0] is not None}
        return dataclasses.replace(data, ndim=3, **joined)

    def once(self, work: Callable[[], T]) -> T:
        """The first process does the work, and all get its result."""
        return work() if self.size == 1 else self._gather(None if self.rank else work())[0]

    def copy_from_first(self, tensors: Sequence[Tensor]) -> None:
        for tensor in tensors if self.size > 1 else ():
            dense = tensor.detach().contiguous()  # a broadcast ignores strides
            dist.broadcast(dense, 0)
            tensor.detach().copy_(dense)

    def total(self, value: Tensor, learnt: Sequence[Tensor] = ()) -> Tensor:
        """The sum of `value` over the processes. The gradients of `learnt` are summed in place."""
        if self.size == 1:
            return value
        pieces = [value, *(torch.zeros_like(p) if p.grad is None else p.grad for p in learnt)]
        flat = torch.cat([piece.reshape(-1).to(value.device) for piece in pieces])
        dist.all_reduce(flat)
        summed, *gradients = flat.split([piece.numel() for piece in pieces])
        for parameter, gradient in zip(learnt, gradients, strict=True):
            parameter.grad = torch.empty_like(parameter).copy_(gradient.view(parameter.shape))
        return summed.view(value.shape)

    def _gather(self, value: Any) -> list[Any]:
        values = [None] * self.size
        dist.all_gather_object(values, value)
        return values


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def _arrays(data: Data) -> list[Any]:
    return [getattr(data, name) for name in _ARRAYS]


def _row_shape(array: Any) -> tuple[int, ...] | None:
    return None if array is None else array.shape[1:]


def _fingerprint(data: Data) -> tuple[object, ...]:
    arrays = (array for array in _arrays(data) if array is not None)
    return data.t0, *((array.shape, hashlib.sha256(array.tobytes()).digest()) for array in arrays)
