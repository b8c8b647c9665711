"""Spectral collocation in space: Fourier on a period, Legendre between two edges."""

import abc
import functools
import math

import numpy as np
from numpy.polynomial import legendre

from ..._learning.arguments import Array


def derivative_orders(name: str) -> dict[str, int]:
    """The variables of a field's terms that have a whole order."""
    return {f"{name}_{'x' * order}" if order else name: order for order in range(5)}


def fractional_variables(name: str) -> tuple[str, str]:
    return f"D_x^beta {name}", f"D_-x^beta {name}"


def legendre_integrals(points: Array, count: int, order: float) -> Array:
    """I^order, from -1, of the first `count` Legendre polynomials: (points, count)."""
    from scipy.special import poch

    # Jacobi's polynomials for (-order, order). SciPy's are NaN at whole orders.
    jacobi = [np.ones_like(points), points - order]
    for n in range(1, count - 1):
        jacobi.append(
            ((2 * n + 1) * points * jacobi[n] - (n - order**2 / n) * jacobi[-2]) / (n + 1)
        )
    factors = (1 + points[:, None]) ** order / poch(np.arange(count) + 1, order)
    return np.column_stack(jacobi[:count]) * factors


class Space(abc.ABC):
    """A function of x, held as its values at `nodes`."""

    nodes: Array

    def __init__(self, left: float, length: float, size: int) -> None:
        self.left, self.length, self.size = left, length, size
        self.derivative = functools.lru_cache(maxsize=12)(self._derivative)

    def interpolation(self, x: Array) -> Array:
        """The matrix from values at the nodes to values at `x`."""
        return self._basis(x) @ self._analysis

    def operator(self, variable: str, name: str, beta: float) -> Array:
        """The matrix that gives one of the variables of the field called `name`."""
        whole = derivative_orders(name)
        matrix = self.derivative(whole.get(variable, beta))
        # Both kinds of nodes are symmetric, so reversing them mirrors the operator.
        return matrix[::-1, ::-1].copy() if variable == fractional_variables(name)[1] else matrix

    @property
    def quadrature(self) -> Array:
        """The nodes' weights in a mean over x."""
        return self._analysis[0]

    @abc.abstractmethod
    def tests(self, count: int) -> Array:
        """Smooth test functions times quadrature weights, (count, size)."""

    @abc.abstractmethod
    def _basis(self, x: Array) -> Array: ...

    @abc.abstractmethod
    def _derivative(self, order: float) -> Array: ...

    @functools.cached_property
    def _analysis(self) -> Array:
        return np.linalg.inv(self._basis(self.nodes)).astype(float)


class Periodic(Space):
    """An odd number of even nodes. Derivatives are Weyl's."""

    def __init__(self, left: float, length: float, size: int) -> None:
        super().__init__(left, length, size)
        self.nodes = left + np.arange(size) * (length / size)

    def tests(self, count: int) -> Array:
        return self._basis(self.nodes).T[:count]

    def _basis(self, x: Array) -> Array:
        index = np.arange(self.size)
        turns = (x[:, None] - self.left) / self.length * ((index + 1) // 2)
        return np.cos(2 * np.pi * turns - index % 2 * (np.pi / 2))

    def _derivative(self, order: float) -> Array:
        from scipy.linalg import circulant

        ik = 2j * np.pi / self.length * np.arange(self.size // 2 + 1)
        return circulant(np.fft.irfft(ik**order, self.size)) if order else np.eye(self.size)


class Bounded(Space):
    """Gauss-Lobatto nodes. Derivatives are Caputo's, from the left edge."""

    def __init__(self, left: float, length: float, size: int) -> None:
        from scipy.special import roots_jacobi

        super().__init__(left, length, size)
        self._points = np.concatenate([[-1.0], roots_jacobi(size - 2, 1, 1)[0], [1.0]])
        self.nodes = left + (self._points + 1) * (length / 2)

    def tests(self, count: int) -> Array:
        # They vanish at the edges with their slopes, since derivatives of data are worst there.
        angle = np.pi * (self._points + 1) / 2
        waves = np.sin(np.arange(1, count + 1)[:, None] * angle)
        return waves * np.sqrt(np.abs(np.sin(angle))) * self.quadrature

    def _basis(self, x: Array) -> Array:
        points = (x - self.left) * (2 / self.length) - 1
        return legendre.legvander(points, self.size - 1).astype(float)

    def _derivative(self, order: float) -> Array:
        whole = math.ceil(order)
        integrals = legendre_integrals(self._points, self.size - whole, whole - order)
        return integrals @ legendre.legder(self._analysis, whole) * (2 / self.length) ** order


def make_space(x: Array, period: float | None, size: int) -> Space:
    """A space that covers `x`."""
    left = float(x.min())
    return Periodic(left, period, size | 1) if period else Bounded(left, float(np.ptp(x)), size)
