"""A solve on given steps and its gradients, for a compiled f and for a called one.

Neither keeps what f computed. The backward pass works that out again, one solve or one evaluation
at a time, so the solves that only lead up to the result cost no memory.
"""

import contextlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from ..._kernels.compiled_loop import Recorded
from ..._kernels.graph_field import GraphProgram
from ..._kernels.native import empty
from ..._kernels.rows import Forward
from ..._switches import FrontWatch, Traits
from ..autograd_graphs import Edge
from ..explicit import run_compiled
from ..interpolation import interpolate
from ..launcher import Wanted
from ..plan import Plan
from ..problem import Problem
from ..progress import Progress
from ..recomputed import retreat
from .gates import HatGates
from .weights import Adams, Peaks

_FINITE_CHECKS = 16  # evaluations apart, to end an unstable solve early
Gradients = list[Tensor | None]  # of y0, dy0, the order, the samples of u, and then f's tensors


class Solved(NamedTuple):
    states: Tensor  # (batch, outputs, ...)
    growth: Peaks
    points: Tensor | None = None  # at which a called f was evaluated


class Side(Protocol):
    tensors: tuple[Tensor, ...]  # of a compiled f. Those of a called one are known by their edges.

    def for_collocation(self) -> Recorded | None:
        """f as it was in the solve, if collocation can run it without calling it."""

    def solve(self, method: Adams, report: Progress) -> Solved | None:
        """None if it ended early, at a state that is not finite."""

    def gradients(
        self, method: Adams, points: Tensor | None, cotangent: Tensor
    ) -> Gradients | None:
        """None if a steep front of f lies between two nodes."""


def leaf(tensor: Tensor | None) -> Tensor | None:
    """A copy that later changes do not reach, and that needs a gradient if the tensor does."""
    if tensor is None:
        return None
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


def _inputs_at_nodes(plan: Plan, samples: Tensor | None, method: Adams) -> Tensor | None:
    if samples is None:
        return None
    known, nodes = (torch.from_numpy(x[None].copy()) for x in (plan.knots[0], method.nodes))
    return interpolate(samples, known, nodes).contiguous()


def _gradients_of(output: Tensor, cotangent: Tensor, leaves: list[Tensor | None]) -> Gradients:
    wanted = [x for x in leaves if x is not None and x.requires_grad]
    found = iter(torch.autograd.grad((output * cotangent).sum(), wanted, allow_unused=True))
    return [next(found) if x is not None and x.requires_grad else None for x in leaves]


class CompiledSide:
    def __init__(self, plan: Plan, problem: Problem, recorded: Recorded, wanted: Wanted) -> None:
        """The tensors of `problem` are leaves."""
        self._plan, self._problem, self._wanted = plan, problem, wanted
        self.tensors = recorded.tensors
        tensors = tuple(map(leaf, recorded.tensors)) if any(wanted) else recorded.tensors
        self._recorded = recorded._replace(tensors=tensors, originals=tensors)  # type: ignore[arg-type]

    def for_collocation(self) -> Recorded | None:
        return None if isinstance(self._recorded.program, GraphProgram) else self._recorded

    @torch.no_grad()
    def solve(self, method: Adams, report: Progress) -> Solved:
        problem, tableau = self._problem, method.tableau()
        inputs = _inputs_at_nodes(self._plan, problem.samples, method)
        result = run_compiled(self._recorded, tableau, problem.y0, problem.dy0, inputs, report)
        return Solved(result.states, Peaks(*result.growth))

    def gradients(self, method: Adams, points: Tensor | None, cotangent: Tensor) -> Gradients:
        problem, tableau = self._problem, method.tableau(self._wanted.order)
        if self._recorded.program.graph.kinks:
            tableau = tableau.with_gates()
        inputs = _inputs_at_nodes(self._plan, problem.samples, method)
        states = run_compiled(self._recorded, tableau, problem.y0, problem.dy0, inputs, None).states
        leaves = [problem.y0, problem.dy0, tableau.coefficients, problem.samples]
        found = _gradients_of(states, cotangent, [*leaves, *self._recorded.tensors])
        if found[2] is not None:
            found[2] = method.order_gradient(found[2])
        return found


class CalledSide:
    tensors: tuple[Tensor, ...] = ()

    def __init__(self, plan: Plan, problem: Problem, traits: Traits, wanted: Wanted) -> None:
        """The tensors of `problem` are leaves."""
        self._plan, self._problem, self._traits, self._wanted = plan, problem, traits, wanted
        self._edges: list[Edge] = []

    def prepare(self, f: Callable[..., object], edges: list[Edge]) -> None:
        """For the backward pass: the function to call there, and the edges that leave it."""
        self._problem, self._edges = self._problem._replace(f=f), edges

    def for_collocation(self) -> None:
        return None

    def _value(self, time: float, y: Tensor, u: Tensor | None, gates: HatGates | None) -> Tensor:
        problem = self._problem
        arguments = problem.arguments(time, y.clone(), u)
        return problem.checked(gates.call(problem.f, arguments) if gates else problem.f(*arguments))

    def solve(self, method: Adams, report: Progress) -> Solved | None:
        tableau, y0 = method.tableau(), self._problem.y0
        with torch.no_grad():
            inputs = _inputs_at_nodes(self._plan, self._problem.samples, method)
        forward = Forward(tableau, y0, self._problem.dy0)
        keeps = any(self._wanted)
        points = empty((tableau.evaluations + 1 if keeps else 1, *y0.shape), y0)
        point = points[0].copy_(y0.detach())
        for evaluation in range(tableau.evaluations):
            node = tableau.index(evaluation)
            # Hooks and autograd inside f may count on a y that needs a gradient, as y0 does.
            y = point.detach().requires_grad_(self._wanted.y0)
            u = None if inputs is None else inputs[:, node]
            value = self._value(tableau.time(node), y, u, None).detach().contiguous()
            forward.advance(evaluation, value, point := points[(evaluation + 1) * keeps])
            if (evaluation + 1) % _FINITE_CHECKS == 0 and not point.sum().isfinite():
                return None
            if report:
                report(evaluation / tableau.evaluations)
        states, growth = forward.finish()
        return Solved(states.transpose(0, 1).contiguous(), Peaks(*growth), points)

    def gradients(
        self, method: Adams, points: Tensor | None, cotangent: Tensor
    ) -> Gradients | None:
        assert points is not None
        problem, tableau = self._problem, method.tableau(self._wanted.order)
        inputs = _inputs_at_nodes(self._plan, problem.samples, method)
        # Only in an ordinary network is it sure that no root or logarithm follows a ReLU.
        has_gates = self._traits.has_kinks and not self._traits.has_narrow_features
        gates = HatGates(method.nodes) if has_gates else None
        fronts = FrontWatch() if self._traits.has_fronts else None

        def call(evaluation: int) -> tuple[Tensor, list[Tensor]]:
            node, y = tableau.index(evaluation), points[evaluation].detach().requires_grad_()
            u = None if inputs is None else leaf(inputs[:, node])
            with fronts.call() if fronts else contextlib.nullcontext():
                value = self._value(tableau.time(node), y, u, gates)
            if fronts and fronts.skipped_lately():
                raise _UnresolvedFront
            return value, [y, u] if u is not None and u.requires_grad else [y]

        def repeat(evaluation: int) -> AbstractContextManager[tuple[Tensor, list[Tensor]]]:
            if not gates:
                return contextlib.nullcontext(call(evaluation))
            # A gate needs the margins on both sides, so the calls run one ahead.
            own = ahead.pop() if ahead else call(evaluation)
            ahead.extend([call(evaluation - 1)] if evaluation else [])
            gates.set_gates(evaluation)
            return contextlib.nullcontext(own)

        ahead: list[tuple[Tensor, list[Tensor]]] = []
        try:
            found = retreat(tableau, problem.y0, cotangent, self._wanted[:3], self._edges, repeat)
        except _UnresolvedFront:
            return None
        of_samples = None
        if inputs is not None and inputs.requires_grad:
            of_inputs = torch.zeros_like(inputs)
            for evaluation, (gradient,) in enumerate(found.others):
                of_inputs[:, tableau.index(evaluation)] += 0 if gradient is None else gradient
            (of_samples,) = _gradients_of(inputs, of_inputs, [problem.samples])
        of_y0, of_dy0, of_table = found.start
        of_order = None if of_table is None else method.order_gradient(of_table)
        return [of_y0, of_dy0, of_order, of_samples, *found.flow]


class _UnresolvedFront(Exception):
    """Ends a backward pass early."""
