"""Sums of terms, as plain text and as LaTeX."""

import re
from collections.abc import Mapping

from .terms import Term

_TOKEN = re.compile(
    r"D_(?P<side>-?x)\^beta |(?P<number>(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)|(?P<name>\w+)|.", re.S
)
_SIGNS = {"*": " ", "^": "^", "(": "{(", ")": ")}"}  # braces make a bracket one exponent
_ESCAPES = {sign: "\\" + sign for sign in "#$%&_{}"} | {
    "\\": r"\textbackslash{}",
    "^": r"\^{}",
    "~": r"\~{}",
}


def spell(terms: Mapping[str, float]) -> str:
    """A sum of terms as text."""
    parts = []
    for name, value in terms.items():
        factor = "" if name == "1" else f" ({name})" if _is_sum(name) else f" {name}"
        parts.append(number(value) + factor)
    return " + ".join(parts).replace("+ -", "- ") or "0"


def number(value: float) -> str:
    return f"{value:.3f}" if value == 0 or 0.1 <= abs(value) < 1e4 else f"{value:.3e}"


def latex_sum(terms: Mapping[str, float], beta: float | None, state: str) -> str:
    parts = []
    for name, value in terms.items():
        factor = _latex_term(name, beta, state)
        factor = "" if name == "1" else rf"\, ({factor})" if _is_sum(name) else rf"\, {factor}"
        parts.append(_latex_number(number(value)) + factor)
    return " + ".join(parts).replace("+ -", "- ") or "0"


def latex_name(name: str, state: str) -> str:
    """Only a derivative, and the index of a letter, become subscripts."""
    derivative = None if name == state else re.fullmatch(r"(.+)_(t{1,2}|x{1,4})", name)
    base, below = (derivative[1], [derivative[2]]) if derivative else (name, [])
    if indexed := re.fullmatch(r"([A-Za-z])(\d+)", base):
        base, below = indexed[1], [indexed[2], *below]
    text = base if base.isalpha() and len(base) == 1 else rf"\mathrm{{{_escaped(base)}}}"
    return f"{text}_{{{','.join(below)}}}" if below else text


def _latex_term(name: str, beta: float | None, state: str) -> str:
    try:
        Term(name)
    except ValueError:  # no formula, but what the user calls a function
        return rf"\text{{{_escaped(name)}}}"

    def translated(token: re.Match[str]) -> str:
        if token["side"]:
            order = r"\beta" if beta is None else f"{beta:.3f}"
            return rf"D_{{{token['side']}}}^{{{order}}}\, "
        if token["number"]:
            text = _latex_number(token[0])
            return f"{{{text}}}" if len(text) > 1 else text
        if token["name"] and token.string[token.end() :].lstrip().startswith("("):
            return rf"\operatorname{{{token[0]}}}"
        if token["name"]:
            return latex_name(token[0], state)
        if token[0] == "*" and token.string[token.end() :].lstrip()[:1].isdigit():
            return r" \cdot "
        return _SIGNS.get(token[0], _escaped(token[0]))

    return _TOKEN.sub(translated, re.sub(r"\^\s*(-[\w.]+)", r"^(\1)", name.replace("**", "^")))


def _latex_number(text: str) -> str:
    return re.sub(r"[eE]\+?(-?)0*(\d+)", r" \\times 10^{\1\2}", text)


def _escaped(text: str) -> str:
    return "".join(_ESCAPES.get(letter, letter) for letter in text)


def _is_sum(name: str) -> bool:
    """Whether it has a plus or a minus outside its brackets, exponents and numbers."""
    return bool(re.search(r"(?<![_^*/])(?<![\d.][eE])[-+]", re.sub(r"\([^()]*\)", "", name)))
