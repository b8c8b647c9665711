"""What a generated problem consists of."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

DEFAULT_RTOL = {"float32": 1e-4, "float64": 1e-8}


@dataclass(frozen=True)
class Equation:
    """D^alpha y = f(x, t, y, p), with operations x, the time t since the start and tensors p.

    The input's value at t is `p.u`. `formula(t, p, level)` is the solution, for `p` as `perturb`
    gives it and at a resolution that grows with `level`. Without one, collocation finds it.
    """

    text: str
    f: Callable
    tensors: dict  # y0, alpha, the parameters, and perhaps dy0 and u
    formula: Callable | None = None
    breakpoints: Sequence[float] = ()  # for the references alone
    per_row: Sequence[str] = ()  # tensors with a leading batch axis, besides y0 and dy0
    fixed: Sequence[str] = ()  # tensors that never need a gradient
    wanted: Sequence[str] = ()  # tensors that always do
    kinks: bool = False  # in y

    def has_rows(self, name: str) -> bool:
        return name in ("y0", "dy0", *self.per_row)


@dataclass(frozen=True)
class Problem:
    """One call of `solve`, and the loss sum(weights * y). Arrays hold the rounded values."""

    name: str
    family: str
    equation: Equation
    times: np.ndarray
    dtype: str
    time_dtype: str
    rtol: float | None
    native: bool | None
    learnt: list[str]
    loss: str
    weights: np.ndarray

    @property
    def elapsed(self) -> np.ndarray:
        return self.times - self.times[0]

    @property
    def value_tolerance(self) -> float:
        return self.rtol or DEFAULT_RTOL[self.dtype]

    @property
    def gradient_tolerance(self) -> float:
        smooth = 10 * self.value_tolerance
        return max(smooth, math.sqrt(self.value_tolerance) / 10) if self.equation.kinks else smooth

    def __str__(self) -> str:
        def brief(value: np.ndarray) -> str:
            if value.size > 6:
                return f"{value.shape} up to {np.abs(value).max():.3g}"
            return ", ".join(f"{entry:.6g}" for entry in value.flat)

        tensors = self.equation.tensors
        return (
            f"{self.name} ({self.family}): {self.equation.text}\n"
            f"  {self.dtype}, rtol={self.rtol}, native={self.native}, batch {len(tensors['y0'])}, "
            f"{len(self.times)} {self.time_dtype} times from {self.times[0]:.6g} "
            f"over T = {self.elapsed[-1]:.6g}\n"
            f"  {'; '.join(f'{name} = {brief(value)}' for name, value in tensors.items())}\n"
            f"  loss: {self.loss}; gradients: {', '.join(self.learnt) or 'none'}"
        )
