"""Proposes right-hand sides by STRidge on window means of y - y0 = I^alpha[terms] c.

No derivative of the data is taken. The noise enters both sides, so the rows are whitened with the
covariance that the model itself gives it; unweighted, I^0 y = y would fit anything.
"""

import itertools
import math
from typing import NamedTuple

import numpy as np
import torch

from ... import sampled
from ..._learning.arguments import Array
from ..orders import search_orders
from ..regression import Regression, Support
from .scaled import Scaled

SPARSE = 4  # terms in an equation
_WINDOWS, _MOST_SAMPLES, _MOST_TRAJECTORIES = 100, 1200, 24
_MOST_TERMS_TO_ENUMERATE = 5
_LEAST_NOISE = 1e-3  # of a state's spread: it stands for the error of the quadrature


class Proposal(NamedTuple):
    score: float
    alpha: float
    coefficients: Array  # of all the terms, scaled
    start: Array  # (batch,)


class _Record:
    """One trajectory, thinned by averaging, with its terms and their slopes in the states."""

    def __init__(self, scaled: Scaled, row: int, windows: int) -> None:
        data = scaled.data
        t, inputs = data.from_start(row)
        y = scaled.filled[row]
        if len(t) > len(y):
            y = np.vstack([data.start[row], y])
        skipped = len(t) - data.t.shape[1]
        terms, step = scaled.terms(t, y, inputs), 1e-6
        moved = [scaled.terms(t, y + step * unit, inputs) for unit in np.eye(data.dim)]
        slopes = np.nan_to_num((np.stack(moved, 1) - terms[:, None]) / step, posinf=0, neginf=0)
        terms = np.nan_to_num(terms, posinf=0, neginf=0)
        # The first samples stay single, because solutions start like t^alpha.
        spread = np.linspace(0, 1, _MOST_SAMPLES, endpoint=False) ** 1.2 * len(t)
        edges = np.unique([0, 1, *spread.astype(int)])
        self.counts = np.diff(edges, append=len(t))
        self.t, self.y, self.terms, self.slopes = (
            (np.add.reduceat(values, edges).T / self.counts).T for values in (t, y, terms, slopes)
        )
        count = len(self.t) - skipped
        labels = np.append([-1] * skipped, np.arange(count) * min(windows, count) // count)
        self.windows = (labels == np.arange(labels[-1] + 1)[:, None]) * self.counts
        self.windows = self.windows / self.windows.sum(1, keepdims=True)

    def integrated_windows(self, alpha: float) -> Array:
        """windows @ I^alpha, by the transpose of the integral."""
        if len(self.t) < 2:
            return np.zeros(self.windows.shape)
        with torch.enable_grad():
            probe = torch.zeros(self.windows.shape, dtype=torch.float64, requires_grad=True)
            integral = sampled.integral(probe, self.t, alpha)
            return torch.autograd.grad(integral, probe, torch.from_numpy(self.windows))[0].numpy()


class WeakForm:
    def __init__(self, scaled: Scaled) -> None:
        self._data = data = scaled.data
        self._rows = data.fullest_rows(_MOST_TRAJECTORIES)
        windows = max(_WINDOWS // len(self._rows), 12)
        self._records = [_Record(scaled, row, windows) for row in self._rows]
        self._starts = data.start
        self._noise = np.maximum(scaled.noise, _LEAST_NOISE * data.scale)
        self._size, self._is_linear = len(scaled.library), scaled.is_linear
        sizes = range(self._size + 1 if self._size <= _MOST_TERMS_TO_ENUMERATE else 0)
        self._subsets = [
            subset for size in sizes for subset in itertools.combinations(range(self._size), size)
        ]
        self._integrals: dict[float, list[Array]] = {}

    def propose(self, state: int, bounds: tuple[float, float]) -> list[Proposal]:
        """Each right-hand side that came up for a state, at its best order, best first."""
        found: dict[Support, Proposal] = {}

        def loss(orders: Array) -> float:
            proposals = self._at_order(state, float(orders[0]))
            for support, proposal in proposals.items():
                if support not in found or proposal.score < found[support].score:
                    found[support] = proposal
            return min(proposal.score for proposal in proposals.values())

        loss(search_orders(loss, [bounds], tolerance=1e-3))  # a fixed order needs no search
        return sorted(found.values(), key=lambda proposal: proposal.score)

    def _at_order(self, state: int, alpha: float) -> dict[Support, Proposal]:
        if alpha not in self._integrals:
            self._integrals[alpha] = [record.integrated_windows(alpha) for record in self._records]
        pairs = list(zip(self._records, self._integrals[alpha], strict=True))
        systems = [
            self._system(state, alpha, *pair, row)
            for row, pair in zip(self._rows, pairs, strict=True)
        ]

        def regress(pilot: Array, supports: list[Support] | None) -> dict[Support, Proposal]:
            whitened = [
                self._whiten(state, pilot, *pair, system)
                for pair, system in zip(pairs, systems, strict=True)
            ]
            rows = np.vstack([rows for rows, _ in whitened])
            problem = Regression(rows[:, :-1], rows[:, -1])
            total, count = rows[:, -1] @ rows[:, -1], len(rows)
            price, proposals = math.log(count) + 2 * math.log(self._size), {}
            for support in supports or self._subsets or self._promising(problem):
                coefficients, left = problem.refit(support)
                # Chi-square near its expected value, and forgiving where the noise was underrated.
                score = 2 * count * math.log1p(left * total / count) + price * len(support)
                start = self._starts[:, state].copy()
                start[self._rows] = np.array(
                    [offset @ np.append(-coefficients, 1) for _, offset in whitened]
                )
                # A state that stands still has no order to find.
                proposals[support] = Proposal(score, alpha if support else 1.0, coefficients, start)
            return proposals

        # A wild pilot inflates the covariance until anything fits, so go on until the winner is
        # the model that the covariance came from.
        winner = tuple(range(self._size))
        proposals = regress(np.zeros(self._size), [winner])
        for _ in range(4):
            pilot, proposals = winner, regress(proposals[winner].coefficients, None)
            winner = min(proposals, key=lambda support: proposals[support].score)
            if winner == pilot:
                return proposals
        return regress(proposals[winner].coefficients, [winner])

    def _promising(self, problem: Regression) -> list[Support]:
        grown = [*problem.grown(SPARSE, 4), *problem.grown(SPARSE, 2, self._is_linear)]
        return list(dict.fromkeys([*problem.path(stride=1.6), *grown]))

    def _system(
        self, state: int, alpha: float, record: _Record, integral: Array, row: int
    ) -> tuple[Array, Array]:
        """The columns of the unknown start, and the terms with the target after them."""
        known, unknown = self._data.y0, [record.t] if alpha > 1 else []
        if known is None:
            unknown.insert(0, np.ones(len(record.t)))
        target = record.y[:, state] - (0 if known is None else known[row, state])
        starts = record.windows @ np.reshape(unknown, (-1, len(record.t))).T
        return starts, np.column_stack([integral @ record.terms, record.windows @ target])

    def _whiten(
        self,
        state: int,
        pilot: Array,
        record: _Record,
        integral: Array,
        system: tuple[Array, Array],
    ) -> tuple[Array, Array]:
        """The rows with unit noise and the start projected out, and the start's share of each."""
        from scipy import linalg

        covariance = np.zeros((len(integral), len(integral)))
        for other, slope in enumerate((record.slopes @ pilot).T):
            if other == state or slope.any():
                noise = self._noise[other] / np.sqrt(record.counts)
                effect = integral * (slope * noise)
                if other == state:
                    effect -= record.windows * noise
                covariance += effect @ effect.T
        floor = 1e-12 * covariance.trace() + (0.1 * _LEAST_NOISE * self._data.scale[state]) ** 2
        root = np.linalg.cholesky(covariance + floor * np.eye(len(covariance)))
        starts, rows = (linalg.solve_triangular(root, part, lower=True) for part in system)
        shares = np.linalg.lstsq(starts, rows, None)[0]
        offset = shares[0] if self._data.y0 is None else np.zeros(rows.shape[1])
        return rows - starts @ shares, offset
