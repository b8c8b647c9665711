"""Gradients of the adaptive and implicit methods, against closed forms and finite differences."""

import gc
import math
import subprocess
import sys

import pytest
import torch
from problems import assert_all_close, learnt, mlp, with_gradients
from torch import nn

import fdefast
from fdefast import solve

F32, F64 = torch.float32, torch.float64
both_ways = pytest.mark.parametrize("native", [True, False])
METHODS = [{"rtol": 1e-10}, {"method": "trapezoid", "h": 0.07}, {"method": "l1", "h": 0.07}]


def leaf(value, dtype=F64, device="cpu"):
    return learnt(value, device, dtype)


def assert_matches_differences(solution, leaves, tolerance=1e-6):
    """Compares a random directional derivative of a random sum, for each leaf in turn."""
    y = solution()
    weights = torch.randn_like(y)
    for x, gradient in zip(leaves, torch.autograd.grad(y, leaves, weights), strict=True):
        step, sums = 1e-4 * torch.randn_like(x).clamp(-1, 1), []
        with torch.no_grad():
            for sign in (1, -2):
                x += sign * step
                sums.append((solution() * weights).sum())
            x += step
        slope, scale = (gradient * step).sum(), 1e-4 * gradient.norm()
        assert abs((sums[0] - sums[1]) / 2 - slope) <= tolerance * scale


@both_ways
@pytest.mark.parametrize(
    ("options", "tolerance"),
    [({}, 1e-8), ({"method": "trapezoid", "h": 2e-3}, 1e-4), ({"method": "l1", "h": 2e-3}, 1e-3)],
)
def test_the_gradient_in_the_order(device, native, options, tolerance):
    alpha, y0 = leaf(0.6, device=device), torch.ones(1, dtype=F64, device=device)
    y = solve(lambda t, y: -y, [0, 1], y0, alpha, native=native, **options)[0, -1, 0]
    y.backward()
    assert y.item() == pytest.approx(0.4133273409431063, abs=tolerance)
    assert alpha.grad.item() == pytest.approx(-0.140533982793533, abs=tolerance)


@pytest.mark.parametrize("alpha", [0.1, 0.4, 0.8, 1.0, 1.4, 1.9])
@pytest.mark.parametrize(("dtype", "rtol"), [(F32, 1e-4), (F64, 1e-5), (F64, 1e-8), (F64, 1e-11)])
def test_gradients_meet_the_tolerance(alpha, dtype, rtol):
    t = torch.tensor([0, 1e-3, 0.1, 1, 2.5, 4], dtype=F64)
    leaves = y0, k, a = leaf([1.0], dtype), leaf(3.0, dtype), leaf(alpha)
    y = solve(lambda t, y: -k * y, t, y0, a, dy0=0, rtol=rtol).flatten()
    exact = y0 * fdefast.mittag_leffler(-k * t**a, a)

    def jacobian(values):
        rows = [torch.autograd.grad(value, leaves, retain_graph=True) for value in values[1:]]
        return torch.tensor([[part.item() for part in row] for row in rows], dtype=F64)

    expected = jacobian(exact)
    assert ((jacobian(y) - expected).abs() <= rtol * expected.abs().amax(0).clamp(min=1)).all()


@both_ways
@pytest.mark.parametrize(("dtype", "rtol"), [(F32, 1e-4), (F64, 1e-8)])
@pytest.mark.parametrize(("rate", "value"), [(1, 0.1201130449956967), (1e3, 1.1326e-4)])
def test_exact_values_do_not_hide_a_coarse_gradient(device, native, dtype, rtol, rate, value):
    y0 = leaf([0.0], dtype, device)
    solve(lambda t, y: -rate * y, [0, 10], y0, 0.6, native=native)[0, -1].backward()
    assert y0.grad.item() == pytest.approx(value, abs=rtol)


@both_ways
@pytest.mark.parametrize(("dtype", "rtol"), [(F32, 1e-4), (F64, 1e-8)])
@pytest.mark.parametrize("rest", [0.0, 1.0])
def test_the_gradient_keeps_growing_on_an_unstable_equilibrium(native, dtype, rtol, rest):
    y0 = leaf([rest], dtype)
    solve(lambda t, y: torch.tanh(y - rest), [0, 40], y0, 0.5, native=native)[0, -1].backward()
    assert y0.grad.item() == pytest.approx(math.exp(40) * math.erfc(-(40**0.5)), rel=5 * rtol)


@both_ways
@pytest.mark.parametrize(("dtype", "rtol"), [(F32, 1e-4), (F64, 1e-8)])
def test_a_parameter_at_zero_gets_an_accurate_gradient(native, dtype, rtol):
    k = leaf(0.0, dtype)
    y = solve(lambda t, y: k * torch.cos(20 * t), [0, 3], [1.0], 1.0, dtype=dtype, native=native)
    y[0, -1].backward()
    assert k.grad.item() == pytest.approx(math.sin(60) / 20, abs=rtol)


@both_ways
@pytest.mark.parametrize("options", METHODS)
@pytest.mark.parametrize("stiffness", [0, 300])
def test_every_gradient_matches_finite_differences(device, native, options, stiffness):
    batch = 11 if native else 2
    net = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 2)).to(device, F64)
    orders = [0.5, 0.9] if options.get("method") == "l1" or stiffness else [0.6, 1.4]
    y0, dy0, gain = (leaf(torch.randn(batch, 2), device=device) for _ in range(3))
    u, alpha = leaf(torch.randn(batch, 3, 1), device=device), leaf(orders, device=device)

    def f(t, y, u):
        return gain * net(torch.cat([y, u * t], 1)) - stiffness * y

    def solution():
        return solve(f, [0, 0.4, 1], y0, alpha, u=u, dy0=dy0, native=native, **options)

    leaves = [y0, alpha, u, gain, net[0].weight, *([dy0] if orders[1] > 1 else [])]
    assert_matches_differences(solution, leaves, 1e-5 if stiffness else 1e-6)


@both_ways
@pytest.mark.parametrize("options", METHODS[::2])
def test_a_network_for_the_order_gets_its_gradient(device, native, options):
    order = nn.Sequential(nn.Linear(1, 4), nn.Tanh(), nn.Linear(4, 1), nn.Sigmoid()).to(device, F64)
    y0, k = leaf([[1.0, 2.0], [0.5, -1.0]], device=device), leaf(2.0, device=device)

    def solution():
        return solve(lambda t, y: t - k * y.sin(), [0, 0.5, 2], y0, order, native=native, **options)

    assert_matches_differences(solution, [y0, k, order[0].weight, order[2].bias])


@pytest.mark.parametrize("across_rows", [False, True])
def test_gradients_of_a_large_stiff_state(across_rows):
    y0, k = leaf(torch.randn(70, 1) if across_rows else torch.randn(1, 70)), leaf(30.0)

    def f(t, y):
        axis = int(not across_rows)
        return k * (y.roll(1, axis) - 2 * y + y.roll(-1, axis))

    y = solve(f, [0, 1], y0, 0.7, rtol=1e-6)[:, -1].flatten()
    rates = k * (2 * torch.sin(math.pi * torch.arange(70, dtype=F64) / 70)) ** 2
    exact = torch.fft.ifft(torch.fft.fft(y0.flatten()) * fdefast.mittag_leffler(-rates, 0.7)).real
    weights = torch.randn_like(y)
    ours, theirs = (torch.autograd.grad(x, [y0, k], weights) for x in (y, exact))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-6)


@both_ways
def test_a_relu_network_in_float32_has_the_gradients_of_float64(native):
    net = nn.Sequential(nn.Linear(2, 16), nn.ReLU(), nn.Linear(16, 2))
    y0, t, gradients = torch.randn(2, 2), torch.linspace(0, 4, 30), []
    for dtype, options in ((F32, {"native": native}), (F64, {})):
        net.to(dtype)
        y = solve(lambda t, y: 2 * net(y), t, y0.to(dtype), 0.7, **options)
        parts = torch.autograd.grad(y.square().mean(), list(net.parameters()))
        gradients.append(torch.cat([part.flatten().double() for part in parts]))
    assert (gradients[0] - gradients[1]).abs().max() <= 3e-4 * gradients[1].abs().max()


@pytest.mark.parametrize(("dtype", "rtol"), [(F32, 1e-4), (F64, 1e-8)])
def test_a_kink_leaves_the_gradient_within_twice_the_tolerance(dtype, rtol):
    """y' = 1 + k relu(y - c) has y = t until c, and then c + expm1(k (t - c)) / k."""
    for place in torch.linspace(0.1, 0.9, 40).tolist():
        leaves = k, c = leaf(2.0, dtype), leaf(place, dtype)
        y = solve(lambda t, y, k=k, c=c: 1 + k * (y - c).relu(), [0, 1], [0.0], 1.0, dtype=dtype)
        exact = c + torch.expm1(k.double() * (1 - c.double())) / k
        ours, theirs = (torch.stack(torch.autograd.grad(x, leaves)) for x in (y[0, -1, 0], exact))
        assert (ours - theirs).abs().max() <= 2 * rtol * max(1, theirs.abs().max())


@pytest.mark.parametrize("seed", range(5))
def test_the_adjoint_converges_where_rounding_decides_the_side_of_a_kink(seed):
    torch.manual_seed(seed)
    net, y0 = mlp(7, 128, 7, activation=nn.ReLU).float(), leaf(torch.randn(7).tolist(), F32)
    with torch.no_grad():
        net[0].bias.copy_(-net[0].weight @ y0)
        net[2].bias.zero_()
    y = solve(lambda t, y: net(y), [0, 1], y0, 0.7, method="l1", h=0.1)
    y[0, -1].sum().backward()
    assert (y0.grad - 1).abs().max() < 1


def test_relu_networks_have_the_gradients_of_fine_fixed_steps():
    errors = []
    for seed in range(20):
        torch.manual_seed(seed)
        net, y0, gradients = mlp(2, 32, 2, activation=nn.ReLU), torch.randn(2), []
        for dtype, h in ((F32, None), (F64, 2**-13)):
            net.to(dtype)
            y = solve(lambda t, y, net=net: 3 * net(y), range(5), y0.to(dtype), 0.6 + seed / 50, h)
            parts = torch.autograd.grad(y.square().mean(), list(net.parameters()))
            gradients.append(nn.utils.parameters_to_vector(parts).double())
        errors.append((gradients[0] - gradients[1]).abs().max() / gradients[1].abs().max() / 1e-4)
    assert torch.stack(errors).median() < 0.4
    assert max(errors) < 3


@pytest.mark.parametrize("alpha", [0.9, 1.0, 1.4, 1.9])
@pytest.mark.parametrize(("dtype", "rtol"), [(F32, 1e-4), (F32, 1e-6), (F64, 1e-8), (F64, 1e-11)])
def test_rounding_is_not_taken_for_kinks(alpha, dtype, rtol):
    def panels(f):
        solve(f, [0, 8], leaf([1.0], dtype), alpha, dy0=0, rtol=rtol)
        return fdefast.last_path().steps

    assert panels(lambda t, y: 3 - 7 * y + (y - 9).relu()) < 5 * panels(lambda t, y: 3 - 7 * y)


@pytest.mark.parametrize("rate", [2.0, 3.0, 4.0, 5.0])
def test_a_tight_gradient_near_order_two_takes_few_steps(rate):
    k = leaf(rate)
    solve(lambda t, y: -k * y, [0, 4], leaf([1.0]), leaf(1.9), dy0=0, rtol=1e-11)
    assert fdefast.last_path().steps < 50


def test_a_called_f_loads_no_heavy_module():
    code = """import sys, torch, fdefast
y0 = torch.ones(1, requires_grad=True)
fdefast.solve(lambda t, y: -y, [0, 1], y0, 0.5, native=False).sum().backward()
assert "sympy" not in sys.modules"""
    subprocess.run([sys.executable, "-c", code], check=True)


@both_ways
def test_a_captured_tensor_passes_its_gradient_on(native):
    root = leaf(0.3)
    k = root.exp()
    solve(lambda t, y: -k * y, [0, 1], [1.0], 1.0, dtype=F64, native=native)[0, -1].backward()
    assert root.grad.item() == pytest.approx(-(k * torch.exp(-k)).item(), abs=1e-8)


@pytest.mark.parametrize("seed", range(3))
def test_many_states_with_very_different_orders_converge_with_the_tolerance(seed):
    torch.manual_seed(seed)
    net, y0 = mlp(20, 12, 20), leaf(torch.randn(2, 20))
    alpha, results = leaf(torch.linspace(0.1, 1.9, 20)), []
    for rtol in (1e-6, 1e-9):
        y = solve(lambda t, y: 2 * net(y) - y - y**3, [0, 0.5, 1], y0, alpha, dy0=0, rtol=rtol)
        results.append(with_gradients(y, [y0, alpha, net[0].weight]))
    assert_all_close(*results, 1e-6)


def test_a_parameter_on_a_late_branch_gets_its_gradient():
    k = leaf(2.0)
    y = solve(lambda t, y: k + 0 * y if t[0, 0] > 1 else 0 * y, [0, 3], [1.0], 1.0, dtype=F64)
    y[0, -1].backward()
    assert k.grad.item() == pytest.approx(2, abs=1e-7)


def test_autograd_inside_f():
    y0, k = leaf([1.0, -2.0]), leaf(1.5)

    def f(t, y):
        return -torch.autograd.grad((k * y**4 / 4).sum(), y, create_graph=True)[0]

    ours, plain = (solve(g, [0, 1], y0, 0.7) for g in (f, lambda t, y: -k * y**3))
    torch.testing.assert_close(ours, plain, rtol=0, atol=1e-8)
    gradients = [torch.autograd.grad(y.sum(), [y0, k]) for y in (ours, plain)]
    torch.testing.assert_close(*gradients, rtol=0, atol=1e-8)


def test_an_f_with_float32_inside_still_gets_its_gradient():
    y0 = leaf([1.0])
    solve(lambda t, y: -y.float(), [0, 10], y0, 0.6, rtol=1e-6)[0, -1].backward()
    assert y0.grad.item() == pytest.approx(0.1201130449956967, abs=1e-6)


def test_a_start_on_the_edge_of_the_domain_is_still_solved():
    y0 = leaf([[1.0, 1.0, 1.0, 1.0]])
    y = solve(lambda t, y: -1 + 0 * (1 - y).sqrt(), [0, 1], y0, 0.5)
    assert y[0, -1, 0].item() == pytest.approx(1 - 1 / math.gamma(1.5), abs=1e-8)


@both_ways
def test_solves_keep_nothing_of_each_other(native):
    alpha, y0 = leaf(0.6), leaf([1.0])
    first = solve(lambda t, y: -y, [0, 1], y0, alpha, native=native)[0, -1]
    solve(lambda t, y: y.sin(), [0, 2], [3.0, 1.0], 0.3, native=native)
    assert torch.equal(first, solve(lambda t, y: -y, [0, 1], y0, alpha, native=native)[0, -1])
    with torch.no_grad():
        alpha.fill_(0.9)
    for _ in range(2):
        (slope,) = torch.autograd.grad(first, alpha, retain_graph=True)
        assert slope.item() == pytest.approx(-0.140533982793533, abs=1e-8)


@both_ways
def test_a_solve_is_freed_without_the_collector(native):
    def step():
        y = solve(lambda t, y: -k * y + p * (30 * t).sin(), [0, 1], [1.0], 0.5, native=native)
        y.sum().backward(retain_graph=True)

    def tensors():
        return sum(type(x) is torch.Tensor for x in gc.get_objects())

    k, p = leaf(1.0), leaf(0.0)
    step()
    gc.collect()
    gc.disable()
    try:
        before = tensors()
        step()
        assert tensors() == before
    finally:
        gc.enable()


@both_ways
def test_a_result_that_needs_no_gradient_has_no_graph(native):
    k = leaf(1.0)
    assert not solve(lambda t, y: -y, [0, 1], [1.0], lambda t: 0.5, native=native).requires_grad
    with torch.no_grad():
        assert not solve(lambda t, y: -k * y, [0, 1], [1.0], 0.5, native=native).requires_grad


def test_transforms_raise():
    def end(y0):
        return solve(lambda t, y: -(y**3), [0, 1], y0, 0.5).sum()

    y0 = leaf([1.0])
    with pytest.raises(NotImplementedError, match="Pass h"):
        torch.func.jvp(end, (y0,), (y0,))
