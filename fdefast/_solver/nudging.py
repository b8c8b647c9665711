"""Small changes to whatever needs a gradient, for the twin of csrc/collocation/twin.h."""

import functools
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode


@functools.lru_cache(maxsize=64)
def _pattern(count: int) -> np.ndarray:
    """Irregular numbers between 1/2 and 1 in size, which leave torch's generator alone."""
    generator = torch.Generator().manual_seed(count)
    draws = torch.rand(count, generator=generator, dtype=torch.float64, device="cpu").numpy() - 0.5
    return draws + np.copysign(0.5, draws)


def nudge(tensor: torch.Tensor, share: float) -> torch.Tensor:
    """A small change to each entry, in proportion to its size. A zero moves up, by `share`."""
    values = tensor.detach()
    pattern = torch.from_numpy(_pattern(values.numel())).to(values).view(values.shape)
    return torch.where(values == 0, pattern.abs(), values * pattern).mul_(share)


class Nudging(TorchFunctionMode):
    """Replaces each tensor that f captures, and that needs a gradient, by a nudged one."""

    def __init__(self, share: float) -> None:
        self._share = share
        self._nudged: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self.own: dict[int, torch.Tensor] = {}  # f's arguments, and what it has made of them

    def _replaced(self, x: Any) -> Any:
        if id(x) in self.own:
            return x
        if known := self._nudged.get(id(x)):
            return known[1]
        if type(x) in (list, tuple):
            return type(x)(map(self._replaced, x))
        if not isinstance(x, torch.Tensor) or not x.requires_grad:
            return x
        is_plain = x.layout is torch.strided and x.is_floating_point()
        self._nudged[id(x)] = x, x.detach() + nudge(x, self._share) if is_plain else x
        return self._nudged[id(x)][1]

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is torch.autograd.grad:
            return func(*args, **(kwargs or {}))
        named = {key: self._replaced(x) for key, x in kwargs.items()} if kwargs else {}
        result = func(*map(self._replaced, args), **named)
        for made in result if isinstance(result, tuple) else (result,):
            self.own[id(made)] = made
        return result
