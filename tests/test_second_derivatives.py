"""Gradients of solve, differentiated again."""

import gc
import random
import weakref

import mpmath
import pytest
import torch
import torch.nn.functional as F
from problems import F64, assert_all_close, learnt, mlp
from random_functions import STEPS, Parts, random_function
from test_graphs import COMPILED as ON_GRAPHS
from test_graphs import graph
from torch.autograd import functional, grad
from torch.utils.checkpoint import checkpoint

import fdefast
from fdefast import solve
from fdefast._solver import tuning

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")
T = torch.linspace(0, 0.6, 4, dtype=F64)
OPTIONS = {
    "adaptive": {"rtol": 1e-4},
    "local": {"method": "local", "rtol": 1e-4},
    **{name: {"method": name, "h": 0.15} for name in ("trapezoid", "l1", "pece", "euler")},
}
paths = pytest.mark.parametrize("native", [True, False], ids=["compiled", "called"])
methods = pytest.mark.parametrize("method", OPTIONS)
families = pytest.mark.parametrize("method", ["adaptive", "l1", "pece"])


def direction_for(values):
    generator = torch.Generator().manual_seed(1)
    return [torch.randn(x.shape, generator=generator, dtype=x.dtype).to(x.device) for x in values]


def product(loss, values):
    """Of the Hessian and a direction."""
    leaves = [x.detach().requires_grad_() for x in values]
    gradients = grad(loss(*leaves), leaves, create_graph=True)
    total = sum((x * v).sum() for x, v in zip(gradients, direction_for(values), strict=True))
    return grad(total, leaves, materialize_grads=True)


def by_differences(loss, values, step=1e-5):
    """The same from the gradients on either side."""
    sides, pairs = [], list(zip(values, direction_for(values), strict=True))
    for size in (step, -step):
        leaves = [(x.detach() + size * v).requires_grad_() for x, v in pairs]
        sides.append(grad(loss(*leaves), leaves))
    return [(above - below) / (2 * step) for above, below in zip(*sides, strict=True)]


def check(loss, values, method, native, tolerance=1e-7, **more):
    """`loss` takes solve's options first. The differences are of compiled solves."""
    options = exact = OPTIONS[method] | more
    if "rtol" in options:
        exact, tolerance = options | {"rtol": 1e-11}, max(tolerance, 1e-3)
    ours = product(lambda *x: loss(options | {"native": native}, *x), values)
    assert_all_close(ours, by_differences(lambda *x: loss(exact, *x), values), tolerance)


def doubles(*values):
    return [torch.tensor(x, dtype=F64) for x in values]


def driven(options, y0, W, u, k, alpha, dy0=None):
    V = W * k.sum()  # f uses W, k and a tensor that is made of them

    def f(t, y, u):
        return torch.tanh(y @ W + u * t) - k * y**3 + 0.2 * (y @ V).sin()

    return solve(f, T, y0, alpha, u=u, dy0=dy0, **options).sin().sum()


def driven_values(device):
    shapes = [(3, 2), (2, 2), (4, 1), (3, 1)]
    return [torch.rand(shape, dtype=F64).to(device) for shape in shapes]


@paths
@methods
def test_products_match_differences_of_gradients(device, method, native):
    check(driven, [*driven_values(device), learnt(0.7, device)], method, native)


@pytest.mark.parametrize(
    ("method", "native"),
    [
        ("adaptive", True),
        ("trapezoid", True),
        ("trapezoid", False),
        ("pece", True),
        ("pece", False),
    ],
)
def test_an_order_for_each_component_and_an_initial_slope(device, method, native):
    values = [*driven_values(device), learnt([0.6, 1.4], device), learnt([0.3, -0.5], device)]
    check(driven, values, method, native)


@pytest.mark.parametrize(("method", "native"), [("adaptive", True), ("l1", True), ("l1", False)])
def test_a_variable_order(method, native):
    def loss(options, p, *values):
        return driven(options, *values, lambda t: torch.sigmoid(p[0] + p[1] * t))

    check(loss, [learnt([0.6, 1.0]), *driven_values("cpu")], method, native)


@paths
@pytest.mark.parametrize("method", ["pece", "euler"])
def test_direct_sums(monkeypatch, method, native):
    monkeypatch.setattr(tuning, "LARGE_STATE", 1)
    check(driven, [*driven_values("cpu"), learnt(0.7)], method, native)


@pytest.mark.parametrize("alpha", [0.3, 1.0, 1.6])
def test_the_hessian_of_a_relaxation_is_that_of_mittag_leffler(alpha):
    def exact(rate, order):
        z = -rate * mpmath.mpf(1.5) ** order
        return sum(z**k * mpmath.rgamma(order * k + 1) for k in range(200))

    def end(x):
        return solve(lambda t, y: -x[0] * y, [0, 1.5], x.new_ones(1), x[1], dy0=0)[0, -1, 0]

    with mpmath.workdps(30):
        orders = [[(2, 0), (1, 1)], [(1, 1), (0, 2)]]
        expected = [[float(mpmath.diff(exact, (0.8, alpha), n)) for n in row] for row in orders]
    assert_all_close([functional.hessian(end, learnt([0.8, alpha]))], doubles(expected), 1e-7)


@families
def test_gradgradcheck_which_includes_the_cotangent(method):
    def states(y0, k, alpha):
        options = OPTIONS[method] | ({"rtol": 1e-10} if method == "adaptive" else {})
        return solve(lambda t, y: -k * y * y.flip(1), T[:3], y0, alpha, **options)

    values = learnt([[0.5, 1.0]]), learnt(0.8), learnt(0.7)
    assert torch.autograd.gradgradcheck(states, values, eps=1e-4, nondet_tol=1e-8)


def small_loss(options, x):
    return solve(lambda t, y: -x[1] * y**3, T[:2], x[:1], x[2], **options).sin().sum()


@paths
@methods
def test_the_gradient_is_the_same_with_create_graph(method, native):
    x, options = learnt([0.5, 0.8, 0.7]), OPTIONS[method] | {"native": native}
    plain, kept = (grad(small_loss(options, x), x, create_graph=flag) for flag in (False, True))
    assert_all_close(kept, plain, 1e-14)


@paths
@pytest.mark.parametrize("method", ["l1", "pece"])
def test_every_way_to_ask(method, native):
    def loss(x):
        return small_loss(OPTIONS[method] | {"native": native}, x)

    x, v = learnt([0.5, 0.8, 0.7]), torch.tensor([0.3, -1, 0.5], dtype=F64)
    hessian = functional.hessian(loss, x)
    (gradient,) = grad(loss(x), x, create_graph=True)
    mapped = torch.vmap(lambda e: grad(gradient, x, e, retain_graph=True)[0])
    both = functional.jacobian(
        lambda x: loss(x) * x.new_tensor([1, 2]), x, create_graph=True, vectorize=True
    )
    hessians = [
        hessian.T,
        functional.hessian(loss, x, vectorize=True),
        mapped(torch.eye(3).double()),
    ]
    assert_all_close(hessians, [hessian] * 3, 1e-8)
    (again,) = grad(checkpoint(loss, x, use_reentrant=False), x, create_graph=True)
    products = [functional.hvp(loss, x, v)[1], *grad(both[1] @ v / 2, x), *grad(again @ v, x)]
    assert_all_close(products, [hessian @ v] * 3, 1e-8)
    assert_all_close([functional.jvp(loss, x, v)[1]], [gradient @ v], 1e-8)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("method", ["trapezoid", "pece"])
def test_compiled_random_functions_equal_called_ones(method, seed):
    p = Parts(5, "cpu")
    f, y0, alpha = (
        random_function(random.Random(seed), p, STEPS),
        learnt(torch.randn(5, 3)),
        learnt(0.7),
    )

    def penalised(native):
        leaves = [y0, alpha, *p.tensors]
        y = solve(f, T[:2], y0, alpha, 0.05, method=method, native=native)
        gradients = grad(y.sin().sum(), leaves, create_graph=True, materialize_grads=True)
        return grad(sum(x.sin().sum() for x in gradients), leaves, materialize_grads=True)

    assert_all_close(penalised(True), penalised(False), 1e-8)


@pytest.mark.parametrize("name", ["csr", "learnt coo", "edge features", "attention"])
def test_a_compiled_graph_equals_a_called_one(name):
    p, alpha = graph(), learnt(0.7)

    def penalised(native):
        leaves = [alpha, *p.learnt]
        y = solve(lambda t, y: ON_GRAPHS[name](p, t, y), T, p.y0, alpha, 0.2, native=native)
        gradients = grad(y.sin().sum(), leaves, create_graph=True, materialize_grads=True)
        return grad(sum(x.sin().sum() for x in gradients), leaves, materialize_grads=True)

    assert_all_close(penalised(True), penalised(False), 1e-8)


def test_tiles_with_their_own_steps_and_rows_with_their_own_times():
    times = torch.rand(37, 3, dtype=F64).cumsum(1).mul(torch.tensor([0, 1, 1]))

    def loss(options, y0, k, u):
        return solve(lambda t, y, u: u - k * y.sqrt(), times, y0, 0.8, u=u, **options).sin().sum()

    values = [1 + torch.rand(shape, dtype=F64) for shape in ((37, 1), (37, 1), (37, 3))]
    check(loss, values, "adaptive", True)


@pytest.mark.parametrize("method", ["adaptive", "l1"])
def test_stiff_problems(method):
    def loss(options, y0, k, alpha):
        def f(t, y):
            return 1e4 * k * F.pad(y, (1, 1)).diff(2) - y**3 + 1e3 * t.cos()

        return solve(f, T, y0, alpha, **options).sin().sum()

    check(loss, [torch.rand(1, 8, dtype=F64), *doubles(0.5, 0.7)], method, True, 1e-6)


def test_steps_are_refined_where_only_the_second_derivative_needs_it():
    """At rest, the states and the gradient are zero on any steps."""
    t = torch.linspace(0, 2, 11, dtype=F64)

    def loss(y0):
        return solve(lambda t, y: -100 * y, t, y0, 0.5).square().sum()

    exact = 2 * torch.special.erfcx(100 * t.sqrt()).square().sum()
    assert_all_close([functional.hessian(loss, learnt([0.0]))[0, 0]], [exact], 1e-8)


@pytest.mark.parametrize("dtype", [torch.float32, F64])
def test_products_that_cancel_to_rounding_pass_the_check(dtype):
    y0, p = learnt([0.9, 0.1], dtype=dtype), learnt([0.3, 1.7], dtype=dtype)

    def f(t, y):
        infections = p[0] * (p[1] * y[:, :1] * y[:, 1:]).sin() * 3
        return torch.cat([-infections, infections], 1)

    (conserved,) = grad(solve(f, T, y0, 0.7).sum(), p, create_graph=True)
    assert grad(conserved.sum(), p)[0].abs().max() < 100 * torch.finfo(dtype).eps

    y = solve(lambda t, y: -(p[0] * y) * (p[1] * y), T, y0.detach(), 0.7)
    (gradient,) = grad(y.square().sum(), p, create_graph=True)
    (found,) = grad(gradient, p, p.detach() * p.new_tensor([1, -1]))  # which changes no state
    assert_all_close([found], [gradient.detach() * p.new_tensor([-1, 1])], 1e-5)


KINKS = {
    "relu": lambda t, y, c: -0.5 * y - 3 * F.relu(y - c),
    "in place": lambda t, y, c: -y - (y - c).relu_(),
    "in time": lambda t, y, c: (t - c / 2).abs() - y,
    "clamp": lambda t, y, c: -2 * c * y.clamp(max=0.6),
    "one bound": lambda t, y, c: -2 * F.hardtanh(y - c, 0, torch.inf) - 0.5,
    "maximum": lambda t, y, c: -2 * torch.maximum(y, c),
    "selu": lambda t, y, c: -y - F.selu(y - c),
    "celu": lambda t, y, c: -y - F.celu(y - c, 0.5),
}


@pytest.mark.parametrize(
    ("name", "native"), [*((x, True) for x in KINKS), ("in place", False), ("in time", False)]
)
def test_the_default_method_has_the_motion_of_kinks(name, native):
    def loss(options, y0, c):
        return solve(lambda t, y: KINKS[name](t, y, c), [0, 1], y0, 0.7, **options).sin().sum()

    values = doubles([1.0], 0.55)
    ours = product(
        lambda *x: loss({"rtol": 1e-4 if native else 1e-3, "native": native}, *x), values
    )
    exact = by_differences(lambda *x: loss({"rtol": 1e-10}, *x), values, 1e-3)
    scale = max(x.abs().max() for x in exact)
    assert_all_close(
        [x / scale for x in ours], [x / scale for x in exact], 0.01 if native else 0.05
    )


def penalty(y, leaves):
    (slope,) = grad(y.square().sum(), leaves[0], create_graph=True)
    return grad(slope.square().sum(), leaves)


@families
def test_each_closure_in_a_loop_keeps_its_tensor(method):
    y0, rates = learnt([1.0]), [learnt(0.5), learnt(0.7)]
    options = OPTIONS[method] | {"native": False}

    def fixed(k):
        return lambda t, y: -k * y.relu() * y

    late = [solve(lambda t, y: -k * y.relu() * y, T[:2], y0, 1.0, **options) for k in rates]  # noqa: B023
    early = [solve(fixed(k), T[:2], y0, 1.0, **options) for k in rates]
    assert_all_close(*(penalty(torch.cat(x), [y0, *rates]) for x in (late, early)))


def test_a_random_f_keeps_its_draws():
    def loss(y0, alpha):
        torch.manual_seed(0)
        return solve(lambda t, y: -F.dropout(y**3), T, y0, alpha, 0.1).sin().sum()

    values = [torch.rand(2, 3, dtype=F64), learnt(0.7)]
    assert_all_close(product(loss, values), by_differences(loss, values), 1e-7)


@families
def test_a_compiled_solve_keeps_the_weights_that_it_had(method):
    y0, k = learnt([1.0]), learnt(0.5)
    before, after = (solve(lambda t, y: -k * y**3, T, y0, 0.7, **OPTIONS[method]) for _ in "12")
    expected = penalty(before, [y0, k])
    with torch.no_grad():
        k += 1
    assert_all_close(penalty(after, [y0, k]), expected)


@paths
def test_an_order_that_has_changed_raises(native):
    y0, alpha = learnt([1.0]), learnt(0.5)
    y = solve(lambda t, y: -(y**3), T, y0, alpha, 0.1, native=native)
    with torch.no_grad():
        alpha += 0.1
    with pytest.raises(RuntimeError, match="changed in place"):
        penalty(y, [y0])


def test_a_called_f_with_kinks_that_has_changed_raises():
    y0, settings = learnt([1.0]), {"rate": 0.5}
    y = solve(lambda t, y: -settings["rate"] * y.relu(), T[:2], y0, 1.0, native=False, rtol=1e-3)
    settings["rate"] = 2.0
    with pytest.raises(fdefast.SolverError, match="changed since the solve"):
        penalty(y, [y0])


class Once(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return -x

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, gradient):
        return -gradient


@pytest.mark.parametrize(
    ("f", "native", "message"),
    [
        (lambda t, y, p: (t > p).double() - y, True, "that time moves"),
        (lambda t, y, p: -y - (y > p) * (y - p), True, "a comparison"),
        (lambda t, y, p: -y - torch.where(y > p, (y - p) ** 2, 0), False, "a switch in gt"),
        (lambda t, y, p: -p * y.amax(1, keepdim=True), False, "amax"),
        (lambda t, y, p: p * Once.apply(y), False, "once_differentiable"),
    ],
)
def test_terms_that_would_be_missing_raise(f, native, message):
    y0, p = learnt([1.0]), learnt(0.58)
    y = solve(lambda t, y: f(t, y, p), T, y0, 1.0, native=native, rtol=1e-3)
    with pytest.raises(NotImplementedError, match=message):
        penalty(y, [y0, p])


@families
def test_a_third_derivative_raises(method):
    x = learnt([0.5, 0.8, 0.7])
    (first,) = grad(small_loss(OPTIONS[method], x), x, create_graph=True)
    (second,) = grad(first.sum(), x, create_graph=True)
    with pytest.raises(NotImplementedError, match="third derivative"):
        grad(second.sum(), x)


@paths
@families
def test_nothing_outlives_a_penalty(method, native):
    gc.disable()
    try:
        net, y0 = mlp(1, 3, 1), learnt([1.0])
        y = solve(lambda t, y: net(y), T[:2], y0, 1.0, native=native, **OPTIONS[method])
        reference = weakref.ref(y0)
        penalty(y, [y0, *net.parameters()])
        del y, y0
        assert reference() is None
    finally:
        gc.enable()
