"""The explicit schemes in plain torch: for devices without our kernels, and under torch.func."""

import torch

from .._kernels.modes import history_modes
from .._kernels.scheme import Steps


class TorchStepper:
    """Does what `Stepper` does; csrc/core/scheme.h and history_tables.h have the formulas."""

    def __init__(
        self, steps: Steps, y0: torch.Tensor, drift: torch.Tensor | None, alpha: torch.Tensor
    ) -> None:
        self._steps, self._y0, self._drift = steps, y0, drift
        self._weights = history_modes(alpha, steps.count, steps.h, y0)
        self._grows = None if drift is None else alpha > 1
        self._totals = [torch.zeros_like(y0)] * 2
        self._states = [y0]
        self._modes = y0.new_zeros(*y0.shape, len(self._weights.loss))
        self._carried: torch.Tensor | None = None

    def _add_up(self, rule: int, term: torch.Tensor) -> torch.Tensor:
        """Above order 1 the weights are differences, so the sums are running totals."""
        if self._grows is None:
            return term
        self._totals[rule] = torch.where(self._grows, self._totals[rule] + term, term)
        return self._totals[rule]

    def advance(self, f: torch.Tensor) -> torch.Tensor:
        weights, n = self._weights, len(self._states) - 1
        if self._carried is not None:
            self._states.append(self._carried + weights.newest * f)
            self._carried = None
            return self._states[-1].clone()
        base = self._y0 if self._drift is None else self._y0 + (n + 1) * self._drift
        if n == 0:
            self._start = weights.start_gain * f[..., None]
        decayed = weights.decay * self._modes
        self._modes = self._modes + (weights.loss * self._modes + f[..., None])
        point = base + self._add_up(0, weights.latest[0] * f + (weights.gain[0] * decayed).sum(-1))
        if self._steps.stages == 2:
            older = (weights.gain[1] * decayed + weights.decay * self._start).sum(-1)
            self._start = self._start + weights.loss * self._start
            self._guess, self._carried = (
                point,
                base + self._add_up(1, weights.latest[1] * f + older),
            )
        else:
            self._guess = (point + 2 * self._states[-1] - self._states[max(n - 1, 0)]) / 2
            self._states.append(point)
        return point.clone()

    def states_so_far(self) -> torch.Tensor:
        return torch.stack(self._states, 1)

    def finish(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The states, and alarms as the kernels give them, but of the last step alone."""
        states = self.states_so_far()
        last = states[:, -1].detach()
        jump = self._guess.detach() - last
        peaks = states.detach().abs().amax(1)
        rough = jump.abs() > 0.1 * peaks
        alarms = torch.stack(
            [
                rough * self._steps.count + (last - last),
                rough * jump,
                peaks,
                rough * self._steps.count,
            ]
        )
        return states, alarms.flatten()
