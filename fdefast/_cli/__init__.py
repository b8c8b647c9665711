"""The `fdefast` command. Nothing heavy is imported until the arguments have been read."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"fdefast: {message}\n")


def _add_file_options(parser: argparse.ArgumentParser, with_space: bool) -> None:
    parser.add_argument("file", type=Path, help="delimited text or xlsx")
    columns = parser.add_argument_group("columns, by name or by number from 1")
    several = {"action": "append", "default": [], "metavar": "COLUMN"}
    columns.add_argument("--time", metavar="COLUMN")
    columns.add_argument("--value", **several, help="a measured state; may be repeated")  # type: ignore[arg-type]
    columns.add_argument("--input", **several, help="what drives it; may be repeated")  # type: ignore[arg-type]
    if with_space:
        columns.add_argument("--space", metavar="COLUMN", help="the position, for a field")
        columns.add_argument("--period", type=float, help="the length of a periodic domain")

    rows = parser.add_argument_group("rows")
    rows.add_argument(
        "--where", action="append", default=[], metavar="COLUMN=VALUE", help="keep only these rows"
    )
    rows.add_argument(
        "--from", dest="earliest", type=float, metavar="TIME", help="drop earlier rows"
    )
    rows.add_argument("--to", dest="latest", type=float, metavar="TIME", help="drop later rows")
    rows.add_argument(
        "--start",
        type=float,
        metavar="TIME",
        help="when the process began, if before the first row",
    )

    spelling = parser.add_argument_group("for files that could be read in two ways")
    spelling.add_argument("--sheet", help="of a workbook, by name or number")
    spelling.add_argument("--decimal", choices=["point", "comma"])
    spelling.add_argument("--dates", choices=["day-first", "month-first"])

    results = parser.add_argument_group("results")
    results.add_argument("--plot", type=Path, metavar="FILE", help="save a picture (png, pdf, svg)")
    results.add_argument("--json", type=Path, metavar="FILE", help="save the result")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="fdefast", description="Fractional differential equations for PyTorch.")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary)

    discover = command("discover", "find the equation behind the data in a file")
    _add_file_options(discover, True)
    discover.add_argument("--noise", type=float, metavar="RMS", help="the misfit that you accept")
    _add_file_options(command("order", "estimate the order of the data in a file"), False)
    command("demo", "train a Neural FDE and its order on noisy data").add_argument(
        "--plot", type=Path, default=Path("fdefast-demo.png"), metavar="FILE"
    )
    command("info", "say what was built and what will run")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    from . import commands

    try:
        getattr(commands, options.command)(options)
    except (OSError, ValueError, RuntimeError) as error:
        print("fdefast:", " ".join(str(error).split()), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
