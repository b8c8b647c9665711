"""Second derivatives of a compiled explicit solve, in the compiled loop itself.

The change z of the states in a direction obeys the same scheme, with f's own change on the right.
So (y, z) is one more problem for the loop, and the gradient of g . z is the Hessian's product.

A change of the order adds W' F to z. Two more copies of y, whose orders are a little above and
below, give that as a central difference. They only sum the same F, so f is never differenced.
"""

import dataclasses
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from . import derivatives
from .cotangents import Gradients
from .graph import Graph, Terms, Value
from .program import Program, learnt_test
from .scheme import Modes, Scheme
from .second_order import ORDER_STEP, dot, partial_gradients

# From a program, its tensors, a scheme, y0, the drift and the inputs to the outputs
Solve = Callable[[Program, tuple[Tensor, ...], Scheme, Tensor, Any, Any], Tensor]


class _Moved(NamedTuple):
    """What a direction changes."""

    order: bool
    inputs: bool
    tensors: tuple[bool, ...]
    rounds_time: bool  # to float32, as in the solve, so that f takes the same branches


_programs: weakref.WeakKeyDictionary[Program, dict[_Moved, Program]] = weakref.WeakKeyDictionary()


def tangent_product(
    program: Program,
    numbers: Tensor,
    solve: Solve,
    scheme: Scheme,
    leaves: Gradients,
    cotangent: Tensor,
    directions: Gradients,
) -> Gradients | None:
    """As Curvature.product; None if the loop cannot do it. `numbers` follow the pool's tensors."""
    y0, drift, coefficients, inputs, *tensors = leaves
    of_y0, of_drift, of_coefficients, of_inputs, *of_tensors = directions
    assert y0 is not None and coefficients is not None
    size = 0.0 if of_coefficients is None else of_coefficients.abs().max().item()
    if program.graph.needs_cpu or (size and not isinstance(scheme, Modes)):
        return None
    dtype = torch.float64 if size else y0.dtype
    flags = tuple([x is not None for x in of_tensors])
    moved = _Moved(bool(size), of_inputs is not None, flags, dtype is not y0.dtype)
    known = _programs.setdefault(program, {})
    if moved not in known:
        known[moved] = _doubled(program, moved)
    if known[moved].loses_to_torch(y0.new_empty(0, dtype=dtype)):
        return None

    def change(x: Tensor | None, of: Tensor | None) -> Tensor:
        assert of is not None
        return (torch.zeros_like(of) if x is None else x).to(dtype)

    def copies(x: Tensor, of_x: Tensor | None) -> Tensor:
        return torch.stack([x.to(dtype), change(of_x, x), *[change(None, x)] * 2 * moved.order], 1)

    step = ORDER_STEP / (size or 1)
    if isinstance(scheme, Modes):  # each copy gets its orders
        parts = [coefficients.double()] * 2
        if of_coefficients is not None and size:
            parts += [parts[0] + x * of_coefficients.double() for x in (step, -step)]
        if size or coefficients.ndim:
            coefficients = torch.stack([x[(None,) * (y0.ndim - x.ndim)] for x in parts], 1)
    if inputs is not None:
        inputs = torch.cat([inputs.to(dtype), *[change(of_inputs, inputs)] * moved.inputs], 2)
    literals = numbers.new_tensor(program.graph.literals)
    pool = [x.to(dtype) for x in (*tensors, numbers, literals) if x is not None]
    pool += [pool[-1].new_full((1,), 0.5 / step), *map(change, of_tensors, tensors)]
    start, slope = copies(y0, of_y0), None if drift is None else copies(drift, of_drift)
    doubled = scheme.with_coefficients(coefficients)
    _, outputs, *others = solve(known[moved], tuple(pool), doubled, start, slope, inputs).unbind(2)
    if others:
        outputs = outputs + (others[0] - others[1]) * (0.5 / step)
    return [outputs.detach(), *partial_gradients(dot([outputs], [cotangent.detach()]), leaves)]


def _doubled(program: Program, moved: _Moved) -> Program:
    """Its tensors are the program's; its numbers; its literals; the weight of the central
    difference; and the tensors' directions."""
    old, sizes = program.graph, [shape.numel() for shape in program.shapes]
    weight, end = old.pool_size + len(old.literals), sum(sizes)
    width, inputs, count = old.state.width, old.inputs.width, 4 if moved.order else 2
    graph = Graph(weight + 1 + end, count * width, inputs * (1 + moved.inputs))
    is_moved = learnt_test(sizes, moved.tensors)

    def part(whole: Value, index: int, size: int) -> Value:
        return graph.gather(size, [Terms(whole, index * size + np.arange(size), np.arange(size))])

    y, z, *others = (part(graph.state, index, width) for index in range(count))
    if others:
        factor = graph.constant(np.array([[weight]]), uniform=True)
        z = graph.apply("add", z, graph.apply("multiply", graph.apply("subtract", *others), factor))
    time = graph.apply("single", graph.time) if moved.rounds_time else graph.time
    new, changes = {old.time: time, old.state: y, old.inputs: graph.inputs}, {y: z}
    if moved.inputs:
        new[old.inputs] = part(graph.inputs, 0, inputs)
        changes[new[old.inputs]] = part(graph.inputs, 1, inputs)

    for value in old.needed_for([old.result]):
        if value in new:
            continue
        operands = tuple([new[x] for x in value.operands])
        terms = tuple([term._replace(source=new[term.source]) for term in value.terms])
        own = new[value] = graph.add(dataclasses.replace(value, operands=operands, terms=terms))
        parts = derivatives.changes_through_operands(graph, own, changes)
        if value.places is not None and is_moved(value.places):
            places = np.where(value.places < end, value.places + weight + 1, graph.place_of(0.0))
            parts.append(graph.constant(places))
        elif (matrix := value.matrix) and is_moved(matrix.starts()):
            bias = None if matrix.bias is None else matrix.bias + weight + 1
            direction = matrix._replace(offset=matrix.offset + weight + 1, bias=bias)
            parts.append(graph.linear(operands[0], direction))
        if parts:
            changes[own] = graph.total(parts)

    f, slots = new[old.result], np.arange(width)
    results = [f, changes.get(f), f, f][:count]
    terms = tuple([Terms(x, slots, k * width + slots) for k, x in enumerate(results) if x])
    graph.result = graph.gather(count * width, list(terms))
    lengths = (old.pool_size - end, len(old.literals), 1)
    shapes = [*program.shapes, *[torch.Size([n]) for n in lengths], *program.shapes]
    return Program(graph, shapes, program.batch)
