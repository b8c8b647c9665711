"""Tuple and dict states, against the same system written on one tensor."""

from typing import NamedTuple

import pytest
import torch

import fdefast
from fdefast._solver.structure import Layout

T = torch.linspace(0, 1, 11, dtype=torch.float64)
METHODS = ("adaptive", "pece", "euler", "trapezoid", "l1")


class State(NamedTuple):
    x: torch.Tensor
    m: torch.Tensor
    s: torch.Tensor


def leaves(*shapes):
    torch.manual_seed(0)
    return [torch.rand(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]


@pytest.mark.parametrize("native", [True, False])
@pytest.mark.parametrize("method", METHODS)
def test_members_of_any_rank_match_one_tensor_with_their_gradients(method, native):
    x, m, s, k, order = tensors = leaves((3, 2), (3, 2, 2), (3,), (), ())

    def f(t, y):
        dx = (y.m @ y.x[..., None])[..., 0].neg() + t
        return dx, -k * y.m * y.s[:, None, None], y.x.sum(1) - y.s

    def flat(t, y):
        dx, dm, ds = f(t, State(y[:, :2], y[:, 2:6].reshape(3, 2, 2), y[:, 6]))
        return torch.cat([dx, dm.flatten(1), ds[:, None]], 1)

    def orders():
        return 0.5 + order / 4, 0.9, 0.7

    options = {"method": method, "native": native} | (
        {"rtol": 1e-4} if method == "adaptive" else {}
    )
    got = fdefast.solve(f, T, State(x, m, s), orders(), **options)
    alpha = torch.cat([a * T.new_ones(n) for a, n in zip(orders(), (2, 4, 1), strict=True)])
    y0 = torch.cat([x, m.flatten(1), s[:, None]], 1)
    expected = fdefast.solve(flat, T, y0, alpha, **options)
    assert type(got) is State
    assert [y.shape for y in got] == [(3, 11, 2), (3, 11, 2, 2), (3, 11)]
    joined = torch.cat([y.reshape(3, 11, -1) for y in got], 2)
    torch.testing.assert_close(joined, expected)
    ours, theirs = (torch.autograd.grad(y.square().sum(), tensors) for y in (joined, expected))
    torch.testing.assert_close(ours, theirs)


def test_a_dict_may_be_nested_hold_numbers_and_come_back_in_another_order():
    def f(t, y):
        return {"rest": (-y["rest"][0], 0 * y["rest"][1]), "x": -y["x"]}

    y0 = {"x": 1.0, "rest": (T.new_ones(2, 3), 0.1)}
    y = fdefast.solve(f, T, y0, {"rest": 1.0, "x": 2.0}, dy0={"x": 1.0, "rest": 0.0})
    assert fdefast.last_path().compiled
    assert list(y) == ["x", "rest"]
    torch.testing.assert_close(y["x"], (T.cos() + T.sin()).expand(2, -1))
    torch.testing.assert_close(y["rest"][0], (-T).exp()[:, None].expand(2, -1, 3))
    assert (y["rest"][1] - 0.1).abs().max() < 1e-15


@pytest.mark.parametrize(
    ("shapes", "time"),
    [([(2,), (2,)], (2,)), ([(2, 3, 1), (2, 1, 4)], (2, 1, 1)), ([(2,), (2, 3, 4)], (2, 1))],
)
@pytest.mark.parametrize("native", [True, False])
def test_members_can_be_viewed_and_changed_in_place_and_t_suits_them(shapes, time, native):
    def f(t, y):
        assert t.shape == time
        return [x.view(-1).neg_().view_as(x) for x in y]

    y0 = tuple(leaves(*shapes))
    for y, start in zip(fdefast.solve(f, T, y0, 1.0, 0.01, native=native), y0, strict=True):
        torch.testing.assert_close(y.mul_(torch.e)[:, -1], start, rtol=1e-4, atol=0)


@pytest.mark.parametrize(
    ("y0", "shape"),
    [
        ((1.0, 2.0), (1, 11, 2)),
        ((torch.tensor(1.0), 2.0), (1, 11, 2)),
        (((1.0, 2.0), (3.0, 4.0)), (2, 11, 2)),
        ([torch.ones(3), torch.ones(3)], (2, 11, 3)),
    ],
)
def test_lists_and_tuples_of_numbers_are_one_tensor(y0, shape):
    assert fdefast.solve(lambda t, y: -y, T, y0, 0.5, 0.1).shape == shape


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"f": lambda t, y: y[0]}, "f's result must be a tuple of 2, as y0 is, not one Tensor"),
        ({"f": lambda t, y: y[:1]}, "not a tuple of 1"),
        ({"f": lambda t, y: (y[0], 0.0)}, r"f's result\[1\] must be a tensor, not float"),
        ({"f": lambda t, y: (y[0], y[1] * t)}, r"shape of y\[1\], \(2,\), not \(2, 2\)"),
        ({"f": lambda t, y: {"b": y["a"]}, "y0": {"a": 1}}, r"keys \['a'\].*keys \['b'\]"),
        ({"y0": (torch.ones(2), torch.ones(3))}, r"y0\[0\] has 2, y0\[1\] has 3"),
        ({"y0": [torch.ones(2), torch.ones(2, 3)]}, "pass a tuple or dict"),
        ({"y0": {}}, "y0 is empty"),
        ({"alpha": (0.5, 0.5, 0.5)}, "alpha must be a tuple of 2"),
        ({"alpha": torch.tensor([0.5, 0.6])}, "pass it in y0's structure"),
        ({"alpha": (0.5, 1.5)}, "needs the initial slope"),
    ],
)
def test_a_wrong_structure_is_named(changes, message):
    arguments = {"f": lambda t, y: y, "y0": (torch.ones(2, 3), torch.ones(2)), "alpha": 0.5}
    with pytest.raises((TypeError, ValueError), match=message):
        fdefast.solve(t=T, **arguments | changes)


def test_members_without_a_batch_share_no_axis():
    state = tuple(leaves((2, 3), (), (5,)))
    layout = Layout(state, batched=False)
    packed = layout.pack(state)
    assert packed.shape == (1, 12)
    torch.testing.assert_close(layout.spread("y0", state, torch.float64), packed)
    torch.testing.assert_close(layout.unpack(packed), state)
    history = layout.unpack(torch.stack([packed] * 4, 1))
    assert [x.shape for x in history] == [(4, 2, 3), (4,), (4, 5)]


def test_a_neural_fde_passes_structures_and_inputs_on():
    class Field(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(2, 2)

        def forward(self, t, y, u):
            return {"x": self.layer(y["x"]) + u, "cost": y["x"].square().sum(1)}

    model, u = fdefast.NeuralFDE(Field(), [0.6, 1.0], h=0.1), fdefast.Held(T)
    y = model(T + 1, {"x": T.new_ones(3, 2), "cost": 0}, u, t0=0)
    y0, alpha = {"x": torch.ones(3, 2), "cost": 0}, {"x": 0.6, "cost": 1.0}
    torch.testing.assert_close(y, fdefast.solve(model.f, T + 1, y0, alpha, 0.1, t0=0, u=u))
    y["cost"].sum().backward()
    assert model.order.grad.abs().min() > 0
