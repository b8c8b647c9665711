"""`fdefast demo`: learn an equation and its order from noisy samples."""

import pathlib
import time

import torch

from ._learning.figures import finished, new_figure
from ._learning.history import History
from ._learning.mlp import MLP
from ._learning.model import NeuralFDE
from ._learning.training import train
from ._solver.path import last_path
from .datasets.case_studies import CaseStudy, case_study

_ORDER, _NOISE = 0.6, 0.03


def run(plot: pathlib.Path) -> None:
    case = case_study(1, _ORDER, noise=_NOISE)
    print(
        f"Data: {len(case.t)} samples of D^{_ORDER} y = -y, with {_NOISE:.0%} noise.\n"
        "The model is told y(0) alone: its f is a network, and its order starts at 0.99."
    )
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        model = NeuralFDE(MLP([1, 10, 1], "tanh"), alpha=0.99)
    began = time.perf_counter()
    history = train(model, case.t, case.y, y0=case.y0)
    seconds, path = time.perf_counter() - began, last_path()
    with torch.no_grad():
        prediction = model(case.t_test, history.y0).flatten()
        print(*history.notes, sep="\n")
        print(f"Learnt order: {model.alpha.item():.4f} (true: {_ORDER})")
        error = (prediction - case.y_test).square().mean()
        print(f"Mean squared error up to t = {case.t_test[-1]:g}, past the data: {error:.1e}")
        print(f"Ran on: {path}, {history.solver}; {len(history)} epochs in {seconds:.1f} s")
        _draw(case, model, prediction, history, plot)
    print(f"Saved {plot}")


def _draw(
    case: CaseStudy,
    model: NeuralFDE,
    prediction: torch.Tensor,
    history: History,
    path: pathlib.Path,
) -> None:
    figure = new_figure(path, 12, 3.6)
    solution, slope, loss = figure.subplots(1, 3)
    solution.plot(case.t, case.y, ".", color="0.7", label="noisy data")
    states = prediction[:, None]
    solution.plot(case.t_test, prediction, label="learnt")
    solution.plot(case.t_test, case.y_test, "k:", label="true")
    solution.set(xlabel="t", ylabel="y", title="solution")
    slope.plot(states, model.f(case.t_test, states), label="learnt")
    slope.plot(states, case.f(case.t_test, states), "k:", label="true")
    slope.set(xlabel="y", ylabel="f(y)", title="right-hand side")
    loss.semilogy(history.loss, label="training")
    noise = (case.y - case.solution(case.t)).square().mean().item()
    loss.axhline(noise, color="k", linestyle=":", label="the noise's variance")
    loss.set(xlabel="epoch", title="loss")
    for axis in (solution, slope, loss):
        axis.legend()
    path.parent.mkdir(parents=True, exist_ok=True)
    finished(figure, path, f"Learnt order {model.alpha.item():.3f}, true order {case.alpha}")
