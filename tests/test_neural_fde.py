import copy
import math
import pickle

import numpy as np
import pytest
import torch
from scipy.special import erfcx
from torch import nn

import fdefast
from fdefast import MLP, NeuralFDE
from fdefast.datasets import case_study

T = torch.linspace(0, 1, 21)


def decay(t, y):
    return -y


@pytest.mark.parametrize(
    ("number", "alpha", "time", "value"),
    [  # the paper's Tables 1, 9 and 13
        (1, 0.8, 5.0, "0.088"),
        (1, 0.85, 0.5, "0.572"),
        (3, 0.8, 0.25, "0.735508"),
        (3, 0.85, 0.75, "1.022050"),
        (4, 0.8, 10.0, "27533.053"),
        (4, 0.85, 1.0, "3.125"),
    ],
)
def test_the_case_studies_give_the_papers_exact_values(number, alpha, time, value):
    found = case_study(number, alpha).solution(torch.tensor(time, dtype=torch.float64))
    assert found.item() == pytest.approx(float(value), abs=10.0 ** -len(value.split(".")[1]))


@pytest.mark.parametrize("number", [1, 2, 3, 4])
def test_each_case_study_solves_its_equation(number):
    case = case_study(number, 0.6)
    solved = fdefast.solve(case.f, case.t_test, case.y0, case.alpha).flatten()
    torch.testing.assert_close(solved, case.y_test, rtol=1e-6, atol=1e-7)


def test_noise_is_seeded_and_a_share_of_the_spread():
    clean, noisy = case_study(4).y, case_study(4, noise=0.01, seed=3).y
    assert ((noisy - clean).std() / clean.std()).item() == pytest.approx(0.01, rel=0.1)
    assert torch.equal(noisy, case_study(4, noise=0.01, seed=3).y)
    assert not torch.equal(noisy, case_study(4, noise=0.01, seed=4).y)


def test_the_mlp_reads_state_time_and_inputs_in_that_order():
    net = MLP([2, 5, 4, 2], ["elu", "tanh"], time=True, inputs=3)
    first, second, third = net.layers
    plain = nn.Sequential(first, nn.ELU(), second, nn.Tanh(), third)
    t, y, u = torch.randn(7, 6).split([1, 2, 3], 1)
    torch.testing.assert_close(net(t, y, u), plain(torch.cat([y, t, u], 1)))
    assert MLP([6, 5, 2], time=True, inputs=3)(t, y, u).shape == y.shape
    assert net(t[:, None], torch.randn(7, 9, 2), u).shape == (7, 9, 2)


@pytest.mark.parametrize(
    "name", ["relu", "tanh", "elu", "gelu", "silu", "softplus", "sigmoid", "sin"]
)
def test_every_activation_runs_in_the_compiled_loop(name, device):
    model = NeuralFDE(MLP([2, 6, 2], name, time=True), 0.7, h=0.05).to(device)
    y0 = torch.randn(3, 2)
    torch.testing.assert_close(model(T, y0, native=True), model(T, y0, native=False))


def test_the_model_solves_its_equation_and_differentiates_its_order(device):
    model = NeuralFDE(decay, 0.6).to(device, torch.float64)
    end = model([0.0, 1.0], torch.ones(1, dtype=torch.float64, device=device))[0, -1, 0]
    end.backward()
    assert end.item() == pytest.approx(0.4133273409431063, abs=1e-7)
    assert model.order.grad.item() == pytest.approx(-0.140533982793533, abs=1e-6)


def test_each_component_may_have_its_own_order():
    end = NeuralFDE(decay, [0.5, 1.0])(T, torch.ones(2))[0, -1]
    assert end.tolist() == pytest.approx([erfcx(1), math.exp(-1)], abs=1e-4)


def test_an_order_network_goes_through_a_sigmoid_and_gets_gradients():
    order = nn.Linear(1, 1)
    nn.init.zeros_(order.weight), nn.init.zeros_(order.bias)
    model = NeuralFDE(decay, order, alpha_bounds=(0.2, 0.8))
    end = model(T, torch.ones(1))[0, -1, 0]
    end.backward()
    assert model.alpha(T).tolist() == pytest.approx([0.5] * len(T))
    assert end.item() == pytest.approx(erfcx(1), abs=1e-4)
    assert order.bias.grad.item() != 0


def test_the_order_stays_within_bounds_wherever_an_optimiser_puts_it():
    model = NeuralFDE(decay, [0.5] * 1000, alpha_bounds=(0.25, 0.75))
    model.order.data = torch.randn(1000) * torch.logspace(-2, 30, 1000)
    assert 0.25 <= model.alpha.min() <= model.alpha.max() <= 0.75


@pytest.mark.parametrize("start", [1.0, 1.05])
def test_an_order_at_or_past_its_bound_can_come_back(start):
    model = NeuralFDE(decay, 1.0)
    model.order.data.fill_(start)
    optimizer = torch.optim.SGD(model.parameters(), 0.25)
    for _ in range(30):
        optimizer.zero_grad()
        (model.alpha - 0.6).square().backward()
        optimizer.step()
    assert model.alpha.item() == pytest.approx(0.6, abs=1e-4)


def test_a_state_dict_of_the_first_release_opens_and_means_the_same():
    saved = {
        "order": torch.tensor(0.5),
        "f.layers.0.weight": torch.tensor([[2.0, 0.0]]),
        "f.layers.0.bias": torch.tensor([0.0]),
        "f.layers.1.weight": torch.tensor([[-0.5]]),
        "f.layers.1.bias": torch.tensor([0.0]),
    }
    for learn_alpha in (True, False):
        model = NeuralFDE(MLP([1, 1, 1], "relu", time=True), learn_alpha=learn_alpha)
        model.load_state_dict(saved, strict=True)
        assert model(T, [1.0])[0, -1, 0].item() == pytest.approx(erfcx(1), abs=1e-4)
    varying = NeuralFDE(decay, MLP([1, 1]))
    varying.load_state_dict(
        {"order.layers.0.weight": torch.ones(1, 1), "order.layers.0.bias": torch.zeros(1)}
    )
    assert varying.alpha(0.0).item() == pytest.approx(0.505)


@pytest.mark.parametrize("varies", [False, True])
def test_copies_pickles_and_casts_give_the_same_solution(varies):
    model = NeuralFDE(MLP([2, 4, 2]), MLP([1, 3, 1]) if varies else [0.5, 0.8], h=0.05)
    y0 = np.array([1.0, -1.0])
    expected = model(T, y0)
    assert torch.equal(pickle.loads(pickle.dumps(model))(T, y0), expected)
    wide = copy.deepcopy(model).double()(T, y0)
    assert wide.dtype is torch.float64
    torch.testing.assert_close(wide.float(), expected)


def test_the_model_works_inside_torch_compile():
    model, y0 = NeuralFDE(MLP([2, 4, 2]), 0.7, h=0.05), torch.randn(3, 2)

    def loss(y0):
        return model(T, 2 * y0).square().mean()

    compiled = torch.compile(loss, backend="aot_eager")
    found, expected = (torch.autograd.grad(f(y0), model.parameters()) for f in (compiled, loss))
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: MLP([3]), "widths"),
        (lambda: MLP([1, 0, 1]), "widths"),
        (lambda: MLP([1, 4, 1], "swoosh"), "activation must be one of"),
        (lambda: MLP([1, 4, 1], ["relu", "tanh"]), "each of the 1 hidden"),
        (lambda: NeuralFDE(MLP([1, 4, 1]))(T, torch.ones(2)), "state of size 1"),
        (lambda: NeuralFDE(MLP([1, 4, 1], inputs=1))(T, torch.ones(1)), "1 inputs"),
        (lambda: NeuralFDE(3), "f must be callable"),
        (lambda: NeuralFDE(decay, 1.2), "alpha_bounds"),
        (lambda: NeuralFDE(decay, math.nan), "alpha must"),
        (lambda: NeuralFDE(decay, 0.5, alpha_bounds=(1, 0)), "alpha_bounds"),
        (lambda: NeuralFDE(decay, step=0.1), "no option 'step'"),
        (lambda: case_study(5), "number"),
        (lambda: case_study(1, 0), "alpha"),
    ],
)
def test_bad_arguments_are_named(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()
