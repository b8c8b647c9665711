"""The explicit schemes in plain torch: for devices without our kernels, and under torch.func."""

import torch

from .._kernels.modes import history_modes
from .._kernels.scheme import Modes
from .._kernels.tableau import Tableau


class TorchStepper:
    """Does what `Stepper` does; csrc/core/scheme.h and history_tables.h have the formulas."""

    def __init__(self, scheme: Modes, y0: torch.Tensor, drift: torch.Tensor | None) -> None:
        steps, alpha, self._kept = scheme.grid, scheme.coefficients, scheme.kept
        self._steps, self._y0, self._drift = steps, y0, drift
        self._weights = history_modes(alpha, steps.count, steps.h, y0)
        self._grows = None if drift is None else alpha > 1
        self._totals = [torch.zeros_like(y0)] * 2
        self._states = [y0]
        self._modes = y0.new_zeros(*y0.shape, len(self._weights.loss))
        self._carried: torch.Tensor | None = None
        self._guess = self._correction = self._gap = torch.zeros_like(y0)
        self._defect = self._variation = self._error = self._guess  # as growth.py defines them

    def _add_up(self, rule: int, term: torch.Tensor) -> torch.Tensor:
        """Above order 1 the weights are differences, so the sums are running totals."""
        if self._grows is None:
            return term
        self._totals[rule] = torch.where(self._grows, self._totals[rule] + term, term)
        return self._totals[rule]

    def advance(self, f: torch.Tensor) -> torch.Tensor:
        weights, n = self._weights, len(self._states) - 1
        if self._carried is not None:
            self._correction = weights.newest * f
            self._states.append(self._carried + self._correction)
            gap = (self._states[-1] - self._guess).detach()
            self._error = torch.maximum((gap - self._gap).abs(), self._defect.abs())
            self._carried, self._gap = None, gap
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
            defect = (weights.newest * f - self._correction).detach() if n else self._defect
        else:
            defect = (point - self._states[-1]).detach() / 2
            self._error = (defect - self._defect).abs()
            self._states.append(point)
        if n >= 2:
            self._variation = self._variation + (defect - self._defect).abs()
        self._defect = defect
        return point.clone()

    def states_so_far(self) -> torch.Tensor:
        return torch.stack(self._states, 1)

    def finish(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The states, and the fields of their Growth."""
        states = self.states_so_far()
        sizes = states.detach().abs()
        early = sizes[:, : self._steps.count // 2 + 1]
        growth = [sizes[:, 0], early.amax(1), sizes.amax(1), self._variation, self._error]
        return states if self._kept is None else states[:, self._kept.tolist()], torch.stack(growth)


class TorchTableauStepper:
    """The same for a Tableau; csrc/core/tableau.h has the formula. It gauges no growth."""

    def __init__(self, scheme: Tableau, y0: torch.Tensor, drift: torch.Tensor | None) -> None:
        self._scheme, self._y0, self._drift, self._row = scheme, y0, drift, 0
        self._factors, self._weights = scheme.parts(scheme.coefficients.to(y0))
        self._values: list[torch.Tensor] = []
        self._outputs = [y0]

    def advance(self, f: torch.Tensor) -> torch.Tensor:
        scheme, row = self._scheme, self._row
        start, slope, first, newest = self._factors[row]
        is_guess = row % scheme.stages and row < scheme.evaluations
        if not is_guess and row < scheme.evaluations:
            self._values.append(f)
        weights = self._weights[scheme.offsets[row] :][: len(self._values)]
        point = start * self._y0 + first * self._values[0]
        with torch.autocast(f.device.type, enabled=False):
            point = point + torch.stack(self._values, -1) @ weights
        point = point + newest * f if is_guess else point
        point = point if self._drift is None else point + slope * self._drift
        if scheme.slots[row] >= 0:
            self._outputs.append(point)
        self._row += 1
        return point.clone()

    def states_so_far(self) -> torch.Tensor:
        return torch.stack(self._outputs, 1)

    def finish(self) -> tuple[torch.Tensor, None]:
        while self._row < self._scheme.rows:
            self.advance(self._y0)
        return self.states_so_far(), None
