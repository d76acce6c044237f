"""Brings the many ways to mask attention into one: softmax(scores + mask) @ values."""

import math
from dataclasses import replace

from hexport.backend.frontend.value import Value
from hexport.backend.ir import Node, Tensor, ops
from hexport.backend.passes.engine import Match, Rewriter, rewrite

_ABSORBS_SCORES = 1e8
"""Added to a milder fill, a score would still count in a row that is masked throughout."""


def _filling(g: Rewriter, select: Node) -> tuple[float, int]:
    """For a select with one constant side: the constant, and which operand the other side is."""
    for fill, other in ((1, 2), (2, 1)):
        number = g.value(select.inputs[fill]).scalar
        if number is not None and select.inputs[other].shape == select.output.shape:
            return number, other
    return math.nan, 0


def _filled(g: Rewriter, select: Node) -> tuple[Value, Tensor]:
    """Where the constant goes, and the other side."""
    where, other = g.value(select.inputs[0]), _filling(g, select)[1]
    return ~where if other == 1 else where, select.inputs[other]


@rewrite(
    Match(ops.Softmax, Match(ops.Select, sole=True)),
    when=lambda g, _, select: _filling(g, select)[0] <= -_ABSORBS_SCORES,
)
def add_mask(g: Rewriter, softmax: Node, select: Node) -> Tensor:
    """softmax(where(hidden, -inf, scores))  =>  softmax(scores + where(hidden, -inf, 0))"""
    hidden, scores = _filled(g, select)
    mask = g.where(hidden, _filling(g, select)[0], 0.0).stored()
    masked = g.emit(ops.Add, scores, mask, encoding=select.output.encoding)
    g.graph.replacements[select.output] = masked
    return g.again(softmax, masked)


def _zeroes_rows(g: Rewriter, product: Node, select: Node) -> bool:
    rows = g.view(product.inputs[0], sole=True)
    fits = rows.shape == (*product.output.shape[:-1], select.output.shape[-1])
    by_row = select.inputs[0].shape[-1] == 1 and not product.params["transpose_in0"]
    return _filling(g, select)[0] == 0 and by_row and fits and rows.layout.is_dense


@rewrite(Match(ops.MatMul, Match(ops.Select, sole=True, past_views=True)), when=_zeroes_rows)
def zero_rows_after_product(g: Rewriter, product: Node, select: Node) -> Value:
    """where(empty_rows, 0, weights) @ values  =>  where(empty_rows, 0, weights @ values)"""
    empty, source = _filled(g, select)
    source.encoding = source.encoding or select.output.encoding
    rows = replace(g.view(product.inputs[0], sole=True), tensor=source).stored()
    mixed = g.value(g.again(product, rows, product.inputs[1])).reshape(*source.shape[:-1], -1)
    return g.where(empty, 0.0, mixed).encoded_as(product)
