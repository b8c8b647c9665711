"""Tells users how their last solve ran."""

import threading
from typing import NamedTuple


class Path(NamedTuple):
    """`compiled` is true if f ran inside the compiled loop; `reason` says why it did not."""

    compiled: bool
    reason: str | None = None

    def __str__(self) -> str:
        return "compiled loop" if self.compiled else f"f called from Python: {self.reason}"


_latest = threading.local()


def last_path() -> Path | None:
    """How the latest solve in this thread ran, or None before the first."""
    return getattr(_latest, "path", None)


def note_path(refusal: str | None, native: bool | None) -> None:
    if refusal and native:
        raise ValueError(f"native=True, but f cannot run in the compiled loop: {refusal}")
    _latest.path = Path(refusal is None, refusal)
