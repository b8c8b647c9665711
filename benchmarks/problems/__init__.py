"""Random problems for `solve`, with references that do not use it."""

from .families import FAMILIES, family_of, make_problem
from .problem import Problem
from .reference import Reference, cached_reference, make_reference

__all__ = [
    "FAMILIES",
    "Problem",
    "Reference",
    "cached_reference",
    "family_of",
    "make_problem",
    "make_reference",
]
