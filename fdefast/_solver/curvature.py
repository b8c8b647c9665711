"""Second derivatives of a collocation solve, refined until they agree with those of its check."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from .._kernels.cotangents import Gradients, added
from .._torch_internals import eagerly
from .at_nodes import Nodes
from .autograd_graphs import Graphs, largest_entry
from .compiled import CompiledSide
from .errors import SolverError
from .launcher import Launcher
from .linearised import Linearised, Parts
from .not_finite import are_finite, as_nan
from .plan import or_wider
from .refinement import halved
from .right_side import Solution

_ABOVE_NOISE = 10  # a difference of this many times that between two roundings is rounding too
_MOST_HALVINGS = 6  # of every step; 64 times the steps is also the limit for a gradient
# Where a margin only grazes zero, its kink's term has no bound. A network has such kinks on any
# steps, so these are refined only while the product is far off, and never refused.
_KINKED_SHARE = 0.1
_MOST_KINKED_HALVINGS = 3


def of_sources(graphs: Sequence[Graphs], gradients: Gradients) -> Gradients:
    """Delivers those of the edges, at the end of the list, and puts zeros in their place."""
    end = len(gradients) - sum([len(own.edges) for own in graphs])
    sources, flows = list(gradients[:end]), gradients[end:]
    for own in graphs:
        own.deliver(flows[: len(own.edges)])
        flows = flows[len(own.edges) :]
    return [*sources, *[own.zeros() for own in graphs]]


class CollocationCurvature:
    """See Curvature. Its lists hold the gradients of y0, dy0, alpha and a compiled f's sources,
    and then those of the edges of each of `graphs`: a variable order's, and a called f's."""

    def __init__(
        self,
        launcher: Launcher,
        first: Solution,
        solution: Solution,
        graphs: Sequence[Graphs],
        cotangent: Tensor,
        share: float,
        gradients: Callable[[Tensor], Gradients],
    ) -> None:
        self._launcher, self._first, self._solution = launcher, first, solution
        self._graphs, self._cotangent, self._share = graphs, cotangent, share
        self.gradients = gradients
        self._sides: list[Linearised] = []

    def of_sources(self, gradients: Gradients) -> Gradients:
        return of_sources(self._graphs, gradients)

    @eagerly
    def product(self, directions: Gradients) -> Gradients:
        side = self._launcher.side
        if isinstance(side, CompiledSide) and len(side.jumps):
            time = self._launcher.plan.t0 + side.jumps[0]
            raise NotImplementedError(
                f"f jumps at t = {time:.6g}, and that time moves with a tensor that needs a "
                "gradient, for which a second derivative has no term. Smooth the jump or detach "
                "its time; or pass h, which holds the time still."
            )
        with torch.enable_grad(), torch.autocast("cpu", enabled=False):
            if are_finite(self._cotangent, *directions):
                return self._checked(directions)
            zeros = [None if x is None else torch.zeros_like(x) for x in directions]
            linearised = self._linearised(False, torch.zeros_like(self._cotangent))
            return as_nan(self._product_of(linearised, zeros))

    def _checked(self, directions: Gradients) -> Gradients:
        launcher, plan = self._launcher, self._launcher.plan
        for halvings in range(_MOST_HALVINGS + 1):
            if halvings:
                self._solution, self._sides = halved(launcher, self._first, self._solution), []
            self._sides = self._sides or [
                self._linearised(of_check, self._cotangent)
                for of_check in (False, True)[: 1 + bool(plan.check_stages)]
            ]
            own, *checks = [self._product_of(side, directions) for side in self._sides]
            if not checks or self._agrees(own, checks[0], directions, halvings):
                return own
        raise SolverError(
            "the second derivative cannot be held to its tolerance. A second derivative of f may "
            "be singular, as that of y**1.5 is at zero. Smooth f, raise rtol"
            f"{or_wider(launcher.side.dtype)}; or pass h.",
            plan.t0,
        )

    def _agrees(
        self, own: Gradients, check: Gradients, directions: Gradients, halvings: int
    ) -> bool:
        differences = added(own, _times(check, -1))
        if self._sides[0].moves_kinks:
            errors, is_last = _sums(differences), halvings >= _MOST_KINKED_HALVINGS
            return bool((errors <= (np.inf if is_last else _KINKED_SHARE * _sums(own))).all())
        excess = _sizes(differences) - self._share * _sizes(own)
        return bool(
            (excess <= 0).all() or (excess <= _ABOVE_NOISE * self._noise(own, directions)).all()
        )

    def _noise(self, own: Gradients, directions: Gradients) -> np.ndarray:
        """What rounding does to a product, which may be all that is left where terms cancel."""
        factor = math.sqrt(2)  # changes every rounding
        side = self._linearised(False, self._cotangent * factor)
        change, *products = self._product_of(side, _times(directions, factor))
        others = [*_times([change], -1 / factor), *_times(products, -1 / factor**2)]
        return _sizes(added(own, others))

    def _linearised(self, of_check: bool, cotangent: Tensor) -> Linearised:
        nodes = Nodes(self._launcher.plan, self._solution, of_check)
        return Linearised(self._launcher, nodes, cotangent)

    def _product_of(self, linearised: Linearised, directions: Gradients) -> Gradients:
        launcher, wanted = self._launcher, self._launcher.wanted
        y0, dy0, alpha, *rest = directions
        # The order's edges come after a compiled f's sources, and before a called f's edges.
        first = len(rest) - sum([len(own.edges) for own in self._graphs])
        end = first + (len(self._graphs[0].edges) if launcher.order else 0)
        direction = Parts(y0, dy0, alpha, rest[:first] + rest[end:], rest[first:end])
        outputs, parts = linearised.product(direction)
        needed = wanted.y0, wanted.dy0, wanted.order and not launcher.order
        start = [x if is_needed else None for x, is_needed in zip(parts[:3], needed, strict=True)]
        of_order = parts.of_order or [None] * (end - first)
        return [outputs, *start, *parts.of_f[:first], *of_order, *parts.of_f[first:]]


def _times(values: Gradients, factor: float) -> Gradients:
    return [None if x is None else factor * x for x in values]


def _sizes(product: Gradients) -> np.ndarray:
    """The largest entry of the outputs' change, and that of all the rest."""
    change, *others = [0.0 if x is None else largest_entry(x) for x in product]
    return np.array([change, np.max(others)])


def _sums(product: Gradients) -> np.ndarray:
    """The same for sums of magnitudes, which the few entries that graze a kink do not rule."""
    change, *others = [0.0 if x is None else x.abs().sum().item() for x in product]
    return np.array([change, sum(others)])
