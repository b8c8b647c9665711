"""The one entry point for Caputo initial value problems."""

import functools
import sys
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch

from .._arguments import cast, positive_number
from .fixed_step import STAGES, states_on_grid
from .grid import make_steps, states_at_times
from .problem import make_problem

P = ParamSpec("P")
R = TypeVar("R")


def outside_torch_compile(function: Callable[P, R]) -> Callable[P, R]:
    """As torch.compiler.disable, without importing the compiler for those who do not use it."""
    disabled = functools.cache(lambda: torch.compiler.disable(function))

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        if torch.compiler.is_compiling():
            return torch.compiler.disable(function)(*args, **kwargs)
        return (disabled() if "torch._dynamo" in sys.modules else function)(*args, **kwargs)

    return call


@outside_torch_compile
def solve(
    f: Callable[..., torch.Tensor],
    t: Any,
    y0: Any,
    alpha: Any,
    h: float | torch.Tensor | None = None,
    *,
    method: str | None = None,
    u: Any = None,
    dy0: Any = None,
    dtype: torch.dtype | None = None,
    native: bool | None = None,
    progress: bool = False,
) -> torch.Tensor:
    """Solve the Caputo problem D^alpha y = f(t, y) with y(t[0]) = y0.

    Args:
        f: Any callable. It gets `t` as (batch, 1), `y` as (batch, dim) and, where there is one, `u`
            as (batch, inputs), and returns the shape of `y`. With more state axes, `t` has a 1 for
            each.
        t: Increasing output times, even or not: (times,), or (batch, times) from one start.
        y0: (batch, ...); a 1-D `y0` is a batch of one. It sets the device and the default dtype.
        alpha: The order, in (0, 2]: a number, or a tensor that broadcasts to `y0`.
        h: The step. Outputs between steps are interpolated linearly. By default it is the smallest
            spacing of `t`.
        method: "pece", the default, or "euler".
        u: An input: samples at `t`, interpolated linearly, or a callable from (batch, 1) times to
            (batch, inputs).
        dy0: The initial slope, needed where `alpha` is above 1.
        dtype: Of the state and the result.
        native: None runs `f` inside the compiled loop where that is safe, False always calls it,
            and True demands the compiled loop. `last_path()` tells which ran.
        progress: Show a progress bar.

    Returns:
        (batch, times, ...), differentiable in `y0`, `dy0`, `alpha`, `u` and every tensor in `f`.

    Raises:
        SolverError: The solution became unstable or not finite.
    """
    if method is not None and (not isinstance(method, str) or method not in STAGES):
        raise ValueError(f"method must be one of {list(STAGES)}, not {method!r}")
    if native not in (None, True, False):
        raise TypeError(f"native must be None, True or False, not {native!r}")
    problem = make_problem(f, t, y0, alpha, u, dy0, dtype)
    step = None if h is None else positive_number("h", h)
    steps = make_steps(problem, step, STAGES[method or "pece"])
    states = states_on_grid(problem, steps, native, progress)
    return cast(states_at_times(problem, states, steps), problem.dtype)
