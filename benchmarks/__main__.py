"""Runs the benchmarks: `python -m benchmarks [--device cuda] [name ...]`."""

import argparse
import importlib

import torch

from fdefast._info import describe

# These run by default. The studies of the solver, of learning and of discovery run by name.
KERNELS = ["training_step", "history_step", "sampled_data", "quadrature", "special"]
DEFAULTS = {
    "cpu": [*KERNELS, "accuracy", "other_shapes", "every_function", "start_up"],
    "cuda": KERNELS,
}

parser = argparse.ArgumentParser(prog="python -m benchmarks")
parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
parser.add_argument("names", nargs="*", help="modules of this folder")
options = parser.parse_args()
if options.device == "cuda" and not torch.cuda.is_available():
    parser.error("torch finds no CUDA device")
print(describe())
for name in options.names or DEFAULTS[options.device]:
    torch.set_num_threads(1)
    importlib.import_module(f"benchmarks.{name}").run(options.device)
