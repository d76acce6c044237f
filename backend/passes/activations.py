"""Keeps an fp16 activation apart from the layer before it, where the answer needs that.

Fused with a layer, a curve is read from a table that is off by 0.003. Alone it is right to fp16's
last digit or so, and can cost more. A Prelu of slope 1 takes the layer's one place for a curve.
"""

from collections.abc import Mapping

import torch

from hexport.backend.analysis.accuracy import sqnr
from hexport.backend.analysis.fp16_trials import Trial
from hexport.backend.ir import Graph, Node, Tensor, interpreter, ops, weights
from hexport.backend.passes.domains import in_fp16
from hexport.backend.passes.engine import Match, Rewriter, rewrite

_RIPPLE, _RIPPLING = 0.003, (0.4, 3.3)
"""The table's error, and the sizes of operand that have it."""
_NEEDED_DB, _WANTED_DB = 37.0, 45.0
_LONG_LAYER = 192
"""With so many tokens and input channels, the layers' own time hides most of a curve's."""


def host_of(tensor: Tensor, producers: Mapping[Tensor, Node]) -> Node | None:
    """What would take a curve of it in: a layer, or a sum, which the compiler makes a layer."""
    node = producers.get(tensor)
    if node and node.op is ops.Reshape:
        return host_of(node.inputs[0], producers)
    return node if node and (node.op.weight_axes or node.op.adds) else None


def _is_long(host: Node) -> bool:
    tokens = host.output.size // host.output.shape[-1]
    return min(tokens, host.multiplications // host.output.size) >= _LONG_LAYER


def _with_tables(trial: Trial, fused: Mapping[Node, Node]) -> float:
    """The worst output's SQNR, if nothing but these nodes' tables were in error."""

    def step(node: Node, values: list[torch.Tensor]) -> list[torch.Tensor]:
        results = interpreter.evaluate(node, values)
        if node not in fused:
            return results
        size = values[0].abs()
        return [results[0] + _RIPPLE * (5 * size).cos() * (size == size.clamp(*_RIPPLING))]

    pairs = zip(trial.outputs, interpreter.run(trial.graph, trial.inputs, step), strict=True)
    reals = (sqnr(exact, found) for exact, found in pairs if exact.is_floating_point())
    return min(reals, default=torch.inf)


def unfuse_where_needed(graph: Graph, example: Trial) -> None:
    """In a deep encoder the table's errors add up, to more than all of fp16's roundings."""
    producers = graph.producers()
    curves = (node for node in graph.nodes if node.op.tabulated and node.op is not ops.Tanh)
    fused = {n: host for n in curves if (host := host_of(n.inputs[0], producers))}
    if not fused:
        return
    least = _WANTED_DB if all(map(_is_long, fused.values())) else _NEEDED_DB
    rows = [node for node in fused if node.output.size == node.output.shape[-1]]  # That is free.
    is_needed = len(rows) < len(fused) and _with_tables(example, fused) < least
    apart = {n.inputs[0]: Tensor(n.inputs[0].shape) for n in (fused if is_needed else rows)}
    slope, nodes = weights.constant(torch.ones(1)), list[Node]()
    for node in graph.nodes:
        for each in (node, *node.steps):  # In x * sigmoid(x) both must change, to stay one kernel.
            each.inputs = [apart.get(tensor, tensor) for tensor in each.inputs]
        nodes.append(node)
        if node.output in apart:
            ends = [node.output, slope], [apart[node.output]]
            nodes.append(Node(ops.Prelu, *ends, {}, node.origin, node.needs_float))
    graph.nodes = nodes


@rewrite(Match(ops.Tanh), when=in_fp16)
def unfuse_tanh(g: Rewriter, tanh: Node) -> Tensor:
    """Its table is off by several percent near zero, so it never stays with what feeds it."""
    x = g.value(tanh.inputs[0]).broadcast(ops.Prelu, g.constant(1.0))
    return g.again(tanh, x.stored())
