"""Watches real calls of f, and turns them into a program where that cannot change the answer."""

from .recorder import Recorder

__all__ = ["Recorder"]
