"""Under autocast the compiled loop runs f in float32, and a called f is lowered as usual."""

import pytest
import torch
from torch import nn

import fdefast
from fdefast._kernels.program import Program

T = torch.linspace(0, 1, 6)
methods = pytest.mark.parametrize("method", ["adaptive", "pece", "trapezoid"])


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 2))


def made_in_f(net, y):
    square = net[2].weight @ net[2].weight.T
    out = torch.zeros(y.shape, dtype=square.dtype)
    out[:, :1] = net(y)[:, :1]
    return out - y @ square.float()


@methods
@pytest.mark.parametrize("lowered", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("f", [lambda net, y: net(y), made_in_f], ids=["network", "constants"])
def test_a_compiled_f_gives_what_it_gives_without_autocast(method, lowered, f):
    net, y0, results = network(), torch.rand(3, 2), []
    for enabled in (False, True, True):  # the last repeats a recording
        with torch.autocast("cpu", lowered, enabled):
            y = fdefast.solve(lambda t, y: f(net, y), T, y0, 0.7, method=method)
        assert fdefast.last_path().compiled
        results.append([y, *torch.autograd.grad(y.sum(), list(net.parameters()))])
    torch.testing.assert_close(results[1:], results[:1] * 2, rtol=1e-5, atol=1e-6)


@methods
@pytest.mark.parametrize("cause", ["reads a value", "so large", "needs autocast"])
def test_a_called_f_is_lowered(method, cause, monkeypatch):
    net, dtypes = network(), set()
    y0, context = torch.rand(3, 2), torch.rand(3, 2).bfloat16()
    if cause == "so large":
        monkeypatch.setattr(Program, "loses_to_torch", lambda *_: True)

    def f(t, y):
        value = net(y) + net(context) if cause == "needs autocast" else net(y)
        dtypes.add(value.dtype)
        return value * (t[0].item() >= 0) if cause == "reads a value" else value

    with torch.autocast("cpu", torch.bfloat16), torch.no_grad():
        fdefast.solve(f, T[:2], y0, 0.9, method=method)
    assert cause.split()[-1] in fdefast.last_path().reason
    assert dtypes == {torch.bfloat16}


def test_a_tolerance_of_float32_needs_the_compiled_loop():
    net, y0 = network(), torch.rand(3, 2)
    with torch.autocast("cpu", torch.bfloat16):
        fdefast.solve(lambda t, y: net(y), T, y0, 0.7, rtol=1e-5)
        with pytest.raises(fdefast.SolverError, match="precision of f"):
            fdefast.solve(lambda t, y: net(y), T, y0, 0.7, rtol=1e-5, native=False)


def test_a_variable_order_is_not_lowered():
    order = nn.Sequential(nn.Linear(1, 1), nn.Sigmoid())
    expected = fdefast.solve(lambda t, y: -y, T, [1.0], order)
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(fdefast.solve(lambda t, y: -y, T, [1.0], order), expected)
