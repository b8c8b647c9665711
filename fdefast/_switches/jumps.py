"""Decides whether f jumps where a switch flips between two points of the solution.

The flip is bracketed to rounding on the straight line between the points. The change of f across
the bracket is a jump if it stands above what f's slope and rounding on either side account for.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .._kernels.graph import Indices
from .evaluation import Flags, Floats

_ABOVE_ROUNDING = 16  # the factor by which a jump exceeds the estimate of f's rounding
_STAIRS = 64  # rounding is measured over at least this many steps of the argument's own rounding
# Where to measure it, irregularly, so that no staircase looks straight.
_BESIDE = np.sqrt([0.02, 0.11, 0.23, 0.47, 0.71, 1.0])


class Reading(NamedTuple):
    """Of one switch for each point."""

    outcomes: Floats
    margins: Floats  # continuous, and passing a level where the outcome changes; NaN if unknown
    values: Floats  # of f, (points, width)


Probe = Callable[[Indices, Floats, Floats], Reading]  # from some flips, their times and states


class Flips:
    """`times` is (2, flips) and `states` (2, flips, width). All times lie within `limits`.

    A margin's level is zero, or if the switch `rounds` the whole number that the outcome reaches.
    """

    def __init__(
        self,
        probe: Probe,
        times: Floats,
        states: Floats,
        rounds: bool,
        limits: tuple[float, float],
        eps: float,
    ) -> None:
        self.probe, self.times, self.states = probe, times, states
        self.rounds, self.limits, self.eps = rounds, limits, eps

    def first_jump(self) -> float | None:
        with np.errstate(all="ignore"):
            every = np.arange(self.times.shape[1])
            start, end = (self.probe(every, self.times[k], self.states[k]) for k in (0, 1))
            shares, low, high = self._bracket(start, end)
            # The share of the way that the bracket stands for, if the margin moves in stairs.
            stair = abs((high.margins - low.margins) / (end.margins - start.margins))
            sizes, moves = abs(self.states).max((0, 2)), abs(self.states[1] - self.states[0]).max(1)
            stair = np.where(np.isfinite(stair), stair, np.fmin(self.eps * sizes / moves, 1))
            widths = np.maximum(shares[1] - shares[0], stair)
            drift = abs(end.values - start.values) * widths.clip(0, self.eps**0.5)[:, None]
            suspects = (low.outcomes != high.outcomes) & self._stands_out(low, high, drift)
            which = np.flatnonzero(suspects)
            if len(which):
                which = which[self._jumps(which, shares[:, which], widths[which])]
        return float(self._at(which, shares[1, which])[0].min()) if len(which) else None

    def _at(self, which: Indices, shares: Floats) -> tuple[Floats, Floats]:
        (t0, t1), (y0, y1) = self.times[:, which], self.states[:, which]
        times = np.where(shares == 1, t1, t0 + shares * (t1 - t0))
        return times, np.where(shares[:, None] == 1, y1, y0 + shares[:, None] * (y1 - y0))

    def _stands_out(self, low: Reading, high: Reading, noise: Floats) -> Flags:
        rounding = self.eps * np.maximum(abs(low.values), abs(high.values))
        is_large = abs(high.values - low.values) > _ABOVE_ROUNDING * (rounding + noise)
        return np.logical_or.reduce(is_large, axis=1)

    def _bracket(self, start: Reading, end: Reading) -> tuple[Floats, Reading, Reading]:
        """Shares of the way on either side of each flip, and the readings there.

        It takes secant steps on the margin, and bisects where they do not shrink (as in Brent's
        method).
        """
        count = len(start.outcomes)
        levels = (start.outcomes + (end.outcomes > start.outcomes)) * self.rounds
        points = np.concatenate([self.times[..., None], self.states], 2)
        floats = np.fmin.reduce(abs(points).max(0) / abs(points[1] - points[0]), axis=1)
        finest = self.eps * (1 + floats)
        sides = [Reading(*map(np.copy, reading)) for reading in (start, end)]
        shares = np.array([np.zeros(count), np.ones(count)])
        recent, gaps = shares.copy(), np.array([start.margins, end.margins]) - levels
        strides = np.full((2, count), np.inf)  # the last two
        active = np.flatnonzero(start.outcomes != end.outcomes)
        while len(active := active[shares[1, active] - shares[0, active] > 2 * finest[active]]):
            (low, high), least = shares[:, active], finest[active]
            (older, last), (at_older, at_last) = recent[:, active], gaps[:, active]
            secant = last - at_last * (last - older) / (at_last - at_older)
            guess = secant.clip(low + least, high - least)
            is_useful = (abs(secant - guess) <= 2 * least) & (
                abs(guess - last) < strides[0, active] / 2
            )
            guess = np.where(is_useful, guess, (low + high) / 2)
            reading = self.probe(active, *self._at(active, guess))
            has_flipped = reading.outcomes != start.outcomes[active]
            for side, own in enumerate((~has_flipped, has_flipped)):
                shares[side, active[own]] = guess[own]
                for kept, new in zip(sides[side], reading, strict=True):
                    kept[active[own]] = new[own]
            strides[:, active] = strides[1, active], abs(guess - last)
            recent[:, active] = last, guess
            gaps[:, active] = at_last, reading.margins - levels[active]
        return shares, sides[0], sides[1]

    def _jumps(self, which: Indices, shares: Floats, widths: Floats) -> Flags:
        """The verdict, from moving the state alone or, if that flips nothing, the time alone."""
        (t0, y0), (t1, y1) = (self._at(which, share) for share in shares)
        first, middle, last = (self.probe(which, *x) for x in ((t0, y0), (t0, y1), (t1, y1)))
        by_state = first.outcomes != middle.outcomes
        low, high = (_choose(by_state, *pair) for pair in ((first, middle), (middle, last)))
        (earliest, latest), duration = self.limits, np.diff(self.times[:, which], axis=0)[0]
        time_reach = np.maximum(self.eps**0.5 * (latest - earliest), _STAIRS * self.eps * abs(t0))
        reach = np.maximum(self.eps**0.5, _STAIRS * widths)
        time_step = np.where(by_state, 0, time_reach)
        state_step = np.diff(self.states[:, which], axis=0)[0] * (reach * by_state)[:, None]
        time_width = np.maximum(widths * duration, self.eps * abs(t0))
        width = np.where(by_state, widths / reach, time_width / time_reach)  # as a share of a step
        noise, margin_change = np.zeros_like(low.values), np.zeros(len(which))
        nearest_margins = []
        for sign, edge, time, state in (
            (-1, low, t0, np.where(by_state[:, None], y0, y1)),
            (1, high, np.where(by_state, t0, t1), y1),
        ):
            readings = [
                self.probe(which, (time + x * time_step).clip(*self.limits), state + x * state_step)
                for x in sign * _BESIDE
            ]
            changes = np.array([reading.values for reading in readings]) - edge.values
            roughness = abs(changes - _BESIDE[:, None, None] * changes[-1]).max(0)
            # Beyond the edge of f's domain there is nothing to measure.
            noise += np.nan_to_num(roughness + abs(changes[-1]) * width[:, None])
            margin_change += abs(readings[-1].margins - readings[0].margins)
            nearest_margins.append(readings[0].margins)
        # A margin that itself jumps in time only follows another switch, as in y > (t > 1). It
        # is measured beside the bracket, since the jump of an input is a few roundings wide.
        follows = ~by_state & (abs(nearest_margins[1] - nearest_margins[0]) >= margin_change)
        return self._stands_out(low, high, noise) & ~follows


def _choose(flags: Flags, this: Reading, other: Reading) -> Reading:
    return Reading(*(np.where(flags, a.T, b.T).T for a, b in zip(this, other, strict=True)))
