"""The public simulation: its time beside eager PyTorch's, and its accuracy beside the emulator's.

python scripts/simulation.py [--calls N] [MODEL:SCHEME ...]
"""

import argparse
import itertools
import time

import torch
from back_ends import SOC
from workloads import WORKLOADS

import hexport
from hexport.backend.analysis.accuracy import worst_sqnr

CASES = "resnet50:8a8w resnet50:16a8w resnet50:fp16 minilm:16a8w minilm:fp16".split()


@torch.no_grad()
def measure(name: str, scheme: str, calls: int) -> str:
    work = WORKLOADS[name]()
    lowered = hexport.lower(work.model, work.calibration[0], SOC, scheme, work.calibration)
    simulation, seconds = lowered.simulation(), [0.0, 0.0]
    for inputs in itertools.islice(itertools.cycle(work.calibration), calls):
        for side, run in enumerate((work.model, simulation)):
            start = time.process_time()
            run(*inputs)
            seconds[side] += time.process_time() - start
    with hexport.load(lowered.buffer) as loaded:
        runs = work.model, simulation, loaded
        exact, simulated, real = ([[run(*x)] for x in work.held_out] for run in runs)
    return (
        f"{seconds[1] / seconds[0]:.2f} times eager's {seconds[0]:.1f} CPU seconds; "
        f"{worst_sqnr(exact, simulated):.1f} dB simulated, {worst_sqnr(exact, real):.1f} emulated"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=CASES)
    parser.add_argument("--calls", type=int, default=1000)
    arguments = parser.parse_args()
    for case in arguments.cases:
        name, scheme = case.split(":")
        print(f"{case}: {measure(name, scheme, arguments.calls)}", flush=True)
