"""Between PyTorch's values and what a graph takes and gives: pairs of reals, or integers."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from hexport.backend.ir.encoding import AnyEncoding, Encoding
from hexport.backend.ir.graph import BOOL, FLOAT, HALF_MAX, HALF_TINY, INT, resized

Tensors = Sequence[torch.Tensor]


def in_reals(value: Any) -> Any:
    """A complex tensor as a delegate sees its memory. Anything else as it is."""
    is_complex = isinstance(value, torch.Tensor) and value.is_complex()
    return torch.view_as_real(value.resolve_conj()) if is_complex else value


def torch_dtype(dtype: np.dtype[Any]) -> torch.dtype:
    return getattr(torch, dtype.name)


def kind_of(dtype: torch.dtype) -> np.dtype[Any]:
    """The one type that HTP has for it."""
    return FLOAT if dtype.is_floating_point else BOOL if dtype == torch.bool else INT


def to_half(real: torch.Tensor) -> torch.Tensor:
    """Masks become the most negative finite number, and epsilons the smallest positive one."""
    if real.numel() == 1 and 0 < abs(real.item()) < HALF_TINY:
        real = real.sign() * HALF_TINY
    half = real.to(torch.float16, memory_format=torch.contiguous_format, copy=True)
    return half.clamp_(-HALF_MAX, HALF_MAX)


def rounded(x: torch.Tensor, encoding: Encoding | None) -> torch.Tensor:
    """To the encoding's steps, or to fp16."""
    if encoding is None:
        return to_half(x).float()
    low, high = (limit - encoding.zero_point for limit in encoding.limits)
    return (x * (1 / encoding.scale)).round_().clamp_(low, high).mul_(encoding.scale)


def as_stored(values: Sequence[Any], encodings: Sequence[AnyEncoding | None]) -> list[Any]:
    """Real numbers as the integers that stand for them, wherever there is an encoding."""
    return [
        torch.from_numpy(encoding.quantize(x.float().numpy(force=True)))
        if isinstance(encoding, Encoding) and x.is_floating_point()
        else x
        for x, encoding in zip(values, encodings, strict=True)
    ]


def as_real(values: Sequence[Any], encodings: Sequence[AnyEncoding | None]) -> list[Any]:
    return [
        torch.from_numpy(np.asarray(encoding.dequantize(x.numpy())))
        if encoding and not x.is_floating_point()
        else x
        for x, encoding in zip(values, encodings, strict=True)
    ]


def fitted(x: Any, shape: Sequence[int], fill: float | None) -> Any:
    """The tensor cut or padded to the shape. With no `fill`, it is repeated."""
    for axis, size in enumerate(shape):
        if (length := x.shape[axis]) != size:
            source = x if length else x.new_zeros(resized(x.shape, axis, 1))
            x = source.index_select(axis, torch.arange(size) % max(length, 1))
            if fill is not None and length < size:
                x.narrow(axis, length, size - length).fill_(fill)
    return x
