"""Cheap forms of pixel shuffles, and of the transposes between planes and pixels."""

import math

import numpy as np

from hexport.backend.analysis import costs
from hexport.backend.frontend.layout import Layout, joined
from hexport.backend.frontend.value import Value
from hexport.backend.ir import FLOAT, Array, Node, Tensor, ops
from hexport.backend.passes.engine import Match, Rewriter, rewrite

_LARGE = 2**15
_MOST_PLANES = 4
_CHANNELS_FIRST, _CHANNELS_LAST = (0, 3, 1, 4, 2, 5), (0, 1, 4, 2, 5, 3)
_CHANNEL_MAJOR = 1


def _shuffle(g: Rewriter, transpose: Node, order: tuple[int, ...]) -> tuple[Tensor, int] | None:
    """The image and the factor, if the result is that image's pixel shuffle, in this order."""
    view = g.view(transpose.inputs[0]).permute(*transpose.params["perm"])
    image = view.tensor
    if len(image.shape) != 4 or image.dtype != FLOAT or image.is_constant or image.size < _LARGE:
        return None
    *pixels, depth = image.shape
    for factor in (n for n in range(1, math.isqrt(depth) + 1) if depth % n**2 == 0):
        shuffled = Layout.dense([*pixels, depth // factor**2, factor, factor]).permute(order)
        if joined(shuffled.runs) == joined(view.layout.runs):
            return image, factor
    return None


def _run_of_pixels(factor: int) -> int:
    """How many give a whole block of channels to each row of each plane."""
    return costs.BLOCK_DEPTH // math.gcd(costs.BLOCK_DEPTH, factor)


def _has_few_planes(g: Rewriter, transpose: Node) -> bool:
    if not (found := _shuffle(g, transpose, _CHANNELS_FIRST)):
        return False
    (batch, height, width, depth), factor = found[0].shape, found[1]
    is_few = 1 < depth <= _MOST_PLANES * factor**2 and depth * _run_of_pixels(factor) <= 512
    return is_few and batch == 1 and height > 1 and width % _run_of_pixels(factor) == 0


def _sorted(g: Rewriter, x: Value, order: Array, like: Tensor) -> Value:
    """With its channels in that order, by a layer of zeros and ones."""
    matrix, bias = np.eye(len(order))[None, None, :, order], np.zeros(len(order))
    window = {"stride": [1, 1], "pad_amount": [[0, 0]] * 2, "dilation": [1, 1], "group": 1}
    constants = (g.constant(array.astype(FLOAT)) for array in (matrix, bias))
    return g.op(ops.Conv2d, x, *constants, **window, encoding=like.encoding)


def is_from_planes(transpose: Node) -> bool:
    """Whether it takes one image from channels first to channels last."""
    return list(transpose.params["perm"]) == [0, 2, 3, 1] and transpose.output.shape[0] == 1


def _takes_few_planes(g: Rewriter, blocks: Node, transpose: Node) -> bool:
    (_, planes, _, width), (high, wide) = transpose.inputs[0].shape, blocks.params["block_size"]
    fits = width % costs.BLOCK_DEPTH == costs.BLOCK_DEPTH % wide == 0 and planes * high <= 12
    is_large = transpose.output.size >= _LARGE and costs.bits_of(blocks) > 0
    return fits and is_large and is_from_planes(transpose)


_INTO_BLOCKS = Match(ops.SpaceToDepth, Match(ops.Transpose, sole=True))


@rewrite(_INTO_BLOCKS, when=_takes_few_planes, optional=True)
def pixels_by_layer(g: Rewriter, blocks: Node, transpose: Node) -> Value:
    """Runs of 32 pixels are joined from each plane and row, and a layer sorts them by pixel."""
    source, run = transpose.inputs[0], costs.BLOCK_DEPTH
    (_, planes, height, width), (high, wide) = source.shape, blocks.params["block_size"]
    rows, columns = height // high, width // run
    x = g.view(source).reshape(1, planes * rows, high * columns, run).stored()
    parts = (
        g.value(x).narrow(1, plane * rows, rows).narrow(2, row * columns, columns)
        for plane in range(planes)
        for row in range(high)
    )
    runs = g.op(ops.Concat, *parts, axis=3, encoding=blocks.output.encoding)
    order = np.arange(runs.shape[3]).reshape(planes, high, -1, wide).transpose(2, 1, 3, 0)
    return _sorted(g, runs, order.ravel(), blocks.output)


@rewrite(Match(ops.Transpose), when=_has_few_planes, optional=True)
def planes_by_layer(g: Rewriter, transpose: Node) -> Value:
    """A layer of zeros and ones sorts runs of pixels by plane, and then whole blocks are joined."""
    image, factor = _shuffle(g, transpose, _CHANNELS_FIRST) or (transpose.output, 0)
    (_, height, _, depth), run = image.shape, _run_of_pixels(factor)
    order = np.arange(run * depth).reshape(run, -1, factor).swapaxes(0, 1).ravel()
    lines = _sorted(g, g.value(image).reshape(1, height, -1, len(order)), order, image)
    rows = [lines.narrow(3, n, run * factor) for n in range(0, len(order), run * factor)]
    planes = [rows[start : start + factor] for start in range(0, len(rows), factor)]
    return g.joined([g.joined(plane, 2, image) for plane in planes], 1, image)


@rewrite(Match(ops.Transpose), optional=True)
def shuffle_pixels(g: Rewriter, transpose: Node) -> Value | None:
    """A transpose of five axes, which can take seconds  =>  DepthToSpace"""
    for order in _CHANNELS_LAST, _CHANNELS_FIRST:
        image, factor = _shuffle(g, transpose, order) or (transpose.output, 0)
        if factor > 1:
            blocks = {"block_size": [factor] * 2, "mode": _CHANNEL_MAJOR}
            larger = g.op(ops.DepthToSpace, g.value(image), **blocks)
            return larger if order == _CHANNELS_LAST else larger.movedim(3, 1)
    return None


@rewrite(Match(ops.Transpose), when=lambda g, node: len(node.output.shape) > 4, optional=True)
def transpose_twice(g: Rewriter, transpose: Node) -> Value:
    """Any other transpose of five axes  =>  two of four. In fp16 that is up to 50 times faster."""
    (x,), order = transpose.inputs, transpose.params["perm"]
    return g.value(g.transposed(x, Layout.dense(x.shape).permute(order).runs, most_axes=4))
