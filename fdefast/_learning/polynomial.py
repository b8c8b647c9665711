"""Polynomial right-hand sides in the states, the inputs and time."""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import ArrayLike

from .arguments import Array


def monomials(variables: Array, exponents: ArrayLike) -> Array:
    """From (..., variables) to (..., terms), for exponents of shape (terms, variables)."""
    padded = np.concatenate([np.ones_like(variables[..., :1]), variables], -1)
    first, *others = _factors(np.asarray(exponents))
    terms = padded[..., first]
    for factor in others:
        terms *= padded[..., factor]
    return terms


class Polynomial:
    """The same monomials for each state. The parameters are their coefficients, state by state.

    Each of `exponents` holds a term's powers of the states, of the inputs and last of time.
    """

    def __init__(self, exponents: list[tuple[int, ...]]) -> None:
        self.exponents = exponents

    def make_f(self, parameters: torch.Tensor) -> Callable[..., torch.Tensor]:
        """f(t, y[, u]), in ops that the compiled solver runs."""
        weights = parameters.reshape(-1, len(self.exponents)).T.contiguous()
        first, *others = _factors(np.array(self.exponents))

        def f(t: torch.Tensor, y: torch.Tensor, *u: torch.Tensor) -> torch.Tensor:
            variables = torch.cat([torch.ones_like(t), y, *u, t], 1)
            terms = variables[:, first]
            for factor in others:
                terms = terms * variables[:, factor]
            return terms @ weights

        return f


def _factors(exponents: np.ndarray) -> list[list[int]]:
    """For each place in a product, every term's variable there. Variable 0 is the constant 1."""
    table = np.zeros((max(exponents.sum(1).max(), 1), len(exponents)), dtype=int)
    for term, powers in enumerate(exponents):
        table[: powers.sum(), term] = np.repeat(np.arange(1, len(powers) + 1), powers)
    return table.tolist()
