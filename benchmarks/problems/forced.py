"""Families whose difficulty lies in time: forcing, sampled inputs and pulses."""

import numpy as np

from .draw import Draw
from .laplace import driven, relaxation
from .operations import perturb
from .problem import Equation


def _relaxing(d: Draw, highest_order: float = 1.0) -> tuple[dict, float]:
    """The tensors of D^alpha y = forcing - k y, and the size of a forcing that matters."""
    alpha, size = d.order(high=highest_order), d.size()
    k = d.rate(alpha, 0.5, 1e3 if alpha <= 1 and d.chance(0.2) else 20)
    y0 = d.beside(size) * d.normal(d.rows(), 1)
    return {"y0": y0, "alpha": alpha, "k": k}, size * k


def forcing(d: Draw) -> Equation:
    tensors, push = _relaxing(d, 2.0)
    omega = d.log(1, min(400, 1 / d.finest)) / d.span
    tensors |= {"a": d.beside(push), "omega": omega}
    span = d.span
    text, wave = d.pick(
        ("sin(omega t)", lambda x, t, y, p: x.sin(p.omega * t)),
        ("cos(omega t)", lambda x, t, y, p: x.cos(p.omega * t)),
        ("sin(omega t^2 / 2T)", lambda x, t, y, p: x.sin(p.omega * t * (t / (2 * span)))),
        ("exp(-4t / T) sin(omega t)", lambda x, t, y, p: x.exp(-4 / span * t) * x.sin(p.omega * t)),
    )
    return Equation(f"a {text} - k y", lambda x, t, y, p: p.a * wave(x, t, y, p) - p.k * y, tensors)


def _samples(d: Draw, count: int) -> tuple[str, np.ndarray]:
    d.set_times(count)
    t = (d.clock() - d.start)[:, None] / d.span
    return d.pick(
        ("noisy", d.normal(*t.shape)),
        ("smooth", np.sin(d.uniform(2, 15) * t)),
        ("on and off", 1.0 * (d.normal(*t.shape) > 0.5)),
        ("constant", np.ones_like(t)),
        ("zero", np.zeros_like(t)),
    )


def sampled_input(d: Draw) -> Equation:
    if d.chance(0.25):
        tensors, push = _relaxing(d, 1.7)
        kind, u = _samples(d, d.pick(2, 3, 5))
        return Equation(
            f"a tanh(u) - k (1 + u^2 / 4) y, u {kind}",
            lambda x, t, y, p: p.a * x.tanh(p.u) - p.k * (1 + p.u * p.u / 4) * y,
            tensors | {"a": push, "u": u},
        )
    tensors, push = _relaxing(d)
    if d.chance(0.15):
        d.start, d.span, d.time_dtype = 1.7e9, d.log(100, 1e5), "float64"
        tensors["k"] = d.rate(tensors["alpha"])
    kind, u = _samples(d, d.pick(3, 5, 11, 21, 60))
    knots = d.clock() - d.start

    def formula(t, p, level):
        u = p.a * p.u[..., 0]
        bends = np.diff(np.diff(u) / np.diff(knots), prepend=0)
        step = driven(t, p, level, 1, 0.0, u[..., :1])
        return relaxation(t, p, level) + step + driven(t, p, level, 2, knots[:-1], bends)

    unit = d.size()
    return Equation(
        f"a u - k y, u {kind}",
        lambda x, t, y, p: p.a * p.u - p.k * y,
        tensors | {"a": push / unit, "u": unit * u},
        formula,
    )


def _pulse(d: Draw, narrowest: float) -> tuple[float, float]:
    """A centre and a width."""
    width = d.span * d.log(max(narrowest, d.finest), 0.2)
    centre = d.span * d.uniform(0.12, 0.85)
    d.show_pulse(centre, width)
    return centre, width


def rectangular_pulse(d: Draw) -> Equation:
    tensors, push = _relaxing(d, 1.8)
    centre, width = _pulse(d, d.pick(1e-7, 1e-3))
    on, off = d.rounded(centre - width / 2), d.rounded(centre + width / 2)
    d.avoid([on, off])
    tensors["a"] = d.beside(push * d.span / width)
    text, dose = d.pick(
        ("a ((t > on) & (t < off))", lambda x, t, p: p.a * ((t > on) & (t < off))),
        ("a where((t >= on) & (t < off), 1, 0)", lambda x, t, p: p.a * _inside(x, t, on, off)),
        ("a (t > on) - a (t > off)", lambda x, t, p: p.a * (t > on) - p.a * (t > off)),
    )
    return Equation(
        f"{text} - k y, on = {on:.9g}, off = {off:.9g}",
        lambda x, t, y, p: dose(x, t, p) - p.k * y,
        tensors,
        breakpoints=[on, off],
    )


def _inside(x, t, on: float, off: float):
    return x.where((t >= on) & (t < off), 1.0, 0.0)


def pulse_train(d: Draw) -> Equation:
    tensors, push = _relaxing(d)
    count = int(d.log(2, min(40, 0.3 / d.finest)))
    period = d.rounded(d.span / (count - d.uniform(0.05, 0.4)))
    width = d.rounded(d.log(max(d.finest, 3e-4) * d.span, period / 2))
    onsets = period * np.arange(count)
    edges = np.r_[onsets, onsets + width]
    if d.native is False or d.chance(0.3):
        for onset in onsets:
            d.add_time(onset + width * d.uniform(0.3, 0.7))
    d.avoid(edges)
    signs = np.repeat([1, -1], count)
    return Equation(
        f"a (t % {period:.9g} < {width:.9g}) - k y",
        lambda x, t, y, p: p.a * (t % period < width) - p.k * y,
        tensors | {"a": d.beside(push * period / width)},
        lambda t, p, level: relaxation(t, p, level) + driven(t, p, level, 1, edges, p.a * signs),
        breakpoints=edges,
    )


def shaped_pulse(d: Draw) -> Equation:
    tensors, push = _relaxing(d, 1.8)
    c, w = _pulse(d, 1e-3)
    # Only a switch is owed at any width, so a narrow bell always covers an output.
    text, shape, reach = d.pick(
        ("exp(-((t - c) / w)^2)", lambda x, s: x.exp(-s * s), 6),
        ("relu(1 - |t - c| / w)", lambda x, s: x.relu(1 - x.abs(s)), 1),
    )
    if reach > 1 and w < d.span / 20:
        d.add_time(c + w * d.uniform(-1, 1))
    c, w = d.rounded(c), d.rounded(w)
    return Equation(
        f"a {text} - k y",
        lambda x, t, y, p: p.a * shape(x, (t - p.c) / p.w) - p.k * y,
        tensors | {"a": d.beside(push * d.span / w), "c": c, "w": w},
        breakpoints=[c - reach * w, c, c + reach * w],
    )


def _learnt_switch(d: Draw) -> Equation:
    tensors, push = _relaxing(d)
    centre, width = _pulse(d, 1e-3)
    ends = d.chance(0.5)
    on, off = d.rounded([centre - width / 2, centre + width / 2 if ends else 2 * d.span])
    d.avoid([on, off])

    def formula(t, p, level):
        pulse = driven(t, p, level, 1, p.on, p.a) - driven(t, p, level, 1, p.off, p.a)
        return relaxation(t, p, level) + pulse

    return Equation(
        "a ((t > on) & (t < off)) - k y",
        lambda x, t, y, p: p.a * ((t > p.on) & (t < p.off)) - p.k * y,
        tensors | {"a": push * d.uniform(0.5, 5), "on": on, "off": off},
        formula,
        breakpoints=[on, off],
        wanted=["on"],
    )


def switch_time(d: Draw) -> Equation:
    d.native = None
    return _learnt_switch(d)


def _jump_with_state(d: Draw) -> Equation:
    """y rises through c once, where its forcing steps up from a to a + b."""
    alpha, size, when = d.order(0.3, 1), d.size(), d.uniform(0.2, 0.8) * d.span
    k = d.rate(alpha, 0.3, 2)
    tensors = {"y0": size * d.uniform(0, 0.2), "alpha": alpha, "k": k, "a": size * k}
    d.avoid([when])

    def before(t, p, level):
        return relaxation(t, p, level) + driven(t, p, level, 1, 0.0, p.a)

    def formula(t, p, level):
        crossing = np.full((1, 1, 1), when + 0j)
        ahead = before(when * np.array([[[0.999], [1.001]]]), p, level).real[0, :, 0]
        slope = (ahead[1] - ahead[0]) / (0.002 * when)
        for _ in range(4):  # each pass gains six digits
            crossing = crossing - (before(crossing, p, level) - p.c) / slope
        return before(t, p, level) + driven(t, p, level, 1, crossing, p.b)

    plain = perturb({name: np.atleast_1d(value) for name, value in tensors.items()}, [], 1)
    c = before(np.full((1, 1, 1), when), plain, 0).real.item()
    return Equation(
        "a + b (y > c) - k y",
        lambda x, t, y, p: p.a + p.b * (y > p.c) - p.k * y,
        tensors | {"b": size * k * d.uniform(0.2, 2), "c": c},
        formula,
        kinks=True,
    )


def right_or_refused(d: Draw) -> Equation:
    if d.chance(0.6):
        return _jump_with_state(d)
    d.native = False
    return _learnt_switch(d)
