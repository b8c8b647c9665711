"""Measured curves: how an ODE model of them is evaluated, simulated and drawn."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from ..._learning.arguments import Array
from ..._learning.data import Data
from ..._learning.figures import draw_curves, height_of_curves
from ..._learning.prediction import Predictor
from ..._solver.errors import SolverError
from ..equation import Model
from ..result import Setting
from ..terms import Library


def right_hand_side(
    library: Library, names: Sequence[str], weights: torch.Tensor, units: Array, t0: float
) -> Callable[..., torch.Tensor]:
    """f(t, y[, inputs]) = terms @ weights, in ops that the compiled solver runs.

    `names` and `units` are those of the states, the inputs and last the time, which runs from t0.
    """
    used = [(index, name) for index, name in enumerate(names) if name in library.variables]
    scales = torch.from_numpy(units)

    def f(t: torch.Tensor, y: torch.Tensor, *inputs: torch.Tensor) -> torch.Tensor:
        values = torch.cat([y, *inputs, t], 1) * scales
        variables = {name: values[:, index : index + 1] for index, name in used}
        if "t" in variables:
            variables["t"] = variables["t"] + t0
        terms = [
            term(variables) if term.variables else torch.ones_like(t) * term({}) for term in library
        ]
        return torch.cat(terms, 1) @ weights

    return f


@dataclasses.dataclass(frozen=True, eq=False)
class Curves(Setting):
    kind = "curves"

    t: Array  # (batch, times)
    y: Array  # (batch, times, dim)
    inputs: Array | None
    t0: float
    names: list[str]
    input_names: list[str]
    ndim: int  # of y as it was given

    @classmethod
    def of(cls, data: Data) -> "Curves":
        names = list(data.names), list(data.input_names)
        return cls(data.t, data.y, data.inputs, data.t0, *names, data.ndim)

    @property
    def _data(self) -> Data:
        names = tuple(self.names), tuple(self.input_names)
        return Data(self.t, self.y, self.inputs, self.t0, None, *names, self.ndim)

    def simulate(  # type: ignore[override]
        self, model: Model, library: Library, t: Any = None, *, y0: Any = None, inputs: Any = None
    ) -> Array:
        return self._predictor(model, library)(t, y0, inputs)

    def plot(self, model: Model | None, library: Library, figure: Any) -> None:
        try:
            predictor = None if model is None else self._predictor(model, library)
        except SolverError:
            predictor = None
        figure.set_figheight(height_of_curves(self._data))
        draw_curves(figure, self._data, predictor)

    def _predictor(self, model: Model, library: Library) -> Predictor:
        alpha = np.array([equation.alpha for equation in model.equations], dtype=np.float64)
        dy0 = model.details.get("dy0", np.zeros(model.start.shape))
        return Predictor(self._data, self._function(model, library), alpha, model.start, dy0)

    def _function(self, model: Model, library: Library) -> Callable[..., torch.Tensor]:
        names = [*self.names, *self.input_names, "t"]
        used = Library(
            term for term in library if any(term.name in each.terms for each in model.equations)
        )
        if rates := [name for name in used.variables if name not in names]:
            raise SolverError(f"an equation with {rates[0]} on its right cannot be simulated")
        used = used or Library(["1"])
        weights = [[each.terms.get(name, 0.0) for each in model.equations] for name in used.names]
        matrix = torch.tensor(weights, dtype=torch.float64)
        return right_hand_side(used, names, matrix, np.ones(len(names)), 0.0)
