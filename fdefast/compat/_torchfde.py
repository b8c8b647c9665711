"""torchfde's interface over fdefast's solver."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._arguments import positive_number, real_tensor
from .._kernels.scheme import Steps
from .._recording import shared_time
from .._solver.errors import SolverError
from .._solver.explicit import Run
from .._solver.grid import check_size
from .._solver.problem import make_problem
from .._torch_internals import ignoring_torch_compile, outside_torch_compile
from ._recomputation import RecomputingRun
from ._schemes import states_by
from ._state import state_of
from ._warnings import warn
from ._weights import METHODS, Method

_OPTIONS = ("memory", "return_history", "multi_coefficient", "corrector_step")


@outside_torch_compile
def fdeint(
    func: Callable[..., Any],
    y0: Any,
    beta: Any,
    t: Any,
    step_size: Any,
    method: str,
    options: Mapping[str, Any] | None = None,
) -> Any:
    """Solve D^beta y = func(t, y) from 0 to `t`, on the grid and by the scheme of torchfde.

    Args:
        func: Any callable. It gets `t` as a 0-d tensor, and a state like `y0`.
        y0: A tensor of any shape, or a tuple of tensors.
        beta: The order. For "glmulti", one for each term.
        t: The last time.
        step_size: There are `int(t / step_size)` equal steps, with Python numbers as float32.
        method: "predictor", "corrector" and "l1" take Caputo's derivative. "gl", "trap" and
            "glmulti" take Riemann-Liouville's. An ending "-f" or "-o" changes nothing.
        options: `memory`, the steps that are remembered (-1 for all); `return_history`;
            `multi_coefficient`, the weights of the terms of "glmulti"; `corrector_step`, the
            corrections in each step of "corrector".

    Returns:
        The state at `t` or, with `return_history`, all states along a new first axis. It is
        differentiable in `y0`, `beta`, `t`, `multi_coefficient` and every tensor in `func`.

    Raises:
        SolverError: The solution is not finite.
    """
    return _solve(func, y0, beta, t, step_size, method, options, Run)


@outside_torch_compile
def fdeint_adjoint(
    func: Callable[..., Any],
    y0: Any,
    beta: Any,
    t: Any,
    step_size: Any,
    method: str,
    options: Mapping[str, Any] | None = None,
) -> Any:
    """`fdeint` in less memory: the backward pass calls `func` again, and gets the same gradients.

    Those calls see the random numbers and the buffers that the first ones saw, and leave both as
    they were. If `func` then gives another value, the backward pass raises RuntimeError.
    """
    if not torch.is_grad_enabled():
        return _solve(func, y0, beta, t, step_size, method, options, Run)
    with ignoring_torch_compile:  # which would hide the tensors that func uses and changes
        return _solve(func, y0, beta, t, step_size, method, options, RecomputingRun)


def _solve(
    func: Any, y0: Any, beta: Any, t: Any, step_size: Any, name: Any, options: Any, kind: type[Run]
) -> Any:
    if not callable(func):
        raise TypeError(f"func must be callable, not {type(func).__name__}")
    name, options, state = _method_name(name), _options(options), state_of(y0)
    corrections = (
        _count("corrector_step", options, least=0, default=1) if name == "corrector" else 0
    )
    steps = _steps(t, step_size, 1 + corrections)
    memory = _memory(options, steps.count)
    orders, coefficients = _terms(name, beta, options.get("multi_coefficient"))
    end = steps.time(steps.count)
    # The grid moves with its end. This factor is 1, and carries the gradient.
    stretch = _float64("t", t)[0] / end if isinstance(t, Tensor) and t.requires_grad else None

    def f(time: Tensor, y: Tensor) -> Tensor:
        time = shared_time(time) if stretch is None else shared_time(time) * stretch.to(time)
        return state.pack(func(time, state.unpack(y)))

    h = orders.new_tensor(steps.h) if stretch is None else steps.h * stretch
    problem = make_problem(f, (0.0, end), state.pack(y0), 1.0, None, None, state.working_dtype)
    check_size(problem, steps, "step_size")
    kept = None if options.get("return_history") else np.array([0, steps.count])
    try:
        states = states_by(
            Method(name, memory, h, orders, coefficients), problem, steps, kept, kind
        )
    except SolverError as error:
        error.add_note("Those methods are fdefast.solve's. With torchfde's, lower step_size.")
        raise
    return state.history(states) if kept is None else state.last(states)


def _method_name(method: Any) -> str:
    name = method[:-2] if isinstance(method, str) and method.endswith(("-f", "-o")) else method
    if name not in METHODS:
        raise ValueError(
            f"method must be one of {list(METHODS)}, with or without '-f' or '-o', not {method!r}"
        )
    return name


def _options(options: Any) -> Mapping[str, Any]:
    if options is None:
        return {}
    if not isinstance(options, Mapping):
        raise TypeError(f"options must be a dict, not {type(options).__name__}")
    if unknown := [key for key in options if key not in _OPTIONS]:
        message = f"the options {unknown} are ignored: the known ones are {list(_OPTIONS)}"
        warn(message)
    return options


def _count(name: str, options: Mapping[str, Any], least: int, default: int) -> int:
    if (value := options.get(name)) is None:
        return default
    numbers = real_tensor(name, value).flatten().tolist()
    if len(numbers) != 1 or not (numbers[0] >= least and numbers[0] % 1 == 0):
        raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}")
    return int(numbers[0])


def _memory(options: Mapping[str, Any], count: int) -> int:
    memory = options.get("memory")
    if memory is None or real_tensor("memory", memory).flatten().tolist() in ([-1], [np.inf]):
        return count
    return min(count, _count("memory", options, least=1, default=count))


def _steps(t: Any, step_size: Any, stages: int) -> Steps:
    """The count depends on rounding, so the division is done in the dtypes that torchfde uses."""
    end, step = positive_number("t", t), positive_number("step_size", step_size)
    span, size = (
        x.detach().cpu()
        if isinstance(x, Tensor)
        else torch.tensor(number, dtype=torch.float32, device="cpu")
        for x, number in ((t, end), (step_size, step))
    )
    if not size < span:
        raise ValueError(f"step_size must be less than t, but they are {step:.9g} and {end:.9g}")
    ratio = (span / size).item()
    count = int(min(ratio if ratio < np.inf else end / step, 1e300))
    return Steps(0.0, end / count, count, stages)


def _terms(name: str, beta: Any, coefficients: Any) -> tuple[Tensor, Tensor]:
    """The orders and their coefficients."""
    orders = _float64("beta", beta)
    values = orders.tolist()
    if not values or (len(values) > 1 and name != "glmulti"):
        raise ValueError(
            f"beta must be one number, or one for each term of 'glmulti', but {name!r} got "
            f"{len(values)}"
        )
    highest = max(positive_number("beta", value) for value in values)
    if highest > 1:
        if name in ("l1", "trap"):
            raise ValueError(f"{name!r} needs beta in (0, 1], not {highest:.9g}")
        message = "beta is above 1, but y0 is the only initial value: the others are taken as 0"
        warn(message)
    if coefficients is None or name != "glmulti":
        return orders, torch.ones_like(orders)
    coefficients = _float64("multi_coefficient", coefficients)
    if len(coefficients) != len(orders):
        raise ValueError(
            f"multi_coefficient must have one number for each of beta's {len(orders)}, "
            f"not {len(coefficients)}"
        )
    if not coefficients.isfinite().all() or not coefficients.any():
        raise ValueError(
            f"multi_coefficient must be finite and not all 0, not {coefficients.tolist()}"
        )
    return orders, coefficients


def _float64(name: str, value: Any) -> Tensor:
    """A vector on the CPU."""
    return real_tensor(name, value).to("cpu", torch.float64).flatten()
