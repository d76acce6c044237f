"""An operator that stands for a compiled context, so that one can be part of any PyTorch graph."""

import contextlib
import itertools
import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from hexport.backend.compat.export import caller_of
from hexport.backend.errors import HexportError, LoweringError
from hexport.backend.formats import blob
from hexport.backend.formats.specs import KEY, Options
from hexport.backend.frontend.program import Program
from hexport.backend.frontend.registry import target_of
from hexport.backend.qnn.description import to_json
from hexport.backend.qnn.emulator import describe_blob, open_blob

HOST = "hexport_host"
"""In a call's `meta`: the graph that ExecuTorch cuts its partition out of."""


@dataclass(frozen=True)
class Call:
    """All about a call that is not a tensor. It travels in the graph as JSON."""

    graph: str
    inputs: Sequence[str]
    outputs: Sequence[tuple[Sequence[int], str]]
    """Shapes and types."""
    spec: str
    """The compile spec, in hexadecimal."""
    debug_handles: dict[str, Any] = field(default_factory=dict)

    def __str__(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def parse(cls, text: str) -> Call:
        return cls(**json.loads(text))


def spec_text(options: Options) -> str:
    (spec,) = options.to_specs()
    assert spec.key == KEY
    return str(spec.value.hex())


@torch.library.custom_op("hexport::run_context", mutates_args=())
def run_context(inputs: list[torch.Tensor], data: torch.Tensor, call: str) -> list[torch.Tensor]:
    described = Call.parse(call)
    arrays = {name: x.numpy(force=True) for name, x in zip(described.inputs, inputs, strict=True)}
    computed = open_blob(data.numpy().data).run(described.graph, arrays)
    results = zip(computed, described.outputs, strict=True)
    return [torch.from_numpy(x.ravel().view(dtype).reshape(shape)) for x, (shape, dtype) in results]


@run_context.register_fake
def _(inputs: list[torch.Tensor], data: torch.Tensor, call: str) -> list[torch.Tensor]:
    outputs = Call.parse(call).outputs
    return [data.new_empty(shape, dtype=getattr(torch, dtype)) for shape, dtype in outputs]


RUN_CONTEXT = torch.ops.hexport.run_context.default


def is_call(node: Node) -> bool:
    return bool(target_of(node) == RUN_CONTEXT)


def _renamed(binary: bytes, old: str, new: str) -> bytes:
    """The stock runtime runs the graph that is named like the method, and QNN cannot rename one.

    A name that is long enough can be overwritten in place. QNN then judges the result.
    """
    before, after = old.encode(), new.encode()
    if len(after) <= len(before):
        padded = after.ljust(len(before), b"\0") + b"\0"
        counted = [len(name).to_bytes(4, "little") for name in (before, after)]
        renamed = binary.replace(counted[0] + before + b"\0", counted[1] + padded)
        renamed = renamed.replace(before + b"\0", padded)
        with contextlib.suppress(HexportError):
            if new in open_blob(renamed).info.graphs:
                return renamed
    raise LoweringError(
        f"The stock runtime runs the graph that is named like the method, and this context's is "
        f"{old!r}. Lower it as that method: lower({{{old!r}: model}}, {{{old!r}: inputs}})."
    )


def _restore_order(partition: ExportedProgram, ordered: Sequence[Node], caller: Node) -> None:
    """PyTorch sorts a partition's inputs if all are the method's own, but a context's are fixed."""
    names = [node.name for node in ordered]
    sources = sorted(caller.all_input_nodes, key=lambda node: names.index(node.name))
    caller.args = tuple(sources)
    for before, after in itertools.pairwise(ordered):
        before.append(after)
    partition.graph_signature.input_specs.sort(key=lambda spec: names.index(spec.arg.name))
    partition.graph_module.recompile()


def found_in(exported: ExportedProgram, method: str) -> tuple[bytes, dict[str, Any]] | None:
    """The bytes and debug handles for a partition that is one such call."""
    node = next(filter(is_call, exported.graph.nodes), None)
    if node is None:
        return None
    (inputs, data, text), host = node.args, node.meta.pop(HOST, None)
    call, stored = Call.parse(str(text)), Program(exported).value(data).numpy()
    given = [n for n in exported.graph.find_nodes(op="placeholder") if n is not data]
    taken = [item.args[1] for item in exported.graph.output_node().args[0]]
    if sorted(given) != sorted(inputs) or taken != list(range(len(call.outputs))):
        raise LoweringError("A compiled context needs distinct inputs, and all its outputs used.")
    if given != inputs:
        _restore_order(exported, [data, *inputs], caller_of(node, host))
    data = stored.tobytes()
    if not blob.is_wrapped(data):  # A user's binary. Each use needs a signature of its own.
        binary = data if call.graph == method else _renamed(data, call.graph, method)
        data = blob.wrap(binary, to_json(describe_blob(binary)))
    handles = {name: tuple(numbers) for name, numbers in call.debug_handles.items()}
    return data, handles
