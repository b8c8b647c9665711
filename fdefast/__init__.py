"""Fractional differential equations for PyTorch, with compiled C++/CUDA kernels."""

from fdefast import sampled, spectral

__all__ = ["sampled", "spectral"]
