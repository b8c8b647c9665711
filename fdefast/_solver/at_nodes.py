"""Evaluates a compiled f, a called f or a variable order at the nodes, for second derivatives."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._kernels.cotangents import Gradients
from .._kernels.second_order import partial_gradients
from .._kernels.torch_graph import TorchGraph
from .autograd_graphs import Call, Graphs, differentiated, traced
from .called import CalledSide
from .compiled import CompiledSide
from .errors import changed_function_error
from .find_kinks import CalledKinks, GraphKinks, show_kinks
from .kinks import Kinks
from .node_values import NodeValues
from .piecewise import inputs_at
from .plan import Control, Plan
from .right_side import Mesh, Solution
from .variable_order import VariableOrder


class Nodes(NamedTuple):
    """Those of a solution, or of its check."""

    plan: Plan
    solution: Solution
    of_check: bool

    @property
    def stages(self) -> int:
        return self.plan.check_stages if self.of_check else self.plan.stages

    @property
    def mesh(self) -> Mesh:
        return self.solution.mesh

    @property
    def moves_kinks(self) -> bool:
        """Fixed steps have the derivatives of their scheme, in which kinks stay still."""
        return isinstance(self.plan.how, Control)

    def array(self, name: str) -> Tensor | None:
        return self.solution.arrays.get("check_" * self.of_check + name)

    def times(self) -> tuple[np.ndarray, np.ndarray]:
        return self.plan.node_times(self.mesh.panels, self.stages)


def compiled_at(nodes: Nodes, side: CompiledSide) -> NodeValues:
    """All nodes in one batch. The function's tensors are the samples of u, then the program's."""
    plan, mesh, executable, tape = nodes.plan, nodes.mesh, side.executable, nodes.array("tape")
    graph, batch = executable.graph, len(plan.problem.y0)
    size = executable.forward.layout.tile if batch > 1 else 1
    assert tape is not None
    states = tape.view(-1, size, graph.state.width).clone()
    firsts = size * np.arange(len(mesh.starts) - 1).repeat(np.diff(mesh.starts) * nodes.stages)
    # The last tile's spare rows repeat a real one, since f may not be finite at zero.
    rows = torch.from_numpy(np.minimum(firsts[:, None] + np.arange(size), batch - 1))
    last, used = mesh.starts[-2] * nodes.stages, (batch - 1) % size + 1
    states[last:, used:] = states[last:, used - 1 : used]

    numbers = side.pool[: graph.pool_size].clone().requires_grad_(any(executable.learnt))
    offsets, times = (x.ravel() for x in nodes.times())
    tensors, inputs = [numbers], None
    if side.inputs is not None and plan.samples is not None:
        samples = side.inputs.detach().requires_grad_(plan.samples.requires_grad)
        tensors.insert(0, samples)
        inputs = inputs_at(samples, plan.knots, offsets[:, None], rows.numpy())
    kinks = GraphKinks(graph, mesh) if nodes.moves_kinks else None
    function = TorchGraph(graph, numbers, executable.learnt_mask.numpy(), rows)
    time = torch.from_numpy(times).to(states).view(-1, 1, 1)
    value = function(time, states.requires_grad_(), inputs, kinks.amend if kinks else None)

    def differentiate(
        total: Tensor | float, leaves: Sequence[Tensor], create_graph: bool
    ) -> tuple[Gradients, Gradients]:
        found = partial_gradients(total, [*leaves, *tensors], create_graph)
        of_samples, of_numbers = found[-2] if inputs is not None else None, found[-1]
        pieces = [None] * len(executable.sizes)
        return found[: len(leaves)], [
            of_samples,
            *(pieces if of_numbers is None else executable.split(of_numbers)),
        ]

    found = Kinks(kinks.kinks, mesh, nodes.stages) if kinks else None
    return NodeValues([value], [states], 1, differentiate, found)


def called_at(nodes: Nodes, side: CalledSide) -> NodeValues:
    """The graphs of the solve's own calls serve, unless f has kinks that move."""
    graphs, tape = nodes.solution.graphs, nodes.array("tape")
    assert graphs and tape is not None
    calls, kinks = graphs.sides[nodes.of_check], None
    if nodes.moves_kinks and (
        side.traits.has_kinks or (side.traits.reads_time and show_kinks(calls))
    ):
        watch = CalledKinks("f", side.has_gates)
        with side.as_in_forward_pass():
            calls = side.calls_at(*nodes.times(), tape, watch)
        kinks = _kinks_of(nodes, graphs, calls, watch, "f")
    states = [call.leaf for call in calls if call.leaf is not None]
    return _of_calls(calls, states, nodes.stages, graphs, kinks)


def order_at(nodes: Nodes, order: VariableOrder) -> NodeValues:
    graphs = nodes.solution.order_graphs
    assert graphs
    calls, kinks = graphs.sides[nodes.of_check], None
    if nodes.moves_kinks:
        watch = CalledKinks("alpha", False)
        again = functools.partial(order.at, nodes.times()[1])
        calls = [traced(lambda: watch.call(again, []), None, True)]
        kinks = _kinks_of(nodes, graphs, calls, watch, "alpha")
    return _of_calls(calls, [], 1, graphs, kinks)


def _kinks_of(
    nodes: Nodes, graphs: Graphs, calls: list[Call], watch: CalledKinks, name: str
) -> Kinks:
    """Raises unless the new calls repeat those of the solve."""
    before, after = (
        torch.stack([call.value.detach() for call in own])
        for own in (graphs.sides[nodes.of_check], calls)
    )
    differs = (after - before).abs().max() > 100 * nodes.plan.eps * before.abs().max()
    if differs or not graphs.are_repeated_by(calls, nodes.of_check):
        raise changed_function_error(name, nodes.plan.t0)
    return Kinks(watch.kinks(calls, nodes.mesh, nodes.stages), nodes.mesh, nodes.stages)


def _of_calls(
    calls: list[Call], states: list[Tensor], group: int, graphs: Graphs, kinks: Kinks | None
) -> NodeValues:
    differentiate = functools.partial(differentiated, graphs.edges)
    return NodeValues([call.value for call in calls], states, group, differentiate, kinks)
