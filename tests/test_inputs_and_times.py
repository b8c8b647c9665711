"""t0, repeated times, held inputs and tuples of inputs, against Mittag-Leffler step responses."""

import math

import numpy as np
import pytest
import torch

import fdefast
from fdefast import Held, solve

METHODS = ("adaptive", "pece", "euler", "trapezoid", "l1")
methods = pytest.mark.parametrize("method", METHODS)
paths = pytest.mark.parametrize("native", [True, False], ids=["compiled", "called"])


def double(values, requires_grad=False):
    return torch.tensor(values, dtype=torch.float64, requires_grad=requires_grad)


ZERO = double([[0.0], [0.0]])


def relaxes(t, y, u):
    return u**3 - y  # a mean of two samples would show


def exact(t, jumps, levels, alpha):
    """Of `relaxes` from 0, if u is levels[..., k] from jumps[..., k] on."""
    steps = (levels**3).diff(prepend=0 * levels[..., :1])
    since = t[..., :, None] - jumps[..., None, :]
    argument = -(since.where(since > 0, 1.0) ** alpha) * (since > 0)
    return ((1 - fdefast.mittag_leffler(argument, alpha)) * steps[..., None, :]).sum(-1)


def step_of(method, h):
    return {"method": method} | ({} if method == "adaptive" else {"h": h})


@paths
@pytest.mark.parametrize("alpha", [0.3, 0.8, 1.0, 1.6])
@pytest.mark.parametrize("start", [0.0, -1.0, 1000.0])
def test_the_default_call_keeps_its_contract_with_a_held_input(native, alpha, start):
    t = double([0, 0.3, 1, 1.001, 2.5]) + start
    levels, order = double([1, -1, -1, 0.5, 7], True), double(alpha, True)
    y = solve(relaxes, t, ZERO[:1], order, u=Held(levels), dy0=0, rtol=1e-6, native=native)
    expected = exact(t, t, levels, order)
    assert (y[0, :, 0] - expected).abs().max() < 1e-6 * expected.abs().max()
    found, true = (torch.autograd.grad(x.sum(), (levels, order)) for x in (y, expected))
    for ours, theirs in zip(found, true, strict=True):
        assert (ours - theirs).abs().max() < 1e-5 * theirs.abs().max()


@paths
@methods
def test_rows_may_start_late_be_padded_and_jump_at_their_own_times(method, native):
    t = double([[0.5, 0.7, 1.3, 2.0], [0.25, 1.5, 1.5, 1.5]])
    levels = double([[1, 0.5, -1, 9], [0.8, 9, 0, 0]], True)
    u = Held(levels)
    y = solve(relaxes, t, ZERO, 0.9, t0=0, u=u, native=native, **step_of(method, 0.01))[..., 0]
    expected = exact(t, t * double([0, 1, 1, 1]), levels, 0.9)
    error = {"adaptive": 1e-8, "pece": 1e-4, "trapezoid": 1e-4}.get(method, 1e-2)
    assert (y - expected).abs().max() < error
    found, true = (torch.autograd.grad(x.sum(), levels)[0] for x in (y, expected))
    assert (found - true).abs().max() < 10 * error


@pytest.mark.parametrize(
    ("method", "order"), [("euler", 1), ("l1", 1), ("pece", 1.7), ("trapezoid", 1.7)]
)
@pytest.mark.parametrize("share", [0, 0.3, 0.8], ids="{} of a step off the grid".format)
def test_fixed_steps_keep_their_order_across_a_jump(method, order, share):
    counts, errors = np.array([160, 320, 640, 1280]), []
    for h in 2 / counts:
        t, levels = double([0, 1 + share * h, 2]), double([1, -2, 0])
        y = solve(relaxes, t, ZERO[:1], 0.7, h, method=method, u=Held(levels))
        errors.append(abs(y[0, -1, 0] - exact(t, t, levels, 0.7)[-1]).item())
    assert -np.polyfit(np.log(counts), np.log(errors), 1)[0] > order - 0.15


@paths
@pytest.mark.parametrize("method", ["euler", "trapezoid"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_integral_of_a_held_input_is_exact(method, native, dtype):
    t, levels = torch.linspace(0.1, 3.1, 31, dtype=dtype), torch.randn(31, dtype=torch.float64)
    y = solve(lambda t, y, u: u, t, ZERO[:1], 0.4, method=method, u=Held(levels), native=native)
    since = 0.1 * (torch.arange(31.0)[:, None] - torch.arange(31.0)).clamp(min=0).double()
    expected = since**0.4 @ levels.diff(prepend=ZERO[0]) / math.gamma(1.4)
    assert (y[0, :, 0] - expected).abs().max() < 1000 * torch.finfo(dtype).eps


@paths
@methods
def test_f_sees_only_the_samples_and_no_output_sees_its_own(method, native):
    def f(t, y, mode):  # NaN between the modes
        return torch.where(mode == 2, -y, torch.where(mode == 5, 1 - y, math.nan))

    t, options = double([0, 0.5, 1.03, 1.5]), step_of(method, 0.05) | {"native": native}
    first, second = (
        solve(f, t, ZERO + 1, 0.6, u=Held(modes), **options)
        for modes in ([2, 5, 2, 0], [2, 5, 5, 0])
    )
    torch.testing.assert_close(first[:, :3], second[:, :3])


@paths
@pytest.mark.parametrize("method", METHODS[1:])
def test_the_gradient_is_that_of_the_scheme(method, native, device):
    t = double([[0, 0.2, 0.2, 0.33, 0.6], [0, 0.1, 0.45, 0.45, 0.5]])

    def result(held, linear, y0):
        def f(t, y, a, b):
            return (a * y).sin() - b * y

        return solve(f, t, y0, 0.7, 0.1, method=method, u=(Held(held), linear), native=native)

    torch.manual_seed(0)
    tensors = [torch.rand(shape).to(device, torch.float64) for shape in ((5,), (2, 5), (2, 1))]
    assert torch.autograd.gradcheck(result, [x.requires_grad_() for x in tensors], fast_mode=True)


@paths
@methods
def test_a_repeated_time_is_a_jump_between_linear_pieces(method, native):
    t, samples = double([0, 0, 1, 1, 1, 2]), double([9, 0, 1, 9, 3, 1])
    y = solve(lambda t, y, u: u, t, ZERO, 1, u=samples, native=native, **step_of(method, 0.01))
    error = 0.02 if method in ("euler", "l1") else 1e-8
    assert (y[..., 0] - double([0, 0, 0.5, 0.5, 0.5, 2.5])).abs().max() < error


@paths
@methods
def test_f_gets_one_argument_for_each_input(method, native):
    t, options = double([0, 1, 2]), step_of(method, 0.01) | {"native": native}
    u = (torch.cos, Held([[1, 2], [3, 4], [5, 6]]), torch.square, double([[0, 1, 2], [0, 2, 4]]))
    y0 = {"first": ZERO, "rest": ZERO.expand(2, 4)}

    def f(t, y, *inputs):
        return {"first": inputs[0], "rest": torch.cat([x.mul_(1) for x in inputs[1:]], 1)}

    y = solve(f, t, y0, 1, u=u, **options)
    assert (y["first"][:, -1] - math.sin(2)).abs().max() < 0.01
    assert (y["rest"][:, -1] - double([[4, 6, 8 / 3, 2], [4, 6, 8 / 3, 4]])).abs().max() < 0.03


@pytest.mark.parametrize(
    "shape",
    [lambda u: (u > 0.6) * u, torch.relu, lambda u: (8 * u).floor() + u, lambda u: (99 * u).tanh()],
)
def test_switches_on_a_held_input_cost_nothing_and_do_not_move(shape):
    t, levels = double([-1, 0, 0.7, 2]), double([1.03, -0.01, 0.8, 0], True)
    y = solve(lambda t, y, u: relaxes(t, y, shape(u)), t, ZERO, 0.4, u=Held(levels), native=True)
    steps = fdefast.last_path().steps
    expected = solve(relaxes, t, ZERO, 0.4, u=Held(shape(levels)))
    assert steps <= 1.1 * fdefast.last_path().steps
    torch.testing.assert_close(y, expected)
    torch.testing.assert_close(*(torch.autograd.grad(x.sum(), levels) for x in (y, expected)))


def test_a_learnt_time_keeps_its_gradient_at_a_jump_of_the_input():
    t, start = double([0, 1, 2]), double(1.0, True)
    y = solve(lambda t, y, u: u + (t > start), t, ZERO[:1], 0.5, u=Held([1, 3, 0]))
    y[0, -1].backward()
    assert start.grad.item() == pytest.approx(-1 / math.gamma(0.5), rel=1e-6)


def test_rows_whose_times_differ_by_rounding_do_not_see_their_jump_early():
    t, levels = double([[0, 0.3, 1], [0, 0.1 * 3, 1]]), double([1, 2, 0])
    y = solve(relaxes, t, ZERO, 0.2, u=Held(levels), native=False)
    assert (y[..., 0] - exact(t, t, levels, 0.2)).abs().max() < 1e-7


@methods
@pytest.mark.parametrize(
    ("t", "shape"),
    [
        (2.0, (2, 1)),
        ([[1.0], [2.0]], (2, 1)),
        ([0.1, 0.1], (2, 2)),
        ([[0.1, 0.1], [1, 2]], (2, 2)),
        (torch.tensor([0.1, 1]), (2, 2)),  # in float32, which has no 0.1
    ],
)
def test_t0_is_the_start(method, t, shape):
    y0 = (ZERO + 1).requires_grad_()
    y = solve(lambda t, y: t * y**0, t, y0, 0.3, t0=0.1, **step_of(method, 0.005))[..., 0]
    since = (double(np.asarray(t).tolist()) - 0.1).round(decimals=6).expand(shape)
    expected = 1 + 0.1 * since**0.3 / math.gamma(1.3) + since**1.3 / math.gamma(2.3)
    torch.testing.assert_close(
        y, expected, rtol=1e-2 if method in ("euler", "l1") else 1e-7, atol=0
    )
    assert torch.autograd.grad(y.sum(), y0)[0].flatten().tolist() == pytest.approx([shape[1]] * 2)


def test_the_default_step_ignores_repeated_times():
    solve(lambda t, y: -y, [[0, 0.5, 1], [0, 0.25, 0.25]], ZERO, 0.5, method="pece")
    assert fdefast.last_path().steps == 4


def test_a_held_input_works_under_torch_func():
    def last(levels):
        return solve(relaxes, [0, 0.33, 1], ZERO[:1], 0.7, 0.1, u=Held(levels))[0, -1, 0]

    levels = double([[1, 2, 3], [2, 1, 0]], True)
    expected = torch.autograd.grad(last(levels[0]) + last(levels[1]), levels)[0]
    torch.testing.assert_close(torch.vmap(torch.func.grad(last))(levels), expected)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"t0": 0.5}, "t must not begin before t0"),
        ({"t0": math.nan}, "t0 must be finite"),
        ({"t0": [0, 0]}, "t0 must be one number"),
        ({"t0": double(0.0, True)}, "t0 requires a gradient"),
        ({"t": [[0, 1], [0.5, 1]]}, "or pass t0"),
        ({"t": [1.0]}, "or one time, with t0"),
        ({"t": [[0, 1], [0, math.nan]]}, "reaches nan. To pad a short row, repeat"),
        ({"t": [0, 1, 0]}, "0.0 follows 1.0 at index 2"),
        ({"u": Held([1, 2, 3])}, "u must have shape"),
        ({"u": (Held([1, 2]), [1, math.inf])}, r"u\[1\] must be finite"),
        ({"u": ([1, 2], lambda t: 1.0)}, r"u\[1\] must return a tensor"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        solve(**{"f": lambda t, y, *u: -y, "t": [0, 1], "y0": ZERO, "alpha": 0.5} | changes)


def test_held_takes_no_function():
    with pytest.raises(TypeError, match="Held takes samples"):
        Held(torch.sin)


def test_python_state_is_found_behind_several_wrappers():
    calls = [0]

    def steady(t, y, u):
        return (-y[0] * 1.0,)

    def counting(t, y, u):
        calls[0] += 1
        return (-y[0] * (1.0 if calls[0] < 9 else 2.0),)

    for f in (steady, counting):
        solve(f, [0, 1], (ZERO,), 0.5, 0.1, u=(torch.sin,))
    assert "Python state" in fdefast.last_path().reason


def test_each_row_has_its_own_knots_switches_and_peaks():
    t = double([[0, 0.3, 1.1, 2], [0, 0.9, 1.4, 1.4]])
    samples = double([[0, 1, -1, 0.5], [1, -0.5, 0.8, 0.8]], True)

    def f(t, y, u):
        return (u > 0.2) + (-1e4 * u * u).exp() - y

    y = solve(f, t, ZERO, 0.7, u=samples, rtol=1e-5, native=True)
    alone = torch.cat([solve(f, t[k], ZERO[:1], 0.7, u=samples[k]) for k in range(2)])
    assert (y - alone).abs().max() < 1e-5
    found, true = (torch.autograd.grad(x.sum(), samples)[0] for x in (y, alone))
    assert (found - true).abs().max() < 1e-4 * true.abs().max()


@paths
def test_a_switch_in_the_state_that_follows_a_held_input_does_not_move(native):
    def f(t, y, u):
        return torch.where(y > 5 * u, -y, 1 - y)

    t, y0 = double([0, 1, 2]), ZERO[:1].clone().requires_grad_()
    y = solve(f, t, y0, 0.7, u=Held([1, -1, 0]), rtol=1e-5, native=native)
    expected = fdefast.mittag_leffler(-(t**0.7), 0.7).sum()
    assert torch.autograd.grad(y.sum(), y0)[0].item() == pytest.approx(expected.item(), rel=1e-4)


def test_rows_with_their_own_jumps_take_only_their_own_steps():
    torch.manual_seed(0)
    t, levels = torch.rand(64, 4, dtype=torch.float64).cumsum(1), torch.randn(64, 4).double()
    y = solve(relaxes, t, torch.zeros(64, 1).double(), 0.7, t0=0, u=Held(levels), rtol=1e-5)
    assert fdefast.last_path().steps < 100
    assert (y[..., 0] - exact(t, t * double([0, 1, 1, 1]), levels, 0.7)).abs().max() < 1e-4
