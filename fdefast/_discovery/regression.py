"""Sequentially thresholded ridge regression (STRidge; Rudy, Brunton, Proctor and Kutz, 2017)."""

import itertools
import math
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from .._learning.arguments import Array, finite_array, not_negative
from .._learning.columns import column_lengths, triangle
from .._learning.threads import one_thread
from .spelling import spell

Support = tuple[int, ...]

_RIDGES = (1e-10, 1e-5, 1e-2)
_MANY, _STRIDE = 64, 1.2  # among more columns than this, thresholds are this factor apart or more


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

    def path(self, ridges: Iterable[float] = _RIDGES, stride: float = 1.0) -> list[Support]:
        """The supports that thresholds `stride` times apart or more give, for each ridge weight."""
        found: dict[Support, None] = {}
        for ridge in ridges:
            level = 0.0
            while level < math.inf:
                support, following = self.threshold(level, ridge)
                level = max(following, level * stride)
                found[support] = None
        return list(found)

    def grown(self, longest: int, width: int, among: np.ndarray | None = None) -> list[Support]:
        """The `width` best supports of each size, each a column more than one of the size before.

        Among nearly dependent columns, no threshold may reach a small support that this does.
        `among` marks the columns to choose from.
        """
        found: list[Support] = []
        beam = np.zeros((1, 0), dtype=int)
        barred = np.zeros(self.size, dtype=bool) if among is None else ~among
        for size in range(min(longest, self.size - barred.sum())):
            system = self._gram[beam[..., None], beam[:, None]] + 1e-12 * np.eye(size)
            shares = np.linalg.solve(system, self._gram[beam])  # of each column in each support
            lengths = 1 - np.einsum("bij,bij->bj", shares, self._gram[beam])
            moments = self._moments - np.einsum("bij,bi->bj", shares, self._moments[beam])
            own = np.linalg.solve(system, self._moments[beam, None])[..., 0] * self._moments[beam]
            gains = own.sum(1, keepdims=True) + moments**2 / lengths.clip(1e-10)
            np.put_along_axis(gains, beam, -1, 1)
            gains[:, barred] = -1
            best = np.argsort(-gains, axis=None)[: min(width * (size + 1), (gains > -1).sum())]
            pairs = zip(*np.unravel_index(best, gains.shape), strict=True)
            grown = dict.fromkeys(tuple(sorted([*beam[i].tolist(), int(j)])) for i, j in pairs)
            beam = np.array(list(grown)[:width])
            found += list(grown)[:width]
        return found

    def best(self, penalty: float | None, ridges: Iterable[float]) -> Array:
        """The coefficients of the best support on the path."""

        def loss(left: float, size: int) -> float:
            if penalty is not None:
                return left + penalty * size
            # Extended BIC. Below the floor, what is left is the rounding of single precision.
            price = math.log(self.rows) + 2 * math.log(self.size)
            return self.rows * math.log(max(left, 1e-13) / max(self.rows - size, 1)) + price * size

        least_left = self.refit(tuple(range(self.size)))[1]
        winner, lowest = np.zeros(self.size), math.inf
        for support in sorted(self.path(ridges, _STRIDE if self.size > _MANY else 1), key=len):
            if loss(least_left, len(support)) >= lowest:
                break
            coefficients, left = self.refit(support)
            if (own := loss(left, len(support))) < lowest:
                winner, lowest = coefficients, own
        return winner


def nearby_supports(support: Support, count: int) -> Iterator[Support]:
    """Itself, and those that drop, add or exchange a term. New terms are of the first `count`."""
    added = [(), *((term,) for term in range(count) if term not in support)]
    for kept in (support, *itertools.combinations(support, max(len(support) - 1, 0))):
        yield from (tuple(sorted(kept + new)) for new in added)


def independent_columns(
    columns: Array, names: Sequence[str], tolerance: float = 1e-9
) -> tuple[list[int], list[str]]:
    """The columns that earlier ones do not span, and a sentence on each of the others."""
    norms = column_lengths(columns)
    unit = triangle(columns) / norms
    basis = np.zeros((len(names), len(unit)))  # orthonormal, in its first len(kept) rows
    kept: list[int] = []
    sentences = []
    for index, name in enumerate(names):
        rest, known = unit[:, index], basis[: len(kept)]
        for _ in range(2):  # the second pass removes the first one's rounding
            rest = rest - (known @ rest) @ known
        if (length := np.linalg.norm(rest)) > tolerance:
            basis[len(kept)] = rest / length
            kept.append(index)
            continue
        weights = np.linalg.lstsq(unit[:, kept], unit[:, index], None)[0]
        parts = {
            names[other]: weight * norms[index] / norms[other]
            for other, weight in zip(kept, weights, strict=True)
            if abs(weight) > 3 * tolerance
        }
        sentences.append(f"the terms are linearly dependent on these data: {name} = {spell(parts)}")
    return kept, sentences


@one_thread()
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
    changes the outcome is tried (for over 64 columns, in steps of 20 %), and the chosen columns are
    refitted without any penalty.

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
    columns = columns if len(kept) == len(found) else columns[:, kept]
    for index, column in enumerate(targets.reshape(len(targets), -1).T if kept else ()):
        problem = Regression(columns, column)
        if threshold is None:
            ridges = _RIDGES if ridge is None else (ridge,)
            found[kept, index] = problem.best(penalty, ridges)
        else:
            support = problem.threshold(threshold, 1e-5 if ridge is None else ridge)[0]
            found[kept, index] = problem.refit(support)[0]
    result = found.reshape(-1, *targets.shape[1:])
    if isinstance(library, torch.Tensor):
        dtype = library.dtype if library.is_floating_point() else None
        return torch.as_tensor(result, dtype=dtype, device=library.device)
    return result
