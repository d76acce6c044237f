"""Removes what only the walk needed: marks of encodings, and chains of views."""

from hexport.backend.ir import FLOAT, Node, Tensor
from hexport.backend.kinds import ADD, MULTIPLY, VIEWS
from hexport.backend.rewrites.engine import Rewriter
from hexport.backend.value import Value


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
    """Transpose(x) * y  =>  Transpose(x * y'), so that the transposes around it can cancel."""
    if node.op not in (ADD, MULTIPLY) or node.inputs[0].shape != node.output.shape:
        return None
    x = g.view(node.inputs[0], sole=True)
    if x.layout.is_dense or x.layout.repeats or node.inputs[1].size > node.output.shape[-2]:
        return None
    result = g.map(node.op, x, g.value(node.inputs[1]))
    result.tensor.encoding = node.output.encoding
    return result
