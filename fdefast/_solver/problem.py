"""Checks solve's arguments, once, and holds them in the form that the methods trust."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from .._arguments import as_tensor, broadcasts, can_read, cast, extremes, plain, real_tensor
from .._torch_internals import outside_torch_func

Times = NDArray[np.float64]
_WORKING_DTYPES = {
    torch.float16: torch.float32,
    torch.bfloat16: torch.float32,
    torch.float32: torch.float32,
    torch.float64: torch.float64,
}


class Problem(NamedTuple):
    f: Callable[..., object]  # takes u only where there are `samples`
    times: Times  # (1 or batch, times), all from the same start
    time_eps: float  # the relative rounding of the times as they were given
    unevenness: float  # the farthest that a time is from an even grid; inf for times per sample
    y0: torch.Tensor  # (batch, ...), contiguous, in the working dtype
    dy0: torch.Tensor | None  # like y0; zero where the order is at most 1
    alpha: torch.Tensor  # broadcasts to y0
    samples: torch.Tensor | None  # of u: (1 or batch, times, inputs)
    dtype: torch.dtype  # of the result

    def arguments(self, t: float, y: torch.Tensor, u: torch.Tensor | None) -> list[torch.Tensor]:
        """What f takes. It may change them in place, so y must be its to keep."""
        time = y.new_full((y.shape[0], *[1] * (y.ndim - 1)), t)
        return [time, y] if u is None else [time, y, u.expand(y.shape[0], -1).clone()]

    def checked(self, value: object) -> torch.Tensor:
        """What f returned, in the working dtype."""
        y0 = self.y0
        if not isinstance(value, torch.Tensor) or value.dtype.is_complex:
            got = "a complex one" if isinstance(value, torch.Tensor) else type(value).__name__
            raise TypeError(f"f must return a real tensor, not {got}")
        if value.shape != y0.shape:
            raise ValueError(
                f"f must return the shape of y, {tuple(y0.shape)}, not {tuple(value.shape)}"
            )
        return value if value.dtype is y0.dtype and value.device == y0.device else value.to(y0)


def make_problem(
    f: Any, t: Any, y0: Any, alpha: Any, u: Any, dy0: Any, dtype: torch.dtype | None
) -> Problem:
    if not callable(f):
        raise TypeError(f"f must be callable, not {type(f).__name__}")
    state = _state(y0)
    if dtype is None:
        typed = hasattr(y0, "dtype") and state.is_floating_point()
        dtype = state.dtype if typed else torch.get_default_dtype()
    if not isinstance(dtype, torch.dtype) or dtype not in _WORKING_DTYPES:
        raise ValueError(f"dtype must be one of {list(_WORKING_DTYPES)}, not {dtype!r}")
    if state.numel() == 0:
        raise ValueError(f"y0 is empty: its shape is {tuple(state.shape)}")
    if state.ndim < 2:
        state = state.reshape(1, -1)
    state = cast(state, _WORKING_DTYPES[dtype]).contiguous()
    if len(state) == 1 and state.stride(0) != state.numel():  # it would set f's first call apart
        state = state.clone(memory_format=torch.contiguous_format)

    time_eps, times, unevenness = _times(t, state.shape[0])
    order, highest = _order(alpha, state)
    samples = None
    if dtype is not state.dtype:
        f = _in_dtype(f, dtype)
    if callable(u):
        f = _with_input(f, u)
    elif u is not None:
        samples = _samples(u, state, times.shape[1])
    slope = _slope(dy0, state, order, highest)
    return Problem(f, times, time_eps, unevenness, state, slope, order, samples, dtype)


def _state(y0: Any) -> torch.Tensor:
    try:
        return real_tensor("y0", y0)
    except TypeError as error:
        if isinstance(y0, list | tuple) and any(isinstance(x, torch.Tensor) for x in y0):
            raise TypeError(
                "y0 holds tensors that do not make one array: join them with torch.stack, or "
                "pass a tuple or dict of tensors that share the batch axis"
            ) from error
        raise


def _times(t: Any, batch: int) -> tuple[float, Times, float]:
    t = real_tensor("t", t)
    if t.requires_grad and torch.is_grad_enabled():
        raise ValueError("t requires a gradient, which solve does not give: pass t.detach()")
    if not can_read(t):
        raise ValueError("t must be on the CPU while a CUDA graph is being captured")
    eps = torch.finfo(t.dtype if t.is_floating_point() else torch.float64).eps
    shape = tuple(t.shape)
    if len(shape) > 1 and shape[-1] == 1:
        shape = shape[:-1]
    if len(shape) not in (1, 2) or shape[:-1] not in ((), (1,), (batch,)):
        raise ValueError(
            f"t must have shape (times,) or (batch, times), with or without a last axis of 1, "
            f"for a batch of {batch}; got {tuple(t.shape)}"
        )
    if shape[-1] < 2:
        raise ValueError("t must hold the initial time and at least one more")
    t = plain(t)
    if t.numel() != math.prod(shape):
        raise ValueError("t cannot be mapped over with vmap: give it as (batch, times)")
    with outside_torch_func():
        values = (t.double() if t.dtype is torch.bfloat16 else t).numpy(force=True)
    # A training loop brings the same few times again and again.
    check = _checked_times if values.size > 20_000 else _remembered_times
    return eps, *check(values.tobytes(), values.dtype, shape[-1])


def _checked_times(data: bytes, dtype: np.dtype[Any], count: int) -> tuple[Times, float]:
    """The times as (1 or batch, count), and their unevenness."""
    times = np.frombuffer(data, dtype).astype(np.float64).reshape(-1, count)
    times.flags.writeable = False
    if len(times) > 1 and (times == times[0]).all():
        times = times[:1]
    unevenness = math.inf
    if (
        len(times) == 1
        and 0 < (spacing := (times.item(-1) - times.item(0)) / (count - 1)) < math.inf
    ):
        gaps = np.arange(count) * spacing - times[0] + times.item(0)
        unevenness = np.abs(gaps, out=gaps).max().item()
        if unevenness < spacing / 2:  # so they are finite and increasing
            return times, unevenness
    increasing = times[:, 1:] > times[:, :-1]
    if not increasing.all() or not math.isfinite(float(times[:, -1].max()) - float(times[0, 0])):
        row, at = np.unravel_index(
            np.argmin(increasing & np.isfinite(times[:, 1:])), increasing.shape
        )
        raise ValueError(
            f"t must be finite and strictly increasing, but {times[row, at + 1]} follows "
            f"{times[row, at]} at index {at + 1}"
        )
    if (times[:, 0] != times[0, 0]).any():
        raise ValueError("t must start at the same time in every row of the batch")
    return times, unevenness


_remembered_times = functools.lru_cache(maxsize=16)(_checked_times)


def _order(alpha: Any, y0: torch.Tensor) -> tuple[torch.Tensor, float]:
    """The order as a tensor on y0's device, and its largest value."""
    if isinstance(alpha, float | int):
        lowest = highest = float(alpha)
        # Apple's GPUs have no float64.
        dtype = y0.dtype if y0.is_mps else torch.float64
        order = y0.new_full((), highest, dtype=dtype)
    else:
        order = real_tensor("alpha", alpha)
        if order.numel() == 1 and order.ndim:
            order = order.reshape(())
        if not broadcasts(order.shape, y0.shape):
            raise ValueError(
                f"alpha must be one number or broadcast to y0's shape {tuple(y0.shape)}, "
                f"not shape {tuple(order.shape)}"
            )
        lowest, highest = extremes(order) if can_read(order) else (1.0, 1.0)
        if order.device != y0.device or not order.is_floating_point():
            order = order.to(y0)
    if not 0 < lowest <= highest <= 2:
        raise ValueError(f"alpha must lie in (0, 2], not {highest if lowest > 0 else lowest}")
    return order, highest


def _slope(dy0: Any, y0: torch.Tensor, alpha: torch.Tensor, highest: float) -> torch.Tensor | None:
    if dy0 is None:
        if highest > 1:
            raise ValueError(
                f"alpha is {highest:.9g}: an order above 1 needs the initial slope, dy0"
            )
        return None
    slope = real_tensor("dy0", dy0).to(y0)
    if not broadcasts(slope.shape, y0.shape):
        raise ValueError(
            f"dy0 must broadcast to y0's shape {tuple(y0.shape)}, not shape {tuple(slope.shape)}"
        )
    return torch.where(alpha > 1, slope.expand(y0.shape), 0).contiguous()


def _samples(u: Any, y0: torch.Tensor, times: int) -> torch.Tensor:
    given = as_tensor("u", u)
    given = samples = real_tensor(
        "u", given.to(y0) if given.dtype is torch.bool else given
    )  # a switch
    if given.ndim == 1:
        samples = given[None, :, None]
    elif given.ndim == 2:  # where both readings fit, (times, inputs) holds, as in FDEint
        samples = given[None] if given.shape[0] == times else given[:, :, None]
    fits = samples.ndim == 3 and samples.shape[0] in (1, len(y0)) and samples.shape[1] == times
    if not fits or samples.numel() == 0:
        raise ValueError(
            "u must have shape (times,), (times, inputs), (batch, times) or "
            "(batch, times, inputs), "
            f"for {times} times and a batch of {len(y0)}; got {tuple(given.shape)}"
        )
    if can_read(samples) and not plain(samples).isfinite().all():
        raise ValueError("u must be finite: fill in its missing samples")
    return samples.to(y0)


def _with_input(f: Callable[..., object], u: Callable[..., object]) -> Callable[..., object]:
    def driven(t: torch.Tensor, y: torch.Tensor) -> object:
        value = u(t.reshape(-1, 1))
        if not isinstance(value, torch.Tensor):
            raise TypeError(f"u must return a tensor, not {type(value).__name__}")
        if value.ndim != 2 or value.shape[0] != y.shape[0]:
            raise ValueError(
                f"u must return shape (batch, inputs) for a batch of {y.shape[0]}, "
                f"not {tuple(value.shape)}"
            )
        return f(t, y, value.to(y.device, y.dtype))

    return driven


def _in_dtype(f: Callable[..., object], dtype: torch.dtype) -> Callable[..., object]:
    return lambda *arguments: f(*(argument.to(dtype) for argument in arguments))
