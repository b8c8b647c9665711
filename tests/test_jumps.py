"""Jumps of f that move with the state or with a parameter, told apart from mere kinks."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from fdefast._recording import Recorder
from fdefast._switches import Watch, first_called_jump, first_state_jump, survey

DOUBLE, SINGLE = torch.float64, torch.float32
TIMES = np.linspace(0.01, 3, 41)


def path(dtype, rows=1):
    """y = t - 1.3 in the first row, and later in the others."""
    delays = 1.3 + 0.1 * torch.arange(rows, dtype=DOUBLE)
    return (torch.from_numpy(TIMES)[:, None] - delays)[..., None].to(dtype)


def arguments_at(t, y):
    return [y.new_full((len(y), 1), t), y.clone()]


def compiled_jump(f, states):
    recorder, y = Recorder(), states[0]
    for index in (0, 1):
        recorder.call(f, arguments_at(index, y + index))
        if index == 0 and not recorder.needs_second_call():
            break
    recorded = recorder.recorded(y)
    assert not isinstance(recorded, str), recorded
    graph, tail = recorded.program.graph, torch.tensor(recorded.numbers, dtype=DOUBLE)
    pool = torch.cat([*(x.detach().flatten().double() for x in recorded.tensors), tail])
    eps = torch.finfo(y.dtype).eps
    return first_state_jump(graph, pool, range(len(y)), TIMES, states, TIMES, None, eps, 0.0)


def called_jump(f, states):
    watch = Watch()
    for t, y in zip(TIMES, states, strict=True):
        watch.call(f, arguments_at(t, y.detach().requires_grad_()))
    return first_called_jump(watch, arguments_at, TIMES, states, torch.finfo(states.dtype).eps)


def leaky(y):
    return torch.where(y > 0, y, 0.1 * y)


EITHER_WAY = {
    "step": (lambda t, y: (y > 0.5).to(y) - y, 1.8),
    "sign": (lambda t, y: y.sign(), 1.3),
    "floor": (lambda t, y: (y / 2).floor(), 1.3),
    "remainder": (lambda t, y: (y + 2) % 3, 2.3),
    "against time": (lambda t, y: y * (2 * y > t), 2.6),
    "detached": (lambda t, y: y * (y.detach() > 0.5), 1.8),
    "behind a kink": (lambda t, y: leaky(y) + y * (y > 1e-3) * 100, 1.301),
    "only later": (lambda t, y: ((5 * y).sin() > 0).to(y) * (t > 1.5), 1.3 + np.pi / 5),
    "leaky": (lambda t, y: leaky(y), None),
    "masked": (lambda t, y: y * (y > 0), None),
    "shifted": (lambda t, y: torch.where(y + 1000 > 1000.3, y + 1000 - 1000.3, 0 * y), None),
    "rounded constants": (lambda t, y: torch.where(y > 0.3, y * y, 0 * y + 0.09) - 0.09, None),
    "root": (lambda t, y: y.sign() * y.abs() ** 0.3, None),
    "wrapped angle": (lambda t, y: (5 * y % (2 * np.pi)).sin(), None),
    "kink against time": (lambda t, y: (2 * y - t) * (2 * y > t), None),
    "fixed time": (lambda t, y: y * (t < 1), None),
    "fixed time, handed on": (lambda t, y: y * (y > 9 * (t > 1).to(y) - 5), None),
    "kink beside a fixed time": (lambda t, y: leaky(y) + (t > 1.3).to(y), None),
}


@pytest.mark.parametrize("dtype", [DOUBLE, SINGLE])
@pytest.mark.parametrize("search", [compiled_jump, called_jump])
@pytest.mark.parametrize("name", EITHER_WAY)
def test_jumps_are_told_from_kinks(name, search, dtype):
    f, expected = EITHER_WAY[name]
    assert search(f, path(dtype, rows=3)) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(("dtype", "size"), [(DOUBLE, 1e-12), (SINGLE, 1e-4)])
@pytest.mark.parametrize("search", [compiled_jump, called_jump])
def test_a_jump_counts_however_small_beside_f(search, dtype, size):
    found = search(lambda t, y: 3 + y.sin() + size * (y > 0.5).to(y), path(dtype))
    assert found == pytest.approx(1.8, abs=1e-5)


@pytest.mark.parametrize("dtype", [DOUBLE, SINGLE])
@pytest.mark.parametrize("search", [compiled_jump, called_jump])
def test_a_network_with_activations_by_where_has_no_jumps(search, dtype):
    torch.manual_seed(0)
    first, second, last = (torch.nn.Linear(*x).to(dtype) for x in ((1, 32), (32, 32), (32, 1)))
    assert search(lambda t, y: last(leaky(second(leaky(first(y))))), path(dtype, 8)) is None


P = torch.tensor(1.7, dtype=DOUBLE, requires_grad=True)
TABLE = torch.tensor([0.0, 1.0, 0.5, 2.0, 3.0], dtype=DOUBLE)
KNOTS = torch.arange(5.0, dtype=DOUBLE) - 2


def interpolated(index, y):
    return torch.lerp(TABLE[index], TABLE[index + 1], y - KNOTS[index])


def force(t, y):
    return torch.autograd.grad(y.abs().sum(), y, create_graph=True)[0]


CALLED = {
    "learnt time": (lambda t, y: (t > P) * y, 1.7),
    "learnt period": (lambda t, y: y * (t % (P / 2) < 2) + t % (P / 2), 0.85),
    "detached time": (lambda t, y: (t > P.detach()) * y, None),
    "learnt height": (lambda t, y: (P * (t > 1) > 0.5) * y, None),
    "learnt kink": (lambda t, y: (t > P) * (t - P), None),
    "branch": (lambda t, y: y if y[0] > 0.5 else -y, 1.8),
    "continuous branch": (lambda t, y: y if y[0] > 0 else -y, None),
    "item": (lambda t, y: y * (1 if y.item() > 0.5 else 2), 1.8),
    "float": (lambda t, y: y if float(y.detach()) > 0.5 else -y, 1.8),
    "branch on time": (lambda t, y: y + 0 * y.item() if t < 1 else -y, None),
    "no_grad": (lambda t, y: torch.no_grad()(lambda: (2 * y).round())() + y, 0.05),
    "in place": (lambda t, y: y.floor_(), 0.3),
    "argmax": (lambda t, y: TABLE[torch.cat([y, -y], 1).argmax(1, keepdim=True)], 1.3),
    "max": (lambda t, y: torch.cat([y, -y], 1).max(1, keepdim=True).values, None),
    "index of max": (lambda t, y: TABLE[torch.cat([y, -y], 1).max(1, True).indices], 1.3),
    "table": (lambda t, y: TABLE[(y + 2).long()], 0.3),
    "interpolated table": (lambda t, y: interpolated((y + 2).long(), y), None),
    "searched table": (lambda t, y: interpolated(torch.bucketize(y, KNOTS) - 1, y), None),
    "threshold": (lambda t, y: functional.threshold(y, 0.5, 0.0), 1.8),
    "slope of a kink": (force, 1.3),
    "vmap": (lambda t, y: torch.func.vmap(lambda x: x * (x > 0.5))(y), 1.8),
    "func.grad": (lambda t, y: torch.func.grad(lambda x: (leaky(x) ** 2).sum())(y), None),
}


@pytest.mark.parametrize("name", CALLED)
def test_a_called_f_is_watched_wherever_it_may_switch(name):
    f, expected = CALLED[name]
    assert called_jump(f, path(DOUBLE)) == pytest.approx(expected, abs=1e-9)


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, y):
        return 2 * y


def hidden(t: torch.Tensor) -> torch.Tensor:
    return t.sin()


NET = torch.nn.Sequential(torch.nn.Linear(1, 4), torch.nn.Tanh(), torch.nn.Linear(4, 1)).double()
SURVEYS = {  # reads time, kinks, state switches, narrow features
    "polynomial": (lambda t, y: P * y - y**3 / TABLE[1] + torch.ones_like(t), "0000"),
    "network": (lambda t, y: NET(y) + (t < 1), "1000"),
    "time itself": (lambda t, y: t, "1000"),
    "relu": (lambda t, y: y.relu(), "0100"),
    "bell": (lambda t, y: (-y * y).exp(), "0001"),
    "threshold": (lambda t, y: y * (y > 0), "0111"),
    "learnt time": (lambda t, y: y * (t > P), "1111"),
    "branch": (lambda t, y: y if y[0] < 9 else t, "1111"),
    "branch on time": (lambda t, y: y if t < 9 else y.sign(), "1011"),
    "custom Function": (lambda t, y: Doubled.apply(y), "1111"),
}


def surveyed(f):
    value, found, _ = survey(f, arguments_at(0.5, path(DOUBLE)[0]))
    torch.testing.assert_close(value, f(*arguments_at(0.5, path(DOUBLE)[0])))
    flags = found.reads_time, found.has_kinks, found.has_state_switches, found.has_narrow_features
    return "".join(str(int(x)) for x in flags)


@pytest.mark.parametrize("name", SURVEYS)
def test_one_call_gives_the_traits_of_a_called_f(name):
    f, expected = SURVEYS[name]
    assert surveyed(f) == expected


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_code_that_torch_functions_do_not_show_may_do_anything():
    scripted = torch.jit.script(hidden)
    assert surveyed(lambda t, y: P * scripted(t) - y) == "1111"
    assert surveyed(lambda t, y: scripted(y)) == "1111"
