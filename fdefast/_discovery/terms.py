"""Named terms. A term's name is its formula, so an equation can be rebuilt from its names alone."""

import ast
import functools
import inspect
import itertools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from .._learning.arguments import whole_number

_FUNCTIONS = ("sin", "cos", "tan", "tanh", "exp", "log", "sqrt", "abs")
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
}
# Python cannot parse these prefixes, so identifiers stand in for them.
_STAND_INS = {"D_x^beta ": "_left_", "D_-x^beta ": "_right_"}


@dataclass(frozen=True)
class Term:
    """One candidate term of a right-hand side.

    `Term("u^2*u_x")` and `Term("sin(u0)/(1 + t)")` are formulas: numbers, variables, + - * / ^ and
    sin, cos, tan, tanh, exp, log, sqrt, abs. For anything else give a torch function whose
    arguments are named after the variables: `Term("gate", lambda u, v: torch.sigmoid(u - v))`.
    """

    name: str
    function: Callable[..., torch.Tensor] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.name, str):
            raise TypeError(
                f"a term must be a formula or Term(name, function), not {type(self.name).__name__}"
            )
        if self.function is None:
            _parse(self.name)
        elif not callable(self.function):
            raise TypeError(f"the function of the term {self.name!r} is not callable")

    @functools.cached_property
    def variables(self) -> tuple[str, ...]:
        if self.function is not None:
            try:
                return tuple(inspect.signature(self.function).parameters)
            except ValueError:
                raise TypeError(
                    f"the function of the term {self.name!r} must name its variables, as in "
                    "lambda u: torch.tanh(u)"
                ) from None
        nodes = list(ast.walk(_parse(self.name)))
        called = [node.func for node in nodes if isinstance(node, ast.Call)]
        names = [node for node in nodes if isinstance(node, ast.Name) and node not in called]
        return tuple(dict.fromkeys(map(_variable, names)))

    @functools.cached_property
    def powers(self) -> dict[str, int] | None:
        """The power of each variable, or None if the term is not a monomial."""
        return None if self.function is not None else _powers(_parse(self.name))

    @property
    def degree(self) -> int | None:
        return None if self.powers is None else sum(self.powers.values())

    def __call__(self, variables: Mapping[str, Any]) -> Any:
        """The term's values, from NumPy arrays or tensors. A constant comes back as a number."""
        if self.function is None:
            return _evaluate(_parse(self.name), variables)
        arguments = [variables[name] for name in self.variables]
        if all(isinstance(argument, torch.Tensor) for argument in arguments):
            return self.function(*arguments)
        return np.asarray(self.function(*map(torch.tensor, arguments)))


class Library(tuple[Term, ...]):
    """Terms in a fixed order. `+` joins two libraries, or a library and a list of formulas."""

    def __new__(cls, terms: Iterable[Term | str] = ()) -> "Library":
        if isinstance(terms, str) or not isinstance(terms, Iterable):
            raise TypeError(f"library must be a list of formulas and Terms, not {terms!r}")
        if isinstance(terms, Mapping):
            terms = [Term(name, function) for name, function in terms.items()]
        made = [term if isinstance(term, Term) else Term(term) for term in terms]
        return super().__new__(cls, {term.name: term for term in made}.values())

    def __add__(self, other: Iterable[Term | str]) -> "Library":  # type: ignore[override]
        return Library([*self, *Library(other)])

    def __repr__(self) -> str:
        return f"Library({self.names})"

    @classmethod
    def polynomial(cls, variables: Sequence[str] = ("u",), degree: int = 2) -> "Library":
        """Every monomial in the variables up to a total degree, the constant included."""
        degree = whole_number("degree", degree)
        variables = [variables] if isinstance(variables, str) else variables
        return cls(
            monomial({name: factors.count(name) for name in factors})
            for size in range(degree + 1)
            for factors in itertools.combinations_with_replacement(variables, size)
        )

    @classmethod
    def ode(cls, state: str = "u") -> "Library":
        """The discovery paper's ten terms for a curve: quadratics in u, u_t and u_tt."""
        terms = "1, @, @_t, @_tt, @^2, @*@_t, @_t^2, @*@_tt, @_t*@_tt, @_tt^2"
        return cls(terms.replace("@", state).split(", "))

    @classmethod
    def pde(cls, state: str = "u") -> "Library":
        """The discovery paper's twelve terms for a field."""
        linear = "1, @, @_x, D_x^beta @, @_xxx, "
        products = "@^2, @*@_x, @*@_xx, @*@_xxx, @^2*@_x, @^2*@_xx, @^2*@_xxx"
        return cls((linear + products).replace("@", state).split(", "))

    @property
    def names(self) -> list[str]:
        return [term.name for term in self]

    @property
    def variables(self) -> list[str]:
        return list(dict.fromkeys(name for term in self for name in term.variables))

    def select(self, indices: Iterable[int]) -> "Library":
        return Library(self[index] for index in indices)

    def require(self, known: Sequence[str]) -> None:
        for term in self:
            for name in term.variables:
                if name not in known:
                    raise ValueError(
                        f"the library's term {term.name!r} uses {name!r}, "
                        f"but the variables here are {', '.join(known)}"
                    )

    def __call__(self, variables: Mapping[str, Any]) -> Any:
        """The terms' values along a new last axis, from NumPy arrays or from tensors."""
        self.require(list(variables))
        values = list(variables.values())
        if isinstance(values[0], torch.Tensor):
            zero = values[0].new_zeros(torch.broadcast_shapes(*(value.shape for value in values)))
            return torch.stack([zero + term(variables) for term in self], -1)
        columns = np.empty((*np.broadcast_shapes(*map(np.shape, values)), len(self)))
        for index, term in enumerate(self):
            columns[..., index] = term(variables)
        return columns


def monomial(powers: Mapping[str, int]) -> str:
    factors = [name if power == 1 else f"{name}^{power}" for name, power in powers.items() if power]
    return "*".join(factors) or "1"


@functools.lru_cache(maxsize=4096)
def _parse(formula: str) -> ast.expr:
    text = formula
    for prefix, stand_in in _STAND_INS.items():
        text = text.replace(prefix, stand_in)
    try:
        tree = ast.parse(text.strip().replace("^", "**"), mode="eval").body
    except SyntaxError:
        tree = None
    if tree is None or not _is_formula(tree):
        raise ValueError(
            f"cannot read the term {formula!r}: use numbers, variables, + - * / ^ and "
            f"{', '.join(_FUNCTIONS)}, or give Term(name, function)"
        )
    return tree


def _is_formula(node: ast.expr) -> bool:
    match node:
        case ast.Name() | ast.Constant(value=int() | float()):
            return True
        case ast.BinOp(left, op, right):
            return type(op) in _OPERATORS and _is_formula(left) and _is_formula(right)
        case ast.UnaryOp(ast.USub(), operand):
            return _is_formula(operand)
        case ast.Call(ast.Name(name), [argument], []):
            return name in _FUNCTIONS and _is_formula(argument)
    return False


def _variable(node: ast.Name) -> str:
    for prefix, stand_in in _STAND_INS.items():
        if node.id.startswith(stand_in):
            return prefix + node.id.removeprefix(stand_in)
    return node.id


def _evaluate(node: ast.expr, variables: Mapping[str, Any]) -> Any:
    match node:
        case ast.Name():
            return variables[_variable(node)]
        case ast.BinOp(left, op, right):
            return _OPERATORS[type(op)](_evaluate(left, variables), _evaluate(right, variables))
        case ast.UnaryOp(op, operand):
            return _OPERATORS[type(op)](_evaluate(operand, variables))
        case ast.Call(ast.Name(name), [argument]):
            value = _evaluate(argument, variables)
            return getattr(torch if isinstance(value, torch.Tensor) else np, name)(value)
    return float(ast.literal_eval(node))


def _powers(node: ast.expr) -> dict[str, int] | None:
    match node:
        case ast.Constant(1):
            return {}
        case ast.Name():
            return {_variable(node): 1}
        case ast.BinOp(ast.Name() as base, ast.Pow(), ast.Constant(int(power))):
            return {_variable(base): power}
        case ast.BinOp(left, ast.Mult(), right):
            first, second = _powers(left), _powers(right)
            if first is not None and second is not None:
                return {name: first.get(name, 0) + second.get(name, 0) for name in first | second}
    return None
