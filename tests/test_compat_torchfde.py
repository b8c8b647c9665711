"""torchfde's interface, against the textbook's recurrences, closed forms and torchfde itself."""

import copy
import inspect
import math
import runpy
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from problems import F64, assert_all_close, learnt, mlp, relaxation, with_gradients
from torch import nn
from torch.utils.checkpoint import checkpoint

import fdefast
from fdefast.compat import fdeint, fdeint_adjoint

METHODS = ["predictor", "corrector", "l1", "gl", "trap", "glmulti"]
HISTORY = {"return_history": True}
both = pytest.mark.parametrize("solver", [fdeint, fdeint_adjoint])


@pytest.fixture
def peer():
    return pytest.importorskip("torchfde")


def decay(t, y):
    return -y


def called(f):
    """Reading a value keeps f out of the compiled loop."""
    return lambda t, y: f(t, y) if t >= 0 else None


def gamma(x):
    return torch.lgamma(x).exp()


def adams_step(f, beta, h, y, values, window, corrections):
    """Diethelm, Ford and Freed (2002)."""
    n = len(y) - 1
    rectangle = sum(((n + 1 - j) ** beta - (n - j) ** beta) * values[j] for j in window)
    guess = y[0] + h**beta / gamma(beta + 1) * rectangle

    def a(j):
        if j == 0:
            return n ** (beta + 1) - (n - beta) * (n + 1) ** beta
        return (n - j + 2) ** (beta + 1) + (n - j) ** (beta + 1) - 2 * (n - j + 1) ** (beta + 1)

    for _ in range(corrections):
        trapezoid = sum(a(j) * values[j] for j in window) + f((n + 1) * h, guess)
        guess = y[0] + h**beta / gamma(beta + 2) * trapezoid
    return guess


def weight_of_state(method, beta, h, coefficients, n, j):
    """The weight of y_j in the derivative at point n."""
    if method in ("gl", "glmulti"):
        binomial = math.prod([(beta - i) / (i + 1) for i in range(n - j)])
        return (coefficients * h**-beta * (-1) ** (n - j) * binomial).sum()
    lag, p = n - j, 1 - beta
    if j > 0:
        weight = (lag + 1) ** p - 2 * lag**p + (lag - 1) ** p if lag else 1
    else:
        weight = (n - 1) ** p - (n**p if method == "l1" else (n - 1 + beta) * n**-beta)
    return weight / (h**beta * gamma(2 - beta))


def by_recurrence(f, y0, beta, end, count, method, memory=-1, corrector_step=1, **options):
    h, y, values = end / count, [y0], []
    coefficients = options.get("multi_coefficient", 1)
    for n in range(count):
        values.append(f(n * h, y[n]))
        window = range(0 if memory < 0 else max(0, n + 1 - memory), n + 1)
        if method in ("predictor", "corrector"):
            corrections = corrector_step * (method == "corrector")
            y.append(adams_step(f, beta, h, y, values, window, corrections))
        else:
            w = [weight_of_state(method, beta, h, coefficients, n + 1, j) for j in [*window, n + 1]]
            y.append((values[n] - sum(w[i] * y[j] for i, j in enumerate(window))) / w[-1])
    return torch.stack(y)


@pytest.mark.parametrize("memory", [-1, 1, 4])
@pytest.mark.parametrize(
    ("method", "options"),
    [*((name, {}) for name in METHODS), *(("corrector", {"corrector_step": n}) for n in (0, 3))],
)
def test_states_and_gradients_are_those_of_the_recurrence(device, method, options, memory):
    net, y0 = mlp(3, 5, 3).to(device), learnt(torch.randn(4, 3), device)
    beta = learnt([0.3, 0.9] if method == "glmulti" else 0.6, device)
    tensors, options = [y0, beta, *net.parameters()], options | {"memory": memory}
    if method == "glmulti":
        tensors.append(options.setdefault("multi_coefficient", learnt([0.4, 1.5], device)))

    def f(t, y):
        return net(y) * (1 + t)

    states = by_recurrence(f, y0, beta, 1.375, 11, method, **options)
    last = with_gradients(by_recurrence(f, y0, beta, 1.375, 11, method, **options)[-1], tensors)
    for expected, extra in ((with_gradients(states, tensors), HISTORY), (last, {})):
        for solver in (fdeint, fdeint_adjoint):
            for func in (f, called(f)):
                y = solver(func, y0, beta, 1.375, 0.125, method, options | extra)
                assert fdefast.last_path().compiled == (func is f)
                assert_all_close(with_gradients(y, tensors), expected)


@both
@pytest.mark.parametrize("coefficients", [[-1, 0.3], [-1, 0.8], [-0.2, 1]])
@pytest.mark.parametrize("memory", [-1, 20])
def test_terms_of_opposite_sign_lose_no_digits(solver, coefficients, memory):
    y0, beta, coefficients = learnt([1.0, 2]), learnt([0.8, 0.9]), learnt(coefficients)
    options, tensors = (
        {"multi_coefficient": coefficients, "memory": memory},
        [y0, beta, coefficients],
    )

    def f(t, y):
        return t - y

    expected = by_recurrence(f, y0, beta, 1.5, 24, "glmulti", **options)
    states = solver(f, y0, beta, 1.5, 0.0625, "glmulti", options | HISTORY)
    assert_all_close(with_gradients(states, tensors), with_gradients(expected, tensors))


@pytest.mark.parametrize("method", ["predictor", "corrector"])
@pytest.mark.parametrize("count", [10, 200])
def test_a_growing_solution_costs_no_further_calls(method, count):
    norm = nn.BatchNorm1d(2)
    fdeint(lambda t, y: 3 * norm(y).relu() - y, torch.randn(9, 2), 0.7, count, 1, method)
    assert norm.num_batches_tracked == count * (2 if method == "corrector" else 1)


@pytest.mark.parametrize("method", ["predictor", "corrector"])
def test_a_long_solve_has_the_same_weights_as_a_short_one(method):
    y0, beta = learnt([1.0, 2]), learnt(0.6)
    short, long = (fdeint(decay, y0, beta, t, 2**-5, method, HISTORY)[:33] for t in (1, 9))
    assert_all_close(with_gradients(long, [y0, beta]), with_gradients(short, [y0, beta]))


@pytest.mark.parametrize("method", METHODS)
def test_the_last_time_gets_its_gradient(method):
    def last(t):
        return fdeint(lambda t, y: t.sin() - y, torch.ones(2, dtype=F64), 0.7, t, 0.3, method)

    assert torch.autograd.gradcheck(last, learnt(2.0))


@pytest.mark.parametrize("method", ["corrector", "l1"])
@pytest.mark.parametrize("form", [lambda f: f, called], ids=["compiled", "called"])
def test_second_derivatives_are_exact(method, form):
    def last(y0, k, beta):
        return fdeint(form(lambda t, y: t - k * y.sin()), y0, beta, 1, 0.25, method)

    assert torch.autograd.gradgradcheck(last, [learnt([1.0, 2]), learnt(0.8), learnt(0.7)])


@pytest.mark.parametrize("method", ["predictor", "corrector", "l1"])
def test_caputos_methods_converge_to_mittag_leffler(method):
    y = fdeint(decay, torch.ones((), dtype=F64), 0.6, 2, 2**-10, method)
    assert y.item() == pytest.approx(relaxation(0.6, 1, 2), abs=2e-4)


@pytest.mark.parametrize("method", ["gl", "trap"])
def test_riemann_liouvilles_methods_converge_to_a_power(method):
    def f(t, y):
        return t**2 - y + 2 * t**1.4 / math.gamma(2.4)

    y = fdeint(f, torch.zeros((), dtype=F64), 0.6, 1, 2**-11, method)
    assert y.item() == pytest.approx(1, abs=2e-3)


@pytest.mark.parametrize("method", ["predictor", "l1", "gl", "trap", "glmulti"])
def test_order_one_is_eulers_method(method):
    y = fdeint(decay, torch.ones(1, dtype=F64), 1, 1, 0.125, method)
    assert y.item() == pytest.approx(0.875**8, rel=1e-13)


def test_an_order_above_one_starts_at_rest():
    with pytest.warns(UserWarning, match="above 1"):
        y = fdeint(decay, torch.ones(1, dtype=F64), 2, 1, 2**-7, "corrector")
    assert y.item() == pytest.approx(math.cos(1), abs=1e-4)


@both
@pytest.mark.parametrize("shape", [(), (3,), (1, 3), (2, 3), (2, 3, 1, 4)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_func_gets_one_time_and_the_states_own_shape(solver, shape, dtype):
    def f(t, y):
        assert (t.shape, t.dtype, y.shape, y.dtype) == ((), torch.float32, shape, dtype)
        return -y

    y0, factors = learnt(torch.randn(shape), dtype=dtype), torch.tensor([1, 0.5, 0.25])
    last, states = (solver(f, y0, 1, 1, 0.5, "predictor", x) for x in (None, HISTORY))
    torch.testing.assert_close(states, torch.stack([y0 * factor.item() for factor in factors]))
    assert torch.equal(last, states[-1])
    assert last.is_contiguous() and states.is_contiguous()
    last.mul_(2).sum().backward()
    torch.testing.assert_close(y0.grad, torch.full_like(y0, 0.5))


@both
@pytest.mark.parametrize("shapes", [[(), ()], [(3,), (2, 5), ()], [(4, 2), (4, 3, 1)], [(2, 2)]])
def test_a_tuple_is_solved_as_one_state(solver, shapes):
    y0, sizes = tuple(learnt(torch.randn(x)) for x in shapes), [math.prod(x) for x in shapes]

    def f(t, y):
        assert [x.shape for x in y] == shapes
        return tuple(t * y[-1].mean() - x.sin() for x in y)

    def flat(members, axis=0):
        return torch.cat([x.reshape(*x.shape[:axis], -1) for x in members], axis)

    def on_flat(t, y):
        return flat(f(t, [x.view(shape) for x, shape in zip(y.split(sizes), shapes, strict=True)]))

    expected = by_recurrence(on_flat, flat(y0), learnt(0.7), 1, 8, "gl")
    last, states = (solver(f, y0, 0.7, 1, 0.125, "gl", x) for x in (None, HISTORY))
    assert [x.shape for x in states] == [(9, *shape) for shape in shapes]
    assert all(torch.equal(x, history[-1]) for x, history in zip(last, states, strict=True))
    assert_all_close(with_gradients(flat(states, 1), y0), with_gradients(expected, y0))


def test_members_keep_their_dtypes_and_results_broadcast():
    def f(t, y):
        assert [x.dtype for x in y] == [torch.float32, F64]
        return 2.0, t

    a, b = fdeint(f, (torch.zeros(2), torch.zeros(3, 2, dtype=F64)), 1, 1, 0.25, "corrector")
    torch.testing.assert_close((a, b), (torch.full((2,), 2.0), torch.full((3, 2), 0.5, dtype=F64)))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"method": "rk4"}, ValueError, "method must be one of"),
        ({"func": None}, TypeError, "func must be callable"),
        ({"func": lambda t, y: y[:2]}, ValueError, "must broadcast to the state's shape"),
        ({"func": lambda t, y: None}, TypeError, "must be a tensor"),
        (
            {"y0": (torch.ones(1), torch.ones(2)), "func": lambda t, y: y[0]},
            TypeError,
            "tuple of 2",
        ),
        ({"y0": [1.0]}, TypeError, "y0 must be a tensor or a tuple"),
        ({"y0": ()}, ValueError, "y0 is empty"),
        ({"y0": torch.ones(0)}, ValueError, "y0 is empty"),
        ({"t": 0}, ValueError, "t must be positive"),
        ({"t": torch.tensor([0.5, 1])}, ValueError, "t must be one number"),
        ({"step_size": 1}, ValueError, "step_size must be less than t"),
        ({"step_size": 1e-60}, ValueError, "step_size.*steps"),
        ({"beta": math.nan}, ValueError, "beta must be positive"),
        ({"beta": [0.3, 0.5]}, ValueError, "beta must be one number"),
        ({"beta": 1.5, "method": "l1"}, ValueError, r"needs beta in \(0, 1\]"),
        ({"options": {"memory": 0}}, ValueError, "memory must be a whole number"),
        ({"options": {"memory": 2.5}}, ValueError, "memory must be a whole number"),
        ({"method": "corrector", "options": {"corrector_step": -1}}, ValueError, "corrector_step"),
        ({"method": "glmulti", "options": {"multi_coefficient": [1, 2]}}, ValueError, "for each"),
        ({"method": "glmulti", "options": {"multi_coefficient": 0}}, ValueError, "not all 0"),
        ({"func": lambda t, y: 9 * y**3, "t": 9}, fdefast.SolverError, "not finite"),
    ],
)
def test_a_bad_argument_is_named(changes, error, message):
    arguments = {"func": decay, "y0": torch.ones(3), "beta": 0.5, "t": 1, "step_size": 0.1}
    with pytest.raises(error, match=message):
        fdeint(**arguments | {"method": "gl"} | changes)


def test_a_misspelt_option_warns():
    with pytest.warns(UserWarning, match="memroy"):
        fdeint(decay, torch.ones(1), 0.5, 1, 0.1, "gl", {"memroy": 3})


def test_weights_made_in_inference_mode_serve_training():
    y0 = learnt([1.0])
    with torch.inference_mode():
        expected = fdeint(decay, y0.detach(), 0.123, 1, 0.25, "l1")
    fdeint(decay, y0, 0.123, 1, 0.25, "l1").backward()
    assert y0.grad.item() == pytest.approx(expected.item())


# Recomputation


class Stateful(nn.Module):
    """Draws random numbers, and has buffers that each call changes, in three ways."""

    def __init__(self):
        super().__init__()
        linear = nn.utils.parametrizations.spectral_norm(nn.Linear(3, 3))
        self.net = nn.Sequential(nn.BatchNorm1d(3), nn.ReLU(inplace=True), nn.Dropout(0.3), linear)
        self.mean, self.nfe = nn.Buffer(torch.zeros(3)), 0
        linear.parametrizations.weight.original.data.normal_()  # so that its vectors must move

    def forward(self, t, y):
        self.nfe += 1
        self.mean.data.lerp_(y.detach().mean(0), 0.5)
        return self.net(y.sub_(self.mean) + t) + torch.randn_like(y)


@pytest.mark.parametrize("form", ["module", "closure", "torch.compile"])
@pytest.mark.parametrize("method", ["corrector", "gl"])
def test_recomputing_repeats_random_numbers_and_buffers(device, method, form):
    original, y0, results = Stateful().to(device, F64), learnt(torch.randn(6, 3), device), []
    for solver in (fdeint, fdeint_adjoint):
        net = copy.deepcopy(original)
        torch.manual_seed(1)
        func = (lambda t, y, net=net: net(t, y)) if form == "closure" else net
        if form == "torch.compile" and solver is fdeint_adjoint:
            func = torch.compile(net, backend="aot_eager")
        y = solver(func, y0, 0.7, 0.5, 0.0625, method, {"memory": 6})
        torch.rand(3, device=device)
        results.append([*with_gradients(y, [y0, *net.parameters()]), *net.buffers()])
        results[-1].append(torch.rand(3, device=device))
    assert_all_close(*results)


def test_a_lazy_module_may_start_in_the_adjoint():
    results = []
    for solver in (fdeint, fdeint_adjoint):
        torch.manual_seed(0)
        net = nn.Sequential(nn.LazyLinear(2), nn.LazyBatchNorm1d(), nn.Tanh())
        y = solver(lambda t, y, net=net: net(y), torch.randn(5, 2), 0.7, 1, 0.25, "l1")
        results.append(with_gradients(y, [*net.parameters()]))
    assert_all_close(*results, 1e-6)


def test_no_activation_outlives_its_call():
    net, alive = mlp(2, 8, 2), weakref.WeakSet()
    net[1].register_forward_hook(lambda layer, x, value: alive.add(value.untyped_storage()))
    counts = []
    for solver in (fdeint, fdeint_adjoint):
        y = solver(called(lambda t, y: net(y)), learnt([[1.0, 2]]), 0.7, 1, 0.125, "predictor")
        counts.append(len(alive))
        y.sum().backward()
    assert counts == [8, 0]
    assert not alive


@pytest.mark.parametrize("use", ["twice", "checkpoint", "autocast", "inner gradient"])
def test_recomputing_works_with_the_rest_of_autograd(use):
    net, source = mlp(3, 5, 3).float(), torch.randn(3, requires_grad=True)
    y0 = torch.randn(2, 3, requires_grad=True)

    def gradients(solver):
        made_outside = source.exp()

        def f(t, y):
            if use == "inner gradient":
                return (
                    torch.autograd.grad(net(y.requires_grad_()).sum(), y, create_graph=True)[0]
                    * made_outside
                )
            return net(y) * made_outside

        def block(y0):
            with torch.autocast("cpu", enabled=use == "autocast"):
                return solver(called(f), y0, 0.7, 1, 0.25, "l1-f").square().sum()

        loss = checkpoint(block, y0, use_reentrant=False) if use == "checkpoint" else block(y0)
        if use == "twice":
            torch.autograd.grad(loss, y0, retain_graph=True)
        return torch.autograd.grad(loss, [y0, source, net[0].weight])

    tolerance = 1e-2 if use == "autocast" else 1e-6  # fdeint sums some gradients in bfloat16
    assert_all_close(gradients(fdeint_adjoint), gradients(fdeint), tolerance)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("use", ["derived", "late", "returned", "own leaf", "scripted"])
def test_every_tensor_that_func_uses_gets_its_gradient(use):
    k, late = learnt([0.5, 2.0]), learnt(0.3)
    product = torch.jit.trace(torch.mul, (k, k)) if use == "scripted" else None

    def jacobians(solver):
        y0 = k.sin()
        functions = {
            "derived": lambda t, y: k * y0 - y.sin(),
            "late": lambda t, y: late * y.sin() if t > 0.6 else -y,
            "returned": lambda t, y: y0 if t > 0.1 else y,
            "own leaf": lambda t, y: y.sin() * torch.ones(1, requires_grad=True),
            "scripted": lambda t, y: product(y0, y).sin(),
        }
        y = solver(called(functions[use]), y0, 0.7, 1, 0.125, "corrector")
        seeds = torch.eye(2, dtype=F64)
        found = torch.autograd.grad(
            y, [y0, k, late], seeds, is_grads_batched=True, allow_unused=True
        )
        return [x for x in found if x is not None]

    assert_all_close(jacobians(fdeint_adjoint), jacobians(fdeint))


def test_a_tensor_that_was_replaced_after_the_solve_is_refused():
    k = learnt([0.5])
    rate = k.exp()
    y = fdeint_adjoint(called(lambda t, y: -rate * y), learnt([1.0]), 0.7, 1, 0.25, "gl")
    rate = k.exp()
    with pytest.raises(RuntimeError, match="did not repeat itself"):
        y.backward()


def test_recomputing_has_no_second_derivative():
    y0 = learnt([1.0])
    y = fdeint_adjoint(called(decay), y0, 0.7, 1, 0.25, "gl")
    with pytest.raises(NotImplementedError, match="use fdeint"):
        torch.autograd.grad(y, y0, create_graph=True)


def test_a_func_that_does_not_repeat_itself_is_refused():
    noise = np.random.default_rng(0)
    y = fdeint_adjoint(lambda t, y: (y * noise.normal()).sin(), learnt([1.0]), 0.7, 1, 0.25, "gl")
    with pytest.raises(RuntimeError, match="did not repeat itself"):
        y.backward()


def test_overwriting_a_saved_tensor_is_refused():
    y = fdeint_adjoint(called(lambda t, y: y.exp().neg_()), learnt([1.0]), 0.7, 1, 0.25, "gl")
    with pytest.raises(RuntimeError, match="inplace operation"):
        y.backward()


@pytest.mark.filterwarnings("ignore:Sparse CSR")
def test_the_example_learns_to_classify_a_graph_from_a_file(tmp_path):
    example = runpy.run_path(Path(__file__).parents[1] / "examples/graph_classifier.py")
    graph, file = example["generated"](nodes=300, words=150, classes=3), tmp_path / "graph.npz"
    np.savez(file, **{name: x.numpy().astype(np.int16) for name, x in graph._asdict().items()})
    assert example["main"]([str(file), "--epochs", "25", "--split", "30", "90", "150"]).test > 0.8


# torchfde itself


def test_the_signatures_are_torchfdes(peer):
    def described(function):
        return [(p.name, p.default) for p in inspect.signature(function).parameters.values()]

    assert described(fdeint) == described(peer.fdeint)
    assert described(fdeint_adjoint) == described(peer.fdeint_adjoint)


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = mlp(3, 5, 3).float()

    def forward(self, t, y):
        return self.net(y[0]) * y[1].sum(), t.cos() - y[1]


@pytest.mark.parametrize("options", [None, {"memory": 3}, {"memory": 5, "corrector_step": 2}])
@pytest.mark.parametrize("method", [*METHODS, "predictor-f", "l1-o", "gl-f", "trap-o"])
def test_results_are_torchfdes(peer, method, options):
    f, y0 = Pair(), (torch.randn(4, 3, requires_grad=True), torch.rand(2))
    beta = torch.tensor([0.4, 0.8]) if method == "glmulti" else 0.7
    is_adjoint = "-" in method
    solvers = (fdeint_adjoint, peer.fdeint_adjoint) if is_adjoint else (fdeint, peer.fdeint)
    ours, theirs = (solver(f, y0, beta, 1.0, 0.07, method, options) for solver in solvers)
    assert_all_close(ours, theirs, 2e-5)
    if not is_adjoint:  # whose gradients are approximate
        tensors = [y0[0], *f.parameters()]
        assert_all_close(*(with_gradients(y[0], tensors) for y in (ours, theirs)), 2e-5)


@pytest.mark.parametrize("kind", [float, np.float64, torch.tensor, lambda x: learnt(x).detach()])
def test_the_count_of_steps_is_rounded_as_torchfdes(peer, kind):
    for t, h in [(0.3, 0.1), (0.7, 0.1), (0.9, 0.3), (1.3, 0.1), (2.1, 0.3), (1, 0.6), (3, 1)]:
        for arguments in ((kind(t), kind(h)), (kind(t), h)):
            ours, theirs = (
                solver(decay, torch.ones(1), 0.9, *arguments, "gl", HISTORY)
                for solver in (fdeint, peer.fdeint)
            )
            torch.testing.assert_close(ours, theirs)
