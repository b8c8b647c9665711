"""When the explicit methods raise, on random linear systems and graphs.

Nothing here rests on the solver: the scheme's stability comes from the roots of its characteristic
function at each eigenvalue, and the truth from the Mittag-Leffler function of the eigenvalues.
"""

import math
from collections import Counter
from typing import NamedTuple

import numpy as np
import torch

import fdefast

from .harness import print_table, verdict

SEED = 0
KINDS = ["dense", "normal", "oscillator", "uncoupled", "graph", "directed graph"]


class System(NamedTuple):
    """D^alpha y = A y + b on `steps` steps of h. On a graph, A mixes the rows of y."""

    kind: str
    matrix: np.ndarray
    forcing: np.ndarray
    y0: np.ndarray  # (states, copies)
    alpha: float
    h: float
    steps: int
    method: str
    dtype: torch.dtype
    native: bool | None


def random_matrix(random: np.random.Generator, kind: str, alpha: float) -> np.ndarray:
    size = int(random.integers(5, 40) if "graph" in kind else random.integers(1, 7))
    if kind == "dense":
        return random.normal(size=(size, size)) / size**0.5 - random.uniform(0, 2) * np.eye(size)
    if kind == "uncoupled":
        return np.diag(random.uniform(-1, 0.3, size))
    if "graph" in kind:
        edges = random.random((size, size)) < random.uniform(0, 4) / size
        edges |= np.roll(np.eye(size, dtype=bool), 1, axis=1)
        weights = edges * random.uniform(0.5, 1, edges.shape)
        weights = weights + weights.T if kind == "graph" else weights
        degree = weights.sum(1)
        return [
            weights - np.diag(degree),
            weights / degree[:, None] - np.eye(size),
            weights / np.sqrt(np.outer(degree, degree)) - np.eye(size),
        ][random.integers(3)]
    # Pairs of eigenvalues at any angle or, for an oscillator, near the edge of true stability.
    edge = alpha * np.pi / 2 * random.uniform(0.97, 1.1, size)
    angles = edge if kind == "oscillator" else random.uniform(0, np.pi, size)
    values = random.uniform(0.2, 1, size) * np.exp(1j * angles)
    blocks = np.kron(np.diag(values.real), np.eye(2))
    blocks += np.kron(np.diag(values.imag), [[0, 1], [-1, 0]])
    basis = np.linalg.qr(random.normal(size=blocks.shape))[0]
    return basis @ blocks @ basis.T


def random_system(random: np.random.Generator) -> System:
    kind = KINDS[random.integers(len(KINDS))]
    alpha = [random.uniform(0.1, 1), 1.0, random.uniform(1, 2)][random.choice(3, p=[0.7, 0.2, 0.1])]
    h, matrix = 10 ** random.uniform(-2, 0), random_matrix(random, kind, alpha)
    # The largest |eigenvalue| h^alpha: on both sides of the schemes' limits, which are 1 to 2.
    gain = 10 ** random.uniform(-1.3 if kind == "oscillator" else -0.7, 0.7)
    matrix *= gain / h**alpha / np.abs(np.linalg.eigvals(matrix)).max()
    shape = (len(matrix), int(random.integers(1, 4)))
    start = random.choice(["random", "one", "rest"], p=[0.6, 0.2, 0.2])
    y0 = random.normal(size=shape) * (start != "rest")
    y0[1:] *= start != "one"
    forcing = random.normal(size=shape) * (start == "rest" or random.random() < 0.2)
    steps = round(10 ** random.uniform(0, 3))
    method = ["pece", "euler"][random.integers(2)]
    dtype = [torch.float32, torch.float64][random.integers(2)]
    native = False if steps < 50 and random.random() < 0.3 else None
    return System(kind, matrix, forcing, y0, alpha, h, steps, method, dtype, native)


def is_stable(system: System) -> bool:
    """Whether no mode of the scheme grows, or none by more than half over the whole solve.

    A mode that goes as x^-n is a root of the characteristic function in the unit disc, and the
    function's winding number on a circle counts the roots inside.
    """
    a, count = system.alpha, 1 << max(12, (64 * system.steps).bit_length())
    k = np.arange(count + 0.0)
    earlier, radius = np.maximum(k - 1, 0), math.exp(-26 / count)
    rectangle = (k**a - earlier**a) / math.gamma(a + 1)
    trapezoid = ((k + 1) ** (a + 1) - 2 * k ** (a + 1) + earlier ** (a + 1)) / math.gamma(a + 2)
    newest, trapezoid[0] = trapezoid[0], 0
    predictor, corrector = (np.fft.fft(weights * radius**k) for weights in (rectangle, trapezoid))
    for z in np.linalg.eigvals(system.matrix) * system.h**a:
        feedback = predictor if system.method == "euler" else corrector + newest * z * predictor
        values = 1 - z * feedback
        if abs(np.angle(values / np.roll(values, 1)).sum()) > np.pi:
            return False
    return True


def true_peak(system: System) -> float:
    values, vectors = np.linalg.eig(system.matrix)
    power = (system.h * np.arange(system.steps + 1.0))[:, None] ** system.alpha
    z = torch.from_numpy(power * values.astype(complex))
    free, forced = (
        fdefast.mittag_leffler(z, system.alpha, beta).numpy() for beta in (1.0, 1 + system.alpha)
    )
    y0, forcing = (np.linalg.solve(vectors, x) for x in (system.y0, system.forcing))
    with np.errstate(all="ignore"):
        modes = free[..., None] * y0 + (power * forced)[..., None] * forcing
        return float(np.nan_to_num(np.abs(vectors @ modes).max(), nan=np.inf))


def solved_peak(system: System, device: str) -> float | None:
    """None if the solver refuses."""
    a, b, y0 = (torch.tensor(x, dtype=system.dtype, device=device) for x in system[1:4])
    if "graph" not in system.kind:
        a, b, y0 = a.T, b.T, y0.T

    def f(t: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        return (a @ y if "graph" in system.kind else y @ a) + b

    t = system.h * np.arange(system.steps + 1)
    options = {"method": system.method, "native": system.native, "dy0": 0}
    try:
        return fdefast.solve(f, t, y0, system.alpha, **options).abs().max().item()
    except fdefast.SolverError:
        return None


def outcome(system: System, device: str) -> str:
    peak = solved_peak(system, device)
    if peak is None:
        return "stable, refused" if is_stable(system) else "unstable, refused"
    if peak > 10 * true_peak(system):
        return "returned, ten times too large"
    return "stable, returned" if is_stable(system) else "unstable, returned within ten times"


def study(count: int, seed: int, device: str = "cpu") -> Counter[str]:
    random = np.random.default_rng(seed)
    return Counter(outcome(random_system(random), device) for _ in range(count))


def run(device: str) -> None:
    counts = study(1000, SEED, device)
    allowed = ["stable, returned", "unstable, returned within ten times", "unstable, refused"]
    rows = [[name, counts[name], ""] for name in allowed]
    for name in ("stable, refused", "returned, ten times too large"):
        rows.append([name, counts[name], f"0 {verdict(not counts[name])}"])
    print_table("The explicit methods on 1,000 linear systems", ["outcome", "runs", "target"], rows)
