"""Finds every time at which a condition changes.

The span is cut at the knots of the input and at the changes of the conditions inside this one, so
that the margin is smooth on each piece. An affine margin is monotone there. Any other is subdivided
until interval arithmetic shows that the outcome is constant or the margin monotone (Moore, Interval
Analysis). The outcomes at the ends of a piece then tell all, and regula falsi finds the roots.
"""

import math
from typing import NamedTuple

import numpy as np

from .._kernels.graph import Indices, Value
from .evaluation import Flags, Floats, Numbers, parts
from .signals import Condition, Signals

MOST_PIECES = 10_000_000
_EPS = np.finfo(float).eps
_SPLIT = 8  # pieces that one is cut into
# Where terms cancel, as in sin(t) - sin(t), the bounds shrink with the piece but never decide. Once
# pieces are this share of the span, and the margin this share of its bounds, sampling must do.
_SAMPLED_WIDTH, _CANCELLED = 1 / 4000, 1e-3
_NOISE = 64 * _EPS  # the share of its terms below which such a margin is taken for zero
# Beside regula falsi's guess, a bracket is probed at these many floats and shares of its width from
# the guess, so that both ends close in, and at these shares outright, in case the guess is useless.
_FLOATS_OFF = np.array([-2.0, -1, 0, 1, 2])
_SHARES_OFF = np.array([-1 / 16, -1 / 1024, 1 / 1024, 1 / 16])
_SHARES = np.array([0.25, 0.5, 0.75])
# Rounding blurs a root by at most the larger of this share of the span and this many floats.
_WIDEST_BLUR, _MOST_BLURRED_FLOATS = 1e-8, 64
_BLUR_STEPS = 4.0 ** np.arange(1, 18)


class Changes(NamedTuple):
    times: Floats
    before: Floats
    after: Floats
    rows: Indices  # -1 for all
    slots: Indices

    def select(self, which: Flags | Indices) -> "Changes":
        return Changes(*(x[which] for x in self))  # type: ignore[arg-type]


NO_CHANGES = Changes(*[np.zeros(0)] * 3, *[np.zeros(0, np.int64)] * 2)  # type: ignore[arg-type]


class Pieces(NamedTuple):
    ends: Floats  # (2, pieces)
    rows: Indices
    slots: Indices

    def select(self, which: Flags | Indices | slice) -> "Pieces":
        return Pieces(self.ends[:, which], self.rows[which], self.slots[which])


class Region(NamedTuple):
    """The cells to search."""

    cuts: Floats  # they include the knots
    flags: Flags  # (1 or batch, cells, slots)

    def holds(self, pieces: Pieces) -> Flags:
        cells = np.searchsorted(self.cuts[1:-1], pieces.ends.mean(0))
        return self.flags[pieces.rows % len(self.flags), cells, pieces.slots]


class _Crossings(NamedTuple):
    """On the upper side of each, the outcome has reached its step, and the margin its level."""

    brackets: Pieces
    steps: Floats
    levels: Floats
    rises: Flags


def _check_count(count: float) -> None:
    if count > MOST_PIECES:
        raise ValueError(
            f"f switches too often in t: finding where would take more than {MOST_PIECES:,} "
            "pieces of the span. Shorten t, split the batch, or replace the switching by its mean."
        )


class Search:
    """The conditions of one solve, each searched after those inside it."""

    def __init__(self, numbers: Numbers, batch: int, end: float) -> None:
        self.numbers, self.batch, self.end = numbers, batch, end
        self.span = end - numbers.t0
        self.found: dict[Value, Changes] = {}
        self._finest = self.span * _EPS**2  # floats are needlessly dense round zero

    def changes(
        self, condition: Condition, slots: Indices, region: Region | None = None
    ) -> Changes:
        """Of these slots, strictly between t0 and the end."""
        by_row = condition.differs_by_row(self.numbers)
        rows = self.batch if by_row else 1
        brackets, outcomes, margins = self._brackets(condition, slots, rows, region)
        if not len(brackets.rows):
            return NO_CHANGES
        if condition.rounds:
            which, levels = self._levels(brackets, outcomes)
            brackets, outcomes = brackets.select(which), outcomes[:, which]
            margins, steps = margins[:, which], levels
        else:
            steps, levels = np.ones(len(brackets.rows)), np.zeros(len(brackets.rows))
        rises = outcomes[1] > outcomes[0]
        times = np.empty((3, len(rises)))
        for part in parts(len(rises), 4 * len(_BLUR_STEPS)):
            crossing = _Crossings(brackets.select(part), steps[part], levels[part], rises[part])
            times[:, part] = self._locate(condition, crossing, margins[:, part] - levels[part])
        owners = brackets.rows if by_row else brackets.rows - 1
        return Changes(times[0], times[1], times[2], owners, brackets.slots)

    def _spacing(self, times: Floats) -> Floats:
        return np.maximum(np.spacing(abs(times)), self._finest)

    def _brackets(
        self, condition: Condition, slots: Indices, rows: int, region: Region | None
    ) -> tuple[Pieces, Floats, Floats]:
        """Monotone pieces whose ends differ, with the outcomes and the margins at those ends."""
        signals = condition.signals
        inner = [(x, self.found[x]) for x in signals.values if x in self.found]
        inner = [(x, changes) for x, changes in inner if x is not condition.value]
        has_own_cuts = signals.width > 1 and any(x in signals.narrow for x, _ in inner)
        by_slot = has_own_cuts or region or not condition.is_affine
        knots = self.numbers.t0 + self.numbers.knots if condition.reads_inputs else np.zeros((1, 0))
        fixed = (region.cuts[None] if region else knots)[:, 1:-1]
        times, lanes = self._cuts(signals, fixed, inner, rows, slots if by_slot else None)
        if not by_slot:  # all slots have the same pieces, and are cheaper together
            at_cuts = signals.at(self.numbers, times, lanes, None)[..., slots]
            differ = abs(at_cuts[0, 1:] - at_cuts[0, :-1]) > 0
            first, slot = np.nonzero(differ & (lanes[1:] == lanes[:-1])[:, None])
            ends = np.array([first, first + 1])
            outcomes, margins = at_cuts[:, ends, slot]
            return Pieces(times[ends], lanes[first], slots[slot]), outcomes, margins
        first = np.flatnonzero(lanes[1:] == lanes[:-1])
        pieces = Pieces(
            times[np.array([first, first + 1])], *np.divmod(lanes[first], signals.width)
        )
        if region:
            pieces = pieces.select(region.holds(pieces))
        if not condition.is_affine:
            pieces = self._monotone(condition, pieces)
        at_ends = [signals.at(self.numbers, end, pieces.rows, pieces.slots) for end in pieces.ends]
        outcomes, margins = np.stack(at_ends, 1)
        differ = abs(outcomes[1] - outcomes[0]) > 0
        return pieces.select(differ), outcomes[:, differ], margins[:, differ]

    def _cuts(
        self,
        signals: Signals,
        fixed: Floats,
        inner: list[tuple[Value, Changes]],
        rows: int,
        slots: Indices | None,
    ) -> tuple[Floats, Indices]:
        """The ends of the smooth pieces, sorted by lane: a row, or with `slots` a row's slot.

        `fixed` are the cuts of all rows, or of each, that do not come from other conditions.
        """
        limits = np.array([self.numbers.t0, self.end])
        start, end = limits + self._spacing(limits) * [1, -1]
        fixed, given = np.empty((rows, fixed.shape[1] + 2)), fixed
        fixed[:, 0], fixed[:, 1:-1], fixed[:, -1] = start, given, end
        width, every_slot = (1, np.zeros(1, np.int64)) if slots is None else (signals.width, slots)
        every_row = np.arange(rows)[:, None] * width
        every_lane = (every_row + every_slot).ravel()
        times, lanes = (
            [fixed.repeat(len(every_slot), 0).ravel()],
            [every_lane.repeat(fixed.shape[1])],
        )
        for value, changes in inner:
            own_slots = width > 1 and value in signals.narrow
            if own_slots:
                changes = changes.select(np.isin(changes.slots, every_slot))
            if count := len(changes.times):
                row = every_row if changes.rows[0] < 0 else changes.rows[:, None, None] * width
                slot = changes.slots[:, None, None] if own_slots else every_slot
                shape = np.broadcast_shapes((count, 1, 1), row.shape, slot.shape)
                _check_count(math.prod(shape))
                lanes += [np.broadcast_to(row + slot, shape).ravel()] * 2
                times += [x.repeat(shape[1] * shape[2]) for x in (changes.before, changes.after)]
        time, lane = np.concatenate(times).clip(start, end), np.concatenate(lanes)
        if len(times) == 1:
            return time, lane
        order = np.lexsort((time, lane))
        return time[order], lane[order]

    def _monotone(self, condition: Condition, pieces: Pieces) -> Pieces:
        """Parts of the pieces that hold all changes, each with a monotone margin."""
        done, noise = [], []
        outer_spreads = None  # of the pieces that these were cut from
        while True:
            outcome, margin, slope = condition.with_slope.over(self.numbers, *pieces)
            low, high = pieces.ends
            is_open = outcome[0] != outcome[1]
            spreads = margin[1] - margin[0]
            is_monotone = ((slope[0] >= 0) | (slope[1] <= 0)) & np.isfinite(spreads)
            is_done = is_monotone | (high - low <= _SPLIT * self._spacing(high))
            cancelled, is_noise = self._cancelled(
                condition, pieces, is_open & ~is_done, spreads, outer_spreads
            )
            done.append(pieces.select(is_open & (is_done | (cancelled & ~is_noise))))
            noise.append(pieces.select(is_noise))
            goes_on = is_open & ~is_done & ~cancelled
            if not goes_on.any():
                return _joined([*done, _merged(_joined(noise))])
            _check_count(goes_on.sum() * _SPLIT + sum(len(x.rows) for x in done))
            (low, high), rows, slots = pieces.select(goes_on)
            cuts = np.linspace(low, high, _SPLIT + 1, axis=1)
            ends = np.array([cuts[:, :-1].ravel(), cuts[:, 1:].ravel()])
            pieces = Pieces(ends, rows.repeat(_SPLIT), slots.repeat(_SPLIT))
            outer_spreads = spreads[goes_on].repeat(_SPLIT)

    def _cancelled(
        self,
        condition: Condition,
        pieces: Pieces,
        is_open: Flags,
        spreads: Floats,
        outer: Floats | None,
    ) -> tuple[Flags, Flags]:
        """The pieces whose bounds owe their width to cancellation alone, and those of them on
        which the margin is zero but for rounding. A margin that is NaN counts as both."""
        cancelled, is_noise = np.zeros((2, len(is_open)), bool)
        shares = (pieces.ends[1] - pieces.ends[0]) / self.span
        if outer is None:
            return cancelled, is_noise
        # A pulse between the samples keeps its bounds wide while those of its neighbours shrink.
        suspects = is_open & (shares < _SAMPLED_WIDTH) & ~(spreads > outer / 2)
        suspects = suspects.reshape(-1, _SPLIT).all(1).repeat(_SPLIT)
        if suspects.any():
            ends, rows, slots = pieces.select(suspects)
            margins = condition.signals.at(self.numbers, ends.mean(0), rows, slots)[1]
            sizes = abs(margins - np.round(margins) if condition.rounds else margins)
            is_small = (sizes <= _CANCELLED * spreads[suspects]) | np.isnan(sizes)
            cancelled[suspects] = is_small.reshape(-1, _SPLIT).all(1).repeat(_SPLIT)
            is_noise[suspects] = ~(sizes > _NOISE * spreads[suspects] / shares[suspects])
        return cancelled, is_noise & cancelled

    def _levels(self, brackets: Pieces, outcomes: Floats) -> tuple[Indices, Floats]:
        """A bracket's index and a level, for each whole number that a rounding passes."""
        low, high = brackets.ends
        counts = abs(outcomes[1] - outcomes[0])
        # Within a few floats it is one jump, however many it passes.
        counts[high - low <= _SPLIT * self._spacing(high)] = 1
        _check_count(counts.sum())
        repeats = counts.astype(np.int64)
        which = np.arange(len(counts)).repeat(repeats)
        within = np.arange(len(which)) - (repeats.cumsum() - repeats)[which]
        return which, outcomes.max(0)[which] - within

    def _locate(self, condition: Condition, crossings: _Crossings, gaps: Floats) -> Floats:
        """The roots, and the times before and after. `gaps` is the margin less the level."""
        ends, rows, slots = crossings.brackets
        ends = ends.copy()
        active = np.arange(len(rows))
        while len(active):
            (low, high), (at_low, at_high) = ends[:, active, None], gaps[:, active, None]
            width, share = high - low, at_low / (at_low - at_high)
            guess = low + width * np.where(np.isfinite(share), share, 0.5)
            near = [guess + self._spacing(guess) * _FLOATS_OFF, guess + width * _SHARES_OFF]
            probes = np.concatenate([low, *near, low + width * _SHARES, high], 1).clip(low, high)
            probes.sort(1)
            count = probes.shape[1]
            outcomes, margins = condition.signals.at(
                self.numbers,
                probes.ravel(),
                rows[active].repeat(count),
                slots[active].repeat(count),
            ).reshape(2, -1, count)
            is_new = (outcomes >= crossings.steps[active, None]) == crossings.rises[active, None]
            first = ((is_new & (probes > low)) | (probes == high)).argmax(1).clip(1)
            chosen = np.arange(len(active)), np.array([first - 1, first])
            low, high = ends[:, active] = probes[chosen]
            gaps[:, active] = margins[chosen] - crossings.levels[active]
            active = active[high - low > np.minimum(self._spacing(low), self._spacing(high))]
        at_low, at_high = abs(gaps)
        is_late = np.where(at_low == at_high, crossings.rises, at_high < at_low)
        roots = np.where(is_late, ends[1], ends[0])
        return np.array([roots, *self._clear_of_rounding(condition, crossings, roots)])

    def _clear_of_rounding(
        self, condition: Condition, crossings: _Crossings, roots: Floats
    ) -> Floats:
        """The nearest times on either side at which neither rounding nor a tie can matter."""
        count = len(roots)
        roots, which = np.tile(roots, 2), np.tile(np.arange(count), 2)
        sides = np.array([-1.0, 1.0]).repeat(count)
        spacing = self._spacing(roots)
        times = roots + sides * spacing
        is_sure, is_untied = self._judge(condition, crossings, times, which, sides)
        rest = np.flatnonzero(~(is_sure & is_untied))
        if len(rest):
            spacing = spacing[rest, None]
            widest = np.maximum(_WIDEST_BLUR * self.span, _MOST_BLURRED_FLOATS * spacing)
            away = np.minimum(np.maximum(spacing, _EPS * self.span / 256) * _BLUR_STEPS, widest)
            tried = np.column_stack([times[rest], roots[rest, None] + sides[rest, None] * away])
            each = rest.repeat(tried.shape[1])
            verdicts = self._judge(condition, crossings, tried.ravel(), which[each], sides[each])
            is_sure, is_untied = (x.reshape(tried.shape) for x in verdicts)
            # The tie may be the side itself, as in relu(t) > 0.
            best = (is_sure * 1 + (is_sure & is_untied)).argmax(1)
            times[rest] = tried[np.arange(len(rest)), best]
        return times.reshape(2, count)

    def _judge(
        self,
        condition: Condition,
        crossings: _Crossings,
        times: Floats,
        which: Indices,
        sides: Floats,
    ) -> tuple[Flags, Flags]:
        """Whether the outcome is surely that of the side, and the margin surely off its level."""
        signals, (_, rows, slots) = condition.signals, crossings.brackets
        if condition.is_exact:
            found = signals.at(self.numbers, times, rows[which], slots[which])[:, None]
        else:
            found = signals.over(self.numbers, np.array([times, times]), rows[which], slots[which])
        (outcome, margin), levels = found, crossings.levels[which]
        is_upper = crossings.rises[which] == (sides > 0)
        is_sure = ((outcome >= crossings.steps[which]) == is_upper).all(0)
        return is_sure, (margin[0] > levels) | (margin[-1] < levels)


def _joined(pieces: list[Pieces]) -> Pieces:
    return Pieces(*(np.concatenate(x, -1) for x in zip(*pieces, strict=True)))


def _merged(pieces: Pieces) -> Pieces:
    """With each run of neighbours as one piece."""
    if not len(pieces.rows):
        return pieces
    (low, high), rows, slots = pieces.select(np.lexsort((pieces.ends[0], *pieces[1:])))
    breaks = (low[1:] != high[:-1]) | (rows[1:] != rows[:-1]) | (slots[1:] != slots[:-1])
    first, last = np.append(True, breaks), np.append(breaks, True)
    return Pieces(np.array([low[first], high[last]]), rows[first], slots[first])
