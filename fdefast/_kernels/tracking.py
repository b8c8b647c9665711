"""What autograd does with an op's results, and how to keep it from doing more than is needed."""

import contextlib
from typing import Any

import torch

from .._torch_internals import is_transformed, saved_tensor_hooks


def is_tracked(*tensors: torch.Tensor) -> bool:
    """Whether anything may differentiate a result of these tensors."""
    return (torch.is_grad_enabled() and any(x.requires_grad for x in tensors)) or is_transformed()


_NOTHING = contextlib.nullcontext()


def kept_in_memory() -> contextlib.AbstractContextManager[Any]:
    """Graphs made in here escape `checkpoint`.

    It would solve again for each pass over them, and need every replay to call f as often.
    """
    if not saved_tensor_hooks():
        return _NOTHING
    return torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda x: x)
