"""What a command hands back to be printed."""

from typing import Any, NamedTuple


class Outcome(NamedTuple):
    text: str
    data: Any
    """For --json."""
    passed: bool = True
