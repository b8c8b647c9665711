"""Every fixed-step method against its textbook O(N^2) sum, and over very many steps."""

import math

import mpmath
import numpy as np
import pytest
import torch

import fdefast
from fdefast import SolverError, solve

F32, F64 = torch.float32, torch.float64


def powers(count, exponent):
    """k^exponent for k < count, in enough digits to be differenced."""
    return np.array([mpmath.mpf(k) ** exponent if k else mpmath.mpf(0) for k in range(count)])


@mpmath.workdps(30)
def weights(method, alpha, h, steps):
    """By lag: the weights of f, or for "l1" of y's increments; and what f(0) gets instead."""
    a = mpmath.mpf(1 - alpha if method == "l1" else alpha)
    box = np.diff(powers(steps + 1, a)) * (h**a / mpmath.gamma(a + 1))
    if method in ("euler", "l1"):
        return box.astype(float), None
    ramp, scale = powers(steps + 2, a + 1), h**a / mpmath.gamma(a + 2)
    hats = np.append(1, np.diff(ramp, 2)) * scale
    first = ((a + 1) * powers(steps + 1, a)[1:] - np.diff(ramp)[:-1]) * scale
    return hats.astype(float), first.astype(float)


def direct(method, alpha, h, steps):
    """D^alpha y = cos(t) - y with y(0) = 1/2, summed term by term."""
    y, force = np.full(steps + 1, 0.5), np.cos(h * np.arange(steps + 1))
    (w, first), (box, _) = weights(method, alpha, h, steps), weights("euler", alpha, h, steps)
    for n in range(1, steps + 1):
        f = force[:n] - y[:n]
        if method == "l1":
            past = w[1:n][::-1] @ np.diff(y[:n]) / h
            y[n] = (force[n] - past + w[0] / h * y[n - 1]) / (1 + w[0] / h)
            continue
        y[n] = 0.5 + box[:n][::-1] @ f
        if method != "euler":
            known = 0.5 + first[n - 1] * f[0] + w[1:n][::-1] @ f[1:] + w[0] * force[n]
            y[n] = known - w[0] * y[n] if method == "pece" else known / (1 + w[0])
    return y


@pytest.mark.parametrize(
    ("method", "alpha"),
    [(method, alpha) for method in ("pece", "trapezoid") for alpha in (0.3, 1.0, 1.001, 1.5, 2.0)]
    + [("euler", 0.6), ("euler", 1.7), ("l1", 0.2), ("l1", 0.9), ("l1", 1.0)],
)
def test_the_fast_history_agrees_with_the_direct_sum(device, method, alpha):
    t, y0 = torch.arange(3001, dtype=F64) / 128, torch.tensor([0.5], dtype=F64, device=device)
    y = solve(lambda t, y: t.cos() - y, t, y0, alpha, method=method, dy0=0)
    np.testing.assert_allclose(y.flatten().cpu(), direct(method, alpha, 1 / 128, 3000), 0, 1e-10)


@pytest.mark.parametrize("alpha", [1.01, 1.3, 1.6, 1.9, [0.7, 1.9]])
@pytest.mark.parametrize("method", ["pece", "euler"])
def test_float32_keeps_its_digits_above_order_one(device, method, alpha):
    results = []
    for dtype in (F32, F64):
        order = torch.tensor(alpha, dtype=F64, device=device, requires_grad=True)
        y0 = torch.ones(2, dtype=dtype, device=device)
        y = solve(lambda t, y: -y, [0, 1, 10, 50], y0, order, 2.0**-11, method=method, dy0=0)
        results.append((y.double(), *torch.autograd.grad(y.sum(), order)))
    torch.testing.assert_close(results[0][0], results[1][0], rtol=0, atol=2e-5)
    torch.testing.assert_close(results[0][1], results[1][1], rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(
    ("method", "alpha", "slope"),
    [("trapezoid", 0.4, 2), ("trapezoid", 1.6, 2), ("l1", 0.3, 1.7), ("l1", 0.8, 1.2)],
)
@pytest.mark.parametrize("native", [True, False])
def test_the_implicit_methods_converge_at_their_order(method, alpha, slope, native):
    def f(t, y):
        return 24 * t ** (4 - alpha) / math.gamma(5 - alpha) + t**8 - y * y

    options = {"method": method, "dy0": 0, "dtype": F64, "native": native}
    errors = [abs(solve(f, [0, 1], [0], alpha, h, **options)[0, -1, 0] - 1) for h in (0.01, 0.005)]
    assert math.log2(errors[0] / errors[1]) == pytest.approx(slope, abs=0.1)


def test_a_step_with_a_variable_order_means_l1():
    def order(t):
        return 0.3 + 0.5 * t

    def f(t, y):
        return t ** (1 - order(t)) / torch.lgamma(2 - order(t)).exp() + t - y

    t = torch.linspace(0, 1, 7, dtype=F64)
    torch.testing.assert_close(solve(f, t, [0], order, 0.1, dtype=F64).flatten(), t)


@pytest.mark.parametrize("dtype", [F32, F64])
@pytest.mark.parametrize("method", ["trapezoid", "l1"])
def test_the_implicit_methods_are_stable_where_pece_is_not(device, method, dtype):
    t, y0 = torch.linspace(0, 3, 500), torch.ones(1, dtype=dtype, device=device)
    y = solve(lambda t, y: -50 * y, t, y0, 0.5, method=method)
    assert y[0, -1].item() == pytest.approx(0.006514265932195413, rel=1e-3)
    with pytest.raises(SolverError, match="trapezoid"):
        solve(lambda t, y: -50 * y, t, y0, 0.5, method="pece")


@pytest.mark.parametrize("method", ["trapezoid", "l1"])
def test_an_implicit_step_without_a_solution_raises(method):
    with pytest.raises(SolverError, match="do not converge") as error:
        solve(lambda t, y: y * y, [0, 10], [1.0], 0.7, 0.01, method=method)
    assert 0.3 < error.value.time < 0.46


def test_an_oscillation_stays_within_tolerance_over_a_long_horizon():
    t = torch.linspace(0, 1000, 50, dtype=F64)
    for alpha in (1.99, 2.0):
        y = solve(lambda t, y: -y, t, [1.0], alpha, dy0=0, dtype=F64)
        exact = fdefast.mittag_leffler(-(t**alpha), alpha)
        torch.testing.assert_close(y.flatten(), exact, rtol=0, atol=1e-8)
    with pytest.raises(SolverError, match="rounding"):
        solve(lambda t, y: -y, t, [1.0], 2.0, dy0=0, dtype=F64, rtol=1e-11)
