"""Does the default `solve` keep its contract on random problems with independent references?

Each component is within rtol of its largest magnitude. Each tensor's gradient is within 10 rtol of
its largest entry, or within sqrt(rtol) / 10 if that is more and f has kinks in y. A gradient that
cancels, or has decayed, to the rounding of its own terms is held to that rounding.

`python -m benchmarks.contract --help` tells how to run other seeds, one family or one problem.
"""

import argparse
import contextlib
import dataclasses
import itertools
import signal
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch

import fdefast
from fdefast._solver import adaptive, tuning

from .harness import print_table, verdict
from .problems import (
    FAMILIES,
    Problem,
    Reference,
    cached_reference,
    family_of,
    make_problem,
    make_reference,
)
from .problems.operations import TORCH

SEED, COUNT = 20270204, 2000  # never develop on this seed
EXPLICIT_SEED = 20270604  # nor on this
MOST_REFUSED = 0.02
MAY_REFUSE = "right_or_refused"  # the family that the manual says may raise
TIME_LIMIT = 20.0  # seconds of the processor's time for one problem


@dataclasses.dataclass(frozen=True)
class Verdict:
    """A ratio is an error over what the contract allows."""

    status: str  # "within", "outside", "refused", or "broken" for any other error or a hang
    seconds: float
    value_ratio: float = 0.0
    gradient_ratio: float = 0.0
    tensor: str | None = None  # that has the worst gradient
    steps: int | None = None
    evaluations: int | None = None
    compiled: bool | None = None
    floor_decides: bool = False
    uncertain: bool = False  # the reference is not ten times better than the contract
    message: str = ""

    def __str__(self) -> str:
        if self.message:
            return f"{self.status} after {self.seconds:.3g} s: {self.message}"
        return (
            f"{self.status}: values {self.value_ratio:.3g}, gradients {self.gradient_ratio:.3g} "
            f"({self.tensor}); {'compiled' if self.compiled else 'called'}, {self.steps} steps, "
            f"{self.evaluations} evaluations, {self.seconds:.3g} s"
            + "; the floor decides" * self.floor_decides
            + "; uncertain reference" * self.uncertain
        )


def solve(problem: Problem, device: str = "cpu") -> dict[str, np.ndarray]:
    """What fdefast gives for "y", and for the gradient of each learnt tensor."""
    like = {"dtype": getattr(torch, problem.dtype), "device": device}
    tensors = {
        name: torch.tensor(value, requires_grad=name in problem.learnt, **like)
        for name, value in problem.equation.tensors.items()
    }
    start, alpha = float(problem.times[0]), tensors["alpha"]

    def f(t, y, u=None):
        p = SimpleNamespace(**tensors | {"u": u})
        return problem.equation.f(TORCH, t - start if start else t, y, p)

    y = fdefast.solve(
        f,
        torch.tensor(problem.times, dtype=getattr(torch, problem.time_dtype), device=device),
        tensors["y0"],
        alpha if alpha.requires_grad or alpha.numel() > 1 else alpha.item(),
        rtol=problem.rtol,
        u=tensors.get("u"),
        dy0=tensors.get("dy0"),
        native=problem.native,
    )
    if y.requires_grad:
        y.backward(torch.tensor(problem.weights, **like))
    results = {"y": y.detach()}
    for name in problem.learnt:
        gradient = tensors[name].grad
        results[name] = torch.zeros_like(tensors[name]) if gradient is None else gradient
    return {name: result.cpu().double().numpy() for name, result in results.items()}


@contextlib.contextmanager
def _time_limit(seconds: float) -> Iterator[None]:
    def interrupt(*_: object) -> None:
        raise TimeoutError(f"no answer in {seconds:g} s")

    previous = signal.signal(signal.SIGPROF, interrupt)
    signal.setitimer(signal.ITIMER_PROF, seconds, 1.0)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, previous)


def _ratio(error: np.ndarray, allowed: np.ndarray) -> float:
    with np.errstate(all="ignore"):
        ratios = np.where(error == 0, 0, error / allowed)
    return float(np.where(np.isnan(ratios), np.inf, ratios).max())


def judge(
    problem: Problem,
    reference: Reference | None = None,
    device: str = "cpu",
    time_limit: float = TIME_LIMIT,
) -> Verdict:
    reference = reference or make_reference(problem)
    start = time.process_time()
    try:
        with _time_limit(time_limit):
            results = solve(problem, device)
    except Exception as error:
        status = "refused" if isinstance(error, fdefast.SolverError) else "broken"
        return Verdict(status, time.process_time() - start, message=repr(error))
    seconds, path = time.process_time() - start, fdefast.last_path()

    ratios, floor_decides = {}, False
    for name, expected in reference.items():
        error = np.abs(results[name] - expected.value)
        if not expected.certain:
            error = np.maximum(error - expected.uncertainty, 0)
        ratios[name] = _ratio(error, expected.allowed)
        floor_decides |= ratios[name] <= 1 < _ratio(error, expected.bound)
    status = "within" if max(ratios.values()) <= 1 else "outside"
    tensor = max(problem.learnt, key=ratios.__getitem__, default=None)
    return Verdict(
        status,
        seconds,
        value_ratio=ratios["y"],
        gradient_ratio=ratios.get(tensor, 0.0),
        tensor=tensor,
        steps=path.steps,
        evaluations=path.evaluations,
        compiled=path.compiled,
        floor_decides=floor_decides and status == "within",
        uncertain=not all(expected.certain for expected in reference.values()),
    )


def _count(verdicts: Iterable[Verdict], status: str) -> int:
    return sum(v.status == status for v in verdicts)


def report(title: str, judged: Sequence[tuple[str, Verdict]]) -> None:
    """Print the table of (family, verdict) pairs, and whether they meet the targets."""
    groups = {name: [v for family, v in judged if family == name] for name in FAMILIES}
    lenient = groups.pop(MAY_REFUSE)
    strict = list(itertools.chain(*groups.values()))
    groups |= {"all of these": strict, MAY_REFUSE: lenient}
    header = ["Family", "Problems", "Silently outside", "Refused", "Broken"]
    header += ["Worst value", "Worst gradient", "Floor decides", "Seconds"]
    rows = [
        [
            name.replace("_", " "),
            len(group),
            *(_count(group, status) for status in ("outside", "refused", "broken")),
            f"{max(v.value_ratio for v in group):.2g}",
            f"{max(v.gradient_ratio for v in group):.2g}",
            sum(v.floor_decides for v in group),
            f"{sum(v.seconds for v in group):.2f}",
        ]
        for name, group in groups.items()
        if group
    ]
    print_table(f"{title}; errors are over what the contract allows", header, rows)
    every = strict + lenient
    wrong, refused = _count(every, "outside") + _count(every, "broken"), _count(strict, "refused")
    print(f"\nNone outside or broken: {verdict(wrong == 0)}")
    print(f"At most {MOST_REFUSED:.0%} refused: {verdict(refused <= MOST_REFUSED * len(strict))}")
    print(f"References not ten times better than the contract: {sum(v.uncertain for v in every)}")


def with_references(seed: int) -> Iterator[tuple[Problem, Reference]]:
    """A seed's problems, but for the one in thousands on which the reference solver stalls."""
    for index in itertools.count():
        problem = make_problem(seed, index)
        try:
            yield problem, make_reference(problem)
        except ArithmeticError as error:
            print(f"Problem {index} is left out: {error}")


class _NotExplicit(BaseException):
    """It passes through `judge`."""


@contextlib.contextmanager
def only_explicit() -> Iterator[None]:
    """States of any size get the explicit attempt, and one that it does not solve raises."""
    always = tuning.Adams(least_called=1, least_compiled=1)
    with (
        mock.patch.object(tuning, "TUNING", tuning.Tuning(adams=always)),
        mock.patch.object(adaptive, "states_by_collocation", side_effect=_NotExplicit),
    ):
        yield


def explicit_verdicts(
    problems: Iterable[Problem], device: str = "cpu"
) -> Iterator[tuple[Problem, Verdict]]:
    """Of those that the explicit attempt solves."""
    for problem in problems:
        found = None
        with only_explicit(), contextlib.suppress(_NotExplicit, ArithmeticError):
            with contextlib.suppress(fdefast.SolverError):
                solve(dataclasses.replace(problem, learnt=()), device)  # before the dear reference
            found = problem, judge(problem, None, device)
        if found:
            yield found


def run(device: str, *sections: str) -> None:
    """`contract:explicit` judges the explicit attempt, which such small problems never get."""
    if "explicit" in sections:
        problems = (make_problem(EXPLICIT_SEED, index) for index in range(COUNT))
        judged = [(p.family, found) for p, found in explicit_verdicts(problems, device)]
        return report("The explicit attempt", judged)
    pairs = itertools.islice(with_references(SEED), COUNT)
    report("The contract", [(p.family, judge(p, known, device)) for p, known in pairs])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.contract")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--first", type=int, default=0, help="the index to start from")
    parser.add_argument("--family", choices=FAMILIES)
    parser.add_argument("--index", type=int, help="run this problem alone")
    parser.add_argument("--cache", type=Path, help="a folder to keep references in")
    parser.add_argument("--time-limit", type=float, default=TIME_LIMIT)
    parser.add_argument("-v", "--verbose", action="store_true", help="print successes too")
    options = parser.parse_args()
    torch.set_num_threads(1)
    alone = options.index is not None
    wanted = (i for i in itertools.count(options.first) if options.family in (None, family_of(i)))
    judged = []
    for index in [options.index] if alone else itertools.islice(wanted, options.count):
        problem = make_problem(options.seed, index)
        reference = cached_reference(problem, options.cache) if options.cache else None
        result = judge(problem, reference, time_limit=options.time_limit)
        excused = result.status == "refused" and problem.family == MAY_REFUSE
        if alone or options.verbose or not (result.status == "within" or excused):
            print(f"{problem}\n  {result}", flush=True)
        judged.append((problem.family, result))
    if not alone:
        report(f"Seed {options.seed}", judged)


if __name__ == "__main__":
    main()
