"""A recorded f, ready to launch: its programs on a device, and its tensors' gradients."""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from . import derivatives, tiling
from .assembly import Assembly, assemble
from .graph import Graph, Indices
from .native import Processor, fixed, keep_if_captured, processor

# By whether it is a GPU: up to this, keeping what f computed beats working it out again.
_TAPE_BYTES = {False: 32e6, True: 512e6}


class Wanted(NamedTuple):
    """What a reverse program must give, beside the state's gradient."""

    value: bool  # of f itself, for the order's gradient
    inputs: bool
    tensors: tuple[bool, ...]
    gates: bool = False  # in place of the slopes of kinks; see csrc/collocation/gates.h
    tangent: bool = False  # the Jacobian's product in place of its transpose's, and nothing else


class Program:
    """A graph, and the shapes of the tensors at the start of its pool."""

    def __init__(self, graph: Graph, shapes: list[torch.Size], batch: int) -> None:
        self.graph, self.shapes, self.batch = graph, shapes, batch
        self.size = tiling.measure(graph)
        self._executables: dict[object, Executable] = {}
        self._across_points: dict[object, Direction | None] = {}

    def loses_to_torch(self, like: torch.Tensor) -> bool:
        return _tiling(self.size, self.batch, processor(like.device), like.itemsize)[1]

    def executable(
        self, like: torch.Tensor, wanted: "Wanted | None", evaluations: int = 0, alone: bool = False
    ) -> "Executable":
        """With `wanted` None there is no reverse program. `evaluations` would go on a tape.

        With `alone`, each row is a tile of its own on the CPU.
        """
        sizes = self.batch, processor(like.device), like.itemsize
        chosen = tiling.for_cpu(1, *sizes) if alone else _tiling(self.size, *sizes)[0]
        tape_bytes = evaluations * self.batch * self.size.slots * like.itemsize
        dearness = max(1, self.size.multiplications / self.size.slots / 16)  # of wide layers
        key = (
            like.device,
            chosen,
            wanted,
            tape_bytes < _TAPE_BYTES[chosen.on_gpu] * min(dearness, 8),
        )
        if key not in self._executables:
            self._executables[key] = Executable(self, *key)
        return self._executables[key]

    def across_points(self, like: torch.Tensor, points: int) -> "Direction | None":
        """For a batch of one, a forward program that takes several points at once, if that pays.

        It reads the pool of any of the executables.
        """
        key = (like.dtype, points, where := processor(like.device))
        if key not in self._across_points:
            chosen = tiling.across_points(self.size, points, where, like.itemsize)
            made = Direction(assemble(self.graph.copy(), chosen), like.device) if chosen else None
            self._across_points[key] = made
        return self._across_points[key]


@functools.lru_cache(maxsize=256)
def _tiling(
    size: tiling.Size, batch: int, where: Processor, item_bytes: int
) -> tuple[tiling.Tiling, bool]:
    chosen = tiling.choose(size, batch, where, item_bytes)
    return chosen, tiling.torch_is_faster(size, chosen, where, item_bytes)


@functools.lru_cache(maxsize=256)
def numbers_as_tensor(
    numbers: tuple[float, ...], dtype: torch.dtype, device: torch.device
) -> torch.Tensor:
    return torch.tensor(numbers, dtype=dtype, device=device)


def learnt_test(sizes: list[int], learnt: tuple[bool, ...]) -> Callable[[Indices], bool]:
    """For a pool that starts with tensors of these sizes: whether some places need a gradient."""
    ends, flags = list(itertools.accumulate(sizes)), np.array([*learnt, False])
    return lambda places: bool(flags[np.searchsorted(ends, places, side="right")].any())


class Direction:
    """One assembled program, with its arrays on the device."""

    def __init__(self, assembly: Assembly, device: torch.device) -> None:
        self.layout = assembly.layout
        self.code = torch.from_numpy(assembly.code).to(device, torch.int32)
        self.places = torch.from_numpy(assembly.places).to(device, torch.int32)
        self.learnt_places = torch.from_numpy(assembly.learnt_places).to(device)
        self.gates = assembly.gates

    def arguments(self, pool: torch.Tensor, second: bool = False) -> dict[str, Any]:
        """What TiledProgram reads."""
        numbers, prefix = pool.index_select(0, self.places), "second_" if second else ""
        return {
            f"{prefix}layout": self.layout,
            f"{prefix}code": self.code,
            f"{prefix}numbers": numbers,
        }


class Executable:
    """The forward and reverse programs for one processor and one set of wanted gradients."""

    def __init__(
        self,
        program: Program,
        device: torch.device,
        chosen: tiling.Tiling,
        wanted: Wanted | None,
        saves_values: bool,
    ) -> None:
        self.graph, graph = program.graph, program.graph.copy()  # the copy gets the reverse
        self.shapes, self.learnt = program.shapes, wanted.tensors if wanted else ()
        self.sizes = [shape.numel() for shape in program.shapes]
        saved = []
        if wanted:
            if wanted.tangent:
                reverse = derivatives.tangent(graph, wanted.gates)
            else:
                is_learnt = learnt_test(self.sizes, self.learnt)
                reverse = derivatives.reverse(graph, is_learnt, wanted.inputs, wanted.gates)
            saved = derivatives.reused(graph, reverse, wanted.value) if saves_values else []
            self.backward = Direction(assemble(graph, chosen, reverse, wanted.value, saved), device)
        self.forward = Direction(assemble(graph, chosen, saved=saved), device)
        self.literals = tuple(graph.literals)
        self.pool_size = graph.pool_size + len(self.literals)
        self.program, self._settings = program, (device, chosen, wanted)

    @functools.cached_property
    def tangent(self) -> "Executable":
        """For the same tiles, with the tangent as its reverse program."""
        device, chosen, wanted = self._settings
        assert wanted
        return Executable(self.program, device, chosen, wanted._replace(tangent=True), True)

    @functools.cached_property
    def learnt_mask(self) -> torch.Tensor:
        """For each place in the pool, whether it gets a gradient."""
        sizes = [*self.sizes, self.pool_size - sum(self.sizes)]
        return torch.from_numpy(np.repeat([*self.learnt, False], sizes))

    @functools.cached_property
    def offsets(self) -> Indices:
        """Where each tensor starts in the pool, and then where the last one ends."""
        return np.cumsum([0, *self.sizes])

    @functools.cached_property
    def learnt_indices(self) -> Indices:
        """Of the tensors that get a gradient, and have entries."""
        return np.flatnonzero(np.logical_and(self.learnt, self.sizes))

    @functools.cached_property
    def _reverse_tables(self) -> dict[str, Any]:
        places = self.backward.learnt_places.contiguous()
        tables = {"places": places, "ends": torch.from_numpy(self.offsets[1:])}
        tables["gates"] = torch.from_numpy(self.backward.gates)
        return fixed(tables) | {
            "gate_count": len(self.backward.gates),
            "place_rows": len(places),
            "pool_size": self.pool_size,
        }

    def reverse_arguments(self, pool: torch.Tensor) -> dict[str, Any]:
        """What the collocation kernels' ReverseProgram reads."""
        return self.backward.arguments(pool, second=True) | self._reverse_tables

    def pool(
        self, tensors: tuple[torch.Tensor, ...], numbers: tuple[float, ...], like: torch.Tensor
    ) -> torch.Tensor:
        """A copy of every number that the programs use."""
        tail = numbers_as_tensor(numbers + self.literals, like.dtype, like.device)
        keep_if_captured(like, self, tail)
        return torch.cat([*(x if x.ndim == 1 else x.reshape(-1) for x in tensors), tail])

    def gradients(
        self, made: dict[str, torch.Tensor], dtype: torch.dtype
    ) -> list[torch.Tensor | None]:
        """The gradient of each tensor, from what a launch of `backward` made."""
        if not any(self.learnt):
            return [None] * len(self.sizes)
        layout, total = self.backward.layout, made["gradients"]
        if layout.tasks > 1:
            total = total.view(layout.tasks, -1).sum(0)
        if layout.learnt_width:
            places = self.backward.learnt_places
            rows = made["constants_gradient"].view(layout.batch, -1).double()
            total.index_put_((places,), rows.sum_to_size(places.shape), accumulate=True)
        return self.split(total.to(dtype))

    def split(self, total: torch.Tensor) -> list[torch.Tensor | None]:
        """The gradient of each tensor, from that of the pool."""
        pieces = total.split_with_sizes([*self.sizes, len(total) - sum(self.sizes)])
        return [
            (piece if len(shape) == 1 else piece.view(shape)) if wanted else None
            for piece, shape, wanted in zip(pieces, self.shapes, self.learnt, strict=False)
        ]
