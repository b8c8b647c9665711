"""Products of matrices and vectors."""

import functools
import operator
import string
from typing import Any

import torch

from ..._kernels.graph import Matrix
from ..symbols import Symbol
from .arithmetic import affine
from .reductions import total
from .registry import RULES, rule


def _as_matrix(x: Symbol, transposed: bool, bias: int | None = None) -> Matrix | None:
    if x.offset is None or x.ndim != 2:
        return None
    rows, columns = reversed(x.shape) if transposed else x.shape
    return Matrix(x.offset, rows, columns, transposed, bias)


@rule()
def matmul(a: Symbol, b: Symbol) -> Symbol:
    if matrix := _as_matrix(b, True):
        return a.builder.linear(a, matrix)
    if matrix := _as_matrix(a, False):
        if b.ndim == 1:
            return a.builder.linear(b, matrix)
        return a.builder.linear(b.moved("transpose", -1, -2), matrix).moved("transpose", -1, -2)
    if b.ndim == 1:
        return total(a * b, -1)
    if a.ndim == 1:
        return total(a.moved("unsqueeze", -1) * b, -2)
    return total(a.moved("unsqueeze", -1) * b.moved("unsqueeze", -3), -2)


@rule()
def linear(input: Symbol, weight: Symbol, bias: Symbol | None = None) -> Symbol:
    offset = bias.offset if bias and bias.shape == weight.shape[:1] else None
    if matrix := _as_matrix(weight, False, offset):
        return affine(input.builder.linear(input, matrix), None, bias if offset is None else None)
    return affine(matmul(input, weight.moved("t")), None, bias)


@rule()
def einsum(equation: str, *operands: Any) -> Symbol:
    factors = operands[0] if isinstance(operands[0], list | tuple) else operands
    left, arrow, output = equation.replace(" ", "").partition("->")
    inputs = left.split(",")
    spare = "".join(axis for axis in string.ascii_letters if axis not in equation)
    counts = [x.ndim - len(own.replace("...", "")) for x, own in zip(factors, inputs, strict=True)]
    inputs = [own.replace("...", spare[:n][::-1]) for own, n in zip(inputs, counts, strict=True)]
    output = output.replace("...", spare[: max(counts)][::-1])
    if not arrow or any(len(set(axes)) < len(axes) for axes in inputs):
        raise TypeError
    axes = "".join(dict.fromkeys(output + "".join(inputs)))

    def aligned(x: Symbol, own: str) -> Symbol:
        missing = "".join(axis for axis in axes if axis not in own)
        padded = x.entries.reshape(*x.shape, *[1] * len(missing))
        return Symbol(x.builder, padded.permute([(own + missing).index(axis) for axis in axes]))

    product = functools.reduce(operator.mul, map(aligned, factors, inputs))
    summed = range(len(output), len(axes))
    return total(product, summed) if summed else product


@rule()
def cross(a: Symbol, other: Symbol, dim: int) -> Symbol:
    if dim is None:
        raise TypeError

    def turned(x: Symbol, by: int) -> Symbol:
        return Symbol(x.builder, torch.roll(x.entries, -by, dim))

    return turned(a, 1) * turned(other, 2) - turned(a, 2) * turned(other, 1)


RULES |= {
    "__rmatmul__": lambda a, b: matmul(b, a),
    "addmm": lambda bias, a, b: matmul(a, b) + bias,
}
