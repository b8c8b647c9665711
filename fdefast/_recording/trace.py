"""Notes down the torch calls of one real evaluation of f.

A tensor that depends on t, y or u is *tracked*, and calls that take one go into the trace. All
others are constants: torch computes them, so autograd reaches whatever they were made from.
"""

import sys
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from .._arguments import autocast_dtype
from .._torch_internals import use_count, version_of
from . import sparse
from .kinds import Kind, kind_of, name_of


class Unsupported(Exception):
    """Why f cannot run in the compiled loop."""


# An argument is written as a tuple that starts with one of these, or as itself if it is a plain
# value. Traces are then hashable, and equal exactly when they mean the same program.
TRACKED, CONSTANT, NUMBER, INDICES, SEQUENCE, SLICE, FLAG, SPARSE = range(8)
_OTHER_DTYPES = {torch.bool, torch.int32, torch.int64, torch.float32}  # than the state's
_PLAIN = {int, str, type(None), type(...), torch.dtype, torch.device, torch.memory_format}
_COMPARABLE = _PLAIN | {bool, float}


class Signature(NamedTuple):
    """All that the program depends on."""

    arguments: tuple[torch.Size, ...]
    dtype: torch.dtype
    is_cpu: bool
    calls: tuple[Any, ...]  # (function, args, kwargs, results); a result is (index, strides, dtype)
    result: Any
    constants: tuple[torch.Size, ...]
    indices: tuple[Any, ...] = ()  # (values, shape) of each; on a graph, None for lists of edges
    stand_ins: Any = None  # for an f on a graph: see stand_ins.py


class Trace(TorchFunctionMode):
    shapes: list[torch.Size]  # of the tracked tensors, if there are indices
    uses_sparse = False
    aliases: tuple[int, ...] = ()  # `first_aliases` of the tracked tensors, in a WaryTrace

    def __init__(self, arguments: list[torch.Tensor]) -> None:
        self.refusal: str | None = None
        self.constants: list[torch.Tensor] = []
        self.numbers: list[float] = []
        self.indices: list[np.ndarray] = []  # copies, so f cannot change them afterwards
        self.captured: dict[int, torch.Tensor] = {}  # constants that no call here made
        self.recipe: list[Any] = []  # the calls that made the other constants, without tensors
        self._made: dict[int, torch.Tensor] = {}
        self._calls: list[Any] = []
        self._shapes = tuple([argument.shape for argument in arguments])
        self._dtype, self._device = arguments[1].dtype, arguments[1].device
        self._is_cpu = arguments[1].is_cpu
        # What autocast has lowered is noted as float32, which is how the compiled loop runs it.
        self.lowered = autocast_dtype(self._device)
        self._grad_enabled = torch.is_grad_enabled()
        self._tracked = list(arguments)  # kept alive, so that their ids stay theirs
        self._names = {id(x): (TRACKED, index) for index, x in enumerate(arguments)}
        self._constant_names: dict[int, Any] = {}

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if torch.compiler.is_compiling() or self.refusal or (kind := kind_of(func)) is Kind.QUERY:
            return func(*args, **(kwargs or {}))
        kwargs = kwargs or {}
        try:
            call = self._before(func, kind, args, kwargs)
        except Unsupported as reason:
            self.refusal = str(reason)
            return func(*args, **kwargs)
        except (RuntimeError, ValueError):  # torch.func's and lazy tensors have no memory
            self.refusal = f"it calls {name_of(func)} on a tensor that cannot be inspected"
            return func(*args, **kwargs)
        result = func(*args, **kwargs)
        if call:
            self._after(call, args[0] if result is None else result)
        else:
            self._note_made(result, kind)
        return result

    def note_result(self, result: torch.Tensor) -> None:
        self._result: Any = self._names.get(id(result)) or self._constant(result)

    def has_lowered_constants(self) -> bool:
        """Whether autocast may have rounded what torch works out for the program."""
        return bool(self.lowered) and any(x.dtype is self.lowered for x in self._made.values())

    def signature(self) -> Signature:
        """Ends the trace. Of the tensors in it, the caller may hold the result alone, once.

        The signature lacks the values of the indices, until `indices.with_indices` adds them.

        The result is no argument here, since how many references an argument has depends on the
        interpreter: a debugger, or a torch.compile that has failed, adds one.
        """
        name = self._result
        if self.indices:
            self.shapes = [x.shape for x in self._tracked]
        self._refuse_if_kept(name[1] if name[0] == TRACKED else -1)
        if self.refusal:
            raise Unsupported(self.refusal)
        shapes = tuple([constant.shape for constant in self.constants])
        return Signature(self._shapes, self._dtype, self._is_cpu, tuple(self._calls), name, shapes)

    def _refuse_if_kept(self, result: int) -> None:
        """A tensor that f stores, for a penalty say, would come from two evaluations only."""
        counts = holders(self._tracked)
        if result >= 0:
            counts[result] -= 1
        if max(counts) > UNHELD:
            self.refusal = self.refusal or "it keeps a tensor that depends on t, y or u"
        self._tracked.clear()

    def _before(self, func: Any, kind: Kind, args: Any, kwargs: dict[str, Any]) -> Any:
        """The call as it goes into the trace; None where it involves constants alone."""
        target = kwargs.get("out") if kwargs else None
        # Most calls are plain ones on a tracked tensor, and need none of these questions.
        if kind is not Kind.PLAIN or not args or id(args[0]) not in self._names:
            if kind is Kind.IMPURE or (kind is Kind.DROPOUT and _drops(*args, **kwargs)):
                raise Unsupported(f"it calls {name_of(func)}, which must run at every evaluation")
            tensors = tensors_in(args[:1] if kind is Kind.LIKE else (*args, *kwargs.values()))
            if kind is Kind.LIKE and name_of(func).startswith("new_"):
                tensors = tensors_in((*args[1:], *kwargs.values()))
            in_place = kind is Kind.IN_PLACE or kwargs.get("inplace")
            if self._names.keys().isdisjoint(map(id, tensors)):
                for tensor in tensors:
                    self._note_captured(tensor)
                if in_place or target is not None:
                    self._check_private(func, tensors[0] if in_place else target, self.constants)
                self.recipe.append((func, _outline(args), kwargs and _outline(kwargs.items())))
                return None
            if in_place and id(tensors[0]) not in self._names:
                self._start_tracking(func, tensors[0])
        if target is not None:
            raise Unsupported(f"it calls {name_of(func)} with out=")
        if torch.is_grad_enabled() != self._grad_enabled:
            raise Unsupported("it switches autograd on or off, or uses a custom autograd.Function")
        describe = self._describe
        named = tuple([(key, describe(x, func)) for key, x in kwargs.items()]) if kwargs else ()
        return func, tuple([describe(x, func) for x in args]), named

    def _after(self, call: Any, result: Any) -> None:
        results = []
        for tensor in result if isinstance(result, tuple) else (result,):
            if type(tensor) is not torch.Tensor:
                self.refusal = (
                    f"it reads a value that depends on t, y or u, with {name_of(call[0])}"
                )
                continue
            dtype = torch.float32 if tensor.dtype is self.lowered else tensor.dtype
            if dtype is not self._dtype and dtype not in _OTHER_DTYPES:
                self.refusal = f"{name_of(call[0])} gives {dtype}, not the state's dtype"
            elif tensor.device != self._device:
                self.refusal = f"{name_of(call[0])} leaves the state's device"
            elif tensor.layout is not torch.strided:
                self.refusal = f"{name_of(call[0])} gives a sparse tensor"
            else:
                new = (TRACKED, len(self._tracked))
                if (name := self._names.setdefault(id(tensor), new)) is new:
                    self._tracked.append(tensor)
                results.append((name[1], tensor.stride(), dtype))
        self._calls.append((*call, tuple(results)))

    def _start_tracking(self, func: Any, buffer: torch.Tensor) -> None:
        """A buffer that f made is about to receive tracked values."""
        self._note_captured(buffer)
        others = [x for x in (*self._made.values(), *self.constants) if x is not buffer]
        self._check_private(func, buffer, others)
        if id(buffer) in self._constant_names:
            raise Unsupported(f"{name_of(func)} changes a tensor that it has used")
        before = buffer.clone()
        self._made[id(before)] = before
        del self._made[id(buffer)]
        self._after((torch.clone, (self._constant(before),), ()), buffer)

    def _check_private(self, func: Any, target: Any, others: list[torch.Tensor]) -> None:
        def address(tensor: torch.Tensor) -> int:
            return sparse.stored_values(tensor).untyped_storage().data_ptr()

        shared = {address(x) for x in (*self.captured.values(), *others)}
        if not isinstance(target, torch.Tensor) or address(target) in shared:
            raise Unsupported(f"{name_of(func)} changes a tensor that is in use elsewhere")

    def _note_captured(self, tensor: torch.Tensor) -> None:
        if id(tensor) not in self._made:
            self.captured[id(tensor)] = tensor

    def _note_made(self, result: Any, kind: Kind) -> None:
        for tensor in tensors_in((result,)):
            if id(tensor) not in self.captured:
                self._made[id(tensor)] = tensor
        if kind is Kind.BLANK:  # so that two calls of f make equal constants
            result.detach().zero_()

    def _constant(self, tensor: torch.Tensor) -> tuple[int, int, torch.dtype]:
        name = self._constant_names.get(id(tensor))
        if name is None:
            ordinary = type(tensor) in (torch.Tensor, torch.nn.Parameter)
            if not ordinary or tensor.layout is not torch.strided or tensor.dtype.is_complex:
                raise Unsupported("it uses a sparse or complex tensor, or a subclass of Tensor")
            self._note_captured(tensor)
            name = self._constant_names[id(tensor)] = (CONSTANT, len(self.constants), tensor.dtype)
            self.constants.append(tensor)
        return name

    def _index_list(self, values: np.ndarray) -> int:
        self.indices.append(values)
        return len(self.indices) - 1

    def _sparse(self, matrix: torch.Tensor, func: Any) -> Any:
        if not self._is_cpu or not sparse.is_matrix(matrix):
            raise Unsupported("it uses a sparse tensor other than a COO or CSR matrix on the CPU")
        if not name_of(func).startswith("_sparse_") and sparse.shows_dense_gradient(matrix):
            raise Unsupported(
                f"{name_of(func)} gives gradients to the zeros of a learnt sparse matrix too, "
                "unlike torch.sparse.mm"
            )
        if id(matrix) not in self._constant_names:
            self._note_captured(matrix)
            self.uses_sparse = True
            rows, columns, values = sparse.entries(matrix)
            self._made[id(values)] = values
            lists = self._index_list(rows), self._index_list(columns)
            self._constant_names[id(matrix)] = SPARSE, self._constant(values), *lists, matrix.shape
        return self._constant_names[id(matrix)]

    def _describe(self, x: Any, func: Any) -> Any:
        if isinstance(x, torch.Tensor):
            if name := self._names.get(id(x)):
                return name
            if x.layout is not torch.strided:
                return self._sparse(x, func)
            if x.dtype.is_floating_point or not name_of(func).endswith(_TAKE_INDICES):
                return self._constant(x)
            self._note_captured(x)
            return INDICES, self._index_list(_copy_of(x)), x.dtype
        if type(x) in _PLAIN:
            return x
        if isinstance(x, np.ndarray) and x.dtype.kind in "ib" and name_of(func).endswith("item__"):
            return (
                INDICES,
                self._index_list(x.copy()),
                torch.bool if x.dtype.kind == "b" else torch.int64,
            )
        if isinstance(x, np.generic):
            x = x.item()
        if isinstance(x, bool):  # True equals 1, but indexes differently
            return FLAG, x
        if isinstance(x, float) and name_of(func) in TAKE_ANY_NUMBER:
            self.numbers.append(x)
            return NUMBER, len(self.numbers) - 1
        if isinstance(x, float | int):
            return x
        if isinstance(x, tuple | list):
            items = tuple([self._describe(item, func) for item in x])
            return SEQUENCE, list if isinstance(x, list) else tuple, items
        if isinstance(x, slice):
            return SLICE, *(self._describe(part, func) for part in (x.start, x.stop, x.step))
        raise Unsupported(f"it passes a {type(x).__name__} to {name_of(func)}")


class WaryTrace(Trace):
    """Also notices views, and hidden writes as by TorchScript. Too slow for every solve."""

    _writes = 0

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if torch.compiler.is_compiling() or self.refusal or kind_of(func) is Kind.QUERY:
            return func(*args, **(kwargs or {}))
        self._refuse_if_written()
        result = super().__torch_function__(func, types, args, kwargs)
        self._writes = self._count_writes()
        return result

    def __enter__(self) -> Any:
        self._writes = self._count_writes()
        return super().__enter__()

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)
        self._refuse_if_written()
        if not self.refusal:
            self.aliases = first_aliases(self._tracked)

    def _count_writes(self) -> int:
        recent = self._tracked[-8:]  # which keeps the cost linear in the calls
        return sum([version_of(x) for x in recent if not x.is_inference()])

    def _refuse_if_written(self) -> None:
        if not self.refusal and self._count_writes() != self._writes:
            self.refusal = "it changes a tensor in code that torch functions do not show"


def first_aliases(tensors: list[torch.Tensor]) -> tuple[int, ...]:
    """For each tensor, the index of the first that shares its memory."""
    first: dict[int, int] = {}
    return tuple(first.setdefault(x.untyped_storage().data_ptr(), i) for i, x in enumerate(tensors))


_TAKE_INDICES = (
    *("item__", "select", "narrow", "roll"),
    *("gather", "take_along_dim", "repeat_interleave"),
    *("index_add", "index_add_", "scatter_add", "scatter_add_"),
    *("scatter_reduce", "scatter_reduce_"),
)
# A new value for one of these numbers needs no new program.
TAKE_ANY_NUMBER = frozenset({"add", "sub", "mul", "div", "__rsub__", "__rdiv__", "__rtruediv__"})


def _outline(items: Any) -> list[Any]:
    """Arguments to compare with those of another call. What could hide a change equals nothing."""
    return [
        x
        if type(x) in _COMPARABLE
        else _outline(x)
        if isinstance(x, tuple | list)
        else _outline((x.start, x.stop, x.step))
        if type(x) is slice
        else None
        if isinstance(x, torch.Tensor)
        else object()
        for x in items
    ]


def _copy_of(indices: torch.Tensor) -> np.ndarray:
    """An expanded tensor stays so. The original is left alone: numpy() would forbid resizing it."""
    if all(strides := indices.stride()):
        return indices.clone().numpy(force=True)
    compact = indices[tuple([slice(None if step else 1) for step in strides])]
    return np.broadcast_to(compact.clone().numpy(force=True), indices.shape)


def unexpanded(values: np.ndarray) -> np.ndarray:
    """With one entry along each axis that merely repeats it."""
    if all(values.strides):
        return values
    return values[tuple([slice(None if step else 1) for step in values.strides])]


def same_indices(a: np.ndarray, b: np.ndarray) -> bool:
    return a.shape == b.shape and bool((unexpanded(a) == unexpanded(b)).all())


def holders(tensors: list[Any]) -> list[int]:
    # While C++ holds a tensor, it holds one reference to the Python object too.
    return [sys.getrefcount(x) - (use_count(x) > 1) for x in tensors]


(UNHELD,) = holders([torch.empty(0)])


def _drops(
    input: Any = None, p: float = 0.5, training: bool = True, *_: Any, train: bool = True, **__: Any
) -> bool:
    return bool(p and training and train)


def tensors_in(items: Any) -> list[torch.Tensor]:
    found = []
    for item in items:
        if isinstance(item, torch.Tensor):
            found.append(item)
        elif isinstance(item, tuple | list):
            found += tensors_in(item)
    return found
