"""The context binaries inside a .pte: what they hold, and taking them out."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hexport.backend.errors import InvalidInputError, QnnError
from hexport.backend.formats import blob, files
from hexport.backend.formats.specs import Options
from hexport.backend.ir import AnyEncoding, Tensor
from hexport.backend.qnn.description import ContextInfo, GraphInfo, summary_of
from hexport.backend.qnn.emulator import describe_blob
from hexport.backend.socs import soc_by_id
from hexport.runtime import pte

QNN = "QnnBackend"
EndEncodings = tuple[list[AnyEncoding | None], list[AnyEncoding | None]]


def tie(tensor: Tensor) -> str | None:
    """The incumbent keeps a mutable buffer inside its delegate, and says so in the name."""
    found = re.search(r"mutbuf_\d+", tensor.name)
    return found and found[0]


def arguments_of(graph: GraphInfo, options: Options) -> tuple[list[Tensor], list[Tensor]]:
    """The graph's inputs and outputs that the program passes, in the order that it passes them."""
    inputs, outputs = ([t for t in side if not tie(t)] for side in (graph.inputs, graph.outputs))
    if options.foreign:
        return inputs, outputs
    positions = {tensor: re.match(r"[^_]*_(\d+)", tensor.name) for tensor in inputs}
    if not all(positions.values()):
        raise InvalidInputError("A delegate's inputs are not named as the stock runtime needs.")
    inputs.sort(key=lambda tensor: int(positions[tensor][1]))  # type: ignore[index]
    return inputs, [tensor for tensor in outputs if tensor.name.startswith("output_")]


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


def edge_encodings(name: str, method: pte.MethodSpec) -> EndEncodings:
    types = {getattr(end, "dtype", "") for end in method.ends}
    may_be_quantized = types & {"uint8", "int8", "uint16", "int16"}  # If not, QNN is not needed.
    calls = qnn_calls(name, method) if may_be_quantized else ()
    found = {at: t.encoding for call in calls for at, t in (call.inputs | call.outputs).items()}
    return list(map(found.get, method.inputs)), list(map(found.get, method.outputs))


def known_of(data: blob.Bytes) -> ContextInfo | None:
    """None if the file does not describe the context, and this host has no QNN to ask."""
    try:
        return describe_blob(data)
    except QnnError:
        return None


def summary(data: blob.Bytes, specs: Sequence[pte.Spec] = ()) -> dict[str, Any]:
    """What is known of a context binary, ready for JSON."""
    info, size = known_of(data) if specs else describe_blob(data), len(blob.unwrap(data))
    soc = soc_by_id(info.soc_id, info.arch, 0) if info else Options.from_specs(specs).soc
    return {
        "bytes": size,
        "qnn_version": info and info.qnn_version,
        "soc": soc.name,
        "htp": soc.arch,
        "graphs": {
            name: {
                "inputs": [summary_of(tensor) for tensor in graph.inputs],
                "outputs": [summary_of(tensor) for tensor in graph.outputs],
                "vtcm_mb": graph.vtcm_mb,
                "dlbc": graph.dlbc,
                "spill_fill_bytes": graph.spill_fill_bytes,
            }
            for name, graph in (info.graphs.items() if info else ())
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


def are_shared(methods: Mapping[str, pte.MethodSpec]) -> bool:
    """Whether several methods have their graphs in one context, and so share its weights."""
    users = Counter(
        location
        for method in methods.values()
        for location in {each.location for each in method.delegates if each.backend == QNN}
    )
    return max(users.values(), default=0) > 1


def extract_contexts(source: files.PathLike | blob.Bytes, folder: files.PathLike) -> list[Path]:
    """Write each context of a .pte as NAME.bin, described in NAME.json. Returns the binaries."""
    delegates = distinct(pte.read(files.read(source)))
    if not delegates:
        raise InvalidInputError("The file has no QNN delegate.")
    summaries = {name: summary(each.data, each.specs) for name, each in delegates.items()}
    Path(folder).mkdir(parents=True, exist_ok=True)
    for name, delegate in delegates.items():
        files.write(Path(folder, f"{name}.bin"), blob.unwrap(delegate.data))
        files.write(Path(folder, f"{name}.json"), json.dumps(summaries[name], indent=2).encode())
    return [Path(folder, f"{name}.bin") for name in delegates]
