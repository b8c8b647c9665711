"""An order that is a function of time, as the collocation kernels ask for it."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from .._kernels.collocation import Arrays, Points
from .autograd_graphs import Graphs, traced
from .errors import changed_function_error
from .late_binding import frozen
from .plan import Plan
from .problem import Times
from .right_side import Block, Solution


class VariableOrder:
    def __init__(self, plan: Plan, function: Callable[..., Any]) -> None:
        self._plan, self._function = plan, function

    def at(self, times: Times) -> torch.Tensor:
        """The order at these times, in one row, on the CPU in float64."""
        column = torch.from_numpy(times).reshape(-1, 1).to(self._plan.problem.y0, copy=True)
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
            self._function = frozen(self._function)
        elif solution.order_graphs.has_new_edges or not np.allclose(
            self.at(plan.node_times(first.mesh.panels, plan.stages)[1]).detach(),
            first.arrays["orders"],
            rtol=100 * plan.eps,
        ):
            raise changed_function_error("alpha", plan.t0)

    def block(self, solution: Solution, made: Arrays) -> Block:
        graphs = solution.order_graphs
        assert graphs
        graphs.seeds = [made[x][None] for x in ("of_varying", "check_of_varying") if x in made]
        flow, values, starts = graphs.gradients()
        return Block(values, starts, None, flow)
