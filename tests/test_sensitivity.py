import numpy as np
import pytest
import torch

import fdefast
from fdefast._solver.sensitivity import Sensitivity

TIMES = np.concatenate([[0], np.sort(np.random.default_rng(0).uniform(0, 4, 30))])


def predator_and_prey(p):
    def f(t, y):
        x, z = y.unbind(1)
        return torch.stack([p[0] * x - p[1] * x * z, p[2] * x * z - p[3] * z], 1)

    return f


def library(p):
    def f(t, y, u):
        return torch.cat([y, y[:, :1] * y[:, 1:], u], 1) @ p.view(4, 2)

    return f


def nonlinear_in_parameters(p):
    return lambda t, y: -p[0].exp() * y + p[1] * p[0] * torch.sin(t)


def branching(p):
    return lambda t, y: -p[0] * y + p[1] if t[0, 0] >= 0 else y


MODELS = {
    "scalars": (predator_and_prey, [1, 0.5, 0.75, 1.5], [5, 1], [0.9, 0.8], None),
    "matrix": (library, [-1, 0.3, 0, -2, 0.1, 0, 1, 0.5], [1, 0], [0.7], np.sin(TIMES)),
    "nonlinear": (nonlinear_in_parameters, [0.3, 2], [1], [1.4], None),
    "called": (branching, [2, 1], [1, -1], [0.6], None),
}


@pytest.mark.parametrize("name", MODELS)
def test_the_jacobian_at_new_values_matches_differences_of_solve(name):
    make_f, values, y0, alpha, u = MODELS[name]
    model = Sensitivity(make_f, np.ones(len(values)), TIMES, len(y0), u=u, rtol=1e-7)
    run = model(values, y0, alpha, dy0=0.5)
    assert model.compiled == (name != "called")

    def solution(x):
        p, start, order = torch.tensor(x).split([len(values), len(y0), len(alpha)])
        return fdefast.solve(make_f(p), TIMES, start, order, u=u, dy0=0.5, rtol=1e-11)[0].numpy()

    x = np.concatenate([values, y0, alpha]).astype(float)
    columns = [(solution(x + step) - solution(x - step)) / 2e-5 for step in 1e-5 * np.eye(len(x))]
    np.testing.assert_allclose(run.y, solution(x), atol=1e-7 * abs(run.y).max())
    np.testing.assert_allclose(run.jacobian, np.stack(columns, -1), atol=1e-5)
    alone = model(values, y0, alpha, dy0=0.5, jacobian=False)
    np.testing.assert_allclose(alone.y, run.y, atol=1e-6)


def test_a_constant_trajectory_still_has_an_accurate_jacobian():
    model = Sensitivity(lambda p: lambda t, y: p * torch.cos(40 * t), [0.0], TIMES, 1)
    run = model([0.0], [1.0], 1.0)
    np.testing.assert_allclose(run.d_parameters[:, 0, 0], np.sin(40 * TIMES) / 40, atol=1e-5)


def test_a_stiff_model_is_solved():
    from scipy.special import erfcx

    run = Sensitivity(lambda p: lambda t, y: -p * y, [1.0], TIMES, 1)([1e4], [1.0], 0.5)
    np.testing.assert_allclose(run.d_y0[:, 0, 0], erfcx(1e4 * TIMES**0.5), atol=1e-6)


def test_a_parameter_that_autograd_cannot_see_still_moves_the_values():
    model = Sensitivity(lambda p: lambda t, y: -p[0].item() * y, [1.0], TIMES, 1)
    np.testing.assert_allclose(model([2.0], [1.0], 1.0).y[:, 0], np.exp(-2 * TIMES), atol=1e-6)


def test_blowing_up_raises():
    model = Sensitivity(lambda p: lambda t, y: p * y * y, [1.0], TIMES, 1)
    with pytest.raises(fdefast.SolverError) as error:
        model([1.0], [1.0], 1.0)
    assert error.value.time == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize("is_called", [False, True])
def test_a_fit_sees_every_dose(is_called):
    def model(p):
        return lambda t, y: p * (t % 24 < 0.3) + (0 * t.item() if is_called else 0)

    t = np.linspace(0, 240, 961 if is_called else 2)
    run = Sensitivity(model, [1.0], t, 1)([2.0], [0.0], 1.0)
    assert (run.y[-1, 0], run.d_parameters[-1, 0, 0]) == pytest.approx((6, 3), rel=1e-4)
