"""Between real numbers and the integers that a graph with quantized ends takes and gives."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from hexport.backend.ir.encoding import AnyEncoding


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
