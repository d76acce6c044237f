"""Chooses a tensor's range by the error that it causes. Memory stays flat however much is seen."""

import math

import numpy as np
import torch

from hexport.backend.ir.encoding import Encoding

MASKED = -9e3
"""Values at or below this are masks, where a softmax follows."""

_TAIL = 512
_CHUNKS = 1024
_CLIPPING_WEIGHT = 4
"""Clipping hits the few large values, which matter more than their squared error says."""
_HEADROOM = 1.25
"""At 16 bits, room for data that calibration did not see costs next to nothing."""
_SOFTMAX_DEPTH = {8: 4.0, 16: 9.0}


class Range:
    """Keeps a tensor's extremes and its tails. Rounding error needs only a count."""

    def __init__(self) -> None:
        self.count = 0
        self.holds_mask = False
        self.tails = [torch.zeros(1), torch.zeros(1)]
        """The largest magnitudes seen below zero, and above."""

    def observe(self, x: torch.Tensor) -> None:
        flat = x.detach().float()
        flat = flat.permute(
            sorted(range(x.dim()), key=x.stride().__getitem__, reverse=True)
        ).reshape(-1)
        self.count += flat.numel()
        # Only each chunk's extremes can join a tail, which spares sorting the whole tensor.
        width = math.gcd(len(flat), 2 ** max(len(flat) // _CHUNKS, 1).bit_length() // 2)
        chunks = flat.view(width, -1)
        lows, highs = -chunks.amin(0), chunks.amax(0)
        self.holds_mask |= bool(lows.max() >= -MASKED)
        for side, extremes in enumerate((lows, highs)):
            merged = np.concatenate([self.tails[side], extremes.nan_to_num_(0, 0, 0).numpy()])
            self.tails[side] = torch.from_numpy(
                np.partition(merged, -min(_TAIL, len(merged)))[-_TAIL:].copy()
            )

    @property
    def extremes(self) -> tuple[float, float]:
        return -self.tails[0].max().item(), self.tails[1].max().item()

    def encoding(self, bits: int, symmetric: bool = False) -> Encoding:
        low, high = self.extremes
        if bits > 8:
            return Encoding.covering(low * _HEADROOM, high * _HEADROOM, bits, symmetric)
        shares = torch.linspace(0.2, 1, 33, dtype=torch.float64)
        limits = [tail.max() * shares for tail in self.tails]
        clipping = [
            (tail[None] - limit[:, None]).clamp(min=0).square().sum(1)
            for tail, limit in zip(self.tails, limits, strict=True)
        ]
        rounding = self.count * ((limits[0][:, None] + limits[1]) / 255).square() / 12
        error = rounding + _CLIPPING_WEIGHT * (clipping[0][:, None] + clipping[1])
        below, above = divmod(int(error.argmin()), len(shares))
        return Encoding.covering(-limits[0][below].item(), limits[1][above].item(), bits, symmetric)


class SoftmaxRange(Range):
    """What lies far below each row's peak adds nothing to a softmax, so it sets no range."""

    def __init__(self, dim: int = -1) -> None:
        super().__init__()
        self.dim = dim
        self.lowest, self.lowest_peak, self.highest, self.length = math.inf, math.inf, -math.inf, 1

    def observe(self, x: torch.Tensor) -> None:
        peaks = x.detach().amax(self.dim)
        peaks = peaks[peaks > MASKED]
        if peaks.numel():
            self.lowest_peak = min(self.lowest_peak, peaks.min().item())
            self.highest = max(self.highest, peaks.max().item())
        self.length = x.shape[self.dim] if x.dim() else 1

    def encoding(self, bits: int, symmetric: bool = False) -> Encoding:
        if self.highest < self.lowest_peak:
            return Encoding.covering(-1, 1, bits)
        spare = (self.highest - self.lowest_peak) * (_HEADROOM - 1) * (bits > 8)
        depth = _SOFTMAX_DEPTH[bits] + math.log(self.length)
        return Encoding.covering(self.lowest_peak - spare - depth, self.highest + spare, bits)
