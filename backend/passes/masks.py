"""Brings the many ways to mask attention into one: softmax(scores + mask) @ values."""

from dataclasses import replace

from hexport.backend.frontend.value import Value
from hexport.backend.ir.graph import Node, Tensor
from hexport.backend.ir.kinds import ADD, SELECT
from hexport.backend.passes.engine import Rewriter

_ABSORBS_SCORES = 1e8
"""Added to a milder fill, a score would still count in a row that is masked throughout."""


def _filler(g: Rewriter, select: Node) -> tuple[float, Value, Tensor] | None:
    """For a select with one constant side: the constant, where it goes, and the other side."""
    condition, *sides = select.inputs
    for index, side in enumerate(sides):
        fill = g.value(side).scalar
        if fill is not None and sides[1 - index].shape == select.output.shape:
            where = g.value(condition)
            return fill, ~where if index else where, sides[1 - index]
    return None


def add_mask(g: Rewriter, node: Node) -> Tensor | None:
    """softmax(where(hidden, -inf, scores))  =>  softmax(scores + where(hidden, -inf, 0))"""
    select = node.op == "Softmax" and g.sole_producer(node.inputs[0], SELECT)
    found = select and _filler(g, select)
    if not select or not found or found[0] > -_ABSORBS_SCORES:
        return None
    fill, hidden, scores = found
    mask = g.where(hidden, fill, 0.0).stored()
    return g.again(node, g.emit(ADD, [scores, mask], scores.shape, encoding=select.output.encoding))


def zero_rows_after_product(g: Rewriter, node: Node) -> Value | None:
    """where(empty_rows, 0, weights) @ values  =>  where(empty_rows, 0, weights @ values)"""
    if node.op != "MatMul" or node.params["transpose_in0"]:
        return None
    weights = g.view(node.inputs[0], sole=True)
    select = g.sole_producer(weights.tensor, SELECT)
    found = select and _filler(g, select)
    if not select or not found or found[0] or found[1].shape[-1] != 1:
        return None
    _, empty, source = found
    if not weights.layout.is_dense or weights.shape != (*node.output.shape[:-1], source.shape[-1]):
        return None
    source.encoding = source.encoding or select.output.encoding
    product = g.again(node, replace(weights, tensor=source).stored(), node.inputs[1])
    result = g.where(empty, 0.0, g.value(product).reshape(*source.shape[:-1], -1))
    result.tensor.encoding = node.output.encoding
    return result
