"""Second derivatives of a collocation solve, refined until they agree with those of its check."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from .._kernels.cotangents import Gradients
from .at_nodes import Nodes
from .autograd_graphs import Graphs, largest_entry
from .compiled import CompiledSide
from .errors import SolverError
from .launcher import Launcher
from .linearised import Linearised, Parts
from .plan import or_wider
from .refinement import halved
from .right_side import Solution

_ROUNDINGS = 100  # of its terms, to which a product that cancels is known
_MOST_HALVINGS = 6
_KINKED_SHARE = 0.1  # the tolerance where kinks move; see `product`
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

    def product(self, directions: Gradients) -> Gradients:
        launcher, side = self._launcher, self._launcher.side
        if isinstance(side, CompiledSide) and len(side.jumps):
            raise NotImplementedError(
                f"f jumps at t = {launcher.plan.t0 + side.jumps[0]:.6g}, and that time moves with "
                "a tensor that needs a gradient, for which a second derivative has no term. Smooth "
                "the jump or detach its time; or pass h, which holds the time still."
            )
        y0, dy0, alpha, *rest = directions
        count = len(self._graphs[0].edges) if launcher.order else 0
        if isinstance(side, CompiledSide):
            direction = Parts(y0, dy0, alpha, rest[: len(rest) - count], rest[len(rest) - count :])
        else:
            direction = Parts(y0, dy0, alpha, rest[count:], rest[:count])
        with torch.enable_grad(), torch.autocast("cpu", enabled=False):
            return self._checked(direction)

    def _listed(self, outputs: Tensor, parts: Parts) -> Gradients:
        launcher = self._launcher
        of_order = parts.of_order
        if launcher.order and not of_order:
            of_order = [None] * len(self._graphs[0].edges)
        wanted = launcher.wanted
        needed = wanted.y0, wanted.dy0, wanted.order and not launcher.order
        start = [x if is_needed else None for x, is_needed in zip(parts[:3], needed, strict=True)]
        if isinstance(launcher.side, CompiledSide):
            return [outputs, *start, *parts.of_f, *of_order]
        return [outputs, *start, *of_order, *parts.of_f]

    def _checked(self, direction: Parts) -> Gradients:
        launcher, plan = self._launcher, self._launcher.plan
        for halvings in range(_MOST_HALVINGS + 1):
            if halvings:
                self._solution, self._sides = halved(launcher, self._first, self._solution), []
            self._sides = self._sides or [
                Linearised(launcher, Nodes(plan, self._solution, of_check), self._cotangent)
                for of_check in (False, True)[: 1 + bool(plan.check_stages)]
            ]
            own, *checks = [self._listed(*side.product(direction)) for side in self._sides]
            if not checks:
                return own
            moves_kinks = self._sides[0].moves_kinks
            error = self._error(own, checks[0])
            if error <= (_KINKED_SHARE if moves_kinks else self._share):
                return own
            if moves_kinks and halvings == _MOST_KINKED_HALVINGS and np.isfinite(error):
                return own
        raise SolverError(
            "the second derivative cannot be held to its tolerance. A second derivative of f may "
            f"be singular, as that of y**1.5 is at zero. Smooth f, raise rtol"
            f"{or_wider(launcher.side.dtype)}; or pass h.",
            plan.t0,
        )

    def _error(self, own: Gradients, check: Gradients) -> float:
        """The larger relative difference: that of the outputs' change, and that of the product."""
        pairs = [(x, y) for x, y in zip(own, check, strict=True) if x is not None and y is not None]
        change, *sizes = [largest_entry(x) for x, _ in pairs]
        of_change, *differences = [largest_entry(x - y) for x, y in pairs]
        states = largest_entry(self._solution.arrays["tape"])
        terms = self._sides[0].largest_gradient * change / states if states else 0.0
        rounding = _ROUNDINGS * self._launcher.side.eps / self._share
        size = max([*sizes, rounding * terms, 1e-300])
        return float(np.max([of_change / max(change, 1e-300), *np.divide(differences, size)]))
