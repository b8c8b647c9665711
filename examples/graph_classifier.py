"""Classify the nodes of a graph by fractional diffusion, as FROND does (Kang et al., 2024).

    D^0.85 y = sigmoid(a) (A y - y) + b y(0)   up to t = 40,

where y(0) encodes each node's features and A takes the mean over its neighbours and itself.
It trains on a graph that it generates, or on an .npz file with `features` (nodes, words), `labels`
(nodes,) and `edges` (2, edges), which lists a link once in each direction.
"""

import argparse
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from fdefast.compat import fdeint  # was: from torchfde import fdeint

ORDER, END, STEP, WIDTH = 0.85, 40, 1, 32
INPUT_DROPOUT, DROPOUT, LEARNING_RATE, WEIGHT_DECAY = 0.7, 0.5, 0.03, 1e-3
EPOCHS, SPLIT = 100, (140, 500, 1000)


class Graph(NamedTuple):
    features: torch.Tensor
    labels: torch.Tensor
    edges: torch.Tensor


def generated(nodes: int = 2708, words: int = 1433, classes: int = 7) -> Graph:
    """Papers with 18 words and two citations each, which favour the paper's own class."""
    labels = torch.arange(nodes) % classes

    def draw(count: int, among: int, share_of_own_class: float) -> torch.Tensor:
        own = torch.randint(among // classes, (nodes, count)) * classes + labels[:, None]
        is_own = torch.rand(nodes, count) < share_of_own_class
        return torch.where(is_own, own, torch.randint(among, (nodes, count)))

    features = torch.zeros(nodes, words).scatter_(1, draw(18, words, 0.3), 1.0)
    links = torch.stack([torch.arange(nodes).repeat_interleave(2), draw(2, nodes, 0.8).flatten()])
    return Graph(features, labels, torch.cat([links, links.flip(0)], 1))


def loaded(path: str) -> Graph:
    with np.load(path) as file:
        features, labels, edges = (torch.from_numpy(file[name]) for name in Graph._fields)
    return Graph(features.float(), labels.long(), edges.long())


class Diffusion(nn.Module):
    def __init__(self, edges: torch.Tensor, nodes: int) -> None:
        super().__init__()
        edges = torch.cat([edges, torch.arange(nodes).expand(2, -1)], 1).unique(dim=1)
        weights = 1 / edges[0].bincount()[edges[0]]
        matrix = torch.sparse_coo_tensor(edges, weights, check_invariants=True)
        self.matrix = nn.Buffer(matrix.to_sparse_csr())
        self.a, self.b = nn.Parameter(torch.tensor(0.0)), nn.Parameter(torch.tensor(0.0))
        self.start: torch.Tensor | None = None

    def forward(self, t: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        return self.a.sigmoid() * (self.matrix @ y - y) + self.b * self.start


class Classifier(nn.Module):
    def __init__(self, graph: Graph, solver: Callable[..., torch.Tensor]) -> None:
        super().__init__()
        # The features are sparse, so the linear encoder adds up one vector for each word.
        features = F.normalize(graph.features, p=1).to_sparse_csr()
        self.words, self.offsets = features.col_indices(), features.crow_indices()[:-1]
        self.shares = features.values()
        self.encoder = nn.EmbeddingBag(features.shape[1], WIDTH, mode="sum")
        nn.init.xavier_uniform_(self.encoder.weight)
        self.f, self.solver = Diffusion(graph.edges, len(graph.labels)), solver
        self.decoder = nn.Linear(WIDTH, int(graph.labels.max()) + 1)

    def forward(self) -> torch.Tensor:
        shares = F.dropout(self.shares, INPUT_DROPOUT, self.training)
        self.f.start = self.encoder(self.words, self.offsets, shares)
        y = self.solver(self.f, self.f.start, ORDER, t=END, step_size=STEP, method="predictor")
        return self.decoder(F.dropout(y.relu(), DROPOUT, self.training))


class Result(NamedTuple):
    """At the epoch with the best validation accuracy."""

    validation: float
    test: float
    epochs_a_second: float


def train(
    graph: Graph,
    epochs: int,
    split: tuple[int, int, int] = SPLIT,
    solver: Callable[..., torch.Tensor] = fdeint,
) -> Result:
    """An epoch is one training step and one evaluation."""
    model = Classifier(graph, solver)
    optimizer = torch.optim.Adam(model.parameters(), LEARNING_RATE, weight_decay=WEIGHT_DECAY)
    training, validation = slice(split[0]), slice(split[0], split[0] + split[1])
    best, start = (-1.0, 0.0), time.perf_counter()
    for _ in range(epochs):
        optimizer.zero_grad()
        F.cross_entropy(model.train()()[training], graph.labels[training]).backward()
        optimizer.step()
        with torch.no_grad():
            is_right = (model.eval()().argmax(1) == graph.labels).float()
        if (accuracy := is_right[validation].mean().item()) > best[0]:
            best = accuracy, is_right[-split[2] :].mean().item()
    return Result(*best, epochs / (time.perf_counter() - start))


def main(arguments: list[str] | None = None) -> Result:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("file", nargs="?", help="an .npz with features, labels and edges")
    parser.add_argument("--epochs", type=int, default=EPOCHS)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--split",
        type=int,
        nargs=3,
        default=SPLIT,
        metavar=("TRAINING", "VALIDATION", "TEST"),
        help="counts of nodes: the first ones, those that follow, and the last ones",
    )
    options = parser.parse_args(arguments)
    torch.manual_seed(options.seed)
    graph = loaded(options.file) if options.file else generated()
    if min(options.split) < 1 or sum(options.split) > len(graph.labels):
        parser.error(f"--split needs three positive counts within the {len(graph.labels)} nodes")
    result = train(graph, options.epochs, options.split)
    print(
        f"accuracy {result.test:.1%} on the test nodes, {result.validation:.1%} on the validation "
        f"nodes; {result.epochs_a_second:.1f} epochs a second"
    )
    return result


if __name__ == "__main__":
    main()
