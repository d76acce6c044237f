"""Fills the channels of a network's first convolution.

HTP works on 32 channels at a time, so one on 3 channels leaves most of the multipliers idle.
"""

import math

import numpy as np

from hexport.backend.analysis import costs
from hexport.backend.ir import Node, Tensor, ops, resized, weights
from hexport.backend.passes.engine import Match, Rewriter, anything, constant, rewrite
from hexport.backend.passes.planes import is_from_planes

_WORTH_A_COPY, _LARGE_PATCH = 2**18, 8


def _in_blocks(g: Rewriter, x: Tensor, stride: list[int]) -> Tensor:
    """What is done alike to every pixel, such as taking off a mean, is cheaper afterwards."""
    for step in Match(ops.Add, anything, constant, sole=True).behind(g, x) or ():
        source, offset = step.inputs
        if source.shape == x.shape and offset.size == offset.shape[-1]:
            repeated = weights.constant(np.resize(offset.data, x.shape[-1] * math.prod(stride)))
            repeated.encoding = offset.encoding
            return g.again(step, _in_blocks(g, source, stride), repeated)
    return g.emit(ops.SpaceToDepth, x, block_size=stride)


def _planes_behind(g: Rewriter, node: Node, x: Tensor) -> Tensor | None:
    """The image with its channels first, if patches are cheaper to cut from that."""
    transpose = g.sole_producer(x, ops.Transpose)
    is_worth = costs.bits_of(node) and min(node.params["stride"]) >= _LARGE_PATCH
    return transpose.inputs[0] if transpose and is_worth and is_from_planes(transpose) else None


def _patches(g: Rewriter, planes: Tensor, stride: list[int]) -> Tensor:
    """Each as its planes' shares, one after the other. No pixel is moved alone."""
    (_, count, height, _), rows = planes.shape, planes.shape[2] // stride[0]
    runs = g.view(planes).reshape(1, count * height, -1, stride[1])
    shares = g.op(ops.SpaceToDepth, runs, block_size=[stride[0], 1])
    parts = [shares.narrow(1, plane * rows, rows) for plane in range(count)]
    return g.joined(parts, 3, shares.tensor).stored()


def _filled_out(g: Rewriter, x: Tensor, stride: list[int]) -> Tensor:
    """With zeros up to a whole number of strides, joined before any transpose."""
    image = g.view(x)
    for axis, step in enumerate(stride, start=1):
        zeros = g.constant(0.0).expand(*resized(image.shape, axis, -image.shape[axis] % step))
        encoding, image = image.tensor.encoding, g.concat([image, zeros], axis)
        image.tensor.encoding = encoding
    return image.stored()


def _is_strided_stem(g: Rewriter, node: Node) -> bool:
    (x, weight, _), stride = node.inputs, node.params["stride"]
    is_dense = node.params.get("group", 1) == 1 == max(node.params.get("dilation", [1]))
    divides = all(n % step == 0 for n, step in zip(x.shape[1:], stride, strict=False))
    pays = min(stride) > 1 and (divides or (x.size >= _WORTH_A_COPY and costs.bits_of(node) > 0))
    return is_dense and pays and x.shape[-1] <= ops.FEW_CHANNELS and not costs.is_in_blocks(weight)


@rewrite(Match(ops.Conv2d, anything, constant), when=_is_strided_stem, optional=True)
def fold_stride_into_depth(g: Rewriter, node: Node) -> Tensor:
    """A 7x7 kernel of stride 2 on 3 channels  =>  a 4x4 kernel of stride 1 on 12."""
    (x, weight, bias), stride = node.inputs, node.params["stride"]
    x, kernel, pads = _filled_out(g, x, stride), weight.data, []
    for axis, (step, (before, _)) in enumerate(zip(stride, node.params["pad_amount"], strict=True)):
        lead = -before % step  # Zeros in front of the kernel, so that it starts on a block.
        amounts = [(0, 0)] * 4
        amounts[axis] = lead, -(lead + kernel.shape[axis]) % step
        kernel, first = np.pad(kernel, amounts), (before + lead) // step
        reach = node.output.shape[axis + 1] - 1 + kernel.shape[axis] // step
        pads.append([first, max(reach - first - x.shape[axis + 1] // step, 0)])
    height, width = kernel.shape[0] // stride[0], kernel.shape[1] // stride[1]
    kernel = kernel.reshape(height, stride[0], width, stride[1], *weight.shape[2:]).swapaxes(1, 2)
    if planes := _planes_behind(g, node, x):
        x, kernel = _patches(g, planes, stride), np.moveaxis(kernel, 4, 2)
    else:
        x = _in_blocks(g, x, stride)
    deep = weights.constant(kernel.reshape(height, width, -1, weight.shape[3]))
    deep.encoding = weight.encoding
    return g.again(node, x, deep, bias, stride=[1, 1], pad_amount=pads)
