"""A problem's right values and gradients, and the errors that the contract allows in them."""

import functools
import hashlib
import pickle
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from .collocation import Collocation
from .operations import STEP, perturb
from .problem import Problem

LEVELS = 4
MARGIN = 0.1  # two resolutions must agree to this share of the allowed error
ROUNDINGS = 100  # in the floor under a gradient's allowed error


@dataclass(frozen=True)
class Expected:
    value: np.ndarray
    bound: np.ndarray  # on the error, by the contract
    floor: float = 0.0  # what rounding alone may cost
    uncertainty: np.ndarray | float = 0.0  # the change from the previous resolution

    @property
    def allowed(self) -> np.ndarray:
        return np.maximum(self.bound, self.floor)

    @property
    def certain(self) -> bool:
        return bool(np.all(self.uncertainty <= MARGIN * self.allowed))


Reference = dict[str, Expected]  # "y", and the gradient of each learnt tensor


def _by_formula(problem: Problem, tensors: dict) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    times, equation = problem.elapsed, problem.equation
    probes = times[-1] * np.r_[np.linspace(0, 1, 49), np.geomspace(1e-6, 0.01, 5)]
    t = np.r_[times, probes, np.clip(equation.breakpoints, 0, times[-1])][None, :, None]
    p = perturb(tensors, problem.learnt, 1)
    count = sum(tensors[name].size for name in problem.learnt)
    for level in range(LEVELS):
        y = equation.formula(t, p, level)
        y = np.broadcast_to(y, (1 + count, *y.shape[1:]))
        states = np.concatenate([y[:1].real, y[1:].imag / STEP]).transpose(1, 2, 0)
        yield states[: len(times)], np.abs(states).max(0)


def _by_collocation(problem: Problem, tensors: dict) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    solver = Collocation(problem.equation, tensors, problem.learnt, problem.elapsed)
    # What starts at zero has no size of its own at first, so a rough solve lends it one.
    sizes = 0.1 * solver.solve(1e-2, 1e-1, shortest=0.01)[1] * (solver.y0 == 0)
    for level in range(LEVELS):
        tolerances = np.array([problem.value_tolerance, problem.gradient_tolerance])
        yield solver.solve(*np.maximum(tolerances / 5 / 30**level, 1e-13 / 2**level), sizes)


def _expectations(problem: Problem, states: np.ndarray, peaks: np.ndarray) -> Reference:
    """From states as (batch, times, components, columns) and their peaks over the solve."""
    expected = {"y": Expected(states[..., 0], problem.value_tolerance * peaks[:, None, :, 0])}
    terms = problem.weights[..., None] * states
    decayed = (np.abs(problem.weights).max(1)[..., None] * peaks).max(1)
    by_row = np.array([terms.sum((1, 2)), np.maximum(np.abs(terms).sum((1, 2)), decayed)])
    first = 1
    for name in problem.learnt:
        tensor, has_rows = problem.equation.tensors[name], problem.equation.has_rows(name)
        count = tensor[0].size if has_rows else tensor.size
        own = by_row[..., first : first + count]
        gradient, size = own if has_rows else own.sum(1)
        expected[name] = Expected(
            gradient.reshape(tensor.shape),
            problem.gradient_tolerance * np.abs(gradient).max(),
            ROUNDINGS * float(np.finfo(problem.dtype).eps) * size.max(),
        )
        first += count
    return expected


def make_reference(problem: Problem) -> Reference:
    """Raises the resolution until two in a row agree, or until rounding stops it."""
    equation = problem.equation
    method = _by_formula if equation.formula else _by_collocation
    rows = [
        method(
            problem, {n: v[i] if equation.has_rows(n) else v for n, v in equation.tensors.items()}
        )
        for i in range(len(problem.weights))
    ]
    levels = (
        _expectations(problem, *map(np.array, zip(*level, strict=True)))
        for level in zip(*rows, strict=True)
    )
    with np.errstate(all="ignore"):
        reference = next(levels)
        for finer in levels:
            reference = {
                name: Expected(e.value, e.bound, e.floor, np.abs(e.value - reference[name].value))
                for name, e in finer.items()
            }
            if all(expected.certain for expected in reference.values()):
                break
    return reference


@functools.cache
def _source_digest() -> str:
    sources = sorted(Path(__file__).parent.glob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:12]


def cached_reference(problem: Problem, folder: Path) -> Reference:
    """As `make_reference`, kept in `folder` for as long as this package is unchanged."""
    path = folder / _source_digest() / f"{problem.name}.pickle"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(pickle.dumps(make_reference(problem)))
    return pickle.loads(path.read_bytes())
