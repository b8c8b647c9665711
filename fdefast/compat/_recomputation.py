"""A pass that keeps f's points in place of its graphs, and calls f again in the backward pass."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from .._kernels.cotangents import Gradients, for_each_cotangent
from .._kernels.scheme import Scheme
from .._recording import Recorder
from .._solver.explicit import AnyStepper, Run, Solution, run_called, torch_only
from .._solver.problem import Problem
from .._solver.progress import Progress
from .._solver.recomputed import retreat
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


def _retreat(ctx: Any, cotangent: Tensor) -> Gradients:
    problem, scheme, evaluations = ctx.problem, ctx.scheme, ctx.evaluations
    tables, edges = dict(zip(ctx.keys, ctx.saved_tensors, strict=False)), list(evaluations.captured)

    @contextlib.contextmanager
    def repeat(index: int) -> Iterator[tuple[Tensor, list[Tensor]]]:
        def f(y: Tensor) -> Tensor:
            arguments = problem.arguments(scheme.time(scheme.index(index)), y, None)
            return problem.checked(problem.f(*arguments))

        with evaluations.repeated(index, f, tables) as (value, leaf):
            yield value, [leaf]

    needed = (True, False, ctx.needs_input_grad[2])
    found = retreat(scheme, problem.y0, cotangent, needed, edges, repeat)
    return [found.start[0], found.start[2], *found.flow]
