"""An f that gets its time as one number is compiled, and gives what calling it gives."""

import pytest
import torch
from problems import F64, assert_all_close, learnt, mlp, solved

import fdefast
from fdefast._recording import shared_time

RATES = torch.arange(1, 4, dtype=F64)
FUNCTIONS = {
    "a factor": lambda t, y, k, net: -k * t.sin() * y + t**2,
    "a switch": lambda t, y, k, net: torch.where(t < 0.1, -y, k * y),
    "a column": lambda t, y, k, net: net(torch.cat([y, t.expand(len(y), 1)], 1).tanh()),
    "a column of ones": lambda t, y, k, net: net(torch.cat([torch.ones_like(y[:, :1]) * t, y], 1)),
    "an embedding": lambda t, y, k, net: y * net((k * t * RATES).cos()),
    "a row": lambda t, y, k, net: y * net(t.view(1, 1).repeat(1, 3)).sigmoid(),
    "a sum": lambda t, y, k, net: (t * RATES).sin().sum() - y,
    "a constant for each row": lambda t, y, k, net: torch.arange(len(y))[:, None] * k * t - y,
    "in place": lambda t, y, k, net: y.mul_(t.add_(k)),
}


def both_ways(function, batch):
    k, net = learnt(0.7), mlp(3, 4, 2)

    def f(t, y):
        return function(shared_time(t), y, k, net)

    y0 = torch.randn(batch, 2, dtype=F64)
    return [solved(f, y0, [k, *net.parameters()], native=native) for native in (False, None)]


@pytest.mark.parametrize("batch", [1, 6, 37])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_reading_the_shared_time_keeps_the_rows_apart(name, batch):
    assert_all_close(*both_ways(FUNCTIONS[name], batch))
    assert fdefast.last_path().compiled, fdefast.last_path()


@pytest.mark.parametrize("batch", [2, 3, 4])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_another_axis_may_be_as_long_as_the_batch(name, batch):
    assert_all_close(*both_ways(FUNCTIONS[name], batch))


def test_the_first_row_of_the_state_is_not_shared():
    assert_all_close(*both_ways(lambda t, y, k, net: t * y[0] - y, 5))
