"""Evaluates a recorded f on a graph, or its reverse, for a whole state at a time."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from . import native, tiling
from .graph import Edges
from .phases import Array, Phase, PhasedProgram, Port, Transfer
from .program import Wanted, numbers_as_tensor

_WORK_FOR_A_THREAD = 50_000  # numbers computed; less is done before a second thread has woken
_SPARE = 16  # numbers after the gradients, to which whole packs may add zeros


class _Compressed(NamedTuple):
    """What the kernel compress_rows makes."""

    edges: int
    starts: Tensor
    sources: Tensor
    order: Tensor  # the edge that each entry came from


class EdgeLists:
    """What a signature leaves out of a graph."""

    def __init__(self, counts: list[int], indices: dict[int, np.ndarray]) -> None:
        self.counts = counts  # the rows of each domain
        self._indices = indices  # by their places among the trace's
        self._program: GraphProgram | None = None

    def bound(self, phased: PhasedProgram) -> "GraphProgram":
        if not self._program or self._program.phased is not phased:
            self._program = GraphProgram(phased, self.counts, self._indices)
        return self._program


class GraphProgram:
    """A program with the edges of one graph. It holds nothing of f's numbers."""

    def __init__(
        self, phased: PhasedProgram, counts: list[int], indices: dict[int, np.ndarray]
    ) -> None:
        self.phased, self.graph = phased, phased.graph
        self.counts = [*counts, 1]  # the last is ONE_ROW's
        self._indices = indices
        self._compressed: dict[tuple[Any, ...], _Compressed] = {}
        self._arguments: dict[tuple[Phase, int], dict[str, Any]] = {}

    def loses_to_torch(self, like: Tensor) -> bool:
        where, size = native.processor(native.CPU), self.phased.size
        return tiling.torch_is_faster_on_graph(size, self.counts[0], where, like.itemsize)

    def reverse_reads_state(self, wanted: Wanted, dtype: torch.dtype) -> bool:
        return "state" in self.phased.schedule(wanted, dtype).arrays

    def _entries(self, edges: Edges) -> int:
        return min([len(self._indices[k]) for k in edges[2:4] if k is not None])

    def compressed(self, edges: Edges) -> _Compressed:
        if (key := edges[:4]) not in self._compressed:
            lists = {"targets": edges.targets, "sources": edges.sources}
            given = {name: self._indices[k] for name, k in lists.items() if k is not None}
            arguments: dict[str, Any] = {name: torch.from_numpy(x) for name, x in given.items()}
            arguments["edges"] = self._entries(edges)
            arguments |= {"rows": self.counts[edges.rows], "columns": self.counts[edges.columns]}
            with torch.inference_mode(False):  # a later solve may differentiate with these
                made = native.run("compress_rows", torch.float32, native.CPU, arguments)
            self._compressed[key] = _Compressed(arguments["edges"], **made)
        return self._compressed[key]

    def arguments(self, phase: Phase, workers: int, dtype: torch.dtype) -> dict[str, Any]:
        """Those of a phase's launches that are the same in every solve."""
        if (phase, workers) not in self._arguments:
            rows = self.counts[phase.domain]
            work = rows * (phase.slots + phase.multiplications // 8)
            arguments: dict[str, Any] = {"rows": rows}
            for k, port in enumerate(phase.ports):
                if edges := port.edges:
                    work += (
                        0 if edges.is_full else self._entries(edges) * port.value.operands[0].width
                    )
                    arguments |= _numbered(self._matrix(port, edges, dtype), k)
            arguments["tasks"] = max(
                1, min(workers, work // _WORK_FOR_A_THREAD, rows // phase.tile)
            )
            self._arguments[phase, workers] = native.fixed(arguments) | phase.arguments
        return self._arguments[phase, workers]

    def _matrix(self, port: Port, edges: Edges, dtype: torch.dtype) -> dict[str, Any]:
        """The arguments that say which rows a port reads."""
        operands = port.value.operands
        if port.transfer is Transfer.DOTS:
            targets = Edges(edges.entries, edges.rows, None, edges.targets)
            sources = Edges(edges.entries, edges.columns, None, edges.sources)
            return {
                "targets": self.compressed(targets).sources,
                "sources": self.compressed(sources).sources,
                "columns": self.counts[edges.rows],
                "partner_rows": self.counts[edges.columns],
                "run": operands[0].width // port.value.width,
            }
        arguments: dict[str, Any] = {"columns": self.counts[edges.columns]}
        if not edges.is_full:
            arguments |= self.compressed(edges)._asdict()
        if port.transfer is Transfer.WEIGHTED:
            arguments["run"] = operands[0].width // operands[1].width
        elif port.transfer is Transfer.PRODUCT and not edges.weights:
            arguments["weights"] = torch.ones(arguments["edges"], dtype=dtype, device=native.CPU)
        return arguments


def _numbered(arguments: dict[str, Any], port: int) -> dict[str, Any]:
    return {f"{name}{port}": x for name, x in arguments.items()}


class _Launches:
    """The launches of one schedule, with their memory. States are contiguous, nodes first."""

    def __init__(
        self,
        program: GraphProgram,
        tensors: Sequence[Tensor],
        numbers: tuple[float, ...],
        dtype: torch.dtype,
        wanted: Wanted | None,
    ) -> None:
        self._program, self._dtype, phased = program, dtype, program.phased
        self._new = functools.partial(torch.zeros, dtype=dtype, device=native.CPU)
        schedule, workers = phased.schedule(wanted, dtype), torch.get_num_threads()
        self._tensors = tensors
        blank = numbers_as_tensor((0.0,), dtype, native.CPU)
        pairs = zip(tensors, phased.per_row, strict=True)
        shared = [blank if own else x.reshape(-1) for x, own in pairs]
        tail = numbers_as_tensor(numbers + schedule.literals, dtype, native.CPU)
        self._like = pool = torch.cat([*shared, tail])
        self._pool_sums = self._sums(workers, pool.numel() + _SPARE) if wanted else None
        self._arrays: dict[Array | None, Tensor] = {}
        self._row_sums: dict[Any, Tensor] = {}  # by the tensor's place
        self._edge_sums: dict[Edges, Tensor] = {}
        self._constant_sums: list[tuple[Tensor, Tensor]] = []
        self._slots: list[tuple[dict[str, Any], str, str]] = []  # for each evaluation's arrays
        self._launches = [self._launch(x, pool, workers) for x in schedule.phases]

    def _run(self, time: float, arrays: dict[str, Tensor | None]) -> None:
        for arguments, key, name in self._slots:
            arguments[key] = arrays[name]
        for arguments in self._launches:
            arguments["time"] = time
            native.run("graph_phase", self._dtype, native.CPU, arguments)
        for arguments, key, _ in self._slots:
            arguments[key] = None

    def _sums(self, *shape: int) -> Tensor:
        return self._new(shape, dtype=torch.float64)

    def _launch(self, phase: Phase, pool: Tensor, workers: int) -> dict[str, Any]:
        lasting = self._program.arguments(phase, workers, self._dtype)
        own: dict[str, Any] = {
            "numbers": pool.index_select(0, phase.places),
            "gradients": self._pool_sums,
            "gradient_count": 0 if self._pool_sums is None else self._pool_sums.shape[1],
        }
        for k, port in enumerate(phase.ports):
            own |= _numbered(self._port(phase, port, lasting["rows"], lasting["tasks"]), k)
        arguments = lasting | native.fixed(own)
        self._slots += [(arguments, key, x) for key, x in own.items() if type(x) is str]
        return arguments

    def _port(self, phase: Phase, port: Port, rows: int, tasks: int) -> dict[str, Any]:
        """The port's arguments, with the name of each array that an evaluation brings."""
        width = port.value.width
        if port.constant:
            sums = self._sums(tasks, width * phase.tile)
            self._constant_sums.append((phase.places_of[port.constant], sums))
            return {"sums": sums}
        if port.transfer is Transfer.ADD:
            self._row_sums[port.array] = self._new(rows, width)
            return {"rows": self._row_sums[port.array]}
        arguments = {"rows": self._array(port.array)}
        if port.partner is not None:
            arguments["partner"] = self._array(port.partner)
        if (edges := port.edges) and edges.weights:
            count, _, _, order = self._program.compressed(edges)
            weights = [self._tensor(place).reshape(-1) for place in edges.weights]
            arguments["weights"] = functools.reduce(torch.mul, weights).index_select(0, order)
            if port.partner is not None:
                arguments["sums"] = self._edge_sums.setdefault(edges, self._sums(count))
        return arguments

    def _tensor(self, place: int) -> Tensor:
        return self._tensors[self._program.phased.tensor_at[place]]

    def _array(self, array: Array | None) -> Any:
        if array is None or isinstance(array, str):
            return array
        if array not in self._arrays:
            if isinstance(array, int):
                phased = self._program.phased
                own = phased.per_row[phased.tensor_at[array]]
                assert own
                rows = self._tensor(array).movedim(own.axis, 0)
                self._arrays[array] = rows.resolve_neg().contiguous()
            else:
                shape = (self._program.counts[array[1]], array[0].width)
                self._arrays[array] = native.empty(shape, self._like)
        return self._arrays[array]


class Field(_Launches):
    """f, with tensors that autograd does not follow."""

    def __init__(
        self,
        program: GraphProgram,
        tensors: Sequence[Tensor],
        numbers: tuple[float, ...],
        dtype: torch.dtype,
    ) -> None:
        super().__init__(program, tensors, numbers, dtype, None)

    def evaluate(
        self, time: float, inputs: Tensor | None, state: Tensor | None, value: Tensor | None
    ) -> None:
        self._run(time, {"state": state, "inputs": inputs, "value": value})


class FieldAdjoint(_Launches):
    """The vector-Jacobian products of one backward pass."""

    def retreat(
        self,
        time: float,
        inputs: Tensor | None,
        state: Tensor | None,
        seed: Tensor,
        state_gradient: Tensor,
        input_gradient: Tensor | None,
    ) -> None:
        """Writes the last two, and adds to the tensors' gradients."""
        arrays = {"state": state, "inputs": inputs, "seed": seed}
        self._run(
            time, arrays | {"state_gradient": state_gradient, "input_gradient": input_gradient}
        )

    def gradients(self, learnt: Sequence[bool]) -> list[Tensor | None]:
        """Of each tensor, summed over the evaluations."""
        assert self._pool_sums is not None
        phased, total = self._program.phased, self._pool_sums.sum(0)
        for places, sums in self._constant_sums:
            total.index_add_(0, places, sums.sum(0))
        by_row = dict(self._row_sums)
        for edges, sums in self._edge_sums.items():
            count, _, _, order = self._program.compressed(edges)
            of_product = self._new(count).index_add_(0, order, sums.to(self._dtype))
            for k, place in enumerate(edges.weights):
                others = [self._tensor(x).reshape(-1) for x in edges.weights]
                share = math.prod(others[:k] + others[k + 1 :], start=of_product)[:, None]
                by_row[place] = by_row[place] + share if place in by_row else share

        def gradient(x: Tensor, index: int) -> Tensor:
            place, own = phased.offsets[index], phased.per_row[index]
            if not own:
                return total[place : place + x.numel()].to(self._dtype).view(x.shape)
            if place not in by_row:
                return torch.zeros_like(x)
            return by_row[place].view(x.movedim(own.axis, 0).shape).movedim(0, own.axis)

        return [gradient(x, k) if learnt[k] else None for k, x in enumerate(self._tensors)]
