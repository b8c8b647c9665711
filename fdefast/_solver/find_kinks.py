"""Finds the kinks that can move, in a graph or in calls of a function, for kinks.py."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from .._kernels.derivatives import gated_kinks
from .._kernels.graph import Graph, Value
from .._kernels.torch_graph import Tensors
from .._recording.kinds import Kind
from .._switches.watch import describe
from .._torch_internals import next_sequence_number, sequence_number
from .autograd_graphs import Call, nodes_of
from .kinks import Kink, continues, unsupported_kink_error, with_kink
from .right_side import Mesh

Bend = tuple[Tensor, Tensor]  # a margin; and the branch where that is positive, less the other


def _flips(outcomes: Tensor, mesh: Mesh) -> bool:
    """Whether a switch changes from any node to the next."""
    by_panel = outcomes.reshape(len(mesh.panels), len(outcomes) // len(mesh.panels), -1).cpu()
    across = by_panel[:, 0] != by_panel[:, -1].roll(1, 0)
    return bool((by_panel != by_panel[:, :1]).any() or across[continues(mesh)].any())


class GraphKinks:
    """`amend` is for a TorchGraph that takes all nodes of the mesh, along its first axis."""

    def __init__(self, graph: Graph, mesh: Mesh) -> None:
        self.kinks: list[list[Kink]] = []
        values, self._mesh = graph.needed_for([graph.result]), mesh
        self._gated, self._listed = gated_kinks(graph, values), {*graph.kinks, *graph.switches}
        choices = [x for x in values if x.op == "where" and x.operands[0] in self._listed]
        # Of a maximum, the second choice on the same margin only serves a tie.
        self._ties = {y for x in choices if (y := x.operands[2]) in choices and _are_alike(x, y)}
        self._choices = {x for x in choices if x.operands[0].op in ("less", "less_equal")}
        self._choices -= self._ties
        for x in list(self._choices):
            inner = self._choices.intersection(graph.needed_for(list(x.operands)))
            self._choices -= {z for y in inner if _are_alike(x, y) for z in (x, y)}
        covered = self._choices | self._ties
        used = {y for x in values for y in x.operands[x in covered :]}
        self._uncovered = {x for x in used & self._listed if x.op not in ("relu", "abs", "elu")}

    def amend(self, value: Value, made: Tensor, tensors: Tensors) -> Tensor:
        operands = [tensors[x] for x in value.operands]
        if value in self._uncovered and len(made) > 1 and any(x.requires_grad for x in operands):
            outcomes = torch.floor_divide(*operands) if value.op == "remainder" else made
            if _flips(outcomes.detach(), self._mesh):
                raise unsupported_kink_error("f", "a comparison or a rounding")
        if value in self._listed and value.op in ("relu", "abs"):
            margin, bend = operands[0], operands[0] * (1 + (value.op == "abs"))
        elif value in self._choices and made.requires_grad:
            condition, _, other = value.operands
            low, high = (tensors[x] for x in condition.operands)
            bend = operands[1] - tensors[other.operands[1] if other in self._ties else other]
            margin, bend = (high - low, bend) if condition.op == "less" else (low - high, -bend)
        else:
            return made
        if not margin.requires_grad or margin.ndim < 3:  # it stays still, or ignores the time
            return made
        made, kink = with_kink(made, margin, bend, value in self._gated)
        self.kinks.append([kink])
        return made


def _are_alike(choice: Value, other: Value) -> bool:
    return set(choice.operands[0].operands) == set(other.operands[0].operands)


def _scaled(x: Tensor, factor: Any) -> Iterator[Bend]:
    yield x, x * factor


def _leaky_relu(x: Tensor, negative_slope: float = 0.01, inplace: bool = False) -> Iterator[Bend]:
    return _scaled(x, 1 - negative_slope)


def _prelu(x: Tensor, weight: Tensor) -> Iterator[Bend]:
    return _scaled(x, 1 - weight.view(-1, *[1] * (x.ndim - 2)))


def _elu(x: Tensor, alpha: float = 1.0, inplace: bool = False) -> Iterator[Bend]:
    return iter(()) if alpha == 1 else _scaled(x, 1 - alpha)


def _selu(x: Tensor, inplace: bool = False) -> Iterator[Bend]:
    scale = functional.selu(x.new_ones(()))
    return _scaled(x, scale + functional.selu(x.new_full((), -torch.inf)))


def _clamp(x: Tensor, min: Any = None, max: Any = None) -> Iterator[Bend]:
    if min is not None:
        yield min - x, min - x
    if max is not None:
        yield x - max, max - x


def _hardtanh(x: Tensor, min_val: float = -1, max_val: float = 1, inplace: bool = False) -> Any:
    return _clamp(x, min_val, max_val)


_BENDS: dict[str, Callable[..., Iterator[Bend]]] = {
    "relu": lambda x, inplace=False: _scaled(x, 1),
    "relu6": lambda x, inplace=False: _clamp(x, 0, 6),
    "leaky_relu": _leaky_relu,
    "prelu": _prelu,
    "elu": _elu,
    "selu": _selu,
    "hardtanh": _hardtanh,
    "hardswish": lambda x, inplace=False: ((z, w * x) for z, w in _clamp(x / 6, -0.5, 0.5)),
    **dict.fromkeys(("abs", "absolute"), functools.partial(_scaled, factor=2)),
    **dict.fromkeys(("clamp", "clip", "clamp_min"), _clamp),
    "clamp_max": lambda x, max: _clamp(x, None, max),
    **dict.fromkeys(("maximum", "max", "fmax"), lambda x, other: _clamp(x, other)),
    **dict.fromkeys(("minimum", "min", "fmin"), lambda x, other: _clamp(x, None, other)),
}
# These have kinks or jumps without a single margin. So have max and min of one tensor.
_CHOICES = (
    *("amax", "amin", "sort", "topk", "median", "kthvalue", "cummax", "cummin", "rrelu"),
    *("max_pool", "adaptive_max_pool", "softshrink", "hardshrink", "grid_sample"),
)
# The autograd nodes of kinks, by which they show in code that torch functions do not show.
_NODES = ("Relu", "LeakyRelu", "Prelu", "Abs", "Clamp", "Hard", "Max", "Min", "Am", "Threshold")


def show_kinks(calls: Sequence[Call]) -> bool:
    """From their graphs. The traits of f know only of kinks that depend on the state."""
    return any(x.name().startswith((*_NODES, "Elu")) for call in calls for x in nodes_of(call))


class CalledKinks(TorchFunctionMode):
    """Watches calls of a function, at one node each or at all at once."""

    def __init__(self, name: str, has_gates: bool) -> None:
        self._name, self._has_gates = name, has_gates  # of ReLUs, as in gates.py
        self._kinks: list[list[Kink]] = []
        self._switches: list[list[tuple[str, Tensor]]] = []
        self._seen: set[int] = set()  # the sequence numbers of nodes

    def call(self, f: Callable[..., Any], arguments: list[Tensor]) -> Any:
        self._kinks.append([])
        self._switches.append([])
        with self:
            return f(*arguments)

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        first = next_sequence_number()
        result = self._run(func, args, kwargs or {})
        self._seen.update(range(first, next_sequence_number()))
        return result

    def _run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        function, given = describe(func), (*args, *kwargs.values())
        moves = any(isinstance(x, Tensor) and x.requires_grad for x in given[:3])
        if not (moves and torch.is_grad_enabled()):
            return func(*args, **kwargs)
        name, rule = function.name, function.rule
        is_reduction = name in ("max", "min") and not (given[1:] and torch.is_tensor(given[1]))
        if is_reduction or name.startswith(_CHOICES) or kwargs.get("reduce") in ("amax", "amin"):
            raise unsupported_kink_error(self._name, name)
        if rule:
            plain = [x.detach() if isinstance(x, Tensor) else x for x in given[: rule.operands]]
            self._switches[-1].append((name, rule.outcome(*plain)))
        if name not in _BENDS:
            return func(*args, **kwargs)
        options = dict(kwargs)
        x, *others = args or (options.pop("input"),)
        if x.is_complex():
            return func(*args, **kwargs)
        value = func(x.clone(), *others, **options)
        is_gated = self._has_gates and name in ("relu", "leaky_relu")
        for margin, bend in _BENDS[name](x.clone(), *others, **options):
            value, kink = with_kink(value, margin, bend, is_gated)
            self._kinks[-1].append(kink)
        return x.copy_(value) if function.kind is Kind.IN_PLACE or kwargs.get("inplace") else value

    def kinks(self, calls: Sequence[Call], mesh: Mesh, stages: int) -> list[Sequence[Kink]]:
        """After the calls. Raises for what cannot be accounted for."""
        for node in (x for call in calls for x in nodes_of(call)):
            if node.name().startswith(_NODES) and sequence_number(node) not in self._seen:
                raise unsupported_kink_error(self._name, "code that cannot be watched")
        shapes = {
            (*[x.margin.shape for x in kinks], *[x.shape for _, x in switches])
            for kinks, switches in zip(self._kinks, self._switches, strict=True)
        }
        if len(shapes) > 1:
            raise unsupported_kink_error(self._name, "a branch that only some calls take")
        count = len(mesh.panels) * stages

        def is_over_time(x: Tensor) -> bool:
            return len(calls) > 1 or x.shape[:1] == (count,)

        for parts in zip(*self._switches, strict=True):
            (name, first), outcomes = parts[0], torch.stack([x for _, x in parts])
            if is_over_time(first) and _flips(outcomes.view(count, -1), mesh):
                raise unsupported_kink_error(self._name, name)
        return [x for x in zip(*self._kinks, strict=True) if is_over_time(x[0].margin)]
