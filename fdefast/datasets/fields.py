"""Synthetic fields and walks with known equations, each made by another scheme than fits it."""

import functools
import math
from typing import NamedTuple

import numpy as np
import torch

from .._learning.arguments import Array, not_negative
from .._operators.mittag_leffler import mittag_leffler
from .._solver.solve import solve

_POINTS, _TIMES, _END, _PERIOD = 120, 150, 15.0, 30.0


class Field(NamedTuple):
    """`u` is (times, points) on the grid of `t` and `x`, or all three list scattered samples."""

    t: Array
    x: Array
    u: Array
    period: float | None


def advection_diffusion(
    noise: float = 0.0,
    samples: int | None = None,
    seed: int = 0,
    *,
    alpha: float = 0.8,
    beta: float = 1.7,
    velocity: float = 1.0,
    diffusion: float = 0.5,
) -> Field:
    """The exact solution of `D_t^alpha u = -velocity u_x + diffusion D_x^beta u`, of period 30.

    The defaults give the discovery paper's field: a Gaussian hump, on 150 times by 120 points.

    Args:
        noise: Each value is multiplied by `1 + noise * U(-1, 1)`.
        samples: Keep only this many values, drawn at random from the grid.
    """
    t, x = _periodic_grid()
    ik = 2j * np.pi * np.fft.rfftfreq(_POINTS, _PERIOD / _POINTS)
    decay = mittag_leffler((diffusion * ik**beta - velocity * ik) * t[:, None] ** alpha, alpha)
    u = np.fft.irfft(np.fft.rfft(_hump()) * decay)
    random = np.random.default_rng(seed)
    u = u * (1 + not_negative("noise", noise) * random.uniform(-1, 1, u.shape))
    return _subsample(Field(t, x, u, _PERIOD), samples, random)


def integer_field(noise: float = 0.0, samples: int | None = None, seed: int = 0) -> Field:
    """`advection_diffusion` for `u_t = -u_x + 0.25 u_xx`."""
    return advection_diffusion(noise, samples, seed, alpha=1.0, beta=2.0, diffusion=0.25)


def burgers(noise: float = 0.0, samples: int | None = None, seed: int = 0) -> Field:
    """`D_t^0.8 u = -u u_x + 0.3 D_x^1.7 u`, from a fifth of `advection_diffusion`'s hump.

    The noise is Gaussian, and `noise` is its share of the field's standard deviation.
    """
    return _with_gaussian_noise(Field(*_periodic_grid(), _burgers(), _PERIOD), noise, samples, seed)


def bounded_field(noise: float = 0.0, samples: int | None = None, seed: int = 0) -> Field:
    """The exact solution of `D_t^0.8 u = -u_x + 0.5 u_xx` on [0, 15], with noise as in `burgers`.

    It starts from `10 exp(-(x - 6)^2 / 3)`, with `u = 0` on the left and `u_x = 0` on the right.
    """
    from scipy.special import wofz

    length = 15.0
    t, x = np.linspace(0, _END, _TIMES), np.linspace(0, length, _POINTS)
    # The modes are exp(x) sin(kx), with tan(k length) = -k.
    turns = np.pi * np.arange(1, 2001)
    k = turns / length
    for _ in range(20):
        k = (turns - np.arctan(k)) / length
    # The integral of exp(-x) sin(kx) times the hump over x > 0, in closed form.
    overlap = 5 * math.sqrt(3 * math.pi) * math.exp(-12) * wofz(math.sqrt(3) * (k - 3j) / 2).imag
    weights = overlap / (length / 2 - np.sin(2 * k * length) / (4 * k))
    decay = mittag_leffler(-(1 + k**2) / 2 * t[:, None] ** 0.8, 0.8)
    u = np.exp(x) * ((weights * decay) @ np.sin(k[:, None] * x))
    u[0] = 10 * np.exp(-((x - 6) ** 2) / 3)
    return _with_gaussian_noise(Field(t, x, u, None), noise, samples, seed)


def levy_walk(
    steps: int = 10_000,
    tracks: int | None = None,
    seed: int = 0,
    *,
    beta: float = 1.8,
    diffusion: float = 0.5,
    skew: float = 1.0,
    velocity: float = 0.0,
    dt: float = 1.0,
) -> Array:
    """Positions, from 0, of a particle with stable jumps: `(steps + 1,)` or `(tracks, steps + 1)`.

    For `beta > 1` its density obeys
    `u_t = -velocity u_x + diffusion ((1 + skew) D_x^beta u + (1 - skew) D_-x^beta u) / 2`;
    below 1, `diffusion` enters with a minus sign. The defaults give the discovery paper's walk.
    """
    from scipy.stats import levy_stable

    if not 0 < beta <= 2 or beta == 1:
        raise ValueError(f"beta must be in (0, 2] and not 1, got {beta}")
    scale = (dt * diffusion * abs(math.cos(math.pi * beta / 2))) ** (1 / beta)
    shape = (steps,) if tracks is None else (tracks, steps)
    random = np.random.default_rng(seed)
    jumps = levy_stable.rvs(beta, skew, velocity * dt, scale, size=shape, random_state=random)
    return np.insert(np.cumsum(jumps, -1), 0, 0.0, -1)


def _periodic_grid() -> tuple[Array, Array]:
    return np.linspace(0, _END, _TIMES), np.linspace(0, _PERIOD, _POINTS, endpoint=False)


def _hump() -> Array:
    # The paper's authors sample it with both ends, and then treat the samples as one period.
    return 10 * np.exp(-((np.linspace(0, _PERIOD, _POINTS) - 6) ** 2) / 10)


@functools.cache
def _burgers() -> Array:
    """By the predictor-corrector scheme, on twice the points so that products do not alias."""
    spectrum = np.fft.rfft(_hump() / 5)
    spectrum[-1] /= 2  # the shortest wave stands for both directions
    start = torch.from_numpy(2 * np.fft.irfft(spectrum, 2 * _POINTS))
    ik = torch.from_numpy(2j * np.pi * np.fft.rfftfreq(2 * _POINTS, _PERIOD / (2 * _POINTS)))
    symbols = torch.stack([ik, 0.3 * ik**1.7])[:, None]

    def f(t: torch.Tensor, u: torch.Tensor) -> torch.Tensor:
        slope, spread = torch.fft.irfft(symbols * torch.fft.rfft(u))
        return spread - u * slope

    t = torch.from_numpy(_periodic_grid()[0])
    return solve(f, t, start, 0.8, h=float(t[1]) / 32)[0, :, ::2].numpy()


def _with_gaussian_noise(field: Field, noise: float, samples: int | None, seed: int) -> Field:
    random = np.random.default_rng(seed)
    u = field.u + not_negative("noise", noise) * field.u.std() * random.standard_normal(
        field.u.shape
    )
    return _subsample(field._replace(u=u), samples, random)


def _subsample(field: Field, samples: int | None, random: np.random.Generator) -> Field:
    if samples is None:
        return field
    if not 0 < samples <= field.u.size:
        raise ValueError(f"samples must be between 1 and {field.u.size}, got {samples}")
    kept = np.sort(random.choice(field.u.size, samples, replace=False))
    rows, columns = np.unravel_index(kept, field.u.shape)
    return Field(field.t[rows], field.x[columns], field.u[rows, columns], field.period)
