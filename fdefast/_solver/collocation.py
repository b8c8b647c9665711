"""The implicit methods: "adaptive", "local", "trapezoid" and "l1". All are collocation on panels.

"local" uses 5, 8 or 12 Radau nodes, by the tolerance, and bounds the error that each step adds.
"adaptive" takes the same steps, then checks the values and gradients by a second solve, and refines
them until they hold. "trapezoid" is the product trapezoid rule, O(h^2) on smooth solutions. "l1"
differentiates a piecewise linear solution, O(h^(2 - alpha)). Each costs a few evaluations of f per
node, is stable on stiff problems, and takes time and memory linear in the steps.

The steps are taken on the CPU. An f that is called stays on its own device.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch

from .._arguments import can_read, cast
from .._kernels.collocation import Outcome
from .._kernels.graph_field import GraphProgram
from .._kernels.scheme import Steps
from .._kernels.tracking import kept_in_memory
from .._recording.recorder import ON_A_GRAPH
from .._torch_internals import is_transformed
from .backward import attach_gradients
from .called import CalledSide
from .compiled import CompiledSide, needs_gradient
from .errors import SolverError
from .launcher import Launcher, Wanted
from .path import note_path, note_work
from .plan import Control, Plan
from .problem import Problem
from .progress import Progress, progress_bar
from .refinement import checked_values
from .right_side import RightSide, Solution
from .variable_order import VariableOrder
from .way import Way

_SECOND_TRY = 1e-3  # its steps' tolerance, over that of the first


def states_by_collocation(
    problem: Problem,
    order: Callable[..., Any] | None,
    how: Control | Steps,
    native: bool | None,
    progress: bool,
    way: Way | None = None,
) -> torch.Tensor:
    """The solution at the problem's times. With `order`, that replaces the problem's alpha."""
    way = way or way_to_f(problem, order is not None, how, native)
    plan, recorded, alpha = way.plan, way.recorded, cast(problem.alpha.cpu(), torch.float64)
    varying = None if order is None else VariableOrder(plan, order)
    of_order = varying.needs_gradient() if varying else needs_gradient(alpha)
    refusal = collocation_refusal(way)
    note_path(refusal, native)
    of_f = way.surveyed[1] if refusal else way.needs_gradient
    wanted = Wanted(needs_gradient(problem.y0), needs_gradient(problem.dy0), of_order, of_f)
    with progress_bar(100, "%") if progress else contextlib.nullcontext() as report:
        if refusal or isinstance(recorded, str):
            plan = plan.for_called_f()
            with kept_in_memory():
                side: RightSide = CalledSide(plan, way.surveyed[0])
                states = _solve(plan, side, alpha, varying, wanted, report)
        else:
            side = CompiledSide(plan, recorded, any(wanted), problem.y0.dtype)
            states = _solve(plan, side, alpha, varying, wanted, report)
            way.recorder.confirm(problem.f)
    return states.to(problem.y0.device)


def way_to_f(problem: Problem, varies: bool, how: Control | Steps, native: bool | None) -> Way:
    if is_transformed() or not can_read(problem.y0):
        raise NotImplementedError(
            "the adaptive and implicit methods do not work under torch.func, forward-mode autograd "
            "or the capture of a CUDA graph. Pass h, which selects 'pece'."
        )
    highest = 1.0 if problem.dy0 is None else problem.alpha.max().item()
    if highest > 1 and isinstance(how, Steps) and how.stages == 1:
        raise ValueError(f"method 'l1' takes orders up to 1, not {highest:.9g}: use 'trapezoid'")
    return Way(Plan(problem, how, varies, highest), native)


def collocation_refusal(way: Way) -> str | None:
    """Why collocation must call f, if it must."""
    if isinstance(way.recorded, str):
        return way.recorded
    if isinstance(way.recorded.program, GraphProgram):
        return ON_A_GRAPH
    like = torch.empty(0, dtype=way.plan.problem.y0.dtype, device="cpu")
    program = way.recorded.program
    # A stencil costs little beside the solver, and may have to run in float64.
    if not way.native and program.size.multiplications and program.loses_to_torch(like):
        return "it is so large that torch's own kernels are faster"
    return None


def _attempt(
    launch: Callable[..., Launcher], report: Progress
) -> tuple[Launcher, Solution, torch.Tensor]:
    launcher = launch(allows_fronts=True)
    states = launcher.new_states()
    try:
        solution = launcher.solve(states, progress=report)
    except SolverError as error:
        if error.outcome != Outcome.HIDDEN:
            raise
        launcher = launch(allows_fronts=False)
        solution = launcher.solve(states, progress=report)
    return launcher, checked_values(launcher, solution, states), states


def _solve(
    plan: Plan,
    side: RightSide,
    alpha: torch.Tensor,
    order: VariableOrder | None,
    wanted: Wanted,
    report: Progress,
) -> torch.Tensor:
    launcher, solution, states = solve_checked(plan, side, alpha, order, wanted, report)
    states = cast(states, plan.problem.y0.dtype)
    if any(wanted):
        states = attach_gradients(launcher, solution, states, alpha)
    elif side.saw_gradient and torch.is_grad_enabled():  # on a later branch of f
        return _solve(plan, side, alpha, order, wanted._replace(f=True), report)
    note_work(solution.steps, launcher.rejected, launcher.evaluations + launcher.side.calls)
    return states


def solve_checked(
    plan: Plan,
    side: RightSide,
    alpha: torch.Tensor,
    order: VariableOrder | None,
    wanted: Wanted,
    report: Progress,
) -> tuple[Launcher, Solution, torch.Tensor]:
    """The solution and its states, without autograd."""
    launch = functools.partial(Launcher, plan, alpha=alpha, order=order, wanted=wanted)
    try:
        return _attempt(functools.partial(launch, side, strictness=1), report)
    except SolverError as error:
        # An error within the tolerance can still turn a small component negative, and so make the
        # solution blow up. And the rounding of float32 can be what stopped it.
        blew_up = error.outcome in (Outcome.COLLAPSED, Outcome.NOT_FINITE)
        wider = side.widened()
        if error.outcome == Outcome.NEEDS_DOUBLE and wider is not side:
            return solve_checked(plan, wider, alpha, order, wanted, report)
        if not plan.check_stages or error.outcome in (Outcome.JUMPY, Outcome.TOO_LARGE):
            raise
        if wider is side and not blew_up:
            raise
        return _attempt(functools.partial(launch, wider, strictness=_SECOND_TRY), report)
