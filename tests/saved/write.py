"""Writes the files that every later release must open: `python write.py FOLDER`.

Run it with a release installed, into a folder named for that version, and never again for that one.
"""

import json
import sys
from pathlib import Path

import numpy as np
import torch

import fdefast
from fdefast import datasets


def discoveries():
    """Each with the arguments of `simulate` whose results are kept."""
    creep = datasets.kelvin(30)
    yield "curve", fdefast.discover(creep.t, creep.y, t0=0, y0=0), [{}, {"t": [1, 20]}]

    t = np.linspace(0, 8, 40)
    drive = np.sin(t)[None, :, None]
    y = fdefast.solve(
        lambda t, y, u: u - y @ y.new_tensor([[1, -1], [0, 0.5]]), t, [1.0, 0.0], 0.7, u=drive
    )
    y = y[0].numpy() + 0.002 * np.random.default_rng(0).standard_normal((40, 2))
    found = fdefast.discover(
        t, y.round(4), inputs=drive[0], names=["a", "b"], library=["a", "b", "v"]
    )
    yield "driven_curves", found, [{}, {"t": [1, 5], "y0": [2, 1]}]

    t, x, u, period = datasets.advection_diffusion(0.02)
    found = fdefast.discover(t[::10], u[::10, ::3].round(4), x=x[::3], period=period)
    yield "periodic_field", found, [{"t": [1, 20], "x": [3, 9.5, 14, 25]}]

    t, x, u, _ = datasets.bounded_field(0.02)
    found = fdefast.discover(t[::8], u[::8, ::4].round(4), x=x[::4])
    inside = {"x": [2, 6, 11]}
    yield "bounded_field", found, [{"t": [1, 5]} | inside, {"t": [30], "edges": [0, 1]} | inside]

    found = fdefast.discover_walk(datasets.levy_walk(600, beta=1.5).round(3))
    yield "walk", found, [{"t": [1, 4], "x": [-2, 0, 1, 6]}, {"t": [1, 2, 5], "tracks": 2}]


def write(folder):
    folder.mkdir()
    expected = {}
    for name, found, calls in discoveries():
        assert found.adequate, found
        found.to_json(folder / f"{name}.json")
        results = [found.simulate(**call).tolist() for call in calls]
        expected[name] = {"calls": calls, "results": results}

    creep = datasets.kelvin(30)
    fdefast.estimate_order(creep.t, creep.y, t0=0).to_json(folder / "order.json")
    expected["order"] = {"t": creep.t.tolist(), "y": creep.y.tolist(), "t0": 0}

    torch.manual_seed(0)
    for name, alpha in (("model", [0.6, 1.0]), ("varying_model", fdefast.MLP([1, 3, 1]))):
        model = fdefast.NeuralFDE(fdefast.MLP([2, 5, 2], "tanh", time=True), alpha).double()
        torch.save(model.state_dict(), folder / f"{name}.pt")
        call = {"t": [0, 0.5, 2], "y0": [1, -1]}
        expected[name] = {"call": call, "result": model(**call).tolist()}
    (folder / "expected.json").write_text(json.dumps(expected))


if __name__ == "__main__":
    write(Path(sys.argv[1]))
