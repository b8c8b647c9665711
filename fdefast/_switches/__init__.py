"""Where f jumps, bends or peaks: in time alone before a solve, and along the solution after it."""

from .analysis import Traits, traits
from .called_jumps import first_called_jump
from .find import Switches, find_switches
from .gradients import moving, switch_gradients
from .state_jumps import first_state_jump
from .survey import survey
from .watch import Watch

__all__ = [
    "Switches",
    "Traits",
    "Watch",
    "find_switches",
    "first_called_jump",
    "first_state_jump",
    "moving",
    "survey",
    "switch_gradients",
    "traits",
]
