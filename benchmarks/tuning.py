"""How little the default method depends on each of its constants, on the contract's problems.

Each constant is halved and doubled in turn. Every f is compiled, so that the time is the method's.
"""

import dataclasses
import itertools
import statistics
from collections.abc import Iterator

from fdefast._solver import tuning

from .contract import MAY_REFUSE, SEED, Verdict, judge, with_references
from .harness import print_table

COUNT = 340


def variations() -> Iterator[tuple[str, float, list[tuning.Tuning]]]:
    default = tuning.Tuning()
    for group in ("steps", "checks"):  # these problems are too small for the explicit attempt
        constants = getattr(default, group)
        for name, value in constants._asdict().items():
            moved = [constants._replace(**{name: type(value)(value * x)}) for x in (0.5, 2)]
            yield name, value, [default._replace(**{group: x}) for x in moved]


def run(device: str) -> None:
    drawn = itertools.islice(with_references(SEED + 1), COUNT)
    cases = [(dataclasses.replace(p, native=None), x) for p, x in drawn if p.family != MAY_REFUSE]

    def judged(constants: tuning.Tuning) -> list[Verdict]:
        tuning.TUNING = constants
        try:
            return [judge(*case, device) for case in cases]
        finally:
            tuning.TUNING = tuning.Tuning()

    def cells(verdicts: list[Verdict]) -> list[object]:
        pairs = zip(verdicts, default, strict=True)
        work = [v.evaluations / d.evaluations for v, d in pairs if v.evaluations and d.evaluations]
        worst = max(max(v.value_ratio, v.gradient_ratio) for v in verdicts)
        missed = sum(v.status != "within" for v in verdicts)
        return [f"{statistics.geometric_mean(work):.2f}", f"{worst:.2g}", missed]

    default = judged(tuning.Tuning())
    rows = [["none", "", *cells(default), "", "", ""]]
    for name, value, (halved, doubled) in variations():
        rows.append([name, value, *cells(judged(halved)), *cells(judged(doubled))])
    columns = ["evaluations", "worst error", "outside or refused"]
    header = [f"{change}: {column}" for change in ("Halved", "Doubled") for column in columns]
    print_table(f"{len(cases)} problems", ["Constant", "Value", *header], rows)
