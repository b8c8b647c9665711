"""The whole-sequence history sum against dense matrices of closed-form weights."""

import mpmath
import pytest
import torch

from fdefast._kernels.causal_sum import Grid, Rule, causal_sum

TOLERANCE = {torch.float32: 3e-6, torch.float64: 1e-10}  # the dense weights cancel in float64


def make_grid(steps, even, device):
    if even:
        return Grid(0.125, 0.125 * steps), 0.125 * torch.arange(steps + 1.0).double()
    t = (0.02 + torch.rand(steps + 1).double()).cumsum(0)
    return Grid(t.diff().min().item(), (t[-1] - t[0]).item(), t.to(device)), t


def dense_weights(t, a, rule):
    """(sums, samples), by integrating the kernel in closed form."""
    lag = t[:, None] - t
    if rule == Rule.GRUNWALD:
        k = torch.arange(len(t))[:, None] - 1 - torch.arange(len(t) - 1)
        n = torch.arange(1.0, len(t)).double()
        w = torch.cat([torch.ones(1), ((n - 1 + a) / n).cumprod(0)]) * (t[1] - t[0]) ** a
        return w[k.clamp(min=0)] * (k >= 0)

    def ramp(power):
        return torch.where(lag > 0, lag, 1) ** power * (lag > 0) / torch.lgamma(power + 1).exp()

    if rule == Rule.SLOPES:
        return -ramp(a).diff(dim=1) / t.diff() @ torch.eye(len(t)).double().diff(dim=0)
    if rule == Rule.RECTANGLE:
        return -ramp(a).diff(dim=1)
    mean = -ramp(a + 1).diff(dim=1) / t.diff()
    return -torch.cat([ramp(a)[:, :1], mean], 1).diff(dim=1).tril(-1)


def assert_near(result, expected, tolerance):
    assert result.shape == expected.shape
    assert (result.cpu() - expected).abs().max() <= tolerance * expected.abs().max()


CASES = [(rule, True) for rule in Rule] + [(r, False) for r in Rule if r != Rule.GRUNWALD]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("rule", "even"), CASES)
@pytest.mark.parametrize(
    "shape",
    [
        (1, 1, 1),
        (37, 7, 1),
        (3, 64, 1),
        (2, 65, 3),
        (1, 129, 35),
        (11, 151, 1),
        (1, 400, 2),
        (14, 131, 41),
        (301, 70, 1),
        (1031, 5, 1),
        (350, 1, 3),
        (1, 64, 1029),
        (29, 49, 37),
    ],
)
def test_sums_and_gradients_equal_the_dense_product(device, dtype, rule, even, shape):
    grid, t = make_grid(shape[1], even, device)
    shape = (shape[0], shape[1] + (rule == Rule.SLOPES), shape[2])
    orders = [0.05, 0.7, 1.0] if rule == Rule.GRUNWALD else [0.05, 1.0, 1.3]
    alpha = torch.tensor(orders, dtype=torch.float64, requires_grad=True)
    x = torch.randn(3 if shape[0] % 2 else 1, *shape, dtype=torch.float64, requires_grad=True)
    expected = torch.stack([dense_weights(t, a, rule) for a in alpha])[:, None] @ x
    result = causal_sum(x.to(device, dtype), alpha.to(device), grid, rule, 2)
    gradient = torch.rand_like(expected)
    gradients = torch.autograd.grad(result, (x, alpha), gradient.to(result))
    of_x, of_alpha = torch.autograd.grad(expected, (x, alpha), gradient)
    assert result.dtype == dtype
    assert_near(result, expected, TOLERANCE[dtype])
    assert_near(gradients[0], of_x, TOLERANCE[dtype])
    assert_near(gradients[1], of_alpha, 30 * TOLERANCE[dtype])


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-6), (torch.float64, 1e-11)])
@pytest.mark.parametrize("a", [0.01, 0.5, 0.99])
def test_each_weight_is_right_up_to_a_lag_of_a_million(device, dtype, tolerance, a):
    steps = 1_000_003
    impulse = torch.zeros(1, steps, dtype=dtype, device=device)
    impulse[0, 0] = 1
    alpha = torch.tensor([a], dtype=torch.float64, device=device)
    weights = causal_sum(impulse, alpha, Grid(1.0, steps), Rule.RECTANGLE, 1)[0]
    with mpmath.workdps(40):
        for n in [1, 2, 3, 64, 65, 66, 2049, 77_777, steps]:
            exact = (mpmath.mpf(n) ** a - mpmath.mpf(n - 1) ** a) / mpmath.gamma(mpmath.mpf(a) + 1)
            assert abs(weights[n].item() / exact - 1) < tolerance


@pytest.fixture
def three_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)


@pytest.mark.usefixtures("three_threads")
@pytest.mark.parametrize(("even", "steps"), [(True, 200_001), (False, 7_001)])
@pytest.mark.parametrize("inner", [1, 3])
def test_a_series_cut_into_segments_keeps_its_history_and_its_adjoint(device, even, steps, inner):
    grid, t = make_grid(steps, even, device)
    alpha = torch.tensor([0.6], dtype=torch.float64, device=device)
    x = torch.ones(1, steps, inner, dtype=torch.float64, device=device, requires_grad=True)
    result = causal_sum(x, alpha, grid, Rule.TRAPEZOID, 1)
    newest = t.diff() ** 0.6 / float(mpmath.gamma(2.6))
    exact = (t[1:] - t[0]) ** 0.6 / float(mpmath.gamma(1.6)) - newest
    assert_near(result[0, 1:], exact[:, None].expand(-1, inner), 1e-12)

    gradient, probe = torch.rand_like(result), torch.rand_like(x)
    (pulled,) = torch.autograd.grad(result, x, gradient)
    pushed = causal_sum(probe, alpha, grid, Rule.TRAPEZOID, 1)
    assert_near((pulled * probe).sum(), (pushed * gradient).sum().cpu(), 1e-12)
    assert torch.equal(pushed, causal_sum(probe, alpha, grid, Rule.TRAPEZOID, 1))


@pytest.mark.parametrize(("rule", "even"), CASES)
@pytest.mark.parametrize("at", [1, 37, 64, 170])
@pytest.mark.parametrize("series", [2, 800])
def test_not_even_a_nan_reaches_the_past_or_another_series(device, rule, even, at, series):
    grid, _ = make_grid(200, even, device)
    alpha = torch.tensor([0.4], dtype=torch.float64, device=device)
    x = torch.randn(1, series, 200 + (rule == Rule.SLOPES), device=device)
    clean = causal_sum(x, alpha, grid, rule, 2)
    x[0, 0, at + (rule == Rule.SLOPES)] = torch.nan
    spoilt = causal_sum(x, alpha, grid, rule, 2)
    assert torch.equal(spoilt[0, 0, : at + 1], clean[0, 0, : at + 1])
    assert torch.equal(spoilt[0, 1], clean[0, 1])
    assert spoilt[0, 0, at + 1 :].isnan().all()


@pytest.mark.parametrize("even", [True, False])
@pytest.mark.parametrize("adjoint", [False, True])
@pytest.mark.parametrize("rule", [Rule.TRAPEZOID, Rule.SLOPES])
def test_the_op_passes_opcheck(device, even, adjoint, rule):
    grid, _ = make_grid(70, even, device)
    x = torch.randn(1, 3, 70 + (adjoint or rule == Rule.SLOPES), device=device).transpose(1, 2)
    alpha = torch.tensor([0.3, 0.9], dtype=torch.float64, device=device)
    arguments = (x, alpha, grid.times, grid.h, grid.span, 1, int(rule), adjoint, False)
    torch.library.opcheck(torch.ops.fdefast.causal_sum.default, arguments)


def test_second_derivatives_are_right_or_raise(device):
    x = torch.randn(1, 5, dtype=torch.float64, device=device, requires_grad=True)
    alpha = torch.tensor([0.3, 0.9], dtype=torch.float64, device=device)

    def squares(x, alpha):
        return causal_sum(x, alpha, Grid(0.5, 2.5), Rule.TRAPEZOID, 1).square().sum()

    assert torch.autograd.gradgradcheck(lambda x: squares(x, alpha), x)
    alpha.requires_grad_()
    assert torch.autograd.gradcheck(
        lambda x, alpha: torch.autograd.grad(squares(x, alpha), x, create_graph=True), (x, alpha)
    )
    (slope,) = torch.autograd.grad(squares(x, alpha), alpha, create_graph=True)
    with pytest.raises(NotImplementedError, match="second derivative"):
        slope.sum().backward()
