"""Lets a backward pass that needs real memory take any cotangent that autograd may bring.

`jacobian(vectorize=True)`, `grad(is_grads_batched=True)` and `vmap` over `grad` bring a batch of
cotangents as one tensor without memory. The derivative of `sgn` brings zeros without memory.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._torch_internals import is_batched, is_zero_tensor, outside_vmap
from . import ops

Gradients = Sequence[Tensor | None]
_collecting: dict[int, list[Tensor]] = {}


def added(left: Gradients, right: Gradients) -> Gradients:
    pairs = zip(left, right, strict=True)
    return [y if x is None else x if y is None else x + y for x, y in pairs]


def _collect(cotangent: Tensor, key: int) -> Tensor:
    members = _collecting[key]
    members.append(_in_memory(cotangent))
    return torch.full((1,), len(members) - 1, device=cotangent.device)


# Both of torch's vmaps call an op like this once for each member of a batch, however they nest.
_COLLECT = ops.define(
    "collect_cotangent(Tensor cotangent, int key) -> Tensor",
    _collect,
    lambda cotangent, key: cotangent.new_empty(1, dtype=torch.int64),
)


def _in_memory(cotangent: Tensor) -> Tensor:
    return (cotangent.clone() if is_zero_tensor(cotangent) else cotangent).contiguous()


class Cotangents(NamedTuple):
    """The members of a batch of cotangents, or a lone one, as ordinary contiguous tensors."""

    members: list[Tensor]
    places: Tensor | None  # batched as the cotangent was: each member's place in the list

    def joined(self, results: Sequence[Gradients]) -> Gradients:
        """From the gradients that each member gave, those to hand to autograd."""
        if self.places is None:
            return results[0]
        return [
            None if parts[0] is None else torch.stack(parts).index_select(0, self.places)[0]
            for parts in zip(*results, strict=True)
        ]


def split(cotangent: Tensor) -> Cotangents:
    if not is_batched(cotangent):
        return Cotangents([_in_memory(cotangent)], None)
    members: list[Tensor] = []
    _collecting[id(members)] = members
    try:
        return Cotangents(members, _COLLECT(cotangent, id(members)))
    finally:
        del _collecting[id(members)]


def for_each_cotangent(backward: Callable[[Tensor], Gradients], cotangent: Tensor) -> Gradients:
    """`backward(cotangent)`, for a `backward` that can take only an ordinary contiguous tensor."""
    cotangents = split(cotangent)
    return cotangents.joined([backward(member) for member in cotangents.members])


def for_each_member(backward: Callable[[Tensor], Gradients], cotangent: Tensor) -> Gradients:
    """The same for a `backward` that uses autograd itself."""
    cotangents = split(cotangent)
    with outside_vmap():
        results = [backward(member) for member in cotangents.members]
    return cotangents.joined(results)
