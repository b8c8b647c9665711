"""torch's Adam with its default settings, without the Optimizer class.

That class takes seconds to import the compiler, and a fifth of a small model's epoch on every step.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.optim.adam import adam


class Adam:
    def __init__(self, parameters: Sequence[Tensor], lr: float) -> None:
        self.param_groups = [{"params": list(parameters)}]
        self._lr = lr
        # The fused kernel walks memory in order, whatever the strides of a tensor are.
        self._fused = all(
            p.is_floating_point() and p.is_contiguous() and (p.is_cpu or p.is_cuda)
            for p in parameters
        )
        self._states = [
            (p, torch.zeros_like(p), torch.zeros_like(p), self._counter(p)) for p in parameters
        ]

    def _counter(self, parameter: Tensor) -> Tensor:
        return torch.zeros(
            (), dtype=torch.float32, device=parameter.device if self._fused else "cpu"
        )

    def step(self, closure: Callable[[], float] | None = None) -> None:
        if closure:
            closure()
        active = [
            (*state, gradient.contiguous())
            for state in self._states
            if (gradient := state[0].grad) is not None
        ]
        if not active:
            return
        parameters, means, squares, counters, gradients = map(list, zip(*active, strict=True))
        with torch.no_grad():
            adam(
                parameters,
                gradients,
                means,
                squares,
                [],
                counters,
                fused=self._fused,
                has_complex=not self._fused,
                amsgrad=False,
                beta1=0.9,
                beta2=0.999,
                lr=self._lr,
                weight_decay=0.0,
                eps=1e-8,
                maximize=False,
            )
