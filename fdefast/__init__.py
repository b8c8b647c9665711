"""Fractional differential equations for PyTorch, with compiled C++/CUDA kernels."""
