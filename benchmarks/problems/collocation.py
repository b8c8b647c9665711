"""A plain solver for references: Gauss collocation of y = y0 + t dy0 + I^alpha f, with tangents.

f is a polynomial on each step, and the history is summed directly. Steps end at the breakpoints
and at kinks, and shrink until the last Legendre coefficients of f and its tangents do not matter.
A state is (components, 1 + learnt entries): the value, then the derivative in each entry.
"""

from types import SimpleNamespace

import numpy as np
from numpy.polynomial import legendre
from scipy.special import digamma, rgamma

from .operations import STEP, ComplexOperations, perturb
from .problem import Equation

STAGES = 16
NODES, WEIGHTS = legendre.leggauss(STAGES)
TO_LEGENDRE = np.linalg.inv(legendre.legvander(NODES, STAGES - 1))
FRACTIONS = np.r_[0, (NODES + 1) / 2, 1]  # of a step: its start, its nodes and its end
NEAR = 0.25  # within this many lengths of a step, Gauss's rule cannot integrate the kernel
SHORTEST = 1e-13  # of the span
MOST_TRIALS = 2000


def integral_weights(alpha: float, edges, anchor: float, offsets) -> tuple[np.ndarray, np.ndarray]:
    """The matrix from f at all nodes to I^alpha f at anchor + offsets, and its d/dalpha."""
    lengths = np.diff(edges)
    lags = (anchor - edges) + offsets[:, None]  # in this order, short steps keep their digits
    far = lags[:, 1:] > NEAR * lengths
    distances = np.where(far[..., None], lags[:, :-1, None] - lengths[:, None] * FRACTIONS[1:-1], 1)
    logs = np.log(distances)
    weights = np.exp((alpha - 1) * logs) * (far * lengths / 2)[..., None] * WEIGHTS
    slopes = weights * logs

    # The moments of (x - s)^(a - 1) against Legendre's polynomials obey a three-term recurrence.
    target, step = np.nonzero(~far & (lags[:, :-1] > 0))
    a, half = alpha + 1j * STEP, lengths[step] / 2
    left, right = lags[target, step] / half, np.maximum(lags[target, step + 1], 0) / half
    x, at_left, at_right = left - 1, left**a, right**a
    moments = [(at_left - at_right) / a]
    moments.append(x * moments[0] - (left * at_left - right * at_right) / (a + 1))
    for k in range(1, STAGES - 1):
        moments.append(((2 * k + 1) * x * moments[k] - (k - a) * moments[k - 1]) / (k + 1 + a))
    near = (np.array(moments) * half**a).T @ TO_LEGENDRE
    weights[target, step], slopes[target, step] = near.real, near.imag / STEP

    weights, slopes = (rgamma(alpha) * w.reshape(len(offsets), -1) for w in (weights, slopes))
    return weights, slopes - digamma(alpha) * weights


class Collocation:
    """One row of a batch."""

    def __init__(self, equation: Equation, tensors: dict, learnt: list[str], times: np.ndarray):
        self.f, self.times, self.span = equation.f, times, times[-1]
        self.dim = dim = len(tensors["y0"])
        stops = np.r_[equation.breakpoints, times if "u" in tensors else self.span]
        self.stops = np.unique(stops[(stops > 0) & (stops <= self.span)])
        self.plain, self.moved = perturb(tensors, [], dim), perturb(tensors, learnt, dim)
        self.columns = 1 + sum(tensors[name].size for name in learnt)
        self.alpha = self._as_state(self.moved.alpha)
        self.y0 = self._as_state(self.moved.y0)
        self.dy0 = self._as_state(getattr(self.moved, "dy0", 0.0)) * (self.alpha[:, :1] > 1)

    def _as_state(self, moved) -> np.ndarray:
        moved = np.broadcast_to(moved, (self.dim + self.columns - 1, 1, self.dim))[:, 0]
        return np.c_[moved[0].real, moved[self.dim :].imag.T / STEP]

    def _evaluate(self, t, y, p, directions: int):
        """f, its derivatives in y and then in the learnt entries, and the switching functions."""
        if hasattr(p, "u"):
            hats = np.array([np.interp(t, self.times, one) for one in np.eye(len(self.times))])
            p = SimpleNamespace(**{**vars(p), "u": hats.T @ p.u[:, 0]})
        x = ComplexOperations()
        f = self.f(x, t[None, :, None], y + 1j * STEP * np.eye(directions, self.dim)[:, None], p)
        return f[0].real, f.imag.transpose(1, 2, 0) / STEP, [switch[0] for switch in x.switches]

    def _history(self, edges, slopes, anchor, offsets):
        """The states from the finished steps, and the weights of any step that is still open."""
        states = self.y0 + (anchor + offsets)[:, None, None] * self.dy0
        done = len(slopes)
        own = np.zeros((2, self.dim, len(offsets), (len(edges) - 1) * STAGES - done))
        orders = self.alpha[:, 0]
        matrices = {alpha: integral_weights(alpha, edges, anchor, offsets) for alpha in set(orders)}
        for i, alpha in enumerate(orders):
            weights, by_order = matrices[alpha]
            states[:, i] += weights[:, :done] @ slopes[:, i]
            states[:, i, 1:] += np.outer(by_order[:, :done] @ slopes[:, i, 0], self.alpha[i, 1:])
            own[:, i] = weights[:, done:], by_order[:, done:]
        return states, *own

    def _step(self, edges, slopes, y):
        """The last step's slopes, states and switching functions, or None if Newton fails."""
        dim = self.dim
        offsets = (edges[-1] - edges[-2]) * FRACTIONS
        t = edges[-2] + offsets
        states, weights, by_order = self._history(edges, slopes, edges[-2], offsets)
        y = np.tile(y, (len(t), 1))
        for _ in range(12):
            f, jacobian, _ = self._evaluate(t[1:-1], y[1:-1], self.plain, dim)
            if not np.isfinite(jacobian).all():
                return None
            f = f + np.einsum("mij,mj->mi", jacobian, (states[..., 0] - y)[1:-1])
            f = _solve_stages(jacobian, weights[:, 1:-1], f[..., None])[..., 0]
            previous, y = y, states[..., 0] + np.einsum("imn,ni->mi", weights, f)
            if (np.abs(y - previous) <= 1e-9 * np.abs(y).max(0) + 1e-200).all():
                break  # convergence is quadratic, so y is exact to rounding
        else:
            return None

        _, derivatives, switches = self._evaluate(t, y, self.moved, dim + self.columns - 1)
        jacobian, sources = derivatives[1:-1, :, :dim], derivatives[1:-1, :, dim:]
        states[..., 1:] += np.einsum("imn,ni,ic->mic", by_order, f, self.alpha[:, 1:])
        sources = sources + jacobian @ states[1:-1, :, 1:]
        tangents = _solve_stages(jacobian, weights[:, 1:-1], sources)
        new = np.concatenate([f[..., None], tangents], -1)
        states += np.einsum("imn,nic->mic", weights, new)
        return (new, states, switches) if np.isfinite(states).all() else None

    def _error(self, new, start: float, h: float) -> np.ndarray:
        """How far the last Legendre coefficients on a step can move a later output."""
        tail = np.abs(np.tensordot(TO_LEGENDRE[-2:], new, 1)).max(0)
        alpha = self.alpha[:, :1]
        ahead = self.times[np.searchsorted(self.times, start, "right")] - start
        return tail * h * np.where(alpha < 1, max(ahead, h), self.span) ** (alpha - 1)

    def solve(self, tolerance: float, tangent_tolerance: float, sizes=0.0, shortest=SHORTEST):
        """The states at the output times, and their largest magnitudes over the solve.

        Errors are relative to the largest magnitude so far, which is at least `sizes`.
        """
        tolerances = np.r_[tolerance, np.full(self.columns - 1, tangent_tolerance)]
        slack = self.span * min(tangent_tolerance, tolerance**0.5) / 100  # in the time of a kink
        edges, slopes = np.zeros(1), np.zeros((0, self.dim, self.columns))
        y, peaks = self.y0[:, 0], np.abs(self.y0)
        h, kink, singular = self.span / 4, np.inf, True
        for _ in range(MOST_TRIALS):
            start = edges[-1]
            if start == self.span:
                return self._history(edges, slopes, 0.0, self.times)[0], peaks
            stop = min(kink, self.stops[np.searchsorted(self.stops, start, "right")])
            end = stop if start + 1.1 * h >= stop else start + h
            length = end - start
            step = self._step(np.r_[edges, end], slopes, y)
            if step is None:
                h = length / 4
                if h < SHORTEST * self.span:
                    break
                continue
            new, states, switches = step
            root = _first_root(switches, length, slack)
            if root is not None:
                kink = start + root
                continue
            reached = np.maximum(peaks, np.abs(states).max(0))
            scale = np.maximum(reached, sizes)
            scale[:, 1:] = scale[:, 1:].max(0)
            error = (self._error(new, start, length) / (tolerances * scale + 1e-200)).max() + 1e-30
            if error > 1 and length > 1.2 * shortest * self.span:
                factor = 0.3 * error**-0.7 if singular else 0.7 * error**-0.1
                h = max(length * max(factor, 1e-4), shortest * self.span)
                continue
            edges, slopes = np.r_[edges, end], np.concatenate([slopes, new])
            y, peaks, singular = states[-1, :, 0], reached, end == stop
            if singular:
                kink = np.inf
            else:
                # Always grow: a stiff transient leaves a residue that no step length changes.
                h = length * np.clip(0.8 * error**-0.125, 1.2, 5)
            h = min(h, self.span / 4)
        raise ArithmeticError(f"the reference stalls at {edges[-1] / self.span:.3g} of the span")


def _solve_stages(jacobian, weights, sources) -> np.ndarray:
    """F = sources + jacobian weights F, solved in the units of y, which all orders share."""
    units = np.tile(weights[:, -1].sum(-1), STAGES)[:, None]
    coupling = np.einsum("mij,jmn->minj", jacobian, weights).reshape(len(units), -1)
    matrix = np.eye(len(units)) - units * coupling / units.T
    rows = np.abs(matrix).max(1, keepdims=True)  # or a stiff row would swamp the others' digits
    scaled = np.linalg.solve(matrix / rows, units * sources.reshape(len(units), -1) / rows)
    return (scaled / units).reshape(sources.shape)


def _first_root(switches: list[np.ndarray], length: float, slack: float) -> float | None:
    """The first change of sign on a step that is further than `slack` from its ends."""
    if not switches:
        return None
    values = np.concatenate(switches, -1)
    node, which = np.nonzero(values[:-1] * values[1:] < 0)
    before, after = values[node, which], values[node + 1, which]
    roots = length * (FRACTIONS[node] + np.diff(FRACTIONS)[node] * before / (before - after))
    return min(roots[(roots > slack) & (roots < length - slack)], default=None)
