"""torchfde's states, a tensor of any shape or a tuple of them, as the solver's rows."""

from typing import Any

import torch
from torch import Tensor

from .._arguments import broadcasts, cast, real_tensor
from .._solver.structure import Layout


class TensorState:
    """Its first axis gives the rows. With fewer than two axes it is one row."""

    def __init__(self, y0: Tensor) -> None:
        self._shape, self._is_row = y0.shape, y0.ndim < 2
        self._dtype = _dtype_of(y0)
        self.working_dtype = torch.promote_types(self._dtype, torch.float32)

    def pack(self, value: Any) -> Tensor:
        value = _like_state("func's result", value, self._shape)
        return value.reshape(1, -1) if self._is_row else value

    def unpack(self, y: Tensor) -> Tensor:
        return cast(y.view(self._shape) if self._is_row else y, self._dtype)

    def last(self, states: Tensor) -> Tensor:
        return _own(self.unpack(states[:, -1]))

    def history(self, states: Tensor) -> Tensor:
        by_time = states[0].view(-1, *self._shape) if self._is_row else states.transpose(0, 1)
        return _own(cast(by_time, self._dtype))


class TupleState:
    """Members that share their first axis make rows, so that a row-local func can be compiled."""

    def __init__(self, y0: tuple[Tensor, ...]) -> None:
        self._has_rows = all(x.ndim > 1 and len(x) == len(y0[0]) for x in y0)
        self._layout = Layout(y0, batched=self._has_rows)
        self._dtypes = [_dtype_of(x) for x in y0]
        self.working_dtype = torch.promote_types(self._layout.dtype, torch.float32)

    def pack(self, value: Any) -> Tensor:
        shapes, device = self._layout.shapes, self._layout.device
        if isinstance(value, tuple | list) and len(value) == len(shapes):  # or `pack` raises
            pairs = enumerate(zip(value, shapes, strict=True))
            value = [_like_state(f"func's result[{i}]", x, shape) for i, (x, shape) in pairs]
            value = [x if x.device == device else x.to(device) for x in value]
        return self._layout.pack(value, "func's result")

    def unpack(self, y: Tensor) -> Any:
        return self._layout.build(map(cast, self._layout.unpack(y), self._dtypes))

    def last(self, states: Tensor) -> Any:
        return self.unpack(states[:, -1])

    def history(self, states: Tensor) -> Any:
        members = self.unpack(states)
        if not self._has_rows:
            return members
        return self._layout.build(x.transpose(0, 1).contiguous() for x in members)


def state_of(y0: Any) -> TensorState | TupleState:
    if isinstance(y0, Tensor):
        return TensorState(y0)
    if isinstance(y0, tuple) and all(isinstance(x, Tensor) for x in y0):
        return TupleState(y0)
    raise TypeError(f"y0 must be a tensor or a tuple of tensors, not this {type(y0).__name__}")


def _dtype_of(member: Tensor) -> torch.dtype:
    return member.dtype if member.is_floating_point() else torch.get_default_dtype()


def _like_state(name: str, value: Any, shape: torch.Size) -> Tensor:
    """torchfde only adds func's result to the state, so a number or a smaller shape will do."""
    if not isinstance(value, Tensor):
        if not isinstance(value, float | int):
            raise TypeError(f"{name} must be a tensor, not {type(value).__name__}")
        value = real_tensor(name, value)
    if value.shape == shape:
        return value
    if not broadcasts(value.shape, shape):
        raise ValueError(
            f"{name} must broadcast to the state's shape, {tuple(shape)}, not {tuple(value.shape)}"
        )
    return value.expand(shape)


def _own(view: Tensor) -> Tensor:
    """Programs `view` their results, and change them in place."""
    return view.clone(memory_format=torch.contiguous_format)
