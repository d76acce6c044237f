"""Removes what only the walk needed: marks of encodings, and chains of views."""

from hexport.backend.frontend.value import Value
from hexport.backend.ir.graph import FLOAT, Node, Tensor
from hexport.backend.ir.kinds import SELECT, VIEWS
from hexport.backend.passes.engine import Rewriter


def absorb_encoding(g: Rewriter, node: Node) -> Tensor | None:
    """conv -> Reshape -> Cast(encoding)  =>  conv(encoding) -> Reshape(encoding)"""
    source, encoding = node.inputs[0], node.output.encoding
    if node.op != "Cast" or source.dtype != FLOAT or node.output.dtype != FLOAT or source.name:
        return None
    if source.encoding is None and g.uses[source] <= 1:
        tensor: Tensor | None = source
        while tensor and tensor.encoding is None and tensor.data is None and g.uses[tensor] <= 1:
            tensor.encoding, producer = encoding, g.producer(tensor, *VIEWS)
            tensor = producer.inputs[0] if producer else None
    return source if encoding in (None, source.encoding) else None


def merge_views(g: Rewriter, node: Node) -> Tensor | None:
    """Transpose -> Reshape -> Transpose  =>  at most one Transpose"""
    if node.op not in VIEWS or not g.producer(node.inputs[0], *VIEWS):
        return None
    g.producers[node.output] = node
    view = g.view(node.output)
    if view.layout.repeats or view.tensor in (node.output, node.inputs[0]):
        return None
    shared_transpose = g.uses[node.inputs[0]] > 1 and not view.layout.is_dense
    return None if shared_transpose and node.op == "Reshape" else view.stored()


def follow_layout(g: Rewriter, node: Node) -> Value | None:
    """where(c, 0, Transpose(x))  =>  Transpose(where(c', 0, x)), so that transposes can cancel."""
    if node.op != SELECT or node.inputs[2].shape != node.output.shape:
        return None
    condition, filler, x = *map(g.value, node.inputs[:2]), g.view(node.inputs[2], sole=True)
    if x.layout.is_dense or x.layout.repeats or condition.shape[-1] > 1 or filler.size > 1:
        return None
    result = g.where(condition, filler, x)
    result.tensor.encoding = node.output.encoding
    return result
