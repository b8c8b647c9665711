"""The training paper's four case studies, with their exact solutions, on that paper's grids.

It is "Methodologies for Improved Optimisation of the Derivative Order and Neural Network Parameters
in Neural FDE Models".
"""

import dataclasses
import math
from collections.abc import Callable

import torch

from .._learning.arguments import not_negative, one_of
from .._operators.mittag_leffler import mittag_leffler

_Solution = Callable[[torch.Tensor], torch.Tensor]
_RightHandSide = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


@dataclasses.dataclass(frozen=True, eq=False)
class CaseStudy:
    """Samples of the solution of D^alpha y = f(t, y), y(0) = y0.

    `t` and `y` are the training set, with its noise. `t_test` and `y_test` reach further in time
    and are exact. All four are 1-D, and `y0` is (1,).
    """

    alpha: float
    f: _RightHandSide = dataclasses.field(repr=False)
    solution: _Solution = dataclasses.field(repr=False)
    y0: torch.Tensor
    t: torch.Tensor = dataclasses.field(repr=False)
    y: torch.Tensor = dataclasses.field(repr=False)
    t_test: torch.Tensor = dataclasses.field(repr=False)
    y_test: torch.Tensor = dataclasses.field(repr=False)


def _linear(alpha: float, rate: float) -> tuple[_RightHandSide, _Solution]:
    return lambda t, y: rate * y, lambda t: mittag_leffler(rate * t**alpha, alpha)


def _parabola(alpha: float) -> tuple[_RightHandSide, _Solution]:
    square, line = 2 / math.gamma(3 - alpha), 1 / math.gamma(2 - alpha)
    return lambda t, y: square * t ** (2 - alpha) - line * t ** (1 - alpha), lambda t: t**2 - t + 1


def _diethelm(alpha: float) -> tuple[_RightHandSide, _Solution]:
    def root(t: torch.Tensor) -> torch.Tensor:
        return 1.5 * t ** (alpha / 2) - t**4

    def f(t: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        derivative = (
            40320 / math.gamma(9 - alpha) * t ** (8 - alpha)
            - 3 * math.gamma(5 + alpha / 2) / math.gamma(5 - alpha / 2) * t ** (4 - alpha / 2)
            + 2.25 * math.gamma(alpha + 1)
        )
        return derivative + root(t) ** 3 - y.abs() ** 1.5

    return f, lambda t: root(t) ** 2


# The equation at an order, then the (end, points) of the training and the test set.
_CASES = {
    1: (lambda alpha: _linear(alpha, -1.0), (3.0, 500), (4.0, 700)),
    2: (_parabola, (3.0, 500), (4.0, 700)),
    3: (_diethelm, (0.6, 300), (0.7, 400)),
    4: (lambda alpha: _linear(alpha, 1.0), (3.0, 1500), (4.0, 1500)),
}


def case_study(
    number: int,
    alpha: float = 0.5,
    *,
    noise: float = 0.0,
    seed: int = 0,
    dtype: torch.dtype = torch.float64,
) -> CaseStudy:
    """One of the paper's case studies at the order `alpha`, in (0, 1].

    1. D^alpha y = -y from 1.
    2. y = t^2 - t + 1 at every order, so no order is the true one.
    3. Diethelm's nonlinear equation, y = (3/2 t^(alpha/2) - t^4)^2.
    4. D^alpha y = y from 1.

    `noise` is the standard deviation of the Gaussian noise on `y`, as a share of that of `y`.
    """
    one_of("number", number, _CASES)
    if not 0 < alpha <= 1:
        raise ValueError(f"alpha must be in (0, 1], not {alpha!r}")
    noise = not_negative("noise", noise)
    equation, *grids = _CASES[number]
    f, solution = equation(float(alpha))
    t, t_test = (torch.linspace(0, end, points, dtype=torch.float64) for end, points in grids)
    exact = solution(t)
    draws = torch.randn(len(t), dtype=torch.float64, generator=torch.Generator().manual_seed(seed))
    columns = exact[:1].clone(), t, exact + noise * exact.std() * draws, t_test, solution(t_test)
    return CaseStudy(float(alpha), f, solution, *(column.to(dtype) for column in columns))
