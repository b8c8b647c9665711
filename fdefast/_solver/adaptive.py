"""The methods with a tolerance: an explicit attempt where that pays, and otherwise collocation."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch

from .. import _switches
from .._kernels.compiled_loop import Recorded
from .._kernels.graph_field import GraphProgram
from . import adams, tuning
from .collocation import collocation_refusal, states_by_collocation, way_to_f
from .compiled import needs_gradient
from .explicit import loop_refusal
from .launcher import Wanted
from .path import note_path
from .plan import Control
from .problem import Problem
from .progress import progress_bar
from .way import Way

_NEEDS_CALLS = "the default method watches its kinks or fronts for the gradient"


def states_to_tolerance(
    problem: Problem,
    order: Callable[..., Any] | None,
    control: Control,
    native: bool | None,
    progress: bool,
) -> torch.Tensor:
    """The solution at the problem's times. With `order`, that replaces the problem's alpha."""
    way = way_to_f(problem, order is not None, control, native)
    if problem.y0.numel() >= tuning.TUNING.adams.least_called or not problem.y0.is_cpu:
        states = _by_adams(way, progress)
        if states is not None:
            return states
    return states_by_collocation(problem, order, control, native, progress, way)


def _by_adams(way: Way, progress: bool) -> torch.Tensor | None:
    plan, problem, limits = way.plan, way.plan.problem, way.plan.tuning.adams
    start = [needs_gradient(x) for x in (problem.y0, problem.dy0, problem.alpha)]
    recorded = None if isinstance(way.recorded, str) else way.recorded
    refusal = _refusal(way, any(start) or way.needs_gradient)
    if recorded and not refusal:
        traits, of_f = _switches.traits(recorded.program.graph), way.needs_gradient
    elif way.native or (not collocation_refusal(way) and problem.y0.numel() < limits.least_watched):
        return None
    else:
        plan, recorded, (traits, of_f) = plan.for_called_f(), None, way.surveyed
    is_called = recorded is None or isinstance(recorded.program, GraphProgram)  # by collocation
    if not adams.suits(plan, traits, is_called):
        return None
    wanted = Wanted(*start, f=of_f)  # type: ignore[misc]

    note_path(refusal, None)
    with progress_bar(100, "%") if progress else contextlib.nullcontext() as report:
        states = adams.attempt(plan, recorded, traits, wanted, report)
    if recorded and states is not None:
        way.recorder.confirm(problem.f)
    return states


def _refusal(way: Way, differentiates: bool) -> str | None:
    """Why an explicit solve must call f, if it must."""
    recorded: Recorded | str = way.recorded
    if isinstance(recorded, str):
        return recorded
    if refusal := loop_refusal(recorded, way.plan.problem.y0, bool(way.native)):
        return refusal
    traits = _switches.traits(recorded.program.graph)
    lacks_gates = traits.has_kinks and isinstance(recorded.program, GraphProgram)
    return _NEEDS_CALLS if differentiates and (traits.has_fronts or lacks_gates) else None
