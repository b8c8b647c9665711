"""The `fdefast` command."""

import argparse
from collections.abc import Sequence


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="fdefast", description="Fractional differential equations for PyTorch."
    )
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="say what was built and what will run")
    parser.parse_args(arguments)

    from ._info import describe

    print(describe())
