"""A discovered equation, and a model: one equation for each state."""

from dataclasses import dataclass, field

import numpy as np

from .._learning.arguments import Array
from .spelling import latex_name, latex_sum, number, spell

Interval = tuple[float, float]
PLAUSIBLE = 6.0  # BIC units above the best model, up to which another is a candidate


@dataclass(frozen=True)
class Equation:
    """D_t^alpha state = the sum of `terms`, which maps names to coefficients.

    `beta` is the order of `D_x^beta` and `D_-x^beta`, or None where no term has it. `intervals`
    holds 95 % intervals under "alpha", "beta" and the terms' names.
    """

    state: str
    alpha: float
    terms: dict[str, float]
    beta: float | None = None
    intervals: dict[str, Interval] = field(default_factory=dict)

    def __str__(self) -> str:
        left = f"{self.state}_t" if self.alpha == 1 else f"D_t^{self.alpha:.3f} {self.state}"
        return f"{left} = {self._with_beta(spell(self.terms))}"

    def latex(self) -> str:
        state = latex_name(self.state, self.state)
        left = latex_name(f"{self.state}_t", self.state)
        if self.alpha != 1:
            left = rf"D_{{t}}^{{{self.alpha:.3f}}}\, {state}"
        return f"{left} = {latex_sum(self.terms, self.beta, self.state)}"

    def describe_intervals(self) -> list[str]:
        values = {"alpha": self.alpha, "beta": self.beta} | self.terms
        width = max(map(len, self.intervals), default=0)
        return [
            f"{name:<{width}}  {number(value):>10}  [{low:.5g}, {high:.5g}]"
            for name, (low, high) in self.intervals.items()
            if (value := values.get(name)) is not None
        ]

    def _with_beta(self, text: str) -> str:
        return text if self.beta is None else text.replace("^beta", f"^{self.beta:.3f}")


@dataclass(frozen=True, eq=False)
class Model:
    """A candidate.

    Attributes:
        start: The estimated initial state.
        rms: The root mean square of the data less the simulation.
        score: The information criterion above the best model's. Below 6 is about as good.
        details: What else its simulation needs, as numbers and arrays: edge conditions, say.
    """

    equations: tuple[Equation, ...]
    start: Array = field(default_factory=lambda: np.zeros(0))
    rms: float = float("nan")
    score: float = 0.0
    details: dict[str, Array] = field(default_factory=dict)

    def __str__(self) -> str:
        return "\n".join(map(str, self.equations))

    def __repr__(self) -> str:
        return f"Model({'; '.join(map(str, self.equations))}, score={self.score:.1f})"

    def latex(self) -> str:
        lines = [equation.latex() for equation in self.equations]
        if len(lines) == 1:
            return lines[0]
        body = " \\\\\n".join(line.replace(" = ", " &= ", 1) for line in lines)
        return f"\\begin{{aligned}}\n{body}\n\\end{{aligned}}"


def span_intervals(models: list[Model]) -> None:
    """Widen the first model's intervals to hold those of the others, which are as plausible."""
    for model in models[1:]:
        for best, other in zip(models[0].equations, model.equations, strict=True):
            # A term of order nearly 2 stands in for u_xx, and the other way round.
            twins = f"{best.state}_xx", f"D_x^beta {best.state}", f"D_-x^beta {best.state}"
            has_twin = (best.beta is None) != (other.beta is None) and any(
                name in other.terms and name not in best.terms for name in twins
            )
            for name, (low, high) in best.intervals.items():
                # Otherwise a model that lacks a term has it at 0.
                has_no_say = name == "beta" or (has_twin and name in twins)
                ends = other.intervals.get(name, (low, high) if has_no_say else (0.0, 0.0))
                best.intervals[name] = min(low, ends[0]), max(high, ends[1])
