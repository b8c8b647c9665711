"""Fractional differential equations for PyTorch, with compiled C++/CUDA kernels."""

from . import compat, sampled, spectral
from ._solver.errors import SolverError
from ._solver.path import last_path
from ._solver.solve import solve

__all__ = ["SolverError", "compat", "last_path", "sampled", "solve", "spectral"]
