"""The compiled kernels as torch ops. Nothing outside this package touches the extension."""
