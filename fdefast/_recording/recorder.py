"""Decides from two evaluations of f whether the rest can be compiled.

They are the first two of a solve or, in a training loop, the first of this solve and of the last.
"""

import threading
import weakref
from collections.abc import Callable
from typing import NamedTuple

import torch

from .._arguments import can_read
from .._kernels.compiled_loop import Recorded
from .._torch_internals import has_saved_tensor_hooks
from .trace import Signature, Trace, Unsupported, WaryTrace
from .translate import Translation, translate

_CHANGES = (
    "it changes from call to call, or runs code that torch functions do not show "
    "(TorchScript, torch.compile, torch.func, or torch.Tensor(...) in place of torch.tensor(...))"
)
_SCRIPTS = (torch.ScriptFunction, torch.ScriptMethod, torch.jit.ScriptModule)


class _Witness(NamedTuple):
    """One call of f, to compare another with. It keeps none of f's tensors alive."""

    signature: Signature
    numbers: list[float]
    captured: list[weakref.ref[torch.Tensor]]
    translation: Translation

    def agrees(self, trace: Trace, signature: Signature) -> bool:
        # A tensor that is new in each call, and that no traced call made, may hide t or y.
        same_tensors = [id(reference()) for reference in self.captured] == list(trace.captured)
        return same_tensors and signature == self.signature and trace.numbers == self.numbers


_last = threading.local()


class Recorder:
    """The evaluations are the solve's real ones, so falling back to calling f repeats nothing."""

    def __init__(self) -> None:
        self.refusal: str | None = None
        self._witness: _Witness | None = None
        self._traces: list[tuple[Trace, Signature]] = []
        self._arrays: list[tuple[torch.Tensor, torch.Tensor]] = []  # and their first values

    def call(self, f: Callable[..., object], arguments: list[torch.Tensor]) -> object:
        """f(*arguments). This empties the list, whose tensors nobody else may hold."""
        if self.refusal:
            return f(*arguments)
        trace = WaryTrace(arguments) if self._traces else Trace(arguments)
        if self._traces and isinstance(f, _SCRIPTS):  # it may have returned y itself, so far
            trace.refusal = _CHANGES
        with trace:
            result = f(*arguments)
        arguments.clear()
        if isinstance(result, torch.Tensor):
            try:
                self._traces.append((trace, trace.signature(result)))
            except Unsupported as reason:
                self.refusal = str(reason)
        return result

    def needs_second_call(self) -> bool:
        """False if the first call settles it: by a refusal, or by repeating the last recording."""
        if self.refusal:
            return False
        ((trace, signature),) = self._traces
        witness, _last.witness = getattr(_last, "witness", None), None
        # A checkpoint's replay must save the same tensors, so it must call f as often.
        if witness and not has_saved_tensor_hooks() and witness.agrees(trace, signature):
            self._witness = witness
            return False
        # Numpy can change these behind torch's back.
        tensors = trace.captured | {id(x): x for x in trace.constants}
        self._arrays = [(x, x.clone()) for x in tensors.values() if _is_from_numpy(x)]
        return True

    def recorded(self, like: torch.Tensor) -> Recorded | str:
        """After the calls: the program with its numbers, or why f must be called."""
        if self.refusal:
            return self.refusal
        trace, signature = self._traces[0]
        if self._witness is None:
            second, again = self._traces[1]
            unchanged = all(_equal(*pair) for pair in self._arrays)
            if signature != again or not unchanged or not _same_numbers(trace, second):
                return _CHANGES
            translation = translate(signature, len(trace.numbers))
            if isinstance(translation, str):
                return translation
            captured = [weakref.ref(tensor) for tensor in trace.captured.values()]
            self._witness = _Witness(signature, trace.numbers, captured, translation)
        # Constants that f makes itself cannot be compared with those of an earlier solve.
        if all(id(tensor) in trace.captured for tensor in trace.constants):
            _last.witness = self._witness
        dtype, device = like.dtype, like.device
        tensors = [
            x if x.dtype is dtype and x.device == device else x.to(like) for x in trace.constants
        ]
        program, unreached, only_compared = self._witness.translation
        for index in unreached:  # an optimiser treats None and zeros differently
            tensors[index] = tensors[index].detach()
        originals = tuple(tensors)
        for index in only_compared:
            tensors[index] = tensors[index].detach()
        return Recorded(program, tuple(tensors), tuple(trace.numbers), originals)


def _same_numbers(first: Trace, second: Trace) -> bool:
    return (
        first.numbers == second.numbers
        and len(first.captured) == len(second.captured)
        and all(map(_same_source, first.captured.values(), second.captured.values()))
        and all(map(_equal, first.constants, second.constants))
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
