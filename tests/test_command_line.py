"""From a file to a result, as a user types it."""

import json
import subprocess
import sys

import numpy as np
import pytest
import scipy.special

import fdefast
from fdefast._cli import main


@pytest.fixture
def data(tmp_path):
    """D^0.5 u = 2 - u from u(0) = 0, with a little noise, as a German spreadsheet saves it."""
    t = np.linspace(0, 1, 121)[1:] ** 2 * 9
    u = 2 - 2 * scipy.special.erfcx(np.sqrt(t)) + np.random.default_rng(0).normal(0, 1e-4, len(t))
    rows = [f"{a:.9f};{b:.6f}".replace(".", ",") for a, b in zip(t, u, strict=True)]
    path = tmp_path / "creep.csv"
    path.write_text("\n".join(["Probe 3", "Zeit;Dehnung $x^$", *rows]), encoding="cp1252")
    return path


def run(command, data):
    plot, result = data.with_suffix(".png"), data.with_suffix(".json")
    assert (
        main([command, str(data), "--start", "0", "--plot", str(plot), "--json", str(result)]) == 0
    )
    assert plot.read_bytes().startswith(b"\x89PNG")
    return result


def test_discover_prints_and_saves_the_equation(capsys, data):
    (equation,) = fdefast.Discovery.from_json(run("discover", data)).equations
    assert equation.alpha == pytest.approx(0.5, abs=0.01)
    assert equation.terms == pytest.approx({"1": 2, "u": -1}, abs=0.05)
    printed = capsys.readouterr().out
    assert "u = column 2 (Dehnung $x^$)\n120 rows used, 0 dropped" in printed
    assert str(equation) in printed


def test_order_prints_and_saves_the_estimate(capsys, data):
    saved = json.loads(run("order", data).read_text())
    assert saved["alpha"] == pytest.approx(0.5, abs=0.02)
    assert saved["interval"][0] <= saved["alpha"] <= saved["interval"][1]
    assert f"order {saved['alpha']:.4f}" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--start", "1"], "--from"),
        (["--value", "stress"], "no column"),
        (["--to", "0.002"], "at least 8 values"),
        (["--period", "3"], "--space"),
        (["--plot", "missing/folder.png"], "folder that exists"),
        (["--plot", "picture.txt"], "must end in"),
        (["--json", "creep.csv"], "overwrite"),
    ],
)
def test_an_error_is_one_line_and_loses_nothing(capsys, monkeypatch, data, options, cause):
    monkeypatch.chdir(data.parent)
    before = data.read_bytes()
    assert main(["discover", str(data), *options]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line
    assert data.read_bytes() == before


def test_a_missing_file_is_named(capsys):
    assert main(["order", "nowhere.csv"]) == 1
    assert "nowhere.csv" in capsys.readouterr().err


def test_info_says_what_will_run(capsys):
    assert main(["info"]) == 0
    assert "CUDA kernels:" in capsys.readouterr().out


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "fdefast", "discover", "--help"]
    finished = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--where" in finished.stdout
    assert not any(name in finished.stderr for name in ("torch", "numpy", "pandas"))


def test_every_public_name_can_be_imported():
    assert set(fdefast.__all__) == {*fdefast._MODULES, *fdefast._HOMES}
    assert all(getattr(fdefast, name) for name in fdefast.__all__)


def test_a_closed_pipe_loses_no_result(monkeypatch, data):
    def write(text):
        if text.startswith("order"):
            raise BrokenPipeError

    monkeypatch.setattr(sys.stdout, "write", write)
    result = data.with_suffix(".json")
    assert main(["order", str(data), "--json", str(result)]) == 1
    assert "alpha" in json.loads(result.read_text())
