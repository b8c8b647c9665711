"""A small network that can serve as a right-hand side."""

import itertools
import numbers
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from .arguments import one_of, whole_number

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": torch.relu,
    "tanh": torch.tanh,
    "elu": functional.elu,
    "gelu": functional.gelu,
    "silu": functional.silu,
    "softplus": functional.softplus,
    "sigmoid": torch.sigmoid,
    "sin": torch.sin,
}


class MLP(nn.Module):
    """A fully connected network, called as f(t, y) or f(t, y, u). It reads [y, t, u].

    Called with one argument, it is a plain network of that argument, such as an order alpha(t).

    Args:
        widths: The size of the state, of each hidden layer, and of the output. The channels for `t`
            and `u` are added to the first, unless it is already the last plus those.
        activation: "relu", "tanh", "elu", "gelu", "silu", "softplus", "sigmoid" or "sin"; or one of
            these for each hidden layer.
        time: Whether the network sees `t`.
        inputs: How many channels `u` has.
    """

    def __init__(
        self,
        widths: Sequence[int],
        activation: str | Sequence[str] = "tanh",
        *,
        time: bool = False,
        inputs: int = 0,
    ) -> None:
        super().__init__()
        sizes = list(widths) if isinstance(widths, Sequence) else []
        if len(sizes) < 2 or not all(isinstance(n, numbers.Integral) and n > 0 for n in sizes):
            raise ValueError(f"widths must list two or more positive integers, not {widths!r}")
        inputs = whole_number("inputs", inputs)
        self.activations = _activation_names(activation, len(sizes) - 2)
        self.time, self.inputs = bool(time), inputs
        if sizes[0] != sizes[-1] + self.time + inputs:
            sizes[0] += self.time + inputs
        self._width = sizes[0]
        self.layers = nn.ModuleList(nn.Linear(*pair) for pair in itertools.pairwise(sizes))

    def forward(self, t: Tensor, y: Tensor | None = None, u: Tensor | None = None) -> Tensor:
        x = t if y is None else self._joined(t, y, u)
        *hidden, last = self.layers
        if x.shape[-1] != self._width:
            state = self._width - self.time - self.inputs
            raise ValueError(
                f"this MLP takes a state of size {state} and {self.inputs} inputs, but got "
                f"{(t if y is None else y).shape[-1]} and {0 if u is None else u.shape[-1]}"
            )
        for layer, name in zip(hidden, self.activations, strict=True):
            x = _ACTIVATIONS[name](layer(x))
        return last(x)

    def _joined(self, t: Tensor, y: Tensor, u: Tensor | None) -> Tensor:
        channels = [t] if self.time else []
        if u is not None:
            channels.append(u if y.ndim <= 2 else u[(slice(None), *[None] * (y.ndim - 2))])
        if y.ndim > 2:
            channels = [channel.expand(*y.shape[:-1], -1) for channel in channels]
        return torch.cat([y, *channels], -1) if channels else y

    def extra_repr(self) -> str:
        return f"activations={self.activations}, time={self.time}, inputs={self.inputs}"


def _activation_names(activation: str | Sequence[str], count: int) -> tuple[str, ...]:
    listed = isinstance(activation, Sequence) and not isinstance(activation, str)
    names = tuple(activation) if listed else (activation,)
    for name in names:
        one_of("activation", name, _ACTIVATIONS)
    if listed and len(names) != count:
        raise ValueError(
            f"activation must name one function for each of the {count} hidden layers, "
            f"not {len(names)}"
        )
    return tuple(map(str, names if listed else names * count))
