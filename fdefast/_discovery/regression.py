"""Sequentially thresholded ridge regression (STRidge; Rudy, Brunton, Proctor and Kutz, 2017)."""

import math
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch

from .._learning.arguments import Array, finite_array, not_negative
from .._learning.columns import column_lengths, triangle
from .._learning.threads import one_blas_thread
from .spelling import spell

Support = tuple[int, ...]


class Regression:
    """A least-squares problem on unit columns, shrunk by QR so that a subset costs microseconds."""

    def __init__(self, columns: Array, target: Array) -> None:
        self.rows, self.size = columns.shape
        both = triangle(columns, target)
        self._norms = column_lengths(both)
        both = both / self._norms
        self._columns, self._target = both[:, :-1], both[:, -1]
        self._gram, self._moments = self._columns.T @ self._columns, self._target @ self._columns

    def refit(self, support: Support) -> tuple[Array, float]:
        """Unpenalised coefficients of all columns, and the share of |target|^2 left over."""
        chosen, coefficients = list(support), np.zeros(self.size)
        coefficients[chosen] = np.linalg.lstsq(self._columns[:, chosen], self._target, None)[0]
        residual = self._target - self._columns @ coefficients
        return coefficients * self._norms[-1] / self._norms[:-1], float(residual @ residual)

    def threshold(self, level: float, ridge: float) -> tuple[Support, float]:
        """The columns that outlast the threshold, and the next level at which that changes."""
        kept, following = np.arange(self.size), math.inf
        while len(kept):
            system = self._gram[kept][:, kept] + max(ridge, 1e-14) * np.eye(len(kept))
            sizes = np.abs(np.linalg.solve(system, self._moments[kept]))
            large = sizes > level
            following = min(following, sizes[large].min(initial=math.inf))
            if large.all():
                break
            kept = kept[large]
        return tuple(kept.tolist()), following

    def path(self, ridges: Iterable[float] = (1e-10, 1e-5, 1e-2)) -> list[Support]:
        """Every support that some threshold gives, for each ridge weight."""
        found: dict[Support, None] = {}
        for ridge in ridges:
            level = 0.0
            while level < math.inf:
                support, level = self.threshold(level, ridge)
                found[support] = None
        return list(found)

    def best(self, penalty: float | None, ridges: Iterable[float]) -> tuple[Array, float]:
        """The coefficients and the loss of the best support on the path."""

        def loss(support: Support) -> float:
            left = self.refit(support)[1]
            if penalty is not None:
                return left + penalty * len(support)
            # Extended BIC. Below the floor, what is left is the rounding of single precision.
            price = math.log(self.rows) + 2 * math.log(self.size)
            freedom = max(self.rows - len(support), 1)
            return self.rows * math.log(max(left, 1e-13) / freedom) + price * len(support)

        losses = {support: loss(support) for support in self.path(ridges)}
        winner = min(losses, key=losses.__getitem__)
        return self.refit(winner)[0], losses[winner]


def independent_columns(
    columns: Array, names: Sequence[str], tolerance: float = 1e-9
) -> tuple[list[int], list[str]]:
    """The columns that earlier ones do not span, and a sentence on each of the others."""
    norms = column_lengths(columns)
    unit = triangle(columns / norms)
    kept: list[int] = []
    sentences = []
    for index, name in enumerate(names):
        weights = np.linalg.lstsq(unit[:, kept], unit[:, index], None)[0]
        if np.linalg.norm(unit[:, index] - unit[:, kept] @ weights) > tolerance:
            kept.append(index)
            continue
        parts = {
            names[other]: weight * norms[index] / norms[other]
            for other, weight in zip(kept, weights, strict=True)
            if abs(weight) > 3 * tolerance
        }
        sentences.append(f"the terms are linearly dependent on these data: {name} = {spell(parts)}")
    return kept, sentences


@one_blas_thread()
def stridge(
    library: Any,
    target: Any,
    *,
    penalty: float | None = None,
    ridge: float | None = None,
    threshold: float | None = None,
) -> Any:
    """Sparse coefficients such that `library @ coefficients` is close to `target`.

    Columns and target are scaled to unit length, so units do not matter. Every threshold that
    changes the outcome is tried, and the chosen columns are refitted without any penalty.

    Args:
        library: `(rows, terms)`.
        target: `(rows,)`, or `(rows, targets)` for a regression of each.
        penalty: The price of a term, as a share of `|target|^2`. By default the extended BIC
            decides, which suits a target with independent noise.
        ridge: The ridge weight while thresholding. By default three are tried.
        threshold: One threshold on the scaled coefficients, in place of the search.

    Returns:
        `(terms,)` or `(terms, targets)`: a tensor if `library` is one, else a NumPy array. A column
        that depends on earlier ones gets 0, and a warning names the dependence.
    """
    columns, targets = finite_array("library", library), finite_array("target", target)
    if columns.ndim != 2 or not columns.size:
        raise ValueError(f"library must be (rows, terms), not {columns.shape}")
    if targets.ndim not in (1, 2) or len(targets) != len(columns):
        raise ValueError(f"target must have library's {len(columns)} rows, not {targets.shape}")
    for name, value in {"penalty": penalty, "ridge": ridge, "threshold": threshold}.items():
        if value is not None:
            not_negative(name, value)
    kept = list(range(columns.shape[1]))
    if len(columns) > len(kept):
        names = getattr(library, "columns", [f"column {index}" for index in kept])
        kept, dependences = independent_columns(columns, list(map(str, names)))
        for sentence in dependences:
            warnings.warn(sentence, stacklevel=2)
    elif penalty is None and threshold is None:
        raise ValueError(
            f"library has {len(columns)} rows for {len(kept)} terms, which fit anything: "
            "give more rows, a penalty or a threshold"
        )
    found = np.zeros((columns.shape[1], targets[0].size))
    for index, column in enumerate(targets.reshape(len(targets), -1).T if kept else ()):
        problem = Regression(columns[:, kept], column)
        if threshold is None:
            ridges = (1e-10, 1e-5, 1e-2) if ridge is None else (ridge,)
            found[kept, index] = problem.best(penalty, ridges)[0]
        else:
            support = problem.threshold(threshold, 1e-5 if ridge is None else ridge)[0]
            found[kept, index] = problem.refit(support)[0]
    result = found.reshape(-1, *targets.shape[1:])
    if isinstance(library, torch.Tensor):
        dtype = library.dtype if library.is_floating_point() else None
        return torch.as_tensor(result, dtype=dtype, device=library.device)
    return result
