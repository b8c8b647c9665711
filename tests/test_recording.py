"""The compiled loop never gives another answer than calling f would."""

import functools
import itertools
import math
import operator
import random
import subprocess
import sys
import textwrap
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from problems import F64, assert_all_close, learnt, mlp, solved
from random_functions import ALL_STEPS, CPU_STEPS, Parts, random_function, random_mixture
from torch import nn

import fdefast
from fdefast._kernels import native as kernels
from fdefast._recording import Recorder


def lorenz(p, t, y):
    x, v, z = y[:, 0], y[..., 1], y[:, -1]
    return torch.stack([10 * p.k * (v - x), x * (2.8 - z) - v, x * v - 8 / 3 * z], dim=1) / 10


def unpacked(p, t, y):
    a, b, c = y.T
    return torch.stack((b, -a * p.v[0], a * c)).T


def filled(make):
    def f(p, t, y):
        out = make(y)
        out[:, 0] = y[:, 1]
        out[:, 1:] = -p.k * y[:, :2].sin()
        return out

    return f


def added_in_place(p, t, y):
    out = torch.zeros_like(y)
    out[:, 0] += y[:, 1]
    view = out[:, 1:]
    view -= y[:, :2] * t
    out[:, 2] = 0.5
    return out


def changes_its_arguments(p, t, y):
    t *= 2
    return y.mul_(-1).add_(t)


def builds_a_matrix(p, t, y):
    matrix = torch.zeros(3, 3, dtype=F64, device=y.device)
    matrix[0, 1], matrix[2, 0] = p.k, -1.0
    return y @ matrix


def densely_connected(p, t, y):
    features = [y]
    for _ in range(2):
        features.append(torch.cat(features, 1).sum(1, keepdim=True).tanh())
    return torch.cat(features, 1)[:, 2:]


def partly_constant(p, t, y):
    out = torch.empty(len(y), 3, dtype=F64, device=y.device)
    out[:, 2] = 1.0
    out[:, :2] = y[:, 1:]
    return out


def given_numbers(p, t, y):
    out = y * p.k
    out[:, 0].copy_(0)
    out[:, 1].copy_(0.1)
    return out


def logic_in_place(p, t, y):
    on = y > 0
    on &= t > 0.1
    on |= y < -0.4
    on ^= t > 0.2
    on[:, 0] = y[:, 1].floor()
    return on.logical_xor_(p.mask).logical_not_() * p.k - y


def doses(p, t, y):
    starts, sizes = y.new_tensor([0.02, 0.1, 0.2]), torch.tensor([3, 10, 1], device=y.device)
    is_on = (t >= starts) & (t < starts + 0.05)
    return (sizes * is_on + 2.5 * is_on).sum(1, keepdim=True) * is_on.any(1, keepdim=True) - y


COMPILED = {
    "given numbers": given_numbers,
    "logic in place": logic_in_place,
    "doses": doses,
    "flags filled with 2": lambda p, t, y: torch.full_like(y, 2, dtype=torch.bool) * y,
    "where between numbers": lambda p, t, y: (
        torch.where(t < 0.1, 1000.0, 0.0) * 0.003 + torch.where(y > 0, 0.1, -0.7) - y
    ),
    "comparisons as numbers": lambda p, t, y: (
        8 * (t <= 0.1) - (y > p.k).float() + (y < 0).to(y) + p.k * (t % 0.1 < 0.03) + 0.3 * (y > t)
    ),
    "integers": lambda p, t, y: (t // 0.05).long() % 2 - 2 * (t > p.v).all(1, True).int() - y,
    "heaviside": lambda p, t, y: torch.heaviside(t - 0.125, t.new_tensor(0.3)) - y,
    "Mittag-Leffler": lambda p, t, y: (
        fdefast.mittag_leffler(-y * y - t, p.k, 1 + p.v.tanh() / 2)
        - fdefast.mittag_leffler(-t, alpha=0.6)
        + fdefast.mittag_leffler(-1.5, 1 + y.tanh() / 2, beta=p.k) * fdefast.mittag_leffler(-p.k, 1)
    ),
    "module": lambda p, t, y: p.net(y),
    "time input": lambda p, t, y: p.timed(torch.cat([t, y], dim=-1)),
    "expanded time": lambda p, t, y: p.timed(torch.cat((y, t * torch.ones_like(y[:, :1])), 1)),
    "residual, tied": lambda p, t, y: p.net(y + p.net(y)) - y,
    "lorenz": lorenz,
    "unpacked": unpacked,
    "unbind": lambda p, t, y: torch.stack([x * i for i, x in enumerate(y.unbind(-1))][::-1], -1),
    "split": lambda p, t, y: torch.hstack(y.split([1, 2], 1)[::-1]),
    "zeros_like": filled(torch.zeros_like),
    "empty_like": filled(torch.empty_like),
    "clone": filled(torch.clone),
    "new_zeros": filled(lambda y: y.new_zeros(y.shape)),
    "zeros": filled(lambda y: torch.zeros(y.size(0), 3, dtype=y.dtype, device=y.device)),
    "empty": filled(lambda y: torch.empty(len(y), 3, dtype=y.dtype, device=y.device)),
    "empty, partly constant": partly_constant,
    "fill by keyword": lambda p, t, y: y.clone().fill_(value=2.0) - y,
    "operands by keyword": lambda p, t, y: (
        torch.where(condition=y > 0, input=torch.matmul(input=y, other=p.A), other=t)
        + y.where(condition=y.lt(other=t), other=p.v)
        + torch.dropout(input=y, p=0.5, train=False)
    ),
    "numpy's keywords": lambda p, t, y: (
        y.sum(axis=1, keepdims=True, dtype=F64)
        * torch.linalg.norm(torch.stack([y, t - y]), axis=0)
        * torch.softmax(y, axis=1)
        / 9
    ),
    "numpy's arrays": lambda p, t, y: (
        y[:, np.array([2, 0, 1])] * torch.from_numpy(np.arange(3.0)).to(y)
    ),
    "tensors as positions": lambda p, t, y: (
        y.roll(torch.tensor(1), 1)
        + y.select(1, p.index[1])[:, None] * t
        - y.narrow(1, p.index[1], 1)
    ),
    "normalize": lambda p, t, y: F.normalize(y, dim=1) @ F.normalize(p.A),
    "differences": lambda p, t, y: F.pad(y.diff(), (1, 0)) + torch.diff(y, 2, dim=1),
    "ellipsis": lambda p, t, y: torch.einsum(
        "...ij,...j->...i", p.A, torch.linalg.cross(y, y.cos())
    ),
    "cast of a view": lambda p, t, y: t.expand_as(y).double() * torch.as_tensor(y),
    "added in place": added_in_place,
    "changes its arguments": changes_its_arguments,
    "builds a matrix": builds_a_matrix,
    "densely connected": densely_connected,
    "identity": lambda p, t, y: y,
    "constant": lambda p, t, y: p.rows,
    "time alone": lambda p, t, y: (t**2).expand_as(y),
    "derived constants": lambda p, t, y: -p.k.exp() * y + F.softplus(p.v) @ p.A,
    "new constants": lambda p, t, y: (
        y * y.new_tensor([1, -2, 3]) + torch.tensor(0.5) * np.float64(2)
    ),
    "per row": lambda p, t, y: p.rows * y - p.rows[:, :1],
    "matrices": lambda p, t, y: y @ p.A - y.mm(p.A.T) + (p.A @ y.T).t() + (y @ p.v)[:, None],
    "column vectors": lambda p, t, y: (
        (p.A @ y.unsqueeze(-1)).squeeze(-1) + torch.addmm(p.v, y, p.A)
    ),
    "bmm": lambda p, t, y: torch.bmm(y[:, :, None] * p.A, y[:, :, None].sin()).flatten(1),
    "einsum": lambda p, t, y: torch.einsum("ij,bj,bk->bi", p.A, y, y.cos()) / 5,
    "cross": lambda p, t, y: torch.cross(y, y * p.v, dim=1),
    "stencil": lambda p, t, y: (
        y.roll(1, 1) - 2 * y + F.pad(y, (0, 1), value=0.3)[:, 1:] + y.flip(1)
    ),
    "indices": lambda p, t, y: y[:, p.index] - y[:, [1, 1, 2]] + y.index_select(1, p.index),
    "masks": lambda p, t, y: torch.where(p.mask, y, 1.0) + y.masked_fill(y < 0, 2) * p.mask,
    "switch": lambda p, t, y: (
        torch.where((t > 0.1) & ~(y >= 1) | (y == 5), -y, t) + (t <= 0.2).double()
    ),
    "remainders": lambda p, t, y: (
        y % p.k + t % 0.07 - 2 % (t + 0.3) + y.fmod(-p.k) + y.clone().remainder_(p.v)
    ),
    "whole quotients": lambda p, t, y: (
        torch.div(y, 0.3, rounding_mode="floor") / 9 + y.div(p.k, rounding_mode="trunc") * t
    ),
    "where method": lambda p, t, y: y.where(y > 0, t),
    "reductions": lambda p, t, y: (
        y.mean(1, keepdim=True) - y * y.norm(dim=1)[:, None] + y.sum(-1).view(-1, 1)
    ),
    "powers": lambda p, t, y: (
        (y**2 - y**3 + (1 + y * y) ** -0.7 + 2**y + t**p.k + y.abs() ** 1.5 + y**9.0 / 1e5) / 9
    ),
    "quotients": lambda p, t, y: 1 / (2 + y.cos()) - (1 - y) / (t + 1) + torch.add(y, t, alpha=2),
    "extremes": lambda p, t, y: (
        torch.max(y, p.v) + torch.minimum(y, t) + y.clamp(-0.5, 0.5) + y.clamp(min=p.k)
    ),
    "detach": lambda p, t, y: y.detach() * y - y.data * p.k,
    "layer norm": lambda p, t, y: F.layer_norm(y, (3,), p.v, p.v) + y.softmax(-1),
    "batch norm, eval": lambda p, t, y: F.batch_norm(y, p.v.detach(), p.v.detach().exp(), p.v),
    "dropout, eval": lambda p, t, y: F.dropout(y, 0.5, training=False) + F.dropout(y, 0.0),
    "no-op casts": lambda p, t, y: y.double().to(y.device).contiguous() * p.v.to(y),
}


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


class ReversedView(Reversed):
    @staticmethod
    def forward(ctx, x):
        return x


def without_grad(p, t, y):
    with torch.no_grad():
        scale = y.cos()
    return scale * y


def hooked(p, t, y):
    h = y * p.k
    h.register_hook(lambda gradient: 2 * gradient)
    return h


def by_autograd(p, t, y):
    return -torch.autograd.grad((y**4).sum() / 4, y, create_graph=True)[0]


def through_a_view_of_a_buffer(p, t, y):
    out = torch.zeros(y.shape, dtype=F64, device=y.device)
    out[:, 0].add_(y[:, 1] * (t[:, 0] > 0.1))
    return out


def detached_then_changed(p, t, y):
    h = y * 2
    old = h.detach()
    h += 1
    return old


def detached_in_place(p, t, y):
    h = y * p.k
    column = h[:, :1]
    return h.detach_() + column


def written_through(view):
    def f(p, t, y):
        out = y * p.k
        view(out)[0].mul_(2)
        return out

    return f


def autocast_inside(p, t, y):
    with torch.autocast(y.device.type, torch.bfloat16):
        return F.linear(y.float(), p.A.float())


def given_integers(p, t, y):
    out = y.clone()
    out[:, :2] = p.index[:2]
    return out


def filled_by_an_extension(p, t, y):
    out = torch.empty_like(y)
    with torch._C.DisableTorchFunction():
        out.data.copy_(t)
    return out - y


LIBRARY = torch.library.Library("recording_tests", "DEF")
LIBRARY.define("gelu(Tensor x) -> Tensor")
LIBRARY.impl("gelu", lambda x: x * (1.7 * x).sigmoid(), "CompositeImplicitAutograd")

CALLED = {
    "namesake of an op": lambda p, t, y: torch.ops.recording_tests.gelu(y),
    "filled by an extension": filled_by_an_extension,
    "given integers": given_integers,
    "tensor as an axis": lambda p, t, y: torch.stack([y, y * t], 1).transpose(
        torch.tensor(1), torch.tensor(1)
    )[:, 1],
    "view as a dtype": lambda p, t, y: y.view(F64) + t,
    "written through einsum": written_through(lambda x: torch.einsum("bi->ib", x)),
    "written through dropout": written_through(lambda x: F.dropout1d(x, training=False)),
    "detached in place": detached_in_place,
    "normalized as a whole": lambda p, t, y: F.normalize(y, dim=None),
    "bits of integers": lambda p, t, y: y * ((6 * (t > 0.1)) & 3),
    "large integers": lambda p, t, y: y * ((t * 99).long() * 6364136223846793005 % 3),
    "float32 sum": lambda p, t, y: (0.1 * (y > 0)).sum(1, keepdim=True) - y,
    "vmap": lambda p, t, y: torch.vmap(lambda row: (row * p.k).add_(1))(y),
    "numpy noise": lambda p, t, y: y * torch.from_numpy(np.array([random.random()])).to(y),
    "branch": lambda p, t, y: -y if t[0] < 0.1 else y,
    "item": lambda p, t, y: y * t[0].item(),
    "math": lambda p, t, y: y * math.sin(t[0]),
    "numpy": lambda p, t, y: y * torch.from_numpy(np.cos(t.cpu().numpy())).to(y),
    "no_grad": without_grad,
    "custom function": lambda p, t, y: Reversed.apply(y) * p.k,
    "custom view": lambda p, t, y: ReversedView.apply(y) * p.k,
    "tensor hook": hooked,
    "autograd": by_autograd,
    "dropout": lambda p, t, y: F.dropout(y, 0.3),
    "dropout of weights": lambda p, t, y: y @ F.dropout(p.A, 1e-3),
    "noise": lambda p, t, y: torch.randn_like(y) / 100 - y,
    "rare noise": lambda p, t, y: y * (torch.rand(()) < 0.9),
    "batch norm": lambda p, t, y: F.batch_norm(y, None, None, training=True),
    "graph": lambda p, t, y: p.graph @ y,
    "batch mean": lambda p, t, y: y.mean(0) - y,
    "first row": lambda p, t, y: y * y[0],
    "rows reversed": lambda p, t, y: y.flip(0),
    "unknown op": lambda p, t, y: torch.special.bessel_j0(t) * y,
    "mask": lambda p, t, y: y * y[y > 0].sum() / 9,
    "other dtype": lambda p, t, y: y.float().sin(),
    "autocast": autocast_inside,
    "sparse": lambda p, t, y: torch.sparse.mm(p.A.detach().to_sparse(), y.T).T,
    "view of a buffer": through_a_view_of_a_buffer,
    "detached, then changed": detached_then_changed,
    "largest": lambda p, t, y: y - y.max(1, keepdim=True).values,
}


def assert_same_as_calling(make_f, y0, tensors, compiled, tolerance=1e-11):
    results = []
    for native in (False, None, None):  # the second recording may lean on the first
        torch.manual_seed(1)
        random.seed(1)
        results.append(solved(make_f(), y0, tensors, native=native))
        if native is None:
            assert fdefast.last_path().compiled is compiled, fdefast.last_path()
            assert_all_close(results[-1], results[0], tolerance)


@pytest.mark.parametrize("batch", [1, 3, 21])
@pytest.mark.parametrize("name", COMPILED)
def test_ordinary_code_is_compiled(device, name, batch):
    p, y0 = Parts(batch, device), torch.randn(batch, 3, dtype=F64, device=device) / 2
    compiled = name != "Mittag-Leffler" or device.type == "cpu"
    assert_same_as_calling(lambda: lambda t, y: COMPILED[name](p, t, y), y0, p.tensors, compiled)


@pytest.mark.parametrize("name", CALLED)
def test_other_code_is_called(device, name):
    p, y0 = Parts(3, device), torch.randn(3, 3, dtype=F64, device=device) / 2
    tolerance = 1e-6 if name in ("other dtype", "autocast") else 1e-11
    assert_same_as_calling(
        lambda: lambda t, y: CALLED[name](p, t, y), y0, p.tensors, False, tolerance
    )
    with pytest.raises(ValueError, match="native=True"):
        solved(lambda t, y: CALLED[name](p, t, y), y0, native=True)


@pytest.mark.parametrize("dtype", [torch.float32, F64])
@pytest.mark.parametrize("width", range(1, 8))
def test_narrow_rows_enter_and_leave_a_tile_unchanged(monkeypatch, width, dtype):
    y0 = torch.randn(64, width, dtype=dtype)
    for isa in kernels.instruction_sets():
        monkeypatch.setattr(kernels, "instruction_set", lambda isa=isa: isa)
        assert_same_as_calling(lambda: lambda t, y: -y, y0, [], True, 1e-5)


def test_the_reason_names_the_op_in_the_way():
    with pytest.raises(ValueError, match="bessel_j0"):
        solved(lambda t, y: torch.special.bessel_j0(y), torch.ones(1), native=True)


def test_one_trajectory_may_be_indexed_as_a_vector():
    A = learnt(torch.randn(3, 3))

    def f(t, y):
        return (A @ y[0] - y.mean() * t[0, 0] + torch.stack([y[0, 1], y[0][2], y.norm()]))[None]

    assert_same_as_calling(lambda: f, torch.randn(1, 3, dtype=F64), [A], True)


def test_autograd_inside_f_equals_the_derivative_written_out():
    y0 = torch.randn(2, 3, dtype=F64) / 2
    assert_all_close(
        solved(lambda t, y: by_autograd(None, t, y), y0), solved(lambda t, y: -(y**3), y0)
    )


FUNCTIONS = [
    *(nn.ReLU(), nn.ReLU(inplace=True), nn.LeakyReLU(0.2), nn.ELU(), nn.ELU(0.5), nn.SELU()),
    *(nn.CELU(2.0), nn.GELU(), nn.GELU("tanh"), nn.SiLU(), nn.Mish(), nn.Softplus(), nn.Tanh()),
    *(nn.Softplus(2, 5), nn.Sigmoid(), nn.LogSigmoid(), nn.Softsign(), nn.Tanhshrink()),
    *(nn.Hardtanh(), nn.ReLU6(), nn.Hardswish(), torch.sin, torch.cos, torch.erf, torch.abs),
    *(torch.exp, torch.expm1, torch.sinh, torch.cosh, torch.floor, torch.ceil, torch.sign),
    *(torch.square, torch.exp2, torch.special.expit, torch.tan),
    *(torch.round, torch.trunc, torch.frac),
]
OF_POSITIVES = [
    torch.log,
    torch.log1p,
    torch.log2,
    torch.log10,
    torch.sqrt,
    torch.rsqrt,
    torch.reciprocal,
]


@pytest.mark.parametrize("dtype", [torch.float32, F64])
@pytest.mark.parametrize(
    "function", FUNCTIONS + OF_POSITIVES, ids=lambda x: getattr(x, "__name__", str(x))
)
def test_functions_and_their_slopes_equal_torchs(monkeypatch, device, function, dtype):
    x = torch.cat([torch.logspace(-12, 1.4, 300, dtype=F64), torch.tensor([1.0, 6.0])])
    x = x if function in OF_POSITIVES else torch.cat([x, -x, torch.zeros(1)])
    x = learnt(x.to(dtype), device, dtype)
    exact = function(x.cpu().double() + 0)  # some of torch's CUDA functions have float constants
    (exact_slope,) = torch.autograd.grad(exact.sum(), x)
    for isa in kernels.instruction_sets() if device.type == "cpu" else [None]:
        monkeypatch.setattr(kernels, "instruction_set", lambda isa=isa: isa)
        # One Euler step of 1 from 0, with a steady input, gives f itself.
        options = {"method": "euler", "u": x.expand(2, -1), "native": True}
        y = fdefast.solve(lambda t, y, u: function(u), [0, 1], 0 * x.detach(), 1, **options)[0, 1]
        (slope,) = torch.autograd.grad(y.sum(), x)
        eps = torch.finfo(dtype).eps
        torch.testing.assert_close(y.cpu().double(), exact, rtol=30 * eps, atol=10 * eps)
        torch.testing.assert_close(slope, exact_slope, rtol=50 * eps, atol=50 * eps)


def compiled_values(function, *columns, native=True):
    """function(*columns) from the compiled loop, as one Euler step of 1 from 0."""

    def f(t, y, u):
        return function(*u.chunk(len(columns), 1))

    options = {"method": "euler", "u": torch.cat(columns).expand(2, -1), "native": native}
    return fdefast.solve(f, [0, 1], torch.zeros_like(columns[0]), 1, **options)[0, 1]


@pytest.mark.parametrize("dtype", [torch.float32, F64])
@pytest.mark.parametrize(
    "function",
    [operator.mod, operator.floordiv, torch.fmod, lambda a, b: (a / 2).round() + b.frac()],
)
def test_remainders_and_quotients_equal_torchs_to_the_bit(monkeypatch, device, function, dtype):
    sizes = torch.tensor([1e-9, 0.1, 0.3, 0.7, 1, 3, 5, 24, 48, 168, 3610, 140799, 1e9, 3e20])
    numbers = torch.cat([sizes.double(), -sizes.double(), torch.tensor([0.1, 0.3], dtype=F64)])
    numbers = torch.cat([numbers, torch.randn(20, dtype=F64)]).to(device, dtype)
    a, b = torch.cartesian_prod(torch.cat([numbers, 0 * numbers[:1]]), numbers).T
    for isa in kernels.instruction_sets() if device.type == "cpu" else [None]:
        monkeypatch.setattr(kernels, "instruction_set", lambda isa=isa: isa)
        assert torch.equal(compiled_values(function, a, b), function(a, b))


@pytest.mark.parametrize("dtype", [torch.float32, F64])
def test_functions_are_whole_where_torchs_are(monkeypatch, dtype):
    n = torch.arange(-20.0, 21, dtype=dtype)
    cases = [
        (torch.log10, torch.tensor([float(f"1e{k}") for k in range(-20, 21)], dtype=dtype)),
        (torch.log2, 2**n),
        (torch.exp2, n),
        (lambda x: 10**x, n.clamp(max=4)),
        (lambda x: x**1.5, n**2),
        (lambda x: 49 / x, 49 / (n.abs() + 1)),
    ]
    for isa, (function, x) in itertools.product(kernels.instruction_sets(), cases):
        monkeypatch.setattr(kernels, "instruction_set", lambda isa=isa: isa)
        assert torch.equal(compiled_values(function, x).floor(), function(x).floor())


@pytest.mark.parametrize(
    "function",
    [
        lambda x, low, high: x.clamp(0, 1) + 2 * x.clip(max=-1) + 4 * x.clamp(1, 1),
        lambda x, low, high: x.clamp_min(0) + 2 * x.clamp_max(1) + 4 * x.clamp(1, 0),
        lambda x, low, high: x.clamp_min(low) + 2 * x.clamp_max(high),
        lambda x, low, high: x.clamp(min=low) + 2 * x.clone().clamp_(max=high),
        lambda x, low, high: x.clamp(low, high),
        lambda x, low, high: x.clamp(torch.tensor(0.0)) + 2 * x.clamp(0.0, torch.tensor(1.0)),
        lambda x, low, high: F.hardtanh(x) + 2 * F.relu6(6 * x) + 4 * F.hardswish(3 * x),
        lambda x, low, high: F.celu(x, 2.0) + F.normalize(x[..., None], dim=2, eps=1)[..., 0],
    ],
)
def test_slopes_at_bounds_are_those_of_the_running_torch(function):
    points = learnt(torch.cartesian_prod(*[torch.tensor([-1.0, 0, 1])] * 3).T)
    results = [compiled_values(function, *points), function(*points[:, None])[0]]
    assert_all_close(*([x, *torch.autograd.grad(x.sum(), points)] for x in results))


@pytest.mark.parametrize("bound", [math.nan, torch.tensor([0.0, math.nan])])
@pytest.mark.parametrize("side", ["min", "max"])
def test_a_nan_bound_is_not_ignored(bound, side):
    with pytest.raises(fdefast.SolverError):
        solved(lambda t, y: y.clamp(**{side: bound}), torch.ones(2), native=True)


@pytest.mark.parametrize("dtype", [torch.float32, F64])
def test_mittag_leffler_of_many_arguments_is_the_function_itself(dtype):
    z, alpha, beta = columns = learnt(torch.rand(3, 601), dtype=dtype)

    def function(z, alpha, beta):
        varying = fdefast.mittag_leffler(3 - 30 * z, 0.8 + alpha, 2 * beta)
        return varying + fdefast.mittag_leffler(-z, 0.5)

    results = [compiled_values(function, z, alpha, beta), function(z, alpha, beta)]
    pairs = [[x, *torch.autograd.grad(x.sum(), columns)] for x in results]
    assert_all_close(*pairs, 50 * torch.finfo(dtype).eps)


def test_an_order_that_leaves_mittag_lefflers_range_is_an_error():
    with pytest.raises(fdefast.SolverError):
        solved(lambda t, y: fdefast.mittag_leffler(-y, 9.5 + 9 * t), torch.ones(1), native=True)


@pytest.mark.parametrize("dtype", [torch.float32, F64])
def test_random_mixtures_of_dtypes_equal_torch_to_the_bit(dtype):
    x = torch.cat([torch.arange(-30, 30, dtype=F64) / 10, 9 * torch.randn(68, dtype=F64)]).to(dtype)
    compiled = 0
    for seed in range(100):
        function = random_mixture(random.Random(seed), x)
        ours = compiled_values(function, x, native=None)
        assert torch.equal(ours, function(x[None])[0].to(dtype)), seed
        compiled += fdefast.last_path().compiled
    assert compiled > 50  # the others are rare ops on booleans and integers


def recorded(f):
    recorder, y = Recorder(), torch.ones(1, 2)
    recorder.call(f, [torch.zeros(1, 1), y.clone()])
    if recorder.needs_second_call():
        recorder.call(f, [torch.ones(1, 1), y.clone()])
    return recorder.recorded(y)


@pytest.mark.parametrize(
    ("f", "switches", "kinks"),
    [
        (lambda t, y: y * (t % 24 < 1), ["remainder", "less"], []),
        (lambda t, y: (t // 2).ceil() * y.relu(), ["floor_divide", "floor"], ["relu"]),
        (lambda t, y: y.sign() + y.abs(), ["less", "less"], ["abs"]),
        (lambda t, y: F.leaky_relu(y) + t.maximum(y), [], ["less"] * 3),
        (lambda t, y: F.leaky_relu(y) * (y > 0), ["less"], []),
        (lambda t, y: y.softmax(1) + F.softplus(y) + F.mish(y), [], []),
        (lambda t, y: F.softplus(y, threshold=1), ["less"], []),
        (lambda t, y: (t > 1, y.abs(), -y)[2], [], []),
    ],
)
def test_the_graph_lists_where_f_may_jump_and_where_it_bends(f, switches, kinks):
    graph = recorded(f).program.graph
    assert [value.op for value in graph.switches] == switches
    assert [value.op for value in graph.kinks] == kinks


def test_the_time_of_a_switch_stays_attached_among_the_originals():
    rate, start, ignored = (learnt(0.5, dtype=torch.float32) for _ in range(3))
    made = recorded(lambda t, y: rate * y * (t > start) + (y * ignored).detach())
    assert [x.requires_grad for x in made.tensors] == [True, False, False]
    assert [x.requires_grad for x in made.originals] == [True, True, False]


def test_modules_as_people_set_them_up(device):
    first, second = nn.Linear(3, 3), nn.Linear(3, 3, bias=False)
    second.weight = first.weight
    normed = nn.utils.parametrizations.weight_norm(nn.Linear(3, 8))
    frozen = nn.Linear(4, 3).requires_grad_(False)
    layers = (
        first,
        nn.PReLU(3),
        second,
        nn.LayerNorm(3),
        normed,
        nn.GLU(),
        nn.Dropout().eval(),
        frozen,
    )
    net = nn.Sequential(*layers).to(device, F64)
    first.register_forward_hook(lambda module, inputs, output: output * 2)
    tensors = [x for x in net.parameters() if x.requires_grad]
    y0 = torch.randn(5, 3, dtype=F64, device=device)
    assert_same_as_calling(lambda: lambda t, y: net(y), y0, tensors, True)


def test_weights_changed_or_replaced_between_solves_are_seen():
    net, y0 = mlp(3, 4, 3), torch.randn(2, 3, dtype=F64)
    changes = [
        lambda: net[0].weight.data.mul_(2),
        lambda: setattr(net[2], "weight", nn.Parameter(torch.randn(3, 4, dtype=F64))),
        lambda: net[0].bias.requires_grad_(False),
        lambda: net.__setitem__(1, nn.ReLU()),
    ]
    for change in changes:
        solved(lambda t, y: net(y), y0, native=True)
        change()
        tensors = [x for x in net.parameters() if x.requires_grad]
        results = [solved(lambda t, y: net(y), y0, tensors, native=n) for n in (True, False)]
        assert_all_close(*results)


def test_a_backward_hook_on_a_module_takes_effect():
    net = mlp(3, 4, 3)
    net[0].register_full_backward_hook(lambda module, gradients, _: (gradients[0] * 3,))
    assert_same_as_calling(
        lambda: lambda t, y: net(y), torch.randn(2, 3, dtype=F64), list(net.parameters()), False
    )


def counting():
    count = itertools.count()
    return lambda t, y: -y * (1 + next(count) * 1e-9)


def counting_in_a_tensor():
    count = torch.zeros(())

    def f(t, y):
        count.data.add_(1)
        return -y * count / 40

    return f


def counting_into_new_tensors():
    count = itertools.count()
    return lambda t, y: -y * torch.tensor(next(count) / 40)


def replacing_its_data():
    rate = torch.ones(3, dtype=F64)

    def f(t, y):
        rate.data = rate.data * 0.9
        return -y * rate

    return f


def counting_in_an_array():
    count = np.zeros(3)

    def f(t, y):
        count[:] += 0.1
        return torch.from_numpy(count) - y

    return f


def remembering():
    last = [0]

    def f(t, y):
        value, last[0] = last[0] - y, y / 2
        return value

    return f


def scripted():
    with warnings.catch_warnings(action="ignore"):  # TorchScript is deprecated
        hidden = torch.jit.trace(torch.sin, torch.ones(1))
    return lambda t, y: 2 * hidden(y * t) + t


def script(source):
    return torch.jit.CompilationUnit(source + "\n").f


def scripted_in_place():
    hidden = script("def f(x):\n    return x.sin_()")
    return lambda t, y: hidden(t * 9) - y


def scripted_branch():
    return script("def f(t, y):\n    return y if bool(t[0, 0] < 0.1) else -y")


def python_noise():
    return lambda t, y: -y * random.random()


@pytest.mark.parametrize(
    "make_f",
    [
        counting,
        counting_in_a_tensor,
        counting_into_new_tensors,
        remembering,
        counting_in_an_array,
        replacing_its_data,
        scripted,
        scripted_in_place,
        scripted_branch,
        python_noise,
    ],
)
def test_state_and_hidden_code_make_f_be_called(make_f):
    assert_same_as_calling(make_f, torch.ones(2, 3, dtype=F64), [], False)


def schedule_in_a_closure():
    calls = 0

    def f(t, y):
        nonlocal calls
        calls += 1
        return -y if calls < 30 else -2 * y

    return f


def schedule_in_a_list():
    calls = [0]

    def rate():
        calls[0] += 1
        return 1.0 + calls[0] // 30

    return lambda t, y: -rate() * y


def schedule_in_a_default():
    def f(t, y, seen=[]):  # noqa: B006
        seen.append(None)
        out = -y
        out[:, 0] = len(seen) // 30
        return out

    return f


class Scheduled(nn.Module):
    calls = 0

    @property
    def rate(self):
        return 1 if self.calls < 30 else 2

    def forward(self, y):
        self.calls += 1
        return -self.rate * y


def schedule_in_a_module():
    net = nn.Sequential(nn.Tanh(), Scheduled())
    return lambda t, y: net(y)


def schedule_in_an_iterator():
    rates = itertools.chain([1] * 30, itertools.repeat(2))
    return lambda t, y: -next(rates) * y


def rare_python_noise():
    return lambda t, y: -y if random.random() < 0.9 else y


@pytest.mark.parametrize(
    "make_f",
    [
        schedule_in_a_closure,
        schedule_in_a_list,
        schedule_in_a_default,
        schedule_in_a_module,
        schedule_in_an_iterator,
        rare_python_noise,
    ],
)
def test_an_f_that_changes_only_later_is_called(make_f):
    y0 = torch.ones(2, 3, dtype=F64)
    solved(lambda t, y: -y, y0)  # whose recording the first calls repeat
    assert_same_as_calling(make_f, y0, [], False)
    assert "Python state" in fdefast.last_path().reason


class Counted(nn.Module):
    def __init__(self):
        super().__init__()
        self.evaluations, self.log, self.totals, self.ticks = 0, [], {"f": 0}, itertools.count()

    def forward(self, t, y):
        self.evaluations += 1
        self.totals["f"] += len(y)
        self.totals["f"] = self.totals["f"] + 1
        next(self.ticks)
        return self.log.append(None) or -y

    def report(self):
        return self.evaluations


def test_an_f_that_merely_counts_its_calls_is_compiled():
    f = Counted()
    for _ in range(3):
        solved(f, torch.ones(1), native=True)
    assert f.report() == len(f.log) < 9


def test_a_change_that_the_code_does_not_show_is_an_error():
    calls = itertools.count()
    hidden = functools.lru_cache(0)(lambda: next(calls) < 2).__call__  # as state in an extension
    with pytest.raises(RuntimeError, match="native=False"):
        solved(lambda t, y: -y if hidden() else y, torch.ones(1))


def test_a_failure_of_torch_compile_does_not_stop_f_being_compiled():
    code = """
        import torch, fdefast
        try:
            torch.compile(lambda x: print(x), fullgraph=True, backend="eager")(torch.ones(1))
        except Exception:
            fdefast.solve(lambda t, y: -y, [0, 1], torch.ones(1), 0.7, 0.1, native=True)
        else:
            raise AssertionError("torch.compile should have failed")
    """
    subprocess.run([sys.executable, "-c", textwrap.dedent(code)], check=True)


def test_tensors_that_autograd_would_not_reach_get_no_gradient():
    used, unused, detached, threshold, floored, written = tensors = [learnt(0.5) for _ in range(6)]

    def f(t, y):
        _ = y * unused
        out = (y * detached).detach() * used + (y > threshold) + (y * floored).floor()
        return out * written

    def in_place(t, y):
        out = y * used
        out[:, 0].mul_(written)
        return out * (y > threshold)

    for function in (f, in_place):
        missing = []
        for native in (False, True, True):
            y = fdefast.solve(function, [0, 1], torch.ones(2, dtype=F64), 0.7, 0.1, native=native)
            gradients = torch.autograd.grad(y.sum(), tensors, allow_unused=True)
            missing.append([gradient is None for gradient in gradients])
        assert missing[0] == missing[1] == missing[2]


def test_float64_thresholds_are_not_rounded_to_a_float32_state():
    knots = torch.tensor([0.1, 0.3, 0.7], dtype=F64)
    results = [
        fdefast.solve(
            lambda t, y: torch.where(t > knots, y, -y), [0, 1], torch.ones(3), 0.7, 0.05, native=n
        )
        for n in (None, False)
    ]
    torch.testing.assert_close(*results)


def test_a_new_number_needs_no_new_program():
    from fdefast._recording.translate import translate

    solved(lambda t, y: -0.5 * y.sin(), torch.ones(1))
    before = translate.cache_info().misses
    results = [solved(lambda t, y: -0.75 * y.sin(), torch.ones(1), native=n) for n in (True, False)]
    assert translate.cache_info().misses == before
    assert_all_close(*results, 1e-6)


def test_a_huge_network_is_left_to_torch_where_that_is_faster(device):
    net, before = mlp(2, 2000, 2000, 2).to(device), torch.get_num_threads()
    torch.set_num_threads(8)
    try:
        with torch.no_grad():
            fdefast.solve(
                lambda t, y: net(y), [0, 1], torch.ones(2, dtype=F64, device=device), 1, 0.5
            )
    finally:
        torch.set_num_threads(before)
    assert "faster" in fdefast.last_path().reason


@pytest.mark.parametrize("seed", range(40))
def test_randomly_composed_functions_agree_with_the_plain_call(device, seed):
    choose = random.Random(seed)
    batch = choose.choice([1, 2, 9, 33, 600])
    p = Parts(batch, device)
    f = random_function(choose, p, CPU_STEPS if device.type == "cpu" else ALL_STEPS)
    y0 = torch.randn(3, batch, dtype=F64, device=device).T
    assert_same_as_calling(lambda: f, y0, p.tensors, True)
