"""Tries an explicit solve: in the state's dtype and on its device, checked by a coarser one."""

import numpy as np
import torch
from torch import Tensor

from ..._kernels.compiled_loop import Recorded
from ..._kernels.graph_field import GraphProgram
from ..._switches import Traits
from ..explicit import torch_only
from ..grid import memory_of
from ..late_binding import frozen
from ..launcher import Wanted
from ..path import note_work
from ..plan import Control, Plan
from ..progress import Progress
from .backward import attach_gradients
from .ladder import Ladder
from .sides import CalledSide, CompiledSide, Side, Solved, leaf
from .values import checked_values
from .weights import Adams

_KEPT_STATES = 6  # for each step, at most: the points of two solves, and the adjoint's rows
_PROBES = 21  # times across the span, so that one falls into any pulse a twentieth of it wide


def suits(plan: Plan, traits: Traits, is_called: bool) -> bool:
    """Whether the attempt pays, and nothing known of the problem could deceive its check."""
    problem, how, tuning = plan.problem, plan.how, plan.tuning.adams
    is_large = problem.y0.numel() >= (tuning.least_called if is_called else tuning.least_compiled)
    is_rough = traits.has_kinks or traits.has_narrow_features or traits.has_fronts
    if not is_large and (problem.y0.is_cpu or is_rough):  # few numbers may all agree by chance
        return False
    return (
        isinstance(how, Control)
        and how.is_checked
        and not (len(how.breakpoints) or plan.arguments["variable"] or problem.alpha.ndim)
        and not problem.jumps
        and len(problem.times) == 1
        and plan.resolves_time(torch.finfo(problem.y0.dtype).eps * traits.reads_time)
        and not traits.has_time_switches
        and (traits.is_only_opaque or not traits.has_state_switches)
        and not torch_only(problem.y0.device)
    )


def attempt(
    plan: Plan,
    recorded: Recorded | None,
    traits: Traits,
    wanted: Wanted,
    report: Progress,
) -> Tensor | None:
    """The states, or None if the problem needs collocation. Without `recorded`, f is called."""
    problem = plan.problem
    if traits.is_only_opaque and _may_read_time(plan):
        return None
    most_steps = _most_steps(plan, recorded, traits.has_kinks, any(wanted))
    ladder = Ladder(plan, traits, problem.alpha.item(), most_steps)
    own = problem
    if any(wanted):
        y0, dy0, alpha, samples = map(leaf, (problem.y0, problem.dy0, problem.alpha, plan.samples))
        own = problem._replace(f=frozen(problem.f), y0=y0, dy0=dy0, alpha=alpha, samples=samples)  # type: ignore[arg-type]
    side: Side
    if recorded:
        side = CompiledSide(plan, own, recorded, wanted)
    else:  # the calls of the forward pass are those of the user's own f
        side = CalledSide(plan, own._replace(f=problem.f), traits, wanted)
    steps: list[int] = []

    def solve(method: Adams) -> Solved | None:
        steps.append(method.steps)
        return side.solve(method, report)

    found = checked_values(plan, traits, ladder, solve)
    if found is None:
        return None
    evaluations = ladder.rule.stages * sum(steps) + len(steps) + (not recorded)  # and the survey
    note_work(found.steps, sum(steps) - found.steps, evaluations)
    if any(wanted):
        return attach_gradients(plan, own, side, traits, wanted, ladder, found)
    return found.solved.states


def _most_steps(
    plan: Plan, recorded: Recorded | None, has_kinks: bool, differentiates: bool
) -> int:
    y0, tuning = plan.problem.y0, plan.tuning.adams
    most, numbers = tuning.most_steps, y0.numel() * (_KEPT_STATES if differentiates else 1)
    if recorded and not isinstance(recorded.program, GraphProgram):
        most = tuning.most_compiled_steps if y0.is_cpu else most
        if differentiates and has_kinks:  # gates need a whole tape
            numbers += len(y0) * recorded.program.size.slots
    most *= 1 + has_kinks  # which halve the cost of a step, and raise that of collocation
    return int(min(most, memory_of(y0.device) / 2 / (numbers * y0.itemsize)))


def _may_read_time(plan: Plan) -> bool:
    """Of an f whose code cannot be seen, by its values at the outputs and across the span."""
    problem = plan.problem
    outputs = problem.times[0, 1:-1]
    if plan.samples is not None or len(outputs) > plan.tuning.adams.most_steps:
        return True
    times = np.append(np.linspace(plan.t0, plan.t0 + plan.span, _PROBES + 1), outputs)
    calls = (problem.arguments(time, problem.y0.clone(), None) for time in times.tolist())
    values = (problem.checked(problem.f(*arguments)).detach() for arguments in calls)
    first = next(values)
    # Sums on a GPU have no fixed order.
    noise = 0 if first.is_cpu else plan.tuning.steps.noise_margin * plan.eps * first.abs().max()
    return not all(((value - first).abs() <= noise).all() for value in values)
