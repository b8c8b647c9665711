"""Jumps of a called f at the switches that a watch has noted."""

import collections
import functools
import itertools
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from .._kernels.graph import Indices
from .evaluation import Floats, as_floats
from .jumps import Flips, Reading
from .watch import Site, Watch

# Examining a flip takes about ten calls of f, and an activation written with `where` flips
# thousands of times in a solve. Of one op's flips this many are examined, over slots and time.
MOST_FLIPS = 64
Arguments = Callable[[float, Tensor], list[Tensor]]
Key = tuple[str, int, torch.Size]  # a site's name, its number among those so named, and its shape


def first_called_jump(
    watch: Watch,
    arguments_at: Arguments,
    times: Tensor | Floats,
    states: Tensor | Sequence[Tensor],
    eps: float,
) -> float | None:
    """The time of a jump between the watch's successive calls, if there is one.

    `times` and `states` are those of the calls, and `eps` is f's rounding. `arguments_at(t, y)`
    gives f's arguments at any other point.
    """
    t = as_floats(times)
    for node, key, element, rounds in sorted(_flips(watch.calls)):
        ends = np.array([as_floats(states[k]).reshape(1, -1) for k in (node, node + 1)])
        probe = functools.partial(_read, watch, arguments_at, states[node], key, element)
        flip = Flips(probe, t[node : node + 2, None], ends, rounds, (t[0], t[-1]), eps)
        if (time := flip.first_jump()) is not None:
            return time
    return None


def _by_key(sites: list[Site]) -> dict[Key, Site]:
    counters: dict[str, itertools.count[int]] = collections.defaultdict(itertools.count)
    return {(x.name, next(counters[x.name]), x.outcomes.shape): x for x in sites}


def _flips(calls: list[list[Site]]) -> list[tuple[int, Key, int, bool]]:
    """The call before each flip to examine, with its site, its element, and whether it rounds."""
    histories: dict[Key, dict[int, Site]] = collections.defaultdict(dict)
    for node, sites in enumerate(calls):
        for key, site in _by_key(sites).items():
            histories[key][node] = site
    found = []
    for key, history in histories.items():
        nodes, sites = np.array(list(history)), list(history.values())
        outcomes = torch.stack([x.outcomes for x in sites]).reshape(len(nodes), key[2].numel())
        differ = (outcomes[1:] > outcomes[:-1]) | (outcomes[1:] < outcomes[:-1])
        first, elements = np.nonzero(differ.cpu().numpy() & (np.diff(nodes) == 1)[:, None])
        chosen = _spread(elements % (key[2][-1] if key[2] else 1))
        found += [(int(nodes[first[k]]), key, int(elements[k]), sites[0].rounds) for k in chosen]
    return found


def _spread(columns: Indices) -> Indices:
    """At most MOST_FLIPS indices, at random, but one from every column before a second from any."""
    if len(columns) <= MOST_FLIPS:
        return np.arange(len(columns))
    order = np.random.default_rng(0).permutation(len(columns))
    order = order[np.argsort(columns[order], kind="stable")]
    ranks = np.arange(len(order)) - np.searchsorted(columns[order], columns[order])
    return order[np.argsort(ranks, kind="stable")[:MOST_FLIPS]]


def _read(
    watch: Watch,
    arguments_at: Arguments,
    like: Tensor,
    key: Key,
    element: int,
    _: Indices,
    times: Floats,
    states: Floats,
) -> Reading:
    y, probe = torch.from_numpy(states).reshape(like.shape).to(like, copy=True), Watch(True)
    with torch.enable_grad():
        value = probe.call(watch.f, arguments_at(float(times[0]), y.requires_grad_()))
    outcome = margin = np.full(1, np.nan)  # the site may be missing on another branch of f
    if site := _by_key(probe.calls[0]).get(key):
        outcome = as_floats(site.outcomes.reshape(-1)[element, None].double())
        if site.margins is not None:
            margin = as_floats(site.margins.reshape(-1)[element, None])
    return Reading(outcome, margin, as_floats(value.double()).reshape(1, -1))
