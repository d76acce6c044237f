"""The context binaries inside a .pte: what they hold, and taking them out."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from hexport.backend import blob, files
from hexport.backend.encoding import AnyEncoding, Encoding
from hexport.backend.errors import InvalidInputError
from hexport.backend.ir import Tensor
from hexport.backend.qnn.context import describe_blob
from hexport.backend.qnn.system import ContextInfo
from hexport.backend.socs import SOCS
from hexport.backend.specs import Options
from hexport.runtime import pte
from hexport.runtime.delegates import QNN, arguments_of


@dataclass(frozen=True)
class QnnCall:
    """One call to a QNN delegate."""

    delegate: pte.Delegate
    options: Options
    info: ContextInfo
    inputs: dict[int, Tensor]
    """The graph's tensor for each value of the method that is passed in."""
    outputs: dict[int, Tensor]


def qnn_calls(name: str, method: pte.MethodSpec) -> Iterator[QnnCall]:
    for step, subject, arguments in method.instructions:
        if step == pte.Step.DELEGATE and (delegate := method.delegates[subject]).backend == QNN:
            options, info = Options.from_specs(delegate.specs), describe_blob(delegate.data)
            if name not in info.graphs:
                raise InvalidInputError(f"A delegate of {name} has no graph of that name.")
            inputs, outputs = arguments_of(info.graphs[name], options)
            sides = (arguments[: len(inputs)], inputs), (arguments[len(inputs) :], outputs)
            yield QnnCall(delegate, options, info, *(dict(zip(*s, strict=False)) for s in sides))


def edge_encodings(
    name: str, method: pte.MethodSpec
) -> tuple[list[AnyEncoding | None], list[AnyEncoding | None]]:
    found = {
        value: tensor.encoding
        for call in qnn_calls(name, method)
        for value, tensor in (call.inputs | call.outputs).items()
    }
    return [found.get(value) for value in method.inputs], [
        found.get(value) for value in method.outputs
    ]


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


def _tensor_summary(tensor: Tensor) -> dict[str, Any]:
    summary = {"name": tensor.name, "shape": list(tensor.shape), "dtype": tensor.dtype.name}
    if isinstance(tensor.encoding, Encoding):
        return summary | {"scale": tensor.encoding.scale, "zero_point": tensor.encoding.zero_point}
    return summary


def summary(data: blob.Bytes) -> dict[str, Any]:
    """What a context binary says of itself, ready for JSON."""
    info = describe_blob(data)
    return {
        "bytes": len(blob.unwrap(data)),
        "qnn_version": info.qnn_version,
        "soc": next((soc.name for soc in SOCS if soc.id == info.soc_id), f"SoC {info.soc_id}"),
        "htp": info.arch,
        "graphs": {
            name: {
                "inputs": [_tensor_summary(tensor) for tensor in graph.inputs],
                "outputs": [_tensor_summary(tensor) for tensor in graph.outputs],
                "vtcm_mb": graph.vtcm_mb,
                "dlbc": graph.dlbc,
                "spill_fill_bytes": graph.spill_fill_bytes,
            }
            for name, graph in info.graphs.items()
        },
    }


def distinct(methods: Mapping[str, pte.MethodSpec]) -> dict[str, pte.Delegate]:
    """Each QNN context once, under a name that is safe for a file."""
    found: dict[tuple[int, int], tuple[str, pte.Delegate]] = {}
    for name, method in methods.items():
        for delegate in method.delegates:
            if delegate.backend == QNN:
                label = re.sub(r"[^A-Za-z0-9_]", "_", name)[:64]
                found.setdefault(delegate.location, (f"{label}_{len(found)}", delegate))
    return dict(found.values())


def extract_contexts(source: files.PathLike | blob.Bytes, folder: files.PathLike) -> list[Path]:
    """Write each context of a .pte as NAME.bin, described in NAME.json. Returns the binaries."""
    delegates = distinct(pte.read(files.read(source)))
    if not delegates:
        raise InvalidInputError("The file has no QNN delegate.")
    summaries = {name: summary(delegate.data) for name, delegate in delegates.items()}
    Path(folder).mkdir(parents=True, exist_ok=True)
    for name, delegate in delegates.items():
        files.write(Path(folder, f"{name}.bin"), blob.unwrap(delegate.data))
        files.write(Path(folder, f"{name}.json"), json.dumps(summaries[name], indent=2).encode())
    return [Path(folder, f"{name}.bin") for name in delegates]
