"""Cuts the graph of an f on a graph into the phases that csrc/graph/phase.h runs.

A phase is one pass over the rows of a domain. It forms sparse products of arrays that earlier
phases have completed, and then computes on each row by itself. The reverse works the forward values
out again, so a solve keeps nothing of an evaluation but its point.
"""

import enum
import functools
from collections import defaultdict
from typing import NamedTuple

import numpy as np
import torch

from . import derivatives, graph_rewrites, tiling
from .assembly import assemble_part
from .graph import ONE_ROW, Edges, Graph, Value
from .native import CPU, fixed, processor
from .program import Wanted, learnt_test

# The ops whose rows are in arrays from the start. The arrays of f's arguments go by these names.
_ARRAYS = ("state", "inputs", "seed", "rows")
# An array is known by such a name, by the place of one of f's tensors, or by a value and a domain.
Array = str | int | tuple[Value, int]


class PerRow(NamedTuple):
    """Of a tensor in f that has a row for each node, or each edge."""

    domain: int
    axis: int


class Transfer(enum.IntEnum):  # as in phase.h
    TIME, LOAD, PRODUCT, WEIGHTED, LARGEST, PICK, DOTS, SPREAD, TOTAL, TOP = range(10)
    STORE, ADD, SUM = range(10, 13)


class Port(NamedTuple):
    """How a value enters or leaves a phase."""

    transfer: Transfer
    value: Value
    array: Array | None = None  # for ADD, that of the tensor whose gradient this is
    edges: Edges | None = None  # from PRODUCT to TOP
    partner: Array | None = None  # that of their second operand
    constant: Value | None = None  # SUM: whose gradient this is


class Phase:
    def __init__(
        self,
        graph: Graph,
        domain: int,
        values: list[Value],
        ports: list[Port],
        gradients: set[Value],
        lanes: int,
    ) -> None:
        self.domain, self.ports = domain, ports
        filled = [port.value for port in ports if port.transfer < Transfer.STORE]
        constants = [x for x in values if x.op == "constant"]
        steps = [x for x in values if x.op != "constant" and x not in filled]
        chosen = tiling.for_phase(steps, max(x.width for x in values), lanes)
        self.tile, self.slots = chosen.tile, sum(x.width for x in values)
        self.multiplications = sum(x.width * x.matrix.columns for x in steps if x.matrix)
        by_rows = not any(x.op == "gather" or x.matrix for x in steps)
        kept = [port.value for port in ports]
        assembly, registers = assemble_part(graph, chosen, constants + filled, steps, kept)
        learnt = [port.constant for port in ports if port.constant]
        spread = np.tile if by_rows else np.repeat
        images = {
            x: spread(x.places[0], self.tile) for x in constants + learnt if x.places is not None
        }
        # In the pool: the places of the kernel's numbers, and of those in a constant's register.
        self.places = torch.from_numpy(
            np.concatenate([assembly.places, *(images[x] for x in constants)])
        )
        self.places_of = {x: torch.from_numpy(images[x]) for x in learnt}
        table = [
            (p.transfer, registers[p.value], p.value.width, p.value in gradients) for p in ports
        ]
        self.arguments = fixed(
            {
                "layout": assembly.layout,
                "code": torch.from_numpy(assembly.code).int(),
                "by_rows": int(by_rows),
                "port_count": len(ports),
                "ports": torch.tensor(table, dtype=torch.int32, device=CPU),
                "constant_count": len(self.places) - len(assembly.places),
            }
        )


class Schedule(NamedTuple):
    phases: list[Phase]
    literals: tuple[float, ...]
    arrays: set[Array | None]  # that its ports use


class PhasedProgram:
    """The counterpart of Program. It serves graphs of every size."""

    def __init__(
        self, graph: Graph, axis: int, sizes: list[int], per_row: list[PerRow | None]
    ) -> None:
        self.graph, self.axis, self.sizes, self.per_row = graph, axis, sizes, per_row
        self.offsets = np.cumsum([0, *sizes]).tolist()
        self.size = tiling.measure(graph)
        # By its place, the index of each tensor that has rows.
        self.tensor_at = {self.offsets[k]: k for k, own in enumerate(per_row) if own}
        self._schedules: dict[tuple[Wanted | None, int], Schedule] = {}

    def schedule(self, wanted: Wanted | None, dtype: torch.dtype) -> Schedule:
        """The phases of f or, with `wanted`, of its reverse."""
        lanes = processor(CPU).vector_bytes // dtype.itemsize
        if (wanted, lanes) not in self._schedules:
            self._schedules[wanted, lanes] = self._new_schedule(wanted, lanes)
        return self._schedules[wanted, lanes]

    def _new_schedule(self, wanted: Wanted | None, lanes: int) -> Schedule:
        graph = graph_rewrites.fused(self.graph)
        if wanted:
            graph_rewrites.scale_before_products(graph)
        graph = _one_domain_each(graph)
        outputs = [] if wanted else [Port(Transfer.STORE, graph.result, "value")]
        effects: list[Value] = []
        if wanted:
            is_learnt = learnt_test(self.sizes, wanted.tensors)
            reverse = derivatives.reverse(graph, is_learnt, wanted.inputs)
            effects = reverse.outer_products
            outputs.append(Port(Transfer.STORE, reverse.state, "state_gradient"))
            if reverse.inputs:
                outputs.append(Port(Transfer.STORE, reverse.inputs, "input_gradient"))
            outputs += [
                Port(Transfer.ADD, g, _place(x))
                if x.op == "rows"
                else Port(Transfer.SUM, g, constant=x)
                for x, g in reverse.constants.items()
            ]
        for x in graph.values:
            if x.op == "sloped":  # only the reverse had a use for its last operand
                x.op, x.operands = "detach", x.operands[:2]
        domains = {
            place: own.domain for place, k in self.tensor_at.items() if (own := self.per_row[k])
        }
        phases = _Cutter(graph, domains).phases(outputs, effects, lanes)
        ports = [port for phase in phases for port in phase.ports]
        arrays = {array for port in ports for array in (port.array, port.partner)}
        return Schedule(phases, tuple(graph.literals), arrays)


def _place(rows: Value) -> int:
    assert rows.places is not None
    return int(rows.places[0, 0])


def _domains_read(x: Value, domain: int) -> tuple[int, ...]:
    """That of each operand, where x is computed in `domain`."""
    if not x.edges:
        return (ONE_ROW if x.op == "spread" else domain,) * len(x.operands)
    rows, columns = x.edges.rows, x.edges.columns
    pairs = {"weighted": (columns, x.edges.entries), "dots": (rows, columns)}
    return pairs.get(x.op, (columns, rows))[: len(x.operands)]


def _transfer(x: Value, edges: Edges) -> Transfer:
    if x.op != "aggregate":
        return Transfer.TOP if edges.is_full else Transfer[x.op.upper()]
    if edges.is_full:
        return Transfer.TOTAL if edges.rows == ONE_ROW else Transfer.SPREAD
    return Transfer.PICK if edges.picks else Transfer.PRODUCT


def _one_domain_each(original: Graph) -> Graph:
    """A copy in which nodes and edges share no value, since their gradients could not be added."""
    values = original.needed_for([original.result])
    used_in: dict[Value, set[int]] = defaultdict(set, {original.result: {0}})
    for value in reversed(values):
        for domain in used_in[value]:
            for operand, source in zip(value.operands, _domains_read(value, domain), strict=True):
                used_in[operand].add(source)
    graph = Graph(original.pool_size, original.state.width, original.inputs.width)
    graph.literals = list(original.literals)
    copies = {(original.state, 0): graph.state, (original.inputs, 0): graph.inputs}
    for value in values:
        for domain in sorted(used_in[value]):
            if (value, domain) not in copies:
                pairs = zip(value.operands, _domains_read(value, domain), strict=True)
                operands = [copies[pair] for pair in pairs]
                copies[value, domain] = (
                    graph.aggregate(operands[0], Edges(domain, ONE_ROW, None, None))
                    if value.op == "spread"
                    else graph.add(value.reading(operands))
                )
    graph.result = copies[original.result, 0]
    return graph


class _Cutter:
    """A value's level is the number of passes that must end before it can be computed."""

    def __init__(self, graph: Graph, domains_of_tensors: dict[int, int]) -> None:
        self.graph = graph
        self.level: dict[Value, int] = {}
        self.domain: dict[Value, int | None] = {}  # None where any phase can compute it
        self.gradients: set[Value] = set()
        for x in graph.values:
            if x.edges:
                levels = [0 if y.op in _ARRAYS else self.level[y] + 1 for y in x.operands]
                self.level[x] = max(levels)
                self.domain[x] = x.edges.entries if x.op == "dots" else x.edges.rows
            elif x.op in _ARRAYS:
                self.level[x] = 0
                self.domain[x] = domains_of_tensors[_place(x)] if x.op == "rows" else 0
            else:
                self.level[x] = max([self.level[y] for y in x.operands], default=0)
                domains = (self.domain[y] for y in x.operands)
                self.domain[x] = next((own for own in domains if own is not None), None)
            if x.op == "seed" or not self.gradients.isdisjoint(x.operands):
                self.gradients.add(x)

    def phases(self, outputs: list[Port], effects: list[Value], lanes: int) -> list[Phase]:
        graph = self.graph
        leaving: dict[tuple[int, int], list[Port]] = defaultdict(list)  # by level and domain
        results: dict[tuple[int, int], list[Value]] = defaultdict(list)

        def store(key: tuple[int, int], x: Value) -> Array:
            """Has the phase `key` leave x in an array, unless it is in one anyway."""
            if x.op in _ARRAYS:
                return _place(x) if x.op == "rows" else x.op
            if (port := Port(Transfer.STORE, x, (x, key[1]))) not in leaving[key]:
                leaving[key].append(port)
                results[key].append(x)
            return x, key[1]

        entering: dict[Value, Port] = {}
        for x in graph.needed_for([*(port.value for port in outputs), *effects]):
            if x.edges:
                pairs = zip(x.operands, _domains_read(x, x.edges.rows), strict=True)
                source, *partner = [store((self.level[y], domain), y) for y, domain in pairs]
                entering[x] = Port(
                    _transfer(x, x.edges), x, source, x.edges, next(iter(partner), None)
                )

        # Each output joins a phase that can compute it, so as to add few passes: the first of those
        # with which it shares the most work, since what two phases share goes through memory.
        def shared(x: Value, key: tuple[int, int]) -> int:
            own, others = (graph.needed_for(y, entering) for y in ([x], results[key]))
            return sum([y.width for y in set(own).intersection(others) if y.operands])

        ends: list[tuple[Value, Port | None]] = [(port.value, port) for port in outputs]
        for x, output in sorted(ends + [(x, None) for x in effects], key=self._latest_first):
            own = (self.level[x], self.domain[x] or 0)
            able = sorted(key for key in results if key >= own and key[1] == own[1])
            key = max(able, key=functools.partial(shared, x), default=own)
            results[key].append(x)
            leaving[key] += [output] if output else []

        made_in: dict[Value, tuple[int, int]] = {}
        plans = []
        for key in sorted(results):
            values = graph.needed_for(list(results[key]), {*entering, *made_in})
            ports = []
            for x in values:
                if x in made_in or x.op in _ARRAYS:
                    ports.append(Port(Transfer.LOAD, x, store(made_in.get(x, key), x)))
                    continue
                if x in entering or x.op == "time":
                    ports.append(entering.get(x) or Port(Transfer.TIME, x))
                if self.domain[x] is not None:
                    made_in[x] = key
            plans.append((key, values, ports))
        return [
            Phase(graph, key[1], values, ports + leaving[key], self.gradients, lanes)
            for key, values, ports in plans
        ]

    def _latest_first(self, end: tuple[Value, Port | None]) -> int:
        return -self.level[end[0]]
