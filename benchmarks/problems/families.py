"""Deals the problems of a seed out among the families."""

from . import forced, systems
from .draw import Draw
from .problem import Problem

FAMILIES = {
    family.__name__: family
    for family in (
        forced.forcing,
        forced.sampled_input,
        forced.rectangular_pulse,
        forced.pulse_train,
        forced.shaped_pulse,
        forced.switch_time,
        systems.batch,
        systems.linear_system,
        systems.stiff,
        systems.nonlinear,
        systems.kinks,
        systems.network,
        systems.dip,
        systems.equilibrium,
        systems.domain_edge,
        systems.neighbours,
        forced.right_or_refused,
    )
}


def family_of(index: int) -> str:
    return list(FAMILIES)[index % len(FAMILIES)]


def make_problem(seed: int, index: int) -> Problem:
    """Depends on nothing but its arguments."""
    draw, family = Draw(seed, index), family_of(index)
    return draw.problem(family, FAMILIES[family](draw))
