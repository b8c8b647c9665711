"""The implicit methods: "adaptive", "trapezoid" and "l1". All are collocation on panels.

"adaptive" uses 5, 8 or 12 Radau nodes, by the tolerance, and chooses panels that resolve both the
solution and its gradients. "trapezoid" is the product trapezoid rule, O(h^2) on smooth solutions.
"l1" differentiates a piecewise linear solution, O(h^(2 - alpha)). Each costs a few evaluations of f
per node, is stable on stiff problems, and takes time and memory linear in the steps.

The steps are taken on the CPU. An f that is called stays on its own device.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .._arguments import can_read
from .._kernels.collocation import PANEL_NUMBERS, TIMES, Arrays, attach, run
from .._kernels.compiled_loop import Recorded
from .._kernels.native import empty
from .._kernels.ops import is_transformed
from .._kernels.program import Executable, Wanted
from .._kernels.scheme import Steps
from .._recording import Recorder
from .callbacks import Callbacks, orders_at
from .errors import SolverError
from .fixed_step import Progress, progress_bar
from .nudging import nudge
from .path import note_path
from .plan import Control, Plan
from .problem import Problem

Order = Callable[..., Any] | None
WITHOUT_TAPE = 1 << 60  # so many evaluations that a reverse program works out f's values again


def states_by_collocation(
    problem: Problem, order: Order, how: Control | Steps, native: bool | None, progress: bool
) -> torch.Tensor:
    """The solution at the problem's times. With `order`, that replaces the problem's alpha."""
    if is_transformed() or not can_read(problem.y0):
        raise NotImplementedError(
            "the adaptive and implicit methods do not work under torch.func, forward-mode autograd "
            "or the capture of a CUDA graph. Pass h, which selects 'pece'."
        )
    alpha = problem.alpha.cpu().double()
    highest = 1.0 if problem.dy0 is None else alpha.max().item()
    if highest > 1 and isinstance(how, Steps) and how.stages == 1:
        raise ValueError(f"method 'l1' takes orders up to 1, not {highest:.9g}: use 'trapezoid'")
    plan = Plan(problem, how, order is not None, highest)
    recorded, first_value = _way_to_f(plan, native)
    note_path(recorded if isinstance(recorded, str) else None, native)
    solver = _Solver(plan, alpha, order, None if isinstance(recorded, str) else recorded)
    with progress_bar(100, "%") if progress else contextlib.nullcontext() as report:
        return solver.solve(first_value.requires_grad, report).to(problem.y0.device)


def record(
    plan: Plan, f: Callable[..., object], y: torch.Tensor
) -> tuple[Recorded | str, torch.Tensor]:
    """f as a program, or why it must be called; and a value of f."""
    problem, recorder = plan.problem, Recorder()
    for index in (0, 1):
        arguments = _arguments(plan, index, y * (1 + index / 1024))
        value = problem.checked(recorder.call(f, arguments))
        if index == 0 and not recorder.needs_second_call():
            break
    return recorder.recorded(y), value


def _arguments(plan: Plan, index: int, y: torch.Tensor) -> list[torch.Tensor]:
    """Of f, at the output time of that index."""
    u = None if plan.samples is None else plan.samples[:, index]
    return plan.problem.arguments(float(plan.problem.times[0, index]), y, u)


def _first_value(plan: Plan, y: torch.Tensor) -> torch.Tensor:
    return plan.problem.checked(plan.problem.f(*_arguments(plan, 0, y)))


def _way_to_f(plan: Plan, native: bool | None) -> tuple[Recorded | str, torch.Tensor]:
    """As `record`, but obeying `native`. The value shows whether f needs a gradient."""
    problem = plan.problem
    y0 = problem.y0
    if native is False:
        refusal = "native=False"
    elif torch.is_autocast_enabled(y0.device.type):
        refusal = "autocast is on"
    else:
        recorded, value = record(plan, problem.f, y0)
        if isinstance(recorded, str):
            refusal = recorded
        elif not native and recorded.program.loses_to_torch(
            torch.empty(0, dtype=y0.dtype, device="cpu")
        ):
            refusal = "it is so large that torch's own kernels are faster"
        else:
            return recorded, value
    return refusal, _value_unless_random(plan)


def _value_unless_random(plan: Plan) -> torch.Tensor:
    """f's first value, unless it draws random numbers, on which no iteration converges."""
    device = plan.problem.y0.device

    def states() -> list[torch.Tensor]:
        on_gpu = [torch.cuda.get_rng_state(device)] if device.type == "cuda" else []
        return [torch.get_rng_state(), *on_gpu]

    before, value = states(), _first_value(plan, plan.problem.y0.clone())
    if not all(map(torch.equal, before, states())):
        raise SolverError(
            "f draws random numbers (dropout, say), so no implicit or adaptive method can "
            "converge on it. Pass h for fixed explicit steps, or put the model in eval mode.",
            plan.t0,
        )
    return value


def _computes_in_float32(plan: Plan) -> bool:
    """Whether f's value at an irregular state has no digits beyond those of float32."""
    y0 = plan.problem.y0
    value = _first_value(plan, y0 + nudge(y0, 1e-3)).detach()
    return bool(value.any()) and torch.equal(value, value.float().double())


def _needs_gradient(tensor: torch.Tensor | None) -> bool:
    return tensor is not None and tensor.requires_grad and torch.is_grad_enabled()


class _Solver:
    """One solve and its adjoint. All that it hands to the kernels is on the CPU."""

    def __init__(
        self, plan: Plan, alpha: torch.Tensor, order: Order, recorded: Recorded | None
    ) -> None:
        problem = plan.problem
        self.plan, self.alpha, self.order, self.recorded = plan, alpha, order, recorded
        self.y0 = problem.y0.cpu()
        self.dy0 = None if problem.dy0 is None else problem.dy0.cpu()
        self.callbacks = Callbacks(plan, order, called=recorded is None)
        orders = alpha.detach().expand(self.y0.shape).clone(memory_format=torch.contiguous_format)
        self.shared = plan.arguments | self.callbacks.arguments
        self.shared.update(alpha=orders, callback=self.callbacks)
        self.inputs: torch.Tensor | None = None
        self.tensors: tuple[torch.Tensor, ...] = ()
        if recorded:
            self.inputs = None if plan.samples is None else plan.samples.cpu().contiguous()
            self.tensors = tuple([tensor.cpu() for tensor in recorded.tensors])

    def solve(self, f_needs_gradient: bool, report: Progress) -> torch.Tensor:
        plan, y0 = self.plan, self.y0
        of_f = f_needs_gradient or any(map(_needs_gradient, (plan.samples, *self.tensors)))
        orders = self.alpha
        if self.order:
            orders = orders_at(self.order, torch.tensor([plan.t0] * 2), plan.problem.y0)
        of_order = _needs_gradient(orders)
        of_start = _needs_gradient(y0) or _needs_gradient(self.dy0)
        differentiates = of_f or of_order or of_start
        arguments: dict[str, Any] = {"nudge_share": 0.0, "minds_kinks": False}
        pool = None
        if self.recorded:
            learnt = tuple(map(_needs_gradient, self.tensors))
            wanted = Wanted(False, _needs_gradient(self.inputs), learnt) if differentiates else None
            self.executable: Executable = self.recorded.program.executable(y0, wanted, WITHOUT_TAPE)
            with torch.no_grad():
                pool = self.executable.pool(self.tensors, self.recorded.numbers, y0)
            arguments |= self.executable.forward.arguments(pool) | {"inputs": self.inputs}
        if differentiates and isinstance(plan.how, Control):
            arguments |= self._twin(pool)
        elif isinstance(plan.how, Control) and self.recorded and self._may_have_kinks():
            # No twin closes in on the kinks, and the error estimate is low where a panel holds one.
            floor = max(100 * plan.arguments["eps"], 1e-11)
            arguments["rtol"] = max(plan.rtol / 8, min(plan.rtol, floor))
        states = empty((len(y0), plan.problem.times.shape[1], *y0.shape[1:]), y0)
        made = run(
            "collocation_solve",
            y0,
            plan.explain,
            y0=y0,
            dy0=self.dy0,
            states=states,
            keeps_tape=differentiates,
            keeps_slopes=of_order,
            progress=report,
            **self.shared | arguments,
        )
        if differentiates:
            return self._attach(states, made, pool, of_order)
        if self.callbacks.saw_gradient and torch.is_grad_enabled():  # on a later branch of f
            return self.solve(True, report)
        return states

    def _twin(self, pool: torch.Tensor | None) -> dict[str, Any]:
        """The arguments for a nudged solve, whose difference the steps must resolve too."""
        plan = self.plan
        # Large enough for the difference to stand above rounding by the tolerance.
        eps = plan.arguments["eps"]
        if pool is None and eps < 1e-10 and _computes_in_float32(plan):
            eps = torch.finfo(torch.float32).eps
        share = min(max(500 * eps / (plan.rtol or 1), 1e-7), 3e-2)
        nudges = self.y0.new_zeros(2, *self.y0.shape, dtype=torch.float64)
        if _needs_gradient(self.y0):
            nudges[0] = nudge(self.y0, share)
        if self.dy0 is not None and _needs_gradient(self.dy0):
            nudges[1] = nudge(self.dy0, share) * (self.alpha.detach() > 1)
        samples = self.inputs if self.recorded else plan.samples
        if samples is not None and _needs_gradient(samples):
            samples = samples.detach() + nudge(samples, share)
        arguments = {"nudges": nudges, "nudge_share": share, "minds_kinks": self._may_have_kinks()}
        if pool is None:
            self.callbacks.prepare_nudged(share, samples)
            return arguments
        moved = pool.addcmul(nudge(pool, share), self.executable.learnt_mask)
        program = self.executable.forward.arguments(moved, second=True)
        return arguments | program | {"second_inputs": samples}

    def _may_have_kinks(self) -> bool:
        return not self.recorded or self.recorded.program.size.has_kinks

    def _attach(
        self, states: torch.Tensor, made: Arrays, pool: torch.Tensor | None, of_order: bool
    ) -> torch.Tensor:
        panels = made["panels"].view(-1, PANEL_NUMBERS)
        orders = self.alpha
        if self.order:
            times = panels[:, TIMES : TIMES + self.plan.stages].flatten()
            orders = orders_at(self.order, times, self.plan.problem.y0)
            if _needs_gradient(orders) and not of_order:
                raise ValueError("alpha(t) must use the tensors that need a gradient at every t")
        if self.recorded:
            sources = [self.inputs, *self.tensors]
        else:
            sources = [self.callbacks.evaluate_with_graph(panels, made["tape"])]
        slopes = made["order_slopes"] if of_order else None
        kept = [made["starts"], panels, made["tape"], slopes, pool, self.inputs]
        return attach(states, kept, self._retreat, [self.y0, self.dy0, orders, *sources])

    def _retreat(
        self, gradient: torch.Tensor, kept: Sequence[torch.Tensor]
    ) -> list[torch.Tensor | None]:
        starts, panels, tape, slopes, pool, samples = kept
        shape, arguments = self.y0.shape, {}
        if self.recorded:
            arguments = self.executable.backward.arguments(pool)
            arguments.update(inputs=samples, gradient_count=len(pool))
        else:
            self.callbacks.seeds = torch.empty_like(tape).view(-1, *shape)
        made = run(
            "collocation_adjoint",
            tape,
            self.plan.explain,
            starts=starts,
            panels=panels,
            panel_count=len(panels),
            tape=tape,
            order_slopes=slopes,
            states_gradient=gradient,
            **self.shared,
            **arguments,
        )
        start, slope, order = made["totals"].view(3, *shape).unbind()
        initial = [start, slope, made.get("orders_gradient", order)]
        if not self.recorded:
            return [*initial, self.callbacks.seeds]
        inputs = made.get("inputs_gradient")
        if inputs is not None:
            inputs = inputs.view(shape[0], len(self.plan.knots), -1)
        return [*initial, inputs, *self.executable.gradients(made, tape.dtype)]
