"""Fractional differential equations for PyTorch, with compiled C++/CUDA kernels."""

from fdefast._operators.mittag_leffler import mittag_leffler

__all__ = ["mittag_leffler"]
