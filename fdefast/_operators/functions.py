"""Fractional derivatives and integrals of functions and networks."""

import math
import numbers
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor

from .._arguments import can_branch_on, float_tensor, moved, require_all
from .._torch_internals import (
    ignoring_torch_compile,
    is_transformed,
    outside_torch_compile,
)
from .gauss_jacobi import node_count
from .integrand import Integrand, Intervals
from .panels import PRECISIONS
from .rules import Rule, initial_value

Function = Callable[[Tensor], Tensor]
Kind = Literal["caputo", "riemann_liouville", "integral"]


def caputo(
    fn: Function,
    t: Any,
    alpha: Any,
    *,
    t0: Any = 0.0,
    nodes: int | None = None,
    wrt: int | None = None,
    rtol: float | None = None,
) -> Tensor:
    """The Caputo derivative of `fn` at the points `t`, from the lower limit `t0`.

        D^alpha f(t) = 1 / Gamma(m - alpha) int_{t0}^{t} (t - s)^(m - alpha - 1) f^(m)(s) ds

    with m = ceil(alpha). At an integer order the value and the gradient are the limits from below,
    so the value is the ordinary derivative. At other orders the value at `t = t0` is 0.

    Args:
        fn: a torch function or network that treats each point on its own. It gets a vector of
            times, a column where `t` is a column, or rows of inputs with `wrt`.
        t: the points, none below `t0`: a float32 or float64 tensor, an array or a number.
        alpha: the order, in (0, 2]. A vector of several orders adds a leading axis to the result.
        t0: the lower limit, one for all points or one for each.
        nodes: use the plain Gauss-Jacobi rule with this many nodes and no error control. By default
            the nodes adapt to `fn` at each point.
        wrt: `t` is `(points, inputs)`, and the operator acts along this input.
        rtol: the default rule's tolerance, relative to the integral of the integrand's magnitude:
            1e-5 in float32 and 1e-10 in float64 unless given.

    Returns:
        A tensor shaped as `fn(t)`, differentiable in `t`, `t0`, `alpha` and all that `fn` uses.

    Raises:
        ValueError: where the derivative does not exist, or the tolerance cannot be met.
    """
    return _apply("caputo", fn, t, alpha, t0, nodes, wrt, rtol)


def riemann_liouville(
    fn: Function,
    t: Any,
    alpha: Any,
    *,
    t0: Any = 0.0,
    nodes: int | None = None,
    wrt: int | None = None,
    rtol: float | None = None,
) -> Tensor:
    """The Riemann-Liouville derivative of `fn` at the points `t`, from the lower limit `t0`.

        D^alpha f(t) = 1 / Gamma(m - alpha) (d/dt)^m int_{t0}^{t} (t - s)^(m - alpha - 1) f(s) ds

    with m = ceil(alpha). That of the constant 1 is (t - t0)^-alpha / Gamma(1 - alpha). Above order
    1, `fn` must be finite at `t0`. The arguments and the result are those of `caputo`.
    """
    return _apply("riemann_liouville", fn, t, alpha, t0, nodes, wrt, rtol)


def integral(
    fn: Function,
    t: Any,
    alpha: Any,
    *,
    t0: Any = 0.0,
    nodes: int | None = None,
    wrt: int | None = None,
    rtol: float | None = None,
) -> Tensor:
    """The Riemann-Liouville integral of `fn` at the points `t`, from the lower limit `t0`.

        I^alpha f(t) = 1 / Gamma(alpha) int_{t0}^{t} (t - s)^(alpha - 1) f(s) ds

    The arguments and the result are those of `caputo`.
    """
    return _apply("integral", fn, t, alpha, t0, nodes, wrt, rtol)


@outside_torch_compile
def _apply(
    kind: Kind,
    fn: Function,
    t: Any,
    alpha: Any,
    t0: Any,
    nodes: int | None,
    wrt: int | None,
    rtol: float | None,
) -> Tensor:
    if not callable(fn):
        raise TypeError(
            f"fn must be callable, got {type(fn).__name__}; for samples, use fdefast.sampled.{kind}"
        )
    t = _points(t, fn)
    takes_rows = wrt is not None or (t.ndim > 1 and t.shape[-1] == 1)
    axis, shape = _axis(wrt, t), t.shape[:-1] if takes_rows else t.shape
    intervals = _intervals(t.reshape(-1, t.shape[-1] if takes_rows else 1), axis, t0, shape)
    alpha, orders = _orders(alpha, t.device)
    nodes, rtol = _accuracy(nodes, rtol, t)
    highest = 0 if kind == "integral" else math.ceil(max(orders))
    if torch.is_grad_enabled() and not is_transformed():
        highest += alpha.requires_grad or intervals.length.requires_grad  # which move the nodes
    # Half precision inside fn would be noise far above any tolerance, and autograd takes the
    # derivative of a compiled fn for a constant.
    with torch.autocast(t.device.type, enabled=False), ignoring_torch_compile:
        f = Integrand(fn, axis, takes_rows, intervals, highest)
        result = _of_all_orders(kind, f, alpha, orders, intervals, nodes, rtol)
    return result.reshape((*([len(orders)] if len(orders) > 1 else []), *shape, *f.shape))


def _of_all_orders(
    kind: Kind,
    f: Integrand,
    alpha: Tensor,
    orders: list[float],
    intervals: Intervals,
    nodes: int | None,
    rtol: float,
) -> Tensor:
    groups: dict[int, list[int]] = {}
    for index, order in enumerate(orders):
        groups.setdefault(0 if kind == "integral" else math.ceil(order), []).append(index)
    results = []
    for m, members in groups.items():
        own = alpha if len(groups) == 1 else alpha[members]
        powers = [abs(m - orders[index]) for index in members]
        results.append(_of_group(kind, f, m, m - own if m else own, powers, intervals, nodes, rtol))
    if len(groups) == 1:
        return results[0]
    listed = [index for members in groups.values() for index in members]
    return torch.cat(results)[torch.tensor(listed).argsort()]


def _of_group(
    kind: Kind,
    f: Integrand,
    m: int,
    c: Tensor,
    powers: list[float],
    intervals: Intervals,
    nodes: int | None,
    rtol: float,
) -> Tensor:
    """The operator for orders that share one integer derivative. `powers` lists the values of c."""
    length = intervals.length
    differentiated = c.requires_grad or is_transformed()
    if max(powers) == 0 and not differentiated:
        return f(intervals.last.clone(), m).expand(len(powers), -1, -1).contiguous()
    rule = Rule(f, m, c, nodes or PRECISIONS[length.dtype].nodes, length)

    def evaluate(part: Intervals) -> Tensor:
        if nodes:
            total, value = rule.plain(part), None
        else:
            total, value = rule.adaptive(part, powers, rtol, kind == "caputo")
        if kind != "riemann_liouville":
            return total
        value = initial_value(f, m - 1, part) if value is None else value
        if m == 2:
            start = initial_value(f, 0, part)
            total = total + rule.power_law(start, part.length, twice=True)
            # At t0 itself, the stronger of two infinities decides.
            value = value.masked_fill((part.length == 0)[:, None] & (start != 0), 0)
        return total + rule.power_law(value, part.length)

    def in_pieces(whole: Intervals) -> Tensor:
        pieces = whole.pieces(len(rule.fractions))
        first = evaluate(pieces[0])
        if len(pieces) == 1:
            return first
        if first.requires_grad or is_transformed():
            return torch.cat([first, *map(evaluate, pieces[1:])], 1)
        # Small results kept between large temporaries would fragment the heap without bound.
        result = first.new_empty(len(c), len(whole.length), first.shape[2])
        for piece, part in zip(pieces, result.split(first.shape[1], 1), strict=True):
            part.copy_(first if piece is pieces[0] else evaluate(piece))
        return result

    # An empty interval gives 0 without a call of fn, whose slope may be infinite there.
    skips_empty = kind != "riemann_liouville" and min(powers) > 0 and can_branch_on(length)
    if len(length) and (not skips_empty or length.all()):
        return in_pieces(intervals)
    chosen, zeros = length.nonzero()[:, 0], length.new_zeros(len(c), len(length), f.shape.numel())
    return zeros.index_copy(1, chosen, in_pieces(intervals.take(chosen))) if len(chosen) else zeros


def _points(t: Any, fn: Function) -> Tensor:
    points = float_tensor("t", t)
    if points is not t and isinstance(fn, torch.nn.Module):
        points = points.to(next(fn.parameters(), points))
    if points.dtype not in PRECISIONS:
        raise TypeError(f"t must be float32 or float64, got {points.dtype}")
    return points


def _axis(wrt: int | None, t: Tensor) -> int:
    if wrt is None:
        return 0
    if isinstance(wrt, bool) or not isinstance(wrt, numbers.Integral):
        raise TypeError(f"wrt must be the index of an input, got {wrt!r}")
    if t.ndim < 2:
        raise ValueError(f"with wrt, t must be (points, inputs), got shape {tuple(t.shape)}")
    if not -t.shape[-1] <= wrt < t.shape[-1]:
        raise ValueError(f"wrt is {wrt}, but t has {t.shape[-1]} inputs")
    return wrt % t.shape[-1]


def _intervals(rows: Tensor, axis: int, t0: Any, shape: torch.Size) -> Intervals:
    start = moved(float_tensor("t0", t0), rows.device, rows.dtype)
    try:
        start = (start[..., 0] if start.shape == (*shape, 1) else start).expand(shape).reshape(-1)
    except RuntimeError:
        raise ValueError(
            f"t0 must broadcast to the points' shape {tuple(shape)}, got {tuple(start.shape)}"
        ) from None
    length = rows[:, axis] - start
    valid = (length >= 0) & (length < math.inf)
    require_all(valid, length, "t - t0 must be finite and not negative")
    first = start[:, None] if rows.shape[1] == 1 else rows.select_scatter(start, 1, axis)
    return Intervals(first, rows, length)


def _orders(alpha: Any, device: torch.device) -> tuple[Tensor, list[float]]:
    alpha = float_tensor("alpha", alpha)
    if alpha.numel() != 1 and (alpha.ndim != 1 or not len(alpha)):
        raise ValueError(f"alpha must be a number or a vector, got shape {tuple(alpha.shape)}")
    if not can_branch_on(alpha):
        raise ValueError(
            "alpha chooses the integer derivative, so it must be readable: pass a vector of orders "
            "in place of vmap, and a number while a CUDA graph is captured"
        )
    alpha = alpha.reshape(-1)
    orders = [order.item() for order in alpha.detach().cpu()]
    for order in orders:
        if not 0 < order <= 2:
            raise ValueError(f"alpha must be in (0, 2], got {order}")
    # Rules are made in float64, which not every accelerator has.
    return moved(
        alpha, device if device.type == "cuda" else torch.device("cpu"), torch.float64
    ), orders


def _accuracy(nodes: int | None, rtol: float | None, t: Tensor) -> tuple[int | None, float]:
    if nodes is not None:
        if rtol is not None:
            raise ValueError("nodes fixes the rule, so rtol cannot be met: pass one of them")
        return node_count("nodes", nodes), 0.0
    if not can_branch_on(t):
        raise ValueError(
            "the default rule adapts to the values of fn, which vmap and CUDA graphs hide: "
            "pass nodes=, or give all points in one call"
        )
    if rtol is None:
        return None, PRECISIONS[t.dtype].rtol
    if not isinstance(rtol, numbers.Real) or not 0 < rtol < 1:
        raise ValueError(f"rtol must be a number between 0 and 1, got {rtol!r}")
    return None, float(rtol)
