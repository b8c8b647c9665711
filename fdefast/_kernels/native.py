"""Loads the compiled back ends and launches their kernels."""

import ctypes
import functools
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

import torch

from .._torch_internals import EXTENSION_FILE, raw_cuda_stream

try:
    from fdefast_native import bindings
except ImportError as error:
    raise ImportError(
        "fdefast's compiled kernels are missing: run `pip install .` in its source folder"
    ) from error

_FOLDER = Path(bindings.__file__).parent
_DTYPES = (torch.float32, torch.float64, torch.int32, torch.int64, torch.uint8)  # as in launch.h
CPU = torch.device("cpu")
_VECTOR_BYTES = {"avx512": 64, "avx2": 32, "neon": 16, "baseline": 16}


class Processor(NamedTuple):
    """What a launch can count on."""

    on_gpu: bool
    workers: int  # threads, or multiprocessors
    shared_bytes: int  # for one GPU block
    vector_bytes: int  # of one CPU register


class Fixed(NamedTuple):
    """A tensor whose memory a kernel can use as it is, looked at once for many launches."""

    dtype: torch.dtype
    device: torch.device
    size: int
    address: int
    tensor: torch.Tensor


def fixed(arguments: dict[str, Any]) -> dict[str, Any]:
    """The same arguments, quicker to launch with. Their tensors must not be resized."""
    return {
        name: Fixed(x.dtype, x.device, x.numel(), address, x)
        if isinstance(x, torch.Tensor)
        and x.is_contiguous()
        and not x.is_neg()
        and (address := x.data_ptr())
        else x
        for name, x in arguments.items()
    }


def is_built(name: str) -> bool:
    return (_FOLDER / f"backend_{name}.so").exists()


def cuda_architectures() -> str:
    """As CMAKE_CUDA_ARCHITECTURES has them: "80-real;90", say."""
    return (_FOLDER / "cuda_architectures").read_text()


def _runs_on(architectures: str, card: int) -> bool:
    """Machine code serves later cards of its own family, and PTX all later cards."""
    built = [(int(number), real) for number, real in re.findall(r"(\d+)(-real)?", architectures)]
    fits = (number <= card and (not real or number // 10 == card // 10) for number, real in built)
    return not built or any(fits)  # "native" and "all" name no number


def instruction_sets() -> list[str]:
    """The CPU back ends that were built and that this processor can run, best first."""
    return [name for name in bindings.instruction_sets() if is_built(name)]


@functools.cache
def instruction_set() -> str:
    """The CPU back end in use: the best one, unless FDEFAST_ISA names another."""
    usable = instruction_sets()
    name = os.environ.get("FDEFAST_ISA", usable[0])
    if name not in usable:
        raise ValueError(f"FDEFAST_ISA is {name!r}, but this machine can run only {usable}")
    return name


def _address(library: Path, symbol: str) -> int:
    return ctypes.cast(getattr(ctypes.CDLL(str(library)), symbol), ctypes.c_void_p).value or 0


@functools.cache
def _backend(name: str) -> Any:
    return bindings.Backend(
        _address(_FOLDER / f"backend_{name}.so", "fdefast_find_kernel"),
        _address(Path(EXTENSION_FILE), "torch_parallel_for"),
        _DTYPES,
        lambda count, dtype, device: _in_huge_pages(torch.empty(count, dtype=dtype, device=device)),
    )


@functools.cache
def _gpu(index: int) -> Processor:
    card = torch.cuda.get_device_properties(index)
    shared_bytes = card.shared_memory_per_block_optin  # type: ignore[attr-defined]
    return Processor(True, card.multi_processor_count, shared_bytes, 0)


@functools.cache
def has_kernels(device: torch.device) -> bool:
    """Whether `launch` works on this device. Where it does not, plain torch has to serve."""
    if device.type == "cuda" and torch.version.cuda and is_built("cuda"):
        major, minor = torch.cuda.get_device_capability(device)
        return _runs_on(cuda_architectures(), 10 * major + minor)
    return device.type == "cpu"


def _cpu() -> Processor:
    return Processor(False, torch.get_num_threads(), 0, _VECTOR_BYTES[instruction_set()])


def processor(device: torch.device) -> Processor:
    return _cpu() if device == CPU else _gpu(device.index)


def empty(shape: tuple[int, ...], like: torch.Tensor) -> torch.Tensor:
    """Like `like.new_empty`, for a large array that is about to be filled."""
    return _in_huge_pages(like.new_empty(shape))


def _in_huge_pages(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.nbytes >= 4 << 20 and tensor.is_cpu:
        bindings.prefer_huge_pages(tensor.data_ptr(), tensor.nbytes)
    return tensor


_captured: list[object] = []


def keep_if_captured(like: torch.Tensor, *cached: object) -> None:
    """A CUDA graph replays addresses, so what it has captured must outlive any cache."""
    if like.is_cuda and torch.cuda.is_current_stream_capturing():
        _captured.append(cached)


def launch(kernel: str, like: torch.Tensor, /, **arguments: Any) -> dict[str, torch.Tensor]:
    """Run a kernel in the dtype and on the device of `like`; return the arrays that it made.

    The kernel's constructor names its arguments. Each tensor is checked there for dtype, device,
    contiguity and size. On CUDA the launch goes to torch's current stream and does not wait.
    """
    return run(kernel, like.dtype, like.device, arguments)


def run(
    kernel: str, dtype: torch.dtype, device: torch.device, arguments: dict[str, Any]
) -> dict[str, torch.Tensor]:
    """`launch` for a caller that keeps its arguments from one launch to the next."""
    if device == CPU:
        cpu = _backend(instruction_set())
        return cpu.launch(kernel, dtype, device, 0, 0, torch.get_num_threads(), 0, arguments)
    index, gpu = device.index, _gpu(device.index)
    if index != torch.cuda.current_device():
        with torch.cuda.device(index):
            return run(kernel, dtype, device, arguments)
    stream = raw_cuda_stream(index)
    return _backend("cuda").launch(
        kernel, dtype, device, index, stream, gpu.workers, gpu.shared_bytes, arguments
    )
