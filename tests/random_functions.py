"""Right-hand sides composed at random, and the tensors that they use."""

import operator

import torch
from problems import F64, learnt, mlp

import fdefast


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
ALL_STEPS = [
    *STEPS,
    lambda p, t, a, b: a % p.k - b.fmod(0.3),
    lambda p, t, a, b: a.frac() + (4 * b).round() * t,
    lambda p, t, a, b: a + torch.where((t % 0.1 < 0.05) ^ (b > p.v), 0.3, -0.1),
    lambda p, t, a, b: a.clamp(-p.k, p.v) + (b * b + 1).log10(),
]
CPU_STEPS = [*ALL_STEPS, lambda p, t, a, b: fdefast.mittag_leffler(-a * a, p.k, 1 + b.sigmoid())]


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


_NUMBERS = [0.1, -0.3, 0.7, 2.5, 1000.0, 3, -2, 7, torch.tensor(0.3), torch.tensor(0.7, dtype=F64)]
_OF_ONE = [
    *(torch.Tensor.float, torch.Tensor.long, torch.Tensor.int, torch.Tensor.bool, operator.invert),
    *(torch.neg, torch.abs, torch.sign, torch.floor, torch.round, torch.trunc, torch.frac),
    *(torch.logical_not, lambda x: x.view(1, -1, 4).sum(2).repeat(1, 4), lambda x: x.roll(1, 1)),
]
_OF_TWO = [
    *(operator.add, operator.sub, operator.mul, operator.truediv, operator.mod, operator.floordiv),
    *(operator.lt, operator.ge, operator.eq, operator.and_, operator.or_, operator.xor),
    *(torch.fmod, torch.maximum, torch.logical_and, torch.clamp_min, torch.heaviside),
    lambda a, b: torch.where(a > 1, b, 0.1),
    lambda a, b: a.clone().mul_(b),
    lambda a, b: a.clone().copy_(b),
    lambda a, b: a.masked_fill(a < 0, b),
]


def random_mixture(choose, x, length=4):
    """A function of a row like x, through booleans, integers and float32, that is finite at x."""

    def run(recipe, x):
        values = [x, x > 0.1, x <= 0.7]
        for step, operands in recipe:
            values.append(step(*(values[i] if i >= 0 else _NUMBERS[i] for i in operands)))
        return values[-1]

    recipe = []
    while len(recipe) < length:
        newest = len(recipe) + 2
        operands = [newest, choose.randint(-len(_NUMBERS), newest)][:: choose.choice([1, 1, -1])]
        step = choose.choice(_OF_ONE + 2 * _OF_TWO)
        longer = [*recipe, (step, [newest] if step in _OF_ONE else operands)]
        try:
            result = run(longer, x[None])
        except (RuntimeError, TypeError, AttributeError):  # torch has no such op for these dtypes
            continue
        # In the state's own dtype, a sum may differ by rounding.
        is_open = result.dtype is x.dtype and step is _OF_ONE[-2]
        if result.shape == (1, len(x)) and (result.double().abs() < 1e9).all() and not is_open:
            recipe = longer
    return lambda x: run(recipe, x)
