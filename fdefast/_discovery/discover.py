"""The entry point: checks the arguments once, and hands them to a method."""

import dataclasses
import keyword
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from .._learning.arguments import (
    Array,
    float_array,
    not_negative,
    one_number,
    one_of,
    read_alpha_bounds,
    whole_number,
)
from .._learning.data import read_data, read_names
from .._learning.threads import one_thread
from .curves.discover import discover_curves
from .fields.data import read_field
from .fields.discover import discover_field
from .network import ACTIVATIONS
from .options import Options, read_method
from .result import Discovery
from .surrogate import surrogate_curves, surrogate_field
from .terms import Library, Term

_LOWEST_ORDER = 0.05


@one_thread("scipy.linalg")
def discover(
    t: Any,
    y: Any,
    *,
    x: Any = None,
    period: float | None = None,
    inputs: Any = None,
    names: Sequence[str] | str | None = None,
    library: Iterable[Term | str] | None = None,
    method: str | None = None,
    alpha: float | None = None,
    beta: float | None = None,
    alpha_bounds: tuple[float, float] = (0.0, 1.0),
    t0: float | None = None,
    y0: Any = None,
    noise: Any = None,
    penalty: float | None = None,
    activation: str | None = None,
    seed: int = 0,
    progress: bool | None = None,
) -> Discovery:
    """Finds an explicit fractional equation, D_t^alpha u = a sum of terms, in noisy samples.

    Look at the result's `adequate` first: it is false where no model explains the data.

    Args:
        t: Increasing times, even or not.
        y: Curves as `(times,)`, `(times, dim)` or `(batch, times, dim)`; with `x`, a field as
            `(times, points)`, or `t`, `x` and `y` all `(n,)`. NaN marks a missing value.
        x, period: A field's places, and its period. Without `period` the domain is bounded.
        inputs: Samples at `t` of what drives the curves.
        names: Of the states. By default `y`'s column names, or `u`, or `u0`, `u1`, ...
        library: The terms on offer, as formulas and `Term`s. By default polynomials for curves,
            and `Library.pde()` for a field.
        method: "refit", the default, needs no tuning. "surrogate" is the discovery paper's.
        alpha, beta: Fix the order in time, or in space.
        alpha_bounds: The range of the order in time, within (0, 2].
        t0, y0: When the process began, if before the first sample, and its state then, if known.
        noise: Its standard deviation, for `adequate`. By default noise is taken to be white.
        penalty, activation: For "surrogate": the price of a term, as a share of the derivative's
            mean square, and the network's "tanh" or "gaussian".
        seed: For "surrogate"'s network and search.
        progress: Whether to show progress. None shows it after five seconds.
    """
    method = read_method(method)
    tuning = _tuning(method, penalty, activation)
    seed = whole_number("seed", seed)
    lowest, highest = read_alpha_bounds(alpha_bounds)
    in_time = _bounds("alpha", alpha, (max(lowest, min(_LOWEST_ORDER, highest / 2)), highest))
    if method == "surrogate" and in_time[0] < in_time[1] and in_time[1] > 1:
        raise ValueError('method="surrogate" searches orders up to 1: lower alpha_bounds')
    in_space = _bounds("beta", beta, (0.2 if method == "refit" else 1.0 + _LOWEST_ORDER, 2.0))

    def options(default: Library, known: Sequence[str], states: int) -> Options:
        terms = default if library is None else Library(library)
        if not terms:
            raise ValueError("library holds no term")
        terms.require(known)
        return Options(terms, in_time, in_space, _noise(noise, states), seed, progress, **tuning)

    if x is not None:
        if inputs is not None:
            raise ValueError("inputs are for ODEs: a field, given by x, takes none")
        (u,) = _variables(read_names("u" if names is None else names, 1))
        field = read_field(t, x, y, period, t0, y0, u)
        known = [u, f"{u}_x", f"{u}_xx", f"{u}_xxx", f"{u}_xxxx", f"D_x^beta {u}", f"D_-x^beta {u}"]
        chosen = options(Library.pde(u), known, 1)
        return (surrogate_field if method == "surrogate" else discover_field)(field, chosen)
    if period is not None or beta is not None:
        raise ValueError("period and beta are for fields: give x as well")
    data = read_data(t, y, inputs=inputs, t0=t0, y0=y0, names=names, least_samples=8)
    variables = _variables([*data.names, *data.input_names])
    states = variables[: data.dim]
    data = dataclasses.replace(data, names=states, input_names=variables[data.dim :])
    known = [*variables, "t", *(f"{state}_{rate}" for state in states for rate in ("t", "tt"))]
    default = Library.polynomial(variables, 3 if len(variables) == 1 else 2)
    if method == "surrogate":
        paper = Library.ode(states[0]) if len(variables) == 1 else default
        return surrogate_curves(data, options(paper, known, data.dim))
    cubic = Library.polynomial(variables, 3) if library is None and 1 < len(variables) < 4 else None
    return discover_curves(data, options(default, known, data.dim), cubic)


def _tuning(method: str, penalty: Any, activation: Any) -> dict[str, Any]:
    if method != "surrogate" and (penalty is not None or activation is not None):
        raise ValueError('penalty and activation are only for method="surrogate"')
    tuning = {} if penalty is None else {"penalty": not_negative("penalty", penalty)}
    if activation is not None:
        tuning["activation"] = one_of("activation", activation, ACTIVATIONS)
    return tuning


def _bounds(name: str, order: Any, free: tuple[float, float]) -> tuple[float, float]:
    if order is None:
        return free
    fixed = one_number(name, order)
    if not 0 < fixed <= 2:
        raise ValueError(f"{name} must lie in (0, 2], not {fixed}")
    return fixed, fixed


def _noise(noise: Any, states: int) -> Array | None:
    if noise is None:
        return None
    levels = float_array("noise", noise)
    if levels.shape not in ((), (1,), (states,)) or not (np.isfinite(levels) & (levels > 0)).all():
        raise ValueError(f"noise must be a positive number, or one for each state, not {noise}")
    return np.full(states, levels)


def _variables(names: Sequence[str]) -> tuple[str, ...]:
    """Names as formulas can hold them: "Temp (C)" becomes Temp_C."""
    made = [_identifier(unicodedata.normalize("NFKC", name)) for name in names]  # as `ast` does
    if len(set(made)) < len(made) or {"t", "alpha", "beta"} & set(made):
        raise ValueError(
            f"the states' and inputs' names must differ, and t, alpha and beta are taken, but they "
            f"are {tuple(names)}: rename the columns, or give names="
        )
    return tuple(made)


def _identifier(name: str) -> str:
    if not name.isidentifier():
        letters = "".join(each if f"_{each}".isidentifier() else "_" for each in name)
        name = "_".join(filter(None, letters.split("_")))
    return name if name.isidentifier() and not keyword.iskeyword(name) else f"u{name}"
