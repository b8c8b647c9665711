"""The random choices that all families share: dtype, tolerance, units, output times and loss."""

import dataclasses

import numpy as np

from .problem import DEFAULT_RTOL, Equation, Problem

OTHER_RTOL = {"float32": (1e-2, 1e-3, 1e-5), "float64": (1e-3, 1e-5, 1e-6, 1e-7, 1e-10)}


class Draw:
    """A family may change `start`, `span`, `times` and `time_dtype` before it returns."""

    def __init__(self, seed: int, index: int) -> None:
        self.name = f"{seed}-{index}"
        self.rng = np.random.default_rng([seed, index])
        self.dtype = self.time_dtype = self.pick("float32", "float64")
        self.rtol = self.pick(*OTHER_RTOL[self.dtype]) if self.chance(0.3) else None
        self.native = False if self.chance(0.15) else None
        self.span = self.rounded(self.log(1e-6, 1e6) if self.chance(0.3) else self.log(1, 100))
        # f sees t in the state's dtype, so nothing sharper than this share of |t| is defined.
        eps = float(np.finfo(self.dtype).eps)
        self.sharpest = 5 * eps / (self.rtol or DEFAULT_RTOL[self.dtype])
        latest = min(1e4, 0.02 / self.sharpest - 1)
        late = latest > 1 and self.chance(0.2)
        self.start = self.rounded(self.sign() * self.span * self.log(1, latest)) if late else 0.0
        self.set_times(self.pick(2, 3, 5, 11, 21, 21, 50, 101, 300))

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def chance(self, probability: float) -> bool:
        return self.rng.random() < probability

    def sign(self) -> float:
        return self.pick(-1.0, 1.0)

    def uniform(self, low: float, high: float, *shape: int):
        return self.rng.uniform(low, high, shape or None)

    def normal(self, *shape: int):
        return self.rng.standard_normal(shape or None)

    def log(self, low: float, high: float, *shape: int):
        """Uniform in the logarithm."""
        return low * (high / low) ** self.uniform(0, 1, *shape)

    def rounded(self, value):
        exact = np.asarray(value, self.dtype).astype(float)
        return exact if exact.ndim else float(exact)

    def size(self) -> float:
        """The unit of a state."""
        return self.log(1e-9, 1e9) if self.chance(0.4) else 1.0

    def beside(self, usual: float) -> float:
        """Mostly about `usual`, but also far smaller or zero."""
        return usual * self.pick(1, 1, 1, self.log(1e-9, 1e-2), 0) * self.uniform(0.3, 2)

    def order(self, low: float = 0.1, high: float = 2.0) -> float:
        if self.chance(0.25):
            return self.pick(
                *(alpha for alpha in (0.5, 1.0, 1.0, 1.0, 2.0) if low <= alpha <= high)
            )
        return self.rounded(self.uniform(low, high if self.chance(0.5) else min(high, 1)))

    def orders(self, count: int, low: float = 0.1, high: float = 2.0) -> np.ndarray:
        """One for all components, or one each."""
        return np.array([self.order(low, high) for _ in range(self.pick(1, 1, count))])

    def rate(self, alpha, low: float = 1.0, high: float = 20.0):
        """A rate whose time constant fits between `low` and `high` times into the span."""
        return (self.log(low, high) / self.span) ** alpha

    def rows(self) -> int:
        return self.pick(1, 1, 1, 1, 1, 2, 3)

    @property
    def finest(self) -> float:
        """The shortest feature in time that is well defined, as a share of the span."""
        return max(1e-7, self.sharpest * (1 + abs(self.start) / self.span))

    def set_times(self, count: int) -> None:
        spacing = self.pick("even", "even", "even", "uneven", "logarithmic")
        if spacing == "logarithmic" and count > 2:
            shares = np.r_[0, np.geomspace(1e-4 if self.start == 0 else 1e-2, 1, count - 1)]
        elif spacing == "uneven":
            shares = np.r_[0, np.cumsum(self.uniform(0.1, 1, count - 1))]
        else:
            shares = np.arange(count)
        self.times = self.span * (shares / shares[-1])

    def show_pulse(self, centre: float, width: float) -> None:
        """A called f owes a narrow pulse only where an output time falls in it."""
        if width < self.span / 20 and (self.native is False or self.chance(0.3)):
            self.add_time(centre + width * self.uniform(-0.3, 0.3))

    def add_time(self, time: float) -> None:
        self.times = np.unique(np.r_[self.times, min(time, self.span)])

    def avoid(self, jumps) -> None:
        """Drops the outputs that are within rounding of a jump."""
        gaps = np.abs(self.times[1:-1, None] - np.ravel(jumps)).min(1)
        self.times = self.times[np.r_[True, gaps > self.finest * self.span / 10, True]]

    def clock(self) -> np.ndarray:
        """The output times as `solve` gets them."""
        return np.unique((self.start + self.times).astype(self.time_dtype)).astype(float)

    def problem(self, family: str, equation: Equation) -> Problem:
        tensors = {name: self.rounded(np.atleast_1d(v)) for name, v in equation.tensors.items()}
        y0 = tensors["y0"] = np.atleast_2d(tensors["y0"])
        if tensors["alpha"].max() > 1:
            slope = self.pick(0, 1, 1) * self.normal(*y0.shape) * np.abs(y0) / self.span
            tensors.setdefault("dy0", self.rounded(slope))
        share = self.pick(0, 0.3, 0.3, 0.6, 0.6, 1, 1, 1)
        learnt = [
            name
            for name in tensors
            if name in equation.wanted or (name not in equation.fixed and self.chance(share))
        ]
        times = self.clock()
        shape = (len(y0), len(times), y0.shape[1])
        loss = self.pick("sum", "random weights", "last state")
        weights = self.rounded(self.normal(*shape)) if loss == "random weights" else np.ones(shape)
        if loss == "last state":
            weights[:, :-1] = 0
        return Problem(
            name=self.name,
            family=family,
            equation=dataclasses.replace(equation, tensors=tensors),
            times=times,
            dtype=self.dtype,
            time_dtype=self.time_dtype,
            rtol=self.rtol,
            native=self.native,
            learnt=learnt,
            loss=loss,
            weights=weights,
        )
