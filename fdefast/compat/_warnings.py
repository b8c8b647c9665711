"""Warnings that point at the user's call."""

import inspect
import warnings


def warn(message: str) -> None:
    """How many frames lie between depends on whether torch.compile has been loaded."""
    frame = inspect.currentframe()
    level = 1
    while frame and frame.f_globals.get("__name__", "").startswith(("fdefast.", "torch.")):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, UserWarning, stacklevel=level)
