"""The default method's explicit attempt, which large states get and, on a GPU, small ones too."""

import gc
import math
import weakref

import pytest
import torch
from problems import F64, learnt, mlp
from torch import nn
from torch.utils.checkpoint import checkpoint

import fdefast
from fdefast import last_path, solve
from fdefast._solver import adaptive, tuning
from fdefast._solver.adams import backward

F32 = torch.float32
ROWS = tuning.Adams().least_compiled
both_ways = pytest.mark.parametrize("native", [None, False])


@pytest.fixture
def explicit(monkeypatch):
    """Fails if collocation is asked for the values or the gradients."""

    def fail(*_):
        pytest.fail("it went on to collocation")

    monkeypatch.setattr(adaptive, "states_by_collocation", fail)
    monkeypatch.setattr(backward, "gradients_by_collocation", fail)


def by_collocation(work):
    default = tuning.TUNING
    never = default.adams._replace(least_called=math.inf, least_compiled=math.inf)
    tuning.TUNING = default._replace(adams=never)
    try:
        return work()
    finally:
        tuning.TUNING = default


def results(y, tensors):
    weights = torch.arange(y.numel(), device=y.device, dtype=y.dtype).cos().view(y.shape)
    loss = (y * weights + y.square()).sum()
    return [y.detach(), *torch.autograd.grad(loss, tensors, retain_graph=True)]


def assert_contract(actual, expected, rtol=1e-4):
    """The peak of each number is taken from the outputs, so this is a little stricter."""
    (y, *gradients), (exact, *wanted) = actual, expected
    assert ((y.to(exact) - exact).abs() <= rtol * exact.abs().amax(1, keepdim=True)).all()
    for index, (ours, theirs) in enumerate(zip(gradients, wanted, strict=True)):
        assert (ours.to(theirs) - theirs).abs().max() <= 10 * rtol * theirs.abs().max(), index


@both_ways
@pytest.mark.parametrize(("dtype", "rtol"), [(F32, 1e-4), (F64, 1e-7)])
@pytest.mark.parametrize("order", [0.3, 0.7, 1.0, 1.6])
def test_relaxations_meet_the_contract(explicit, device, native, dtype, rtol, order):
    t = torch.tensor([0, 1e-3, 0.3, 0.31, 1.2, 2], dtype=F64, device=device)
    starts = 1 + torch.rand(ROWS, 1), torch.rand(ROWS, 1) / 2, torch.randn(ROWS, 1)
    y0, k, dy0 = (learnt(x, device, dtype) for x in starts)
    a = learnt(order, device)
    y = solve(lambda t, y: -k * y, t, y0, a, dy0=dy0, rtol=rtol, native=native)
    z = -k.double() * t[1:] ** a
    exact = y0 * fdefast.mittag_leffler(z, a)
    exact = exact + (order > 1) * dy0 * t[1:] * fdefast.mittag_leffler(z, a, 2)
    exact = torch.cat([y0.double(), exact], 1)[..., None]
    assert y.dtype is dtype and last_path().compiled == (native is None)
    assert_contract(results(y, [y0, k, a, dy0]), results(exact, [y0, k, a, dy0]), rtol)


@both_ways
@pytest.mark.parametrize("activation", [nn.Tanh, nn.ReLU, nn.LeakyReLU])
def test_driven_networks_agree_with_collocation(request, device, native, activation):
    net = mlp(6, 16, 4, activation=activation).to(device)
    y0, u = learnt(torch.randn(ROWS // 4, 4), device), learnt(torch.randn(4), device)

    def work(**options):
        def f(t, y, u):
            return net(torch.cat([t, y, u], 1))

        y = solve(f, [0, 0.5, 1, 2], y0, 0.8, u=u, **options)
        return results(y, [y0, u, *net.parameters()])

    expected = by_collocation(lambda: work(rtol=1e-6))
    request.getfixturevalue("explicit")
    assert_contract(work(rtol=2e-4, native=native), expected, 2e-4)


@pytest.mark.parametrize(("order", "end"), [(0.3, 8.7), (0.8, 5.7), (0.8, 8.7)])
def test_two_solves_that_agree_by_chance_at_the_only_output_are_not_trusted(order, end):
    def f(t, y):
        return t.sin() - y

    y = solve(f, [0, end], torch.zeros(ROWS, 1), order)
    exact = by_collocation(lambda: solve(f, torch.linspace(0, end, 50), [0.0], order, dtype=F64))
    assert (y[:, -1] - exact[0, -1]).abs().max() < 1e-4 * exact.abs().max()


@both_ways
def test_a_relu_that_only_just_opens_does_not_set_the_steps(explicit, native):
    layer, y0 = nn.Linear(16, 16), torch.randn(2000, 16).relu()
    y = solve(lambda t, y: layer(y).relu() - y, [0, 3], y0, 0.73, native=native)
    assert last_path().evaluations < 2000
    with torch.no_grad():
        exact = solve(lambda t, y: layer(y).relu() - y, torch.linspace(0, 3, 9), y0, 0.73, 1 / 2048)
    size = exact.abs().amax(1).clamp(min=exact.abs().max().item() / 100)
    assert ((y[:, -1] - exact[:, -1]).abs() <= 1e-4 * size).all()


def test_a_smooth_problem_takes_few_evaluations(explicit):
    net = mlp(2, 16, 2).float()
    solve(lambda t, y: net(y), [0, 5], torch.randn(ROWS, 2), 0.7)
    assert last_path().evaluations < 150  # "pece" needs over 1,000 for this tolerance


class Diffusion(nn.Module):
    def __init__(self, nodes):
        super().__init__()
        self.i, self.j = torch.randint(nodes, (2, 3 * nodes))
        self.logits = nn.Parameter(torch.randn(3 * nodes, dtype=F64))
        self.activation = nn.Identity()

    def forward(self, t, y):
        spread = torch.zeros_like(y).index_add(0, self.i, self.w[:, None] * y[self.j])
        return self.activation(spread) - y + self.logits.mean() * self.x0


@both_ways
@pytest.mark.parametrize("activation", [nn.Identity, nn.ReLU])
def test_a_graph_block_may_be_given_new_attributes_before_the_backward_pass(
    request, native, activation
):
    f = Diffusion(ROWS // 8)
    f.activation, starts = activation(), [learnt(torch.randn(ROWS // 8, 8)) for _ in range(2)]

    def work(**options):
        solutions = []
        for x in starts:
            f.x0, f.w = 2 * x, f.logits.sigmoid() / 2  # derived from a tensor that f uses too
            solutions.append(solve(f, [0, 1, 2], f.x0, 0.7, **options))
        return results(torch.cat(solutions), [*starts, f.logits])

    expected = work(h=1 / 1024)
    request.getfixturevalue("explicit")
    assert_contract(work(rtol=1e-3, native=native), expected, 1e-3)


class Unwatched(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient


def test_code_that_cannot_be_watched_gets_the_attempt_unless_it_reads_time(explicit):
    net, y0 = mlp(2, 8, 2), learnt(torch.randn(200, 2))

    def work(f, **options):
        return results(solve(f, [0, 1, 2], y0, 0.7, **options), [y0, *net.parameters()])

    expected = work(lambda t, y: net(y), h=1 / 2048)
    assert_contract(work(lambda t, y: net(Unwatched.apply(y)), rtol=1e-4), expected)
    with pytest.raises(pytest.fail.Exception):
        work(lambda t, y: net(y) + Unwatched.apply(t))


@pytest.mark.parametrize("rows", [3, 200])
def test_a_relu_under_a_checkpoint_inside_f_keeps_its_slope(rows):
    net, y0 = mlp(2, 8, 2, activation=nn.ReLU), learnt(torch.randn(rows, 2))

    def work(f, **options):
        return results(solve(f, [0, 1], y0, 0.7, **options), list(net.parameters()))

    actual = work(lambda t, y: checkpoint(net, y, use_reentrant=False), rtol=1e-3, native=False)
    assert_contract(actual, work(lambda t, y: net(y), h=1 / 1024), 1e-3)


@both_ways
@pytest.mark.parametrize(
    ("f", "exact"),
    [
        (lambda t, y: -1e4 * y, lambda t: torch.special.erfcx(1e4 * t.sqrt())),
        (
            lambda t, y: 0 * y + ((t > 0.97) & (t < 1.03)),
            lambda t: 1 + ((t - 0.97).relu().sqrt() - (t - 1.03).relu().sqrt()) / math.gamma(1.5),
        ),
    ],
    ids=["stiff", "a pulse"],
)
def test_what_does_not_suit_it_goes_on_to_collocation(native, f, exact):
    t = torch.linspace(0, 4, 5, dtype=F64)
    y = solve(f, t, torch.ones(ROWS, 1, dtype=F64), 0.5, rtol=1e-5, native=native)
    assert_contract([y], [exact(t)[None, :, None]], 1e-5)


@both_ways
def test_a_gradient_that_is_stiff_where_the_values_are_not_comes_from_collocation(native):
    y0, k = learnt(torch.zeros(ROWS, 1)), learnt(30.0)
    shift = learnt(torch.zeros(1))
    rate = 10 * k  # not a leaf
    y = solve(lambda t, y: shift - rate * y, [0, 4], y0, 0.5, rtol=1e-5, native=native)
    assert last_path().steps < 30
    of_y0, of_shift = torch.autograd.grad(y[:, -1].sum(), [y0, shift])
    decay = torch.special.erfcx(torch.tensor(600.0, dtype=F64))
    assert (of_y0 / decay - 1).abs().max() < 1e-4
    assert of_shift.item() == pytest.approx(ROWS * (1 - decay.item()) / 300, rel=1e-4)


@both_ways
def test_second_derivatives(native):
    y0, k, a = learnt(1 + torch.rand(ROWS, 1)), learnt(0.7), learnt(0.6)

    def hessian(y):
        (of_k,) = torch.autograd.grad(y.square().sum(), k, create_graph=True)
        return [y.detach(), *torch.autograd.grad(of_k, [y0, k, a])]

    def exact(k, a):
        return y0 * fdefast.mittag_leffler(-k * 2**a, a)

    def slope(k, a):
        k = k.detach().requires_grad_()
        return torch.autograd.grad(exact(k, a).square().sum(), k)[0]

    y = solve(lambda t, y: -k * y, [0, 2], y0, a, rtol=1e-6, native=native)[:, -1]
    step = 1e-5
    differences = [slope(k + step, a) - slope(k - step, a), slope(k, a + step) - slope(k, a - step)]
    assert_contract(
        [x for index, x in enumerate(hessian(y)) if index != 1],
        [exact(k, a).detach(), *[x / (2 * step) for x in differences]],
        1e-6,
    )


@both_ways
@pytest.mark.parametrize(("rate", "rtol"), [(30, 1e-4), (6.5, 1e-2)])
def test_a_number_that_dips_to_its_rounding_grows_back(native, rate, rtol):
    t = torch.linspace(0, 2 * math.pi, 9)
    y = solve(
        lambda t, y: -rate * t.sin() * y, t, torch.ones(ROWS, 1), 1.0, rtol=rtol, native=native
    )
    assert_contract([y], [torch.exp(rate * (t.double().cos() - 1))[None, :, None]], rtol)


def test_a_number_in_tiny_units_is_resolved_and_one_that_is_only_rounding_is_not(explicit):
    def f(t, y):
        x = y[:, :1]
        return torch.cat([-x, 1e-15 * (9 * t).cos(), (x * 3) / 3 - x], 1)

    t, y0 = torch.linspace(0, 3, 31), torch.rand(ROWS, 3) * torch.tensor([1, 0, 0])
    y = solve(f, t, y0, 1.0)
    assert_contract([y[..., 1]], [1e-15 * (9 * t.double()).sin()[None] / 9])
    assert y[..., 2].abs().max() < 1e-6


def test_a_gradient_that_is_only_rounding_is_not_refined(explicit):
    net = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 3))
    solve(lambda t, y: net(y), [0, 1], torch.randn(100, 3), 0.8).square().sum().backward()
    assert net[0].bias.grad.abs().max() < 1e-4 * net[0].weight.grad.abs().max()


def test_a_steep_front_between_the_nodes_keeps_its_gradient():
    level = learnt(0.5)
    y0 = torch.zeros(300, 1, dtype=F64)
    y = solve(
        lambda t, y: 1 + 1e-6 * (1e4 * (y - level)).sigmoid(),
        [0, 1],
        y0,
        1.0,
        rtol=1e-5,
        native=False,
    )
    y[:, -1].mean().backward()
    assert level.grad.item() == pytest.approx(-1e-6, rel=1e-3)


@pytest.mark.parametrize("new", [2.0, learnt(1.0)], ids=["another value", "another tensor"])
def test_an_f_that_has_changed_is_refused(new):
    rates = {"k": learnt(1.0)}
    y = solve(lambda t, y: -rates["k"] * y, [0, 1], learnt(torch.ones(300, 1)), 0.7, native=False)
    rates["k"] = new
    with pytest.raises(fdefast.SolverError, match="changed"):
        y.sum().backward()


@both_ways
def test_it_works_under_checkpoint_and_with_a_batch_of_cotangents(explicit, native):
    k, y0 = learnt([0.5, 0.9]), torch.ones(ROWS, 2, dtype=F64)

    def last(k):
        return solve(lambda t, y: -k * y, [0, 1], y0, 1.0, rtol=1e-5, native=native)[0, -1]

    expected = torch.diag(-(-k).exp()).detach()
    jacobian = torch.autograd.functional.jacobian(last, k, vectorize=True)
    torch.testing.assert_close(jacobian, expected, rtol=1e-4, atol=0)
    checkpoint(last, k, use_reentrant=False).sum().backward()
    torch.testing.assert_close(k.grad, expected.diag(), rtol=1e-4, atol=0)


@both_ways
def test_nothing_outlives_the_result(explicit, native):
    x = learnt(torch.ones(ROWS, 1))
    y0 = 2 * x
    reference = weakref.ref(y0)
    gc.disable()
    try:
        y = solve(lambda t, y: -y, [0, 1], y0, 0.7, rtol=1e-4, native=native)
        y.sum().backward()
        del y, y0
        assert reference() is None
    finally:
        gc.enable()
