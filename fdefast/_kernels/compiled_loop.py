"""A whole fixed-step solve of a recorded f as one autograd node."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from .._torch_internals import direct_apply, keeps_graph
from .cotangents import Gradients, for_each_cotangent
from .native import empty, launch
from .program import Program, Wanted
from .replay import Sources, replayable
from .scheme import Scheme, are_by_evaluation, initial_gradients, on_device
from .tableau import Tableau
from .tangent_system import tangent_product
from .torch_graph import TorchGraph


class Recorded(NamedTuple):
    """A program with the numbers of this call."""

    program: Program
    tensors: tuple[torch.Tensor, ...]  # detached where autograd would not reach them through f
    numbers: tuple[float, ...]
    originals: tuple[torch.Tensor, ...]  # the same, but attached if they move a switch, as in t > p


class _Solve(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        settings: tuple[Recorded, Scheme, bool, Callable[[float], object] | None],
        y0: torch.Tensor,
        drift: torch.Tensor | None,
        coefficients: torch.Tensor,
        inputs: torch.Tensor | None,
        *tensors: torch.Tensor,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        recorded, scheme, grad_enabled, progress = settings
        needed = ctx.needs_input_grad
        wanted, gated = None, scheme.has_gates
        if grad_enabled and any(needed):
            wanted = Wanted(needed[3], needed[4], needed[5:], gated)
        # Gates need their margins on the tape, however long that is.
        ctx.executable = recorded.program.executable(y0, wanted, 0 if gated else scheme.evaluations)
        pool = ctx.executable.pool(tensors, recorded.numbers, y0)
        ctx.scheme, ctx.shared = scheme, scheme.arguments(y0)
        ctx.shared["has_drift"] = drift is not None
        ctx.shared["input_rows"] = 0 if inputs is None else len(inputs)
        ctx.shared["inputs_by_evaluation"] = are_by_evaluation(inputs, scheme)
        if wanted and gated:
            gates = ctx.executable.backward.gates
            ctx.shared.update(gates=on_device(gates.ravel(), y0.device), gate_count=len(gates))

        batch, *shape = ctx.shape = y0.shape
        states = empty((batch, scheme.outputs, *shape), y0)
        layout = ctx.executable.forward.layout
        tiles = -(-batch // layout.tile)
        tape = empty((tiles, scheme.evaluations, layout.saved_count), y0) if wanted else None
        growth = launch(
            scheme.kernel + "_solve",
            y0,
            y0=y0,
            drift=drift,
            inputs=inputs,
            states=states,
            tape=tape,
            progress=progress,
            **ctx.shared,
            **ctx.executable.forward.arguments(pool),
        )["growth"].view(-1, *y0.shape)
        learns_table = needed[3] and isinstance(scheme, Tableau)
        ctx.save_for_backward(tape, inputs, pool, y0.clone() if learns_table else None)
        if wanted:
            ctx.sources = Sources.of(y0, drift, coefficients, inputs, *tensors)
        ctx.mark_non_differentiable(growth)
        ctx.set_materialize_grads(False)
        return states, growth

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor | None, _: None) -> tuple[Any, ...]:
        needed = ctx.needs_input_grad
        if gradient is None:
            return (None,) * len(needed)
        tape, inputs, pool, y0 = ctx.saved_tensors
        scheme, arguments = ctx.scheme, ctx.shared | ctx.executable.backward.arguments(pool)
        if learns_table := y0 is not None:
            points, values = (empty((n, y0.numel()), y0) for n in (scheme.rows, scheme.evaluations))
            arguments.update(point_gradients=points, values=values)

        def adjoint(states_gradient: torch.Tensor) -> Gradients:
            made = launch(
                scheme.kernel + "_solve_adjoint",
                tape,
                inputs=inputs,
                tape=tape,
                states_gradient=states_gradient,
                gradient_count=len(pool),
                **arguments,
            )
            batch = ctx.shape[0]
            wanted = (*needed[1:3], needed[3] and not learns_table)
            initial = initial_gradients(made["totals"], ctx.shape, wanted)
            if learns_table:
                initial[2] = scheme.gradient(points, values, y0)
            return (
                *initial,
                made["inputs_gradient"].view(batch, *inputs.shape[1:]) if needed[4] else None,
                *ctx.executable.gradients(made, tape.dtype),
            )

        if not torch.is_grad_enabled():
            ctx.sources = ctx.sources if keeps_graph() else None  # as autograd frees what it saved
            return None, *for_each_cotangent(adjoint, gradient)
        return None, *_replayable(ctx, pool, adjoint, gradient)


def _replayable(
    ctx: Any,
    pool: torch.Tensor,
    adjoint: Callable[[torch.Tensor], Gradients],
    gradient: torch.Tensor,
) -> Gradients:
    executable = ctx.executable
    *pieces, numbers = pool[: executable.graph.pool_size].tensor_split(
        executable.offsets[1:].tolist()
    )

    def field(tensors: Sequence[torch.Tensor]) -> TorchGraph:
        own = torch.cat([*[x.reshape(-1) for x in tensors], numbers])
        return TorchGraph(executable.graph, own, executable.learnt_mask.numpy())

    tensors = [x.view(shape) for x, shape in zip(pieces, executable.shapes, strict=True)]
    shortcut = functools.partial(tangent_product, executable.program, numbers, _outputs, ctx.scheme)
    return replayable(ctx, ctx.sources, ctx.scheme, tensors, field, adjoint, gradient, shortcut)


def _outputs(program: Program, tensors: tuple[torch.Tensor, ...], *problem: Any) -> torch.Tensor:
    scheme, y0, drift, inputs = problem
    return solve_compiled(Recorded(program, tensors, (), tensors), scheme, y0, drift, inputs, None)[
        0
    ]


_solve = direct_apply(_Solve)


def solve_compiled(
    recorded: Recorded,
    scheme: Scheme,
    y0: torch.Tensor,
    drift: torch.Tensor | None,
    inputs: torch.Tensor | None,
    progress: Callable[[float], object] | None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The outputs, (batch, outputs, ...), and their Growth. All tensors are contiguous."""
    settings = (recorded, scheme, torch.is_grad_enabled(), progress)
    return _solve(settings, y0, drift, scheme.coefficients, inputs, *recorded.tensors)
