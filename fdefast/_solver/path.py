"""Tells users how their last solve ran."""

import threading
from dataclasses import dataclass


@dataclass(frozen=True)
class Path:
    """How a solve ran, and what its forward pass cost.

    Attributes:
        compiled: Whether f ran inside the compiled loop.
        reason: Why it did not.
        steps: The steps of the result. Where rows take steps of their own, the most of any row.
        rejected: The steps that were tried and thrown away.
        evaluations: Of f, for one row.
    """

    compiled: bool
    reason: str | None = None
    steps: int = 0
    rejected: int = 0
    evaluations: int = 0

    def __str__(self) -> str:
        return "compiled loop" if self.compiled else f"f called from Python: {self.reason}"


_latest = threading.local()


def last_path() -> Path | None:
    """How the latest solve in this thread ran, or None before the first."""
    if not hasattr(_latest, "refusal"):
        return None
    return Path(_latest.refusal is None, _latest.refusal, *_latest.work)


def note_path(refusal: str | None, native: bool | None) -> None:
    if refusal and native:
        raise ValueError(f"native=True, but f cannot run in the compiled loop: {refusal}")
    _latest.refusal, _latest.work = refusal, ()


def note_work(steps: int, rejected: int, evaluations: int) -> None:
    _latest.work = steps, rejected, evaluations
