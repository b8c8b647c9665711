"""Two gloo processes under torchrun, which runs this file, against one process."""

import os
import pathlib
import socket
import subprocess
import sys

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel

import fdefast

T = torch.linspace(0, 1, 30, dtype=torch.float64)
Y0 = torch.tensor([[1.0], [2.0], [-1.0], [0.5]], dtype=torch.float64)
Y = Y0[:, None] * fdefast.mittag_leffler(-(T**0.6), 0.6)[:, None]
RUNS = ["joint", "pretrain", "identify", "own share", "one trajectory", "one diverges"]


def new_model(seed=0):
    torch.manual_seed(seed)
    model = fdefast.NeuralFDE(fdefast.MLP([1, 6, 1]), 0.8).double()
    first = model.f.layers[0]
    first.bias.data = first.bias.data.repeat_interleave(2)[::2]  # a parameter may have strides
    return model


def gradients(model, rows):
    for options in ({"h": 0.05}, {"rtol": 1e-10}):  # they add up
        (model(T, Y0[rows], **options) - Y[rows]).square().mean().backward()
    return [parameter.grad for parameter in model.parameters()]


def trained(run, rank=None):
    """The first process's weights must win, so each starts from its own."""
    model, y = new_model(rank or 0), Y[:3].clone()
    y[1, 5:9] = y[2, 0] = torch.nan
    if run == "own share" and rank is not None:
        y = y.split(2)[rank]
    if run == "one trajectory":
        y = y[0]

    def spoil(history):
        if run == "one diverges" and len(history) == 2 and rank != 0:
            model.f.layers[0].bias.data.fill_(torch.nan)

    strategy = run if run in ("pretrain", "identify") else "joint"
    epochs = 2 if run == "pretrain" else 8
    history = fdefast.train(model, T, y, epochs, 0.01, strategy, callback=spoil, progress=False)
    return [model.state_dict(), history.loss, history.alpha_grad, history.y0]


def work(folder):
    rank = int(os.environ["RANK"])
    results = {run: trained(run, rank) for run in RUNS}  # the first starts the process group
    wrapped = DistributedDataParallel(new_model(rank))
    results["gradients"] = gradients(wrapped, slice(rank, None, 2))
    results["wrapped"] = fdefast.train(wrapped, T, Y, 3, strategy="joint", progress=False).loss
    torch.save(results, folder / f"{rank}.pt")


@pytest.fixture(scope="module")
def processes(tmp_path_factory):
    if not torch.distributed.is_available():
        pytest.skip("torch has no distributed package")
    folder = tmp_path_factory.mktemp("torchrun")
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--master-addr=127.0.0.1", f"--master-port={port}", __file__, folder]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = os.environ | {"GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"}
    subprocess.run(command, env=environment, check=True, timeout=300)
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]


def test_gradients_under_ddp_equal_one_processs_the_orders_included(processes):
    model = new_model()
    expected = gradients(model, slice(None))
    assert model.order.grad != 0
    for results in processes:
        torch.testing.assert_close(results["gradients"], expected)


@pytest.mark.filterwarnings("ignore:Training diverged")
@pytest.mark.parametrize("run", RUNS)
def test_training_under_torchrun_equals_one_processs(processes, run):
    expected = trained(run)
    for results in processes:
        torch.testing.assert_close(results[run], expected)


def test_train_takes_a_model_inside_ddp(processes):
    expected = fdefast.train(new_model(), T, Y, 3, strategy="joint", progress=False).loss
    assert [results["wrapped"] for results in processes] == [pytest.approx(expected)] * 2


if __name__ == "__main__":
    work(pathlib.Path(sys.argv[1]))
