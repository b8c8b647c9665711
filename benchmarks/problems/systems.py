"""Families whose difficulty lies in the state: stiffness, kinks, scales and nonlinearity."""

import dataclasses

import numpy as np
from scipy.integrate import solve_ivp

from .draw import Draw
from .laplace import relaxation, response
from .problem import Equation


def _in_units(d: Draw, text: str, g, tensors: dict, duration: float, size=None, **rest) -> Equation:
    """The equation of g over [0, duration], in the drawn units of time and state."""
    size = d.size() if size is None else size
    pace = duration / d.span
    rates = pace ** np.broadcast_to(tensors["alpha"], np.shape(tensors["y0"])[-1:])
    return Equation(
        f"gain g(t * {pace:.6g}, y / {size:.6g}), g = {text}",
        lambda x, t, y, p: p.gain * g(x, t * pace, y / size, p),
        tensors | {"y0": size * np.array(tensors["y0"]), "gain": size * rates},
        fixed=["gain"],
        **rest,
    )


def _columns(y) -> list:
    return [y[..., i : i + 1] for i in range(y.shape[-1])]


def batch(d: Draw) -> Equation:
    """Rows with their own rates and sizes, and perhaps their own orders."""
    rows, dim = d.pick(2, 5, 9, 17), d.pick(1, 2, 3)
    own_orders = d.chance(0.4)
    alpha = d.uniform(0.1, 1, rows, 1) if own_orders else d.orders(dim, high=1)
    k = (d.log(0.1, d.pick(10, 1e4), rows, dim) / d.span) ** alpha
    sizes = d.log(1e-6, 1e6, rows, 1) if d.chance(0.4) else d.size()
    d.set_times(d.pick(2, 5, 21))
    y0, a = sizes * d.normal(rows, dim), d.beside(1) * sizes * k * d.normal(rows, dim)
    return Equation(
        "a - k y",
        lambda x, t, y, p: p.a - p.k * y,
        {"y0": y0, "alpha": alpha, "k": k, "a": a},
        lambda t, p, level: relaxation(t, p, level) + p.a * response(1, t, p.alpha, p.k, level),
        per_row=["k", "a", "alpha"] if own_orders else ["k", "a"],
    )


def linear_system(d: Draw) -> Equation:
    dim = d.pick(1, 2, 2, 3, 4)
    alpha = d.orders(dim)
    mixing, turning = d.normal(dim, dim), d.normal(dim, dim)
    matrix = -mixing @ mixing.T / dim - 0.1 * np.eye(dim)
    if alpha.max() <= 1:
        matrix += d.pick(0, 1) * (turning - turning.T)
    grows = d.chance(0.15)
    if grows:
        matrix = -matrix / np.linalg.norm(matrix, 2)
    return _in_units(
        d,
        "A y + b",
        lambda x, t, y, p: x.linear(y, p.A) + p.b,
        {"y0": d.normal(d.rows(), dim), "alpha": alpha, "A": matrix, "b": d.beside(1) * mixing[0]},
        d.log(1, 6 if grows or alpha.size > 1 else 30),
    )


def stiff(d: Draw) -> Equation:
    k = d.log(1e2, 1e7)

    def tracking(x, t, y, p):
        return p.k * (p.a * x.cos(t) - y)

    def cubic(x, t, y, p):
        return p.k * (p.a + x.sin(t) / 4 - y - y * y * y)

    def fast_and_slow(x, t, y, p):
        fast, slow = _columns(y)
        return x.join(p.k * (slow * slow - fast), -p.a * fast - slow)

    text, g, dim = d.pick(
        ("k (a cos t - y)", tracking, 1),
        ("k (a + sin(t) / 4 - y - y^3)", cubic, 1),
        ("(k (z^2 - x), -a x - z)", fast_and_slow, 2),
    )
    tensors = {"y0": d.uniform(0.2, 1.5, 1, dim), "alpha": d.orders(dim, high=1)}
    equation = _in_units(d, text, g, tensors | {"k": k, "a": d.uniform(0.5, 2)}, d.log(1, 10))
    # These gradients come from y's lag of 1 / k behind its target, which rounding must not hide.
    hidden = ["k", "alpha"] if k * d.finest > 0.02 else []
    return dataclasses.replace(equation, fixed=[*equation.fixed, *hidden])


def nonlinear(d: Draw) -> Equation:
    def logistic(x, t, y, p):
        return p.a * y * (1 - y / p.b)

    def pendulum(x, t, y, p):
        return p.b * x.cos(t) / 10 - p.a * x.sin(y)

    def brusselator(x, t, y, p):
        u, v = _columns(y)
        return x.join(p.a - (p.b + 1) * u + u * u * v, p.b * u - u * u * v)

    def van_der_pol(x, t, y, p):
        u, v = _columns(y)
        return x.join(v, p.a * (1 - u * u) * v - p.b * u)

    def epidemic(x, t, y, p):
        s, i, _ = _columns(y)
        return x.join(-2 * p.a * s * i, 2 * p.a * s * i - p.b * i / 3, p.b * i / 3)

    text, g, y0, highest_order = d.pick(
        ("a y (1 - y / b)", logistic, d.log(1e-3, 3, d.rows(), 1), 1),
        ("b cos(t) / 10 - a sin y", pendulum, d.uniform(-1, 1, d.rows(), 1), 2),
        ("Brusselator", brusselator, d.uniform(0.5, 3, 1, 2), 1),
        ("van der Pol", van_der_pol, d.uniform(-2, 2, 1, 2), 1),
        ("SIR", epidemic, np.array([[1, d.log(1e-6, 0.1), 0]]), 1),
    )
    # At low orders the Brusselator ignites within the rounding of time.
    alpha = d.orders(y0.shape[1], 0.7 if g is brusselator else 0.3, highest_order)
    tensors = {"y0": y0, "alpha": alpha, "a": d.uniform(0.5, 1.5), "b": d.uniform(1, 3)}
    return _in_units(d, text, g, tensors, d.log(2, 15))


def kinks(d: Draw) -> Equation:
    text, term = d.pick(
        ("relu(y - c)", lambda x, z: x.relu(z)),
        ("|y - c| / 2", lambda x, z: x.abs(z) / 2),
        ("clamp(y - c, -0.2, 0.3)", lambda x, z: x.clamp(z, -0.2, 0.3)),
        ("where(y > c, y - c, (y - c) / 5)", lambda x, z: x.where(x.above(z, 0), z, z / 5)),
    )
    tensors = {
        "y0": d.uniform(-1.5, 1.5, d.pick(1, 1, 1, 2), 1),
        "alpha": d.order(0.2, 1.8),
        "a": d.beside(1.5),
        "b": d.uniform(0.3, 2),
        "c": d.uniform(-0.4, 0.4),
    }
    return _in_units(
        d,
        f"a sin t - y - b {text}",
        lambda x, t, y, p: p.a * x.sin(t) - y - p.b * term(x, y - p.c),
        tensors,
        d.log(2, 10),
        kinks=True,
    )


def network(d: Draw) -> Equation:
    dim, width = d.pick(1, 2, 2, 3), d.pick(4, 6, 8)
    activation = d.pick("tanh", "relu")
    last = d.pick(1, 1, 1, 1, d.log(1e-9, 1e-2), 0)
    tensors = {
        "y0": d.normal(d.pick(1, 1, 1, 2, 3, 9), dim) * d.pick(1, 1, 1, d.log(1e-9, 1e-2), 0),
        "alpha": d.orders(dim, 0.3, 1.5),
        "W1": d.normal(width, dim) / dim**0.5,
        "b1": d.normal(width) / 2,
        "W2": last * d.normal(dim, width) / width**0.5,
        "b2": last * d.normal(dim) / 2,
    }
    leak = d.pick(0.0, 1.0)

    def g(x, t, y, p):
        return x.linear(getattr(x, activation)(x.linear(y, p.W1) + p.b1), p.W2) + p.b2 - leak * y

    text = f"W2 {activation}(W1 y + b1) + b2 - {leak} y"
    return _in_units(d, text, g, tensors, d.log(0.5, 3), 1.0, kinks=activation == "relu")


def _seasonal(d: Draw) -> Equation:
    omega = d.uniform(1, 2.2) * 2 * np.pi / d.span
    depth = d.uniform(2, min(20, 0.5 / d.finest))  # y falls to exp(-depth)
    return Equation(
        "-a sin(omega t) y",
        lambda x, t, y, p: -p.a * x.sin(p.omega * t) * y,
        {"y0": d.size() * d.log(0.5, 2, d.rows(), 1), "alpha": 1, "a": depth * omega / 2}
        | {"omega": omega},
        lambda t, p, level: p.y0 * np.exp(p.a * (np.cos(p.omega * t) - 1) / p.omega),
        fixed=["alpha"],
    )


def _predator_and_prey(d: Draw) -> Equation:
    size, pace = d.size(), d.uniform(10, 30) / d.span

    def formula(t, p, level):
        """In logarithms, where a dip loses no digits."""
        log_y0, rates = (v[:, 0] for v in np.broadcast_arrays(np.log(p.y0 / size + 0j), p.rates))

        def growth(_, z):
            return (rates * [1, -1] * (1 - np.exp(z.reshape(-1, 2)[:, ::-1]))).ravel()

        times, back = np.unique(t, return_inverse=True)
        tol = max(d.rtol or 1e-8, 1e-8) * 1e-3 / 7**level
        z = solve_ivp(growth, times[[0, -1]], log_y0.ravel(), "DOP853", times, rtol=tol, atol=tol).y
        return size * np.exp(z.reshape(-1, 2, len(times))[..., back.ravel()].transpose(0, 2, 1))

    def f(x, t, y, p):
        prey, predator = _columns(y / size)
        return p.rates * y * x.join(1 - predator, prey - 1)

    y0 = size * np.array([d.uniform(3, 12), d.uniform(0.5, 2)])
    tensors = {"y0": y0, "alpha": 1, "rates": pace * d.uniform(0.7, 1.4, 2)}
    return Equation(f"Lotka-Volterra about {size:.6g}", f, tensors, formula, fixed=["alpha"])


def dip(d: Draw) -> Equation:
    """A component falls far below its peak, or starts there, and grows back."""
    if d.chance(0.7):
        return d.pick(_seasonal, _predator_and_prey)(d)
    tensors = {"y0": [d.log(1e-9, 1e-3)], "alpha": d.order(0.6, 1), "a": d.uniform(0.8, 1.2)}
    return _in_units(d, "a y (1 - y)", lambda x, t, y, p: p.a * y * (1 - y), tensors, d.log(10, 30))


def equilibrium(d: Draw) -> Equation:
    """At rest or nearly so, where the values say nothing of how the gradients move."""
    size, stable = d.size(), d.chance(0.7)
    alpha = d.order(high=1.8 if stable else 1)
    offset = d.pick(0, 0, d.sign() * d.uniform(0.03, 0.1)) if stable else 0
    tensors = {
        "y0": size * (1 + offset) * stable,
        "alpha": alpha,
        "r": d.rate(alpha, 1, 30 if stable else 5) / size,
        "K": size,
        "a": 0.0,
    }
    if alpha > 1:
        tensors["dy0"] = [[0.0]]
    omega = d.log(1, min(100, 1 / d.finest)) / d.span
    return Equation(
        f"r y (K - y) + a sin({omega:.6g} t)",
        lambda x, t, y, p: p.r * y * (p.K - y) + p.a * x.sin(omega * t),
        tensors,
    )


def domain_edge(d: Draw) -> Equation:
    tiny = d.log(1e-9, 1e-2)
    text, g, y0, a = d.pick(
        ("a - b sqrt y", lambda x, t, y, p: p.a - p.b * x.sqrt(y), 1.0, d.log(0.01, 0.3)),
        ("a - b sqrt y", lambda x, t, y, p: p.a - p.b * x.sqrt(y), tiny, 1.0),
        ("a sqrt y - b y", lambda x, t, y, p: p.a * x.sqrt(y) - p.b * y, tiny, 1.0),
        ("-b y log(y / a)", lambda x, t, y, p: -p.b * y * x.log(y / p.a), tiny, 1.0),
        ("-b y log(y / a)", lambda x, t, y, p: -p.b * y * x.log(y / p.a), 1.0, d.log(1e-4, 0.1)),
        ("b sqrt(1 - y) - a", lambda x, t, y, p: p.b * x.sqrt(1 - y) - p.a, 0.0, d.log(0.1, 0.3)),
    )
    tensors = {"y0": [y0], "alpha": d.order(0.5, 1), "a": a, "b": d.uniform(0.7, 1.5)}
    return _in_units(d, text, g, tensors, d.log(1, 10))


def neighbours(d: Draw) -> Equation:
    """A forced component beside one that has nothing to do with it."""
    alpha = d.orders(2, high=1)
    first, second = np.broadcast_to(alpha, 2)
    size, other = d.size(), d.log(1e-9, 1e9)
    k, omega = d.rate(first), d.log(3, min(100, 1 / d.finest)) / d.span
    jump, pace = d.rounded(d.span * d.uniform(0.2, 0.8)), 1 / d.span
    text, g, fastest = d.pick(
        ("-z", lambda x, t, z: -z, 10),
        ("-z", lambda x, t, z: -z, 1e6),
        ("0", lambda x, t, z: 0 * z, 10),
        (f"{other:.6g} cos(50 t / T) - z", lambda x, t, z: other * x.cos(50 * pace * t) - z, 10),
        (f"-z where(t > {jump:.6g}, 3, 1)", lambda x, t, z: x.where(t > jump, -3 * z, -z), 10),
    )
    d.avoid([jump])

    def f(x, t, y, p):
        own, z = _columns(y)
        return x.join(p.a * x.sin(omega * t) - p.k * own, p.b * g(x, t, z))

    tensors = {"y0": [d.beside(size), other], "alpha": alpha, "k": k, "a": d.beside(size * k)}
    return Equation(
        f"(a sin({omega:.6g} t) - k x, b ({text}))",
        f,
        tensors | {"b": d.rate(second, fastest / 10, fastest)},
        breakpoints=[jump] if "where" in text else [],
    )
