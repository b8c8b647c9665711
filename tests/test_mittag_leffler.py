import math

import mittag_leffler_reference as exact
import mpmath as mp
import numpy as np
import pytest
import scipy.special
import torch
from conftest import needs_gpu

from fdefast import mittag_leffler


def tensor(value, device="cpu", grad=False):
    return torch.tensor(np.asarray(value), device=device, requires_grad=grad)


def worst(error, device, z, alpha, beta):
    values = mittag_leffler(tensor(z, device), tensor(alpha, device), tensor(beta, device))
    return max(map(error, values.tolist(), *np.broadcast_arrays(z, alpha, beta)))


def test_it_matches_mpmath_in_the_disc(device):
    assert worst(exact.scaled_error, device, *exact.disc_points(201)) < 1e-11


def test_it_keeps_relative_accuracy_on_the_negative_axis(device):
    assert worst(exact.relative_error, device, *exact.negative_axis_points(151)) < 1e-11


@pytest.mark.parametrize(
    ("alpha", "beta"),
    [(0.5, 100.0), (1.3, 20.0), (0.7, -4.5), (3.0, 1.0), (10.0, 3.0), (6.5, -2.2), (0.02, 1.0)],
)
def test_it_holds_to_the_limits_of_alpha_and_beta(device, alpha, beta):
    z = np.geomspace(1e-2, 20, 7) ** alpha * np.exp(1j * np.linspace(3, -2, 7))
    assert worst(exact.relative_error, device, z, alpha, beta) < 1e-11


@pytest.mark.parametrize("alpha", [1.0, 2.0, 3.0])
def test_whole_parameters_whose_first_terms_vanish_stay_accurate(device, alpha):
    z = np.geomspace(0.1, 5, 9) * np.exp(1j * np.linspace(3, -2, 9))
    assert worst(exact.scaled_error, device, z, alpha, -5.0) < 1e-11


@pytest.mark.parametrize("alpha", [0.1, 0.2, 0.35, 0.5])
def test_where_it_oscillates_fast_the_error_is_within_ten_ulps_of_z(device, alpha):
    points = np.linspace(2, min(50, 1e13**alpha), 25) * np.exp(0.5j * np.pi * alpha)
    for z, value in zip(
        points, mittag_leffler(tensor(points, device), alpha).tolist(), strict=True
    ):
        slope = abs(exact.reference(z, alpha, alpha)) / alpha
        allowed = max(1e-11 * max(1, abs(value)), 10 * slope * np.spacing(abs(z)))
        assert abs(value - exact.reference(z, alpha)) < allowed


def test_closed_forms_hold_on_dense_grids(device):
    def close(z, alpha, beta, expected, rtol=1e-12, atol=0.0):
        value = mittag_leffler(tensor(z, device), alpha, beta).cpu()
        np.testing.assert_allclose(value, expected, rtol=rtol, atol=atol)

    x = np.linspace(-700, 700, 20_000)
    close(x, 1, 1, np.exp(x), rtol=2e-12)
    close(x, 1, 0, x * np.exp(x), rtol=2e-12)
    close(x, 1, 2, np.expm1(x) / x, rtol=2e-12)
    close(-(x**2), 2, 1, np.cos(x), atol=2e-12)
    close(-(x**2), 2, 2, np.sin(x) / x, atol=1e-13)
    x = np.geomspace(1e-300, 1e300, 2001)
    close(-x, 0.5, 1, scipy.special.erfcx(x))
    x = np.linspace(-7, 7, 301)
    z = x + 1j * x[:, None]
    close(z, 0.5, 1, scipy.special.wofz(-1j * z), atol=1e-13)


def test_the_recurrence_in_beta_holds_at_random_points(device):
    alpha, beta = (torch.rand(2, 20_000, dtype=torch.float64, device=device) * 1.9 + 0.1).unbind()
    z = (3 * torch.randn(20_000, dtype=torch.complex128, device=device)).abs() ** alpha
    z = z * torch.exp(2j * math.pi * torch.rand_like(alpha))
    expected = torch.lgamma(beta).neg().exp() + z * mittag_leffler(z, alpha, alpha + beta)
    torch.testing.assert_close(mittag_leffler(z, alpha, beta), expected, rtol=1e-12, atol=1e-12)


def test_it_agrees_with_pymittagleffler():
    peer = pytest.importorskip("pymittagleffler")
    z = np.linspace(0.1, 8, 500) * np.exp(1j * np.linspace(-30, 30, 500))
    np.testing.assert_allclose(mittag_leffler(z, 0.8, 1.3), peer.mittag_leffler(z, 0.8, 1.3), 1e-10)


@pytest.mark.parametrize("alpha", [0.5 - 1e-9, 0.5, 0.5 + 1e-9])
def test_order_one_half_does_not_overflow_on_the_negative_axis(device, alpha):
    value = mittag_leffler(tensor(-40.0, device), alpha).item()
    assert value == pytest.approx(0.01410033598337781, rel=1e-13 if alpha == 0.5 else 1e-8, abs=0)


@pytest.mark.parametrize("radius", [1.0, math.exp(-1)])
def test_no_digits_are_lost_at_a_seam(device, radius):
    z = np.outer(radius + np.array([-1e-12, 0, 1e-12]), [1, -1, 1j, np.exp(0.6j)]).ravel()
    assert worst(exact.relative_error, device, z, 0.2, 1.0) < 1e-13


def test_it_is_exact_at_zero_and_keeps_its_digits_nearby():
    assert mittag_leffler(0, [0.1, 0.7, 2.0]).tolist() == [1, 1, 1]
    assert mittag_leffler(0, 0.7, [0, -1, 3]).tolist() == [0, 0, 0.5]
    assert mittag_leffler(1e-30, 0.7, 0) * math.gamma(0.7) / 1e-30 == pytest.approx(1, rel=1e-13)


def test_overflow_gives_inf(device):
    z = tensor([27.0, 1e3, 1e300, math.inf], device)
    for alpha in (0.01, 0.1, 0.5):
        assert mittag_leffler(z, alpha).tolist() == [math.inf] * 4
        assert mittag_leffler(z + 0j, alpha).tolist() == [complex(math.inf, 0)] * 4
    assert mittag_leffler(tensor(100.0, device).float(), 1).item() == math.inf
    assert mittag_leffler(tensor(800 + 2j, device), 1).item() == complex(-math.inf, math.inf)
    assert mittag_leffler(tensor(-1e12, device), 3).isinf()
    assert mittag_leffler(tensor(712.0, device), 1, 2).item() == pytest.approx(
        float(mp.exp(712) / 712), rel=1e-11
    )


def test_limits_and_nan_come_through(device):
    z = tensor([-math.inf, math.nan, 0.0], device)
    for alpha in (0.5, 1.0, 1.5):
        np.testing.assert_array_equal(mittag_leffler(z, alpha).cpu(), [0, math.nan, 1])
    assert mittag_leffler(z, 2)[0].isnan()
    assert abs(mittag_leffler(tensor(-1e80, device), 2)) <= 1


@pytest.mark.parametrize(
    ("z", "alpha", "beta"),
    [
        (-1.0, 0.6, 1.0),
        (0.0, 0.6, 1.0),
        (1e-8, 2.0, 0.0),
        (1.2, 0.3, 2.0),
        (-30.0, 1.0, 1.0),
        (-1e5, 0.9, 0.9),
        (-20.0, 1.8, 1.0),
        (2 + 3j, 0.8, 1.5),
        (-6 + 1j, 1.4, -0.5),
        (40 - 9j, 3.5, 6.0),
    ],
)
def test_gradients_match_mpmath(device, z, alpha, beta):
    inputs = [tensor(x, device, grad=True) for x in (z, alpha, beta)]
    gradients = torch.autograd.grad(mittag_leffler(*inputs).real, inputs)
    with mp.workdps(50):
        for step, gradient in zip(mp.eye(3).tolist(), gradients, strict=True):
            ahead, behind = (
                exact.reference(*(x + h * d for x, d in zip((z, alpha, beta), step, strict=True)))
                for h in (1e-12, -1e-12)
            )
            slope = complex((ahead - behind) / 2e-12).conjugate()
            expected = slope if gradient.is_complex() else slope.real
            assert gradient.item() == pytest.approx(expected, rel=1e-9, abs=1e-20)


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_gradients_of_broadcast_arguments_match_finite_differences(device, dtype):
    z = (2 * torch.randn(4, dtype=dtype, device=device)).requires_grad_()
    alpha, beta = tensor([[0.7], [1.6]], device, True), tensor([[[1.0]], [[2.5]]], device, True)
    assert torch.autograd.gradcheck(mittag_leffler, (z, alpha, beta), check_forward_ad=True)


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_derivatives_in_z_can_be_differentiated_in_everything(device, dtype):
    def curvature(z, alpha, beta):
        value = mittag_leffler(z, alpha, beta)
        for _ in range(2):
            (value,) = torch.autograd.grad(value.real.sum(), z, create_graph=True)
        return value

    z = torch.randn(2, dtype=dtype, device=device, requires_grad=True)
    inputs = (z, tensor(0.8, device, True), tensor(1.3, device, True))
    assert torch.autograd.gradcheck(curvature, inputs)


def test_function_transforms_are_right(device):
    z, alpha = tensor([-3.0, 0.1, 2.0], device), tensor([0.5, 1.0, 1.5], device)
    torch.testing.assert_close(torch.vmap(mittag_leffler)(z, alpha), mittag_leffler(z, alpha))
    slopes = torch.vmap(torch.func.grad(mittag_leffler))(z, alpha)
    torch.testing.assert_close(slopes, mittag_leffler(z, alpha, alpha) / alpha)
    forward, reverse = torch.func.jacfwd, torch.func.jacrev
    for outer, inner in (
        (forward, reverse),
        (reverse, reverse),
        (reverse, forward),
        (forward, forward),
    ):
        hessian = outer(inner(lambda z: mittag_leffler(z, 1.0).sum()))(z)
        torch.testing.assert_close(hessian, z.exp().diag())


def test_vmap_broadcasts_along_any_axis_and_inside_jvp(device):
    z, alpha = torch.randn(4, 3, 5, device=device), tensor([0.5, 1.0, 1.5], device)
    mapped = torch.vmap(mittag_leffler, in_dims=(1, 0), out_dims=1)
    torch.testing.assert_close(mapped(z.double(), alpha), mittag_leffler(z, alpha[:, None]))
    _, slope = torch.func.jvp(torch.vmap(lambda z: mittag_leffler(z, 1)), (z,), (z,))
    torch.testing.assert_close(slope, z * z.exp())


def test_rows_of_orders_equal_a_loop_over_the_orders(device):
    z = torch.randn(1134, dtype=torch.complex128, device=device)
    alpha, beta = [0.4, 0.4, 1.0, 1.9, 0.4], [1.0, 2.0, 1.0, 1.0, 1.0]
    rows = mittag_leffler(z, tensor(alpha, device)[:, None], tensor(beta, device)[:, None])
    loop = torch.stack([mittag_leffler(z, *pair) for pair in zip(alpha, beta, strict=True)])
    torch.testing.assert_close(rows, loop, rtol=1e-13, atol=1e-13)


def test_second_derivatives_in_the_order_raise():
    def of_order(alpha):
        return mittag_leffler(-1.0, alpha)

    for outer in (torch.func.jacfwd, torch.func.jacrev):
        for inner in (torch.func.jacfwd, torch.func.jacrev):
            with pytest.raises(NotImplementedError, match="gradient in alpha or beta"):
                outer(inner(of_order))(tensor(0.6))


def test_an_overflow_that_is_masked_out_leaves_the_gradient_finite(device):
    alpha = tensor(0.6, device, grad=True)
    mittag_leffler(tensor([-1.0, 1e3], device), alpha)[0].backward()
    assert alpha.grad.item() == pytest.approx(-0.140533982793533, rel=1e-12)


def test_shapes_strides_and_dtypes_follow_torch(device):
    z = torch.randn(13, 7, dtype=torch.complex64, device=device)
    value = mittag_leffler(z, tensor(0.8))
    assert (value.dtype, value.device) == (z.dtype, z.device)
    torch.testing.assert_close(mittag_leffler(z.T[::2].conj(), 0.8), value.T[::2].conj())
    torch.testing.assert_close(mittag_leffler(z[0, 0].conj(), 0.8), value[0, 0].conj())
    torch.testing.assert_close(
        mittag_leffler(z[0, 0].conj().imag, 0.8), mittag_leffler(-z[0, 0].imag, 0.8)
    )
    assert mittag_leffler(z.real.half(), 0.8).dtype == torch.float16
    assert mittag_leffler(z.real, tensor([0.8], device)).dtype == torch.float64
    assert mittag_leffler(torch.arange(3, device=device), 1).dtype == torch.float32
    assert mittag_leffler(z[:0], [[[0.5]], [[0.6]]]).shape == (2, 0, 7)
    assert mittag_leffler(z.to("meta"), 0.8).shape == z.shape


def test_numbers_and_numpy_arrays_give_numpy_results():
    assert isinstance(mittag_leffler(-(10**30), 0.6), float)
    assert mittag_leffler(-1, 0.6) == pytest.approx(0.4133273409431063, rel=1e-13)
    assert mittag_leffler(1j, 1) == pytest.approx(np.exp(1j), rel=1e-13)
    z = np.broadcast_to(np.arange(3, dtype=np.float32)[::-1], (2, 3))
    assert mittag_leffler(z, 1).dtype == np.float32
    np.testing.assert_allclose(mittag_leffler(z, 1), np.exp(z), rtol=1e-6)
    assert mittag_leffler(np.array([-1.0]), torch.tensor(0.6)).dtype == torch.float64


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((1.0, 0.0), ValueError, "alpha must be in"),
        ((1.0, [0.5, math.nan]), ValueError, "alpha must be in"),
        ((1.0, 11), ValueError, "alpha must be in"),
        ((1.0, 0.5, -6), ValueError, "beta must be in"),
        ((1.0, 0.5, math.inf), ValueError, "beta must be in"),
        ((1.0, 0.5j), TypeError, "alpha must be real"),
        (("one", 0.5), TypeError, "z must be a tensor or an array of numbers"),
        (([1.0, 2.0], [0.5, 0.6, 0.7]), ValueError, "must broadcast"),
    ],
)
def test_bad_arguments_are_named(arguments, error, message):
    with pytest.raises(error, match=message):
        mittag_leffler(*arguments)


@pytest.mark.gpu
@needs_gpu
def test_it_can_be_captured_in_a_cuda_graph():
    z, alpha = torch.zeros(100, device="cuda"), torch.tensor(0.5, device="cuda")
    mittag_leffler(z, alpha)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        value = mittag_leffler(z, alpha)
    z.uniform_(-5, 0)
    graph.replay()
    torch.testing.assert_close(value, torch.special.erfcx(-z))
