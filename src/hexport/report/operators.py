"""Where each PyTorch operator runs, and in what precision."""

import operator
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from hexport.backend.ir.graph import HALF, Graph, Node
from hexport.partitioner.plan import Fallback, Plan, is_delegate, whereabouts


@dataclass(frozen=True)
class Operator:
    """One node of the PyTorch graph."""

    method: str
    node: str
    operator: str
    module: str
    source: str
    partition: int | None
    """An index into the report's partitions; None on the CPU."""
    precision: str
    inputs: Sequence[str]
    reason: str

    @property
    def short_name(self) -> str:
        return self.operator.removeprefix("aten.").removesuffix(".default")


def cpu_lines(on_cpu: Iterable[Fallback | Operator]) -> list[tuple[str, str, str, str]]:
    """Module, operator, source and reason, once for all the layers and methods that repeat them."""
    modules = defaultdict[tuple[str, ...], list[str]](list)
    for each in on_cpu:
        family = re.sub(r"\b\d+\b", "*", each.module)
        modules[family, each.operator, each.source, each.reason].append(each.module)
    return [
        (
            found[0] if len(set(found)) == 1 else family,
            name if len(found) == 1 else f"{len(found)} x {name}",
            source and f"({source})",
            reason,
        )
        for (family, name, source, reason), found in modules.items()
    ]


def _precision(node: Node) -> str:
    tensors = [*node.outputs, *node.inputs]
    bits = next((t.encoding.bits for t in tensors if t.encoding and not t.is_constant), None)
    name = f"{bits}a" if bits else "fp16" if any(t.dtype == HALF for t in tensors) else "integer"
    weights = node.inputs[1].encoding if node.op.weight_axes else None
    if weights:
        return f"{name}{'' if bits else 'a'}{weights.bits}w"
    return f"{bits}-bit" if bits else name


def _precisions(graph: Graph) -> dict[str, str]:
    """By FX node: that of its layer if it has one, or else of its last step."""
    steps = sorted(graph.nodes, key=lambda node: (bool(node.op.weight_axes), not node.op.converts))
    return {node.origin: _precision(node) for node in steps}


def operators_of(method: str, plan: Plan, first_partition: int) -> list[Operator]:
    placed = {node: index for index, part in enumerate(plan.partitions) for node in part.nodes}
    precisions = [_precisions(part.finished) for part in plan.partitions]
    running, shown = set(plan.program.operators), []
    for node in plan.program.operators:
        if node.target is operator.getitem:
            continue
        sources = (s.args[0] if s.target is operator.getitem else s for s in node.all_input_nodes)
        index = placed.get(node)
        if index is None:
            precision = "delegate" if is_delegate(node) else "CPU"
        else:
            precision = precisions[index].get(node.name, "folded")
        place = None if index is None else first_partition + index
        inputs = [source.name for source in sources if source in running]  # type: ignore[union-attr]
        reason = plan.reasons.get(node, "")
        shown.append(
            Operator(method, node.name, *whereabouts(node), place, precision, inputs, reason)
        )
    return shown
