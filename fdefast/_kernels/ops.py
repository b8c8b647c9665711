"""What every op shares: its registration with torch, and the end of its differentiability."""

from collections.abc import Callable
from typing import Any

import torch

from .._torch_internals import is_inside_torch_func

_LIBRARY = torch.library.Library("fdefast", "DEF")


def define(schema: str, compute: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """Register `torch.ops.fdefast.<name>` for every device, and return it.

    The op has no gradient. Its backward goes in an `autograd.Function` around it, which is several
    times cheaper than `register_autograd` and works under `torch.func`.
    """
    name = _LIBRARY.define(schema)
    _LIBRARY.impl(name, compute, "CompositeExplicitAutograd")
    op = getattr(torch.ops.fdefast, name).default

    def mapped(info: Any, dims: tuple[int | None, ...], *arguments: Any) -> Any:
        results = [
            op(*(a if d is None else a.select(d, i) for a, d in zip(arguments, dims, strict=True)))
            for i in range(info.batch_size)
        ]
        if isinstance(results[0], torch.Tensor):
            return torch.stack(results), 0
        return tuple(map(torch.stack, zip(*results, strict=True))), (0,) * len(results[0])

    # The public register_fake searches the stack for its caller's source, which slows the import.
    _LIBRARY.impl(name, fake, "Meta")
    torch.library.register_vmap(op, mapped, lib=_LIBRARY)
    return op


class _Final(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(value: torch.Tensor, what: str, *sources: torch.Tensor) -> torch.Tensor:
        return value.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.what = inputs[1]

    @staticmethod
    def backward(ctx: Any, *_: Any) -> Any:
        raise NotImplementedError(f"fdefast has no {ctx.what}")

    jvp = backward


def final(value: torch.Tensor, what: str, *sources: torch.Tensor) -> torch.Tensor:
    """Mark a hand-written derivative, so that differentiating it in `sources` raises.

    Unmarked, it would count as a constant and give silent zeros. `what` names the missing thing.
    """
    if torch.is_grad_enabled() or is_inside_torch_func():
        return _Final.apply(value, what, *sources)
    return value
