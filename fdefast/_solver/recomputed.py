"""The backward pass of an explicit solve that kept f's points in place of its graphs."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._kernels.rows import Backward, Common
from .._kernels.scheme import Scheme
from .autograd_graphs import Edge, Flow, differentiated

# Repeats an evaluation. It gives the value, and the leaves of its graph: the point, then others.
Repeat = Callable[[int], AbstractContextManager[tuple[Tensor, Sequence[Tensor]]]]


class Found(NamedTuple):
    start: list[Tensor | None]  # the gradients of y0, the drift and the scheme's coefficients
    flow: Flow
    others: list[Sequence[Tensor | None]]  # for each evaluation, those of its further leaves


def retreat(
    scheme: Scheme,
    y0: Tensor,
    cotangent: Tensor,
    needed: Sequence[bool],
    edges: Sequence[Edge],
    repeat: Repeat,
) -> Found:
    """`needed` goes with `Found.start`. One graph of f is alive at a time."""
    adjoint = Backward(Common.of(scheme, y0, has_drift=needed[1]))
    adjoint.take(cotangent.transpose(0, 1).contiguous())
    totals: Flow = [None] * len(edges)
    others: list[Sequence[Tensor | None]] = []

    def step(evaluation: int, of_next: Tensor | None) -> Tensor | None:
        with repeat(evaluation) as (value, leaves):
            seed = torch.empty_like(y0)
            adjoint.retreat(evaluation, of_next, value.contiguous() if needed[2] else None, seed)
            with torch.enable_grad():
                (of_point, *rest), flow = differentiated(
                    edges, _Seed.apply(value, seed), leaves, False
                )
        others.append(rest)
        for place, (total, gradient) in enumerate(zip(totals, flow, strict=True)):
            if gradient is not None:
                totals[place] = gradient if total is None else total + gradient
        return None if of_point is None else of_point.contiguous()

    of_point = None
    for evaluation in reversed(range(scheme.evaluations)):
        of_point = step(evaluation, of_point)
    start = adjoint.finish(needed)
    if start[0] is not None:
        start[0] = start[0] + cotangent[:, 0] + (0 if of_point is None else of_point)
    return Found(start, totals, others[::-1])


class _Seed(torch.autograd.Function):
    """A number whose gradient in `value` is `seed`, at no cost in the size of either."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, seed: Tensor) -> Tensor:
        ctx.seed = seed
        return seed.new_zeros(())

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor, None]:
        return ctx.seed, None
