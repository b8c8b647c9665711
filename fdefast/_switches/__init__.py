"""Where f jumps, bends or peaks: in time alone before a solve, and along the solution after it."""

from .analysis import traits
from .find import Switches, find_switches
from .gradients import moving, switch_gradients

__all__ = ["Switches", "find_switches", "moving", "switch_gradients", "traits"]
