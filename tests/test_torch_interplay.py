"""torch.compile, and tensors whose memory does not simply hold their values."""

import functools

import mpmath
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fdefast
from fdefast import sampled, spectral
from fdefast._kernels.program import Program

T = torch.linspace(0.1, 1, 5, dtype=torch.float64)
compiled = functools.partial(torch.compile, backend="aot_eager")


def leaf(values):
    return torch.as_tensor(values, dtype=torch.float64).clone().requires_grad_()


def cube(s):
    return s**3


@pytest.mark.parametrize("what", ["the call", "fn"])
@pytest.mark.parametrize(
    ("operator", "order"),
    [(fdefast.caputo, 0.6), (fdefast.riemann_liouville, 1.3), (fdefast.integral, -0.6)],
)
def test_an_operator_has_its_gradients_under_torch_compile(operator, order, what):
    def exact(a, shift=0):
        return sum(6 * mpmath.rgamma(4 - a) * (t + shift) ** (3 - a) for t in T.tolist())

    def total(fn, t, alpha):
        return operator(fn, t, alpha.abs()).sum()

    t, alpha = leaf(T), leaf(order)
    found = total(compiled(cube), t, alpha) if what == "fn" else compiled(total)(cube, t, alpha)
    found.backward()
    assert found.item() == pytest.approx(float(exact(order)))
    assert alpha.grad.item() == pytest.approx(float(mpmath.diff(exact, order)))
    assert t.grad.sum().item() == pytest.approx(float(mpmath.diff(lambda h: exact(order, h), 0)))


def test_torch_compile_is_at_work_again_after_an_operator_fails():
    with pytest.raises(ValueError, match="not finite"):
        fdefast.caputo(compiled(lambda s: s.log()), T, 0.5)
    assert compiled(lambda s: s + torch.compiler.is_compiling())(torch.zeros(())) == 1


FUNCTIONS = {
    "sampled": lambda y, alpha: sampled.caputo(y, 0.1, alpha),
    "spectral": lambda y, alpha: spectral.weyl(y, 0.1, alpha),
    "mittag_leffler": fdefast.mittag_leffler,
    "gauss_jacobi": lambda y, alpha: fdefast.gauss_jacobi(4, y, alpha)[1],
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_gives_the_same_under_torch_compile(name):
    def results(function):
        inputs = leaf(T), leaf(0.6)
        value = function(*inputs)
        return value, *torch.autograd.grad(value.square().sum(), inputs)

    torch.testing.assert_close(results(compiled(FUNCTIONS[name])), results(FUNCTIONS[name]))


def solved(y, alpha, **options):
    return fdefast.solve(lambda t, y: -y, T, y.view(1, -1), alpha, **options)


KERNELS = FUNCTIONS | {
    "caputo": lambda y, alpha: fdefast.caputo(torch.sin, y, alpha),
    "adaptive": solved,
    "adaptive, called": functools.partial(solved, native=False),
    "pece": functools.partial(solved, method="pece", h=0.225),
    "pece, called": functools.partial(solved, method="pece", h=0.225, native=False),
}


def lazily_negated(x):
    """The same values, in contiguous memory that holds their negatives."""
    view = torch.complex(x, -x).conj().imag
    view = view.as_strided(x.shape, x.contiguous().stride(), 0)
    with torch.no_grad():
        view.copy_(x)
    assert view.is_neg() and view.is_contiguous()
    return view


@pytest.mark.parametrize("name", KERNELS)
def test_lazily_negated_inputs_and_gradients_count_by_their_values(name):
    def results(made):
        inputs = [made(x).requires_grad_() for x in (T.clone(), T.new_tensor(0.6))]
        value = KERNELS[name](*inputs)
        return value, *torch.autograd.grad(value, inputs, made(value.detach().cos()))

    torch.testing.assert_close(results(lazily_negated), results(lambda x: x))


@pytest.mark.parametrize("name", KERNELS)
def test_a_gradient_of_zeros_needs_no_memory(name):
    inputs = leaf(T), leaf(0.6)
    for gradient in torch.autograd.grad(KERNELS[name](*inputs).sgn().sum(), inputs):
        assert not gradient.any()


class Decay(nn.Module):
    def __init__(self, rates):
        super().__init__()
        self.rates = nn.Parameter(rates)

    def forward(self, t, y):
        return -self.rates * y


@pytest.mark.parametrize("strategy", ["joint", "identify"])
def test_training_a_strided_parameter_leaves_its_neighbours_alone(strategy):
    t = torch.linspace(0, 2, 30, dtype=torch.float64)
    y = fdefast.mittag_leffler(-(t[:, None] ** 0.6) * t.new_tensor([1, 2]), 0.6)
    table = t.new_tensor([[0.5, 7], [1.5, 8]])
    models = [fdefast.NeuralFDE(Decay(x), 0.8) for x in (table[:, 0].clone(), table[:, 0])]
    for model in models:
        fdefast.train(model, t, y, 8, 0.05, strategy, progress=False)
    torch.testing.assert_close(models[1].state_dict(), models[0].state_dict())
    assert table[:, 1].tolist() == [7, 8]


@pytest.mark.parametrize("reason", ["no translation", "too large"])
def test_a_called_f_is_replayed_alike_under_checkpoint(reason, monkeypatch):
    """The first solve of a new f tells the recorder more than the replay may use."""
    monkeypatch.setattr(Program, "loses_to_torch", lambda *_: True)
    bend = torch.erfinv if reason == "no translation" else torch.tanh

    def loss(y0):
        return fdefast.solve(lambda t, y: -bend(y / 9), [0, 1], y0, 0.7, 0.25).square().sum()

    y0 = torch.ones(3, 2, requires_grad=True)
    (replayed,) = torch.autograd.grad(checkpoint(loss, y0, use_reentrant=False), y0)
    assert not fdefast.last_path().compiled
    torch.testing.assert_close(replayed, torch.autograd.grad(loss(y0), y0)[0])
