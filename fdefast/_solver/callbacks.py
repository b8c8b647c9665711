"""What the collocation kernels ask of Python: an f that must be called, and a variable order."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from .._kernels.collocation import LENGTH, ORDERS, START, TIMES, Request, node_table
from .nudging import Nudging
from .plan import Plan


def orders_at(order: Callable[..., Any], times: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """A variable order at 1-D times, on the CPU in float64."""
    value = order(times.to(like, copy=True)[:, None])
    if not isinstance(value, torch.Tensor | float | int):
        raise TypeError(f"alpha must return a tensor, not {type(value).__name__}")
    orders = torch.as_tensor(value, dtype=torch.float64, device="cpu")
    if orders.numel() not in (1, len(times)):
        raise ValueError(
            f"alpha must be elementwise in t, but it made shape {tuple(orders.shape)} "
            f"of ({len(times)}, 1)"
        )
    return orders.reshape(-1).expand(len(times))


class Callbacks:
    """Answers a kernel's requests, through the arrays in `arguments`."""

    def __init__(self, plan: Plan, order: Callable[..., Any] | None, called: bool) -> None:
        self._plan, self._order = plan, order
        self._panel = plan.panel.numpy()
        self.arguments: dict[str, Any] = {"called": called}
        self.saw_gradient = False  # whether a value of f has needed one
        if called:
            shape = (2, plan.stages, *plan.problem.y0.shape)
            self.points, self._values = plan.panel.new_empty(shape).unbind()
            self.arguments |= {"points": self.points, "values": self._values}
        self._nodes = node_table(plan.stages)[: plan.stages].tolist()
        self._leaves: list[torch.Tensor] = []
        self._results: list[torch.Tensor] = []
        self.seeds = torch.empty(0)  # the gradient of every value of f

    def prepare_nudged(self, share: float, samples: torch.Tensor | None) -> None:
        self._nudging, self._nudged_samples = Nudging(share), samples

    def __call__(self, request: int, index: int) -> None:
        if request == Request.ORDERS:
            self._write_orders()
        elif request in (Request.PULL, Request.PULL_FINALLY):
            self._pull(index, request == Request.PULL_FINALLY)
        else:
            self._evaluate(request == Request.EVALUATE_NUDGED)

    def _write_orders(self) -> None:
        assert self._order
        plan, stages = self._plan, self._plan.stages
        orders = orders_at(self._order, plan.panel[TIMES : TIMES + stages], plan.problem.y0)
        for node, order in enumerate(orders.tolist()):
            if not 0 < order <= 1:
                time = self._panel[TIMES + node]
                raise ValueError(f"alpha(t) must lie in (0, 1], but is {order} at t = {time:.6g}")
            self._panel[ORDERS + node] = order

    def arguments_at(
        self, panel: np.ndarray, node: int, y: torch.Tensor, samples: torch.Tensor | None
    ) -> list[torch.Tensor]:
        u = None
        if samples is not None:
            t, knots = panel[START] + panel[LENGTH] * self._nodes[node], self._plan.knots
            k = int(np.searchsorted(knots[1:-1], t, side="right"))
            share = min((t - knots[k]) / (knots[k + 1] - knots[k]), 1.0)
            u = torch.lerp(samples[:, k], samples[:, k + 1], float(share))
        return self._plan.problem.arguments(float(panel[TIMES + node]), y.clone(), u)

    def _evaluate(self, nudged: bool) -> None:
        problem, values = self._plan.problem, []
        samples = self._nudged_samples if nudged else self._plan.samples
        # Hooks and autograd inside f may count on a y that needs a gradient, as y0 does.
        points = self.points.to(problem.y0).detach().requires_grad_(problem.y0.requires_grad)
        for node, y in enumerate(points.unbind()):
            arguments = self.arguments_at(self._panel, node, y, samples)
            if nudged:
                self._nudging.own = {id(x): x for x in arguments}
                with self._nudging:
                    value = problem.f(*arguments)
            else:
                value = problem.f(*arguments)
            values.append(problem.checked(value))
        stacked = torch.stack(values)
        self.saw_gradient |= stacked.requires_grad
        self._values.copy_(stacked.detach())

    def evaluate_with_graph(self, panels: torch.Tensor, states: torch.Tensor) -> torch.Tensor:
        """f at every node of a finished solve. Autograd takes it from there to f's tensors."""
        plan, problem = self._plan, self._plan.problem
        points = states.to(problem.y0).view(-1, *problem.y0.shape).unbind()
        self._leaves = [point.detach().requires_grad_() for point in points]
        rows = panels.numpy()
        for count, leaf in enumerate(self._leaves):
            index, node = divmod(count, plan.stages)
            arguments = self.arguments_at(rows[index], node, leaf, plan.samples)
            self._results.append(problem.checked(problem.f(*arguments)))
        return torch.stack(self._results).cpu()

    def _pull(self, index: int, final: bool) -> None:
        stages = self._plan.stages
        span = slice(index * stages, (index + 1) * stages)
        if final:
            self.seeds[span] = self.points
            return
        seeds = self.points.to(self._plan.problem.y0).unbind()
        self._values.copy_(torch.stack(pull_back(self._results[span], self._leaves[span], seeds)))


def pull_back(
    results: Sequence[torch.Tensor], sources: Sequence[torch.Tensor], seeds: Sequence[torch.Tensor]
) -> tuple[torch.Tensor, ...]:
    """torch.autograd.grad, with zeros for whatever is not connected."""
    pairs = [pair for pair in zip(results, seeds, strict=True) if pair[0].requires_grad]
    if not pairs:
        return tuple(map(torch.zeros_like, sources))
    outputs, gradients = zip(*pairs, strict=True)
    # Given seeds, autograd imports SymPy, which takes longer than most solves.
    with torch.enable_grad():
        total = (torch.stack(outputs) * torch.stack(gradients)).sum()
    return torch.autograd.grad(total, sources, retain_graph=True, materialize_grads=True)
