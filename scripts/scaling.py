"""Shows how lowering time and memory grow with a model's depth and weights."""

import argparse
import functools
import itertools
import multiprocessing
import re
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import psutil
import torch
from tabulate import tabulate

from hexport import lower

WIDTH = 1024
"""A layer then has 50 MB of weights."""


def megabytes(process: psutil.Process, name: str) -> float:
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(re.findall(rf"{name}:\s*(\d+) kB", status)[0]) * 1024 / 1e6


def measure(layers: int, scheme: str, methods: int) -> list[object]:
    inputs = {"prefill": torch.randn(1, 32, WIDTH), "decode": torch.randn(1, 1, WIDTH)}
    inputs = dict(itertools.islice(inputs.items(), methods))
    lower(torch.nn.ReLU(), inputs["prefill"])  # What is imported on first use is not the model's.
    block = functools.partial(torch.nn.TransformerEncoderLayer, batch_first=True)
    model = torch.nn.Sequential(*(block(WIDTH, 16, 4 * WIDTH) for _ in range(layers)))
    this = psutil.Process()
    Path("/proc/self/clear_refs").write_text("5")  # The kernel then counts its peak from here.
    before, start = megabytes(this, "VmRSS"), time.perf_counter()
    calibration = {name: [x] * 4 for name, x in inputs.items()}
    lower(dict.fromkeys(inputs, model), inputs, precision=scheme, calibration=calibration)
    seconds, added = time.perf_counter() - start, megabytes(this, "VmHWM") - before
    weights = sum(parameter.nbytes for parameter in model.parameters()) / 1e6
    compiler = max(megabytes(child, "VmHWM") for child in this.children())
    return [layers, scheme, methods, weights, seconds, added, added / weights, compiler]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("layers", nargs="*", type=int, default=[8, 20])
    parser.add_argument("--precision", nargs="+", default=["fp16", "16a8w"])
    parser.add_argument("--methods", nargs="+", type=int, choices=[1, 2], default=[1, 2])
    arguments = parser.parse_args()
    cases = itertools.product(arguments.layers, arguments.precision, arguments.methods)
    fresh = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, fresh, max_tasks_per_child=1) as pool:
        rows = list(pool.map(measure, *zip(*cases, strict=True)))
    headers = "layers,scheme,methods,weights MB,s,we add MB,times the weights,compiler MB"
    print(tabulate(rows, headers.split(","), "github", floatfmt=".2f"))


if __name__ == "__main__":
    main()
