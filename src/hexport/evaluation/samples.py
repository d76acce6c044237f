"""One item of data to evaluate on."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from hexport.backend.errors import InvalidInputError


@dataclass(frozen=True)
class Sample:
    inputs: Any
    """As `lower` takes its example."""
    label: Any = None
    name: str = ""
    tokens: int | None = None
    """How many of its tokens are not padding."""
    part: int = 1
    parts: int = 1
    """What was too long is split. Each part has the label of the whole."""


def samples_of(data: Any, labels: Iterable[Any] | None = None) -> Iterator[Sample]:
    is_one = isinstance(data, torch.Tensor | np.ndarray | Sample)
    if isinstance(data, str | bytes) or not (is_one or isinstance(data, Iterable)):
        raise InvalidInputError("The data must be an iterable of inputs, as for calibration.")
    missing, given = object(), iter(() if labels is None else labels)
    for number, item in enumerate([data] if is_one else data):
        sample = item if isinstance(item, Sample) else Sample(item)
        label = sample.label if labels is None else next(given, missing)
        if label is missing:
            raise InvalidInputError(f"There are only {number} labels, and more samples.")
        yield replace(sample, label=label, name=sample.name or f"sample {number}")
    if next(given, missing) is not missing:
        raise InvalidInputError("There are more labels than samples.")
