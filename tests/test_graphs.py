"""An f on a graph is compiled, and gives the values and gradients of calling it."""

import random
import time
import types

import pytest
import torch
import torch.nn.functional as F

import fdefast
from fdefast import _switches
from fdefast._kernels.graph_field import Field
from fdefast._recording import Recorder
from fdefast._recording.graph_replay import translate_on_graph

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")
T = torch.tensor([0.0, 0.1, 0.3], dtype=torch.float64)


def graph(nodes=37, edges=101, features=6, dtype=torch.float64, batch=(), seed=0):
    """Edges repeat, are not sorted, and leave some nodes alone."""
    torch.manual_seed(seed)
    i, j = torch.randint(max(nodes - 2, 1), (2, edges))

    def learnt(*shape):
        return (0.4 * torch.randn(shape, dtype=dtype)).requires_grad_()

    p = types.SimpleNamespace(i=i, j=j, n=nodes, y0=learnt(*batch, nodes, features))
    p.w, p.v, p.a, p.degree = learnt(edges), learnt(edges), learnt(), learnt(nodes)
    p.W, p.b, p.edge = learnt(features, features), learnt(features), learnt(edges, features)
    p.learnt = [p.y0, p.w, p.v, p.a, p.degree, p.W, p.b, p.edge]
    p.coo = coo(p, p.w.detach())
    p.csr = p.coo.to_sparse_csr()
    return p


def coo(p, values):
    return torch.sparse_coo_tensor(torch.stack([p.i, p.j]), values, (p.n, p.n))


def learnt_csr(p):
    values = p.w[: len(p.csr.values())]
    return torch.sparse_csr_tensor(p.csr.crow_indices(), p.csr.col_indices(), values, p.csr.shape)


def scatter(p, y, messages):
    return torch.zeros_like(y).index_add(0, p.i, messages)


def accumulating(p, t, y):
    out = -y
    out.index_add_(0, p.i, y[p.j], alpha=0.5)
    out[:, 0] = 0
    out.index_add_(0, p.j, y[p.i] * p.w[:, None])
    return out.tanh_()


def attention(p, t, y):
    scores = ((y @ p.W)[p.i] * y[p.j]).sum(1).exp()
    totals = y.new_zeros(len(y)).index_add(0, p.i, scores)
    return scatter(p, y, y[p.j] * (scores / totals[p.i]).unsqueeze(-1)) - y


def reduced(p, base, messages, how, include_self=False):
    index = p.i.view(-1, *[1] * (messages.ndim - 1)).expand_as(messages)
    return base.scatter_reduce(0, index, messages, how, include_self=include_self)


def edge_softmax(p, scores):
    shape, index = (
        (p.n, *scores.shape[1:]),
        p.i.view(-1, *[1] * (scores.ndim - 1)).expand_as(scores),
    )
    top = scores.detach().new_zeros(shape)
    top.scatter_reduce_(0, index, scores.detach(), reduce="amax", include_self=False)
    grown = (scores - top.index_select(0, p.i)).exp()
    totals = grown.new_zeros(shape).scatter_add_(0, index, grown) + 1e-16
    return grown / totals.index_select(0, p.i)


def heads_of(y):
    return next(heads for heads in (3, 2, 1) if y.shape[1] % heads == 0)


def transformer(p, t, y):
    heads = heads_of(y)
    q, k = (x.view(-1, heads, y.shape[1] // heads) for x in (F.linear(y, p.W, p.b), y @ p.W))
    w = edge_softmax(p, (q[p.i] * k[p.j]).sum(-1) / 2)
    messages = y.view_as(k).index_select(0, p.j) * w.view(-1, heads, 1)
    return p.a * (reduced(p, messages.new_zeros(k.shape), messages, "sum").view(y.shape) - y)


def mean_of_heads(p, t, y):
    q, k = (x.view(len(y), heads_of(y), -1).transpose(1, 2) for x in (y @ p.W, y @ p.W.T))
    w = edge_softmax(p, (q[p.i, :, :] * k[p.j, :, :]).sum(1)).mean(1)
    return scatter(p, y, (y[p.j] - y[p.i]) * w[:, None] * p.w[:, None]) + p.b * p.y0


def additive_attention(p, t, y):
    scores = y @ p.W[:, :2]
    w = edge_softmax(p, F.leaky_relu(scores[p.i] - scores.flip(1)[p.j], 0.2))
    messages = y[p.j].unsqueeze(1) * w.unsqueeze(-1)
    return y.new_zeros(p.n, *messages.shape[1:]).index_add_(0, p.i, messages).mean(1)


def steadied_by_all(p, t, y):
    scores = ((y @ p.W)[p.i] * (y @ p.W.T)[p.j]).sum(1, keepdim=True)
    scores = (scores - scores.detach().max()).exp()
    return scatter(p, y, y[p.j] * (scores / y.new_zeros(p.n, 1).index_add(0, p.i, scores)[p.i]))


def pooled(p, t, y):
    member = torch.arange(p.n) % 5
    return torch.zeros(5, y.shape[1], dtype=y.dtype).index_add(0, member, y)[member] / len(y)


def incidence(p, t, y):
    B = torch.sparse_coo_tensor(torch.stack([torch.arange(len(p.j)), p.j]), p.w, (len(p.j), p.n))
    return torch.sparse.mm(B.t(), torch.sparse.mm(B, y).tanh())


COMPILED = {
    "csr": lambda p, t, y: p.a.sigmoid() * (p.csr @ y - y) + p.b * p.y0,
    "coo": lambda p, t, y: torch.sparse.mm(p.coo, y),
    "spmm": lambda p, t, y: torch.spmm(p.coo.coalesce(), y) - torch.mm(p.csr.t(), y),
    "addmm": lambda p, t, y: torch.addmm(y, p.csr, y, beta=-1.5, alpha=0.5),
    "sparse addmm": lambda p, t, y: torch.sparse.addmm(p.y0, coo(p, p.w), y),
    "learnt coo": lambda p, t, y: coo(p, p.w.exp()) @ y.sin(),
    "learnt csr": lambda p, t, y: learnt_csr(p) @ y,
    "softmax": lambda p, t, y: torch.sparse.mm(torch.sparse.softmax(coo(p, p.w), 1), y) - y,
    "twice": lambda p, t, y: (A := coo(p, p.w)) @ (A @ y).tanh() + p.csr @ y,
    "vector": lambda p, t, y: (p.csr @ y[:, 0])[:, None] * y,
    "layers": lambda p, t, y: F.layer_norm(
        p.csr @ F.linear(y, p.W, p.b).relu(), p.b.shape, p.b
    ) @ p.W,
    "degree": lambda p, t, y: p.degree[:, None] * (p.coo @ (p.degree.view(-1, 1) * y)),
    "time": lambda p, t, y: p.csr @ (y * t) + (p.a * t[0]).sin() * p.b + p.csr @ t.cos(),
    "index_add": lambda p, t, y: p.a * (scatter(p, y, y[p.j] * p.w[:, None]) - y),
    "no weights": lambda p, t, y: y.new_zeros(y.shape).index_add_(0, p.i, y.index_select(0, p.j)),
    "zeros": lambda p, t, y: torch.zeros(y.shape, dtype=y.dtype).index_add_(
        0, p.i.int(), p.w.view(-1, 1) * y[p.j - p.n, :]
    ),
    "scatter_add": lambda p, t, y: torch.scatter_add(
        p.y0, 0, p.i[:, None].expand(-1, y.shape[1]), p.w.unsqueeze(-1) * y[p.j] * p.v[:, None]
    ),
    "repeated index": lambda p, t, y: torch.zeros_like(y).scatter_add_(
        0, p.i[:, None].repeat(1, y.shape[1]), y.gather(0, p.j[:, None].expand(-1, y.shape[1]))
    ),
    "differences": lambda p, t, y: scatter(p, y, p.a * (p.w[:, None] * (y[p.j] - y[p.i]))),
    "accumulating": accumulating,
    "Kuramoto": lambda p, t, y: p.a * y + scatter(p, y, (p.a * (y[p.j] - y[p.i])).sin()),
    "edge features": lambda p, t, y: scatter(p, y, ((y[p.j] + p.edge) @ p.W).relu() * t[p.j]),
    "constant messages": lambda p, t, y: scatter(p, y, p.edge) * y,
    "attention": attention,
    "transformer": transformer,
    "mean of heads": mean_of_heads,
    "additive attention": additive_attention,
    "steadied by all": steadied_by_all,
    "largest neighbour": lambda p, t, y: reduced(p, p.y0, y[p.j], "amax") * p.a - y,
    "mean field": lambda p, t, y: p.a * (p.csr @ y - (y.mean(0) @ p.W).tanh()) + y.sum() / len(y),
    "mean on edges": lambda p, t, y: scatter(p, y, (y[p.j] * y.mean(0)).sin()) * y[p.i].mean(),
    "pooled": pooled,
    "incidence": incidence,
    "pulse": lambda p, t, y: p.csr @ y + 8 * (t > 0.15),
    "neighbours": lambda p, t, y: y[torch.arange(p.n).roll(1)] - y,
}  # fmt: skip


def written_rows(p, t, y):
    out = p.csr @ y
    out[5:] = 0
    return out


CALLED = {
    "maximum with indices": lambda p, t, y: p.csr @ y - y.max(0).values,
    "variance": lambda p, t, y: p.csr @ y * y.var(0),
    "product": lambda p, t, y: reduced(p, y, y[p.j], "prod"),
    "mean of ones": lambda p, t, y: p.csr @ y * torch.ones_like(y).softmax(0),
    "one row": lambda p, t, y: p.csr @ y - y[0],
    "some rows": written_rows,
    "roll": lambda p, t, y: (p.csr @ y).roll(5, 0),
    "dense": lambda p, t, y: p.csr @ y - p.coo.to_dense() @ y,
    "maximum": lambda p, t, y: torch.sparse.mm(p.csr, y, "amax"),
    "table of neighbours": lambda p, t, y: y[p.j[: 2 * p.n].view(-1, 2)].sum(1),
    "entries": lambda p, t, y: y.scatter_add(0, (p.edge > 0).long(), y[p.j]),
    "dense gradient": lambda p, t, y: (p.y0 @ p.y0.T).relu().to_sparse() @ y / 10,
}


def solved(f, p, native, alpha=0.7, learnt=(), **options):
    """The states and all gradients, and how the solve ran."""
    options = {"h": 0.1, "method": "euler"} | options
    states = fdefast.solve(lambda *x: f(p, *x), T, p.y0, alpha, native=native, **options)
    path, weights = fdefast.last_path(), torch.arange(states.numel()).view_as(states).cos()
    gradients = torch.autograd.grad(states, [*p.learnt, *learnt], weights, allow_unused=True)
    return [states, *gradients], path


def check(f, p, compiled=True, **options):
    got, path = solved(f, p, None, **options)
    assert compiled is None or path.compiled == compiled, path
    tolerance = 1e-11 if p.y0.dtype is torch.float64 else 2e-4
    for ours, called in zip(got, solved(f, p, False, **options)[0], strict=True):
        assert (ours is None) == (called is None)
        if called is not None and called.numel():
            assert ours.shape == called.shape
            assert (ours - called).abs().max() <= tolerance * called.abs().max()


@pytest.mark.parametrize("name", COMPILED)
def test_graph_operations_are_compiled(name):
    check(COMPILED[name], graph())
    check(COMPILED[name], graph(70, 190, 19, torch.float32))


@pytest.mark.parametrize("name", CALLED)
def test_other_ways_to_mix_nodes_are_called(name):
    check(CALLED[name], graph(), compiled=False)


@pytest.mark.parametrize(
    "sizes", [(6, 20, 6), (9, 6, 6), (9, 9, 4), (6, 6, 6), (9, 1, 2), (9, 20, 1)]
)
def test_lengths_that_coincide_are_not_confused(sizes):
    for name in ("csr", "layers", "degree", "differences", "scatter_add", "edge features"):
        check(COMPILED[name], graph(*sizes))


@pytest.mark.parametrize("sizes", [(9, 0, 3), (1, 2, 3), (20, 50, 150)])
def test_no_edges_one_node_and_wide_rows(sizes):
    for name in ("index_add", "learnt coo", "Kuramoto"):
        check(COMPILED[name], graph(*sizes))


BATCHED = {
    "matmul": lambda p, t, y: (coo(p, p.w) @ y.tanh()) @ p.W * t.sin() + p.y0 * p.degree[:, None],
    "index_add": lambda p, t, y: torch.zeros_like(y).index_add(1, p.i, y[:, p.j] * p.w[:, None]),
    "means": lambda p, t, y: (
        y.index_add(1, p.i, y[:, p.j]).sin() * y.amax(1, True) - y.mean((0, 1))
    ),
    "from the end": lambda p, t, y: y.index_add(-2, p.i, y[..., p.j, :].sin()),
}


@pytest.mark.parametrize("name", BATCHED)
def test_a_batch_of_signals_on_one_graph(name):
    alpha = torch.linspace(0.5, 0.9, 37, dtype=torch.float64)[:, None].requires_grad_()
    check(BATCHED[name], graph(batch=(3,)), alpha=alpha, learnt=[alpha])


@pytest.mark.parametrize("seed", range(32))
def test_reductions_match_torch_with_ties_and_detached_parts(seed):
    draw = random.Random(seed)
    p = graph(draw.randint(9, 70), draw.randint(71, 200), draw.choice([1, 2, 5, 8]), seed=seed)
    how, include_self = ("amax", "amin", "mean", "sum")[seed % 4], seed % 8 < 4
    dims, keepdim = draw.choice([0, -2, (0, 1), ()]), draw.random() < 0.5
    source, result = (draw.choice([torch.detach, torch.clone, torch.clone]) for _ in range(2))
    base = draw.choice([torch.zeros_like, torch.clone, lambda y: p.y0])
    is_on_edges = draw.random() < 0.5
    with torch.no_grad():  # the first evaluation is full of ties
        p.y0.copy_((4 * p.y0).round())

    def f(p, t, y):
        messages = source(y[p.j] + y[p.i] if seed % 3 else y[p.j])
        at_nodes = result(reduced(p, base(y), messages, how, include_self))
        x = messages if is_on_edges else source(y)
        whole = getattr(x, how[1:])() if how[0] == "a" and not dims else None
        whole = getattr(x, how)(dims, keepdim) if whole is None else whole
        return p.b * at_nodes.sin() + p.degree[:, None] * (result(whole) / 50).sin() + y * p.a

    check(f, p)


def test_infinities_and_nans_come_through_maxima():
    p = graph()
    y0 = p.y0.detach()
    y0[p.j[0], 0], y0[:, 1], y0[p.j[1], 2] = torch.nan, -torch.inf, torch.inf
    for f in (
        lambda t, y: reduced(p, torch.zeros_like(y), y[p.j], "amax"),
        lambda t, y: reduced(p, y, y[p.j], "amin", True),
        lambda t, y: y[p.j].amax(0).expand_as(y),
        lambda t, y: y[p.j][:, :3].max().expand_as(y),
    ):
        recorder, value = Recorder(), torch.empty_like(y0)
        for _ in range(2):
            recorder.call(f, [y0.new_zeros(p.n, 1), y0.clone()])
        program, tensors, numbers, _ = recorder.recorded(y0, takes_graphs=True)
        Field(program, tensors, numbers, y0.dtype).evaluate(0.0, None, y0, value)
        torch.testing.assert_close(value, f(0, y0), equal_nan=True)


def test_nodes_along_the_last_axis():
    p = graph()
    p.y0 = p.learnt[0] = p.y0.detach().T.contiguous().requires_grad_()
    check(lambda p, t, y: torch.sparse.mm(coo(p, p.w), y.T).T - y @ p.coo * p.degree, p)


@pytest.mark.parametrize("method", ["euler", "pece"])
@pytest.mark.parametrize("nodes, rows", [(37, 1), (37, 37), (3000, 1)])
def test_inputs_orders_and_slopes_get_gradients(method, nodes, rows):
    p = graph(nodes, 3 * nodes)
    u = torch.randn(rows, 3, 2, dtype=torch.float64, requires_grad=True)
    alpha = torch.tensor(1.3, dtype=torch.float64, requires_grad=True)
    dy0 = torch.randn_like(p.y0).requires_grad_()

    def f(p, t, y, u):
        return coo(p, p.w) @ (y * u[:, :1]) + p.csr @ u[:, 1:]

    check(f, p, method=method, alpha=alpha, u=u, dy0=dy0, learnt=[u, alpha, dy0])
    check(f, p, method=method, u=fdefast.Held(u), learnt=[u])


@pytest.mark.parametrize(
    "name",
    [
        "csr",
        "twice",
        "scatter_add",
        "edge features",
        "from the end",
        "transformer",
        "largest neighbour",
        "mean field",
    ],
)
@pytest.mark.parametrize("edges", [0, 101])
def test_second_derivatives(name, edges):
    p, f = graph(edges=edges, batch=(2,) * (name in BATCHED)), (COMPILED | BATCHED)[name]
    if name == "twice":  # torch cannot differentiate a sparse matrix's gradient
        p.w = p.w.detach()

    def penalty_gradients(native):
        states = fdefast.solve(lambda *x: f(p, *x), T, p.y0, 0.7, h=0.1, native=native)
        (slope,) = torch.autograd.grad(states.square().sum(), p.y0, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), p.learnt, materialize_grads=True)

    torch.testing.assert_close(penalty_gradients(True), penalty_gradients(False))


def test_one_program_serves_graphs_of_every_size():
    translate_on_graph.cache_clear()
    for seed, (nodes, edges) in enumerate([(37, 101), (37, 90), (52, 333), (37, 101)]):
        for name in ("index_add", "csr", "pooled"):
            check(COMPILED[name], graph(nodes, edges, seed=seed))
    assert translate_on_graph.cache_info().misses == 3


def test_edges_that_change_in_place_are_seen():
    p = graph()
    check(COMPILED["index_add"], p)
    p.j.copy_(p.j.flip(0))
    check(COMPILED["index_add"], p)
    p.j.resize_(1000)  # which fails once numpy has shared its memory


def test_a_base_that_stops_being_zero_is_seen():
    p = graph()
    base = torch.zeros_like(p.y0)
    for _ in range(2):
        check(lambda p, t, y: base.index_add(0, p.i, y[p.j]), p)
        base.add_(1)


def test_a_graph_first_met_in_inference_mode_has_second_derivatives():
    p = graph(seed=77)
    with torch.inference_mode():
        fdefast.solve(lambda *x: transformer(p, *x), T, p.y0, 0.7, h=0.1)
    states = fdefast.solve(lambda *x: transformer(p, *x), T, p.y0, 0.7, h=0.1, native=True)
    (slope,) = torch.autograd.grad(states.square().sum(), p.y0, create_graph=True)
    assert torch.autograd.grad(slope.square().sum(), p.W)[0].isfinite().all()


def test_a_training_loop_records_one_call_until_a_constant_starts_to_vary(monkeypatch):
    p, calls, call = graph(), [], Recorder.call
    monkeypatch.setattr(Recorder, "call", lambda *x: calls.append(None) or call(*x))
    settings = types.SimpleNamespace(noise=0.0)

    def f(t, y):
        rate = (p.a + settings.noise * time.perf_counter()).sigmoid()
        return rate * scatter(p, y, y[p.j] * p.w[:, None])

    for noise, recorded, compiled in [(0.0, 2, True), (0.0, 1, True), (1e-6, 2, False)]:
        settings.noise, calls[:] = noise, []
        fdefast.solve(f, T, p.y0, 0.7, h=0.1)
        assert (len(calls), fdefast.last_path().compiled) == (recorded, compiled)


def test_edges_that_change_from_call_to_call_are_called():
    p = graph()

    def rewires(t, y):
        p.j.numpy()[:] = p.j.numpy()[::-1].copy()
        return scatter(p, y, y[p.j])

    def decays(t, y):
        p.csr.values().mul_(0.9)
        return p.csr @ y

    for f in (rewires, decays):
        fdefast.solve(f, T, p.y0.detach(), 0.7, h=0.1)
        assert not fdefast.last_path().compiled


def test_an_index_out_of_range_never_reaches_a_kernel():
    from fdefast._kernels.native import launch

    for bad in (-1, 3):
        lists = {"targets": torch.tensor([0, 2]), "sources": torch.tensor([1, bad])}
        with pytest.raises(ValueError, match="out of range"):
            launch("compress_rows", torch.zeros(1), rows=3, columns=3, edges=2, **lists)


def test_threads_give_the_same_result_every_time():
    p, before = graph(3000, 9000, 24, torch.float32), torch.get_num_threads()

    def f(p, t, y):
        plain = p.a * scatter(p, y, (y @ p.W)[p.j] * p.w[:, None]).tanh() + p.b * p.y0
        return plain + transformer(p, t, y) - y.mean(0)

    torch.set_num_threads(3)
    try:
        check(f, p)
        for first, second in zip(solved(f, p, True)[0], solved(f, p, True)[0], strict=True):
            assert first is second or torch.equal(first, second)
    finally:
        torch.set_num_threads(before)


def test_implicit_methods_call_f_and_say_why():
    p = graph()
    fdefast.solve(lambda t, y: p.csr @ y, T, p.y0, 0.7, h=0.1, method="trapezoid")
    assert "works on a graph" in fdefast.last_path().reason


def test_the_traits_of_a_graph_function_are_known():
    p, recorder = graph(), Recorder()

    def f(t, y):
        return (p.csr @ y).relu() + (-((p.csr @ t) ** 2)).exp()

    for _ in range(2):
        recorder.call(f, [p.y0.new_zeros(p.n, 1), p.y0.clone()])
    traits = _switches.traits(recorder.recorded(p.y0, takes_graphs=True).program.graph)
    assert traits.reads_time and traits.has_kinks and not traits.has_narrow_features


@pytest.mark.parametrize(
    "f, has_kinks",
    [
        (transformer, False),
        (steadied_by_all, False),
        (lambda p, t, y: p.csr @ y - y.max().detach(), False),
        (lambda p, t, y: p.csr @ y - y.max(), True),
        (COMPILED["largest neighbour"], True),
    ],
)
def test_only_a_maximum_with_a_gradient_is_a_kink(f, has_kinks):
    p, recorder = graph(), Recorder()
    for _ in range(2):
        recorder.call(lambda *x: f(p, *x), [p.y0.new_zeros(p.n, 1), p.y0.clone()])
    traits = _switches.traits(recorder.recorded(p.y0, takes_graphs=True).program.graph)
    assert traits.has_kinks == has_kinks


def test_the_default_method_compiles_attention_on_a_small_graph():
    p, options = graph(60, 200), {"h": None, "method": "adaptive", "rtol": 1e-5}
    got, path = solved(transformer, p, None, **options)
    assert path.compiled, path
    called = solved(transformer, p, False, **options)[0]
    torch.testing.assert_close(got, called, rtol=1e-3, atol=1e-3)
