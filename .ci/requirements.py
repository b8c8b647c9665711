"""Prints requirements from pyproject.toml, one to a line: `requirements.py lint` or `lowest`."""

import re
import sys
import tomllib
from pathlib import Path

TORCH = "torch==2.13.0"  # the version of the published benchmarks
NEED_NUMPY_2 = {"pycaputo", "pymittagleffler"}  # the tests that compare with them skip


def name_of(requirement: str) -> str:
    return re.split(r"[^\w.-]", requirement)[0]


project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
extras = project["optional-dependencies"]
pins = [TORCH if name_of(r) == "torch" else r.replace(">=", "==") for r in project["dependencies"]]
lowest = pins + [r for r in extras["test"] if name_of(r) not in NEED_NUMPY_2]
print(*{"lint": extras["lint"], "lowest": lowest}[sys.argv[1]], sep="\n")
