"""A whole explicit solve of a recorded f on a graph, as one autograd node.

Every row needs its neighbours' latest values, so the loop over time is here and not in a kernel.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._torch_internals import direct_apply, keeps_graph
from .compiled_loop import Recorded
from .cotangents import Gradients, for_each_cotangent
from .graph_field import Field, FieldAdjoint, GraphProgram
from .graph_in_torch import field_in_torch
from .native import empty
from .program import Wanted
from .replay import Sources, replayable
from .rows import Backward, Forward
from .scheme import Modes, Scheme, are_by_evaluation


def _input_at(scheme: Scheme, evaluation: int, inputs: Tensor) -> Tensor:
    return inputs[:, evaluation if are_by_evaluation(inputs, scheme) else scheme.index(evaluation)]


def _arguments(
    scheme: Scheme, evaluation: int, inputs: Tensor | None, rows: int
) -> tuple[float, Tensor | None]:
    """t and u."""
    u = (
        None
        if inputs is None
        else _input_at(scheme, evaluation, inputs).expand(rows, -1).contiguous()
    )
    return scheme.time(scheme.index(evaluation)), u


class _Solve(torch.autograd.Function):
    """Its states have the graph's nodes first, and its result the outputs."""

    @staticmethod
    def forward(
        ctx: Any,
        settings: tuple[Recorded, Scheme, bool, Callable[[float], object] | None],
        y0: Tensor,
        drift: Tensor | None,
        coefficients: Tensor,
        inputs: Tensor | None,
        *tensors: Tensor,
    ) -> tuple[Tensor, Tensor]:
        recorded, scheme, grad_enabled, progress = settings
        needed, program, count = ctx.needs_input_grad, recorded.program, scheme.evaluations
        assert isinstance(program, GraphProgram)
        wanted = Wanted(False, needed[4], needed[5:]) if grad_enabled and any(needed) else None
        field = Field(program, tensors, recorded.numbers, y0.dtype)
        rows = Forward(scheme, y0, drift)
        points = None
        if wanted and (needed[3] or program.reverse_reads_state(wanted, y0.dtype)):
            points = empty((count, *y0.shape), y0)
            points[0] = y0
        point, value, spare = y0, torch.empty_like(y0), torch.empty_like(y0)
        for evaluation in range(count):
            field.evaluate(*_arguments(scheme, evaluation, inputs, len(y0)), point, value)
            point = spare if points is None or evaluation + 1 == count else points[evaluation + 1]
            rows.advance(evaluation, value, point)
            if progress:
                progress(evaluation / count)
        states, growth = rows.finish()
        if wanted:
            ctx.made = program, recorded.numbers, wanted, rows.common
            ctx.sources = Sources.of(y0, drift, coefficients, inputs, *tensors)
            ctx.save_for_backward(points, inputs, *[x.clone() for x in tensors])
        ctx.mark_non_differentiable(growth)
        ctx.set_materialize_grads(False)
        return states, growth

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None, _: None) -> tuple[Any, ...]:
        needed = ctx.needs_input_grad
        if gradient is None:
            return (None,) * len(needed)
        points, inputs, *tensors = ctx.saved_tensors
        program, numbers, wanted, common = ctx.made
        scheme, count = common.scheme, common.shape[0]
        # The gradient of the scheme's weights needs the values of f.
        field = Field(program, tensors, numbers, common.dtype) if needed[3] else None

        def adjoint(states_gradient: Tensor) -> Gradients:
            reverse = FieldAdjoint(program, tensors, numbers, common.dtype, wanted)
            rows = Backward(common)
            rows.take(states_gradient)
            seed, point_gradient = (states_gradient.new_empty(common.shape) for _ in range(2))
            value = torch.empty_like(seed) if field else None
            inputs_gradient = torch.zeros_like(inputs) if needed[4] else None
            u_gradient = seed.new_empty(count, inputs.shape[2]) if needed[4] else None
            for evaluation in reversed(range(scheme.evaluations)):
                point = None if points is None else points[evaluation]
                arguments = (*_arguments(scheme, evaluation, inputs, count), point)
                if field:
                    field.evaluate(*arguments, value)
                is_last = evaluation + 1 == scheme.evaluations
                rows.retreat(evaluation, None if is_last else point_gradient, value, seed)
                reverse.retreat(*arguments, seed, point_gradient, u_gradient)
                if inputs_gradient is not None and u_gradient is not None:
                    at_node = _input_at(scheme, evaluation, inputs_gradient)
                    at_node += u_gradient.sum_to_size(at_node.shape)
            initial = rows.finish(needed[1:4])
            if initial[0] is not None:
                initial[0] = point_gradient.add_(initial[0]).add_(states_gradient[0])
            return *initial, inputs_gradient, *reverse.gradients(wanted.tensors)

        def by_node(outputs: Tensor) -> Gradients:
            return adjoint(outputs.transpose(0, 1).contiguous())

        if not torch.is_grad_enabled():
            ctx.sources = ctx.sources if keeps_graph() else None  # as autograd frees what it saved
            return None, *for_each_cotangent(adjoint, gradient)
        make_field = functools.partial(field_in_torch, program, numbers, common.dtype)
        solve = (ctx, ctx.sources, scheme, tensors, make_field)
        return None, *replayable(*solve, by_node, gradient.transpose(0, 1))


_solve = direct_apply(_Solve)


def solve_on_graph(
    recorded: Recorded,
    scheme: Scheme,
    y0: Tensor,
    drift: Tensor | None,
    inputs: Tensor | None,
    progress: Callable[[float], object] | None,
) -> tuple[Tensor, Tensor]:
    """As `solve_compiled`, for a GraphProgram."""
    assert isinstance(recorded.program, GraphProgram)
    if axis := recorded.program.phased.axis:

        def nodes_first(x: Tensor) -> Tensor:
            return x[(None,) * (y0.ndim - x.ndim)].movedim(axis, 0).contiguous()

        if isinstance(scheme, Modes) and scheme.coefficients.ndim:
            scheme = Modes(scheme.grid, nodes_first(scheme.coefficients), scheme.kept)
        y0, drift = nodes_first(y0), None if drift is None else nodes_first(drift)
    settings = (recorded, scheme, torch.is_grad_enabled(), progress)
    states, growth = _solve(settings, y0, drift, scheme.coefficients, inputs, *recorded.tensors)
    states, growth = states.movedim(1, axis + 1), growth.movedim(1, axis + 1)
    return states.transpose(0, 1).clone(memory_format=torch.contiguous_format), growth.contiguous()
