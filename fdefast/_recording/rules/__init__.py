"""Torch's arithmetic in terms of the machine's ops. A rule has its torch function's signature."""

# Importing a module enters its rules in RULES.
from . import activations, normalisation, products  # noqa: F401
from .arithmetic import trunc
from .logic import COMPARISONS, LOGIC
from .registry import RULES, Operand
from .synonyms import SYNONYMS, SYNONYMS_FOR_BOOLEANS

__all__ = ["COMPARISONS", "LOGIC", "RULES", "SYNONYMS", "SYNONYMS_FOR_BOOLEANS", "Operand", "trunc"]
