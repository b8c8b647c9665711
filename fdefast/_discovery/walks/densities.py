"""The discovery paper's way with a walk: count its densities, and treat them as a field."""

import numpy as np

from ..._learning.arguments import Array
from ..equation import Equation
from ..fields.data import FieldData
from ..options import Options
from ..surrogate import field_equation
from .fitting import width

_LAGS, _BINS = np.arange(1, 9), 80


def density_equation(tracks: Array, dt: float, options: Options) -> Equation:
    """Time runs from the first lag, since at time 0 all the density is at one point."""
    moves = [(tracks[:, lag:] - tracks[:, :-lag]).ravel() for lag in _LAGS]
    moves = [each[~np.isnan(each)] for each in moves]
    if len(moves[-1]) < 1000:
        raise ValueError('method="surrogate" needs tracks with 1,000 steps or more to count')
    centres, reach = [np.median(moves[0]), np.median(moves[-1])], 5.5 * width(moves[-1])
    edges = np.linspace(min(centres) - reach, max(centres) + reach, _BINS + 1)
    densities = np.array([np.histogram(each, edges)[0] / len(each) for each in moves])
    x, step = (edges[1:] + edges[:-1]) / 2, edges[1] - edges[0]
    field = FieldData(dt * _LAGS.astype(np.float64), x, densities / step, None, dt, None, "u")
    return field_equation(field, options)[0]
