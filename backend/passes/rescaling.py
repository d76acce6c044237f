"""Keeps activations within fp16 by carrying them divided by a power of four."""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from networkx.utils import UnionFind

from hexport.backend.analysis.fp16_trials import SMALLEST_PRECISE
from hexport.backend.ir import FLOAT, HALF_MAX, Graph, Node, Tensor, ops, weights
from hexport.backend.passes.attention import recognize_attention
from hexport.backend.passes.engine import Choices
from hexport.backend.passes.folding import absorbing

_RAISED_PEAK = 1024
"""Values that are too small are brought up to about this."""


def is_movable(node: Node) -> bool:
    """Whether it is arithmetic, and not a layer or an activation."""
    return node.op.is_arithmetic and not (node.op.activation or node.op.slides)


def _scaled_alike(node: Node) -> list[Tensor]:
    operands = node.inputs[:1] if node.op is ops.Prelu else node.inputs
    return [tensor for tensor in (*operands, *node.outputs) if tensor.dtype == FLOAT]


def _adapts(node: Node) -> bool:
    """Whether it can read and write any scale, with no value at its true size on the way."""
    has_weights = all(tensor.is_constant for tensor in node.inputs[1:])
    return node.op.proportional or bool(node.op.degrees) or (node.op.absorbs_scale and has_weights)


def _regions(graph: Graph, seeds: set[Tensor]) -> list[set[Tensor]]:
    """For each seed, all that must share its scale."""
    groups = UnionFind(seed for seed in seeds if not seed.is_constant)
    for node in graph.nodes if seeds else ():
        if node.op.proportional:
            groups.union(*(tensor for tensor in _scaled_alike(node) if not tensor.is_constant))
    ends = {*graph.inputs, *graph.outputs}
    found = (region for region in groups.to_sets() if not region.isdisjoint(seeds))
    return [region for region in found if region.isdisjoint(ends)]


def choose(
    graph: Graph,
    seeds: set[Tensor],
    peaks: Mapping[Tensor, float],
    wanted: Mapping[Tensor, float],
    keep_arithmetic: bool,
) -> tuple[dict[Tensor, float], dict[Tensor, float]]:
    """What to divide tensors by, so that each seed fits with the room that is `wanted`.

    Then the same for the graph's ends, where a layer can be saved only by scaling on the CPU.
    """
    factors, ends = dict[Tensor, float](), dict[Tensor, float]()
    producers, consumers = graph.producers(), graph.consumers()
    for region in _regions(graph, seeds):
        top = max(wanted.get(tensor, 0) for tensor in region)
        if not 0 < top < math.inf or any(tensor.encoding for tensor in region):
            continue
        factor = 4.0 ** math.ceil(math.log(top / (HALF_MAX if top > HALF_MAX else _RAISED_PEAK), 4))
        around = [(t, node) for t in region for node in (producers[t], *consumers[t])]
        rigid = (n for t, n in around if not _adapts(n) and not _fits(peaks.get(t, 1), factor))
        stuck = [n for n in rigid if not (factor > 1 and n.op.saturates and n.op.activation)]
        at_ends = [t for node in stuck for t in (node.inputs[0], node.output) if t.name]
        if factor == 1 or (factor > 1 and top <= HALF_MAX) or len(at_ends) < len(stuck):
            continue
        if not stuck:
            factors |= dict.fromkeys(region, factor)
        elif keep_arithmetic or not all(is_movable(node) for _, node in around):
            ends |= dict.fromkeys(at_ends, _as_one_step(factor))
    return factors, ends


def _as_one_step(factor: float) -> float:
    """A factor must itself fit fp16, and so must its inverse."""
    return min(max(factor, SMALLEST_PRECISE), 1 / SMALLEST_PRECISE)


def _fits(peak: float, factor: float) -> bool:
    return peak <= HALF_MAX if factor > 1 else peak >= SMALLEST_PRECISE * 512


class _Rescaler:
    def __init__(self, factors: Mapping[Tensor, float]) -> None:
        self.factors, self.nodes = factors, list[Node]()

    def times(self, x: Tensor, ratio: float, like: Node, result: Tensor | None = None) -> Tensor:
        if x.is_constant:
            return x if ratio == 1 else weights.scaled(x, 0, np.array([ratio]))
        if ratio == 1 and not result:
            return x
        step = _as_one_step(ratio)
        factor = weights.constant(np.full([1] * len(x.shape), step, FLOAT))
        written = result if result and step == ratio else Tensor(x.shape)
        self.nodes.append(
            replace(like, op=ops.Multiply, inputs=[x, factor], outputs=[written], params={})
        )
        return written if step == ratio else self.times(written, ratio / step, like, result)

    def add(self, node: Node) -> None:
        read = [self.factors.get(tensor, 1.0) for tensor in node.inputs]
        written, excess = self.factors.get(node.output, 1.0), 1.0
        if set(read) == {written} == {1}:
            pass
        elif node.op.proportional:
            self._scale_constants(node, 1 / written)
        elif node.op.degrees:
            degrees = node.op.degrees
            excess = math.prod(map(pow, read, degrees, strict=False)) / written
            last = len(degrees) - 1 if node.inputs[-1].is_constant else 0
            if excess < 1 or node.inputs[last].is_constant:
                ratio = excess ** (1 / degrees[last])
                node.inputs[last], excess = self.times(node.inputs[last], ratio, node), 1
        elif _adapts(node):
            excess = self._absorb(node, read[0], written)
        else:
            node.inputs = [self.times(t, f, node) for t, f in zip(node.inputs, read, strict=True)]
            excess = 1 / written
        self.nodes.append(node)
        if excess != 1:
            result, node.outputs[0] = node.output, Tensor(node.output.shape)
            self.times(node.output, excess, node, result)

    def _scale_constants(self, node: Node, ratio: float) -> None:
        constants = {tensor for tensor in _scaled_alike(node) if tensor.is_constant}
        node.inputs = [self.times(t, ratio, node) if t in constants else t for t in node.inputs]
        for limit in node.params.keys() & {"min_value", "max_value"}:
            node.params[limit] *= ratio

    def _absorb(self, node: Node, read: float, written: float) -> float:
        """Fold the scales into the node. Returns what its result is still to be multiplied by."""
        node.inputs[1:], changes = absorbing(node, read)
        node.params |= changes
        node.inputs[1:] = [self.times(tensor, 1 / written, node) for tensor in node.inputs[1:]]
        return 1 if node.op.is_layer else 1 / written


def apply(graph: Graph, factors: Mapping[Tensor, float]) -> None:
    rescaler = _Rescaler(factors)
    for node in graph.steps:
        rescaler.add(node)
    graph.nodes = rescaler.nodes
    recognize_attention.run(graph, Choices())
