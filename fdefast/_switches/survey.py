"""The traits of a called f, from one call. Whatever cannot be ruled out is taken to hold."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._recording.kinds import Kind
from .._recording.trace import UNHELD, holders
from .._recording.translate import MOVES
from .._torch_internals import (
    is_inside_torch_func,
    next_sequence_number,
    sequence_number,
)
from .analysis import Traits
from .called_fronts import PRODUCTS, FrontWatch
from .watch import Function, Watch, tensors_in

_DIVISIONS = frozenset({"div", "divide", "true_divide", "truediv", "itruediv"})
_POLYNOMIAL = frozenset(
    {name.strip("_") for name in MOVES}
    | {"setitem", "to", "type", "type_as", "float", "double", "cpu", "cuda", "detach", "data"}
    | {"add", "radd", "iadd", "sub", "subtract", "rsub", "isub", "neg", "negative", "sum", "mean"}
    | {"mul", "multiply", "rmul", "imul", "square", "addcmul", "lerp", "cumsum", "diff", "pad"}
    | PRODUCTS
    | {"cross", "fft_fft", "fft_ifft", "fft_rfft", "fft_irfft", "real", "imag"}
    | {"dropout", "dropout2d", "requires_grad", "avg_pool1d", "avg_pool2d", "interpolate"}
)
_SMOOTH_LAYERS = frozenset(
    {"tanh", "sigmoid", "erf", "gelu", "silu", "softplus", "mish"}
    | {"layer_norm", "group_norm", "rms_norm", "batch_norm", "instance_norm"}
)
_KINKED_LAYERS = frozenset(
    {"relu", "relu6", "leaky_relu", "prelu", "elu", "selu", "celu", "hardtanh"}
    | {"clamp", "clip", "clamp_min", "clamp_max", "maximum", "minimum"}
)
_OTHER_SMOOTH = _DIVISIONS | frozenset(
    {"rdiv", "rtruediv", "reciprocal", "pow", "rpow", "ipow", "sqrt", "rsqrt", "exp", "expm1"}
    | {"log", "log1p", "sin", "cos", "tan", "sinh", "cosh", "atan", "softmax"}
)
_NO_PLACES = np.zeros(0, np.int64)


def survey(f: Callable[..., Any], arguments: list[Tensor]) -> tuple[Any, Traits, bool]:
    """f(*arguments), its traits, and whether it uses a tensor that needs a gradient."""
    mode = _Survey(arguments)
    fronts = FrontWatch(mode.varies)
    with fronts.call():
        value = mode.call(f, arguments)
    uses_learnt = mode.uses_learnt()
    switches = bool(mode.calls[0]) or mode.may_branch_on_time
    layers = mode.has_layers
    if mode.is_opaque(value):
        pulses = mode.has_time_features
        traits = Traits(True, pulses, True, True, True, True, _NO_PLACES, layers, not switches)
        return value, traits, uses_learnt
    reads_time = mode.reads_time or id(value) in mode.of_time
    # Kinks earn a looser gradient, so those on a branch that was not taken are not assumed.
    has_kinks = mode.has_kinks or bool(mode.calls[0])
    narrow = mode.has_narrow_features or switches
    has_fronts = fronts.has_fronts or mode.may_branch_on_time
    pulses = mode.has_time_features
    traits = Traits(reads_time, pulses, has_kinks, switches, narrow, has_fronts, _NO_PLACES, layers)
    return value, traits, uses_learnt


class _Survey(Watch):
    def __init__(self, arguments: list[Tensor]) -> None:
        super().__init__()
        self.reads_time = self.has_kinks = self.has_narrow_features = self._hides = False
        self.may_branch_on_time = self.has_layers = False
        self.has_time_features = False  # more than polynomials, waves and networks of t and u
        self._behind_layers: set[int] = set()
        self.of_time = {id(x) for x in (arguments[0], *arguments[2:])}
        self._made = {id(x): x for x in arguments}
        self._foreign: dict[int, Tensor] = {}  # those that no function seen here has made
        self._first_node = next_sequence_number()
        self._grad_enabled = torch.is_grad_enabled()

    def varies(self, x: Tensor) -> bool:
        return id(x) in self.of_time or id(x) in self._of_state

    def uses_learnt(self) -> bool:
        return any(x.requires_grad for x in self._foreign.values())

    def is_opaque(self, value: Any) -> bool:
        """Whether f may branch on the state, or has run code that torch functions do not show.

        Such code leaves tensors that come from nowhere. Unlike f's parameters and constants,
        nobody holds them after the call, or their autograd nodes are new.
        """
        if self._hides or id(value) not in self._made:
            return True
        nodes = [x.grad_fn for x in self._foreign.values() if x.grad_fn]
        is_new = any(sequence_number(node) >= self._first_node for node in nodes)
        foreign = list(self._foreign.values())
        self._foreign.clear()
        return is_new or UNHELD in holders(foreign)

    def _run(self, func: Any, function: Function, args: Any, kwargs: dict[str, Any]) -> Any:
        tensors = tensors_in((*args[function.reads], *kwargs.values()))
        self._foreign.update({id(x): x for x in tensors if id(x) not in self._made})
        reads_time = not self.of_time.isdisjoint(map(id, tensors))
        reads_state = not self._of_state.keys().isdisjoint(map(id, tensors))
        self.reads_time |= reads_time
        if reads_state:
            self._classify(function.name, args)
        result = super()._run(func, function, args, kwargs)
        made = tensors_in(args[:1] if result is None else [result])
        self._made.update({id(x): x for x in made if id(x) not in self._foreign})
        if reads_time and (not reads_state or function.rule):
            self._follow_time(function.name, args, tensors, made)
        # A value leaves torch. Whatever f does with t comes after it has read t.
        self.may_branch_on_time |= not made and self.reads_time
        self._hides |= (
            (not made and reads_state)
            or function.kind is Kind.BLANK  # for an extension to fill
            or torch.is_grad_enabled() != self._grad_enabled  # as in a custom Function
            or is_inside_torch_func()
        )
        return result

    def _follow_time(self, name: str, args: Any, tensors: list[Tensor], made: list[Tensor]) -> None:
        """A function of t or u alone."""
        self.of_time.update(map(id, made))
        if not self._behind_layers.isdisjoint(map(id, tensors)) or (
            name in PRODUCTS and made[0].dim() > 1 and made[0].shape[-1] > 1
        ):
            self._behind_layers.update(map(id, made))
            if name in _SMOOTH_LAYERS or name in _KINKED_LAYERS:
                return
        self.has_time_features |= not (self._is_polynomial(name, args) or name in ("sin", "cos"))

    def _is_polynomial(self, name: str, args: Any) -> bool:
        second = args[1] if len(args) > 1 else None
        scales = name in _DIVISIONS and second is not None and not self.varies(second)
        is_power = name == "pow" and isinstance(second, int | float) and second in range(9)
        return scales or is_power or name in _POLYNOMIAL

    def _classify(self, name: str, args: Any) -> None:
        """A function of the state."""
        self.has_layers |= name in PRODUCTS
        if not (self._is_polynomial(name, args) or name in _SMOOTH_LAYERS):
            self.has_kinks |= name not in _OTHER_SMOOTH
            self.has_narrow_features |= name not in _KINKED_LAYERS
