"""The ReLUs of a called network with gates for slopes, node by node: see csrc/core/hat_gates.h."""

import numpy as np
import torch

from ..._kernels.native import launch
from ..gates import Gating


class HatGates(Gating):
    """f is called once at each node, from the last to the first."""

    def __init__(self, nodes: np.ndarray) -> None:
        super().__init__()
        self._widths = np.diff(nodes, prepend=nodes[0], append=nodes[-1]).tolist()

    def set_gates(self, node: int) -> None:
        """Once f has been called at the node before, if there is one."""
        calls = self._calls
        own, earlier = calls[-2 if node else -1], calls[-1]
        later, width = calls[0], self._widths[node] + self._widths[node + 1]
        shapes = {tuple([relu.margin.shape for relu in call]) for call in calls}
        for before, relu, after in (
            zip(earlier, own, later, strict=True) if len(shapes) == 1 else ()
        ):
            margins = [_in_working_dtype(x.margin) for x in (before, relu, after)]
            gates = launch(
                "hat_gates",
                margins[1],
                before=margins[0],
                margins=margins[1],
                after=margins[2],
                count=relu.margin.numel(),
                share_before=self._widths[node] / width,
                leak=relu.leak,
            )["gates"]
            relu.slope.data.copy_(gates.view(relu.slope.shape))
        del calls[:-2]


def _in_working_dtype(margin: torch.Tensor) -> torch.Tensor:
    return (margin if margin.dtype is torch.float64 else margin.float()).contiguous()
