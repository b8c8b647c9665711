"""Fractional differential equations for PyTorch, with compiled C++/CUDA kernels."""

from . import compat
from ._operators.functions import caputo, integral, riemann_liouville
from ._operators.gauss_jacobi import gauss_jacobi
from ._solver.errors import SolverError
from ._solver.path import last_path
from ._solver.solve import solve

__all__ = [
    "SolverError",
    "caputo",
    "compat",
    "gauss_jacobi",
    "integral",
    "last_path",
    "riemann_liouville",
    "solve",
]
