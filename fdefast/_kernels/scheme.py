"""What the two drivers of the compiled schemes share: a scheme's tables, and its gradients."""

from dataclasses import dataclass
from typing import Any

import torch

from .native import launch


@dataclass(frozen=True, slots=True)
class Steps:
    """`count` steps of size `h` from `t0`, each with `stages` evaluations of f."""

    t0: float
    h: float
    count: int
    stages: int

    def index(self, evaluation: Any) -> Any:
        """The point of the grid at which an evaluation takes place."""
        return (evaluation + self.stages - 1) // self.stages

    def time(self, index: int) -> float:
        return self.t0 + self.h * index


def history_tables(like: torch.Tensor, alpha: torch.Tensor, steps: int, h: float) -> dict[str, Any]:
    """The arguments that HistoryTables reads, for each order in `alpha`."""
    sizes = {"steps": steps, "orders": alpha.numel()}
    orders = alpha.to(like.device, torch.float64).contiguous()
    tables: dict[str, Any] = launch("history_tables", like, alpha=orders, h=h, **sizes)
    tables.pop("scratch", None)
    return tables | sizes


def scheme_arguments(y0: torch.Tensor, alpha: torch.Tensor, steps: Steps) -> dict[str, Any]:
    arguments = history_tables(y0, alpha, steps.count, steps.h)
    arguments["stages"] = steps.stages
    if alpha.numel() > 1:
        index = torch.arange(alpha.numel(), dtype=torch.int32, device=y0.device)
        arguments["order_index"] = index.view(alpha.shape).expand(y0.shape).contiguous()
    return arguments


def initial_gradients(
    totals: torch.Tensor, shape: torch.Size, needed: tuple[bool, ...]
) -> list[torch.Tensor | None]:
    """The gradients of y0, the drift and alpha. Autograd sums each down to its input's shape."""
    planes = totals.view(3, *shape)
    return [planes[index] if wanted else None for index, wanted in enumerate(needed)]


def refuse_second_derivative() -> None:
    if torch.is_grad_enabled():
        raise NotImplementedError(
            "solve's adjoint cannot be differentiated again (create_graph=True). For second "
            "derivatives, call solve inside torch.func.grad, torch.func.hessian or the like."
        )
