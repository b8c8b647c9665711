"""The CUDA kernel bodies on CPU threads, with real barriers, under the sanitizers."""

import shutil

import emulator
import pytest
import torch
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

pytestmark = pytest.mark.skipif(not emulator.COMPILER, reason="no C++ compiler")
H100 = (132, 227 * 1024)  # multiprocessors, and the shared memory of a block


@pytest.fixture(scope="module")
def cache(request, tmp_path_factory):
    kept = getattr(request.config, "cache", None)
    return kept.mkdir("emulator") if kept else tmp_path_factory.mktemp("emulator")


@pytest.fixture(scope="module", params=["address,undefined", "thread"])
def executable(request, cache):
    return emulator.build(request.param, cache)


def assert_agrees_with_the_cpu(work, executable, card=H100, dtype=F64):
    """The reference is the CPU back end in float64."""
    torch.manual_seed(0)
    expected = work(F64, "cpu")
    torch.manual_seed(0)
    with emulator.emulated_gpu(executable, *card):
        assert_all_close(work(dtype, "cpu"), expected, 1e-11 if dtype is F64 else 2e-5)


SOLVES = {
    "direct sums": (directly(solve_of((3, 7, 3), 5, 9, native=True)), (1, H100[1]), F64),
    "direct sums, called": (
        directly(solve_of((3, 5, 3), 5, 9, native=False, method="euler")),
        H100,
        F64,
    ),
    "the default call with gates": (default_call_of(11, torch.nn.ReLU, True), (1, H100[1]), F64),
    "the default call, called": (default_call_of(11, torch.nn.ReLU, False), H100, F64),
    "a warp for each trajectory": (solve_of((1, 10, 1), 2, 17, native=True), H100, F64),
    "a block for each trajectory": (solve_of((3, 67, 37, 3), 1, native=True), H100, torch.float32),
    "ragged tiles": (solve_of((5, 19, 5), 13, native=True, orders=True), (1, H100[1]), F64),
    "a thread for each trajectory": (
        solve_of((2, 5, 2), 109, method="euler", native=True),
        (1, H100[1]),
        F64,
    ),
    "a held input": (solve_of((2, 5, 2), 5, native=True, held=True), (1, H100[1]), F64),
    "little shared memory": (solve_of((33, 9, 33), 9, 2, native=True), (1, 4096), torch.float32),
    "called": (solve_of((7, 5, 7), 11, 2, native=False, orders=True), H100, F64),
    "called, euler": (
        solve_of((7, 5, 7), 5, 17, native=False, method="euler"),
        (1, H100[1]),
        torch.float32,
    ),
}


@pytest.mark.parametrize("name", SOLVES)
def test_solves(executable, name):
    work, card, dtype = SOLVES[name]
    assert_agrees_with_the_cpu(work, executable, card, dtype)


def test_a_solve_that_keeps_no_tape(monkeypatch, executable):
    monkeypatch.setattr(program, "_TAPE_BYTES", {False: 0, True: 0})
    assert_agrees_with_the_cpu(solve_of((4, 11, 4), 7, native=True), executable, (1, H100[1]))


@pytest.mark.parametrize(
    ("shape", "dim", "even"),
    [
        ((4534,), 0, True),
        ((35, 151), 1, True),
        ((2, 70, 19), 1, True),
        ((37,), 0, False),
        ((7, 9), 0, False),
        ((35, 5), 1, False),
    ],
)
def test_whole_sequence_sums(executable, shape, dim, even):
    assert_agrees_with_the_cpu(sum_of(shape, dim, even), executable, (3, H100[1]))


@pytest.mark.parametrize(("rules", "n"), [(19, 13), (2, 131)])
def test_gauss_jacobi_rules(rules, n, executable):
    assert_agrees_with_the_cpu(rules_of(rules, n), executable)


@pytest.mark.parametrize("nodes", [5, 37])
def test_node_placement_and_sums(executable, nodes):
    assert_agrees_with_the_cpu(quadrature_of(nodes), executable, (2, H100[1]))


def test_mittag_leffler(executable):
    assert_agrees_with_the_cpu(mittag_leffler_values, executable)


@pytest.mark.parametrize(
    ("sanitizer", "file", "right", "wrong", "report"),
    [
        ("thread", "core/machine.h", "if (next->barrier) team.sync();", "", "data race"),
        (
            "address",
            "cuda/team.h",
            "index < count; index += size",
            "index <= count; index += size",
            "overflow",
        ),
    ],
    ids=["a removed barrier", "an index off by one"],
)
def test_a_planted_fault_is_caught(tmp_path, cache, sanitizer, file, right, wrong, report):
    csrc = shutil.copytree(emulator.CSRC, tmp_path / "csrc")
    text = (csrc / file).read_text()
    assert text.count(right) == 1
    (csrc / file).write_text(text.replace(right, wrong))
    faulty = emulator.build(sanitizer, cache, csrc, ["history_tables", "modes_loop"])
    with pytest.raises(emulator.SanitizerReport, match=report):
        assert_agrees_with_the_cpu(solve_of((3, 37, 3), 1, native=True), faulty)


@pytest.mark.parametrize(
    ("built", "cards"),
    [("80-real;90", [80, 86, 90, 120]), ("80-real", [80, 86]), ("86", [86, 90, 120])],
)
def test_only_cards_that_can_load_the_build_get_its_kernels(built, cards):
    assert [card for card in (75, 80, 86, 90, 120) if native._runs_on(built, card)] == cards
