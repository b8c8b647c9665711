"""Proposals from the weak form: u - u(0) = I^alpha F(u), against smooth test functions."""

import functools
import itertools
import math

import numpy as np
from numpy.polynomial import legendre

from ..._learning.arguments import Array
from ..regression import Regression, Support
from .forms import MOST_TERMS, Family, Form, Guess, grid
from .mesh import Mesh
from .samples import Samples
from .simulator import Dynamics
from .smoothing import Spline
from .space import fractional_variables, make_space

_BEAM = 4  # supports of each size that are extended by a term
_MOST_PROPOSALS = 6
_HOPELESS = 100  # times the best proposal's misfit


class _WeakForm:
    """The regression at each pair of orders on a grid. Its last column is the target."""

    def __init__(
        self, samples: Samples, family: Family, spline: Spline, random: np.random.Generator
    ) -> None:
        self._family, self.best = family, functools.cache(self._best)
        space = make_space(samples.x, samples.period, min(2 * spline.shape[1] + 17, 255))
        mesh = Mesh(samples.earliest, math.ceil(spline.shape[0] / 16))
        t, in_space = mesh.times[1:], space.tests(max(spline.shape[1] // 2, 4) | 1)
        # A second, slightly disturbed field shows how much each model amplifies noise.
        fields = np.stack([spline.at(t, space.nodes)] * 2)
        disturbance = random.standard_normal(spline.shape) * (1e-4 * samples.scale)
        fields[1] += spline.at(t, space.nodes, disturbance)
        betas = grid(family.betas)

        def tested(terms: list[int], beta: float) -> Array:
            dynamics = Dynamics(space, samples.name, family.library.select(terms), t[:0], beta)
            with np.errstate(all="ignore"):
                values = in_space @ dynamics.columns(fields) * family.units(beta)[terms]
            return np.where(np.isfinite(values).all((0, 1, 2)), values, 0)

        terms = list(range(len(family.library)))
        fractional = [term for term in terms if family.has_beta((term,))]
        columns = np.stack([tested(terms, 2.0)] * len(betas))
        for each, (beta, _) in zip(columns, betas, strict=True):
            each[..., fractional] = tested(fractional, beta)
        target = in_space @ fields[..., None]
        self.orders, systems = list(itertools.product(grid(family.alphas), betas)), []
        for alpha, _ in grid(family.alphas):
            tests = _time_tests(t, samples.t[0], max(spline.shape[0] * 2 // 3, 5), math.ceil(alpha))
            integrated, left = tests @ mesh.integral(alpha), np.tensordot(tests, target, (1, 1))
            for each in columns:
                both = np.concatenate([np.tensordot(integrated, each, (1, 1)), left], -1)
                systems.append(both.swapaxes(0, 1).reshape(2, -1, both.shape[-1]))
        self._betas = np.array([beta for _, (beta, _) in self.orders])
        plain, disturbed = np.stack(systems, 1)
        self.systems, noise = plain, disturbed - plain
        self._norms = np.linalg.norm(plain, axis=1, keepdims=True) + 1e-300
        self._gram, self._noise_gram = (
            (part / self._norms).swapaxes(1, 2) @ (part / self._norms) for part in (plain, noise)
        )

    def _best(self, support: Support, least_beta: float = 0.0) -> tuple[float, Guess]:
        """The least misfit over the orders, in units of the noise that the model lets through.

        The plain misfit would be least at order 0, where I^alpha u = u explains anything.
        """
        chosen, size = np.array([*support, -1]), len(support)
        gram, noise = (part[:, chosen[:, None], chosen] for part in (self._gram, self._noise_gram))
        solved = np.linalg.solve(gram[:, :-1, :-1] + 1e-12 * np.eye(size), gram[:, :-1, -1:])[
            ..., 0
        ]
        mix = np.column_stack([solved, -np.ones(len(solved))])
        left, passed = (np.einsum("gi,gij,gj->g", mix, part, mix) for part in (gram, noise))
        misfits = (left.clip(0) + 1e-10) / (np.abs(passed) + 1e-300)
        at = int(
            np.where(self._betas >= min(least_beta, self._betas.max()), misfits, np.inf).argmin()
        )
        (alpha, alphas), (beta, betas) = self.orders[at]
        values, norms = np.zeros(2 + len(self._family.library)), self._norms[at, 0]
        values[:2] = alpha, beta
        values[2 + chosen[:-1]] = solved[at] * norms[-1] / norms[chosen[:-1]]
        has_beta = self._family.has_beta(support)
        return misfits[at], Guess(Form(support, alphas, betas if has_beta else None), values)


def propose(
    samples: Samples, family: Family, spline: Spline, random: np.random.Generator
) -> tuple[list[Guess], list[Guess]]:
    """Promising models of the offered terms, and any of other terms that seem to beat them."""
    weak = _WeakForm(samples, family, spline, random)
    systems = weak.systems[:: len(weak.systems) // 12 + 1]
    paths = (Regression(each[:, : family.offered], each[:, -1]).path([1e-5]) for each in systems)
    inside = _promising(weak, family.offered, set(itertools.chain(*paths)))
    outside = _promising(weak, len(family.library), set())
    best = inside[0][0]
    guesses = [guess for merit, guess in inside[:_MOST_PROPOSALS] if merit <= _HOPELESS * best]
    guesses += _transport(weak, family, samples.name, guesses)
    challengers = [guess for merit, guess in outside[:2] if merit < 0.7 * best]
    # Jumps both ways are common, and under heavy noise several one-sided terms can imitate them.
    sides = [{each: 1} for each in fractional_variables(samples.name)]
    pair = tuple(index for index, term in enumerate(family.library) if term.powers in sides)
    misfit, two_sided = weak.best(pair)
    if _merit(misfit, two_sided) < 3 * best and not family.is_offered(two_sided.form):
        challengers = [two_sided, *(each for each in challengers if each.form != two_sided.form)]
    return guesses, challengers


def _transport(weak: _WeakForm, family: Family, name: str, known: list[Guess]) -> list[Guess]:
    """Advection and diffusion, the commonest model, since few places can mislead the weak form."""
    names = family.library.names[: family.offered]
    spreading = [names.index(each) for each in (f"D_x^beta {name}", f"{name}_xx") if each in names]
    if not spreading or f"{name}_x" not in names:
        return []
    guess = weak.best(tuple(sorted([names.index(f"{name}_x"), spreading[0]])), 1.5)[1]
    guess.values[2 + spreading[0]] = abs(guess.values[2 + spreading[0]])
    return [] if any(guess.form == other.form for other in known) else [guess]


def _promising(weak: _WeakForm, count: int, sparse: set[Support]) -> list[tuple[float, Guess]]:
    """The best few models of each size that beat all smaller ones, best first.

    They are among `sparse`, or add one of the first `count` terms to a good smaller model.
    """
    beam: list[Support] = [()]
    promising: list[tuple[float, Guess]] = []
    least = math.inf
    for size in range(1, min(MOST_TERMS, count) + 1):
        grown = {tuple(sorted({*support, term})) for support in beam for term in range(count)}
        supports = sorted(support for support in grown | sparse if len(support) == size)
        ranked = sorted(map(weak.best, supports), key=lambda pair: pair[0])[:_BEAM]
        beam = [guess.form.support for _, guess in ranked]
        promising += [pair for pair in ranked if pair[0] <= min(0.6 * least, 1.5 * ranked[0][0])]
        least = min(least, ranked[0][0])
    merits = [(_merit(misfit, guess), guess) for misfit, guess in promising]
    return sorted(merits, key=lambda pair: pair[0])


def _merit(misfit: float, guess: Guess) -> float:
    """Less is better. A term must halve the misfit, or large models would crowd out small ones."""
    return misfit * 2 ** len(guess.form.support)


def _time_tests(t: Array, first: float, count: int, blind_to: int) -> Array:
    """Orthonormal tests on the span of the data, which the first `blind_to` powers of t pass."""
    root = np.sqrt(np.gradient(t) * (t >= first))[:, None]
    powers = legendre.legvander(2 * (t - first).clip(0) / (1 - first) - 1, count + blind_to - 1)
    return (np.linalg.qr(root * powers)[0][:, blind_to:] * root).T
