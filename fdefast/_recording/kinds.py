"""What the trace must know about a torch function before it runs."""

import enum
import functools
import re
from typing import Any

from .._torch_internals import is_third_party_operator


class Kind(enum.Enum):
    PLAIN = enum.auto()
    QUERY = enum.auto()  # reads no values, and gives no tensor
    LIKE = enum.auto()  # takes only a shape, dtype or device from one of its tensors
    BLANK = enum.auto()  # makes an uninitialised tensor
    IN_PLACE = enum.auto()
    DROPOUT = enum.auto()  # random in training mode
    IMPURE = enum.auto()  # random, or with an effect beside its result


_QUERIES = frozenset(
    {"shape", "size", "dim", "ndim", "ndimension", "numel", "nelement", "__len__", "__hash__"}
    | {"dtype", "device", "layout", "is_cuda", "is_cpu", "is_sparse", "is_nested", "requires_grad"}
    | {"is_floating_point", "is_complex", "is_contiguous", "element_size", "get_device", "_is_view"}
)
_LIKE = frozenset(
    {"to", "type_as", "expand_as", "view_as", "reshape_as", "new_tensor", "new_ones", "new_full"}
)
_IMPURE = re.compile(
    r"_?(rand|normal_?$|bernoulli|multinomial|poisson|binomial|uniform|exponential|cauchy"
    r"|geometric|log_normal|gumbel|rrelu|standard_gamma|sample_dirichlet"
    r"|register_|retain_grad|backward|grad$)"
)
_AUGMENTED = re.compile(r"__(set|setitem|i(add|sub|mul|div|truediv|pow|and|or|xor|mod|floordiv))__")


@functools.lru_cache(maxsize=4096)
def name_of(func: Any) -> str:
    name = getattr(func, "__name__", repr(func))
    if name == "__get__":  # a property
        return getattr(func.__self__, "__name__", name)
    module = getattr(func, "__module__", None) or "torch"
    # Anyone may register an operator under one of torch's names, with another meaning.
    if is_third_party_operator(module) or module.partition(".")[0] != "torch":
        return f"{module}.{name}"
    return name.removeprefix("special_").removeprefix("linalg_")


@functools.lru_cache(maxsize=4096)
def kind_of(func: Any) -> Kind:
    name = name_of(func)
    if name in _QUERIES:
        return Kind.QUERY
    if name in _LIKE:
        return Kind.LIKE
    if name in ("empty", "empty_like", "new_empty"):
        return Kind.BLANK
    if "dropout" in name:
        return Kind.DROPOUT
    if _IMPURE.match(name):
        return Kind.IMPURE
    if _AUGMENTED.fullmatch(name) or (name.endswith("_") and not name.endswith("__")):
        return Kind.IN_PLACE
    return Kind.PLAIN
