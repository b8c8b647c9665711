"""Runs the benchmarks: `python -m benchmarks [--device cuda] [name ...]`."""

import argparse
import importlib

import torch

from fdefast._info import describe

# These run by default; each checks its results before it times them.
KERNELS = ["training_step", "history_step", "sampled_data", "quadrature", "special"]

parser = argparse.ArgumentParser(prog="python -m benchmarks")
parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
parser.add_argument("names", nargs="*", default=KERNELS, help="modules of this folder")
options = parser.parse_args()
if options.device == "cuda" and not torch.cuda.is_available():
    parser.error("torch finds no CUDA device")
print(describe())
for name in options.names:
    importlib.import_module(f"benchmarks.{name}").run(options.device)
