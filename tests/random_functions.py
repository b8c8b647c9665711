"""Right-hand sides composed at random, and the tensors that they use."""

import torch
from problems import F64, learnt, mlp


class Parts:
    """Tensors and modules for an f of `dim` states to use."""

    def __init__(self, batch, device, dim=3, dtype=F64, hidden=7, layout=lambda x: x):
        def leaf(values):
            return layout(learnt(values, device, dtype).detach()).requires_grad_()

        self.net = mlp(dim, hidden, dim).to(device, dtype)
        self.timed = mlp(dim + 1, 9, dim).to(device, dtype)
        for layer in self.net[::2]:
            layer.weight, layer.bias = (
                torch.nn.Parameter(leaf(x.detach())) for x in (layer.weight, layer.bias)
            )
        self.k, self.v = leaf(0.7), leaf(torch.randn(dim))
        self.A, self.rows = leaf(torch.randn(dim, dim)), leaf(torch.randn(batch, dim))
        self.graph = leaf(torch.randn(batch, batch) / batch)
        self.index = torch.tensor([2, 0, 0], device=device)
        self.mask = torch.tensor([True, False, True], device=device)
        modules = (*self.net.parameters(), *self.timed.parameters())
        self.tensors = [self.k, self.v, self.A, self.rows, self.graph, *modules]


SMOOTH_STEPS = [
    lambda p, t, a, b: a * b.tanh(),
    lambda p, t, a, b: a - b * p.k,
    lambda p, t, a, b: p.net(a) + t,
    lambda p, t, a, b: torch.cat([a[:, 1:], b[:, :1]], 1),
    lambda p, t, a, b: a.sum(1, keepdim=True).sin() * p.v,
    lambda p, t, a, b: (a @ p.A).tanh() * p.rows,
    lambda p, t, a, b: (a[:, :, None] * b[:, None]).cos().mean(1),
    lambda p, t, a, b: p.net(torch.stack([a, b], 1))[:, 1] + a,
    lambda p, t, a, b: (a.T.contiguous() * 0.5).T.clone().sub_(b),
    lambda p, t, a, b: (a * a + 1) ** 0.3,
]
STEPS = [
    *SMOOTH_STEPS,
    lambda p, t, a, b: torch.where(a > b, a.sigmoid(), p.rows),
    lambda p, t, a, b: (a @ p.A).relu(),
]


def random_function(choose, p, steps=STEPS, longest=11):
    """A bounded f(t, y) of up to `longest` steps, each on the results of earlier ones."""
    recipe = [
        (choose.choice(steps), max(0, count - choose.randint(1, 2)), choose.randrange(count))
        for count in range(1, choose.randint(2, longest + 1))
    ]

    def f(t, y):
        values = [y]
        for step, a, b in recipe:
            values.append(step(p, t, values[a], values[b]))
        return values[-1].tanh()

    return f
