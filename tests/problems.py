"""What the solver's tests share."""

import itertools

import mpmath
import torch
from torch import nn

import fdefast

F64 = torch.float64


def relaxation(alpha, rate, t, beta=1):
    """E_{alpha, beta}(-rate t^alpha), from its series in many digits."""
    with mpmath.workdps(60):
        z = -rate * mpmath.mpf(t) ** alpha
        return float(sum(z**k * mpmath.rgamma(mpmath.mpf(alpha) * k + beta) for k in range(300)))


def mlp(*widths, activation=nn.Tanh):
    layers = [nn.Linear(*widths[:2])]
    for shape in itertools.pairwise(widths[1:]):
        layers += [activation(), nn.Linear(*shape)]
    return nn.Sequential(*layers).double()


def learnt(value, device="cpu", dtype=F64):
    return torch.as_tensor(value, dtype=dtype).to(device).clone().requires_grad_()


def with_gradients(y, tensors):
    """The trajectory, and the gradients of a loss that weighs every entry differently."""
    weights = torch.arange(y.numel(), device=y.device, dtype=y.dtype).cos().view(y.shape)
    return [y.detach(), *torch.autograd.grad((y * weights).sum(), tensors, materialize_grads=True)]


def solved(f, y0, tensors=(), alpha=0.7, steps=20, **options):
    """`with_gradients` of a short fixed-step solve, for y0, alpha and `tensors`."""
    y0 = y0.detach().requires_grad_()
    alpha = learnt(alpha, y0.device, y0.dtype)
    t = torch.arange(steps + 1, dtype=F64) / 64
    y = fdefast.solve(f, t, y0, alpha, **{"method": "pece"} | options)
    return with_gradients(y, [y0, alpha, *tensors])


def assert_all_close(actual, expected, tolerance=1e-11):
    """Each tensor within `tolerance` of the largest magnitude in its counterpart, or of 1."""
    for index, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        scale = max(theirs.abs().max().item(), 1)
        torch.testing.assert_close(
            ours.to(theirs),
            theirs,
            rtol=0,
            atol=tolerance * scale,
            msg=lambda m: f"{index}: {m}",  # noqa: B023
        )
