"""Caputo initial value problems."""
