"""A pass that keeps f's points in place of its graphs, and calls f again in the backward pass."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._kernels.cotangents import Gradients, for_each_cotangent
from .._kernels.rows import Backward, Common
from .._kernels.scheme import Scheme
from .._recording import Recorder
from .._solver.autograd_graphs import Flow, differentiated
from .._solver.explicit import AnyStepper, Run, Solution, run_called, torch_only
from .._solver.problem import Problem
from .._solver.progress import Progress
from .._torch_internals import ignoring_torch_compile
from ._evaluations import Evaluations


class RecomputingRun(Run):
    """For a problem without inputs or an initial slope. A compiled f runs as it otherwise would."""

    def __init__(self, problem: Problem, scheme: Scheme, *others: Any) -> None:
        self._evaluations = Evaluations(scheme.evaluations, problem.y0.device)
        super().__init__(problem, scheme, *others)

    def evaluate(self, recorder: Recorder, arguments: list[Tensor]) -> Tensor:
        evaluate = super().evaluate
        return self._evaluations.note(lambda: evaluate(recorder, arguments), arguments)

    def solution(
        self, report: Progress, check: Callable[[Tensor, AnyStepper, int], object]
    ) -> Solution:
        problem, scheme, evaluations = self.problem, self.scheme, self._evaluations
        is_repeatable = evaluations.is_complete and not evaluations.initialises
        if not self.refusal or torch_only(problem.y0.device) or not is_repeatable:
            return super().solution(report, check)

        def call(*arguments: Tensor) -> Tensor:
            return evaluations.note(lambda: problem.checked(problem.f(*arguments)), [*arguments])

        def f(t: Tensor, y: Tensor) -> Tensor:
            value = call(t.detach(), y.detach()).detach()  # f may make leaves of its arguments
            evaluations.settle()
            return value

        self._values = [value.detach() for value in self._values]
        evaluations.settle()
        with torch.no_grad():
            states, growth = run_called(
                problem._replace(f=f), scheme, None, None, report, self._values, check
            )
        if not evaluations.is_complete:
            raise RuntimeError(
                "func began to use a tensor in code that torch functions do not show, such as "
                "TorchScript, and fdeint_adjoint cannot give it a gradient: use fdeint"
            )
        sources = problem.y0, scheme.coefficients, *evaluations.captured.values()
        return Solution(_Adjoint.apply((problem, scheme, evaluations, states), *sources), growth)


class _Adjoint(torch.autograd.Function):
    """The states as a function of y0, the scheme's coefficients and the tensors that f uses."""

    @staticmethod
    def forward(ctx: Any, made: tuple[Problem, Scheme, Evaluations, Tensor], *sources: Any) -> Any:
        ctx.problem, ctx.scheme, ctx.evaluations, states = made
        # Autograd frees the tables after the backward pass, and objects if a source has changed.
        tables, ctx.evaluations.tables = ctx.evaluations.tables, {}
        ctx.keys = list(tables)
        ctx.save_for_backward(*tables.values(), *sources)
        return states

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        if torch.is_grad_enabled():
            raise NotImplementedError(
                "fdeint_adjoint cannot be differentiated again (create_graph=True): use fdeint"
            )
        with ignoring_torch_compile:
            return None, *for_each_cotangent(lambda member: _retreat(ctx, member), gradient)


class _Seed(torch.autograd.Function):
    """A number whose gradient in `value` is `seed`, at no cost in the size of either."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, seed: Tensor) -> Tensor:
        ctx.seed = seed
        return seed.new_zeros(())

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor, None]:
        return ctx.seed, None


def _retreat(ctx: Any, cotangent: Tensor) -> Gradients:
    problem, scheme, evaluations = ctx.problem, ctx.scheme, ctx.evaluations
    tables, edges = dict(zip(ctx.keys, ctx.saved_tensors, strict=False)), list(evaluations.captured)
    adjoint = Backward(Common.of(scheme, problem.y0))
    adjoint.take(cotangent.transpose(0, 1).contiguous())
    learns_weights = ctx.needs_input_grad[2]
    totals: Flow = [None] * len(edges)

    def step(index: int, point_gradient: Tensor | None) -> Tensor | None:
        def f(y: Tensor) -> Tensor:
            arguments = problem.arguments(scheme.time(scheme.index(index)), y, None)
            return problem.checked(problem.f(*arguments))

        with evaluations.repeated(index, f, tables) as (value, leaf):
            seed = torch.empty_like(problem.y0)
            adjoint.retreat(
                index, point_gradient, value.contiguous() if learns_weights else None, seed
            )
            with torch.enable_grad():
                (of_point,), flow = differentiated(edges, _Seed.apply(value, seed), [leaf], False)
        for place, (total, gradient) in enumerate(zip(totals, flow, strict=True)):
            if gradient is not None:
                totals[place] = gradient if total is None else total + gradient
        return None if of_point is None else of_point.contiguous()

    point_gradient = None
    for index in reversed(range(scheme.evaluations)):
        point_gradient = step(index, point_gradient)
    of_start, _, of_weights = adjoint.finish((True, False, learns_weights))
    parts = [x for x in (of_start, point_gradient) if x is not None]
    return [sum(parts, cotangent[:, 0]), of_weights, *totals]
