"""What Qualcomm's compiler is asked, in its own process: verdicts, binaries and estimates."""

import functools
import hashlib
from collections import OrderedDict
from collections.abc import Hashable, Mapping
from dataclasses import replace

import numpy as np

from hexport.backend.compile.stored_types import Validator
from hexport.backend.formats.specs import Options
from hexport.backend.ir.encoding import Array, ChannelEncoding
from hexport.backend.ir.graph import HALF, Graph, Node, Tensor
from hexport.backend.qnn import compiler, context, worker
from hexport.backend.qnn.compiler import Compiled, Estimate
from hexport.backend.qnn.library import library_folder
from hexport.backend.socs import ESTIMATED_SOCS, Soc, find_soc

_LARGEST_SENT_TO_VALIDATE = 64
_PATIENCE_SECONDS = 3600  # The emulator takes a minute for ten billion multiplications.


def signature(node: Node) -> Hashable:
    """What QNN's verdict on a node can depend on."""

    def kind(tensor: Tensor) -> Hashable:
        encoding = tensor.encoding
        if isinstance(encoding, ChannelEncoding):
            detail: Hashable = encoding.bits, encoding.axis, encoding.multipliers is None
        else:
            detail = encoding and (encoding.bits, encoding.zero_point == 2 ** (encoding.bits - 1))
        return tensor.shape, tensor.dtype, tensor.data is None, detail

    tensors = [*node.inputs, *node.outputs]
    return node.op, repr(node.params), *map(kind, tensors), len({t.encoding for t in tensors})


@functools.cache
def _version(*library: Hashable) -> str:
    return worker.call(compiler.version)


def version() -> str:
    return _version(library_folder())


@functools.cache
def _verdicts(*library_and_soc: Hashable) -> dict[Hashable, str | None]:
    return {}


def _verdict(soc: Soc, verdicts: dict[Hashable, str | None], node: Node) -> str | None:
    if (key := signature(node)) not in verdicts:
        inputs = [
            replace(t, data=np.empty(0))
            if t.data is not None and t.size > _LARGEST_SENT_TO_VALIDATE
            else t
            for t in node.inputs
        ]
        verdicts[key] = worker.call(compiler.validate, soc, replace(node, inputs=inputs))
    return verdicts[key]


def validator(soc: Soc) -> Validator:
    verdicts = _verdicts(library_folder(), soc)

    def validate(node: Node) -> str | None:
        try:
            return _verdict(soc, verdicts, node)
        except worker.WorkerDiedError as error:
            worker.call(compiler.version)  # If it cannot even start, the node is not at fault.
            return str(error)

    return validate


def has_fp16(soc: Soc) -> bool:
    trial = Node("Relu", [Tensor((1,), HALF)], [Tensor((1,), HALF)])
    return _verdict(soc, _verdicts(library_folder(), soc), trial) is None


def _digest(graphs: dict[str, Graph], options: Options) -> bytes:
    digest = hashlib.sha256(repr((library_folder(), options)).encode())
    for name, graph in graphs.items():
        numbers = {tensor: number for number, tensor in enumerate(graph.tensors())}
        for tensor in numbers:
            stored = vars(tensor.encoding).values() if tensor.encoding else ()
            for part in (name, tensor.name, tensor.shape, tensor.dtype, tensor.data, *stored):
                is_array = isinstance(part, np.ndarray)
                digest.update(np.ascontiguousarray(part).data if is_array else repr(part).encode())
        for node in graph.nodes:
            wiring = [numbers[tensor] for tensor in (*node.inputs, *node.outputs)]
            digest.update(repr((node.op, wiring, node.params, node.origin)).encode())
    return digest.digest()


class Cache(OrderedDict[bytes, Compiled]):
    """Spares ExecuTorch's route from compiling a partition both to try it and to keep it."""


def compile_graphs(
    graphs: dict[str, Graph], options: Options, cache: Cache | None = None
) -> Compiled:
    if cache is not None:
        key = _digest(graphs, options)
        if key not in cache:
            cache[key] = compile_graphs(graphs, options)
        return cache[key]
    work = sum(len(graph.nodes) / 5 + graph.weight_bytes / 1e6 for graph in graphs.values())
    arguments = options.target, graphs, options.dlbc, options.share_weights
    timeout = options.compile_timeout or 120 + work
    return worker.call(compiler.compile_context, *arguments, timeout=timeout)


def run(compiled: Compiled, name: str, inputs: Mapping[str, Array]) -> list[Array]:
    """On the emulator, in the child: a graph that is computed wrongly can also crash it."""
    return worker.call(context.run_once, compiled.binary, name, inputs, timeout=_PATIENCE_SECONDS)


def estimating_soc(soc: Soc) -> Soc:
    """The chip itself if the compiler has a model of it, or else the nearest that it has."""
    if soc.name in ESTIMATED_SOCS:
        return soc
    nearest = find_soc(ESTIMATED_SOCS[0])
    return replace(nearest, vtcm_mb=min(nearest.vtcm_mb, soc.vtcm_mb))


def estimate(finished: Graph, options: Options) -> Estimate | None:
    """None if the compiler gives none. Raises QnnError if that chip cannot take the graph."""
    nearest = replace(options, soc=estimating_soc(options.target), vtcm_mb=None)
    return compile_graphs({"forward": finished}, nearest).estimates.get("forward")
