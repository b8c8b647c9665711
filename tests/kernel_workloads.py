"""Small pieces of work that between them launch every kernel, for the emulator and a real GPU.

Each is a function of the dtype and the device, and gives a list of values and gradients.
"""

from unittest import mock

import torch
from problems import F64, learnt, mlp, solved, with_gradients

import fdefast
from fdefast._solver import tuning


def solve_of(widths, batch, steps=3, orders=False, held=False, **options):
    """A solve whose f has every kind of instruction, and every kind of gradient."""

    def work(dtype, device):
        def random(*shape):
            return learnt(torch.randn(shape, dtype=F64), device, dtype)

        net = mlp(widths[0] + 3, *widths[1:]).to(device, dtype)
        y0, rate, u = random(batch, widths[0]), random(batch, 1), random(batch, steps + 1, 2)
        alpha = 0.5 + torch.rand(batch, widths[0], dtype=F64) / 2 if orders else 0.7

        def f(t, y, u):
            return net(torch.cat([t, y, u], 1)) - rate * y.sum(1, keepdim=True).sin() * y

        given = fdefast.Held(u) if held else u
        return solved(f, y0, [rate, u, *net.parameters()], alpha, steps, u=given, **options)

    return work


def directly(work):
    """The same solve with direct sums, however small its state."""
    return mock.patch.object(tuning, "LARGE_STATE", 1)(work)


def default_call_of(batch, activation, native):
    """The explicit attempt of the default method, on few steps."""
    adams = tuning.Adams(least_called=1, least_compiled=1, first_evaluations=6)

    @mock.patch.object(tuning, "TUNING", tuning.Tuning(adams=adams))
    def work(dtype, device):
        net = mlp(3, 5, 3, activation=activation).to(device, dtype)
        y0 = learnt(torch.randn(batch, 3, dtype=F64), device, dtype)
        alpha, t = learnt(0.7, device), [0, 0.3, 1]
        y = fdefast.solve(lambda t, y: net(y), t, y0, alpha, rtol=0.02, native=native)
        return with_gradients(y, [y0, alpha, *net.parameters()])

    return work


def sum_of(shape, dim, even):
    def work(dtype, device):
        y, alpha = learnt(torch.randn(shape), device, dtype), learnt(0.3, device)
        t = torch.linspace(0, 1, shape[dim], dtype=F64) ** (1 if even else 2)
        return with_gradients(fdefast.sampled.integral(y, t, alpha, dim=dim), [y, alpha])

    return work


def rules_of(rules, n):
    def work(dtype, device):
        a, b = (learnt(x, device, dtype) for x in (torch.rand(rules) - 0.5, torch.rand(rules)))
        return with_gradients(torch.stack(fdefast.gauss_jacobi(n, a, b)), [a, b])

    return work


def quadrature_of(nodes):
    def work(dtype, device):
        t, alpha, speed = (
            learnt(x, device, dtype) for x in (0.1 + torch.rand(71), [0.375, 0.75], [2.0, 3.0, 0.5])
        )
        value = fdefast.integral(lambda t: torch.sin(speed * t[..., None]), t, alpha, nodes=nodes)
        return with_gradients(value, [t, alpha, speed])

    return work


def mittag_leffler_values(dtype, device):
    z, alpha = (learnt(x, device, dtype) for x in (4 * torch.randn(71), 0.5 + torch.rand(71)))
    value = fdefast.mittag_leffler(z, alpha) + fdefast.mittag_leffler(1j * z, 0.8).real
    return [value.detach(), *torch.autograd.grad(value.sum(), [z, alpha])]
