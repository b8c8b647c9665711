"""A slice of `python -m benchmarks contract`, and checks on its judge and its references."""

import dataclasses
import sys
from pathlib import Path

import numpy as np
import pytest

import fdefast

sys.path.append(str(Path(__file__).parents[1]))  # last, so that the installed fdefast is tested

from benchmarks.contract import MAY_REFUSE, explicit_verdicts, judge
from benchmarks.problems import FAMILIES, make_problem, make_reference

SEED, EACH = 1, 12


def problems_of(family, count):
    first = list(FAMILIES).index(family)
    return [make_problem(SEED, first + i * len(FAMILIES)) for i in range(count)]


@pytest.mark.parametrize("family", FAMILIES)
def test_random_problems_keep_the_contract(family):
    for problem in problems_of(family, EACH):
        verdict = judge(problem)
        accepted = ("within", "refused") if family == MAY_REFUSE else ("within",)
        assert verdict.status in accepted, f"{problem}\n{verdict}"


def test_the_explicit_attempt_keeps_the_contract():
    judged = list(explicit_verdicts(make_problem(SEED, index) for index in range(100)))
    assert len(judged) > 15
    for problem, verdict in judged:
        assert verdict.status == "within", f"{problem}\n{verdict}"


@pytest.mark.parametrize("family", ["batch", "sampled_input"])
def test_collocation_agrees_with_laplace_inversion(family):
    problems = [p for p in problems_of(family, 20) if p.equation.formula and p.weights.size < 30]
    assert problems
    for problem in problems:
        equation = dataclasses.replace(problem.equation, formula=None)
        marched = make_reference(dataclasses.replace(problem, equation=equation))
        for name, inverted in make_reference(problem).items():
            assert np.all(np.abs(marched[name].value - inverted.value) <= inverted.allowed / 10)


@pytest.fixture
def easy():
    problem = problems_of("linear_system", 1)[0]
    return dataclasses.replace(problem, learnt=["y0", "A"])


@pytest.mark.parametrize(
    ("spoil", "wrong_values", "wrong_gradients"),
    [
        (lambda y, rtol: y, False, False),
        (lambda y, rtol: y + 3 * rtol * y.detach().abs().max(), True, False),
        (lambda y, rtol: y + 30 * rtol * (y - y.detach()), False, True),
        (lambda y, rtol: y.detach(), False, True),
        (lambda y, rtol: y + np.nan, True, False),
    ],
    ids=["nothing", "values", "gradients", "no gradients", "NaN"],
)
def test_the_judge_sees_what_is_spoilt(monkeypatch, easy, spoil, wrong_values, wrong_gradients):
    solve, rtol = fdefast.solve, easy.value_tolerance
    monkeypatch.setattr(fdefast, "solve", lambda *args, **kw: spoil(solve(*args, **kw), rtol))
    verdict = judge(easy)
    assert (verdict.value_ratio > 1, verdict.gradient_ratio > 1) == (wrong_values, wrong_gradients)
    assert verdict.status == ("outside" if wrong_values or wrong_gradients else "within")


def test_the_judge_tells_a_refusal_from_a_hang(monkeypatch, easy):
    def hang(*args, **options):
        while True:
            pass

    solve = fdefast.solve
    monkeypatch.setattr(
        fdefast, "solve", lambda *_, **kw: solve(lambda t, y: y**2, [0, 2], [1.0], 1)
    )
    assert judge(easy).status == "refused"
    monkeypatch.setattr(fdefast, "solve", hang)
    assert judge(easy, time_limit=0.05).status == "broken"
