"""What hexport notes on a node, in the one part of its metadata that survives retracing."""

from contextlib import AbstractContextManager
from typing import Any

from torch.fx import Node, traceback

_CUSTOM = "custom"
_ON_CPU, _IN_FLOAT, _TRANSFORM = "hexport_on_cpu", "hexport_in_float", "hexport_transform"
_BY_DESIGN = "hexport_by_design"


def _put(node: Node, key: str, value: object) -> None:
    node.meta[_CUSTOM] = node.meta.get(_CUSTOM, {}) | {key: value}


def keep_on_cpu(node: Node, reason: str) -> None:
    _put(node, _ON_CPU, reason)


def on_cpu(reason: str) -> AbstractContextManager[Any]:
    """In a model's own code: all that is traced inside stays on the CPU, by design."""
    return traceback.annotate({_ON_CPU: reason, _BY_DESIGN: True})


def is_on_cpu_by_design(node: Node) -> bool:
    """Such a node does not break `strict`, and is too small a job for XNNPACK."""
    return _BY_DESIGN in node.meta.get(_CUSTOM, {})


def why_on_cpu(node: Node) -> str | None:
    return node.meta.get(_CUSTOM, {}).get(_ON_CPU)


def keep_in_float(node: Node) -> None:
    _put(node, _IN_FLOAT, True)


def needs_float(node: Node) -> bool:
    return _IN_FLOAT in node.meta.get(_CUSTOM, {})


def mark_transform(node: Node) -> None:
    _put(node, _TRANSFORM, True)


def is_transform(node: Node) -> bool:
    """Whether it is a step of a Fourier transform."""
    return _TRANSFORM in node.meta.get(_CUSTOM, {})
