"""Turns a residual stream, which spreads its outliers over all its channels at no cost.

An RMS norm does not see a rotation, and the layers on either side take it into their weights. This
is QuaRot (Ashkboos et al., 2024), with Hartley's transform, which exists at every width.

The stream also gets a few more channels, so that its mean is zero. Its RMS norms then equal
LayerNorm, which HTP computes in a fifth to a half of the cycles.
"""

import functools
import math
from dataclasses import dataclass, field

import numpy as np
import torch
from networkx.utils import UnionFind

from hexport.backend.ir import FLOAT, Graph, Node, Shape, Tensor, interpreter, ops, weights

_SPARE = 32
"""One block of channels. With fewer, the layers that do without them would magnify the rounding."""
_SEED = 48_271
"""Not 0, with which a random model would have a row of weights that matches the signs."""


@functools.cache
def _factors(width: int) -> list[torch.Tensor]:
    """Signs, and two small transforms whose Kronecker product is a whole one."""
    outer = max(n for n in range(1, math.isqrt(width) + 1) if width % n == 0)
    spectra = (torch.fft.fft(torch.eye(n), norm="ortho") for n in (outer, width // outer))
    signs = torch.randn(width, generator=torch.Generator().manual_seed(_SEED)).sign()
    return [signs, *(x.real - x.imag for x in spectra)]


def _turned(x: torch.Tensor) -> torch.Tensor:
    """Along the last axis."""
    signs, outer, inner = _factors(x.shape[-1])
    return (outer @ ((x * signs).unflatten(-1, (len(outer), -1)) @ inner)).flatten(-2)


def _kept_share(width: int) -> float:
    """Of a row's mean. The spare channels take the rest, in such a way that its length stays."""
    return math.sqrt(_SPARE / (width + _SPARE))


def _into_stream(x: torch.Tensor) -> torch.Tensor:
    x, width = _turned(x), x.shape[-1]
    mean, share = x.mean(-1, keepdim=True), _kept_share(width)
    spare = (mean * (-share * width / _SPARE)).expand(*x.shape[:-1], _SPARE)
    return torch.cat([x.add_(mean * (share - 1)), spare], -1)


def _reading_stream(rows: torch.Tensor) -> torch.Tensor:
    """A layer's weights, for a stream that has been cut back to its own width."""
    rows = _turned(rows)
    return rows.add_(rows.mean(-1, keepdim=True) * (1 / _kept_share(rows.shape[-1]) - 1))


def _widened(shape: Shape) -> Shape:
    return (*shape[:-1], shape[-1] + _SPARE)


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


def _is_lookup(node: Node) -> bool:
    table = node.inputs[0]
    return (
        node.op is ops.Gather and _passes_on(node) and len(table.shape) == 2 and not table.encoding
    )


@dataclass(eq=False)
class _Stream:
    tensors: set[Tensor]
    writers: list[Node] = field(default_factory=list)
    readers: list[Node] = field(default_factory=list)


def _streams(graph: Graph) -> dict[Tensor, _Stream]:
    """Each tensor, with all that must be turned together with it."""
    groups = UnionFind(t for t in graph.tensors() if t.dtype == FLOAT and not t.is_constant)
    inner = {node for node in graph.nodes if node.output.dtype == FLOAT and _passes_on(node)}
    for node in inner:
        groups.union(node.output, *(t for t in node.data_operands if not t.is_constant))
    found: dict[Tensor, _Stream] = {}
    for group in groups.to_sets():
        found |= dict.fromkeys(group, _Stream(group))
    for node in (node for node in graph.nodes if node not in inner or node.inputs[0].is_constant):
        if node.output in found:
            found[node.output].writers.append(node)
        for tensor in found.keys() & node.inputs:
            found[tensor].readers.append(node)
    return found


def _turn_between(graph: Graph, end: Node, has_fp16: bool) -> None:
    """A layer of its own, after an input or before an output. fp16 holds the outliers there."""
    forward = bool(end.inputs[0].name)
    outer = end.output if forward else end.inputs[0]
    turn, spare = _into_stream(torch.eye(outer.shape[-1])), Tensor(outer.shape)
    matrix = weights.constant(turn.T.contiguous() if forward else turn)
    matrix.encoding = weights.channel_encoding(matrix.data, 0)
    bias = weights.constant(torch.zeros(matrix.shape[0]))
    operands = [spare if forward else outer, matrix, bias]
    origin = next(iter(graph.blame([end], "")))
    layer = Node(ops.FullyConnected, operands, [outer if forward else spare], {}, origin, has_fp16)
    (end.outputs if forward else end.inputs)[0] = spare
    graph.nodes.insert(graph.nodes.index(end) + forward, layer)


def _folds(norm: Node, streams: dict[Tensor, _Stream]) -> bool:
    """Whether it is an RMS norm whose gain the layers after it can take over."""
    if norm.op is not ops.RmsNorm or len(norm.computed) > 1 or norm.inputs[2].data.any():
        return False
    after = streams[norm.output]
    return after.writers == [norm] and all(map(_is_dense, after.readers))


def _turn_readers(graph: Graph, norm: Node, layers: list[Node]) -> None:
    result, width = norm.output, norm.output.shape[-1]
    narrower = width / (width + _SPARE)
    gain = interpreter.value_of(norm.inputs[1]) * math.sqrt(narrower)
    for layer in layers:
        layer.inputs[1] = weights.mapped(layer.inputs[1], 1, lambda x: _reading_stream(x * gain))
    norm.op, norm.outputs = ops.LayerNorm, [Tensor(_widened(result.shape))]
    norm.inputs[1:] = (weights.constant(fill(width + _SPARE)) for fill in (torch.ones, torch.zeros))
    norm.params["epsilon"] *= narrower
    ranges = {"ranges": np.array([[0, size, 1] for size in result.shape], np.int32)}
    cut = Node(ops.StridedSlice, [norm.output], [result], ranges, norm.origin)
    graph.nodes.insert(graph.nodes.index(norm) + 1, cut)


def _turn_writer(layer: Node) -> None:
    if layer.op is ops.Gather:
        layer.inputs[0] = weights.mapped(layer.inputs[0], 1, _into_stream)
    else:
        layer.inputs[1:] = (weights.mapped(each, 0, _into_stream) for each in layer.inputs[1:])


def rotate_streams(graph: Graph, has_fp16: bool, adds_layers: bool) -> None:
    """The graph still takes and gives what it did. Each end that a stream reaches needs a layer."""
    streams = _streams(graph)
    for stream in dict.fromkeys(streams.values()):
        norms = [node for node in stream.readers if not node.output.name]
        layers = [node for node in stream.writers if not node.inputs[0].name]
        ends = [node for node in stream.writers + stream.readers if node not in norms + layers]
        if not norms or (ends and not adds_layers) or not all(_folds(n, streams) for n in norms):
            continue
        if all(_is_dense(node) or _is_lookup(node) for node in layers):
            for norm in norms:
                _turn_readers(graph, norm, streams[norm.output].readers)
            for layer in layers:
                _turn_writer(layer)
            for end in ends:
                _turn_between(graph, end, has_fp16)
            for tensor in stream.tensors:
                tensor.shape = _widened(tensor.shape)
