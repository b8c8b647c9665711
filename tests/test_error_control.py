"""The default method on problems whose values alone would allow steps that are far too long."""

import functools
import math

import numpy as np
import pytest
import torch
from problems import F64, assert_all_close, learnt, mlp
from scipy.integrate import quad, solve_ivp
from torch import nn
from torch.utils.checkpoint import checkpoint

import fdefast
from fdefast import SolverError, last_path, mittag_leffler, solve

F32 = torch.float32
both_ways = pytest.mark.parametrize("native", [True, False])
both_dtypes = pytest.mark.parametrize(("dtype", "rtol"), [(F32, 1e-4), (F64, 1e-8)])
T = torch.linspace(0, 10, 21, dtype=F64)
BY_AMPLITUDE = 0.077916  # d sum(y) / dp on T, for D^0.8 y = p sin(30 t) - y


def response(t, alpha, rate):
    """Of D^alpha y = 1 - rate y from rest, to a step at t = 0."""
    power = torch.as_tensor(t, dtype=F64).clamp(min=0) ** alpha
    return power * mittag_leffler(-rate * power, alpha, alpha + 1)


def impulse_response(t, alpha, rate):
    t = torch.as_tensor(t, dtype=F64)
    safe = t.clamp(min=1e-300)
    return (t > 0) * safe ** (alpha - 1) * mittag_leffler(-rate * safe**alpha, alpha, alpha)


def assert_within(y, exact, rtol):
    assert (y.detach().flatten() - exact.flatten()).abs().max() <= rtol * exact.abs().max()


@both_ways
@pytest.mark.parametrize(
    "options", [{}, {"method": "trapezoid", "h": 0.002}, {"method": "l1", "h": 0.002}]
)
def test_an_input_that_is_only_added_gets_its_gradient(native, options):
    u, t = learnt(torch.ones(5)), torch.linspace(0, 2, 5, dtype=F64)
    solve(lambda t, y, u: u - 5 * y, t, t[2:3], 0.6, u=u, native=native, **options).sum().backward()
    np.testing.assert_allclose(u.grad, [0.0322, 0.1865, 0.1833, 0.1769, 0.1459], atol=2e-4)


@both_ways
@pytest.mark.parametrize("value", [0, 1e-9, 1e-4, 1, 1e9])
def test_a_gradient_does_not_depend_on_its_parameters_size(device, native, value):
    p, y0 = learnt(value, device, F32), torch.ones(1, device=device)
    solve(lambda t, y: p * (30 * t).sin() - y, T, y0, 0.8, native=native).sum().backward()
    assert p.grad.item() == pytest.approx(BY_AMPLITUDE, rel=1e-3)


def test_a_neighbour_that_would_chatter_does_not_spoil_a_gradient():
    p, y0 = learnt(0.0, dtype=F32), learnt([1.0, 0.0], dtype=F32)

    def f(t, y):
        return torch.cat([p * (30 * t).sin() - y[:, :1], -0.1 * y[:, 1:].sign()], 1)

    solve(f, T, y0, 0.8).sum().backward()
    assert p.grad.item() == pytest.approx(BY_AMPLITUDE, rel=1e-3)


@both_ways
@both_dtypes
def test_a_gradient_that_has_decayed_is_right_in_its_own_size(native, dtype, rtol):
    y0 = learnt([1.0], dtype=dtype)
    solve(lambda t, y: 1 - y, [0, 20], y0, 1.0, native=native)[0, -1].backward()
    assert y0.grad.item() == pytest.approx(math.exp(-20), rel=10 * rtol, abs=0)


@both_dtypes
@pytest.mark.parametrize("alpha", [0.2, 0.8, 1.0, 1.5])
def test_the_time_of_a_switch_gets_its_gradient(dtype, rtol, alpha):
    p = learnt([[3.3], [6.1]], dtype=dtype)
    solve(
        lambda t, y: 2 * (t > p) - y, T, torch.ones(2, 1, dtype=dtype), alpha, dy0=0
    ).sum().backward()
    assert_within(p.grad, -2 * impulse_response(T - p.detach(), alpha, 1).sum(1), 10 * rtol)


@pytest.mark.parametrize(
    ("f", "native"),
    [
        (lambda p, t, y: 1.0 * (t > p) - y, False),
        (lambda p, t, y: (t > p).to(y), False),
        (lambda p, t, y: 1 + (y > p).to(y), False),
        (lambda p, t, y: 1 + (y > p).to(y), True),
        (lambda p, t, y: p + y.floor() / 9, True),
    ],
)
def test_a_jump_whose_time_has_no_gradient_raises(f, native):
    p = learnt(3.3)
    with pytest.raises(SolverError, match="that time moves"):
        solve(functools.partial(f, p), [0, 4], T[2:3], 0.9, native=native).sum().backward()


@both_ways
def test_a_continuous_choice_is_no_jump(native):
    k = learnt(2.0)
    y = solve(
        lambda t, y: 1 + torch.where(y > 1, k * (y - 1), 0), [0, 2], T[:1], 1.0, native=native
    )
    y[0, -1].backward()
    assert k.grad.item() == pytest.approx((math.exp(2) + 1) / 4, rel=1e-5)


@both_ways
@both_dtypes
def test_every_dose_is_seen(native, dtype, rtol):
    t = torch.linspace(0, 168, 673, dtype=dtype)
    y = solve(lambda t, y: 10 * (t % 24 < 1) - 0.2 * y, t, t[:1], 0.8, native=native)
    since = t.double()[:, None] - torch.arange(0, 168, 24)
    assert_within(y, 10 * (response(since, 0.8, 0.2) - response(since - 1, 0.8, 0.2)).sum(1), rtol)


def test_short_pulses_in_a_long_record_are_found_between_the_outputs():
    v = solve(lambda t, v: ((t % 3610 < 10) * 1.0 - v) / 10, [0, 140799], T[:1], 0.5)
    assert v[0, -1].item() == pytest.approx(0.2656919, abs=1e-7)


@both_dtypes
def test_a_compiled_pulse_is_found_however_narrow(dtype, rtol):
    end = 3.3 + 1e-9
    y = solve(lambda t, y: torch.where((t > 3.3) & (t < end), 1e9, 0.0), T, T[:1].to(dtype), 1.0)
    assert_within(y, 1e9 * (end - 3.3) * (T > 3.3), max(rtol, 1e-6))


def gaussian(centre, width):
    return lambda t: torch.exp(-(((t - centre) / width) ** 2))


@both_ways
@pytest.mark.parametrize("centre", [13.71, 48.02, 77.35])
@pytest.mark.parametrize("height", [0.0, 1.0])
def test_a_smooth_pulse_that_the_outputs_show_is_resolved(native, centre, height):
    t, p, pulse = torch.linspace(0, 100, 1001), learnt(height, dtype=F32), gaussian(centre, 0.1)
    y = solve(lambda t, y: p * pulse(t), t, t[:1], 1.0, native=native)[0, -1]
    y.backward()
    area = 0.1 * math.sqrt(math.pi)
    assert y.item() == pytest.approx(height * area, rel=1e-4)
    assert p.grad.item() == pytest.approx(area, rel=1e-3)


@both_ways
@both_dtypes
@pytest.mark.parametrize("rate", [10, 30])
def test_a_component_that_dips_grows_back(native, dtype, rtol, rate):
    t, y0 = torch.linspace(0, 2 * math.pi, 9, dtype=F64), learnt([1.0], dtype=dtype)
    y = solve(lambda t, y: -rate * t.sin() * y, t, y0, 1.0, native=native)
    assert_within(y, torch.exp(rate * (t.cos() - 1)), rtol)
    if rate == 10:
        y[0, -1].backward()
        assert y0.grad.item() == pytest.approx(1, rel=10 * rtol)


def lorenz(t, y):
    x, z, w = y.unbind(1)
    return torch.stack([10 * (z - x), x * (28 - w) - z, x * z - 8 / 3 * w], 1)


def predator_and_prey(t, y):
    return y * (y.flip(1) - 1) * y.new_tensor([-1, 1])


@pytest.mark.parametrize(
    ("f", "y0", "end", "native"),
    [
        (predator_and_prey, [10.0, 1.0], 40, True),
        (predator_and_prey, [10.0, 1.0], 40, False),
        (lorenz, [-8.0, 7.0, 27.0], 12, True),
    ],
)
def test_errors_that_the_problem_amplifies_stay_within_the_tolerance(f, y0, end, native):
    t = np.linspace(0, end, 200)
    peer = solve_ivp(
        lambda t, y: f(t, torch.from_numpy(y)[None])[0],
        (0, end),
        y0,
        "DOP853",
        t,
        rtol=1e-13,
        atol=0,
    )
    error = (solve(f, t, y0, 1.0, native=native)[0] - torch.from_numpy(peer.y.T)).abs().amax(0)
    assert (error.numpy() <= 1e-4 * abs(peer.y).max(1)).all()


def test_chaos_beyond_any_tolerance_raises_but_can_be_solved_locally():
    with pytest.raises(SolverError, match="method='local'") as error:
        solve(lorenz, np.arange(101), [-8.0, 7.0, 27.0], 1.0)
    assert 15 < error.value.time < 40
    assert (
        10
        < solve(lorenz, np.arange(101), [-8.0, 7.0, 27.0], 1.0, method="local")[..., 2].mean()
        < 30
    )


def test_times_that_float32_cannot_hold_give_the_right_answer_or_an_error():
    def f(t, y):
        return (t - 1.7e9).sin() - y

    exact = (T.sin() - T.cos() + 3 * (-T).exp()) / 2
    assert_within(solve(f, 1.7e9 + T, [1.0], 1.0), exact, 1e-4)
    assert_within(solve(lambda t, y: -y, 1.7e9 + T, [1.0], 1.0, native=False), (-T).exp(), 1e-4)
    with pytest.raises(SolverError, match="from the start"):
        solve(f, 1.7e9 + T, [1.0], 1.0, native=False)


@both_ways
@pytest.mark.parametrize("activation", [nn.ReLU, nn.LeakyReLU, lambda: nn.ReLU(inplace=True)])
def test_kinks_of_a_network_need_no_short_steps_for_their_gradients(native, activation):
    net, y0 = mlp(2, 32, 32, 2, activation=activation), torch.randn(3, 2, dtype=F64)
    t, gradients, steps = torch.linspace(0, 2, 21), [], []
    for dtype, options in ((F64, {"h": 2**-12, "native": True}), (F32, {"native": native})):
        start = learnt(y0, dtype=dtype)
        net.to(dtype)
        y = solve(lambda t, y: 2 * net(y), t, start, 0.8, **options)
        gradients.append(torch.autograd.grad(y.square().mean(), [start, *net.parameters()]))
        steps.append(last_path().steps)
    for exact, ours in zip(*gradients, strict=True):
        assert_within(ours, exact, 1e-3)
    assert steps[1] < 60


def test_a_gate_does_not_reach_a_root():
    k = learnt(1.0)
    y = solve(lambda t, y: 1 + k * (y - 1).clamp(min=1e-4).sqrt(), [0, 2], T[:1], 1.0)
    y[0, -1].backward()
    with torch.no_grad():
        ends = [
            solve(
                lambda t, y, k=k: 1 + k * (y - 1).clamp(min=1e-4).sqrt(),
                [0, 2],
                T[:1],
                1.0,
                rtol=1e-12,
            )
            for k in (1 - 1e-4, 1 + 1e-4)
        ]
    assert k.grad.item() == pytest.approx((ends[1] - ends[0])[0, -1].item() / 2e-4, rel=1e-5)


def test_the_gradient_in_the_order_at_one_is_that_of_the_logarithmic_kernel():
    """For y' = -y, the tangent solves z' = -z + d/dt of (log + Euler's constant) * y'."""
    alpha = learnt(1.0)
    solve(lambda t, y: -y, [0, 3], T[2:3], alpha)[0, -1].backward()
    exact = quad(lambda s: (2 - s) * math.exp(s - 3) * (math.log(s) + np.euler_gamma), 0, 3)[0]
    assert alpha.grad.item() == pytest.approx(exact, rel=1e-7)


def forced(p):
    return lambda t, y: p * (30 * t).sin() - y


def test_each_lambda_of_a_loop_keeps_its_own_variables_for_the_backward_pass():
    amplitudes, loss = [learnt(0.0, dtype=F32), learnt(1e-6, dtype=F32)], 0
    for p in amplitudes:
        loss += solve(lambda t, y: p * (30 * t).sin() - y, T, [1.0], 0.8, native=False).sum()  # noqa: B023
    loss.backward()
    assert [p.grad.item() for p in amplitudes] == pytest.approx([BY_AMPLITUDE] * 2, rel=1e-3)


@pytest.mark.parametrize("change", [{"p": learnt(0.0, dtype=F32)}, {"rate": 2}])
def test_an_f_that_has_changed_before_it_must_be_called_again_raises(change):
    held = {"p": learnt(0.0, dtype=F32), "rate": 1}
    y = solve(
        lambda t, y: held["p"] * (30 * t).sin() - held["rate"] * y, T, [1.0], 0.8, native=False
    )
    held |= change
    with pytest.raises(SolverError, match="has changed"):
        y.sum().backward()


def test_a_refined_gradient_passes_once_through_the_users_graph():
    root = learnt(0.0, dtype=F32)
    p = 3 * root
    p.retain_grad()
    root.register_hook(lambda gradient: 2 * gradient)
    y = solve(lambda t, y: (p + root) * (30 * t).sin() - y, T, [1.0], 0.8, native=False)
    y.sum().backward()
    assert p.grad.item() == pytest.approx(BY_AMPLITUDE, rel=1e-3)
    assert root.grad.item() == pytest.approx(8 * BY_AMPLITUDE, rel=1e-3)


def test_a_variable_order_gets_its_gradient_after_a_refinement():
    p, a = learnt(0.0), learnt(0.8)
    loss = solve(forced(p), T[:5], T[2:3], lambda t: a + 0 * t).sum()
    constant = solve(forced(p), T[:5], T[2:3], a).sum()
    assert_all_close(*(torch.autograd.grad(x, [p, a]) for x in (loss, constant)), 1e-7)


@both_ways
@pytest.mark.parametrize("options", [{}, {"method": "trapezoid", "h": 0.01}])
def test_autograds_other_ways_give_the_same_gradient(native, options):
    def end(p):
        return solve(forced(p), T[:3], torch.ones(1, dtype=F64), 0.8, native=native, **options)

    p = learnt(0.0)
    rows = torch.autograd.functional.jacobian(end, p)
    assert_all_close([torch.autograd.functional.jacobian(end, p, vectorize=True)], [rows], 1e-8)
    saved = torch.autograd.grad(checkpoint(end, p, use_reentrant=False).sum(), p)
    assert_all_close(saved, [rows.sum()], 1e-8)
    assert torch.autograd.grad(end(p).sgn().sum(), p)[0] == 0


@pytest.mark.parametrize("method", ["adaptive", "local", "trapezoid", "pece"])
def test_last_path_counts_the_work(method):
    times = []
    options = {"method": method} | ({} if method in ("adaptive", "local") else {"h": 0.1})
    solve(lambda t, y: times.append(t) or -y, [0, 2], [1.0], 0.5, native=False, **options)
    path = fdefast.last_path()
    assert path.evaluations == len(times)
    assert path.steps == 20 if "h" in options else 5 < path.steps < 40
    assert (path.rejected > 0) == ("h" not in options)


@both_dtypes
@pytest.mark.parametrize(("alpha", "count"), [(2.0, 8), (1.7, 60), (0.6, 60)])
def test_a_front_runs_into_components_that_start_at_zero(dtype, rtol, alpha, count):
    matrix = nn.functional.pad(torch.eye(count, dtype=F64), (1, 1)).diff(n=2)
    (rates, basis), y0 = torch.linalg.eigh(matrix), torch.eye(count, dtype=dtype)[0]
    y = solve(lambda t, y: nn.functional.pad(y, (1, 1)).diff(n=2), T / 2, y0, alpha, dy0=0)
    exact = mittag_leffler(rates * (T[:, None] / 2) ** alpha, alpha) * basis[0] @ basis.T
    assert ((y[0] - exact).abs().amax(0) <= rtol * exact.abs().amax(0) + 1e-12).all()
    assert last_path().steps < 300


@both_dtypes
def test_a_component_in_tiny_units_that_starts_at_zero_is_not_taken_for_part_of_a_front(
    dtype, rtol
):
    scales = torch.tensor([0, 1e-15], dtype=dtype)
    y = solve(lambda t, y: scales * (9 * t).cos(), T, [1e6, 0], 1.0, dtype=dtype)
    assert_within(y[..., 1], 1e-15 * (9 * T).sin() / 9, rtol)


@pytest.mark.parametrize("shape", [lambda x: x.clamp(min=0).sqrt(), lambda x: x.abs().sqrt()])
def test_a_lag_under_a_root_gets_its_gradient(shape):
    lag = learnt(1.0)
    solve(lambda t, y: shape(t - lag) + 0 * y, [0, 3], T[:1], 1.0)[0, -1].backward()
    ends = shape(torch.tensor([-1.0, 2.0], dtype=F64))
    assert lag.grad.item() == pytest.approx((ends[0] - ends[1]).item(), rel=1e-6)


def test_a_gradient_that_is_zero_but_for_rounding_is_not_refined():
    net, calls = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 3)), []
    net.register_forward_hook(lambda *_: calls.append(1))
    solve(lambda t, y: net(y), [0, 1], torch.randn(8, 3), 0.8).square().sum().backward()
    assert len(calls) < 8 * last_path().evaluations
    assert net[0].bias.grad.abs().max() < 1e-4 * net[0].weight.grad.abs().max()


@both_dtypes
def test_a_saturating_rate_that_runs_dry_takes_few_steps(dtype, rtol):
    def f(t, y):
        return torch.stack([-2 * y[:, 0], 2 * y[:, 0] - 10 * y[:, 1] / (1e-3 + y[:, 1])], 1)

    assert abs(solve(f, [0, 24], [100, 0], 1.0, dtype=dtype)[0, -1, 1]) < 70 * rtol
    assert last_path().steps < 300


@both_ways
@pytest.mark.parametrize("y0", [0.0, 0.03, 0.1, 0.2])
def test_threshold_is_crossed_on_time_in_float32(y0, native):
    """Just after the crossing the solution is so steep that it shows any error in that time."""
    crossing, alpha = 0.0005, 0.37
    level = y0 + (8 - 8 * y0) * response(torch.tensor(crossing, dtype=F64), alpha, 8).item()
    t = torch.tensor([0, crossing * 1.01, crossing * 3], dtype=F64)
    y = solve(
        lambda t, y: 8 + 14 * (y > level) - 8 * y, t, torch.tensor([y0]), alpha, native=native
    )
    exact = y0 + (8 - 8 * y0) * response(t, alpha, 8) + 14 * response(t - crossing, alpha, 8)
    assert (y[0, :, 0] - exact).abs().max() <= 1e-4 * exact.max()
