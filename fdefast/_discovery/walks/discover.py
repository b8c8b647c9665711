"""The entry point for walks: checks the tracks, chooses the analysis and gives the verdict."""

import math
from typing import Any

import numpy as np

from ..._arguments import positive_number
from ..._learning.arguments import Array, float_array, whole_number
from ..._learning.threads import one_thread
from ..._solver.errors import SolverError
from ..equation import PLAUSIBLE, Equation, Model, span_intervals
from ..options import Options, read_method
from ..result import Discovery
from ..terms import Library
from .densities import density_equation
from .fitting import BOUNDS, Displacements, Fit, fit_laws, width
from .law import BACKWARD, FORWARD, TERMS, Law
from .setting import WalkSetting

_LEAST_STEPS, _LEAST_TRACKS = 50, 100
_LAGS = (1, 2, 4, 8, 16, 32)
_DENSITY_PENALTY = 1e-2  # counted densities are noisier than a measured field
_FALSE_ALARMS = 1e-5  # of each test
_RESTING = 0.05  # the share of steps of exactly 0 from which a particle is taken to wait


@one_thread("scipy.linalg")
def discover_walk(
    path: Any,
    dt: float = 1.0,
    *,
    method: str | None = None,
    seed: int = 0,
    progress: bool | None = None,
) -> Discovery:
    """Finds the equation of a particle's density from its track, or from many tracks.

    The terms are drift `u_x`, diffusion `u_xx`, and stable jumps forward and backward, `D_x^beta u`
    and `D_-x^beta u`. The order in time is 1, unless the particles rest between their jumps and
    there are 100 tracks or more, all of which begin at their first position.

    Args:
        path: Positions on a line: `(times,)`, `(tracks, times)` or a list of tracks of any
            lengths. NaN marks a missing position.
        dt: The time between two positions.
        method: "surrogate" is the discovery paper's, on counted densities; `seed` is its network's.
        progress: Whether to show progress. None shows it after five seconds.

    Returns:
        The result. Its `simulate(t, tracks=, seed=)` samples new paths, and `simulate(t, x=)`
        gives their density.
    """
    dt, method, seed = positive_number("dt", dt), read_method(method), whole_number("seed", seed)
    setting, library = WalkSetting(_read_tracks(path), dt), Library(TERMS)
    tracks = np.atleast_2d(setting.path)
    steps = _moves(tracks, 1)
    if len(steps) < _LEAST_STEPS:
        raise ValueError(f"path needs at least {_LEAST_STEPS} steps, but has {len(steps)}")
    if np.ptp(steps) <= 1e-12 * np.nanmax(np.abs(tracks)):
        return Discovery([], False, setting, library, "every step is the same")
    if method == "surrogate":
        return _by_surrogate(setting, seed, progress)
    rests, ways = np.mean(steps == 0) > _RESTING, _ways(tracks)
    is_ensemble = rests and len(ways) > 1
    lag, used = (max(ways), ways) if is_ensemble else (1, {1: steps})
    length = width(used[lag])
    groups = [Displacements(values / length, each / lag) for each, values in used.items()]
    fits = fit_laws(groups, is_ensemble)
    models = [
        Model((_equation(fit, length, lag * dt),), np.zeros(1), score=fit.score - fits[0].score)
        for fit in fits
        if fit.score <= fits[0].score + PLAUSIBLE
    ]
    span_intervals(models)
    if is_ensemble:
        is_fit = min(group.chance(fits[0].law) for group in groups) > _FALSE_ALARMS
        verdict = "" if is_fit else "the particles rest, and no equation on offer fits their spread"
    else:
        verdict = _verdict(tracks / length, fits[0].law, bool(rests))
    return Discovery(models, not verdict, setting, library, verdict, _notes(models[0].equations[0]))


def _by_surrogate(setting: WalkSetting, seed: int, progress: bool | None) -> Discovery:
    tracks, library = np.atleast_2d(setting.path), Library.pde()
    options = Options(library, (0.5, 1.0), (1.05, 2.0), None, seed, progress, _DENSITY_PENALTY)
    equation, steps = density_equation(tracks, setting.dt, options), _moves(tracks, 1)
    if not equation.terms:
        return Discovery([], False, setting, library, "no term is worth its penalty")
    try:
        law = Law.of(equation).in_units(1 / width(steps), 1 / setting.dt)
    except SolverError as error:
        return Discovery([Model((equation,))], False, setting, library, str(error))
    misses = _verdict(tracks / width(steps), law, bool(np.mean(steps == 0) > _RESTING))
    verdict = "the steps depart from this equation's law by more than chance" if misses else ""
    return Discovery([Model((equation,))], not verdict, setting, library, verdict)


def _read_tracks(path: Any) -> Array:
    if isinstance(path, list | tuple) and len(path) and all(np.ndim(each) == 1 for each in path):
        tracks = np.full((len(path), max(map(len, path))), np.nan)
        for row, each in zip(tracks, path, strict=True):
            row[: len(each)] = float_array("path", each)
    else:
        tracks = float_array("path", path)
    if tracks.shape[-1:] == (1,) and tracks.ndim > 1:
        tracks = tracks[..., 0]
    if tracks.ndim not in (1, 2) or (tracks.ndim == 2 and tracks.shape[1] <= 3):
        raise ValueError(
            f"path must be (times,) or (tracks, times) with 4 times or more, not {tracks.shape}: "
            "of a walk in a plane or in space, give one coordinate"
        )
    if np.isinf(tracks).any():
        raise ValueError("path holds an infinity: mark missing positions with NaN")
    return tracks


def _moves(tracks: Array, lag: int) -> Array:
    """Displacements over `lag` steps that do not overlap."""
    moves = np.diff(tracks[:, ::lag]).ravel()
    return moves[~np.isnan(moves)]


def _ways(tracks: Array) -> dict[int, Array]:
    """Displacements from the start, at up to three times that most tracks reach."""
    ways = tracks - tracks[:, :1]
    counts = np.isfinite(ways).sum(0)
    known = np.flatnonzero(counts >= max(_LEAST_TRACKS, counts[0] / 2))[1:]
    lags = {known[(len(known) - 1) // part] for part in (9, 3, 1)} if len(known) else set()
    return {int(lag): ways[np.isfinite(ways[:, lag]), lag] for lag in sorted(lags)}


def _verdict(tracks: Array, law: Law, rests: bool) -> str:
    """Why the steps are not independent draws from the law, if they are not."""
    if rests:
        return (
            "the particle often stays where it is, and waiting times can be identified only from "
            f"{_LEAST_TRACKS} tracks or more"
        )
    steps = np.diff(tracks)
    if _is_correlated(steps) or _is_correlated(np.abs(steps - np.nanmedian(steps))):
        return "successive steps depend on each other, which none of these equations allows"
    for lag in _LAGS:
        moves = _moves(tracks, lag)
        if len(moves) >= _LEAST_STEPS and Displacements(moves, lag).chance(law) < _FALSE_ALARMS:
            if lag > 1:
                return f"the law of single steps does not predict the sums of {lag}"
            return "the steps follow no stable law, though longer ones may, as in path[..., ::10]"
    return ""


def _is_correlated(steps: Array) -> bool:
    """By ranks, since steps need have no variance."""
    from scipy.special import chdtrc

    seen, ranks = ~np.isnan(steps), np.zeros(steps.shape)
    _, which, counts = np.unique(steps[seen], return_inverse=True, return_counts=True)
    ranks[seen] = (np.cumsum(counts) - counts / 2)[which] - seen.sum() / 2
    products = ranks[:, 1:] * ranks[:, :-1]
    return bool(chdtrc(1, products.sum() ** 2 / (np.sum(products**2) or 1)) < _FALSE_ALARMS)


def _equation(fit: Fit, length: float, time: float) -> Equation:
    def values(law: Law) -> Array:
        return np.array([law.alpha, law.beta, *law.in_units(length, time).terms().values()])

    law, free, best = fit.law, fit.form.free, values(fit.law)
    moved = [values(law._replace(**{name: getattr(law, name) - 1e-7})) for name in free]
    slopes = (best - np.array(moved)) / 1e-7
    covariance = fit.solution.unit_covariance.clip(max=1e100)
    errors = 1.96 * np.sqrt(np.abs(np.sum(slopes * (covariance @ slopes), 0)))
    ends = zip((best - errors).tolist(), (best + errors).tolist(), strict=True)
    intervals = dict(zip(("alpha", "beta", *TERMS), ends, strict=True))
    for order in ("alpha", "beta"):
        (low, high), (lowest, highest) = intervals[order], BOUNDS[order]
        intervals[order] = max(low, lowest), min(high, highest)
    if abs(law.beta - 1) < 2 * errors[1]:
        intervals[FORWARD] = intervals[BACKWARD] = -math.inf, math.inf
    terms = {name: value for name, value in zip(TERMS, best[2:].tolist(), strict=True) if value}
    beta = law.beta if "beta" in free else None
    kept = ["alpha", *(["beta"] if beta else []), *terms]
    return Equation("u", law.alpha, terms, beta, {name: intervals[name] for name in kept})


def _notes(equation: Equation) -> list[str]:
    if np.isfinite(list(equation.intervals.values())).all():
        return []
    return [
        "beta is near 1, where the jumps' coefficients diverge; the scale of the jumps does not, "
        f"and is {Law.of(equation).spread ** (1 / (equation.beta or 2)):.4g} in a unit of time"
    ]
