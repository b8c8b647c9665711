"""Direct sums: beside the modes, and beside their formula in plain loops."""

import numpy as np
import pytest
import torch
from problems import F64, assert_all_close, learnt, mlp, with_gradients

import fdefast
from fdefast._kernels.scheme import Steps
from fdefast._kernels.tableau import Convolution
from fdefast._solver import explicit, fixed_step, tuning
from fdefast._solver.problem import make_problem


def driven_network(batch, device):
    torch.manual_seed(0)
    net, y0 = mlp(5, 7, 3).to(device), learnt(torch.randn(batch, 3), device)
    return (lambda t, y, u: net(torch.cat([t, y, u], 1)) - y), y0, list(net.parameters())


@pytest.mark.parametrize("native", [True, False])
@pytest.mark.parametrize("method", ["euler", "pece"])
@pytest.mark.parametrize(
    ("order", "steps", "batch"), [(0.3, 1, 1), (0.7, 8, 19), (1.0, 27, 1), (1.6, 41, 37)]
)
def test_direct_sums_give_what_the_modes_give(
    monkeypatch, device, method, native, order, steps, batch
):
    f, y0, weights = driven_network(batch, device)
    t = torch.tensor([0, 0.37, 0.5, 1], dtype=F64) * steps / 32
    alpha, dy0, u = (learnt(x, device) for x in (order, torch.randn(batch, 3), torch.randn(4)))
    growths, check = [], fixed_step.check_stability
    monkeypatch.setattr(
        fixed_step, "check_stability", lambda *x: (growths.append(x[3].growth), check(*x))
    )

    def results():
        y = fdefast.solve(f, t, y0, alpha, 1 / 32, method=method, u=u, dy0=dy0, native=native)
        return [*with_gradients(y, [y0, alpha, dy0, u, *weights]), growths.pop()]

    expected = results()
    monkeypatch.setattr(tuning, "LARGE_STATE", 1)
    assert_all_close(results(), expected, 1e-12)
    monkeypatch.setattr(tuning, "MOST_DIRECT_STEPS", 0)  # the modes, keeping only what is asked
    assert_all_close(results(), expected, 1e-12)


@pytest.mark.parametrize("path", ["compiled", "called", "torch"])
@pytest.mark.parametrize(("stages", "steps"), [(1, 19), (2, 9), (3, 17)])
def test_any_convolution_follows_its_formula(monkeypatch, device, path, stages, steps):
    f, y0, tensors = driven_network(5, device)
    u = learnt(torch.randn(steps + 1), device)
    shapes = [(stages, steps), (steps, stages), (steps, stages), (stages,)]
    weights = Convolution(*(learnt(torch.randn(shape) / 5) for shape in shapes))
    tensors += [y0, u, *weights]

    lags, start, first, newest = (x.to(device) for x in weights)
    states, values = [y0], []
    for m in range(steps):
        for r in range(stages):
            n, point = (m + 1, point) if r else (m, states[-1])  # noqa: F821
            value = f(y0.new_full((5, 1), n / 4), point, u[n].expand(5, 1))
            values += [] if r else [value]
            point = start[m, r] * y0 + first[m, r] * values[0] + bool(r) * newest[r] * value
            point = point + sum(lags[r, m - k] * values[k] for k in range(m + 1))
        states.append(point)

    kept = np.array([0, 3, 4, steps])
    if path == "torch":
        monkeypatch.setattr(explicit, "has_kernels", lambda device: False)
    problem = make_problem(f, np.arange(steps + 1) / 4, y0, 0.5, u, None, None)
    grid = Steps(0.0, 0.25, steps, stages)
    y = fixed_step.states_on_grid(problem, grid, path == "compiled", False, kept, weights)
    expected = torch.stack(states, 1)[:, kept]
    assert_all_close(with_gradients(y, tensors), with_gradients(expected, tensors))


@pytest.mark.parametrize("native", [True, False])
def test_a_large_solve_that_keeps_two_states_still_says_when_it_failed(native):
    y0 = torch.ones(tuning.LARGE_STATE, 1)
    with pytest.raises(fdefast.SolverError, match="not finite") as caught:
        fdefast.solve(lambda t, y: (1.01 - t).sqrt() * y, [0, 2], y0, 0.8, 0.1, native=native)
    assert caught.value.time == pytest.approx(1)
    with pytest.raises(fdefast.SolverError, match="unstable"):
        fdefast.solve(lambda t, y: -20 * y, [0, 2], y0, 0.8, 0.1, native=native)


def test_the_backward_pass_holds_no_state_that_it_does_not_need():
    y0, saved = torch.ones(tuning.LARGE_STATE, 1, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.numel()), lambda x: x):
        y = fdefast.solve(lambda t, y: -y, [0, 1], y0, 0.8, 0.01, native=False)
    shared = y.grad_fn.shared
    assert y.shape[1] == 2 and shared.forward is None and not saved
