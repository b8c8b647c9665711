"""Notes the arguments of a called f's fronts: see fronts.py."""

import collections
import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._recording.kinds import Kind
from .._recording.trace import tensors_in
from .._torch_internals import is_inside_torch_func
from .evaluation import Flags, Floats, as_floats
from .fronts import Front, on_ramp, skipped, straddle
from .peaks import FRONTS
from .watch import describe

PRODUCTS = frozenset(
    {"matmul", "rmatmul", "mm", "bmm", "mv", "dot", "addmm", "linear", "einsum"}
    | {"conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d"}
    | {"spmm", "sparse_mm", "sparse_addmm", "index_add", "scatter_add"}
)
_SCALES = FRONTS | {"special_expit": FRONTS["sigmoid"], "special_erf": FRONTS["erf"]}
_QUOTIENTS = frozenset({"div", "divide", "truediv", "rdiv", "rtruediv", "reciprocal"})
_FIXED_BOUNDS: dict[str, list[Any]] = {"relu": [0], "relu6": [0, 6], "hardsigmoid": [-3, 3]}
_LIMITS = frozenset(
    {"clamp", "clip", "clamp_min", "clamp_max", "hardtanh", "maximum", "minimum", *_FIXED_BOUNDS}
)
_BOUND_NAMES = ("min", "max", "min_val", "max_val", "other")


class FrontWatch(TorchFunctionMode):
    def __init__(self, varies: Callable[[Tensor], bool] = lambda _: True) -> None:
        """`varies` may rule out tensors that depend on neither time nor the state."""
        self._varies = varies
        self.has_fronts = False  # even one that needs no gradient
        # By a front's rank in its call, its kind and its shape: its positions in each call.
        self._found: dict[tuple[int, bool, int], dict[int, Floats]] = collections.defaultdict(dict)
        self._calls = self._rank = 0
        self._has_exp = False
        # Tensors are kept alive, so that their ids stay theirs.
        self._mixed: dict[int, Tensor] = {}  # those that have come through a layer
        self._limited: dict[int, tuple[Tensor, list[Floats]]] = {}  # with the argument and bound

    @contextlib.contextmanager
    def call(self) -> Iterator[None]:
        """Round one call of f."""
        with self, np.errstate(all="ignore"):
            yield
        self._calls, self._rank = self._calls + 1, 0
        self._mixed.clear()
        self._limited.clear()

    def skipped(self, times: Floats, eps: float) -> Flags:
        """As in fronts.py. `times` are those of the calls."""
        fronts = []
        for (_, is_ramp, size), history in self._found.items():
            positions = np.full((len(times), size), np.nan)  # on another branch of f
            positions[list(history)] = list(history.values())
            fronts.append(Front(positions, is_ramp))
        with np.errstate(all="ignore"):
            return skipped(fronts, times, eps)

    def skipped_lately(self) -> bool:
        """Whether a front lies unresolved between the last two calls. It keeps only the last."""
        for (_, is_ramp, _), history in self._found.items():
            before, last = history.pop(self._calls - 2, None), history.get(self._calls - 1)
            if before is not None and last is not None and straddle(before, last, is_ramp).any():
                return True
        return False

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling() or (function := describe(func)).kind is Kind.QUERY:
            return func(*args, **kwargs)
        name, tensors = function.name, tensors_in((*args[function.reads], *kwargs.values()))
        is_mixed = not self._mixed.keys().isdisjoint(map(id, tensors))
        if is_mixed or name in PRODUCTS:
            result = func(*args, **kwargs)
            if is_mixed or (result.dim() > 1 and result.shape[-1] > 1):
                results = tensors_in(args[:1] if result is None else [result])
                self._mixed |= {id(x): x for x in results}
            return result
        self.has_fronts |= self._has_exp and name in _QUOTIENTS  # as in 1 / (1 + exp(-y))
        limited = None
        if (
            (name in _SCALES or name in _LIMITS)
            and any(map(self._varies, tensors))
            and _are_readable(tensors)
        ):
            needs_gradient = any(x.requires_grad for x in tensors)
            if name in _LIMITS:
                limited = self._limit(name, tensors[0], args, kwargs, needs_gradient)
            else:
                self._has_exp |= name == "exp"
                self.has_fronts |= name != "exp"
                self._note(_SCALES[name] * _read(tensors[0]), False, needs_gradient)
        result = func(*args, **kwargs)
        self._limited.pop(id(result), None)  # it was changed in place
        if limited:
            self._limited[id(result)] = result, limited
        return result

    def _limit(
        self, name: str, x: Tensor, args: Any, kwargs: dict[str, Any], needs_gradient: bool
    ) -> list[Floats] | None:
        """Notes a ramp, or returns the argument and its one bound so far."""
        bounds = _FIXED_BOUNDS.get(name) or [*args[1:3], *map(kwargs.get, _BOUND_NAMES)]
        known = self._limited[id(x)][1] if id(x) in self._limited else [_read(x)]
        known = known + [_read(bound) for bound in bounds if bound is not None]
        if len(known) < 3:
            return known
        self.has_fronts = True
        self._note(on_ramp(*known[:3]), True, needs_gradient)
        return None

    def _note(self, positions: Floats, is_ramp: bool, needs_gradient: bool) -> None:
        if needs_gradient:
            self._found[self._rank, is_ramp, positions.size][self._calls] = positions.ravel()
            self._rank += 1


def _are_readable(tensors: list[Tensor]) -> bool:
    is_real = not any(x.is_complex() or x.layout is not torch.strided for x in tensors)
    return is_real and not is_inside_torch_func()


def _read(x: Tensor | float) -> Floats:
    return np.array(as_floats(x.detach().double()) if isinstance(x, Tensor) else x, float)
