"""What the first calls of f show, for a method that does not use their values."""

import functools

import torch

from .._kernels.compiled_loop import Recorded
from .._recording import Recorder
from .._switches import Traits, survey
from .compiled import needs_gradient
from .errors import SolverError
from .plan import Plan


class Way:
    """`recorded` is f as a program, or why it must be called."""

    def __init__(self, plan: Plan, native: bool | None) -> None:
        self.plan, self.native, self.recorder = plan, native, Recorder()
        self.recorded: Recorded | str = "native=False"
        self.needs_gradient = False  # of a compiled f
        if native is not False:
            self.recorded, value = record(plan, self.recorder, takes_graphs=True)
            if not isinstance(self.recorded, str):
                tensors = (value, plan.samples, *self.recorded.originals)
                self.needs_gradient = any(map(needs_gradient, tensors))

    @functools.cached_property
    def surveyed(self) -> tuple[Traits, bool]:
        """The traits of f if it is called, and whether it then needs a gradient."""
        return _survey_unless_random(self.plan)


def record(
    plan: Plan, recorder: Recorder, takes_graphs: bool = False
) -> tuple[Recorded | str, torch.Tensor]:
    """f as a program, or why it must be called; and a value of f."""
    problem = plan.problem
    value = problem.checked(recorder.call(problem.f, _arguments(plan, 0, problem.y0.clone())))
    if recorder.needs_second_call():
        arguments = _arguments(plan, 1, problem.y0 * (1 + 1 / 1024))
        value = problem.checked(recorder.call(problem.f, arguments))
    return recorder.recorded(problem.y0, takes_graphs), value


def _arguments(plan: Plan, index: int, y: torch.Tensor) -> list[torch.Tensor]:
    """Of f, at the output time of that index."""
    u = None if plan.samples is None else plan.samples[:, index]
    return plan.problem.arguments(plan.problem.times.item(0, index), y, u)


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
