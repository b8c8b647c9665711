"""Decides from the first two evaluations of a solve whether the rest can be compiled."""

from collections.abc import Callable

import torch

from .._kernels.compiled_loop import Recorded
from .trace import Signature, Trace, Unsupported
from .translate import translate

_CHANGES = "it changes from call to call, or runs code that torch functions do not show"


class Recorder:
    """The evaluations are the solve's real ones, so falling back to calling f repeats nothing."""

    def __init__(self) -> None:
        self.refusal: str | None = None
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

    def recorded(self, like: torch.Tensor) -> Recorded | str:
        """After two calls: the program with its numbers, or why f must be called."""
        if self.refusal:
            return self.refusal
        (first, signature), (second, again) = self._traces
        program = translate(signature, len(first.numbers))
        if isinstance(program, str):
            return program
        # A tensor that is new in each call, and that no traced call made, may hide t or y.
        if (
            signature != again
            or first.numbers != second.numbers
            or first.captured.keys() != second.captured.keys()
        ):
            return _CHANGES
        tensors = []
        for tensor, twin in zip(first.constants, second.constants, strict=True):
            if tensor is not twin and not _equal(tensor, twin):
                return _CHANGES
            matches = tensor.dtype is like.dtype and tensor.device == like.device
            tensors.append(tensor if matches else tensor.to(like))
        return Recorded(program, tuple(tensors), tuple(first.numbers))


def _equal(a: torch.Tensor, b: torch.Tensor) -> bool:
    if a.is_cuda and torch.cuda.is_current_stream_capturing():
        return True  # values cannot be read now; the warm-up that capture needs has compared them
    return a.dtype is b.dtype and torch.equal(a, b)
