"""Comparisons, and functions of booleans."""

import operator
from collections.abc import Callable

from ..symbols import Symbol
from .arithmetic import where
from .reductions import total
from .registry import RULES, smooth

COMPARISONS: dict[str, Callable[..., Symbol]] = {
    "lt": operator.lt,
    "le": operator.le,
    "gt": operator.gt,
    "ge": operator.ge,
    "eq": lambda a, b: a.apply("equal", b),
    "ne": lambda a, b: 1 - a.apply("equal", b),
}
# On booleans, which the machine holds as 0 and 1.
LOGIC: dict[str, Callable[..., Symbol]] = {
    "logical_not": lambda a: 1 - a,
    "logical_and": operator.mul,
    "logical_or": lambda a, b: where(a, 1, b),
    "logical_xor": lambda a, b: (a - b) * (a - b),
    "any": smooth(lambda a, *axes, **options: total(a, *axes, **options) > 0),
    "all": smooth(lambda a, *axes, **options: total(1 - a, *axes, **options) < 1),
}
RULES |= COMPARISONS | LOGIC
