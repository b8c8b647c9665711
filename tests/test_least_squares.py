import math

import numpy as np
import pytest
from scipy import optimize, signal

from fdefast import SolverError
from fdefast._learning.least_squares import least_squares
from fdefast._learning.noise import correlation_length


def rosenbrock(x):
    residual = np.array([100 * (x[1] - x[0] ** 2), 1 - x[0]])
    return residual, np.array([[-200 * x[0], 100], [-1, 0]])


@pytest.mark.parametrize("seed", range(20))
def test_bounded_linear_problems_in_any_units_agree_with_scipy(seed):
    rng = np.random.default_rng(seed)
    matrix, target = rng.normal(size=(30, 6)) @ rng.normal(size=(6, 6)), rng.normal(size=30)
    low, high, units = -rng.uniform(0, 0.2, 6), rng.uniform(0, 0.2, 6), 10 ** rng.uniform(-6, 6, 6)
    scaled = matrix / units
    found = least_squares(
        lambda x: (scaled @ x - target, scaled),
        np.zeros(6),
        low * units,
        high * units,
        tolerance=1e-6,
    )
    expected = optimize.lsq_linear(matrix, target, (low, high), "bvls", max_iter=99).x
    assert found.converged and found.x / units == pytest.approx(expected, abs=1e-5)


def test_a_narrow_curved_valley_is_followed_to_its_end():
    found = least_squares(rosenbrock, [-1.2, 1])
    assert found.converged and found.x == pytest.approx([1, 1])


def test_steps_into_a_failing_region_are_refused():
    def logarithm(x):
        if x[0] <= 0:
            raise SolverError("blown up")
        return np.log(x), np.diag(1 / x)

    assert least_squares(logarithm, [100.0]).x == pytest.approx([1])


def test_a_wrong_jacobian_or_too_few_evaluations_is_not_convergence():
    assert not least_squares(lambda x: (x - 1, -np.eye(1)), [3.0]).converged
    assert not least_squares(rosenbrock, [-1.2, 1], max_evaluations=2).converged


def test_the_correlation_length_of_an_autoregression_is_its_known_value():
    white = np.random.default_rng(0).standard_normal((2, 50_000, 1))
    coloured = signal.lfilter([1], [1, -0.6], white, axis=1)
    coloured[0, -100:] = math.nan
    assert correlation_length(white) == pytest.approx(1, abs=0.05)
    assert correlation_length(coloured) == pytest.approx(1.6 / 0.4, rel=0.06)
