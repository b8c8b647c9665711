"""The part of a second derivative that comes from the motion of a kink, such as a ReLU's.

The slope of a kink is a step H(z) in a margin z, so the gradient's integral over time changes where
z crosses zero. Autograd takes H for a constant. Here each step has a leaf beside it, whose gradient
s stands for that of the gate of csrc/collocation/gates.h. With l the Lagrange polynomials of a
panel and w its quadrature weights, a root x of z then gives z at node k the gradient

    l_k(x) sum_j l_j(x) s_j / w_j / |z'(x)|.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.polynomial import legendre
from torch import Tensor

from .._kernels.collocation import Onset, Panel, gates, node_table, nodes
from .right_side import Mesh

_NEWTON_STEPS = 3  # towards a root, from the chord's
_FLATTEST = 0.1  # slope at a root, over the chord's; less is the polynomial's error more than z's


def unsupported_kink_error(name: str, what: str) -> NotImplementedError:
    return NotImplementedError(
        f"{name} has a kink or a switch in {what}, whose motion adds a term to the second "
        "derivative that the adaptive method does not have. Write it with relu, abs, clamp or "
        "maximum, or smooth it; or pass h, for the derivative that holds kinks still."
    )


class _Slope(torch.autograd.Function):
    """Zeros, through which gradients reach `bend` times `slope`."""

    @staticmethod
    def forward(ctx: Any, bend: Tensor, slope: list[Tensor]) -> Tensor:
        (ctx.slope,) = slope
        return torch.zeros_like(bend)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return gradient * ctx.slope, None


class Kink(NamedTuple):
    """One kink at some nodes."""

    margin: Tensor
    slope: Tensor  # the leaf: what the gate adds to the step, or zeros
    is_gated: bool


def with_kink(value: Tensor, margin: Tensor, bend: Tensor, is_gated: bool) -> tuple[Tensor, Kink]:
    """`bend` is the branch for positive margins, less the other. `value` stays the same."""
    margin, bend = margin.expand(value.shape), bend.expand(value.shape)
    slope = torch.zeros_like(bend, requires_grad=True)
    return value + _Slope.apply(bend, [slope]), Kink(margin, slope, is_gated)


class _Roots(NamedTuple):
    panels: Tensor
    columns: Tensor
    spread: Tensor  # (roots, stages): l(x)
    reading: Tensor  # l(x) / w / |z'(x)|


class Kinks:
    """All kinks of a function over a mesh. Each comes in equal parts, in the order of the nodes."""

    def __init__(self, kinks: Sequence[Sequence[Kink]], mesh: Mesh, stages: int) -> None:
        self._shape = len(mesh.panels), stages, -1
        self._crossed: list[tuple[Tensor, int, _Roots]] = []
        self.slopes: list[Tensor] = []  # of the kinks that are crossed
        for parts in kinks:
            margins = self._joined([x.margin for x in parts])
            known = margins.detach().cpu()
            roots = _roots(known, mesh)
            if not len(roots.panels):
                continue
            self._crossed.append((margins, len(parts), roots))
            self.slopes += [x.slope for x in parts]
            if parts[0].is_gated:
                changes = gates(known, stages) - (known > 0).to(known.dtype)
                for part, change in zip(parts, changes.view(len(parts), -1), strict=True):
                    part.slope.data.copy_(change.view(part.slope.shape))

    def _joined(self, parts: Sequence[Tensor]) -> Tensor:
        return (torch.stack(list(parts)) if len(parts) > 1 else parts[0]).reshape(self._shape)

    def motion(self, of_slopes: Sequence[Tensor | None]) -> tuple[list[Tensor], list[Tensor]]:
        """The margins, and the gradients that they get for these of `slopes`."""
        pairs = zip(of_slopes, self.slopes, strict=True)
        given, seeds = [torch.zeros_like(slope) if x is None else x for x, slope in pairs], []
        for margins, count, (panels, columns, spread, reading) in self._crossed:
            own, given = self._joined(given[:count]).cpu(), given[count:]
            sizes = (own[panels, :, columns] * reading).sum(1, keepdim=True)
            seed = torch.zeros_like(margins, device="cpu")
            seed.mT.index_put_((panels, columns), (sizes * spread).to(seed), accumulate=True)
            seeds.append(seed)
        return [margins for margins, *_ in self._crossed], seeds


def continues(mesh: Mesh) -> np.ndarray:
    """For each panel, whether f runs on into it from the panel before."""
    flags = mesh.panels[:, Panel.ONSET] < Onset.JUMP
    flags[mesh.starts[:-1]] = False
    return flags


def _roots(margins: Tensor, mesh: Mesh) -> _Roots:
    """Of margins (panels, stages, columns), one between any two nodes with other signs."""
    stages = margins.shape[1]
    to_legendre = node_table(stages).numpy()[stages : stages * (stages + 1)].reshape(stages, -1)

    def lagrange(x: np.ndarray, series: np.ndarray = to_legendre) -> np.ndarray:
        return legendre.legvander(2 * x - 1, len(series) - 1) @ series

    z = (margins if margins.dtype is torch.float64 else margins.float()).numpy()
    at_start = np.roll(z[:, -1], 1, 0)
    fresh = ~continues(mesh)
    with np.errstate(invalid="ignore"):  # a bound may be infinite
        guess = lagrange(np.zeros(1))[0] @ z[fresh]
    at_start[fresh] = np.where(np.isfinite(guess), guess, z[fresh, 0])
    z, points = np.concatenate([at_start[:, None], z], 1), np.append(0, nodes(stages))
    positive = z > 0
    panels, gaps, columns = np.nonzero(positive[:, 1:] != positive[:, :-1])
    low, high, before = points[gaps], points[gaps + 1], z[panels, gaps, columns].astype(float)
    chord = (z[panels, gaps + 1, columns] - before) / (high - low)
    x, own, derivative = low - before / chord, z[panels, 1:, columns], legendre.legder(to_legendre)
    for step in range(_NEWTON_STEPS + 1):
        spread = lagrange(x)
        slope = chord * np.maximum(2 * (lagrange(x, derivative) * own).sum(1) / chord, _FLATTEST)
        if step < _NEWTON_STEPS:
            x = (x - (spread * own).sum(1) / slope).clip(low, high)
    reading = spread / to_legendre[0] / abs(slope)[:, None]
    return _Roots(*map(torch.from_numpy, (panels, columns, spread, reading)))
