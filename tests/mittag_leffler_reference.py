"""The Mittag-Leffler function in mpmath, from its two series. No quadrature is involved."""

import cmath
import sys

import mpmath as mp
import numpy as np


def reference(z, alpha, beta=1.0):
    """E(z) to 30 digits or so, as an mpmath number."""
    with mp.workdps(50):
        z, alpha, beta = mp.mpmathify(z), mp.mpf(alpha), mp.mpf(beta)
        radius = abs(z) ** (1 / alpha)
        if radius > 80 + 4 * abs(beta):
            return _asymptotic(z, alpha, beta, radius)
    with mp.workdps(45 + int(radius)):
        total, power, k = 0, 1, 0
        while True:
            term = power * mp.rgamma(alpha * k + beta)
            total, power, k = total + term, power * z, k + 1
            if alpha * k + beta > radius + alpha + 1 and abs(term) <= 1e-35 * abs(total):
                return total


def _asymptotic(z, alpha, beta, radius):
    total = 0
    for sheet in range(-6, 7):
        turns = (mp.arg(z) / mp.pi + 2 * sheet) / alpha
        if -1 < turns <= 1:
            s = radius * mp.expjpi(turns)
            total += mp.exp(s) * s ** (1 - beta) / alpha
    for k in range(1, int(radius / alpha)):
        total -= z**-k * mp.rgamma(beta - alpha * k)
        bound = abs(z) ** -k * mp.gamma(max(alpha * k + 1 - beta, 1))
        if bound < 1e-35 * abs(total) or bound < mp.mpf("1e-400"):
            break
    return total


def _error(value, exact, unit):
    if max(abs(mp.re(exact)), abs(mp.im(exact))) > sys.float_info.max:
        return 0.0 if cmath.isinf(value) and not cmath.isnan(value) else np.inf
    return float(abs(value - exact) / unit) if cmath.isfinite(value) else np.inf


def scaled_error(value, z, alpha, beta):
    """The error relative to max(1, |E|)."""
    exact = reference(z, alpha, beta)
    return _error(value, exact, max(1, abs(exact)))


def relative_error(value, z, alpha, beta):
    exact = reference(z, alpha, beta)
    return _error(value, exact, max(sys.float_info.min, abs(exact)))


def disc_points(count):
    """z, alpha and beta. Half have |z|^(1 / alpha) below 30, where the poles meet the contour."""
    random = np.random.default_rng(0)
    alpha, beta = random.uniform(0.1, 2, count), random.uniform(-1, 3, count)
    radius = random.uniform(0, 50, count)
    radius[::2] = np.minimum(50, 10 ** (random.uniform(-2, 1.5, count) * alpha))[::2]
    return radius * np.exp(1j * random.uniform(-np.pi, np.pi, count)), alpha, beta


def negative_axis_points(count):
    """z, alpha and beta. Half have alpha close to 1, where E is far below its integrand."""
    random = np.random.default_rng(1)
    alpha = random.uniform(0.1, 1, count)
    alpha[::2] = 1 - 10 ** random.uniform(-17, -1, count)[::2]
    beta = np.choose(random.integers(4, size=count), [1.0, 1.0, alpha, 2.0])
    return -(10 ** random.uniform(-1, 6, count)), alpha, beta
