"""What the checks of both adaptive methods know about sums that cancel."""

import numpy as np
import torch

NETWORK = 64  # learnt numbers in f, from which on it is taken to be in training
JITTER = 4  # roundings, by which a second solve is disturbed to show their effect
SHAPELESS = 0.01  # a relative error of a gradient that is large enough to be rounding alone


def with_random_signs(cotangent: torch.Tensor) -> torch.Tensor:
    """Its gradients have the size that they would if each output's term had a random sign.

    Training drives gradients far below that. Their error from the residuals' own error is then
    larger than any that a refinement would remove, and that would cost ten times the solve.
    """
    signs = np.random.default_rng(0).choice(np.array([-1, 1], np.float32), cotangent.shape)
    return cotangent * torch.from_numpy(signs).to(cotangent.device)
