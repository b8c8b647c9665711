"""L-BFGS, one evaluation at a time.

Unlike torch's, it backs away from a trial that cannot be solved, and has no absolute tolerances.
"""

import collections
import math
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from .._torch_internals import copy_each

_MEMORY = 20
_MOST_TRIALS = 20


def descend(tensors: Sequence[Tensor], evaluate: Callable[[], float]) -> Iterator[float]:
    """Yields each loss, with `tensors` at that trial, and ends when no step lowers the loss.

    `evaluate` sets the gradients and returns a loss that is at least 0, or infinite.
    """
    targets, sizes = [tensor.detach() for tensor in tensors], [x.numel() for x in tensors]

    def at(point: Tensor) -> tuple[float, Tensor]:
        pieces = zip(point.split(sizes), targets, strict=True)
        copy_each(targets, [piece.view(target.shape) for piece, target in pieces])
        loss = evaluate()
        return loss, _flat([torch.zeros_like(x) if x.grad is None else x.grad for x in tensors])

    point = _flat(targets)
    loss, gradient = at(point)
    yield loss
    pairs: collections.deque[tuple[Tensor, Tensor, float]] = collections.deque(maxlen=_MEMORY)
    while 0 < loss < math.inf:
        direction = _direction(loss, gradient, pairs)
        slope = gradient.dot(direction).item()
        # Bisection for the weak Wolfe conditions, which also suit the kinks of a ReLU network.
        short, length, long, found = 0.0, 1.0, math.inf, None
        for _ in range(_MOST_TRIALS if -math.inf < slope < 0 else 0):
            trial = point.add(direction, alpha=length)
            new_loss, new_gradient = at(trial)
            yield new_loss
            if new_loss < loss + 1e-4 * length * slope:
                short, found = length, (trial, new_loss, new_gradient)
                if new_gradient.dot(direction).item() >= 0.9 * slope:
                    break
            else:
                long = length
            length = 4 * length if long == math.inf else (short + long) / (2 if short else 4)
        if found:
            step, change = found[0] - point, found[2] - gradient
            if (curvature := step.dot(change).item()) > 0:
                pairs.append((step, change, curvature))
            point, loss, gradient = found
        elif pairs:
            pairs.clear()
        else:
            return


def _flat(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.reshape(-1) for tensor in tensors]).double()


def _direction(
    loss: float, gradient: Tensor, pairs: Sequence[tuple[Tensor, Tensor, float]]
) -> Tensor:
    if not pairs:  # as far as would bring a linear loss to 0
        return gradient * (-loss / gradient.dot(gradient))
    direction, shares = -gradient, []
    for step, change, curvature in reversed(pairs):
        shares.append(step.dot(direction))
        direction.addcmul_(change, shares[-1], value=-1 / curvature)
    _, change, curvature = pairs[-1]
    direction *= curvature / change.dot(change)
    for (step, change, curvature), share in zip(pairs, reversed(shares), strict=True):
        direction.addcmul_(step, share - change.dot(direction), value=1 / curvature)
    return direction
