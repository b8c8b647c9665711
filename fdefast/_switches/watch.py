"""Notes the outcomes of a called f's switches, where their operands depend on y or are learnt."""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._recording.kinds import Kind, kind_of, name_of
from .._recording.trace import tensors_in
from .._torch_internals import is_inside_torch_func


class Site(NamedTuple):
    """One switch in one call of f."""

    name: str
    outcomes: Tensor
    margins: Tensor | None = None  # as in jumps.Reading; they are kept only on request
    rounds: bool = False


class Rule(NamedTuple):
    """From the operands of a torch function."""

    operands: int
    outcome: Callable[..., Tensor]
    margin: Callable[..., Tensor]
    rounds: bool = False


def _toward_zero(x: Tensor) -> Tensor:
    return x + (x < 0)


def _quotient(mode: str, swapped: bool = False) -> Rule:
    def divide(a: Any, b: Any, mode: str | None) -> Tensor:
        return torch.div(*((b, a) if swapped else (a, b)), rounding_mode=mode)

    shift = _toward_zero if mode == "trunc" else operator.pos
    return Rule(2, lambda a, b: divide(a, b, mode), lambda a, b: shift(divide(a, b, None)), True)


_SIGN = Rule(1, torch.sign, operator.pos)
_TRUNCATION = Rule(1, torch.trunc, _toward_zero, True)
_SPELLINGS = {
    "lt less": Rule(2, operator.lt, operator.sub),
    "le less_equal": Rule(2, operator.le, operator.sub),
    "gt greater threshold": Rule(2, operator.gt, operator.sub),
    "ge greater_equal": Rule(2, operator.ge, operator.sub),
    "eq ne not_equal": Rule(2, operator.eq, operator.sub),
    "sign sgn heaviside atan2 arctan2": _SIGN,
    "copysign": Rule(2, lambda _, b: torch.as_tensor(b).sign(), lambda _, b: torch.as_tensor(b)),
    "floor": Rule(1, torch.floor, operator.pos, True),
    "ceil": Rule(1, torch.ceil, lambda x: x + 1, True),
    "round": Rule(1, torch.round, lambda x: x + 0.5, True),
    "trunc fix frac long int": _TRUNCATION,
    "remainder mod imod floor_divide floordiv ifloordiv": _quotient("floor"),
    "rmod rfloordiv": _quotient("floor", swapped=True),
    "fmod": _quotient("trunc"),
}
_RULES = {name: rule for names, rule in _SPELLINGS.items() for name in names.split()}
_DIVISIONS = {"floor": _RULES["remainder"], "trunc": _RULES["fmod"]}
_BENDS = frozenset({"relu", "leaky_relu", "prelu", "abs", "absolute"})  # their slopes jump at zero
_NO_SWITCHES = frozenset({"isnan", "isinf", "isfinite", "isposinf", "isneginf", "isreal"})
_NO_FLOATS = frozenset({torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64})


class Function(NamedTuple):
    """What is known of a torch function before it runs."""

    name: str  # the same for its in-place and operator forms
    kind: Kind
    reads: slice  # of its arguments, those whose values matter
    rule: Rule | None


@functools.lru_cache(maxsize=4096)
def describe(func: Any) -> Function:
    name, kind = name_of(func).strip("_"), kind_of(func)
    reads = slice(None)
    if name.startswith("new_") or name.endswith("_like"):
        reads = slice(1, None)
    elif kind is Kind.LIKE:
        reads = slice(1)
    return Function(name, kind, reads, _RULES.get(name))


def _plain(x: Tensor) -> Tensor:
    """Without the wrappers of torch.func, which do not outlive its transform."""
    return torch.func.debug_unwrap(x) if is_inside_torch_func() else x


class _Number(float):
    """What `item` gives under a watch: a float whose comparisons are noted."""

    sites: list[Site]

    def _compare(self, name: str, other: Any) -> Any:
        outcome = getattr(float, name)(self, other)
        if outcome is not NotImplemented:
            pair = torch.tensor([outcome, self - other], dtype=torch.float64, device="cpu")
            self.sites.append(Site(name, pair[0], pair[1]))
        return outcome

    __lt__ = functools.partialmethod(_compare, "__lt__")
    __le__ = functools.partialmethod(_compare, "__le__")
    __gt__ = functools.partialmethod(_compare, "__gt__")
    __ge__ = functools.partialmethod(_compare, "__ge__")

    def __reduce__(self) -> Any:
        return float, (float(self),)


class Watch(TorchFunctionMode):
    """`calls` holds the sites of each call, in order."""

    def __init__(self, keeps_margins: bool = False) -> None:
        self.keeps_margins = keeps_margins
        self.calls: list[list[Site]] = []
        self.f: Callable[..., Any]
        self._sites: list[Site] = []
        self._of_state: dict[int, Tensor] = {}  # kept alive, so that their ids stay theirs
        self._indices: dict[int, Site] = {}  # from sort or max: switches only if f uses them
        self._bends: list[Tensor] = []  # operands of kinks: switches only if f differentiates
        self._path: list[Any] = []  # the functions called, which show branches in Python
        self._differentiates = self._reads_state = False

    def call(self, f: Callable[..., Any], arguments: list[Tensor]) -> Any:
        """f(*arguments), whose second is y."""
        self.f, self._sites = f, []
        self._of_state[id(arguments[1])] = arguments[1]
        self._differentiates = self._reads_state = False
        try:
            with self:
                value = f(*arguments)
            if self._differentiates:
                self._sites += [self._site("bend", _SIGN, [x]) for x in self._bends]
            if self._reads_state:
                # With a margin that never moves, a branch on t alone counts as a fixed switch.
                path = torch.tensor(hash(tuple(self._path)) % 2**50, device="cpu")
                self._sites.insert(0, Site("path", path, 0 * path))
            self.calls.append(self._sites)
            return value
        finally:
            for kept in (self._of_state, self._indices, self._bends, self._path):
                kept.clear()

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if torch.compiler.is_compiling() or (function := describe(func)).kind is Kind.QUERY:
            return func(*args, **(kwargs or {}))
        return self._run(func, function, args, kwargs or {})

    def _run(self, func: Any, function: Function, args: Any, kwargs: dict[str, Any]) -> Any:
        name, _, reads, rule = function
        self._path.append(func)
        tensors = tensors_in((*args[reads], *kwargs.values()) if kwargs else args[reads])
        if is_inside_torch_func():
            tensors = [_plain(x) for x in tensors]
        of_state = not self._of_state.keys().isdisjoint(map(id, tensors))
        if self._indices:
            self._sites += [self._indices.pop(id(x)) for x in tensors if id(x) in self._indices]
        if not of_state and not any(x.requires_grad for x in tensors):
            return func(*args, **kwargs)
        if kwargs:
            rule = _DIVISIONS.get(kwargs.get("rounding_mode", ""), rule)
        if rule:
            self._note(name, rule, args, kwargs)
        elif name in _BENDS:
            self._bends.append(tensors[0])
        elif name in ("grad", "backward"):
            self._differentiates = True
        result = func(*args, **kwargs)
        if not isinstance(result, Tensor):
            return self._after_other(name, result, args, tensors, of_state)
        if of_state:
            plain = _plain(result)
            self._of_state[id(plain)] = plain
        if result.dtype in _NO_FLOATS and not rule and self._is_discrete(name, tensors):
            self._sites.append(Site(name, _plain(result.clone())))
        return result

    def _after_other(
        self, name: str, result: Any, args: Any, tensors: list[Tensor], of_state: bool
    ) -> Any:
        """For a result that is no tensor."""
        made = [_plain(x) for x in tensors_in(args[:1] if result is None else [result])]
        for x in made:
            if of_state:
                self._of_state[id(x)] = x
            if x.dtype in _NO_FLOATS and result is not None and self._is_discrete(name, tensors):
                self._indices[id(x)] = Site(name, x)
        if of_state and not made and any(x.is_floating_point() for x in tensors):
            self._reads_state = True
            if name == "item":
                result = _Number(result)
                result.sites = self._sites
            elif isinstance(result, int):
                self._sites.append(Site(name, torch.tensor(result, device="cpu")))
        return result

    def _is_discrete(self, name: str, tensors: list[Tensor]) -> bool:
        """Whether a function that gives integers or booleans has made them of watched floats."""
        return name not in _NO_SWITCHES and any(
            x.is_floating_point() and (x.requires_grad or id(x) in self._of_state) for x in tensors
        )

    def _note(self, name: str, rule: Rule, args: Any, kwargs: dict[str, Any]) -> None:
        named = [kwargs[key] for key in ("input", "other", "threshold") if key in kwargs]
        operands = [*args, *named][: rule.operands]
        tensors = tensors_in(operands)
        is_real = not any(x.is_complex() or x.layout is not torch.strided for x in tensors)
        are_numbers = all(isinstance(x, Tensor | float | int) for x in operands)
        if is_real and are_numbers and any(x.is_floating_point() for x in tensors):
            if kwargs.get("decimals"):
                operands[0] = operands[0] * 10.0 ** kwargs["decimals"]
            self._sites.append(self._site(name, rule, operands))

    def _site(self, name: str, rule: Rule, operands: list[Any]) -> Site:
        outcomes, margins = rule.outcome(*operands), None
        if self.keeps_margins and not is_inside_torch_func():
            numbers = [x.detach().double() if isinstance(x, Tensor) else x for x in operands]
            margins = rule.margin(*numbers).clone()
        outcomes = outcomes.detach() if outcomes.requires_grad else outcomes
        return Site(name, _plain(outcomes), margins, rule.rounds)
