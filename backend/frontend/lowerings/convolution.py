"""Convolutions of one to three dimensions, computed channels-last."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from hexport.backend.frontend import Builder, Unsupported, Value, aten, lowers
from hexport.backend.frontend.lowerings.linear import bias_or_zeros
from hexport.backend.frontend.lowerings.padding import pad_axis
from hexport.backend.frontend.lowerings.shape import flip, take
from hexport.backend.ir import FLOAT, ops

Ints = int | Sequence[int]


def per_axis(values: Ints, count: int) -> list[int]:
    listed = [values] if isinstance(values, int) else list(values)
    return listed * count if len(listed) == 1 else listed


def _dilated(g: Builder, weight: Value, dilation: Sequence[int]) -> Value:
    """The kernel with its gaps written out as zeros."""
    for axis, gap in enumerate(dilation, start=2):
        if gap > 1:
            size = weight.shape[axis]
            positions = np.full((size - 1) * gap + 1, size)
            positions[::gap] = np.arange(size)
            weight = take(g, pad_axis(g, weight, axis, 0, 1), axis, positions)
    return weight


def _ungrouped(g: Builder, weight: Value, groups: int) -> Value:
    """The kernel as one block-diagonal group."""
    if groups == 1:
        return weight
    first, second, *taps = weight.shape
    diagonal = g.constant(np.eye(groups, dtype=FLOAT)).reshape(groups, 1, groups, 1)
    blocks = weight.reshape(groups, first // groups, 1, -1) * diagonal
    return blocks.reshape(first, second * groups, *taps)


def _convolve(
    g: Builder,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: list[int],
    pads: list[list[int]],
    dilation: list[int],
    transposed: bool,
    groups: int,
) -> Value:
    if len(stride) == 1:
        x, weight = x.unsqueeze(2), weight.unsqueeze(2)
        lifted = [1, *stride], [[0, 0], *pads], [1, *dilation]
        return _convolve(g, x, weight, bias, *lifted, transposed, groups).squeeze(2)
    op, spatial = ops.Conv2d if len(stride) == 2 else ops.Conv3d, range(2, x.rank)
    if transposed or len(stride) == 3:
        weight, groups = _ungrouped(g, weight, groups), 1
    if transposed or len(stride) == 3 or max(stride) > 1:  # HTP cannot dilate these.
        weight, dilation = _dilated(g, weight, dilation), [1] * len(stride)
    params: dict[str, Any] = {"stride": stride, "pad_amount": pads}
    if transposed and len(stride) == 3:
        # HTP's own goes wrong at some strides. It equals a convolution of the spread-out input.
        x, weight = _dilated(g, x, stride), flip(g, weight, spatial).transpose(0, 1)
        for axis, (before, after) in zip(spatial, pads, strict=True):
            reach = weight.shape[axis] - 1
            x = pad_axis(g, x, axis, reach - before, reach - after)
        params = {"stride": [1] * 3, "pad_amount": [[0, 0]] * 3}
    elif transposed:
        for axis, pad in zip(spatial, pads, strict=True):  # Output padding may pass the kernel.
            weight, pad[1] = pad_axis(g, weight, axis, 0, max(-pad[1], 0)), max(pad[1], 0)
        op, weight = ops.TransposeConv2d, weight.transpose(0, 1)
    elif groups > 1 and weight.shape[:2] == (groups, 1):
        op, params = ops.DepthWiseConv2d, params | {"dilation": dilation}
    elif len(stride) == 2:
        params |= {"dilation": dilation, "group": groups}
    channels = weight.shape[0]
    operands = x.movedim(1, -1), weight.permute(*spatial, 1, 0), bias_or_zeros(g, bias, channels)
    return g.op(op, *operands, **params).movedim(-1, 1)


@lowers(aten.convolution)
def convolution(
    g: Builder,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Ints,
    padding: Ints | str,
    dilation: Ints,
    transposed: bool,
    output_padding: Ints,
    groups: int,
) -> Value:
    if x.dtype != FLOAT:
        raise Unsupported("HTP has no exact integer convolution")
    count = weight.rank - 2
    strides, gaps = per_axis(stride, count), per_axis(dilation, count)
    if isinstance(padding, str):
        reach = [gap * (taps - 1) for gap, taps in zip(gaps, weight.shape[2:], strict=True)]
        pads = [[n // 2, n - n // 2] if padding == "same" else [0, 0] for n in reach]
    else:
        extra = per_axis(output_padding if transposed else 0, count)
        pads = [[p, p - e] for p, e in zip(per_axis(padding, count), extra, strict=True)]
    batched = x if x.rank == weight.rank else x.unsqueeze(0)
    result = _convolve(g, batched, weight, bias, strides, pads, gaps, transposed, groups)
    return result if x.rank == weight.rank else result.squeeze(0)


@lowers(
    aten.conv1d.default, aten.conv2d.default, aten.conv3d.default,
    aten.conv1d.padding, aten.conv2d.padding, aten.conv3d.padding,
)  # fmt: skip
def conv(
    g: Builder,
    x: Value,
    weight: Value,
    bias: Value | None = None,
    stride: Ints = 1,
    padding: Ints | str = 0,
    dilation: Ints = 1,
    groups: int = 1,
) -> Value:
    return convolution(g, x, weight, bias, stride, padding, dilation, False, 0, groups)


@lowers(aten.conv_transpose1d, aten.conv_transpose2d.input, aten.conv_transpose3d.input)
def conv_transpose(
    g: Builder,
    x: Value,
    weight: Value,
    bias: Value | None = None,
    stride: Ints = 1,
    padding: Ints = 0,
    output_padding: Ints = 0,
    groups: int = 1,
    dilation: Ints = 1,
) -> Value:
    return convolution(g, x, weight, bias, stride, padding, dilation, True, output_padding, groups)
