"""Raises where the result of an explicit method has grown away from the truth.

Growth raises the suspicion (growth.py), and solves with shorter steps give the verdict. Those see
t, u and f's random numbers as they are on the result's own grid, so that only the feedback through
y is refined: forcing, however rough, is not held against the scheme.

Under vmap no single slice can steer the code, so this works with masks, and branches on `_any`.
"""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from .._arguments import can_read, extremes, plain
from .._kernels.scheme import Steps
from .errors import SolverError
from .explicit import Solution
from .grid import memory_of
from .growth import FEWEST_STEPS_FOR_ONE_NUMBER, GROWTH, Growth, suspect_numbers, whole_is_suspect
from .problem import Problem

_REMEDY = "Use a stable method ('adaptive', without h; 'trapezoid'; 'l1'), or pass a smaller h"
_SUBSTEPS = (2, 4, 8, 16)  # of the second solves, as far as they are needed
_AGREEMENT = 0.2  # two solves agree within this share of the peak
_FAR = 10.0  # times the truth: a result this large is refused even if the scheme is stable
_DISTURBANCE = 1e-3  # of the result's error: small, yet well above float32's rounding
_DISTURBANCE_STEPS = 100  # at least
_EXPLOSION = 1e3  # growth in the second half of a solve that noise does not give


# Takes the problem, the steps and the inputs on them, and checks nothing but finiteness.
Integrate = Callable[[Problem, Steps, Tensor], Solution]
Size = Callable[[Tensor], Tensor]  # from magnitudes like y0 to those that are judged


def check_stability(
    problem: Problem,
    steps: Steps,
    inputs: Tensor | None,
    result: Solution,
    integrate: Integrate,
    compiled: bool,
    is_judged: bool,
) -> None:
    """A scheme that is not judged need only be finite. The result may hold just some states."""
    growth = result.growth
    if not can_read(result.states):
        return
    if is_judged:
        largest = Growth(*_largest_of_each_row(growth))
    # NaN stays in the history for good.
    if not (math.isfinite(largest.last_error) if is_judged else _is_finite(result.states[:, -1])):
        with _second_solves(problem, steps, inputs, integrate, compiled) as check:
            states = check.with_all_states(result).states
        raise not_finite(problem, steps, max(0, steps_before(~states.isfinite())))
    if not is_judged:
        return
    whole = largest.peak > largest.start and whole_is_suspect(largest, extremes(problem.alpha)[0])
    numbers = None
    if steps.count >= FEWEST_STEPS_FOR_ONE_NUMBER and problem.y0.numel() > 1:
        each = Growth(*growth.unbind())
        if _any(each.grows_late()):
            numbers = suspect_numbers(each, problem.alpha.detach())
            numbers = numbers if _any(numbers) else None
    if not whole and numbers is None:
        return
    with _second_solves(problem, steps, inputs, integrate, compiled) as check:
        check.judge(check.with_all_states(result), whole, numbers)


@contextlib.contextmanager
def _second_solves(
    problem: Problem, steps: Steps, inputs: Tensor | None, integrate: Integrate, compiled: bool
) -> Iterator["_Check"]:
    check = _Check(problem, steps, inputs, integrate, compiled)
    devices = [problem.y0.device] if problem.y0.is_cuda else []
    with torch.no_grad(), torch.random.fork_rng(devices, enabled=not compiled):
        yield check


def not_finite(problem: Problem, steps: Steps, last_finite: int) -> Exception:
    for name, value in (("y0", problem.y0), ("dy0", problem.dy0)):
        if value is not None and _any(~value.isfinite()):
            return ValueError(f"{name} must be finite")
    time = steps.time(last_finite)
    return SolverError(
        f"the solution is not finite after t = {time:.6g}. Either the step h = {steps.h:.3g} is "
        "too long for a stiff problem, or the true solution blows up, or f gives NaN there. "
        f"{_REMEDY}; if the time stays the same, the cause is in f.",
        time,
    )


def _any(mask: Tensor) -> bool:
    return bool(plain(mask).any())


def _is_finite(values: Tensor) -> bool:
    return all(map(math.isfinite, extremes(values)))


def _largest_of_each_row(growth: Tensor) -> list[float]:
    largest = growth.flatten(1).amax(1)
    if plain(largest).ndim == 1:
        return plain(largest).tolist()
    return [plain(value).max().item() for value in largest]  # over vmap's slices too


def steps_before(is_bad: Tensor) -> int:
    """The last step before the first at which a mask like the states is set."""
    good = is_bad.flatten(2).any(2).any(0).cumsum(0) == 0
    return int(plain(good.sum()).min()) - 1


class _Check:
    """The second solves of one result, and the verdict."""

    def __init__(
        self,
        problem: Problem,
        steps: Steps,
        inputs: Tensor | None,
        integrate: Integrate,
        compiled: bool,
    ) -> None:
        self._problem, self._steps, self._integrate = problem, steps, integrate
        self._compiled, self._grad_enabled = compiled, torch.is_grad_enabled()
        self._refined: dict[int, Solution] = {}
        self._draws = False
        y0 = problem.y0
        times = steps.t0 + steps.h * torch.arange(steps.count + 1, dtype=torch.float64)
        # What f gets beside y at each point of the grid: t, and then u.
        self._forcing = times.to(y0.device, y0.dtype)[None, :, None]
        if inputs is not None:
            self._forcing = torch.cat([self._forcing.expand(len(inputs), -1, -1), inputs], 2)

    def with_all_states(self, result: Solution) -> Solution:
        if result.states.shape[1] > self._steps.count:
            return Solution(result.states.detach(), result.growth)
        return self._solve(self._problem._replace(f=self._unseeded), self._steps, self._forcing)

    def judge(self, result: Solution, whole: bool, numbers: Tensor | None) -> None:
        everything = torch.ones_like(self._problem.y0, dtype=torch.bool)
        if not self._compiled and not self._is_repeatable(result.states[:, -1]):
            # Noise from a source of f's own shrinks with the step, as an instability would. All
            # that can be told from it is an explosion.
            growth = Growth(*map(Tensor.amax, result.growth))
            if _any((growth.peak > _EXPLOSION * growth.early_peak) & (growth.early_peak > 0)):
                self._refuse_unless_growth_is_true(result, everything)
            return
        if self._draws:  # the result's own random numbers are not known
            result = self._solve_with(1)
        if whole:
            self._compare(result, Tensor.amax, everything)
        if numbers is not None:
            self._compare(result, lambda sizes: sizes, numbers)

    def _compare(self, result: Solution, size: Size, pending: Tensor) -> None:
        """Halves the step until the `pending` numbers, measured by `size`, are decided."""
        alpha = -size(-self._problem.alpha.to(result.growth).expand_as(pending))
        peak, coarser = size(Growth(*result.growth).peak), result
        room = memory_of(pending.device) / 4 / result.states.nbytes
        ladder = [count for count in _SUBSTEPS if count <= max(room, _SUBSTEPS[0])]
        for substeps in ladder:
            finer = self._solve_with(substeps)
            growth = Growth(*map(size, finer.growth))
            if size is Tensor.amax and _any(peak > _FAR * growth.peak):
                raise self._unstable(result, finer.states, pending)
            distance = size((finer.states - coarser.states).abs().amax(1))
            # Orbits drift apart in phase, so it is enough that the peak has stopped falling.
            fall = (growth.peak / size(Growth(*coarser.growth).peak)).nan_to_num(1).clamp(max=1)
            holds = fall >= 1 - _AGREEMENT
            is_sound = GROWTH * growth.least_true_peak(alpha) >= torch.minimum(peak, growth.peak)
            is_last = substeps == ladder[-1]
            settled = is_sound & (holds | is_last)
            settled = settled | (distance <= _AGREEMENT * growth.peak)
            settled = pending & settled & ~growth.chatters() & growth.last_error.isfinite()
            # Richardson's extrapolation: the error in a rate of growth halves with the step.
            true_peak = torch.maximum(fall * growth.peak, growth.start)
            late, true_late = (size(self._late_peak(x)) for x in (result, finer))
            fails_to_decay = (late > growth.peak) & (late > _FAR * true_late)
            far = (pending if is_last else settled) & ((peak > GROWTH * true_peak) | fails_to_decay)
            # A stable scheme can overshoot, so short of _FAR it must also amplify its own error.
            if _any(far) and self._amplifies_error(result.states[:, -1], finer.states[:, -1], far):
                raise self._unstable(result, finer.states, far)
            pending, coarser = pending & ~settled, finer
            if not _any(pending):
                return
        self._refuse_unless_growth_is_true(result, pending)

    def _late_peak(self, solution: Solution) -> Tensor:
        return solution.states[:, self._steps.count // 2 + 1 :].abs().amax(1)

    def _refuse_unless_growth_is_true(self, result: Solution, numbers: Tensor) -> None:
        """For growth that no step in reach resolves: it is true if f points along it.

        D^a y = k y grows where |arg k| < a pi / 2 (Matignon). Half that angle leaves a margin.
        """
        y0, last = self._problem.y0, result.states[:, -1]
        forcing = self._forcing[:, -1].expand(len(y0), -1)
        push, change = self._f(last, forcing, 0) - self._f(y0, forcing, 0), last - y0
        push, change = (torch.where(numbers, x, 0).flatten() for x in (push, change))
        push, change = (x / x.abs().amax() for x in (push, change))  # their squares may overflow
        cosine = push @ change / (push.norm() * change.norm())
        limit = math.cos(extremes(self._problem.alpha)[0] * math.pi / 4)
        if _any(numbers.any() & ~(cosine > limit)):
            raise self._unstable(result, y0[:, None], numbers)

    def _amplifies_error(self, result: Tensor, truth: Tensor, numbers: Tensor) -> bool:
        """Whether the scheme makes a little of its error grow, about the last state and time."""
        y = truth.nan_to_num(0, 0, 0)
        disturbance = torch.where(numbers, _DISTURBANCE * (result - y), 0)
        count = max(2 * self._steps.count, _DISTURBANCE_STEPS)
        steps = Steps(self._steps.t0, self._steps.h, count, self._steps.stages)
        forcing = self._forcing[:, -1:]
        centre = self._f(y, forcing[:, 0].expand(len(y), -1), 0)

        def f(_: Tensor, v: Tensor, forcing: Tensor) -> Tensor:
            # The compiled loop must work out both terms, since under autocast it rounds otherwise.
            at_y = self._f(y + 0 * v, forcing, 0) if self._compiled else centre
            return self._f(y + v, forcing, 0) - at_y

        slope = None if self._problem.dy0 is None else torch.zeros_like(y)
        problem = self._problem._replace(f=f, y0=disturbance.contiguous(), dy0=slope)
        solution = self._solve(problem, steps, forcing.expand(-1, count + 1, -1))
        growth = Growth(*map(Tensor.amax, solution.growth))
        # The second way is for an f that saturates, and so has stopped the growth early.
        limit = torch.minimum(2 * growth.early_peak, growth.start / (_FAR * _DISTURBANCE))
        return _any(~(growth.peak <= limit) | ~growth.last_error.isfinite())

    def _solve_with(self, substeps: int) -> Solution:
        """The solution with shorter steps, and its states at the points of the result's grid."""
        if substeps not in self._refined:
            coarse = self._steps
            steps = Steps(coarse.t0, coarse.h / substeps, coarse.count * substeps, coarse.stages)
            # The rectangle rule holds a value until the next point; the trapezoid rule gives it
            # half a step on either side.
            shift = substeps // 2 if steps.stages == 2 else 0
            points = torch.arange(shift, shift + steps.count + 1) // substeps
            calls = itertools.count()

            def seeded(_: Tensor, y: Tensor, forcing: Tensor) -> Tensor:
                return self._f(y, forcing, (-(-next(calls) // steps.stages) + shift) // substeps)

            problem = self._problem._replace(f=seeded if self._draws else self._unseeded)
            states, growth = self._solve(problem, steps, self._forcing[:, points])
            self._refined[substeps] = Solution(states[:, ::substeps].contiguous(), growth)
        return self._refined[substeps]

    def _solve(self, problem: Problem, steps: Steps, forcing: Tensor) -> Solution:
        try:
            return self._integrate(problem, steps, forcing.contiguous())
        except SolverError:  # it stopped early, at a state that is not finite
            lost = torch.full_like(problem.y0, math.nan)
            states = lost[:, None].expand(-1, steps.count + 1, *lost.shape[1:])
            return Solution(states, lost.expand(len(Growth._fields), *lost.shape))

    def _unseeded(self, _: Tensor, y: Tensor, forcing: Tensor) -> Tensor:
        return self._f(y, forcing, 0)

    def _f(self, y: Tensor, forcing: Tensor, seed: int) -> Tensor:
        problem = self._problem
        arguments = [forcing[:, :1].reshape(-1, *[1] * (y.ndim - 1)).clone(), y.clone()]
        if problem.samples is not None:
            arguments.append(forcing[:, 1:].clone())
        if self._draws:  # `seed` is the point of the result's grid
            torch.default_generator.manual_seed(seed)
            if y.is_cuda:
                torch.cuda.default_generators[y.device.index].manual_seed(seed)
        if self._compiled:
            return problem.checked(problem.f(*arguments))
        with torch.set_grad_enabled(self._grad_enabled):  # f may differentiate something itself
            return problem.checked(problem.f(*arguments)).detach()

    def _is_repeatable(self, y: Tensor) -> bool:
        """Whether f gives the same twice, once torch's generators are seeded if it uses them."""
        forcing = self._forcing[:, -1].expand(len(y), -1)

        def differs() -> bool:
            first, second = (self._f(y, forcing, 0) for _ in range(2))
            return _any((first - second).abs() > _DISTURBANCE * first.abs().amax())

        if not differs():
            return True
        self._draws = True
        return not differs()

    def _unstable(self, result: Solution, truth: Tensor, numbers: Tensor) -> SolverError:
        steps, numbers = self._steps, numbers[:, None]
        error, scale = ((x.abs() * numbers).nan_to_num(0) for x in (result.states - truth, truth))
        time = steps.time(min(steps_before(error > scale.amax()) + 1, steps.count))
        return SolverError(
            f"the explicit method is unstable by t = {time:.6g}: with the step h = {steps.h:.3g} "
            f"its result grows away from the solution. {_REMEDY}.",
            time,
        )
