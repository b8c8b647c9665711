"""The one entry point for training a NeuralFDE."""

import math
import numbers
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .._arguments import positive_number
from .._solver.errors import SolverError
from .._torch_internals import uncompiled
from .adam import Adam
from .arguments import Array, float_array, one_of, whole_number
from .data import Data, read_data, read_start
from .history import History, format_order
from .loop import Loop, Settings
from .model import NeuralFDE
from .objective import Objective
from .order import order_of
from .order_estimate import OrderEstimate
from .progress import progress_bar
from .workers import Workers

STRATEGIES = ("identify", "joint", "clip", "pretrain")


def train(
    model: nn.Module,
    t: Any,
    y: Any,
    epochs: int = 2000,
    lr: float = 2.5e-3,
    strategy: str = "identify",
    *,
    inputs: Any = None,
    t0: float | None = None,
    y0: Any = None,
    dy0: Any = None,
    optimizer: Optimizer | Callable[..., Optimizer] | None = None,
    clip: float = 1.0,
    threshold: float = 1e-6,
    callback: Callable[[History], object] | None = None,
    progress: bool | None = True,
    distributed: bool = True,
) -> History:
    """Trains a NeuralFDE in place on the mean squared error of its trajectories.

    Ctrl-C or a diverged step ends the run with a warning, and the model at its last good state.

    Args:
        model: A NeuralFDE, bare or inside DistributedDataParallel or torch.compile.
        t: Increasing times, even or not: (times,) or (batch, times).
        y: (times,), (times, dim) or (batch, times, dim). NaN marks a missing value.
        epochs: How many passes over the data, in all stages together.
        lr: The learning rate, unless `optimizer` has been made already.
        strategy: "identify" finds the order with `estimate_order`, trains the weights at that
            order, and keeps the best epoch; where the data do not settle the order, it learns both
            together. "joint" always does. "clip" is "joint" with a bound on the order's gradient.
            "pretrain" first steps the weights on one time after another, and then is "joint".
        inputs: Samples at `t`, which f gets as its third argument.
        t0: When the process began, if that is before the first sample.
        y0: The state at `t0`. By default it is what "identify" finds, or else the first sample;
            where there is none at `t0`, it is learnt. `history.y0` tells.
        dy0: The initial slope, needed where the order may exceed 1.
        optimizer: Any torch optimiser, or a class to call with the parameters and `lr`. By default
            it is Adam, from which L-BFGS takes over after a quarter of the epochs if "identify"
            holds the order. That run ends early if the weights converge.
        clip: The largest gradient in the order, under "clip".
        threshold: Pre-training ends with the first epoch that lowers the loss by no more than this.
        callback: Called with the history after each epoch, to step a scheduler for instance.
        progress: Whether to show progress. None shows it after five seconds.
        distributed: Under torchrun or in a process group, share the trajectories among the
            processes. False makes this one train alone.

    Raises:
        SolverError: The model cannot be solved even before the first step.
    """
    fde = _unwrapped(model)
    strategy, epochs = one_of("strategy", strategy, STRATEGIES), whole_number("epochs", epochs)
    lr, clip = positive_number("lr", lr), positive_number("clip", clip)
    if not isinstance(threshold, numbers.Real) or math.isnan(threshold):
        raise ValueError(f"threshold must be a number, not {threshold!r}")
    optimizers = [_made(optimizer, fde, lr)]
    like = next(fde.parameters_of_f(), optimizers[0].param_groups[0]["params"][0])
    workers = Workers(like.device, distributed)
    data = workers.whole(read_data(t, y, inputs=inputs, t0=t0, y0=y0))
    slopes = _initial_slopes(dy0, data, fde)
    workers.copy_from_first([*fde.parameters(), *fde.buffers()])

    progress = False if workers.rank else progress
    objective = Objective(fde, data, slopes, like, workers)
    history = History(strategy, objective.start.detach())
    stage = _identify(fde, data, history, workers, progress) if strategy == "identify" else strategy
    if objective.start_is_open.any():
        optimizers.append(_start_optimizer(objective, lr))
        history.notes.append("Initial values without a sample at t0 were learnt: see history.y0.")
    settings = Settings(epochs, clip, threshold, refines=optimizer is None)
    loop = Loop(objective, optimizers, history, settings)
    try:
        with torch.enable_grad():
            _run(loop.epochs(stage), history, epochs, callback, progress)
    except BaseException as error:
        loop.restore()
        diverged = isinstance(error, SolverError)
        if diverged and not loop.has_begun:
            error.add_note(
                "This is the model before any training. Bring the times, states and inputs to a "
                "size near 1, or use a bounded activation such as tanh."
            )
            raise
        if not diverged and not isinstance(error, KeyboardInterrupt):
            raise
        history.stopped = "diverged" if diverged else "interrupted"
        cause = f" ({error}); try a smaller lr" if diverged else ""
        history.notes.append(
            f"Training {'diverged' if diverged else 'was interrupted'} after {len(history)} epochs"
            f"{cause}. The model is at its last good state."
        )
        warnings.warn(history.notes[-1], RuntimeWarning, stacklevel=2)
    return history


def _identify(
    model: NeuralFDE, data: Data, history: History, workers: Workers, progress: bool | None
) -> str:
    """Moves the order and `history.y0` to what the data say, and returns the stage to train in."""
    order = model.order
    if not any(p.requires_grad for p in model.parameters_of_order()):
        return "weights"

    def estimated() -> OrderEstimate | str:
        if not isinstance(order, Tensor):
            return "it varies in time"
        try:
            shown = None if progress else progress  # a short search needs no bar of its own
            return order_of(data, model.alpha_bounds, order.numel() == 1, shown)
        except (ValueError, SolverError) as refusal:
            return f"estimate_order says: {refusal}"

    found = workers.once(estimated)
    if isinstance(found, OrderEstimate) and isinstance(order, Tensor):
        history.estimate = found
        low, high = np.reshape(found.interval, (-1, 2)).T
        current = float_array("alpha", model.alpha).ravel()
        is_kept = (low <= current) & (current <= high) & (not found.identified)
        chosen = np.where(is_kept, current, found.alpha).reshape(order.shape)
        order.detach().copy_(torch.from_numpy(chosen))
        if found.identified:
            history.y0.copy_(history.y0.new_tensor(found.y0).view_as(history.y0))
            history.notes.append(f"The weights were trained at the {found}.")
            return "weights"
    history.notes.append(f"The order was not identified, so it was trained jointly ({found}).")
    return "joint"


def _run(
    steps: Iterator[None],
    history: History,
    epochs: int,
    callback: Callable[[History], object] | None,
    progress: bool | None,
) -> None:
    with progress_bar(progress, "", total=epochs, unit="epoch", leave=True) as bar:
        for _ in steps:
            if not bar.disable:
                state = f"loss={history.loss[-1]:.3g}, alpha={format_order(history.alpha[-1])}"
                bar.set_description(history.stage[-1], refresh=False)
                bar.set_postfix_str(state, refresh=False)
                bar.update()
            if callback:
                callback(history)
        bar.total = len(history)  # it may have converged early


def _unwrapped(model: Any) -> NeuralFDE:
    if isinstance(model, NeuralFDE):
        return model
    if isinstance(model, nn.parallel.DistributedDataParallel):
        return _unwrapped(model.module)
    if (original := uncompiled(model)) is not None:
        return _unwrapped(original)
    raise TypeError(f"model must be a NeuralFDE, not {type(model).__name__}: pass NeuralFDE(f)")


def _made(optimizer: Any, model: NeuralFDE, lr: float) -> Optimizer | Adam:
    if isinstance(optimizer, Optimizer):
        return optimizer
    learnt = [p for p in model.parameters() if p.requires_grad]
    if not learnt:
        raise ValueError("model has nothing to learn: f must be a module, or the order be learnt")
    if optimizer is None:
        return Adam(learnt, lr)
    if not callable(optimizer) or not isinstance(made := optimizer(learnt, lr=lr), Optimizer):
        raise TypeError(f"optimizer must be a torch optimiser or its class, not {optimizer!r}")
    return made


def _start_optimizer(objective: Objective, lr: float) -> Adam:
    """Its own, since the user's may take no further parameters, or use other units."""
    objective.start.requires_grad_().register_hook(lambda slope: slope * objective.start_is_open)
    return Adam([objective.start], min(lr, 0.01) * objective.spread.min().item())


def _initial_slopes(dy0: Any, data: Data, model: NeuralFDE) -> Array | None:
    order = model.order
    if isinstance(order, Tensor):
        if order.shape not in ((), (1,), (data.dim,), (1, data.dim)):
            raise ValueError(
                f"the model's alpha must be one order, or one for each of the {data.dim} states of "
                f"y, not shape {tuple(order.shape)}"
            )
        if dy0 is None and order.requires_grad and model.alpha_bounds[1] > 1:
            raise ValueError("alpha_bounds let the order exceed 1, which needs the slope dy0")
    return None if dy0 is None else read_start(dy0, data.batch, data.dim, "dy0")
