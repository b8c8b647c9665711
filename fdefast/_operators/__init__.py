"""Fractional operators."""
