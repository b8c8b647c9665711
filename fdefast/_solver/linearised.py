"""Hessian-vector products of a collocation solution, on its own steps.

At the nodes the scheme is Y = y0 + t dy0 + W(alpha) F(Y, p). With C the interpolation of the
outputs, the gradient of g . C Y comes from the adjoint

    lambda = C^T g + J^T mu,    mu = W^T lambda,

as F_p^T mu for p, and lambda . W' F for alpha. Its change in a direction takes one tangent solve
for the change of Y, second derivatives of f at the nodes, and one more adjoint solve. Both solves
are linear, and the kernels of csrc/collocation/linearised.h take them as they take stiff steps.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._kernels.collocation import Arrays, Request, node_table
from .._kernels.cotangents import Gradients, added
from .._kernels.second_order import ORDER_STEP
from .at_nodes import Nodes, called_at, compiled_at, order_at
from .called import CalledSide
from .compiled import CompiledSide
from .launcher import Launcher


class Parts(NamedTuple):
    """Gradients, a direction, or the product with one."""

    y0: Tensor | None
    dy0: Tensor | None
    alpha: Tensor | None  # for each column
    of_f: Gradients
    of_order: Gradients  # the tensors of a variable order


class _Adjoint(NamedTuple):
    mu: Tensor
    feedback: Tensor  # J^T mu
    of_start: Tensor  # (3, columns): the gradients of y0 and dy0, and of a constant order
    of_order: Tensor  # for each column, or for each node where it varies


def _double(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.to("cpu", torch.float64).contiguous().view(-1)


class Linearised:
    """For one cotangent. Make it and use it with autograd on."""

    def __init__(self, launcher: Launcher, nodes: Nodes, cotangent: Tensor) -> None:
        side, plan, arrays = launcher.side, launcher.plan, nodes.solution.arrays
        self._launcher, self._nodes, self._cotangent = launcher, nodes, cotangent.to(side.dtype)
        self._arguments: dict[str, Any] = {
            "stages": nodes.stages,
            "nodes": node_table(nodes.stages),
            "check_stages": 0,
            "finds_errors": False,
            **{name: arrays[name] for name in ("starts", "panels")},
            **{name: nodes.array(name) for name in ("tape", "orders")},
        }
        self._for_tangent: dict[str, Any] = {}
        if isinstance(side, CompiledSide):
            self._f = compiled_at(nodes, side)
            self._arguments |= side.adjoint_arguments(nodes.solution, False)
            self._for_tangent = side.tangent_arguments()
        else:
            assert isinstance(side, CalledSide)
            self._f = called_at(nodes, side)
            self._arguments |= {"tensors": 0, "jump_count": 0, "gate_count": 0}
        self._shape, self._zeros = plan.problem.y0.shape, torch.zeros_like(self._f.values)
        self._slopes = _double(nodes.array("slopes"))  # of the integral of F, in its order
        self._first = self._adjoint(self._cotangent, self._zeros, self._slopes)
        self._f.weigh(self._first.mu)
        self._order = None
        if launcher.order and launcher.wanted.order:
            self._order = order_at(nodes, launcher.order)
            self._order.weigh(self._first.of_order)

    @property
    def moves_kinks(self) -> bool:
        return any(x and x.kinks and x.kinks.slopes for x in (self._f, self._order))

    def product(self, direction: Parts) -> tuple[Tensor, Parts]:
        """The change of the outputs, and that of the gradients."""
        f, first = self._f, self._first
        of_order = _double(direction.alpha)
        if self._order:
            of_order = self._order.change(None, direction.of_order)
        moved = self._moved_orders(of_order)
        # What the change of W alone does to Y and the outputs; then to mu and the order's gradient
        plain = [self._tangent(f.values, orders, keeps_slopes=True) for _, orders in moved]
        shift = _difference(moved, [x["node_states"] for x in plain])
        made = self._tangent(
            f.change(shift, direction.of_f),
            y0=_double(direction.y0),
            dy0=_double(direction.dy0),
            keeps_slopes=self._slopes is not None,
        )
        shifted = _difference(moved, [x["outputs"] for x in plain])
        states, outputs = added([made["node_states"], made["outputs"]], [shift, shifted])
        pulled = [
            self._adjoint(self._cotangent, first.feedback, own["node_slopes"], orders)
            for own, (_, orders) in zip(plain, moved, strict=True)
        ]

        of_mu = _difference(moved, [x.mu for x in pulled])
        sources, of_f = f.curvature(states, direction.of_f, of_mu)
        assert sources is not None and outputs is not None
        second = self._adjoint(torch.zeros_like(self._cotangent), sources, self._slopes)
        of_f = added(of_f, f.gradients(second.mu))
        total = second.of_order
        if self._slopes is not None:
            total += self._adjoint(
                self._cotangent, first.feedback, made["node_slopes"], {}
            ).of_order
        if moved:
            total += _difference(moved, [x.of_order for x in pulled])
        y0, dy0, alpha = second.of_start.view(3, *self._shape)
        of_tensors = (
            self._order.curvature(None, direction.of_order, total)[1] if self._order else []
        )
        return outputs.view(self._cotangent.shape), Parts(y0, dy0, alpha, of_f, of_tensors)

    def _moved_orders(self, change: Tensor | None) -> list[tuple[float, dict[str, Tensor]]]:
        """A central difference along `change`: each side's weight, and its orders as arguments."""
        if change is None or not change.any():
            return []
        name, orders = "orders", self._nodes.array("orders")
        if orders is None:
            name, orders = "alpha", torch.from_numpy(self._launcher.orders).view(-1)
        step = ORDER_STEP / change.abs().max().item()
        return [(0.5 / x, {name: orders + x * change}) for x in (step, -step)]

    def _tangent(self, sources: Tensor, orders: Arrays | None = None, **own: Any) -> Arrays:
        """With `orders`, which replace the solve's, J is left out."""
        own |= self._for_tangent | {"states_gradient": self._cotangent, "transposed": False}
        return self._run(self._f.tangent, sources, orders, own)

    def _adjoint(
        self,
        cotangent: Tensor,
        sources: Tensor,
        slopes: Tensor | None,
        orders: Arrays | None = None,
    ) -> _Adjoint:
        own = {"states_gradient": cotangent, "given_slopes": slopes, "keeps_slopes": False}
        made = self._run(self._f.transposed, sources, orders, own | {"transposed": True})
        numbers = made["gradients"][: -len(self._nodes.solution.reports)]
        of_start = numbers[-3 * self._shape.numel() :].view(3, -1)
        of_order = made.get("of_varying", of_start[2])
        return _Adjoint(made["node_states"], made["node_feedback"], of_start, of_order)

    def _run(
        self,
        product: Callable[[int, Tensor], Tensor],
        sources: Tensor,
        orders: Arrays | None,
        own: dict[str, Any],
    ) -> Arrays:
        return self._launcher.launch(
            "collocation_linearised",
            self._nodes.solution.tightening,
            functools.partial(self._answer, product),
            sources=sources,
            coupled=orders is None,
            **(self._arguments | own | (orders or {})),
        )

    def _answer(self, product: Callable[[int, Tensor], Tensor], request: int, index: int) -> None:
        side, stages = self._launcher.side, self._nodes.stages
        if request == Request.PRODUCT and isinstance(side, CalledSide):
            side.values[:stages] = product(index // 2, side.given[:stages])


def _difference(moved: list[tuple[float, Any]], values: list[Tensor]) -> Any:
    return (values[0] - values[1]) * moved[0][0] if moved else None
