"""The ReLUs of a called network, with gates for slopes: see csrc/collocation/gates.h."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from .._kernels.collocation import gates
from .._torch_internals import saved_tensor_hooks

_RELUS = {torch.relu, torch.Tensor.relu, functional.relu, functional.leaky_relu}
_IN_PLACE = {torch.relu_, torch.Tensor.relu_}


class _Relu(NamedTuple):
    margin: torch.Tensor
    slope: torch.Tensor  # that autograd has saved
    leak: float


class Gating(TorchFunctionMode):
    """Computes each ReLU as its argument times a slope, which `set_gates` then replaces."""

    def __init__(self) -> None:
        self._calls: list[list[_Relu]] = []

    def call(self, f: Callable[..., Any], arguments: list[torch.Tensor]) -> Any:
        self._calls.append([])
        self._hooks = saved_tensor_hooks()
        with self:
            return f(*arguments)

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if not (func in _RELUS or func in _IN_PLACE) or not args or not args[0].requires_grad:
            return func(*args, **kwargs)
        if saved_tensor_hooks() != self._hooks:  # a checkpoint would repeat it without its gate
            return func(*args, **kwargs)
        x, leak = args[0], kwargs.get("negative_slope", 0.0)
        margin = x.detach().clone()
        slope = margin.gt(0).to(x.dtype)
        slope = slope.mul_(1 - leak).add_(leak) if leak else slope
        self._calls[-1].append(_Relu(margin, slope, leak))
        return x.mul_(slope) if func in _IN_PLACE or kwargs.get("inplace") else x * slope

    def set_gates(self, stages: int) -> None:
        """Once f has been called at the nodes of whole panels, in order."""
        shapes = {tuple([relu.margin.shape for relu in call]) for call in self._calls}
        for relus in zip(*self._calls, strict=True) if len(shapes) == 1 else ():
            margins = torch.stack([relu.margin for relu in relus])
            made = gates(margins.view(-1, stages, margins[0].numel()), stages).view(margins.shape)
            if leak := relus[0].leak:
                made.mul_(1 - leak).add_(leak)
            for relu, gate in zip(relus, made.to(relus[0].slope), strict=True):
                relu.slope.data.copy_(gate)  # unlike an ordinary write, autograd lets this pass
        self._calls.clear()
