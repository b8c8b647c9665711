"""The table of rules, and how a rule enters it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from ..symbols import Symbol

RULES: dict[str, Any] = {}
Dims = int | Sequence[int] | None
Operand = Symbol | float


def rule(*names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        RULES.update(dict.fromkeys(names or (function.__name__,), function))
        return function

    return register


def continuous(function: Callable[..., Symbol], smooth: bool = False) -> Callable[..., Symbol]:
    """For a rule whose comparisons make kinks. All others count as switches, where f may jump."""

    @functools.wraps(function)
    def marked(x: Symbol, *arguments: Any, **options: Any) -> Symbol:
        with x.builder.continuous(smooth):
            return function(x, *arguments, **options)

    return marked


smooth = functools.partial(continuous, smooth=True)
