"""Progress on a terminal, and silence anywhere else."""

import sys
from collections.abc import Iterable
from contextlib import nullcontext
from typing import Any

from tqdm import tqdm


def on_terminal() -> bool:
    """A service or a windowed program may have no standard error, or a closed one."""
    try:
        return sys.stderr.isatty()
    except (AttributeError, ValueError):
        return False


def counting(items: Iterable[Any], label: str, unit: str) -> Iterable[Any]:
    return tqdm(items, label, unit=unit, leave=False) if on_terminal() else items


def stage(label: str) -> Any:
    """A context manager that shows the label while a long step runs."""
    return tqdm(desc=label, bar_format="{desc}...", leave=False) if on_terminal() else nullcontext()
