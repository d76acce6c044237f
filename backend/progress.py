"""Progress on a terminal, and silence anywhere else."""

import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm


def counting(items: Iterable[Any], label: str, unit: str) -> Iterable[Any]:
    return tqdm(items, label, unit=unit, leave=False, disable=not sys.stderr.isatty())


def stage(label: str) -> Any:
    """A context manager that shows the label while a long step runs."""
    return tqdm(desc=label, bar_format="{desc}...", leave=False, disable=not sys.stderr.isatty())
