"""How real numbers are stored as integers."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


@dataclass(frozen=True)
class Encoding:
    """`real = scale * (stored - zero_point)`, for a whole tensor."""

    bits: int
    scale: float
    zero_point: int = 0
    signed: bool = False

    @classmethod
    def covering(cls, low: float, high: float, bits: int, symmetric: bool = False) -> Encoding:
        """The finest unsigned encoding that holds `low`, `high` and an exact zero."""
        low, high, steps = min(low, 0.0), max(high, 0.0), 2**bits - 1
        if high - low < 1e-12:
            high = 1e-3  # Any scale holds zeros; this one upsets no neighbour's arithmetic.
        if symmetric:
            return cls(bits, float(np.float32(max(-low, high) / (steps // 2))), steps // 2 + 1)
        zero_point = min(max(round(-low / (high - low) * steps), low < 0), steps - (high > 0))
        scale = max(-low / max(zero_point, 1), high / max(steps - zero_point, 1))
        return cls(bits, float(np.float32(scale)), int(zero_point))

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(f"{'int' if self.signed else 'uint'}{max(self.bits, 8)}")

    @property
    def limits(self) -> tuple[int, int]:
        lowest = -(2 ** (self.bits - 1)) if self.signed else 0
        return lowest, lowest + 2**self.bits - 1

    @property
    def range(self) -> tuple[float, float]:
        lowest, highest = self.limits
        return (lowest - self.zero_point) * self.scale, (highest - self.zero_point) * self.scale

    @property
    def is_symmetric(self) -> bool:
        return self.zero_point == 2 ** (self.bits - 1)

    def widened(self, bits: int, symmetric: bool = False) -> Encoding:
        """The same range, in that many bits."""
        if self.bits == bits and (self.is_symmetric or not symmetric):
            return self
        return Encoding.covering(*self.range, bits, symmetric)

    def unsigned(self) -> Encoding:
        """The same real values in the unsigned storage that HTP's activations use."""
        return replace(self, zero_point=self.zero_point - self.limits[0], signed=False)

    def quantize(self, real: Array) -> Array:
        real = real.astype(np.float64 if self.bits > 16 else np.float32, copy=False)
        steps = np.rint(np.clip(real, *self.range) / self.scale) + self.zero_point
        return np.asarray(np.clip(steps, *self.limits), self.dtype)

    def dequantize(self, stored: Array) -> Array:
        real = np.array(stored, np.float32)
        real -= self.zero_point
        return np.multiply(real, self.scale, out=real)


@dataclass(frozen=True, eq=False)
class ChannelEncoding:
    """`real = scale * stored`, signed, with one scale for each slice along `axis`.

    With `multipliers` (channels x blocks), each run of inputs along `block_axis` has a whole
    multiple of its channel's scale. HTP expands such 4-bit blocks to 8 bits as it loads them.
    """

    bits: int
    scales: Array
    axis: int
    multipliers: Array | None = None
    block_axis: int = 0

    @classmethod
    def blockwise(cls, steps: Array, axis: int, block_axis: int) -> ChannelEncoding:
        """The 4-bit encoding whose steps are nearest above `steps` (channels x blocks)."""
        scales = (steps.max(axis=1) / 16).astype(np.float32)
        multipliers = np.ceil(steps / scales[:, None] - 1e-3).clip(1, 16).astype(np.uint8)
        return cls(4, scales, axis, multipliers, block_axis)

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(f"int{max(self.bits, 8)}")

    @property
    def limits(self) -> tuple[int, int]:
        return -(2 ** (self.bits - 1)), 2 ** (self.bits - 1) - 1

    def steps(self, shape: tuple[int, ...]) -> Array:
        """The scale of each element, broadcastable to `shape`."""
        spread = [1] * len(shape)
        spread[self.axis] = len(self.scales)
        if self.multipliers is None:
            return self.scales.reshape(spread)
        spread[self.block_axis] = shape[self.block_axis]
        block = shape[self.block_axis] // self.multipliers.shape[1]
        steps = np.repeat(self.scales[:, None] * self.multipliers, block, axis=1)
        return (steps if self.axis < self.block_axis else steps.T).reshape(spread)

    def dequantize(self, stored: Array) -> Array:
        return np.multiply(stored, self.steps(stored.shape), dtype=np.float32)


AnyEncoding = Encoding | ChannelEncoding
