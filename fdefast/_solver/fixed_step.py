"""The explicit fixed-step methods, "pece" and "euler".

"pece" is the predictor-corrector of Diethelm, Ford and Freed (2002): two evaluations of f a step,
and an error of O(h^min(2, 1 + alpha)) at the end of a smooth problem. "euler" is its predictor
alone: one evaluation, O(h). Both need |df/dy| h^alpha below about 1.
"""

import contextlib
import math
from collections.abc import Callable, Iterator

import torch

from .._arguments import can_read, plain
from .._kernels.compiled_loop import Recorded, solve_compiled
from .._kernels.native import has_kernels
from .._kernels.scheme import Steps
from .._kernels.stepper import Stepper
from .._kernels.tracking import kept_in_memory
from .._recording import Recorder
from .._torch_internals import is_transformed
from .grid import inputs_on_grid
from .path import note_path, note_work
from .problem import Problem
from .stability import Solution, check_stability, not_finite
from .torch_stepper import TorchStepper

STAGES = {"pece": 2, "euler": 1}
Progress = Callable[[float], object] | None


def states_on_grid(
    problem: Problem, steps: Steps, native: bool | None, progress: bool
) -> torch.Tensor:
    """The solution at every point of the grid, (batch, steps + 1, ...)."""
    samples = problem.samples
    inputs = None if samples is None else inputs_on_grid(problem, samples, steps)
    run = _Run(problem, steps, inputs, native)
    note_path(run.refusal, native)
    with progress_bar(steps.count, "step") if progress else contextlib.nullcontext() as report:
        result = run.solution(report)
    evaluations = steps.count * steps.stages

    def integrate(problem: Problem, steps: Steps, inputs: torch.Tensor) -> Solution:
        nonlocal evaluations
        evaluations += steps.count * steps.stages
        return _Run(problem, steps, inputs, False if run.refusal else None).solution(None)

    check_stability(problem, steps, inputs, result, integrate, compiled=not run.refusal)
    note_work(steps.count, 0, evaluations)
    return result.states


@contextlib.contextmanager
def progress_bar(total: int, unit: str) -> Iterator[Progress]:
    from tqdm.auto import tqdm

    with tqdm(total=total, desc="solve", unit=unit) as bar:
        yield lambda done: bar.update(max(0, int(done * total) - bar.n))
        bar.update(total - bar.n)


def _first_weight(alpha: torch.Tensor, h: float) -> torch.Tensor:
    """h^a / Gamma(a + 1): the weight of the latest value of f in the predictor."""
    return torch.exp(alpha * math.log(h) - torch.lgamma(alpha + 1))


def _evaluation_times(steps: Steps, like: torch.Tensor) -> Iterator[torch.Tensor]:
    """The `t` of every call of f, made many at a time."""
    batch, evaluations = len(like), steps.count * steps.stages
    device = "cpu" if like.is_mps else like.device  # which has no float64
    for first in range(0, evaluations, 256):
        chunk = torch.arange(first, min(first + 256, evaluations), device=device)
        times = (steps.t0 + steps.h * steps.index(chunk).double()).to(like)
        column = times[:, None].repeat(1, batch).view(-1, *[1] * (like.ndim - 1))
        # Unlike split's, these pieces may each be changed in place.
        yield from column.unsafe_split(batch)


class _Run:
    """One pass of the scheme. `refusal` says why f is called from Python, if it is."""

    def __init__(
        self, problem: Problem, steps: Steps, inputs: torch.Tensor | None, native: bool | None
    ) -> None:
        self.problem, self.steps, self.inputs = problem, steps, inputs
        self.drift = None if problem.dy0 is None else problem.dy0 * steps.h
        self._values: list[torch.Tensor] = []  # of the evaluations that were recorded
        self._stepper: type[Stepper | TorchStepper] = Stepper
        self.refusal: str | None
        device = problem.y0.device
        if is_transformed():
            self._stepper = TorchStepper
            self.refusal = "a torch.func transform or forward-mode autograd is active"
        elif not has_kernels(device):
            self._stepper, self.refusal = TorchStepper, f"this build has no kernels for {device}"
        elif native is False:
            self.refusal = "native=False"
        else:
            with kept_in_memory():
                self.refusal = self._record(forced=bool(native))

    def solution(self, report: Progress) -> Solution:
        return Solution(*(self._call_f(report) if self.refusal else self._compiled(report)))

    def _record(self, forced: bool) -> str | None:
        """Makes the first evaluation or two. Returns why the rest cannot be compiled, if so."""
        problem, steps, recorder = self.problem, self.steps, Recorder()

        def evaluate(arguments: list[torch.Tensor]) -> None:
            self._values.append(problem.checked(recorder.call(problem.f, arguments)))

        y0 = problem.y0
        u = [None, None] if self.inputs is None else self.inputs[:, :2].unbind(1)
        evaluate(problem.arguments(steps.t0, y0.clone(), u[0]))
        if recorder.needs_second_call():
            base = y0 if self.drift is None else y0 + self.drift
            weight = _first_weight(problem.alpha.to(y0.dtype), steps.h)
            evaluate(problem.arguments(steps.time(1), base.addcmul(weight, self._values[0]), u[1]))
        recorded = recorder.recorded(y0)
        if isinstance(recorded, str):
            return recorded
        if not y0.is_cpu and recorded.program.graph.needs_cpu:
            return "it calls mittag_leffler, which the compiled loop has on the CPU only"
        if not forced and recorded.program.loses_to_torch(y0):
            return "it is so large that torch's own kernels are faster"
        self._recorded: Recorded = recorded
        self._recorder = recorder
        self._values.clear()
        return None

    def _compiled(self, report: Progress) -> tuple[torch.Tensor, torch.Tensor]:
        y0, alpha = self.problem.y0, self.problem.alpha
        results = solve_compiled(
            self._recorded, self.steps, y0, self.drift, alpha, self.inputs, report
        )
        self._recorder.confirm(self.problem.f)
        return results

    def _call_f(self, report: Progress) -> tuple[torch.Tensor, torch.Tensor]:
        problem, steps = self.problem, self.steps
        stepper = self._stepper(steps, problem.y0, self.drift, problem.alpha)
        inputs = (
            None if self.inputs is None else self.inputs.expand(len(problem.y0), -1, -1).unbind(1)
        )
        point, evaluations = problem.y0.clone(), steps.count * steps.stages
        for evaluation, time in enumerate(_evaluation_times(steps, point)):
            if evaluation < len(self._values):
                value = self._values[evaluation]
            elif inputs:
                u = inputs[steps.index(evaluation)].clone()  # f may change it in place
                value = problem.checked(problem.f(time, point, u))
            else:
                value = problem.checked(problem.f(time, point))
            point = stepper.advance(value)
            if report:
                report(evaluation / evaluations)
            # NaN stays in the history for good, so a rare look is enough to stop early.
            if evaluation % 2048 == 2047 and can_read(point) and not plain(point).isfinite().all():
                raise not_finite(problem, steps, stepper.states_so_far())
        return stepper.finish()
