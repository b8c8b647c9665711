"""Finds the table in a file: its separator, where its data begin, and its columns' names."""

import csv
import io
import itertools
import re
import zipfile
from dataclasses import dataclass
from pathlib import Path

import charset_normalizer
import numpy as np
import pandas as pd

from . import cells

MOST_BYTES = 100_000_000
_MOST_COLUMNS = 1000
_SEPARATORS = ("\t", ";", ",", "|", r"\s+")
_HEADER_MARK = re.compile(r"^[#%] +(?=[^\W\d])")
_UNIT = re.compile(
    r"[\[(].*[\])]|.*[/\u00b0%].*|-|1|[kKMGcm\u00b5\u03bcun]?(s|m|Pa|N|V|A|W|J|g|K|C|F|Hz|l|L)"
    r"|sec(onds?)?|min(utes?)?|h|hours?|d|days?|deg\w*|rad|bar|psi|ohms?|a\.u\."
)


@dataclass(frozen=True)
class Table:
    """The rows of a file from its first data on. Rows and columns are numbered from 1."""

    text: pd.DataFrame
    names: dict[int, str]  # "" where a column has none
    numeric: list[int]  # the columns that mostly hold values
    usual_mark: str | None  # the decimal mark that goes with this kind of file

    def label(self, column: int) -> str:
        return f"{column} ({self.names[column]})" if self.names[column] else str(column)

    def listing(self) -> str:
        labels = [self.label(column) for column in self.numeric]
        return ", ".join(labels[:20]) + ", ..." * (len(labels) > 20)

    def find(self, wanted: str, option: str) -> int:
        """The column with this number, this name, or a name that starts like this."""
        if wanted.isdecimal() and int(wanted) in self.names:
            return int(wanted)
        key, names = _folded(wanted), {c: _folded(name) for c, name in self.names.items()}
        found = (
            [column for column, name in self.names.items() if name == wanted]
            or [column for column, name in names.items() if name == key]
            or [column for column, name in names.items() if key and name.startswith(key)]
        )
        if len(found) != 1:
            fault = "fits several columns" if found else "is no column"
            raise ValueError(f"{option} {wanted!r} {fault}; choose from {self.listing()}")
        return found[0]

    def numbers(self, column: int, decimal: str | None) -> np.ndarray:
        mark = {"point": ".", "comma": ","}[decimal] if decimal else self._decimal_mark(column)
        return cells.as_numbers(self.text[column], mark)

    def _decimal_mark(self, column: int) -> str:
        own = self.text[column]
        if not own.str.contains(",").any() and self.usual_mark == ".":
            return "."
        marks = cells.decimal_marks(own)
        marked = own[cells.is_value(own) & own.str.contains("[.,]").to_numpy()]
        if not marks and len(marked):
            marks = set().union(*(cells.decimal_marks(self.text[other]) for other in self.numeric))
        if len(marks) == 1 or not len(marked):
            return marks.pop() if marks else "."
        if not marks and (self.usual_mark or not marked.str.contains(",").any()):
            return "." if marked.str.contains(r"\.").any() else self.usual_mark or "."
        raise ValueError(
            f"{marked.iloc[0]!r} in row {marked.index[0]} could be read in two ways: "
            "pass --decimal point or --decimal comma"
        )


def _folded(name: str) -> str:
    return re.sub(r"[\s_]+", " ", name).strip().casefold()


def read_table(path: Path, sheet: str | None) -> Table:
    with path.open("rb") as file:
        content = file.read(MOST_BYTES + 1)
    if len(content) > MOST_BYTES:
        raise ValueError(
            f"{path} is larger than {MOST_BYTES // 10**6} MB: keep only the rows you need"
        )
    if content.startswith(b"PK\x03\x04"):
        text, mark = _workbook(content, sheet), None
    elif sheet is not None:
        raise ValueError(f"--sheet is for xlsx workbooks, and {path} is none")
    else:
        text, mark = _delimited(content)
    table = _table(text, mark)
    if table is None:
        raise ValueError(f"{path} has no table of numbers with two columns and three rows or more")
    return table


def _tidied(frame: pd.DataFrame) -> pd.DataFrame:
    frame = (
        frame.astype(object)
        .fillna("")
        .astype(str)
        .apply(lambda column: column.str.normalize("NFKC").str.strip())
    )
    return frame.set_axis(frame.index + 1).set_axis(range(1, frame.shape[1] + 1), axis=1)


def _workbook(content: bytes, sheet: str | None) -> pd.DataFrame:
    try:
        frames = pd.read_excel(
            io.BytesIO(content), None, header=None, dtype=object, engine="openpyxl"
        )
    except (zipfile.BadZipFile, KeyError, OSError) as error:
        raise ValueError("the file is a zip archive, but no readable xlsx workbook") from error

    def spelt(cell: object) -> object:  # so that a stored number never looks like 1.234
        return f"{cell:.17e}" if isinstance(cell, float) and not np.isnan(cell) else cell

    sheets = {name: _tidied(frame.map(spelt)) for name, frame in frames.items()}
    if sheet is None:
        found = [name for name, text in sheets.items() if _table(text, None)] or list(sheets)[:1]
    else:
        found = [name for name in sheets if _folded(name) == _folded(sheet)]
        found = found or [name for number, name in enumerate(sheets, 1) if str(number) == sheet]
    if len(found) != 1:
        fault = "several sheets hold a table" if found else f"there is no sheet {sheet!r}"
        raise ValueError(f"{fault}: pass --sheet with one of {', '.join(found or sheets)}")
    return sheets[found[0]]


def _delimited(content: bytes) -> tuple[pd.DataFrame, str | None]:
    decoded = charset_normalizer.from_bytes(content).best()
    if decoded is None:
        raise ValueError("the file is neither text nor an xlsx workbook: save it as one of these")
    lines = [_HEADER_MARK.sub("", line) for line in str(decoded).splitlines()]
    filled = [line for line in lines if line.strip()]
    sample = filled[:: len(filled) // 200 + 1]

    def share_of_values(separator: str) -> float:
        text = _split(sample, separator)
        values = _each_cell(text, cells.is_value)
        rows = values.sum(1) >= 2
        return values[rows].sum() / max(1, (~_each_cell(text, cells.is_missing)).sum())

    # Spaces split a date from its time too, so they have to do clearly better than the others.
    separator = max(_SEPARATORS, key=lambda s: share_of_values(s) * (0.9 if len(s) > 1 else 1))
    return _split(lines, separator), {",": ".", ";": ","}.get(separator)


def _split(lines: list[str], separator: str) -> pd.DataFrame:
    # An odd quote would swallow the lines after it.
    lines = [line.replace('"', "") if line.count('"') % 2 else line for line in lines]
    width = 1 + max(
        map(len, map(re.compile(separator.replace("|", r"\|")).findall, lines)), default=0
    )
    if width > _MOST_COLUMNS or not any(lines):
        return pd.DataFrame()
    try:
        frame = pd.read_csv(
            io.StringIO("\n".join(lines)),
            sep=separator,
            header=None,
            names=range(width),
            dtype=str,
            keep_default_na=False,
            skip_blank_lines=False,
            skipinitialspace=True,
        )
    except (pd.errors.ParserError, pd.errors.EmptyDataError, csv.Error):
        return pd.DataFrame()
    return _tidied(frame)


def _each_cell(text: pd.DataFrame, test: cells.Test) -> np.ndarray:
    return test(pd.Series(text.to_numpy().ravel(), dtype=object)).reshape(text.shape)


def _table(text: pd.DataFrame, usual_mark: str | None) -> Table | None:
    text = text[(text != "").any(axis=1)]
    if text.empty:
        return None
    sample = text.iloc[:: len(text) // 500 + 1]
    values = _each_cell(sample, cells.is_value)
    rows = values.sum(1) >= 2
    words = ~values & ~_each_cell(sample, cells.is_missing)
    is_numeric = values[rows].sum(0) > words[rows].sum(0)
    if is_numeric.sum() < 2 or rows.sum() < 3:
        return None
    numeric = text.columns[is_numeric].tolist()

    # The data begin with three rows of values running; a title may hold a number or two.
    top = text[numeric].iloc[:2000]
    values = _each_cell(top, cells.is_value)
    wordless = (values | _each_cell(top, cells.is_missing)).all(1) & values.any(1)
    is_data = wordless | (values.sum(1) >= 2)
    starts = np.flatnonzero(is_data[:-2] & is_data[1:-1] & is_data[2:])
    first = int(starts[0] if len(starts) else is_data.argmax())
    while first >= 2 and values[first - 2].sum() >= 2 and values[first - 1].any():
        first -= 2  # past a bad cell near the top
    names, text = _names(text.iloc[:first], numeric), text.iloc[first:].copy()
    for day, time in itertools.pairwise(numeric):
        if cells.are_day_and_time(text[day], text[time]):
            text[day] = text[time] = text[day] + " " + text[time]
            numeric = [column for column in numeric if column != time]
    return Table(text, names, numeric, usual_mark)


def _names(above: pd.DataFrame, numeric: list[int]) -> dict[int, str]:
    """From the nearest row above the data that names its columns rather than their units."""
    names = dict.fromkeys(above.columns, "")
    for _, row in above.iloc[:-4:-1].iterrows():
        given = [cell for cell in row[numeric] if cell]
        if 2 * len(given) > len(numeric) and any(
            character.isalpha() for character in "".join(given)
        ):
            names = {column: " ".join(cell.split()) for column, cell in row.items()}
            if not all(map(_UNIT.fullmatch, given)):
                break
    return names
