"""The arguments of `discover`, checked, as the methods receive them."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from .._learning.arguments import Array, one_of
from .terms import Library

METHODS = ("refit", "surrogate")

Tick = Callable[[], object]


@dataclass(frozen=True, eq=False)
class Options:
    """Equal bounds fix an order. The lower bounds are positive."""

    library: Library
    alpha_bounds: tuple[float, float]
    beta_bounds: tuple[float, float]
    noise: Array | None  # each state's standard deviation, if the user knows it
    seed: int
    progress: bool | None
    penalty: float = 3e-3  # this and the next are the surrogate method's
    activation: str | None = None

    @contextlib.contextmanager
    def counter(self, what: str, total: int | None = None) -> Iterator[Tick]:
        """Gives a function to call after each piece of work. Only long runs show it by default."""
        from tqdm import tqdm

        delay = 0 if self.progress else 5
        hidden = self.progress is False
        with tqdm(desc=what, total=total, delay=delay, disable=hidden, leave=False) as bar:
            yield bar.update


def read_method(method: Any) -> str:
    return METHODS[0] if method is None else one_of("method", method, METHODS)
