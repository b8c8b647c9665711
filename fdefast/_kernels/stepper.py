"""The history sum step by step, for an f that is called from Python between the steps.

Each evaluation is one light autograd node. All of them share one running sum, forward and
backward, so memory is linear in the steps. Each node takes the last one's result, whether or not f
used it, which makes autograd run them all, and in order.
"""

from collections.abc import Sequence
from typing import Any

import torch

from .._torch_internals import after_backward_pass, backward_pass_id, direct_apply, is_batched
from . import native
from .cotangents import Cotangents, Gradients, split
from .scheme import (
    Steps,
    initial_gradients,
    refuse_second_derivative,
    scheme_arguments,
)


class _Shared:
    """What the nodes of one solve have in common. It holds no node, so it forms no cycle."""

    def __init__(self, y0: torch.Tensor, alpha: torch.Tensor, steps: Steps) -> None:
        self.arguments = native.fixed(scheme_arguments(y0, alpha.detach(), steps))
        self.arguments["columns"] = y0.numel()
        self.dtype, self.device, self.shape = y0.dtype, y0.device, y0.shape
        self.keeps_values = alpha.requires_grad
        self.forward: dict[str, Any] = dict(self.arguments)
        self._passes: dict[int, _Pass] = {}

    def backward(self) -> "_Pass":
        """The backward pass that is running, which may start at any node."""
        task = backward_pass_id()
        if task not in self._passes:
            refuse_second_derivative()
            self._passes[task] = _Pass(self.arguments)
            after_backward_pass(lambda: self._passes.__delitem__(task))
        return self._passes[task]


class _Pass:
    """The arguments of a backward pass: one set, or one for each of a batch of cotangents."""

    def __init__(self, arguments: dict[str, Any]) -> None:
        self._common, self.adjoints = arguments, [dict(arguments)]
        self.batch: Cotangents | None = None

    def members(self, cotangent: torch.Tensor | None) -> Sequence[torch.Tensor | None]:
        """What each of the adjoints gets of a cotangent."""
        if cotangent is None:
            return [None] * len(self.adjoints)
        cotangents = split(cotangent)
        if cotangents.places is None:
            return cotangents.members * len(self.adjoints)
        self.batch = cotangents
        self.adjoints += [dict(self._common) for _ in cotangents.members[len(self.adjoints) :]]
        return cotangents.members


class _Advance(torch.autograd.Function):
    """From the value of f to the next point. `before` is the last point, or y0, drift and alpha."""

    @staticmethod
    def forward(ctx: Any, step: tuple[_Shared, int], f: torch.Tensor, *before: Any) -> torch.Tensor:
        shared, evaluation = ctx.step = step
        ctx.set_materialize_grads(False)
        if shared.keeps_values:
            ctx.save_for_backward(f)
        arguments, point = shared.forward, torch.empty_like(f)
        arguments["f"], arguments["point"], arguments["evaluation"] = f, point, evaluation
        if made := native.run("scheme_step", shared.dtype, shared.device, arguments):
            arguments |= native.fixed(made)
        arguments["f"] = arguments["point"] = None
        return point

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor | None) -> Any:
        running = ctx.step[0].backward()
        if running.batch is None and (gradient is None or not is_batched(gradient)):
            return _retreat(ctx, gradient, running.adjoints[0])
        members = running.members(gradient)
        results = [_retreat(ctx, *pair) for pair in zip(members, running.adjoints, strict=True)]
        return tuple(running.batch.joined(results))


def _retreat(ctx: Any, gradient: torch.Tensor | None, arguments: dict[str, Any]) -> Gradients:
    """The backward pass of an _Advance, for one cotangent."""
    shared, evaluation = ctx.step
    if gradient is None:
        f_gradient = torch.empty(shared.shape, dtype=shared.dtype, device=shared.device)
    else:
        gradient = gradient.contiguous()
        f_gradient = torch.empty_like(gradient)
    if shared.keeps_values:
        (arguments["f"],) = ctx.saved_tensors
    arguments["point_gradient"], arguments["f_gradient"] = gradient, f_gradient
    arguments["evaluation"] = evaluation
    if made := native.run("scheme_step_adjoint", shared.dtype, shared.device, arguments):
        arguments |= native.fixed(made)
    arguments["f_gradient"] = None  # or autograd would copy it
    if evaluation > 0:
        return None, f_gradient, None
    initial = initial_gradients(made["totals"], shared.shape, ctx.needs_input_grad[2:])
    return None, f_gradient, *initial


class _Finish(torch.autograd.Function):
    """Hands out the states that the steps wrote, and their gradient to the steps."""

    @staticmethod
    def forward(ctx: Any, shared: _Shared, y0: torch.Tensor, last: torch.Tensor) -> torch.Tensor:
        ctx.shared = shared
        states, shared.forward = shared.forward["states"].tensor, {}
        return states.transpose(0, 1).clone(memory_format=torch.contiguous_format)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        running = ctx.shared.backward()
        by_step = running.members(gradient.transpose(0, 1))
        for member, arguments in zip(by_step, running.adjoints, strict=True):
            arguments |= native.fixed({"states_gradient": member})
        return None, gradient[:, 0], None


_advance = direct_apply(_Advance)


class Stepper:
    """Give `advance` each value of f in turn; it returns the point at which to call f next."""

    def __init__(
        self, steps: Steps, y0: torch.Tensor, drift: torch.Tensor | None, alpha: torch.Tensor
    ) -> None:
        self._shared, self._y0, self._evaluation = _Shared(y0, alpha, steps), y0, 0
        self._before: tuple[torch.Tensor | None, ...] = (y0, drift, alpha)
        self._is_linked = False
        states = native.empty((steps.count + 1, *y0.shape), y0)
        states[0] = y0.detach()
        self._shared.forward |= native.fixed({"states": states, "y0": y0, "drift": drift})

    def advance(self, f: torch.Tensor) -> torch.Tensor:
        if self._is_linked and self._before[0].grad_fn is None:  # type: ignore[union-attr]
            raise ValueError("f must not call detach_ on y: use y.detach()")
        point = _advance((self._shared, self._evaluation), f.contiguous(), *self._before)
        if self._evaluation == 0:
            del self._shared.forward["y0"], self._shared.forward["drift"]
        self._evaluation += 1
        self._before, self._is_linked = (point,), point.requires_grad
        return point

    def states_so_far(self) -> torch.Tensor:
        done = self._evaluation // self._shared.arguments["stages"]
        return self._shared.forward["states"].tensor[: done + 1].transpose(0, 1)

    def finish(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The states, (batch, steps + 1, ...), and their Growth."""
        growth = self._shared.forward["growth"].tensor.view(-1, *self._y0.shape)
        return _Finish.apply(self._shared, self._y0, *self._before), growth
