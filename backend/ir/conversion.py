"""Between PyTorch's values and what a graph takes and gives: pairs of reals, or integers."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from hexport.backend.ir.encoding import AnyEncoding


def in_reals(value: Any) -> Any:
    """A complex tensor as a delegate sees its memory. Anything else as it is."""
    is_complex = isinstance(value, torch.Tensor) and value.is_complex()
    return torch.view_as_real(value.resolve_conj()) if is_complex else value


def as_stored(values: Sequence[Any], encodings: Sequence[AnyEncoding | None]) -> list[Any]:
    """Real inputs as the integers that a file with integer inputs takes."""
    return [
        torch.from_numpy(encoding.quantize(x.float().numpy()))
        if encoding and x.is_floating_point()
        else x
        for x, encoding in zip(values, encodings, strict=True)
    ]


def as_real(values: Sequence[Any], encodings: Sequence[AnyEncoding | None]) -> list[Any]:
    return [
        torch.from_numpy(np.asarray(encoding.dequantize(x.numpy()))) if encoding else x
        for x, encoding in zip(values, encodings, strict=True)
    ]
