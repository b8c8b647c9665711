"""Replays a trace on symbols, which yields its graph."""

import functools
import itertools
from collections import defaultdict
from typing import Any, NamedTuple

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
# In the other moves, a tensor after the first argument stands for a size or an index.
_MOVES_OF_SEVERAL = ("_as", "copy_", "broadcast_tensors", "atleast_1d", "atleast_2d")
# The trace has checked that these end in the state's dtype and on its device.
_COPIES = frozenset({"to", "type", "type_as", "float", "double", "cpu", "cuda", "as_tensor"})
_UNWRITTEN = float("nan")  # equal to no other literal, so its place in the pool is its own
_FILLED: dict[str, float] = {"zeros_like": 0, "new_zeros": 0, "ones_like": 1}
_FILLED |= {"empty_like": _UNWRITTEN, "new_empty": _UNWRITTEN}
_WITHOUT_GRADIENT = frozenset({"detach", "data", "full_like", *_FILLED})
_OPERANDS = ("condition", "input", "other", "mat1", "mat2")  # in the order of torch's signatures
_NUMPY_KEYWORDS = {"axis": "dim", "keepdims": "keepdim"}


class Translation(NamedTuple):
    program: Program
    # The constants that autograd would not reach are of two kinds.
    unreached: tuple[int, ...]  # f detaches them, or does not use their values
    only_compared: tuple[int, ...]


class _Source(NamedTuple):
    constant: int
    compared: bool  # on its way here, which ends autograd's path


@functools.lru_cache(maxsize=64)
def translate(signature: Signature, numbers: int) -> Translation | str:
    """The program, or the reason why there is none."""
    try:
        with torch.device("cpu"):
            return _Replay(signature, numbers).translation()
    except Unsupported as reason:
        return str(reason)


class _Replay:
    def __init__(self, signature: Signature, numbers: int) -> None:
        self.signature = signature
        self.detaches = self.writes = False
        self.sources: dict[int, set[_Source]] = defaultdict(set)  # by memory, which views share
        _, state, *inputs = signature.arguments
        self.offsets = [0, *itertools.accumulate(shape.numel() for shape in signature.constants)]
        graph = Graph(self.offsets[-1] + numbers, state[1:].numel(), inputs[0][1] if inputs else 0)
        self.builder = Builder(graph, state[0], self.offsets[-1])
        self.tracked = [
            self.builder.tracked(value, shape)
            for value, shape in zip(graph.values, signature.arguments, strict=False)
        ]

    def translation(self) -> Translation:
        for func, args, kwargs, results in self.signature.calls:
            positional = [self._argument(x) for x in args]
            named = {key: self._argument(x) for key, x in kwargs}
            try:
                self._run(func, positional, named, results)
            except Unsupported:
                raise
            except Exception as error:
                # The real call worked, so this is a form of it that the rule does not have.
                raise Unsupported(f"it calls {name_of(func)} in an unsupported form") from error
            if name_of(func) not in _WITHOUT_GRADIENT:
                found = self._sources_of(*args, *(x for _, x in kwargs))
                for index, _, is_bool in results:
                    self.sources[self._memory(index)].update(
                        _Source(constant, compared or is_bool) for constant, compared in found
                    )
        builder = self.builder
        builder.finish(self._argument(self.signature.result))
        self._refuse_if_unwritten(builder.graph)
        shapes, reached = list(self.signature.constants), self._sources_of(self.signature.result)
        cut_off = [index for index in range(len(shapes)) if (index, False) not in reached]
        return Translation(
            Program(builder.graph, shapes, builder.batch),
            unreached=tuple(index for index in cut_off if (index, True) not in reached),
            only_compared=tuple(index for index in cut_off if (index, True) in reached),
        )

    @staticmethod
    def _refuse_if_unwritten(graph: Graph) -> None:
        """An empty tensor that f reads was filled by code that the trace could not see."""
        place = graph.place_of(_UNWRITTEN)
        for value in graph.needed_for([graph.result]):
            if value.places is not None and (value.places == place).any():
                raise Unsupported("it reads an empty tensor that no torch function has filled")

    def _memory(self, index: int) -> int:
        return self.tracked[index].entries.untyped_storage().data_ptr()

    def _sources_of(self, *arguments: Any) -> set[_Source]:
        """The constants on which these arguments depend, other than through detach."""
        found = set()
        for x in arguments:
            match x:
                case (trace.TRACKED, index):
                    found |= self.sources[self._memory(index)]
                case (trace.CONSTANT, index):
                    found.add(_Source(index, compared=False))
                case (trace.SEQUENCE, _, items):
                    found |= self._sources_of(*items)
        return found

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
            options = [*args[1:], *(x for k, x in kwargs.items() if k not in ("input", "tensors"))]
            if not name.endswith(_MOVES_OF_SEVERAL) and not _are_plain(options):
                raise TypeError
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
            if result is not self.tracked[index]:
                self.tracked[index].entries.copy_(result.entries.clone())
        else:
            # With the real strides, later reshapes copy or alias just as they did in f.
            entries = torch.empty_strided(result.shape, strides, dtype=torch.int64)
            self.tracked.append(Symbol(self.builder, entries.copy_(result.entries)))

    def _compute(
        self, func: Any, name: str, args: list[Any], kwargs: dict[str, Any], gives_flags: bool
    ) -> Symbol:
        builder, kind = self.builder, kind_of(func)
        args += [kwargs.pop(key) for key in _OPERANDS if key in kwargs]
        kwargs = {
            _NUMPY_KEYWORDS.get(key, key): x
            for key, x in kwargs.items()
            if x is not None and key not in ("inplace", "dtype")  # the trace has checked the dtype
        }
        if name in _FILLED or name in ("full_like", "fill_", "zero_"):
            given = kwargs.get("fill_value", kwargs.get("value", args[1] if args[1:] else 0))
            fill = _FILLED.get(name, given)
            if gives_flags and fill not in (0, 1):
                raise TypeError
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
        if func is torch.linalg.cross:
            kwargs.setdefault("dim", -1)
        return RULES[name](*args, **kwargs)


def _are_plain(items: Any) -> bool:
    return all(
        _are_plain(x) if isinstance(x, list | tuple) else not isinstance(x, Symbol | torch.dtype)
        for x in items
    )


def _entries(items: Any) -> list[Any]:
    return [
        item.entries
        if isinstance(item, Symbol)
        else type(item)(_entries(item))
        if isinstance(item, list | tuple)
        else item
        for item in items
    ]
