"""Walks: discovery from tracks of known laws, and the paths and densities that a result gives."""

import numpy as np
import pytest
from scipy import signal, special, stats

import fdefast
from fdefast import discover_walk
from fdefast.datasets import levy_walk

NORMAL = np.random.default_rng(0).standard_normal(10_000)


def resting_walks(tracks, times=30, alpha=0.7, jumps=2500):
    """Small normal jumps after Pareto waits, whose limit is D_t^alpha u = 0.5 u_xx."""
    random, tick = np.random.default_rng(0), 0.02
    least = (tick / special.gamma(1 - alpha)) ** (1 / alpha)
    moments = np.cumsum(least * (1 + random.pareto(alpha, (tracks, jumps))), 1)
    places = np.cumsum(random.normal(0, tick**0.5, (tracks, jumps)), 1)
    counts = np.array([np.searchsorted(each, np.arange(times + 1)) for each in moments])
    return np.take_along_axis(np.insert(places, 0, 0, 1), counts, 1)


@pytest.fixture(scope="module")
def found():
    return discover_walk(levy_walk())


@pytest.mark.parametrize(
    ("law", "terms"),
    [
        ({"beta": 1.8}, {"D_x^beta u": 0.5}),
        ({"beta": 1.2, "skew": -1}, {"D_-x^beta u": 0.5}),
        ({"beta": 1.5, "skew": 0}, {"D_x^beta u": 0.25, "D_-x^beta u": 0.25}),
        ({"beta": 0.6}, {"D_x^beta u": -0.5}),
        (
            {"beta": 1.4, "skew": 0.5, "velocity": 2},
            {"u_x": -2, "D_x^beta u": 0.375, "D_-x^beta u": 0.125},
        ),
    ],
)
def test_stable_walks_are_found(law, terms):
    found = discover_walk(levy_walk(30_000, dt=0.1, **law), dt=0.1)
    (equation,) = found.equations
    assert found.adequate and equation.alpha == 1
    assert equation.beta == pytest.approx(law["beta"], rel=0.02)
    assert equation.terms == pytest.approx(terms, rel=0.08)


def test_brownian_motion_gives_the_diffusion_equation():
    found = discover_walk(np.cumsum(NORMAL + 30))
    assert found.adequate and found.equations[0].beta is None
    assert found.equations[0].terms == pytest.approx({"u_x": -30, "u_xx": 0.5}, rel=0.03)


def test_the_intervals_hold_the_truth(found):
    intervals = found.equations[0].intervals
    assert 1.75 < intervals["beta"][0] < 1.8 < intervals["beta"][1] < 1.85
    assert 0.46 < intervals["D_x^beta u"][0] < 0.5 < intervals["D_x^beta u"][1] < 0.54


def test_tracks_may_be_many_of_any_lengths_and_with_gaps():
    tracks = [track[: 40 + i] for i, track in enumerate(levy_walk(140, 100))]
    tracks[3][10:15] = np.nan
    found = discover_walk(tracks)
    assert found.adequate and found.equations[0].terms == pytest.approx({"D_x^beta u": 0.5}, 0.05)


def test_the_answer_does_not_depend_on_units(found):
    (scaled,), (plain,) = discover_walk(1e-6 * levy_walk(), 1e3).equations, found.equations
    assert scaled.beta == pytest.approx(plain.beta)
    expected = plain.terms["D_x^beta u"] * 1e-6**plain.beta / 1e3
    assert scaled.terms["D_x^beta u"] / expected == pytest.approx(1, 1e-4)


def test_cauchy_jumps_say_that_their_coefficients_diverge():
    found = discover_walk(np.cumsum(np.random.default_rng(0).standard_cauchy(10_000)))
    assert found.adequate and "beta is near 1" in str(found)
    assert found.simulate([1.0], x=[0.0, 2.0])[0] == pytest.approx(stats.cauchy.pdf([0, 2]), 0.04)


def test_many_tracks_reveal_the_order_in_time():
    found = discover_walk(resting_walks(1000))
    (equation,) = found.equations
    assert found.adequate and equation.terms.keys() == {"u_xx"}
    assert 0.5 < equation.intervals["alpha"][0] < 0.7 < equation.intervals["alpha"][1] < 0.9
    spread = 2 * equation.terms["u_xx"] * 10**equation.alpha / special.gamma(1 + equation.alpha)
    assert found.simulate([10.0], tracks=500).var() == pytest.approx(spread, rel=0.25)
    x = np.linspace(-30, 30, 1201)
    assert found.simulate([10.0], x=x)[0] @ x**2 * 0.05 == pytest.approx(spread, rel=0.01)


@pytest.mark.parametrize(
    ("path", "reason"),
    [
        (resting_walks(1, 2000, jumps=50_000)[0], "waiting times"),
        (NORMAL, "depend on each other"),
        (np.cumsum(signal.lfilter([1], [1, -0.1], NORMAL)), "depend on each other"),
        (np.cumsum(NORMAL * np.linspace(1, 3, len(NORMAL))), "depend on each other"),
        (np.cumsum(np.sign(NORMAL)), "no stable law"),
        (np.cumsum(np.random.default_rng(0).standard_t(3, 10_000)), "no stable law"),
        (0.1 * np.arange(100), "every step is the same"),
    ],
)
def test_other_walks_are_not_adequate(path, reason):
    found = discover_walk(path)
    assert not found.adequate and reason in str(found).splitlines()[0]


def test_new_paths_and_their_density_follow_the_law(found):
    (equation,) = found.equations
    size = equation.terms["D_x^beta u"] * abs(np.cos(np.pi * equation.beta / 2))
    law = stats.levy_stable(equation.beta, 1, scale=(3 * size) ** (1 / equation.beta))
    x, ends = np.array([-2.0, 0.0, 1.0, 6.0]), found.simulate([1.0, 3.0], tracks=20_000)[:, 1]
    assert np.mean(ends[:, None] < x, 0) == pytest.approx(law.cdf(x), abs=0.01)
    assert found.simulate([3.0], x=x)[0] == pytest.approx(law.pdf(x), rel=1e-3)
    assert found.simulate().shape == (10_001,)
    assert not np.array_equal(found.simulate(seed=1), found.simulate(seed=2))


def test_a_result_survives_json_and_is_drawn(found, tmp_path):
    restored = fdefast.Discovery.from_json(found.to_json())
    assert np.array_equal(restored.simulate(), found.simulate())
    assert len(restored.plot(tmp_path / "walk.png").axes) == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((NORMAL[:4],), "at least 50 steps"),
        ((NORMAL.reshape(-1, 2),), "one coordinate"),
        ((np.append(NORMAL, np.inf),), "infinity"),
        ((NORMAL, 0), "dt must be positive"),
    ],
)
def test_bad_tracks_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        discover_walk(*arguments)
