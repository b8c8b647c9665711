"""Fractional Adams methods on graded steps, as tables of weights.

Along a solution, f is smooth in tau = t^alpha rather than in t. So on each step it is replaced by a
polynomial in tau through the nearest nodes that are known by then, and the fractional integral of
that is taken by quadrature.
"""

import functools
from typing import NamedTuple

import numpy as np
import torch
from numpy.polynomial import legendre
from numpy.typing import NDArray

from ..._kernels.tableau import Tableau

Floats = NDArray[np.float64]
_GAUSS_POINTS = 6
_LEAST_POWER = 0.1  # of t in tau, which keeps the first steps from underflowing
_CHUNK = 256  # rows of a table that are worked out at once
_MOST_REMEMBERED = 600  # steps of a table that is kept for later solves
_COMPLEX_STEP = 1e-30


class Rule(NamedTuple):
    points: int  # of a step's polynomial
    predictor_points: int  # of the one that is extended over the newest step
    stages: int  # with two, f is evaluated again at the corrected state


class Peaks(NamedTuple):
    """The first fields of Growth."""

    start: torch.Tensor
    early_peak: torch.Tensor
    peak: torch.Tensor


def power_of(alpha: float) -> float:
    """That of t in tau."""
    return min(max(alpha, _LEAST_POWER), 1.0)


class Adams(NamedTuple):
    """Times are float64 bytes, so that this can be a key. They count from `t0`."""

    rule: Rule
    alpha: float
    t0: float
    node_bytes: bytes
    output_bytes: bytes  # all but the first output, which is y0
    probe_bytes: bytes  # further outputs, after those
    jitter: float = 0  # the most by which the share of y0 in a point is disturbed

    @property
    def nodes(self) -> Floats:
        return np.frombuffer(self.node_bytes)

    @property
    def steps(self) -> int:
        return len(self.nodes) - 1

    def tableau(self, is_learnt: bool = False) -> Tableau:
        """With `is_learnt`, its coefficients are a leaf that needs a gradient."""
        made = (_remembered if self.steps <= _MOST_REMEMBERED else _tableau)(self)
        return made.as_leaf() if is_learnt else made

    def order_gradient(self, of_coefficients: torch.Tensor) -> torch.Tensor:
        """The steps stay as they are."""
        factors, weights = _table(self, self.alpha + 1j * _COMPLEX_STEP)
        slopes = np.concatenate([factors.imag.ravel(), weights.imag.ravel()]) / _COMPLEX_STEP
        return (of_coefficients[: len(slopes)] * torch.from_numpy(slopes)).sum()


@torch.inference_mode(False)
def _tableau(method: Adams) -> Tableau:
    factors, weights = map(torch.from_numpy, _table(method, method.alpha))
    stages, nodes, rows = method.rule.stages, method.nodes, np.arange(len(factors))
    last = stages * method.steps  # the evaluation at the last node, whose row is the first output
    slots = np.where(rows >= last, rows - last + 1, -1).astype(np.int32)
    offsets = rows * len(nodes)
    return Tableau(
        method.t0 + nodes,
        stages,
        last + 1,
        factors,
        weights.flatten(),
        offsets,
        slots,
        len(Peaks._fields),
    )


_remembered = functools.lru_cache(maxsize=24)(_tableau)


def _table(method: Adams, alpha: complex) -> tuple[np.ndarray, np.ndarray]:
    """Each row's factors and weights, for a kernel of order `alpha`."""
    from scipy import special

    rule, nodes, outputs = (
        method.rule,
        method.nodes,
        np.frombuffer(method.output_bytes + method.probe_bytes),
    )
    count, power = method.steps, power_of(method.alpha) + 0 * alpha
    # Tau moves with the order, or the order's gradient would have terms in tau log(tau) to resolve.
    power = alpha if power == method.alpha else power
    integrals = _Integrals(nodes, power, alpha, rule.points)
    targets = np.arange(1, count + 1)
    stages = [integrals.to_nodes(targets - 1, rule.predictor_points)]
    newest = np.zeros((count, rule.stages), stages[0].dtype)
    if rule.stages == 2:
        stages.append(integrals.to_nodes(targets, rule.points))
        newest[:, 1] = stages[1][targets - 1, targets]
    # Outputs are interpolated between the states that all the values give.
    states = integrals.to_nodes(np.full(count, count), rule.points)
    states = np.vstack([np.zeros_like(states[:1]), states])
    owners = np.searchsorted(nodes, outputs).clip(1, count) - 1
    first, size = _stencils(owners, count, rule.points + 2)
    basis = _lagrange(integrals.tau, first, size, outputs[:, None] ** power, rule.points + 2)[:, 0]
    at_outputs = sum(
        x[:, None] * states[(first + k).clip(max=count)] for k, x in enumerate(basis.T)
    )

    weights = np.vstack([np.stack(stages, 1).reshape(-1, count + 1), at_outputs])
    factors = np.zeros((len(weights), 4), weights.dtype)
    factors[:, 0], factors[:, 1] = 1, np.append(nodes[1:].repeat(rule.stages), outputs)
    # Interpolation alone would miss the part of the solution that goes as t^alpha.
    factors[newest.size :, 2] = outputs**alpha * special.rgamma(alpha + 1) - weights[
        newest.size :
    ].sum(1)
    factors[: newest.size, 3] = newest.ravel()
    factors[: newest.size, 0] += method.jitter * np.random.default_rng(0).uniform(
        -1, 1, newest.size
    )
    return factors, weights


class _Integrals:
    """The fractional integral to each node but the first, as weights of the values at the nodes."""

    def __init__(self, nodes: Floats, power: complex, alpha: complex, points: int) -> None:
        from scipy import sparse, special

        x, weights, to_powers = _quadrature()
        widths, count = np.diff(nodes)[:, None], len(nodes) - 1
        self._points, self._power, self.tau = points, power, np.append(0, nodes[1:] ** power)
        self._inner = (nodes[:-1, None] + widths * x) ** power
        steps = np.arange(count)

        def kernel(own: np.ndarray, targets: np.ndarray) -> np.ndarray:
            """(..., points): their weights on these steps, in the integrals to the targets."""
            distances = (nodes[targets + 1] - nodes[own + 1])[..., None] + (widths * (1 - x))[own]
            return np.exp((alpha - 1) * np.log(abs(distances))) * (widths * weights)[own]

        # The latest steps' polynomials depend on which values are known. All others are centred.
        near, scale = steps[:, None] - np.arange(points), special.rgamma(alpha)
        self._near = near.clip(0)
        self._near_kernel = scale * kernel(self._near, steps[:, None]) * (near >= 0)[..., None]
        # On a node's own step the kernel is singular, and the powers are integrated exactly.
        moments = 1 / (alpha + np.arange(len(x)))
        self._near_kernel[:, 0] = scale * widths**alpha * (moments @ to_powers)

        first, size = _stencils(steps, count, points)
        basis = scale * self._basis(steps, first, size)
        columns = np.broadcast_to((first[:, None, None] + np.arange(points)), basis.shape)
        starts = np.arange(0, basis.size + 1, points)
        shape = (count * len(x), count + 1)
        spread = sparse.csr_array((basis.ravel(), columns.ravel(), starts), shape)
        self._far = np.empty((count, count + 1), basis.dtype)
        for targets in np.array_split(steps[:, None], -(-count // _CHUNK)):
            own = steps[: targets.max() + 1]
            far = kernel(own, targets) * (own <= targets - points)[..., None]
            self._far[targets[:, 0]] = far.reshape(len(far), -1) @ spread[: far[0].size]

    def _basis(self, steps: np.ndarray, first: np.ndarray, size: np.ndarray) -> Floats:
        """The stencils' polynomials at the points of their steps."""
        basis = _lagrange(self.tau, first, size, self._inner[steps], self._points)
        # Tau is singular on the first step. Its projection there is what Gauss's rule needs.
        own, (x, projection) = steps == 0, _projection()
        fine = np.tile(self.tau[1] * x**self._power, (own.sum(), 1))
        basis[own] = projection @ _lagrange(self.tau, first[own], size[own], fine, self._points)
        return basis

    def to_nodes(self, known: np.ndarray, newest_points: int) -> np.ndarray:
        """(steps, nodes). Each row uses the values up to its `known` node."""
        points = np.append(newest_points, np.full(self._points - 1, self._points))
        first, size = _stencils(self._near, known[:, None], points)
        basis = self._basis(self._near, first, size)
        columns = (first[..., None] + np.arange(self._points)).clip(max=len(known))
        weights, rows = self._far.copy(), np.arange(len(known))[:, None, None]
        np.add.at(weights, (rows, columns), np.einsum("ndq,ndqi->ndi", self._near_kernel, basis))
        return weights


@functools.cache
def _quadrature() -> tuple[Floats, Floats, np.ndarray]:
    """Gauss's points and weights on [0, 1], and the way from values there to powers of 1 - x."""
    x, weights = legendre.leggauss(_GAUSS_POINTS)
    return (1 + x) / 2, weights / 2, np.linalg.inv(np.vander((1 - x) / 2, increasing=True))


@functools.cache
def _projection() -> tuple[Floats, Floats]:
    """Points that crowd towards 0, and the way from values there to their best polynomial's at
    Gauss's points."""
    x, weights, to_powers = _quadrature()
    roots, shares = legendre.leggauss(5 * _GAUSS_POINTS)
    fine, fine_weights = ((1 + roots) / 2) ** 4, 2 * shares * ((1 + roots) / 2) ** 3
    cardinals = np.vander(1 - fine, len(x), increasing=True) @ to_powers
    return fine, cardinals.T * fine_weights / weights[:, None]


def _stencils(
    steps: np.ndarray, known: np.ndarray | int, points: np.ndarray | int
) -> tuple[np.ndarray, np.ndarray]:
    """The first and the number of the nodes round each step, none beyond the `known` one."""
    last = np.minimum(known, np.maximum(steps + (points + 1) // 2, points - 1))
    first = np.maximum(0, last - points + 1)
    return first, last - first + 1


def _lagrange(
    nodes: np.ndarray, first: np.ndarray, size: np.ndarray, x: np.ndarray, most: int
) -> np.ndarray:
    """(..., x, most): at each x, the weights of a stencil's nodes, and then zeros."""
    ranks = np.arange(most)
    own, is_used = (
        nodes[(first[..., None] + ranks).clip(max=len(nodes) - 1)],
        ranks < size[..., None],
    )
    basis = np.repeat(is_used[..., None, :], x.shape[-1], -2).astype(nodes.dtype)
    for rank in ranks:
        counts = is_used & is_used[..., rank, None] & (ranks != rank)
        other = own[..., rank, None]
        factor = (x - other)[..., None] / np.where(counts, own - other, 1)[..., None, :]
        basis *= np.where(counts[..., None, :], factor, 1)
    return basis
