"""A scheme and its adjoint one row at a time, on buffers and without autograd."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from . import native
from .scheme import Scheme, initial_gradients
from .tableau import Tableau


class Common(NamedTuple):
    """What the backward pass needs of the forward pass."""

    scheme: Scheme
    arguments: dict[str, Any]
    dtype: torch.dtype
    device: torch.device
    shape: torch.Size
    y0: torch.Tensor | None  # where a tableau needs its gradient

    @staticmethod
    def of(scheme: Scheme, y0: torch.Tensor, has_drift: bool) -> "Common":
        arguments = native.fixed(scheme.arguments(y0))
        arguments.update(columns=y0.numel(), has_drift=has_drift)
        learns_table = scheme.coefficients.requires_grad and isinstance(scheme, Tableau)
        start = y0.detach().clone() if learns_table else None
        return Common(scheme, arguments, y0.dtype, y0.device, y0.shape, start)


class Forward:
    """`advance` takes each evaluation in turn, and then `finish` gives the result."""

    def __init__(self, scheme: Scheme, y0: torch.Tensor, drift: torch.Tensor | None) -> None:
        self.common, y0 = Common.of(scheme, y0, drift is not None), y0.detach()
        self.states = native.empty((scheme.outputs, *y0.shape), y0)
        self.states[0] = y0
        own = {"states": self.states, "y0": y0, "drift": drift}
        self._arguments = self.common.arguments | native.fixed(own)
        self._kernel = scheme.kernel + "_step"

    def advance(self, row: int, f: torch.Tensor | None, point: torch.Tensor | None) -> None:
        """Writes the point at which to evaluate f next. It may be `f` itself."""
        arguments, common = self._arguments, self.common
        arguments["f"], arguments["point"], arguments["row"] = f, point, row
        if made := native.run(self._kernel, common.dtype, common.device, arguments):
            arguments |= native.fixed(made)
            self._made = made
        arguments["f"] = arguments["point"] = None

    def finish(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The outputs, (outputs, batch, ...), and their Growth."""
        scheme = self.common.scheme
        for row in range(scheme.evaluations, scheme.rows):
            self.advance(row, None, None)
        growth, self._arguments, self._made = self._made["growth"], {}, {}
        return self.states, growth.view(-1, *self.common.shape)


class Backward:
    """`take`, then `retreat` for each evaluation from the last to the first, then `finish`."""

    def __init__(self, common: Common) -> None:
        self.common, self._arguments = common, dict(common.arguments)
        self._kernel, self._row = common.scheme.kernel + "_step_adjoint", common.scheme.rows
        self._values = None
        if common.y0 is not None:
            self._values = native.empty((common.scheme.evaluations, *common.shape), common.y0)

    def take(self, states_gradient: torch.Tensor | None) -> None:
        """The gradient of the outputs, (outputs, batch, ...). That of the first is left out."""
        self._arguments |= native.fixed({"states_gradient": states_gradient})

    def retreat(
        self,
        row: int,
        point_gradient: torch.Tensor | None,
        f: torch.Tensor | None,
        f_gradient: torch.Tensor | None,
    ) -> None:
        """Writes the gradient of an evaluation. Its value `f` serves that of the coefficients."""
        if self._row > row + 1:
            self._skip_to(row + 1, f_gradient)
        if self._values is not None and f is not None:
            self._values[row], f = f.detach(), None
        arguments, common = self._arguments, self.common
        arguments["point_gradient"], arguments["f_gradient"] = point_gradient, f_gradient
        arguments["f"], arguments["row"], self._row = f, row, row
        if made := native.run(self._kernel, common.dtype, common.device, arguments):
            arguments |= native.fixed(made)
        arguments["f_gradient"] = None  # or autograd would copy it

    def _skip_to(self, row: int, spare: torch.Tensor | None) -> None:
        """Rows that only make outputs, or that a backward pass from within the solve leaves out."""
        if not isinstance(scheme := self.common.scheme, Tableau):
            return  # modes that were never fed are zero already
        if self._values is not None:
            self._values[row:] = 0
        for skipped in range(self._row - 1, row - 1, -1):
            self.retreat(skipped, None, None, spare if skipped < scheme.evaluations else None)

    def finish(self, needed: Sequence[bool]) -> list[torch.Tensor | None]:
        """The gradients of y0, the drift and the coefficients.

        That of y0 lacks what reaches it as the first output and the first argument of f.
        """
        scheme, y0 = self.common.scheme, self.common.y0
        arguments, self._arguments = self._arguments, {}
        wanted = (*needed[:2], needed[2] and y0 is None)
        gradients = initial_gradients(arguments["totals"].tensor, self.common.shape, wanted)
        if needed[2] and isinstance(scheme, Tableau):
            assert y0 is not None and self._values is not None
            memory = arguments["memory"].tensor.view(y0.dtype)
            stride = _plane_stride(y0)
            points = memory.as_strided((scheme.rows, y0.numel()), (stride, 1))
            gradients[2] = scheme.gradient(points, self._values.flatten(1), y0)
        return gradients


def _plane_stride(y0: torch.Tensor) -> int:
    """As Planes::stride in csrc/core/tableau.h."""
    line = 128 // y0.itemsize
    return (-(-y0.numel() // line) | 1) * line
