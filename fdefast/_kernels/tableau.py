"""Explicit schemes as tables of weights that torch can differentiate; see csrc/core/tableau.h."""

import copy
from typing import Any, NamedTuple

import numpy as np
import torch

from .._arguments import autocast_dtype
from .native import keep_if_captured
from .scheme import Scheme, Steps, on_device, slots_of

_FACTORS = 4  # of y0, the drift, the first value of f and the newest
_SPARE = 8  # weights at the end, as kTableauBlock
_CHUNK = 1 << 20  # products of a row and a value that are held at once


class Convolution(NamedTuple):
    """A scheme on even steps. F_n is the value of f at state n, and f its latest value.

    The point after stage r of step m is
        start[m, r] y0 + sum over n <= m of lags[r, m - n] F_n + first[m, r] F_0 + newest[r] f.
    Stage 0 is the evaluation at state m, and has no `newest`. The last stage gives state m + 1.
    """

    lags: torch.Tensor
    start: torch.Tensor
    first: torch.Tensor
    newest: torch.Tensor


class Tableau(Scheme):
    """Its coefficients are each row's factors, and then the weights, in float64."""

    kernel = "tableau"

    def __init__(
        self,
        nodes: np.ndarray,
        stages: int,
        evaluations: int,
        factors: torch.Tensor,
        weights: torch.Tensor,
        offsets: np.ndarray,
        slots: np.ndarray,
        gauged: int = 0,
    ) -> None:
        """Row r has the weights from `offsets[r]` on, and is output `slots[r]`, or -1.

        The solve gives the first `gauged` fields of its Growth.
        """
        self.nodes, self.offsets, self.slots, self.gauged = nodes, offsets, slots, gauged
        self.steps, self.stages, self.evaluations = len(nodes) - 1, stages, evaluations
        self.rows, self.outputs = len(offsets), max(int(slots.max()), 0) + 1
        self.coefficients = torch.cat([factors.flatten(), weights, weights.new_zeros(_SPARE)])
        self._arguments: dict[object, dict[str, Any]] = {}

    @staticmethod
    def of_convolution(
        grid: Steps, weights: Convolution, kept: np.ndarray | None, gauged: int = 0
    ) -> "Tableau":
        count, stages = grid.count, grid.stages
        start, first, newest = torch.broadcast_tensors(*weights[1:])
        slope = torch.arange(1, count + 1, dtype=start.dtype, device=start.device)
        factors = torch.stack([start, slope[:, None].expand_as(start), first, newest], 2)
        # Reversed, the lags serve every step of a stage.
        step, stage = np.divmod(np.arange(count * stages), stages)
        offsets, nodes = (stage + 1) * count - 1 - step, np.arange(count + 1)
        slots = slots_of(grid, nodes if kept is None else kept)
        lags = weights.lags.flip(1).flatten()
        times = grid.t0 + grid.h * nodes
        return Tableau(times, stages, len(slots), factors, lags, offsets, slots, gauged)

    def with_coefficients(self, coefficients: torch.Tensor) -> Scheme:
        other = copy.copy(self)
        other.coefficients, other._arguments = coefficients, {}
        return other

    def as_leaf(self) -> "Tableau":
        """The same, with coefficients of its own that need a gradient."""
        other = copy.copy(self)
        other.coefficients = self.coefficients.detach().requires_grad_()
        return other

    def with_gates(self) -> "Tableau":
        """The same for a compiled f whose kinks are to have gates; see csrc/core/hat_gates.h."""
        other = copy.copy(self)
        other.has_gates = True
        return other

    def time(self, node: int) -> float:
        return self.nodes.item(node)

    def times(self, nodes: torch.Tensor) -> torch.Tensor:
        return on_device(self.nodes, nodes.device)[nodes]

    def first_point(
        self, y0: torch.Tensor, drift: torch.Tensor | None, f: torch.Tensor
    ) -> torch.Tensor:
        factors, weights = self.parts(self.coefficients)
        start, slope, first, _ = factors[0].to(y0.dtype)
        point = start * y0 + (first + weights[self.offsets[0]].to(y0.dtype)) * f
        return point if drift is None else point + slope * drift

    def parts(self, coefficients: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The factors, (rows, 4), and the weights."""
        size = _FACTORS * self.rows
        return coefficients[:size].view(self.rows, _FACTORS), coefficients[size:]

    def arguments(self, y0: torch.Tensor) -> dict[str, Any]:
        key = (y0.dtype, device := y0.device)
        if key not in self._arguments:
            self._arguments[key] = self._schedule(self.slots, device) | {
                "table": self.coefficients.detach().to(y0),
                "offsets": on_device(self.offsets, device),
                "times": on_device(self.nodes, device),
                "growth_rows": self.gauged,
                "table_size": len(self.coefficients),
                "gate_count": 0,
            }
        keep_if_captured(y0, self._arguments[key])
        return dict(self._arguments[key])

    def gradient(
        self, points: torch.Tensor, values: torch.Tensor, y0: torch.Tensor
    ) -> torch.Tensor:
        """Of the coefficients, from that of each row's point and the value of each evaluation.

        Both have a column for each number of the state. The factors of the drift get none.
        """
        if autocast_dtype(y0.device):
            with torch.autocast(y0.device.type, enabled=False):
                return self.gradient(points, values, y0)
        gradient = points.new_zeros(len(self.coefficients), dtype=torch.float64)
        factors, weights = self.parts(gradient)
        stages, end, at_states = self.stages, self.evaluations, values[:: self.stages]
        offsets = on_device(self.offsets, y0.device)
        rows = torch.arange(self.rows, device=y0.device)
        factors[:, 0] = points @ y0.flatten()
        for stage in range(1, stages):
            own = slice(stage, end, stages)
            factors[own, 3] = torch.linalg.vecdot(points[own], values[own])
        chunk = max(1, _CHUNK // len(at_states))
        for first in range(0, self.rows, chunk):
            own, known = slice(first, first + chunk), at_states[: (first + chunk) // stages + 1]
            products, steps = points[own] @ known.T, rows[: len(known)]
            factors[own, 2] = products[:, 0]
            counts = steps <= rows[own, None] // stages
            places = torch.where(counts, offsets[own, None] + steps, len(weights) - 1)
            weights.index_put_(
                (places,), torch.where(counts, products, 0).double(), accumulate=True
            )
        return gradient.to(self.coefficients.device)
