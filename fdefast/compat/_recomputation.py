"""A pass that keeps f's points in place of its graphs, and calls f again in the backward pass."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._kernels.cotangents import Gradients, for_each_cotangent
from .._kernels.rows import Backward, Forward
from .._kernels.scheme import Scheme
from .._recording import Recorder
from .._solver.autograd_graphs import Totals, products
from .._solver.explicit import AnyStepper, Run, Solution, run_called, torch_only
from .._solver.problem import Problem
from .._solver.progress import Progress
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
        if not self.refusal or torch_only(problem.y0.device) or not evaluations.is_complete:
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
                "func began to use a tensor in code that torch functions do not show (TorchScript "
                "or torch.compile), and fdeint_adjoint cannot give it a gradient: use fdeint"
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
    adjoint = Backward(Forward(scheme, problem.y0, None).common)
    adjoint.take(cotangent.transpose(0, 1).contiguous())
    one, learns_weights = problem.y0.new_ones(1), ctx.needs_input_grad[2]
    totals: Totals = {}

    def step(index: int, point_gradient: Tensor | None) -> Tensor:
        def f(y: Tensor) -> Tensor:
            arguments = problem.arguments(scheme.time(scheme.index(index)), y, None)
            return problem.checked(problem.f(*arguments))

        with evaluations.repeated(index, f, tables) as call:
            value = call.value.detach().contiguous() if learns_weights else None
            adjoint.retreat(index, point_gradient, value, seed := torch.empty_like(problem.y0))
            with torch.enable_grad():
                call = call._replace(value=_Seed.apply(call.value, seed))
            (of_point,), found = products([call], one, edges)
        for edge, gradient in found.items():
            totals[edge] = totals[edge].add_(gradient) if edge in totals else gradient.clone()
        return of_point.contiguous()

    point_gradient = None
    for index in reversed(range(scheme.evaluations)):
        point_gradient = step(index, point_gradient)
    of_start, _, of_weights = adjoint.finish((True, False, learns_weights))
    assert point_gradient is not None and of_start is not None
    return [cotangent[:, 0] + point_gradient + of_start, of_weights, *map(totals.get, edges)]
