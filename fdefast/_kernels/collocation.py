"""The way to the collocation kernels of csrc/collocation, whose formats this mirrors."""

import enum
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.polynomial import legendre

from .._torch_internals import direct_apply
from .native import launch

MOST_STAGES = 12
Arrays = dict[str, torch.Tensor]


class Panel:
    """The columns of an array of panels."""

    START, END, EARLIEST, LATEST, ONSET, NUMBERS = range(6)


class Points:
    """Where the parts of the times that a kernel posts begin."""

    COUNT, OFFSETS, TIMES, ORDERS, NUMBERS = 0, *range(1, 2 + 3 * MOST_STAGES, MOST_STAGES)


class Report:
    """The columns of what a solve says of each tile."""

    ERROR, HELD_UNTIL, STEPS, REJECTED, EVALUATIONS, NUMBERS = range(6)


class Onset:
    """What a panel starts at."""

    SMOOTH, KINK, JUMP, MOVING_JUMP = range(4)


class Request(enum.IntEnum):
    """What a kernel asks of its callback."""

    EVALUATE, ORDERS, JACOBIANS, PRODUCT, FINAL_PRODUCT, QUADRATURE_ERROR = range(6)


class Outcome(enum.IntEnum):
    DONE, INTERRUPTED, NOT_FINITE, COLLAPSED, STALLED = range(5)
    DIVERGED, TOO_LARGE, JUMPY, ROUNDED, HIDDEN, NEEDS_DOUBLE = range(5, 11)


def _radau_nodes(stages: int) -> np.ndarray:
    series = np.array([*[0] * (stages - 1), -1, 1])  # P_s - P_{s-1}
    x = legendre.legroots(series).real
    x -= legendre.legval(x, series) / legendre.legval(x, legendre.legder(series))
    return np.append((x[:-1] + 1) / 2, 1)


@functools.cache
def node_table(stages: int) -> torch.Tensor:
    """What `Nodes` reads: the trapezoid's two nodes, or else Radau's, with their tables."""
    at = np.array([0.0, 1.0]) if stages == 2 else _radau_nodes(stages)
    points = at if at[0] == 0 else np.append(0, at)

    def to_legendre(x: np.ndarray) -> np.ndarray:
        return np.linalg.inv(legendre.legvander(2 * x - 1, len(x) - 1))

    barycentric = 1 / (points[:, None] - points + np.eye(len(points))).prod(1)
    dense = np.vstack([barycentric, to_legendre(points)[-2:]])
    dense = np.pad(dense, ((0, 0), (stages + 1 - len(points), 0)))
    return torch.from_numpy(np.concatenate([at, to_legendre(at).ravel(), dense.ravel()]))


def lagrange(points: np.ndarray, x: np.ndarray) -> np.ndarray:
    """(x, points): the weights at each x of the values at the points."""
    others = ~np.eye(len(points), dtype=bool)
    numerators = np.where(others, (x[:, None] - points)[:, None], 1).prod(2)
    return numerators / np.where(others, points[:, None] - points, 1).prod(1)


def nodes(stages: int) -> np.ndarray:
    return node_table(stages).numpy()[:stages]


def gates(margins: torch.Tensor, stages: int) -> torch.Tensor:
    """Of margins (panels, stages, ...): see csrc/collocation/gates.h."""
    dtype = torch.float64 if margins.dtype is torch.float64 else torch.float32
    made = margins.to("cpu", dtype, copy=True, memory_format=torch.contiguous_format)
    sizes = {"panels": len(made), "count": made[0, 0].numel()}
    launch("gates", made, margins=made, stages=stages, nodes=node_table(stages), **sizes)
    return made


Explain = Callable[[Outcome, float], Exception]


def run(kernel: str, like: torch.Tensor, explain: Explain, **arguments: Any) -> Arrays:
    """Launches a kernel. If it fails, raises what `explain` makes of why and when."""
    made = launch(kernel, like, **arguments)
    if "failure" in made:
        outcome, time = made["failure"].tolist()
        raise explain(Outcome(int(outcome)), time)
    return made


Retreat = Callable[[torch.Tensor, Sequence[torch.Tensor], Any], Sequence[torch.Tensor | None]]


class _Attach(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, solved: Any, *sources: torch.Tensor | None) -> torch.Tensor:
        states, kept, ctx.retreat = solved
        ctx.save_for_backward(*kept)
        return states

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        gradients = ctx.retreat(gradient, ctx.saved_tensors, ctx)
        pairs = zip(gradients, ctx.needs_input_grad[1:], strict=True)
        return None, *[value if needed else None for value, needed in pairs]


_apply = direct_apply(_Attach)


def attach(
    states: torch.Tensor,
    kept: Sequence[torch.Tensor],
    retreat: Retreat,
    sources: Sequence[torch.Tensor | None],
) -> torch.Tensor:
    """Makes `states` depend on `sources`, with gradients retreat(its gradient, kept, its node)."""
    return _apply((states, kept, retreat), *sources)
