"""Sums of terms, as plain text and as LaTeX."""

import re
from collections.abc import Mapping


def spell(terms: Mapping[str, float]) -> str:
    """A sum of terms as text."""
    parts = []
    for name, value in terms.items():
        is_sum = re.search(r"\+|(?<![_^*/e])-", re.sub(r"\([^()]*\)", "", name))
        factor = "" if name == "1" else f" ({name})" if is_sum else f" {name}"
        parts.append(number(value) + factor)
    return " + ".join(parts).replace("+ -", "- ") or "0"


def number(value: float) -> str:
    return f"{value:.3f}" if value == 0 or 0.1 <= abs(value) < 1e4 else f"{value:.3e}"
