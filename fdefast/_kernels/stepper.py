"""The history sum step by step, for an f that is called from Python between the steps.

Each evaluation is one light autograd node. All of them share one running sum, forward and
backward, so memory is linear in the steps. Each node takes the last one's result, whether or not f
used it, which makes autograd run them all, and in order.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from .._torch_internals import (
    after_backward_pass,
    backward_pass_id,
    direct_apply,
    is_batched,
    outside_vmap,
)
from .cotangents import Cotangents, Gradients, split
from .rows import Backward, Forward
from .scheme import Scheme
from .second_order import refuse_changed_values, stamp
from .transposed import Transposed


class _Shared:
    """What the nodes of one solve have in common. It holds no node, so it forms no cycle."""

    def __init__(self, forward: Forward, y0: torch.Tensor) -> None:
        self.forward: Forward | None = forward
        self.common, coefficients = forward.common, forward.common.scheme.coefficients
        self.keeps_values = coefficients.requires_grad
        self._y0 = None if self.common.y0 is None else y0
        self._stamp = stamp(self._y0, coefficients)
        self._passes: dict[int, _Pass] = {}

    def backward(self) -> "_Pass":
        """The backward pass that is running, which may start at any node."""
        task = backward_pass_id()
        if task not in self._passes:
            self._passes[task] = _Pass(self._adjoint)
            after_backward_pass(lambda: self._passes.__delitem__(task))
        return self._passes[task]

    def _adjoint(self) -> Backward | Transposed:
        if not torch.is_grad_enabled():
            return Backward(self.common)
        refuse_changed_values(self._stamp, self._y0, self.common.scheme.coefficients)
        return Transposed(self.common, Stepper, self._y0)


class _Pass:
    """The adjoint of a backward pass, or one for each of a batch of cotangents."""

    def __init__(self, new_adjoint: Callable[[], Backward | Transposed]) -> None:
        self.adjoints, self._new_adjoint = [new_adjoint()], new_adjoint
        self.batch: Cotangents | None = None

    def members(self, cotangent: torch.Tensor | None) -> Sequence[torch.Tensor | None]:
        """What each of the adjoints gets of a cotangent."""
        if cotangent is None:
            return [None] * len(self.adjoints)
        cotangents = split(cotangent)
        if cotangents.places is None:
            return cotangents.members * len(self.adjoints)
        self.batch = cotangents
        self.adjoints += [self._new_adjoint() for _ in cotangents.members[len(self.adjoints) :]]
        return cotangents.members


class _Advance(torch.autograd.Function):
    """From the value of f to the next point.

    `before` is the last point or, at first, y0, the drift and the scheme's coefficients.
    """

    @staticmethod
    def forward(ctx: Any, step: tuple[_Shared, int], f: torch.Tensor, *before: Any) -> torch.Tensor:
        shared, evaluation = ctx.step = step
        ctx.set_materialize_grads(False)
        if shared.keeps_values:
            ctx.save_for_backward(f)
        point = torch.empty_like(f)
        is_used = evaluation + 1 < shared.common.scheme.evaluations  # the last only links the nodes
        shared.forward.advance(evaluation, f, point if is_used else None)  # type: ignore[union-attr]
        return point

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor | None) -> Any:
        running = ctx.step[0].backward()
        if running.batch is None and (gradient is None or not is_batched(gradient)):
            return _retreat(ctx, gradient, running.adjoints[0])
        members = running.members(gradient)
        with outside_vmap():
            results = [_retreat(ctx, *pair) for pair in zip(members, running.adjoints, strict=True)]
        return tuple(running.batch.joined(results))


def _retreat(ctx: Any, gradient: torch.Tensor | None, adjoint: Backward | Transposed) -> Gradients:
    """The backward pass of an _Advance, for one cotangent."""
    shared, evaluation = ctx.step
    f = ctx.saved_tensors[0] if shared.keeps_values else None
    if isinstance(adjoint, Transposed):
        of_f, *initial = adjoint.retreat(evaluation, gradient, f)
        pairs = zip(initial or [None], ctx.needs_input_grad[2:], strict=True)
        return None, of_f, *[value if needed else None for value, needed in pairs]
    if gradient is None:
        common = shared.common
        f_gradient = torch.empty(common.shape, dtype=common.dtype, device=common.device)
    else:
        gradient = gradient.to_dense().contiguous()  # f may have made it sparse
        f_gradient = torch.empty_like(gradient)
    adjoint.retreat(evaluation, gradient, f, f_gradient)
    if evaluation > 0:
        return None, f_gradient, None
    return None, f_gradient, *adjoint.finish(ctx.needs_input_grad[2:])


class _Finish(torch.autograd.Function):
    """Hands out the states that the steps wrote, and their gradient to the steps."""

    @staticmethod
    def forward(
        ctx: Any, made: tuple[_Shared, torch.Tensor], y0: torch.Tensor, last: torch.Tensor
    ) -> torch.Tensor:
        ctx.shared, states = made
        return states.transpose(0, 1).clone(memory_format=torch.contiguous_format)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        running = ctx.shared.backward()
        by_step = running.members(gradient.transpose(0, 1))
        for member, adjoint in zip(by_step, running.adjoints, strict=True):
            adjoint.take(member)
        return None, gradient[:, 0], None


_advance = direct_apply(_Advance)


class Stepper:
    """Give `advance` each value of f in turn; it returns the point at which to call f next."""

    def __init__(self, scheme: Scheme, y0: torch.Tensor, drift: torch.Tensor | None) -> None:
        self._forward = Forward(scheme, y0, drift)
        self._shared = _Shared(self._forward, y0)
        self._y0, self._evaluation = y0, 0
        self._before: tuple[torch.Tensor | None, ...] = (y0, drift, scheme.coefficients)
        self._is_linked = False

    def advance(self, f: torch.Tensor) -> torch.Tensor:
        if self._is_linked and self._before[0].grad_fn is None:  # type: ignore[union-attr]
            raise ValueError("f must not call detach_ on y: use y.detach()")
        point = _advance((self._shared, self._evaluation), f.contiguous(), *self._before)
        self._evaluation += 1
        self._before, self._is_linked = (point,), point.requires_grad
        return point

    def states_so_far(self) -> torch.Tensor:
        """Where all states are kept."""
        done = self._evaluation // self._forward.common.scheme.stages
        return self._forward.states[: done + 1].transpose(0, 1)

    def finish(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The outputs, (batch, outputs, ...), and their Growth."""
        states, growth = self._forward.finish()
        self._shared.forward = None
        return _Finish.apply((self._shared, states), self._y0, *self._before), growth
