"""When the explicit methods raise, and what finding out costs. See also test_faults.py."""

import itertools
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from problems import F64, assert_all_close, learnt, mlp

from fdefast import SolverError, last_path, solve
from fdefast._solver import explicit, fixed_step
from fdefast.compat import FDEint

sys.path.append(str(Path(__file__).parents[1]))  # last, so that the installed fdefast is tested

from benchmarks.stability import study

methods = pytest.mark.parametrize("method", ["pece", "euler"])


@pytest.fixture(params=["compiled", "called", "plain torch"])
def native(request, monkeypatch):
    if request.param == "plain torch":
        monkeypatch.setattr(explicit, "has_kernels", lambda device: False)
    return None if request.param == "compiled" else False


def rotation(t, y):
    return 10 * torch.stack([y[:, 1], -y[:, 0]], 1)


def solved_once(method):
    return last_path().evaluations == last_path().steps * fixed_step.STAGES[method]


def test_no_stable_linear_system_is_refused_and_no_result_is_far_too_large():
    counts = study(150, seed=1)
    assert counts["stable, refused"] == counts["returned, ten times too large"] == 0
    assert min(counts["stable, returned"], counts["unstable, refused"]) > 30


@methods
def test_diffusion_between_rows_is_returned(device, native, method):
    y0 = torch.randn(200, 3, device=device)
    y0[:, 0] = torch.arange(200) == 0

    def f(t, y):
        return 0.1 * ((y.roll(1, 0) + y.roll(-1, 0)) / 2 - y)

    y = solve(f, [0, 40], y0, 0.7, 1.0, method=method, native=native)
    assert_all_close([y.sum(0)[-1]], [y0.sum(0)], 1e-4)
    assert solved_once(method)


def test_a_coarse_stable_result_is_fdeints():
    peer = pytest.importorskip("FDEint").FDEint
    matrix = torch.tensor([[-0.6, 0.3], [-0.2, -0.7]], dtype=F64)
    arguments = (lambda t, y: y @ matrix.T, torch.arange(101.0), torch.tensor([0.0, 1.0]), 0.5)
    assert_all_close([FDEint(*arguments, dtype=F64)], [peer(*arguments, dtype=F64)], 1e-10)


@pytest.mark.parametrize(
    ("method", "alpha", "h", "end"), [("euler", 0.95, 0.02, 12), ("pece", 1.0, 0.05, 25)]
)
@pytest.mark.parametrize("neighbour", [0, 1e9])
def test_the_slow_growth_of_an_oscillator_raises(device, native, method, alpha, h, end, neighbour):
    y0 = torch.tensor([[1, 0], [neighbour, 0]], dtype=F64, device=device)
    moves = y0.new_tensor([[1], [0]])
    with pytest.raises(SolverError, match="unstable") as caught:
        solve(
            lambda t, y: moves * rotation(t, y),
            [0, end],
            y0,
            alpha,
            h,
            method=method,
            native=native,
        )
    assert 0 < caught.value.time < end


def test_a_limit_cycle_that_only_the_scheme_has_raises(native):
    def f(t, y):
        return rotation(t, y) - y * y.square().sum(1, keepdim=True)

    with pytest.raises(SolverError, match="unstable"):
        solve(f, [0, 6], [0.01, 0.0], 1.0, 0.04, method="euler", native=native)


@methods
@pytest.mark.parametrize("transform", [torch.func.grad, torch.func.jacfwd, torch.vmap])
def test_instability_raises_inside_function_transforms(method, transform):
    def end(rate):
        f = lambda t, y: torch.cos(t * torch.pi) - rate * y  # noqa: E731
        return solve(f, [0, 8], [0.0], 0.5, 1.0, method=method)[0, -1, 0]

    stable, unstable = torch.tensor([0.1, 0.2]), torch.tensor([0.1, 3.0])
    pick = (lambda rates: rates) if transform is torch.vmap else (lambda rates: rates[1])
    assert transform(end)(pick(stable)).isfinite().all()
    with pytest.raises(SolverError, match="unstable"):
        transform(end)(pick(unstable))


@methods
@pytest.mark.parametrize(
    ("f", "y0", "alpha", "steps"),
    [
        (lambda t, y: y, [1.0], 1.0, 20),
        (lambda t, y: 2 * y, [1.0], 0.2, 10),
        (lambda t, y: 0.02 * rotation(t, y) + 0.2 * y, [1.0, 0.0], 1.0, 40),
        (lambda t, y: 0.01 * rotation(t, y) + torch.cos(0.1 * t), [0.0, 0.0], 0.98, 150),
        (lambda t, y: 1e3 * (t == 3) - 0.3 * y, [0.0], 0.8, 12),
        (lambda t, y: y * (1 - y), [1e-4], 0.9, 30),
    ],
    ids=["coarse", "beyond any step", "spiral", "resonance", "one dose", "logistic"],
)
def test_true_growth_is_returned_however_coarse_the_step(native, method, f, y0, alpha, steps):
    y = solve(f, np.arange(steps + 1), y0, alpha, method=method, native=native)
    assert y.abs().max() > 10 * max(y0)


@methods
@pytest.mark.parametrize("alpha", [0.3, 0.6, 1.0])
@pytest.mark.parametrize(("start", "gain"), [(0, 0), (1e-3, 0), (0, 1.5), (1, 1.8)])
def test_a_network_whose_state_grows_is_solved_once(native, method, alpha, start, gain):
    net, y0 = mlp(4, 16, 4), start * torch.randn(32, 4, dtype=F64)
    options = {"method": method, "native": native}
    y = solve(lambda t, y: net(y) + gain * alpha * y, [0, 2], y0, alpha, 0.04, **options)
    assert y.abs().max() > 3 * y0.abs().max()
    assert solved_once(method)


@methods
def test_random_numbers_in_f_are_neither_blamed_nor_used_up(device, method):
    def noisy(rate):
        return lambda t, y: torch.randn_like(y) - rate * y

    y0, checked = torch.zeros(1, device=device), 0
    for seed, (alpha, steps) in enumerate(itertools.product([0.3, 0.7, 1.0], [2, 3, 5, 9, 40])):
        torch.manual_seed(seed)
        solve(noisy(0.2), [0, steps], y0, alpha, 1.0, method=method)
        checked += not solved_once(method)
        after = torch.randn_like(y0)
        torch.manual_seed(seed)
        for _ in range(steps * fixed_step.STAGES[method]):
            torch.randn_like(y0)
        assert after == torch.randn_like(y0)
    assert checked > 3
    with pytest.raises(SolverError, match="unstable"):
        solve(noisy(2.5), [0, 20], y0, 0.7, 1.0, method=method)


@methods
def test_noise_from_a_source_of_its_own_is_told_from_an_explosion(method):
    random = np.random.default_rng(0)

    def run(rate):
        f = lambda t, y: random.normal() - rate * y  # noqa: E731
        return solve(f, [0, 40], [0.0], 0.9, 1.0, method=method)

    for _ in range(10):
        run(0.5)
    with pytest.raises(SolverError, match="unstable"):
        run(3.0)


@methods
def test_a_second_solve_leaves_the_result_and_its_gradient_alone(monkeypatch, native, method):
    rate, u = learnt(0.9), learnt(torch.randn(30))

    def results():
        f = lambda t, y, u: u - rate * y  # noqa: E731
        y = solve(f, np.arange(30), [0.0], 0.6, u=u, method=method, native=native, dtype=F64)
        return [y.detach(), *torch.autograd.grad(y.square().sum(), [rate, u])]

    actual = results()
    assert not solved_once(method)
    monkeypatch.setattr(fixed_step, "check_stability", lambda *_, **__: None)
    assert_all_close(actual, results(), 0)


def test_the_second_solves_of_a_compiled_f_are_compiled(monkeypatch):
    monkeypatch.setattr(explicit, "Stepper", None)
    with pytest.raises(SolverError, match="unstable"):
        solve(rotation, [0, 50], [1.0, 0.0], 1.0, 0.0006, method="euler")


@methods
@pytest.mark.parametrize("steps", [1, 2, 3, 37])
def test_the_kernels_measure_growth_as_plain_torch_does(monkeypatch, device, method, steps):
    seen, net = [], mlp(3, 9, 3).to(device)
    monkeypatch.setattr(fixed_step, "check_stability", lambda *a, **_: seen.append(a[3].growth))
    y0 = torch.randn(19, 3, dtype=F64, device=device)
    for native in (True, False, None):
        if native is None:
            monkeypatch.setattr(explicit, "has_kernels", lambda device: False)
        solve(lambda t, y: net(y), [0, steps], y0, 0.7, 1.0, method=method, native=native)
    assert_all_close(seen[:2], [seen[2]] * 2)
