"""The epochs of a training run.

The algorithms are those of "Methodologies for Improved Optimisation of the Derivative Order and
Neural Network Parameters in Neural FDE Models".
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._solver.errors import SolverError
from .._torch_internals import copy_each
from .adam import Adam
from .history import History
from .lbfgs import descend
from .objective import Objective

_STEP_CHECKS = 10  # how often in a run the solver's steps are chosen anew


class Settings(NamedTuple):
    epochs: int
    clip: float
    threshold: float
    refines: bool  # whether L-BFGS takes over weights that are trained at a held order


class Loop:
    """Takes steps, records them, and remembers the last good state."""

    def __init__(
        self,
        objective: Objective,
        optimizers: Sequence[Optimizer | Adam],
        history: History,
        settings: Settings,
    ) -> None:
        self._objective, self._history, self._settings = objective, history, settings
        self._model = model = objective.model
        self._optimizer, *self._others = optimizers
        stepped = [p for each in optimizers for group in each.param_groups for p in group["params"]]
        every = list(dict.fromkeys([*model.parameters(), *stepped]))
        self._learnt = [p for p in every if p.requires_grad]
        of_order = set(model.parameters_of_order())
        self._order = [p for p in self._learnt if p in of_order]
        self._weights = [p for p in self._learnt if p not in of_order]
        self._state = [tensor.detach() for tensor in (*every, *model.buffers())]
        self._good = [tensor.clone() for tensor in self._state]
        self._good_loss = math.inf  # a state is good if it is no worse than the first, or the best
        self.has_begun = False
        self._keeps_best = history.strategy == "identify"

    def epochs(self, stage: str) -> Iterator[None]:
        """Yields after each epoch, and leaves the model at the state to keep."""
        history, settings = self._history, self._settings
        self._objective.choose_steps()
        self._good_loss = first = self._gradient()
        self.has_begun, refining = True, None
        while (epoch := len(history)) < settings.epochs:
            if stage == "weights" and epoch == (settings.epochs + 3) // 4 and self._can_refine():
                stage = "refine"
            is_due = epoch and epoch % max(settings.epochs // _STEP_CHECKS, 20) == 0
            if is_due and self._objective.choose_steps():
                refining = None
            if stage != "refine":
                self._epoch(stage)
            elif not self._refine(refining := refining or self._descent()):
                if not self._objective.choose_steps():
                    history.notes.append(f"The weights converged after {epoch} epochs.")
                    break
                refining = None
                continue
            previous, loss = [math.inf, *history.loss[-2:]][-2:]
            if stage == "pretrain" and previous - loss <= settings.threshold:
                stage = "joint"
            yield
        self._finish(first)

    def _finish(self, first_loss: float) -> None:
        """Judges the state that the last step led to, which no epoch has seen."""
        loss = self._gradient()
        if not self._keeps_best:
            # Any run may end a little above its start, but not far above and worse than a constant.
            self._good_loss = max(10 * first_loss, self._objective.spread.square().mean().item())
            if loss > self._good_loss:
                raise SolverError(f"the loss has grown from {first_loss:.3g} to {loss:.3g}")
        self._keep_if_good(loss)
        self.restore()

    def restore(self) -> None:
        copy_each(self._state, self._good)
        for tensor in self._learnt:
            tensor.grad = None

    def _epoch(self, stage: str) -> None:
        if stage == "pretrain" and self._weights:
            # Algorithm 2: the weights learn from one time after another, then the order from all.
            with _frozen(self._order):
                for index, count in enumerate(self._objective.counts):
                    if index and count:
                        self._step(functools.partial(self._gradient, index), self._order)
        epoch = len(self._history)

        def evaluate() -> float:
            loss = self._gradient()
            if len(self._history) == epoch:  # an optimiser may ask more than once
                self._keep_if_good(loss)
                self._record(loss, stage)
            if stage == "clip" and self._order:  # Algorithm 1
                torch.nn.utils.clip_grad_value_(self._order, self._settings.clip)
            return loss

        self._step(evaluate, {"pretrain": self._weights, "weights": self._order}.get(stage, []))
        if self._order and isinstance(order := self._model.order, Tensor):
            order.detach().clamp_(*self._model.alpha_bounds)

    def _step(self, evaluate: Callable[[], float], held: Sequence[Tensor]) -> None:
        def closure() -> float:
            loss = evaluate()
            for tensor in held:
                tensor.grad = None  # so that neither momentum nor weight decay moves it
            return loss

        self._optimizer.step(closure)
        for optimizer in self._others:
            optimizer.step()

    def _can_refine(self) -> bool:
        """A line search needs a loss that does not change by itself, as it does with dropout."""
        wanted = self._settings.refines and bool(self._weights)
        return wanted and math.isclose(self._gradient(), self._gradient(), rel_tol=1e-5)

    def _descent(self) -> Iterator[float]:
        def evaluate() -> float:
            try:
                return self._objective.attempt(self._learnt)
            except SolverError:
                return math.inf

        self.restore()
        self._objective.choose_steps()
        self._good_loss = math.inf  # its first trial is the best state, perhaps on other steps
        return descend(self._weights, evaluate)

    def _refine(self, descent: Iterator[float]) -> bool:
        """One trial, which the model keeps only if it is the best so far. False if none is left."""
        loss = next(descent, None)
        if loss is None:
            return False
        is_better = self._keep_if_good(loss)
        self._record(self._good_loss, "refine")
        if not is_better:
            self._history.alpha_grad[-1] = self._history.alpha_grad[-2]
            self.restore()
        return True

    def _gradient(self, only_at: int | None = None) -> float:
        try:
            return self._objective.attempt(self._learnt, only_at)
        except SolverError:
            if not self._objective.choose_steps():
                raise
            return self._objective.attempt(self._learnt, only_at)

    def _record(self, loss: float, stage: str) -> None:
        model, history = self._model, self._history
        with torch.no_grad():
            if isinstance(order := model.order, Tensor):
                alpha = model.alpha
                slope = torch.zeros_like(alpha) if order.grad is None else order.grad
            else:
                alpha = model.alpha(self._objective.landmarks)
                slopes = [p.grad for p in self._order if p.grad is not None]
                slope = torch.nn.utils.get_total_norm(slopes)
        history.add(loss, alpha.tolist(), slope.tolist(), stage, self._objective.solver)

    def _keep_if_good(self, loss: float) -> bool:
        if loss > self._good_loss:
            return False
        copy_each(self._good, self._state)  # one call, which Ctrl-C cannot split
        if self._keeps_best:
            self._good_loss = loss
        return True


@contextlib.contextmanager
def _frozen(parameters: Sequence[Tensor]) -> Iterator[None]:
    """Saves working out gradients that nobody will use."""
    try:
        for parameter in parameters:
            parameter.requires_grad_(False)
        yield
    finally:
        for parameter in parameters:
            parameter.requires_grad_(True)
