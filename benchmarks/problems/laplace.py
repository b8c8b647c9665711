"""Solutions of D^alpha y = forcing - k y, for alpha <= 1 and k > 0, by Laplace inversion.

The contour is from Trefethen, Weideman and Schmelzer, "Talbot quadratures and rational
approximations", BIT 46 (2006). Arguments are (directions, times, terms), with complex steps.
"""

import numpy as np

NODES = (28, 32, 30, 34)  # by level; with more, rounding grows


def response(power: int, lag, alpha, k, level: int) -> np.ndarray:
    """The inverse of s^-power / (s^alpha + k): the response to a step (1) or to a ramp (2)."""
    count = NODES[level]
    theta = (np.arange(count // 2) + 0.5) * 2 * np.pi / count
    cot = 1 / np.tan(0.6407 * theta)
    z = count * (0.5017 * theta * cot - 0.6122 + 0.2645j * theta)
    dz = 0.5017 * (cot - 0.6407 * theta * (1 + cot**2)) + 0.2645j
    weights = -2j * np.exp(z) * dz / z**power

    begun = lag[0].real > 0
    t = np.where(begun, lag[0].real, 1.0)[..., None]
    order = alpha[0].real[..., None]
    s_alpha = z**order * t**-order
    transfer = 1 / (s_alpha + k[0].real[..., None])

    def invert(transform):
        return begun * t[..., 0] ** (power - 1) * (transform @ weights).real

    by_order = -invert(transfer**2 * s_alpha * (np.log(z) - np.log(t))) * alpha.imag
    if np.all(order == 1):  # the contour's rounding would hide what has decayed exponentially
        step = -np.expm1(-k * (begun * lag)) / k
        return (step if power == 1 else (begun * lag - step) / k) + 1j * by_order
    by_lag, by_rate = invert(transfer * z / t) * lag.imag, -invert(transfer**2) * k.imag
    return invert(transfer) + 1j * (by_order + by_lag + by_rate)


def relaxation(t, p, level: int) -> np.ndarray:
    """The solution without forcing."""
    return p.y0 * (1 - p.k * response(1, t, p.alpha, p.k, level))


def driven(t, p, level: int, power: int, onsets, sizes) -> np.ndarray:
    """The solution under a sum of steps (power 1) or of ramps (2), begun at `onsets`."""
    terms = sizes * response(power, t - onsets, p.alpha, p.k, level)
    return terms.sum(-1, keepdims=True)
