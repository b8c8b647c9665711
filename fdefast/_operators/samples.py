"""Checks the arguments of the operators on samples, and gives their results the caller's form."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._arguments import as_tensor, can_read, cast, extremes, positive_number, real_tensor
from .._kernels.causal_sum import MOST_STEPS, WIDEST_GRID, Grid
from .._kernels.native import has_kernels


class Samples(NamedTuple):
    """Checked samples, their grid and the orders to apply."""

    values: Tensor  # float32 or float64, with a leading axis of one entry
    dim: int  # of the grid, in `values`
    grid: Grid
    orders: Tensor  # 1-D, float64
    lowest: float  # bounds on the orders, known without asking the device
    highest: float
    several: bool  # whether the result keeps its axis of orders
    dtype: torch.dtype  # of the result
    device: torch.device

    @property
    def length(self) -> int:
        return self.values.shape[self.dim]

    def within(self, span: float) -> "Samples":
        """The samples no further than `span` from the first."""
        h, _, times = self.grid
        if times is None:
            count = int(span / h) + 1
            grid = Grid(h, h * (count - 1))
        else:
            count = int((times - times[0] <= span).sum())
            grid = Grid(h, (times[count - 1] - times[0]).item(), times[:count])
        return self._replace(values=self.values.narrow(self.dim, 0, count), grid=grid)

    def aligned(self, table: Tensor) -> Tensor:
        """A table of (orders or 1, samples or 1), made to broadcast against `values`."""
        shape = [1] * self.values.ndim
        shape[0], shape[self.dim] = table.shape
        return cast(table, self.values.dtype).reshape(shape)

    def deliver(self, result: Tensor) -> Tensor:
        """A result for every order, in the shape, dtype and place that the caller expects."""
        if self.dtype.is_complex:
            result = torch.complex(*result.unbind(-1))
        result = cast(result if self.several else result.squeeze(0), self.dtype)
        return result if result.device == self.device else result.to(self.device)


def read_samples(
    y: Any, grid: Any, order: Any, dim: int, *, names: tuple[str, str], most: float
) -> Samples:
    """Check an operator's arguments. `names` are its grid's and order's; `most` caps the order."""
    y = as_tensor("y", y)
    if y.ndim == 0:
        raise ValueError("y must have an axis of samples, but it is a single number")
    if not isinstance(dim, int | np.integer):
        raise TypeError(f"dim must be an integer, not {type(dim).__name__}")
    if not -y.ndim <= dim < y.ndim:
        raise ValueError(f"dim is {dim}, but y has shape {tuple(y.shape)}")
    count = y.shape[dim]
    if not 2 <= count <= MOST_STEPS:
        raise ValueError(f"y needs from 2 to {MOST_STEPS:,} samples along dim, but has {count:,}")

    dtype = y.dtype if y.is_floating_point() or y.is_complex() else torch.float64
    device = y.device if has_kernels(y.device) else torch.device("cpu")
    values = cast(y.to(device), torch.promote_types(dtype, torch.float32))
    if values.is_complex():
        values = torch.view_as_real(values.resolve_conj())
    orders, lowest, highest = _read_orders(order, names[1], most, device)
    return Samples(
        values.unsqueeze(0),
        int(dim) % y.ndim + 1,
        _read_grid(grid, names[0], count, device),
        orders.reshape(-1),
        lowest,
        highest,
        orders.ndim == 1,
        dtype,
        y.device,
    )


def _vector(name: str, value: Any) -> Tensor:
    tensor = real_tensor(name, value)
    if tensor.ndim > 1:
        raise ValueError(f"{name} must be a number or 1-D, but has shape {tuple(tensor.shape)}")
    return tensor


def _read_orders(
    order: Any, name: str, most: float, device: torch.device
) -> tuple[Tensor, float, float]:
    if isinstance(order, float) or type(order) is int:  # a copy to the device would wait
        orders = torch.full((), order, dtype=torch.float64, device=device)
        lowest = highest = order
    else:
        orders = _vector(name, order)
        if orders.numel() == 0:
            raise ValueError(f"{name} holds no orders")
        if not can_read(orders):
            return orders.to(device).double(), 0.0, most
        lowest, highest = extremes(orders)
    if not (lowest > 0 and highest <= most and math.isfinite(highest)):
        allowed = f"in (0, {most:g}]" if math.isfinite(most) else "positive and finite"
        raise ValueError(f"{name} must be {allowed}, but holds {highest if lowest > 0 else lowest}")
    return orders.to(device).double(), lowest, highest


def _read_grid(grid: Any, name: str, count: int, device: torch.device) -> Grid:
    if isinstance(grid, float):
        return _even_grid(grid, name, count)
    points = _vector(name, grid)
    if points.requires_grad and torch.is_grad_enabled():
        raise ValueError(f"this operator has no gradient in {name}: pass {name}.detach()")
    if not can_read(points):
        raise ValueError(f"a CUDA graph cannot read {name}: pass the grid's spacing as a number")
    if points.ndim == 0:
        return _even_grid(float(points), name, count)
    if len(points) != count:
        raise ValueError(f"{name} has {len(points)} points, but y has {count} samples along dim")

    if not points.is_floating_point():  # float64 would round large counts of nanoseconds
        points = (points.long() - points[0].long()).to(device).double()
    rounding = torch.finfo(points.dtype).eps
    points = (points if has_kernels(points.device) else points.cpu()).double()
    first, last = points[:: count - 1].cpu().unbind()
    start, end = first.item(), last.item()
    span = end - start
    if not 0 < span < math.inf:
        raise ValueError(f"{name} must be finite and increasing, but runs from {start} to {end}")

    # Points that differ from an even grid by their own rounding are that grid.
    even = torch.linspace(start, end, count, dtype=torch.float64, device=points.device)
    if even.sub_(points).abs_().max().item() <= min(
        2 * rounding * max(-start, end), span / (count - 1) / 4
    ):
        return _even_grid(span / (count - 1), name, count)

    steps = points.diff()
    shortest = steps.min().item()
    if not shortest > 0:
        at = int((steps > 0).int().argmin())
        raise ValueError(
            f"{name} must be finite and increasing, but {name}[{at + 1}] is not above {name}[{at}]"
        )
    if span > WIDEST_GRID * shortest:
        raise ValueError(f"{name} spans more than {WIDEST_GRID:g} of its shortest step, {shortest}")
    return Grid(shortest, span, points.to(device))


def _even_grid(h: float, name: str, count: int) -> Grid:
    positive_number(f"{name}, as a spacing,", h)
    return Grid(h, h * (count - 1))
