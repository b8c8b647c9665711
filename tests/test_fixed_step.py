"""Values and gradients of "pece" and "euler", compiled and called."""

import gc
import math
import weakref

import numpy as np
import pytest
import torch
from problems import F64, assert_all_close, learnt, mlp, relaxation, solved, with_gradients
from torch.autograd.functional import jacobian
from torch.utils.checkpoint import checkpoint

import fdefast
from fdefast import solve
from fdefast._kernels import native as kernels
from fdefast._kernels import program
from fdefast._solver import explicit

paths = pytest.mark.parametrize("native", [True, False])
methods = pytest.mark.parametrize("method", ["pece", "euler"])


def decay(t, y):
    return -y


@paths
@pytest.mark.parametrize("alpha", [0.3, 0.6, 0.9, 1.0, 1.5])
@methods
def test_the_error_falls_at_the_order_of_the_method(device, native, method, alpha):
    exact, counts = relaxation(alpha, 1, 1), [64, 128, 256, 512]
    y0 = torch.ones(1, dtype=F64, device=device)
    options = {"method": method, "native": native, "dy0": 0}
    errors = [
        abs(solve(decay, [0, 1], y0, alpha, 1 / n, **options)[0, -1].item() - exact) for n in counts
    ]
    slope = -np.polyfit(np.log(counts), np.log(errors), 1)[0]
    assert slope == pytest.approx(min(2, 1 + alpha) if method == "pece" else 1, abs=0.2)


@paths
@methods
def test_the_gradient_of_the_order_is_the_exact_solutions(device, native, method):
    alpha = learnt(0.6, device)
    y = solve(
        decay,
        [0, 1],
        torch.ones(1, dtype=F64, device=device),
        alpha,
        1e-3,
        method=method,
        native=native,
    )
    y[0, -1].backward()
    tolerance = 1e-5 if method == "pece" else 3e-4
    assert y[0, -1].item() == pytest.approx(0.4133273409431063, abs=tolerance)
    assert alpha.grad.item() == pytest.approx(-0.140533982793533, abs=3 * tolerance)


@paths
@methods
@pytest.mark.parametrize(
    "alpha", [0.7, [0.4, 1.3], [[0.5], [0.9]]], ids=["one", "component", "sample"]
)
def test_gradcheck_passes_for_every_input(device, native, method, alpha):
    t = torch.tensor([0, 0.13, 0.2, 0.5], dtype=F64)

    def trajectory(y0, dy0, alpha, u, weight, bias, rate):
        def f(t, y, u):
            return torch.tanh(torch.nn.functional.linear(y, weight, bias)) * u - rate * t * y

        return solve(f, t, y0, alpha, 0.027, method=method, u=u, dy0=dy0, native=native)

    shapes = [(2, 2), (2, 2), None, (2, 4, 1), (2, 2), (2,), ()]
    inputs = [learnt(alpha if shape is None else torch.randn(shape), device) for shape in shapes]
    assert torch.autograd.gradcheck(trajectory, inputs, fast_mode=True, nondet_tol=1e-13)


@paths
@pytest.mark.parametrize("alpha", [0.2, 0.8, 1.0])
@pytest.mark.parametrize("batch", [1, 3, 37])
@pytest.mark.parametrize("times", ["even", "uneven", "per sample"])
def test_results_equal_fdeints(device, native, alpha, batch, times):
    peer = pytest.importorskip("FDEint").FDEint
    net = mlp(6, 19, 3).to(device)
    t = torch.linspace(0.5, 1.5, 41, dtype=F64)
    if times != "even":
        t = 0.5 + (
            0.03 + torch.rand(batch if times == "per sample" else 1, 12, dtype=F64) / 9
        ).cumsum(1)
        t[:, 0] = 0.4
    y0, order = learnt(torch.randn(batch, 3), device), learnt(alpha, device)
    u = learnt(torch.randn(batch, t.shape[-1], 2), device)
    tensors = [y0, order, u, *net.parameters()]

    def f(t, y, u):
        return net(torch.cat([t, y, u], 1))

    ours = solve(f, t, y0, order, 0.025, u=u, native=native)
    theirs = peer(f, t, y0, order, 0.025, dtype=F64, u=u)
    assert_all_close(with_gradients(ours, tensors), with_gradients(theirs, tensors), 1e-10)


@methods
@pytest.mark.parametrize("dtype", [torch.float32, F64])
@pytest.mark.parametrize("isa", ["avx512", "avx2", "neon", "baseline"])
def test_every_instruction_set_agrees_with_plain_torch(monkeypatch, isa, dtype, method):
    if isa not in kernels.instruction_sets():
        pytest.skip(f"this machine cannot run {isa}")
    monkeypatch.setattr(kernels, "instruction_set", lambda: isa)
    for batch, widths in [
        (1, (3, 131, 37, 3)),
        (2, (1, 10, 1)),
        (45, (5, 67, 33, 5)),
        (7, (19, 19)),
    ]:
        net, y0 = mlp(*widths), torch.randn(batch, widths[0], dtype=F64)
        options = {"tensors": list(net.parameters()), "steps": 37, "method": method}
        with monkeypatch.context() as patch:
            patch.setattr(explicit, "has_kernels", lambda device: False)
            expected = solved(lambda t, y, net=net: net(y) * t.cos(), y0, **options)
        net.to(dtype)
        for native in (True, False):
            actual = solved(
                lambda t, y, net=net: net(y) * t.cos(), y0.to(dtype), native=native, **options
            )
            assert_all_close(actual, expected, 1e-11 if dtype is F64 else 3e-5)


@pytest.mark.parametrize("batch", [1, 50, 700])
@pytest.mark.parametrize("tape_bytes", [0, 1e9], ids=["recomputed", "taped"])
@pytest.mark.parametrize("threads", [1, 3])
def test_threads_and_the_tape_do_not_change_gradients(
    monkeypatch, device, batch, tape_bytes, threads
):
    monkeypatch.setattr(program, "_TAPE_BYTES", {False: tape_bytes, True: tape_bytes})
    net, y0 = mlp(4, 40, 24, 4).to(device), torch.randn(batch, 4, dtype=F64, device=device)
    options = {"tensors": list(net.parameters()), "steps": 150}
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        first, again = (solved(lambda t, y: net(y), y0, native=True, **options) for _ in range(2))
    finally:
        torch.set_num_threads(before)
    assert_all_close(first, again, 0)
    assert_all_close(first, solved(lambda t, y: net(y), y0, native=False, **options))


@pytest.mark.parametrize("widths", [(1, 10, 1), (2, 7, 2), (3, 9, 5, 3)])
@pytest.mark.parametrize(("method", "tolerance"), [("pece", 1e-11), ("adaptive", 1e-7)])
def test_a_large_batch_of_tiny_systems_runs_in_wide_tiles(widths, method, tolerance):
    net, y0 = mlp(*widths), torch.randn(1003, widths[0], dtype=F64)
    options = {"tensors": list(net.parameters()), "method": method}
    compiled, called = (solved(lambda t, y: net(y), y0, native=x, **options) for x in (True, False))
    assert_all_close(compiled, called, tolerance)


def test_float32_errors_do_not_climb_as_steps_shrink(device):
    y0, exact = torch.ones(1, device=device), relaxation(0.8, 1, 1)
    for count in (500, 16_000, 1_000_000):
        assert solve(decay, [0, 1], y0, 0.8, 1 / count)[0, -1].item() == pytest.approx(
            exact, abs=2e-6
        )


def test_float32_gradients_keep_their_digits_over_a_million_steps():
    gradients = []
    for dtype in (torch.float32, F64):
        net = mlp(2, 3, 2).to(dtype)
        torch.nn.utils.vector_to_parameters(torch.arange(17, dtype=dtype).cos(), net.parameters())
        alpha, rate = learnt(0.8, dtype=dtype), learnt(0.5, dtype=dtype)
        y = solve(lambda t, y: net(y) - rate * y, [0, 1], torch.ones(2, dtype=dtype), alpha, 1e-6)  # noqa: B023
        gradients.append(with_gradients(y, [alpha, rate, *net.parameters()]))
    assert_all_close(*gradients, 1e-5)


@paths
def test_orders_per_component_and_sample_equal_separate_solves(device, native):
    alpha = 0.2 + 0.8 * torch.rand(19, 3, dtype=F64, device=device)
    y0 = torch.randn_like(alpha)
    y = solve(decay, [0, 0.5, 1], y0, alpha, 0.01, native=native)
    for row, column in [(0, 0), (7, 1), (18, 2)]:
        alone = solve(decay, [0, 0.5, 1], y0[row, column], alpha[row, column], 0.01)
        assert_all_close([y[row, :, column]], [alone.flatten()])


@paths
def test_the_initial_slope_enters_only_above_order_one(device, native):
    y0 = torch.zeros(2, dtype=F64, device=device)
    y = solve(decay, [0, 1], y0, [1.5, 0.5], 1e-3, dy0=[1.0, 1.0], native=native)
    assert y[0, -1].tolist() == pytest.approx([relaxation(1.5, 1, 1, beta=2), 0], abs=1e-6)


@paths
def test_axes_of_equal_size_are_not_confused(device, native):
    net, y0 = mlp(3, 3).to(device), torch.randn(3, 3, dtype=F64, device=device)
    t = torch.tensor([[0, 0.1, 0.3], [0, 0.2, 0.25], [0, 0.05, 0.3]], dtype=F64)
    u = torch.randn(3, 3, 3, dtype=F64, device=device)

    def f(t, y, u):
        return net(y) + t * u

    together = solve(f, t, y0, 0.6, 0.05, u=u, native=native)
    apart = [solve(f, t[i], y0[i], 0.6, 0.05, u=u[i], native=native)[0] for i in range(3)]
    assert_all_close(together, apart)


@paths
def test_states_may_have_several_axes(device, native):
    net, y0 = mlp(5, 7, 5).to(device), torch.randn(2, 3, 5, dtype=F64, device=device)

    def f(t, y):
        assert t.shape == (len(y), *[1] * (y.ndim - 1))
        return net(y) * t

    nested = solved(f, y0, list(net.parameters()), native=native)[0]
    flat = solved(f, y0.flatten(0, 1), native=False)[0]
    assert_all_close([nested], [flat.view(2, 3, 21, 5).transpose(1, 2)])


@paths
def test_a_callable_input_equals_its_samples(device, native):
    y0, t = torch.ones(2, 1, dtype=F64, device=device), torch.linspace(0, 1, 33, dtype=F64)
    speed = learnt(3.0, device)
    results = [
        with_gradients(
            solve(lambda t, y, u: u - y, t, y0, 0.5, method="pece", u=u, native=native), [speed]
        )
        for u in (lambda t: torch.sin(speed * t), torch.sin(speed * t.to(device)))
    ]
    assert_all_close(*results)


@paths
def test_a_jump_in_the_forcing_is_followed(device, native):
    y0 = torch.zeros(1, dtype=F64, device=device)
    y = solve(lambda t, y: (t < 1).to(y.dtype), [0, 2], y0, 0.5, 1e-3, native=native)
    assert y[0, -1].item() == pytest.approx(0.4673899545102181, abs=5e-4)


@pytest.mark.parametrize(
    ("t", "h", "steps"),
    [
        ([0, 0.3], 0.1, 3),
        ([0, 0.35], 0.1, 4),
        ([0, 1e-12, 1], 0.25, 4),
        (torch.linspace(0, 0.3, 4), 0.1, 3),
        (torch.linspace(0, 1, 501), None, 500),
        (torch.linspace(1840, 1850, 1001), None, 1000),
        (torch.linspace(0, 7, 301), torch.linspace(0, 7, 301)[1], 300),
    ],
)
def test_rounding_neither_adds_nor_drops_a_step(t, h, steps):
    calls = []
    solve(
        lambda t, y: calls.append(1) or -y / 10,
        t,
        torch.ones(1),
        0.9,
        h,
        method="euler",
        native=False,
    )
    assert len(calls) == steps


@paths
def test_nothing_survives_between_solves(device, native):
    y0 = torch.ones(1, dtype=F64, device=device)
    first, _, again = (solved(lambda t, y, k=k: -k * y, y0, native=native) for k in (1.0, 2.0, 1.0))
    assert_all_close(first, again, 0)

    alpha = learnt(0.7, device)
    early = solve(decay, [0, 1], y0, alpha, 0.1, native=native).sum()
    before = torch.autograd.grad(early, alpha, retain_graph=True)
    with torch.no_grad():
        alpha.fill_(0.4)
    late = solve(decay, [0, 1], y0, alpha, 0.1, native=native).sum()
    fresh = learnt(0.4, device)
    expected = torch.autograd.grad(solve(decay, [0, 1], y0, fresh, 0.1).sum(), fresh)
    assert_all_close(torch.autograd.grad(late, alpha), expected)
    assert_all_close(torch.autograd.grad(early, alpha), before, 0)


@paths
def test_a_switch_on_a_grid_point_falls_as_it_does_in_python(device, native):
    grid = 0.1 + 0.05 * torch.arange(41, dtype=F64, device=device)

    def f(t, y):
        return (t == grid).to(y.dtype).sum(1, keepdim=True)

    y = solve(f, [0.1, 2.09], torch.zeros(1, dtype=F64, device=device), 1.0, 0.05, native=native)
    assert y[0, -1].item() == pytest.approx(1.99, abs=1e-12)


@paths
def test_the_result_may_be_changed_in_place(native):
    y0 = learnt([1.0])
    y = solve(decay, [0, 0.5, 1], y0, 1.0, 0.5, native=native)
    y *= 2
    assert torch.autograd.grad(y[0, -1], y0)[0].item() == pytest.approx(2 * 0.625**2)


@paths
def test_memory_is_freed_without_the_collector(native):
    net = mlp(2, 4, 2)

    def tensors():
        return sum(isinstance(x, torch.Tensor) for x in gc.get_objects() if type(x) is torch.Tensor)

    def step(backward):
        y = solve(
            lambda t, y: net(y), [0, 1], torch.ones(2, dtype=F64), learnt(0.5), 0.1, native=native
        )
        if backward:
            y.sum().backward()
        return weakref.ref(y)

    step(True)
    gc.collect()
    gc.disable()
    try:
        before = tensors()
        assert all(step(index % 2)() is None for index in range(50))
        assert tensors() == before
    finally:
        gc.enable()


def test_a_long_chain_of_called_steps_is_freed_without_recursion():
    y = solve(lambda t, y: y, [0, 1], learnt([1.0]), 1.0, 1e-5, method="euler", native=False)
    assert y[0, -1].item() == pytest.approx(math.e, abs=1e-4)
    del y


def test_a_loss_that_f_collects_gets_its_gradient(monkeypatch):
    def gradients():
        rate, y0, alpha, kept = learnt(0.8), learnt([1.0]), learnt(0.6), []

        def f(t, y):
            kept.append(rate * y)
            return -kept[-1]

        y = solve(f, [0, 1], y0, alpha, 0.05)
        assert not fdefast.last_path().compiled
        losses = (sum(kept[:25]).sum(), y.sum() + kept[7].sum(), kept[3].sum())
        return [
            g for x in losses for g in torch.autograd.grad(x, [rate, y0, alpha], retain_graph=True)
        ]

    actual = gradients()
    monkeypatch.setattr(explicit, "has_kernels", lambda device: False)
    assert_all_close(actual, gradients())


def _network_solve(device, native, method):
    """A solve as a function of y0, the order, the input and a weight, and values for those."""

    def trajectory(y0, alpha, u, weight):
        def f(t, y, u):
            return torch.tanh(y @ weight) * u - y

        return solve(f, [0, 0.1, 0.2, 0.3], y0, alpha, method=method, u=u, native=native)

    values = (torch.randn(2, 3), 0.7, torch.randn(2, 4, 1), torch.randn(3, 3))
    return trajectory, tuple(learnt(x, device) for x in values)


@paths
@methods
def test_a_checkpointed_solve_has_the_same_gradients(device, native, method):
    trajectory, tensors = _network_solve(device, native, method)
    # The recorder calls an f that it has just seen only once, and any other twice.
    actual = [with_gradients(checkpoint(trajectory, *tensors, use_reentrant=False), tensors)]
    expected = with_gradients(trajectory(*tensors), tensors)
    y = checkpoint(trajectory, *tensors, use_reentrant=False)
    solve(decay, [0, 1], [1.0], 0.5, 0.1)
    for results in (*actual, with_gradients(y, tensors)):
        assert_all_close(results, expected, 0)


@paths
@methods
def test_a_batch_of_cotangents_gives_the_jacobian(device, native, method):
    trajectory, tensors = _network_solve(device, native, method)
    expected = jacobian(trajectory, tensors)
    assert_all_close(jacobian(trajectory, tensors, vectorize=True), expected)

    def pull_back(cotangent):
        return torch.autograd.grad(y, tensors, cotangent, retain_graph=True)

    y = trajectory(*tensors)
    basis = torch.eye(y.numel()).to(y).view(2, -1, *y.shape)
    nested = torch.vmap(torch.vmap(pull_back))(basis)
    assert_all_close([x.flatten() for x in nested], [x.flatten() for x in expected])


@paths
@methods
def test_zeros_without_memory_give_a_zero_gradient(device, native, method):
    trajectory, tensors = _network_solve(device, native, method)
    gradients = torch.autograd.grad(trajectory(*tensors).sgn().sum(), tensors)
    assert_all_close(gradients, [torch.zeros_like(x) for x in tensors], 0)


def test_an_f_may_bring_batched_and_zero_cotangents_of_its_own():
    def results(rate):
        kept = []
        y = solve(
            lambda t, y: kept.append(y) or -rate * y.sgn(), [0, 1], [2.0], 0.6, 0.1, dtype=F64
        )
        return torch.cat([kept[3][0], kept[7][0], y[0, -1]]), kept[5][0]

    rate = learnt(0.8)
    assert_all_close(jacobian(results, rate, vectorize=True), jacobian(results, rate))


@paths
@pytest.mark.parametrize(("method", "evaluations"), [("pece", 20), ("euler", 10)])
def test_last_path_reports_the_work(native, method, evaluations):
    solve(decay, [0, 1], [1.0], 0.5, 0.1, method=method, native=native)
    path = fdefast.last_path()
    assert (path.steps, path.rejected, path.evaluations) == (10, 0, evaluations)


@methods
def test_torch_func_transforms_agree_with_finite_differences(device, method):
    def end(y0, alpha):
        return solve(lambda t, y: -y * y, [0, 0.4], y0, alpha, 0.1, method=method)[0, -1, 0]

    y0, alpha = (torch.tensor(x, dtype=F64, device=device) for x in ([0.5], 0.6))
    step = 1e-4
    by_order = (end(y0, alpha + step) - end(y0, alpha - step)) / (2 * step)
    curvature = (end(y0 + step, alpha) - 2 * end(y0, alpha) + end(y0 - step, alpha)) / step**2
    forward = torch.func.jvp(lambda a: end(y0, a), (alpha,), (torch.ones_like(alpha),))[1]
    actual = [torch.func.grad(end, 1)(y0, alpha), forward, torch.func.hessian(end)(y0, alpha)[0, 0]]
    assert_all_close(actual, [by_order, by_order, curvature], 1e-6)

    starts, orders = torch.stack([y0, 2 * y0]), torch.stack([alpha, alpha / 2])
    assert_all_close(torch.vmap(end)(starts, orders), list(map(end, starts, orders)))
    for outer in (torch.func.jacrev, torch.func.jacfwd):
        for inner in (torch.func.jacrev, torch.func.jacfwd):
            with pytest.raises(NotImplementedError, match="second derivative in the order"):
                outer(inner(lambda a: end(y0, a)))(alpha)


def test_the_weights_op_passes_opcheck():
    results = torch.library.opcheck(
        torch.ops.fdefast.history_weights, (torch.rand(3, dtype=F64), 40, 0.1)
    )
    assert set(results.values()) == {"SUCCESS"}


def test_solve_runs_inside_torch_compile():
    net, y0 = mlp(2, 5, 2), torch.ones(2, dtype=F64)

    def model(y0):
        return solve(lambda t, y: net(y), [0, 1], 2 * y0, 0.5, 0.1).sin()

    results = [
        with_gradients(m(y0), list(net.parameters()))
        for m in (model, torch.compile(model, backend="aot_eager"))
    ]
    assert fdefast.last_path().compiled
    assert_all_close(*results)


def test_half_precision_states_accumulate_in_float32(device):
    y0 = torch.ones(1, dtype=torch.bfloat16, device=device)
    y = solve(lambda t, y: torch.ones_like(y), [0, 1], y0, 1.0, 1e-3)
    assert y.dtype is torch.bfloat16
    assert y[0, -1].item() == 2


def test_autocast_lowers_f_but_not_the_history(device):
    layer = torch.nn.Linear(1, 1).to(device)
    torch.nn.init.zeros_(layer.weight)
    torch.nn.init.ones_(layer.bias)
    with torch.autocast(device.type, torch.bfloat16):
        y0 = torch.zeros(1, device=device)
        y = solve(lambda t, y: layer(y), [0, 1], y0, 0.5, 1e-3, native=False)
    assert y[0, -1].item() == pytest.approx(1 / math.gamma(1.5), abs=1e-6)


@paths
def test_progress_shows_a_bar(capsys, native):
    solve(decay, [0, 1], [1.0], 0.5, 0.01, native=native, progress=True)
    assert "100/100" in capsys.readouterr().err


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_solves_without_gradients_are_compiled(device, mode):
    net, y0 = mlp(2, 5, 2).to(device), torch.ones(2, dtype=F64, device=device)
    with mode():
        y = solve(lambda t, y: net(y), [0, 1], y0, 0.5, 0.1, native=True)
    again = solve(lambda t, y: net(y), [0, 1], y0, 0.5, 0.1, native=True)
    again.sum().backward()
    assert not y.requires_grad
    assert_all_close([y], [again.detach()])
