"""Makes gradients that a kernel computed differentiable once more.

A solve maps its sources p to states. With J the Jacobian of that map, a cotangent g gives the
gradients G = J^T g. Differentiating G in a direction v gives J v for g, and H v for p, where H is
the Hessian of g . states.
"""

from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.autograd.graph import Node

from .._torch_internals import direct_apply, is_batched, keeps_graph, outside_vmap, version_of
from . import ops
from .cotangents import Gradients, added, for_each_member, split

# The kernels have the weights' first derivative in the order. Beyond that come central differences
# of the weights, which are smooth and in float64, and never of f. This leaves an error near 1e-9.
ORDER_STEP = 2.0**-17


class Curvature(Protocol):
    """Of one solve, for one cotangent. The gradients, v and H v are lists of the same layout."""

    def product(self, directions: Gradients) -> Gradients:
        """J v, and then the entries of H v. None stands for zeros."""

    def gradients(self, cotangent: Tensor) -> Gradients:
        """For another cotangent."""

    def of_sources(self, gradients: Gradients) -> Gradients:
        """What to hand to autograd for such a list."""


def differentiable(
    gradients: Gradients,
    curvature: Curvature,
    cotangent: Tensor,
    sources: Sequence[Tensor | None],
) -> Gradients:
    """The same gradients, as functions of the cotangent and the sources."""
    return _gradient((gradients, curvature), cotangent, *sources)


def refuse_changed_sources(node: Node, sources: Sequence[Tensor | None]) -> None:
    """Raises if a source no longer has the place in the graph that it had when `node` was made."""
    before = {None, *[x for x, _ in node.next_functions]}
    if any(x is not None and x.grad_fn not in before for x in sources):
        raise _changed_source_error()


def stamp(*tensors: Tensor | None) -> int:
    """It grows when one is written to. Those from inference mode count no writes."""
    return sum([version_of(x) for x in tensors if x is not None and not x.is_inference()])


def refuse_changed_values(stamped: int, *tensors: Tensor | None) -> None:
    if stamp(*tensors) != stamped:
        raise _changed_source_error()


def _changed_source_error() -> RuntimeError:
    return RuntimeError(
        "a second derivative needs y0, dy0, alpha, u and the tensors of f as they were in the "
        "solve, but one has been changed in place since. Differentiate before you change it."
    )


class _Gradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, given: Any, *inputs: Tensor | None) -> Any:
        gradients, ctx.curvature = given
        ctx.inputs = inputs
        ctx.set_materialize_grads(False)
        # Autograd lets nobody change a view in place that a Function made.
        return tuple(None if x is None else x.clone() for x in gradients)

    @staticmethod
    def backward(ctx: Any, *directions: Tensor | None) -> Any:
        curvature, inputs, needed = ctx.curvature, ctx.inputs, ctx.needs_input_grad
        if all(x is None for x in directions):
            return (None,) * len(needed)
        if curvature is None:
            raise RuntimeError(
                "a gradient of solve was differentiated a second time, but its graph has been "
                "freed. Pass retain_graph=True the first time."
            )
        if not keeps_graph():
            ctx.curvature = ctx.inputs = None
        tangent, *products = _last(_products(curvature, directions), inputs)
        pairs = zip([tangent, *curvature.of_sources(products)], needed[1:], strict=True)
        return None, *[value if is_needed else None for value, is_needed in pairs]


class _Product(torch.autograd.Function):
    """Linear in the directions. `torch.autograd.functional.hvp` differentiates it in those."""

    @staticmethod
    def forward(ctx: Any, curvature: Curvature, *directions: Tensor | None) -> Any:
        ctx.curvature = curvature
        ctx.set_materialize_grads(False)
        own = [None if x is None else x.detach() for x in directions]
        return tuple(None if x is None else x.clone() for x in curvature.product(own))

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor | None, *directions: Tensor | None) -> Any:
        results: Gradients = [None] * len(directions)
        if any(x is not None for x in directions):  # H is symmetric
            results = _products(ctx.curvature, directions)[1:]
        if cotangent is not None:
            further = for_each_member(ctx.curvature.gradients, cotangent)
            results = added(results, _last(further, [cotangent]))
        pairs = zip(results, ctx.needs_input_grad[1:], strict=True)
        return None, *[value if is_needed else None for value, is_needed in pairs]


_gradient, _product = direct_apply(_Gradient), direct_apply(_Product)


def _products(curvature: Curvature, directions: Gradients) -> Gradients:
    """`curvature.product`, for directions that may each be a batch."""
    batches = [None if x is None else split(x) for x in directions]
    widest = max(filter(None, batches), key=lambda x: (len(x.members), x.places is not None))
    count = len(widest.members)
    if any(x and x.places is not None and len(x.members) != count for x in batches):
        raise NotImplementedError("solve has no second derivative under nested vmaps")
    with outside_vmap():
        members = [[x and x.members[k % len(x.members)] for x in batches] for k in range(count)]
        products = [_product(curvature, *x) for x in members]
    return widest.joined(products)


def _last(values: Gradients, sources: Sequence[Tensor | None]) -> Gradients:
    """The values, marked so that differentiating them in the sources raises."""
    if not torch.is_grad_enabled():
        return values
    given = [x for x in sources if x is not None and not is_batched(x)]
    zero = ops.final(torch.zeros((), device="cpu"), "third derivative through solve", *given)
    return [None if x is None else x + zero for x in values]


def partial_gradients(
    total: Tensor | float, inputs: Gradients, create_graph: bool = False
) -> list[Tensor | None]:
    """Of a sum, in leaves that may not need one. The graph is kept."""
    wanted = [x for x in inputs if x is not None and x.requires_grad]
    if not (isinstance(total, Tensor) and total.requires_grad and wanted):
        return [None] * len(inputs)
    found = iter(
        torch.autograd.grad(
            total, wanted, retain_graph=True, create_graph=create_graph, allow_unused=True
        )
    )
    return [next(found) if x is not None and x.requires_grad else None for x in inputs]


def dot(left: Gradients, right: Gradients) -> Tensor | float:
    """The sum over the pairs. Given seeds in its place, autograd would import SymPy."""
    terms = [
        _dot(x, y) for x, y in zip(left, right, strict=True) if x is not None and y is not None
    ]
    return torch.stack([x.to(terms[0]) for x in terms]).sum() if terms else 0.0


def _dot(x: Tensor, y: Tensor) -> Tensor:
    return (x * y.to(x).conj()).sum().real
