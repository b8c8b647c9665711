"""One pass of an explicit scheme, with f compiled or called."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch

from .._kernels.compiled_loop import Recorded, solve_compiled
from .._kernels.graph_field import GraphProgram
from .._kernels.graph_loop import solve_on_graph
from .._kernels.native import has_kernels
from .._kernels.scheme import Modes, Scheme, are_by_evaluation
from .._kernels.stepper import Stepper
from .._kernels.tableau import Tableau
from .._kernels.tracking import kept_in_memory
from .._recording import Recorder
from .._torch_internals import is_transformed
from .problem import Problem
from .progress import Progress
from .torch_stepper import TorchStepper, TorchTableauStepper

AnyStepper = Stepper | TorchStepper | TorchTableauStepper
_CHUNK = 256  # evaluations whose times are made at once
_FINITE_CHECKS = 2048  # evaluations apart. NaN stays in the history, so a rare look is enough.


class Solution(NamedTuple):
    states: torch.Tensor  # (batch, outputs, ...)
    growth: torch.Tensor  # the fields of Growth, stacked


def torch_only(device: torch.device) -> str | None:
    """Why the kernels cannot be used, if so."""
    if is_transformed():
        return "a torch.func transform or forward-mode autograd is active"
    return None if has_kernels(device) else f"this build has no kernels for {device}"


def loop_refusal(recorded: Recorded, y0: torch.Tensor, forced: bool) -> str | None:
    """Why a recorded f should still be called, in a solve on y0's device."""
    if not y0.is_cpu and recorded.program.graph.needs_cpu:
        return "it calls mittag_leffler, which the compiled loop has on the CPU only"
    if not forced and recorded.program.loses_to_torch(y0):
        return "it is so large that torch's own kernels are faster"
    return None


def run_compiled(
    recorded: Recorded,
    scheme: Scheme,
    y0: torch.Tensor,
    drift: torch.Tensor | None,
    inputs: torch.Tensor | None,
    report: Progress,
) -> Solution:
    loop = solve_on_graph if isinstance(recorded.program, GraphProgram) else solve_compiled
    return Solution(*loop(recorded, scheme, y0, drift, inputs, report))


def run_called(
    problem: Problem,
    scheme: Scheme,
    drift: torch.Tensor | None,
    inputs: torch.Tensor | None,
    report: Progress,
    known: Sequence[torch.Tensor] = (),
    check: Callable[[torch.Tensor, AnyStepper, int], object] | None = None,
) -> Solution:
    """`known` are the first values of f. `check` sees a point now and then, and may raise."""
    y0 = problem.y0
    stepper: AnyStepper
    if not torch_only(y0.device):
        stepper = Stepper(scheme, y0, drift)
    elif isinstance(scheme, Modes):
        stepper = TorchStepper(scheme, y0, drift)
    else:
        assert isinstance(scheme, Tableau)
        stepper = TorchTableauStepper(scheme, y0, drift)
    at_nodes = None if inputs is None else inputs.expand(len(y0), -1, -1).unbind(1)
    by_evaluation = are_by_evaluation(inputs, scheme)
    point = y0 if known else y0.clone()
    for evaluation, time in enumerate(_evaluation_times(scheme, y0)):
        if evaluation < len(known):
            value = known[evaluation]
        elif at_nodes:
            index = evaluation if by_evaluation else scheme.index(evaluation)
            u = at_nodes[index].clone()  # f may change it in place
            value = problem.checked(problem.f(time, point, u))
        else:
            value = problem.checked(problem.f(time, point))
        point = stepper.advance(value)
        if report:
            report(evaluation / scheme.evaluations)
        if check and (evaluation + 1) % _FINITE_CHECKS == 0 and evaluation + 1 < scheme.evaluations:
            check(point, stepper, max(0, scheme.index(evaluation - _FINITE_CHECKS)))
    return Solution(*stepper.finish())


def _evaluation_times(scheme: Scheme, like: torch.Tensor) -> Iterator[torch.Tensor]:
    """The `t` of every call of f, made many at a time."""
    batch, device = len(like), "cpu" if like.is_mps else like.device  # which has no float64
    for first in range(0, scheme.evaluations, _CHUNK):
        chunk = torch.arange(first, min(first + _CHUNK, scheme.evaluations), device=device)
        times = scheme.times(scheme.index(chunk)).to(like)
        column = times[:, None].repeat(1, batch).view(-1, *[1] * (like.ndim - 1))
        # Unlike split's, these pieces may each be changed in place.
        yield from column.unsafe_split(batch)


class Run:
    """A pass whose first evaluations are recorded. `refusal` says why f is called, if it is."""

    def __init__(
        self,
        problem: Problem,
        scheme: Scheme,
        drift: torch.Tensor | None,
        inputs: torch.Tensor | None,
        native: bool | None,
    ) -> None:
        self.problem, self.scheme, self.drift, self.inputs = problem, scheme, drift, inputs
        self._values: list[torch.Tensor] = []  # of the evaluations that were recorded
        self.refusal = torch_only(problem.y0.device)
        if self.refusal:
            return
        if native is False:
            self.refusal = "native=False"
        else:
            with kept_in_memory():
                self.refusal = self._record(forced=bool(native))

    def solution(
        self, report: Progress, check: Callable[[torch.Tensor, AnyStepper, int], object]
    ) -> Solution:
        problem, scheme = self.problem, self.scheme
        if self.refusal:
            return run_called(problem, scheme, self.drift, self.inputs, report, self._values, check)
        result = run_compiled(self._recorded, scheme, problem.y0, self.drift, self.inputs, report)
        self._recorder.confirm(problem.f)
        return result

    def evaluate(self, recorder: Recorder, arguments: list[torch.Tensor]) -> torch.Tensor:
        return self.problem.checked(recorder.call(self.problem.f, arguments))

    def _record(self, forced: bool) -> str | None:
        """Makes the first evaluation or two. Returns why the rest cannot be compiled, if so."""
        problem, scheme, recorder = self.problem, self.scheme, Recorder()

        def evaluate(arguments: list[torch.Tensor]) -> None:
            self._values.append(self.evaluate(recorder, arguments))

        y0 = problem.y0
        u = [None, None] if self.inputs is None else self.inputs[:, :2].unbind(1)
        evaluate(problem.arguments(scheme.time(0), y0.clone(), u[0]))
        if recorder.needs_second_call():
            first = (y0, self.drift, self._values[0])
            evaluate(problem.arguments(scheme.time(1), scheme.first_point(*first), u[1]))
        recorded = recorder.recorded(y0, takes_graphs=True)
        if isinstance(recorded, str):
            return recorded
        if refusal := loop_refusal(recorded, y0, forced):
            return refusal
        self._recorded: Recorded = recorded
        self._recorder = recorder
        self._values.clear()
        return None
