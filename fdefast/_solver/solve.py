"""The one entry point for Caputo initial value problems."""

from collections.abc import Callable
from typing import Any

import torch

from .._arguments import cast, positive_number
from .._torch_internals import ignoring_torch_compile, outside_torch_compile
from .adaptive import states_to_tolerance
from .collocation import states_by_collocation
from .fixed_step import STAGES, states_on_grid
from .grid import kept_points, make_steps, states_at_times
from .interpolation import at_places
from .path import note_path
from .plan import IMPLICIT_STAGES, make_control
from .problem import make_problem
from .structure import is_structured, packed_arguments

_ADAPTIVE = ("adaptive", "local")
METHODS = (*_ADAPTIVE, *STAGES, *IMPLICIT_STAGES)


@outside_torch_compile
def solve(
    f: Callable[..., Any],
    t: Any,
    y0: Any,
    alpha: Any,
    h: float | torch.Tensor | None = None,
    *,
    method: str | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    t0: Any = None,
    u: Any = None,
    dy0: Any = None,
    breakpoints: Any = None,
    max_step: float | None = None,
    dtype: torch.dtype | None = None,
    native: bool | None = None,
    progress: bool = False,
) -> Any:
    """Solve the Caputo problem D^alpha y = f(t, y) with y(t0) = y0.

    Args:
        f: Any callable. It gets `t` as (batch, 1), `y` as (batch, dim) and, where there is one, `u`
            as (batch, inputs), and returns the shape of `y`. With more state axes, `t` has a 1 for
            each.
        t: Increasing output times, even or not: (times,) or (batch, times). A time may repeat,
            which pads a short row.
        y0: (batch, ...); a 1-D `y0` is a batch of one. It sets the device and the default dtype.
            Or a tuple or dict of tensors that share the batch axis. Then `f` gets and returns the
            same structure, as does `solve`, and `alpha` and `dy0` may be given in it. `t` is
            shaped for the members if they have equally many axes, and is (batch, 1) otherwise.
        alpha: The order, in (0, 2]: a number, or a tensor that broadcasts to `y0`. Or a callable,
            elementwise in `t`, with values in (0, 1].
        h: A fixed step. Outputs between steps are interpolated linearly. A fixed-step method
            without `h` takes the smallest spacing of `t`.
        method: "adaptive", the default without `h`, chooses its own steps, is stable on stiff
            problems, and checks its values and gradients. "local" takes the same steps without the
            checks, for chaotic problems. With fixed steps, "pece" (the default) and "euler" are
            explicit, "trapezoid" and "l1" (the default for a callable `alpha`) implicit.
        rtol, atol: The adaptive method's error is within `rtol` of each component's largest
            magnitude, plus `atol`. Each tensor's gradient is within 10 `rtol` of its largest entry,
            or `sqrt(rtol) / 10` where `f` has kinks. By default `rtol` is 1e-4 in float32 and 1e-8
            in float64, and `atol` is 0.
        t0: The start, at or before every time of `t`. By default it is `t[0]`, in every row.
        u: An input: samples at `t`, interpolated linearly; `Held(samples)`, each of which holds
            until the next; or a callable from (batch, 1) times to (batch, inputs). Samples are
            constant before the first, and jump where a time repeats. Or a tuple of inputs, and `f`
            gets one argument for each.
        dy0: The initial slope, needed where `alpha` is above 1.
        breakpoints: Times at which `f` jumps, for the adaptive method. A compiled `f` needs none.
        max_step: A cap on the adaptive step. A called `f` needs it or `breakpoints` for a pulse
            that no output time falls into, and that is narrower than a twentieth of the span.
        dtype: Of the state and the result.
        native: None runs `f` inside the compiled loop where that is safe, False always calls it,
            and True demands the compiled loop. `last_path()` tells which ran.
        progress: Show a progress bar.

    Returns:
        (batch, times, ...), differentiable in `y0`, `dy0`, `alpha`, `u` and every tensor in `f`.

    Raises:
        SolverError: The solution blew up or became unstable, or the tolerance cannot be met.
            The backward pass raises it too, where a gradient cannot be held to its tolerance.
    """
    order = alpha if callable(alpha) else None
    control = {"rtol": rtol, "atol": atol, "breakpoints": breakpoints, "max_step": max_step}
    method = _method(method, h is not None, order is not None, control)
    if native not in (None, True, False):
        raise TypeError(f"native must be None, True or False, not {native!r}")
    layout = None
    if is_structured(y0):
        layout, f, y0, alpha, dy0 = packed_arguments(f, y0, alpha, dy0, dtype)
    problem = make_problem(f, t, y0, alpha if order is None else 1.0, u, dy0, dtype, t0)
    step = None if h is None else positive_number("h", h)
    if problem.times.shape[1] == 1:  # every time is the start
        note_path(None, native)
        states = problem.y0[:, None].clone()
    elif method in STAGES:
        steps = make_steps(problem, step, STAGES[method])
        kept = kept_points(problem, steps)
        states = states_on_grid(problem, steps, native, progress, kept)
        states = states_at_times(problem, states, steps, kept)
    elif method in IMPLICIT_STAGES:
        steps = make_steps(problem, step, IMPLICIT_STAGES[method])
        with ignoring_torch_compile:
            states = states_by_collocation(problem, order, steps, native, progress)
    else:
        wanted = make_control(problem, **control, is_checked=method == "adaptive")
        with ignoring_torch_compile:  # its code cannot be watched, nor differentiated repeatedly
            states = states_to_tolerance(problem, order, wanted, native, progress)
    if problem.places is not None:
        states = at_places(states, problem.places)
    states = cast(states, problem.dtype)
    return states if layout is None else layout.unpack(states)


def _method(method: object, has_h: bool, varies: bool, control: dict[str, Any]) -> str:
    if method is None:
        method = "adaptive" if not has_h else "l1" if varies else "pece"
    if not isinstance(method, str) or method not in METHODS:
        raise ValueError(f"method must be one of {list(METHODS)}, not {method!r}")
    if varies and method not in (*_ADAPTIVE, "l1"):
        raise ValueError(f"a callable alpha needs method 'adaptive' or 'l1', not {method!r}")
    if method in _ADAPTIVE and has_h:
        raise ValueError(f"method {method!r} chooses its own steps: drop h, or pass it as max_step")
    given = [name for name, value in control.items() if value is not None]
    if method not in _ADAPTIVE and given:
        raise ValueError(
            f"{given[0]} is for method 'adaptive', but {method!r} takes fixed steps: "
            f"drop {given[0]}, or h and method"
        )
    return method
