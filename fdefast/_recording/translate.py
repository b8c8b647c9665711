"""Replays a trace on symbols, which yields its graph."""

import functools
import itertools
from typing import Any

import torch

from .._kernels.graph import Graph
from .._kernels.program import Program
from . import trace
from .kinds import Kind, kind_of, name_of
from .rules import LOGIC, RULES, SYNONYMS
from .symbols import Builder, Symbol
from .trace import Signature, Unsupported

# These only move numbers about, so torch can run them on a symbol's entries.
_MOVES = frozenset(
    {"__getitem__", "select", "narrow", "index_select", "gather", "take_along_dim", "diagonal"}
    | {"unbind", "split", "split_with_sizes", "chunk", "tensor_split", "hsplit"}
    | {"cat", "concat", "concatenate", "stack", "hstack", "vstack", "dstack", "column_stack"}
    | {"view", "view_as", "reshape", "reshape_as", "flatten", "unflatten", "ravel", "squeeze"}
    | {"unsqueeze", "atleast_1d", "atleast_2d", "permute", "transpose", "swapaxes", "movedim"}
    | {"moveaxis", "t", "T", "mT", "expand", "expand_as", "broadcast_to", "broadcast_tensors"}
    | {"repeat", "tile", "repeat_interleave", "roll", "flip", "clone", "contiguous", "copy_"}
    | {"positive", "unfold"}
)
# The trace has checked that these end in the state's dtype and on its device.
_COPIES = frozenset({"to", "type", "type_as", "float", "double", "cpu", "cuda"})
_FILLED = {"zeros_like": 0, "empty_like": 0, "ones_like": 1, "new_zeros": 0, "new_empty": 0}


@functools.lru_cache(maxsize=64)
def translate(signature: Signature, numbers: int) -> Program | str:
    """The program, or the reason why there is none."""
    try:
        with torch.device("cpu"):
            return _Replay(signature, numbers).program()
    except Unsupported as reason:
        return str(reason)


class _Replay:
    def __init__(self, signature: Signature, numbers: int) -> None:
        self.signature = signature
        self.detaches = self.writes = False
        _, state, *inputs = signature.arguments
        self.offsets = [0, *itertools.accumulate(shape.numel() for shape in signature.constants)]
        graph = Graph(self.offsets[-1] + numbers, state[1:].numel(), inputs[0][1] if inputs else 0)
        self.builder = Builder(graph, state[0], self.offsets[-1])
        self.tracked = [
            self.builder.tracked(value, shape)
            for value, shape in zip(graph.values, signature.arguments, strict=False)
        ]

    def program(self) -> Program:
        for func, args, kwargs, results in self.signature.calls:
            positional = [self._argument(x) for x in args]
            named = {key: self._argument(x) for key, x in kwargs}
            try:
                self._run(func, positional, named, results)
            except (TypeError, RuntimeError, IndexError, AttributeError) as error:
                # The real call worked, so this is a form of it that the rule does not have.
                raise Unsupported(f"it calls {name_of(func)} in an unsupported form") from error
        builder = self.builder
        entries = self._argument(self.signature.result).entries
        builder.graph.result = builder.value(entries.reshape(builder.batch, -1).numpy())
        return Program(builder.graph, list(self.signature.constants), builder.batch)

    def _argument(self, x: Any) -> Any:
        match x:
            case (trace.TRACKED, index):
                return self.tracked[index]
            case (trace.CONSTANT, index):
                return self.builder.constant(self.offsets[index], self.signature.constants[index])
            case (trace.NUMBER, index):
                return self.builder.constant(self.offsets[-1] + index, ())
            case (trace.INDICES, values, shape, dtype):
                return torch.tensor(values, dtype=dtype).reshape(shape)
            case (trace.SEQUENCE, kind, items):
                return kind(map(self._argument, items))
            case (trace.SLICE, *parts):
                return slice(*map(self._argument, parts))
            case (trace.FLAG, flag):
                return flag
        return x

    def _run(self, func: Any, args: list[Any], kwargs: dict[str, Any], results: Any) -> None:
        name = name_of(func)
        self.detaches |= name in ("detach", "data")
        self.writes |= kind_of(func) is Kind.IN_PLACE or bool(kwargs.get("inplace"))
        if (
            self.detaches and self.writes
        ):  # a detached tensor shares its memory, but not its entries
            raise Unsupported("it mixes detach with in-place ops")
        if name in ("__getitem__", "__setitem__") and any(
            isinstance(x, Symbol) for x in (args[1] if type(args[1]) is tuple else args[1:2])
        ):
            raise Unsupported("it indexes with a mask that depends on t, y or u")
        if name in ("__setitem__", "copy_", "fill_") and results[0][2]:
            raise Unsupported("it writes into a boolean tensor")
        if name in _MOVES:
            moved = func(
                *_entries(args), **dict(zip(kwargs, _entries(kwargs.values()), strict=True))
            )
            pieces = moved if isinstance(moved, tuple) else (moved,)
            for (index, *_), entries in zip(results, pieces, strict=True):
                if index == len(self.tracked):
                    self.tracked.append(Symbol(self.builder, entries))
            return
        if name == "__setitem__":
            target, where, value = args
            target.entries[where] = self.builder.symbol(value).entries.clone()
            return
        result = self._compute(func, name, args, kwargs, gives_flags=results[0][2])
        ((index, strides, _),) = results
        if index < len(self.tracked):
            self.tracked[index].entries.copy_(result.entries.clone())
        else:
            # With the real strides, later reshapes copy or alias just as they did in f.
            entries = torch.empty_strided(result.shape, strides, dtype=torch.int64)
            self.tracked.append(Symbol(self.builder, entries.copy_(result.entries)))

    def _compute(
        self, func: Any, name: str, args: list[Any], kwargs: dict[str, Any], gives_flags: bool
    ) -> Symbol:
        builder, kind = self.builder, kind_of(func)
        kwargs.pop("inplace", None)
        if not args and "input" in kwargs:
            args = [kwargs.pop("input")]
        if name in _FILLED or name in ("full_like", "fill_", "zero_"):
            fill = _FILLED.get(name, kwargs.get("fill_value", args[1] if len(args) > 1 else 0))
            shape = func(*_entries(args)).shape if name.startswith("new_") else args[0].shape
            return builder.symbol(fill).moved("expand", shape)
        if name == "pad":
            options = dict(zip(("pad", "mode", "value"), args[1:], strict=False)) | kwargs
            if options.get("mode", "constant") == "constant":
                options["value"] = int(builder.symbol(options.get("value") or 0).entries)
            return Symbol(builder, func(args[0].entries, **options))
        if not gives_flags and (name in _COPIES or kind is Kind.DROPOUT):
            return args[0]
        if kind is Kind.IN_PLACE:
            name = name if name.endswith("__") else name[:-1]
        name = SYNONYMS.get(name, name)
        if name not in RULES or (gives_flags and name not in LOGIC):
            raise Unsupported(f"it calls {name_of(func)}, which the compiled loop does not have")
        if name == "where" and func is torch.Tensor.where:
            args[:2] = args[1], args[0]
        return RULES[name](*args, **kwargs)


def _entries(items: Any) -> list[Any]:
    return [
        item.entries
        if isinstance(item, Symbol)
        else type(item)(_entries(item))
        if isinstance(item, list | tuple)
        else item
        for item in items
    ]
