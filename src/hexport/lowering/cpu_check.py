"""Runs the CPU's part of a method on ExecuTorch's own kernels, before an app has to.

Those kernels take fewer types and arguments than PyTorch's, and say so only when they are called.
"""

import bisect
import operator
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from hexport.backend.analysis.accuracy import sqnr
from hexport.backend.errors import LoweringError
from hexport.backend.frontend.program import is_random, results_of
from hexport.backend.frontend.registry import target_of
from hexport.lowering.writing import write
from hexport.partitioner.plan import Plan, is_delegate
from hexport.runtime import stock_runtime

_PLAINLY_WRONG_DB = 15


def _is_stock(node: Node) -> bool:
    """Whether the runtime here has its kernel, and PyTorch would give the same result."""
    if node.target is operator.getitem:
        return _is_stock(node.args[0])  # type: ignore[arg-type]
    is_custom = getattr(target_of(node), "namespace", "aten") not in ("aten", "higher_order")
    is_replaced = node.target == torch.ops.aten.view_as_complex.default
    return not (is_custom or is_replaced or is_delegate(node) or is_random(node))


def _cut_out(
    plan: Plan, nodes: list[Node], values: dict[Node, Any]
) -> tuple[GraphModule, list[Any], list[Node]]:
    """A module of the nodes, the inputs for it, and the nodes whose results it gives."""
    graph, copies, inputs, members = Graph(), dict[Node, Any](), [], set(nodes)
    attributes: dict[str, Any] = {}
    for source in dict.fromkeys(s for n in nodes for s in n.all_input_nodes if s not in members):
        if source.op == "get_attr":
            owner = plan.program.exported.graph_module
            attributes[source.name] = operator.attrgetter(str(source.target))(owner)
        elif plan.program.is_constant(source):
            attributes[source.name] = plan.program.value(source).contiguous()
        elif isinstance(values[source], torch.Tensor):
            inputs.append(values[source].clone(memory_format=torch.contiguous_format))
            copies[source] = graph.placeholder(f"input_{len(inputs)}")
        else:
            copies[source] = values[source]
    for node in nodes:
        for source in node.all_input_nodes:
            if source not in copies:
                copies[source] = graph.get_attr(source.name)
        copies[node] = graph.node_copy(node, copies.__getitem__)
    results = [n for n in nodes if torch.is_tensor(values[n]) and not members.issuperset(n.users)]
    graph.output(tuple(copies[node] for node in results))
    return GraphModule(attributes, graph), inputs, results


def _fault(plan: Plan, nodes: list[Node], values: dict[Node, Any], xnnpack: bool) -> str | None:
    module, inputs, results = _cut_out(plan, nodes, values)
    if not results or not inputs:
        return None
    exported = torch.export.export(module, tuple(inputs))
    data = write({"forward": exported}, ["forward"] * xnnpack)
    try:
        outputs = stock_runtime.run(data, inputs)
    except RuntimeError as error:
        return f"fails ({error})"
    for node, found in zip(results, outputs, strict=True):
        wanted = values[node]
        is_real = wanted.is_floating_point() and wanted.isfinite().all()
        if wanted.shape != found.shape or (is_real and sqnr(wanted, found) < _PLAINLY_WRONG_DB):
            return "gives other values than PyTorch"
    return None


def rehearse(plan: Plan, xnnpack: bool) -> None:
    """Raise LoweringError, with the operator at fault, unless it runs and is right."""
    stock_runtime.start()
    scenario = plan.survey.scenarios(rescaled=False)[0]
    nodes = [node for node in plan.program.operators if node in plan.reasons and _is_stock(node)]
    values: dict[Node, Any] = {}
    with scenario.forgiving():
        values = plan.execution.evaluate(scenario.inputs)
    if not values or not (fault := _fault(plan, nodes, values, xnnpack)):
        return

    def fails(count: int) -> bool:
        items = (user for user in nodes[count].users if user.target is operator.getitem)
        return bool(_fault(plan, [*nodes[: count + 1], *items], values, xnnpack))

    places = [index for index, node in enumerate(nodes) if node.target is not operator.getitem]
    guilty = nodes[places[min(bisect.bisect_left(places, True, key=fails), len(places) - 1)]]
    types = dict.fromkeys(str(x.dtype) for n in guilty.all_input_nodes for x in results_of(n))
    raise LoweringError(
        f"ExecuTorch's CPU kernel {fault} on {' and '.join(types)}, for an operator that the NPU "
        f"cannot run:\n{next(f for f in plan.fallbacks if f.node == guilty.name)}\n"
        "Convert its inputs to another type, or rewrite it with other operators."
    )
