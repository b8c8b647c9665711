"""A first, equation-free picture of a field: a tensor spline whose size held-out samples choose."""

import math
from typing import Any

import numpy as np

from ..._learning.arguments import Array
from .samples import Samples

_MOST_COEFFICIENTS = 6000
_MOST_FOR_CHOOSING, _MOST_FOR_FITTING = 8000, 100_000  # samples
_CUBIC = np.array([[1, 4, 1, 0], [-3, 0, 3, 0], [3, -6, 3, 0], [-1, 3, -3, 1]]) / 6


class Spline:
    """Cubic in x and in a root of t, since fractional solutions start steeply."""

    def __init__(self, samples: Samples, shape: tuple[int, int], used: Any) -> None:
        from scipy import sparse
        from scipy.linalg import solveh_banded

        self._samples, self.shape = samples, shape
        design = self._design(used)
        gram = design.T @ design
        # A slight stiffness carries the spline across gaps in the data.
        bends = [_bend(shape[0], False), _bend(shape[1], samples.period is not None)]
        gram += 1e-4 * gram.diagonal().mean() * sparse.kronsum(bends[1], bends[0])
        lower = sparse.tril(gram, format="coo")
        band = np.zeros((min(4 * shape[1], gram.shape[0]), gram.shape[0]), order="F")
        band[lower.row - lower.col, lower.col] = lower.data
        band[0] *= 1 + 1e-10
        moments = design.T @ samples.u[used]
        self.coefficients = solveh_banded(band, moments, lower=True).reshape(shape)

    def at_samples(self, used: Any = slice(None)) -> Array:
        return self._design(used) @ self.coefficients.ravel()

    def at(self, t: Array, x: Array, coefficients: Array | None = None) -> Array:
        """The spline, or one with other coefficients, on the grid of `t` and `x`."""
        values = self.coefficients if coefficients is None else coefficients
        for index, weights in self._bases(t, x):
            values = np.einsum("ij,ijk->ki", weights, values[index])
        return values

    def _bases(self, t: Array, x: Array) -> list[tuple[Any, Array]]:
        samples, first = self._samples, self._samples.t[0] ** 0.7
        return [
            _basis((t**0.7 - first).clip(0) / (1 - first), self.shape[0], False),
            _basis((x - samples.x.min()) / samples.length, self.shape[1], bool(samples.period)),
        ]

    def _design(self, used: Any) -> Any:
        from scipy import sparse

        (rows, in_time), (columns, in_space) = self._bases(
            self._samples.t[used], self._samples.x[used]
        )
        index = rows[:, :, None] * self.shape[1] + columns[:, None]
        weights = in_time[:, :, None] * in_space[:, None]
        parts = weights.ravel(), index.ravel(), np.arange(len(rows) + 1) * 16
        return sparse.csr_array(parts, shape=(len(rows), math.prod(self.shape)))


def smooth(samples: Samples, random: np.random.Generator) -> Spline:
    order = random.permutation(len(samples.u))
    held, used = np.split(order[:_MOST_FOR_CHOOSING], [min(len(order), _MOST_FOR_CHOOSING) // 4])
    used = np.sort(used)
    errors: dict[tuple[int, int], float] = {}

    def error(shape: tuple[int, int]) -> float:
        if shape not in errors:
            miss = Spline(samples, shape, used).at_samples(held) - samples.u[held]
            # Detail must earn its place, and below this floor the refit will see to it.
            floor, price = (5e-3 * samples.scale) ** 2, math.prod(shape) ** 0.02
            errors[shape] = (np.mean(miss**2) + floor) * price
        return errors[shape]

    best, most = (5, 6), min(len(used) // 2, _MOST_COEFFICIENTS)
    while True:
        # Short waves show only once both axes resolve them, so long strides are tried as well.
        for strides in ([(1, 1.6), (1.6, 1)], [(1, 3), (3, 1), (2, 2), (1, 8), (4, 4)]):
            shapes = [(round(best[0] * a), round(best[1] * b)) for a, b in strides]
            shapes = [
                shape
                for shape in shapes
                if math.prod(shape) <= most and np.less_equal(shape, samples.counts).all()
            ]
            if (found := min([best, *shapes], key=error)) != best:
                break
        else:
            return Spline(samples, best, np.sort(order[:_MOST_FOR_FITTING]))
        best = found


def _basis(share: Array, count: int, is_periodic: bool) -> tuple[Any, Array]:
    """The four B-splines that are not 0 at each share of the axis, and their values."""
    intervals = count if is_periodic else count - 3
    first = np.floor(share * intervals).astype(int).clip(0, intervals - 1)
    weights = np.vander(share * intervals - first, 4, increasing=True) @ _CUBIC
    return (first[:, None] + np.arange(4)) % count, weights


def _bend(count: int, is_periodic: bool) -> Any:
    from scipy import sparse

    rows = np.eye(count)[np.arange(count + 2 * is_periodic) % count]
    second = sparse.csr_array(np.diff(rows, 2, axis=0))
    return second.T @ second
