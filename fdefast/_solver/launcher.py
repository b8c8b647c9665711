"""Launches the collocation solver and its adjoint. All that goes to the kernels is on the CPU."""

import contextlib
from typing import Any, NamedTuple

import numpy as np
import torch

from .._arguments import cast
from .._kernels.collocation import Points, Report, Request, run
from .._kernels.native import empty
from .autograd_graphs import Flow
from .called import CalledSide
from .plan import Plan
from .problem import Times
from .progress import Progress
from .right_side import Block, Mesh, RightSide, Solution
from .variable_order import VariableOrder

_WHOLE = np.zeros(1, np.int64)  # the starts of a block that is one tensor


class Wanted(NamedTuple):
    """What needs a gradient."""

    y0: bool
    dy0: bool
    order: bool
    f: bool


class Gradients(NamedTuple):
    solution: Solution
    of_start: list[torch.Tensor]  # y0, dy0 and the orders, for each column
    of_f: list[Block]
    flows: list[Flow]  # of a variable order and of a called f, in that order
    blocks: list[Block]  # of every tensor that needs a gradient
    floor: float  # of y0's, which is the first block if this is not 0: the rounding of its terms
    adjoint_errors: Times | None  # for each panel, relative to the adjoint itself


class Launcher:
    def __init__(
        self,
        plan: Plan,
        side: RightSide,
        alpha: torch.Tensor,
        order: VariableOrder | None,
        wanted: Wanted,
        strictness: float,
        allows_fronts: bool,
    ) -> None:
        problem = plan.problem
        self.plan, self.side, self.order, self.wanted = plan, side, order, wanted
        self._strictness = strictness  # as in Plan.accuracy
        self.rejected = self.evaluations = 0
        self._alpha_shape = alpha.shape
        self._y0 = problem.y0.detach().to("cpu", side.dtype, copy=any(wanted))
        self._dy0 = None if problem.dy0 is None else problem.dy0.detach().to(self._y0)
        self.orders = np.empty(self._y0.shape)
        self.orders[:] = alpha.numpy(force=True)
        self._arguments = plan.arguments | side.arguments
        self._arguments["allows_fronts"] = allows_fronts  # see csrc/collocation/noise.h
        self._arguments["alpha"] = torch.from_numpy(self.orders)
        if order and "points" not in self._arguments:
            self._arguments["points"] = torch.from_numpy(np.zeros(Points.NUMBERS))

    def _answer(self, request: int, index: int) -> None:
        if self.order and request == Request.ORDERS:
            self.order.answer(self._arguments["points"].numpy())
        else:
            self.side.answer(request, index)

    def launch(
        self, kernel: str, tightening: float, callback: Any = None, **own: Any
    ) -> dict[str, torch.Tensor]:
        side, callback = self.side, callback or self._answer
        accuracy = self.plan.accuracy(side.eps, side.traits.has_kinks, self._strictness, tightening)
        arguments = self._arguments | accuracy | own
        return run(kernel, self._y0, self.plan.explain, callback=callback, **arguments)

    def new_states(self) -> torch.Tensor:
        batch, *shape = self._y0.shape
        return empty((batch, self.plan.problem.times.shape[1], *shape), self._y0)

    def solve(
        self,
        states: torch.Tensor | None,
        mesh: Mesh | None = None,
        tightening: float = 1,
        jitter: float = 0,
        progress: Progress = None,
    ) -> Solution:
        """Fills `states`. With a mesh, the steps are those."""
        given = {name: torch.from_numpy(x) for name, x in mesh._asdict().items()} if mesh else {}
        made = self.launch(
            "collocation_solve",
            tightening,
            y0=self._y0,
            dy0=self._dy0,
            states=states,
            keeps_tape=any(self.wanted),
            keeps_slopes=self.wanted.order,
            jitter=jitter,
            progress=progress,
            **given,
        )
        reports = made.pop("reports").numpy().reshape(-1, Report.NUMBERS)
        self.rejected += int(max(reports[:, Report.REJECTED].tolist()))
        self.evaluations += int(max(reports[:, Report.EVALUATIONS].tolist()))
        return Solution(made, reports, tightening)

    def prepare_adjoint(self, solution: Solution, first: Solution | None = None) -> None:
        self.side.prepare_adjoint(solution, first)
        if self.order:
            self.order.prepare_adjoint(solution, first)

    def as_in_forward_pass(self) -> contextlib.AbstractContextManager[Any]:
        side = self.side
        return side.as_in_forward_pass() if isinstance(side, CalledSide) else torch.enable_grad()

    def gradients(
        self, solution: Solution, cotangent: torch.Tensor, finds_errors: bool
    ) -> Gradients:
        made = self.launch(
            "collocation_adjoint",
            solution.tightening,
            states_gradient=cast(cotangent, self._y0.dtype),
            finds_errors=finds_errors,
            **solution.arrays,
            **self.side.adjoint_arguments(solution, finds_errors),
        )
        tiles, shape, sides = (
            len(solution.reports),
            self._y0.shape,
            1 + bool(self.plan.check_stages),
        )
        numbers = made["gradients"].numpy()
        rows, count = numbers[:-tiles].reshape(sides, -1), self._y0.numel()
        of_start = rows[:, -3 * count :].reshape(sides, 3, count)
        of_f = self.side.blocks(solution, made, rows[:, : -3 * count])
        blocks = [Block(of_start[:, 0], _WHOLE)] if self.wanted.y0 else []
        if self.wanted.dy0:
            blocks += [Block(of_start[:, 1] * (self.orders.ravel() > 1), _WHOLE)]
        if self.order:
            blocks += [self.order.block(solution, made)]
        elif self.wanted.order:
            own = (1,) * (len(shape) - len(self._alpha_shape)) + self._alpha_shape
            shared = tuple([1 + axis for axis, size in enumerate(own) if size == 1])
            sums = of_start[:, 2].reshape(sides, *shape).sum(shared)
            blocks += [Block(sums.reshape(sides, -1), _WHOLE)]
        errors = None
        if finds_errors:
            errors = made["errors"].numpy().reshape(len(solution.mesh.panels), -1)[:, -1]
        return Gradients(
            solution,
            [torch.from_numpy(x) for x in of_start[0].reshape(3, *shape)],
            of_f,
            [block.flow for block in blocks + of_f if block.flow is not None],
            [block for block in blocks + of_f if len(block.starts)],
            2**-52 * max(numbers[-tiles:].tolist()) * self.wanted.y0,
            errors,
        )
