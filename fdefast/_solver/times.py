"""Checks solve's `t` and `t0`, and brings rows that start late or repeat a time into one form."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from .._arguments import can_read, plain, real_tensor
from .._kernels.graph import Indices
from .._torch_internals import outside_torch_func

Times = NDArray[np.float64]
_LEAST_GAP = 16  # roundings between two times, which leaves room for a jump: see piecewise.py


class GivenTimes(NamedTuple):
    times: Times  # (1 or batch, times), in order
    unevenness: float  # the farthest that a time is from an even grid; inf for times per sample
    is_plain: bool  # strictly increasing, from one start


class Timeline(NamedTuple):
    """The start and the distinct times of each row. A short row is padded with its last."""

    times: Times
    unevenness: float
    places: Indices  # of each given time among these, (1 or batch, given times)

    def is_as_given(self) -> bool:
        return bool((self.places == np.arange(self.places.shape[1])).all())

    def runs(self) -> tuple[Indices, Indices, Indices]:
        """For each time, the first and last given time that fell on it; and each row's last time.

        A start that was not given takes the first that was.
        """
        rows, count = len(self.places), self.times.shape[1]
        flat = (self.places + count * np.arange(rows)[:, None]).ravel()
        lengths = np.bincount(flat, minlength=rows * count).reshape(rows, count)
        ends = lengths.cumsum(1)
        return ends - lengths, (ends - 1).clip(0), self.places[:, -1:]


def read_times(t: Any, batch: int, has_t0: bool) -> tuple[float, GivenTimes]:
    """The relative rounding of the times as they were given, and the times."""
    t = _constant("t", t)
    shape = tuple(t.shape)
    if has_t0 and shape in ((), (batch, 1)):  # one time, or one for each row
        shape = shape or (1,)
    elif len(shape) > 1 and shape[-1] == 1:
        shape = shape[:-1]
    if len(shape) not in (1, 2) or shape[:-1] not in ((), (1,), (batch,)):
        raise ValueError(
            f"t must have shape (times,) or (batch, times), with or without a last axis of 1, "
            f"for a batch of {batch}; got {tuple(t.shape)}"
        )
    if shape[-1] < 2 - has_t0:
        raise ValueError("t must hold the initial time and at least one more; or one time, with t0")
    t = plain(t)
    if t.numel() != math.prod(shape):
        raise ValueError("t cannot be mapped over with vmap: give it as (batch, times)")
    with outside_torch_func():
        values = (t.double() if t.dtype is torch.bfloat16 else t).numpy(force=True)
    return _rounding(t), _checked(values, shape[-1])


def _constant(name: str, value: Any) -> torch.Tensor:
    tensor = real_tensor(name, value)
    if tensor.requires_grad and torch.is_grad_enabled():
        raise ValueError(
            f"{name} requires a gradient, which solve does not give: pass {name}.detach()"
        )
    if not can_read(tensor):
        raise ValueError(f"{name} must be on the CPU while a CUDA graph is being captured")
    return tensor


def _rounding(t: torch.Tensor) -> float:
    return torch.finfo(t.dtype if t.is_floating_point() else torch.float64).eps


def _checked(values: np.ndarray, count: int) -> GivenTimes:
    # A training loop brings the same few times again and again.
    check = _checked_bytes if values.size > 20_000 else _remembered
    return check(values.tobytes(), values.dtype, count)


def _checked_bytes(data: bytes, dtype: np.dtype[Any], count: int) -> GivenTimes:
    times = np.frombuffer(data, dtype).astype(np.float64).reshape(-1, count)
    times.flags.writeable = False
    if len(times) > 1 and (times == times[0]).all():
        times = times[:1]
    unevenness = math.inf
    spacing = (times.item(-1) - times.item(0)) / max(count - 1, 1)
    if len(times) == 1 and 0 < spacing < math.inf:
        gaps = np.arange(count) * spacing - times[0] + times.item(0)
        unevenness = np.abs(gaps, out=gaps).max().item()
        if unevenness < spacing / 2:  # so they are finite and increasing
            return GivenTimes(times, unevenness, True)
    if not math.isfinite(float(times.max()) - float(times.min())):
        raise ValueError(
            f"t must be finite, but it reaches {times.flat[abs(times).argmax()]}. "
            "To pad a short row, repeat its last time."
        )
    if (falls := times[:, 1:] < times[:, :-1]).any():
        row, at = np.unravel_index(falls.argmax(), falls.shape)
        raise ValueError(
            f"t must be increasing, but {times[row, at + 1]} follows {times[row, at]} at index "
            f"{at + 1}. To pad a short row, repeat its last time."
        )
    is_plain = (times[:, 1:] > times[:, :-1]).all() and (times[:, 0] == times[0, 0]).all()
    return GivenTimes(times, unevenness, bool(is_plain))


_remembered = functools.lru_cache(maxsize=16)(_checked_bytes)


def rounding_of(times: Times, start: float) -> Times:
    """The larger of that of each time, and that of its distance from the start."""
    return np.spacing(np.maximum(np.maximum(abs(times), abs(start)), times - start))


def make_timeline(given: Times, eps: float, t0: Any, has_samples: bool) -> Timeline:
    start, rows = _start(given[:, 0], eps, t0), len(given)
    joined = np.column_stack([np.full(rows, start), given])
    if has_samples:
        joined = _merged(joined, start)
    places = (joined[:, 1:] > joined[:, :-1]).cumsum(1)
    ends = np.where(places[:, -1] > 0, joined[:, -1], joined.max())  # the start must not repeat
    times = np.repeat(ends[:, None], places.max() + 1, 1)
    times[np.arange(rows)[:, None], places] = joined[:, 1:]
    times[:, 0] = start
    return Timeline(*_checked(times, times.shape[1])[:2], places)


def _start(firsts: Times, eps: float, t0: Any) -> float:
    first = firsts.min().item()
    if t0 is None:
        if firsts.max() > first:
            raise ValueError("t must start at the same time in every row of the batch, or pass t0")
        return first
    tensor = _constant("t0", t0)
    if tensor.numel() != 1:
        raise ValueError(f"t0 must be one number, not shape {tuple(tensor.shape)}")
    start = float(tensor.item())
    if not math.isfinite(first - start):
        raise ValueError(f"t0 must be finite, not {start}")
    # The solution starts like t^alpha, so even the rounding of a first time of 0.1 would show.
    if abs(first - start) <= max(eps, _rounding(tensor)) / 2 * abs(start):
        return first
    if first < start:
        raise ValueError(f"t must not begin before t0, {start}, but it begins at {first}")
    return start


def _merged(times: Times, start: float) -> Times:
    """Times that only float64's rounding sets apart become the first of them."""
    distinct, places = np.unique(times, return_inverse=True)
    is_first = np.diff(distinct, prepend=-np.inf) > _LEAST_GAP * rounding_of(distinct, start)
    return distinct[is_first][is_first.cumsum() - 1][places.reshape(times.shape)]
