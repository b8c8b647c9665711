"""The operators on samples against closed forms, convergence orders and a peer."""

import math

import numpy as np
import pytest
import torch
from scipy import special

from fdefast import sampled

OPERATORS = [sampled.caputo, sampled.riemann_liouville, sampled.grunwald_letnikov, sampled.integral]
every_operator = pytest.mark.parametrize("operator", OPERATORS)
both_grids = pytest.mark.parametrize("grading", [1, 2])


def times(count, grading=1, device="cpu"):
    return torch.linspace(0, 1, count, dtype=torch.float64, device=device) ** grading


def power_rule(t, p, alpha):
    return t ** (p - alpha) * math.gamma(p + 1) * special.rgamma(p + 1 - alpha)


def assert_close(result, expected, tolerance=1e-11):
    torch.testing.assert_close(result, expected, rtol=tolerance, atol=tolerance)


@every_operator
@both_grids
@pytest.mark.parametrize("alpha", [0.5, 1.5])
def test_a_late_sample_does_not_wrap_around(device, operator, grading, alpha):
    y = torch.tensor([0.0, 0, 0, 0, 1], device=device)
    result = operator(y, times(5, grading, device), alpha)
    assert result[:4].tolist() == [0] * 4
    assert result[4] > 0


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("count", [10, 100, 1_000, 10_000, 100_000])
def test_refining_loses_no_more_than_the_rounding_of_the_samples(device, dtype, count):
    t = torch.linspace(0, 1, count, dtype=dtype, device=device)
    error = abs(sampled.caputo(t, t, 0.9)[-1].item() - 1.051137006111778)
    assert error < torch.finfo(dtype).eps * count**0.9


@both_grids
def test_a_constant_tells_the_derivatives_apart(device, grading):
    t = times(50, grading, device)
    one = torch.ones_like(t)
    assert not sampled.caputo(one, t, 0.5).any()
    assert_close(sampled.riemann_liouville(one, t, 0.5), (math.pi * t).rsqrt())
    assert sampled.riemann_liouville(one, t, 1.5)[0] == -math.inf
    assert sampled.riemann_liouville(t, t, 0.5)[0] == 0


@pytest.mark.parametrize(("grading", "tolerance"), [(1, 1e-5), (3, 1e-4), (20, 1e-3)])
def test_a_singular_start_is_resolved(device, grading, tolerance):
    t = times(10_000, grading, device)
    assert abs(sampled.caputo(t.sqrt(), t, 0.8)[-1].item() - 0.6827343204585733) < tolerance


@pytest.mark.parametrize("alpha", [0.1, 0.5, 1.0, 1.001, 1.5, 2.0])
def test_polynomials_of_a_schemes_degree_are_exact_on_random_grids(device, alpha):
    t = 3 + (0.1 + torch.rand(60, dtype=torch.float64, device=device)).cumsum(0)
    s, degree = t - t[0], math.ceil(alpha)
    y = 2 - s + s**degree * 3
    terms = [c * power_rule(s[1:], p, alpha) for c, p in [(2, 0), (-1, 1), (3, degree)]]
    assert_close(sampled.riemann_liouville(y, t, alpha)[1:], sum(terms), 1e-9)
    assert_close(sampled.caputo(y, t, alpha)[1:], sum(terms[degree:]), 1e-9)
    exact = 2 * power_rule(s, 0, -alpha) - power_rule(s, 1, -alpha)
    assert_close(sampled.integral(2 - s, t, alpha), exact)


@both_grids
@pytest.mark.parametrize(
    ("operator", "alpha", "order"),
    [
        (sampled.caputo, 0.4, 1.6),
        (sampled.caputo, 1.0, 1),
        (sampled.caputo, 1.6, 1.4),
        (sampled.riemann_liouville, 1.8, 1.2),
        (sampled.integral, 0.6, 2),
        (sampled.integral, 1.7, 2),
    ],
)
def test_errors_fall_at_the_stated_order(device, grading, operator, alpha, order):
    exact = power_rule(1.0, 4, -alpha if operator is sampled.integral else alpha)
    grids = [times(count, grading, device) for count in (501, 2001)]
    coarse, fine = (abs(operator(t**4, t, alpha)[-1].item() - exact) for t in grids)
    assert math.log(coarse / fine, 4) == pytest.approx(order, abs=0.1)


@pytest.mark.parametrize("alpha", [0.01, 0.5, 1.0, 1.4, 2.0])
def test_grunwald_letnikov_is_the_binomial_sum(device, alpha):
    y, k = torch.randn(300, dtype=torch.float64), np.arange(300)
    exact = np.convolve(y.numpy(), (-1.0) ** k * special.binom(alpha, k))[:300] * 0.5**-alpha
    assert_close(sampled.grunwald_letnikov(y.to(device), 0.5, alpha).cpu(), torch.tensor(exact))


def test_grunwald_letnikov_on_an_uneven_grid_is_its_limit(device):
    t = times(40, 2, device)
    result = sampled.grunwald_letnikov(1 + t, t, 0.3)
    assert_close(result[1:], power_rule(t[1:], 0, 0.3) + power_rule(t[1:], 1, 0.3))
    assert_close(result[0], t[1] ** -0.3)


@pytest.mark.parametrize(
    ("dtype", "grading", "tolerance"),
    [(torch.float32, 1, 1e-6), (torch.float64, 1, 1e-10), (torch.float64, 12, 1e-10)],
)
def test_a_high_integral_is_right_from_its_tiny_start(device, dtype, grading, tolerance):
    t = times(50_000, grading, device)
    result = sampled.integral(torch.ones_like(t, dtype=dtype), t, 1.9)
    torch.testing.assert_close(result, power_rule(t, 0, -1.9).to(dtype), rtol=tolerance, atol=0)


@both_grids
def test_caputo_equals_pycaputo(grading):
    pytest.importorskip("pycaputo")
    from pycaputo.differentiation import caputo, diff
    from pycaputo.grid import Points

    t = times(200, grading).numpy()
    theirs = diff(caputo.L1(alpha=0.7), np.cos(5 * t), Points(a=0.0, b=1.0, x=t))
    np.testing.assert_allclose(sampled.caputo(np.cos(5 * t), t, 0.7)[1:], theirs[1:], atol=1e-10)


@every_operator
@both_grids
def test_gradients_equal_finite_differences(device, operator, grading):
    t = times(6, grading, device)
    y = torch.randn(6, 2, dtype=torch.float64, device=device, requires_grad=True)
    alpha = torch.tensor([0.3, 1.6], dtype=torch.float64, device=device, requires_grad=True)
    assert torch.autograd.gradcheck(
        lambda y, alpha: operator(y, t, alpha, dim=0)[:, 1:], (y, alpha), check_forward_ad=True
    )


@every_operator
@both_grids
@pytest.mark.parametrize("order", [1.0, 2.0, 1 - 1e-9])
def test_integer_orders_are_the_limits_from_below(device, operator, grading, order):
    t = times(100, grading, device)
    alpha = torch.tensor(order, dtype=torch.float64, device=device, requires_grad=True)
    value = operator(t.exp(), t, alpha)[-1]
    below = operator(t.exp(), t, order - 1e-6)[-1]
    assert_close(torch.autograd.grad(value, alpha)[0], (value - below) / 1e-6, 1e-4)
    if operator is not sampled.integral:
        assert value.item() == pytest.approx(math.e, rel=0.03)


@every_operator
@both_grids
@pytest.mark.parametrize("dim", [0, 1, -1])
def test_orders_and_axes_equal_a_loop_when_sizes_coincide(device, operator, grading, dim):
    t, orders = times(3, grading, device), [0.4, 1.0, 1.7]
    y = torch.randn(3, 3, 3, dtype=torch.float64, device=device)
    rows = y.movedim(dim, -1).reshape(9, 3)
    for alpha, result in zip(orders, operator(y, t, orders, dim=dim), strict=True):
        looped = torch.stack([operator(row, t, alpha) for row in rows])
        assert_close(result.movedim(dim, -1).reshape(9, 3), looped)


@every_operator
@both_grids
def test_function_transforms_agree_with_plain_calls(device, operator, grading):
    t, y = times(9, grading, device), torch.randn(3, 9, dtype=torch.float64, device=device)
    alpha = torch.tensor([0.3, 1.2], dtype=torch.float64, device=device)
    assert_close(torch.func.vmap(lambda y: operator(y, t, 0.5))(y), operator(y, t, 0.5))
    assert_close(torch.func.vmap(lambda a: operator(y, t, a))(alpha), operator(y, t, alpha))

    def last(y, alpha):
        return operator(y, t, alpha)[..., -1]

    plain = torch.autograd.functional.jacobian(last, (y[0], alpha))
    for transform in (torch.func.jacrev, torch.func.jacfwd):
        assert_close(transform(last, (0, 1))(y[0], alpha), plain)


@every_operator
def test_other_kinds_of_data_give_the_same_result(operator):
    y, t = np.array([5, 0, 1, 4, 9])[::-1], np.arange(5) * 2
    expected = operator(torch.tensor(y.copy()).double(), 2.0, 0.5)
    assert_close(operator(y, t + 2**60, np.float32(0.5)), expected)
    assert_close(operator(y.tolist(), 2, 0.5), expected)
    assert_close(operator(y.astype(">f8"), t, 0.5), expected)
    assert_close(operator(np.broadcast_to(y, (2, 5)), t, 0.5)[1], expected)
    assert_close(operator(y * (1 + 2j), t, 0.5)[1:], expected[1:] * (1 + 2j))
    assert_close(operator(torch.tensor(y.copy()).half(), t, 0.5), expected.half(), 1e-3)
    assert operator(torch.zeros(0, 5), t, [0.5, 1.5]).shape == (2, 0, 5)


def test_autocast_changes_nothing_and_the_result_can_be_changed_in_place(device):
    y = torch.randn(40, 9, device=device, requires_grad=True)
    t = times(9, 2, device)
    with torch.autocast(device.type, torch.bfloat16):
        result = sampled.caputo(y, t, 0.5)
    assert torch.equal(result, sampled.caputo(y, t, 0.5))
    result.mul_(2).sum().backward()


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
@every_operator
def test_a_cuda_graph_replays_with_new_samples_and_orders(operator):
    y, alpha = torch.randn(50_000, device="cuda"), torch.tensor(0.5, device="cuda")
    operator(y, 0.1, alpha)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = operator(y, 0.1, alpha)
    y.normal_()
    alpha.fill_(1.5)
    graph.replay()
    torch.testing.assert_close(result, operator(y, 0.1, alpha))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"alpha": 0.0}, ValueError, r"alpha must be in \(0, 2\]"),
        ({"alpha": [0.5, 2.5]}, ValueError, "alpha .* 2.5"),
        ({"alpha": [0.5, math.nan]}, ValueError, "alpha .* nan"),
        ({"alpha": []}, ValueError, "alpha holds no"),
        ({"alpha": [[0.5]]}, ValueError, "alpha must be a number or 1-D"),
        ({"alpha": 1j}, TypeError, "alpha must hold real numbers"),
        ({"alpha": None}, TypeError, "alpha must be a tensor"),
        ({"t": [0, 1, 2]}, ValueError, "t has 3 points"),
        ({"t": [0, 1, 1, 2]}, ValueError, r"t\[2\] is not above t\[1\]"),
        ({"t": [0, math.nan, 1, 2]}, ValueError, "t must be finite"),
        ({"t": [3, 2, 1, 0]}, ValueError, "t must be finite and increasing"),
        ({"t": [0, 1e-200, 1, 2]}, ValueError, "t spans more than"),
        ({"t": -1.0}, ValueError, "t, as a spacing"),
        ({"t": torch.arange(4.0, requires_grad=True)}, ValueError, "no gradient in t"),
        ({"y": 1.0}, ValueError, "y must have an axis"),
        ({"y": [1.0]}, ValueError, "y needs from 2"),
        ({"y": np.sin}, TypeError, "y must be a tensor"),
        ({"y": [1.0, 2.0], "alpha": 1.5}, ValueError, "needs 3 samples"),
        ({"dim": 1}, ValueError, "dim is 1"),
        ({"dim": 0.5}, TypeError, "dim must be an integer"),
    ],
)
def test_a_bad_argument_is_named(change, error, message):
    with pytest.raises(error, match=message):
        sampled.caputo(**{"y": torch.ones(4), "t": 0.1, "alpha": 0.5} | change)
