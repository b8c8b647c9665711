"""Keeps NumPy, SciPy and torch on one thread while a fit runs.

Fits alternate between small matrices and the solver. Each library has its own pool, whose idle
threads spin, so together they run several times slower than one thread would.
"""

import contextlib
import functools
import importlib
import sys
import threading
from collections.abc import Iterator

import torch
from threadpoolctl import ThreadpoolController

_lock, _limits = threading.Lock(), contextlib.ExitStack()
_users = 0


@contextlib.contextmanager
def one_thread(*needed: str) -> Iterator[None]:
    """Also a decorator. BLAS's limit is the whole process's, so the last one to leave lifts it.

    It reaches only libraries that are loaded, so the `needed` modules are imported first.
    """
    global _users
    for module in needed:
        importlib.import_module(module)
    torch.get_num_threads()  # torch's first use on a thread would undo the limit
    with _lock:
        pools = _pools(len(sys.modules))
        _limits.enter_context(pools.select(user_api="blas").limit(limits=1))
        _users += 1
    try:
        with pools.select(user_api="openmp").limit(limits=1):  # which is this thread's alone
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
