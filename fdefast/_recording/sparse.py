"""Takes torch's sparse matrices apart."""

import numpy as np
import torch
from torch.autograd.graph import Node, get_gradient_edge

from .._torch_internals import coo_indices, coo_values, makes_sparse_from_values

_COMPRESSED = (torch.sparse_csr, torch.sparse_csc)


def is_matrix(x: torch.Tensor) -> bool:
    return (x.is_sparse or x.layout in _COMPRESSED) and x.ndim == x.sparse_dim() == 2


def stored_values(x: torch.Tensor) -> torch.Tensor:
    """A dense tensor that has the memory of x's numbers."""
    if x.layout is torch.strided:
        return x
    return coo_values(x) if x.is_sparse else x.detach().values()


def entries(matrix: torch.Tensor) -> tuple[np.ndarray, np.ndarray, torch.Tensor]:
    """Copies of each entry's row and column, and its value. Values at one position add up."""
    if matrix.is_sparse:
        is_learnt = matrix.requires_grad and torch.is_grad_enabled()
        matrix = matrix.coalesce() if is_learnt else matrix
        rows, columns = coo_indices(matrix).clone(memory_format=torch.contiguous_format).numpy()
        return rows, columns, matrix.values() if is_learnt else coo_values(matrix)
    is_csr = matrix.layout is torch.sparse_csr
    starts = (matrix.crow_indices() if is_csr else matrix.ccol_indices()).clone().numpy()
    inner = (matrix.col_indices() if is_csr else matrix.row_indices()).clone().numpy()
    counts = np.diff(starts)
    if starts[0] != 0 or starts[-1] != len(inner) or (counts < 0).any():
        raise ValueError(
            "f uses a sparse matrix whose compressed indices do not rise from 0 to its number of "
            "entries"
        )
    outer = np.repeat(np.arange(len(counts)), counts)
    return (outer, inner, matrix.values()) if is_csr else (inner, outer, matrix.values())


def shows_dense_gradient(matrix: torch.Tensor) -> bool:
    """Whether a gradient for the entries that are not stored could reach some leaf.

    `A @ y` makes one. It is dropped where A was built from indices and values.
    """
    if not matrix.requires_grad or not torch.is_grad_enabled():
        return False
    pending: list[Node | None] = [get_gradient_edge(matrix).node]
    seen = set()
    while pending:
        node = pending.pop()
        if node is not None and node not in seen and not makes_sparse_from_values(node):
            seen.add(node)
            if (leaf := getattr(node, "variable", None)) is not None and leaf.numel() > 1:
                return True
            pending += [earlier for earlier, _ in node.next_functions]
    return False
