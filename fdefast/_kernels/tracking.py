"""When an op can do without its autograd.Function, which costs as much as a small launch."""

import torch

from .._torch_internals import is_transformed


def is_tracked(*tensors: torch.Tensor) -> bool:
    """Whether anything may differentiate a result of these tensors."""
    return (torch.is_grad_enabled() and any(x.requires_grad for x in tensors)) or is_transformed()
