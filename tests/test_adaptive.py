"""The default method's values: each is within its tolerance of something independent."""

import itertools
import math

import numpy as np
import pytest
import torch
from scipy.integrate import solve_ivp
from scipy.special import erfcx
from torch import nn

import fdefast
from fdefast import SolverError, solve
from fdefast._kernels import native as kernels

F32, F64 = torch.float32, torch.float64
TIMES = torch.cat(
    [torch.zeros(1), torch.logspace(-7, -1, 40), torch.linspace(0.11, 5, 90)]
).double()
both_ways = pytest.mark.parametrize("native", [True, False])


def ones(*shape, dtype=F64, device="cpu"):
    return torch.ones(shape or (1,), dtype=dtype, device=device)


def relaxation(alpha, rate, t=TIMES):
    return fdefast.mittag_leffler(-rate * t**alpha, alpha)


def assert_within(y, exact, rtol):
    """`y` is (batch, times, ...); the error counts against each component's largest magnitude."""
    exact = torch.as_tensor(exact).reshape(y.shape)
    error = (y.detach().cpu().double() - exact).abs().amax(1) / exact.abs().amax(1)
    assert error.max() <= rtol


def step_response(t, alpha, start):
    return (t - start).clamp(min=0) ** alpha / math.gamma(alpha + 1)


@pytest.mark.parametrize("alpha", [0.1, 0.3, 0.5, 0.8, 0.999, 1.0, 1.001, 1.3, 1.6, 1.9, 2.0])
@pytest.mark.parametrize("dtype", [F32, F64])
def test_every_tolerance_is_met_at_every_order(alpha, dtype):
    for rate in (1, 7):
        exact = relaxation(alpha, rate)
        for digits in range(2, 6 if dtype is F32 else 12):
            y = solve(
                lambda t, y, k=rate: -k * y,
                TIMES,
                ones(dtype=dtype),
                alpha,
                dy0=0,
                rtol=0.1**digits,
            )
            assert y.dtype is dtype
            assert_within(y, exact, 0.1**digits)


@both_ways
@pytest.mark.parametrize(
    ("alpha", "rate", "end", "value"),
    [
        (0.6, 1, 10, 0.1201130449956967),
        (0.5, 50, 3, 0.006514265932195413),
        (0.1, 7, 1, 0.11814979),
        (0.8, 10, 5, 0.006224922986745357),
        (1.5, 1, 1, 0.3966293653180881),
    ],
)
def test_two_output_times_are_enough(device, native, alpha, rate, end, value):
    y = solve(lambda t, y: -rate * y, [0, end], ones(device=device), alpha, dy0=0, native=native)
    assert y.device.type == device.type
    assert y[0, -1].item() == pytest.approx(value, abs=1e-8)


def test_the_answer_does_not_depend_on_the_output_times():
    t = torch.linspace(0, 8, 801, dtype=F64)
    many, few = (solve(lambda t, y: t.sin() - y**3, x, ones(), 0.7) for x in (t, t[::400]))
    assert torch.equal(many[:, ::400], few)


def test_nearly_equal_output_times_are_each_right():
    t = torch.tensor([0, 1e-40, 1e-12, 1], dtype=F64)
    assert_within(solve(lambda t, y: -y, t, ones(), 0.1), relaxation(0.1, 1, t), 1e-8)


@pytest.mark.parametrize("dtype", [F32, F64])
@pytest.mark.parametrize("unit", [1e-9, 1, 1e9])
def test_units_of_time_and_state_do_not_matter(dtype, unit):
    rates, scales = torch.tensor([30.0, 1.0], dtype=F64), torch.tensor([1e-9, 1e6], dtype=F64)
    k = (rates / unit**0.6).to(dtype)
    y = solve(lambda t, y: -k * y, TIMES * unit, scales.to(dtype), 0.6)
    assert_within(
        y, relaxation(0.6, rates, TIMES[:, None]) * scales, 1e-4 if dtype is F32 else 1e-8
    )


def test_a_late_start_loses_no_digits():
    t = torch.linspace(0, 4, 9, dtype=F64)
    assert_within(solve(lambda t, y: -y, t + 2**30, ones(), 0.4), relaxation(0.4, 1, t), 1e-8)


@both_ways
@pytest.mark.parametrize("dtype", [F32, F64])
def test_a_stiff_problem_is_solved(device, native, dtype):
    y = solve(lambda t, y: -1e4 * y, TIMES, ones(dtype=dtype, device=device), 0.5, native=native)
    assert_within(y, erfcx(1e4 * TIMES.sqrt().numpy()), 1e-4 if dtype is F32 else 1e-8)


def robertson(t, y):
    slow, back, fast = 0.04 * y[:, 0], 1e4 * y[:, 1] * y[:, 2], 3e7 * y[:, 1] ** 2
    return torch.stack([back - slow, slow - back - fast, fast], 1)


def van_der_pol(t, y):
    return torch.stack([y[:, 1], 100 * (1 - y[:, 0] ** 2) * y[:, 1] - y[:, 0]], 1)


@pytest.mark.parametrize(
    ("f", "y0", "end"),
    [(robertson, [1, 0, 0], 1e3), (van_der_pol, [2, 0], 100), (lambda t, y: y - y * y, [1e-6], 20)],
)
def test_order_one_agrees_with_scipy_on_nonlinear_problems(f, y0, end):
    t = np.linspace(0, end, 12)

    def rhs(t, y):
        return f(t, torch.from_numpy(y)[None])[0].numpy()

    peer = solve_ivp(rhs, (0, end), y0, "LSODA", t, rtol=1e-12, atol=1e-18)
    assert_within(solve(f, t, y0, 1.0, dtype=F64, rtol=1e-7), peer.y.T, 1e-7)


@pytest.mark.parametrize("alpha", [0.3, 0.7])
def test_fractional_robertson_keeps_its_mass_and_meets_its_tolerance(alpha):
    t = np.append(0, np.logspace(-8, 4, 30))
    fine = solve(robertson, t, [1, 0, 0], alpha, dtype=F64, rtol=1e-10)
    assert (fine.sum(2) - 1).abs().max() < 1e-10
    assert_within(solve(robertson, t, [1, 0, 0], alpha, dtype=F64, rtol=1e-5), fine, 1e-5)


def test_the_brusselator_with_an_order_per_component():
    def f(t, y):
        x, z = y.unbind(1)
        return torch.stack([1 - 4 * x + x * x * z, 3 * x - x * x * z], 1)

    y = solve(f, [0, 220], [1.2, 2.8], [1.3, 0.8], dy0=[1, 0], dtype=F64)
    np.testing.assert_allclose(y[0, -1], [1.0097684171, 2.1581264031], atol=1e-7, rtol=0)


@both_ways
def test_orders_per_sample_and_component_with_a_slope(device, native):
    alpha = 0.2 + 1.7 * torch.rand(19, 3, dtype=F64)
    y = solve(lambda t, y: -y, TIMES, ones(19, 3, device=device), alpha, dy0=0.5, native=native)
    a, t = alpha[:, None], TIMES[:, None]
    slope = 0.5 * t * fdefast.mittag_leffler(-(t**a), a, 2.0)
    assert_within(y, relaxation(a, 1, t) + slope * (a > 1), 1e-8)


@both_ways
@pytest.mark.parametrize("given", [False, True])
@pytest.mark.parametrize("alpha", [0.2, 0.5, 1.0, 1.5])
def test_a_jump_in_the_forcing(native, given, alpha):
    t = torch.tensor([0, 0.5, 0.99, 1.01, 1.5, 2], dtype=F64)
    options = {"breakpoints": [1.0] if given else None, "native": native, "dy0": 0}
    y = solve(lambda t, y: torch.where(t < 1, 1, 0 * y), t, 0 * ones(), alpha, **options)
    assert_within(y, step_response(t, alpha, 0) - step_response(t, alpha, 1), 1e-8)


@pytest.mark.parametrize(("dtype", "rtol"), [(F32, 1e-4), (F64, 1e-8), (F64, 1e-10)])
@pytest.mark.parametrize("alpha", [0.5, 1.0])
def test_a_pulse_a_twentieth_of_the_span_wide_is_found_anywhere(dtype, rtol, alpha):
    t = torch.linspace(0, 20, 41, dtype=F64)
    for start in (torch.randint(1, 19 * 32, (25,)) / 32 + 1 / 64).tolist():
        y = solve(
            lambda t, y: torch.where((t > start) & (t < start + 1), 1, 0 * y),  # noqa: B023
            *(t, 0 * ones(dtype=dtype), alpha),
            rtol=rtol,
        )
        exact = step_response(t, alpha, start) - step_response(t, alpha, start + 1)
        assert (y.flatten() - exact).abs().max() <= rtol / math.gamma(alpha + 1)


@pytest.mark.parametrize("hint", [{"breakpoints": [3.3, 3.301]}, {"max_step": 1e-3}])
def test_a_narrow_pulse_is_found_with_a_hint(hint):
    t = torch.tensor([0, 3.3005, 4, 5], dtype=F64)
    y = solve(
        lambda t, y: torch.where((t >= 3.3) & (t < 3.301), 1, 0 * y), t, 0 * ones(), 0.7, **hint
    )
    assert_within(y, step_response(t, 0.7, 3.3) - step_response(t, 0.7, 3.301), 1e-8)


@both_ways
@pytest.mark.parametrize("per_sample", [False, True])
def test_a_rough_sampled_input(device, native, per_sample):
    t = torch.rand(2 if per_sample else 1, 12, dtype=F64).cumsum(1)
    t, u = t - t[:, :1], torch.randn(2, 12, dtype=F64)
    y = solve(lambda t, y, u: u, t, 0 * ones(2, 1, device=device), 0.4, u=u, native=native)
    bends = (u.diff() / t.diff()).diff(prepend=0 * u[:, :1])
    ramps = step_response(t[:, :, None], 1.4, t[:, None, :-1]) * bends[:, None]
    assert_within(y, u[:, :1] * step_response(t, 0.4, 0) + ramps.sum(2), 1e-8)


def test_a_callable_input():
    y = solve(lambda t, y, u: u, TIMES, 0 * ones(), 0.4, u=lambda t: t)
    assert_within(y, step_response(TIMES, 1.4, 0), 1e-8)


@pytest.mark.parametrize("seed", range(6))
def test_relu_networks_meet_their_tolerance(seed):
    torch.manual_seed(seed)
    net = (
        nn.Sequential(nn.Linear(2, 32), nn.ReLU(), nn.Linear(32, 2)).double().requires_grad_(False)
    )
    y0, alpha = torch.randn(3, 2, dtype=F64), 0.4 + 0.12 * seed
    fine = solve(lambda t, y: 3 * net(y), TIMES, y0, alpha, rtol=1e-11)
    peer = solve(lambda t, y: 3 * net(y), TIMES[[0, -1]], y0, alpha, 1e-4)
    torch.testing.assert_close(fine[:, -1], peer[:, -1], rtol=1e-3, atol=1e-3)
    for rtol in (1e-3, 1e-4, 1e-6, 1e-8):
        assert_within(solve(lambda t, y: 3 * net(y), TIMES, y0, alpha, rtol=rtol), fine, rtol)


@both_ways
@pytest.mark.parametrize("periodic", [False, True])
def test_a_large_stiff_state(device, native, periodic):
    points = 300
    x = torch.arange(1, points + 1, dtype=F64) / (points + (not periodic))
    shape, t = torch.sin(2 * math.pi * x), TIMES[::13]

    def heat(t, y):
        edges = (y[:, -1:], y[:, :1]) if periodic else (0 * y[:, :1],) * 2
        padded = torch.cat([edges[0], y, edges[1]], 1)
        return (padded[:, 2:] - 2 * y + padded[:, :-2]) / x[0].item() ** 2

    y = solve(heat, t, shape.to(device), 0.6, rtol=1e-5, native=native)
    exact = relaxation(0.6, (2 * torch.sin(math.pi * x[0]) / x[0]) ** 2, t)[:, None] * shape
    assert (y[0].cpu() - exact).abs().max() < 1e-5


@pytest.mark.parametrize("across_rows", [False, True])
def test_a_dense_stiff_coupling(device, across_rows):
    basis = torch.linalg.qr(torch.randn(80, 80, dtype=F64)).Q
    rates, y0, t = torch.logspace(0, 2.5, 80, dtype=F64), torch.randn(80, dtype=F64), TIMES[::13]
    matrix = (-basis * rates @ basis.T).to(device)
    if across_rows:
        y = solve(lambda t, y: matrix @ y, t, y0[:, None].to(device), 0.7, rtol=1e-5).transpose(
            0, 2
        )
    else:
        y = solve(lambda t, y: y @ matrix, t, y0.to(device), 0.7, rtol=1e-5)
    assert_within(y, relaxation(0.7, rates, t[:, None]) * (y0 @ basis) @ basis.T, 1e-5)


def test_a_component_that_is_only_rounding_does_not_stop_the_solve():
    def f(t, y):
        x = y[:, 0]
        return torch.stack([-x, (x + 0.1) * 3 - 3 * x - 0.3], 1)

    y = solve(f, TIMES, [1, 0], 0.7, dtype=F64)
    assert_within(y[..., 0], relaxation(0.7, 1), 1e-8)
    assert y[..., 1].abs().max() < 1e-13


def test_atol_alone_bounds_the_error():
    y = solve(lambda t, y: -y, TIMES, 1e3 * ones(), 0.5, rtol=0, atol=1e-5)
    assert (y.flatten() - 1e3 * relaxation(0.5, 1)).abs().max() < 1e-5


@both_ways
def test_axes_are_not_confused_when_sizes_coincide(native):
    matrix, y0 = torch.randn(3, 3, dtype=F64), torch.randn(3, 3, 3, dtype=F64)
    t = torch.tensor([[0, 0.3, 1], [0, 0.5, 0.7], [0, 1, 2]], dtype=F64)

    def f(t, y):
        return torch.tanh(y @ matrix) + t

    loop = torch.cat([solve(f, t[k], y0[k : k + 1], 0.7, rtol=1e-10) for k in range(3)])
    assert_within(solve(f, t, y0, 0.7, native=native), loop, 1e-8)


@both_ways
@pytest.mark.parametrize("dtype", [F32, F64])
@pytest.mark.parametrize(("alpha", "time"), [(0.7, 0.458672), (1.0, 1.0)])
def test_blowing_up_raises_with_the_time(native, dtype, alpha, time):
    with pytest.raises(SolverError, match="blows up") as error:
        solve(lambda t, y: y * y, [0, 10], ones(dtype=dtype), alpha, native=native)
    assert error.value.time == pytest.approx(time, abs=1e-4)


@pytest.mark.parametrize(
    ("f", "options", "words"),
    [
        (lambda t, y: (1 - t).sqrt() + y, {}, "not finite"),
        (lambda t, y: -y.sign(), {}, "too short|rounding of time"),
        (lambda t, y: nn.functional.dropout(y), {}, "random"),
        (lambda t, y: -y, {"rtol": 1e-9}, "float64"),
    ],
)
def test_what_cannot_be_solved_says_why(f, options, words):
    with pytest.raises(SolverError, match=words):
        solve(f, [0, 3], [1.0], 0.8, **options)


@pytest.mark.parametrize(
    "rough", [lambda y: -y.sign(), lambda y: (3 * y.bfloat16()).sin().neg().to(y) - y / 2]
)
def test_an_f_that_keeps_jumping_with_y_is_refused_soon(rough):
    calls = itertools.count()

    def f(t, y):
        assert next(calls) < 60_000
        return rough(y)

    with pytest.raises(SolverError, match="jumps with y"):
        solve(f, [0, 10], torch.linspace(0.5, 1, 4, dtype=F64).requires_grad_(), 0.8, native=False)


@both_ways
def test_a_few_jumps_with_y_are_solved(native):
    y = solve(lambda t, y: 1 + y.floor(), [0, 2], 0.5 * ones(), 1.0, native=native)
    reaches_six = 0.5 + sum(1 / k for k in range(2, 7))
    assert y[0, -1].item() == pytest.approx(6 + 7 * (2 - reaches_six), rel=1e-8)


def test_a_long_called_solve_with_kinks_is_not_taken_for_a_jumpy_one():
    def f(t, y):
        return torch.stack([y[:, 1], -y[:, 0] - y[:, 0].relu()], 1)

    x, v = solve(f, [0, 500], [0.0, 1.0], 1.0, native=False)[0, -1]
    assert x**2 + x.relu() ** 2 + v**2 == pytest.approx(1, abs=1e-2)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"alpha": 1.2}, "dy0"),
        ({"y0": [math.nan]}, "y0"),
        ({"rtol": -1}, "rtol"),
        ({"rtol": 2}, "rtol"),
        ({"atol": math.nan}, "atol"),
        ({"max_step": 0}, "max_step"),
        ({"max_step": 1e-12}, "max_step"),
        ({"breakpoints": [math.nan]}, "breakpoints"),
        ({"h": 0.1, "rtol": 1e-3}, "rtol is for"),
        ({"h": 0.1, "method": "adaptive"}, "max_step"),
        ({"method": "rk4"}, "trapezoid"),
        ({"method": "l1", "alpha": 1.5, "dy0": 0}, "up to 1"),
        ({"method": "pece", "alpha": lambda t: 0.5 + 0 * t}, "callable alpha"),
        ({"alpha": lambda t: 0.5 + t}, r"\(0, 1\]"),
        ({"alpha": lambda t: t.expand(-1, 2)}, "elementwise"),
    ],
)
def test_bad_arguments_are_named(options, words):
    with pytest.raises(ValueError, match=words):
        solve(**{"f": lambda t, y: -y, "t": [0, 1], "y0": [1.0], "alpha": 0.5} | options)


def test_an_error_in_f_reaches_the_caller():
    def f(t, y):
        if t[0, 0] > 0.5:
            raise KeyError("late")
        return -y

    with pytest.raises(KeyError, match="late"):
        solve(f, [0, 1], [1.0], 0.5)


def order(t):
    return 0.6 + 0.35 * torch.sin(2 * t)


def gives_square(t, y):
    return 2 * t ** (2 - order(t)) / torch.lgamma(3 - order(t)).exp() + t * t - y


@pytest.mark.parametrize("dtype", [F32, F64])
def test_a_variable_order_on_a_square(device, dtype):
    y = solve(gives_square, TIMES, 0 * ones(dtype=dtype, device=device), order)
    assert_within(y, TIMES**2, 1e-4 if dtype is F32 else 1e-8)


@pytest.mark.parametrize("rtol", [1e-3, 1e-6, 1e-8, 1e-10])
def test_a_variable_order_with_a_singular_start(rtol):
    def f(t, y):
        return math.gamma(1.5) * t ** (0.5 - a(t)) / torch.lgamma(1.5 - a(t)).exp() + t.sqrt() - y

    def a(t):
        return 0.5 + 0.5 * torch.tanh(t)

    assert_within(solve(f, TIMES, 0 * ones(), a, rtol=rtol), TIMES.sqrt(), rtol)


@pytest.mark.parametrize("alpha", [0.1, 0.5, 0.9, 1.0])
@pytest.mark.parametrize("rate", [1, 1e3])
def test_a_callable_that_is_constant_is_that_order(alpha, rate):
    y = solve(lambda t, y: -rate * y, TIMES, ones(), lambda t: alpha + 0 * t, native=True)
    assert_within(y, relaxation(alpha, rate), 1e-8)


@pytest.mark.parametrize("isa", kernels.instruction_sets())
@pytest.mark.parametrize("steps", [1, 2, 3, 4, 9])
def test_the_trapezoid_rule_is_exact_for_a_ramp_in_any_number_of_steps(monkeypatch, isa, steps):
    monkeypatch.setattr(kernels, "instruction_set", lambda: isa)
    y0 = torch.zeros(1, dtype=F64)
    y = solve(lambda t, y: t.clone(), [0, 1], y0, 0.6, 1 / steps, method="trapezoid")
    assert y[0, -1, 0].item() == pytest.approx(1 / math.gamma(2.6), rel=1e-12)
