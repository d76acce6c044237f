"""Reshapes images that are little more than a line, such as a detector's boxes, or gates."""

import math

import numpy as np

from hexport.backend.analysis import costs
from hexport.backend.frontend.value import Value
from hexport.backend.ir import INT, Node, Shape, Tensor, ops
from hexport.backend.passes.domains import ends_in_slow_rows, folded_row, in_fp16
from hexport.backend.passes.engine import Match, Rewriter, anything, constant, rewrite

_LONG, _WANTED_WIDTH, _COLUMNS = 1024, 320, 4


def _is_a_line(shape: Shape) -> bool:
    return len(shape) == 4 and min(shape[1:3]) < costs.BLOCK_HEIGHT and max(shape[1:3]) >= _LONG


def _is_by_pixel(node: Node) -> bool:
    if node.op is ops.Softmax:
        return bool(node.params["axis"] == 3)
    is_dense = node.inputs[1].shape[:3] == (1, 1, node.inputs[0].shape[3])
    return is_dense and node.params["stride"] == [1, 1] and not np.any(node.params["pad_amount"])


def _shrinks_a_transpose(g: Rewriter, layer: Node, transpose: Node) -> bool:
    shrinks = layer.output.shape[3] < transpose.output.shape[3]
    is_worth = shrinks and _is_a_line(layer.output.shape)
    return is_worth and _is_by_pixel(layer) and transpose.params["perm"][3] == 3


_AFTER_A_TRANSPOSE = Match(ops.Conv2d, Match(ops.Transpose, sole=True), constant, constant)


@rewrite(_AFTER_A_TRANSPOSE, when=_shrinks_a_transpose, optional=True)
def layer_before_transpose(g: Rewriter, layer: Node, transpose: Node) -> Value:
    """conv(Transpose(x))  =>  Transpose(conv(x)), for a layer that leaves less to move."""
    smaller = g.again(layer, transpose.inputs[0], *layer.inputs[1:])
    return g.value(smaller).permute(*transpose.params["perm"])


def _is_on_a_thin_line(g: Rewriter, node: Node) -> bool:
    shape = node.inputs[0].shape
    return _is_a_line(shape) and shape[3] < costs.BLOCK_DEPTH and _is_by_pixel(node)


@rewrite(Match((ops.Softmax, ops.Conv2d), anything), when=_is_on_a_thin_line, optional=True)
def regrid(g: Rewriter, node: Node) -> Value | None:
    """softmax(x[8400, 4, 16])  =>  softmax(x[105, 320, 16]), and a 1x1 convolution alike."""
    x, *others = node.inputs
    pixels = math.prod(x.shape[1:3])
    widths = [n for n in range(32, pixels // costs.BLOCK_HEIGHT + 1, 8) if pixels % n == 0]
    if not widths:
        return None
    image = g.view(x).reshape(x.shape[0], -1, costs.nearest(widths, _WANTED_WIDTH), x.shape[3])
    return g.value(g.again(node, image.stored(), *others))


def _has_one_channel(g: Rewriter, node: Node) -> bool:
    ends = [*node.inputs, node.output]
    is_flat = all(t.shape[-1] == 1 and not t.name for t in ends)
    return is_flat and _is_a_line(node.output.shape) and node.output.shape[1] > 1


def _as_rows(g: Rewriter, tensor: Tensor) -> Tensor:
    return g.view(tensor).reshape(*[1] * (5 - len(tensor.shape)), *tensor.shape[:-1]).stored()


_ONE_BY_ONE = Match(lambda op: op.elementwise or op in (ops.StridedSlice, ops.Transpose))


@rewrite(_ONE_BY_ONE, when=_has_one_channel, optional=True)
def drop_single_channel(g: Rewriter, node: Node) -> Value:
    """f(x[1, 2, 8400, 1])  =>  f(x[1, 1, 2, 8400]). One channel takes the room of 32."""
    moved = {}
    if node.op is ops.StridedSlice:
        moved = {"ranges": np.roll(node.params["ranges"], 1, 0).astype(INT)}
    elif node.op is ops.Transpose:
        moved = {"perm": [0, *(axis + 1 for axis in node.params["perm"] if axis != 3)]}
    return g.value(g.again(node, *(_as_rows(g, tensor) for tensor in node.inputs), **moved))


def _moves_slow_rows(g: Rewriter, node: Node) -> bool:
    """It makes one matrix of them, from its transpose or from several."""
    shape = node.output.shape
    if len(shape) < 2 or math.prod(shape[:-2]) > 1 or not ends_in_slow_rows(g, node):
        return False
    if node.op is ops.Concat:
        return bool(node.params["axis"] == len(shape) - 2)
    return shape[-2] > 1 and node.params["perm"][-2] == len(shape) - 1


@rewrite(Match((ops.Transpose, ops.Concat)), when=_moves_slow_rows, optional=True)
def move_rows_as_planes(g: Rewriter, node: Node) -> Value:
    """Transpose(x[8400, 80])  =>  Transpose(x[140, 60, 80]), and a join of such rows alike."""
    plane = folded_row(node.output.shape[-1])
    if node.op is ops.Concat:
        rows = math.gcd(*(part.shape[-2] for part in node.inputs))  # A batch joins for free.
        parts = (g.value(part).reshape(-1, rows, *plane).stored() for part in node.inputs)
        return g.value(g.again(node, *parts, axis=0))
    image = g.value(node.inputs[0]).reshape(1, *plane, -1).stored()
    return g.value(g.again(node, image, perm=[0, 3, 1, 2]))


def _is_among_gates(g: Rewriter, node: Node) -> bool:
    """It is a gate on one row in fp16, or it reads what such a one gave."""
    result, size = node.output, node.output.size
    is_row = size == result.shape[-1] and size % (_COLUMNS * costs.BLOCK_DEPTH) == 0
    is_simple = all(tensor.size in (1, size) for tensor in node.inputs) and not result.name
    if not (is_row and is_simple and in_fp16(g, node)):
        return False
    if node.op.fixed_steps:
        gates = (n for n in g.readers[result] if n.op.elementwise and n.output.size == size)
        return any(node.inputs[0] not in gate.inputs for gate in gates)
    return any(g.view(tensor).tensor.shape[:-1] == (1, 1, _COLUMNS) for tensor in node.computed)


@rewrite(Match(lambda op: op.elementwise and not op.converts), when=_is_among_gates, optional=True)
def fold_gates(g: Rewriter, node: Node) -> Value:
    """sigmoid(x[1, 256]) * c  =>  the same on [4, 64], which fills a block's four columns."""
    rows = (g.view(t).reshape(1, 1, min(t.size, _COLUMNS), -1) for t in node.inputs)
    return g.value(g.again(node, *(row.stored() for row in rows)))
