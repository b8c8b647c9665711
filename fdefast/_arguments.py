"""How users' values become tensors, and how far their contents can be checked."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ._torch_internals import is_inside_torch_func


def as_tensor(name: str, value: Any) -> Tensor:
    if not isinstance(value, Tensor):
        try:
            # torch takes no negative strides, read-only memory or foreign byte order.
            array = np.asarray(value)
            return torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), ["C", "W"]))
        except (TypeError, ValueError, RuntimeError) as error:
            raise TypeError(f"{name} must be a tensor or an array of numbers: {error}") from None
    if value.layout is not torch.strided:
        raise TypeError(f"{name} must be a dense tensor, not {value.layout}")
    return value


def real_tensor(name: str, value: Any) -> Tensor:
    tensor = as_tensor(name, value)
    if tensor.dtype.is_complex or tensor.dtype is torch.bool:
        raise TypeError(f"{name} must hold real numbers, not {tensor.dtype}")
    return tensor


def float_tensor(name: str, value: Any) -> Tensor:
    """Integers become float64."""
    tensor = real_tensor(name, value)
    return tensor if tensor.is_floating_point() else tensor.double()


def positive_number(name: str, value: Any) -> float:
    if not isinstance(value, float):
        tensor = real_tensor(name, value)
        if tensor.numel() != 1:
            raise ValueError(f"{name} must be one number, not shape {tuple(tensor.shape)}")
        value = float(tensor.detach())
    if not 0 < value < math.inf:
        raise ValueError(f"{name} must be positive and finite, not {value}")
    return value


def broadcasts(shape: torch.Size, to: torch.Size) -> bool:
    pairs = zip(reversed(shape), reversed(to), strict=False)
    return len(shape) <= len(to) and all(size in (1, full) for size, full in pairs)


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype is dtype else tensor.to(dtype)  # several times faster than `to`


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    """What autocast lowers float32 to, if it is on."""
    kind = device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None


def moved(tensor: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
    """`tensor.to`, but a lone constant is filled in, since a copy would wait for the GPU."""
    if tensor.is_cpu and device.type != "cpu" and tensor.numel() == 1 and not tensor.requires_grad:
        return torch.full(tensor.shape, tensor.item(), device=device, dtype=dtype)
    return tensor.to(device, dtype)


def can_read(tensor: Tensor) -> bool:
    """False while a CUDA graph is being captured, when no value can reach the host."""
    return not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())


def plain(tensor: Tensor) -> Tensor:
    """The values behind a tensor of a torch.func transform; under vmap, those of every slice."""
    return torch.func.debug_unwrap(tensor) if is_inside_torch_func() else tensor


def can_branch_on(tensor: Tensor) -> bool:
    return can_read(tensor) and plain(tensor).ndim == tensor.ndim


def extremes(tensor: Tensor) -> tuple[float, float]:
    """The lowest and highest value, for one wait on the device."""
    values = plain(tensor)
    if values.numel() == 1:
        value = values.item()
        return value, value
    lowest, highest = torch.stack(values.detach().aminmax()).cpu()
    return lowest.item(), highest.item()


def require_all(valid: Tensor, values: Tensor, demand: str) -> None:
    if can_branch_on(valid) and not valid.all():
        raise ValueError(f"{demand}, got {values[~valid][0].item()}")
