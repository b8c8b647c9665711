"""The forms that a field's equation may take, and what each costs in the information criterion."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ..._learning.data import Array
from ..options import Options
from ..regression import Support
from .samples import Samples
from .space import fractional_variables

Range = tuple[float, float]  # of an order; equal ends fix it

MOST_TERMS = 6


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
    """All the forms that a library and the bounds on the orders allow."""

    def __init__(self, samples: Samples, options: Options) -> None:
        self.library, self._samples = options.library, samples
        self.alphas = _ranges(options.alpha_bounds, 1.0, 1.02)
        self.betas = _ranges(options.beta_bounds, 0.95, 1.05)  # nearer to 1, the term is u_x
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
        self.term_price = self._order_price + 2 * math.log(len(self.library))

    def has_beta(self, support: Support) -> bool:
        return bool(self._powers[list(support)].any())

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
        return self.term_price * len(form.support) + self._order_price * orders

    def forms(self, support: Support) -> list[Form]:
        if not support:
            return [STATIC]
        betas = self.betas if self.has_beta(support) else [None]
        return [Form(support, *orders) for orders in itertools.product(self.alphas, betas)]

    def neighbours(self, support: Support) -> Iterator[Form]:
        """The forms with one term dropped, added or exchanged, or only other orders."""
        others = [term for term in range(len(self.library)) if term not in support]
        for dropped, added in itertools.product([None, *support], [None, *others]):
            terms = [term for term in (*support, added) if term not in (dropped, None)]
            if len(terms) <= MOST_TERMS:
                yield from self.forms(tuple(sorted(terms)))  # type: ignore[type-var, arg-type]


def _ranges(bounds: Range, below: float, above: float) -> list[Range]:
    """The stretches up to `below` and from `above`, since the operator jumps past order 1, and each
    integer that ends one."""
    low, high = bounds
    stretches = [(low, min(high, below)), (max(low, above), high)]
    stretches = [ends for ends in stretches if ends[0] < ends[1]]
    integers = [(whole, whole) for whole in (1.0, 2.0) if low <= whole <= high]
    return stretches + [ends for ends in integers if ends[0] in (below, 2)] or [bounds]
