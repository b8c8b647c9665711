"""Fractional differential equations for PyTorch, with compiled C++/CUDA kernels."""

from fdefast._operators.functions import caputo, integral, riemann_liouville
from fdefast._operators.gauss_jacobi import gauss_jacobi

__all__ = ["caputo", "gauss_jacobi", "integral", "riemann_liouville"]
