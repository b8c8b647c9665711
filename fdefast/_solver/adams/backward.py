"""Joins an explicit solve to autograd."""

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.autograd.graph import Node

from ..._arguments import autocast_dtype
from ..._kernels.collocation import attach
from ..._kernels.cotangents import split
from ..._kernels.second_order import refuse_changed_sources
from ..._kernels.tracking import kept_in_memory
from ..._switches import Traits
from ..._torch_internals import eagerly
from ..autograd_graphs import Call, Graphs, traced, uses_each
from ..errors import changed_function_error
from ..launcher import Wanted
from ..plan import Plan
from ..problem import Problem
from ..writes import undoing_writes
from .gradients import Refinement, checked_gradients
from .handover import gradients_by_collocation
from .ladder import Ladder
from .sides import CalledSide, Gradients, Side
from .values import Result


def attach_gradients(
    plan: Plan,
    own: Problem,
    side: Side,
    traits: Traits,
    wanted: Wanted,
    ladder: Ladder,
    result: Result,
) -> Tensor:
    """The states, as a function of all that needs a gradient. `own` has leaves, and a frozen f."""
    problem, states = plan.problem, result.solved.states
    program = side.for_collocation()
    witness = None if program else _Witness(plan, own, states[:, -1])
    if isinstance(side, CalledSide) and witness:
        side.prepare(own.f, witness.graphs.edges)
    levels, peak = result.levels, result.solved.growth.peak
    share = plan.gradient_share(lambda: peak.max().item(), traits.has_kinks)
    refinement = Refinement(plan, side, ladder, levels, share)
    sources = [problem.y0, problem.dy0, problem.alpha.cpu(), plan.samples, *side.tensors]
    count = len(sources)

    def explicitly(cotangent: Tensor, points: Sequence[Tensor]) -> Gradients | None:
        cotangents, results = split(cotangent), []
        for member in cotangents.members:
            with torch.enable_grad():
                results.append(checked_gradients(refinement, member, points))
            if results[-1] is None:
                return None
        return list(cotangents.joined(results))  # type: ignore[arg-type]

    @eagerly
    def retreat(cotangent: Tensor, points: Sequence[Tensor], node: Node) -> Gradients:
        if torch.is_grad_enabled():
            refuse_changed_sources(node, sources)
        with kept_in_memory(), witness.as_in_solve() if witness else contextlib.nullcontext():
            if witness and isinstance(side, CalledSide):
                witness.check()
            found = None if torch.is_grad_enabled() else explicitly(cotangent, points)
            if not witness:
                assert program
                return found or gradients_by_collocation(
                    plan, own, program, wanted, sources, cotangent
                )
            if found:
                witness.graphs.deliver(found[count:])
                return [*found[:count], torch.zeros_like(own.y0) if found[count:] else None]
            witness.check()
            called, graphs = own._replace(samples=plan.samples), witness.graphs
            found = gradients_by_collocation(plan, called, graphs, wanted, sources[:3], cotangent)
            return [*found, *[None] * (count - 3), torch.zeros_like(own.y0)]

    return attach(
        states, result.points, retreat, [*sources, witness.call.value] if witness else sources
    )


class _Witness:
    """A call of f in the forward pass. Its graph shows which tensors f uses, and carries their
    gradients to them; its value shows whether f is still the same."""

    def __init__(self, plan: Plan, own: Problem, y: Tensor) -> None:
        self._plan, self._own, self._y = plan, own, y.clone()
        self._lowered = autocast_dtype(y.device)
        with self._autocast(), kept_in_memory():
            self.call, again = self._call(), self._call()
        self.graphs = Graphs([[self.call], [again]], [], None)

    @contextlib.contextmanager
    def as_in_solve(self) -> Iterator[None]:
        """For the backward pass, which leaves what f writes to as it was."""
        with self._autocast(), undoing_writes() as self._writes:
            yield

    def _autocast(self) -> contextlib.AbstractContextManager[object]:
        """As in the solve. Its cache would hand a call part of an earlier one's graph."""
        lowered, device = self._lowered, self._y.device
        if not lowered and not autocast_dtype(device):
            return contextlib.nullcontext()
        return torch.autocast(device.type, lowered, bool(lowered), cache_enabled=False)

    def _call(self) -> Call:
        own, y = self._own, self._y.detach().requires_grad_()
        time, samples = own.times.item(-1), self._plan.samples

        def value() -> Tensor:
            u = None if samples is None else samples[:, -1]
            return own.checked(own.f(*own.arguments(time, y.clone(), u)))

        with torch.enable_grad():
            return traced(value, y, True)

    def check(self) -> None:
        with self._writes:
            again, value = self._call().value, self.call.value.detach()
        noise = 100 * self._plan.eps * (value.abs().max() + self._y.abs().max() / self._plan.span)
        is_same = (again.detach() - value).abs().max() <= noise
        if not (is_same and uses_each(again, self.graphs.edges)):
            raise changed_function_error("f", self._plan.t0)
