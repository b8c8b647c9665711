"""A file as people save it gives the clean file's numbers, or a message that names the cause."""

import datetime

import numpy as np
import pandas as pd
import pytest

from fdefast._cli import _parser
from fdefast._cli.selection import select
from fdefast._cli.table import read_table

T = np.arange(30) * 43200.5
Y = np.round(2400 * np.sqrt(np.arange(30) / 29) - 5.25, 4)
START = datetime.datetime(2024, 3, 1)


def lines(separator=",", number=str, time=None, header="time,strain"):
    rows = [
        f"{(time or number)(t)}{separator}{number(y)}"
        for t, y in zip(T.tolist(), Y.tolist(), strict=True)
    ]
    return [header.replace(",", separator), *rows]


def with_commas(x):
    return str(x).replace(".", ",")


def dated(layout):
    return lambda t: (START + datetime.timedelta(seconds=t)).strftime(layout)


@pytest.fixture
def read(tmp_path):
    def read(rows, *options, encoding="utf-8", end="\n"):
        path = tmp_path / "data"
        if rows is not None:
            path.write_bytes((end.join(rows) + end).encode(encoding))
        parsed = _parser().parse_args(["discover", str(path), *options])
        return select(read_table(path, parsed.sheet), parsed)

    return read


CLEAN = lines()
SAME = {
    "clean": CLEAN,
    "no header": CLEAN[1:],
    "semicolons and commas": lines(";", with_commas),
    "tabs and commas": lines("\t", with_commas),
    "spaces and commas": lines("   ", with_commas),
    "bars": lines(" | "),
    "quoted commas": lines(",", lambda x: f'"{with_commas(x)}"'),
    "thousands": lines("\t", "{:,.4f}".format),
    "thousands by points": lines(";", lambda x: f"{x:,.4f}".translate(str.maketrans(",.", ".,"))),
    "thousands by spaces": lines(
        ";", lambda x: f"{x:,.4f}".translate(str.maketrans(",.-", "\u00a0,\u2212"))
    ),
    "exponents": lines(number="{:.10E}".format),
    "brackets": lines(number=lambda x: f"({-x})" if x < 0 else str(x)),
    "titles": ['Creep, 5" sample, run 3', "", "Load,20", "", CLEAN[0], "[s],[%]", *CLEAN[1:]],
    "comment": ["# time strain", *lines(" ")[1:]],
    "blank lines": [part for line in CLEAN for part in (line, "", ",")],
    "footer": [*CLEAN, "", "Mean,1593.2", "End of data"],
    "header again": [*CLEAN[:10], CLEAN[0], *CLEAN[10:]],
    "trailing separator": [line + "," for line in CLEAN],
    "repeated times": [*CLEAN[:5], *CLEAN[4:]],
    "backward": [CLEAN[0], *CLEAN[:0:-1]],
    "shuffled": [CLEAN[0], *np.random.default_rng(0).permutation(CLEAN[1:])],
    "time second": [",".join(line.split(",")[::-1]) for line in CLEAN],
    "row numbers": [f"{index - 1 if index else ''},{line}" for index, line in enumerate(CLEAN)],
    "notes": [f"{line},checked twice" for line in CLEAN],
    "ISO dates": lines(time=dated("%Y-%m-%dT%H:%M:%S.%fZ")),
    "dates and tabs": lines("\t", time=dated("%Y-%m-%d %H:%M:%S.%f")),
    "dotted dates": lines(";", with_commas, dated("%d.%m.%Y %H:%M:%S,%f")),
    "month first": lines(time=dated("%m/%d/%Y %I:%M:%S.%f %p")),
    "day first": lines(time=dated("%d/%m/%Y %H:%M:%S.%f")),
    "named months": lines(time=dated("%d %b %Y %H:%M:%S.%f")),
    "day and time apart": lines(time=dated("%Y-%m-%d,%H:%M:%S.%f"), header="day,time,strain"),
}


def assert_clean(selection):
    assert selection.t.tolist() == T.tolist()
    assert selection.y[:, 0].tolist() == Y.tolist()


@pytest.mark.parametrize("name", SAME)
def test_another_spelling_gives_the_same_numbers(read, name):
    assert_clean(read(SAME[name]))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("end", ["\r\n", "\r"])
def test_encodings_and_line_ends(read, encoding, end):
    rows = ["Messung bei 20 °C, Länge in µm", *lines(";", with_commas, header="Zeit,Länge")]
    assert_clean(read(rows, encoding=encoding, end=end))


def test_a_workbook(read, tmp_path):
    frame = pd.DataFrame({"when": [START + datetime.timedelta(seconds=t) for t in T], "strain": Y})
    with pd.ExcelWriter(tmp_path / "data", engine="openpyxl") as book:
        pd.DataFrame(["Notes only"]).to_excel(book, sheet_name="About")
        frame.to_excel(book, sheet_name="Run A", startrow=3, startcol=1, index=False)
    assert_clean(read(None))
    with pd.ExcelWriter(tmp_path / "data", engine="openpyxl") as book:
        frame.assign(strain=0.5).to_excel(book, sheet_name="Run A", index=False)
        frame.to_excel(book, sheet_name="Run B", index=False)
    with pytest.raises(ValueError, match="--sheet with one of Run A, Run B"):
        read(None)
    assert_clean(read(None, "--sheet", "run b"))


def test_a_clock_may_pass_midnight(read):
    selection = read(
        [f"{clock},{y}" for y, clock in enumerate(["23:59:30", "23:59:59", "00:00:10"])]
    )
    assert selection.t.tolist() == [0, 29, 40]


LOADS = [
    "Load (MPa),Time,Strain",
    *(f"{load},{t},{y * load}" for load in (1, 2) for t, y in zip(T, Y, strict=True)),
]


def test_options_pick_columns_and_rows_and_the_report_says_so(read):
    assert_clean(read(LOADS, "--where", "load=1.0"))
    rows = [*LOADS[:34], "2,129601.5,n/a", *LOADS[35:]]
    selection = read(rows, "--where", "1=2", "--time", "2", "--value", "STRAIN", "--to", "432005")
    assert selection.y[:, 0].tolist() == (2 * np.delete(Y[:11], 3)).tolist()
    assert selection.report.splitlines() == [
        "t = column 2 (Time); u = column 3 (Strain)",
        "10 rows used, 50 dropped: 30 without 1=2, 1 with a number missing (from row 35), "
        "19 outside the window of time",
    ]


def test_a_field_keeps_its_positions(read):
    selection = read(LOADS, "--space", "load")
    assert selection.x.tolist() == [1, 2] * 30
    assert selection.y[1::2, 0].tolist() == (2 * Y).tolist()


AMBIGUOUS_NUMBERS = ["0\t980", "1\t1,234", "2\t2,500"]
AMBIGUOUS_DATES = ["01/02/2024,1", "02/02/2024,2", "03/02/2024,4"]


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (LOADS, [], r"--value .* 1 \(Load \(MPa\)\), 2 \(Time\), 3 \(Strain\)"),
        (LOADS, ["--value", "3"], r"--where 1=VALUE.* holds 1, 2"),
        ([LOADS[0], *sorted(LOADS[1:], key=lambda row: row[2:])], ["--value", "3"], "--where"),
        (CLEAN + CLEAN[1:], [], "starts again in row 32"),
        (LOADS, ["--where", "load=3"], "holds 1, 2"),
        (LOADS, ["--where", "load"], "COLUMN=VALUE"),
        (LOADS, ["--value", "stress"], "'stress' is no column"),
        (LOADS, ["--value", "2", "--time", "time"], "two purposes"),
        (SAME["notes"], ["--value", "3"], "'checked twice' in row 2"),
        (CLEAN, ["--from", "1e9"], "no row is left"),
        (AMBIGUOUS_NUMBERS, [], r"'1,234' in row 2 .* --decimal"),
        (AMBIGUOUS_DATES, [], "--dates day-first"),
        (CLEAN[:1], [], "no table"),
        ([""], [], "no table"),
        (["1", "2", "3", "4"], [], "no table"),
        (["PK\x03\x04 and nothing else"], [], "xlsx"),
    ],
)
def test_what_is_ambiguous_or_wrong_gets_a_message(read, rows, options, message):
    with pytest.raises(ValueError, match=message):
        read(rows, *options)


def test_options_settle_what_is_ambiguous(read):
    assert read(AMBIGUOUS_NUMBERS, "--decimal", "point").y[:, 0].tolist() == [980, 1234, 2500]
    assert read(AMBIGUOUS_NUMBERS, "--decimal", "comma").y[:, 0].tolist() == [980, 1.234, 2.5]
    assert read(AMBIGUOUS_DATES, "--dates", "day-first").t.tolist() == [0, 86400, 172800]
    assert read(AMBIGUOUS_DATES, "--dates", "month-first").t[1] == 31 * 86400
