"""What a new process waits for: the import, first calls, and the command line."""

import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

from fdefast import datasets

from .harness import duration, print_table, seconds

_SETTING = """
import time, torch
t, y0, alpha = torch.linspace(0, 1, 101), torch.ones(1, 1), torch.tensor(0.7, requires_grad=True)
net = torch.nn.Sequential(torch.nn.Linear(1, 9), torch.nn.Tanh(), torch.nn.Linear(9, 1))
f, curve = lambda t, y: net(y), 1 / (1 + t**0.7) + 0.001 * (99 * t).sin()
start = time.perf_counter()
import {}
{}
print(time.perf_counter() - start)
"""
FIRST_CALLS = {
    "solve": "fdefast.solve(f, t, y0, alpha).sum().backward()",
    "solve, pece": "fdefast.solve(f, t, y0, alpha, 0.01).sum().backward()",
    "FDEint, for comparison": "FDEint.FDEint(f, t, y0, alpha).sum().backward()",
    "caputo": "fdefast.caputo(torch.sin, t, alpha).sum().backward()",
    "sampled.caputo": "fdefast.sampled.caputo(curve, t, alpha).sum().backward()",
    "mittag_leffler": "fdefast.mittag_leffler(-t, alpha).sum().backward()",
    "fit": "fdefast.fit(lambda t, y, p: -p['k'] * y, t, curve, {'k': 1.0})",
    "train, 100 epochs": "fdefast.train(fdefast.NeuralFDE(f), t, curve, 100, progress=False)",
    "estimate_order": "fdefast.estimate_order(t, curve)",
    "discover": "fdefast.discover(t, curve)",
}


def python(*arguments: object) -> str:
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, check=True, text=True).stdout


def first_calls() -> None:
    def cost(call: str) -> float:
        program = _SETTING.format(call.partition(".")[0], call)
        return min(float(python("-c", program).split()[-1]) for _ in range(2))

    rows = [[name, duration(cost(call))] for name, call in FIRST_CALLS.items()]
    print_table("The import and the first call, once torch is loaded", ["call", "time"], rows)


def command_line(folder: Path) -> None:
    def cost(*arguments: object) -> str:
        return duration(seconds(partial(python, *arguments), budget=0))

    def command(*arguments: object) -> str:
        return cost("-m", "fdefast", *arguments)

    plot = ("--plot", folder / "plot.png")
    rows = [
        ["python -c 'import torch', for comparison", cost("-c", "import torch")],
        ["fdefast --help", command("--help")],
        ["fdefast info", command("info")],
        ["fdefast demo", command("demo", *plot)],
    ]
    for count in (20, 300, 3000, 100_000):
        case, file = datasets.kelvin(count, soil="silt"), folder / "creep.csv"
        np.savetxt(file, np.c_[case.t, case.y], delimiter=",", header="time,strain", comments="")
        for name in ("order", "discover"):
            spent = command(name, file, "--start", 0, *plot)
            rows.append([f"fdefast {name} --plot, {count:,} rows", spent])
    print_table("The command line", ["command", "time"], rows)


def run(device: str) -> None:
    first_calls()
    with tempfile.TemporaryDirectory() as folder:
        command_line(Path(folder))
