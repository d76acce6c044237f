"""Takes the IR the rest of the way to a context binary, and finds the culprit when that fails."""

import bisect
import contextlib
import functools
import hashlib
import math
from collections import OrderedDict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch

from hexport.backend.compile import audit, precision
from hexport.backend.errors import QnnError, RefusedError
from hexport.backend.formats.specs import Options
from hexport.backend.ir.encoding import ChannelEncoding
from hexport.backend.ir.graph import FLOAT, HALF, Graph, Node, Tensor
from hexport.backend.passes import Tuning, alternatives, legalize
from hexport.backend.qnn import compiler, worker
from hexport.backend.qnn.compiler import Compiled, Estimate
from hexport.backend.qnn.library import library_folder
from hexport.backend.socs import ESTIMATED_SOCS, Soc, find_soc

Examples = Sequence[torch.Tensor] | None

_LARGEST_SENT_TO_VALIDATE = 64


def _signature(node: Node) -> Hashable:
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
def _verdicts(*library_and_soc: Hashable) -> dict[Hashable, str | None]:
    return {}


def validator(soc: Soc) -> precision.Validator:
    verdicts = _verdicts(library_folder(), soc)

    def validate(node: Node) -> str | None:
        if (key := _signature(node)) not in verdicts:
            inputs = [
                replace(t, data=np.empty(0))
                if t.data is not None and t.size > _LARGEST_SENT_TO_VALIDATE
                else t
                for t in node.inputs
            ]
            try:
                verdicts[key] = worker.call(compiler.validate, soc, replace(node, inputs=inputs))
            except worker.WorkerDiedError as error:
                return str(error)
        return verdicts[key]

    return validate


def has_fp16(soc: Soc) -> bool:
    return validator(soc)(Node("Relu", [Tensor((1,), HALF)], [Tensor((1,), HALF)])) is None


def finish(graph: Graph, options: Options, tuning: Tuning | None) -> Graph:
    """The graph as QNN is to receive it. The one given is left as it is."""
    graph = graph.copy()
    if tuning:
        tuning.apply(graph)
    legalize(graph)
    return precision.assign(graph, validator(options.target))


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


def estimating_soc(soc: Soc) -> Soc:
    """The chip itself if the compiler has a model of it, or else the nearest that it has."""
    if soc.name in ESTIMATED_SOCS:
        return soc
    nearest = find_soc(ESTIMATED_SOCS[0])
    return replace(nearest, vtcm_mb=min(nearest.vtcm_mb, soc.vtcm_mb))


def estimate(finished: Graph, options: Options) -> Estimate | None:
    nearest = replace(options, soc=estimating_soc(options.target), vtcm_mb=None)
    try:
        return compile_graphs({"forward": finished}, nearest).estimates.get("forward")
    except QnnError:
        return None


def _best_tuning(graph: Graph, options: Options) -> Tuning | None:
    if not options.rewrites:
        return None
    if not options.tune:
        return Tuning()

    def cost(tuning: Tuning | None) -> tuple[float, float]:
        try:
            found = estimate(finish(graph, options, tuning), options)
        except RefusedError:
            found = None
        return (found.uncosted_ops, found.cycles) if found else (np.inf, np.inf)

    return min([*alternatives(graph), None], key=cost)


def _prefix(graph: Graph, count: int) -> Graph:
    """The first `count` nodes, with every result that is still to be read as an output."""
    part = Graph(graph.inputs, [], graph.nodes[:count]).copy()
    read = {tensor for node in part.nodes for tensor in node.inputs}
    part.outputs = [t for node in part.nodes for t in node.outputs if t not in read]
    for index, tensor in enumerate(part.outputs):
        tensor.name = f"output_{index}"
    return part


def _blame(graph: Graph, guilty: Node, reason: str) -> RefusedError:
    alike = (node for node in graph.nodes if _signature(node) == _signature(guilty))
    return RefusedError({origin: reason for node in alike for origin in graph.origins(node)})


def _compile_or_blame(graph: Graph, options: Options) -> None:
    """Bisect for the first node that the compiler cannot get past."""

    def failure(count: int) -> QnnError | None:
        try:
            compile_graphs({"forward": _prefix(graph, count)}, options)
        except QnnError as error:
            return error
        return None

    source, copy = Tensor((1,), FLOAT, name="input_0"), Tensor((1,), FLOAT, name="output_0")
    if has_fp16(options.target):  # If nothing compiles, the library is at fault and not a node.
        compile_graphs(
            {"forward": Graph([source], [copy], [Node("Reshape", [source], [copy])])}, options
        )
    failure = functools.cache(failure)
    counts = range(1, len(graph.nodes) + 1)
    index = bisect.bisect_left(counts, True, key=lambda count: failure(count) is not None)
    if index < len(counts):
        guilty = graph.nodes[index]
        raise _blame(
            graph, guilty, f"Qualcomm's compiler failed on its {guilty.op}: {failure(index + 1)}"
        )


def _audit(
    graph: Graph, options: Options, inputs: Examples, compiled: tuple[str, Compiled] | None
) -> None:
    def agreement_after(count: int) -> float:
        part = graph if count == len(graph.nodes) else _prefix(graph, count)
        try:
            name, built = (
                compiled
                if compiled and part is graph
                else ("part", compile_graphs({"part": part}, options))
            )
        except QnnError:
            return math.inf
        return audit.agreement(part, built.binary, name, inputs)

    if (index := audit.culprit(graph, agreement_after)) is not None:
        guilty = graph.nodes[index]
        raise _blame(graph, guilty, f"on Qualcomm's emulator, its {guilty.op} gives wrong values")


def _attempt(
    graphs: dict[str, Graph],
    tunings: Sequence[Tuning | None],
    options: Options,
    examples: Mapping[str, Examples],
    cache: Cache | None,
) -> tuple[dict[str, Graph], Compiled]:
    finished = {}
    for (name, graph), tuning in zip(graphs.items(), tunings, strict=True):
        with RefusedError.within(name):
            finished[name] = finish(graph, options, tuning)
            for part in (
                [] if audit.is_affordable(finished[name]) else audit.unusual_parts(finished[name])
            ):
                _audit(part, options, None, None)
    try:
        compiled = compile_graphs(finished, options, cache)
    except QnnError:
        for name, graph in finished.items() if not any(tunings) else ():
            with RefusedError.within(name):
                _compile_or_blame(graph, options)
        raise
    loads_here = len(graphs) == 1 or not options.share_weights
    for name, graph in finished.items():
        if audit.is_affordable(graph):
            with RefusedError.within(name):
                _audit(graph, options, examples.get(name), (name, compiled) if loads_here else None)
    return finished, compiled


def build(
    graphs: dict[str, Graph],
    options: Options,
    examples: Mapping[str, Examples],
    cache: Cache | None = None,
) -> tuple[dict[str, Graph], Compiled]:
    """Compile graphs into one context. Returns their finished forms too.

    If that fails, it tries without tuning, and then with the guilty nodes in fp16. After that,
    RefusedError names the nodes that must go to the CPU.
    """
    tunings = [_best_tuning(graph, options) for graph in graphs.values()]
    if any(tunings):
        with contextlib.suppress(QnnError, RefusedError):
            return _attempt(graphs, tunings, options, examples, cache)
    try:
        return _attempt(graphs, [None] * len(graphs), options, examples, cache)
    except RefusedError as error:
        graph = graphs[error.graph].copy()
        guilty = [n for n in graph.nodes if n.origin in error.reasons and not n.delicate]
        if not any(node.output.encoding for node in guilty) or not has_fp16(options.target):
            raise
        for node in guilty:
            node.delicate = True
        return build(graphs | {error.graph: graph}, options, examples, cache)
