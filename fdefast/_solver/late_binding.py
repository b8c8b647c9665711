"""Keeps a function's variables as they are now, for calls during the backward pass.

In `for k in rates: loss += solve(lambda t, y: -k * y, ...).sum()`, every lambda sees the last `k`
by then. And graph networks set attributes such as `x0` before each solve.
"""

import types
from typing import Any

import torch
from torch import nn

from .._recording.python_state import is_own_wrapper
from .._torch_internals import shallow_copy_of_module


def frozen(f: Any, depth: int = 4) -> Any:
    """A copy of a function with its own closure and globals, or of a module with its own
    attributes; anything else as it is. Tensors are shared."""
    if isinstance(f, nn.Module):
        return _module(f, {})
    if isinstance(f, types.MethodType) and isinstance(f.__self__, nn.Module):
        return types.MethodType(f.__func__, _module(f.__self__, {}))
    if not isinstance(f, types.FunctionType) or not depth:
        return f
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


def _module(module: nn.Module, copies: dict[int, nn.Module]) -> nn.Module:
    if isinstance(module, torch.jit.ScriptModule):
        return module
    if id(module) not in copies:
        copies[id(module)] = shallow_copy_of_module(module, lambda x: _module(x, copies))
    return copies[id(module)]


def _names(code: types.CodeType) -> set[str]:
    inner = (_names(x) for x in code.co_consts if isinstance(x, types.CodeType))
    return set(code.co_names).union(*inner)


def _copy(cell: types.CellType, depth: int) -> types.CellType:
    try:
        return types.CellType(frozen(cell.cell_contents, depth - 1))
    except ValueError:  # it has no value yet
        return cell
