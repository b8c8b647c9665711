"""The operations that a problem's f may use, in torch for `solve` and in NumPy for references.

References differentiate by the complex step: df/dx = Im f(x + i STEP) / STEP, exact to rounding.
"""

from types import SimpleNamespace

import numpy as np
import torch

STEP = 1e-200  # its square underflows, so an exact zero stays one

TORCH = SimpleNamespace(
    **{
        name: getattr(torch, name)
        for name in ("sin", "cos", "exp", "tanh", "sqrt", "log", "relu", "abs", "clamp", "where")
    },
    above=torch.gt,
    linear=torch.nn.functional.linear,
    join=lambda *columns: torch.cat(columns, -1),
)


class ComplexOperations:
    """Notes in `switches` every quantity whose sign chooses a branch."""

    sin, cos, exp, tanh, where = map(staticmethod, (np.sin, np.cos, np.exp, np.tanh, np.where))

    def __init__(self) -> None:
        self.switches: list[np.ndarray] = []

    def sqrt(self, x):
        return np.sqrt(np.where(x.real > 0, x, np.nan))

    def log(self, x):
        return np.log(np.where(x.real > 0, x, np.nan))

    def above(self, x, level):
        self.switches.append(np.real(x - level))
        return self.switches[-1] > 0

    def relu(self, x):
        return np.where(self.above(x, 0), x, 0)

    def abs(self, x):
        return np.where(self.above(x, 0), x, -x)

    def clamp(self, x, low, high):
        return np.where(self.above(x, high), high, np.where(self.above(x, low), x, low))

    def linear(self, x, weight):
        return (weight @ x[..., None])[..., 0]

    def join(self, *columns):
        return np.concatenate(np.broadcast_arrays(*columns), -1)


def perturb(tensors: dict[str, np.ndarray], learnt: list[str], spare: int) -> SimpleNamespace:
    """The tensors as (directions, 1, ...): `spare` plain copies, then one for each learnt entry."""
    count = spare + sum(tensors[name].size for name in learnt)
    moved = {name: value[None, None] for name, value in tensors.items()}
    first = spare
    for name in learnt:
        value = tensors[name]
        directions = np.eye(count, value.size, -first).reshape(count, 1, *value.shape)
        moved[name] = value + 1j * STEP * directions
        first += value.size
    return SimpleNamespace(**moved)
