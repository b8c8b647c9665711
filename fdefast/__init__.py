"""Fractional differential equations for PyTorch, with compiled C++/CUDA kernels."""

from . import compat, sampled, spectral
from ._operators.mittag_leffler import mittag_leffler
from ._solver.errors import SolverError
from ._solver.path import last_path
from ._solver.solve import solve

__all__ = ["SolverError", "compat", "last_path", "mittag_leffler", "sampled", "solve", "spectral"]
