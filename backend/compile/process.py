"""What Qualcomm's compiler is asked, in its own process: verdicts, binaries and estimates."""

import functools
from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

from hexport.backend.compile.stored_types import Validator
from hexport.backend.errors import InvalidInputError
from hexport.backend.formats.specs import Options
from hexport.backend.host import trim_heap
from hexport.backend.ir import HALF, Array, ChannelEncoding, Graph, Node, Tensor, ops
from hexport.backend.ir.conversion import torch_dtype
from hexport.backend.progress import emulating
from hexport.backend.qnn import compiler, context, worker
from hexport.backend.qnn.compiler import Compiled, Estimate
from hexport.backend.qnn.library import library_folder
from hexport.backend.qnn.releases import require_loadable
from hexport.backend.socs import ESTIMATED_SOCS, Soc, find_soc

_LARGEST_SENT_TO_VALIDATE = 64
_KNOWN_TO_LACK_FP16 = {68: "QCM6490", 73: "SM8635", 81: "SW6100"}
_MOST_GRAPHS_THAT_SHARE = 64
_PATIENCE_SECONDS = 3600  # The emulator takes a minute for ten billion multiplications.
_estimated = WeakKeyDictionary[Graph, tuple[Hashable, Compiled]]()
"""What a search has compiled, in case it is the one chosen."""


def signature(node: Node) -> Hashable:
    """What QNN's verdict on a node can depend on."""

    def kind(tensor: Tensor) -> Hashable:
        encoding = tensor.encoding
        if isinstance(encoding, ChannelEncoding):
            detail: Hashable = encoding.bits, encoding.axis, encoding.multipliers is None
        else:
            detail = encoding and (encoding.bits, encoding.is_symmetric)
        return tensor.shape, tensor.dtype, not tensor.is_constant, detail

    tensors = [*node.inputs, *node.outputs]
    return node.op, repr(node.params), *map(kind, tensors), len({t.encoding for t in tensors})


@functools.cache
def _version(*library: Hashable) -> str:
    return worker.call(compiler.version)


def version() -> str:
    return _version(library_folder())


def start(options: Options) -> None:
    """The compiler loads while the caller goes on. An app that is too old for it fails now."""
    worker.start()
    if options.app_qnn:
        require_loadable(version(), options.app_qnn)


@functools.cache
def _verdicts(*library_and_soc: Hashable) -> dict[Hashable, str | None]:
    return {}


def _take_constants(graph: Graph) -> dict[Tensor, Callable[[], Array]]:
    """They are sent apart from the graph, so that only one at a time is derived and held here."""

    def value(held: Callable[[], Any], tensor: Tensor) -> Array:
        return held().to(torch_dtype(tensor.dtype)).contiguous().numpy()

    taken: dict[Tensor, Callable[[], Array]] = {}
    for tensor in graph.tensors():
        if tensor.constant:
            taken[tensor] = functools.partial(value, tensor.constant.held, tensor)
            tensor.constant = None
    return taken


def _verdict(soc: Soc, verdicts: dict[Hashable, str | None], node: Node) -> str | None:
    if (key := signature(node)) not in verdicts:
        if not soc.fp16:  # The compiler grants fp16 to some chips that may lack it.
            soc = find_soc(_KNOWN_TO_LACK_FP16.get(soc.arch, soc))
        bare = Graph(nodes=[node]).copy()
        taken = _take_constants(bare).items()
        small = {t: value() if t.size <= _LARGEST_SENT_TO_VALIDATE else None for t, value in taken}
        verdicts[key] = worker.call(compiler.validate, soc, bare.nodes[0], small)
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
    trial = Node(ops.Relu, [Tensor((1,), HALF)], [Tensor((1,), HALF)])
    return soc.fp16 and _verdict(soc, _verdicts(library_folder(), soc), trial) is None


def compile_graphs(graphs: Mapping[str, Graph], options: Options) -> Compiled:
    if [*graphs] == ["forward"] and graphs["forward"] in _estimated:
        chip, compiled = _estimated.pop(graphs["forward"])
        if chip == (options.target, options.dlbc):
            return compiled
    if options.share_weights and len(graphs) > _MOST_GRAPHS_THAT_SHARE:
        raise InvalidInputError(f"At most {_MOST_GRAPHS_THAT_SHARE} methods can share weights.")
    trim_heap()  # Deriving weights leaves holes in the heap.
    work = sum(len(graph.nodes) / 5 + graph.weight_bytes / 1e6 for graph in graphs.values())
    bare = {name: graph.copy() for name, graph in graphs.items()}
    constants = {t: value for graph in bare.values() for t, value in _take_constants(graph).items()}
    request = options.target, bare, options.dlbc, options.share_weights, list(constants)
    stream, timeout = (
        (value() for value in constants.values()),
        options.compile_timeout or 120 + work,
    )
    return worker.call(compiler.compile_context, *request, stream=stream, timeout=timeout)


def run(compiled: Compiled, name: str, inputs: Mapping[str, Array]) -> list[Array]:
    """On the emulator, in the child: a graph that is computed wrongly can also crash it."""
    request = compiled.binary, name, inputs
    with emulating():
        return worker.call(context.run_once, *request, timeout=_PATIENCE_SECONDS)


def estimating_soc(soc: Soc) -> Soc:
    """The chip itself if the compiler has a model of it, or else the nearest that it has."""
    if soc.name in ESTIMATED_SOCS:
        return soc
    nearest = find_soc(ESTIMATED_SOCS[0])
    return replace(nearest, vtcm_mb=min(nearest.vtcm_mb, soc.vtcm_mb))


def estimate(finished: Graph, options: Options, keep: bool = False) -> Estimate | None:
    """None if the compiler gives none. Raises QnnError if that chip cannot take the graph."""
    nearest = replace(options, soc=estimating_soc(options.target), vtcm_mb=None, hvx_threads=None)
    compiled = compile_graphs({"forward": finished}, nearest)
    if keep and nearest.target == options.target:
        _estimated[finished] = (nearest.target, options.dlbc), compiled
    return compiled.estimates.get("forward")
