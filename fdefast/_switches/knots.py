"""Where times lie among the knots of a piecewise linear input.

Knots are (1 or batch, knots), measured from the start. They may repeat, except for the last.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._kernels.graph import Indices


class Segments(NamedTuple):
    first: Indices  # the knot at the start of each
    start: NDArray[np.float64]
    end: NDArray[np.float64]
    share: NDArray[np.float64]  # of the way from the start to the end


def locate(knots: NDArray[np.float64], offsets: NDArray[np.float64], rows: Indices) -> Segments:
    """`offsets` and `rows` broadcast together."""
    if len(knots) == 1:
        first = np.searchsorted(knots[0, 1:-1], offsets, side="right")
        start, end = knots[0, first], knots[0, first + 1]
    else:  # a binary search in each row
        first = np.zeros(np.broadcast_shapes(offsets.shape, rows.shape), np.int64)
        last = knots.shape[1] - 2
        for bit in reversed(range(last.bit_length())):
            tried = np.minimum(first + (1 << bit), last)
            first = np.where(knots[rows, tried] <= offsets, tried, first)
        start, end = knots[rows, first], knots[rows, first + 1]
    return Segments(first, start, end, ((offsets - start) / (end - start)).clip(0, 1))
