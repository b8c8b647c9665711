"""Keeps NumPy's and SciPy's BLAS on one thread while a fit runs.

Fits alternate between small matrices and the solver. Each library has its own pool, whose idle
threads spin, so together they run several times slower than one thread would.
"""

import contextlib
import functools
import importlib
import sys
import threading
from collections.abc import Iterator

from threadpoolctl import ThreadpoolController

_lock, _limits = threading.Lock(), contextlib.ExitStack()
_users = 0


@contextlib.contextmanager
def one_blas_thread(*needed: str) -> Iterator[None]:
    """Also a decorator. The limit is the whole process's, so the last one to leave lifts it.

    It reaches only libraries that are loaded, so the `needed` modules are imported first.
    """
    global _users
    for module in needed:
        importlib.import_module(module)
    with _lock:
        _limits.enter_context(_pools(len(sys.modules)).limit(limits=1, user_api="blas"))
        _users += 1
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if not _users:
                _limits.close()


@functools.lru_cache(maxsize=1)
def _pools(modules: int) -> ThreadpoolController:
    """Finding them takes milliseconds, and only an import brings new ones."""
    return ThreadpoolController()
