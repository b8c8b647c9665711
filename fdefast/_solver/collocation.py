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
from .._kernels.compiled_loop import Recorded
from .._kernels.scheme import Steps
from .._kernels.tracking import kept_in_memory
from .._recording import Recorder
from .._switches import Traits, survey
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

_SECOND_TRY = 1e-3  # its steps' tolerance, over that of the first


def states_by_collocation(
    problem: Problem,
    order: Callable[..., Any] | None,
    how: Control | Steps,
    native: bool | None,
    progress: bool,
) -> torch.Tensor:
    """The solution at the problem's times. With `order`, that replaces the problem's alpha."""
    if is_transformed() or not can_read(problem.y0):
        raise NotImplementedError(
            "the adaptive and implicit methods do not work under torch.func, forward-mode autograd "
            "or the capture of a CUDA graph. Pass h, which selects 'pece'."
        )
    alpha = cast(problem.alpha.cpu(), torch.float64)
    highest = 1.0 if problem.dy0 is None else alpha.max().item()
    if highest > 1 and isinstance(how, Steps) and how.stages == 1:
        raise ValueError(f"method 'l1' takes orders up to 1, not {highest:.9g}: use 'trapezoid'")
    plan, recorder = Plan(problem, how, order is not None, highest), Recorder()
    varying = None if order is None else VariableOrder(plan, order)
    of_order = varying.needs_gradient() if varying else needs_gradient(alpha)
    way, of_f = _way_to_f(plan, native, recorder)
    wanted = Wanted(needs_gradient(problem.y0), needs_gradient(problem.dy0), of_order, of_f)
    with progress_bar(100, "%") if progress else contextlib.nullcontext() as report:
        if isinstance(way, Traits):
            plan = plan.for_called_f()
            with kept_in_memory():
                states = _solve(plan, CalledSide(plan, way), alpha, varying, wanted, report)
        else:
            side = CompiledSide(plan, way, any(wanted), problem.y0.dtype)
            states = _solve(plan, side, alpha, varying, wanted, report)
            recorder.confirm(problem.f)
    return states.to(problem.y0.device)


def record(plan: Plan, recorder: Recorder) -> tuple[Recorded | str, torch.Tensor]:
    """f as a program, or why it must be called; and a value of f."""
    problem = plan.problem
    value = problem.checked(recorder.call(problem.f, _arguments(plan, 0, problem.y0.clone())))
    if recorder.needs_second_call():
        arguments = _arguments(plan, 1, problem.y0 * (1 + 1 / 1024))
        value = problem.checked(recorder.call(problem.f, arguments))
    return recorder.recorded(problem.y0), value


def _arguments(plan: Plan, index: int, y: torch.Tensor) -> list[torch.Tensor]:
    """Of f, at the output time of that index."""
    u = None if plan.samples is None else plan.samples[:, index]
    return plan.problem.arguments(plan.problem.times.item(0, index), y, u)


def _way_to_f(
    plan: Plan, native: bool | None, recorder: Recorder
) -> tuple[Recorded | Traits, bool]:
    """f as a program or, if it must be called, its traits; and whether it needs a gradient."""
    y0 = plan.problem.y0
    if native is False:
        refusal = "native=False"
    else:
        recorded, value = record(plan, recorder)
        if isinstance(recorded, str):
            refusal = recorded
        elif (
            not native
            # A stencil costs little beside the solver, and may have to run in float64.
            and recorded.program.size.multiplications
            and recorded.program.loses_to_torch(torch.empty(0, dtype=y0.dtype, device="cpu"))
        ):
            refusal = "it is so large that torch's own kernels are faster"
        else:
            note_path(None, native)
            tensors = (value, plan.samples, *recorded.originals)
            return recorded, any(map(needs_gradient, tensors))
    note_path(refusal, native)
    return _survey_unless_random(plan)


def _survey_unless_random(plan: Plan) -> tuple[Traits, bool]:
    """No iteration converges on an f that draws random numbers."""
    problem = plan.problem
    device = problem.y0.device

    def states() -> list[torch.Tensor]:
        on_gpu = [torch.cuda.get_rng_state(device)] if device.type == "cuda" else []
        return [torch.get_rng_state(), *on_gpu]

    before = states()
    value, traits, uses_learnt = survey(problem.f, _arguments(plan, 0, problem.y0.clone()))
    if not all(map(torch.equal, before, states())):
        raise SolverError(
            "f draws random numbers (dropout, say), so no implicit or adaptive method can "
            "converge on it. Pass h for fixed explicit steps, or put the model in eval mode.",
            plan.t0,
        )
    # A tensor that f only compares leaves no trace in its value.
    compares = traits.has_state_switches and uses_learnt and torch.is_grad_enabled()
    return traits, needs_gradient(problem.checked(value)) or needs_gradient(
        plan.samples
    ) or compares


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
    launch = functools.partial(Launcher, plan, alpha=alpha, order=order, wanted=wanted)
    try:
        launcher, solution, states = _attempt(functools.partial(launch, side, strictness=1), report)
    except SolverError as error:
        # An error within the tolerance can still turn a small component negative, and so make the
        # solution blow up. And the rounding of float32 can be what stopped it.
        blew_up = error.outcome in (Outcome.COLLAPSED, Outcome.NOT_FINITE)
        wider = side.widened()
        if error.outcome == Outcome.NEEDS_DOUBLE and wider is not side:
            return _solve(plan, wider, alpha, order, wanted, report)
        if not plan.check_stages or error.outcome in (Outcome.JUMPY, Outcome.TOO_LARGE):
            raise
        if wider is side and not blew_up:
            raise
        launcher, solution, states = _attempt(
            functools.partial(launch, wider, strictness=_SECOND_TRY), report
        )
    states = cast(states, plan.problem.y0.dtype)
    if any(wanted):
        states = attach_gradients(launcher, solution, states, alpha)
    elif side.saw_gradient and torch.is_grad_enabled():  # on a later branch of f
        return _solve(plan, side, alpha, order, wanted._replace(f=True), report)
    note_work(solution.steps, launcher.rejected, launcher.evaluations + launcher.side.calls)
    return states
