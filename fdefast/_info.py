"""What was built, and what will run on this machine."""

from importlib import metadata

import torch

from ._kernels import native


def describe() -> str:
    usable = ", ".join(native.instruction_sets())
    lines = [
        f"fdefast {metadata.version('fdefast')} on torch {torch.__version__}",
        f"CPU: {native.instruction_set()} kernels (usable here: {usable}), "
        f"{torch.get_num_threads()} threads",
    ]
    if native.is_built("cuda"):
        lines.append(f"CUDA kernels: built for {native.cuda_architectures()}")
    else:
        lines.append("CUDA kernels: not built (nvcc was not found, or FDEFAST_CUDA was OFF)")
    for index in range(torch.cuda.device_count()):
        ours = native.has_kernels(torch.device("cuda", index))
        path = "fdefast's kernels" if ours else "plain torch"
        lines.append(f"cuda:{index}, {torch.cuda.get_device_name(index)}: {path}")
    if not torch.cuda.is_available():
        lines.append("GPU: none that torch can use")
    return "\n".join(lines)
