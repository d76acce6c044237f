"""Makes an image's normalization cheap. Arithmetic on three channels leaves most of HTP idle."""

import numpy as np

from hexport.backend.ir import FLOAT, Encoding, Node, Tensor, ops, weights
from hexport.backend.passes.engine import Match, Rewriter, anything, constant, rewrite

_BYTES = Encoding(8, 1.0, 0)
_SMALLEST_FOLDED = 1e-3


def _is_byte_input(tensor: Tensor) -> bool:
    return bool(tensor.name) and tensor.dtype == np.uint8 and not tensor.encoding


@rewrite(
    Match(ops.Cast, Match(ops.Cast, _is_byte_input, sole=True)),
    when=lambda g, cast, _: cast.output.dtype == FLOAT and not cast.output.encoding,
    optional=True,
)
def read_bytes_directly(g: Rewriter, cast: Node, entry: Node) -> Tensor:
    """A uint8 input that is only cast to float is a quantized input of scale 1."""
    entry.inputs[0].encoding = _BYTES
    return g.emit(ops.Cast, entry.inputs[0], dtype=FLOAT, encoding=_BYTES)


def _scales_channels_alike(g: Rewriter, layer: Node, product: Node) -> bool:
    """Unlike scales would coarsen some of the weights."""
    (source, factors), (x, weight, _) = product.inputs, layer.inputs
    by_channel = source.shape == x.shape and factors.size == factors.shape[-1] == weight.shape[2]
    if not by_channel or layer.params.get("group", 1) > 1 or x.encoding or weight.encoding:
        return False
    sizes = abs(factors.data)
    return sizes.min() >= _SMALLEST_FOLDED and sizes.max() <= min(2 * sizes.min(), 1e3)


_SCALING = Match(ops.Multiply, anything, constant, sole=True)


@rewrite(Match(ops.Conv2d, _SCALING, constant), when=_scales_channels_alike, optional=True)
def fold_channel_scales(g: Rewriter, layer: Node, product: Node) -> Tensor:
    """conv(x * m, w)  =>  conv(x, w * m), for one m to a channel."""
    (source, factors), (_, weight, bias) = product.inputs, layer.inputs
    return g.again(layer, source, weights.scaled(weight, 2, factors.data.ravel()), bias)
