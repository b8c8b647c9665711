"""The steps of each solve in a sequence of ever finer ones, and what two of them must agree to."""

import math
from typing import NamedTuple

import numpy as np

from ..._switches import Traits
from ..plan import Control, Plan
from .weights import Adams, Floats, Rule, power_of

_SMOOTH = Rule(points=4, predictor_points=3, stages=2)
# Kinks cap the order, so more nodes help more than a second evaluation at each.
_KINKED = Rule(points=4, predictor_points=2, stages=1)
_LEAST_GRADING = 1.3  # the first steps have a lower order, and even ones could alias a period
_MOST_TRUSTED = 2.5  # ratio of steps, up to which an order of convergence is relied on
# The difference of two solves changes sign now and then. So with few outputs they are also compared
# at these shares of the span.
_PROBES, _MANY_OUTPUTS = (0.55, 0.72, 0.85, 0.94), 8
_END_GRADING = 8  # the power in x - x^p / p, whose slope falls to 0 over the last part of the span


class Level(NamedTuple):
    method: Adams
    counts: np.ndarray  # of the steps from each stop to the next

    def without_probes(self) -> "Level":
        return self._replace(method=self.method._replace(probe_bytes=b""))


class _Orders(NamedTuple):
    """Of convergence: that which predicts the steps needed, and the least that is relied on."""

    expected: float
    least: float

    def allowance(self, ratio: float) -> float:
        return min(ratio, _MOST_TRUSTED) ** self.least - 1


class Ladder:
    def __init__(self, plan: Plan, traits: Traits, alpha: float, most_steps: int) -> None:
        assert isinstance(plan.how, Control)
        self._plan, self._alpha, self._most_steps = plan, alpha, most_steps
        self._max_step, self._tuning = plan.how.max_step, plan.tuning.adams
        self._outputs = plan.problem.times[0, 1:] - plan.t0
        self._probes = plan.span * np.array(_PROBES if len(self._outputs) < _MANY_OUTPUTS else ())
        has_inputs = plan.samples is not None
        self.rule = _KINKED if traits.has_kinks or has_inputs else _SMOOTH
        # The error of a kink depends on where it falls in its step, so two may agree by chance.
        self._values = _Orders(4, 2) if self.rule is _SMOOTH else _Orders(2, 1)
        if traits.has_narrow_features or traits.has_fronts:
            self._values = self._values._replace(least=1)
        self._gradients = _Orders(1.5, 1) if traits.has_kinks else self._values
        self._grades_end = traits.has_kinks
        # An input has kinks at the outputs, and a narrow feature must be seen if one meets it.
        stops = self._outputs if has_inputs or traits.has_narrow_features else self._outputs[-1:]
        self._stops = np.unique(np.append(0, stops))
        self._grading = max(1 / power_of(alpha), _LEAST_GRADING)
        self._places = (self._stops / plan.span) ** (1 / self._grading)

    def first(self) -> Level | None:
        steps = self._tuning.first_evaluations / self.rule.stages
        steps = max(steps, 2 * self._grading * self._plan.span / self._max_step)
        level = self._level(np.ceil(steps * np.diff(self._places)))
        return level if level and 2 * level.method.steps <= self._most_steps else None

    def allowance(self, coarse: Level, fine: Level) -> float:
        """The difference of two solves, over the error of the finer: at least this (Richardson)."""
        return self._values.allowance(float((fine.counts / coarse.counts).min()))

    def gradient_allowance(self, coarse: Level, fine: Level) -> float:
        return self._gradients.allowance(float((fine.counts / coarse.counts).min()))

    def trend(self, coarse: Level, fine: Level, difference: float, finer: Level) -> float:
        """The error that `finer` should have, if two before it differ by so many tolerances."""
        return _trend(coarse, fine, finer, self._values.expected) * difference

    def gradient_trend(self, coarse: Level, fine: Level, difference: float, finer: Level) -> float:
        return _trend(coarse, fine, finer, self._gradients.least) * difference

    def after(self, coarse: Level, fine: Level, difference: float) -> Level | None:
        """The next level, for two that differ by so many tolerances. None if there is no hope."""
        if difference * self._plan.rtol > self._tuning.resolved:  # so nothing can be predicted
            return self.finer(fine, self._tuning.least_ratio if math.isfinite(difference) else 2)
        return self._predicted(coarse, fine, difference, self._values)

    def after_gradients(self, coarse: Level, fine: Level, difference: float) -> Level | None:
        if not math.isfinite(difference):
            return self.finer(fine, 2)
        return self._predicted(coarse, fine, difference, self._gradients)

    def _predicted(
        self, coarse: Level, fine: Level, difference: float, orders: "_Orders"
    ) -> Level | None:
        least, most = self._tuning.least_ratio, self._tuning.most_ratio
        error = difference / ((fine.method.steps / coarse.method.steps) ** orders.expected - 1)
        error /= self._tuning.target
        if error <= orders.allowance(_MOST_TRUSTED):  # `fine` will do as the next check
            return self.finer(fine, max(least, (1 + error) ** (1 / orders.least)))
        ratio = (error / orders.allowance(least)) ** (1 / orders.expected)
        if fine.method.steps * ratio > most * self._most_steps:
            return None
        return self.finer(fine, min(max(ratio, least), most))

    def finer(self, level: Level, ratio: float) -> Level | None:
        made = self._level(np.ceil(level.counts * ratio))
        return made if not made or level.method.probe_bytes else made.without_probes()

    def _level(self, counts: Floats) -> Level | None:
        if counts.sum() > self._most_steps:
            return None
        counts = counts.astype(np.int64)
        ends = np.append(0, counts.cumsum())
        shares = np.interp(np.arange(ends[-1] + 1), ends, np.arange(len(ends)))
        if self._grades_end:
            x = shares[ends[-2] :] - (len(counts) - 1)
            shares[ends[-2] :] += (_END_GRADING * x - x**_END_GRADING) / (_END_GRADING - 1) - x
        places = np.interp(shares, np.arange(len(ends)), self._places)
        nodes = self._plan.span * places**self._grading
        nodes[ends] = self._stops
        if not (np.diff(nodes) > 0).all():
            return None
        times = nodes.tobytes(), self._outputs.tobytes(), self._probes.tobytes()
        return Level(Adams(self.rule, self._alpha, self._plan.t0, *times), counts)


def _trend(coarse: Level, fine: Level, finer: Level, order: float) -> float:
    first, second, third = (x.method.steps**-order for x in (coarse, fine, finer))
    return third / (first - second)
