"""How an explicit solve grew, and whether the scheme rather than the equation may be the cause.

The scheme's defect is what the trapezoid rule would change in a state: half the latest increment
for "euler", and a second correction for "pece". Where a mode goes as exp(s t), a defect d makes s h
wrong by about (the change of d in a step) / (alpha y). So if the scheme alone makes a solution
grow, the defect's total variation is about 2 alpha / pi of the peak, whatever the step; in a
smooth, true solution that share vanishes with h.
"""

import math
from typing import Any, NamedTuple

import torch

# A result is suspect once it is this many times its start, and wrong at this many times the truth.
GROWTH = 3.0
# The variation, over alpha times the peak, from which growth is suspect: 2 / pi, less a margin.
ROUGHNESS = 0.4
# In shorter solves, some of a large state's numbers are sure to start growing late by chance.
FEWEST_STEPS_FOR_ONE_NUMBER = 32


class Growth(NamedTuple):
    """Magnitudes: tensors with one for each number of the state, or the largest as floats.

    csrc/core/scheme.h and TorchStepper gather them along the way, and stack them in this order.
    """

    start: Any
    early_peak: Any  # in the first half of the steps
    peak: Any
    variation: Any  # of the defect, after the first two steps, in which the solution is singular
    # Of the last step. For "euler", the change of the defect. "pece" does not know its last defect,
    # and takes the one before or, if larger, the change of the gap from predictor to corrector.
    last_error: Any

    def chatters(self) -> Any:
        """Whether the last step, in a solution that has grown, is as uncertain as it is large."""
        return (self.peak > self.start) & (2 * self.last_error > self.peak)

    def grows_late(self) -> Any:
        return self.peak > GROWTH * self.early_peak

    def roughness(self, alpha: Any) -> Any:
        """The largest share of the rate of growth that may be the scheme's. From 1 on, all."""
        return (self.variation + self.last_error) / self.peak / (ROUGHNESS * alpha)

    def least_true_peak(self, alpha: torch.Tensor) -> torch.Tensor:
        """The peak, less the scheme's share of a growth that goes on as in the second half."""
        factor = (self.peak / self.early_peak) ** (2 * self.roughness(alpha).clamp(max=1))
        return torch.where(self.grows_late() & (self.early_peak > 0), self.peak / factor, self.peak)


def whole_is_suspect(largest: Growth, alpha: float) -> bool:
    """Whether the scheme may have made the state, taken as a whole, grow."""
    if largest.chatters():
        return True
    if largest.peak <= GROWTH * largest.start:
        return False
    # A small share of many e-foldings is still a large factor.
    foldings = 2 * math.log(largest.peak / largest.early_peak) if largest.early_peak else 1
    return largest.roughness(alpha) * max(foldings, 1) > 1


def suspect_numbers(growth: Growth, alpha: torch.Tensor) -> torch.Tensor:
    """Those that the scheme may amplify beside larger ones, in other rows or other units.

    Numbers that start from rest are left out, since every front that reaches one looks like that.
    """
    return growth.grows_late() & (growth.roughness(alpha) >= 1) & (growth.start > 0)
