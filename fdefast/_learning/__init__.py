"""Learning equations and their orders from data."""
