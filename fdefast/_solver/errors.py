class SolverError(RuntimeError):
    """A solve that cannot give a right answer. `time` is how far it got."""

    def __init__(self, message: str, time: float | None = None) -> None:
        super().__init__(message)
        self.time = time
