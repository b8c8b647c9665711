"""Bad arguments, instability, interruption and threads."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from problems import F64, assert_all_close, mlp, solved

from fdefast import SolverError, solve

paths = pytest.mark.parametrize("native", [True, False])
methods = pytest.mark.parametrize("method", ["pece", "euler"])
NAN = float("nan")
GOOD = {"f": lambda t, y, *u: -y, "t": [0, 0.5, 1], "y0": torch.ones(2, 3), "alpha": 0.5, "h": 0.1}
BAD = {
    "f": [None, lambda t, y: y[:, :1], lambda t, y: 1.0, lambda t, y: (y, y), lambda t, y: y * 1j],
    "t": [
        *(
            [0],
            [],
            1.0,
            [0, 1, 1, 0.5],
            [1, 0],
            [0, NAN, 1],
            [0, float("inf")],
            [-float("inf"), 0],
            "abc",
            None,
        ),
        *(torch.rand(3, 4).cumsum(1), [[0, 1], [0.5, 1]], torch.zeros(2, 3, 2), [[0, 1], [0]]),
        torch.linspace(0, 1, 3, requires_grad=True),
    ],
    "y0": [
        None,
        "abc",
        torch.ones(0, 3),
        [NAN],
        [float("inf")],
        torch.ones(2) * 1j,
        torch.eye(2).to_sparse(),
    ],
    "alpha": [
        0,
        -0.5,
        2.5,
        NAN,
        None,
        "abc",
        0.5j,
        torch.ones(2),
        torch.tensor([0.5, NAN, 0.5]),
        [],
    ],
    "h": [0, -1, NAN, float("inf"), [0.1, 0.2], "abc", 1e-300, 1e-9],
    "method": ["rk4", 3, ["pece"]],
    "u": [
        *(torch.ones(4), torch.ones(3, 3, 1), torch.ones(2, 3, 0), [0, NAN, 0], "abc", 1.0),
        *(lambda t: 1.0, lambda t: t[:, 0]),
    ],
    "dy0": [torch.ones(4), "abc"],
    "dtype": [torch.int64, torch.complex64, "float32"],
    "native": ["yes"],
}


@pytest.mark.parametrize(("name", "value"), [(name, x) for name in BAD for x in BAD[name]])
def test_a_bad_argument_is_named(name, value):
    with pytest.raises((ValueError, TypeError), match=rf"^{name}\b"):
        solve(**GOOD | {name: value})


def test_an_order_above_one_asks_for_dy0():
    with pytest.raises(ValueError, match="dy0"):
        solve(**GOOD | {"alpha": 1.2})


def test_an_unknown_method_lists_the_known_ones():
    with pytest.raises(ValueError, match=r"pece.*euler"):
        solve(**GOOD, method="rk4")


def test_lists_arrays_and_strided_tensors_are_accepted():
    expected = solve(**GOOD | {"y0": torch.ones(2, 3, dtype=F64)})
    for y0 in (np.ones((2, 3)), np.ones((3, 2))[::-1].T, torch.ones(1, dtype=F64).expand(2, 3)):
        assert torch.equal(
            solve(**GOOD | {"y0": y0, "t": np.array([0, 0.5, 1]), "alpha": np.float32(0.5)}),
            expected,
        )
    assert solve(**GOOD | {"y0": [1, 2]}).dtype is torch.float32


def test_a_grid_too_large_to_hold_is_refused():
    with pytest.raises(ValueError, match="smallest spacing of t"):
        solve(**GOOD | {"t": [0, 1e-12, 1], "h": None}, method="pece")
    with pytest.raises(ValueError, match="GB"):
        solve(**GOOD | {"y0": torch.ones(1000, 1000), "h": 1e-7})


@paths
@methods
@pytest.mark.parametrize(
    ("f", "alpha", "end", "steps"),
    [
        (lambda t, y: -50 * y, 0.5, 3, 500),
        (lambda t, y: -18 * y, 0.5, 3, 500),
        (lambda t, y: -7 * y, 0.1, 1, 100),
        (lambda t, y: -y, 0.6, 10, 1),
        (lambda t, y: -300 * y.tanh(), 0.8, 1, 100),
        (lambda t, y: -300 * y.tanh(), 1.0, 1, 100),
        (lambda t, y: y * y.new_tensor([-1, -230]), 1.0, 1, 100),
        (lambda t, y: y.flip(1) * y.new_tensor([1, -4e4]), 1.0, 1, 100),
    ],
    ids=[
        "stiff",
        "just too stiff",
        "small order",
        "one step",
        "bounded",
        "bounded, order 1",
        "one component",
        "oscillating",
    ],
)
def test_instability_raises_with_the_time_and_the_remedy(
    device, native, method, f, alpha, end, steps
):
    y0 = torch.ones(2, dtype=F64, device=device)
    with pytest.raises(SolverError, match=r"t = .*smaller h") as caught:
        solve(f, [0, end], y0, alpha, end / steps, method=method, native=native)
    assert 0 <= caught.value.time <= end


@paths
@methods
def test_a_blow_up_raises_with_the_time_reached(device, native, method):
    y0 = torch.ones(1, device=device)
    with pytest.raises(SolverError, match="blows up") as caught:
        solve(lambda t, y: y**2, [0, 10], y0, 0.7, 1e-4, method=method, native=native)
    assert 0.4 < caught.value.time < 0.5


def _chain(t, y, u):
    return torch.nn.functional.pad(y, (1, 0))[:, :-1] - y


@paths
@methods
@pytest.mark.parametrize(
    ("f", "alpha", "y0"),
    [
        (lambda t, y, u: 30 * u - y, 0.3, [0.0]),
        (lambda t, y, u: u, 0.1, [0.0]),
        (lambda t, y, u: torch.cos(100 * torch.pi * t) - y, 0.5, [0.0]),
        (lambda t, y, u: t**12, 0.9, [0.0]),
        (lambda t, y, u: 12 * y, 0.9, [1.0]),
        (lambda t, y, u: -5 * y, 0.5, [1.0]),
        (lambda t, y, u: -2 * y.sign(), 1.0, [1.0]),
        (lambda t, y, u: y.flip(1) * y.new_tensor([1e-6, -1e7]), 0.9, [1e-6, 0.0]),
        (_chain, 0.9, [1.0] + [0.0] * 300),
        (lambda t, y, u: 0 * y, 0.5, [0.0]),
        (
            lambda t, y, u: y.new_tensor([1, 0]) - y.new_tensor([0, 1]) * (y.sign() + 0.3),
            0.9,
            [1.0, 0.0],
        ),
    ],
    ids=[
        "noisy",
        "noise alone",
        "alternating",
        "late",
        "growth",
        "quick",
        "friction",
        "units",
        "front",
        "zero",
        "stuck",
    ],
)
def test_rough_but_stable_problems_raise_no_alarm(device, native, method, f, alpha, y0):
    t, y0 = torch.linspace(0, 1, 101), torch.tensor(y0, device=device).repeat(20, 1)
    assert (
        solve(f, t, y0, alpha, method=method, u=torch.randn(20, 101), native=native)
        .isfinite()
        .all()
    )


@paths
def test_ctrl_c_stops_a_long_solve_which_has_released_the_gil(native):
    net = mlp(1, 512, 512, 1)
    timer = threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT))
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a runner may ignore it
    timer.start()
    try:
        with pytest.raises(KeyboardInterrupt), torch.no_grad():
            solve(lambda t, y: net(y), [0, 1], torch.ones(1, dtype=F64), 0.5, 1e-6, native=native)
    finally:
        timer.cancel()
        signal.signal(signal.SIGINT, handler)


def test_solves_in_several_threads_do_not_disturb_one_another(device):
    net = mlp(3, 40, 3).to(device)
    jobs = [
        (torch.randn(1 + 20 * (i % 3), 3, dtype=F64, device=device), i % 4 > 0) for i in range(24)
    ]

    def run(job):
        return solved(lambda t, y: net(y), job[0], list(net.parameters()), steps=100, native=job[1])

    with ThreadPoolExecutor(4) as pool:
        for actual, expected in zip(pool.map(run, jobs), map(run, jobs), strict=True):
            assert_all_close(actual, expected)
