"""Tuple and dict states, packed into the one tensor that the methods work on."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from .._arguments import broadcasts, real_tensor


def is_structured(state: object) -> bool:
    """Not so a list, or a tuple of numbers or arrays: those are the entries of one tensor."""
    if isinstance(state, tuple):
        return any(x.ndim if isinstance(x, Tensor) else is_structured(x) for x in state)
    return not isinstance(state, Tensor) and isinstance(state, Mapping)


class Layout:
    """Where the members of a state lie in a tensor of (rows, numbers). Members may be nested.

    If `batched`, the members share their first axis, which gives the rows, and a single number
    stands for one in each row. If not, their shapes are unrelated and there is one row.
    """

    def __init__(self, y0: Any, batched: bool = True) -> None:
        self._tree, self._batched = _tree_of(y0), batched
        given = dict(_members(self._tree, y0, "y0", ""))
        self._paths = list(given)
        members = [real_tensor(f"y0{path}", x) for path, x in given.items()]
        if not members:
            raise ValueError("y0 is empty: it has no members")
        self.shapes = [x.shape for x in members]
        self.rows = 1
        if batched:
            lengths = [len(x) if x.ndim else None for x in members]
            self.rows = self._shared("their first axis, the batch", lengths, 1)
            self.shapes = [shape or torch.Size([self.rows]) for shape in self.shapes]
        self._widths = [math.prod(shape[batched:]) for shape in self.shapes]
        devices = [x.device if x.ndim or not x.is_cpu else None for x in members]
        self.device = self._shared("a device", devices, members[0].device)
        dtypes = [
            x.dtype
            for x, own in zip(members, given.values(), strict=True)
            if hasattr(own, "dtype") and x.is_floating_point()
        ]
        self.dtype = functools.reduce(torch.promote_types, dtypes or [torch.get_default_dtype()])

    def _shared(self, what: str, values: list[Any], default: Any) -> Any:
        known = {path: x for path, x in zip(self._paths, values, strict=True) if x is not None}
        if len(set(known.values())) > 1:
            found = ", ".join(f"y0{path} has {x}" for path, x in known.items())
            raise ValueError(f"the members of y0 must share {what}, but {found}")
        return next(iter(known.values()), default)

    def build(self, members: Iterable[Any]) -> Any:
        """These, in the structure of the state."""
        return _built(self._tree, iter(members))

    def members(self, state: Any) -> list[Any]:
        return [x for _, x in _members(self._tree, state, "y0", "")]

    def pack(self, value: Any, name: str = "f's result") -> Tensor:
        """From the very structure and shapes of the state."""
        pieces = []
        members = _members(self._tree, value, name, "")
        for (path, x), shape, width in zip(members, self.shapes, self._widths, strict=True):
            if not isinstance(x, Tensor):
                raise TypeError(f"{name}{path} must be a tensor, not {type(x).__name__}")
            if x.shape != shape:
                raise ValueError(
                    f"{name}{path} must have the shape of y{path}, {tuple(shape)}, "
                    f"not {tuple(x.shape)}"
                )
            pieces.append(x.reshape(self.rows, width))
        return torch.cat(pieces, 1)

    def spread(self, name: str, value: Any, dtype: torch.dtype) -> Tensor:
        """Packs what broadcasts to the state: one value for each member, or one for all.

        The result has a single row unless the rows differ.
        """
        pieces = []
        members = _members(self._tree, value, name, "", shares=True)
        for (path, given), shape, width in zip(members, self.shapes, self._widths, strict=True):
            x = real_tensor(f"{name}{path}", given).to(self.device, dtype)
            x = x.reshape(()) if x.numel() == 1 else x
            if not broadcasts(x.shape, shape):
                raise ValueError(
                    f"{name} must broadcast to y0{path}'s shape {tuple(shape)}, not shape "
                    f"{tuple(x.shape)}. To give each member its own, pass it in y0's structure."
                )
            rows = len(x) if self._batched and x.ndim == len(shape) else 1
            pieces.append(x.expand(rows, *shape[self._batched :]).reshape(rows, width))
        rows = max(map(len, pieces))
        return torch.cat([x.expand(rows, -1) for x in pieces], 1)

    def unpack(self, packed: Tensor) -> Any:
        """From (rows, ..., numbers). The axes between follow the batch axis, or else come first.

        The members are copies, since users expect to `view` them and to change them in place.
        """
        leading = packed.shape[:-1] if self._batched else packed.shape[1:-1]
        return self.build(
            x.view((*leading, *shape[self._batched :])).clone(memory_format=torch.contiguous_format)
            for x, shape in zip(packed.split_with_sizes(self._widths, -1), self.shapes, strict=True)
        )


def packed_arguments(
    f: Any, y0: Any, alpha: Any, dy0: Any, dtype: torch.dtype | None
) -> tuple[Layout, Any, Tensor, Any, Tensor | None]:
    """The layout of a structured y0, and solve's f, y0, alpha and dy0 for the packed state."""
    layout = Layout(y0)
    dtype = torch.float64 if dtype is torch.float64 else layout.dtype
    y0 = layout.spread("y0", y0, dtype)
    if isinstance(alpha, tuple | list | Mapping) or math.prod(getattr(alpha, "shape", ())) > 1:
        # Apple's GPUs have no float64.
        alpha = layout.spread("alpha", alpha, dtype if y0.is_mps else torch.float64)
    if dy0 is not None:
        dy0 = layout.spread("dy0", dy0, torch.promote_types(dtype, torch.float32))
    return layout, _on_packed(f, layout) if callable(f) else f, y0, alpha, dy0


def _on_packed(f: Callable[..., object], layout: Layout) -> Callable[..., Tensor]:
    ranks = set(map(len, layout.shapes))
    ones = [1] * (ranks.pop() - 1 if len(ranks) == 1 else 1)

    def packed(t: Tensor, y: Tensor, *inputs: Tensor) -> Tensor:
        return layout.pack(f(t if len(ones) == 1 else t.view(-1, *ones), layout.unpack(y), *inputs))

    return packed


# A tree is a state with None in place of each member.


def _tree_of(state: Any) -> Any:
    if isinstance(state, Mapping):
        return {key: _branch(x) for key, x in state.items()}
    return _tuple_like(state, map(_branch, state))


def _branch(member: Any) -> Any:
    return _tree_of(member) if is_structured(member) else None


def _tuple_like(model: Any, items: Iterable[Any]) -> Any:
    return model._make(items) if hasattr(model, "_fields") else tuple(items)


def _built(tree: Any, members: Iterator[Any]) -> Any:
    if tree is None:
        return next(members)
    if isinstance(tree, dict):
        return {key: _built(branch, members) for key, branch in tree.items()}
    return _tuple_like(tree, [_built(branch, members) for branch in tree])


def _members(
    tree: Any, value: Any, name: str, path: str, shares: bool = False
) -> Iterator[tuple[str, Any]]:
    """With their paths. If `shares`, one number or tensor may stand for a whole branch."""
    if tree is None:
        yield path, value
        return
    is_dict = isinstance(tree, dict)
    is_shared = shares and not isinstance(value, tuple | list | Mapping)
    if is_dict:
        fits = isinstance(value, Mapping) and value.keys() == tree.keys()
    else:
        fits = isinstance(value, tuple | list) and len(value) == len(tree)
    if not fits and not is_shared:
        raise TypeError(
            f"{name}{path} must be {_described(tree)}, as y0{path} is, not {_described(value)}"
        )
    for key in tree if is_dict else range(len(tree)):
        member = value if is_shared else value[key]
        yield from _members(tree[key], member, name, f"{path}[{key!r}]", shares)


def _described(value: Any) -> str:
    if isinstance(value, Mapping):
        return f"a dict with the keys {list(value)}"
    if isinstance(value, tuple | list):
        return f"a {'list' if isinstance(value, list) else 'tuple'} of {len(value)}"
    return "None" if value is None else f"one {type(value).__name__}"
