"""The one measure of accuracy that hexport reports."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch


def sqnr(expected: torch.Tensor, actual: torch.Tensor) -> float:
    """Signal to noise in dB. Infinities and NaNs must match, and are then left out."""
    expected, actual = expected.double().flatten(), actual.double().flatten()
    finite = expected.isfinite()
    if not finite.all():
        if not torch.allclose(actual[~finite], expected[~finite], equal_nan=True):
            return -math.inf
        expected, actual = expected[finite], actual[finite]
    return decibels(expected.square().sum().item(), (actual - expected).square().sum().item())


def decibels(signal: float, noise: float) -> float:
    if not noise:
        return math.inf
    return 10 * math.log10(signal / noise) if signal and math.isfinite(noise) else -math.inf


def worst_sqnr(expected: Sequence[Sequence[Any]], actual: Sequence[Sequence[Any]]) -> float:
    """Of the real outputs, each pooled over the runs. One flipped index says little, so indices
    count only if there is nothing else."""
    pooled = defaultdict(list)
    for run in zip(expected, actual, strict=True):
        for position, (wanted, found) in enumerate(zip(*run, strict=True)):
            if isinstance(wanted, torch.Tensor):
                pooled[wanted.is_floating_point(), position].append(
                    (wanted.flatten(), found.flatten())
                )
    any_real = any(is_real for is_real, _ in pooled)
    chosen = (
        zip(*pairs, strict=True) for (is_real, _), pairs in pooled.items() if is_real == any_real
    )
    return min(
        (sqnr(torch.cat(wanted), torch.cat(found)) for wanted, found in chosen), default=math.inf
    )
