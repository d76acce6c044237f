"""Tensors from and to arrays and bare bytes."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from hexport.backend.errors import InvalidInputError
from hexport.backend.formats.blob import Bytes


def as_tensor(value: Any) -> Any:
    """A NumPy array as a tensor, and anything else as it is."""
    if not isinstance(value, np.ndarray | np.generic):
        return value
    try:
        return torch.from_numpy(np.require(value, value.dtype.newbyteorder("="), ["C", "W"]))
    except TypeError:
        raise InvalidInputError(f"An array of {value.dtype} is not a tensor of numbers.") from None


def type_name(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def to_bytes(tensor: torch.Tensor) -> bytes:
    return tensor.detach().contiguous().reshape(-1).view(torch.uint8).numpy().tobytes()


def from_bytes(data: Bytes, dtype: str, shape: Sequence[int]) -> torch.Tensor:
    kind = getattr(torch, dtype, None)
    size = math.prod(shape) * kind.itemsize if isinstance(kind, torch.dtype) else None
    if not isinstance(kind, torch.dtype) or len(data) != size or min(shape, default=0) < 0:
        raise InvalidInputError(f"{len(data)} bytes are not a {dtype} tensor of shape {[*shape]}.")
    if not data:
        return torch.empty(tuple(shape), dtype=kind)
    return torch.frombuffer(bytearray(data), dtype=kind).reshape(tuple(shape))


def in_dim_order(flat: torch.Tensor, shape: Sequence[int], order: Sequence[int]) -> torch.Tensor:
    """A view of elements that are stored with their axes in that order."""
    stored = flat.view([shape[axis] for axis in order])
    return stored.permute([order.index(axis) for axis in range(len(shape))])
