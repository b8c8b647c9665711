"""Discovery for curves: ordinary equations and systems, with an order for each state."""
