"""Fractional differential equations for PyTorch, with compiled C++/CUDA kernels."""

from . import compat, datasets, sampled, spectral
from ._discovery.discover import discover
from ._discovery.equation import Equation, Model
from ._discovery.orders import search_orders
from ._discovery.regression import stridge
from ._discovery.result import Discovery
from ._discovery.terms import Library, Term
from ._discovery.walks.discover import discover_walk
from ._operators.functions import caputo, integral, riemann_liouville
from ._operators.gauss_jacobi import gauss_jacobi
from ._operators.mittag_leffler import mittag_leffler
from ._solver.errors import SolverError
from ._solver.path import last_path
from ._solver.solve import solve

__all__ = [
    "Discovery",
    "Equation",
    "Library",
    "Model",
    "SolverError",
    "Term",
    "caputo",
    "compat",
    "datasets",
    "discover",
    "discover_walk",
    "gauss_jacobi",
    "integral",
    "last_path",
    "mittag_leffler",
    "riemann_liouville",
    "sampled",
    "search_orders",
    "solve",
    "spectral",
    "stridge",
]
