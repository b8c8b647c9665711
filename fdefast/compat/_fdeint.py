"""FDEint 0.1.2's interface over fdefast's solver."""

import math
from collections.abc import Callable
from typing import Any

import torch

from .._arguments import positive_number
from .._kernels.scheme import Steps
from .._solver.fixed_step import STAGES, states_on_grid
from .._solver.grid import check_size, grid_times, states_at_times
from .._solver.interpolation import interpolate
from .._solver.problem import Problem, make_problem
from .._torch_internals import outside_torch_compile
from ._warnings import warn


@outside_torch_compile
def FDEint(
    f: Callable[..., torch.Tensor],
    t: torch.Tensor,
    y0: torch.Tensor,
    alpha: Any,
    h: Any = None,
    dtype: torch.dtype = torch.float32,
    DEBUG: bool = False,
    return_internals: bool = False,
    u: torch.Tensor | None = None,
    u_fn: Callable[[torch.Tensor], torch.Tensor] | None = None,
) -> Any:
    """Solve by PECE on the grid that FDEint would choose.

    Unlike `fdefast.solve`, this works in float32 by default, and shrinks `h` to the smallest
    spacing of `t`. `DEBUG` shows a progress bar. With `return_internals`, the grid's times,
    (batch, points), and its states follow the solution. Where FDEint would return garbage, this
    raises SolverError.
    """
    if u is not None and u_fn is not None:
        raise ValueError("give u or u_fn, not both")
    if u_fn is not None and not callable(u_fn):
        raise TypeError(f"u_fn must be callable, not {type(u_fn).__name__}")
    if dtype not in (torch.float32, torch.float64):
        raise ValueError(f"dtype must be torch.float32 or torch.float64, not {dtype!r}")
    if isinstance(t, torch.Tensor):
        t = t.detach().to(dtype)
    problem = make_problem(f, t, y0, alpha, u if u_fn is None else u_fn, None, dtype)
    if problem.places is not None:
        raise ValueError("t must be strictly increasing; fdefast.solve takes times that repeat")
    steps = check_size(problem, _fdeint_steps(problem, h), "the step")
    states = states_on_grid(problem, steps, None, DEBUG)
    solution = states_at_times(problem, states, steps)
    if not return_internals:
        return solution
    times = torch.from_numpy(grid_times(steps)).to(states)
    return solution, times.repeat(len(states), 1), states


def _fdeint_steps(problem: Problem, h: Any) -> Steps:
    """The count of steps depends on rounding in the state's dtype, so that is followed here."""
    times = torch.tensor(problem.times, dtype=problem.dtype, device="cpu")
    step = times.diff().min()
    if h is not None:
        asked = step.new_tensor(positive_number("h", h))
        if asked > step * (1 + 1e-5):
            message = "h is longer than the smallest spacing of t, and is reduced to it"
            warn(message)
        else:
            step = asked
    span = times[:, -1].max() - times[0, 0]
    ratio, t0 = min(float(span / step), 1e300), float(times[0, 0])
    count = round(ratio)
    if abs(ratio - count) <= 32 * torch.finfo(problem.dtype).eps * count:
        return Steps(t0, float(span) / count, count, STAGES["pece"])
    return Steps(t0, float(step), math.ceil(ratio), STAGES["pece"])


def get_outputs(
    y_internal: torch.Tensor, t_internal: torch.Tensor, t: torch.Tensor
) -> torch.Tensor:
    """The states of `return_internals` at the times `t`, (batch, times, 1)."""
    return interpolate(y_internal, t_internal.contiguous(), t.squeeze(-1).to(t_internal))
