"""What least squares needs of a tall matrix."""

import math

import numpy as np

from .arguments import Array

_BLOCK = 1024  # rows


def triangle(*parts: Array) -> Array:
    """R of the QR factorisation of the parts, side by side.

    Blocks of rows are reduced first, without their columns of zeros. That stays in the cache, and
    skips the initial states of all other trajectories.
    """
    width = sum(math.prod(part.shape[1:]) for part in parts)
    blocks = []
    for first in range(0, len(parts[0]), _BLOCK):
        block = np.column_stack([part[first : first + _BLOCK] for part in parts])
        if len(parts[0]) > 2 * _BLOCK and 2 * (used := block.any(0)).sum() < len(block):
            reduced = np.linalg.qr(block[:, used], mode="r")
            block = np.zeros((len(reduced), width))
            block[:, used] = reduced
        blocks.append(block)
    shortfall = min(len(parts[0]), width) - sum(map(len, blocks))
    blocks.append(np.zeros((max(shortfall, 0), width)))
    return np.asarray(np.linalg.qr(np.vstack(blocks), mode="r"))


def column_lengths(matrix: Array) -> Array:
    """With 1 for a column of zeros."""
    lengths = np.sqrt(np.einsum("ij,ij->j", matrix, matrix))
    return np.where(lengths > 0, lengths, 1.0)
