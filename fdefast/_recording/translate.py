"""Replays a trace on symbols, which yields its graph."""

import functools
import itertools
from collections import defaultdict
from typing import Any, NamedTuple

import torch

from .._kernels.graph import Graph, Value
from .._kernels.program import Program
from . import trace
from .dtypes import EXACT, common_dtype, converted
from .kinds import Kind, kind_of, name_of
from .rules import COMPARISONS, LOGIC, RULES, SYNONYMS, SYNONYMS_FOR_BOOLEANS
from .symbols import Builder, Symbol
from .trace import Signature, Unsupported, first_aliases

# These only move numbers about, so torch can run them on a symbol's entries.
MOVES = frozenset(
    {"__getitem__", "select", "narrow", "index_select", "gather", "take_along_dim", "diagonal"}
    | {"unbind", "split", "split_with_sizes", "chunk", "tensor_split", "hsplit"}
    | {"cat", "concat", "concatenate", "stack", "hstack", "vstack", "dstack", "column_stack"}
    | {"view", "view_as", "reshape", "reshape_as", "flatten", "unflatten", "ravel", "squeeze"}
    | {"unsqueeze", "atleast_1d", "atleast_2d", "permute", "transpose", "swapaxes", "movedim"}
    | {"moveaxis", "t", "T", "mT", "expand", "expand_as", "broadcast_to", "broadcast_tensors"}
    | {"repeat", "tile", "repeat_interleave", "roll", "flip", "clone", "contiguous"}
    | {"positive", "unfold"}
)
# In the other moves, a tensor after the first argument stands for a size or an index.
_MOVES_OF_SEVERAL = ("_as", "broadcast_tensors", "atleast_1d", "atleast_2d")
# The trace has checked that these end on the state's device.
_CASTS = frozenset(
    {"to", "type", "type_as", "as_tensor", "cpu", "cuda", "float", "double", "long", "int", "bool"}
)
_UNWRITTEN = float("nan")  # equal to no other literal, so its place in the pool is its own
_FILLED: dict[str, float] = {"zeros_like": 0, "new_zeros": 0, "ones_like": 1}
_FILLED |= {"empty_like": _UNWRITTEN, "new_empty": _UNWRITTEN}
_WITHOUT_GRADIENT = frozenset({"detach", "data", "full_like", *_FILLED})
_OPERANDS = ("condition", "input", "other", "mat1", "mat2")  # in the order of torch's signatures
_NUMPY_KEYWORDS = {"axis": "dim", "keepdims": "keepdim"}


class Translation(NamedTuple):
    program: Any  # a Program or, for an f on a graph, a PhasedProgram
    # The constants that autograd would not reach are of two kinds.
    unreached: tuple[int, ...]  # f detaches them, or does not use their values
    only_compared: tuple[int, ...]
    unrounded: tuple[Value, ...]  # the program is right only if `dtypes.are_exact` holds of these


class _Source(NamedTuple):
    constant: int
    compared: bool  # on its way here, which ends autograd's path


@functools.lru_cache(maxsize=64)
def translate(signature: Signature, numbers: int, aliases: tuple[int, ...]) -> Translation | str:
    """The program, or the reason why there is none."""
    try:
        with torch.device("cpu"):
            return Replay(signature, numbers).translation(aliases)
    except Unsupported as reason:
        return str(reason)


class Replay:
    def __init__(self, signature: Signature, numbers: int) -> None:
        self.signature = signature
        self.written: set[int] = set()  # the tracked tensors that change in place
        self.sources: dict[int, set[_Source]] = defaultdict(set)  # by memory, which views share
        self._start(numbers)

    def _start(self, numbers: int) -> None:
        """Makes the builder, and the symbols of f's arguments."""
        signature = self.signature
        _, state, *inputs = signature.arguments
        self.offsets = [0, *itertools.accumulate(shape.numel() for shape in signature.constants)]
        graph = Graph(self.offsets[-1] + numbers, state[1:].numel(), inputs[0][1] if inputs else 0)
        self.builder = Builder(graph, state[0], self.offsets[-1], signature.dtype)
        self.tracked = [
            self.builder.tracked(value, shape)
            for value, shape in zip(graph.values, signature.arguments, strict=False)
        ]

    def translation(self, aliases: tuple[int, ...]) -> Translation:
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
                for index, _, dtype in results:
                    is_whole = not dtype.is_floating_point
                    self.sources[self._memory(index)].update(
                        _Source(constant, compared or is_whole) for constant, compared in found
                    )
        if self.written and not self._writes_reach_the_same(aliases):
            raise Unsupported("it mixes in-place ops with detach, or with a view such as einsum's")
        builder = self.builder
        program = self._finish(self._argument(self.signature.result))
        self._refuse_if_unwritten(builder.graph)
        shapes, reached = list(self.signature.constants), self._sources_of(self.signature.result)
        cut_off = [index for index in range(len(shapes)) if (index, False) not in reached]
        return Translation(
            program,
            unreached=tuple(index for index in cut_off if (index, True) not in reached),
            only_compared=tuple(index for index in cut_off if (index, True) in reached),
            unrounded=tuple(builder.unrounded),
        )

    def _writes_reach_the_same(self, real: tuple[int, ...]) -> bool:
        """Whether each written tensor shares its memory with the same others here as in f."""
        own = first_aliases([x.entries for x in self.tracked])
        pairs = set(zip(real, own, strict=False))
        return len(real) == len(own) and all(
            (a == real[index]) == (b == own[index]) for index in self.written for a, b in pairs
        )

    def _finish(self, result: Symbol) -> Any:
        self.builder.finish(result)
        return Program(self.builder.graph, list(self.signature.constants), self.builder.batch)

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
                case (trace.CONSTANT, index, _):
                    found.add(_Source(index, compared=False))
                case (trace.SEQUENCE, _, items):
                    found |= self._sources_of(*items)
        return found

    def _argument(self, x: Any) -> Any:
        match x:
            case (trace.TRACKED, index):
                return self.tracked[index]
            case (trace.CONSTANT, index, dtype):
                shape = self.signature.constants[index]
                return self.builder.constant(self.offsets[index], shape).of(dtype)
            case (trace.NUMBER, index):
                return self.builder.constant(self.offsets[-1] + index, ())
            case (trace.INDICES, index, dtype):
                values, shape = self.signature.indices[index]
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
        if kind_of(func) is Kind.IN_PLACE or kwargs.get("inplace"):
            self.written.update(index for index, _, _ in results)
        if name in ("__getitem__", "__setitem__") and any(
            isinstance(x, Symbol) for x in (args[1] if type(args[1]) is tuple else args[1:2])
        ):
            raise Unsupported("it indexes with a tensor that depends on t, y or u")
        if name in MOVES:
            options = [*args[1:], *(x for k, x in kwargs.items() if k not in ("input", "tensors"))]
            if not name.endswith(_MOVES_OF_SEVERAL) and not _are_plain(options):
                raise TypeError
            moved = func(
                *_entries(args), **dict(zip(kwargs, _entries(kwargs.values()), strict=True))
            )
            pieces = moved if isinstance(moved, tuple) else (moved,)
            for (index, _, dtype), entries in zip(results, pieces, strict=True):
                if index == len(self.tracked):
                    self.tracked.append(Symbol(self.builder, entries).of(dtype))
            return
        ((index, strides, dtype),) = results
        if name == "__setitem__":
            target, where, value = args
            target.entries[where] = self._cast(value, dtype).entries.clone()
            return
        result = self._compute(func, name, args, kwargs, dtype)
        if index < len(self.tracked):
            if result is not self.tracked[index]:
                self.tracked[index].entries.copy_(result.entries.clone())
        else:
            # With the real strides, later reshapes copy or alias just as they did in f.
            entries = torch.empty_strided(result.shape, strides, dtype=torch.int64)
            self.tracked.append(Symbol(self.builder, entries.copy_(result.entries)).of(dtype))

    def _cast(self, x: Symbol | float, dtype: torch.dtype) -> Symbol:
        return self.builder.symbol(converted(x, dtype, self.signature.dtype))

    def _compute(
        self, func: Any, name: str, args: list[Any], kwargs: dict[str, Any], dtype: torch.dtype
    ) -> Symbol:
        builder = self.builder
        args += [kwargs.pop(key) for key in _OPERANDS if key in kwargs]
        kwargs = {_NUMPY_KEYWORDS.get(key, key): x for key, x in kwargs.items()}
        kwargs = {
            key: x
            for key, x in kwargs.items()
            if key not in ("inplace", "dtype") and (x is not None or key == "dim")
        }
        if name in _FILLED or name in ("full_like", "fill_", "zero_", "copy_"):
            given = kwargs.get("fill_value", kwargs.get("value", args[1] if args[1:] else 0))
            if name == "copy_" and not args[1:]:
                raise TypeError
            shape = func(*_entries(args)).shape if name.startswith("new_") else args[0].shape
            fill = builder.symbol(_FILLED[name]) if name in _FILLED else self._cast(given, dtype)
            return fill.moved("expand", shape)
        if name == "pad":
            options = dict(zip(("pad", "mode", "value"), args[1:], strict=False)) | kwargs
            if options.get("mode", "constant") == "constant":
                options["value"] = int(self._cast(options.get("value") or 0, dtype).entries)
            return Symbol(builder, func(args[0].entries, **options))
        if name in _CASTS or kind_of(func) is Kind.DROPOUT:
            return self._cast(args[0], dtype)
        if name == "where" and func is torch.Tensor.where:
            args[:2] = args[1], args[0]
        if func is torch.linalg.cross:
            kwargs.setdefault("dim", -1)
        return self._apply_rule(func, args, kwargs, dtype)

    def _apply_rule(
        self, func: Any, args: list[Any], kwargs: dict[str, Any], dtype: torch.dtype
    ) -> Symbol:
        name, state = name_of(func), self.signature.dtype
        in_place = kind_of(func) is Kind.IN_PLACE
        name = name[:-1] if in_place and not name.endswith("__") else name
        name = SYNONYMS.get(name, name)
        if dtype is torch.bool:
            name = SYNONYMS_FOR_BOOLEANS.get(name, name)
        # Unlike other in-place ops, detach_ leaves the tensor's views as they were.
        if name not in RULES or (in_place and name == "detach"):
            raise Unsupported(f"it calls {name_of(func)}, which the compiled loop does not have")
        if name in LOGIC:
            count = 1 if name in ("any", "all") else 2
            args[:count] = [self._cast(x, torch.bool) for x in args[:count]]
            dtype = state
        elif name in COMPARISONS:
            dtype = common_dtype(*args)
            if dtype not in (state, torch.float32) and dtype.is_floating_point:
                raise Unsupported(f"{name_of(func)} compares in {dtype}, not the state's dtype")
        elif dtype is not state and not self._is_exact(name, args, kwargs, dtype, in_place):
            raise Unsupported(f"{name_of(func)} gives {dtype}, not the state's dtype")
        with self.builder.working_in(dtype):
            return RULES[name](*args, **kwargs)

    def _is_exact(
        self, name: str, args: list[Any], kwargs: dict[str, Any], dtype: torch.dtype, in_place: bool
    ) -> bool:
        """Whether the rule gives torch's very bits in `dtype`, which is not the state's."""
        dtypes = {x.dtype for x in (*args, *kwargs.values()) if isinstance(x, Symbol)}
        if name not in EXACT or "alpha" in kwargs:
            return False
        if dtype is torch.bool:
            return name in ("where", "detach", "data")
        if not dtype.is_floating_point:
            numbers = [x for x in (*args, *kwargs.values()) if isinstance(x, float)]
            return not numbers and not any(x.is_floating_point for x in dtypes)
        # In place, torch computes in the wider dtype. On a GPU it may divide by multiplying.
        is_wider = in_place and torch.float64 in dtypes
        return not is_wider and (self.signature.is_cpu or name not in ("div", "floor_divide"))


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
