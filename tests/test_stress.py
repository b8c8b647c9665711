"""Seeded random problems, each solved in two ways. FDEFAST_SEEDS multiplies their number."""

import functools
import math
import os
import random

import pytest
import torch
from problems import F64, assert_all_close, learnt, with_gradients
from random_functions import SMOOTH_STEPS, STEPS, Parts, random_function

import fdefast
from fdefast import sampled, spectral
from fdefast._solver.sensitivity import Sensitivity

METHODS = ["pece", "euler", "trapezoid", "l1", "adaptive"]


def seeds(count):
    return pytest.mark.parametrize("seed", range(count * int(os.environ.get("FDEFAST_SEEDS", 1))))


@pytest.fixture
def choose(request):
    generator = random.Random(request.node.name)
    torch.manual_seed(generator.randrange(2**32))
    return generator


def laid_out(choose, x, may_repeat=True):
    """A tensor like x that is transposed, sliced, shifted or, with other values, expanded."""
    how = choose.choice(["dense", "transposed", "sliced", "shifted", *["expanded"] * may_repeat])
    if x.ndim == 0 or how == "dense":
        return x
    axis = choose.randrange(x.ndim)
    if how == "transposed":
        return x.transpose(0, -1).contiguous().transpose(0, -1)
    if how == "sliced":
        return torch.stack([x * math.nan, x], axis + 1).select(axis + 1, 1)
    if how == "shifted":
        return torch.cat([x.new_full((1,), math.nan), x.flatten()])[1:].view(x.shape)
    return x.narrow(axis, 0, 1).expand(x.shape)


def uniform(shape, low, high):
    return torch.empty(shape, dtype=F64).uniform_(low, high)


def random_times(choose, shape):
    """From 0 to 1 at most along the last axis, which has the given length."""
    steps = uniform(shape, choose.choice([0.2, 1]), 1)
    return (steps.cumsum(-1) - steps[..., :1]) / shape[-1]


def assert_both_paths_agree(solve, tensors, tolerance):
    tensors = [x for x in tensors if x.requires_grad]
    results = []
    for native in (True, False):
        y = solve(native=native)
        results.append(with_gradients(y, tensors) if y.requires_grad else [y])
    assert_all_close(*results, tolerance)
    return results[0]


@seeds(24)
@pytest.mark.parametrize("method", METHODS)
def test_the_compiled_loop_agrees_with_calling_f(choose, method, seed):
    dtype, layout = choose.choice([torch.float32, F64]), functools.partial(laid_out, choose)
    batch, count = choose.choice([1, 2, 3, 7, 17, 70]), choose.choice([2, 3, 7, 20])
    shape = (batch, *choose.choice([(1,), (2,), (3,), (5,), (9,), (17,), (2, 3)]))
    p = Parts(batch, "cpu", math.prod(shape[1:]), dtype, choose.choice([1, 7, 16, 33]), layout)
    # Rounding decides on which side of a jump a state falls, and no implicit step converges there.
    steps = STEPS if method in ("pece", "euler") and dtype is F64 else SMOOTH_STEPS
    flat = random_function(choose, p, steps, 3 if method == "adaptive" else 6)

    def f(t, y, u=None):
        value = flat(t.flatten(1), y.flatten(1)) / 2
        return (value if u is None else value + (u.mean(1, True) * p.v).sin() / 2).view_as(y)

    def leaf(values):
        return layout(values.to(dtype)).detach().requires_grad_()

    start = choose.choice([0, 0, -3, 2.5])
    t = laid_out(choose, start + random_times(choose, (choose.choice([1, batch]), count)), False)
    highest = 1 if method == "l1" else choose.choice([1, 2])
    order_shape = choose.choice([(), shape[1:], (batch, *[1] * len(shape[1:])), shape])
    alpha = leaf(uniform(order_shape, 0.4, highest * 1.1).clamp(max=highest))
    y0, dy0 = leaf(torch.randn(shape)), leaf(torch.randn(choose.choice([shape, shape[1:]])))
    # A sampled input ends a step at each row's every time.
    u = leaf(torch.randn(choose.choice([1, batch]), count, choose.choice([1, 3])))
    samples = None if method == "adaptive" and t.numel() > 30 else u
    options = {"u": choose.choice([None, samples, lambda t: (t * p.k).cos()])}
    options |= {"dy0": dy0} if highest > 1 else {}
    tolerance = 1e-10 if dtype is F64 else 3e-4
    if method == "adaptive":
        options["rtol"] = choose.choice([1e-5, 1e-7] if dtype is F64 else [1e-4])
        tolerance = 20 * options["rtol"]
    else:
        options["h"] = choose.choice([0.05, 1 / 37])
    tensors, share = [y0, dy0, alpha, u, *p.tensors], choose.choice([0, 0.5, 1, 1, 1])
    for tensor in tensors:
        tensor.requires_grad_(choose.random() < share)
    # Odd strides on an axis of one entry make the recording of a view differ from call to call.
    start = y0.flatten().view(shape) if y0.is_contiguous() else y0
    solve = functools.partial(fdefast.solve, f, t, start, alpha, method=method, **options)
    assert_both_paths_agree(solve, tensors, tolerance)


# Each rests at the given state when p is (1, 0), wholly or in its last component.
AT_REST = {
    "no force": (lambda p, t, y: p[1] * y, [2.0, 0.0]),
    "zero": (lambda p, t, y: -p[0] * y + p[1] * t.sin(), [0.0, 0.0]),
    "stiff zero": (lambda p, t, y: -1e4 * p[0] * y + p[1], [0.0, 0.0]),
    "balance": (lambda p, t, y: p[0] * (1 - y) * y + p[1], [1.0, 0.0]),
    "rounded balance": (lambda p, t, y: 0.3 * p[0] - 3 * y + p[1] * t, [0.1, 0.1]),
    "extinct": (lambda p, t, y: y * (p[1] - p[0] * y[:, :1]), [1.0, 0.0]),
    "cancelling": (lambda p, t, y: (p[0] - 1) * t.cos() + p[1] * y.flip(1) - y**3, [0.7, 0.0]),
}


@seeds(2)
@pytest.mark.parametrize("name", AT_REST)
def test_states_at_rest_stay_there_and_have_their_gradients(choose, name, seed):
    (model, start), order = AT_REST[name], choose.choice([0.3, 0.7, 1.0, 1.4])
    order = min(order, 1.0) if name == "stiff zero" else order
    t, dtype = random_times(choose, (6,)), choose.choice([torch.float32, F64])
    tensors = p, y0, alpha = [learnt(x, dtype=dtype) for x in ([1.0, 0.0], start, order)]
    rtol = 1e-7 if dtype is F64 else 1e-4
    f = functools.partial(model, p)
    solve = functools.partial(fdefast.solve, f, t, y0, alpha, dy0=0.0, rtol=rtol)
    y, *gradients = assert_both_paths_agree(solve, tensors, 20 * rtol)
    assert (y[..., -1] - start[-1]).abs().max() <= rtol * start[-1]

    fitted = Sensitivity(lambda p: functools.partial(model, p), [1, 1], t, 2, rtol=1e-7)
    run = fitted([1.0, 0.0], start, order)
    weights = torch.arange(y.numel(), dtype=F64).cos()
    pulled = weights @ torch.from_numpy(run.jacobian).flatten(0, 1)
    ours = [y[0], torch.cat([x.flatten() for x in gradients])]
    assert_all_close(ours, [torch.from_numpy(run.y), pulled], 20 * rtol)


@pytest.mark.parametrize("native", [True, False])
@pytest.mark.parametrize("dtype", [torch.float32, F64])
@pytest.mark.parametrize("first", [True, False])
def test_an_extinct_species_that_could_invade_stays_extinct(first, dtype, native):
    def model(p, t, y):
        hunter, prey = (y if first else y.flip(1)).unbind(1)
        rates = torch.stack([(p[0] * prey - 1) * hunter, (50 - 50 * prey - 500 * hunter) * prey], 1)
        return rates if first else rates.flip(1)

    start, t = [0, 0.3] if first else [0.3, 0], torch.linspace(0, 10, 11)
    p, y0 = learnt([3], dtype=dtype), learnt(start, dtype=dtype)
    y = fdefast.solve(functools.partial(model, p), t, y0, 0.5, native=native)
    assert not y[..., 1 - first].any()
    run = Sensitivity(lambda p: functools.partial(model, p), [3], t, 2)([3], start, 0.5)
    assert not run.y[:, 1 - first].any()
    assert not run.d_parameters.any()
    assert not run.d_alpha[:, 1 - first].any()


def assert_same_as_dense(choose, operator, dense_operator, inputs, tolerance):
    """`operator` on any layout of the inputs, against `dense_operator` on float64 copies."""
    given = [x.detach().requires_grad_() for x in inputs]
    dense = [x.detach().double().contiguous().requires_grad_() for x in inputs]
    ours, theirs = operator(*given), dense_operator(*dense)
    assert ours.dtype is inputs[0].dtype
    seed = laid_out(choose, torch.randn_like(ours))
    assert_all_close(
        [ours, *torch.autograd.grad(ours, given, seed)],
        [theirs, *torch.autograd.grad(theirs, dense, seed.double().contiguous())],
        tolerance,
    )


ON_SAMPLES = [getattr(module, name) for module in (sampled, spectral) for name in module.__all__]


@seeds(25)
@pytest.mark.parametrize("operator", ON_SAMPLES, ids=lambda x: x.__name__)
def test_operators_on_samples_take_any_layout_and_axis(choose, operator, seed):
    dtype, count = choose.choice([torch.float32, F64]), choose.choice([3, 4, 17, 64, 65, 66, 151])
    shape = [choose.choice([1, 2, 5, 8, 19, 33]) for _ in range(choose.randint(0, 2))]
    axis = choose.randint(0, len(shape))
    shape.insert(axis, count if shape else choose.choice([count, 2049, 5000]))
    dim, count = choose.choice([axis, axis - len(shape)]), shape[axis]
    t = laid_out(choose, random_times(choose, (count,)) * count, False)
    if operator.__module__ == spectral.__name__ or choose.random() < 0.3:
        t = 0.7
    alpha = uniform(choose.choice([(), (1,), (3,)]), 0.05, 2.2).clamp(max=2)
    axis -= len(shape)

    def ours(y, alpha):  # the first result can be infinite
        return operator(y, t, alpha, dim=dim).narrow(axis, 1, count - 1)

    def along_the_last_axis(y, alpha):
        return operator(y.movedim(axis, -1).contiguous(), t, alpha)[..., 1:].movedim(-1, axis)

    inputs = [laid_out(choose, torch.randn(shape, dtype=dtype)), laid_out(choose, alpha)]
    tolerance = 1e-10 if dtype is F64 else 1e-3
    assert_same_as_dense(choose, ours, along_the_last_axis, inputs, tolerance)


@seeds(15)
@pytest.mark.parametrize("name", ["caputo", "riemann_liouville", "integral"])
def test_operators_on_functions_take_any_layout(choose, name, seed):
    dtype, inputs = choose.choice([torch.float32, F64]), choose.choice([1, 2, 5])
    shape = [choose.choice([1, 2, 9, 17]) for _ in range(choose.randint(1, 2))]
    wrt, nodes = choose.randrange(inputs), choose.choice([None, None, 1, 5, 17])

    def operator(t, t0, weights, alpha):
        def fn(x):
            return (x @ weights).sin()

        return getattr(fdefast, name)(fn, t, alpha, t0=t0, wrt=wrt, nodes=nodes)

    given = [
        uniform((*shape, inputs), 0.5, choose.choice([1, 6])),
        uniform(choose.choice([(), shape]), -0.3, 0.3),
        torch.randn(inputs, choose.choice([1, 3])),
        uniform(choose.choice([(), (3,)]), 0.05, 2.2).clamp(max=2),
    ]
    given = [laid_out(choose, x.to(dtype)) for x in given]
    assert_same_as_dense(choose, operator, operator, given, 1e-12 if dtype is F64 else 1e-3)


@seeds(30)
def test_special_functions_broadcast_any_layout(choose, seed):
    dtype, full = choose.choice([torch.float32, F64]), choose.sample([1, 2, 3, 8, 9, 17], 3)

    def argument(low, high):
        shape = [choose.choice([1, size]) for size in full[choose.randint(0, 3) :]]
        return laid_out(choose, uniform(shape, low, high).to(dtype))

    def one_by_one(function):
        def flat(*arguments):
            whole = torch.broadcast_tensors(*arguments)
            result = function(*(x.flatten() for x in whole))
            return result.view(whole[0].shape + result.shape[1:])

        return flat

    def rule(a, b):
        return torch.cat(fdefast.gauss_jacobi(1 + seed % 20, a, b), -1)

    for function, arguments in (
        (fdefast.mittag_leffler, [argument(-20, 1), argument(0.3, 2), argument(0.5, 2)]),
        (rule, [argument(-0.9, 3), argument(-0.9, 3)]),
    ):
        tolerance = 1e-11 if dtype is F64 else 1e-5
        assert_same_as_dense(choose, function, one_by_one(function), arguments, tolerance)
