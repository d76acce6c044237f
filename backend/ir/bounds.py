"""The least and the greatest value that a tensor can hold."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from hexport.backend.ir.encoding import Array


class Bounds(NamedTuple):
    low: float = -math.inf
    high: float = math.inf
    grain: float = 0.0
    """Every value is a multiple of this power of two: 1 for whole numbers, 0 if there is none."""

    @classmethod
    def of(cls, data: Array) -> Bounds:
        grain = 1.0
        if data.dtype.kind == "f":
            fractions, exponents = np.frexp(data[np.isfinite(data) & (data != 0)])
            bits = (fractions * 2.0**24).astype(np.int64)
            grain = float(np.ldexp(bits & -bits, exponents - 24).min(initial=1.0))
        return cls(float(data.min()), float(data.max()), grain)

    @property
    def size(self) -> float:
        return max(-self.low, self.high)

    @property
    def magnitude(self) -> Bounds:
        return Bounds(max(self.low, -self.high, 0), self.size, self.grain)

    @property
    def negated(self) -> Bounds:
        return Bounds(-self.high, -self.low, self.grain)

    def above_zero(self, least: float = 0) -> Bounds:
        """What a pole at zero makes of it is the model's own fault."""
        return self.within(self.grain or least, math.inf)

    def larger(self, other: Bounds) -> Bounds:
        return either(self, other)._replace(low=max(self.low, other.low))

    def smaller(self, other: Bounds) -> Bounds:
        return self.negated.larger(other.negated).negated

    def added(self, fewest: int, most: int) -> Bounds:
        """Of a sum of so many terms."""
        return self.times(Bounds(fewest, most, 1))

    def within(self, low: float, high: float) -> Bounds:
        return Bounds(min(max(self.low, low), high), max(min(self.high, high), low), self.grain)

    def plus(self, other: Bounds) -> Bounds:
        low, high = self.low + other.low, self.high + other.high
        low, high = -math.inf if math.isnan(low) else low, math.inf if math.isnan(high) else high
        return Bounds(low, high, min(self.grain, other.grain))

    def times(self, other: Bounds) -> Bounds:
        corners = [a * b if a and b else 0.0 for a in self[:2] for b in other[:2]]
        return Bounds(min(corners), max(corners), self.grain * other.grain)

    def through(self, monotonic: Callable[[float], float], grain: float = 0.0) -> Bounds:
        with np.errstate(all="ignore"):
            ends = [float(monotonic(np.float64(end))) for end in self[:2]]
        return Bounds(min(ends), max(ends), grain)


ANY, FLAG = Bounds(), Bounds(0, 1, 1)


def either(*choices: Bounds) -> Bounds:
    lows, highs, grains = zip(*choices, strict=True)
    return Bounds(min(lows), max(highs), min(grains))


def unchanged(node: Any, x: Bounds, *_: Bounds) -> Bounds:
    return x


def or_zero(node: Any, x: Bounds, *_: Bounds) -> Bounds:
    return either(x, Bounds(0, 0))


def monotonic(function: Any, least: float = -math.inf, grain: float = 0) -> Callable[..., Bounds]:
    return lambda node, x: x.within(least, math.inf).through(function, grain)
