"""Fills the channels of a network's first convolution.

HTP works on 32 channels at a time, so one on 3 channels leaves most of the multipliers idle.
"""

import numpy as np

from hexport.backend.ir.encoding import ChannelEncoding
from hexport.backend.ir.graph import FLOAT, Node, Tensor
from hexport.backend.ir.kinds import ADD, FEW_CHANNELS
from hexport.backend.passes.engine import Rewriter


def _in_blocks(g: Rewriter, x: Tensor, shape: tuple[int, ...], stride: list[int]) -> Tensor:
    """What is done alike to every pixel, such as taking off a mean, is cheaper afterwards."""
    step = g.sole_producer(x, ADD)
    if step and step.inputs[0].shape == x.shape and step.inputs[0].dtype == FLOAT:
        source, *constants = step.inputs
        if all(c.data is not None and c.size == c.shape[-1] for c in constants):
            repeated = [Tensor.of(np.resize(c.data, shape[-1]), c.encoding) for c in constants]  # type: ignore[arg-type]
            return g.again(step, _in_blocks(g, source, shape, stride), *repeated, shape=shape)
    return g.emit("SpaceToDepth", [x], shape, block_size=stride)


def fold_stride_into_depth(g: Rewriter, node: Node) -> Tensor | None:
    """A 7x7 kernel of stride 2 on 3 channels  =>  a 4x4 kernel of stride 1 on 12."""
    if node.op != "Conv2d" or node.params["group"] > 1 or set(node.params["dilation"]) != {1}:
        return None
    x, weight, bias = node.inputs
    stride, (batch, *size, channels) = node.params["stride"], x.shape
    if channels > FEW_CHANNELS or weight.data is None or min(stride) == 1:
        return None
    if any(length % step for length, step in zip(size, stride, strict=True)):
        return None
    if isinstance(weight.encoding, ChannelEncoding) and weight.encoding.multipliers is not None:
        return None
    kernel, pads = weight.data, []
    for axis, (step, (before, _)) in enumerate(zip(stride, node.params["pad_amount"], strict=True)):
        lead = -before % step  # Zeros in front of the kernel, so that it starts on a block.
        amounts = [(0, 0)] * 4
        amounts[axis] = lead, -(lead + kernel.shape[axis]) % step
        kernel, first = np.pad(kernel, amounts), (before + lead) // step
        reach = node.output.shape[axis + 1] - 1 + kernel.shape[axis] // step
        pads.append([first, max(reach - first - size[axis] // step, 0)])
    height, width = kernel.shape[0] // stride[0], kernel.shape[1] // stride[1]
    kernel = kernel.reshape(height, stride[0], width, stride[1], -1).swapaxes(1, 2)
    kernel = kernel.reshape(height, width, -1, weight.shape[3])
    shape = (batch, size[0] // stride[0], size[1] // stride[1], kernel.shape[2])
    blocks = _in_blocks(g, x, shape, stride)
    return g.again(
        node, blocks, Tensor.of(kernel, weight.encoding), bias, stride=[1, 1], pad_amount=pads
    )
