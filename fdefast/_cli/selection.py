"""Picks the columns and rows that the options ask for, and says what it did."""

import argparse
import re
from dataclasses import dataclass

import numpy as np
import pandas as pd

from . import cells
from .table import Table

_TIME_NAME = re.compile(r"(t|.*(time|date|zeit|temps|tiempo).*)([\s_(\[].*)?", re.IGNORECASE)


@dataclass(frozen=True)
class Selection:
    t: np.ndarray
    y: np.ndarray  # (rows, values)
    inputs: np.ndarray | None
    x: np.ndarray | None
    report: str


def select(table: Table, options: argparse.Namespace) -> Selection:
    time, values, inputs, space = _columns(table, options)
    is_dated = cells.holds_moments(table.text[time])
    t = (
        cells.as_seconds(table.text[time], options.dates)
        if is_dated
        else _numbers(table, time, options)
    )
    used = {column: _numbers(table, column, options) for column in (*values, *inputs, *space)}
    frame = pd.DataFrame({time: t, **used}, index=table.text.index)

    dropped: list[str] = []

    def keep(wanted: np.ndarray | pd.Series, reason: str, names_row: bool = False) -> pd.DataFrame:
        if lost := frame.index[~np.asarray(wanted)].tolist():
            dropped.append(f"{len(lost)} {reason}" + f" (from row {lost[0]})" * names_row)
        if len(lost) == len(frame):
            raise ValueError(f"no row is left: dropped {', '.join(dropped)}")
        return frame[np.asarray(wanted)]

    for condition in options.where:
        frame = keep(_holds(table, condition, options).loc[frame.index], f"without {condition}")
    has_numbers = frame[[time, *inputs, *space]].notna().all(axis=1) & frame[values].notna().any(
        axis=1
    )
    frame = keep(has_numbers, "with a number missing", names_row=True)
    bounds = [
        default if bound is None else bound
        for bound, default in ((options.earliest, -np.inf), (options.latest, np.inf))
    ]
    frame = keep(frame[time].between(*bounds), "outside the window of time")
    _refuse_mixed_series(table, frame, time, space)
    merged = frame.groupby([time, *space]).mean().reset_index()
    if len(merged) < len(frame):
        dropped.append(f"{len(frame) - len(merged)} by averaging repeated times")

    roles = [f"t = column {table.label(time)}" + ", in seconds from its earliest" * is_dated]
    for letter, columns in (("x", space), ("u", values), ("v", inputs)):
        for index, column in enumerate(columns):
            roles.append(
                f"{letter}{index if len(columns) > 1 else ''} = column {table.label(column)}"
            )
    rows = f"{len(merged)} rows used, {len(table.text) - len(merged)} dropped"
    return Selection(
        merged[time].to_numpy(),
        merged[values].to_numpy(),
        merged[inputs].to_numpy() if inputs else None,
        merged[space[0]].to_numpy() if space else None,
        "; ".join(roles) + "\n" + rows + (": " + ", ".join(dropped) if dropped else ""),
    )


def _columns(
    table: Table, options: argparse.Namespace
) -> tuple[int, list[int], list[int], list[int]]:
    """The time, the values, the inputs, and the position if there is one."""
    values = [table.find(name, "--value") for name in options.value]
    inputs = [table.find(name, "--input") for name in options.input]
    space = [table.find(options.space, "--space")] if getattr(options, "space", None) else []
    time = [table.find(options.time, "--time")] if options.time else []
    taken = [*time, *values, *inputs, *space]
    if repeated := [column for column in taken if taken.count(column) > 1]:
        raise ValueError(f"column {table.label(repeated[0])} is given for two purposes")
    taken += [table.find(condition.partition("=")[0], "--where") for condition in options.where]
    free = [column for column in table.numeric if column not in taken]
    needed = (not time) + (not values)
    if len(free) > needed and _numbers_the_rows(table, free[0]):
        free = free[1:]

    def choose(option: str) -> ValueError:
        return ValueError(f"pass {option} to choose among the columns {table.listing()}")

    if not time:
        time = [c for c in free if cells.holds_moments(table.text[c])] or [
            c for c in free if _TIME_NAME.fullmatch(table.names[c])
        ]
        if len(time) != 1 and len(free) == needed:
            time = sorted(free, key=lambda column: not _is_sorted(table, column, options))[:1]
        if len(time) != 1:
            raise choose("--time" if values else "--time and --value")
        free.remove(time[0])
    if not values and len(free) != 1:
        raise choose("--value")
    return time[0], values or free, inputs, space


def _numbers_the_rows(table: Table, column: int) -> bool:
    if column != 1 or table.names[column].casefold() not in ("", "index", "row", "no", "no.", "#"):
        return False
    numbers = cells.as_numbers(table.text[column], ".")
    return (
        numbers[0] in (0, 1) and bool((np.diff(numbers) == 1).all()) and any(table.names.values())
    )


def _is_sorted(table: Table, column: int, options: argparse.Namespace) -> bool:
    steps = pd.Series(table.numbers(column, options.decimal)).dropna().diff().dropna()
    return bool((steps >= 0).all() or (steps <= 0).all())


def _numbers(table: Table, column: int, options: argparse.Namespace) -> np.ndarray:
    text, numbers = table.text[column], table.numbers(column, options.decimal)
    numbers[np.isinf(numbers)] = np.nan
    unread = text[np.isnan(numbers)]
    unread = unread[~cells.is_missing(unread)]
    if len(unread) > max(5, len(text) // 5) or np.isnan(numbers).all():
        example = f", such as {unread.iloc[0]!r} in row {unread.index[0]}" if len(unread) else ""
        raise ValueError(f"column {table.label(column)} has cells that are no numbers{example}")
    return numbers


def _holds(table: Table, condition: str, options: argparse.Namespace) -> pd.Series:
    name, equals, wanted = (part.strip() for part in condition.partition("="))
    if not equals:
        raise ValueError(f"--where takes COLUMN=VALUE, not {condition!r}")
    column = table.find(name, "--where")
    text = table.text[column]
    holds = text.str.casefold() == wanted.casefold()
    if column in table.numeric:
        number = cells.as_numbers(pd.Series([wanted.replace(",", ".")]), ".")
        holds |= np.isclose(table.numbers(column, options.decimal), number, rtol=1e-12, atol=0)
    if not holds.any():
        raise ValueError(f"no row has {condition}; that column holds {_examples(table, column)}")
    return holds


def _examples(table: Table, column: int) -> str:
    distinct = [
        re.sub(r"^(-?\d\.\d{17}e.*)", lambda m: f"{float(m[1]):g}", cell)
        for cell in table.text[column].unique()[:13]
    ]
    return ", ".join(distinct[:12]) + ", ..." * (len(distinct) > 12)


def _refuse_mixed_series(table: Table, frame: pd.DataFrame, time: int, space: list[int]) -> None:
    """Sorting or averaging would blend several experiments into one."""
    t = frame[time].to_numpy()
    steps = np.diff(t) * (1 if np.median(np.diff(t)) >= 0 else -1) if len(t) > 1 else np.zeros(0)
    restarts = np.flatnonzero(steps < -np.ptp(t) / 2) + 1
    is_shuffled = (steps < 0).sum() > len(t) / 5
    ends = np.diff([0, *restarts, len(t)])
    stacked = not space and not is_shuffled and len(restarts) > 0 and ends.min() >= 3
    repeats = frame.duplicated([time, *space]).mean() > 0.3
    if not stacked and not repeats:
        return
    rest = table.text.loc[frame.index].drop(columns=frame.columns)
    groups = [c for c in rest if 1 < rest[c].nunique() <= len(t) / 3]
    if groups:
        column = min(groups, key=lambda c: rest[c].nunique())
        raise ValueError(
            f"the rows hold several series: pick one with --where {column}=VALUE, "
            f"where column {table.label(column)} holds {_examples(table, column)}"
        )
    if stacked:
        raise ValueError(
            f"the time starts again in row {frame.index[restarts[0]]}, so the rows hold several "
            "series: keep one in the file, or pick one with --where"
        )
