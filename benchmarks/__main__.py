"""Runs the benchmarks: `python -m benchmarks [--device cuda] [name[:section,...] ...]`."""

import argparse
import importlib
import time

import torch

from fdefast._info import describe

from . import harness

# These run by default. The studies of the solver, of learning and of discovery run by name.
KERNELS = ["training_step", "history_step", "sampled_data", "quadrature", "special", "blocks"]
KERNELS += ["default_call"]
DEFAULTS = {
    "cpu": [
        *KERNELS,
        "second_derivative",
        "fields",
        "accuracy",
        "other_shapes",
        "every_function",
        "start_up",
    ],
    "cuda": KERNELS,
}

parser = argparse.ArgumentParser(prog="python -m benchmarks")
parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
parser.add_argument(
    "--cpu-time", action="store_true", help="not the wall clock: for a busy machine"
)
parser.add_argument("names", nargs="*", help="modules of this folder")
options = parser.parse_args()
if options.device == "cuda" and not torch.cuda.is_available():
    parser.error("torch finds no CUDA device")
if options.cpu_time:
    harness.clock = time.process_time
print(describe())
for name in options.names or DEFAULTS[options.device]:
    torch.set_num_threads(1)
    module, *sections = name.replace(":", ",").split(",")
    importlib.import_module(f"benchmarks.{module}").run(options.device, *sections)
