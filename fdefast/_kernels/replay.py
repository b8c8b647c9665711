"""Second derivatives of a compiled explicit solve, from the same solve with f in plain torch.

The gradients are still the kernel's. Nothing is replayed until they are differentiated.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import Node

from .cotangents import Gradients, for_each_member
from .scheme import Scheme, are_by_evaluation
from .second_order import (
    differentiable,
    dot,
    partial_gradients,
    refuse_changed_sources,
    refuse_changed_values,
    stamp,
)
from .stepper import Stepper

# f(t, y, u), with t as (1, 1), y as (batch, width) and u as (1 or batch, inputs) or None
Field = Callable[[Tensor, Tensor, Tensor | None], Tensor]
Tensors = Sequence[Tensor | None]
# A faster Curvature.product, from the leaves, the cotangent and the directions. It may give None.
Shortcut = Callable[[Tensors, Tensor, Gradients], Gradients | None]


class Sources(NamedTuple):
    """What a solve's node notes for second derivatives."""

    tensors: Tensors  # y0, the drift, the coefficients, the inputs and f's
    stamp: int  # of y0 and the coefficients, of which the node has no copies

    @staticmethod
    def of(*tensors: Tensor | None) -> "Sources":
        return Sources(tensors, stamp(tensors[0], tensors[2]))


def replayable(
    node: Node,
    noted: Sources,
    scheme: Scheme,
    tensors: Sequence[Tensor],
    make_field: Callable[[Sequence[Tensor]], Field],
    adjoint: Callable[[Tensor], Gradients],
    cotangent: Tensor,
    shortcut: Shortcut | None = None,
) -> Gradients:
    """`adjoint(cotangent)`, for the backward pass of `node` with create_graph.

    `tensors` have the values that f's had in the solve; `make_field` gets leaves in their place.
    """
    sources = noted.tensors
    refuse_changed_sources(node, sources)
    refuse_changed_values(noted.stamp, sources[0], sources[2])

    @torch.no_grad()
    def gradients(member: Tensor) -> Gradients:
        pairs = zip(adjoint(member), sources, strict=True)
        return [None if x is None or own is None else x.sum_to_size(own.shape) for x, own in pairs]

    learnt = [x is not None and x.requires_grad for x in sources]

    def attached(member: Tensor) -> Gradients:
        leaves = [
            None if x is None else x.detach().clone().requires_grad_(needed)
            for x, needed in zip([*sources[:4], *tensors], learnt, strict=True)
        ]
        replay = _Replay(scheme, leaves, make_field, member.detach().clone(), gradients, shortcut)
        return differentiable(gradients(member.detach()), replay, member, sources)

    return for_each_member(attached, cotangent)


class _Replay:
    """See Curvature."""

    def __init__(
        self,
        scheme: Scheme,
        leaves: Tensors,
        make_field: Callable[[Sequence[Tensor]], Field],
        cotangent: Tensor,
        gradients: Callable[[Tensor], Gradients],
        shortcut: Shortcut | None,
    ) -> None:
        self._shortcut = shortcut
        self._scheme, self._leaves, self._make_field = scheme, leaves, make_field
        self._cotangent, self.gradients = cotangent.requires_grad_(), gradients

    def of_sources(self, gradients: Gradients) -> Gradients:
        return gradients

    def product(self, directions: Gradients) -> Gradients:
        with torch.enable_grad(), torch.autocast(self._cotangent.device.type, enabled=False):
            if self._shortcut and (
                made := self._shortcut(self._leaves, self._cotangent, directions)
            ):
                return made
            total = dot(self._gradients, directions)
            return partial_gradients(total, [self._cotangent, *self._leaves])

    @functools.cached_property
    def _gradients(self) -> Gradients:
        y0, drift, coefficients, inputs, *tensors = self._leaves
        assert y0 is not None and coefficients is not None
        f = self._make_field([x for x in tensors if x is not None])
        scheme, shape = self._scheme.with_coefficients(coefficients), y0.shape
        nodes = scheme.index(torch.arange(scheme.evaluations, device=y0.device))
        samples = None if inputs is None else inputs.unbind(1)
        stepper, point = Stepper(scheme, y0, drift), y0
        times = scheme.times(nodes).to(y0).view(-1, 1, 1)
        places = range(len(nodes)) if are_by_evaluation(inputs, scheme) else nodes.tolist()
        for time, place in zip(times, places, strict=True):
            value = f(time, point.flatten(1), samples[place] if samples else None)
            point = stepper.advance(value if len(shape) == 2 else value.reshape(shape))
        total = dot([stepper.finish()[0]], [self._cotangent])
        return partial_gradients(total, self._leaves, create_graph=True)
