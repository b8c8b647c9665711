"""What happened in a training run."""

import dataclasses
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from .figures import Target, as_text, finished, new_figure

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from .order import OrderEstimate


@dataclasses.dataclass(eq=False, repr=False)
class History:
    """The first four lists have an entry for each epoch, taken before its step on the whole data.

    Attributes:
        loss: The mean squared error.
        alpha: The order: a number, a list for an order per component, or a network's values at the
            start, the middle and the end of the data.
        alpha_grad: The loss's gradient in the order, before any clipping; for a network, its norm.
            It is 0 for an order that is not learnt.
        stage: "pretrain", "joint", "clip", or, with the order held, "weights" and then "refine".
        notes: What `train` decided, and why.
        solver: The steps of the last epoch.
        estimate: What `estimate_order` found, under "identify".
        y0: The initial state that was trained from, (batch, dim): predict from this one.
        stopped: "interrupted" or "diverged" if the run ended early, else None.
    """

    strategy: str
    y0: torch.Tensor
    loss: list[float] = dataclasses.field(default_factory=list)
    alpha: list[Any] = dataclasses.field(default_factory=list)
    alpha_grad: list[Any] = dataclasses.field(default_factory=list)
    stage: list[str] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)
    solver: str = ""
    estimate: "OrderEstimate | None" = None
    stopped: str | None = None

    def add(self, loss: float, alpha: Any, alpha_grad: Any, stage: str, solver: str) -> None:
        self.alpha.append(alpha)
        self.alpha_grad.append(alpha_grad)
        self.stage.append(stage)
        self.loss.append(loss)
        self.solver = solver

    def __len__(self) -> int:
        return len(self.loss)

    def __repr__(self) -> str:
        summary = f"{len(self)} epochs of {self.strategy!r}"
        if self.loss:
            summary += (
                f": loss {self.loss[-1]:.3g}, lowest {min(self.loss):.3g}, "
                f"alpha {format_order(self.alpha[-1])}; solver: {self.solver}"
            )
        return "\n".join([summary, *self.notes])

    def plot(
        self,
        path: Target = None,
        *,
        axes: Any = None,
        label: str | None = None,
    ) -> "Figure":
        """Draws the loss, the order and its gradient, and saves them to `path` if there is one.

        A dotted line marks each change of stage.
        To compare runs, draw each on the same three `axes` with its own `label`.
        """
        if axes is None:
            axes = new_figure(path, 12, 3.5).subplots(1, 3)
        curves = {"loss": self.loss, "order": self.alpha, "gradient in the order": self.alpha_grad}
        switches = [at for at in range(1, len(self)) if self.stage[at] != self.stage[at - 1]]
        for axis, (title, values) in zip(axes, curves.items(), strict=True):
            line, *_ = axis.plot([np.ravel(value) for value in values], linewidth=1)
            if label:  # a legend skips a label that begins with an underscore
                line.set_label(as_text(" " * label.startswith("_") + label))
            for switch in switches:
                axis.axvline(switch, color=line.get_color(), linestyle=":", linewidth=1)
            axis.set(xlabel="epoch", title=title)
        if any(self.loss):
            axes[0].set_yscale("log")
        if label:
            axes[0].legend()
        return finished(axes[0].figure, path)


def format_order(alpha: Any) -> str:
    return " ".join(f"{value:.4f}" for value in np.ravel(alpha)[:4]) + " ..." * (np.size(alpha) > 4)
