"""Decides from two evaluations of f whether the rest can be compiled.

They are the first two of a solve or, in a training loop, the first of this solve and of the last.
"""

import threading
import weakref
from collections.abc import Callable
from typing import NamedTuple

import torch

from .._kernels.compiled_loop import Recorded
from .._kernels.program import Program
from .trace import Signature, Trace, Unsupported
from .translate import translate

_CHANGES = "it changes from call to call, or runs code that torch functions do not show"


class _Witness(NamedTuple):
    """One call of f, to compare another with. It keeps none of f's tensors alive."""

    signature: Signature
    numbers: list[float]
    captured: list[weakref.ref[torch.Tensor]]
    program: Program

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

    def call(self, f: Callable[..., object], arguments: list[torch.Tensor]) -> object:
        """f(*arguments). This empties the list, whose tensors nobody else may hold."""
        if self.refusal:
            return f(*arguments)
        trace = Trace(arguments)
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
        if witness and witness.agrees(trace, signature):
            self._witness = witness
        return self._witness is None

    def recorded(self, like: torch.Tensor) -> Recorded | str:
        """After the calls: the program with its numbers, or why f must be called."""
        if self.refusal:
            return self.refusal
        trace, signature = self._traces[0]
        if self._witness is None:
            program = translate(signature, len(trace.numbers))
            if isinstance(program, str):
                return program
            captured = [weakref.ref(tensor) for tensor in trace.captured.values()]
            self._witness = _Witness(signature, trace.numbers, captured, program)
            second, again = self._traces[1]
            if not self._witness.agrees(second, again) or not all(
                map(_equal, trace.constants, second.constants)
            ):
                return _CHANGES
        # Constants that f makes itself cannot be compared with those of an earlier solve.
        if all(id(tensor) in trace.captured for tensor in trace.constants):
            _last.witness = self._witness
        dtype, device = like.dtype, like.device
        tensors = [
            x if x.dtype is dtype and x.device == device else x.to(like) for x in trace.constants
        ]
        return Recorded(self._witness.program, tuple(tensors), tuple(trace.numbers))


def _equal(a: torch.Tensor, b: torch.Tensor) -> bool:
    if a is b:
        return True
    if a.is_cuda and torch.cuda.is_current_stream_capturing():
        return True  # values cannot be read now; the warm-up that capture needs has compared them
    return a.dtype is b.dtype and torch.equal(a, b)
