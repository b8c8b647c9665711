"""The training paper's four case studies under every strategy, beside its tables and FDEint.

The paper is "Methodologies for Improved Optimisation of the Derivative Order and Neural Network
Parameters in Neural FDE Models". Its strategies run with its settings: Adam at 0.0025 for 2,000
epochs, on networks of y alone. Under "identify" the same networks take t too.
"""

import argparse
import functools
import multiprocessing
import pathlib
import statistics
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from FDEint import FDEint

import fdefast

from .harness import duration, print_table, seconds, verdict

PAPER_STRATEGIES = ("joint", "clip", "pretrain")
STRATEGIES = (*PAPER_STRATEGIES, "identify")
LEARNING_RATE = 2.5e-3
NETWORKS = {
    1: ([1, 10, 1], "relu"),
    2: ([1, 10, 1], "relu"),
    3: ([1, 128, 128, 1], ["elu", "tanh"]),
    4: ([1, 64, 64, 1], "relu"),
}
# By case and true order (in case 2, initial order): the paper's means of the training loss, the
# test error and the learnt order, each for its three strategies. Tables 2-8, 10-12 and 14-16.
PAPER = {
    (1, 0.4): ((9e-5, 1.2e-4, 8e-5), (1.6e-4, 1.4e-4, 1.5e-4), (0.6005, 0.7919, 0.5502)),
    (1, 0.5): ((3e-5, 1.3e-4, 1e-4), (4e-5, 1.7e-4, 2.1e-4), (0.6896, 0.8326, 0.4724)),
    (1, 0.8): ((3e-5, 3e-5, 1e-5), (1.1e-4, 1.3e-4, 3e-5), (0.9454, 0.9563, 0.8810)),
    (1, 0.99): ((1e-6, 1e-5, 1e-6), (1e-5, 1.8e-4, 2e-5), (0.9828, 0.9798, 0.9866)),
    (2, 0.5): ((0.06145, 0.04641, 0.04389), (2.14055, 2.38629, 2.52741), (0.5821, 0.6054, 0.6601)),
    (2, 0.99): ((0.04123, 0.03501, 0.02351), (2.25334, 1.50545, 0.46576), (0.9931, 0.9933, 0.992)),
    (3, 0.5): ((1.4e-4, 1.7e-4, 1e-4), (1.69e-3, 1.81e-3, 1.19e-3), (0.9782, 0.9802, 0.9749)),
    (3, 0.8): ((2e-5, 1e-5, 1e-6), (6.1e-4, 6.1e-4, 2.9e-4), (0.9885, 0.9887, 0.9884)),
    (3, 0.99): ((1e-6, 1e-6, 1e-5), (3.3e-4, 3.3e-4, 1.5e-4), (0.9904, 0.9904, 0.9896)),
    (4, 0.5): ((2e-5, 1.1e-4, 1.8e-4), (0.02113, 0.02439, 0.02711), (0.9954, 0.9968, 0.9972)),
    (4, 0.8): ((4e-5, 2e-5, 5.83e-3), (0.01427, 0.01486, 0.0324), (0.9961, 0.9953, 0.9903)),
    (4, 0.99): ((4e-5, 5e-5, 2e-4), (0.02081, 0.00943, 0.03506), (0.9956, 0.9963, 0.9973)),
}


class Result(NamedTuple):
    loss: float
    test_error: float
    alpha: float
    seconds: float
    prediction: np.ndarray
    history: fdefast.History


Results = dict[str, list[Result]]  # by strategy, one for each seed


def trained(number: int, alpha: float, device: str, job: tuple[str, int]) -> Result:
    strategy, seed = job
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    case = fdefast.datasets.case_study(number, alpha)
    network = fdefast.MLP(*NETWORKS[number], time=strategy == "identify")
    model = fdefast.NeuralFDE(network, alpha if number == 2 else 0.99).to(device)
    began = time.process_time()
    history = fdefast.train(model, case.t, case.y, 2000, LEARNING_RATE, strategy, progress=False)
    spent = time.process_time() - began
    if history.stopped == "interrupted":
        raise KeyboardInterrupt
    with torch.no_grad():
        fit, prediction = (model(t, history.y0).flatten().cpu() for t in (case.t, case.t_test))
    errors = [(a - b).square().mean().item() for a, b in ((fit, case.y), (prediction, case.y_test))]
    history.y0 = history.y0.cpu()  # it goes to another process
    return Result(*errors, model.alpha.item(), spent, prediction.numpy(), history)


def study_table(number: int, results: dict[float, Results]) -> None:
    rows = []
    for alpha, by_strategy in results.items():
        for strategy, runs in by_strategy.items():
            row = [alpha, strategy, len(runs)]
            for column, style in enumerate((".1e", ".1e", ".4f")):
                values = [run[column] for run in runs]
                paper = dict(zip(PAPER_STRATEGIES, PAPER[number, alpha][column], strict=True))
                row.append(f"{np.mean(values):{style}} +- {np.std(values):{style}}")
                row.append(f"{paper[strategy]:{style}}" if strategy in paper else "")
            stages = [run.history.stage.count("pretrain") for run in runs]
            remarks = [f"{statistics.mean(stages):.0f} epochs of pre-training"] * any(stages)
            remarks += {"diverged" for run in runs if run.history.stopped}
            rows.append(
                [*row, duration(np.mean([run.seconds for run in runs])), ", ".join(remarks)]
            )
    first = "initial order" if number == 2 else "true order"
    header = [first, "strategy", "seeds", "loss", "paper", "test error", "paper", "order", "paper"]
    print_table(f"Case study {number}: mean +- deviation", [*header, "time", "remarks"], rows)


def target_rows(number: int, results: dict[float, Results]) -> list[list[object]]:
    rows = []
    for alpha, by_strategy in results.items():
        runs, best = by_strategy["identify"], min(PAPER[number, alpha][1])
        error = statistics.median(run.test_error for run in runs)
        miss = max(abs(run.alpha - alpha) for run in runs)
        test_target = f"{best:.2e} {verdict(error <= best)}" if number != 4 else "none"
        order = [f"{miss:.1e}", f"0.002 {verdict(miss <= 0.002)}"] if number != 2 else ["", "none"]
        rows.append([number, alpha, f"{error:.1e}", test_target, *order])
    return rows


def draw(number: int, alpha: float, results: Results, folder: pathlib.Path) -> None:
    """The fit, the loss, the order and its gradient, for each strategy's best run."""
    from matplotlib.figure import Figure

    case = fdefast.datasets.case_study(number, alpha)
    figure = Figure(figsize=(11, 7), layout="constrained")
    figure.suptitle(f"Case study {number}, {'initial' if number == 2 else 'true'} order {alpha}")
    fit, *curves = figure.subplots(2, 2).flat
    for strategy, runs in results.items():
        best = min(runs, key=lambda run: run.loss)
        fit.plot(case.t_test, best.prediction, label=strategy)
        best.history.plot(axes=curves, label=strategy)
    fit.plot(case.t_test, case.y_test, "k:", label="truth")
    fit.axvspan(case.t[-1], case.t_test[-1], color="0.93", label="beyond the training data")
    fit.set(xlabel="t", title="prediction")
    fit.legend()
    if number != 2:
        curves[1].axhline(alpha, color="k", linestyle=":")
    curves[2].set_yscale("symlog", linthresh=1e-4)
    folder.mkdir(parents=True, exist_ok=True)
    figure.savefig(folder / f"case{number}_order{alpha}.png", dpi=110)


def peer_step(case: fdefast.datasets.CaseStudy, device: str) -> Callable[[int | None], None]:
    """A step on FDEint: on the whole trajectory, or of the weights alone on one time."""
    torch.manual_seed(0)
    layers = fdefast.MLP(*NETWORKS[1]).layers
    net = torch.nn.Sequential(layers[0], torch.nn.ReLU(), layers[1]).to(device)
    alpha = torch.tensor(0.99, device=device, requires_grad=True)
    optimizer = torch.optim.Adam([alpha, *net.parameters()], LEARNING_RATE)
    t, y, y0 = (x.to(device, torch.float32) for x in (case.t, case.y, case.y0))

    def step(only_at: int | None) -> None:
        optimizer.zero_grad()
        end, order = (len(t), alpha) if only_at is None else (only_at + 1, alpha.detach())
        misfit = FDEint(lambda t, y: net(y), t[:end], y0, order).flatten() - y[:end]
        (misfit if only_at is None else misfit[-1]).square().mean().backward()
        optimizer.step()
        alpha.detach().clamp_(max=1)

    return step


def speed_table(device: str) -> None:
    case = fdefast.datasets.case_study(1, 0.5)
    step, samples = peer_step(case, device), 10

    def ours(strategy: str, epochs: int) -> None:
        torch.manual_seed(0)
        model = fdefast.NeuralFDE(fdefast.MLP(*NETWORKS[1]), 0.99).to(device)
        fdefast.train(model, case.t, case.y, epochs, LEARNING_RATE, strategy, progress=False)

    joint = seconds(lambda: step(None), device)
    # A whole pre-training epoch on FDEint takes a minute or more, so it is timed on a sample.
    ends = ((np.arange(samples) + 0.5) * (len(case.t) - 1) / samples).round().astype(int).tolist()
    online = seconds(lambda: [step(end) for end in ends], device) * (len(case.t) - 1) / samples
    timings = {
        "joint": (joint, seconds(lambda: ours("joint", 200), device) / 200, 150),
        "pre-training": (online + joint, seconds(lambda: ours("pretrain", 1), device), 100),
    }
    rows = [
        [
            name,
            duration(peer),
            duration(own),
            f"{peer / own:,.0f}x",
            f"{target}x {verdict(peer >= target * own)}",
        ]
        for name, (peer, own, target) in timings.items()
    ]
    title = f"One epoch of case 1 (FDEint's pre-training scaled from {samples} of its steps)"
    print_table(title, ["epoch", "FDEint", "train", "ratio", "target"], rows)


def run(
    device: str,
    cases: Sequence[int] = tuple(NETWORKS),
    strategies: Sequence[str] = STRATEGIES,
    seeds: int = 3,
    plots: pathlib.Path | None = None,
    processes: int = 1,
    speed: bool = True,
) -> None:
    torch.set_num_threads(1)
    if speed:
        speed_table(device)
    jobs = [(strategy, seed) for strategy in strategies for seed in range(seeds)]
    targets = []
    with multiprocessing.get_context("spawn").Pool(processes) as pool:
        for number in cases:
            results = {}
            for alpha in (alpha for case, alpha in PAPER if case == number):
                runs = iter(pool.map(functools.partial(trained, number, alpha, device), jobs, 1))
                results[alpha] = {name: [next(runs) for _ in range(seeds)] for name in strategies}
                if plots:
                    draw(number, alpha, results[alpha], plots)
            study_table(number, results)
            targets += target_rows(number, results) if "identify" in strategies else []
    if targets:
        header = ["case", "order", "median test error", "paper's best", "order's error", "target"]
        print_table('Under "identify"', header, targets)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--cases", type=int, nargs="*", choices=NETWORKS, default=list(NETWORKS))
    parser.add_argument("--strategies", nargs="+", choices=STRATEGIES, default=STRATEGIES)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--plots", type=pathlib.Path, help="a folder to draw the plots in")
    parser.add_argument("--processes", type=int, default=1, help="how many runs at a time")
    parser.add_argument("--no-speed", dest="speed", action="store_false", help="skip the timings")
    run(**vars(parser.parse_args()))
