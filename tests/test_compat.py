"""fdefast.compat against FDEint itself."""

import inspect

import pytest
import torch
from problems import F64, assert_all_close, learnt, mlp, with_gradients

import fdefast
from fdefast.compat import FDEint, get_outputs

peer = pytest.importorskip("FDEint")


def test_the_signature_is_fdeints():
    def described(function):
        return [
            (p.name, p.default, p.kind) for p in inspect.signature(function).parameters.values()
        ]

    assert described(FDEint) == described(peer.FDEint)
    assert described(get_outputs) == described(peer.get_outputs)


@pytest.mark.parametrize("dtype", [torch.float32, F64])
@pytest.mark.parametrize(
    "options",
    [
        {"t": torch.linspace(0, 1, 101)},
        {"t": torch.linspace(0, 1, 31, dtype=F64)[:, None], "h": 0.013},
        {"t": torch.tensor([[1, 1.1, 1.35], [1, 1.2, 1.25]])[..., None], "h": torch.tensor([0.05])},
        {"t": torch.arange(3), "h": 0.1, "u": torch.tensor([1.0, 0, 2])},
        {"t": torch.arange(3), "h": 0.1, "u": torch.tensor([[1.0, 0, 2], [3, 1, 0]])},
        {"t": torch.tensor([0, 0.3, 0.4]), "u_fn": torch.cos},
    ],
)
def test_results_and_internals_are_fdeints(device, options, dtype):
    net = mlp(2, 8, 2).to(device, dtype)
    y0, alpha = learnt(torch.randn(2, 2), device), learnt([0.7], device, torch.float32)

    def f(t, y, u=0):
        return net(y) + t * u

    results = []
    for solver in (FDEint, peer.FDEint):
        y, times, states = solver(
            f, y0=y0, alpha=alpha, dtype=dtype, return_internals=True, **options
        )
        assert y.dtype is times.dtype is dtype
        results.append([*with_gradients(y, [y0, *net.parameters()]), times, states.detach()])
    assert_all_close(*results, 1e-11 if dtype is F64 else 2e-4)
    wanted = (times[:, :1] + torch.rand(2, 5).to(times))[..., None]
    assert_all_close(
        [get_outputs(states, times, wanted)], [peer.get_outputs(states, times, wanted)], 1e-6
    )


def test_a_long_step_shrinks_with_a_warning():
    arguments = (lambda t, y: -y, torch.tensor([0, 0.1, 1]), torch.ones(1), 0.5)
    with pytest.warns(UserWarning, match="reduced"):
        assert torch.equal(FDEint(*arguments, h=0.5), FDEint(*arguments))


def test_garbage_becomes_an_error():
    arguments = (lambda t, y: -50 * y, torch.linspace(0, 3, 500), torch.ones(1), 0.5)
    assert not peer.FDEint(*arguments).isfinite().all()
    with pytest.raises(fdefast.SolverError):
        FDEint(*arguments)
