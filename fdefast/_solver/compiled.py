"""A recorded f as the collocation kernels run it, with its switches in time."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from .. import _switches
from .._arguments import cast
from .._kernels.collocation import Arrays
from .._kernels.compiled_loop import Recorded
from .._kernels.program import Wanted
from . import stops, tuning
from .errors import moving_jump_error
from .plan import Control, Plan
from .problem import Times
from .right_side import Block, Solution

_SPARE = 16  # the machine adds zeros to up to a pack of numbers after the pool's gradient


def needs_gradient(tensor: torch.Tensor | None) -> bool:
    return tensor is not None and tensor.requires_grad and torch.is_grad_enabled()


def _have_own_stops(plan: Plan) -> bool:
    """Whether the rows' inputs bend or jump at such different times that tiles do not pay."""
    times = plan.problem.times
    ends_steps = isinstance(plan.how, Control) or plan.ramps is not None
    return ends_steps and len(np.unique(times)) > tuning.MOST_SHARED_SCHEDULES * times.shape[1]


class CompiledSide:
    """See RightSide. It holds copies of f's numbers, so later changes to them do no harm."""

    saw_gradient, calls = False, 0

    def __init__(
        self, plan: Plan, recorded: Recorded, differentiates: bool, dtype: torch.dtype
    ) -> None:
        self._plan, self._recorded, self._differentiates = plan, recorded, differentiates
        self._graph = recorded.program.graph
        self.traits = traits = _switches.traits(self._graph)
        is_adaptive = isinstance(plan.how, Control)
        finds_switches = traits.has_time_switches and is_adaptive
        # A pulse may be narrower than the rounding of a float32 time.
        if finds_switches or (traits.reads_time and not plan.resolves_time(plan.eps)):
            dtype = torch.float64
        self.dtype, self.eps = dtype, torch.finfo(dtype).eps
        self.probes_integrand = (
            traits.reads_time
            or traits.has_narrow_features
            or (traits.has_kinks and not recorded.program.size.multiplications)
        )
        self._samples = None if plan.samples is None else plan.samples.cpu()
        self._tensors = [x.cpu() for x in (recorded.originals if is_adaptive else recorded.tensors)]
        learnt = tuple(map(needs_gradient, self._tensors))
        wanted = (
            Wanted(False, needs_gradient(self._samples), learnt, is_adaptive)
            if differentiates
            else None
        )
        like = torch.empty(0, dtype=dtype, device="cpu")
        alone = len(plan.knots) > 1 and _have_own_stops(plan)
        self.executable = recorded.program.executable(like, wanted, alone=alone)
        self.pool = self._numbers(like)
        self.inputs = None
        if self._samples is not None:
            self.inputs = self._samples.detach().to(dtype, copy=True).contiguous()
        self._forward = self.executable.forward
        if len(plan.problem.y0) == 1:
            self._forward = recorded.program.across_points(like, plan.stages) or self._forward
        self._moving = np.zeros(0, np.int64)  # among the switches, in the order of their offsets
        self.jumps = np.zeros(0)
        self.arguments: dict[str, Any] = {
            "called": False,
            "probes_outputs": traits.reads_time or traits.has_narrow_features,
            "may_jump": traits.has_state_switches,
            "inputs": self.inputs,
            **self._forward.arguments(self.pool),
            **plan.stops(dtype, *([self._switch_stops()] if finds_switches else [])),
        }

    @torch.no_grad()
    def _numbers(self, like: torch.Tensor) -> torch.Tensor:
        pool = self.executable.pool(tuple(self._tensors), self._recorded.numbers, like)
        own = self._plan.problem.y0.dtype
        if own is not like.dtype and self.traits.has_kinks:
            # `y > 0.1` must still be false at the float32 nearest to 0.1. Times keep their digits.
            exact, pool = pool, pool.to(own).double()
            pool[self.traits.time_places] = exact[self.traits.time_places]
        return pool

    def _switch_stops(self) -> Times:
        plan, graph = self._plan, self._graph
        batch, end = len(plan.problem.y0), plan.t0 + plan.span
        self._switches = found = _switches.find_switches(
            graph, batch, self.pool, plan.t0, end, plan.knots, self.inputs
        )
        moving = np.zeros_like(found.jumps)
        if self._differentiates:
            learnt = self.executable.learnt_mask
            moving = _switches.moving(graph, found, learnt, needs_gradient(self._samples))
        rows = stops.at_switches(plan.problem, found, moving)
        rows = stops.onto_ramps(rows, plan.ramps) if plan.ramps else rows
        self._moving = np.flatnonzero(moving)
        self._moving = self._moving[np.argsort(rows[self._moving, 0], kind="stable")]
        self.jumps = rows[self._moving, 0]
        return rows

    def answer(self, request: int, index: int) -> None:
        raise AssertionError("a compiled f is never called")

    def widened(self) -> "CompiledSide":
        if self.dtype is torch.float64:
            return self
        return CompiledSide(self._plan, self._recorded, self._differentiates, torch.float64)

    def prepare_adjoint(self, solution: Solution, first: Solution | None) -> None:
        """The tapes are all that it needs."""

    def sources(self, solution: Solution) -> list[torch.Tensor | None]:
        return [self._samples, *self._tensors]

    def _tiles(self, solution: Solution) -> Iterator[tuple[range, Times, torch.Tensor]]:
        """The rows of each, the times of its nodes, and the states there."""
        plan, mesh, y0 = self._plan, solution.mesh, self._plan.problem.y0
        size, stages = self.executable.forward.layout.tile if len(y0) > 1 else 1, plan.stages
        tape = solution.arrays["tape"].view(-1, size, y0[0].numel())
        times = plan.node_times(mesh.panels, stages)[1].ravel()
        for tile, (first, end) in enumerate(zip(mesh.starts, mesh.starts[1:], strict=False)):
            rows, own = (
                range(tile * size, min((tile + 1) * size, len(y0))),
                slice(first * stages, end * stages),
            )
            yield rows, times[own], tape[own, : len(rows)]

    def unresolved(self, solution: Solution) -> np.ndarray | None:
        if not self.traits.has_fronts:
            return None
        plan, found = self._plan, []
        y0 = plan.problem.y0.detach().cpu().reshape(1, len(plan.problem.y0), -1)
        for rows, times, states in self._tiles(solution):
            gaps = _switches.skipped_fronts(
                *(self._graph, self.pool, rows, np.append(plan.t0, times)),
                torch.cat([y0[:, rows.start : rows.stop], states]),
                *(plan.knots, self.inputs, self.eps, plan.t0),
            )
            found.append(gaps.reshape(-1, plan.stages).any(1))
        return np.concatenate(found)

    def refuse_moving_jumps(self, solution: Solution) -> None:
        if not self.traits.has_state_switches:
            return
        plan = self._plan
        for rows, times, states in self._tiles(solution):
            time = _switches.first_state_jump(
                *(self._graph, self.pool, rows, times, states),
                *(plan.knots, self.inputs, self.eps, plan.t0),
            )
            if time is not None:
                raise moving_jump_error(time, "y")

    def adjoint_arguments(self, solution: Solution, finds_errors: bool) -> dict[str, Any]:
        own = self.executable.forward  # it saves what the reverse needs
        return {
            **({} if own is self._forward else own.arguments(self.pool)),
            **self.executable.reverse_arguments(self.pool),
            "spare": _SPARE,
            "tensors": len(self._tensors),
            "jumps": torch.from_numpy(self.jumps),
            "jump_count": len(self.jumps),
        }

    def tangent_arguments(self) -> dict[str, Any]:
        """They replace those of the adjoint, for products with the Jacobian itself."""
        tangent, shared = self.executable.tangent, self._graph.pool_size + len(self._graph.literals)
        further = self.pool.new_tensor(tangent.literals[len(self._graph.literals) :])
        pool = torch.cat([self.pool[:shared], further])
        return tangent.forward.arguments(pool) | tangent.reverse_arguments(pool)

    def blocks(self, solution: Solution, made: Arrays, shared: Times) -> list[Block]:
        executable, count = self.executable, len(self._tensors)
        of_pool, of_samples = shared[:, : len(self.pool)], shared[:, len(self.pool) + _SPARE :]
        if len(self.jumps):
            self._add_switch_gradients(made["at_jumps"], of_pool, of_samples)
        errors = made["errors"].numpy().reshape(-1, count + 2) if "errors" in made else None
        learnt, offsets = executable.learnt_indices, executable.offsets
        blocks = []
        if len(learnt):
            # Places that are not learnt hold zeros, so they may count towards the tensor before.
            values = of_pool[:, : offsets[-1]]
            blocks += [
                Block(values, offsets[learnt], None if errors is None else errors[:, learnt])
            ]
        if of_samples.size:
            own = None if errors is None else errors[:, count : count + 1]
            blocks += [Block(of_samples, np.zeros(1, np.int64), own)]
        return blocks

    def _add_switch_gradients(
        self, at_jumps: torch.Tensor, of_pool: Times, of_samples: Times
    ) -> None:
        shape = (len(of_pool), len(self.jumps), 2, len(self._plan.problem.y0), -1)
        learnt = self.executable.learnt_mask.numpy()[: self._graph.pool_size]
        for row, found in enumerate(at_jumps.view(shape)):
            states, impulses = found.unbind(1)
            pool, samples = _switches.switch_gradients(
                *(self._graph, self._switches, self._moving, self.pool, self._plan.knots),
                *(self.inputs, states, impulses),
            )
            of_pool[row, : len(learnt)] += np.where(learnt, pool.numpy()[: len(learnt)], 0)
            if samples is not None and of_samples.size:
                of_samples[row] += samples.numpy().ravel()

    def source_gradients(self, blocks: list[Block]) -> list[torch.Tensor | None]:
        dtype, executable = self._plan.problem.y0.dtype, self.executable
        own = [torch.from_numpy(block.values[0]) for block in blocks]
        of_samples = None
        if self.inputs is not None and len(own) > any(executable.learnt):
            of_samples = own[-1].view(self.inputs.shape)
        if not any(executable.learnt):
            return [of_samples, *[None] * len(self._tensors)]
        return [of_samples, *executable.split(cast(own[0], dtype))]
