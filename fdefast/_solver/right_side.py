"""What the collocation solver needs of f, whether that is compiled or called."""

import dataclasses
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch

from .._kernels.collocation import Arrays, Panel, Report
from .._switches import Traits
from .autograd_graphs import Flow, Graphs
from .problem import Times


class Mesh(NamedTuple):
    """The steps of every tile of rows, one tile after another."""

    starts: np.ndarray  # of each tile's panels, and then their count
    panels: Times


@dataclasses.dataclass
class Solution:
    """What a launch of the solver made."""

    arrays: Arrays  # the mesh and the tapes
    reports: Times  # a row for each tile
    tightening: float  # as in Plan.accuracy
    graphs: Graphs | None = None  # of a called f at the nodes, where gradients are needed
    order_graphs: Graphs | None = None  # and of a variable order
    unresolved: np.ndarray | None = None  # as in RightSide, where f is called

    @property
    def mesh(self) -> Mesh:
        panels = self.arrays["panels"].numpy().reshape(-1, Panel.NUMBERS)
        return Mesh(self.arrays["starts"].numpy(), panels)

    @property
    def steps(self) -> int:
        return int(max(self.reports[:, Report.STEPS].tolist()))

    @property
    def error(self) -> float:
        """The largest difference to the check, over what is allowed."""
        return max(self.reports[:, Report.ERROR].tolist())


class Block(NamedTuple):
    """The gradients of some tensors, end to end."""

    values: Times  # a row for the solution, and one for its check if it has one
    starts: np.ndarray  # of each tensor
    # For each panel and tensor, the error of the gradient's integral over the panel, if known.
    errors: Times | None = None
    flow: Flow | None = None  # where the tensors are those that a called function captures


class RightSide(Protocol):
    dtype: torch.dtype  # in which the kernels hand states to f
    eps: float
    traits: Traits
    arguments: dict[str, Any]  # of every launch
    saw_gradient: bool  # whether a value of f has needed one
    calls: int  # of f, outside the kernels' own count
    probes_integrand: bool  # whether even the first backward pass looks for rough panels

    def answer(self, request: int, index: int) -> None:
        """Does what a kernel asks."""

    def widened(self) -> "RightSide":
        """The same in float64, where that is possible."""

    def prepare_adjoint(self, solution: Solution, first: Solution | None) -> None:
        """Called on every solution that gets an adjoint. `first` is the one that it refines."""

    def sources(self, solution: Solution) -> list[torch.Tensor | None]:
        """The tensors that f uses; none if the solution has graphs of its calls instead."""

    def refuse_moving_jumps(self, solution: Solution) -> None:
        """Raises if the solution crosses a jump whose time should have a gradient, but has none."""

    def unresolved(self, solution: Solution) -> np.ndarray | None:
        """For each panel, whether a steep front of f lies between two nodes. None if f has none."""

    def adjoint_arguments(self, solution: Solution, finds_errors: bool) -> dict[str, Any]: ...

    def blocks(self, solution: Solution, made: Arrays, shared: Times) -> list[Block]:
        """The gradients of f's tensors. `shared` has those that the kernel summed."""

    def source_gradients(self, blocks: list[Block]) -> list[torch.Tensor | None]:
        """Of the sources, unless those are graphs."""
