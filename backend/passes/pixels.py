"""Makes an image's normalization cheap. Arithmetic on three channels leaves most of HTP idle."""

import numpy as np

from hexport.backend.ir.encoding import Encoding
from hexport.backend.ir.graph import FLOAT, Node, Tensor
from hexport.backend.ir.kinds import MULTIPLY
from hexport.backend.passes.engine import Rewriter
from hexport.backend.passes.folding import scaled

_BYTES = Encoding(8, 1.0, 0)
_SMALLEST_FOLDED = 1e-3


def read_bytes_directly(g: Rewriter, node: Node) -> Tensor | None:
    """A uint8 input that is only cast to float is a quantized input of scale 1."""
    if node.op != "Cast" or node.output.dtype != FLOAT or node.output.encoding:
        return None
    entry = g.sole_producer(node.inputs[0], "Cast")
    source = entry.inputs[0] if entry else None
    if not source or not source.name or source.dtype != np.uint8 or source.encoding:
        return None
    source.encoding = _BYTES
    return g.emit("Cast", [source], node.output.shape, FLOAT, _BYTES)


def fold_channel_scales(g: Rewriter, node: Node) -> Tensor | None:
    """conv(x * m, w)  =>  conv(x, w * m), for one m to a channel."""
    product = node.op == "Conv2d" and g.sole_producer(node.inputs[0], MULTIPLY)
    if not product or node.params["group"] > 1:
        return None
    (source, factors), (x, weight, bias) = product.inputs, node.inputs
    if factors.data is None or weight.data is None or x.encoding or weight.encoding:
        return None
    sizes = abs(factors.data)
    if source.shape != x.shape or not factors.size == factors.shape[-1] == x.shape[-1]:
        return None
    if sizes.min() < _SMALLEST_FOLDED or not sizes.max() <= min(2 * sizes.min(), 1e3):
        return None  # Unlike scales would coarsen some of the weights.
    return g.again(node, source, scaled(weight, 2, factors.data.ravel()), bias)
