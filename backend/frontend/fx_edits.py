"""Edits an FX graph without tracing it all again."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.proxy_tensor import make_fx

from hexport.backend.compat.pytorch import fake_mode
from hexport.backend.frontend.program import call, mutates, results_of
from hexport.backend.frontend.selectors import UNIT, unit_of


def insert(like: Node, target: Any, *arguments: Any, **options: Any) -> Node:
    """A new node at the graph's insertion point, which the report credits to `like`'s line."""
    node = like.graph.call_function(target, arguments, options)
    with fake_mode(results_of(like)[0]):
        value = call(node, lambda operand: operand.meta["val"])
    kept = like.meta.keys() & {"nn_module_stack", "stack_trace", "source_fn_stack", UNIT}
    node.meta = {key: like.meta[key] for key in kept} | {"val": value}
    return node


def trace(
    function: Callable[..., Any],
    sources: Sequence[Node],
    like: Node,
    decompositions: Mapping[Any, Callable[..., Any]],
) -> Graph:
    """The function of the sources' tensors, as ATen operators that change nothing in place."""
    values = [source.meta["val"] for source in sources]
    # With oneDNN on, an LSTM becomes an operator of oneDNN's.
    mkldnn_off = torch.backends.mkldnn.flags(False, None, None, None)
    with torch.no_grad(), mkldnn_off, fake_mode(results_of(like)[0]):
        traced = make_fx(function, decompositions)(*values)
        if any(map(mutates, traced.graph.nodes)):
            traced = make_fx(torch.func.functionalize(traced), decompositions)(*values)
    return traced.graph


def splice(traced: Graph, sources: Sequence[Node], before: Node) -> tuple[Any, list[Node]]:
    """Copy a traced graph in, as part of what a node does. Gives its result and its nodes."""
    traced.eliminate_dead_code()
    copies = dict(zip(traced.find_nodes(op="placeholder"), sources, strict=True))
    with before.graph.inserting_before(before):
        result = before.graph.graph_copy(traced, copies)
    added = {step: twin for step, twin in copies.items() if step.op != "placeholder"}
    for step, twin in added.items():
        twin.meta = before.meta | {"val": step.meta.get("val"), UNIT: unit_of(before)}
    return result, list(added.values())


def replace(node: Node, result: Node | Sequence[Node]) -> None:
    if isinstance(result, Node):
        node.replace_all_uses_with(result)
    else:
        for item in list(node.users):
            item.replace_all_uses_with(result[item.args[1]])  # type: ignore[index]
            node.graph.erase_node(item)
    node.graph.erase_node(node)


def scale_across(node: Node, users: Sequence[Node], factor: float) -> tuple[Node, Node]:
    """Have the users read `node / factor * factor`. Returns those two steps."""
    with node.graph.inserting_before(min(users)):
        like = node if node.op == "call_function" else users[0]
        before = insert(like, torch.ops.aten.mul.Tensor, node, 1 / factor)
        after = insert(like, torch.ops.aten.mul.Tensor, before, factor)
    for user in users:
        user.replace_input_with(node, after)
    return before, after


def prune(graph: Graph) -> None:
    for node in reversed(graph.nodes):
        if node.op == "call_function" and not node.users and not node.is_impure():
            graph.erase_node(node)
