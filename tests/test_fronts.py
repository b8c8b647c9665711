"""Gradients through fronts that fall between two nodes, and through jumps of alpha."""

import math

import pytest
import torch
from torch.nn import functional

import fdefast
from fdefast._recording import Recorder
from fdefast._switches import survey, traits

DOUBLE = torch.float64
STEPS = {
    "sigmoid": torch.sigmoid,
    "tanh": lambda z: (1 + z.tanh()) / 2,
    "erf": lambda z: (1 + z.erf()) / 2,
    "by hand": lambda z: 1 / (1 + torch.exp(-z.clamp(min=-50))),
    "clamp": lambda z: z.clamp(0, 1),
    "two clamps": lambda z: z.clamp(min=0).clamp(max=1),
    "minimum": lambda z: z.clamp_min(0).minimum(torch.ones_like(z)),
    "hardtanh": lambda z: functional.hardtanh(z, 0.0, 1.0),
}
both_ways = pytest.mark.parametrize("native", [True, False])


def learnt(x, dtype=DOUBLE):
    return torch.tensor(x, dtype=dtype, requires_grad=True)


@both_ways
@pytest.mark.parametrize("step", STEPS.values(), ids=STEPS)
def test_threshold_in_the_state(step, native):
    level, y0 = learnt(0.7), torch.tensor([[0.0], [0.9]], dtype=DOUBLE)
    y = fdefast.solve(
        lambda t, y: 1 + 0.01 * step(1e5 * (y - level)), [0, 2.0], y0, 1.0, native=native, rtol=1e-2
    )
    y[:, -1].sum().backward()
    assert level.grad.item() == pytest.approx(-0.01, rel=0.1)


@both_ways
@pytest.mark.parametrize("shape", [(2, 1), (2,)])
def test_threshold_in_a_weighted_sum(shape, native):
    level, weights = learnt(0.7), torch.full(shape, 0.5, dtype=DOUBLE)

    def f(t, y):
        return (1 + 0.001 * torch.sigmoid(1e5 * (y @ weights - level))).view(-1, 1).expand_as(y)

    y0 = torch.zeros(2, dtype=DOUBLE)
    fdefast.solve(f, [0, 2.0], y0, 1.0, native=native, rtol=1e-3)[0, -1, 0].backward()
    assert level.grad.item() == pytest.approx(-0.001, rel=0.01)


def test_called_front_at_a_learnt_time():
    time, y0 = learnt(2.1), torch.ones(1, dtype=DOUBLE)
    y = fdefast.solve(
        lambda t, y: (1e6 * (t - time)).clamp(0, 1) - y / 2, [0, 5], y0, 1, native=False, rtol=1e-4
    )
    y.sum().backward()
    assert time.grad.item() == pytest.approx(-math.exp(-2.9 / 2), rel=3e-3)


def test_front_below_rounding_raises():
    time = learnt(2.1, torch.float32)
    y = fdefast.solve(
        lambda t, y: (1e9 * (t - time)).clamp(0, 1) - y / 2, [0, 5], torch.ones(1), 1, native=False
    )
    with pytest.raises(fdefast.SolverError):
        y.sum().backward()


@both_ways
@pytest.mark.parametrize("dtype", [torch.float32, DOUBLE])
def test_argument_that_jumps_over_its_front(native, dtype):
    """y falls at the full rate until the set point jumps above it, and then rises."""
    rate, y0 = learnt(1.0, dtype), torch.zeros(1, dtype=dtype)

    def f(t, y):
        return rate * torch.tanh(5 * (torch.where(t > 0.7, 5.0, -5.0) - y))

    fdefast.solve(f, [0, 2], y0, 1.0, native=native).sum().backward()
    assert rate.grad.item() == pytest.approx(0.6, rel=1e-3)


def test_networks_have_no_fronts():
    layer, arguments = torch.nn.Linear(2, 2), [torch.zeros(1, 1), torch.ones(1, 2)]
    for f, expected in [
        (lambda t, y: (layer(y) + t).tanh().clamp(0, 1), False),
        (lambda t, y: layer(y) + y.tanh(), True),
    ]:
        recorder = Recorder()
        recorder.call(f, [x.clone() for x in arguments])
        if recorder.needs_second_call():
            recorder.call(f, [x + 1 for x in arguments])
        assert traits(recorder.recorded(arguments[1]).program.graph).has_fronts == expected
        assert survey(f, list(arguments))[1].has_fronts == expected


def decay(alpha, rate):
    y0 = torch.ones(1, dtype=DOUBLE)
    return fdefast.solve(lambda t, y: -rate * y, [0, 1, 2], y0, alpha, rtol=1e-5).sum()


def test_order_that_jumps_at_a_learnt_time():
    time = learnt(0.8)

    def alpha(t):
        return 0.9 - 0.5 * (t > time).double()

    loss = decay(alpha, learnt(1.0))
    with pytest.raises(fdefast.SolverError, match=r"alpha jumps at t = 0\.8,"):
        loss.backward()
    with pytest.raises(fdefast.SolverError, match="alpha jumps"):
        decay(alpha, 1.0)
    with torch.no_grad():
        assert decay(alpha, 1.0).item() == pytest.approx(loss.item())


def test_order_that_bends_at_a_learnt_time_and_jumps_at_a_fixed_one():
    def loss(s):
        return decay(lambda t: 0.9 - (t > s) * (t - s) ** 2 / 5 - 0.1 * (t > 1.5).double(), 1)

    time = learnt(0.8)
    loss(time).backward()
    assert time.grad.item() == pytest.approx((loss(0.81) - loss(0.79)).item() / 0.02, rel=1e-2)
