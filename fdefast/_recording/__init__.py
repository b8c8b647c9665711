"""Watches real calls of f, and turns them into a program where that cannot change the answer."""

from .recorder import Recorder
from .shared_time import shared_time

__all__ = ["Recorder", "shared_time"]
