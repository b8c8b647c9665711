"""A fractional differential equation as a module, with its order among its parameters."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .._solver.solve import solve
from .._solver.structure import Layout, is_structured
from .arguments import float_array, read_alpha_bounds

STEP_OPTIONS = ("method", "h", "rtol", "atol", "breakpoints", "max_step")
_OPTIONS = (*STEP_OPTIONS, "native", "dtype", "progress")
_SMALLEST_ORDER = 0.01  # stands for a lower bound of 0


class NeuralFDE(nn.Module):
    """D^alpha y = f(t, y). Calling it solves the equation.

    Its `state_dict` holds `order`, or `order.*` for a network, and `f.*`.

    Args:
        f: Any module or function that `solve` takes.
        alpha: The order, or where learning it starts: a number, one for each component of the
            state (each member, of a tuple or dict), or a module from (n, 1) times to (n, 1)
            numbers, which a sigmoid takes into the bounds.
        learn_alpha: False keeps the order as it is.
        alpha_bounds: The order stays between these, whatever the optimiser does. Above 1 it needs
            `dy0`.
        options: For `solve`: method, h, rtol, atol, breakpoints, max_step, native, dtype, progress.
    """

    order: Tensor | nn.Module

    def __init__(
        self,
        f: Callable[..., Any],
        alpha: Any = 0.99,
        *,
        learn_alpha: bool = True,
        alpha_bounds: tuple[float, float] = (0.0, 1.0),
        **options: Any,
    ) -> None:
        super().__init__()
        if not callable(f):
            raise TypeError(f"f must be callable, not {type(f).__name__}")
        if unknown := sorted(options.keys() - _OPTIONS):
            raise TypeError(f"NeuralFDE has no option {unknown[0]!r}; solve's are {list(_OPTIONS)}")
        self.f, self.options = f, options
        low, high = read_alpha_bounds(alpha_bounds)
        if isinstance(alpha, nn.Module):
            if high > 1:
                raise ValueError(f"an order that varies needs alpha_bounds up to 1, not {high}")
            self.alpha_bounds = low or min(_SMALLEST_ORDER, high / 2), high
            self.order = alpha if learn_alpha else alpha.requires_grad_(False)
            return
        values = float_array("alpha", alpha)
        if not learn_alpha and (low, high) == (0, 1):  # the default bounds are for learnt orders
            high = 2.0
        if not (values.size and values.min() > 0 and low <= values.min() <= values.max() <= high):
            raise ValueError(
                f"alpha must be positive and within alpha_bounds, ({low:g}, {high:g}), not {alpha}"
            )
        self.alpha_bounds = low or min(_SMALLEST_ORDER, float(values.min())), high
        like = next(self.parameters_of_f(), alpha)
        if not (isinstance(like, Tensor) and like.is_floating_point()):
            like = torch.empty(0)
        self.order = nn.Parameter(like.new_tensor(values), requires_grad=learn_alpha)

    @property
    def alpha(self) -> Any:
        """The order: a tensor, or a function of time where it is a network."""
        if isinstance(self.order, nn.Module):
            return self._alpha_at
        # Beyond a bound the order is mirrored: a clamp would lose its gradient there for good.
        nearest = _clamped(self.order, *self.alpha_bounds)
        return _clamped(nearest + (nearest - self.order), *self.alpha_bounds)

    def _alpha_at(self, t: Any) -> Tensor:
        assert isinstance(self.order, nn.Module)
        low, high = self.alpha_bounds
        t = torch.as_tensor(t)
        t = t.to(next(self.order.parameters(), t))
        share = self.order(t.reshape(-1, 1)).sigmoid()
        if share.numel() != t.numel():
            raise ValueError(f"alpha must give one order for each time, not {tuple(share.shape)}")
        return _clamped(low + (high - low) * share, low, high).reshape(t.shape)

    def forward(self, t: Any, y0: Any, u: Any = None, dy0: Any = None, **options: Any) -> Any:
        """The solution at `t`, as `solve` gives it. `options` are `t0`, or replace the model's.

        As `y0` is often data, it is brought to the dtype and device of f's weight matrices.
        """
        like = next((p for p in self.parameters_of_f() if p.ndim > 1), None)
        alpha = self.alpha
        if is_structured(y0):
            layout = Layout(y0)
            y0 = layout.build(_like(x, like) for x in layout.members(y0))
            if isinstance(alpha, Tensor) and alpha.numel() > 1:
                if alpha.shape != (count := len(layout.shapes),):
                    raise ValueError(
                        f"alpha must be one number, or one for each of the {count} members of y0, "
                        f"not shape {tuple(alpha.shape)}"
                    )
                alpha = layout.build(alpha)
        else:
            y0 = _like(y0, like)
        return solve(self.f, t, y0, alpha, u=u, dy0=dy0, **(self.options | options))

    def parameters_of_f(self) -> Iterator[Tensor]:
        return self.f.parameters() if isinstance(self.f, nn.Module) else iter(())

    def parameters_of_order(self) -> Iterator[Tensor]:
        return self.order.parameters() if isinstance(self.order, nn.Module) else iter([self.order])

    def extra_repr(self) -> str:
        shown = dict(self.options)
        if isinstance(self.order, Tensor) and not self.order.is_meta:
            shown = {"alpha": self.alpha.detach().cpu().double().numpy().round(4), **shown}
        return ", ".join(f"{name}={value}" for name, value in shown.items())


def _like(y0: Any, like: Tensor | None) -> Any:
    if like is None:
        return y0
    return (y0 if isinstance(y0, Tensor) else torch.from_numpy(float_array("y0", y0))).to(like)


def _clamped(x: Tensor, low: float, high: float) -> Tensor:
    """`x.clamp`, but a value at a bound keeps its gradient, which it loses from torch 2.14 on."""
    nearest = x.detach().clamp(low, high)
    return torch.where(nearest == x, x, nearest)
