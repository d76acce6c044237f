"""The one measure of accuracy that hexport reports."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch

from hexport.backend.ir.conversion import in_reals

_GAP = 16
"""Slices of a tensor are parts of their own if one is this many times larger than the next."""
_LEAST_SHARE, _FEWEST_VALUES = 0.1, 4
_AS_GOOD_AS_ZERO = 0.01
"""A quiet part is measured against this at least, or this share of a small tensor's loud part."""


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


def combined(*ratios: float) -> float:
    """Of independent sources of noise on one signal."""
    return decibels(1, sum(10 ** (-max(ratio, -300) / 10) for ratio in ratios))


def slice_powers(x: torch.Tensor, axis: int) -> torch.Tensor:
    """The sum of squares of each slice along the axis."""
    squares = x.nan_to_num(0, 0, 0).double().square()
    return squares.movedim(axis, 0).reshape(x.shape[axis], -1).sum(1)


def quiet_part(powers: torch.Tensor, count: int) -> tuple[torch.Tensor, float] | None:
    """The slices that are far smaller than the rest, such as scores beside boxes, and their size.

    `powers` are of slices of `count` values each.
    """
    sizes = (powers / count).sqrt()
    ranked = sizes[sizes > 0].sort().values
    gaps = (ranked[1:] > _GAP * ranked[:-1]).nonzero().flatten()
    gaps = gaps[gaps + 1 >= _LEAST_SHARE * len(sizes)]
    if count < _FEWEST_VALUES or not len(gaps):
        return None
    quiet = (sizes > 0) & (sizes <= ranked[gaps[0]])
    least = _AS_GOOD_AS_ZERO * min(ranked[-1].item(), 1)
    return quiet, max(sizes[quiet].square().mean().sqrt().item(), least)


def sqnr_by_parts(expected: torch.Tensor, actual: torch.Tensor) -> float:
    """The whole, or a quiet part if that is worse. The first axis counts the runs."""
    worst, errors = sqnr(expected, actual), actual.double() - expected.double()
    for axis in range(1, expected.dim()) if expected.numel() else ():
        count = expected.numel() // expected.shape[axis]
        if found := quiet_part(slice_powers(expected, axis), count):
            quiet, size = found
            noise = slice_powers(errors, axis)[quiet].mean().item() / count
            worst = min(worst, decibels(size**2, noise))
    return worst


def worst_sqnr(expected: Sequence[Sequence[Any]], actual: Sequence[Sequence[Any]]) -> float:
    """Of the real outputs, each pooled over the runs. Integers count if there is nothing else."""
    pooled = defaultdict(list)
    for run in zip(expected, actual, strict=True):
        for position, (wanted, found) in enumerate(zip(*run, strict=True)):
            if isinstance(wanted, torch.Tensor):
                wanted, found = in_reals(wanted), in_reals(found)
                pooled[wanted.is_floating_point(), position, wanted.shape].append((wanted, found))
    any_real = any(is_real for is_real, *_ in pooled)
    chosen = (zip(*pairs, strict=True) for (real, *_), pairs in pooled.items() if real == any_real)
    return min((sqnr_by_parts(*map(torch.stack, both)) for both in chosen), default=math.inf)
