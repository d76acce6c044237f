"""Brings an ATen graph into the vocabulary of the lowerings, without tracing it all again."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.export import ExportedProgram, default_decompositions
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from hexport.backend.compat.export import SpecViolationError, decomposition_table
from hexport.backend.compat.pytorch import OpOverload, is_composite, is_erased, schema
from hexport.backend.frontend import complex_numbers, fx_edits
from hexport.backend.frontend.program import (
    Program,
    argument,
    is_random,
    is_static,
    mutates,
    results_of,
)
from hexport.backend.frontend.registry import LOWERINGS, Role, aten, lowering_of

_DRAW_LIKE = {
    aten.rand_like.default: aten.rand.default,
    aten.randn_like.default: aten.randn.default,
}
"""ExecuTorch has kernels only for the second of each pair."""
_CHECKS = (aten._assert_tensor_metadata.default, aten._assert_async.msg, aten._assert_async.default)
_SQUASH = (aten.sigmoid.default, aten.tanh.default)
_WITH_LOGARITHM = {
    aten.sigmoid.default: aten.log_sigmoid.default,
    aten.softmax.int: aten.log_softmax.int,
    aten._softmax.default: aten._log_softmax.default,
}
_NORMALIZE_ROWS = (
    aten.softmax.int,
    aten._softmax.default,
    aten.log_softmax.int,
    aten._log_softmax.default,
)
_SCOPES = (
    torch.ops.higher_order.wrap_with_set_grad_enabled,
    torch.ops.higher_order.wrap_with_autocast,
)


@functools.cache
def _decompositions() -> dict[Any, Callable[..., Any]]:
    table = dict(default_decompositions().materialize())
    # PyTorch's own table keeps these whole, and only its reference spells them out.
    for op in (aten.gru.input, aten.lstm.input, aten.rnn_tanh.input, aten.rnn_relu.input):
        table[op] = decomposition_table[op]
    return table


def is_irreducible(op: Any) -> bool:
    """Whether ExecuTorch can neither keep the operator nor decompose it, as with erfc."""
    is_copy = op.overloadpacket.__name__.endswith("_copy") or op.is_view
    known = torch.Tag.core in op.tags or op in _decompositions() or is_composite(op)
    return op.namespace == "aten" and not known and not is_copy


def _trace(node: Node) -> Graph | None:
    """The node in smaller operators, or None if PyTorch cannot spell it out."""
    sources, table = node.all_input_nodes, _decompositions()
    if node.target not in table or not all(map(is_static, [node, *sources])) or is_random(node):
        return None

    def run(*tensors: torch.Tensor) -> Any:
        value_of = dict(zip(sources, tensors, strict=True)).__getitem__
        return table[node.target](*map_arg(node.args, value_of), **map_arg(node.kwargs, value_of))

    wanted = {op: rule for op, rule in table.items() if op not in LOWERINGS}
    try:
        traced = fx_edits.trace(run, sources, node, wanted)
    except Exception:  # Whatever stopped it, the node stays whole and goes to the CPU.
        return None
    steps = [step for step in traced.nodes if step.op not in ("placeholder", "output")]
    usable = all(s.op == "call_function" and s.target != node.target for s in steps)
    return traced if usable and not any(map(mutates, steps)) else None


def _decomposed(node: Node) -> list[Node]:
    """Replace the node by its decomposition, if it has one. Returns the new nodes."""
    if (traced := _trace(node)) is None:
        return []
    result, added = fx_edits.splice(traced, node.all_input_nodes, node)
    fx_edits.replace(node, result)
    return added


def inline(graph: Graph, wanted: Callable[[Node], bool]) -> bool:
    """Replace each wanted node by its decomposition. Returns whether any had one."""
    chosen = [node for node in graph.nodes if node.op == "call_function" and wanted(node)]
    for node in chosen:
        _decomposed(node)
    return any(is_erased(node) for node in chosen)


def may_alias(node: Node) -> bool:
    if not isinstance(node.target, OpOverload):
        return node.op != "output"
    lowering = lowering_of(node)
    declared = any(result.alias_info for result in schema(node.target).returns)
    return declared or (lowering is not None and lowering.role == Role.MOVE)


def _functional_twin(node: Node, position: dict[Node, int]) -> Any:
    """The operator's out-of-place form, if nothing else could see the tensor that it changes."""
    name, overload = str(node.target).split(".")[1:]
    twin = getattr(getattr(aten, name.removesuffix("_"), None), overload, None)
    dtypes = {tensor.dtype for source in node.all_input_nodes for tensor in results_of(source)}
    if twin not in LOWERINGS or len(dtypes - {torch.bool}) > 1:
        return None
    user, changed = node, node.args[0]
    while isinstance(changed, Node) and changed.op == "call_function":
        others = [other for other in changed.users if other is not user]
        if any(position[other] > position[node] or may_alias(other) for other in others):
            return None
        if not may_alias(changed):
            return twin
        user, changed = changed, changed.args[0]
    return None


def remove_mutation(graph: Graph) -> bool:
    """Rewrite in-place operators that change only temporaries. Returns whether none is left."""
    position = {node: index for index, node in enumerate(graph.nodes)}
    for node in filter(mutates, graph.nodes):
        node.target = _functional_twin(node, position) or node.target
    return not any(mutates(node) or node.target in _SCOPES for node in graph.nodes)


def _rank_before_squashing(graph: Graph) -> None:
    """argmax(softmax(x))  =>  argmax(x). Squashed and then rounded, more values would tie."""
    for node in graph.nodes:
        while node.target in (aten.argmax.default, aten.argmin.default):
            source: Any = node.args[0]
            rank, dim = results_of(source)[0].dim(), argument(node, "dim")
            along_it = source.target in _NORMALIZE_ROWS and rank and dim is not None
            keeps_order = along_it and (source.args[1] - dim) % rank == 0
            if source.target not in _SQUASH and not keeps_order:
                break
            node.update_arg(0, source.args[0])


def _keeps_type(node: Node) -> bool:
    return results_of(node)[0].dtype == results_of(node.all_input_nodes[0])[0].dtype


def _logarithms_in_one_step(graph: Graph) -> None:
    """log(softmax(x))  =>  log_softmax(x), since small probabilities vanish in fp16."""
    for node in graph.nodes:
        source: Any = node.args[0] if node.target == aten.log.default else None
        if source and source.target in _WITH_LOGARITHM and _keeps_type(source):
            node.target, node.args = _WITH_LOGARITHM[source.target], source.args


def _functional(exported: ExportedProgram) -> ExportedProgram:
    try:
        return exported.run_decompositions({})
    except SpecViolationError:  # PyTorch cannot describe one value written to two buffers.
        twin = copy.deepcopy(exported)
        for write in twin.graph.find_nodes(op="call_function", target=aten.copy_.default):
            with twin.graph.inserting_before(write):
                write.update_arg(1, fx_edits.insert(write, aten.clone.default, write.args[1]))
        twin.graph_module.recompile()
        return twin.run_decompositions({})


def normalized(exported: ExportedProgram) -> Program:
    """A copy of the program that changes nothing in place, in operators that have lowerings."""
    graph = Graph()
    graph.output(graph.graph_copy(exported.graph, {}))
    for node in reversed(graph.nodes):
        if node.target in _CHECKS:
            graph.erase_node(node)
        elif node.target in _DRAW_LIKE and is_static(node):
            fake = node.meta["val"]
            node.target, node.args = _DRAW_LIKE[node.target], (list(fake.shape),)
            node.kwargs = {"dtype": fake.dtype}
    if not remove_mutation(graph):
        functional = _functional(exported)
        if not any(map(mutates, functional.graph.nodes)):
            return normalized(functional)
        return Program(functional)
    _rank_before_squashing(graph)
    _logarithms_in_one_step(graph)
    program = Program(exported, graph)
    if complex_numbers.as_pairs(graph, set(program.constants), _decomposed):
        program = Program(exported, graph)
    if inline(graph, lambda node: not lowering_of(node) and not program.is_constant(node)):
        program = Program(exported, graph)
    fx_edits.prune(graph)
    return program
