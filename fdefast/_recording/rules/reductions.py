"""Sums, norms and differences along an axis."""

from typing import Any

from ..symbols import Symbol
from .arithmetic import sqrt, where
from .registry import Dims, rule


@rule("sum")
def total(x: Symbol, dim: Dims = None, keepdim: bool = False) -> Symbol:
    if x.ndim == 0:
        return x.moved("clone")
    chosen = [dim] if isinstance(dim, int) else dim or range(x.ndim)
    dims = sorted(d % x.ndim for d in chosen)
    kept = [d for d in range(x.ndim) if d not in dims]
    result = x.builder.sum_last(x.moved("permute", *kept, *dims).moved("flatten", len(kept)))
    shape = [1 if d in dims else size for d, size in enumerate(x.shape)]
    return result.moved("reshape", shape) if keepdim else result


@rule()
def mean(x: Symbol, *arguments: Any, **options: Any) -> Symbol:
    result = total(x, *arguments, **options)
    return result / (x.shape.numel() // result.shape.numel())


@rule("norm", "vector_norm")
def norm(
    x: Symbol, p: Any = None, dim: Dims = None, keepdim: bool = False, *, ord: Any = None
) -> Symbol:
    p = p if ord is None else ord
    one_axis = isinstance(dim, int)
    if not (p in (None, "fro") or (p == 2 and one_axis)):
        raise TypeError
    squares = total(x * x, dim, keepdim)
    return where(squares, sqrt(where(squares, squares, 1)), 0)  # no gradient at 0, as in torch


@rule()
def diff(x: Symbol, n: int = 1, dim: int = -1) -> Symbol:
    for _ in range(n):
        length = x.shape[dim] - 1
        x = x.moved("narrow", dim, 1, length) - x.moved("narrow", dim, 0, length)
    return x
