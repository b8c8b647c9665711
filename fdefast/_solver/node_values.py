"""f, or a variable order, at all nodes of a solution, with what autograd makes of that.

Arrays over the nodes come and go flat, in float64, on the CPU, and laid out as the tape is.
"""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .._kernels.cotangents import Gradients
from .._kernels.second_order import dot, partial_gradients
from .kinks import Kinks

# From a sum, some leaves and create_graph: its gradients in those, then in the function's tensors.
Differentiate = Callable[[Tensor | float, Sequence[Tensor], bool], tuple[Gradients, Gradients]]


def _stacked(parts: Sequence[Tensor]) -> Tensor:
    return torch.stack(list(parts)) if len(parts) > 1 else parts[0][None]


def _flat(parts: Sequence[Tensor]) -> Tensor:
    return _stacked(parts).detach().to("cpu", torch.float64).reshape(-1)


def _or_zeros(gradients: Gradients, like: Sequence[Tensor]) -> list[Tensor]:
    return [torch.zeros_like(y) if x is None else x for x, y in zip(gradients, like, strict=True)]


class NodeValues:
    """Values F of the states Y, which are leaves, and of tensors p. An order has no states.

    Products with J can be taken for each `group` of values by itself.
    """

    def __init__(
        self,
        values: Sequence[Tensor],
        states: Sequence[Tensor],
        group: int,
        differentiate: Differentiate,
        kinks: Kinks | None,
    ) -> None:
        self._states, self._differentiate, self.kinks = states, differentiate, kinks
        self._groups = [slice(k, k + group) for k in range(0, len(values), group)]
        self._values = [_stacked(values[own]) for own in self._groups]

    @functools.cached_property
    def values(self) -> Tensor:
        return _flat(self._values)

    def _times(self, parts: Sequence[Tensor], factors: Tensor | None) -> Tensor | float:
        if factors is None or not parts:
            return 0.0
        whole = _stacked(parts)
        return dot([whole], [factors.view(whole.shape)])

    def transposed(self, group: int, seeds: Tensor) -> Tensor:
        """J^T seeds."""
        states = self._states[self._groups[group]]
        found = partial_gradients(dot([self._values[group]], [seeds]), states)
        return _stacked(_or_zeros(found, states))

    def gradients(self, seeds: Tensor) -> Gradients:
        """Of seeds . F, in p."""
        return self._differentiate(self._times(self._values, seeds), [], False)[1]

    def weigh(self, mu: Tensor) -> None:
        """Sets the mu of all that follows, which differentiates the gradients of mu . F."""
        shaped = mu.view(len(self._values), *self._values[0].shape).to(self._values[0])
        self._mu = [x.detach().requires_grad_() for x in shaped]
        total = dot(self._values, self._mu)
        of_states, self._of_tensors = self._differentiate(total, self._states, True)
        of_states = _or_zeros(of_states, self._states)
        self._of_states = [_stacked(of_states[own]) for own in self._groups if of_states]

    def tangent(self, group: int, change: Tensor) -> Tensor:
        """J change."""
        mu = self._mu[group : group + 1]
        return _or_zeros(partial_gradients(dot([self._of_states[group]], [change]), mu), mu)[0]

    def _along(self, of_states: Tensor | None, of_tensors: Gradients) -> Tensor | float:
        return self._times(self._of_states, of_states) + dot(self._of_tensors, of_tensors)

    def change(self, of_states: Tensor | None, of_tensors: Gradients) -> Tensor:
        """Of F, for these changes of Y and p."""
        found = partial_gradients(self._along(of_states, of_tensors), self._mu)
        return _flat(_or_zeros(found, self._mu))

    def curvature(
        self, of_states: Tensor | None, of_tensors: Gradients, of_mu: Tensor | None
    ) -> tuple[Tensor | None, Gradients]:
        """The changes of the gradients in Y and in p, for these changes of Y, p and mu."""
        states, slopes = list(self._states), self.kinks.slopes if self.kinks else []
        total, direct = self._along(of_states, of_tensors), self._times(self._values, of_mu)
        if self.kinks and slopes:
            motion = self.kinks.motion(partial_gradients(total, slopes))
            direct = direct + dot(*motion)
        found, products = self._differentiate(total + direct, states, False)
        return _flat(_or_zeros(found, states)) if states else None, products
