import math
import pickle

import numpy as np
import pandas as pd
import pytest
import threadpoolctl
import torch
from scipy.optimize import curve_fit
from scipy.special import erfcx

import fdefast

T = np.linspace(0, 4, 120)


def decay(t, y, p):
    return -p["k"] * y


def kelvin(t, y, p):
    return p["b"] - p["k"] * y


def relaxation(t, alpha, k, y0=1.0):
    return y0 * fdefast.mittag_leffler(-k * t**alpha, alpha)


def noisy(y, size=0.01, seed=0):
    return y + size * np.random.default_rng(seed).standard_normal(np.shape(y))


def test_values_and_standard_errors_are_scipys_on_the_closed_form():
    y = noisy(relaxation(T, 0.6, 1.5))
    result = fdefast.fit(decay, T, y, params={"k": 1.0}, alpha=0.9)
    values, covariance = curve_fit(relaxation, T, y, [0.6, 1.5, 1.0])
    assert result.converged
    assert [result.alpha, result.params["k"], result.y0] == pytest.approx(values, rel=1e-4)
    errors = [result.stderr[name] for name in ("alpha", "k", "y0")]
    assert errors == pytest.approx(np.sqrt(np.diag(covariance)), rel=1e-3)
    assert result.residuals == pytest.approx(y - relaxation(T, *values), abs=1e-5)


@pytest.mark.parametrize("seed", range(8))
def test_random_models_are_recovered_in_any_units_from_a_late_start(seed):
    rng = np.random.default_rng(seed)
    alpha, time_unit, size = rng.uniform(0.2, 1), *10 ** rng.uniform(-3, 3, 2)
    t, k = np.sort(rng.uniform(0.05, 4, 60)) * time_unit, time_unit**-alpha
    result = fdefast.fit(decay, t, relaxation(t, alpha, k, size), {"k": 1.0}, t0=0)
    assert result.converged
    assert [result.alpha, result.params["k"], result.y0] == pytest.approx([alpha, k, size], 1e-4)


def test_a_creep_curve_over_eight_decades_is_fitted_from_a_poor_start():
    t = np.geomspace(1e-4, 1e4, 200)
    y = noisy(2.3 - relaxation(t, 0.27, 0.14, 1.6), 1e-3)
    result = fdefast.fit(kelvin, t, y, {"k": 1.0, "b": 1.0}, t0=0)
    assert result.alpha == pytest.approx(0.27, abs=0.002)


def test_a_start_that_blows_up_is_rescued_by_the_early_times():
    result = fdefast.fit(lambda t, y, p: p["c"] * y**2, T, 1 / (1 + T), {"c": 1.0})
    assert [result.alpha, result.params["c"]] == pytest.approx([1, -1], abs=1e-5)


def test_a_frequency_is_found_past_its_local_minima():
    def spring(t, y, p):
        return torch.stack([y[:, 1], -p["k"] * y[:, 0]], 1)

    y = noisy(np.column_stack([np.cos(9 * T), -9 * np.sin(9 * T)]))
    result = fdefast.fit(spring, T, y, {"k": 9.0}, alpha=1, fixed="alpha")
    assert result.params["k"] == pytest.approx(81, rel=1e-3)
    assert result.alpha == 1 and result.stderr["alpha"] == 0


def test_each_state_gets_its_own_order_and_noise_level(device):
    exact = np.column_stack([relaxation(T, 0.4, 1), relaxation(T, 0.8, 2)])
    y = noisy(exact, np.array([1e-4, 1e-2]))
    y[5:9, 0] = math.nan
    t, y = torch.tensor(T, device=device), torch.tensor(y, device=device)
    result = fdefast.fit(decay, t, y, {"k": [1.0, 1.0]}, alpha=[0.9, 0.9])
    assert np.all(np.abs(result.alpha - [0.4, 0.8]) < 4 * result.stderr["alpha"])
    assert result.stderr["alpha"][0] < result.stderr["alpha"][1] / 20
    assert result.params["k"] == pytest.approx([1, 2], rel=0.05)


def test_trajectories_share_the_model_but_not_their_times_or_starts():
    t = np.stack([T, T**2 / 3])
    y = (relaxation(t, 0.7, 1.2) * [[1], [-3]])[..., None]
    result = fdefast.fit(decay, t, y, {"k": 0.5})
    assert result.y0 == pytest.approx(np.array([[1], [-3]]), abs=1e-6)
    assert result.predict(t) == pytest.approx(y, abs=1e-6)
    assert result.predict([1.0], y0=2).ravel() == pytest.approx(relaxation(np.ones(2), 0.7, 1.2, 2))


def test_inputs_drive_the_fit_and_its_predictions():
    def ramp_response(t):
        return 2 * t**1.5 / math.gamma(2.5)

    result = fdefast.fit(lambda t, y, p, u: p["g"] * u, T, ramp_response(T), {"g": 1}, inputs=T)
    assert [result.alpha, result.params["g"]] == pytest.approx([0.5, 2], abs=1e-5)
    assert result.predict([1.234]) == pytest.approx([ramp_response(1.234)], 1e-5)
    assert result.predict(2 * T, inputs=2 * T) == pytest.approx(ramp_response(2 * T), abs=1e-3)
    with pytest.raises(ValueError, match="past the inputs"):
        result.predict([5.0])


def test_an_order_above_one_comes_with_its_initial_slope():
    z = -(T**1.5)
    y = fdefast.mittag_leffler(z, 1.5) + 0.5 * T * fdefast.mittag_leffler(z, 1.5, 2)
    result = fdefast.fit(decay, T, y, {"k": 2.0}, alpha_bounds=(0, 2))
    assert [result.alpha, result.dy0] == pytest.approx([1.5, 0.5], abs=1e-4)
    assert result.predict(T) == pytest.approx(y, abs=1e-5)


def test_sigma_weighs_the_samples_as_in_scipy():
    exact = relaxation(T, 0.6, 1.5)
    y = noisy(exact, 0.02 * exact)
    result = fdefast.fit(decay, T, y, {"k": 1.0}, sigma=exact, y0=1)
    values = curve_fit(relaxation, T, y, [0.6, 1.5], sigma=exact)[0]
    assert [result.alpha, result.params["k"]] == pytest.approx(values, rel=1e-4)
    assert result.y0 == 1 and result.stderr["y0"] == 0


def test_a_bound_holds_and_is_named():
    y = relaxation(T, 0.6, 1.5)
    result = fdefast.fit(decay, T, y, {"k": 1.0}, bounds={"k": (None, 1.2)})
    held = fdefast.fit(decay, T, y, {"k": 1.2}, fixed=["k"])
    assert result.converged and result.params["k"] == 1.2 and "on a bound: k" in result.message
    assert result.alpha == pytest.approx(held.alpha, abs=1e-4)


def test_parameters_that_only_count_as_a_product_are_left_open():
    y = noisy(relaxation(T, 0.6, 1.5))
    result = fdefast.fit(lambda t, y, p: -p["a"] * p["b"] * y, T, y, {"a": 1.0, "b": 2.0})
    assert result.stderr["a"] == result.stderr["b"] == math.inf
    assert result.stderr["alpha"] < 0.01 and "left open by the data: a, b" in result.message


def test_a_fit_that_is_cut_short_says_so():
    with pytest.warns(RuntimeWarning, match="did not converge"):
        result = fdefast.fit(decay, T, relaxation(T, 0.6, 1.5), {"k": 50.0}, max_evaluations=1)
    assert not result.converged and "did not converge" in str(result)


def test_a_model_that_cannot_be_recorded_is_fitted_too():
    def branching(t, y, p):
        return -p["k"] * y if t.item() >= 0 else y

    result = fdefast.fit(branching, T[::10], erfcx(np.sqrt(T[::10])), {"k": 1.05}, alpha=0.5)
    assert result.params["k"] == pytest.approx(1, abs=1e-5)


def test_a_result_predicts_beyond_the_data_pickles_and_plots(tmp_path):
    result = fdefast.fit(decay, T, erfcx(np.sqrt(T)), {"k": 2.0})
    assert pickle.loads(pickle.dumps(result)).predict([9, 25]) == pytest.approx(erfcx([3, 5]), 1e-5)
    assert result.predict(0) == pytest.approx([1])
    curve = result.plot(tmp_path / "fit.png").axes[0].lines[1]
    assert curve.get_ydata() == pytest.approx(erfcx(np.sqrt(curve.get_xdata())), abs=1e-5)
    assert (tmp_path / "fit.png").stat().st_size > 1000


def test_a_columns_name_stays_text_in_the_plot(tmp_path):
    name = r"cost in $ per \kg, or in $"  # as a formula, Matplotlib would refuse it
    result = fdefast.fit(decay, T, pd.DataFrame({name: noisy(relaxation(T, 0.6, 1.5))}), {"k": 1.0})
    label = result.plot(tmp_path / "fit.png").axes[0].get_ylabel()
    assert " ".join(label.replace(r"\$", "$").split()) == name


def test_a_fit_gives_back_the_threads_that_it_took():
    def threads():
        return torch.get_num_threads(), threadpoolctl.threadpool_info()

    def watched(t, y, p):
        during.append(torch.get_num_threads())
        return decay(t, y, p)

    y, during, before = noisy(relaxation(T, 0.6, 1.5)), [], threads()
    fdefast.fit(watched, T, y, {"k": 1.0})
    with pytest.raises(ValueError, match="alpha"):
        fdefast.fit(decay, T, y, {"k": 1.0}, alpha=3)
    assert set(during) == {1} and threads() == before


def test_a_model_that_is_never_finite_raises():
    with pytest.raises(fdefast.SolverError, match="starting params"):
        fdefast.fit(lambda t, y, p: (-p["k"] * y).log(), T, 1 + T, {"k": 1.0})


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"params": [1.0]}, TypeError, "params must be a dict"),
        ({"params": {"k": math.nan}}, ValueError, "must be finite"),
        ({"params": {"k": 1.0, "alpha": 0.5}}, ValueError, "rename 'alpha'"),
        ({"bounds": {"c": (0, 1)}}, ValueError, "bounds names 'c'"),
        ({"bounds": {"k": (2, 3)}}, ValueError, "outside its bounds"),
        ({"bounds": {"k": 3}}, ValueError, r"must be \(low, high\)"),
        ({"fixed": ["c"]}, ValueError, "fixed names"),
        ({"alpha": 1.5}, ValueError, "alpha_bounds"),
        ({"alpha": [0.5, 0.5]}, ValueError, "alpha must be one number"),
        ({"sigma": 0}, ValueError, "sigma must be positive"),
        ({"sigma": [1, 2]}, ValueError, "sigma must broadcast"),
        ({"t": T[:2], "y": T[:2]}, ValueError, "too few for 3 unknowns"),
        ({"max_evaluations": 0}, ValueError, "max_evaluations"),
    ],
)
def test_bad_arguments_are_named(options, error, words):
    with pytest.raises(error, match=words):
        fdefast.fit(decay, **{"t": T, "y": np.exp(-T), "params": {"k": 1.0}} | options)
