"""Decides whether the indices of a trace are part of its program, or the edges of a graph."""

import threading
from typing import NamedTuple

import numpy as np

from .._kernels.graph_field import EdgeLists
from .row_axes import MIXED
from .stand_ins import Rewriter, as_key, is_zero, needs_graph
from .trace import (
    Signature,
    Trace,
    Unsupported,
    same_indices,
    unexpanded,
)

_MOST_KEPT = 1 << 20  # indices kept until the next solve; with more, rewriting costs little


class _Rewriting(NamedTuple):
    """A result, with all that it depends on. A training loop on one graph meets it again."""

    signature: Signature
    indices: list[np.ndarray]
    are_zero: dict[int, bool]  # of the constants that were asked
    result: tuple[Signature, EdgeLists]

    def serves(self, signature: Signature, trace: Trace) -> bool:
        return (
            signature == self.signature
            and all(map(same_indices, trace.indices, self.indices))
            and all(is_zero(trace.constants[k]) == was for k, was in self.are_zero.items())
        )


_last = threading.local()


def with_indices(signature: Signature, trace: Trace) -> tuple[Signature, EdgeLists | None]:
    """The trace's whole signature and, if f works on a graph, the edges."""
    if not trace.indices:
        return signature, None
    if (last := getattr(_last, "rewriting", None)) and last.serves(signature, trace):
        return last.result
    if not trace.uses_sparse and not any(needs_graph(x, trace.shapes) for x in signature.calls):
        return signature._replace(indices=tuple(map(as_key, trace.indices))), None
    if not signature.is_cpu:
        raise Unsupported("it works on a graph, which is compiled on the CPU only")
    reasons = []
    for axis in range(len(signature.arguments[1])):
        rewriter = Rewriter(signature, trace, axis)
        try:
            result = rewriter.rewritten()
        except Unsupported as reason:
            reasons.append(str(reason))
            continue
        if sum([unexpanded(x).size for x in trace.indices]) <= _MOST_KEPT:
            _last.rewriting = _Rewriting(signature, trace.indices, rewriter.are_zero, result)
        return result
    raise Unsupported(next((reason for reason in reasons if reason != MIXED), MIXED))
