"""From samples to an explicit fractional equation."""
