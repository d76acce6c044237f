"""What a context binary holds. A file carries that as JSON, for hosts that have no QNN to ask."""

import json
from dataclasses import dataclass
from typing import Any

import numpy as np

from hexport.backend.errors import InvalidInputError
from hexport.backend.formats.blob import Bytes
from hexport.backend.formats.flatbuffer import DAMAGE
from hexport.backend.ir import Encoding, Tensor

_VERSION = 1


@dataclass(frozen=True)
class GraphInfo:
    inputs: list[Tensor]
    outputs: list[Tensor]
    ids: dict[str, int]
    """QNN's number for each input and output, by name."""
    spill_fill_bytes: int
    vtcm_mb: int
    dlbc: bool


@dataclass(frozen=True)
class ContextInfo:
    qnn_version: str
    soc_id: int
    arch: int
    graphs: dict[str, GraphInfo]
    uses_fp16: bool | None = None
    """The binary itself does not say."""


def summary_of(tensor: Tensor) -> dict[str, Any]:
    summary = {"name": tensor.name, "shape": list(tensor.shape), "dtype": tensor.dtype.name}
    if isinstance(tensor.encoding, Encoding):
        return summary | {"scale": tensor.encoding.scale, "zero_point": tensor.encoding.zero_point}
    return summary


def end_of(
    name: str, shape: list[int], dtype: Any, scale: float | None = None, zero_point: int = 0
) -> Tensor:
    kind = np.dtype(dtype)
    encoding = scale and Encoding(kind.itemsize * 8, scale, zero_point, kind.kind == "i")
    return Tensor(tuple(shape), kind, encoding or None, name=name)


def to_json(info: ContextInfo) -> bytes:
    def plain(value: Any) -> Any:
        return summary_of(value) if isinstance(value, Tensor) else vars(value)

    return json.dumps({"version": _VERSION, "context": info}, default=plain).encode()


def from_json(data: Bytes) -> ContextInfo | None:
    """None if there is none, or if it is of a later version."""
    if not data:
        return None
    try:
        stored = json.loads(bytes(data))
        if stored["version"] > _VERSION:
            return None
        graphs = {}
        for name, graph in stored["context"]["graphs"].items():
            ends = {side: [end_of(**end) for end in graph[side]] for side in ("inputs", "outputs")}
            graphs[name] = GraphInfo(**graph | ends)
        return ContextInfo(**stored["context"] | {"graphs": graphs})
    except (*DAMAGE, AttributeError):
        raise InvalidInputError("The description of a context binary is damaged.") from None
