"""Finds the node that answers for a fault in a whole graph."""

import bisect
import functools
from collections.abc import Iterable

from hexport.backend.compile.process import compile_graphs, has_fp16, signature
from hexport.backend.errors import QnnError
from hexport.backend.formats.specs import Options
from hexport.backend.ir import FLOAT, Graph, Node, Refusals, Tensor, ops


def prefix(graph: Graph, count: int) -> Graph:
    """The first `count` nodes, with every result that is still to be read as an output."""
    part = Graph(graph.inputs, [], graph.nodes[:count]).copy()
    read = {tensor for node in part.nodes for tensor in node.inputs}
    part.outputs = [t for node in part.nodes for t in node.outputs if t not in read]
    for index, tensor in enumerate(part.outputs):
        tensor.name = f"output_{index}"
    return part


def alike(graph: Graph, guilty: Node) -> Iterable[Node]:
    wanted = signature(guilty)
    return (node for node in graph.nodes if node.op == guilty.op and signature(node) == wanted)


def blame_failure(graph: Graph, options: Options) -> Refusals:
    """The first node that the compiler cannot get past."""

    @functools.cache
    def failure(count: int) -> QnnError | None:
        try:
            compile_graphs({"forward": prefix(graph, count)}, options)
        except QnnError as error:
            return error
        return None

    source, copy = Tensor((1,), FLOAT, name="input_0"), Tensor((1,), FLOAT, name="output_0")
    if has_fp16(options.target):  # If nothing compiles, the library is at fault and not a node.
        trivial = Graph([source], [copy], [Node(ops.Reshape, [source], [copy])])
        compile_graphs({"forward": trivial}, options)
    counts = range(1, len(graph.nodes) + 1)
    index = bisect.bisect_left(counts, True, key=lambda count: failure(count) is not None)
    if index == len(counts):
        return {}
    reason = f"Qualcomm's compiler failed on its {graph.nodes[index].op}: {failure(index + 1)}"
    return graph.blame(alike(graph, graph.nodes[index]), reason)
