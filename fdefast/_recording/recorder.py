"""Decides from two evaluations of f whether the rest can be compiled.

They are the first two of a solve or, in a training loop, the first of this solve and of the last.
An f that is new is also searched for Python state that would make later calls differ.

Under autocast the evaluations are lowered as usual, but the program is that of f in float32.
"""

import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from .._arguments import can_read
from .._kernels.compiled_loop import Recorded
from .._kernels.graph_field import EdgeLists
from .._kernels.tracking import kept_in_memory
from .._torch_internals import saved_tensor_hooks
from .dtypes import are_exact
from .graph_replay import translate_on_graph
from .indices import with_indices
from .python_state import PythonState, code_of
from .trace import Signature, Trace, Unsupported, WaryTrace, same_indices
from .translate import Translation, translate

_CHANGES = (
    "it changes from call to call, or runs code that torch functions do not show "
    "(TorchScript, torch.compile, torch.func, or torch.Tensor(...) in place of torch.tensor(...))"
)
_ROUNDS = "it computes in integers or in float32, and could not be rounded as torch would round it"
ON_A_GRAPH = "it works on a graph, which only the explicit methods compile"
_NEEDS_AUTOCAST = "autocast is on, and it does not work alike without it"
_SCRIPTS = (torch.ScriptFunction, torch.ScriptMethod, torch.jit.ScriptModule)


class _Witness(NamedTuple):
    """One call of f, to compare another with. It keeps none of f's tensors alive."""

    signature: Signature
    numbers: list[float]
    recipe: list[Any]
    captured: list[weakref.ref[torch.Tensor]]
    translation: Translation
    code: object
    counts: bool  # its calls change Python state, which it does not seem to read

    def agrees(self, trace: Trace, signature: Signature) -> bool:
        # A tensor that is new in each call, and that no traced call made, may hide t or y.
        same_tensors = [id(reference()) for reference in self.captured] == list(trace.captured)
        same_numbers = trace.numbers == self.numbers and trace.recipe == self.recipe
        return same_tensors and signature == self.signature and same_numbers


_last = threading.local()
# By code and signature, those that passed the search for Python state, and whether they count.
_searched: dict[tuple[object, Signature], bool] = {}
# Likewise, why some have no translation. Their second call is still made, so that every solve
# rounds alike, but it is not traced.
_untranslatable: dict[tuple[object, Signature], str] = {}
_MOST_SEARCHED = 1024


class Recorder:
    """The evaluations are the solve's real ones, so falling back to calling f repeats nothing."""

    def __init__(self) -> None:
        self.refusal: str | None = None
        self._witness: _Witness | None = None
        self._traces: list[tuple[Trace, Signature]] = []
        self._arrays: list[tuple[torch.Tensor, torch.Tensor]] = []  # and their first values
        self._signature: Signature  # the first trace's, complete with its indices
        self._edges: EdgeLists | None  # if f works on a graph
        self._f: Callable[..., Any]
        self._code: object = None
        self._arguments: list[torch.Tensor] = []  # for `confirm` and `_without_autocast`
        self._counts = self._needs_confirming = False

    def call(self, f: Callable[..., object], arguments: list[torch.Tensor]) -> object:
        """f(*arguments). This empties the list, whose tensors nobody else may hold."""
        if self.refusal:
            return f(*arguments)
        if not self._traces:
            self._code = code_of(f)
            self._f, trace = f, Trace(arguments)
            if trace.lowered or ((witness := getattr(_last, "witness", None)) and witness.counts):
                self._arguments = [x.detach() for x in arguments]
            return self._traced(trace, f, arguments)
        key = (self._code, self._signature)
        if reason := _untranslatable.get(key):
            self.refusal = reason
            return f(*arguments)
        trace = WaryTrace(arguments)
        if isinstance(f, _SCRIPTS):  # it may have returned y itself, so far
            trace.refusal = _CHANGES
        counts = _searched.get(key)
        if counts is not False:
            self._arguments, self._needs_confirming = [x.detach() for x in arguments], True
        if counts is not None:
            self._counts = counts
            return self._traced(trace, f, arguments)
        state = PythonState(f)
        result = self._traced(trace, f, arguments)
        changes = state.changes()
        if changes and state.reads(changes):
            names = ", ".join(sorted(name.lstrip(".") or "an argument" for name in changes))
            self.refusal = self.refusal or f"it reads Python state that its calls change ({names})"
        else:
            if len(_searched) >= _MOST_SEARCHED:
                _searched.clear()
            self._counts = _searched[key] = bool(changes)
        return result

    def _traced(
        self, trace: Trace, f: Callable[..., object], arguments: list[torch.Tensor]
    ) -> object:
        with kept_in_memory(), trace:
            result = f(*arguments)
        arguments.clear()
        if isinstance(result, torch.Tensor):
            try:
                trace.note_result(result)
                signature = trace.signature()
                if not self._traces:
                    self._signature, self._edges = with_indices(signature, trace)
                self._traces.append((trace, signature))
            except Unsupported as reason:
                self.refusal = str(reason)
        return result

    def needs_second_call(self) -> bool:
        """False if the first call settles it: by a refusal, or by repeating the last recording."""
        if self.refusal:
            return False
        ((trace, _),) = self._traces
        witness, _last.witness = getattr(_last, "witness", None), None
        if saved_tensor_hooks():  # `checkpoint` needs its replay to record as many calls
            witness = None
        if witness and witness.code == self._code and witness.agrees(trace, self._signature):
            self._witness, self._needs_confirming = witness, witness.counts
            return False
        # Numpy can change these behind torch's back.
        tensors = trace.captured | {id(x): x for x in trace.constants}
        self._arrays = [(x, x.clone()) for x in tensors.values() if _is_from_numpy(x)]
        return True

    def recorded(self, like: torch.Tensor, takes_graphs: bool = False) -> Recorded | str:
        """After the calls: the program with its numbers, or why f must be called.

        With `takes_graphs`, the program may be a GraphProgram, which only `solve_on_graph` runs.
        """
        if self.refusal:
            return self.refusal
        (trace, signature), edges = self._traces[0], self._edges
        if edges and not takes_graphs:
            return ON_A_GRAPH
        if self._witness is None:
            second, again = self._traces[1]
            unchanged = all(_equal(*pair) for pair in self._arrays)
            if signature != again or not unchanged or not _same_numbers(trace, second):
                return _CHANGES
            translator = translate_on_graph if edges else translate
            translation = translator(self._signature, len(trace.numbers), second.aliases)
            if isinstance(translation, str):
                if len(_untranslatable) >= _MOST_SEARCHED:
                    _untranslatable.clear()
                _untranslatable[self._code, self._signature] = translation
                return translation
            captured = [weakref.ref(tensor) for tensor in trace.captured.values()]
            self._witness = _Witness(
                self._signature,
                trace.numbers,
                trace.recipe,
                captured,
                translation,
                self._code,
                self._counts,
            )
        # The recipe does not show what numpy writes into the constants that f makes.
        if all(id(x) in trace.captured or not _is_from_numpy(x) for x in trace.constants):
            _last.witness = self._witness
        if trace.has_lowered_constants():
            if not (exact := self._without_autocast(trace, signature, like.device)):
                return _NEEDS_AUTOCAST
            trace = exact
        dtype, device = like.dtype, like.device
        tensors = [
            x if x.dtype is dtype and x.device == device else x.to(like) for x in trace.constants
        ]
        program, unreached, only_compared, unrounded = self._witness.translation
        if unrounded and not (
            can_read(like) and are_exact(unrounded, _pool(trace, program, edges))
        ):
            return _ROUNDS
        numbers = tuple(trace.numbers)
        if edges:
            program, numbers = edges.bound(program), (*numbers, *map(float, edges.counts))
        for index in unreached:  # an optimiser treats None and zeros differently
            tensors[index] = tensors[index].detach()
        originals = tuple(tensors)
        for index in only_compared:
            tensors[index] = tensors[index].detach()
        return Recorded(program, tuple(tensors), numbers, originals)

    def _without_autocast(
        self, lowered: Trace, signature: Signature, device: torch.device
    ) -> Trace | None:
        """One more call, for constants with all their digits. None if it does something else."""
        arguments = [x.detach() for x in self._arguments]
        trace = Trace(arguments)
        try:
            with torch.autocast(device.type, enabled=False), kept_in_memory(), trace:
                result = self._f(*arguments)
            arguments.clear()
            trace.note_result(result)
            again = trace.signature()
        except (RuntimeError, Unsupported):  # as from a product of float32 and bfloat16
            return None
        outlines = [([call[0] for call in x.calls], x.constants) for x in (signature, again)]
        return trace if outlines[0] == outlines[1] and trace.numbers == lowered.numbers else None

    def confirm(self, f: Callable[..., object]) -> None:
        """After a compiled solve: raises if one more call of f is not what was compiled.

        Only an f that is new, or that keeps a count, is called. In a training loop the next
        solve's first call would show a change anyway.
        """
        if not self._needs_confirming:
            return
        arguments = [x.detach() for x in self._arguments]
        self._traced(Trace(arguments), f, arguments)
        (first, signature), (last, again) = self._traces[0], self._traces[-1]
        if self.refusal or _calls(signature) != _calls(again) or not _same_numbers(first, last):
            _last.witness = None
            raise RuntimeError(
                "f changed during the solve, which had compiled it from its first calls. "
                "Pass native=False to have it called at every step."
            )


def _calls(signature: Signature) -> tuple[object, ...]:
    """Without their strides, which may depend on whether the arguments need gradients."""
    return *(call[:3] for call in signature.calls), signature.result


def _pool(trace: Trace, program: Any, edges: EdgeLists | None) -> np.ndarray:
    tensors = [x.detach().double().numpy(force=True).ravel() for x in trace.constants]
    if edges:  # a tensor with rows has one place, which gives no bound
        tensors = [
            np.full(1, np.inf) if own else x
            for x, own in zip(tensors, program.per_row, strict=True)
        ]
    counts = edges.counts if edges else []
    return np.concatenate([*tensors, trace.numbers, counts, program.graph.literals])


def _same_numbers(first: Trace, second: Trace) -> bool:
    return (
        first.numbers == second.numbers
        and len(first.captured) == len(second.captured)
        and all(map(_same_source, first.captured.values(), second.captured.values()))
        and all(map(_equal, first.constants, second.constants))
        and all(map(same_indices, first.indices, second.indices))
    )


def _same_source(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a is b or (_is_from_numpy(a) and _is_from_numpy(b) and _equal(a, b))


def _is_from_numpy(x: torch.Tensor) -> bool:
    """The trace cannot see torch.from_numpy, but it does see t or y leaving for numpy."""
    try:
        return x.is_cpu and not x.requires_grad and not x.untyped_storage().resizable()
    except RuntimeError:  # it has no memory of its own
        return False


def _equal(a: torch.Tensor, b: torch.Tensor) -> bool:
    if a is b:
        return True
    if not can_read(a):
        return True  # values cannot be read now; the warm-up that capture needs has compared them
    return a.dtype is b.dtype and torch.equal(a, b)
