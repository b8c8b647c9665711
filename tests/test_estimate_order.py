import math

import numpy as np
import pytest
import torch

import fdefast
from fdefast import estimate_order
from fdefast.datasets import case_study

T = np.linspace(0, 3, 200)


def relaxation(t, alpha):
    return fdefast.mittag_leffler(-(t**alpha), alpha)


def solution(f, t, y0, alpha, **options):
    return fdefast.solve(f, t, np.array(y0, dtype=float), alpha, rtol=1e-10, **options).numpy()


def noisy(y, seed=0, share=0.01):
    spread = y.std(int(y.ndim == 3), keepdims=True)
    return y + share * spread * np.random.default_rng(seed).standard_normal(y.shape)


def holds(order, truth):
    low, high = np.transpose(order.interval)
    return np.all((low <= truth) & (truth <= high))


@pytest.mark.parametrize("number", [1, 3, 4])
@pytest.mark.parametrize("alpha", [0.5, 0.8, 0.99])
def test_the_papers_clean_cases_give_their_order(number, alpha):
    case = case_study(number, alpha)
    order = estimate_order(case.t, case.y)
    assert order.identified and order.alpha == pytest.approx(alpha, abs=0.002)


@pytest.mark.parametrize("number", [1, 3, 4])
def test_the_papers_noisy_cases_give_their_order(number):
    cases = [case_study(number, 0.5, noise=0.01, seed=seed) for seed in range(3)]
    errors = [abs(estimate_order(case.t, case.y, y0=case.y0).alpha - 0.5) for case in cases]
    assert np.median(errors) <= 0.02


@pytest.mark.parametrize(
    ("f", "y0", "alpha"),
    [
        (lambda t, y: y.sin(), 0.4, 0.6),
        (lambda t, y: -y.sqrt(), 4.0, 0.4),
        (lambda t, y: -y * (1 + t).sqrt(), 1.0, 0.55),
        (lambda t, y: (3 * t).sin() - y.tanh(), 1.0, 0.65),
    ],
)
def test_clean_curves_of_equations_that_are_no_polynomials_give_their_order(f, y0, alpha):
    order = estimate_order(T, solution(f, T, [y0], alpha)[0])
    assert order.identified and order.alpha == pytest.approx(alpha, abs=0.002)


def test_intervals_cover_the_doubt_about_the_right_hand_side():
    y = solution(lambda t, y: -2 * y / (1 + y), T, [2.0], 0.72)[0]
    orders = [estimate_order(T, noisy(y, seed)) for seed in range(14)]
    assert sum(holds(order, 0.72) for order in orders) >= 12
    assert np.median([np.ptp(order.interval) for order in orders]) < 0.3


def test_units_and_offsets_do_not_matter(device):
    y = noisy(relaxation(T, 0.6))
    order = estimate_order(T, y)
    moved = estimate_order(
        *(torch.tensor(x, device=device) for x in (86400 * T + 5e6, 7 - y / 1e3))
    )
    assert moved.alpha == pytest.approx(order.alpha, abs=1e-5)
    assert moved.interval == pytest.approx(order.interval, abs=1e-3)
    assert moved.y0 == pytest.approx(7 - order.y0 / 1e3, abs=1e-8)


@pytest.mark.parametrize("seed", range(3))
def test_uneven_times_with_gaps_and_an_earlier_start(seed):
    rng = np.random.default_rng(seed)
    alpha, t = rng.uniform(0.3, 0.95), np.sort(4 * rng.uniform(0.1, 1, 150) ** 2)
    y = relaxation(t, alpha)
    y[rng.integers(150, size=20)] = math.nan
    order = estimate_order(t, y, t0=0)
    assert [order.alpha, order.y0] == pytest.approx([alpha, 1], abs=0.002)


def test_many_trajectories_share_one_order():
    starts = np.linspace(-1, 2, 15)[:, None]
    y = solution(lambda t, y: 0.3 - y - y**3, T[::4], starts, 0.6)
    order = estimate_order(T[::4], noisy(y))
    assert order.alpha == pytest.approx(0.6, abs=0.01) and holds(order, 0.6)
    assert order.y0 == pytest.approx(starts, abs=0.02)


def test_inputs_drive_the_model():
    t = T[::3]
    u = np.sign(np.sin(4 * t))
    y = solution(lambda t, y, u: u - y, t, [0.0], 0.6, u=u)[0]
    order = estimate_order(t, y, inputs=np.column_stack([u, np.ones(len(t))]))
    assert order.alpha == pytest.approx(0.6, abs=0.002) and order.identified


def test_each_state_may_have_its_own_order():
    def predation(t, y):
        prey, hunter = y.unbind(1)
        return torch.stack([prey - 0.5 * prey * hunter, (0.75 * prey - 1.5) * hunter], 1)

    y = solution(predation, 6 * T, [5, 1], [0.9, 0.8])[0]
    order = estimate_order(6 * T, noisy(y) * [1e-3, 1e3], shared=False)
    assert order.alpha == pytest.approx([0.9, 0.8], abs=0.02) and holds(order, [0.9, 0.8])


def test_a_constant_state_leaves_the_order_to_the_others():
    y = np.stack([noisy(relaxation(T, 0.6)), np.full(len(T), 0.3)], 1)
    shared, own = estimate_order(T, y), estimate_order(T, y, shared=False)
    assert shared.identified and shared.alpha == pytest.approx(0.6, abs=0.03)
    assert own.alpha[0] == pytest.approx(0.6, abs=0.03)
    assert not own.identified and "constant" in own.message


def test_four_states_give_their_order():
    matrix = torch.tensor([[0, 1, 0, 0], [-2, 0, 1, 0], [0, 0, 0, 1], [1, 0, -3, 0.0]]).double()
    y = solution(lambda t, y: y @ matrix.T, 3 * T, [1, 0, -0.3, 0.5], 0.8)[0]
    order = estimate_order(3 * T, noisy(y))
    assert order.alpha == pytest.approx(0.8, abs=0.03) and holds(order, 0.8)


def test_chaos_gives_its_order():
    def lorenz(t, state):
        x, y, z = state.unbind(1)
        return torch.stack([10 * (y - x), x * (28 - z) - y, x * y - 8 / 3 * z], 1)

    t = np.linspace(0, 10, 1001)
    # It amplifies errors 60,000 times, so any typical trajectory must do as the data.
    y = solution(lorenz, t, [-8, 7, 27], 0.995, method="local")[0]
    order = estimate_order(t, noisy(y))
    assert order.identified and order.alpha == pytest.approx(0.995, abs=0.01)


def test_wider_bounds_find_an_order_above_one():
    order = estimate_order(3 * T, noisy(relaxation(3 * T, 1.5)), alpha_bounds=(0, 2))
    assert order.alpha == pytest.approx(1.5, abs=0.01)


@pytest.mark.parametrize("y", [np.exp(-T), noisy(np.exp(-T)), noisy(1 / (1 + 9 * np.exp(-2 * T)))])
def test_no_fractional_order_is_claimed_for_an_ordinary_equation(y):
    assert holds(estimate_order(T, y), 1)


@pytest.mark.parametrize("y", [np.ones(200), noisy(T, share=1e6), noisy(T, share=1e6).cumsum()])
def test_constants_and_noise_identify_nothing(y):
    order = estimate_order(T, y)
    assert not order.identified and np.ptp(order.interval) > 0.4 and "not identified" in str(order)


def test_a_noisy_tail_far_from_the_start_leaves_the_order_open():
    order = estimate_order(T[60:], noisy(relaxation(T, 0.5))[60:], t0=0)
    assert not order.identified and holds(order, 0.5)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"t": T[:4], "y": T[:4]}, "at least 8 values"),
        ({"y": np.ones((200, 5))}, "up to 4 states"),
        ({"alpha_bounds": (1, 0.5)}, "alpha_bounds"),
    ],
)
def test_bad_arguments_are_refused_at_once(options, words):
    with pytest.raises(ValueError, match=words):
        estimate_order(**{"t": T, "y": T} | options)


@pytest.mark.parametrize("alpha", [0.3, 0.5])
def test_a_coarse_solvers_error_in_the_first_steps_is_not_fitted(alpha):
    order = estimate_order(T, fdefast.solve(lambda t, y: -y, T, np.ones(1), alpha, h=T[1])[0])
    assert order.alpha == pytest.approx(alpha, abs=0.01) and holds(order, alpha)


def test_noise_in_proportion_to_the_signal_is_weighted():
    exact = relaxation(4 * T, 0.6)
    for seed in range(3):
        y = exact * (1 + 0.01 * np.random.default_rng(seed).standard_normal(len(T)))
        order = estimate_order(4 * T, y)
        assert order.identified and order.alpha == pytest.approx(0.6, abs=0.01)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_it_works_where_gradients_are_off(mode):
    with mode():
        assert estimate_order(T, relaxation(T, 0.6)).alpha == pytest.approx(0.6, abs=1e-5)
