"""Tells noise from misfit in a series: noise has the same power at every frequency."""

from typing import NamedTuple

import numpy as np

from ..._learning.arguments import Array
from ..regression import triangle

_FALSE_ALARMS = 2e-4  # for each band of frequencies
_LEAST_EXCESS = 0.05  # a misfit below this share of the noise's variance does not count


class Spectrum(NamedTuple):
    rms: float
    noise: float  # from the upper half of the frequencies
    is_white: bool
    independent: float  # how many independent values the series is worth


def examine(pieces: list[Array]) -> Spectrum:
    """F-tests of the slowest 2, 4, 8, ... cosine modes of some series against the fastest half."""
    from scipy import fft, special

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


def rough_noise(t: Array, y: Array) -> float:
    """The noise of (batch, times) samples before any fit, from their fourth divided differences."""
    scaled = []
    for times, values in zip(t, y, strict=True):
        seen = ~np.isnan(values)
        if seen.sum() < 5:
            continue
        nodes, window = (
            np.lib.stride_tricks.sliding_window_view(series[seen], 5) for series in (times, values)
        )
        gaps = (nodes[:, :, None] - nodes[:, None]) / (nodes[:, -1] - nodes[:, 0])[:, None, None]
        weights = 1 / (gaps + np.eye(5)).prod(2)
        scaled.append((weights * window).sum(1) / np.linalg.norm(weights, axis=1))
    return 1.48 * float(np.median(np.abs(np.concatenate(scaled)))) if scaled else 0.0


def noise_profile(residual: Array, level: Array, jacobian: Array | None = None) -> Array:
    """Each sample's noise, up to a factor: constant, or sqrt(level^2 + floor^2) if likelier.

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
    priced = [(0, np.ones(level.shape)), (2, np.hypot(level / size, 0.01))]
    priced += [(4, np.hypot(level / size, floor)) for floor in (1.0, 0.3, 0.1, 0.03)]
    return min(priced, key=lambda pair: pair[0] + deviance(pair[1]))[1]
