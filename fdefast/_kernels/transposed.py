"""The adjoint of an explicit scheme, step by step, as something that autograd can differentiate.

A scheme is linear: its points are P = S(c) (y0, drift, F), with coefficients c. The adjoint is the
transpose of S, so its own backward pass is the scheme again, run by a stepper on the cotangents.
The gradient of the coefficients has that of each point, and each value of f, as factors.
"""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from .._torch_internals import after_backward_pass, backward_pass_id, direct_apply, outside_vmap
from .cotangents import Cotangents, Gradients, added, for_each_member, split
from .rows import Backward, Common, Forward
from .scheme import Modes, Scheme
from .second_order import ORDER_STEP


class Stepper(Protocol):
    def advance(self, f: Tensor) -> Tensor: ...

    def finish(self) -> tuple[Tensor, Tensor]: ...


MakeStepper = Callable[[Scheme, Tensor, Tensor | None], Stepper]


class _Record:
    """What the nodes of one adjoint have in common. Its tensors all come before them."""

    def __init__(self, common: Common, make_stepper: MakeStepper) -> None:
        self.common, self.make_stepper = common, make_stepper
        self._passes: dict[int, _Pass] = {}

    def zeros(self) -> Tensor:
        return torch.zeros(self.common.shape, dtype=self.common.dtype, device=self.common.device)

    def running(self) -> "_Pass":
        task = backward_pass_id()
        if task not in self._passes:
            self._passes[task] = _Pass(self)
            after_backward_pass(lambda: self._passes.__delitem__(task))
        return self._passes[task]


class _Tangent:
    """The scheme on one set of cotangents. Rows that autograd leaves out get zeros."""

    def __init__(self, record: _Record, y0: Tensor | None, drift: Tensor | None) -> None:
        self._record, self.values = record, list[Tensor | None]()
        self.y0 = record.zeros() if y0 is None else y0
        self.stepper = record.make_stepper(record.common.scheme, self.y0, drift)

    def advance(self, row: int, f: Tensor | None) -> Tensor:
        while len(self.values) < row:
            self.advance(len(self.values), None)
        f = self._record.zeros() if f is None else f
        self.values.append(f if self._record.common.scheme.coefficients.requires_grad else None)
        return self.stepper.advance(f)


class _Pass:
    """A backward pass through the adjoint, with a tangent for each of a batch of cotangents."""

    def __init__(self, record: _Record) -> None:
        self.record, self.tangents = record, list[_Tangent]()
        self.batch = Cotangents([], None)
        self.point_gradients: dict[int, Tensor | None] = {}

    def advance(self, row: int, cotangents: Gradients) -> Tensor | None:
        """From those of f's gradient and, in the first row, of y0's and the drift's."""
        batches = [None if x is None else split(x) for x in cotangents]
        self.batch = next((x for x in batches if x and x.places is not None), self.batch)
        points = []
        with outside_vmap():
            for k in range(max(len(self.batch.members), 1)):
                f, y0, drift, *_ = [x and x.members[k % len(x.members)] for x in batches] + [
                    None
                ] * 2
                if k == len(self.tangents):
                    self.tangents.append(_Tangent(self.record, y0, drift))
                points.append([self.tangents[k].advance(row, f)])
        return self.batch.joined(points)[0]

    def finish(
        self, tangent: _Tangent, outputs: Tensor | None, needed: Sequence[bool]
    ) -> Gradients:
        """The gradients of that of the outputs, and of the coefficients."""
        record, of_coefficients = self.record, None
        if needed[1]:
            points = [self.point_gradients.get(row) for row in range(len(tangent.values))]
            sweep = (record.common.scheme, tangent.y0, tangent.values, outputs, points)
            of_coefficients = _sweep_back(record.make_stepper, *sweep)[-1]
        return _later_outputs(tangent.stepper) if needed[0] else None, of_coefficients


class _Take(torch.autograd.Function):
    """The start of the adjoint, and so the end of the tangent."""

    @staticmethod
    def forward(ctx: Any, record: _Record, outputs: Tensor | None, coefficients: Tensor) -> Tensor:
        ctx.record = record
        ctx.save_for_backward(outputs)
        ctx.set_materialize_grads(False)
        return coefficients.new_empty(0, device=record.common.device)

    @staticmethod
    def backward(ctx: Any, _: None) -> Any:
        running, (outputs,) = ctx.record.running(), ctx.saved_tensors
        with outside_vmap():
            results = [
                running.finish(x, outputs, ctx.needs_input_grad[1:]) for x in running.tangents
            ]
        return None, *running.batch.joined(results)


def _later_outputs(stepper: Stepper) -> Tensor:
    """(outputs, batch, ...). The adjoint leaves out the first."""
    outputs = stepper.finish()[0].transpose(0, 1)
    return torch.cat([torch.zeros_like(outputs[:1]), outputs[1:]])


class _Retreat(torch.autograd.Function):
    """From the gradient of a point to that of the value of f before it.

    It takes the last one's result, which makes autograd run them all, and in order. For the first
    row it also gives the gradients of y0 and the drift.
    """

    @staticmethod
    def forward(ctx: Any, step: Any, gradient: Tensor | None, link: Tensor) -> Any:
        owner, ctx.row, f = step
        ctx.record = owner.record
        ctx.set_materialize_grads(False)
        if f is not None:
            ctx.save_for_backward(gradient)
        return owner.compute(ctx.row, gradient, f)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> Any:
        running = ctx.record.running()
        point = running.advance(ctx.row, cotangents)
        if saved := ctx.saved_tensors:
            running.point_gradients[ctx.row] = saved[0]
        return None, point if ctx.needs_input_grad[1] else None, None


class _OfCoefficients(torch.autograd.Function):
    """Makes their gradient a function of its factors: those of the points, then the values."""

    @staticmethod
    def forward(ctx: Any, given: Any, *factors: Tensor | None) -> Tensor:
        ctx.record, gradient = given
        ctx.save_for_backward(*factors)
        return gradient.clone()

    @staticmethod
    def backward(ctx: Any, direction: Tensor) -> Any:
        factors = ctx.saved_tensors
        found = for_each_member(lambda x: _along(ctx.record, x, *factors), direction)
        pairs = zip(found, ctx.needs_input_grad[1:], strict=True)
        return None, *[value if needed else None for value, needed in pairs]


def _along(record: _Record, direction: Tensor, *factors: Any) -> Gradients:
    """The gradients of the factors, from the change of the scheme in a direction."""
    coefficients, y0, outputs, *rest = factors
    scheme, count, dtype = record.common.scheme, len(rest) // 2, record.common.dtype
    changes = [(1.0, direction)]  # a tableau is linear in its coefficients
    if is_order := isinstance(scheme, Modes):
        step = ORDER_STEP / (direction.detach().abs().max().item() or 1)
        changes = [(0.5 / x, coefficients.double() + x * direction.double()) for x in (step, -step)]
        dtype = torch.float64
    y0, outputs = (record.zeros() if y0 is None else y0).to(dtype), _cast(outputs, dtype)
    points = [_cast(x, dtype) for x in rest[:count]]
    values = [x.to(dtype) for x in rest[count:]]
    totals: Gradients = [None] * 5
    for weight, moved in changes:
        if is_order and not moved.requires_grad:  # the adjoint would leave out its gradient
            moved.requires_grad_()
        other = scheme.with_coefficients(moved)
        stepper = record.make_stepper(other, y0, None)
        of_points = torch.stack([stepper.advance(f) for f in values])
        of_outputs = None if outputs is None else _later_outputs(stepper)
        *of_values, of_y0, of_own = _sweep_back(
            record.make_stepper, other, y0, values, outputs, points
        )
        own = [of_own if is_order else None, of_y0, of_outputs, of_points, _stacked(of_values)]
        totals = added(totals, [None if x is None else weight * x for x in own])
    *start, by_point, by_value = totals[0], *[_cast(x, record.common.dtype) for x in totals[1:]]
    assert by_point is not None and by_value is not None
    return [*start, *by_point, *by_value]


def _stacked(parts: Gradients) -> Tensor:
    return torch.stack([x for x in parts if x is not None])


def _cast(x: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    return None if x is None else x.to(dtype)


_take, _retreat = direct_apply(_Take), direct_apply(_Retreat)


class Transposed:
    """As Backward, but its results are functions of all that it is given.

    `y0` is the start of the solve, which only a tableau's gradient needs.
    """

    def __init__(self, common: Common, make_stepper: MakeStepper, y0: Tensor | None) -> None:
        common = common._replace(arguments=common.arguments | {"has_drift": True})  # always given
        self.record, self._adjoint, self._y0 = _Record(common, make_stepper), Backward(common), y0
        self._outputs: Tensor | None = None
        self._link: Tensor | None = None
        self._points: list[Tensor | None] = []  # their gradients, from the last
        self._values: list[Tensor] = []
        self._of_coefficients: Tensor | None = None

    def take(self, outputs: Tensor | None) -> None:
        self._outputs = outputs
        self._adjoint.take(None if outputs is None else outputs.detach().contiguous())

    def compute(self, row: int, gradient: Tensor | None, f: Tensor | None) -> Any:
        common = self.record.common
        f_gradient = torch.empty(common.shape, dtype=common.dtype, device=common.device)
        gradient = None if gradient is None else gradient.contiguous()
        self._adjoint.retreat(row, gradient, f, f_gradient)
        if row:
            return f_gradient
        *initial, self._of_coefficients = self._adjoint.finish((True, True, f is not None))
        return f_gradient, *[x.clone() for x in initial if x is not None]

    def retreat(self, row: int, gradient: Tensor | None, f: Tensor | None) -> Gradients:
        """The gradient of f; then, for the first row, those of y0, the drift and the coefficients.

        Those of the coefficients need each `f`.
        """
        coefficients = self.record.common.scheme.coefficients
        if f is not None:
            self._points.append(gradient)
            self._values.append(f)
        if not torch.is_grad_enabled():
            made = self.compute(row, gradient, f)
        else:
            if self._link is None:
                self._link = _take(self.record, self._outputs, coefficients)
            made = _retreat((self, row, f), gradient, self._link)
        if row:
            self._link = made
            return [made]
        if (own := self._of_coefficients) is not None:
            own = own.sum_to_size(coefficients.shape)
            factors = (coefficients, self._y0, self._outputs, *self._points[::-1])
            if torch.is_grad_enabled():
                own = _OfCoefficients.apply((self.record, own), *factors, *self._values[::-1])
        return [*made, own]


def _sweep_back(
    make_stepper: MakeStepper,
    scheme: Scheme,
    y0: Tensor,
    values: Sequence[Tensor | None],
    outputs: Tensor | None,
    points: Gradients,
) -> Gradients:
    """The gradients of the values, y0 and the coefficients, for those of the outputs and points."""
    adjoint = Transposed(Forward(scheme, y0, None).common, make_stepper, y0)
    adjoint.take(outputs)
    learns, results = scheme.coefficients.requires_grad, []
    for row in reversed(range(len(values))):
        f = values[row] if learns else None
        results.append(adjoint.retreat(row, points[row], None if f is None else f.contiguous()))
    _, of_y0, _, of_coefficients = results[-1]
    return [*[x[0] for x in reversed(results)], of_y0, of_coefficients]
