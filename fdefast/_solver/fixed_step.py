"""The explicit fixed-step methods, "pece" and "euler".

"pece" is the predictor-corrector of Diethelm, Ford and Freed (2002): two evaluations of f a step,
and an error of O(h^min(2, 1 + alpha)) at the end of a smooth problem. "euler" is its predictor
alone: one evaluation, O(h). Both need |df/dy| h^alpha below about 1.
"""

import contextlib

import numpy as np
import torch

from .._arguments import can_read, plain
from .._kernels.scheme import Modes, Scheme, Steps
from .._kernels.tableau import Convolution, Tableau
from . import tuning
from .explicit import AnyStepper, Run, Solution, torch_only
from .grid import inputs_on_grid
from .input_jumps import BothSides, held_on_grid
from .path import note_path, note_work
from .problem import Problem
from .progress import Progress, progress_bar
from .stability import check_stability, not_finite, steps_before
from .weights import even_tableau

STAGES = {"pece": 2, "euler": 1}


def states_on_grid(
    problem: Problem,
    steps: Steps,
    native: bool | None,
    progress: bool,
    kept: np.ndarray | None = None,
    weights: Convolution | None = None,
    kind: type[Run] = Run,
    is_judged: bool = True,
) -> torch.Tensor:
    """The solution at the points of the grid, (batch, points, ...).

    `kept` lists the points, from the first to the last, if not all are wanted. `weights` replace
    those of "euler" or "pece"; such a scheme is not judged for stability.
    """
    is_judged = is_judged and weights is None
    inputs: torch.Tensor | None
    if problem.jumps and steps.stages == 2:
        sides = BothSides(problem, problem.jumps, steps)
        problem, inputs = sides.problem(is_called=False), sides.at_points
        run = _run(problem, steps, sides.at_evaluations, native, kept, weights, is_judged, kind)
        run.problem = problem = sides.problem(is_called=bool(run.refusal))
    else:
        inputs = _inputs(problem, steps)
        run = _run(problem, steps, inputs, native, kept, weights, is_judged, kind)
    note_path(run.refusal, native)
    with progress_bar(steps.count, "step") if progress else contextlib.nullcontext() as report:
        result = _solution(run, steps, report)
    evaluations = steps.count * steps.stages

    def integrate(problem: Problem, steps: Steps, inputs: torch.Tensor) -> Solution:
        nonlocal evaluations
        evaluations += steps.count * steps.stages
        again = _run(
            problem, steps, inputs, False if run.refusal else None, None, weights, is_judged
        )
        return _solution(again, steps, None)

    check_stability(problem, steps, inputs, result, integrate, not run.refusal, is_judged)
    note_work(steps.count, 0, evaluations)
    return result.states


def _inputs(problem: Problem, steps: Steps) -> torch.Tensor | None:
    if problem.jumps:
        return held_on_grid(problem, steps)
    return None if problem.samples is None else inputs_on_grid(problem, problem.samples, steps)


def _run(
    problem: Problem,
    steps: Steps,
    inputs: torch.Tensor | None,
    native: bool | None,
    kept: np.ndarray | None,
    weights: Convolution | None,
    is_judged: bool,
    kind: type[Run] = Run,
) -> Run:
    scheme: Scheme
    if weights is not None:
        scheme = Tableau.of_convolution(steps, weights, kept)
    elif _sums_directly(problem, steps):
        scheme = even_tableau(steps, problem.alpha, kept, is_judged)
    else:
        scheme = Modes(steps, problem.alpha, kept)
    drift = None if problem.dy0 is None else problem.dy0 * steps.h
    return kind(problem, scheme, drift, inputs, native)


def _sums_directly(problem: Problem, steps: Steps) -> bool:
    y0, alpha = problem.y0, problem.alpha
    return (
        y0.numel() >= tuning.LARGE_STATE
        and steps.count <= tuning.MOST_DIRECT_STEPS
        and alpha.ndim == 0
        and can_read(y0)  # the table is made on the CPU
        and not torch_only(y0.device)
    )


def _solution(run: Run, steps: Steps, report: Progress) -> Solution:
    def check(point: torch.Tensor, stepper: AnyStepper, last_checked: int) -> None:
        if can_read(point) and not plain(point).isfinite().all():
            if run.scheme.outputs > steps.count:
                last_checked = steps_before(~stepper.states_so_far().isfinite())
            raise not_finite(run.problem, steps, last_checked)

    return run.solution(report, check)
