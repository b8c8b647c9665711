"""The periodic derivatives against their action on waves."""

import math

import numpy as np
import pytest
import torch

from fdefast import spectral

both_operators = pytest.mark.parametrize("operator", [spectral.weyl, spectral.riesz])


@pytest.mark.parametrize("count", [31, 32])
@pytest.mark.parametrize("beta", [0.3, 1, 1.7, 2.0, 3.5])
def test_waves_are_scaled_and_shifted(device, count, beta):
    x = 4 + torch.arange(count, dtype=torch.float64, device=device) * 30 / count
    k = 2 * math.pi / 30 * torch.arange(1, 16, dtype=torch.float64, device=device)[:, None]
    y = 5 + torch.sin(k * x)
    shifted = torch.sin(k * x + math.pi * beta / 2)
    torch.testing.assert_close(spectral.weyl(y, x, beta), k**beta * shifted)
    torch.testing.assert_close(spectral.riesz(y.T, x, beta, dim=0).T, -(k**beta) * (y - 5))


def test_a_complex_wave_of_negative_k_takes_the_principal_power():
    x = np.arange(16) * 2 * np.pi / 16
    y = np.exp(-3j * x)
    np.testing.assert_allclose(spectral.weyl(y, x, 0.6).numpy(), (-3j) ** 0.6 * y)


def test_the_shortest_wave_takes_the_real_part_of_the_symbol(device):
    y = torch.tensor([1.0, -1.0] * 4, device=device)
    torch.testing.assert_close(spectral.weyl(y, math.pi, 0.5), y * math.cos(math.pi / 4))


def test_weyl_orders_add_and_riesz_is_the_mean_of_both_directions(device):
    y = torch.randn(3, 41, dtype=torch.float64, device=device)
    left = spectral.weyl(y, 0.5, 1.7)
    torch.testing.assert_close(spectral.weyl(spectral.weyl(y, 0.5, 0.4), 0.5, 1.3), left)
    right = spectral.weyl(y.flip(1), 0.5, 1.7).flip(1)
    expected = -(left + right) / (2 * math.cos(math.pi * 1.7 / 2))
    torch.testing.assert_close(spectral.riesz(y, 0.5, 1.7), expected)


@both_operators
@pytest.mark.parametrize("count", [2, 5, 6])
def test_gradients_equal_finite_differences(device, operator, count):
    y = torch.randn(count, 2, dtype=torch.float64, device=device, requires_grad=True)
    beta = torch.tensor([0.4, 1.0, 2.0], dtype=torch.float64, device=device, requires_grad=True)
    assert torch.autograd.gradcheck(lambda y, beta: operator(y, 0.7, beta, dim=0), (y, beta))


@both_operators
def test_several_orders_add_a_leading_axis(device, operator):
    y, x = torch.randn(2, 120, device=device), torch.linspace(0, 30, 120, device=device)
    looped = torch.stack([operator(y, x, 0.5), operator(y, x, 1.5)])
    assert looped.dtype == torch.float32
    torch.testing.assert_close(operator(y, x, [0.5, 1.5]), looped, rtol=0, atol=1e-4)
    assert operator(y[:0], x, [0.5, 1.5]).shape == (2, 0, 120)


@both_operators
def test_bad_arguments_are_named(operator):
    with pytest.raises(ValueError, match="x must be evenly spaced"):
        operator(torch.ones(4), [0, 1, 2, 4], 0.5)
    with pytest.raises(ValueError, match="beta must be positive"):
        operator(torch.ones(4), 1.0, -0.5)
