"""Groups the accepted nodes into as few partitions as can run one after another."""

from collections import defaultdict
from collections.abc import Collection, Iterator

import torch
from torch.fx import Node
from torch.fx.passes.utils.fuser_utils import topo_sort

from hexport.backend.execution import Partition
from hexport.backend.frontend.program import Program, results_of

_CUT_WINDOW = 0.6
"""A shard ends at the cheapest cut between this share of the size limit and all of it."""


def _awaited(program: Program, accepted: Collection[Node]) -> set[Node]:
    """What leads to a CPU node, which in turn leads to an accepted one."""
    before_npu, before_cpu = set[Node](), set[Node]()
    for node in reversed(program.graph.nodes):
        if node in accepted or node in before_npu:
            before_npu.update(node.all_input_nodes)
        if node in before_cpu or (node in before_npu and node not in accepted):
            before_cpu.update(node.all_input_nodes)
    return before_cpu


def _rounds(program: Program, accepted: Collection[Node]) -> list[list[Node]]:
    """Each node joins the first partition after every CPU node that it waits for."""
    earliest: dict[Node, int] = {}
    rounds = defaultdict(list)
    for node in program.graph.nodes:
        on_cpu = node not in accepted and not program.is_constant(node)
        waits = (earliest[s] + (on_cpu and s in accepted) for s in node.all_input_nodes)
        earliest[node] = max(waits, default=0)
        if node in accepted:
            rounds[earliest[node]].append(node)
    early = _awaited(program, accepted).intersection(rounds[0])
    constants = (s for node in early for s in node.all_input_nodes if program.is_constant(s))
    if 1 in rounds and not any(x.dim() > 1 for node in constants for x in results_of(node)):
        # The CPU waits for no layer, as when it makes a mask. Then none need come before it.
        later = {*rounds[0], *rounds[1]} - early
        rounds[0] = [node for node in rounds[0] if node in early]
        rounds[1] = [node for node in program.graph.nodes if node in later]
    return [rounds[index] for index in sorted(rounds) if rounds[index]]


def _elements(node: Node) -> int:
    return sum(tensor.numel() for tensor in results_of(node))


def _shards(program: Program, nodes: list[Node], most_weights: float) -> Iterator[list[Node]]:
    position = {node: index for index, node in enumerate(nodes)}
    expiring, live, crossing = defaultdict[int, float](float), 0.0, []
    for index, node in enumerate(nodes):
        # The results of one operator must stay with it.
        size = _elements(node) if isinstance(node.meta["val"], torch.Tensor) else 1e15
        expiring[max((position.get(user, index) for user in node.users), default=index)] += size
        live += size - expiring[index]
        crossing.append(live)
    start = index = 0
    seen: set[Node] = set()
    weights = [0]
    while index < len(nodes):
        new = set(filter(program.is_constant, nodes[index].all_input_nodes)) - seen
        total = weights[-1] + sum(map(_elements, new))
        if total > most_weights and weights[-1] and new:
            full = min(_CUT_WINDOW * most_weights, weights[-1])
            cuts = [cut for cut in range(index, start, -1) if weights[cut - start] >= full]
            end = min(cuts, key=lambda cut: crossing[cut - 1])
            yield nodes[start:end]
            start, index, seen, weights = end, end, set(), [0]
        else:
            seen |= new
            weights.append(total)
            index += 1
    yield nodes[start:]


def _claim_constants(program: Program, groups: list[list[Node]]) -> list[list[Node]]:
    """In an edge program, what computes a constant goes with its users if they are together."""
    owner = {node: index for index, nodes in enumerate(groups) for node in nodes}
    for node in reversed(program.graph.nodes):
        owners = {owner.get(user) for user in node.users}
        if node.op == "call_function" and program.is_constant(node) and len(owners) == 1:
            if (index := owners.pop()) is not None:
                owner[node] = index
    claimed: list[list[Node]] = [[] for _ in groups]
    for node in filter(owner.__contains__, program.graph.nodes):
        claimed[owner[node]].append(node)
    return claimed


def group(
    program: Program, accepted: set[Node], most_weights: float, edge: bool
) -> list[Partition]:
    rounds = _rounds(program, accepted)
    groups = [part for nodes in rounds for part in _shards(program, nodes, most_weights)]
    partitions, position = [], {node: index for index, node in enumerate(program.graph.nodes)}
    for nodes in _claim_constants(program, groups) if edge else groups:
        members = set(nodes)
        sources = dict.fromkeys(s for n in nodes for s in n.all_input_nodes if s not in members)
        stored = {
            s for s in sources if program.is_constant(s) and (s.op == "placeholder" or not edge)
        }
        ordered = nodes
        if edge:  # The order in which ExecuTorch will list the ends, so that one compile serves.
            tagged = members | stored
            ordered = topo_sort(sorted(tagged, key=position.__getitem__))
            sources = dict.fromkeys(s for n in ordered for s in n.all_input_nodes if s in sources)
        if all(source.op == "placeholder" for source in sources):  # As PyTorch will, too.
            sources = dict.fromkeys(sorted(sources, key=position.__getitem__))
        outside = {
            u for node in nodes for u in node.users if edge or not program.is_constant(u)
        } - members
        outputs = [
            node for node in ordered if node in members and not outside.isdisjoint(node.users)
        ]
        partitions.append(Partition(nodes, [s for s in sources if s not in stored], outputs))
    return partitions
