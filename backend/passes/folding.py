"""Folds constant arithmetic and padding into the layers beside it."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from hexport.backend.frontend.value import Value
from hexport.backend.ir import FLOAT, Array, Encoding, Node, Operator, Tensor, ops, weights
from hexport.backend.passes.engine import Match, Rewriter, anything, constant, rewrite, scalar

_LARGEST_FOLDED = 1e4
_LINEAR = ops.Add, ops.Multiply


def _has_weights(op: Operator) -> bool:
    return bool(op.weight_axes or op.normalizes)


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


def _is_mild(g: Rewriter, node: Node, layer: Node) -> bool:
    x, number = node.inputs
    return x.shape == node.output.shape and abs(number.data).max() < _LARGEST_FOLDED


_LAYER = Match(_has_weights, anything, constant, constant, sole=True, past_views=True)


@rewrite(Match(_LINEAR, _LAYER, constant), when=_is_mild, optional=True)
def fold_into_layer(g: Rewriter, node: Node, layer: Node) -> Value | None:
    """conv(x, w, b) * m + a  =>  conv(x, w * m, b * m + a), and so for linear layers and norms."""
    x, (source, weight, bias) = g.view(node.inputs[0], sole=True), layer.inputs
    if (vector := _by_channel(x, node.inputs[1].data)) is None:
        return None
    encoding, old = node.output.encoding, layer.output.encoding
    if node.op is ops.Multiply:
        weight = weights.scaled(weight, layer.weight_axes[1], vector)
        if not encoding and isinstance(old, Encoding) and vector.min() == vector.max() > 0:
            encoding = replace(old, scale=old.scale * float(vector[0]))
    bias = weights.constant(bias.data * vector if node.op is ops.Multiply else bias.data + vector)
    return replace(x, tensor=g.again(layer, source, weight, bias, encoding=encoding))


def _is_repeated(g: Rewriter, outer: Node, inner: Node) -> bool:
    first, second = inner.inputs[1], outer.inputs[1]
    grows = math.prod(np.broadcast_shapes(first.shape, second.shape)) > max(first.size, second.size)
    is_alike = outer.op is inner.op and outer.output.shape == inner.output.shape
    return is_alike and outer.output.dtype == FLOAT and not grows


@rewrite(
    Match(_LINEAR, Match(_LINEAR, anything, constant, sole=True), constant),
    _is_repeated,
    optional=True,
)
def merge_constants(g: Rewriter, outer: Node, inner: Node) -> Tensor:
    """(x + a) + b  =>  x + (a + b), and so for products."""
    merged = g.value(inner.inputs[1]).broadcast(outer.op, g.value(outer.inputs[1]))
    return g.again(outer, inner.inputs[0], merged.compact().stored())


def _takes_the_scale(g: Rewriter, node: Node, product: Node) -> bool:
    x, factor = product.inputs
    loses_encoding = product.output.encoding and not x.encoding
    can_scale = not node.op.weight_axes or node.inputs[1].is_constant
    is_mild = 1 / _LARGEST_FOLDED < factor.data.item() < _LARGEST_FOLDED
    return can_scale and is_mild and not loses_encoding


_SCALING = Match(ops.Multiply, anything, scalar, past_views=True)


@rewrite(
    Match(lambda op: op.absorbs_scale and not op.ranks, _SCALING), _takes_the_scale, optional=True
)
def fold_scale_forward(g: Rewriter, node: Node, product: Node) -> Tensor:
    """linear(x * s, w)  =>  linear(x, w * s), and the same for norms and softmax."""
    x = replace(g.view(node.inputs[0]), tensor=product.inputs[0])
    factor = product.inputs[1].data.item()
    operands, params = absorbing(node, factor)
    return g.again(node, x.stored(), *operands, **params)


def absorbing(node: Node, factor: float) -> tuple[list[Tensor], dict[str, Any]]:
    """The other operands and the parameters with which it acts as on `factor` times its first."""
    others = node.inputs[1:]
    if node.op is ops.Softmax:
        return others, {"beta": node.params.get("beta", 1.0) * factor}
    if node.op.normalizes:
        return others, {"epsilon": node.params["epsilon"] / factor**2}
    return [*(weights.scaled(t, 0, np.array([factor])) for t in others[:1]), *others[1:]], {}


def _is_cheaper_before(g: Rewriter, node: Node, product: Node) -> bool:
    (scores, factor), first = node.inputs, g.view(product.inputs[0], sole=True)
    layer = g.sole_producer(first.tensor)
    is_smaller = not first.tensor.encoding and first.size < scores.size
    pays = is_smaller or (layer and layer.op.weight_axes)
    return bool(pays) and 0 < factor.data.item() < 1 and scores.shape == node.output.shape


_PRODUCT = Match(ops.MatMul, sole=True, past_views=True)


@rewrite(Match(ops.Multiply, _PRODUCT, scalar), when=_is_cheaper_before, optional=True)
def scale_before_product(g: Rewriter, node: Node, product: Node) -> Value:
    """(q @ k) * s  =>  (q * s) @ k, where the scale can fold into q's layer or q is smaller."""
    moved = (g.view(product.inputs[0], sole=True) * node.inputs[1].data.item()).stored()
    scores = g.again(product, moved, product.inputs[1], encoding=node.output.encoding)
    return replace(g.view(node.inputs[0], sole=True), tensor=scores)


def _is_cut_up(g: Rewriter, node: Node, whole: Tensor) -> bool:
    readers = g.readers[whole]
    by_channel = all(n.op is node.op and n.output.shape[:-1] == whole.shape[:-1] for n in readers)
    return by_channel and 0 < sum(reader.output.size for reader in readers) <= whole.size


def _is_only_sliced(g: Rewriter, node: Node, layer: Node) -> bool:
    return _is_cut_up(g, node, layer.output) and not getattr(layer.inputs[1].encoding, "axis", 0)


def _holds_gates(g: Rewriter, node: Node, total: Node, layer: Node) -> bool:
    is_plain = all(term.shape == total.output.shape for term in total.inputs)
    return is_plain and _is_cut_up(g, node, total.output) and g.uses[layer.output] == 1


_DENSE = Match(ops.FullyConnected, anything, constant, constant)
_SUM_WITH_A_LAYER = Match(ops.Add, anything, _DENSE, either_way=True)


@rewrite(Match(ops.StridedSlice, _SUM_WITH_A_LAYER), when=_holds_gates, optional=True)
def split_sum(g: Rewriter, node: Node, total: Node, layer: Node) -> Tensor:
    """(y + linear(x))[..., a:b]  =>  linear(x)[..., a:b] + y[..., a:b], as in an LSTM's gates."""
    terms = sorted(total.inputs, key=lambda term: term is not layer.output)
    return g.again(total, *(g.again(node, term, encoding=term.encoding) for term in terms))


@rewrite(Match(ops.StridedSlice, _DENSE), when=_is_only_sliced, optional=True)
def split_layer(g: Rewriter, node: Node, layer: Node) -> Tensor:
    """linear(x, w)[..., a:b]  =>  linear(x, w[a:b]): a fused q, k and v each get a range."""
    (start, _, step), count = node.params["ranges"][-1], node.output.shape[-1]
    parts = (g.slice(tensor, 0, start, count, step) for tensor in layer.inputs[1:])
    encoding = node.output.encoding or layer.output.encoding
    return g.again(layer, layer.inputs[0], *parts, encoding=encoding)


def _feeds_convolutions(g: Rewriter, transpose: Node, pad: Node) -> bool:
    return all(reader.op.slides and reader.op.weight_axes for reader in g.readers[transpose.output])


@rewrite(Match(ops.Transpose, Match(ops.Pad, sole=True)), when=_feeds_convolutions, optional=True)
def pad_after_transpose(g: Rewriter, transpose: Node, _: Node) -> Tensor:
    """Transpose(pad(x))  =>  pad(Transpose(x)), where a convolution can take the padding over."""

    def moved(tensor: Tensor) -> Tensor:
        if not (pad := g.sole_producer(tensor, ops.Pad)):
            return g.again(transpose, tensor, encoding=tensor.encoding)
        amounts = [pad.params["pad_amount"][axis] for axis in transpose.params["perm"]]
        return g.again(pad, moved(pad.inputs[0]), pad_amount=amounts)

    return moved(transpose.inputs[0])


@rewrite(Match((ops.Conv2d, ops.DepthWiseConv2d), Match(ops.Pad)), optional=True)
def fold_padding(g: Rewriter, node: Node, _: Node) -> Tensor | None:
    """conv(pad(x))  =>  conv(x) with more padding of its own, as far as its kernel reaches."""
    source, amounts = node.inputs[0], np.array(node.params["pad_amount"])
    reach = np.array(ops.reach(node.inputs[1].shape[:2], node.params.get("dilation")))
    while pad := g.producer(source, ops.Pad):
        extra = np.array(pad.params["pad_amount"])
        if extra[[0, 3]].any() or (amounts + extra[1:3] >= reach[:, None]).any():
            break
        source, amounts = pad.inputs[0], amounts + extra[1:3]
    if source is node.inputs[0] or (node.inputs[0].encoding and not source.encoding):
        return None
    return g.again(node, source, *node.inputs[1:], pad_amount=amounts.tolist())
