"""Complex arithmetic, spelled out on pairs of real tensors."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

_TINY = 2.0**-126
_LARGEST_UNROLLED_POWER = 16


def _is_zero(part: Any) -> bool:
    return not isinstance(part, torch.Tensor) and part == 0


def _sum(a: Any, b: Any, sign: int = 1) -> Any:
    if _is_zero(b):
        return a
    if _is_zero(a):
        return b if sign > 0 else -b
    return a + b if sign > 0 else a - b


@dataclass(frozen=True)
class Pair:
    """Each part is a tensor or a number. An imaginary part of 0 costs nothing."""

    real: Any
    imag: Any = 0

    @classmethod
    def of(cls, value: Any) -> Pair:
        if isinstance(value, Pair):
            return value
        return cls(value.real, value.imag) if isinstance(value, complex) else cls(value)

    @classmethod
    def polar(cls, size: Any, angle: torch.Tensor) -> Pair:
        return cls(size * angle.cos(), size * angle.sin())

    def map(self, linear: Callable[[Any], Any]) -> Pair:
        return Pair(*(0 if _is_zero(part) else linear(part) for part in (self.real, self.imag)))

    def filled(self, like: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Both parts as tensors of that shape, and of the real type that goes with its own."""
        dtype = like.dtype.to_real()
        real, imag = (
            (x.to(dtype) if torch.is_tensor(x) else torch.full((), x, dtype=dtype)).expand(
                like.shape
            )
            for x in (self.real, self.imag)
        )
        return real, imag

    def bilinear(self, product: Callable[[Any, Any], Any], other: Any) -> Pair:
        def times(a: Any, b: Any) -> Any:
            return 0 if _is_zero(a) or _is_zero(b) else product(a, b)

        other = Pair.of(other)
        return Pair(
            _sum(times(self.real, other.real), times(self.imag, other.imag), -1),
            _sum(times(self.real, other.imag), times(self.imag, other.real)),
        )

    def __add__(self, other: Any) -> Pair:
        other = Pair.of(other)
        return Pair(_sum(self.real, other.real), _sum(self.imag, other.imag))

    def __sub__(self, other: Any) -> Pair:
        other = Pair.of(other)
        return Pair(_sum(self.real, other.real, -1), _sum(self.imag, other.imag, -1))

    def __mul__(self, other: Any) -> Pair:
        return self.bilinear(lambda a, b: a * b, other)

    def __truediv__(self, other: Any) -> Pair:
        other = Pair.of(other)
        if _is_zero(other.imag):
            return self.map(lambda part: part / other.real)
        size = other.abs()  # Its square would leave fp16 far sooner.
        return (self * other.conj().map(lambda part: part / size)).map(lambda part: part / size)

    def __pow__(self, exponent: Any) -> Pair:
        is_whole = isinstance(exponent, int | float) and exponent % 1 == 0
        if not is_whole or abs(exponent) > _LARGEST_UNROLLED_POWER:
            if isinstance(exponent, int | float):
                return Pair.polar(self.abs() ** exponent, self.angle() * exponent)
            return (self.log() * exponent).exp()
        if exponent < 0:
            return (Pair(1) / self) ** -exponent
        if exponent <= 1:
            return self if exponent else Pair(1)
        half = self ** (exponent // 2)
        return half * half * self if exponent % 2 else half * half

    def conj(self) -> Pair:
        return Pair(self.real, _sum(0, self.imag, -1))

    def abs(self) -> Any:
        if not isinstance(self.real, torch.Tensor) or not isinstance(self.imag, torch.Tensor):
            return (self.real * self.real + self.imag * self.imag) ** 0.5
        a, b = self.real.abs(), self.imag.abs()
        larger = torch.maximum(a, b)
        ratio = torch.minimum(a, b) / larger.clamp(min=_TINY)
        return larger * (ratio * ratio + 1).sqrt()

    def angle(self) -> torch.Tensor:
        return torch.atan2(self.imag, self.real)

    def exp(self) -> Pair:
        if _is_zero(self.imag):
            return Pair(self.real.exp())
        return Pair.polar(1 if _is_zero(self.real) else self.real.exp(), self.imag)

    def log(self) -> Pair:
        return Pair(self.abs().log(), self.angle())

    def direction(self) -> Pair:
        return self / self.abs().clamp(min=_TINY)
