"""Discretised fields, whose Jacobians are large, stiff and sparse."""

import math
import signal

import pytest
import scipy.integrate
import torch
from torch.nn.functional import conv1d, conv2d, pad

from fdefast import SolverError, last_path, mittag_leffler, solve

F32, F64 = torch.float32, torch.float64
TIMES = torch.linspace(0, 1, 5, dtype=F64)
RTOL = {F32: 1e-4, F64: 1e-8}


def ring(u, axis=-1):
    return u.roll(1, axis) + u.roll(-1, axis) - 2 * u


def rod(u):
    return pad(u, (1, 1)).diff(2)


def torus(u):
    return ring(u) + ring(u, -2)


def plate(u):
    padded = pad(u, (1, 1, 1, 1))
    sides = padded[:, 2:, 1:-1] + padded[:, :-2, 1:-1] + padded[:, 1:-1, 2:] + padded[:, 1:-1, :-2]
    return sides - 4 * u


def shuffled_ring(u):
    order = torch.arange(300) * 77 % 300
    return ring(u[:, order])[:, order.argsort()]


def spectral(u):
    squares = (2 * math.pi / 72 * torch.arange(37, dtype=u.dtype)) ** 2
    return -torch.fft.irfft(squares * torch.fft.rfft(u), 72)


def convolved_rod(u):
    return conv1d(u[:, None], u.new_tensor([[[1, -2, 1]]]), padding=1)[:, 0]


def convolved_plate(u):
    return conv2d(u[:, None], u.new_tensor([[[[0, 1, 0], [1, -4, 1], [0, 1, 0]]]]), padding=1)[:, 0]


# Symmetric operators, with the shapes of their states.
OPERATORS = {
    "ring": (ring, (1, 400)),
    "small ring": (ring, (1, 40)),
    "rod": (rod, (3, 200)),
    "torus": (torus, (1, 18, 18)),
    "plate": (plate, (1, 20, 17)),
    "shuffled ring": (shuffled_ring, (1, 300)),
    "ring across rows": (lambda u: ring(u, 0), (150, 1)),
    "rod and mean": (lambda u: rod(u) - 1e-3 * u.mean(1, keepdim=True), (1, 200)),
    "conv1d": (convolved_rod, (2, 150)),
    "conv2d": (convolved_plate, (1, 16, 16)),
    "spectral": (spectral, (1, 72)),
}


def exact(operator, rate, y0, order, times=TIMES):
    """The solution of D^order y = rate operator(y), from the operator's eigenvectors."""
    units = torch.eye(y0.numel(), dtype=F64).view(-1, *y0.shape)
    values, vectors = torch.linalg.eigh(torch.stack([operator(u).flatten() for u in units]))
    decay = mittag_leffler(rate * values.clamp(max=0) * times[:, None] ** order, order)
    states = decay * (y0.double().flatten() @ vectors) @ vectors.T
    return states.view(-1, *y0.shape).transpose(0, 1)


def assert_solves(operator, y0, rate, order=0.7, weights=None, **options):
    y0, rate = y0.requires_grad_(), torch.tensor(rate, dtype=y0.dtype, requires_grad=True)
    y = solve(lambda t, u: rate * operator(u), TIMES.to(y0), y0, order, **options)
    truth, rtol = exact(operator, rate, y0, order), RTOL[y0.dtype]
    allowed = rtol * truth.abs().amax(1, keepdim=True) + 1e-11  # the eigenvectors' own error
    assert ((y - truth).abs() <= allowed).all()
    weights = torch.randn_like(truth) if weights is None else weights
    ours, theirs = (torch.autograd.grad((x * weights).sum(), [y0, rate]) for x in (y, truth))
    for own, other in zip(ours, theirs, strict=True):
        assert (own - other).abs().max() <= 10 * rtol * other.abs().max()


@pytest.mark.parametrize("name", OPERATORS)
def test_a_field_keeps_the_contract_in_few_evaluations(name):
    operator, shape = OPERATORS[name]
    assert_solves(operator, torch.randn(shape, dtype=F64), 500.0)
    is_sparse = name not in ("spectral", "rod and mean")
    assert last_path().evaluations < (100 if is_sparse else 600) * last_path().steps


@pytest.mark.parametrize("dtype", [F32, F64])
@pytest.mark.parametrize("native", [False, True])
def test_a_fine_grid_with_nodes_takes_the_steps_of_a_coarse_one(dtype, native):
    def steps(points):
        y0 = torch.sin(2 * math.pi * torch.arange(points, dtype=F64) / points)[None].to(dtype)
        y = solve(lambda t, u: points**2 / 10 * ring(u), TIMES.to(dtype), y0, 0.7, native=native)
        rate = points**2 / 10 * (2 * math.sin(math.pi / points)) ** 2
        assert (y - mittag_leffler(-rate * TIMES**0.7, 0.7)[:, None] * y0).abs().max() < RTOL[dtype]
        assert y.dtype is dtype
        return last_path().steps

    assert steps(400 if dtype is F32 and not native else 4000) <= 1.5 * steps(10)


def test_a_mildly_stiff_reaction_with_nodal_lines_takes_few_steps():
    wave = torch.sin(2 * math.pi * torch.arange(32, dtype=F64) / 32)
    y = solve(lambda t, u: 10.24 * torus(u) + 3 * (u - u**3), TIMES, wave.outer(wave)[None], 0.7)
    assert last_path().steps < 100
    assert (y + y.roll(16, 2)).abs().max() < 1e-8


def test_a_called_float32_stencil_that_rounding_swamps_says_so():
    y0 = torch.sin(2 * math.pi * torch.arange(10_000) / 10_000)[None]
    with pytest.raises(SolverError, match=r"terms of f cancel.*float64"):
        solve(lambda t, u: 1e7 * ring(u), TIMES.float(), y0, 0.7, native=False)


def test_a_step_spreads_and_a_loss_at_one_point_goes_back():
    y0, weights = torch.zeros(1, 300, dtype=F64), torch.zeros(1, len(TIMES), 300, dtype=F64)
    y0[0, 100:160], weights[0, 1:, 170] = 1, 1
    assert_solves(rod, y0, 9000.0, weights=weights)


@pytest.mark.parametrize("order", [0.3, 1.0, 1.4])
def test_a_field_of_any_order(order):
    y0 = torch.sin(math.pi * torch.arange(1, 201, dtype=F64) / 201)[None] ** 3
    assert_solves(rod, y0, 4000.0, order, dy0=0 * y0 if order > 1 else None)


@pytest.mark.parametrize("method", ["trapezoid", "l1"])
def test_fixed_steps_on_a_field_are_those_on_its_mode(method):
    wave = torch.sin(math.pi * torch.arange(1, 2001, dtype=F64) / 2001)[None]
    rate = torch.tensor(4e5, dtype=F64, requires_grad=True)
    value = -((2 * math.sin(math.pi / 4002)) ** 2)
    y = solve(lambda t, u: rate * rod(u), TIMES, wave, 0.7, h=0.02, method=method)
    mode = solve(lambda t, u: rate * value * u, TIMES, TIMES[-1:], 0.7, h=0.02, method=method)
    torch.testing.assert_close(y, mode * wave, rtol=0, atol=1e-10)
    ours, theirs = (torch.autograd.grad(x.sum(), rate) for x in (y, mode * wave))
    torch.testing.assert_close(ours, theirs, rtol=1e-8, atol=0)


def test_fields_of_different_orders_and_sizes_that_drive_each_other():
    wave = torch.sin(math.pi * torch.arange(1, 301, dtype=F64) / 301)
    value = -((2 * math.sin(math.pi / 602)) ** 2)

    def system(laplacian):
        def f(t, y):
            u, v = y.unbind(1)
            return torch.stack([9e3 * laplacian(u) - 1e9 * v, 3e4 * laplacian(v) + 2e-9 * u], 1)

        return f

    y0, orders = torch.tensor([[[1.0], [1e-9]]], dtype=F64), torch.tensor([[0.5], [0.9]], dtype=F64)
    y = solve(system(rod), TIMES, y0 * wave, orders)
    truth = solve(system(lambda u: value * u), TIMES, y0, orders, rtol=1e-11) * wave
    assert ((y - truth).abs() <= 1e-8 * truth.abs().amax(1, keepdim=True)).all()


def test_a_front_that_switches_couplings_on_agrees_with_radau():
    def f(t, u):
        return 3000 * rod(u.relu() ** 2) + 2 * u * (1 - u)

    y0 = (1 - torch.linspace(-5, 5, 120, dtype=F64) ** 2).relu()[None]
    times = TIMES / 20
    y = solve(f, times, y0, 1.0, rtol=1e-6, atol=1e-6)
    truth = scipy.integrate.solve_ivp(
        lambda t, u: f(t, torch.from_numpy(u).T).T.numpy(),
        *((0, times[-1]), y0[0], "Radau", times),
        vectorized=True,
        rtol=1e-8,
        atol=1e-8,
    )
    assert (y[0] - torch.from_numpy(truth.y.T)).abs().max() < 2e-6


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="no interval timers")
def test_signals_are_seen_within_a_step():
    """With one step, any signal that is handled before the end has been seen inside it."""
    seen, y0 = [], torch.rand(1, 36, 36, 36, dtype=F64)

    def run():
        return solve(lambda t, u: 1e3 * (torus(u) + ring(u, 1)), [0, 1], y0, 0.7, h=1, method="l1")

    def note(number, frame):
        if frame.f_code.co_name == "run" and "native" in frame.f_code.co_filename:
            seen.append(number)
            if len(seen) == 3:  # only once, since the timer goes on while the solve unwinds
                raise KeyboardInterrupt

    before = signal.signal(signal.SIGVTALRM, note)
    signal.setitimer(signal.ITIMER_VIRTUAL, 0.005, 0.005)
    try:
        with pytest.raises(KeyboardInterrupt):
            run()
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)
