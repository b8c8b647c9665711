"""The one progress bar."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

_PATIENCE = 5  # seconds

Tick = Callable[[], object]


def progress_bar(progress: bool | None, what: str, **options: Any) -> Any:
    """A tqdm bar, as a context manager. With `progress=None`, only a long run shows it."""
    from tqdm.auto import tqdm

    delay, hidden = (_PATIENCE, False) if progress is None else (0, not progress)
    return tqdm(**({"desc": what, "delay": delay, "disable": hidden, "leave": False} | options))


@contextlib.contextmanager
def counter(progress: bool | None, what: str) -> Iterator[Tick]:
    """Gives a function to call after each piece of work."""
    with progress_bar(progress, what) as bar:
        yield bar.update
