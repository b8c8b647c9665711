"""A user's function, seen along one of its inputs, and the intervals that it is integrated over."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .._arguments import can_branch_on, cast
from .._kernels.quadrature import place_nodes
from .._torch_internals import is_inside_torch_func
from .slope_check import ExitWatch, require_true_slopes


def rows_per_call(device: torch.device) -> int:
    """Bounds the memory of one call of the function. A CPU gains from staying in its cache."""
    return 2**16 if device.type == "cpu" else 2**21


class Intervals(NamedTuple):
    """Segments parallel to one input axis, by the rows of inputs at their ends."""

    first: Tensor  # (count, inputs)
    last: Tensor
    length: Tensor  # (count,)

    def take(self, index: Tensor) -> "Intervals":
        return Intervals(*(x.index_select(0, index) for x in self))

    def pieces(self, rows_each: int) -> list["Intervals"]:
        step = max(1, rows_per_call(self.length.device) // rows_each)
        if len(self.length) <= step:
            return [self]
        return [Intervals(*piece) for piece in zip(*(x.split(step) for x in self), strict=True)]

    def before_end(self, fractions: Tensor, share: Tensor | None) -> Tensor:
        """Rows that go back from the end by `fractions` of each interval, or of its `share`."""
        span = self.first - self.last
        return place_nodes(self.last, span if share is None else span * share[:, None], fractions)


class Integrand:
    """Maps rows of inputs to rows of outputs, and to their integer derivatives along `axis`."""

    def __init__(
        self,
        fn: Callable[[Tensor], Tensor],
        axis: int,
        takes_rows: bool,
        intervals: Intervals,
        highest: int,
    ):
        """Raises if autograd misses a part of the derivatives up to the `highest`."""
        self._fn, self._takes_rows, self.axis = fn, takes_rows, axis
        # One call shows the shape of a result, and whether fn holds tensors that want gradients.
        rows, watch = intervals.last[:2].detach().clone(), ExitWatch()
        sample = self._call(rows, watch if highest else None)
        self.shape, self._is_trainable = sample.shape[1:], sample.requires_grad
        if watch.has_seen_exit:
            require_true_slopes(lambda x: self.derivatives(x, highest), *intervals[:2], axis)

    def __call__(self, rows: Tensor, derivative: int) -> Tensor:
        """(..., inputs) to (..., outputs)."""
        return self.derivatives(rows, derivative)[-1]

    def derivatives(self, rows: Tensor, highest: int) -> list[Tensor]:
        flat = rows.flatten(0, -2)
        if highest == 0:
            results = [self._outputs(flat)]
        elif is_inside_torch_func():
            results = self._by_transforms(flat, highest)
        else:
            results = self._by_autograd(flat, highest)
        return [result.reshape(*rows.shape[:-1], self.shape.numel()) for result in results]

    def _call(self, rows: Tensor, watch: ExitWatch | None = None) -> Tensor:
        given = rows if self._takes_rows else rows.squeeze(1)
        result = watch.call(self._fn, given) if watch else self._fn(given)
        if not isinstance(result, Tensor):
            raise TypeError(f"fn must return a tensor, got {type(result).__name__}")
        if result.is_complex():
            raise TypeError("fn must be real: treat its real and imaginary parts as two outputs")
        if result.shape[:1] != rows.shape[:1]:
            raise ValueError(
                f"fn must return one result for each point, but it mapped shape "
                f"{tuple(given.shape)} to {tuple(result.shape)}"
            )
        return cast(result, rows.dtype)

    def _outputs(self, rows: Tensor) -> Tensor:
        return self._call(rows).reshape(len(rows), self.shape.numel())

    def _by_transforms(self, rows: Tensor, highest: int) -> list[Tensor]:
        if highest == 0:
            return [self._outputs(rows)]
        direction = torch.zeros_like(rows)
        direction[:, self.axis] = 1
        lower, slopes, *_ = torch.func.jvp(
            lambda x: self._by_transforms(x, highest - 1), (rows.contiguous(),), (direction,)
        )
        return [*lower, slopes[-1]]

    def _by_autograd(self, rows: Tensor, highest: int) -> list[Tensor]:
        if torch.autograd.forward_ad.unpack_dual(rows).tangent is not None:
            raise NotImplementedError("use torch.func.jvp for forward-mode derivatives")
        keep = torch.is_grad_enabled() and (self._is_trainable or rows.requires_grad)
        with torch.inference_mode(False), torch.enable_grad():
            if not (keep and rows.requires_grad):
                rows = (rows.clone() if rows.is_inference() else rows.detach()).requires_grad_()
            results = [self._outputs(rows)]
            for order in range(1, highest + 1):
                slope = self._slope(results[-1], rows, keep or order < highest)
                if slope is None and order == 1:
                    _require_constant(results[0])
                results.append(torch.zeros_like(results[0]) if slope is None else slope)
        return results if keep else [result.detach() for result in results]

    def _slope(self, outputs: Tensor, rows: Tensor, keep: bool) -> Tensor | None:
        """None where the outputs do not depend on the rows."""
        if not outputs.requires_grad:
            return None
        several = outputs.shape[1] > 1
        # Given the seed itself, autograd imports SymPy, which takes a quarter of a second.
        seed = outputs.new_ones(outputs.shape, requires_grad=True) if several else None
        total = (outputs if seed is None else outputs * seed).sum()
        (pulled,) = torch.autograd.grad(
            total, rows, create_graph=keep or several, allow_unused=True
        )
        if pulled is None:
            return None
        slope = pulled if pulled.shape[1] == 1 else pulled[:, self.axis, None]
        if seed is None:
            return slope
        # The pull-back is linear in its seed, so one more pass gives every output's slope.
        return torch.autograd.grad(slope.sum(), seed, create_graph=keep, materialize_grads=True)[0]


def _require_constant(outputs: Tensor) -> None:
    if can_branch_on(outputs) and (outputs != outputs[:1]).any():
        raise ValueError(
            "fn varies, but autograd cannot follow it from its input: write it in torch "
            "operations, without detach(), or use fdefast.sampled on its values"
        )
