"""Every private name of torch that fdefast uses, and so what to check for a new torch version.

Those on hot paths are plain aliases, which add nothing to the cost of a call.
"""

import contextlib
import functools
import operator
import sys
import threading
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
from torch.autograd import forward_ad

P = ParamSpec("P")
R = TypeVar("R")

# The extension module. Loading it gives access to the symbols of torch's C interface.
EXTENSION_FILE: str = torch._C.__file__


def raw_cuda_stream(device_index: int) -> int:
    """The address of the current stream, without making a Stream object."""
    return torch._C._cuda_getCurrentRawStream(device_index)  # absent from a CPU build


# Tensors

version_of: Callable[[torch.Tensor], int] = operator.attrgetter("_version")  # counts writes
use_count = torch.Tensor._use_count  # type: ignore[attr-defined]  # its holders in C++
is_zero_tensor = torch.Tensor._is_zerotensor  # zeros without memory
coo_indices = torch.Tensor._indices  # also of a tensor that is not coalesced
coo_values = torch.Tensor._values  # which autograd does not follow
copy_each = torch._foreach_copy_
norm_of_each = torch._foreach_norm


def is_third_party_operator(module: str) -> bool:
    """Whether a function with this `__module__` is in `torch.ops`, but not in `torch.ops.aten`."""
    return module.startswith("torch._ops.") and module != "torch._ops.aten"


# Modules


def shallow_copy_of_module(module: Any, of_member: Callable[[Any], Any]) -> Any:
    """One with the same hooks and buffers, but with attributes of its own, and not compiled."""
    copy = object.__new__(type(module))
    children = {name: of_member(x) for name, x in module._modules.items()}
    parameters = {name: of_member(x) for name, x in module._parameters.items()}
    own = {"_parameters": parameters, "_buffers": dict(module._buffers), "_modules": children}
    vars(copy).update(vars(module), _compiled_call_impl=None, **own)
    if "_orig_mod" in children and "dynamo_ctx" in vars(module):  # torch.compile returned it
        vars(copy)["forward"] = children["_orig_mod"]
    return copy


# Autograd

backward_pass_id = torch._C._current_graph_task_id
keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph  # the running backward pass
after_backward_pass = torch.autograd.Variable._execution_engine.queue_callback
set_forward_mode = forward_ad._set_fwd_grad_enabled  # a context manager


def next_sequence_number() -> int:
    """The number that this thread's next autograd node will get. Later nodes get higher ones."""
    return torch._C._autograd._get_sequence_nr()


def sequence_number(node: torch.autograd.graph.Node) -> int:
    """The number that a node got when it was made. A leaf's AccumulateGrad has 2**64 - 1."""
    return node._sequence_nr()


def is_leaf_without_hooks(node: torch.autograd.graph.Node) -> bool:
    leaf = getattr(node, "variable", None)
    return leaf is not None and not leaf._backward_hooks


def makes_sparse_from_values(node: torch.autograd.graph.Node) -> bool:
    """Whether this is the node of `torch.sparse_coo_tensor`, `sparse_csr_tensor` or the like."""
    return node.name().startswith(("SparseCooTensorWithDimsAndTensors", "SparseCompressedTensor"))


def saved_tensor_hooks() -> object:
    """Those by which `checkpoint` or the like sees what autograd saves, or None."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True)


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without its look for torch.func transforms, which the caller has done."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


# torch.func

is_inside_torch_func = torch._C._are_functorch_transforms_active
outside_torch_func = torch._C._DisableFuncTorch  # a context manager


def outside_vmap() -> contextlib.AbstractContextManager[Any]:
    """For work with autograd on ordinary tensors, in a backward pass that `torch.vmap` runs."""
    if not is_inside_torch_func():
        return contextlib.nullcontext()
    return torch._functorch.pyfunctorch.temporarily_clear_interpreter_stack()


is_wrapped_by_torch_func = torch._C._functorch.is_functorch_wrapped_tensor  # so without storage
_is_batched = torch._C._functorch.is_batchedtensor
_is_legacy_batched = torch._C._functorch.is_legacy_batchedtensor


def is_batched(tensor: torch.Tensor) -> bool:
    """By `torch.vmap`, or by the older vmap that torch.autograd still uses."""
    return _is_batched(tensor) or _is_legacy_batched(tensor)


def is_transformed() -> bool:
    """Whether torch.func or forward-mode differentiation is at work."""
    return is_inside_torch_func() or forward_ad._current_level >= 0


# torch.compile


def _is_compiler_loaded() -> bool:
    return "torch._dynamo" in sys.modules


def outside_torch_compile(function: Callable[P, R]) -> Callable[P, R]:
    """As torch.compiler.disable, without importing the compiler for those who do not use it."""
    disabled = functools.cache(lambda: torch.compiler.disable(function))

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        if torch.compiler.is_compiling():
            return torch.compiler.disable(function)(*args, **kwargs)
        return (disabled() if _is_compiler_loaded() else function)(*args, **kwargs)

    return call


class _IgnoringTorchCompile:
    """A context in which compiled functions run as they were written.

    Torch has one stance for all threads, so the first to enter sets it and the last restores it.
    """

    def __init__(self) -> None:
        self._lock, self._entries = threading.Lock(), 0
        self._stance: contextlib.AbstractContextManager[Any] | None = None

    def __enter__(self) -> None:
        with self._lock:
            if self._stance is None and _is_compiler_loaded():
                self._stance = torch.compiler.set_stance("force_eager")  # at once, as a function
            self._entries += 1

    def __exit__(self, *exception: Any) -> None:
        with self._lock:
            self._entries -= 1
            if self._stance is not None and not self._entries:
                self._stance.__exit__(None, None, None)
                self._stance = None


ignoring_torch_compile = _IgnoringTorchCompile()


def eagerly(function: Callable[P, R]) -> Callable[P, R]:
    """Neither it nor anything that it calls runs as torch.compile made it."""

    @outside_torch_compile  # inside, torch refuses a change of stance
    def ignoring(*args: P.args, **kwargs: P.kwargs) -> R:
        with ignoring_torch_compile:
            return function(*args, **kwargs)

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        return (ignoring if _is_compiler_loaded() else function)(*args, **kwargs)

    return call


def uncompiled_function(function: Any) -> Any:
    """The callable that was given to torch.compile, or None if this is not what it returned."""
    is_wrapper = function.__globals__.get("__name__") == "torch._dynamo.eval_frame"
    return getattr(function, "_torchdynamo_orig_callable", None) if is_wrapper else None


def uncompiled(module: Any) -> Any:
    """The module that was given to torch.compile, or None if this is not what it returned."""
    return getattr(module, "_orig_mod", None)
