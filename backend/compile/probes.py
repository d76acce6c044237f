"""Tries one node of a finished graph on the emulator, behind the nodes that feed it."""

from collections.abc import Hashable, Mapping
from dataclasses import replace
from graphlib import TopologicalSorter
from typing import Any

import numpy as np
import torch

from hexport.backend.compile import process
from hexport.backend.compile.emulation import emulate
from hexport.backend.compile.simulation import as_held_by, rounding_step, simulate
from hexport.backend.errors import QnnError
from hexport.backend.formats.specs import Options
from hexport.backend.ir import ops, weights
from hexport.backend.ir.conversion import Tensors
from hexport.backend.ir.encoding import ChannelEncoding, Encoding
from hexport.backend.ir.graph import BOOL, FLOAT, Graph, Node, Tensor
from hexport.backend.ir.interpreter import evaluate

_MOST_MOVES = 4
_STAND_IN_CHANNELS = _BLOCK = 32
_POINTWISE = {2: ops.FullyConnected, 4: ops.Conv2d, 5: ops.Conv3d}
_SHARE_OF_PEAK, _STEPS, _LEAST_HALF_ERROR = 0.03, 3, 2e-3
"""An element that is further off than these is wrong."""


def _stand_in(layer: Node) -> Node:
    """A cheap layer that leaves its result as the real one does, and copies values exactly."""
    result, rank = layer.output, len(layer.output.shape)
    channels, op = result.shape[-1], _POINTWISE[rank]
    picks = np.random.default_rng(0).integers(_STAND_IN_CHANNELS, size=channels)
    matrix = np.eye(_STAND_IN_CHANNELS, dtype=FLOAT)[picks]
    real = matrix if rank == 2 else matrix.T.reshape(*[1] * (rank - 2), -1, channels)
    weight_encoding = bias_encoding = None
    if isinstance(result.encoding, Encoding):
        weight_encoding = ChannelEncoding(
            8, np.full(channels, 1 / 64, FLOAT), rank - 1 if rank > 2 else 0
        )
        bias_encoding = weights.bias_encoding(weight_encoding, result.encoding.scale)
    weight = weights.stored_as(weights.constant(real), weight_encoding)
    bias = weights.stored_as(weights.constant(np.zeros(channels, FLOAT)), bias_encoding)
    params = {"stride": [1] * (rank - 2), "pad_amount": [[0, 0]] * (rank - 2)} if rank > 2 else {}
    source = replace(result, shape=(*result.shape[:-1], _STAND_IN_CHANNELS))
    return Node(op, [source, weight, bias], [result], params, layer.origin)


def _feeders(node: Node, producers: Mapping[Tensor, Node], moves: int) -> list[Node]:
    """What computes the node's inputs, and what only moves them from there to here."""
    found = []
    for tensor in node.inputs:
        feeder = producers.get(tensor)
        # A rounding before a discontinuous feeder would pass for a fault after it.
        can_feed = feeder and feeder.op.is_defined and not feeder.op.discontinuous
        if not feeder or not can_feed or tensor is node.index:
            continue
        if feeder.op.rearranges and moves:
            found += _feeders(feeder, producers, moves - 1)
        is_costly = feeder.multiplications > _STAND_IN_CHANNELS * tensor.size
        found.append(_stand_in(feeder) if is_costly and len(tensor.shape) in _POINTWISE else feeder)
    return found


def probe_of(node: Node, producers: Mapping[Tensor, Node]) -> Graph:
    """A graph whose last node is a copy of this one."""
    made = {t: n for n in [*_feeders(node, producers, _MOST_MOVES), node] for t in n.outputs}
    needs = {each: [made[t] for t in each.inputs if t in made] for each in made.values()}
    nodes = list(TopologicalSorter(needs).static_order())
    given = dict.fromkeys(t for n in nodes for t in n.inputs if not t.is_constant and t not in made)
    probe = Graph(list(given), node.outputs, nodes).copy()
    for tensor in probe.tensors():
        tensor.name = ""
    for index, tensor in enumerate([*probe.inputs, *probe.outputs]):
        tensor.name = f"end_{index}"
    return probe


def key(probe: Graph) -> Hashable:
    """Probes of one key give one answer."""

    def aligned(node: Node) -> Node:
        """Of where a slice starts, only its place in HTP's blocks can matter."""
        if node.op is not ops.StridedSlice:
            return node
        return replace(node, params={"at": (node.params["ranges"] % [_BLOCK, 1, _BLOCK]).tolist()})

    return tuple(process.signature(aligned(node)) for node in probe.nodes)


def _indices(node: Node, random: torch.Generator) -> torch.Tensor:
    """Within the tensor, and distinct where they write."""
    (x, index, *_), axis = node.inputs, int(node.params.get("axis", 0))
    if node.op.moves:
        return torch.randint(x.shape[axis], index.shape, generator=random)
    shape = [*index.shape[:axis], x.shape[axis], *index.shape[axis + 1 :]]
    order = torch.rand(shape, generator=random).argsort(axis)
    return order.index_select(axis, torch.arange(index.shape[axis]) % x.shape[axis])


def noise(graph: Graph) -> list[torch.Tensor]:
    """Inputs, in real numbers, on which the graph's operators are defined."""
    random, inputs = torch.Generator().manual_seed(0), []
    indexing = {node.index: node for node in graph.nodes}
    is_positive = any(node.op.needs_positive for node in graph.nodes)
    holds_flags = any(node.op is ops.Cast and node.output.dtype == BOOL for node in graph.nodes)
    for tensor in graph.inputs:
        x = torch.randn(tensor.shape, generator=random)
        if tensor in indexing:
            x = _indices(indexing[tensor], random)
        elif isinstance(tensor.encoding, Encoding):
            low, high = tensor.encoding.range
            x = (x * (high - low) / 8).clamp(low * 0.9, high * 0.9)
            x = x.abs() if is_positive else x
        elif tensor.dtype == BOOL or (holds_flags and tensor.dtype.kind != "f"):
            x = x > 0
        elif tensor.dtype.kind != "f":
            x = (x.abs() * 8 + 1).int()
        elif is_positive:
            x = x.abs() + 0.25
        inputs.append(as_held_by(tensor, x))
    return inputs


def _step(tensor: Tensor) -> float:
    return tensor.encoding.scale if isinstance(tensor.encoding, Encoding) else 0.0


def _wrong(node: Node, expected: list[torch.Tensor], found: list[torch.Tensor]) -> torch.Tensor:
    """For each element of each result, whether it is."""
    flags = []
    for tensor, wanted, actual in zip(node.outputs, expected, found, strict=True):
        if wanted.is_floating_point():
            held = wanted.abs() < 6e4  # Where fp16 ends, the two may differ with no fault.
            wanted, actual = wanted.where(held, 0), actual.where(held, 0)
            peak = wanted.abs().max().item()
            steps = max(map(_step, node.inputs)) if node.op.picks else 0
            rounding = _STEPS * max(_step(tensor), steps) or _LEAST_HALF_ERROR
            allowed = _SHARE_OF_PEAK * peak + rounding
        else:  # The lowerings make up for how HTP rounds in these two.
            allowed = float(node.op in (ops.Divide, ops.Cast) and tensor.dtype != BOOL)
        flags.append(~((actual.double() - wanted.double()).abs() <= allowed).flatten())
    return torch.cat(flags)


def _tied(probe: Graph, inputs: Tensors, expected: Any, found: torch.Tensor) -> torch.Tensor:
    """Where two rankings point at values that are a rounding apart."""
    *feeders, ranking = probe.nodes
    ranked, axis = ranking.inputs[0], ranking.params.get("axis", -1)
    (x,) = simulate(Graph(probe.inputs, [ranked], feeders), inputs)
    shape = list(x.shape)
    shape[axis] = -1
    places = (at.long().reshape(shape).clamp(0, x.shape[axis] - 1) for at in (expected, found))
    wanted, actual = (x.float().gather(axis, at) for at in places)
    allowed = _STEPS * _step(ranked) or wanted.abs() * _LEAST_HALF_ERROR
    return ((wanted - actual).abs() <= allowed).reshape(found.shape) & (found < x.shape[axis])


def _shaken(probe: Graph, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
    """The simulation with the last node's operands off by a rounding, as HTP's own may be."""
    random = torch.Generator().manual_seed(1)

    def shake(tensor: Tensor, x: torch.Tensor) -> torch.Tensor:
        if not x.is_floating_point():
            return x
        size = _step(tensor) or (x.abs() + 0.25) * 2.0**-9
        return x + (torch.rand(x.shape, generator=random) * 2 - 1) * size

    def step(node: Node, values: list[torch.Tensor]) -> list[torch.Tensor]:
        if node is probe.nodes[-1]:
            values = list(map(shake, probe.nodes[-1].inputs, values, strict=True))
        return rounding_step(node, values)

    return simulate(probe, inputs, step)


def _unsaturated(probe: Graph, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
    """The simulation with feeders that write straight into a later encoding, as fused ones do."""
    final = {probe.nodes[-1], *(n for n in probe.nodes if n.op in (ops.Concat, ops.Convert))}
    return simulate(probe, inputs, lambda n, x: (rounding_step if n in final else evaluate)(n, x))


class Untestable(Exception):
    """The probe says nothing about the node."""


def fault_in(probe: Graph, options: Options) -> str | None:
    """How the emulator's result differs from what the probe's last node should give."""
    try:
        compiled = process.compile_graphs({"probe": probe}, options)
    except QnnError as error:
        raise Untestable(f"it does not compile alone: {error}") from None
    try:
        found = emulate(probe, compiled, "probe", inputs := noise(probe))
    except QnnError as error:
        return f"fails: {error}"
    try:
        expected = simulate(probe, inputs)
    except (RuntimeError, IndexError) as error:  # Made-up integers can be a zero divisor.
        raise Untestable(f"it is not defined on noise: {error}") from None
    node = probe.nodes[-1]
    if node.op.ranks:
        found[-1] = expected[-1].where(_tied(probe, inputs, expected[-1], found[-1]), found[-1])
    wrong = _wrong(node, expected, found)
    may_fuse = ops.Concat, ops.Convert, ops.Quantize
    if wrong.any() and any(n.op.clamps or n.op in may_fuse for n in probe.nodes):
        wrong &= _wrong(node, _unsaturated(probe, inputs), found)
    count = int(wrong.sum())
    if not count or count <= 3 * _wrong(node, expected, _shaken(probe, inputs)).sum():
        return None
    return f"gives wrong values ({count:,} of {node.output.size:,})"
