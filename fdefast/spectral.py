"""Fractional derivatives of periodic samples, by the Fourier transform.

Both operators take the same arguments:

    y       samples of one period, real or complex: a tensor, or anything that NumPy reads
    x       their evenly spaced positions, or one number: the spacing. The period is the number of
            samples times the spacing, so the last sample does not repeat the first.
    beta    the order, above 0; a 1-D array of orders adds a leading axis to the result
    dim     the axis of `y` along which `x` runs

Each returns a tensor of the shape, dtype and device of `y`, differentiable in `y` and `beta`, and
exact for every wave that the grid resolves.
"""

import math

import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn.functional import pad

from ._operators.samples import read_samples

__all__ = ["riesz", "weyl"]

_Data = Tensor | ArrayLike


def weyl(y: _Data, x: _Data, beta: _Data, *, dim: int = -1) -> Tensor:
    """The Weyl derivative, with lower limit -infinity: exp(ikx) becomes (ik)^beta exp(ikx).

    So sin(kx) becomes k^beta sin(kx + pi beta / 2), and a constant becomes 0.
    See `fdefast.spectral` for the arguments.
    """
    return _apply(y, x, beta, dim, turns=True)


def riesz(y: _Data, x: _Data, beta: _Data, *, dim: int = -1) -> Tensor:
    """The Riesz derivative, over the whole line: exp(ikx) becomes -|k|^beta exp(ikx).

    It is minus the fractional Laplacian, and the second derivative at order 2.
    See `fdefast.spectral` for the arguments.
    """
    return _apply(y, x, beta, dim, turns=False)


def _apply(y: _Data, x: _Data, beta: _Data, dim: int, *, turns: bool) -> Tensor:
    """Multiply each wave of k > 0 by (ik)^beta if it `turns`, and otherwise by -k^beta."""
    data = read_samples(y, x, beta, dim, names=("x", "beta"), most=math.inf)
    if data.grid.times is not None:
        raise ValueError("x must be evenly spaced; if rounding is the cause, pass the spacing as x")
    if data.values.numel() == 0:  # torch.fft refuses an empty batch
        return data.deliver(data.values * data.aligned(data.orders[:, None]))
    count, orders = data.length, data.orders[:, None]
    waves = torch.arange(1, count // 2 + 1, dtype=orders.dtype, device=orders.device)
    sizes = pad(waves.mul_(2 * math.pi / (count * data.grid.h)) ** orders, (1, 0))
    if turns:
        angles = orders * (math.pi / 2)
        sines = sizes * angles.sin()
        if count % 2 == 0:  # the shortest wave has no direction, so it takes the mean of both
            sines[:, -1].zero_()
        symbol = torch.complex(data.aligned(sizes * angles.cos()), data.aligned(sines))
    else:
        symbol = data.aligned(-sizes)
    spectrum = torch.fft.rfft(data.values, dim=data.dim)
    return data.deliver(torch.fft.irfft(spectrum * symbol, count, dim=data.dim))
