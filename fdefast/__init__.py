"""Fractional differential equations for PyTorch, with compiled C++/CUDA kernels."""

import importlib
from typing import TYPE_CHECKING, Any

from ._version import __version__ as __version__

if TYPE_CHECKING:
    from . import compat, datasets, sampled, spectral
    from ._discovery.discover import discover
    from ._discovery.equation import Equation, Model
    from ._discovery.orders import search_orders
    from ._discovery.regression import stridge
    from ._discovery.result import Discovery
    from ._discovery.terms import Library, Term
    from ._discovery.walks.discover import discover_walk
    from ._learning.fit import fit
    from ._learning.fit_result import FitResult
    from ._learning.history import History
    from ._learning.mlp import MLP
    from ._learning.model import NeuralFDE
    from ._learning.order import estimate_order
    from ._learning.order_estimate import OrderEstimate
    from ._learning.training import train
    from ._operators.functions import caputo, integral, riemann_liouville
    from ._operators.gauss_jacobi import gauss_jacobi
    from ._operators.mittag_leffler import mittag_leffler
    from ._solver.errors import SolverError
    from ._solver.inputs import Held
    from ._solver.path import last_path
    from ._solver.solve import solve

# Each name is imported on first use, so that `fdefast --help` does not wait for torch.
_MODULES = ("compat", "datasets", "sampled", "spectral")
_HOMES = {
    "discover": "_discovery.discover",
    "Equation": "_discovery.equation",
    "Model": "_discovery.equation",
    "search_orders": "_discovery.orders",
    "stridge": "_discovery.regression",
    "Discovery": "_discovery.result",
    "Library": "_discovery.terms",
    "Term": "_discovery.terms",
    "discover_walk": "_discovery.walks.discover",
    "fit": "_learning.fit",
    "FitResult": "_learning.fit_result",
    "History": "_learning.history",
    "MLP": "_learning.mlp",
    "NeuralFDE": "_learning.model",
    "estimate_order": "_learning.order",
    "OrderEstimate": "_learning.order_estimate",
    "train": "_learning.training",
    "caputo": "_operators.functions",
    "integral": "_operators.functions",
    "riemann_liouville": "_operators.functions",
    "gauss_jacobi": "_operators.gauss_jacobi",
    "mittag_leffler": "_operators.mittag_leffler",
    "SolverError": "_solver.errors",
    "Held": "_solver.inputs",
    "last_path": "_solver.path",
    "solve": "_solver.solve",
}
__all__ = [
    "MLP",
    "Discovery",
    "Equation",
    "FitResult",
    "Held",
    "History",
    "Library",
    "Model",
    "NeuralFDE",
    "OrderEstimate",
    "SolverError",
    "Term",
    "caputo",
    "compat",
    "datasets",
    "discover",
    "discover_walk",
    "estimate_order",
    "fit",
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
    "train",
]


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return importlib.import_module(f"{__name__}.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
