"""Polynomial right-hand sides in the states, the inputs and time.

    model = Polynomial(exponents=[[0, 0], [1, 0]], chosen=[[True, True]])  # D^alpha u = p0 + p1 u
    simulation = Simulation(data, model.make_f, coefficients)
    fitted = simulation.fit(simulation.unknowns(coefficients, alpha=0.8))
    fitted.values.parameters, fitted.stderr.alpha, fitted.solution.cost

Fits go fastest on data whose span of time and whose states are of size 1.
"""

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
    """A sum of monomials for each state.

    Args:
        exponents: (terms, states + inputs + 1): each term's powers, with that of time last.
        chosen: (states, terms): which terms each equation has. The parameters are the
            coefficients of its true entries, row by row.
    """

    def __init__(self, exponents: ArrayLike, chosen: ArrayLike) -> None:
        self.exponents, self.chosen = np.array(exponents, dtype=int), np.array(chosen, dtype=bool)

    def terms(self, variables: Array) -> Array:
        return monomials(variables, self.exponents)

    def matrix(self, parameters: Array) -> Array:
        """The coefficients as (states, terms)."""
        matrix = np.zeros(self.chosen.shape)
        matrix[self.chosen] = parameters
        return matrix

    def make_f(self, parameters: torch.Tensor) -> Callable[..., torch.Tensor]:
        """f(t, y[, u]), in ops that the compiled solver runs."""
        used = self.chosen.any(0) if self.chosen.any() else np.arange(self.chosen.shape[1]) == 0
        places = self.matrix(np.arange(1.0, len(parameters) + 1))[:, used].T.astype(int)
        weights = torch.cat([parameters.new_zeros(1), parameters])[torch.from_numpy(places.copy())]
        first, *others = _factors(self.exponents[used])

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
