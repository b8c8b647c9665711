"""What each command does."""

import argparse
from pathlib import Path
from typing import Any


def info(options: argparse.Namespace) -> None:
    from .._info import describe

    print(describe())


def demo(options: argparse.Namespace) -> None:
    from .._demo import run

    _check_targets(options.plot, None, None)
    run(options.plot)


def discover(options: argparse.Namespace) -> None:
    t, y, others = _read(options)
    from .._discovery.discover import discover

    found = discover(t, y, period=options.period, noise=options.noise, **others)
    _deliver(found, found.summary(), options)


def order(options: argparse.Namespace) -> None:
    t, y, others = _read(options)
    from .._learning.order import estimate_order

    estimate = estimate_order(t, y, **others)
    _deliver(estimate, str(estimate), options)


def _read(options: argparse.Namespace) -> tuple[Any, Any, dict[str, Any]]:
    from .selection import select
    from .table import read_table

    _check_targets(options.plot, options.json, options.file)
    chosen = select(read_table(options.file, options.sheet), options)
    if options.start is not None and not options.start <= chosen.t[0]:
        raise ValueError(
            f"--start {options.start:g} is after the first time, {chosen.t[0]:g}: "
            "drop the earlier rows with --from"
        )
    others = {"inputs": chosen.inputs, "t0": options.start}
    if chosen.x is not None:
        if chosen.y.shape[1] > 1 or chosen.inputs is not None:
            raise ValueError("a field, given by --space, has one --value and no --input")
        others["x"] = chosen.x
    elif getattr(options, "period", None) is not None:
        raise ValueError("--period is for a field: name its position with --space")
    print(chosen.report, end="\n\n", flush=True)
    return chosen.t, chosen.y[:, 0] if chosen.y.shape[1] == 1 else chosen.y, others


def _check_targets(plot: Path | None, json: Path | None, source: Path | None) -> None:
    """Before the work, so that neither it nor the data can be lost."""
    taken = [source] if source else []
    for option, path in (("--plot", plot), ("--json", json)):
        if path is None:
            continue
        if path.is_dir() or not path.parent.is_dir():
            raise ValueError(f"{option} {path} must be a file in a folder that exists")
        if any(path.resolve() == other.resolve() for other in taken):
            raise ValueError(f"{option} {path} would overwrite the data or the other result")
        taken.append(path)
    if plot and plot.suffix.lower() not in (".png", ".pdf", ".svg", ".jpg", ".jpeg", ".eps"):
        raise ValueError(f"--plot {plot} must end in .png, .pdf, .svg, .jpg or .eps")


def _deliver(result: Any, text: str, options: argparse.Namespace) -> None:
    """Neither a closed pipe nor a full disk loses what could still go the other way."""
    targets = [(options.json, result.to_json), (options.plot, result.plot)]
    targets = [(path, write) for path, write in targets if path]
    try:
        print(text, flush=True)
    finally:
        for path, write in targets:
            write(path)
    for path, _ in targets:
        print(f"saved {path}")
