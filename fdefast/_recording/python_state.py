"""Finds the Python state that a call of f changes, and whether f's code also reads it.

A trace cannot show that f will switch to another rate at its sixtieth call. But one call shows the
counter going up, and the bytecode shows whether the count is used for anything but counting.

State is known by the names under which code loads it: "x" for a variable, ".x" for an attribute.
"""

import dis
import functools
import itertools
import random
import sys
import types
from collections import defaultdict, deque
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

# The search is breadth first, so these limits leave out only what is far from f, or in bulk.
_MOST_OBJECTS, _MOST_ITEMS = 2000, 256
_SCALARS = (type(None), bool, int, float, complex, str, np.generic)
_COLLECTIONS = (list, tuple, set, deque, dict)
_LIBRARIES = sys.stdlib_module_names | {"torch", "numpy"}  # their code knows nothing of f's names
_ITEM = ""  # the name of what goes by the names of its holder


def is_own_wrapper(f: types.FunctionType) -> bool:
    """Whether it is one of those that solve puts round the user's f, several deep."""
    return str(f.__module__).startswith("fdefast._solver.")


def code_of(f: Any) -> object:
    """Cheaply tells functions apart that are written differently, or wrap different ones."""
    if isinstance(f, types.MethodType | functools.partial):
        return code_of(f.__func__ if isinstance(f, types.MethodType) else f.func)
    if not isinstance(f, types.FunctionType):
        return type(f)
    wrapped = [x for _, x in _cells(f)]
    if is_own_wrapper(f):
        return f.__code__, *map(code_of, wrapped)
    return f.__code__, *[x.__code__ if type(x) is types.FunctionType else type(x) for x in wrapped]


class PythonState:
    """The values and the code that f can reach, as they are now."""

    def __init__(self, f: object) -> None:
        self._code: list[types.CodeType] = []
        self._mentioned = {"forward", "__call__", "__getitem__", "__next__"}
        self._objects: dict[int, object] = {}
        self._holders: dict[int, set[tuple[str, int]]] = defaultdict(set)
        self._explore([f])
        mentioned = 0
        while mentioned < len(self._mentioned):  # new code may name more of a class or a module
            mentioned = len(self._mentioned)
            self._explore([x for x in self._objects.values() if _is_namespace(x)])
        self._before = [self._summary(x) for x in self._objects.values()]

    def changes(self) -> set[str]:
        """The names of what has changed since."""
        names = set()
        for x, before in zip(self._objects.values(), self._before, strict=True):
            now = self._summary(x)
            for name in before.keys() | now.keys():
                if before.get(name) != now.get(name):
                    names |= {name} if name else self._names_of(id(x), set()) or {_ITEM}
        return names

    def reads(self, names: set[str]) -> bool:
        """Whether the code may use any of these for more than updating them."""
        return _ITEM in names or any(
            _uses(statement, names) for code in self._code for statement in _statements(code)
        )

    def _explore(self, roots: list[Any]) -> None:
        queue = deque(roots)
        while queue and len(self._objects) < _MOST_OBJECTS:
            x = queue.popleft()
            if isinstance(x, types.FunctionType) and not _is_library(x):
                self._add_code(x.__code__)
            self._objects[id(x)] = x
            for name, part in self._parts(x):
                if not isinstance(part, (*_SCALARS, torch.Tensor)):
                    if id(part) not in self._holders:
                        queue.append(part)
                    self._holders[id(part)].add((name, id(x)))

    def _add_code(self, code: types.CodeType) -> None:
        if code not in self._code:
            self._code.append(code)
            self._mentioned.update(code.co_names)
            for inner in code.co_consts:
                if isinstance(inner, types.CodeType):
                    self._add_code(inner)

    def _parts(self, x: Any) -> Iterator[tuple[str, Any]]:
        """What x holds, with the name of each."""
        if isinstance(x, _COLLECTIONS):
            items = list(itertools.islice(x.values() if isinstance(x, dict) else x, _MOST_ITEMS))
            yield from ((_ITEM, item) for item in items)
        elif isinstance(x, types.FunctionType):
            yield from _cells(x)
            if not _is_library(x):
                yield from _defaults(x)
                yield from ((n, x.__globals__[n]) for n in _globals(x) if n in x.__globals__)
        elif isinstance(x, types.MethodType | types.BuiltinMethodType):
            yield from ((_ITEM, x.__self__), (_ITEM, getattr(x, "__func__", None)))
        elif isinstance(x, functools.partial):
            yield from ((_ITEM, part) for part in (x.func, *x.args))
            yield from x.keywords.items()
        elif isinstance(x, property | staticmethod | classmethod):
            yield _ITEM, x.fget if isinstance(x, property) else x.__func__
        if _is_namespace(x):
            yield from ((f".{n}", vars(x)[n]) for n in vars(x).keys() & self._mentioned)
            return
        yield from ((f".{n}", part) for n, part in list(getattr(x, "__dict__", {}).items()))
        for kind in type(x).__mro__:
            if not _is_library(kind):
                yield _ITEM, kind
                slots = vars(kind).get("__slots__", ())
                yield from ((f".{n}", getattr(x, n, None)) for n in slots if n[:2] != "__")

    def _summary(self, x: Any) -> dict[str, list[object]]:
        summary = defaultdict(list, {_ITEM: [_fingerprint(x)]})
        for name, part in self._parts(x):
            if isinstance(part, (*_SCALARS, *_COLLECTIONS, np.ndarray)):
                summary[name].append(_fingerprint(part))
        return summary

    def _names_of(self, key: int, seen: set[int]) -> set[str]:
        seen.add(key)
        names = set()
        for name, holder in self._holders[key]:
            if name or holder not in seen:
                names |= {name} if name else self._names_of(holder, seen)
        return names


def _is_library(x: Any) -> bool:
    module = x.__globals__.get("__name__") if isinstance(x, types.FunctionType) else x.__module__
    return str(module).partition(".")[0] in _LIBRARIES


def _is_namespace(x: object) -> bool:
    return isinstance(x, type | types.ModuleType)


def _cells(f: types.FunctionType) -> Iterator[tuple[str, Any]]:
    for name, cell in zip(f.__code__.co_freevars, f.__closure__ or (), strict=True):
        try:
            yield name, cell.cell_contents
        except ValueError:  # not assigned yet
            continue


def _defaults(f: types.FunctionType) -> Iterator[tuple[str, Any]]:
    positional = f.__code__.co_varnames[: f.__code__.co_argcount]
    yield from zip(positional[::-1], (f.__defaults__ or ())[::-1], strict=False)
    yield from (f.__kwdefaults__ or {}).items()


def _globals(f: types.FunctionType) -> set[str]:
    names: set[str] = set()
    pending = [f.__code__]
    while pending:
        code = pending.pop()
        names.update(code.co_names)
        pending += [inner for inner in code.co_consts if isinstance(inner, types.CodeType)]
    return names


def _fingerprint(x: Any) -> object:
    """What changes when x itself does. Tensors are the trace's business."""
    if isinstance(x, _SCALARS):
        return x if x == x else "nan"
    if isinstance(x, _COLLECTIONS):
        return len(x)
    if isinstance(x, np.ndarray):
        return x.flat[:_MOST_ITEMS].tobytes()
    if isinstance(x, random.Random) and not isinstance(x, random.SystemRandom):
        return x.getstate()
    if isinstance(x, np.random.Generator):
        return str(x.bit_generator.state)
    if isinstance(x, np.random.RandomState):
        state: Any = x.get_state(legacy=False)["state"]
        return [np.asarray(part).tobytes() for part in state.values()]
    return object() if isinstance(x, Iterator) else None  # an iterator hides its position


# Bytecode

_ENDS = ("STORE_", "POP_", "JUMP", "RETURN_", "YIELD_", "RAISE_")
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR")
_VARIABLES = ("LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL", "STORE_DEREF", "STORE_GLOBAL")
_ONLY_ADD = frozenset({".append", ".extend", ".add", ".write"})


def _statements(code: types.CodeType) -> Iterator[list[dis.Instruction]]:
    """Runs of instructions, each up to where a value is stored, dropped, tested or returned."""
    statement = []
    for instruction in dis.get_instructions(code):
        statement.append(instruction)
        if instruction.opname.startswith(_ENDS):
            yield statement
            statement = []


def _names(instructions: list[dis.Instruction]) -> list[str]:
    names = []
    for instruction in instructions:
        if instruction.opname in _ATTRIBUTES:
            names.append(f".{instruction.argval}")
        elif instruction.opname.startswith(_VARIABLES):
            argument = instruction.argval  # from Python 3.13 on, this may be two names
            names += argument if isinstance(argument, tuple) else [argument]
    return names


def _uses(statement: list[dis.Instruction], state: set[str]) -> bool:
    """Whether the statement loads some of the state, and is not a mere update of the state."""
    *body, end = statement
    loads = _names(body)
    read = {name for name, then in itertools.pairwise([*loads, _ITEM]) if then not in _ONLY_ADD}
    if state.isdisjoint(read):
        return False
    subject = [loads[0], *itertools.takewhile(lambda name: name.startswith("."), loads[1:])]
    if end.opname == "STORE_SUBSCR":  # x[i] += 1 loads x first, and x[i] = ... loads it last
        targets = subject if body[-1].opname == "SWAP" else _names(body[-2:-1])
    elif end.opname == "POP_TOP":  # a call whose result is dropped
        targets = list(state) if subject[0] in ("next", "print") else subject
    else:
        targets = _names([end])
    return state.isdisjoint(targets)
