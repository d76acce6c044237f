"""Shares a graph's estimated cycles among its layers. The compiler only estimates whole graphs.

Each layer is compiled alone, less what it costs to bring its operands in and take its results out.
Units overlap in the whole graph, so those figures are then scaled to add up to its estimate.
"""

import contextlib
from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import replace
from typing import NamedTuple

from hexport.backend.analysis import costs
from hexport.backend.compile import process
from hexport.backend.errors import QnnError
from hexport.backend.formats.specs import Options
from hexport.backend.ir import FLOAT, HALF, Graph, Node, Tensor, ops


class Share(NamedTuple):
    origins: list[str]
    """The FX nodes that it consists of, the one that names it first."""
    cycles: int
    limit: int
    limited_by: str


def _layers(graph: Graph) -> list[list[Node]]:
    """A layer, norm or attention takes along what follows it, up to the next one."""
    leading = {node.origin for node in graph.nodes if node.op.is_layer}
    number = dict[str, int]()
    places, groups = dict[Tensor, int](), defaultdict[int, list[Node]](list)
    for index, node in enumerate(graph.nodes):
        latest = max((places[tensor] for tensor in node.inputs if tensor in places), default=index)
        place = number.setdefault(node.origin, index) if node.origin in leading else latest
        places |= dict.fromkeys(node.outputs, place)
        groups[place].append(node)
    return list(groups.values())


class _Meter:
    def __init__(self, options: Options) -> None:
        self.options, self.known = options, dict[Hashable, float]()

    def alone(self, graph: Graph) -> float:
        """Nothing, if it does not compile without its neighbours."""
        if (key := tuple(map(process.signature, graph.nodes))) not in self.known:
            self.known[key] = 0
            with contextlib.suppress(QnnError):
                found = process.estimate(graph, self.options)
                self.known[key] = found.cycles if found else 0
        return self.known[key]

    def crossing(self, tensor: Tensor) -> float:
        """Half of what a graph needs that does next to nothing with it."""
        if tensor.kind != FLOAT or not (tensor.encoding or tensor.dtype == HALF):
            return 0
        ends = [replace(tensor, name="input_0")], [replace(tensor, name="output_0")]
        return self.alone(Graph(*ends, [Node(ops.Relu, *ends)])) / 2


def shares(finished: Graph, total: int, options: Options) -> Iterator[Share]:
    meter, consumers, layers = _Meter(options), finished.consumers(), _layers(finished)
    limits, estimates = [], []
    for nodes in layers:
        unit, limit = max(costs.limits(nodes).items(), key=lambda item: item[1])
        part = finished.excerpt(nodes, consumers)
        crossings = sum(map(meter.crossing, (*part.inputs, *part.outputs)))
        limits.append((round(limit), unit))
        estimates.append(max(meter.alone(part) - crossings, limit, 1))
    scale = total / sum(estimates)
    for nodes, own, floor in zip(layers, estimates, limits, strict=True):
        first = sorted(nodes, key=lambda node: not node.op.is_layer)
        origins = list(dict.fromkeys(node.origin for node in first if node.origin))
        yield Share(origins, round(own * scale), *floor)
