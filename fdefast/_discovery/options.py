"""The arguments of `discover`, checked, as the methods receive them."""

from dataclasses import dataclass
from typing import Any

from .._learning.arguments import Array, one_of
from .terms import Library

METHODS = ("refit", "surrogate")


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


def read_method(method: Any) -> str:
    return METHODS[0] if method is None else one_of("method", method, METHODS)
