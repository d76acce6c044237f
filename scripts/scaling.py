"""Shows how lowering time and memory grow with a model's depth and weights."""

import argparse
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor

import torch
from benchmark import watched
from tabulate import tabulate

from hexport import lower

WIDTH = 1024
"""A layer then has 50 MB of weights."""


def measure(layers: int, scheme: str) -> list[float]:
    x = torch.randn(1, 32, WIDTH)
    lower(torch.nn.ReLU(), x)  # Whatever is imported on first use is not the model's cost.
    with watched() as idle:
        time.sleep(0.2)
    blocks = (
        torch.nn.TransformerEncoderLayer(WIDTH, 16, 4 * WIDTH, batch_first=True)
        for _ in range(layers)
    )
    model = torch.nn.Sequential(*blocks)
    with watched() as figures:
        lower(model, x, precision=scheme, calibration=[x] * 4)
    weights = sum(parameter.nbytes for parameter in model.parameters()) / 1e6
    memory = figures["peak_mb"] - idle["peak_mb"]
    return [layers, weights, figures["seconds"], memory, memory / weights]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("layers", nargs="*", type=int, default=[2, 8, 20])
    parser.add_argument("--precision", default="fp16")
    arguments = parser.parse_args()
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
    ) as pool:
        rows = list(
            pool.map(measure, arguments.layers, [arguments.precision] * len(arguments.layers))
        )
    headers = ["layers", "weights MB", "s", "peak MB, less imports", "times the weights"]
    print(tabulate(rows, headers, "github", floatfmt=".1f"))


if __name__ == "__main__":
    main()
