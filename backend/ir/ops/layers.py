"""Convolutions, pools, matrix products, norms and attention. Channels come last."""

import math
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from hexport.backend.ir.bounds import ANY, Bounds, or_zero
from hexport.backend.ir.definition import DATA, define
from hexport.backend.ir.encoding import Array
from hexport.backend.ir.graph import Node, Shape
from hexport.backend.ir.ops.movement import move, padded

FEW_CHANNELS = 8
"""HTP has other kernels for an image that is no deeper than this."""
_WINDOW = "stride", "pad_amount"


def reach(taps: Any, dilation: Any = ()) -> list[int]:
    """How far a window reaches along each axis."""
    return [(count - 1) * gap + 1 for count, gap in zip(taps, dilation or [1] * 3, strict=False)]


def _slid(x: Shape, weight: Shape = (), *_: Shape, **params: Any) -> Shape:
    spans = reach(weight[:-2] or params["filter_size"], params.get("dilation"))
    axes = zip(x[1:-1], spans, params["stride"], params["pad_amount"], strict=True)
    sizes = ((n + sum(pads) - span) // step + 1 for n, span, step, pads in axes)
    return x[0], *sizes, (weight or x)[-1]


def _spread(x: Shape, weight: Shape, bias: Shape, stride: Any, pad_amount: Any) -> Shape:
    axes = zip(x[1:-1], weight, stride, pad_amount, strict=False)
    return x[0], *((n - 1) * step + taps - sum(pads) for n, taps, step, pads in axes), weight[-1]


def _unambiguous(x: torch.Tensor) -> torch.Tensor:
    """With one channel, strides fit two layouts, and PyTorch's convolution has read wild memory."""
    return x.flatten().view(x.shape) if x.shape[1] == 1 else x


def _convolve(x: Any, weight: Any, bias: Any, stride: Any, pad_amount: Any, **params: Any) -> Any:
    x, weight = map(_unambiguous, (x.movedim(-1, 1), weight.movedim((-1, -2), (0, 1))))
    padding = [before for before, _ in pad_amount]
    if any(before != after for before, after in pad_amount):
        x, padding = padded(x, pad_amount), [0] * len(stride)
    dilation, groups = params.get("dilation", 1), x.shape[1] // weight.shape[1]
    convolve = F.conv2d if len(stride) == 2 else F.conv3d
    return convolve(x, weight, bias, stride, padding, dilation, groups).movedim(1, -1)


def _convolve_transposed(x: Any, weight: Any, bias: Any, stride: Any, pad_amount: Any) -> Any:
    full = F.conv_transpose2d(x.movedim(-1, 1), weight.movedim((-2, -1), (0, 1)), None, stride)
    return padded(full, np.negative(pad_amount)).movedim(1, -1) + bias


def _max_pool(x: Any, filter_size: Any, stride: Any, pad_amount: Any) -> Any:
    image = padded(x.movedim(-1, 1), pad_amount, -math.inf)
    return F.max_pool2d(image, filter_size, stride).movedim(1, -1)


def _average_pool(x: Any, filter_size: Any, stride: Any, pad_amount: Any, **params: Any) -> Any:
    def pool(image: torch.Tensor) -> torch.Tensor:
        whole = padded(image.movedim(-1, 1), pad_amount)
        return F.avg_pool2d(whole, filter_size, stride).movedim(1, -1)

    shares = 1 if params["count_pad_for_edges"] else pool(torch.ones_like(x[:1, ..., :1]))
    return pool(x) / shares


def _matmul(a: Any, b: Any, transpose_in0: bool, transpose_in1: bool) -> Any:
    return (a.mT if transpose_in0 else a) @ (b.mT if transpose_in1 else b)


def _multiplied(a: Shape, b: Shape, transpose_in0: bool, transpose_in1: bool) -> Shape:
    rows, columns = a[-1 if transpose_in0 else -2], b[-2 if transpose_in1 else -1]
    return *np.broadcast_shapes(a[:-2], b[:-2]), rows, columns


def _depth(product: Node) -> int:
    return product.inputs[0].shape[-2 if product.params["transpose_in0"] else -1]


def _affine(gains: Array, bias: Array, x: Bounds) -> Bounds:
    """`gains` has a row for each channel of the result."""
    rising, falling = gains.clip(min=0).sum(1), gains.clip(max=0).sum(1)
    low, high = rising * x.low + falling * x.high, rising * x.high + falling * x.low
    return Bounds(float((low + bias).min()), float((high + bias).max()))


def _weighted_bounds(node: Node, x: Bounds, *_: Bounds) -> Bounds:
    weight, bias = node.inputs[1:]
    if not (weight.is_constant and bias.is_constant and math.isfinite(x.size)):
        return ANY
    rows = np.moveaxis(weight.data, node.weight_axes[1], 0)
    return _affine(rows.reshape(len(rows), -1), bias.data, or_zero(node, x))  # Padding is zero.


def _norm_bounds(node: Node, *_: Bounds) -> Bounds:
    x, gain, bias = node.inputs
    if not (gain.is_constant and bias.is_constant):
        return ANY
    count = x.size // x.shape[0] // node.params["group"] if "group" in node.params else x.shape[-1]
    return _affine(gain.data.reshape(-1, 1), bias.data, Bounds(-(count**0.5), count**0.5))


_layer = partial(define, operands=(DATA, DATA, DATA), is_layer=True, absorbs_scale=True)
_weighted = partial(
    _layer, bounds=_weighted_bounds,
    multiplications=lambda node: node.output.size * node.inputs[1].size // node.output.shape[-1],
)  # fmt: skip
FullyConnected = _weighted(
    "FullyConnected", F.linear, shape=lambda x, weight, bias: (*x[:-1], weight[0]),
    weight_axes=(1, 0), by_token=True,
)  # fmt: skip
_convolution = partial(
    _weighted, kernel=_convolve, shape=_slid, parameters=_WINDOW, slides=True,
    optional_parameters=("dilation", "group"),
)  # fmt: skip
Conv2d = _convolution("Conv2d", weight_axes=(2, 3))
Conv3d = _convolution("Conv3d", weight_axes=(3, 4))
DepthWiseConv2d = _convolution("DepthWiseConv2d", weight_axes=(3, 3))
TransposeConv2d = _weighted(
    "TransposeConv2d", _convolve_transposed, shape=_spread, parameters=_WINDOW, weight_axes=(2, 3)
)

_POOL: dict[str, Any] = {"shape": _slid, "slides": True, "keeps_channels": True}
PoolMax2d = move(
    "PoolMax2d", _max_pool, parameters=(*_WINDOW, "filter_size"), swallows_mask=True, **_POOL
)
PoolAvg2d = define(
    "PoolAvg2d", _average_pool, or_zero, proportional=True, **_POOL,
    parameters=(*_WINDOW, "filter_size", "count_pad_for_edges"),
)  # fmt: skip

MatMul = define(
    "MatMul", _matmul, lambda node, a, b: a.times(b).added(_depth(node), _depth(node)), _multiplied,
    operands=(DATA, DATA), parameters=("transpose_in0", "transpose_in1"), degrees=(1, 1),
    multiplications=lambda node: node.output.size * _depth(node), is_layer=True, by_token=True,
)  # fmt: skip

_norm = partial(_layer, bounds=_norm_bounds, shape=lambda x, *_, **__: x, normalizes=True)
_row_norm = partial(_norm, parameters=("axes", "epsilon"), by_token=True)
LayerNorm = _row_norm(
    "LayerNorm",
    lambda x, gain, bias, axes, epsilon: F.layer_norm(x, gain.shape, gain, bias, epsilon),
)
RmsNorm = _row_norm(
    "RmsNorm", lambda x, gain, bias, axes, epsilon: F.rms_norm(x, gain.shape, gain, epsilon) + bias
)
GroupNorm = _norm(
    "GroupNorm", parameters=("group", "epsilon"), kernel=lambda x, gain, bias, group, epsilon:
    F.group_norm(x.movedim(-1, 1), group, gain, bias, epsilon).movedim(1, -1),
)  # fmt: skip

Attention = define(
    "Attention", operands=None, parameters=("heads", "key_heads"),
    multiplications=lambda node: sum(step.multiplications for step in node.steps),
)  # fmt: skip
"""Of queries, keys, values and any masks. The node's `steps` say what is done to the scores."""

Opaque = define("Opaque", operands=None, parameters=("pointwise",))
"""What has no lowering, in a graph that is only for analysis."""
