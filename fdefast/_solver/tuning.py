"""The constants of the adaptive method's error control.

`python -m benchmarks tuning` moves each one up and down, and shows how little depends on it.
"""

from typing import NamedTuple


class Steps(NamedTuple):
    """Of the choice of steps. `Tuning` in csrc/collocation/plan.h mirrors this."""

    first_step: float = 0.01  # as a share of the span
    target_error: float = 0.4  # that the next step aims at, in tolerances
    least_factor: float = 0.25  # by which a step may shrink
    most_factor: float = 8.0  # and grow
    defect_weight: float = 0.35  # the error that a defect leaves, over that of a constant one
    iteration_share: float = 0.05  # of the tolerance, that solving a step's equations may use
    unseen_weight: float = 0.1  # of the error inside a step that no output can fall into
    dip_depth: float = 0.01  # below this share of its peak, a component is in a dip
    dip_rate: float = 4.0  # there it may change by a factor of exp(dip_rate) in a step
    noise_margin: float = 30.0  # the noise floor, over the measured effect of rounding


class Checks(NamedTuple):
    """Of the check by a second solve, and of the refinement that follows a failed one."""

    step_share: float = 0.4  # of the tolerance, that one step may use
    kink_share: float = 0.2  # the same where f has kinks, whose errors do not cancel
    value_share: float = 1.0  # of the tolerance, by which the two solutions may differ
    rough_share: float = 0.5  # the same where kinks or rounding make their errors alike
    gradient_share: float = 0.125  # the same for their gradients, which may agree by chance
    network_share: float = 0.25  # and for those of a network, which has too many for that
    cancellation: float = 0.5  # in training, the least size of a gradient, over its random size
    dip_accuracy: float = 1e-3  # of a step's equations, relative to the current state
    most_pieces: int = 8  # into which one refinement cuts a rough step
    graded_pieces: int = 10  # and a step that starts at a singularity, each half the next


class Adams(NamedTuple):
    """Of the explicit first attempt."""

    least_called: int = 256  # numbers in the state, from which it is made on the CPU
    least_compiled: int = 2048  # the same for a compiled f, on which collocation loses less
    least_watched: int = 16384  # and for one that would have to be called to watch its fronts
    first_evaluations: int = 16  # in the coarsest solve
    first_ratio: float = 1.6  # of the steps of the second solve to those of the first
    least_ratio: float = 1.5  # and of later ones
    most_ratio: float = 3.0
    resolved: float = 0.03  # of its peak: a number that differs by more may be unstable
    probe_share: float = 1.5  # times as much may two solves differ between the outputs
    gradient_start: float = 4.0  # times the difference that values may have, to try the gradients
    scalar_share: float = 0.125  # for a gradient of few entries, which may agree by chance
    target: float = 0.7  # the share of the allowed difference that the next solves aim at
    most_steps: int = 1536  # of a smooth f, beyond which collocation is cheaper
    most_compiled_steps: int = 512  # the same for a compiled f on the CPU


class Tuning(NamedTuple):
    steps: Steps = Steps()
    checks: Checks = Checks()
    adams: Adams = Adams()


TUNING = Tuning()  # read at each solve, so that the benchmark can replace it

# A tile's steps end at the input samples of all its rows. With this many times the sample times of
# one row, each row is solved alone; the two cost the same at between 8 and 20.
MOST_SHARED_SCHEDULES = 12

# Of the explicit methods. From this many numbers on, a state's traffic through memory costs more
# than Python does, and a few steps are summed directly.
LARGE_STATE = 4096
MOST_DIRECT_STEPS = 96  # beyond which the modes are cheaper
