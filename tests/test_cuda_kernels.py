"""Every CUDA kernel in both dtypes and at awkward sizes, short enough for .ci/sanitize-gpu."""

import pytest
import torch
from conftest import needs_gpu
from kernel_workloads import (
    default_call_of,
    directly,
    mittag_leffler_values,
    quadrature_of,
    rules_of,
    solve_of,
    sum_of,
)
from problems import F64, assert_all_close

from fdefast._kernels import native, program

pytestmark = [pytest.mark.gpu, needs_gpu]
dtypes = pytest.mark.parametrize("dtype", [torch.float32, F64], ids=["float32", "float64"])
WORK = {
    "a warp for each trajectory": solve_of((1, 10, 1), 2, 37, native=True),
    "a block for each trajectory": solve_of((3, 67, 37, 3), 1, 17, native=True),
    "ragged tiles": solve_of((5, 19, 5), 1031, native=True, orders=True),
    "a thread for each trajectory": solve_of((2, 5, 2), 8501, 2, method="euler", native=True),
    "more than shared memory holds": solve_of((301, 259, 301), 3, 2, native=True),
    "called": solve_of((7, 5, 7), 11, 19, native=False, orders=True),
    "called, euler": solve_of((7, 5, 7), 151, 19, native=False, method="euler"),
    "direct sums": directly(solve_of((5, 19, 5), 1031, 19, native=True)),
    "direct sums, called": directly(solve_of((7, 5, 7), 151, 19, native=False, method="euler")),
    "the default call": default_call_of(151, torch.nn.Tanh, True),
    "the default call with gates": default_call_of(151, torch.nn.ReLU, True),
    "the default call, called": default_call_of(151, torch.nn.ReLU, False),
    "one long sum": sum_of((14534,), 0, True),
    "sums along rows": sum_of((35, 151), 1, True),
    "sums along columns": sum_of((2, 70, 19), 1, True),
    "one uneven sum": sum_of((1134,), 0, False),
    "uneven sums": sum_of((37, 9), 0, False),
    "uneven sums as a product": sum_of((301, 67), 1, False),
    "short rules": rules_of(19, 13),
    "long rules": rules_of(2, 131),
    "few nodes": quadrature_of(5),
    "many nodes": quadrature_of(37),
    "mittag-leffler": mittag_leffler_values,
}


def assert_agrees_with_the_cpu(work, dtype):
    assert native.has_kernels(torch.device("cuda", 0))
    torch.manual_seed(0)
    expected = work(F64, "cpu")
    torch.manual_seed(0)
    assert_all_close(work(dtype, "cuda"), expected, 1e-11 if dtype is F64 else 1e-3)


@dtypes
@pytest.mark.parametrize("name", WORK)
def test_the_gpu_agrees_with_the_cpu(name, dtype):
    assert_agrees_with_the_cpu(WORK[name], dtype)


@dtypes
def test_a_solve_that_keeps_no_tape(monkeypatch, dtype):
    monkeypatch.setattr(program, "_TAPE_BYTES", {False: 0, True: 0})
    assert_agrees_with_the_cpu(solve_of((4, 11, 4), 531, native=True), dtype)
