"""Checks and conversions of the operators' arguments."""

import numbers
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fdefast._kernels.gauss_jacobi import MOST_NODES


def real_tensor(name: str, value: Any) -> Tensor:
    """`value` as a tensor. What is not yet floating point becomes float64."""
    if not isinstance(value, Tensor):
        array = np.array(value, order="C")
        if array.dtype.kind not in "fiu":
            raise TypeError(f"{name} must hold real numbers, got {value!r}")
        value = torch.from_numpy(array)
    if value.is_complex() or value.dtype == torch.bool:
        raise TypeError(f"{name} must hold real numbers, got {value.dtype}")
    return value if value.is_floating_point() else value.double()


def moved(tensor: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
    """`tensor.to`, but a lone constant is filled in, since a copy would wait for the GPU."""
    if tensor.is_cpu and device.type != "cpu" and tensor.numel() == 1 and not tensor.requires_grad:
        return torch.full(tensor.shape, tensor.item(), device=device, dtype=dtype)
    return tensor.to(device, dtype)


def is_readable(tensor: Tensor) -> bool:
    """Whether values can be checked: not while a CUDA graph is captured, nor under vmap."""
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        if torch._C._functorch.is_batchedtensor(tensor):
            return False
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())


def require_all(valid: Tensor, values: Tensor, demand: str) -> None:
    if is_readable(valid) and not valid.all():
        raise ValueError(f"{demand}, got {values[~valid][0].item()}")


def node_count(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if not 1 <= int(value) <= MOST_NODES:
        raise ValueError(f"{name} must be from 1 to {MOST_NODES}, got {value}")
    return int(value)
