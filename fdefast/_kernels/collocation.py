"""The way to the collocation kernels of csrc/collocation, whose formats this mirrors."""

import enum
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.polynomial import legendre

from .native import launch

MOST_STAGES = 12
# A panel is its start, end and length, the times of its nodes, and their orders.
PANEL_NUMBERS, START, LENGTH, TIMES, ORDERS = 3 + 2 * MOST_STAGES, 0, 2, 3, 3 + MOST_STAGES
Arrays = dict[str, torch.Tensor]


class Request(enum.IntEnum):
    """What a kernel asks of its callback."""

    EVALUATE, EVALUATE_NUDGED, PULL, PULL_FINALLY, ORDERS, JACOBIANS = range(6)


class Outcome(enum.IntEnum):
    DONE, INTERRUPTED, NOT_FINITE, COLLAPSED, STALLED = range(5)
    DIVERGED, TOO_LARGE, ROUNDED, JUMPY = range(5, 9)


def _radau_nodes(stages: int) -> np.ndarray:
    series = np.array([*[0] * (stages - 1), -1, 1])  # P_s - P_{s-1}
    x = legendre.legroots(series).real
    x -= legendre.legval(x, series) / legendre.legval(x, legendre.legder(series))
    return np.append((x[:-1] + 1) / 2, 1)


@functools.cache
def node_table(stages: int) -> torch.Tensor:
    """What `Nodes` reads: the trapezoid's two nodes, or else Radau's, with their tables."""
    nodes = np.array([0.0, 1.0]) if stages == 2 else _radau_nodes(stages)
    points = nodes if nodes[0] == 0 else np.append(0, nodes)

    def to_legendre(x: np.ndarray) -> np.ndarray:
        return np.linalg.inv(legendre.legvander(2 * x - 1, len(x) - 1))

    barycentric = 1 / (points[:, None] - points + np.eye(len(points))).prod(1)
    dense = np.vstack([barycentric, to_legendre(points)[-2:]])
    dense = np.pad(dense, ((0, 0), (stages + 1 - len(points), 0)))
    return torch.from_numpy(np.concatenate([nodes, to_legendre(nodes).ravel(), dense.ravel()]))


Explain = Callable[[Outcome, float], Exception]


def run(kernel: str, like: torch.Tensor, explain: Explain, **arguments: Any) -> Arrays:
    """Launches a kernel. If it fails, raises what `explain` makes of why and when."""
    made = launch(kernel, like, **arguments)
    if "failure" in made:
        outcome, time = made["failure"].tolist()
        raise explain(Outcome(int(outcome)), time)
    return made


Retreat = Callable[[torch.Tensor, Sequence[torch.Tensor]], Sequence[torch.Tensor | None]]


class _Attach(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, solved: Any, *sources: torch.Tensor | None) -> torch.Tensor:
        states, kept, ctx.retreat = solved
        ctx.save_for_backward(*kept)
        return states

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        if torch.is_grad_enabled():
            raise NotImplementedError(
                "the adjoint of an implicit method cannot be differentiated again "
                "(create_graph=True). For second derivatives, pass h, and call solve inside "
                "torch.func.grad, torch.func.hessian or the like."
            )
        gradients = ctx.retreat(gradient.contiguous(), ctx.saved_tensors)
        pairs = zip(gradients, ctx.needs_input_grad[1:], strict=True)
        return None, *(value if needed else None for value, needed in pairs)


def attach(
    states: torch.Tensor,
    kept: Sequence[torch.Tensor | None],
    retreat: Retreat,
    sources: Sequence[torch.Tensor | None],
) -> torch.Tensor:
    """Makes `states` depend on `sources`, whose gradients are retreat(its gradient, kept)."""
    return _Attach.apply((states, kept, retreat), *sources)
