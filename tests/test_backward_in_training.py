"""The backward pass of the default method among the habits of a training loop."""

import copy
import functools
import math

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fdefast

# Collocation takes the small state, and the explicit attempt the large one.
both_paths = pytest.mark.parametrize("batch", [3, 300])


class Field(nn.Module):
    def __init__(self, *middle):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(8, 8), *middle, nn.Tanh(), nn.Linear(8, 8))
        self.source = 0.0

    def forward(self, t, y):
        return self.net(y) + self.source + (8 * y).sin() / 8


def start(batch):
    return torch.randn(batch, 8, generator=torch.Generator().manual_seed(1)).requires_grad_()


def last(f, y0, native=False, **options):
    return fdefast.solve(f, [0, 1.0], y0, 0.7, native=native, **options)[:, -1]


@pytest.fixture
def calls_f_again(monkeypatch):
    """Makes the backward pass of collocation solve again, as it does for a rough gradient."""
    from fdefast._solver import refinement

    monkeypatch.setattr(
        refinement, "_with_fronts_resolved", lambda way, x: refinement.halved(way, x, x)
    )


@both_paths
@pytest.mark.parametrize("form", ["module", "function", "in place"])
def test_a_compiled_f_runs_as_it_was_written(batch, form, calls_f_again):
    def backend(graph, inputs):
        raise AssertionError("f was compiled")

    plain, field, y0 = Field(), Field(), start(batch)
    if form == "in place":
        field.compile(backend=backend)
        f = field
    else:
        f = torch.compile(field if form == "module" else lambda t, y: field(t, y), backend=backend)
    losses = [last(own, y0).sum() for own in (plain, f)]
    field.source = 1.0
    found = [torch.autograd.grad(loss, y0)[0] for loss in losses]
    torch.testing.assert_close(*found)


def test_a_compiled_training_step_may_hold_the_backward_pass():
    field, y0 = Field(), start(3)
    (expected,) = torch.autograd.grad(last(field, y0).sum(), y0)
    torch.compile(lambda: last(field, y0).sum().backward(), backend="eager")()
    torch.testing.assert_close(y0.grad, expected)


@both_paths
@pytest.mark.parametrize("native", [None, False])
@pytest.mark.parametrize("factor", [math.inf, math.nan])
def test_a_cotangent_that_is_not_finite_gives_such_gradients(batch, native, factor):
    field, y0 = Field(), start(batch)
    (last(field, y0, native).sum() * factor).backward()
    assert not any(x.grad.isfinite().all() for x in (y0, *field.parameters()))


@pytest.mark.parametrize("options", [{}, {"method": "trapezoid", "h": 0.25}])
@pytest.mark.parametrize("factors", [(math.inf, 1), (1, math.inf)])
def test_so_does_a_gradient_penalty(options, factors):
    field, y0 = Field(), start(3)
    loss = last(field, y0, **options).sum() * factors[0]
    (slope,) = torch.autograd.grad(loss, y0, create_graph=True)
    (slope.square().sum() * factors[1]).backward()
    assert not field.net[0].weight.grad.isfinite().all()


@both_paths
def test_a_gradient_scaler_skips_a_step_that_overflows_inside_f(batch):
    field, scaler = Field(), torch.amp.GradScaler("cpu", init_scale=2.0**24)
    optimizer, before = torch.optim.SGD(field.parameters(), 0.1), field.net[0].weight.clone()
    with torch.autocast("cpu", torch.float16):
        loss = last(field, start(batch)).sum()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    assert scaler.get_scale() == 2.0**23
    assert torch.equal(field.net[0].weight, before)


@pytest.mark.parametrize("batch", [16, 300])
@pytest.mark.parametrize("create_graph", [False, True])
def test_the_backward_pass_leaves_running_statistics_alone(batch, create_graph, calls_f_again):
    fields, y0 = [Field(nn.BatchNorm1d(8))], start(batch)
    loss = last(lambda t, y: fields[0](t, y), y0, rtol=1e-2).square().sum()
    before = copy.deepcopy(fields[0].state_dict())
    torch.autograd.grad(loss, y0, create_graph=create_graph)
    torch.testing.assert_close(fields[0].state_dict(), before, rtol=0, atol=0)


@both_paths
@pytest.mark.parametrize("in_solve", [False, True])
def test_weights_may_be_frozen_or_released_before_the_backward_pass(batch, in_solve, calls_f_again):
    field, y0 = Field().requires_grad_(in_solve), start(batch)
    (expected,) = torch.autograd.grad(last(field, y0).sum(), y0)
    loss = last(field, y0).sum()
    field.requires_grad_(not in_solve)
    loss.backward()
    torch.testing.assert_close(y0.grad, expected, rtol=1e-3, atol=1e-3)
    assert field.net[0].weight.grad is None


@both_paths
def test_a_reentrant_checkpoint_is_named(batch):
    net = Field().net
    loss = last(lambda t, y: checkpoint(net, y, use_reentrant=True), start(batch)).sum()
    with pytest.raises(NotImplementedError, match="inside f: pass use_reentrant=False"):
        loss.backward()


@both_paths
def test_a_partial_keeps_the_attributes_of_its_module(batch, calls_f_again):
    field, y0 = Field(), start(batch)
    losses = [last(f, y0).sum() for f in (field, functools.partial(field))]
    field.source = 1.0
    torch.testing.assert_close(*[torch.autograd.grad(loss, y0)[0] for loss in losses])
