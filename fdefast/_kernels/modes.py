"""The history's weights as torch tensors, differentiable in the order."""

from typing import Any, NamedTuple

import torch

from . import ops
from .scheme import history_tables

_BLOCK = 16  # as in history_tables.h


class Modes(NamedTuple):
    """Where there is an axis for the rule, rectangle and then trapezoid, it comes first."""

    decay: torch.Tensor  # exp(-rate)
    loss: torch.Tensor  # exp(-rate) - 1, which keeps its digits where exp(-rate) is nearly 1
    latest: torch.Tensor  # w[0]
    gain: torch.Tensor
    newest: torch.Tensor  # of the trapezoid rule
    start_gain: torch.Tensor  # likewise


def _compute(alpha: torch.Tensor, steps: int, h: float) -> tuple[torch.Tensor, ...]:
    made = history_tables(alpha, alpha, steps, h)
    value, slope = made["weights"].view(*alpha.shape, 2, 2, -1).unbind(-3)
    return value.clone(), slope.clone(), made["rates"].chunk(2)[0].clone()


def _fake(alpha: torch.Tensor, steps: int, h: float) -> tuple[torch.Tensor, ...]:
    value, _, rates = _compute(torch.ones((), dtype=alpha.dtype, device="cpu"), steps, h)
    rows = alpha.new_empty(*alpha.shape, *value.shape)
    return rows, torch.empty_like(rows), alpha.new_empty(rates.shape, dtype=torch.float64)


_history_weights = ops.define(
    "history_weights(Tensor alpha, int steps, float h) -> (Tensor, Tensor, Tensor)", _compute, _fake
)


class _Weights(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(alpha: torch.Tensor, steps: int, h: float) -> tuple[torch.Tensor, ...]:
        return _history_weights(alpha, steps, h)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[torch.Tensor, ...]) -> None:
        ctx.mark_non_differentiable(*output[1:])
        ctx.save_for_backward(output[1], inputs[0])
        ctx.save_for_forward(output[1], inputs[0])

    @staticmethod
    def _slope(ctx: Any) -> torch.Tensor:
        slope, alpha = ctx.saved_tensors
        return ops.final(slope, "second derivative in the order", alpha)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor, *_: Any) -> Any:
        return (gradient * _Weights._slope(ctx)).sum((-2, -1)), None, None

    @staticmethod
    def jvp(ctx: Any, tangent: torch.Tensor, *_: Any) -> Any:
        return tangent[..., None, None] * _Weights._slope(ctx), None, None


def history_modes(alpha: torch.Tensor, steps: int, h: float, like: torch.Tensor) -> Modes:
    """Worked out on the CPU, and moved to the dtype and device of `like`."""
    rows, _, rates = _Weights.apply(alpha.cpu().double(), steps, h)
    rows = rows.movedim(-2, 0).to(like)
    gain, start_gain = rows[..., _BLOCK + 1 :].chunk(2, -1)
    decay, loss = torch.exp(-rates).to(like), torch.expm1(-rates).to(like)
    return Modes(decay, loss, rows[..., 0], gain, rows[1, ..., _BLOCK], start_gain[1])
