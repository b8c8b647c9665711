"""The time as one number, where every row of the batch has the same."""

from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function_unary


def shared_time(t: Tensor) -> Tensor:
    """A 0-d copy of the first row's time. Unlike indexing, it is not recorded as mixing rows."""
    if has_torch_function_unary(t):
        return handle_torch_function(shared_time, (t,), t)
    return t[(0,) * t.ndim].clone()
