"""Fractional differential equations for PyTorch, with compiled C++/CUDA kernels."""

from . import compat, datasets, sampled, spectral
from ._learning.fit import fit
from ._learning.fit_result import FitResult
from ._learning.history import History
from ._learning.mlp import MLP
from ._learning.model import NeuralFDE
from ._learning.order import OrderEstimate, estimate_order
from ._learning.training import train
from ._operators.functions import caputo, integral, riemann_liouville
from ._operators.gauss_jacobi import gauss_jacobi
from ._operators.mittag_leffler import mittag_leffler
from ._solver.errors import SolverError
from ._solver.path import last_path
from ._solver.solve import solve

__all__ = [
    "MLP",
    "FitResult",
    "History",
    "NeuralFDE",
    "OrderEstimate",
    "SolverError",
    "caputo",
    "compat",
    "datasets",
    "estimate_order",
    "fit",
    "gauss_jacobi",
    "integral",
    "last_path",
    "mittag_leffler",
    "riemann_liouville",
    "sampled",
    "solve",
    "spectral",
    "train",
]
