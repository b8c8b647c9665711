"""Keeps a function's variables as they are now, for calls during the backward pass.

In `for k in rates: loss += solve(lambda t, y: -k * y, ...).sum()`, every lambda sees the last `k`
by then. And graph networks set attributes such as `x0` before each solve.
"""

import functools
import types
from typing import Any

import torch
from torch import nn

from .._recording.python_state import is_own_wrapper
from .._torch_internals import shallow_copy_of_module, uncompiled_function


def frozen(f: Any, depth: int = 4) -> Any:
    """A copy of a function with its own closure and globals, or of a module with its own
    attributes; anything else as it is. Tensors share their memory."""
    if isinstance(f, nn.Module | torch.Tensor):
        return _member(f, {})
    if type(f) is functools.partial:
        keywords = {name: frozen(x, depth) for name, x in f.keywords.items()}
        arguments = [frozen(x, depth) for x in f.args]
        return functools.partial(frozen(f.func, depth), *arguments, **keywords)
    if isinstance(f, types.MethodType) and isinstance(f.__self__, nn.Module):
        return types.MethodType(f.__func__, _member(f.__self__, {}))
    if not isinstance(f, types.FunctionType) or not depth:
        return f
    if (original := uncompiled_function(f)) is not None:
        return frozen(original, depth)
    home = f.__globals__
    used = {name: home[name] for name in _names(f.__code__) if name in home}
    # Helpers beside f may read the same variables.
    used = {
        name: frozen(x, depth - 1) if getattr(x, "__globals__", home) is home else x
        for name, x in used.items()
    }
    used |= {
        name: home[name] for name in ("__builtins__", "__name__", "__package__") if name in home
    }
    cells = tuple(_copy(cell, depth + is_own_wrapper(f)) for cell in f.__closure__ or ())
    copy = types.FunctionType(f.__code__, used, f.__name__, f.__defaults__, cells)
    copy.__kwdefaults__ = f.__kwdefaults__
    return copy


def _member(x: Any, copies: dict[int, nn.Module]) -> Any:
    if type(x) in (torch.Tensor, nn.Parameter) and not (x.requires_grad or vars(x)):
        return x.detach()  # which a later requires_grad_() does not reach
    if not isinstance(x, nn.Module) or isinstance(x, torch.jit.ScriptModule):
        return x
    if id(x) not in copies:
        copies[id(x)] = shallow_copy_of_module(x, lambda member: _member(member, copies))
    return copies[id(x)]


def _names(code: types.CodeType) -> set[str]:
    inner = (_names(x) for x in code.co_consts if isinstance(x, types.CodeType))
    return set(code.co_names).union(*inner)


def _copy(cell: types.CellType, depth: int) -> types.CellType:
    try:
        return types.CellType(frozen(cell.cell_contents, depth - 1))
    except ValueError:  # it has no value yet
        return cell
