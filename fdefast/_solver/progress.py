"""The progress bar of a solve."""

import contextlib
from collections.abc import Callable, Iterator

Progress = Callable[[float], object] | None  # takes the share that is done


@contextlib.contextmanager
def progress_bar(total: int, unit: str) -> Iterator[Progress]:
    from tqdm.auto import tqdm

    with tqdm(total=total, desc="solve", unit=unit) as bar:
        yield lambda done: bar.update(max(0, int(done * total) - bar.n))
        bar.update(total - bar.n)
