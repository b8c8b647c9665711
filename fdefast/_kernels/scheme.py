"""What the drivers of the explicit schemes know of one: its schedule, tables and gradients."""

import abc
import copy
import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from .native import keep_if_captured, launch


@dataclass(frozen=True, slots=True)
class Steps:
    """`count` steps of size `h` from `t0`, each with `stages` evaluations of f."""

    t0: float
    h: float
    count: int
    stages: int

    def time(self, index: int) -> float:
        return self.t0 + self.h * index


def history_tables(like: torch.Tensor, alpha: torch.Tensor, steps: int, h: float) -> dict[str, Any]:
    """The arguments that HistoryTables reads, for each order in `alpha`."""
    sizes = {"steps": steps, "orders": alpha.numel()}
    orders = alpha.to(like.device, torch.float64).contiguous()
    tables: dict[str, Any] = launch("history_tables", like, alpha=orders, h=h, **sizes)
    tables.pop("scratch", None)
    return tables | sizes


class Scheme(abc.ABC):
    """An explicit scheme as its drivers see it. csrc/core/schedule.h explains the counts."""

    kernel: str  # the start of its kernels' names
    coefficients: torch.Tensor  # through which its weights get a gradient
    steps: int
    stages: int
    evaluations: int
    rows: int
    outputs: int
    has_gates = False

    def _schedule(self, slots: np.ndarray | None, device: torch.device) -> dict[str, Any]:
        return {
            "steps": self.steps,
            "stages": self.stages,
            "evaluations": self.evaluations,
            "rows": self.rows,
            "outputs": self.outputs,
            "slots": None if slots is None else on_device(slots, device),
        }

    def with_coefficients(self, coefficients: torch.Tensor) -> "Scheme":
        other = copy.copy(self)
        other.coefficients = coefficients
        return other

    def index(self, evaluation: Any) -> Any:
        """The node at which an evaluation takes place."""
        return (evaluation + self.stages - 1) // self.stages

    @abc.abstractmethod
    def time(self, node: int) -> float: ...

    @abc.abstractmethod
    def times(self, nodes: torch.Tensor) -> torch.Tensor:
        """In float64, on the device of `nodes`."""

    @abc.abstractmethod
    def first_point(
        self, y0: torch.Tensor, drift: torch.Tensor | None, f: torch.Tensor
    ) -> torch.Tensor:
        """That of the first row, in plain torch."""

    @abc.abstractmethod
    def arguments(self, y0: torch.Tensor) -> dict[str, Any]:
        """What its kernels read."""


class Modes(Scheme):
    """The methods "euler" and "pece" with the history as modes. The coefficients are the orders."""

    kernel = "modes"

    def __init__(self, grid: Steps, alpha: torch.Tensor, kept: np.ndarray | None = None) -> None:
        """`kept` are the states to return, if not all."""
        self.grid, self.coefficients, self.kept = grid, alpha, kept
        self.steps, self.stages = grid.count, grid.stages
        self.rows = self.evaluations = grid.count * grid.stages
        self.outputs = grid.count + 1 if kept is None else len(kept)

    def time(self, node: int) -> float:
        return self.grid.time(node)

    def times(self, nodes: torch.Tensor) -> torch.Tensor:
        return self.grid.t0 + self.grid.h * nodes.double()

    def first_point(
        self, y0: torch.Tensor, drift: torch.Tensor | None, f: torch.Tensor
    ) -> torch.Tensor:
        weight = first_weight(self.coefficients.to(y0.dtype), self.grid.h)
        return (y0 if drift is None else y0 + drift).addcmul(weight, f)

    def arguments(self, y0: torch.Tensor) -> dict[str, Any]:
        grid, alpha = self.grid, self.coefficients
        slots = None if self.kept is None else slots_of(grid, self.kept)
        arguments = history_tables(y0, alpha.detach(), grid.count, grid.h)
        arguments.update(self._schedule(slots, y0.device), t0=grid.t0, h=grid.h)
        if alpha.numel() > 1:
            index = torch.arange(alpha.numel(), dtype=torch.int32, device=y0.device)
            arguments["order_index"] = index.view(alpha.shape).expand(y0.shape).contiguous()
        return arguments


def are_by_evaluation(inputs: torch.Tensor | None, scheme: Scheme) -> bool:
    """Whether each evaluation has its own input, rather than that of its point of the grid."""
    return inputs is not None and inputs.shape[1] > scheme.steps + 1


def first_weight(alpha: torch.Tensor, h: float) -> torch.Tensor:
    """h^a / Gamma(a + 1): the weight of the latest value of f in the product rectangle rule."""
    return torch.exp(alpha * math.log(h) - torch.lgamma(alpha + 1))


def slots_of(grid: Steps, kept: np.ndarray) -> np.ndarray:
    """For each row, its place among the states that are kept, or -1."""
    slots = np.full(grid.count * grid.stages, -1, np.int32)
    slots[kept[1:] * grid.stages - 1] = np.arange(1, len(kept))
    return slots


def on_device(values: np.ndarray, device: torch.device) -> torch.Tensor:
    """A small table. On a GPU it is remembered, since a CUDA graph cannot capture the copy."""
    if device.type == "cpu":
        return torch.from_numpy(values)
    tensor = _remembered(values.tobytes(), values.dtype, device)
    keep_if_captured(tensor, tensor)
    return tensor


@functools.lru_cache(maxsize=64)
def _remembered(data: bytes, dtype: np.dtype[Any], device: torch.device) -> torch.Tensor:
    return torch.from_numpy(np.frombuffer(data, dtype).copy()).to(device)


def initial_gradients(
    totals: torch.Tensor, shape: torch.Size, needed: tuple[bool, ...]
) -> list[torch.Tensor | None]:
    """The gradients of y0, the drift and, for Modes, alpha. Autograd sums each to its shape."""
    planes = totals.view(-1, *shape)
    return [planes[index] if wanted else None for index, wanted in enumerate(needed)]
