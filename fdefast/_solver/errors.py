class SolverError(RuntimeError):
    """A solve that cannot give a right answer. `time` is how far it got."""

    outcome: int | None = None  # the kernel's code for why, where a kernel gave up

    def __init__(self, message: str, time: float | None = None) -> None:
        super().__init__(message)
        self.time = time


def moving_jump_error(time: float, cause: str, name: str = "f") -> SolverError:
    return SolverError(
        f"{name} jumps at t = {time:.6g}, and that time moves with {cause}, for which the gradient "
        "has no term. Smooth the jump, say with a steep sigmoid; or pass h, for the gradient that "
        "holds the time still.",
        time,
    )


def changed_function_error(
    name: str, time: float, cause: str = "the gradient needs shorter steps than the values did"
) -> SolverError:
    return SolverError(
        f"{cause}, so the backward pass called {name} again, but it has changed since the solve. "
        "Call backward before you change what it uses.",
        time,
    )
