"""The history sum step by step, for an f that is called from Python between the steps.

Each evaluation is one light autograd node. All of them share one running sum, forward and backward,
so memory is linear in the steps. A link from each node to the next makes autograd run them in order.
"""

from typing import Any

import torch

from .native import empty, launch
from .scheme import Steps, initial_gradients, refuse_second_derivative, scheme_arguments


class _Shared:
    """What the nodes of one solve have in common. It holds no node, so it forms no cycle."""

    def __init__(self, y0: torch.Tensor, alpha: torch.Tensor, steps: Steps) -> None:
        self.arguments = scheme_arguments(y0, alpha.detach(), steps) | {"columns": y0.numel()}
        self.like = y0.detach().new_empty(()).expand(y0.shape)
        self.keeps_values = alpha.requires_grad
        self.forward: dict[str, torch.Tensor | None] = {}
        self.backward: dict[str, torch.Tensor | None] = {}


class _Advance(torch.autograd.Function):
    """From the value of f to the next point. `before` is a link, or y0, the drift and alpha."""

    @staticmethod
    def forward(
        ctx: Any, shared: _Shared, evaluation: int, f: torch.Tensor, *before: torch.Tensor | None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        ctx.shared, ctx.evaluation = shared, evaluation
        ctx.set_materialize_grads(False)
        if shared.keeps_values:
            ctx.save_for_backward(f)
        point = torch.empty_like(f)
        shared.forward |= launch(
            "scheme_step",
            f,
            f=f,
            point=point,
            evaluation=evaluation,
            **shared.arguments,
            **shared.forward,
        )
        return point, f.new_empty(0)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor | None, link: torch.Tensor | None) -> Any:
        refuse_second_derivative()
        shared = ctx.shared
        if link is None:  # this pass starts here, from a loss that f itself collected
            shared.backward, link = {}, shared.like.new_empty(0)
        f_gradient = shared.like.new_empty(shared.like.shape)
        shared.backward |= launch(
            "scheme_step_adjoint",
            f_gradient,
            f=ctx.saved_tensors[0] if shared.keeps_values else None,
            point_gradient=None if gradient is None else gradient.contiguous(),
            f_gradient=f_gradient,
            evaluation=ctx.evaluation,
            **shared.arguments,
            **shared.backward,
        )
        if ctx.evaluation > 0:
            return None, None, f_gradient, link
        totals, shared.backward = shared.backward["totals"], {}
        initial = initial_gradients(totals, shared.like.shape, ctx.needs_input_grad[3:])
        return None, None, f_gradient, *initial


class _Finish(torch.autograd.Function):
    """Hands out the states that the steps wrote, and their gradient to the steps."""

    @staticmethod
    def forward(ctx: Any, shared: _Shared, y0: torch.Tensor, link: torch.Tensor) -> torch.Tensor:
        ctx.shared = shared
        states, shared.forward = shared.forward["states"], {}
        assert states is not None
        return states.transpose(0, 1).clone(memory_format=torch.contiguous_format)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        refuse_second_derivative()
        ctx.shared.backward = {"states_gradient": gradient.transpose(0, 1).contiguous()}
        return None, gradient[:, 0], gradient.new_empty(0)


class Stepper:
    """Give `advance` each value of f in turn; it returns the point at which to call f next."""

    def __init__(
        self, steps: Steps, y0: torch.Tensor, drift: torch.Tensor | None, alpha: torch.Tensor
    ) -> None:
        self._shared = _Shared(y0, alpha, steps)
        states = empty((steps.count + 1, *y0.shape), y0)
        states[0] = y0.detach()
        self._shared.forward = {"states": states, "y0": y0, "drift": drift}
        self._y0, self._evaluation = y0, 0
        self._before: tuple[torch.Tensor | None, ...] = (y0, drift, alpha)

    def advance(self, f: torch.Tensor) -> torch.Tensor:
        point, link = _Advance.apply(self._shared, self._evaluation, f.contiguous(), *self._before)
        if self._evaluation == 0:
            del self._shared.forward["y0"], self._shared.forward["drift"]
        self._evaluation += 1
        self._before = (link,)
        return point

    def states_so_far(self) -> torch.Tensor:
        states = self._shared.forward["states"]
        assert states is not None
        return states[: self._evaluation // self._shared.arguments["stages"] + 1].transpose(0, 1)

    def finish(self) -> tuple[torch.Tensor, torch.Tensor | None]:
        """The states, (batch, steps + 1, ...), and the scheme's alarms."""
        alarms = self._shared.forward["alarms"]
        return _Finish.apply(self._shared, self._y0, *self._before), alarms
