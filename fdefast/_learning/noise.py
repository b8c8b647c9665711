"""Tells noise from misfit, and estimates its size and how that varies."""

import math
import statistics
from typing import NamedTuple

import numpy as np

from .arguments import Array
from .columns import triangle
from .data import Data

_FALSE_ALARMS = 2e-4  # for each band of frequencies
_LEAST_EXCESS = 0.05  # a misfit below this share of the noise's variance does not count


class Spectrum(NamedTuple):
    rms: float
    noise: float  # from the upper half of the frequencies
    is_white: bool
    independent: float  # how many independent values the series is worth


def examine(series: Array) -> Spectrum:
    """F-tests of the slowest 2, 4, 8, ... cosine modes against the fastest half.

    `series` is (batch, times), with NaN where a value is missing.
    """
    from scipy import fft, special

    pieces = [row[~np.isnan(row)] for row in series]
    powers = np.concatenate([fft.dct(piece, norm="ortho") ** 2 for piece in pieces])
    frequencies = np.concatenate([np.arange(len(piece)) / len(piece) for piece in pieces])
    powers, count = powers[np.argsort(frequencies, kind="stable")], len(powers)
    fast, mean = powers[count // 2 :], powers.mean()
    noise = fast.mean()
    sizes = np.unique(np.minimum(2 ** np.arange(1, count.bit_length()), count // 2))
    slow = np.cumsum(powers)[sizes - 1] / sizes
    limits = special.fdtri(sizes, len(fast), 1 - _FALSE_ALARMS)
    stands_out = (slow > limits * noise) & ((slow - noise) * sizes > _LEAST_EXCESS * noise * count)
    # A fit takes the slowest modes out of its residual, so the narrowest bands say little.
    crowding = max(slow[sizes >= min(16, sizes[-1])].max() / mean, 1) if stands_out.any() else 1
    return Spectrum(float(mean**0.5), float(noise**0.5), not stands_out.any(), count / crowding)


def correlation_length(residuals: Array) -> float:
    """How many neighbouring residuals, of shape (batch, times, dim), count as one.

    That is 1 + 2 (the sum of the autocorrelations, for as long as they stand out from chance).
    """
    series = [
        row[~np.isnan(row)] for row in residuals.swapaxes(1, 2).reshape(-1, residuals.shape[1])
    ]
    length, count = max(map(len, series)), sum(map(len, series))
    power = sum(np.abs(np.fft.rfft(row, 2 * length)) ** 2 for row in series)
    covariances = np.fft.irfft(power)
    correlations = np.append(covariances[1:length] / max(covariances[0], 1e-300), 0)
    return float(1 + 2 * correlations[: np.argmax(correlations < 2 / math.sqrt(count))].sum())


def roughness(data: Data, order: int, share: float) -> Array:
    """Each state's noise before any fit, or infinity where it has too few values.

    It is the size that this share of the divided differences of this order stay below, scaled so
    that white noise gives its standard deviation.
    """
    sizes: list[list[Array]] = [[] for _ in range(data.dim)]
    for row, state in np.argwhere((observed := data.observed).sum(1) > order):
        times, values = (
            np.lib.stride_tricks.sliding_window_view(series[observed[row, :, state]], order + 1)
            for series in (data.t[row], data.y[row, :, state])
        )
        nodes = (times - times[:, :1]) / np.ptp(times, axis=1, keepdims=True)
        weights = np.ones(nodes.shape)
        for shift in range(1, order + 1):
            weights /= nodes - np.roll(nodes, shift, 1)
        sizes[state].append(np.abs((weights * values).sum(1)) / np.linalg.norm(weights, axis=1))
    found = [np.quantile(np.concatenate(each), share) if each else math.inf for each in sizes]
    return np.array(found) / statistics.NormalDist().inv_cdf((1 + share) / 2)


def noise_profile(
    residual: Array, level: Array, jacobian: Array | None = None, evidence: float = 2.0
) -> Array:
    """Each sample's noise, up to a factor: constant, or sqrt(level^2 + floor^2) if likelier.

    The latter must be likelier by `evidence`, in units of chi-square.
    With the fit's `jacobian` at the samples that are not missing, each profile is judged by its
    restricted likelihood. A fit under the wrong weights would otherwise hide the right ones.
    """
    seen = ~np.isnan(residual)
    size = np.abs(level).max()
    if not (size and residual[seen].any()):
        return np.ones(level.shape)
    columns = np.zeros((seen.sum(), 0))
    if jacobian is not None:
        unit = jacobian / np.linalg.norm(jacobian, axis=0).clip(1e-300)
        left, values, _ = np.linalg.svd(unit, full_matrices=False)
        columns = left[:, values > 1e-8][:, : seen.sum() // 2]

    def deviance(profile: Array) -> float:
        rows = np.column_stack([columns, residual[seen]]) / profile[seen, None]
        logs = np.log(np.abs(np.diag(triangle(rows))).clip(1e-300))
        freedom = len(rows) - columns.shape[1]
        return 2 * (freedom * logs[-1] + logs[:-1].sum() + np.log(profile[seen]).sum())

    # Constant noise is the default, and a floor that matters is one more parameter.
    priced = [(0.0, np.ones(level.shape)), (evidence, np.hypot(level / size, 0.01))]
    priced += [(evidence + 2, np.hypot(level / size, floor)) for floor in (1.0, 0.3, 0.1, 0.03)]
    return min(priced, key=lambda pair: pair[0] + deviance(pair[1]))[1]
