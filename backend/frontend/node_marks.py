"""What hexport notes on a node, in the one part of its metadata that survives retracing."""

from torch.fx import Node

_CUSTOM = "custom"
_ON_CPU, _TRANSFORM = "hexport_on_cpu", "hexport_transform"


def _put(node: Node, key: str, value: object) -> None:
    node.meta[_CUSTOM] = node.meta.get(_CUSTOM, {}) | {key: value}


def keep_on_cpu(node: Node, reason: str) -> None:
    _put(node, _ON_CPU, reason)


def why_on_cpu(node: Node) -> str | None:
    return node.meta.get(_CUSTOM, {}).get(_ON_CPU)


def mark_transform(node: Node) -> None:
    _put(node, _TRANSFORM, True)


def is_transform(node: Node) -> bool:
    """Whether it is a step of a Fourier transform."""
    return _TRANSFORM in node.meta.get(_CUSTOM, {})
