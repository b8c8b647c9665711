"""Gradients that no explicit solve gives come from collocation, which solves the problem again."""

import torch
from torch import Tensor

from ..._arguments import cast
from ..._kernels.compiled_loop import Recorded
from ..autograd_graphs import Graphs
from ..backward import source_gradients
from ..called import CalledSide
from ..collocation import solve_checked
from ..compiled import CompiledSide
from ..launcher import Wanted
from ..plan import Plan
from ..problem import Problem
from ..right_side import RightSide
from ..way import Way
from .sides import Gradients


def gradients_by_collocation(
    plan: Plan,
    own: Problem,
    way: Recorded | Graphs,
    wanted: Wanted,
    sources: Gradients,
    cotangent: Tensor,
) -> Gradients:
    """Of the sources: y0, dy0, the order, and the samples and tensors of a compiled f.

    `own` is the problem as it was in the solve. A called f's gradients go through its `Graphs`.
    """
    y0, dy0, alpha, *of_f = sources
    assert y0 is not None and alpha is not None
    side: RightSide
    with torch.enable_grad():
        plan = Plan(own, plan.how, False, plan.highest_order, plan.eps)
        if isinstance(way, Graphs):
            side = CalledSide(plan, Way(plan, False).surveyed[0])
        else:
            side = CompiledSide(plan, way, True, y0.dtype)
        order = cast(own.alpha.cpu(), torch.float64)
        launcher, solution, _ = solve_checked(plan, side, order, None, wanted, None)
        launcher.prepare_adjoint(solution)
        on_cpu = [x if x is None else x.cpu() for x in (y0, dy0, cast(alpha, torch.float64), *of_f)]
    graphs = []
    if isinstance(way, Graphs) and solution.graphs:
        solution.graphs.deliver_through(way)
        graphs.append(solution.graphs)
    found = source_gradients(launcher, solution, graphs, on_cpu, cotangent.cpu())
    pairs = zip(found, sources, strict=False)
    return [None if x is None or like is None else x.to(like.device) for x, like in pairs]
