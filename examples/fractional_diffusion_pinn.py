"""Recover the order of time-fractional diffusion with a physics-informed network.

    D_t^alpha u = u_xx / pi^2  on [0, 1],   u(0, t) = u(1, t) = 0,   u(x, 0) = sin(pi x)

The network is fitted to 1,000 noisy measurements and to the equation, and alpha is trained with it.
"""

import math

import torch

import fdefast

TRUE_ORDER = 0.7


def exact(points: torch.Tensor) -> torch.Tensor:
    """sin(pi x) E_alpha(-t^alpha), by the power series, which is accurate for t up to 1."""
    x, t = points.unbind(1)
    k = torch.arange(40, dtype=points.dtype)
    terms = (-(t[:, None] ** TRUE_ORDER)) ** k / torch.lgamma(TRUE_ORDER * k + 1).exp()
    return torch.sin(math.pi * x) * terms.sum(1)


class Field(torch.nn.Module):
    """Meets the initial and edge conditions exactly, and starts like t^alpha, as solutions do."""

    def __init__(self) -> None:
        super().__init__()
        self.net = torch.nn.Sequential(
            torch.nn.Linear(2, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1)
        )
        self.logit = torch.nn.Parameter(torch.tensor(0.0))

    @property
    def alpha(self) -> torch.Tensor:
        return self.logit.sigmoid()

    def forward(self, points: torch.Tensor) -> torch.Tensor:
        x, t = points.unbind(1)
        clock = t**self.alpha
        correction = self.net(torch.stack([x, clock], 1))[:, 0]
        return torch.sin(math.pi * x) * (1 + clock * correction)


def residual(u: Field, points: torch.Tensor) -> torch.Tensor:
    u_t = fdefast.caputo(u, points, u.alpha, wrt=1)
    u_xx = fdefast.caputo(u, points, 2, wrt=0)  # an integer order gives the ordinary derivative
    return u_t - u_xx / math.pi**2


def main() -> float:
    torch.manual_seed(0)
    sensors = torch.rand(1000, 2, dtype=torch.float64)
    measured = exact(sensors) * (1 + 0.01 * torch.randn(1000))
    collocation = torch.rand(128, 2, dtype=torch.float64)
    u = Field().double()
    optimizer = torch.optim.LBFGS(u.parameters(), max_iter=50, line_search_fn="strong_wolfe")

    def loss() -> torch.Tensor:
        optimizer.zero_grad()
        value = (u(sensors) - measured).square().mean() + residual(u, collocation).square().mean()
        value.backward()
        return value

    for _ in range(5):
        optimizer.step(loss)
        print(f"loss {loss().item():.2e}   order {u.alpha.item():.4f}")
    print(f"recovered order {u.alpha.item():.3f}, true order {TRUE_ORDER}")
    return u.alpha.item()


if __name__ == "__main__":
    main()
