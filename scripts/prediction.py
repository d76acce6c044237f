"""Sets the accuracy that `lower` predicts beside what the emulator gives on the same samples.

python scripts/prediction.py [MODEL:SCHEME ...]
"""

import sys

import torch
from back_ends import SOC
from workloads import WORKLOADS

import hexport
from hexport.backend.analysis.accuracy import worst_sqnr

CASES = (
    "resnet50:8a8w resnet50:16a8w minilm:8a8w minilm:16a8w dinov2:8a8w dinov2:16a8w "
    "distilgpt2:16a4w distilgpt2:16a4w_block"
)
HELD_OUT = 2


@torch.no_grad()
def measure(name: str, scheme: str) -> tuple[float | None, float]:
    work = WORKLOADS[name]()
    samples = work.calibration[:HELD_OUT]
    lowered = hexport.lower(work.model, samples[0], SOC, scheme, work.calibration, min_sqnr=None)
    with hexport.load(lowered.buffer) as loaded:
        found = [[loaded(*x)] for x in samples]
    return lowered.report.predicted_sqnr, worst_sqnr([[work.model(*x)] for x in samples], found)


if __name__ == "__main__":
    for case in sys.argv[1:] or CASES.split():
        predicted, measured = measure(*case.split(":"))
        print(f"{case}: {predicted:.1f} dB predicted, {measured:.1f} dB measured", flush=True)
