"""Fields: the simulator against exact solutions, and discovery against known equations."""

import numpy as np
import pytest
from scipy.interpolate import make_interp_spline
from scipy.special import erfc, gamma

import fdefast
from fdefast import Library, datasets, mittag_leffler
from fdefast._discovery.fields.mesh import Mesh
from fdefast._discovery.fields.simulator import Dynamics, Edges, Simulation
from fdefast._discovery.fields.space import Bounded, Periodic
from fdefast.datasets import Field

T, X, PERIOD = np.linspace(0, 5, 40), np.arange(48) * (20 / 48), 20.0


def hump(x):
    return np.exp(-((x - 8) ** 2) / 2)


def noisy(u, noise, seed=0):
    return u + noise * u.std() * np.random.default_rng(seed).standard_normal(u.shape)


def exact(symbol, alpha, start=hump, t=T):
    ik = 2j * np.pi * np.fft.rfftfreq(len(X), X[1])
    decay = mittag_leffler(symbol(ik) * t[:, None] ** alpha, alpha)
    return np.fft.irfft(np.fft.rfft(start(X)) * decay)


def transport(ik):
    return -ik + 0.5 * ik**1.6


def linear(symbol=transport, alpha=0.7, noise=0.02, start=hump, t=T):
    return Field(t, X, noisy(exact(symbol, alpha, start, t), noise), PERIOD)


def discover(field, **options):
    return fdefast.discover(field.t, field.u, x=field.x, period=field.period, **options)


def assert_found(found, alpha, terms, beta=None, rel=0.03):
    assert found.adequate, str(found)
    (equation,) = found.equations
    assert equation.terms == pytest.approx(terms, rel=rel)
    assert (equation.alpha, equation.beta or 0) == pytest.approx((alpha, beta or 0), rel=rel)


def assert_transport(found, rel=0.03):
    assert_found(found, 0.7, {"u_x": -1, "D_x^beta u": 0.5}, 1.6, rel)


@pytest.fixture(scope="module")
def periodic():
    return discover(linear())


@pytest.fixture(scope="module")
def bounded():
    return discover(datasets.bounded_field(0.05))


@pytest.mark.parametrize("alpha", [0.3, 0.8, 1.0, 1.5])
def test_the_simulator_matches_mittag_leffler(alpha):
    space, mesh = Periodic(0.0, PERIOD, 47), Mesh(T[1] / 5, 2)
    dynamics = Dynamics(space, "u", Library(["u_xx"]), np.array([0.5 * 5**alpha]), 2.0)
    edges = Edges(space, [], np.zeros((len(mesh.times) - 1, 0)))
    found = Simulation(dynamics, mesh, alpha, hump(space.nodes)[None], edges).at(T / 5, X)
    assert np.abs(found - exact(lambda ik: 0.5 * ik**2, alpha)).max() < 2e-5


@pytest.mark.parametrize("beta", [0.4, 1.0, 1.6, 2.0])
def test_between_edges_the_derivative_is_caputos_from_the_left(beta):
    space = Bounded(2.0, 3.0, 12)
    x = space.nodes - 2
    left, right = (space.operator(name, "u", beta) for name in ("D_x^beta u", "D_-x^beta u"))
    assert left @ (1 + x**3) == pytest.approx(6 / gamma(4 - beta) * x ** (3 - beta), abs=1e-9)
    assert right @ x[::-1] ** 3 == pytest.approx((left @ x**3)[::-1], abs=1e-9)


def test_the_response_to_a_forcing_is_the_derivative_of_the_solution():
    space, mesh = Bounded(5.0, 6.0, 21), Mesh(0.02, 1)
    edges = Edges(space, [0, -1, -2], np.zeros((len(mesh.times) - 1, 3)))

    start = hump(space.nodes)[None]

    def simulate(strength):
        terms, coefficients = Library(["u_xxx", "u*u_x"]), np.array([-0.1, strength])
        dynamics = Dynamics(space, "u", terms, coefficients, 2.0)
        return dynamics, Simulation(dynamics, mesh, 0.8, start, edges, will_respond=True)

    dynamics, simulation = simulate(-1.0)
    change = dynamics.columns(simulation.u[1:])[..., 1:].copy()
    simulation.respond(change, 0 * edges.values[..., None])
    differences = (simulate(-0.999)[1].u - simulate(-1.001)[1].u)[1:] / 0.002
    assert np.abs(change[..., 0] - differences).max() < 2e-3 * np.abs(differences).max()


def test_the_papers_field_is_found_from_scattered_noisy_samples():
    found = discover(datasets.advection_diffusion(0.25, 3000))
    assert_found(found, 0.8, {"u_x": -1, "D_x^beta u": 0.5}, 1.7, 0.04)


def test_exact_data_give_the_exact_equation_and_no_further_term():
    assert_transport(discover(linear(noise=0)), rel=1e-4)


def test_integer_orders_are_reported_as_integers():
    found = discover(datasets.integer_field(0.05, 3000))
    assert_found(found, 1.0, {"u_x": -1, "u_xx": 0.25}, rel=0.01)
    assert found.equations[0].alpha == 1 and str(found).startswith("u_t = ")


def test_burgers_equation_is_found():
    found = discover(datasets.burgers(0.01, 3000))
    assert_found(found, 0.8, {"D_x^beta u": 0.3, "u*u_x": -1}, 1.7, 0.01)


def test_a_bounded_field_is_found_without_its_edge_conditions(bounded):
    assert_found(bounded, 0.8, {"u_x": -1, "u_xx": 0.5}, rel=0.02)
    truth = datasets.bounded_field().u
    assert (bounded.simulate() - truth).std() < 0.01 * truth.std()


def test_a_step_at_an_edge_is_no_obstacle():
    t, x = np.linspace(0, 2, 40), np.linspace(0, 4, 30)
    u = noisy(erfc(x / np.sqrt(2 * t[:, None] + 1e-12)), 0.01)
    assert_found(fdefast.discover(t, u, x=x), 1.0, {"u_xx": 0.5})


def test_a_third_derivative_is_found_between_edges():
    u = linear(lambda ik: 0.1 * ik**2 - 0.3 * ik**3, 0.9).u[:, 9:33]
    found = fdefast.discover(T, u, x=X[9:33], library=["u", "u_x", "u_xx", "u_xxx"])
    assert_found(found, 0.9, {"u_xx": 0.1, "u_xxx": -0.3}, rel=0.06)


@pytest.mark.parametrize(
    ("symbol", "alpha", "terms", "beta"),
    [
        (lambda ik: -ik + 0.5 * ik**2, 0.3, {"u_x": -1, "u_xx": 0.5}, None),
        (lambda ik: -(ik**0.6), 0.9, {"D_x^beta u": -1}, 0.6),
        (lambda ik: ik**2, 1.5, {"u_xx": 1}, None),
    ],
)
def test_orders_far_from_the_papers_are_found(symbol, alpha, terms, beta):
    assert_found(discover(linear(symbol, alpha, 0.01), alpha_bounds=(0, 2)), alpha, terms, beta)


def test_samples_may_lie_anywhere():
    t, x = np.random.default_rng(0).uniform(0, [[5], [20]], (2, 1000))
    ik = 2j * np.pi / PERIOD * np.arange(-20, 21)
    waves = np.exp(ik**2 / 2 + ik * (x[:, None] - 8))
    u = np.sum(waves * mittag_leffler(transport(ik) * t[:, None] ** 0.7, 0.7), 1).real
    found = fdefast.discover(t, noisy(u, 0.01), x=x, period=PERIOD, t0=0)
    assert_transport(found)
    assert (found.simulate() - u).std() < 0.005 * u.std()


def test_values_may_be_missing_singly_and_in_blocks():
    field = linear()
    field.u[np.random.default_rng(1).random(field.u.shape) < 0.3] = np.nan
    field.u[10:20, 15:30] = field.u[:, 0] = field.u[-1] = np.nan
    found = discover(field)
    assert_transport(found)
    assert np.abs(found.simulate() - exact(transport, 0.7)).max() < 0.02


@pytest.mark.parametrize("y0", [None, hump(X)])
def test_the_process_may_begin_before_the_first_sample(y0):
    assert_transport(discover(linear(noise=0.01, t=T + 1), t0=0, y0=y0))


def test_the_answer_does_not_depend_on_units(periodic):
    t, x, u, period = linear()
    (scaled,) = discover(Field(1e3 * t + 7, 1e-6 * x - 1, 1e-3 * u, 1e-6 * period)).equations
    (plain,) = periodic.equations
    assert (scaled.alpha, scaled.beta) == pytest.approx((plain.alpha, plain.beta), abs=1e-5)
    speed = plain.terms["u_x"] * 1e-6 / 1e3**plain.alpha
    assert scaled.terms.keys() == plain.terms.keys()
    assert scaled.terms["u_x"] == pytest.approx(speed, rel=1e-3)


def test_a_result_repeats(periodic):
    assert discover(linear()).equations == periodic.equations


def test_the_intervals_are_narrow_and_hold_the_truth(periodic):
    for name, value in {"alpha": 0.7, "beta": 1.6, "u_x": -1, "D_x^beta u": 0.5}.items():
        low, high = periodic.equations[0].intervals[name]
        assert low < value < high < low + 0.05 * abs(value)


def test_orders_names_and_terms_may_be_the_users():
    library = ["c_x", "D_x^beta c", "sin(c)", fdefast.Term("gate", lambda c: c.sigmoid())]
    found = discover(linear(), names="c", library=library, alpha=0.7, beta=1.6)
    assert_found(found, 0.7, {"c_x": -1, "D_x^beta c": 0.5}, 1.6)
    assert (found.equations[0].alpha, found.equations[0].beta) == (0.7, 1.6)


def test_a_term_that_the_library_lacks_is_named_although_the_noise_hides_its_imitation():
    found = discover(linear(lambda ik: -0.5 * np.abs(ik) ** 1.3, noise=0.3))
    assert not found.adequate and "D_-x^1." in found.verdict
    assert str(found).startswith("No adequate model")


@pytest.mark.parametrize(
    "field",
    [
        linear(lambda ik: ik**2, 1.5, t=T[::2]),
        linear()._replace(u=(linear(alpha=0.4).u + linear(lambda ik: ik, 1.0).u)),
        linear()._replace(u=linear().u * (1 + 0.1 * np.sin(3 * T[:, None]))),
    ],
    ids=["an order out of bounds", "two fields summed", "a drifting gain"],
)
def test_a_field_that_no_model_explains_is_not_adequate(field):
    assert not discover(field).adequate


def test_a_misfit_above_the_given_noise_is_not_adequate():
    found = discover(linear(), noise=1e-4)
    assert not found.adequate and "their noise is 0.0001" in found.verdict


def test_a_field_that_only_follows_its_edges_gives_no_wrong_equation():
    u = mittag_leffler(-(T[::2, None] ** 0.6), 0.6) + 0 * X[:10]
    found = fdefast.discover(T[::2], noisy(u, 0.01), x=X[:10], library=["u", "D_x^beta u"])
    assert not found.adequate or found.equations[0].terms.keys() == {"u"}


def test_a_few_sensors_give_no_confident_equation():
    u = linear(lambda ik: 0.5 * ik**2 - ik, noise=0.1).u
    found = fdefast.discover(T, u[:, 16:32:3], x=X[16:32:3], library=["u_x", "u_xx"])
    assert not found.adequate and "fewer than 8 places" in found.verdict


@pytest.mark.parametrize("noise", [0, 0.02])
def test_terms_that_one_wave_cannot_tell_apart_are_named(noise):
    wave = linear(lambda ik: 3 * ik**2, noise=noise, start=lambda x: np.sin(np.pi * x / 10))
    found = discover(wave)
    assert {("u",), ("u_xx",)} <= {tuple(model.equations[0].terms) for model in found.candidates}
    assert "dependent on these data" in str(found)


@pytest.mark.parametrize("period", [None, PERIOD])
@pytest.mark.parametrize(
    "u",
    [
        np.full((40, 48), 0.1),
        np.random.default_rng(0).standard_normal((40, 48)),
        noisy(hump(X) + 0 * T[:, None], 0.05),
    ],
    ids=["constant", "noise", "steady"],
)
def test_where_nothing_can_be_learnt_no_equation_is_printed(u, period):
    found = fdefast.discover(T, u, x=X, period=period)
    assert not found.adequate and not found.equations
    assert str(found).startswith("No equation found")


def test_too_few_samples_are_refused():
    with pytest.raises(ValueError, match="at least"):
        fdefast.discover(T[:4], np.ones((4, 48)), x=X)
    with pytest.raises(ValueError, match="5 times"):
        fdefast.discover(T, np.where(T[:, None] < 0.2, hump(X), np.nan), x=X)


def test_a_model_predicts_later_times_and_other_initial_states(periodic):
    later = np.array([12.0, 0.0, 7.5])
    assert np.abs(periodic.simulate(later) - exact(transport, 0.7, t=later)).max() < 0.01

    def start(x):
        return np.cos(np.pi * x / 5)

    for y0 in (start, start(X)):
        assert np.abs(periodic.simulate(y0=y0) - exact(transport, 0.7, start)).max() < 0.01


def test_a_bounded_model_needs_its_edges_to_go_beyond_the_data(bounded):
    with pytest.raises(ValueError, match="edges="):
        bounded.simulate([20.0])
    with pytest.raises(ValueError, match="between the edges"):
        bounded.simulate(x=[16.0])
    u = bounded.simulate([20.0], x=[0, 15], edges=(1.0, lambda t: t / 10))
    assert u[0] == pytest.approx([1, 2])


def test_a_result_survives_json_and_is_drawn(bounded, tmp_path):
    restored = fdefast.Discovery.from_json(bounded.to_json())
    assert np.array_equal(restored.simulate([3.0]), bounded.simulate([3.0]))
    assert len(restored.plot(tmp_path / "field.png").axes) == 6


def test_the_bounded_field_solves_its_equation():
    t, x, u, _ = datasets.bounded_field()
    spline = make_interp_spline(x, u, 5, axis=1)
    slope = spline(x, 1)
    rate = 0.5 * spline(x, 2) - slope
    change = fdefast.sampled.integral(rate, t, 0.8, dim=0).numpy()
    assert np.abs(u - u[0] - change).max() < 0.01 * u.max()
    assert np.abs(u[1:, 0]).max() < 1e-9 and np.abs(slope[:, -1]).max() < 2e-3
