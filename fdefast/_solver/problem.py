"""Checks solve's arguments, once, and holds them in the form that the methods trust."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from .._arguments import broadcasts, can_read, cast, extremes, real_tensor
from .._kernels.graph import Indices
from .inputs import Jumps, Sampled, on_timeline, read_inputs, side_by_side
from .times import Times as Times
from .times import make_timeline, read_times

_WORKING_DTYPES = {
    torch.float16: torch.float32,
    torch.bfloat16: torch.float32,
    torch.float32: torch.float32,
    torch.float64: torch.float64,
}


class Problem(NamedTuple):
    f: Callable[..., object]  # takes u only where there are `samples`
    times: Times  # (1 or batch, times), from the same start. Only a short row's last one repeats.
    time_eps: float  # the relative rounding of the times as they were given
    unevenness: float  # the farthest that a time is from an even grid; inf for times per sample
    y0: torch.Tensor  # (batch, ...), contiguous, in the working dtype
    dy0: torch.Tensor | None  # like y0; zero where the order is at most 1
    alpha: torch.Tensor  # broadcasts to y0
    samples: torch.Tensor | None  # of u: (1 or batch, times, inputs)
    dtype: torch.dtype  # of the result
    # Of the sampled input. A method must then end its steps at them, or use input_jumps.py.
    jumps: Jumps | None = None
    places: Indices | None = None  # of the user's times among `times`, if they differ; for `solve`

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
    f: Any, t: Any, y0: Any, alpha: Any, u: Any, dy0: Any, dtype: torch.dtype | None, t0: Any = None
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

    time_eps, (times, unevenness, is_plain) = read_times(t, state.shape[0], t0 is not None)
    order, highest = _order(alpha, state)
    slope = _slope(dy0, state, order, highest)
    if dtype is not state.dtype:
        f = _in_dtype(f, dtype)
    samples = jumps = places = None
    sampled: list[Sampled] = []
    if u is not None:
        f, sampled = read_inputs(f, u, state, times.shape[1])
        is_plain = is_plain and not any(x.is_held for x in sampled)
    if t0 is not None or not is_plain:
        timeline = make_timeline(times, time_eps, t0, bool(sampled))
        times, unevenness = timeline.times, timeline.unevenness
        places = None if timeline.is_as_given() else timeline.places
        if sampled:
            samples, jumps = on_timeline(sampled, timeline)
    elif sampled:
        samples = side_by_side([x.samples for x in sampled])
    return Problem(
        f, times, time_eps, unevenness, state, slope, order, samples, dtype, jumps, places
    )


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


def _in_dtype(f: Callable[..., object], dtype: torch.dtype) -> Callable[..., object]:
    return lambda *arguments: f(*(argument.to(dtype) for argument in arguments))
