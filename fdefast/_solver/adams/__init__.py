"""The default method's explicit first attempt: docs/error-control.md has the method."""

from .attempt import attempt, suits

__all__ = ["attempt", "suits"]
