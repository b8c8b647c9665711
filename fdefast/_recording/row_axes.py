"""Along which axis of a tensor the nodes or edges lie."""

import functools
from typing import NamedTuple

import torch

from .trace import Unsupported

MIXED = "it mixes the nodes or edges of a graph other than by sums, means and maxima"


class Rows(NamedTuple):
    axis: int
    length: int


def inherited(shape: torch.Size, source: torch.Size, rows: Rows) -> Rows | None:
    """The rows of a result, given those of an operand."""
    for axis in (rows.axis, rows.axis + len(shape) - len(source), *range(len(shape))):
        if 0 <= axis < len(shape) and shape[axis] == rows.length:
            return Rows(axis, rows.length)
    return None


def aligned(shape: torch.Size, other: torch.Size, rows: Rows) -> Rows | None:
    """The rows of a tensor that is broadcast with another."""
    axis = rows.axis + len(shape) - len(other)
    return Rows(axis, rows.length) if axis >= 0 and shape[axis] == rows.length else None


def constant_rows(
    shape: torch.Size, others: list[tuple[torch.Size, Rows]], is_matrix: bool
) -> Rows | None:
    """The rows of a constant, given the tensors with rows that its call takes and makes."""
    if not others or (count := others[0][1].length) not in shape:
        return None
    if count == 1 or any(other.count(count) > 1 for other, _ in others):
        return None if is_matrix else aligned(shape, *others[0])
    if shape.count(count) > 1:  # a dense adjacency matrix
        raise Unsupported(MIXED)
    return Rows(shape.index(count), count)


@functools.lru_cache(maxsize=256)
def dense_strides(shape: torch.Size, real: tuple[int, ...]) -> tuple[int, ...]:
    """Those of a dense tensor whose axes are in the same order in memory as the real one's."""
    strides, step = [0] * len(shape), 1
    for axis in sorted(range(len(shape)), key=lambda axis: (real[axis], -axis)):
        strides[axis], step = step, step * shape[axis]
    return tuple(strides)
