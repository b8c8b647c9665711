"""Switches, kinks and peaks of f: where they are, and the gradient of their times."""

import math
import time

import numpy as np
import pytest
import torch

import fdefast
from fdefast._recording import Recorder
from fdefast._switches import find_switches, moving, switch_gradients, traits

DOUBLE = torch.float64
PI = math.pi


def tensor(values, learnt=False):
    return torch.tensor(values, dtype=DOUBLE, requires_grad=learnt)


class Case:
    """f as a graph, over a span."""

    def __init__(self, f, end=10.0, t0=0.0, batch=1, width=1, samples=None):
        self.f, self.t0, self.end, self.batch, self.width = f, t0, end, batch, width
        self.samples = samples
        self.knots = np.linspace(0, end - t0, 2 if samples is None else samples.shape[1])[None]
        y, recorder = torch.ones(batch, width, dtype=DOUBLE), Recorder()
        for index in (0, 1):
            recorder.call(f, self.arguments(t0 + index, y + index))
            if index == 0 and not recorder.needs_second_call():
                break
        self.recorded = recorder.recorded(y)
        assert not isinstance(self.recorded, str), self.recorded
        self.graph = self.recorded.program.graph

    def arguments(self, t, y):
        arguments = [torch.full((self.batch, 1), t, dtype=DOUBLE), y.clone()]
        if self.samples is not None:
            rows = self.samples.detach().expand(self.batch, -1, -1).numpy()
            u = [[np.interp(t - self.t0, self.knots[0], x) for x in row.T] for row in rows]
            arguments.append(tensor(u))
        return arguments

    def __call__(self, t, y=None):
        y = torch.ones(self.batch, self.width, dtype=DOUBLE) if y is None else y
        return self.f(*self.arguments(t, y)).detach()

    @property
    def pool(self):
        tail = tensor([*self.recorded.numbers, *self.graph.literals])
        return torch.cat([*(x.detach().flatten() for x in self.recorded.originals), tail])

    def find(self):
        where = (self.t0, self.end, self.knots, self.samples)
        return find_switches(self.graph, self.batch, self.pool, *where)


def distinct(times, gap=1e-12):
    return times[np.diff(times, prepend=-np.inf) > gap]


def turns(*phases, end=10.0):
    times = np.add.outer(2 * PI * np.arange(end), phases).ravel()
    return np.sort(times[(times > 0) & (times < end)])


DOSES = tensor([1.5, 2.25, 7.0])
ARC = math.asin(0.999999)
JUMPS = {
    "step": (lambda t: t > 3.3, [3.3]),
    "period": (lambda t: t % 4 < 1, [1, 4, 5, 8, 9]),
    "period by floor": (lambda t: t - 4 * (t / 4).floor() < 1, [1, 4, 5, 8, 9]),
    "needle": (lambda t: (t - 5).abs() < 1e-9, [5 - 1e-9, 5 + 1e-9]),
    "needle by square": (lambda t: (t - 5) ** 2 < 1e-18, [5 - 1e-9, 5 + 1e-9]),
    "crest": (lambda t: t.sin() > 0.999999, turns(ARC, PI - ARC)),
    "bell": (lambda t: (-(((t - 5) / 1e-6) ** 2)).exp() > math.exp(-1), [5 - 1e-6, 5 + 1e-6]),
    "high power": (
        lambda t: t.sin() ** 1000 > 0.999999**1000,
        turns(ARC, PI - ARC, -ARC, PI + ARC),
    ),
    "stairs": (lambda t: (t / 3).floor(), [3, 6, 9]),
    "quotient": (lambda t: (t * t) // 30, np.sqrt([30, 60, 90])),
    "falling stairs": (lambda t: (25 / (t + 3)).floor(), 25 / np.arange(8, 1, -1) - 3),
    "whole part": (lambda t: ((t - 5) / 3).trunc(), [2, 8]),
    "one stair": (lambda t: (t / 4).floor() == 1, [4, 8]),
    "doses": (
        lambda t: ((t - DOSES).abs() < 1e-3).double().sum(1, keepdim=True),
        np.add.outer(DOSES.numpy(), [-1e-3, 1e-3]).ravel(),
    ),
    "poles": (lambda t: t.tan() > 1, turns(PI / 4, PI / 2, 5 * PI / 4, 3 * PI / 2)),
    "edge of a domain": (lambda t: (t - 5).sqrt() < 1, [5, 6]),
    "from zero": (lambda t: (t - 5).relu() > 0, [5]),
    "cancelled terms": (lambda t: t.sin() + 1e-9 * t.cos() > t.sin(), turns(PI / 2, 3 * PI / 2)),
}


@pytest.mark.parametrize("name", JUMPS)
def test_every_jump_in_time_is_found_with_a_time_on_either_side(name):
    signal, expected = JUMPS[name]
    case = Case(lambda t, y: signal(t) * y)
    found = case.find()
    blur = 1e-6 if name == "cancelled terms" else 1e-12
    assert distinct(found.times[found.jumps], blur) == pytest.approx(expected, abs=blur, rel=0)
    assert (found.rows == -1).all()
    assert ((found.before < found.times) & (found.times < found.after)).all()
    if blur < 1e-6:
        for before, after in zip(found.before[found.jumps], found.after[found.jumps], strict=True):
            assert after - before < 1e-10
            assert case(before) != case(after)


@pytest.mark.parametrize(
    ("signal", "expected"),
    [
        (lambda t: (1e-3 - (t - 5).abs()).relu(), [4.999, 5, 5.001]),
        (lambda t: t.clamp(2, 3), [2, 3]),
        (lambda t: torch.maximum(t.sin(), t.cos()), turns(PI / 4, 5 * PI / 4)),
    ],
)
def test_kinks_are_singular_but_no_jumps(signal, expected):
    found = Case(lambda t, y: signal(t) - y).find()
    assert distinct(found.times) == pytest.approx(expected, abs=1e-12)
    assert found.singular.all() and not found.jumps.any()


def test_a_slot_of_time_is_searched_beside_slots_of_the_state():
    case = Case(lambda t, y: (torch.cat([t, y], 1) > 4).double().sum(1, keepdim=True))
    assert case.find().times.tolist() == [4]
    assert traits(case.graph).has_state_switches


@pytest.mark.parametrize("t0", [0.0, -5.5, 1.7e9])
def test_ten_thousand_periods_from_any_start(t0):
    found = Case(lambda t, y: (t % 24 < 1) * y, t0 + 240_000, t0).find()
    starts = 24 * (t0 // 24 + np.arange(10_001))
    expected = np.union1d(starts, starts + 1)
    assert np.array_equal(
        np.unique(found.times), expected[(expected > t0) & (expected < t0 + 240_000)]
    )


def test_dose_times_may_differ_by_row():
    doses = 1 + 8 * torch.rand(200, 30, dtype=DOUBLE, generator=torch.Generator().manual_seed(0))
    found = Case(lambda t, y: (t > doses).double().sum(1, keepdim=True) - y, batch=200).find()
    assert len(found.times) == doses.numel()
    assert np.array_equal(found.times, doses.numpy()[found.rows, found.slots])


def test_the_input_switches_between_its_samples_and_on_them():
    samples = tensor([[0, 1, 0, 0, 0.5, 1], [1, 1, 0.5, 0.5, 0.75, 0.25]])[..., None]
    found = Case(lambda t, y, u: (u > 0.5) * y, 105, 100, batch=2, samples=samples).find()
    assert found.times == pytest.approx([100.5, 101.5, 102, 103, 104, 104.5], abs=1e-12)
    assert found.rows.tolist() == [0, 0, 1, 1, 0, 1]


@pytest.mark.parametrize(
    "zero",
    [
        lambda t: t - t,
        lambda t: t.abs() - t,
        lambda t: t.sin() - (t + 0).sin(),
        lambda t: t.sin() ** 2 + t.cos() ** 2 - 1,
        lambda t: (t - 20).relu() * t.exp(),
        lambda t: (-1 - t).sqrt(),
    ],
)
def test_an_operand_that_stays_zero_costs_little(zero):
    case = Case(lambda t, y: torch.where(zero(t) > 0, y, -y))
    start = time.process_time()
    assert len(case.find().times) <= 10
    assert time.process_time() - start < 1


def test_a_pulse_is_found_on_an_operand_that_is_otherwise_zero():
    case = Case(lambda t, y: (t.sin() + (-(((t - 5) / 1e-7) ** 2)).exp() > t.sin() + 1e-9) * y)
    found, half = case.find(), 1e-7 * math.sqrt(math.log(1e9))
    assert found.times[found.jumps] == pytest.approx([5 - half, 5 + half], abs=1e-12)


@pytest.mark.parametrize("signal", [lambda t: t % 1e-9 < 1e-10, lambda t: (1e9 * t).sin() > 0])
def test_too_many_switches_are_refused(signal):
    with pytest.raises(ValueError, match="switches too often"):
        Case(lambda t, y: signal(t) * y).find()


def test_new_numbers_are_searched_anew():
    p = tensor(3.0)
    case = Case(lambda t, y: (t > p) * y)
    assert case.find() is case.find()
    p += 1
    assert case.find().times.tolist() == [4]


def network(activation, inputs=1):
    torch.manual_seed(0)
    layers = [torch.nn.Linear(inputs, 32), activation(), torch.nn.Linear(32, 32), activation()]
    return torch.nn.Sequential(*layers, torch.nn.Linear(32, 1)).double()


def test_the_kinks_of_a_network_of_time_are_those_that_dense_samples_show():
    net = network(torch.nn.ReLU)
    found = Case(lambda t, y: net(t - 5) - y).find()
    t = torch.linspace(0, 10, 20_001, dtype=DOUBLE)[:, None]
    signs = torch.cat([net[:1](t - 5), net[:3](t - 5)], 1) > 0
    expected = t[(signs[1:] != signs[:-1]).nonzero()[:, 0], 0]
    assert found.times == pytest.approx(expected.numpy(), abs=5e-4)


PEAKS = {
    "gauss": (lambda t: (-(((t - 5) / 1e-4) ** 2)).exp(), [5]),
    "flat top": (lambda t: (-(((t - 5) / 1e-2) ** 4)).exp(), [5]),
    "several": (lambda t: (-1e6 * (t - DOSES) ** 2).exp().sum(1, keepdim=True), DOSES.numpy()),
    "lorentz": (lambda t: 1 / (1 + ((t - 5) / 1e-4) ** 2), [5]),
    "sech": (lambda t: 1 / (50 * (t - 5)).cosh() ** 2, [5]),
    "periodic": (lambda t: (500 * (t.cos() - 1)).exp(), [2 * PI]),
    "power": (lambda t: t.sin() ** 1000, turns(PI / 2, 3 * PI / 2)),
    "sigmoids": (lambda t: (1e4 * (t - 5)).sigmoid() * (1e4 * (5.01 - t)).sigmoid(), [5, 5.01]),
    "tanh": (lambda t: (1e3 * (t - 5)).tanh() - (1e3 * (t - 5.01)).tanh(), [5, 5.01]),
    "erf": (lambda t: (1e3 * (t - 5)).erf() - (1e3 * (t - 5.01)).erf(), [5, 5.01]),
    "sigmoid by hand": (lambda t: 1 / (1 + (-1e3 * (t - 5)).exp()), [5]),
    "notch": (lambda t: (1e6 * (t - 5) ** 2).tanh(), [5]),
    "wave": (lambda t: (30 * t).sin(), []),
    "decay": (lambda t: (-3 * t).exp() / (1 + t * t), []),
    "broad": (lambda t: (-((t - 5) ** 2)).exp(), []),
    "network": (network(torch.nn.Tanh), []),
}


@pytest.mark.parametrize("name", PEAKS)
def test_narrow_smooth_features_give_peaks_and_others_none(name):
    signal, expected = PEAKS[name]
    found = Case(lambda t, y: signal(t) - y).find()
    assert distinct(found.times, 1e-9) == pytest.approx(expected, abs=1e-9)
    assert not found.singular.any() and not found.jumps.any()


NET = network(torch.nn.Tanh)
TRAITS = {  # reads time, time switches, kinks, state switches, narrow features
    "polynomial": (lambda t, y: y * (1 - y / 3), "00000"),
    "network": (lambda t, y: NET(y) + t.sin(), "10000"),
    "relu": (lambda t, y: y.relu() - y.clamp(max=2), "00100"),
    "pulse": (lambda t, y: (t < 1) * y, "11000"),
    "threshold": (lambda t, y: (y < t) * y, "10111"),
    "bell": (lambda t, y: (-y * y).exp(), "00001"),
}


@pytest.mark.parametrize("name", TRAITS)
def test_traits_of_a_graph(name):
    f, expected = TRAITS[name]
    assert "".join(str(int(x)) for x in traits(Case(f).graph)[:5]) == expected


def gradients(case, *learnt):
    """Through the times of jumps, with y = 1 + t and mu = cos(t) in every row."""
    found, originals = case.find(), case.recorded.originals
    sizes = [x.numel() for x in originals]
    mask = torch.zeros(len(case.pool), dtype=torch.bool)
    for x, own in zip(originals, mask[: sum(sizes)].split(sizes), strict=True):
        own.fill_(x.requires_grad)
    samples_learnt = case.samples is not None and case.samples.requires_grad
    chosen = np.flatnonzero(moving(case.graph, found, mask, samples_learnt))
    t = torch.from_numpy(found.times[chosen])[:, None, None].expand(-1, case.batch, case.width)
    of_pool, of_samples = switch_gradients(
        case.graph, found, chosen, case.pool, case.knots, case.samples, 1 + t, t.cos()
    )
    loss = torch.cat([x.flatten() for x in originals]) @ of_pool[: sum(sizes)]
    if samples_learnt:
        loss = loss + (case.samples * of_samples).sum()
    return list(torch.autograd.grad(loss, learnt))


def rate(t):
    """Of the integral of mu y, in its upper limit."""
    return np.cos(t) * (1 + t)


P = 3.3
WRAPS = np.arange(1, 4)
MOVING = {
    "step": (lambda t, p: t > p, -rate(P)),
    "both sides": (lambda t, p: (t > p).double() * 5 + (t <= p).double() * 2, -3 * rate(P)),
    "twice": (lambda t, p: (t > p) & (t > p) & (t >= p) & (2 * t > 2 * p), -rate(P)),
    "sign": (lambda t, p: (t - p).sign(), -2 * rate(P)),
    "sign with a wide tie": (lambda t, p: (t + 1e3 - (p + 1e3)).sign(), -2 * rate(P)),
    "curved": (lambda t, p: t * t > p, -rate(P**0.5) / (2 * P**0.5)),
    "from zero": (lambda t, p: (t - p).relu() > 0, -rate(P)),
    "to zero": (lambda t, p: (p - t).clamp(min=0) > 0, rate(P)),
    "width": (lambda t, p: t % 4 < p, rate(P) + rate(4 + P)),
    "period": (
        lambda t, p: t % p < 0.05,
        (WRAPS * (rate(WRAPS * P + 0.05) - rate(WRAPS * P))).sum(),
    ),
    "period by floor": (
        lambda t, p: ((phase := t - p * (t / p).floor()) >= 0) & (phase < 0.05),
        (WRAPS * (rate(WRAPS * P + 0.05) - rate(WRAPS * P))).sum(),
    ),
    "saw": (lambda t, p: t % p, (WRAPS * P * rate(WRAPS * P)).sum()),
    "round": (lambda t, p: (t / p).round(), -((WRAPS - 0.5) * rate((WRAPS - 0.5) * P)).sum()),
    "detached": (lambda t, p: (t - p).detach() * (1 + p) > 0, 0),
    "detached time": (lambda t, p: t.detach() > p, -rate(P)),
}


@pytest.mark.parametrize("name", MOVING)
def test_the_time_of_a_jump_gets_its_gradient(name):
    signal, expected = MOVING[name]
    p = tensor(P, True)
    (gradient,) = gradients(Case(lambda t, y: signal(t, p) * y, batch=3), p)
    assert gradient.item() == pytest.approx(3 * expected, rel=1e-10, abs=1e-12)


def test_coincident_jumps_keep_their_own_gradients():
    p, q = tensor([P, P], True), tensor(P, True)
    sizes = tensor([2.0, 3.0])
    case = Case(lambda t, y: ((t > p) * sizes).sum(1, keepdim=True) * y + 7 * y * (t < q))
    of_p, of_q = gradients(case, p, q)
    assert [*of_p.tolist(), of_q.item()] == pytest.approx(rate(P) * np.array([-2, -3, 7]))


def test_each_row_has_the_gradient_of_its_own_dose_time():
    p = tensor([[1.0], [P], [P]], True)
    (gradient,) = gradients(Case(lambda t, y: (t > p) * y, batch=3, width=2), p)
    assert gradient.numpy() == pytest.approx(-2 * rate(p.detach().numpy()))


def test_a_threshold_on_the_input_moves_with_the_samples():
    samples, c = tensor([[[0.0], [2.0], [0.0]]], True), tensor(0.5, True)
    case = Case(lambda t, y, u: (u > c) * y, batch=2, samples=samples)
    of_samples, of_c = gradients(case, samples, c)
    on, off = 2 * rate(1.25) / 0.4, 2 * rate(8.75) / 0.4
    assert of_c.item() == pytest.approx(-on - off)
    assert of_samples.flatten().tolist() == pytest.approx([0.75 * on, (on + off) / 4, 0.75 * off])


def test_a_gate_by_a_network_moves_with_its_weights():
    net = network(torch.nn.Tanh)
    level = net(tensor([[P]])).item()
    case = Case(lambda t, y: (net(t) > level) * y)
    found = case.find()
    t = torch.from_numpy(found.times[found.jumps])[:, None].requires_grad_()
    (slopes,) = torch.autograd.grad(net(t).sum(), t)
    weights = torch.from_numpy(rate(t.detach().numpy())) / slopes.abs()
    expected = torch.autograd.grad((net(t) * weights).sum(), list(net.parameters()))
    torch.testing.assert_close(gradients(case, *net.parameters()), list(expected))


def test_only_jumps_that_read_learnt_numbers_move():
    p, k = tensor(P, True), tensor(2.0, True)
    case = Case(lambda t, y: k * (t > 1) + (t > p) * y + (t - k).relu())
    mask = torch.isin(case.pool, tensor([P, 2.0]))
    found = case.find()
    assert found.times.tolist() == [1, 2, P]
    assert moving(case.graph, found, mask, False).tolist() == [False, False, True]


def random_signal(random, depth):
    if depth == 0:
        a, b = random.uniform(-1, 1, 2).tolist()
        return lambda t: a * t + 3 * b
    f, g = random_signal(random, depth - 1), random_signal(random, depth - 1)
    forms = [
        lambda t: f(t) + g(t),
        lambda t: f(t) * g(t),
        lambda t: f(t) / (g(t) ** 2 + 0.1),
        lambda t: (3 * f(t)).sin() - g(t).cos(),
        lambda t: (-f(t).abs()).exp() - g(t).sigmoid(),
        lambda t: f(t).tanh() + g(t).erf(),
        lambda t: f(t) % 1.7 - g(t).floor(),
        lambda t: torch.where(f(t) > 0, g(t), f(t) + 1),
        lambda t: torch.nn.functional.elu(f(t)) - g(t).relu() ** 1.5,
        lambda t: (f(t).abs() + 0.01).log() + g(t).abs().sqrt(),
    ]
    return forms[random.integers(len(forms))]


@pytest.mark.parametrize("seed", range(20))
def test_a_random_condition_changes_only_where_a_jump_was_found(seed):
    signal = random_signal(np.random.default_rng(seed), 3)
    found = Case(lambda t, y: (signal(t) > 0.1) * y).find()
    t = torch.linspace(1e-9, 10 - 1e-9, 50_001, dtype=DOUBLE)
    changes = (signal(t) > 0.1).diff().numpy()
    assert np.diff(np.searchsorted(found.times[found.jumps], t.numpy()))[changes].all()


@pytest.mark.parametrize(
    "signal",
    [
        lambda t: (100 * t).sin() > 0.999999,
        lambda t: (100 * t).cos() ** 1000 > 0.5,
        lambda t: (30 * t).sin().exp().erf() > 0.9,
    ],
)
def test_the_machine_is_on_the_old_side_before_and_on_the_new_side_after(signal):
    found = Case(lambda t, y: signal(t) * y).find()
    times = torch.from_numpy(np.concatenate([found.before, found.after]))[:, None]
    y = fdefast.solve(
        lambda t, y: signal(0 * t + times) * y,
        tensor([0, 1]),
        torch.ones_like(times),
        alpha=1.0,
        h=0.25,
        method="euler",
        native=True,
    )
    assert torch.equal(y[:, -1] > 1, signal(times))
