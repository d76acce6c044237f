"""States what a legal graph is. A failure is a bug in hexport."""

from collections.abc import Iterator

from hexport.backend.ir import ops
from hexport.backend.ir.definition import CONDITION, INDEX
from hexport.backend.ir.graph import BOOL, INT, MAX_RANK, Graph, Node, Tensor


def _breaches_of_definition(node: Node) -> Iterator[str]:
    op, result = node.op, node.output
    if not op.takes(len(node.inputs), node.params):
        yield f"it takes {op.operands} and {op.parameters}"
        return
    kinds = {tensor.kind for tensor in node.data_operands}
    for tensor, role in zip(node.inputs, op.operands or (), strict=False):
        if tensor.kind != {INDEX: INT, CONDITION: BOOL}.get(role, tensor.kind):
            yield f"its {role} is {tensor.dtype}"
    if len(kinds) > 1:
        yield "its operands differ in type"
    if not op.converts and result.kind not in (kinds if op.gives is None else {op.gives}):
        yield f"its result is {result.dtype}"
    shape = op.shape(*(t.shape for t in node.inputs), **node.params) if op.shape else result.shape
    if shape != result.shape or (op.views and node.inputs[0].size != result.size):
        yield f"its result has the shape {result.shape}, from {[t.shape for t in node.inputs]}"


def _breaches(node: Node, defined: set[Tensor]) -> Iterator[str]:
    if not defined.issuperset(node.computed):
        yield "it reads a tensor before its definition"
    if any(tensor in defined or tensor.is_constant for tensor in node.outputs):
        yield "it defines a tensor again"
    for tensor in (*node.inputs, *node.outputs):
        if not 1 <= len(tensor.shape) <= MAX_RANK or not tensor.size:
            yield f"HTP has no tensor of the shape {tensor.shape}"
    if node.steps:
        verify(Graph(node.inputs, node.outputs, node.steps))
    elif node.op.is_defined and node.op is not ops.Opaque:
        yield from _breaches_of_definition(node)


def verify(graph: Graph) -> None:
    defined = set(graph.inputs)
    for node in graph.nodes:
        for breach in _breaches(node, defined):
            raise AssertionError(f"Illegal {node.op} from {node.origin}: {breach}")
        defined.update(node.outputs)
    if len(defined.difference(graph.inputs).intersection(graph.outputs)) < len(graph.outputs):
        raise AssertionError("Illegal graph: an output is not computed, or is listed twice")
