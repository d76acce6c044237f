"""Keeps pads, concatenations and gathers to the forms that HTP computes correctly."""

import math

import numpy as np

from hexport.backend.frontend.value import Value
from hexport.backend.ir.encoding import ChannelEncoding
from hexport.backend.ir.graph import Node, Tensor
from hexport.backend.passes.engine import Rewriter

_LONGEST_ROW_BYTES = 7 * 2**17
_PACKED_ROWS = (4, 8, 16, 32)


def merge_pads(g: Rewriter, node: Node) -> Tensor | None:
    """Pad(Pad(x))  =>  Pad(x). When the compiler merges them, it spoils the corners."""
    inner = node.op == "Pad" and g.producer(node.inputs[0], "Pad")
    if not inner:
        return None
    amounts = np.add(inner.params["pad_amount"], node.params["pad_amount"]).tolist()
    return g.again(node, inner.inputs[0], pad_amount=amounts)


def _along_one_row(node: Node) -> bool:
    shape = node.output.shape
    return node.params["axis"] == len(shape) - 2 and math.prod(shape[-3:-2]) == 1


def fold_long_joins(g: Rewriter, node: Node) -> Value | None:
    """Joined along one row of over 1 MiB, the parts are misread. Joined by height, they are not."""
    if node.op != "Concat" or not _along_one_row(node):
        return None
    result = node.output
    if result.size * (result.encoding.bits // 8 if result.encoding else 2) < _LONGEST_ROW_BYTES:
        return None
    batch, depth = math.prod(result.shape[:-2]), result.shape[-1]
    width = math.gcd(8, *(part.shape[-2] for part in node.inputs))
    parts = [g.value(part).reshape(batch, -1, width, depth).stored() for part in node.inputs]
    shape = batch, result.shape[-2] // width, width, depth
    return g.value(g.again(node, *parts, shape=shape, axis=1))


def gather_by_height(g: Rewriter, node: Node) -> Value | None:
    """Gather picks wrongly along the width of several rows, and among short rows of 2^n."""
    if node.op != "Gather":
        return None
    (x, index), axis = node.inputs, int(node.params["axis"])
    outer, row = math.prod(x.shape[:axis]), math.prod(x.shape[axis + 1 :])
    is_packed = row in _PACKED_ROWS and index.size > 1
    along_width = axis == len(x.shape) - 2 and outer > 1 and index.data is None
    if not (is_packed or along_width) or isinstance(x.encoding, ChannelEncoding):
        return None
    rows = g.value(x).reshape(outer, -1, 1, row)
    table = (g.concat([rows, rows.narrow(3, 0, 1)], 3) if is_packed else rows).stored()
    table.encoding = x.encoding
    shape = outer, index.size, 1, table.shape[-1]
    return g.value(g.again(node, table, index, shape=shape, axis=np.int32(1))).narrow(3, 0, row)
