"""Keeps pads, concatenations and gathers to the forms that HTP computes correctly."""

import math
from dataclasses import replace

import numpy as np

from hexport.backend.analysis.costs import BLOCK_HEIGHT
from hexport.backend.frontend.value import Value
from hexport.backend.ir import ChannelEncoding, Encoding, Node, Tensor, ops
from hexport.backend.passes.engine import Match, Rewriter, rewrite

_LONGEST_ROW_BYTES = 7 * 2**17
_PACKED_ROWS = (4, 8, 16, 32)


@rewrite(Match(ops.Pad, Match(ops.Pad)))
def merge_pads(g: Rewriter, outer: Node, inner: Node) -> Tensor:
    """Pad(Pad(x))  =>  Pad(x). When the compiler merges them, it spoils the corners."""
    amounts = np.add(inner.params["pad_amount"], outer.params["pad_amount"]).tolist()
    return g.again(outer, inner.inputs[0], pad_amount=amounts)


def _is_one_long_row(g: Rewriter, join: Node) -> bool:
    shape, encoding = join.output.shape, join.output.encoding
    is_long = join.output.size * (encoding.bits // 8 if encoding else 2) >= _LONGEST_ROW_BYTES
    return is_long and join.params["axis"] == len(shape) - 2 and math.prod(shape[-3:-2]) == 1


@rewrite(Match(ops.Concat), when=_is_one_long_row)
def fold_long_joins(g: Rewriter, join: Node) -> Value:
    """Joined along one row of over 1 MiB, the parts are misread. Joined by height, they are not."""
    batch, depth = math.prod(join.output.shape[:-2]), join.output.shape[-1]
    width = math.gcd(8, *(part.shape[-2] for part in join.inputs))
    parts = [g.value(part).reshape(batch, -1, width, depth).stored() for part in join.inputs]
    return g.value(g.again(join, *parts, axis=1))


def _stacks_quantized_rows(g: Rewriter, reshape: Node, gather: Node) -> bool:
    table, shape = gather.inputs[0], reshape.output.shape
    picks_rows = len(table.shape) == 2 and gather.params["axis"] == 0
    is_tall = shape[-1] == table.shape[-1] and math.prod(shape[:-2]) > BLOCK_HEIGHT
    return picks_rows and is_tall and isinstance(table.encoding or gather.output.encoding, Encoding)


@rewrite(Match(ops.Reshape, Match(ops.Gather)), when=_stacks_quantized_rows)
def stack_rows_apart(g: Rewriter, reshape: Node, gather: Node) -> Tensor:
    """Quantized rows that go from a Gather straight into an image over 8 high are misplaced."""
    (table, index), shape = gather.inputs, reshape.output.shape
    encoding = table.encoding or gather.output.encoding
    assert isinstance(encoding, Encoding)
    if encoding.bits == 8:  # In 16 bits, such indices would make HTP stream the whole table.
        return g.again(gather, table, g.value(index).reshape(*shape[:-1]).stored())
    low = g.value(gather.output).reshape(1, math.gcd(BLOCK_HEIGHT, index.size), -1, shape[-1])
    wider = replace(encoding, scale=encoding.scale * 1.01)
    return g.op(ops.Cast, g.value(low.stored()), encoding=wider).reshape(*shape).stored()


def _around(gather: Node) -> tuple[int, int, bool]:
    """The elements before its axis and after it, and whether the latter are packed together."""
    (x, index), axis = gather.inputs, int(gather.params["axis"])
    row = math.prod(x.shape[axis + 1 :])
    return math.prod(x.shape[:axis]), row, row in _PACKED_ROWS and index.size > 1


def _picks_wrongly(g: Rewriter, gather: Node) -> bool:
    (x, index), (outer, _, is_packed) = gather.inputs, _around(gather)
    along_width = gather.params["axis"] == len(x.shape) - 2 and outer > 1 and not index.is_constant
    return (is_packed or along_width) and not isinstance(x.encoding, ChannelEncoding)


@rewrite(Match(ops.Gather), when=_picks_wrongly)
def gather_by_height(g: Rewriter, gather: Node) -> Value:
    """Gather picks wrongly along the width of several rows, and among short rows of 2^n."""
    (x, index), (outer, row, is_packed) = gather.inputs, _around(gather)
    rows = g.value(x).reshape(outer, -1, 1, row)
    table = (g.concat([rows, rows.narrow(3, 0, 1)], 3) if is_packed else rows).stored()
    table.encoding = x.encoding
    return g.value(g.again(gather, table, index, axis=np.int32(1))).narrow(3, 0, row)
