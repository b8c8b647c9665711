import copy
import math
import runpy
from pathlib import Path

import mpmath
import numpy as np
import pytest
import torch
from scipy.special import roots_jacobi

from fdefast import caputo, integral, riemann_liouville
from fdefast._operators.integrand import rows_per_call

OPERATORS = [caputo, riemann_liouville, integral]
ORDERS = [1e-6, 0.1, 0.5, 0.8, 1 - 1e-9, 1, 1 + 1e-9, 1.3, 1.9, 2]


def doubles(values, device="cpu", grad=False):
    return torch.tensor(values, dtype=torch.float64, device=device, requires_grad=grad)


def of_power(p, alpha, t):
    """The Riemann-Liouville derivative of t^p; a negative order gives the integral."""
    return mpmath.gamma(p + 1) * mpmath.rgamma(p + 1 - mpmath.mpf(alpha)) * t ** (p - alpha)


def network(inputs, outputs, activation=torch.nn.Tanh):
    return torch.nn.Sequential(
        torch.nn.Linear(inputs, 8), activation(), torch.nn.Linear(8, outputs)
    )


@pytest.mark.parametrize("operator", OPERATORS)
@pytest.mark.parametrize("p", [0.1, 0.2, 0.5, 1.01, 1.5, 2, 3.3, 5])
def test_powers_and_their_order_gradients_are_right_by_default(operator, p, device):
    orders = [a for a in ORDERS if a <= 1 or p > 1 or operator is integral]
    sign, times = -1 if operator is integral else 1, [1e-5, 0.7, 30]
    alpha = doubles(orders, device, True)
    found = operator(lambda s: s**p, doubles(times, device), alpha)
    exact = [[float(of_power(p, sign * a, t)) for t in times] for a in orders]
    np.testing.assert_allclose(found.detach().cpu(), exact, rtol=1e-8)
    slopes = [float(mpmath.diff(lambda a: of_power(p, sign * a, 0.7), a)) for a in orders]
    np.testing.assert_allclose(torch.autograd.grad(found[:, 1].sum(), alpha)[0].cpu(), slopes, 1e-6)


def test_float32_is_right_to_its_tolerance(device):
    t = torch.tensor([1e-4, 0.7, 30], device=device)
    for p in (0.1, 0.5, 2.5):
        exact = [float(of_power(p, 0.8, x)) for x in t.tolist()]
        np.testing.assert_allclose(caputo(lambda s, p=p: s**p, t, 0.8).cpu(), exact, rtol=2e-5)


def test_the_constant_tells_the_two_derivatives_apart(device):
    t = doubles([0, 0.3, 2], device)
    assert not caputo(torch.ones_like, t, 0.5).any()
    torch.testing.assert_close(riemann_liouville(torch.ones_like, t, 0.5), (math.pi * t) ** -0.5)


@pytest.mark.parametrize("p, alpha", [(-0.5, 0.3), (-0.9, 0.6), (0, 1.5), (1, 1.5), (0.7, 1.2)])
def test_riemann_liouville_allows_starts_that_caputo_does_not(p, alpha, device):
    found = riemann_liouville(lambda s: s**p, doubles(2, device), alpha)
    assert found.item() == pytest.approx(float(of_power(p, alpha, 2)), rel=1e-8)


def test_five_nodes_are_the_plain_rule_and_the_default_mends_its_singular_start(device):
    x, w = roots_jacobi(5, -0.8, 0)
    plain = 0.5**0.2 / math.gamma(0.2) * w @ (0.5 / np.sqrt((1 + x) / 2))
    t = doubles(1, device)
    assert caputo(torch.sqrt, t, 0.8, nodes=5).item() == pytest.approx(plain, rel=1e-13)
    assert caputo(torch.sqrt, t, 0.8).item() == pytest.approx(0.6827343204585733, rel=1e-12)


@pytest.mark.parametrize("rate", [40, 2000])
def test_oscillations_are_resolved(rate, device):
    exact = rate * 5**0.5 * mpmath.hyp1f1(1, 1.5, 5j * rate).real / mpmath.gamma(1.5)
    found = caputo(lambda s: torch.sin(rate * s), doubles(5, device), 0.5)
    assert found.item() == pytest.approx(float(exact), rel=1e-9)


@pytest.mark.parametrize("dtype, tolerance", [(torch.float32, 5e-5), (torch.float64, 1e-9)])
def test_kinks_and_jumps_are_resolved_even_at_the_point_itself(dtype, tolerance, device):
    t = torch.linspace(0, 1, 65, dtype=dtype, device=device)
    after = (t - 0.5).relu()
    kinked, jumped = caputo(lambda s: (s - 0.5).abs(), t, 0.7), integral(lambda s: s > 0.5, t, 0.7)
    exact = (2 * after**0.3 - t**0.3) / math.gamma(1.3), after**0.7 / math.gamma(1.7)
    torch.testing.assert_close((kinked, jumped), exact, rtol=0, atol=tolerance)


def test_a_front_between_the_probes_is_found(device):
    found = caputo(lambda s: torch.tanh(1e6 * (s - 0.31)), doubles(1, device), 0.5)
    assert found.item() == pytest.approx(2 / math.sqrt(0.69 * math.pi), rel=1e-8)


@pytest.mark.parametrize("alpha", [0.6, 1.5])
def test_a_sum_of_many_ramps_has_its_closed_form(alpha, device):
    knots, slopes = torch.rand(2, 12, dtype=torch.float64, device=device)
    found = caputo(lambda s: (s[:, None] - knots).relu() @ slopes, doubles(1, device), alpha)
    exact = (1 - knots) ** (1 - alpha) @ slopes / math.gamma(2 - alpha)
    assert found.item() == pytest.approx(exact.item(), rel=1e-8)


def test_an_offset_or_a_cancellation_costs_no_digits_near_the_start(device):
    t = torch.tensor([1e-6, 1e-3], device=device)
    found = caputo(lambda s: 1000 + s, t, 0.8), caputo(lambda s: 1 - s.cos(), t, 0.8)
    exact = t**0.2 / math.gamma(1.2), t**1.2 / math.gamma(2.2)
    torch.testing.assert_close(found, exact, rtol=1e-5, atol=0)


@pytest.mark.parametrize("nodes", [None, 5])
@pytest.mark.parametrize("order, exact", [(1, math.cos), (1 - 1e-9, math.cos), (2, math.sin)])
def test_integer_orders_give_the_ordinary_derivative_and_the_gradient_from_below(
    order, exact, nodes, device
):
    def value(alpha):
        return caputo(torch.sin, doubles(1.3, device), alpha, nodes=nodes)

    alpha = doubles(order, device, True)
    for found in (value(order), value(alpha)):
        assert abs(found.item()) == pytest.approx(exact(1.3), abs=1e-8)
    below = (value(order) - value(order - 1e-7)).item() / 1e-7
    assert torch.autograd.grad(value(alpha), alpha)[0].item() == pytest.approx(below, rel=1e-5)


def test_a_removable_singularity_at_the_start_is_no_error(device):
    found = caputo(lambda s: s * s.sqrt(), doubles(2, device), 1.5)
    assert found.item() == pytest.approx(math.gamma(2.5), rel=1e-9)


@pytest.mark.parametrize("operator", OPERATORS)
@pytest.mark.parametrize("nodes", [None, 4])
def test_gradients_reach_the_points_the_limit_the_orders_and_captured_tensors(
    operator, nodes, device
):
    def result(points, t0, alpha, k):
        def fn(rows):
            x, t = rows.unbind(1)
            return torch.stack([torch.sin(k * t) * x, torch.exp(-x * t)], 1)

        return operator(fn, points, alpha, t0=t0, wrt=1, nodes=nodes)

    inputs = [[0.3, 0.2], [0.9, 4.0]], -0.1, [1.4, 0.6], 9.0
    inputs = [doubles(value, device, True) for value in inputs]
    assert torch.autograd.gradcheck(result, inputs, fast_mode=True)


def test_the_lower_limit_adds_no_nan_to_a_loss(device):
    t, alpha, k = (doubles(x, device, True) for x in ([0, 0.5], 0.4, 2))
    caputo(lambda s: k * s.sqrt(), t, alpha).sum().backward()
    slope = float(mpmath.diff(lambda x: 2 * of_power(0.5, 0.4, x), 0.5))
    assert t.grad.tolist() == pytest.approx([0, slope]) and alpha.grad.isfinite()
    assert k.grad.item() == pytest.approx(float(of_power(0.5, 0.4, 0.5)))


def test_higher_derivatives_are_right_or_raise(device):
    t, k, alpha = (doubles(x, device, True) for x in ([0.4, 3.0], 8.0, 0.6))
    assert torch.autograd.gradgradcheck(
        lambda t, k: caputo(lambda s: torch.sin(k * s), t, 0.6), (t, k), fast_mode=True
    )
    (slope,) = torch.autograd.grad(caputo(torch.square, t, alpha).sum(), t, create_graph=True)
    mixed = sum(mpmath.diff(lambda a, x: of_power(2, a, x), (0.6, x), (1, 1)) for x in (0.4, 3))
    assert torch.autograd.grad(slope.sum(), alpha)[0].item() == pytest.approx(float(mixed))
    with pytest.raises(NotImplementedError, match="second derivative"):
        torch.autograd.functional.hessian(lambda a: caputo(torch.sin, t, a).sum(), alpha)


def test_torch_func_agrees_with_autograd(device):
    def result(t, alpha):
        return caputo(lambda s: s.sqrt() + s.sin(), t, alpha)

    inputs = doubles([0.4, 3.0], device), doubles(0.6, device)
    expected = torch.autograd.functional.jacobian(result, inputs)
    torch.testing.assert_close(torch.func.jacrev(result, (0, 1))(*inputs), expected)
    tangent = torch.func.jvp(result, inputs, (inputs[0] * 0, torch.ones_like(inputs[1])))[1]
    torch.testing.assert_close(tangent, expected[1])
    mapped = torch.func.vmap(lambda t: caputo(torch.sin, t, 0.6, nodes=6))(inputs[0])
    torch.testing.assert_close(mapped, caputo(torch.sin, inputs[0], 0.6, nodes=6))
    with pytest.raises(ValueError, match="nodes="):
        torch.func.vmap(lambda t: result(t, 0.6))(inputs[0])


def test_a_network_matches_mpmath_and_its_weights_get_gradients(device):
    net = network(2, 3).double().to(device)
    points = 2 * torch.rand(3, 2, dtype=torch.float64, device=device)
    found = caputo(net, points, [0.5, 1.5, 0.2], wrt=1)
    assert found.shape == (3, 3, 3)
    (x, t), layers = points[1].tolist(), (net[0].weight, net[0].bias, net[2].weight[2])
    units = list(zip(*(layer.tolist() for layer in layers), strict=True))

    def slope(s):
        return sum(c * w[1] * mpmath.sech(w[0] * x + w[1] * s + b) ** 2 for w, b, c in units)

    exact = 2 * mpmath.quad(lambda r: slope(t - r * r), [0, t**0.5]) / mpmath.gamma(0.5)
    assert found[0, 1, 2].item() == pytest.approx(float(exact), rel=1e-10)
    (grad,) = torch.autograd.grad(found.sum(), net[2].weight)
    torch.testing.assert_close((grad * net[2].weight).sum(), found.sum())


@pytest.mark.parametrize("activation", [torch.nn.Tanh, torch.nn.ReLU, torch.nn.ELU])
def test_float32_networks_agree_with_float64(activation, device):
    net, t = network(1, 1, activation).to(device), 3 * torch.rand(50, 1, device=device) ** 4
    with torch.autocast(device.type):
        found = caputo(net, t, 0.7)
    expected = caputo(copy.deepcopy(net).double(), t.double(), 0.7)
    torch.testing.assert_close(found.double(), expected, rtol=0, atol=2e-5)


def test_two_integrals_compose_and_the_derivative_undoes_one(device):
    t, (a, b) = doubles([0.5, 2], device), (0.1 + 0.8 * torch.rand(2)).tolist()
    twice = integral(lambda s: integral(torch.cos, s, a), t, b)
    torch.testing.assert_close(twice, integral(torch.cos, t, a + b))
    torch.testing.assert_close(caputo(lambda s: integral(torch.cos, s, a), t, a), t.cos())


def test_shapes_and_numpy_inputs():
    assert caputo(torch.sin, np.ones((2, 3)), np.array([0.5, 1.5])).shape == (2, 2, 3)
    assert caputo(torch.sin, 1, torch.tensor([0.5])).shape == ()
    assert caputo(torch.sin, torch.empty(0), 0.5).shape == (0,)
    assert caputo(network(1, 4), np.ones((5, 1)), 0.5).shape == (5, 4)
    starts = np.array([-1.0, 3.0])
    found = integral(torch.ones_like, np.array([4, 4]), 2, t0=starts)
    np.testing.assert_allclose(found, (4 - starts) ** 2 / 2)
    with torch.inference_mode():
        assert caputo(torch.square, torch.tensor(1.0), 0.5).item() == pytest.approx(1.5045055)


def test_many_points_are_taken_in_bounded_pieces_and_keep_no_graph(device):
    sizes = []

    def fn(s):
        sizes.append(len(s))
        return s * s

    t = torch.linspace(0, 1, 300_001, device=device)
    found = caputo(fn, t, 0.5)
    assert max(sizes) <= rows_per_call(device) and not found.requires_grad
    torch.testing.assert_close(found, 2 * t**1.5 / math.gamma(2.5))


@pytest.mark.parametrize(
    "operator, fn, alpha, message",
    [
        (caputo, torch.sqrt, 1.5, "does not exist"),
        (caputo, torch.log, 0.5, "does not exist"),
        (integral, torch.reciprocal, 0.5, "too singular"),
        (integral, lambda s: 1 / (s * s - 0.3), 0.5, "too singular|not finite"),
        (integral, lambda s: (s - 0.5).sqrt(), 0.5, "not finite"),
        (integral, torch.rand_like, 0.5, "too noisy"),
        (caputo, lambda s: s.detach().sin(), 0.5, "autograd cannot follow"),
        (caputo, torch.sum, 0.5, "one result for each point"),
    ],
)
def test_what_cannot_be_computed_raises(operator, fn, alpha, message, device):
    with pytest.raises(ValueError, match=message):
        operator(fn, doubles([1.0], device), alpha)


@pytest.mark.parametrize(
    "changes, error, message",
    [
        ({"fn": np.ones(3)}, TypeError, "fdefast.sampled"),
        ({"fn": lambda s: 1.0}, TypeError, "must return a tensor"),
        ({"t": [-1.0]}, ValueError, "t - t0"),
        ({"t": [math.nan]}, ValueError, "t - t0"),
        ({"t": torch.ones(2).half()}, TypeError, "float32 or float64"),
        ({"alpha": 0}, ValueError, "alpha must be in"),
        ({"alpha": [0.5, 2.1]}, ValueError, "alpha must be in"),
        ({"alpha": np.ones((2, 2))}, ValueError, "number or a vector"),
        ({"t0": [0, 0, 0]}, ValueError, "t0 must broadcast"),
        ({"wrt": 0}, ValueError, "points, inputs"),
        ({"t": np.ones((3, 2)), "wrt": 2}, ValueError, "has 2 inputs"),
        ({"nodes": 0}, ValueError, "nodes must be"),
        ({"nodes": 5, "rtol": 1e-3}, ValueError, "one of them"),
        ({"rtol": 0}, ValueError, "rtol must be"),
    ],
)
def test_bad_arguments_are_named(changes, error, message):
    with pytest.raises(error, match=message):
        caputo(**{"fn": torch.sin, "t": [1.0, 2.0], "alpha": 0.5, **changes})


def test_the_physics_informed_example_recovers_the_order():
    example = runpy.run_path(Path(__file__).parents[1] / "examples/fractional_diffusion_pinn.py")
    assert example["main"]() == pytest.approx(example["TRUE_ORDER"], abs=0.01)


def in_numpy(function, s):
    return torch.from_numpy(function(s.detach().numpy()))


class NumpySine(torch.autograd.Function):
    """Autograd knows its first derivative, and takes that for a constant."""

    @staticmethod
    def forward(ctx, s):
        ctx.save_for_backward(s)
        return in_numpy(np.sin, s)

    @staticmethod
    def backward(ctx, grad):
        return grad * in_numpy(np.cos, *ctx.saved_tensors)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("nodes", [None, 8])
@pytest.mark.parametrize(
    "hidden",
    [
        lambda s: in_numpy(np.sin, s),
        lambda s: in_numpy(lambda x: np.interp(x, [0, 0.3, 1], [0, 0.1, 0]), s),
        lambda s: 0.001 * (50 * s.data).sin(),
        lambda s: s * s.detach(),
        lambda s: torch.tensor([math.exp(x) for x in s.tolist()]),
        torch.no_grad()(torch.cos),
    ],
)
def test_a_part_of_fn_that_autograd_cannot_follow_raises(hidden, nodes, dtype):
    def fn(s):
        return s + hidden(s)

    t = torch.linspace(0, 1, 5, dtype=dtype)
    with torch.no_grad(), pytest.raises(ValueError, match="cannot follow all of fn"):
        caputo(fn, t, 0.6, nodes=nodes)
    integral(fn, t, 0.6, nodes=8)  # which needs a slope only for its gradient
    with pytest.raises(ValueError, match="cannot follow all of fn"):
        integral(fn, t, doubles(0.6, grad=True), nodes=nodes)


def test_a_function_with_one_derivative_serves_where_one_is_enough():
    t = doubles([0.3, 1.0])
    torch.testing.assert_close(caputo(NumpySine.apply, t, 0.6), caputo(torch.sin, t, 0.6))
    for alpha in (1.5, doubles(0.6, grad=True)):
        with pytest.raises(ValueError, match="derivative of order 2"):
            caputo(NumpySine.apply, t, alpha)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("end", [1e-6, 1e-3, 1, 300])
@pytest.mark.parametrize(
    "fn",
    [
        lambda s: 1 - s.cos(),
        lambda s: (s + 1000) - 1000,
        lambda s: (40 * s).sin(),
        lambda s: s.tanh() - 1,
        lambda s: (s - 0.4).abs() + s.floor(),
        lambda s: s.float().sqrt(),
    ],
)
def test_a_harmless_detach_is_no_error_even_where_fn_is_rough_or_loses_digits(fn, end, dtype):
    t, alpha = torch.linspace(0, end, 9, dtype=dtype), doubles([0.6, 1.4], grad=True)
    found = caputo(lambda s: fn(s) + 0 * s.detach(), t, alpha, nodes=8)
    torch.testing.assert_close(found, caputo(fn, t, alpha, nodes=8), equal_nan=True)
