"""Shows how lowering time grows with the number of operators.

Our own time is what is left without torch.export and Qualcomm's library.
"""

import argparse
import contextlib
import multiprocessing
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any
from unittest import mock

import torch
from tabulate import tabulate

from hexport import lower


class Chain(torch.nn.Module):
    def __init__(self, operators: int) -> None:
        super().__init__()
        self.rounds = operators // 4

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for _ in range(self.rounds):
            x = (x * 1.01 + 0.1).sigmoid() - 0.3
        return x


def specimen(kind: str, length: int) -> tuple[torch.nn.Module, torch.Tensor]:
    if kind == "chain":
        return Chain(length), torch.randn(4, 16)
    return torch.nn.LSTM(16, 16, batch_first=True), torch.randn(1, length, 16)


@contextlib.contextmanager
def timed(owner: Any, name: str, spent: list[float]) -> Iterator[None]:
    real = getattr(owner, name)

    def call(*arguments: Any, **options: Any) -> Any:
        start = time.process_time()
        try:
            return real(*arguments, **options)
        finally:
            spent.append(time.process_time() - start)

    with mock.patch.object(owner, name, call):
        yield


def measure(kind: str, length: int, precision: str) -> tuple[float, float]:
    """Seconds in all, and of this process's CPU time those that are our own."""
    lower(*specimen(kind, 8))  # Whatever is imported on first use is not the model's cost.
    (model, x), exporting = specimen(kind, length), list[float]()
    start, cpu_start = time.perf_counter(), time.process_time()
    with timed(torch.export, "export", exporting):
        lower(model, x, precision=precision, calibration=[x], min_sqnr=None)
    return time.perf_counter() - start, time.process_time() - cpu_start - sum(exporting)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--precision", default="fp16")
    precision, rows = parser.parse_args().precision, []
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        for kind, length in (("chain", 1000), ("lstm", 100)):
            short, long = (
                pool.submit(measure, kind, n, precision).result() for n in (length, 10 * length)
            )
            rows.append([kind, f"{length}, {10 * length}", *short, *long, long[1] / short[1]])
    headers = ["graph", "lengths", "short s", "own", "long s", "own", "times our own"]
    print(tabulate(rows, headers, "github", floatfmt=".1f"))


if __name__ == "__main__":
    main()
