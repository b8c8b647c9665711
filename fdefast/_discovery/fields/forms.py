"""The forms that a field's equation may take, and what each costs in the information criterion."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ..._learning.arguments import Array
from ..options import Options
from ..regression import Support, nearby_supports
from ..terms import Library
from .samples import Samples
from .space import fractional_variables

Range = tuple[float, float]  # of an order; equal ends fix it

MOST_TERMS = 6
_FURTHER_TERMS = (
    "@_xx, D_-x^beta @, @_xxxx, @^3, @_x^2, @^3*@_x, @*D_x^beta @, @*@_xx + @_x^2, @*@_x^2"
)


@dataclass(frozen=True)
class Form:
    """Which terms there are, and where the orders lie. `beta` is None if no term has it."""

    support: Support
    alpha: Range
    beta: Range | None


STATIC = Form((), (1.0, 1.0), None)


@dataclass(frozen=True, eq=False)
class Guess:
    """A form with numbers: `values` holds alpha, beta and then every term's scaled coefficient."""

    form: Form
    values: Array


class Family:
    """All the forms that a library and the bounds on the orders allow.

    The user's terms are the first `offered` of `library`. The rest are common terms that the user
    left out: if they explain the data better, no equation of the user's terms is to be trusted.
    """

    def __init__(self, samples: Samples, options: Options) -> None:
        common = Library.pde(samples.name) + _FURTHER_TERMS.replace("@", samples.name).split(", ")
        known = [term.powers for term in options.library]
        names = options.library.names
        absent = [
            term
            for term in common
            if (term.powers is None or term.powers not in known) and term.name not in names
        ]
        self.library, self.offered = options.library + absent, len(options.library)
        self._samples = samples
        self.alphas = _ranges(options.alpha_bounds, 1.0, 1.02)
        self.betas = _ranges(options.beta_bounds, 0.95, 1.05)  # nearer to 1, the term is u_x
        self.usual_beta = max(sum(ends) / 2 for ends in _freest(self.betas))
        # How often each term holds D_x^beta. Any power would do for one that is no monomial.
        self._powers = np.array(
            [
                sum(
                    (term.powers or {}).get(each, 1)
                    for each in fractional_variables(samples.name)
                    if each in term.variables
                )
                for term in self.library
            ]
        )
        self._order_price = math.log(len(samples.u))
        self.term_price = self._order_price + 2 * math.log(self.offered)
        # Of two terms that do equally well, like u_x and u*u_x at a large u, the plainer wins.
        degrees = [2 if term.degree is None else term.degree for term in self.library]
        self._prices = [self.term_price + 2 * max(degree - 1, 0) for degree in degrees]

    def has_beta(self, support: Support) -> bool:
        return bool(self._powers[list(support)].any())

    def is_offered(self, form: Form) -> bool:
        return all(term < self.offered for term in form.support)

    def units(self, beta: float) -> Array:
        """Scaled coefficients times these are the true ones, for a time span of 1.

        A true coefficient's unit holds length^beta, so it would swing widely as beta is fitted.
        """
        return (self._samples.length / 16) ** (beta * self._powers)

    def coefficients(self, values: Array) -> Array:
        """In the user's units."""
        return values[2:] * self.units(values[1]) / self._samples.span ** values[0]

    def unknowns(self, form: Form) -> list[int]:
        """The places in `values` that the form leaves free."""
        orders = [i for i, ends in enumerate((form.alpha, form.beta)) if ends and ends[0] < ends[1]]
        return orders + [2 + term for term in form.support]

    def price(self, form: Form) -> float:
        orders = len(self.unknowns(form)) - len(form.support)
        return sum(self._prices[term] for term in form.support) + self._order_price * orders

    def forms(self, support: Support) -> list[Form]:
        if not support:
            return [STATIC]
        betas = self.betas if self.has_beta(support) else [None]
        return [Form(support, *orders) for orders in itertools.product(self.alphas, betas)]

    def neighbours(self, support: Support, count: int) -> Iterator[Form]:
        """The forms with one term dropped, added or exchanged, or only other orders.

        They draw on the first `count` terms.
        """
        for other in nearby_supports(support, count):
            if len(other) <= MOST_TERMS:
                yield from self.forms(other)


def grid(ranges: list[Range]) -> list[tuple[float, Range]]:
    """Orders some 0.07 apart, each with its range. A fit starts with free orders if it may."""
    return [
        (float(order), (low, high))
        for low, high in _freest(ranges)
        for order in np.linspace(low, high, 1 + math.ceil((high - low) / 0.07))
    ]


def _freest(ranges: list[Range]) -> list[Range]:
    return [ends for ends in ranges if ends[0] < ends[1]] or ranges


def _ranges(bounds: Range, below: float, above: float) -> list[Range]:
    """The stretches up to `below` and from `above`, since the operator jumps past order 1, and each
    integer that ends one."""
    low, high = bounds
    stretches = [(low, min(high, below)), (max(low, above), high)]
    stretches = [ends for ends in stretches if ends[0] < ends[1]]
    integers = [(whole, whole) for whole in (1.0, 2.0) if low <= whole <= high]
    return stretches + [ends for ends in integers if ends[0] in (below, 2)] or [bounds]
