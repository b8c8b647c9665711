"""Turns a graph into a program for the machine of csrc/core/machine.h, whose formats it mirrors."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .derivatives import Reverse
from .graph import UNIFORM, Graph, Indices, Matrix, Terms, Value
from .tiling import Tiling

_OPS = (
    *("gather", "linear", "outer"),
    *("add", "subtract", "multiply", "divide", "power", "less", "less_equal", "equal", "where"),
    *("floor", "abs", "sqrt", "exp", "expm1", "log", "log1p", "sin", "cos", "erf"),
    *("relu", "tanh", "sigmoid", "elu"),
    *("relu_slope", "tanh_slope", "sigmoid_slope", "elu_slope"),
    *("remainder", "floor_divide", "single", "log2", "log10"),
    *("mittag_leffler", "mittag_leffler_by_z", "mittag_leffler_by_alpha", "mittag_leffler_by_beta"),
)
_FIELDS = (
    *("op", "out", "a", "b", "c", "size", "uniform", "barrier"),
    *("columns", "groups", "table", "stride", "bias", "lanes", "second_table", "second_stride"),
)
_PANEL = 8
_ALIGNMENT = 16  # numbers; a whole number of packs and of panels


class Layout(NamedTuple):
    batch: int
    tile: int
    tasks: int
    threads: int
    shared_budget: int
    instructions: int
    code_size: int
    register_count: int
    matrix_count: int
    stash_count: int
    stash_evaluations: int
    state_width: int = 0
    input_width: int = 0
    constant_width: int = 0
    constant_rows: int = 1
    learnt_width: int = 0
    saved: int = 0
    saved_count: int = 0
    time: int = -1
    state: int = -1
    inputs: int = -1
    constants: int = 0
    value: int = -1
    seed: int = -1
    state_gradient: int = -1
    input_gradient: int = -1
    constant_gradient: int = -1


class Assembly(NamedTuple):
    layout: Layout
    code: Indices
    places: Indices  # where in the pool the kernel's matrices and constants are
    learnt_places: Indices  # (1 or batch, learnt_width): where the constants' gradients go
    gates: Indices  # (gates, 2): where each starts in the saved span, and its size


def _round_up(n: int, multiple: int) -> int:
    return -(-n // multiple) * multiple


def assemble(
    graph: Graph,
    tiling: Tiling,
    reverse: Reverse | None = None,
    with_value: bool = True,
    saved: Sequence[Value] = (),
) -> Assembly:
    """The program for the graph's result or, with `reverse`, for its gradients.

    The `saved` values lie in one span of registers, after the state. A forward program leaves them
    there, and a reverse program expects them there.
    """
    return _Assembler(graph, tiling).assemble(reverse, with_value, saved)


def assemble_part(
    graph: Graph, tiling: Tiling, given: list[Value], steps: list[Value], kept: list[Value]
) -> tuple[Assembly, dict[Value, int]]:
    """The program for some steps of a graph, and the register of each value.

    The caller fills those that are `given`, which lie side by side from the first register on.
    """
    assembler = _Assembler(graph, tiling)
    return assembler.assemble_part(given, steps, kept), assembler.offsets


class _Assembler:
    def __init__(self, graph: Graph, tiling: Tiling) -> None:
        self.graph, self.tiling = graph, tiling
        # In a tile of one, packs run along a register, so registers hold whole packs.
        self.alignment = tiling.lanes if tiling.tile == 1 else 1
        self.zero = graph.place_of(0.0)
        self.offsets: dict[Value, int] = {}
        self.register_count = self.stash_count = self.matrix_count = 0
        self.stash_evaluations = 256
        self.tables: list[Indices] = []
        self.table_end = 0
        self.matrices: list[Indices] = []

    def assemble(
        self, reverse: Reverse | None, with_value: bool, saved: Sequence[Value]
    ) -> Assembly:
        graph, tiling = self.graph, self.tiling
        learnt = reverse.constants if reverse else {}
        learnt_places = self._side_by_side(list(learnt))
        results = {
            "value": graph.result if with_value else None,
            "seed": reverse and reverse.seed,
            "state_gradient": reverse and reverse.state,
            "input_gradient": reverse and reverse.inputs,
            "constant_gradient": self._joined(list(learnt.values())) if learnt else None,
        }
        kept = [value for value in results.values() if value]
        outer_products = reverse.outer_products if reverse else []
        values = graph.needed_for([*saved, *kept, *outer_products], saved if reverse else ())
        constants = [*learnt, *(v for v in values if v.op == "constant" and v not in learnt)]
        constant_places = self._side_by_side(constants)
        arguments = [value for value in values if value.op in ("time", "inputs", "seed")]
        for value in (*constants, *arguments, graph.state):
            self.offsets[value] = self._new_register(self._slots(value))
        steps = [v for v in values if v not in self.offsets and not (reverse and v in saved)]
        for value in saved:
            self.offsets[value] = self._new_register(self._slots_written(value))
        span = self.offsets[graph.state]
        saved_count = self.register_count - span if saved else graph.state.width * tiling.tile
        layout, code = self._program(steps, kept)
        layout = layout._replace(
            state_width=graph.state.width,
            input_width=graph.inputs.width,
            constant_width=constant_places.shape[1],
            constant_rows=len(constant_places),
            learnt_width=learnt_places.shape[1],
            saved=span,
            saved_count=saved_count,
            time=self.offsets.get(graph.time, -1),
            state=self.offsets[graph.state],
            inputs=self.offsets.get(graph.inputs, -1),
            **{name: self.offsets[value] for name, value in results.items() if value},
        )
        places = np.concatenate([*self.matrices, constant_places.ravel()])
        gates = [
            (self.offsets[x] - span, x.width * tiling.tile)
            for x in (reverse.gates if reverse else ())
            if x in saved
        ]
        return Assembly(layout, code, places, learnt_places, np.array(gates, np.int64))

    def assemble_part(self, given: list[Value], steps: list[Value], kept: list[Value]) -> Assembly:
        for value in given:
            self.offsets[value] = self._new_register(self._slots(value))
        layout, code = self._program(steps, kept)
        nothing = np.zeros(0, np.int64)
        return Assembly(layout, code, np.concatenate([nothing, *self.matrices]), nothing, nothing)

    def _program(self, steps: list[Value], kept: list[Value]) -> tuple[Layout, Indices]:
        """The steps' code, given a register for each value that they read but do not make."""
        tiling = self.tiling
        self._allocate(steps, kept)
        stashed = [x for x in steps if x.op == "outer" and not self._lanes_for_outer(x)]
        if groups := [self._groups(x) for x in stashed]:
            self.stash_evaluations = max(1, tiling.stash_rows // (tiling.tile * max(groups)))

        self.table_end = len(steps) * len(_FIELDS)
        instructions = [
            {
                "op": _OPS.index("add" if step.op == "detach" else step.op),
                "barrier": barrier,
                **self._encode(step),
            }
            for step, barrier in zip(steps, self._barriers(steps), strict=True)
        ]
        words = [instruction.get(name, 0) for instruction in instructions for name in _FIELDS]
        layout = Layout(
            *(tiling.batch, tiling.tile, tiling.tasks, tiling.threads, tiling.shared_bytes),
            instructions=len(steps),
            code_size=self.table_end,
            register_count=self.register_count + _ALIGNMENT,  # a last pack may be read past its end
            matrix_count=self.matrix_count,
            stash_count=self.stash_count,
            stash_evaluations=self.stash_evaluations,
        )
        return layout, np.concatenate([np.array(words, dtype=np.int64), *self.tables])

    def _slots(self, value: Value) -> int:
        return _round_up(max(value.width, 1), self.alignment)

    def _slots_written(self, step: Value) -> int:
        # These two write whole packs from slots that are not aligned.
        overruns = step.op == "gather" or (step.op == "linear" and self._groups(step) > 1)
        return self._slots(step) + (self.alignment if overruns and self.alignment > 1 else 0)

    def _new_register(self, slots: int) -> int:
        offset = self.register_count
        self.register_count += slots * self.tiling.tile
        return offset

    def _side_by_side(self, constants: list[Value]) -> Indices:
        blocks = [np.zeros((1, 0), dtype=np.int64)]
        for constant in constants:
            assert constant.places is not None
            padding = ((0, 0), (0, self._slots(constant) - constant.places.shape[1]))
            fill = constant.places[0, 0] if constant.width == UNIFORM else self.zero
            blocks.append(np.pad(constant.places, padding, constant_values=fill))
        rows = max(map(len, blocks))
        return np.hstack([np.broadcast_to(block, (rows, block.shape[1])) for block in blocks])

    def _joined(self, values: list[Value]) -> Value:
        """A register of its own with the values laid out as `_side_by_side` lays out constants."""
        terms, width = [], 0
        for value in values:
            terms.append(Terms(value, np.arange(value.width), width + np.arange(value.width)))
            width += self._slots(value)
        return self.graph.add(Value("gather", width, tuple(values), terms=tuple(terms)))

    def _allocate(self, steps: list[Value], kept: list[Value]) -> None:
        """Give each step a register, reusing those that are done with to stay in the cache."""
        last_use = {operand: step for step in steps for operand in step.operands}
        pinned = {*self.offsets, *kept}
        free: dict[int, list[int]] = defaultdict(list)

        def release(step: Value) -> None:
            for operand in dict.fromkeys(step.operands):
                if last_use[operand] is step and operand not in pinned:
                    free[self._slots_written(operand)].append(self.offsets[operand])

        for step in steps:
            in_place = not self._crosses_slots(step)
            if in_place:
                release(step)
            if step.op != "outer" and step not in self.offsets:
                size = self._slots_written(step)
                self.offsets[step] = free[size].pop() if free[size] else self._new_register(size)
            if not in_place:
                release(step)

    @staticmethod
    def _crosses_slots(step: Value) -> bool:
        computed = any(x.width == UNIFORM and x.op != "constant" for x in step.operands)
        return computed or step.op in ("gather", "linear", "outer")

    def _barriers(self, steps: list[Value]) -> list[bool]:
        """For each step, whether GPU threads must wait for one another after it."""
        barriers = [False] * len(steps)
        since: list[tuple[bool, set[int], set[int]]] = []
        for index, step in enumerate(steps):
            crosses = self._crosses_slots(step)
            reads = {self.offsets[operand] for operand in step.operands}
            writes = {self.offsets[step]} if step in self.offsets else set()
            if any(
                (crosses or crossed) and (writes & (read | written) or reads & written)
                for crossed, read, written in since
            ):
                barriers[index - 1] = True
                since.clear()
            since.append((crosses, reads, writes))
        return [*barriers[:-1], True][: len(steps)]

    @staticmethod
    def _groups(step: Value) -> int:
        assert step.matrix
        return step.operands[-1].width // step.matrix.columns

    def _encode(self, step: Value) -> dict[str, int]:
        if step.op == "outer":
            return self._encode_outer(step)
        fields = {"out": self.offsets[step], "size": max(step.width, 1) * self.tiling.tile}
        if step.op == "gather":
            return fields | {"columns": step.width, "table": self._gather_table(step)}
        fields |= {name: self.offsets[x] for name, x in zip("abc", step.operands, strict=False)}
        if step.matrix:
            return fields | {"groups": self._groups(step), **self._pack(step.matrix)}
        uniform = sum(1 << k for k, x in enumerate(step.operands) if x.width == UNIFORM)
        return fields | {"uniform": uniform}

    def _gather_table(self, step: Value) -> int:
        nothing = np.zeros(0, dtype=np.int64)
        targets = np.concatenate([nothing, *(term.targets for term in step.terms)])
        sources = np.concatenate(
            [nothing, *(self.offsets[t.source] + t.slots * self.tiling.tile for t in step.terms)]
        )
        order = np.lexsort((sources, targets))
        targets, sources = targets[order], sources[order]
        counts = np.bincount(targets, minlength=step.width)
        # A slot runs on into the next if that has as many terms, each one slot further.
        successors = np.minimum(np.arange(len(sources)) + counts[targets], len(sources) - 1)
        ends = np.append(counts[:-1] != counts[1:], True)
        ends[targets[sources[successors] != sources + 1]] = True
        slots, last_slots = np.arange(step.width), np.flatnonzero(ends)
        runs = last_slots[np.searchsorted(last_slots, slots)] - slots + 1

        table = self.table_end
        starts = table + 2 * step.width + 1 + np.append(0, np.cumsum(counts))
        self.tables += [starts, runs, sources]
        self.table_end = int(starts[-1])
        return table

    def _store(self, places: Indices, *shape: int) -> int:
        """Pad an array of places with zeros to `shape`, and append it to the matrices."""
        padded = np.full(shape, self.zero)
        padded[tuple(map(slice, places.shape))] = places
        offset = self.matrix_count
        self.matrices += [padded.ravel(), np.full(-padded.size % _ALIGNMENT, self.zero)]
        self.matrix_count += _round_up(padded.size, _ALIGNMENT)
        return offset

    def _pack(self, matrix: Matrix) -> dict[str, int]:
        """Lay out a matrix for the loop that will multiply by it."""
        tiling, rows, columns = self.tiling, matrix.rows, matrix.columns
        places: Any = matrix.offset + np.arange(rows * columns)
        places = places.reshape(columns, rows).T if matrix.transposed else places.reshape(rows, -1)
        lanes = 0
        if tiling.tile > 1:
            padded = np.pad(places, ((0, -rows % _PANEL), (0, 0)), constant_values=self.zero)
            panels = padded.reshape(-1, _PANEL, columns).swapaxes(1, 2)
            stride = columns * _PANEL
            table = self._store(panels, *panels.shape)
        elif tiling.on_gpu:
            lanes = 1
            while lanes < 32 and 2 * lanes * rows <= tiling.threads and 4 * lanes < columns:
                lanes *= 2
            # An odd number of lane groups puts the threads of a warp in different banks.
            stride = (_round_up(columns, lanes) // lanes | 1) * lanes
            table = self._store(places, rows, stride)
        elif rows <= tiling.lanes and 12 * rows <= columns:
            lanes, stride = tiling.lanes, _round_up(columns, tiling.lanes)
            table = self._store(places, rows, stride)
        else:
            stride = _round_up(rows, tiling.lanes)
            table = self._store(places.T, columns, stride)
        bias = np.full(rows, self.zero) if matrix.bias is None else matrix.bias + np.arange(rows)
        return {
            "size": rows,
            "columns": columns,
            "table": table,
            "stride": stride,
            "lanes": lanes,
            "bias": self._store(bias, rows),
        }

    def _lanes_for_outer(self, step: Value) -> int:
        """The running sums for each entry of a small matrix; 0 for a matrix that is stashed."""
        assert step.matrix
        tiling, entries = self.tiling, step.matrix.rows * step.matrix.columns
        if tiling.on_gpu:
            return tiling.tile if tiling.tile >= 32 and entries <= 64 else 0
        return tiling.lanes if tiling.tile > 1 and entries <= 512 else 0

    def _encode_outer(self, step: Value) -> dict[str, int]:
        matrix, (left, right), groups = step.matrix, step.operands, self._groups(step)
        assert matrix
        bias = -1 if matrix.bias is None else matrix.bias
        if matrix.transposed:
            assert matrix.bias is None
            matrix, left, right = matrix.transpose(), right, left

        def stash(width: int) -> tuple[int, int]:
            # An odd number of lines keeps a column from falling into one set of the cache.
            line = _PANEL if self.tiling.on_gpu else _ALIGNMENT
            stride, offset = (_round_up(width, line) // line | 1) * line, self.stash_count
            self.stash_count += stride * self.stash_evaluations * self.tiling.tile * groups
            return offset, stride

        fields = {"out": matrix.offset, "bias": bias, "size": matrix.rows, "groups": groups}
        fields |= {"a": self.offsets[left], "b": self.offsets[right], "columns": matrix.columns}
        if lanes := self._lanes_for_outer(step):
            fields |= {"lanes": lanes, "table": self.stash_count}
            self.stash_count += _round_up(matrix.rows * (matrix.columns + 1) * lanes, _ALIGNMENT)
            return fields
        fields["table"], fields["stride"] = stash(matrix.rows)
        fields["second_table"], fields["second_stride"] = stash(matrix.columns)
        return fields
