"""What the text of a column means: numbers in either notation, dates or times of day."""

import re
import warnings
from collections.abc import Callable

import numpy as np
import pandas as pd

Test = Callable[[pd.Series], np.ndarray]

_GAP = r"[ '\u2019]"  # between groups of three digits
_SIZE = rf"(?:\d+(?:(?:[.,]|{_GAP})\d{{3}})*(?:[.,]\d*)?|[.,]\d+)(?:[ed][-+\u2212]?\d+)? ?%?"
_NUMBER = (
    rf"[-+\u2212]?{_SIZE}|\({_SIZE}\)|{_SIZE}-"  # accounts write negatives in the last two ways
)
_CLOCK = r"\d+:\d\d(?::\d\d(?:[.,]\d+)?)?"
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DAY = rf"\d{{1,4}}[-/.]\d\d?[-/.]\d{{1,4}}|\d\d?[- ]{_MONTH}[- ]\d{{2,4}}|{_MONTH} \d\d?,? \d{{4}}"
_TIME = rf"{_CLOCK}(?: ?[ap]m)?"
_MOMENT = rf"(?:{_DAY})(?:(?:t|,? +){_TIME}(?: ?(?:z|utc|[-+]\d\d:?(?:\d\d)?))?)?|{_TIME}"
_TO_ZEROS = bytes.maketrans(b"123456789", b"0" * 9)
_MISSING = r"|[-\u2013\u2014?.]+|-?nan|#?n/?a|null|none|nat|missing|#[a-z/0]+[!?]"


def _matches(cells: pd.Series, pattern: str) -> np.ndarray:
    """The pattern must treat all digits alike: it is tried once for each shape of cell."""
    shapes = [cell.encode().translate(_TO_ZEROS) for cell in cells.tolist()]
    matches = re.compile(pattern, re.IGNORECASE).fullmatch
    fitting = {shape for shape in set(shapes) if matches(shape.decode())}
    return np.fromiter(map(fitting.__contains__, shapes), bool, len(shapes))


def is_value(cells: pd.Series) -> np.ndarray:
    return _matches(cells, f"{_NUMBER}|{_MOMENT}")


def is_missing(cells: pd.Series) -> np.ndarray:
    return _matches(cells, _MISSING)


def holds_moments(cells: pd.Series) -> bool:
    sample = cells.iloc[:: len(cells) // 200 + 1]
    return bool(_matches(sample, _MOMENT).sum() > _matches(sample, _NUMBER).sum())


def are_day_and_time(days: pd.Series, times: pd.Series) -> bool:
    return bool((_matches(days.iloc[:200], _DAY) & _matches(times.iloc[:200], _TIME)).mean() > 0.5)


def decimal_marks(cells: pd.Series) -> set[str]:
    """The marks that some cell shows to be decimal. 1,234 and 1.234 show nothing."""
    numbers, marks = cells[_matches(cells, _NUMBER)], set()
    for mark in ".,":
        last = numbers[_matches(numbers, rf".*[{mark}][^.,]*")]
        grouped = rf"[-+\u2212(]?[1-9]\d{{0,2}}(?:[{mark}]\d{{3}})+\D*"
        if not all(re.fullmatch(grouped, cell) for cell in last):
            marks.add(mark)
    return marks


def as_numbers(cells: pd.Series, mark: str) -> np.ndarray:
    """With this decimal mark; NaN where a cell is no number."""
    is_plain = _matches(cells, rf"[-+]?\d+(?:[{mark}]\d*)?(?:e[-+]?\d+)?")
    numbers = np.empty(len(cells))
    numbers[is_plain] = [float(cell.replace(mark, ".")) for cell in cells[is_plain].tolist()]
    numbers[~is_plain] = _dressed_numbers(cells[~is_plain], mark)
    return numbers


def _dressed_numbers(cells: pd.Series, mark: str) -> np.ndarray:
    other = "," if mark == "." else r"\."
    text = cells.where(_matches(cells, _NUMBER), "nan").str.lower()
    text = text.str.replace(r"^\((.*)\)$|^(.*)-$", r"-\1\2", regex=True)
    text = text.str.replace(rf"(?:{other}|{_GAP})(?=\d{{3}}(?!\d))|[ %]", "", regex=True)
    text = text.str.translate(str.maketrans({mark: ".", "\u2212": "-", "d": "e"}))
    # Python's float rounds correctly, which pandas' own parser does not promise.
    is_number = pd.to_numeric(text, errors="coerce").notna()
    return text.where(is_number, "nan").to_numpy(object).astype(float)


def as_seconds(cells: pd.Series, dates: str | None) -> np.ndarray:
    """Dates or times of day, in seconds since the earliest; NaN where a cell is neither."""
    text = cells.where(_matches(cells, _MOMENT)).str.replace(r"(?<=:\d\d),(?=\d)", ".", regex=True)
    known = text.dropna()
    if _matches(known, _CLOCK).all():
        clock = text.where(text.str.count(":") == 2, text + ":00")
        seconds = pd.to_timedelta(clock, errors="coerce").dt.total_seconds().to_numpy(copy=True)
    else:
        seconds = _date_seconds(text, known.iloc[0], dates)
    read = ~np.isnan(seconds)
    if _matches(known, _TIME).all() and np.ptp(seconds[read]) < 86400:  # it may pass midnight
        seconds[read] = np.unwrap(seconds[read], period=86400)
    return seconds - np.nanmin(seconds)


def _date_seconds(text: pd.Series, first: str, dates: str | None) -> np.ndarray:
    def read(day_first: bool) -> np.ndarray | None:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)
            moments = pd.to_datetime(
                text, format="mixed", dayfirst=day_first, utc=True, errors="coerce"
            )
        if numeric:  # pandas swaps the two in any one cell where the month would be above 12
            months = pd.to_numeric(text.str.extract(r"(\d+)\D(\d+)")[int(day_first)])
            if (months > 12).any():
                return None
        return (moments - moments.min()).dt.total_seconds().to_numpy(copy=True)

    numeric = re.match(r"\d\d?([-/.])\d\d?[-/.]", first)
    if not numeric:
        orders = [False]
    elif dates or numeric[1] == ".":
        orders = [dates != "month-first"]
    else:
        orders = [True, False]
    readings = [seconds for seconds in map(read, orders) if seconds is not None]
    if not readings:
        raise ValueError(f"dates such as {first!r} have a month above 12: check --dates")
    if not np.array_equal(readings[0], readings[-1], equal_nan=True):
        raise ValueError(
            f"dates such as {first!r} could have the day or the month first: "
            "pass --dates day-first or --dates month-first"
        )
    return readings[0]
