"""Curves and their terms in units where all are of size 1, so that the user's units drop out."""

from collections.abc import Callable

import numpy as np
import torch

from ..._learning.arguments import Array
from ..._learning.data import Data
from ..._learning.noise import roughness
from ..terms import Library
from .setting import right_hand_side


class Scaled:
    """`data` runs over [0, 1], and each term has a root mean square of 1 on it."""

    def __init__(self, given: Data, library: Library) -> None:
        self.given, self.library = given, library
        self.names = [*given.names, *given.input_names, "t"]
        self.is_linear = np.array([term.degree in (0, 1) for term in library])
        self.state_units = _sizes(given.y)
        input_units = np.zeros(0) if given.inputs is None else _sizes(given.inputs)
        self._units = np.concatenate([self.state_units, input_units, [given.span]])
        self.data = data = given.in_units(self.state_units, input_units)
        self.noise, self.filled = np.nan_to_num(roughness(data, 4, 0.5), posinf=0), data.filled
        self._term_units = np.ones(len(library))
        terms = self.terms(data.t, self.filled, data.inputs)
        for index, name in enumerate(library.names):
            if not np.isfinite(terms[..., index]).all():
                raise ValueError(f"the library's term {name!r} is not finite on these data")
        self._term_units = _sizes(terms)

    def terms(self, t: Array, y: Array, inputs: Array | None) -> Array:
        """From scaled (...), (..., dim) and (..., inputs) to (..., terms)."""
        parts = [y, t[..., None]] if inputs is None else [y, inputs, t[..., None]]
        values = np.moveaxis(np.concatenate(parts, -1) * self._units, -1, 0)
        values[-1] += self.given.t0
        with np.errstate(all="ignore"):
            return self.library(dict(zip(self.names, values, strict=True))) / self._term_units

    def make_f(self, chosen: np.ndarray) -> Callable[[torch.Tensor], Callable[..., torch.Tensor]]:
        """For `Simulation`. The parameters belong to the true entries of (dim, terms) `chosen`."""
        used = np.flatnonzero(chosen.any(0)) if chosen.any() else np.array([0])
        places = torch.from_numpy(
            (chosen.cumsum().reshape(chosen.shape) * chosen)[:, used].T.copy()
        )
        library, units = self.library.select(used), torch.from_numpy(self._term_units[used, None])

        def make(parameters: torch.Tensor) -> Callable[..., torch.Tensor]:
            weights = torch.cat([parameters.new_zeros(1), parameters])[places] / units
            return right_hand_side(library, self.names, weights, self._units, self.given.t0)

        return make

    def coefficient_units(self, alpha: Array) -> Array:
        """(dim, terms): what a scaled coefficient of 1 is in the user's units."""
        return (self.state_units / self.given.span**alpha)[:, None] / self._term_units


def _sizes(values: Array) -> Array:
    peaks = np.nanmax(np.abs(values), (0, 1))
    peaks = np.where(peaks > 0, peaks, 1.0)
    sizes = peaks * np.sqrt(np.nanmean((values / peaks) ** 2, (0, 1)))
    return np.where(sizes > 0, sizes, 1.0)
