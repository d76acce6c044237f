"""Folds constant arithmetic and padding into the layers beside it."""

from dataclasses import replace

import numpy as np

from hexport.backend.frontend.value import Value
from hexport.backend.ir.encoding import Array, ChannelEncoding, Encoding
from hexport.backend.ir.graph import FLOAT, Node, Tensor
from hexport.backend.ir.interpreter import as_torch
from hexport.backend.ir.kinds import ADD, CHANNEL_AXES, MULTIPLY, NORMS
from hexport.backend.passes.engine import Rewriter

_LARGEST_FOLDED = 1e4


def output_axis(layer: Node) -> int:
    return CHANNEL_AXES[layer.op][1] if layer.op in CHANNEL_AXES else 0


def scaled(weight: Tensor, axis: int, factors: Array) -> Tensor:
    """The weights with each slice along `axis` multiplied, on the same grid where there is one."""
    assert weight.data is not None
    spread = factors.astype(FLOAT).reshape(-1, *[1] * (len(weight.shape) - 1 - axis))
    old, uniform = weight.encoding, factors.min() == factors.max() > 0
    encoding: Encoding | ChannelEncoding | None = None
    if isinstance(old, ChannelEncoding) and (old.axis == axis or uniform):
        ratios = np.where(factors == 0, 1, abs(factors)) if old.axis == axis else factors[0]
        encoding = replace(old, scales=(old.scales * ratios).astype(FLOAT))
    elif isinstance(old, Encoding) and uniform:
        encoding = replace(old, scale=old.scale * float(factors[0]))
    return Tensor.of((as_torch(weight.data) * as_torch(spread)).numpy(), encoding)


def _by_channel(x: Value, constant: Array) -> Array | None:
    """The constant as one number for each channel of the tensor that `x` views, if it is that."""
    channels = x.tensor.shape[-1]
    channel = np.zeros([1] * x.rank, int)
    for axis, runs in enumerate(x.layout.axes):
        offsets = sum(np.ix_(*(np.arange(run.size) * run.stride for run in runs)))
        if (offsets := np.ravel(offsets) % channels).any():
            channel = channel + offsets.reshape(-1, *[1] * (x.rank - 1 - axis))
    channel, constant = np.broadcast_arrays(channel % channels, constant)
    vector = np.zeros(channels, FLOAT)
    vector[channel] = constant
    return vector if (vector[channel] == constant).all() else None


def fold_into_layer(g: Rewriter, node: Node) -> Value | None:
    """conv(x, w, b) * m + a  =>  conv(x, w * m, b * m + a), and so for linear layers and norms."""
    if node.op not in (ADD, MULTIPLY) or (constant := node.inputs[1].data) is None:
        return None
    x = g.view(node.inputs[0], sole=True)
    layer = g.sole_producer(x.tensor, *CHANNEL_AXES, *NORMS)
    if not layer or x.shape != node.output.shape or not abs(constant).max() < _LARGEST_FOLDED:
        return None
    source, weight, bias = layer.inputs
    if weight.data is None or bias.data is None or (vector := _by_channel(x, constant)) is None:
        return None
    if node.op == MULTIPLY:
        weight, bias = scaled(weight, output_axis(layer), vector), Tensor.of(bias.data * vector)
    else:
        bias = Tensor.of(bias.data + vector)
    encoding = node.output.encoding or _rescaled(layer.output, node, vector)
    return replace(x, tensor=g.again(layer, source, weight, bias, encoding=encoding))


def _rescaled(tensor: Tensor, node: Node, vector: Array) -> Encoding | None:
    old = tensor.encoding
    if isinstance(old, Encoding) and node.op == MULTIPLY and vector.min() == vector.max() > 0:
        return replace(old, scale=old.scale * float(vector[0]))
    return None


def merge_constants(g: Rewriter, node: Node) -> Tensor | None:
    """(x + a) + b  =>  x + (a + b), and so for products."""
    inner = node.op in (ADD, MULTIPLY) and g.sole_producer(node.inputs[0], node.op)
    if not inner or node.output.dtype != FLOAT or inner.output.shape != node.output.shape:
        return None
    first, second = inner.inputs[1], node.inputs[1]
    if first.data is None or second.data is None:
        return None
    merged = g.map(node.op, g.value(first), g.value(second)).compact().stored()
    if merged.size > max(first.size, second.size):
        return None
    return g.again(node, inner.inputs[0], merged)


def _scalar(node: Node | None) -> float | None:
    factor = node.inputs[1].data if node and node.op == MULTIPLY else None
    return float(factor.item()) if factor is not None and factor.size == 1 else None


def fold_scale_forward(g: Rewriter, node: Node) -> Tensor | None:
    """linear(x * s, w)  =>  linear(x, w * s), and the same for norms and softmax."""
    if node.op not in (*CHANNEL_AXES, *NORMS, "Softmax"):
        return None
    x = g.view(node.inputs[0])
    product = g.producer(x.tensor, MULTIPLY)
    factor = _scalar(product)
    if not product or not factor or not 1 / _LARGEST_FOLDED < factor < _LARGEST_FOLDED:
        return None
    if product.output.encoding and not product.inputs[0].encoding:
        return None
    source, rest = replace(x, tensor=product.inputs[0]).stored(), node.inputs[1:]
    if node.op == "Softmax":
        return g.again(node, source, beta=node.params.get("beta", 1.0) * factor)
    if node.op in NORMS:
        return g.again(node, source, *rest, epsilon=node.params["epsilon"] / factor**2)
    if rest[0].data is None:
        return None
    factors = np.full(node.output.shape[-1], factor)
    return g.again(node, source, scaled(rest[0], output_axis(node), factors), rest[1])


def scale_before_product(g: Rewriter, node: Node) -> Value | None:
    """(q @ k) * s  =>  (q * s) @ k, where the scale can fold into q's layer or q is smaller."""
    factor = _scalar(node)
    x = g.view(node.inputs[0], sole=True) if factor and 0 < factor < 1 else None
    product = x and g.sole_producer(x.tensor, "MatMul")
    if not x or not product or not factor or x.shape != node.output.shape:
        return None
    first = g.view(product.inputs[0], sole=True)
    folds = g.sole_producer(first.tensor, *CHANNEL_AXES)
    if not folds and (first.tensor.encoding or first.size >= x.size):
        return None
    moved = (first * factor).stored()
    return replace(
        x, tensor=g.again(product, moved, product.inputs[1], encoding=node.output.encoding)
    )


def split_layer(g: Rewriter, node: Node) -> Tensor | None:
    """linear(x, w)[..., a:b]  =>  linear(x, w[a:b]): a fused q, k and v each get a range."""
    layer = node.op == "StridedSlice" and g.producer(node.inputs[0], "FullyConnected")
    if not layer or node.output.shape[:-1] != layer.output.shape[:-1]:
        return None
    readers = g.readers[layer.output]
    if not readers or any(other.op != node.op for other in readers):
        return None
    if sum(other.output.size for other in readers) > layer.output.size:
        return None
    kept, (source, weight, bias) = slice(*node.params["ranges"][-1]), layer.inputs
    assert weight.data is not None and bias.data is not None
    encoding = weight.encoding
    if isinstance(encoding, ChannelEncoding):
        if encoding.axis:
            return None
        multipliers = None if encoding.multipliers is None else encoding.multipliers[kept]
        encoding = replace(encoding, scales=encoding.scales[kept], multipliers=multipliers)
    parts = Tensor.of(weight.data[kept], encoding), Tensor.of(bias.data[kept])
    return g.again(layer, source, *parts, shape=node.output.shape)


def fold_padding(g: Rewriter, node: Node) -> Tensor | None:
    """conv(pad(x))  =>  conv(x) with more padding of its own."""
    if node.op not in ("Conv2d", "DepthWiseConv2d"):
        return None
    source, amounts = node.inputs[0], np.array(node.params["pad_amount"])
    reach = (np.array(node.inputs[1].shape[:2]) - 1) * node.params["dilation"]
    while pad := g.producer(source, "Pad"):
        extra = np.array(pad.params["pad_amount"])
        if extra[[0, 3]].any() or (amounts + extra[1:3] > reach[:, None]).any():
            break
        source, amounts = pad.inputs[0], amounts + extra[1:3]
    if source is node.inputs[0] or (node.inputs[0].encoding and not source.encoding):
        return None
    return g.again(node, source, *node.inputs[1:], pad_amount=amounts.tolist())
