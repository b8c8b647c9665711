import mpmath
import numpy as np
import pytest
import torch
from scipy.special import roots_jacobi

from fdefast import gauss_jacobi
from fdefast._kernels import quadrature


def doubles(values, device, grad=False):
    return torch.tensor(values, dtype=torch.float64, device=device, requires_grad=grad)


@pytest.mark.parametrize("n", [1, 2, 5, 16, 37, 300])
def test_a_batch_of_rules_agrees_with_scipy(n, device):
    pairs = np.random.default_rng(n).uniform(-0.9, 4, (9, 2)).tolist()
    pairs += [[0, 0], [-0.5, -0.5], [-0.3, -0.6], [100, 100], [60, -0.5]]
    x, w = gauss_jacobi(n, *doubles(pairs, device).T)
    expected = np.array([roots_jacobi(n, *pair) for pair in pairs])
    np.testing.assert_allclose(x.cpu(), expected[:, 0], rtol=0, atol=1e-14)
    np.testing.assert_allclose(w.cpu(), expected[:, 1], rtol=1e-12 * n**2)


@pytest.mark.parametrize("n", [3, 64, 1000])
@pytest.mark.parametrize("a, b", [(-1 + 1e-12, 0.3), (3, -0.99999), (100, -0.9), (-0.99, -0.99)])
def test_rules_with_extreme_exponents_integrate_polynomials_exactly(n, a, b, device):
    x, w = gauss_jacobi(n, doubles(a, device), b)
    assert (x.diff() > 0).all()
    for k in (0, 1, 5):
        exact = 2 ** (mpmath.mpf(a) + b + k + 1) * mpmath.beta(a + 1, mpmath.mpf(b) + k + 1)
        # End nodes are 1 / n^2 apart, so their rounding moves the weights by n^2 ulps.
        assert abs((w * (1 + x) ** k).sum() - float(exact)) < 2e-14 * n**2 * 2**k * w.sum()


@pytest.mark.parametrize("n", [64, 65, 700, 4096])
@pytest.mark.parametrize("a, b", [(-0.9, 0), (0.5, -0.9), (-0.99, -0.7), (-1 + 1e-12, 100)])
def test_large_rules_keep_their_digits_at_a_singular_end(n, a, b, device):
    _, w = gauss_jacobi(n, doubles(a, device), b)
    mass = 2 ** (mpmath.mpf(a) + b + 1) * mpmath.beta(a + 1, b + 1)
    assert w.sum().item() == pytest.approx(float(mass), rel=1e-12)


def test_every_weight_of_a_large_chebyshev_rule_is_right(device):
    _, w = gauss_jacobi(4096, doubles(-0.5, device), -0.5)
    np.testing.assert_allclose(w.cpu(), np.pi / 4096, rtol=2e-12)


@pytest.mark.parametrize("n", [1, 7, 35])
def test_derivatives_in_the_exponents_match_finite_differences(n, device):
    a, b = doubles([-0.9, 0, -0.5, 4], device, True), doubles([0.3, 0, -0.5, -0.8], device, True)
    assert torch.autograd.gradcheck(
        lambda a, b: gauss_jacobi(n, a, b), (a, b), check_forward_ad=True, fast_mode=True
    )


def test_transforms_agree_and_a_second_derivative_raises(device):
    def nodes(a):
        return gauss_jacobi(4, a, 0.5)[0]

    a = doubles([0.2, -0.4], device)
    torch.testing.assert_close(torch.func.vmap(nodes)(a), nodes(a))
    torch.testing.assert_close(torch.func.jacfwd(nodes)(a), torch.func.jacrev(nodes)(a))
    with pytest.raises(NotImplementedError, match="second derivative"):
        torch.autograd.functional.hessian(lambda a: nodes(a).sum(), a)


def test_exponents_broadcast_and_tensors_set_the_dtype():
    x, w = gauss_jacobi(5, torch.zeros(3, 1), np.array([0.5, 1.0]))
    assert x.shape == w.shape == (3, 2, 5) and x.dtype == torch.float32
    assert gauss_jacobi(5, 0, 0)[0].dtype == torch.float64
    assert gauss_jacobi(5, [], 0)[0].shape == (0, 5)


@pytest.mark.parametrize(
    "arguments, error, message",
    [
        ((0, 0, 0), ValueError, "n must be from 1"),
        ((10**9, 0, 0), ValueError, "n must be from 1"),
        ((2.5, 0, 0), TypeError, "n must be an integer"),
        ((3, -1, 0), ValueError, "a must be in"),
        ((3, 0, [0, float("nan")]), ValueError, "b must be in"),
        ((3, 1j, 0), TypeError, "a must hold real"),
        ((3, [0, 1], [0, 1, 2]), ValueError, "broadcast"),
    ],
)
def test_bad_arguments_are_named(arguments, error, message):
    with pytest.raises(error, match=message):
        gauss_jacobi(*arguments)


@pytest.mark.parametrize("dtype, tolerance", [(torch.float32, 1e-4), (torch.float64, 1e-12)])
@pytest.mark.parametrize("orders, nodes, width", [(1, 1, 1), (3, 5, 151), (2, 17, 4099)])
def test_compiled_placement_and_sum_match_autograd_of_their_plain_forms(
    orders, nodes, width, dtype, tolerance, device
):
    def leaf(*shape):
        return torch.rand(shape, dtype=dtype, device=device).requires_grad_()

    leaves = leaf(width), leaf(2 * width), leaf(orders * nodes), leaf(orders, nodes), leaf(orders)
    seed = torch.rand(orders, width, dtype=dtype, device=device)

    def results(place, add):
        base, strided, fractions, weights, power = leaves
        length = strided[::2] * (torch.arange(width, device=device) % 7 != 3)
        values = place(base, length + 1, fractions).sin().view(orders, nodes, width)
        total = add(values, weights, length, power)
        return total, *torch.autograd.grad(total, leaves, seed)

    compiled = results(quadrature.place_nodes, quadrature.weighted_sum)
    plain = results(quadrature._plain_place, quadrature._plain_sum)
    torch.testing.assert_close(compiled, plain, rtol=tolerance, atol=tolerance)
