"""Where f jumps, bends or peaks: in time alone before a solve, and along the solution after it."""

from .analysis import Traits, traits
from .called_fronts import FrontWatch
from .called_jumps import first_called_jump
from .find import Switches, find_switches
from .fronts import skipped_fronts
from .gradients import moving, switch_gradients
from .knots import locate
from .state_jumps import first_state_jump
from .survey import survey
from .watch import Watch

__all__ = [
    "FrontWatch",
    "Switches",
    "Traits",
    "Watch",
    "find_switches",
    "first_called_jump",
    "first_state_jump",
    "locate",
    "moving",
    "skipped_fronts",
    "survey",
    "switch_gradients",
    "traits",
]
