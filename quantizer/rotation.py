"""Turns a residual stream, which spreads its outliers over all its channels at no cost.

An RMS norm does not see a rotation, and the layers on either side take it into their weights. This
is QuaRot (Ashkboos et al., 2024), with Hartley's transform, which exists at every width.
"""

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass, field

import torch
from networkx.utils import UnionFind

from hexport.backend.ir import FLOAT, Graph, Node, Tensor, interpreter, ops, weights


@functools.cache
def _factors(width: int) -> list[torch.Tensor]:
    """Signs, and two small transforms whose Kronecker product is a whole one."""
    outer = max(n for n in range(1, math.isqrt(width) + 1) if width % n == 0)
    spectra = (torch.fft.fft(torch.eye(n), norm="ortho") for n in (outer, width // outer))
    signs = torch.randn(width, generator=torch.Generator().manual_seed(0)).sign()
    return [signs, *(x.real - x.imag for x in spectra)]


def _turned(x: torch.Tensor) -> torch.Tensor:
    """Along the last axis."""
    signs, outer, inner = _factors(x.shape[-1])
    return (outer @ ((x * signs).unflatten(-1, (len(outer), -1)) @ inner)).flatten(-2)


def _passes_on(node: Node) -> bool:
    """Whether it treats all channels alike, and mixes none."""
    last, width = len(node.output.shape) - 1, node.output.shape[-1]
    if node.op is ops.Add:
        return all(not t.is_constant and t.shape[-1] == width for t in node.inputs)
    is_scaling = node.op is ops.Multiply and node.inputs[1].is_constant and node.inputs[1].size == 1
    is_move = node.op is ops.Reshape or (node.op is ops.Gather and node.params["axis"] < last)
    return (is_scaling or is_move) and node.inputs[0].shape[-1] == width


def _is_dense(node: Node) -> bool:
    is_exact = all(t.is_constant and not t.encoding for t in node.inputs[1:])
    return node.op is ops.FullyConnected and is_exact


@dataclass
class _Stream:
    tensors: list[Tensor]
    writers: list[Node] = field(default_factory=list)
    readers: list[Node] = field(default_factory=list)


def _streams(graph: Graph) -> dict[Tensor, _Stream]:
    """Each tensor, with all that must be turned together with it."""
    groups = UnionFind(t for t in graph.tensors() if t.dtype == FLOAT and not t.is_constant)
    inner = {node for node in graph.nodes if node.output.dtype == FLOAT and _passes_on(node)}
    for node in inner:
        groups.union(node.output, *(t for t in node.data_operands if not t.is_constant))
    found = {
        t: stream for group in groups.to_sets() for stream in [_Stream([*group])] for t in group
    }
    for node in (node for node in graph.nodes if node not in inner or node.inputs[0].is_constant):
        if node.output in found:
            found[node.output].writers.append(node)
        for tensor in found.keys() & node.inputs:
            found[tensor].readers.append(node)
    return found


def _turn_between(graph: Graph, end: Node, forward: bool) -> None:
    """A layer of its own, after an input or before an output. fp16 holds the outliers there."""
    outer = end.output if forward else end.inputs[0]
    turn, spare = _turned(torch.eye(outer.shape[-1])), Tensor(outer.shape)
    matrix = weights.constant(turn.T.contiguous() if forward else turn)
    matrix.encoding = weights.channel_encoding(matrix.data, 0)
    operands = [spare if forward else outer, matrix, weights.constant(torch.zeros(len(turn)))]
    origin = next(iter(graph.blame([end], "")))
    layer = Node(ops.FullyConnected, operands, [outer if forward else spare], {}, origin, True)
    (end.outputs if forward else end.inputs)[0] = spare
    graph.nodes.insert(graph.nodes.index(end) + forward, layer)


def _turn_reader(layer: Node, gain: torch.Tensor) -> None:
    old = layer.inputs[1]
    layer.inputs[1] = weights.mapped(old, lambda x: _turned(x * gain))


def _turn_writer(layer: Node) -> None:
    layer.inputs[1] = weights.mapped(layer.inputs[1], lambda x: _turned(x.T).T)
    layer.inputs[2] = weights.mapped(layer.inputs[2], _turned)


def _rotate(graph: Graph) -> None:
    streams = _streams(graph)

    def is_foldable(norm: Node) -> bool:
        after = streams[norm.output] if norm.op is ops.RmsNorm else None
        is_plain = all(t.is_constant for t in norm.inputs[1:]) and after and after.writers == [norm]
        return bool(
            after
            and is_plain
            and not norm.inputs[2].data.any()
            and all(map(_is_dense, after.readers))
        )

    for stream in {id(stream): stream for stream in streams.values()}.values():
        norms = [node for node in stream.readers if not node.output.name]
        layers = [node for node in stream.writers if not node.inputs[0].name]
        if not (norms and layers and all(map(is_foldable, norms)) and all(map(_is_dense, layers))):
            continue
        for norm in norms:
            gain = interpreter.value_of(norm.inputs[1])
            norm.inputs[1] = weights.constant(torch.ones_like(gain))
            for layer in streams[norm.output].readers:
                _turn_reader(layer, gain)
        for node in stream.writers:
            _turn_writer(node) if node in layers else _turn_between(graph, node, forward=True)
        for node in (node for node in stream.readers if node not in norms):
            _turn_between(graph, node, forward=False)


def rotate_streams(graphs: Iterable[Graph]) -> None:
    """Each graph still takes and gives what it did."""
    for graph in graphs:
        _rotate(graph)
