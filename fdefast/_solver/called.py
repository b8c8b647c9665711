"""An f that the collocation kernels reach by calling back into Python."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import numpy as np
import torch

from .. import _switches
from .._kernels.collocation import MOST_STAGES, Arrays, Panel, Points, Request, lagrange, nodes
from .autograd_graphs import Call, Graphs, largest_entries, products, traced
from .errors import HalfOverflowError, SolverError, changed_function_error, moving_jump_error
from .gates import Gating
from .late_binding import frozen
from .not_finite import may_overflow
from .piecewise import inputs_at
from .plan import Control, Plan, or_wider
from .problem import Times
from .right_side import Block, Solution
from .writes import undoing_writes

# The most of its step that an output stands for. What the nodes miss is narrower than their gaps.
_WIDEST_PROBE = 0.1


class Observer(Protocol):
    def call(self, f: Callable[..., Any], arguments: list[torch.Tensor]) -> Any: ...


class Caller:
    """Evaluates f where a kernel asks, through the arrays in `arguments`."""

    def __init__(self, plan: Plan) -> None:
        self.plan, self.f = plan, plan.problem.f
        points = torch.zeros(Points.NUMBERS, dtype=torch.float64, device="cpu")
        self.points = points.numpy()
        self.given, self.values = points.new_empty(2, plan.stages, *plan.problem.y0.shape).unbind()
        self.arguments: dict[str, Any] = {"called": True, "points": points}
        self.arguments |= {"given": self.given, "values": self.values}
        self.saw_gradient = False  # whether a value of f has needed one

    def arguments_at(self, offset: float, time: float, y: torch.Tensor) -> list[torch.Tensor]:
        u, samples, knots = None, self.plan.samples, self.plan.knots
        if samples is not None and len(knots) > 1:
            u = inputs_at(samples, knots, np.array(offset), np.arange(len(knots)))
        elif samples is not None:  # the same, in a tenth of the time
            k = int(np.searchsorted(knots[0, 1:-1], offset, side="right"))
            share = min((offset - knots[0, k]) / (knots[0, k + 1] - knots[0, k]), 1.0)
            u = torch.lerp(samples[:, k], samples[:, k + 1], float(share))
        return self.plan.problem.arguments(float(time), y.clone(), u)

    def value(
        self,
        offset: float,
        time: float,
        y: torch.Tensor,
        watch: Observer | None = None,
    ) -> torch.Tensor:
        arguments = self.arguments_at(offset, time, y)
        return self.plan.problem.checked(
            watch.call(self.f, arguments) if watch else self.f(*arguments)
        )

    def evaluate(self) -> None:
        y0, points = self.plan.problem.y0, self.points.tolist()
        count = int(points[Points.COUNT])
        # Hooks and autograd inside f may count on a y that needs a gradient, as y0 does.
        states = self.given[:count].to(y0).detach().requires_grad_(y0.requires_grad).unbind()
        offsets, times = points[Points.OFFSETS :], points[Points.TIMES :]
        values = torch.stack(list(map(self.value, offsets, times, states)))
        self.saw_gradient |= values.requires_grad
        self.values[:count] = values.detach()


class CalledSide(Caller):
    """See RightSide. The adjoint works on the autograd graphs of f's calls at the nodes."""

    def __init__(self, plan: Plan, traits: _switches.Traits) -> None:
        super().__init__(plan)
        y0 = plan.problem.y0
        self.traits, self.dtype, self.eps, self.calls = traits, y0.dtype, plan.eps, 1  # the survey
        if traits.reads_time and not plan.resolves_time(torch.finfo(y0.dtype).eps):
            raise SolverError(
                f"f gets its times in {y0.dtype}, which cannot resolve a span of {plan.span:.6g} "
                f"that starts at {plan.t0:.17g}. Measure t from the start{or_wider(y0.dtype)}.",
                plan.t0,
            )
        weights = torch.zeros(3, MOST_STAGES, dtype=torch.float64, device="cpu")
        self._weights = weights.numpy()
        self.arguments |= plan.stops(y0.dtype) | {"weights": weights}
        self.arguments["probes_outputs"] = traits.reads_time or traits.has_narrow_features
        self.arguments["may_jump"] = traits.has_state_switches
        self._autocast = (
            y0.device.type,
            torch.get_autocast_dtype(y0.device.type),
            torch.is_autocast_enabled(y0.device.type),
        )
        # Only in an ordinary network is it sure that no root or logarithm follows a ReLU.
        self.has_gates = (
            traits.has_kinks and not traits.has_narrow_features and plan.check_stages > 0
        )
        self.probes_integrand = traits.reads_time or traits.has_narrow_features
        self.arguments["may_jump"] = traits.has_state_switches
        self._start = y0.detach().clone(memory_format=torch.contiguous_format)
        self._jump: float | None = None
        self._solution: Solution  # whose adjoint is under way

    def widened(self) -> "CalledSide":
        return self

    def answer(self, request: int, index: int) -> None:
        if request == Request.EVALUATE:
            return self.evaluate()
        graphs = self._solution.graphs
        assert graphs
        if request == Request.QUADRATURE_ERROR:
            return self._find_quadrature_error(graphs, index)
        panel, side = divmod(index, 2)
        stages = self.plan.check_stages if side else self.plan.stages
        own = slice(panel * stages, (panel + 1) * stages)
        if request == Request.FINAL_PRODUCT:
            graphs.seeds[side][own] = self.given[:stages]
        else:
            self.values[:stages] = torch.stack(
                products(graphs.sides[side][own], self.given[:stages])[0]
            )
            self._refuse_overflow(self.values[:stages])

    def _refuse_overflow(self, gradients: torch.Tensor | np.ndarray) -> None:
        if may_overflow(self.plan) and not np.isfinite(np.asarray(gradients)).all():
            raise HalfOverflowError("a derivative of f is not finite in float16", self.plan.t0)

    def calls_at(
        self,
        offsets: Times,
        times: Times,
        states: torch.Tensor,
        watch: Observer | None = None,
        fronts: _switches.FrontWatch | None = None,
    ) -> list[Call]:
        y0, calls = self.plan.problem.y0, []
        for offset, time, state in zip(
            offsets.flat, times.flat, states.to(y0).view(-1, *y0.shape), strict=True
        ):
            leaf = state.detach().requires_grad_()
            value = functools.partial(self.value, offset, time, leaf, watch)
            with fronts.call() if fronts else contextlib.nullcontext():
                calls.append(traced(value, leaf, self.plan.check_stages > 0))
        self.calls += len(calls)
        return calls

    def prepare_adjoint(self, solution: Solution, first: Solution | None) -> None:
        plan, panels, tapes = self.plan, solution.mesh.panels, solution.arrays
        offsets, times = plan.node_times(panels, plan.stages)
        watch = _switches.Watch() if self.traits.has_state_switches and plan.check_stages else None
        gating = Gating() if self.has_gates else None
        fronts = _switches.FrontWatch() if self.traits.has_fronts and plan.check_stages else None
        if fronts:  # one may lie before the first node
            self.calls_at(np.zeros(1), np.full(1, plan.t0), self._start, None, fronts)
        sides = [self.calls_at(offsets, times, tapes["tape"], watch or gating, fronts)]
        if fronts:
            gaps = fronts.skipped(np.append(plan.t0, times), self.eps)
            solution.unresolved = np.logical_or.reduce(gaps.reshape(times.shape), axis=1)
        if gating:
            gating.set_gates(plan.stages)
        if watch and not first:
            self._jump = _switches.first_called_jump(
                watch,
                lambda time, y: self.arguments_at(time - plan.t0, time, y),
                times.ravel(),
                tapes["tape"].to(plan.problem.y0).view(-1, *plan.problem.y0.shape),
                self.eps,
            )
        further = []
        if plan.check_stages:
            sides += [
                self.calls_at(
                    *plan.node_times(panels, plan.check_stages), tapes["check_tape"], gating
                )
            ]
            if gating:
                gating.set_gates(plan.check_stages)
            if self.traits.reads_time:
                further = self._calls_at_outputs(solution)
        solution.graphs = Graphs(sides, further, first.graphs if first else None)
        if solution.graphs.has_new_edges:
            raise changed_function_error("f", plan.t0)
        if not first and isinstance(plan.how, Control):
            self.f = frozen(self.f)
            self._witness = offsets[-1, -1], times[-1, -1], sides[0][-1]

    def _outputs(self, panels: Times) -> tuple[Times, np.ndarray, Times]:
        """The offsets of the outputs, the panel of each, and its place in that."""
        offsets = np.unique(self.plan.problem.times - self.plan.t0)[1:]
        owners = np.searchsorted(panels[:, Panel.END], offsets)
        start, end = panels[owners, Panel.START], panels[owners, Panel.END]
        return offsets, owners, (offsets - start) / (end - start)

    def _calls_at_outputs(self, solution: Solution) -> list[Call]:
        """A narrow pulse of height zero shows only in the gradient, and only at the outputs."""
        plan, panels, y0 = self.plan, solution.mesh.panels, self.plan.problem.y0
        offsets, owners, places = self._outputs(panels)
        at_nodes = solution.arrays["tape"].view(-1, y0.numel())
        known = torch.cat([y0.detach().reshape(1, -1).cpu(), at_nodes]).double()
        weights = torch.from_numpy(lagrange(np.append(0, nodes(plan.stages)), places))
        firsts = (owners * plan.stages).tolist()
        states = [w @ known[k : k + len(w)] for w, k in zip(weights, firsts, strict=True)]
        limits = panels[owners, Panel.EARLIEST : Panel.LATEST + 1].T
        return self.calls_at(*plan.within(offsets, *limits), torch.stack(states))

    @contextlib.contextmanager
    def as_in_forward_pass(self) -> Iterator[None]:
        """For calls of f during the backward pass. Raises if f has changed since."""
        offset, time, call = self._witness
        with torch.enable_grad(), torch.autocast(*self._autocast), undoing_writes() as writes:
            assert call.leaf is not None
            with writes:
                again, noise = self.value(offset, time, call.leaf), 100 * self.eps
            if (again - call.value).abs().max() > noise * call.value.abs().max():
                raise changed_function_error("f", self.plan.t0)
            yield

    def sources(self, solution: Solution) -> list[torch.Tensor | None]:
        return []

    def refuse_moving_jumps(self, solution: Solution) -> None:
        if self._jump is not None:
            raise moving_jump_error(self._jump, "y or with a tensor that needs a gradient")

    def unresolved(self, solution: Solution) -> np.ndarray | None:
        return solution.unresolved

    def adjoint_arguments(self, solution: Solution, finds_errors: bool) -> dict[str, Any]:
        graphs, y0, panels = solution.graphs, self.plan.problem.y0, solution.mesh.panels
        assert graphs
        graphs.seeds = [
            torch.empty(len(x), *y0.shape, dtype=y0.dtype, device="cpu") for x in graphs.sides
        ]
        self._solution, self._errors = solution, np.zeros((len(panels), len(graphs.edges)))
        if graphs.further:
            self._probes = self._outputs(panels)
        return {"tensors": 0, "jump_count": 0, "gate_count": self.has_gates}

    def _find_quadrature_error(self, graphs: Graphs, panel: int) -> None:
        plan, first = self.plan, panel * self.plan.stages
        calls = graphs.sides[0][first : first + plan.stages]
        calls += graphs.sides[1][panel * plan.check_stages : (panel + 1) * plan.check_stages]
        own, of_check, of_start = self._weights
        weights = np.concatenate([own[: plan.stages], of_check[: plan.check_stages]])
        if of_start[0]:
            calls, weights = [*calls, graphs.sides[0][first - 1]], np.append(weights, of_start[0])
        if graphs.further:  # add the defect at the outputs
            _, owners, places = self._probes
            inside = np.arange(*np.searchsorted(owners, [panel, panel + 1]))
            inside = inside[
                [bool(graphs.further[k].value.isfinite().all()) for k in inside.tolist()]
            ]
            shares = np.full(len(inside), min(_WIDEST_PROBE, 1 / max(len(inside), 1)))
            weights[: plan.stages] -= shares @ lagrange(nodes(plan.stages), places[inside])
            calls, weights = (
                calls + [graphs.further[k] for k in inside.tolist()],
                np.append(weights, shares),
            )
        seeds = torch.from_numpy(np.multiply.outer(weights, self.given[0].numpy()))
        of_states, totals = products(calls, seeds, graphs.edges)
        self.values[0] = torch.stack(of_states).sum(0)
        self._errors[panel] = largest_entries(graphs.edges, totals)

    def blocks(self, solution: Solution, made: Arrays, shared: Times) -> list[Block]:
        del self._solution
        assert solution.graphs
        flow, values, starts = solution.graphs.gradients()
        self._refuse_overflow(values)
        return [Block(values, starts, self._errors, flow)]

    def source_gradients(self, blocks: list[Block]) -> list[torch.Tensor | None]:
        return []
