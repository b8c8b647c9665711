"""Sends fdefast's launches to its CUDA back end, compiled for CPU threads under a sanitizer."""

import contextlib
import fcntl
import hashlib
import os
import shutil
import struct
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
import torch

from fdefast._kernels import native

HERE = Path(__file__).parent
CSRC = HERE.parents[1] / "csrc"
COMPILER = shutil.which(os.environ.get("CXX", "c++"))


class SanitizerReport(Exception):
    pass


def build(sanitizer, cache, csrc=CSRC, kernels=("*",)):
    """The emulator's executable. Objects are kept in `cache` under a hash of what they include."""
    flags = [COMPILER, "-std=c++17", "-O1", "-g1", "-pthread", f"-fsanitize={sanitizer}"]
    flags += ["-fno-sanitize-recover=all", *(f"-I{path}" for path in (csrc, csrc / "cuda", HERE))]
    sources = [HERE / "main.cpp", csrc / "core/registry.cpp"]
    sources += [path for name in kernels for path in sorted(csrc.glob(f"kernels/{name}.cpp"))]

    def made(command, identity):
        target = cache / hashlib.sha1(sanitizer.encode() + identity).hexdigest()
        with open(f"{target}.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # test runs side by side share the work
            if not target.exists():
                subprocess.run([*command, "-o", f"{target}.part"], check=True)
                os.replace(f"{target}.part", target)
        return target

    def compiled(source):
        text = subprocess.run([*flags, "-E", "-P", source], check=True, capture_output=True).stdout
        return made([*flags, "-c", source], text)

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = list(pool.map(compiled, sources))
    return made([*flags, *objects], repr(objects).encode())


@contextlib.contextmanager
def emulated_gpu(executable, multiprocessors, shared_bytes):
    """Within this, CPU tensors take the GPU's route: its tilings, geometry and kernel bodies."""
    options = {"TSAN_OPTIONS": "halt_on_error=1", "ASAN_OPTIONS": "detect_leaks=0"}
    gpu = native.Processor(True, multiprocessors, shared_bytes, 0)
    # Older sanitizers cannot start under a new kernel's address randomisation.
    command = ["setarch", "-R", executable] if shutil.which("setarch") else [executable]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with (
        tempfile.TemporaryFile("w+") as report,
        subprocess.Popen(command, stderr=report, env=os.environ | options, **pipes) as process,
        mock.patch.object(native, "run", lambda *call: _serve(process, report, gpu, *call)),
        mock.patch.object(native, "_cpu", lambda: gpu),
    ):
        yield


def _serve(process, report, gpu, kernel, dtype, device, arguments):
    def send(data):
        process.stdin.write(data)
        process.stdin.flush()

    def as_bytes(tensor, count):
        return tensor.detach().view(-1).numpy()[:count].view(np.uint8)

    send(f"{kernel} {dtype == torch.float64:d} {gpu.workers} {gpu.shared_bytes}\n".encode())
    arrays, outputs = [], {}
    while line := process.stdout.readline():
        request, name, code, count = line.decode().split()
        kind, count, value = native._DTYPES[int(code)], int(count), arguments.get(name)
        value = value.tensor if isinstance(value, native.Fixed) else value
        if request == "done":
            for array in arrays:
                array[:] = np.frombuffer(process.stdout.read(len(array)), np.uint8)
            return outputs
        if request == "allocate":
            outputs[name] = torch.empty(count, dtype=kind)
            arrays.append(as_bytes(outputs[name], count))
        elif request != "find":
            layout = {"integer": "q", "real": "d", "integers": f"{count}i"}[request]
            send(struct.pack(layout, *(value if request == "integers" else [value])))
        elif value is None:
            send(b"\0")
        else:
            assert value.dtype == kind and value.numel() >= count, name
            arrays.append(as_bytes(value, count))
            send(b"\1" + arrays[-1].tobytes())
    process.wait()
    report.seek(0)
    raise SanitizerReport(report.read())
