"""Discovery of ODEs, its parts, its result and the surrogate method."""

import functools
import json
import math
import re

import numpy as np
import pytest
import torch

import fdefast
from fdefast import Discovery, Equation, Library, Term, datasets, discover

T = np.linspace(0, 5, 200)
RELAXATION = fdefast.mittag_leffler(torch.from_numpy(-(T**0.6)), 0.6).numpy()


def noisy(y, share=0.01):
    return y + share * y.std(0) * np.random.default_rng(0).standard_normal(y.shape)


def by_pece(f, y0, alpha, t=T, **options):
    return fdefast.solve(f, t, np.array(y0, float), alpha, h=t[-1] / 10_000, **options)[0].numpy()


def assert_finds(found, equations, rel):
    assert found.adequate
    for ours, truth in zip(found.equations, equations, strict=True):
        assert ours.terms == pytest.approx(truth.terms, rel=rel)
        assert ours.alpha == pytest.approx(truth.alpha, rel=rel)


@functools.cache
def creep():
    case = datasets.kelvin()
    return case, discover(case.t, case.y, t0=0, y0=0)


def test_a_term_is_its_formula():
    u, slope = np.array([2.0, 3.0]), np.array([5.0, 7.0])
    library = Library(["1", "u^2*u_x", "sin(u)/(1 + u)", Term("gate", lambda u: u.clamp(max=2.5))])
    expected = np.column_stack([u * 0 + 1, u**2 * slope, np.sin(u) / (1 + u), [2, 2.5]])
    np.testing.assert_allclose(library({"u": u, "u_x": slope}), expected)
    assert (len(Library.ode()), len(Library.pde())) == (10, 12)
    assert Library.polynomial(["a", "b"]).names == ["1", "a", "b", "a^2", "a*b", "b^2"]


@pytest.mark.parametrize("seed", range(5))
def test_stridge_finds_the_support_in_any_units_and_refits_it_unpenalised(seed):
    random = np.random.default_rng(seed)
    columns = random.standard_normal((300, 10))
    target = columns[:, [2, 7]] @ [1.0, -0.3] + 0.02 * random.standard_normal(300)
    columns *= 10.0 ** random.integers(-6, 7, 10)
    found = fdefast.stridge(columns, target)
    assert np.flatnonzero(found).tolist() == [2, 7]
    np.testing.assert_allclose(
        found[[2, 7]], np.linalg.lstsq(columns[:, [2, 7]], target, 0)[0], 1e-4
    )


def test_stridge_names_a_dependence_and_keeps_the_device(device):
    columns = np.column_stack([T * 0 + 1, np.sin(T) ** 2, np.cos(T) ** 2])
    with pytest.warns(UserWarning, match="column 2 = 1.000 column 0 - 1.000 column 1"):
        found = fdefast.stridge(torch.tensor(columns, device=device), 2 * columns[:, 1])
    assert found.device.type == device.type and found.tolist() == pytest.approx([0, 2, 0])


@pytest.mark.parametrize("count", [1, 2])
def test_the_order_search_passes_local_minima(count):
    def loss(orders):
        return np.sum((orders - 0.63) ** 2 - 0.02 * np.cos(30 * (orders - 0.63)))

    assert fdefast.search_orders(loss, [(0, 1)] * count) == pytest.approx(0.63, abs=1e-3)


def test_the_kelvin_model_is_found_inside_its_intervals():
    case, found = creep()
    assert_finds(found, case.equations, 0.05)
    for name, value in ({"alpha": 0.371} | case.equations[0].terms).items():
        low, high = found.equations[0].intervals[name]
        assert low < value < high


def test_fifteen_points_keep_the_truth_among_the_candidates():
    case = datasets.kelvin(15)
    found = discover(case.t, case.y, t0=0, y0=0)
    assert {"1", "u"} in [set(model.equations[0].terms) for model in found.candidates]


def test_lorenz_is_found_with_an_order_for_each_equation():
    case = datasets.lorenz()
    assert_finds(discover(case.t, case.y), case.equations, 0.01)


def test_a_needless_term_goes_although_a_chaotic_refit_slips_without_it():
    case = datasets.lorenz((0.995, 0.995, 0.995), seed=18)
    assert_finds(discover(case.t, case.y), case.equations, 0.03)


def test_a_system_with_gaps_is_found_whatever_its_units():
    case = datasets.lotka_volterra()
    case.y[np.random.default_rng(1).random(case.y.shape) < 0.2] = np.nan
    found, other = discover(case.t, case.y), discover(case.t * 1e3, case.y * [1e-3, 1e3])
    assert_finds(found, case.equations, 0.01)
    for first, second in zip(found.equations, other.equations, strict=True):
        assert first.terms.keys() == second.terms.keys()
        assert first.alpha == pytest.approx(second.alpha, abs=1e-4)


@pytest.mark.parametrize("library", [None, Library.ode()])
def test_neither_noise_nor_a_rate_among_the_terms_drags_the_order_away(library):
    found = discover(T, noisy(RELAXATION), library=library)
    assert_finds(found, [Equation("u", 0.6, {"u": -1})], 0.01)


def test_an_integer_order_is_reported_as_that_integer():
    found = discover(T, noisy(np.exp(-T)))
    assert found.equations[0].alpha == 1 and str(found).startswith("u_t = -")


def test_a_fixed_order_is_kept():
    found = discover(T, noisy(RELAXATION), alpha=0.6)
    assert_finds(found, [Equation("u", 0.6, {"u": -1})], rel=0.02)
    assert found.equations[0].alpha == 0.6


def test_a_linear_system_is_not_imitated_by_products():
    matrix = torch.tensor([[-1.0, 0.6], [-0.8, -0.3]], dtype=torch.float64)
    found = discover(T, noisy(by_pece(lambda t, y: y @ matrix.T, [1, 0.5], 0.8), 0.002))
    assert found.adequate
    assert [set(equation.terms) for equation in found.equations] == [{"u0", "u1"}] * 2


def test_an_input_that_copies_the_state_is_no_cause_of_it():
    y = noisy(RELAXATION)
    found = discover(T, y, inputs=3 * y + 1)
    assert not found.equations and "v copies u" in found.verdict


def test_an_input_drives_the_equation_and_its_simulation():
    v = np.sign(np.sin(3 * T))
    y = by_pece(lambda t, y, u: 3 * u - 2 * y, [0], 0.7, u=v[None, :, None])
    found = discover(T, noisy(y), inputs=v, names=["heat"])
    assert_finds(found, [Equation("heat", 0.7, {"heat": -2, "v": 3})], 0.02)
    np.testing.assert_allclose(found.simulate(T, inputs=-v, y0=0), -y, atol=0.02)


def test_a_solvers_error_in_clean_data_adds_no_term():
    y = fdefast.solve(lambda t, y: y * (1 - y), T, np.array([0.1]), 0.7, h=T[1])[0]
    assert_finds(discover(T, y), [Equation("u", 0.7, {"u": 1, "u^2": -1})], 0.005)


def test_a_function_outside_the_library_gives_no_false_confidence():
    y = by_pece(lambda t, y: -2 * y / (1 + y), [3], 0.72)
    assert str(discover(T, y)).startswith("No adequate model")
    low, high = discover(T, noisy(y)).equations[0].intervals["alpha"]
    assert low < 0.72 < high
    found = discover(T, noisy(y), library=Library.polynomial() + Library(["u/(1+u)"]))
    assert_finds(found, [Equation("u", 0.72, {"u/(1+u)": -2})], 0.01)


@pytest.mark.parametrize("share", [0, 0.01])
def test_dependent_terms_are_named(share):
    found = discover(T, noisy(np.column_stack([np.sin(3 * T), np.cos(3 * T)]), share))
    assert_finds(found, [Equation("u0", 1, {"u1": 3}), Equation("u1", 1, {"u0": -3})], 0.01)
    named = re.search(r"linearly dependent on these data: u1\^2 = (\S+) - (\S+) u0\^2", str(found))
    assert [float(value) for value in named.groups()] == pytest.approx([1, 1], abs=0.01)


def test_a_state_that_stands_still_gets_no_terms():
    found = discover(T, np.column_stack([noisy(RELAXATION), T * 0 + 3]))
    assert_finds(found, [Equation("u0", 0.6, {"u0": -1}), Equation("u1", 1, {})], 0.01)


@pytest.mark.parametrize("y", [T * 0 + 2, np.random.default_rng(0).standard_normal(200)])
def test_where_nothing_can_be_learnt_no_equation_is_printed(y):
    found = discover(T, y)
    assert not found.adequate and not found.equations and "=" not in str(found)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"t": T[:4], "y": T[:4]}, "at least 8"),
        ({"method": "best"}, "'refit', 'surrogate'"),
        ({"library": ["w"]}, "uses 'w'"),
        ({"library": ["u.size"]}, "cannot read"),
        ({"library": ["log(-u)"]}, "not finite"),
        ({"period": 3}, "give x"),
        ({"penalty": 0.1}, "surrogate"),
        ({"noise": -1}, "noise"),
        ({"alpha": 3}, "alpha"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        discover(**({"t": T, "y": RELAXATION} | options))


def test_the_result_simulates_draws_and_survives_json(tmp_path):
    _, found = creep()
    equation, later = found.equations[0], np.array([1.0, 20.0])
    load, rate = equation.terms.values()
    decay = fdefast.mittag_leffler(rate * later**equation.alpha, equation.alpha)
    found.to_json(tmp_path / "found.json")
    again = Discovery.from_json(tmp_path / "found.json")
    np.testing.assert_allclose(again.simulate(later), load / rate * (np.asarray(decay) - 1), 1e-6)
    assert again.summary() == found.summary()
    assert len(found.plot(tmp_path / "found.png").axes[0].lines) == 2


def test_the_first_json_format_stays_readable():
    def array(*shape):
        return {"$array": [1.0], "shape": shape}

    equation = {"state": "u", "alpha": 1, "terms": {"u": -1}, "beta": None, "intervals": {}}
    model = {"equations": [equation], "start": array(1, 1), "rms": {"$float": "nan"}, "score": 0}
    setting = {"t": array(1, 1), "y": array(1, 1, 1), "inputs": None, "t0": 0, "ndim": 1}
    saved = {"format": "fdefast.discovery", "version": 1, "adequate": True, "verdict": ""}
    saved |= {"notes": [], "candidates": [model], "library": ["u"], "functions": []}
    saved |= {"kind": "curves", "setting": setting | {"names": ["u"], "input_names": []}}
    assert Discovery.from_json(json.dumps(saved)).simulate() == pytest.approx([math.exp(-1)])
    with pytest.raises(ValueError, match="later release"):
        Discovery.from_json(json.dumps(saved | {"version": 2}))


def test_an_equation_prints_as_text_and_as_latex():
    assert str(Equation("u", 1, {"1": 2, "u - 1": 3})) == "u_t = 2.000 + 3.000 (u - 1)"
    equation = Equation("u", 0.8, {"u_x": -1.0, "D_x^beta u": 0.5}, 1.7)
    assert str(equation) == "D_t^0.800 u = -1.000 u_x + 0.500 D_x^1.700 u"
    assert equation.latex() == r"D_{t}^{0.800}\, u = -1.000\, u_{x} + 0.500\, D_{x}^{1.700}\, u"


def test_the_surrogate_finds_the_kelvin_model_among_rates_and_repeats():
    case = datasets.kelvin()
    first, second = (discover(case.t, case.y, t0=0, y0=0, method="surrogate") for _ in range(2))
    assert first.equations == second.equations
    assert first.equations[0].terms == pytest.approx(case.equations[0].terms, rel=0.3)


def test_the_surrogate_finds_the_papers_field():
    field = datasets.advection_diffusion(0.05, 3000)
    found = discover(field.t, field.u, x=field.x, period=field.period, method="surrogate")
    assert_finds(found, [Equation("u", 0.8, {"u_x": -1, "D_x^beta u": 0.5})], 0.05)
    assert found.equations[0].beta == pytest.approx(1.7, rel=0.05)


def test_the_surrogate_finds_the_jumps_in_a_walks_densities():
    equation = fdefast.discover_walk(datasets.levy_walk(100_000), method="surrogate").equations[0]
    assert equation.terms == pytest.approx({"D_x^beta u": 0.5}, rel=0.1)
    assert (equation.alpha, equation.beta) == pytest.approx((1, 1.8), rel=0.05)
