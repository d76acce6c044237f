"""Prints the fewest cycles that each benchmark's arithmetic, and its weights, would allow."""

import functools

import torch
from back_ends import SOC
from benchmark import SETS
from tabulate import tabulate
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode
from workloads import WORKLOADS

import hexport

BYTES_A_CYCLE = 30.6
"""What the estimate gives a chain of matrix-vector products, which only streams weights."""


def products(model: torch.nn.Module, inputs: tuple[torch.Tensor, ...]) -> float:
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        model(*inputs)
    return counter.get_total_flops() / 2


@functools.cache
def products_a_cycle(scheme: str) -> float:
    """What each further layer adds to a chain of dense convolutions that fits on the chip."""
    layers, x = (
        [torch.nn.Conv2d(128, 128, 3, padding=1) for _ in range(8)],
        torch.randn(1, 128, 64, 64),
    )
    few, many = (
        hexport.lower(torch.nn.Sequential(*layers[:count]), x, SOC, scheme, [x]).report.cycles
        for count in (4, 8)
    )
    return 4 * products(layers[0], (x,)) / (many - few)


def main() -> None:
    rows = []
    for case in SETS["main"].split():
        name, scheme = case.split(":")
        work, rate = WORKLOADS[name](), products_a_cycle(scheme)
        layers = (
            m for m in work.model.modules() if isinstance(m, torch.nn.Linear | torch.nn.Conv2d)
        )
        weight_bytes = sum(layer.weight.numel() for layer in layers) * (
            2 if scheme == "fp16" else 1
        )
        arithmetic = products(work.model, work.calibration[0]) / rate
        rows.append([case, rate, arithmetic, weight_bytes / BYTES_A_CYCLE])
    headers = ["case", "products a cycle", "cycles for arithmetic", "cycles for weights"]
    print(tabulate(rows, headers, "github", floatfmt=",.0f"))


if __name__ == "__main__":
    main()
