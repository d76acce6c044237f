"""What a command hands back to be printed."""

import json
import math
from typing import Any, NamedTuple


class Outcome(NamedTuple):
    text: str
    data: Any
    """For --json."""
    passed: bool = True


def _finite(value: Any) -> Any:
    """JSON has no infinity, which is what an exact result scores."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def as_json(data: Any) -> str:
    return json.dumps(_finite(data), indent=2)
