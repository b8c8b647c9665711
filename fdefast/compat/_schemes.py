"""Chooses the form in which the solver runs one of torchfde's methods.

None is judged for stability. In a network the step is part of the architecture, and the second
solves of that check would cost time and move batch norm's statistics.
"""

import numpy as np
from torch import Tensor

from .._kernels.scheme import Steps
from .._solver.explicit import Run
from .._solver.fixed_step import STAGES, states_on_grid
from .._solver.problem import Problem
from .._solver.tuning import MOST_DIRECT_STEPS
from ._weights import ADAMS, Method, convolution, recurrence

# Of the states where f is 0. If f holds that growth down, a sum over its values cancels as much.
_MOST_FREE_GROWTH = 10.0


def states_by(
    method: Method, problem: Problem, steps: Steps, kept: np.ndarray | None, kind: type[Run]
) -> Tensor:
    if _suits_modes(method, steps):
        problem = problem._replace(alpha=method.orders[0].to(problem.alpha))
        return states_on_grid(problem, steps, None, False, kept, kind=kind, is_judged=False)
    weights = convolution(method, steps)
    if method.name.startswith("gl") and not weights.start.abs().max() <= _MOST_FREE_GROWTH:
        return _states_by_recurrence(method, problem, steps, kept)
    return states_on_grid(problem, steps, None, False, kept, weights, kind)


def _suits_modes(method: Method, steps: Steps) -> bool:
    """Whether it is a long solve by "euler" or "pece", which the solver sums in linear time."""
    return (
        method.name in ADAMS
        and steps.stages in STAGES.values()
        and method.memory == steps.count > MOST_DIRECT_STEPS
        and method.orders.item() <= 1
        and not method.h.requires_grad
    )


def _states_by_recurrence(
    method: Method, problem: Problem, steps: Steps, kept: np.ndarray | None
) -> Tensor:
    times: list[Tensor] = []

    def state_then_f(t: Tensor, y: Tensor) -> object:
        if times:
            return problem.f(times.pop(), y)
        times.append(t)
        return y

    doubled, weights = Steps(steps.t0, steps.h, steps.count, 2), recurrence(method, steps.count)
    return states_on_grid(problem._replace(f=state_then_f), doubled, False, False, kept, weights)
