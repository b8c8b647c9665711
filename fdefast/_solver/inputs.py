"""Checks solve's `u`, and turns its inputs into one tensor of samples and an f that takes that."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .._arguments import as_tensor, can_read, plain, real_tensor
from .interpolation import at_places
from .times import Timeline

F = Callable[..., object]


@dataclass(frozen=True, eq=False)
class Held:
    """An input for `solve`, of which each sample holds from its time until the next.

    Attributes:
        samples: One for each time of `t`, in any of the shapes that `u` takes.
    """

    samples: Any

    def __post_init__(self) -> None:
        if callable(self.samples) or isinstance(self.samples, Held):
            raise TypeError(f"Held takes samples, not a {type(self.samples).__name__}")


class Jumps(NamedTuple):
    """From time k to k + 1, an input with jumps runs straight from samples[k] to before[k + 1]."""

    before: Tensor  # like the samples: the input's limit from the left at each time
    at: NDArray[np.bool_]  # (1 or batch, times): where that is another sample. Never at an end.
    is_flat: bool  # between the times, since every input is held


class Sampled(NamedTuple):
    samples: Tensor  # (1 or batch, given times, inputs)
    is_held: bool


def read_inputs(f: F, u: Any, y0: Tensor, times: int) -> tuple[F, list[Sampled]]:
    """The sampled inputs, and an f that takes them side by side as its one input, if any."""
    is_tuple = isinstance(u, tuple) and (not u or any(map(_is_input, u)))
    named = {f"u[{k}]": x for k, x in enumerate(u)} if is_tuple else {"u": u}
    sampled = [_sampled(name, x, y0, times) for name, x in named.items() if not callable(x)]
    for position, (name, x) in reversed(list(enumerate(named.items()))):
        if callable(x):
            f = _with_function(f, x, position, name)
    if len(sampled) > 1:
        f = _with_split(f, [x.samples.shape[2] for x in sampled])
    return f, sampled


def _is_input(member: object) -> bool:
    """Not so a number or a tuple of numbers, which is one sample of one input."""
    return callable(member) or isinstance(member, Held | list) or getattr(member, "ndim", 0) > 0


def _sampled(name: str, u: Any, y0: Tensor, times: int) -> Sampled:
    given = as_tensor(name, u.samples if isinstance(u, Held) else u)
    if given.dtype is torch.bool:  # a switch
        given = given.to(y0)
    samples = real_tensor(name, given)
    if given.ndim == 1:
        samples = given[None, :, None]
    elif given.ndim == 2:  # where both readings fit, (times, inputs) holds, as in FDEint
        samples = given[None] if given.shape[0] == times else given[:, :, None]
    fits = samples.ndim == 3 and samples.shape[0] in (1, len(y0)) and samples.shape[1] == times
    if not fits or samples.numel() == 0:
        raise ValueError(
            f"{name} must have shape (times,), (times, inputs), (batch, times) or "
            "(batch, times, inputs), "
            f"for {times} times and a batch of {len(y0)}; got {tuple(given.shape)}"
        )
    if can_read(samples) and not plain(samples).isfinite().all():
        raise ValueError(f"{name} must be finite: fill in its missing samples")
    return Sampled(samples.to(y0), isinstance(u, Held))


def _with_function(f: F, u: F, position: int, name: str) -> F:
    def driven(t: Tensor, y: Tensor, *others: Tensor) -> object:
        value = u(t.reshape(-1, 1))
        if not isinstance(value, Tensor):
            raise TypeError(f"{name} must return a tensor, not {type(value).__name__}")
        if value.ndim != 2 or value.shape[0] != y.shape[0]:
            raise ValueError(
                f"{name} must return shape (batch, inputs) for a batch of {y.shape[0]}, "
                f"not {tuple(value.shape)}"
            )
        return f(t, y, *others[:position], value.to(y.device, y.dtype), *others[position:])

    return driven


def _with_split(f: F, widths: list[int]) -> F:
    def driven(t: Tensor, y: Tensor, u: Tensor) -> object:
        # Copies, since f may change them in place.
        return f(t, y, *(x.clone() for x in u.split_with_sizes(widths, 1)))

    return driven


def side_by_side(inputs: list[Tensor]) -> Tensor:
    if len(inputs) == 1:
        return inputs[0]
    rows = max(map(len, inputs))
    return torch.cat([x.expand(rows, -1, -1) for x in inputs], 2)


def on_timeline(inputs: list[Sampled], timeline: Timeline) -> tuple[Tensor, Jumps | None]:
    """The input at each time, and its jumps. It is constant before and after a row's samples.

    Where a time repeats, its first sample is the limit from the left and its last takes over.
    """
    first, last, end = timeline.runs()
    places = np.arange(first.shape[1])
    first[:, 0] = last[:, 0]
    previous = last[:, (places - 1).clip(0)]
    after, before, at = [], [], np.zeros(first.shape, bool)
    for samples, is_held in inputs:
        left = np.take_along_axis(previous if is_held else first, np.minimum(places, end), 1)
        right = np.where(places < end, last, left)
        after.append(at_places(samples, right))
        before.append(at_places(samples, left))
        at |= left != right
    is_flat = all(x.is_held for x in inputs)
    return side_by_side(after), Jumps(side_by_side(before), at, is_flat) if at.any() else None
