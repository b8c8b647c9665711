"""Joins a collocation solve to autograd."""

import contextlib
import dataclasses
import functools
from collections.abc import Sequence

import torch
from torch.autograd.graph import Node

from .._kernels.collocation import attach
from .._kernels.cotangents import for_each_member, split
from .._kernels.second_order import differentiable, refuse_changed_sources
from .._torch_internals import eagerly
from .autograd_graphs import Graphs
from .curvature import CollocationCurvature, of_sources
from .errors import HalfOverflowError
from .launcher import Gradients, Launcher
from .not_finite import as_nan, is_finite
from .refinement import checked_gradients
from .right_side import Solution


def attach_gradients(
    launcher: Launcher, solution: Solution, states: torch.Tensor, alpha: torch.Tensor
) -> torch.Tensor:
    """`states`, as a function of all that needs a gradient."""
    problem = launcher.plan.problem
    launcher.prepare_adjoint(solution)
    graphs = [x for x in (solution.order_graphs, solution.graphs) if x]
    through_graphs = [x.source() for x in graphs]
    if launcher.order and through_graphs[0].requires_grad and not launcher.wanted.order:
        raise ValueError("alpha(t) must use the tensors that need a gradient at every t")
    sources = [problem.y0.cpu(), None if problem.dy0 is None else problem.dy0.cpu(), alpha]
    sources += launcher.side.sources(solution)
    # Autograd holds the arrays, so that it frees them after the backward pass.
    bare, names = dataclasses.replace(solution, arrays={}), list(solution.arrays)
    step_back = _retreat_eagerly if graphs else _retreat  # without graphs, nothing is called
    retreat = functools.partial(step_back, launcher, bare, names, graphs, sources)
    kept = list(solution.arrays.values())
    states = attach(states, kept, retreat, sources + through_graphs)
    if not states.requires_grad and launcher.plan.check_stages:  # so no backward pass would say it
        _refuse_moving_jumps(launcher, solution)
    return states


def _refuse_moving_jumps(launcher: Launcher, solution: Solution) -> None:
    launcher.side.refuse_moving_jumps(solution)
    if launcher.order:
        launcher.order.refuse_moving_jumps()


def _tolerance(launcher: Launcher, solution: Solution) -> float:
    """The share of its largest entry by which a gradient may be off."""
    tape, has_kinks = solution.arrays["tape"], launcher.side.traits.has_kinks
    return launcher.plan.gradient_share(lambda: tape.abs().max().item(), has_kinks)


def _gradients(
    launcher: Launcher, first: Solution, cotangent: torch.Tensor
) -> tuple[Gradients, bool]:
    """And whether they are finite. If not, they are zeros that only give the shapes."""
    with contextlib.suppress(HalfOverflowError):
        if is_finite(cotangent):
            if not launcher.plan.check_stages:
                return launcher.gradients(first, cotangent, False), True
            return checked_gradients(launcher, first, cotangent, _tolerance(launcher, first)), True
    return launcher.gradients(first, torch.zeros_like(cotangent), False), False


def _retreat(
    launcher: Launcher,
    bare: Solution,
    names: list[str],
    graphs: list[Graphs],
    sources: list[torch.Tensor | None],
    cotangent: torch.Tensor,
    kept: Sequence[torch.Tensor],
    node: Node,
) -> Sequence[torch.Tensor | None]:
    first = dataclasses.replace(bare, arrays=dict(zip(names, kept, strict=True)))
    if torch.is_grad_enabled():
        refuse_changed_sources(node, sources)
    return source_gradients(launcher, first, graphs, sources, cotangent)


_retreat_eagerly = eagerly(_retreat)


def source_gradients(
    launcher: Launcher,
    first: Solution,
    graphs: list[Graphs],
    sources: list[torch.Tensor | None],
    cotangent: torch.Tensor,
) -> Sequence[torch.Tensor | None]:
    """Those of the sources, then of the graphs. What a called f captures may go by hooks."""
    if launcher.plan.check_stages:
        _refuse_moving_jumps(launcher, first)
    if torch.is_grad_enabled():
        return _differentiable_gradients(launcher, first, graphs, sources, cotangent)
    cotangents, results, delivered = split(cotangent), [], []
    for member in cotangents.members:
        found, are_finite = _gradients(launcher, first, member)
        seeds = [own.source_gradient() for own in graphs]
        gradients = [*found.of_start, *launcher.side.source_gradients(found.of_f), *seeds]
        results.append(gradients if are_finite else as_nan(gradients))
        delivered.append(found.flows if are_finite else list(map(as_nan, found.flows)))
    for own, *totals in zip(graphs, *delivered, strict=True):
        own.deliver(cotangents.joined(totals))
    return cotangents.joined(results)


def _differentiable_gradients(
    launcher: Launcher,
    first: Solution,
    graphs: list[Graphs],
    sources: list[torch.Tensor | None],
    cotangent: torch.Tensor,
) -> Sequence[torch.Tensor | None]:
    for own in graphs:
        own.find_edges()

    @eagerly
    @torch.no_grad()
    def listed(member: torch.Tensor) -> tuple[list[torch.Tensor | None], Solution]:
        """As CollocationCurvature lists them, and the solution that they are of."""
        found, are_finite = _gradients(launcher, first, member)
        gradients = [*found.of_start, *launcher.side.source_gradients(found.of_f)]
        for own, flow in zip(graphs, found.flows, strict=True):
            gradients += flow if launcher.plan.check_stages else own.flow()
        return gradients if are_finite else as_nan(gradients), found.solution

    def attached(member: torch.Tensor) -> Sequence[torch.Tensor | None]:
        known, share = member.detach().clone(), _tolerance(launcher, first)
        gradients, solution = listed(known)
        curvature = CollocationCurvature(
            launcher, first, solution, graphs, known, share, lambda x: listed(x)[0]
        )
        inputs = sources + [own.source() for own in graphs]
        return differentiable(gradients, curvature, member, inputs)

    return of_sources(graphs, for_each_member(attached, cotangent))
