"""What only a real GPU can show: streams, graphs and synchronisation."""

import pytest
import torch
from conftest import needs_gpu
from problems import assert_all_close, learnt, mlp, with_gradients

import fdefast

pytestmark = [pytest.mark.gpu, needs_gpu]
paths = pytest.mark.parametrize("native", [True, False])


class Training:
    def __init__(self, native, steps=40):
        self.net, self.alpha = mlp(3, 33, 3).cuda(), learnt(0.7, "cuda")
        self.y0, self.native = torch.randn(5, 3, dtype=torch.float64, device="cuda"), native
        self.t, self.rate = torch.linspace(0, 1, steps + 1), learnt(0.1, "cuda")

    def step(self):
        def f(t, y):
            return self.net(y) - 0.5 * self.rate.exp() * t * y

        y = fdefast.solve(f, self.t, self.y0, self.alpha, method="pece", native=self.native)
        return with_gradients(y, [self.alpha, self.rate, *self.net.parameters()])


@paths
def test_kernels_run_on_the_current_stream(native):
    training = Training(native)
    start, expected = training.y0.clone(), training.step()
    training.y0.zero_()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        training.alpha = learnt(0.7, "cuda")
        training.y0.copy_(start)
        actual = training.step()
    torch.cuda.synchronize()
    assert_all_close(actual, expected, 0)


@paths
def test_a_training_step_can_be_captured_in_a_graph(native):
    training = Training(native)
    with torch.cuda.stream(torch.cuda.Stream()):
        training.step()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = training.step()
    with torch.no_grad():
        training.y0.normal_()
        training.alpha.fill_(0.4)
        training.net[0].weight.mul_(0.5)
    graph.replay()
    assert_all_close(replayed, training.step(), 0)


@paths
def test_the_host_does_not_wait_for_each_step(native):
    training = Training(native, steps=300)
    training.step()
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with pytest.warns(UserWarning, match="synchroniz") as waits:
            training.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(waits) < 6
