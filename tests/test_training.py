import copy
import functools
import math

import numpy as np
import pytest
import torch
from scipy.special import erfcx
from torch import nn

import fdefast
from fdefast import MLP, NeuralFDE, _demo, train
from fdefast.datasets import case_study

quietly = functools.partial(train, progress=False)


class Linear(nn.Module):
    def __init__(self, rate):
        super().__init__()
        self.rate = nn.Parameter(torch.tensor(rate, dtype=torch.float64))

    def forward(self, t, y, u=0):
        return u - self.rate * y


def relaxation(t, rate=1.0):
    """Of order 0.5, from 1."""
    return erfcx(rate * np.sqrt(t))


def error_of(model, t, y, y0):
    with torch.no_grad():
        return (model(t, y0).flatten().cpu() - torch.as_tensor(y)).square().mean().item()


def as_in_the_paper(model, t, y, epochs, clip=math.inf, threshold=None):
    """Algorithms 1 and 2 on FDEint. Returns the losses and the orders."""
    fdeint = pytest.importorskip("FDEint").FDEint
    alpha = model.order
    weights, order = (torch.optim.Adam(p, 0.01) for p in (model.f.parameters(), [alpha]))

    def misfit(end):
        model.zero_grad()
        return fdeint(model.f, t[:end], y[:1], alpha, dtype=torch.float64).flatten() - y[:end]

    losses, orders, online = [math.inf], [], threshold is not None
    for _ in range(epochs):
        for end in range(2, len(t) + 1) if online else ():
            misfit(end)[-1].square().backward()
            weights.step()
        loss = misfit(len(t)).square().mean()
        loss.backward()
        losses.append(loss.item()), orders.append(alpha.item())
        alpha.grad.clamp_(-clip, clip)
        order.step()
        if not online:
            weights.step()
        online = online and losses[-2] - losses[-1] > threshold
    return losses[1:], orders


@pytest.mark.parametrize(
    ("strategy", "options"),
    [("joint", {}), ("clip", {"clip": 0.02}), ("pretrain", {"threshold": 0.02})],
)
def test_the_papers_strategies_follow_its_algorithms(strategy, options, device):
    t = torch.arange(9, dtype=torch.float64) / 16
    y, model = torch.from_numpy(relaxation(t.numpy())), NeuralFDE(MLP([1, 5, 1]).double(), 0.8)
    reference = copy.deepcopy(model)
    losses, orders = as_in_the_paper(reference, t, y, 8, **options)
    history = quietly(model.to(device), t, y, 8, 0.01, strategy, **options)
    assert history.solver == "pece on the grid"
    assert history.loss == pytest.approx(losses, rel=1e-7)
    assert history.alpha == pytest.approx(orders, rel=1e-7)
    torch.testing.assert_close(model.cpu().state_dict(), reference.state_dict())
    if strategy == "clip":
        assert max(map(abs, history.alpha_grad)) > options["clip"]
    if strategy == "pretrain":
        assert history.stage[:2] + history.stage[-1:] == ["pretrain", "pretrain", "joint"]


@pytest.mark.parametrize(("number", "papers_best"), [(1, 4e-5), (3, 1.19e-3)])
def test_by_default_the_order_comes_out_right_and_beats_the_papers_error(
    number, papers_best, device
):
    case, model = case_study(number, 0.5), NeuralFDE(MLP([1, 10, 1], time=True)).to(device)
    history = quietly(model, case.t, case.y, 600)
    assert model.alpha.item() == pytest.approx(0.5, abs=0.002)
    assert error_of(model, case.t_test, case.y_test, history.y0) < papers_best
    assert set(history.stage) == {"weights", "refine"}
    assert len(set(history.alpha)) == 1


def test_an_order_is_identified_for_each_component():
    t = np.linspace(0, 2, 60)
    y = np.column_stack([relaxation(t), 2 * np.exp(-t)])
    model = NeuralFDE(MLP([2, 2]), [0.9, 0.9])
    quietly(model, t, y, 1)
    assert model.alpha.tolist() == pytest.approx([0.5, 1.0], abs=0.002)


@pytest.mark.parametrize("trouble", ["noise", "short", "wide", "varies"])
def test_an_order_that_cannot_be_identified_is_trained_jointly_and_the_history_says_so(trouble):
    t, dim = np.linspace(0, 1, 4 if trouble == "short" else 30), 5 if trouble == "wide" else 1
    y = np.random.default_rng(0).normal(size=(len(t), dim))
    model = NeuralFDE(MLP([dim, 4, dim]), MLP([1, 3, 1]) if trouble == "varies" else 0.8)
    history = quietly(model, t, y, 3)
    assert history.stage == ["joint"] * 3
    assert history.alpha[0] != history.alpha[-1]
    assert "not identified" in str(history)


def test_a_fixed_order_stays_and_the_weights_converge():
    t, model = np.linspace(0, 1, 200), NeuralFDE(Linear(0.3), 0.5, learn_alpha=False)
    history = quietly(model, t, relaxation(t), 200)
    assert model.alpha.item() == 0.5
    assert model.f.rate.item() == pytest.approx(1, abs=1e-3)
    assert len(history) < 200 and "converged" in str(history)


def test_a_learnt_order_settles_on_its_bound():
    t, model = np.linspace(0, 2, 50), NeuralFDE(lambda t, y: -y, 0.7, alpha_bounds=(0, 0.75))
    history = quietly(model, t, np.exp(-t), 20, 0.01, "joint")
    assert max(history.alpha) == model.alpha.item() == 0.75


def test_the_loss_is_over_the_observed_values_of_uneven_driven_trajectories(device):
    rng = np.random.default_rng(0)
    t = np.sort(rng.uniform(0, 2, (3, 12)))
    t[0, 0], y0, level = 0, np.array([[1.0], [2.0], [-1.0]]), np.array([[0.5], [0.0], [3.0]])
    offsets = rng.normal(size=t.shape)
    offsets[rng.random(t.shape) < 0.3] = math.nan
    y = level + (y0 - level) * relaxation(t) + offsets
    inputs = np.broadcast_to(level, t.shape)[..., None]
    model = NeuralFDE(Linear(1.0), 0.5).to(device)
    history = quietly(model, t, y[..., None], 1, strategy="joint", inputs=inputs, y0=y0)
    assert history.loss[0] == pytest.approx(np.nanmean(offsets**2), rel=1e-6)


def test_pretraining_passes_over_missing_samples():
    t = np.linspace(0, 1, 10) ** 2
    y, model = relaxation(t), NeuralFDE(Linear(0.5), 0.5, learn_alpha=False)
    y[[3, 4, 9]] = math.nan
    quietly(model, t, y, 6, 0.03, "pretrain", inputs=0 * t)
    assert model.f.rate.item() == pytest.approx(1, abs=0.1)


def test_pretraining_between_samples_equals_that_with_the_step_named():
    t, y = np.linspace(2, 3, 6), relaxation(np.linspace(0, 1, 6))
    first = quietly(NeuralFDE(Linear(0.99), 0.5), t, y, 3, 1e-3, "pretrain")
    h = 0.2 / int(first.solver.removeprefix("pece with ").removesuffix(" steps a sample"))
    second = quietly(NeuralFDE(Linear(0.99), 0.5, h=h), t, y, 3, 1e-3, "pretrain")
    assert first.loss == pytest.approx(second.loss, rel=1e-9)


@pytest.mark.parametrize("t0", [None, 0.0])
def test_a_start_that_was_not_sampled_is_learnt(t0):
    t, model = np.linspace(0, 2, 40), NeuralFDE(Linear(0.8), 0.5, learn_alpha=False)
    y = np.append(math.nan, relaxation(t[1:]))
    first = 0 if t0 is None else 3
    history = quietly(model, t[first:], y[first:], 100, t0=t0)
    assert history.y0.item() == pytest.approx(1, abs=0.01)


def test_an_order_above_one_is_learnt_from_an_initial_slope():
    t = torch.linspace(0, 5, 200, dtype=torch.float64)
    y, model = fdefast.mittag_leffler(-(t**1.5), 1.5), NeuralFDE(Linear(1.0), alpha_bounds=(0, 2))
    quietly(model, t, y, 20, dy0=0)
    assert model.alpha.item() == pytest.approx(1.5, abs=0.002)


@pytest.mark.parametrize(
    ("rate", "samples", "solver"),
    [(1, 500, "pece on the grid"), (1, 8, "steps a sample"), (300, 50, "adaptive")],
)
def test_the_grid_is_left_where_it_is_too_coarse_or_unstable(rate, samples, solver):
    t = np.linspace(0, 3, samples, dtype=np.float32)
    y = relaxation(t.astype(float), rate)
    history = quietly(NeuralFDE(Linear(float(rate)), 0.5), t, y, 1, strategy="joint")
    assert solver in history.solver
    assert math.sqrt(history.loss[0]) < 0.005 * y.std()


def test_training_goes_on_when_the_model_grows_too_stiff_for_the_grid():
    t, model = np.linspace(0, 3, 100), NeuralFDE(Linear(1.0), 0.5, learn_alpha=False)
    history = quietly(model, t, relaxation(t, 40), 300, 0.5)
    assert history.stopped is None
    assert model.f.rate.item() == pytest.approx(40, rel=0.01)


def test_a_method_that_the_model_names_is_used():
    t, model = np.linspace(0, 1, 5), NeuralFDE(Linear(1.0), 0.5, method="euler")
    expected = error_of(model, t, relaxation(t), torch.ones(1, dtype=torch.float64))
    assert quietly(model, t, relaxation(t), 1, strategy="joint").loss == pytest.approx([expected])


@pytest.mark.parametrize(
    "make",
    [
        lambda model: torch.optim.RMSprop,
        lambda model: functools.partial(torch.optim.SGD, momentum=0.95),
        lambda model: torch.optim.LBFGS(model.parameters(), 1, 3, line_search_fn="strong_wolfe"),
    ],
)
def test_any_optimiser_lowers_the_loss(make):
    t, model = np.linspace(0, 2, 60), NeuralFDE(Linear(0.5), 0.7)
    history = quietly(model, t, relaxation(t), 40, 0.02, "joint", optimizer=make(model))
    assert len(history) == 40
    assert history.loss[-1] < history.loss[0] / 4


def test_weight_decay_does_not_move_an_identified_order():
    t, model = np.linspace(0, 2, 60), NeuralFDE(Linear(0.5))
    history = quietly(model, t, relaxation(t), 5, 0.1, optimizer=torch.optim.AdamW)
    assert history.alpha == [history.estimate.alpha] * 5


def test_a_model_with_dropout_stays_with_adam():
    net = nn.Sequential(nn.Linear(1, 8), nn.Dropout(0.3), nn.Linear(8, 1))
    f, t = Linear(0.0), np.linspace(0, 1, 10)
    f.net, f.forward = net.double(), lambda t, y: net(y)
    history = quietly(NeuralFDE(f, 0.9, learn_alpha=False), t, relaxation(t), 4)
    assert history.stage == ["weights"] * 4
    assert net.training


@pytest.mark.parametrize("strategy", ["joint", "pretrain"])
def test_ctrl_c_in_the_middle_of_a_step_leaves_the_last_good_state(strategy):
    class Interrupted(torch.optim.SGD):
        steps = 0

        def step(self, closure):
            super().step(closure)
            self.steps += 1
            if self.steps == 25:
                model.f.rate.data.fill_(math.nan)
                raise KeyboardInterrupt

    t, model = np.linspace(0, 1, 10), NeuralFDE(Linear(0.5), 0.7, method="pece")
    with pytest.warns(RuntimeWarning, match="interrupted"):
        history = quietly(model, t, relaxation(t), 50, 0.1, strategy, optimizer=Interrupted)
    assert history.stopped == "interrupted"
    assert error_of(model, t, relaxation(t), history.y0) == pytest.approx(history.loss[-1])


@pytest.mark.parametrize("epochs", [1, 30])
def test_a_diverged_step_leaves_the_last_good_state(epochs):
    t, model = np.linspace(0, 1, 50), NeuralFDE(Linear(2.0), 0.5)
    with pytest.warns(RuntimeWarning, match="diverged.*smaller lr"):
        history = quietly(model, t, relaxation(t), epochs, 500, "joint", optimizer=torch.optim.SGD)
    assert history.stopped == "diverged"
    assert (model.f.rate.item(), model.alpha.item()) == (2.0, 0.5)


def test_a_model_that_cannot_be_solved_at_the_start_raises():
    with pytest.raises(fdefast.SolverError, match="before any training"):
        quietly(NeuralFDE(lambda t, y: y * y, 0.7), np.arange(10.0), np.ones(10), strategy="joint")


def test_the_history_plots_itself_and_the_bar_and_callback_follow_it(tmp_path, capsys):
    t, seen = np.linspace(0, 1, 10), []
    model, y = NeuralFDE(MLP([2, 3, 2]), [0.5, 0.9]), np.column_stack([t, 1 - t])
    history = train(model, t, y, 3, strategy="pretrain", callback=lambda h: seen.append(len(h)))
    assert seen == [1, 2, 3]
    assert "3/3" in capsys.readouterr().err
    loss, order, gradient = history.plot(tmp_path / "history.png").axes
    assert list(loss.lines[0].get_ydata()) == history.loss
    assert list(order.lines[1].get_ydata()) == [pair[1] for pair in history.alpha]
    assert list(gradient.lines[0].get_ydata()) == [pair[0] for pair in history.alpha_grad]
    assert (tmp_path / "history.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": MLP([1, 1])}, "must be a NeuralFDE"),
        ({"model": NeuralFDE(torch.mul, learn_alpha=False)}, "nothing to learn"),
        ({"model": NeuralFDE(MLP([1, 1]), [0.5, 0.5])}, "each of the 1 states"),
        ({"model": NeuralFDE(MLP([1, 1]), alpha_bounds=(0, 2))}, "dy0"),
        ({"strategy": "best"}, "strategy must be one of"),
        ({"epochs": 2.5}, "epochs"),
        ({"lr": -1}, "lr"),
        ({"clip": 0}, "clip"),
        ({"threshold": math.nan}, "threshold"),
        ({"optimizer": "adam"}, "optimizer"),
        ({"y": [1, 2]}, "y must be"),
    ],
)
def test_bad_arguments_are_named(change, message):
    arguments = {"model": NeuralFDE(MLP([1, 1])), "t": [0, 1, 2], "y": [1, 2, 3]}
    with pytest.raises((ValueError, TypeError), match=message):
        quietly(**arguments | change)


def test_the_demo_recovers_the_order_on_the_compiled_path(tmp_path, capsys):
    _demo.run(tmp_path / "demo.png")
    printed = capsys.readouterr().out
    assert float(printed.split("Learnt order: ")[1].split()[0]) == pytest.approx(0.6, abs=0.02)
    assert "compiled loop" in printed
    assert (tmp_path / "demo.png").stat().st_size > 10_000
