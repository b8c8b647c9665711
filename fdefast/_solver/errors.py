class SolverError(RuntimeError):
    """A solve that cannot give a right answer. `time` is how far it got."""

    outcome: int | None = None  # the kernel's code for why, where a kernel gave up

    def __init__(self, message: str, time: float | None = None) -> None:
        super().__init__(message)
        self.time = time


class HalfOverflowError(SolverError):
    """A gradient inside f has left the range of float16, as under a high loss scale."""


def moving_jump_error(time: float, cause: str, name: str = "f") -> SolverError:
    return SolverError(
        f"{name} jumps at t = {time:.6g}, and that time moves with {cause}, for which the gradient "
        "has no term. Smooth the jump, say with a steep sigmoid; or pass h, for the gradient that "
        "holds the time still.",
        time,
    )


def changed_function_error(name: str, time: float) -> SolverError:
    return SolverError(
        f"the backward pass had to call {name} again, but it has changed since the solve. "
        "Call backward before you change what it uses.",
        time,
    )
