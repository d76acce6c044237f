"""Chooses a tensor's range by the error that it causes. Memory stays flat however much is seen."""

import math

import numpy as np
import torch

from hexport.backend.analysis.accuracy import quiet_part, slice_powers
from hexport.backend.analysis.values import MASKED
from hexport.backend.ir import Bounds, Encoding

HEADROOM = 1.25
"""At 16 bits, room for data that calibration did not see costs next to nothing."""

_TAIL = 512
_CHUNKS = 1024
_CLIPPING_WEIGHT = 4
"""Clipping hits the few large values, which matter more than their squared error says."""
_SOFTMAX_DEPTH = {8: 4.0, 16: 9.0}


class Range:
    """Keeps a tensor's extremes and its tails. Rounding error needs only a count."""

    def __init__(self) -> None:
        self.count = 0
        self.tails = [torch.zeros(1), torch.zeros(1)]
        """The largest magnitudes seen below zero, and above."""
        self._fitted = [0.0, 0.0]
        """The same two, of all but the samples that were held out."""

    def observe(self, x: torch.Tensor, held_out: bool = False) -> None:
        flat = x.detach().float()
        order = sorted(range(x.dim()), key=x.stride().__getitem__, reverse=True)
        flat = flat.permute(order).reshape(-1)
        self.count += flat.numel()
        # Only each chunk's extremes can join a tail, which spares sorting the whole tensor.
        width = math.gcd(len(flat), 2 ** max(len(flat) // _CHUNKS, 1).bit_length() // 2)
        chunks = flat.view(width, -1)
        for side, extremes in enumerate((-chunks.amin(0), chunks.amax(0))):
            fresh = extremes.nan_to_num_(0, 0, 0).numpy(force=True)
            if not held_out:
                self._fitted[side] = max(self._fitted[side], float(fresh.max()))
            merged = np.concatenate([self.tails[side], fresh])
            largest = np.partition(merged, -min(_TAIL, len(merged)))[-_TAIL:]
            self.tails[side] = torch.from_numpy(largest.copy())

    def fade(self) -> None:
        """In training the values drift, so earlier steps count for less and less."""
        self.count, self.tails = int(self.count * 0.9), [tail * 0.99 for tail in self.tails]

    @property
    def extremes(self) -> tuple[float, float]:
        return -self.tails[0].max().item(), self.tails[1].max().item()

    def without_held_out(self, encoding: Encoding) -> tuple[float, float] | None:
        """Where the encoding would end had the held-out samples not widened it, if they did."""
        seen, fitted = self.extremes, (-self._fitted[0], self._fitted[1])
        room = HEADROOM if encoding.bits > 8 else 1
        low, high = (
            end * before / after if abs(after) > abs(before) * room else sign * math.inf
            for end, before, after, sign in zip(encoding.range, fitted, seen, (-1, 1), strict=True)
        )
        return None if (low, high) == (-math.inf, math.inf) else (low, high)

    def encoding(self, bits: int, symmetric: bool = False) -> Encoding:
        low, high = self.extremes
        if bits > 8:
            return Encoding.covering(low * HEADROOM, high * HEADROOM, bits, symmetric)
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

    def __init__(self) -> None:
        super().__init__()
        self.lowest_peak, self.highest, self.length = math.inf, -math.inf, 1

    def observe(self, x: torch.Tensor, held_out: bool = False) -> None:
        peaks = x.detach().amax(-1)
        peaks = peaks[peaks > MASKED]
        if peaks.numel():
            super().observe(peaks, held_out)
            self.lowest_peak = min(self.lowest_peak, peaks.min().item())
            self.highest = max(self.highest, peaks.max().item())
        self.length = x.shape[-1]

    def without_held_out(self, encoding: Encoding) -> tuple[float, float] | None:
        found = super().without_held_out(encoding)
        return found and (-math.inf, found[1])

    def encoding(self, bits: int, symmetric: bool = False) -> Encoding:
        if self.highest < self.lowest_peak:
            return Encoding.covering(-1, 1, bits)
        spare = (self.highest - self.lowest_peak) * (HEADROOM - 1) * (bits > 8)
        depth = _SOFTMAX_DEPTH[bits] + math.log(self.length)
        return Encoding.covering(self.lowest_peak - spare - depth, self.highest + spare, bits)


class OutputRange(Range):
    """Of a tensor that no layer follows. It gets all the room that 16 bits can spare."""

    def __init__(self) -> None:
        super().__init__()
        self._total = 0.0
        self._powers: list[torch.Tensor] = []

    def observe(self, x: torch.Tensor, held_out: bool = False) -> None:
        super().observe(x)
        x = torch.atleast_1d(x.detach())
        self._total += x.nan_to_num(0, 0, 0).sum().item()
        powers = [slice_powers(x, axis) for axis in range(x.dim())]
        is_alike = [len(p) for p in self._powers] == list(x.shape)
        self._powers = (
            list(map(torch.add, self._powers, powers, strict=True)) if is_alike else powers
        )

    @property
    def quiet_size(self) -> float | None:
        """Of the part that is far smaller than the rest, if there is one."""
        parts = (quiet_part(powers, self.count // len(powers)) for powers in self._powers)
        return min((part[1] for part in parts if part), default=None)

    def affordable(self, decibels: float) -> Bounds:
        """The widest range in which rounding to 16 bits leaves the values that precise."""
        if not self.count:
            return Bounds(0, 0)
        mean, power = self._total / self.count, self._powers[0].sum().item() / self.count
        spread = self.quiet_size or max(power - mean**2, power / 64) ** 0.5
        reach = spread * 10 ** (-decibels / 20) * 12**0.5 * 2**15
        return Bounds(mean - reach, mean + reach)

    def roomy(self, proved: Bounds, decibels: float) -> Encoding:
        spare, (low, high) = self.affordable(decibels), self.extremes
        wide = Bounds(min(spare.low, low * HEADROOM), max(spare.high, high * HEADROOM))
        return Encoding.covering(*wide.within(proved.low, proved.high)[:2], 16)
