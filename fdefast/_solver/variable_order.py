"""An order that is a function of time, as the collocation kernels ask for it."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from .. import _switches
from .._arguments import autocast_dtype
from .._kernels.collocation import Arrays, Points
from .autograd_graphs import Graphs, traced
from .errors import changed_function_error, moving_jump_error
from .late_binding import frozen
from .plan import Plan
from .problem import Times
from .right_side import Block, Solution

_NO_STATE = torch.zeros(1, dtype=torch.float64, device="cpu")


class VariableOrder:
    def __init__(self, plan: Plan, function: Callable[..., Any]) -> None:
        self._plan, self._function = plan, function
        self._compares = False  # a tensor that needs a gradient
        self._jump: float | None = None

    def needs_gradient(self) -> bool:
        """From one call. A tensor that the order only compares leaves no trace in its value."""
        watch = _switches.Watch()
        orders = watch.call(self._as_f, self._arguments(np.full(2, self._plan.t0)))
        self._compares = bool(watch.calls[0]) and self._plan.check_stages > 0
        return torch.is_grad_enabled() and (orders.requires_grad or self._compares)

    def _arguments(self, times: Times | float, _: Any = None) -> list[torch.Tensor]:
        """Of the order as an f, which is what a watch takes."""
        column = torch.from_numpy(np.reshape(times, (-1, 1))).to(self._plan.problem.y0, copy=True)
        return [column, _NO_STATE]

    def at(self, times: Times) -> torch.Tensor:
        """The order at these times, in one row, on the CPU in float64."""
        return self._as_f(*self._arguments(times))

    def _as_f(self, column: torch.Tensor, _: torch.Tensor) -> torch.Tensor:
        if autocast_dtype(column.device):  # it would round the order beyond the tolerance
            with torch.autocast(column.device.type, enabled=False):
                return self._as_f(column, _)
        value = self._function(column)
        if not isinstance(value, torch.Tensor | float | int):
            raise TypeError(f"alpha must return a tensor, not {type(value).__name__}")
        orders = torch.as_tensor(value, dtype=torch.float64, device="cpu")
        if orders.numel() not in (1, len(column)):
            raise ValueError(
                f"alpha must be elementwise in t, but it made shape {tuple(orders.shape)} "
                f"of ({len(column)}, 1)"
            )
        return orders.reshape(-1).expand(len(column))

    def answer(self, points: Times) -> None:
        times = points[Points.TIMES :][: int(points[Points.COUNT])]
        for node, order in enumerate(self.at(times).tolist()):
            if not 0 < order <= 1:
                raise ValueError(
                    f"alpha(t) must lie in (0, 1], but is {order} at t = {times[node]:.6g}"
                )
            points[Points.ORDERS + node] = order

    def prepare_adjoint(self, solution: Solution, first: Solution | None) -> None:
        plan, panels = self._plan, solution.mesh.panels
        sides = [
            [traced(functools.partial(self.at, plan.node_times(panels, stages)[1]), None, True)]
            for stages in filter(None, (plan.stages, plan.check_stages))
        ]
        solution.order_graphs = Graphs(sides, (), first.order_graphs if first else None)
        if not first:
            if self._compares:
                self._find_jump(np.append(plan.t0, plan.node_times(panels, plan.stages)[1]))
            self._function = frozen(self._function)
        elif solution.order_graphs.has_new_edges or not np.allclose(
            self.at(plan.node_times(first.mesh.panels, plan.stages)[1]).detach(),
            first.arrays["orders"],
            rtol=100 * plan.eps,
        ):
            raise changed_function_error("alpha", plan.t0)

    def _find_jump(self, times: Times) -> None:
        watch, times = _switches.Watch(), np.unique(times)
        for time in times:
            watch.call(self._as_f, self._arguments(time))
        states = [_NO_STATE] * len(times)
        eps = torch.finfo(self._plan.problem.y0.dtype).eps
        self._jump = _switches.first_called_jump(watch, self._arguments, times, states, eps)

    def refuse_moving_jumps(self) -> None:
        if self._jump is not None:
            raise moving_jump_error(self._jump, "a tensor that needs a gradient", "alpha")

    def block(self, solution: Solution, made: Arrays) -> Block:
        graphs = solution.order_graphs
        assert graphs
        graphs.seeds = [made[x][None] for x in ("of_varying", "check_of_varying") if x in made]
        flow, values, starts = graphs.gradients()
        return Block(values, starts, None, flow)
