"""Keeps large activations within fp16 by carrying them divided by a power of two."""

import math

import numpy as np

from hexport.backend.ir.graph import FLOAT, HALF_MAX, Graph, Node, Tensor
from hexport.backend.ir.kinds import ADD, CHANNEL_AXES, MOVES, MULTIPLY, NORMS, SUBTRACT
from hexport.backend.passes import folding
from hexport.backend.passes.engine import apply

_HEADROOM = 4
_PROPORTIONAL = MOVES | {
    ADD, SUBTRACT, "Concat", "Relu", "ReduceSum", "ReduceMean", "PoolAvg2d",
    "ElementWiseMaximum", "ElementWiseMinimum",
}  # fmt: skip
"""Halving all their real inputs halves the result."""


def _reals(node: Node) -> list[Tensor]:
    return [t for t in (*node.inputs, *node.outputs) if t.dtype == FLOAT and t.data is None]


def _region(graph: Graph, seeds: set[Tensor]) -> set[Tensor]:
    """All that must share a scale with the seeds."""
    region, size = set(seeds), 0
    while size < len(region):
        size = len(region)
        for node in (*graph.nodes, *reversed(graph.nodes)):
            if node.op in _PROPORTIONAL and not region.isdisjoint(_reals(node)):
                region.update(_reals(node))
    return region


def rescale(graph: Graph, peaks: dict[Tensor, float]) -> bool:
    """Scale down where a layer or a product writes, and back up where a layer or a norm reads."""
    limit = HALF_MAX / _HEADROOM
    seeds = {tensor for tensor, peak in peaks.items() if limit < peak < math.inf}
    if not seeds:
        return False
    region, factor = (
        _region(graph, seeds),
        2.0 ** math.ceil(math.log2(max(map(peaks.__getitem__, seeds)) / limit)),
    )
    for node in graph.nodes:
        if node.op not in _PROPORTIONAL:
            read = (peaks.get(tensor, 0) for tensor in node.inputs if tensor in region)
            if node.op not in (*CHANNEL_AXES, *NORMS) and max(read, default=0) > HALF_MAX:
                return False
            if node.op not in (*CHANNEL_AXES, MULTIPLY) and peaks.get(node.output, 0) > HALF_MAX:
                return False
    if any(tensor.encoding or tensor.name for tensor in region):
        return False
    nodes: list[Node] = []

    def times(tensor: Tensor, ratio: float, like: Node, result: Tensor | None = None) -> Tensor:
        if tensor.data is not None:
            return Tensor.of(tensor.data * np.float32(ratio))
        operands = [tensor, Tensor.of(np.full([1] * len(tensor.shape), ratio, FLOAT))]
        nodes.append(Node(MULTIPLY, operands, [result or Tensor(tensor.shape)], {}, like.origin))
        return nodes[-1].output

    for node in graph.nodes:
        result = node.output
        if node.op in _PROPORTIONAL:
            if not region.isdisjoint(_reals(node)):
                scaled = (t.data is not None and t.dtype == FLOAT for t in node.inputs)
                node.inputs = [
                    times(t, 1 / factor, node) if s else t
                    for t, s in zip(node.inputs, scaled, strict=True)
                ]
            nodes.append(node)
            continue
        node.inputs = [times(t, factor, node) if t in region else t for t in node.inputs]
        if result in region and node.op == MULTIPLY:
            node.inputs[1] = times(node.inputs[1], 1 / factor, node)
        nodes.append(node)
        if result in region and node.op != MULTIPLY:
            node.outputs[0] = Tensor(result.shape)
            times(node.output, 1 / factor, node, result)
    graph.nodes = nodes
    apply(graph, folding.fold_scale_forward)
    apply(graph, folding.fold_into_layer)
    return True
