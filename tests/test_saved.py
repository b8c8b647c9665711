"""What earlier releases saved opens whole, and gives what it gave then. See saved/write.py."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import fdefast
from fdefast import MLP, Discovery, NeuralFDE

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("saved/*/expected.json"))
pytestmark = pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)
# Each simulator has a tolerance of its own, as a share of the largest value.
DISCOVERIES = {
    "curve": 1e-6,
    "driven_curves": 1e-6,
    "periodic_field": 1e-4,
    "bounded_field": 1e-4,
    "walk": 1e-8,
}


def read(release, name):
    return json.loads((release / f"{name}.json").read_text(encoding="utf-8"))


def assert_holds_all_of(saved, now):
    """A later release may add entries."""
    if isinstance(saved, dict):
        for key, value in saved.items():
            assert_holds_all_of(value, now[key])
    elif isinstance(saved, list):
        for pair in zip(saved, now, strict=True):
            assert_holds_all_of(*pair)
    else:
        assert now == saved


@pytest.mark.parametrize("name", ["curve", "bounded_field", "walk"])
def test_each_kind_of_discovery_opens_as_the_first_call_of_a_process(release, name):
    path = release / f"{name}.json"
    code = "import sys, fdefast; print(fdefast.Discovery.from_json(sys.argv[1]).to_json())"
    done = subprocess.run([sys.executable, "-c", code, path], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert_holds_all_of(read(release, name)["setting"], json.loads(done.stdout)["setting"])


@pytest.mark.parametrize("name", DISCOVERIES)
def test_a_discovery_opens_whole_and_simulates_as_it_did(release, name):
    found, saved = Discovery.from_json(release / f"{name}.json"), read(release, name)
    del saved["version"]
    assert_holds_all_of(saved, json.loads(found.to_json()))
    assert str(found.equations[0]) in found.summary()
    expected = read(release, "expected")[name]
    for call, result in zip(expected["calls"], expected["results"], strict=True):
        tolerance = DISCOVERIES[name] * np.abs(result).max()
        np.testing.assert_allclose(found.simulate(**call), result, rtol=0, atol=tolerance)


def test_an_order_estimate_is_written_as_it_was(release):
    saved = read(release, "order")
    now = json.loads(fdefast.estimate_order(**read(release, "expected")["order"]).to_json())
    for key in ("format", "identified", "adequate"):
        assert now[key] == saved[key]
    for key in ("alpha", "interval", "y0"):
        assert now[key] == pytest.approx(saved[key], abs=1e-3)
    assert now.keys() >= saved.keys()


@pytest.mark.parametrize("name", ["model", "varying_model"])
def test_a_state_dict_opens_and_predicts_as_it_did(release, name):
    alpha = MLP([1, 3, 1]) if name == "varying_model" else [0.5, 0.5]
    model = NeuralFDE(MLP([2, 5, 2], "tanh", time=True), alpha).double()
    model.load_state_dict(torch.load(release / f"{name}.pt"), strict=True)
    expected = read(release, "expected")[name]
    np.testing.assert_allclose(model(**expected["call"]).detach(), expected["result"], atol=1e-6)
