"""What a graph's values depend on, and which of them to search. It is worked out once a graph."""

import functools
import weakref
from typing import Any, NamedTuple

import numpy as np

from .._kernels.graph import Graph, Indices, Value
from .evaluation import BENDS, COMPARISONS, ROUNDINGS, Flags, gather
from .peaks import FRONTS, Feature, features_of
from .signals import Condition, TimeDerivatives

_BRANCHES = COMPARISONS | ROUNDINGS | BENDS
# Polynomials and standard networks are made of these.
_BROAD = frozenset(
    {"state", "add", "subtract", "multiply", "gather", "linear", "detach", "where"}
    | {"relu", "elu", "tanh", "sigmoid", "erf", "single"}
    | {"aggregate", "spread", "largest", "sloped"}
)


class Traits(NamedTuple):
    reads_time: bool  # or the input
    has_time_switches: bool  # find_switches may find something
    has_kinks: bool  # a kink or a switch depends on the state
    has_state_switches: bool
    has_narrow_features: bool  # in the state: it is more than a polynomial or a standard network
    has_fronts: bool  # whose slope the gradient needs: see fronts.py
    time_places: Indices  # in the pool: those that find_switches reads
    has_layers: bool = False  # it mixes the state by products with matrices, dense or sparse
    is_only_opaque: bool = False  # part of it is unseen, but nothing seen jumps or reads a value


class Analysis:
    """`graph` is a copy, extended by margins and slopes."""

    def __init__(self, original: Graph) -> None:
        self.graph = graph = original.copy()
        self.values = graph.needed_for([graph.result])
        self.on_state = _dependence(self.values, {graph.state})
        on_time = _dependence(self.values, {graph.time, graph.inputs})
        # For each value that has any, the slots that depend on time but not on the state.
        self.on_time_alone = {
            x: flags for x in self.values if (flags := on_time[x] & ~self.on_state[x]).any()
        }
        derivatives = TimeDerivatives(graph)
        self.features: list[Feature] = features_of(derivatives, self.on_time_alone)
        self.switches = set(graph.switches)
        listed = self.switches.union(graph.kinks)
        self.reported = listed.intersection(self.on_time_alone)
        # The branches inside them are searched too, even those at which f is smooth.
        searched = graph.needed_for([*self.reported, *(x.argument for x in self.features)])
        self.conditions = [
            Condition(derivatives, x, np.flatnonzero(self.on_time_alone[x]))
            for x in searched
            if x.op in _BRANCHES and x in self.on_time_alone
        ]
        self.reads_inputs = graph.inputs in searched
        of_state = [x for x in self.values if self.on_state[x].any()]
        has_state_switches = not self.switches.isdisjoint(of_state)
        self._find_fronts(of_state, listed)
        self.traits = Traits(
            reads_time=bool(on_time[graph.result].any()),
            has_time_switches=bool(self.reported or self.features),
            has_kinks=not listed.isdisjoint(of_state),
            has_state_switches=has_state_switches,
            has_narrow_features=has_state_switches or any(map(self._may_be_narrow, of_state)),
            has_fronts=bool(self.front_values),
            time_places=places_of(searched),
            has_layers=any(x.matrix or x.op == "aggregate" for x in of_state),
        )
        self.last_search: tuple[object, Any] | None = None  # find_switches' key and result

    def _find_fronts(self, of_state: list[Value], listed: set[Value]) -> None:
        """Sets the sigmoids with their slots, and the ramps' arguments with slots and bounds."""
        graph, varies = self.graph, set(of_state)
        mixed = _dependence(self.values, {x for x in of_state if x.matrix and x.matrix.rows > 1})
        direct = {x: own for x in of_state if (own := self.on_state[x] & ~mixed[x]).any()}
        # An exponential makes a sigmoid only as in 1 / (1 + exp(-y)).
        below = set(graph.needed_for([x.operands[1] for x in of_state if x.op == "divide"]))
        self.sigmoids = {
            x: own for x, own in direct.items() if x.op in FRONTS and (x.op != "exp" or x in below)
        }
        bounds: dict[Value, list[Value]] = {}
        zero = graph.constant(np.array([[graph.place_of(0.0)]]), uniform=True)
        for x in direct:
            if x in listed and x.op in ("less", "less_equal", "relu"):
                pair = (*x.operands, zero)[:2]
                argument, bound = pair if pair[0] in varies else pair[::-1]
                while (
                    argument.op in ("where", "relu")
                    and (  # it has been limited before
                        inner := [y for y in argument.operands[-2:] if y in varies]
                    )
                ):
                    argument = inner[0]
                if bound not in varies and bound not in bounds.setdefault(argument, []):
                    bounds[argument].append(bound)
        self.ramps = {x: (direct[x], own) for x, own in bounds.items() if x in direct and own[1:]}
        needed = [y for x, (_, own) in self.ramps.items() for y in (x, *own)]
        self.front_values = graph.needed_for(needed + [x.operands[0] for x in self.sigmoids])

    def _may_be_narrow(self, value: Value) -> bool:
        if value.op == "divide":
            return bool(self.on_state[value.operands[1]].any())
        return value.op not in _BROAD and value.op not in COMPARISONS


def _dependence(values: list[Value], sources: set[Value]) -> dict[Value, Flags]:
    """For each slot of each value, whether it depends on any of the sources."""
    found: dict[Value, Flags] = {}
    for value in values:
        given = [found[x] for x in value.operands]
        if value.op == "gather":
            found[value] = gather(value, [x[None].astype(float) for x in given])[0] > 0
        elif value.matrix:
            groups = given[0].reshape(-1, value.matrix.columns).any(1)
            found[value] = groups.repeat(value.matrix.rows) | (value in sources)
        else:
            own = np.full(max(value.width, 1), value in sources)
            found[value] = functools.reduce(np.logical_or, given, own)
    return found


def places_of(values: list[Value]) -> Indices:
    """The places in the pool that these values read."""
    found = [np.zeros(0, np.int64), *(x.places.ravel() for x in values if x.places is not None)]
    for matrix in (x.matrix for x in values if x.matrix):
        found.append(matrix.offset + np.arange(matrix.rows * matrix.columns))
        if matrix.bias is not None:
            found.append(matrix.bias + np.arange(matrix.rows))
    return np.unique(np.concatenate(found))


_analyses: weakref.WeakKeyDictionary[Graph, Analysis] = weakref.WeakKeyDictionary()


def analyse(graph: Graph) -> Analysis:
    analysis = _analyses.get(graph)
    if analysis is None:
        analysis = _analyses[graph] = Analysis(graph)
    return analysis


def traits(graph: Graph) -> Traits:
    return analyse(graph).traits
