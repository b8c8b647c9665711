"""Warnings that point at the user's call."""

import sys
import warnings
from types import FrameType


def warn(message: str) -> None:
    """How many frames lie between depends on whether torch.compile has been loaded."""
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame and frame.f_globals.get("__name__", "").startswith(("fdefast.", "torch._dynamo")):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, UserWarning, stacklevel=level)
