"""Brings operands into the ranges where HTP's fp16 kernels are right.

Outside them, exp(-300) is NaN, log(0) is -7.6, 20000 / 20000 is 0, and sin(7) is off by 0.01.
"""

import math

from hexport.backend.analysis import costs
from hexport.backend.frontend.value import Value
from hexport.backend.ir import FLOAT, Encoding, Node, Tensor, ops
from hexport.backend.passes.engine import Match, Rewriter, anything, constant, rewrite

_TURN = 6.28125  # 2 pi to eight bits, so that its multiples are exact.
_WIDEST_TABLE, _LARGEST_DIVISOR = 256, 4096
_LONGEST_ROW, _SLOW_ROW = 2**16, 2**12
_BEST_FOLD, _DEEPEST_FOLD = 64, 1024


def in_fp16(g: Rewriter, node: Node) -> bool:
    return node.output.dtype == FLOAT and (node.needs_float or not node.output.encoding)


def _is_a_probability(g: Rewriter, sigmoid: Node) -> bool:
    """HTP's fp16 sigmoid is off by 6e-4. A gate can bear that, and a small probability cannot."""
    readers = g.readers[sigmoid.output]
    is_swish = all(sigmoid.inputs[0] in reader.inputs for reader in readers)
    is_gate = is_swish or sigmoid.output in g.before_layers
    return in_fp16(g, sigmoid) and (not is_gate or any(reader.op.has_pole for reader in readers))


@rewrite(Match(ops.Sigmoid), when=_is_a_probability)
def precise_sigmoid(g: Rewriter, sigmoid: Node) -> Value:
    """sigmoid(x)  =>  where(x < 0, exp(-|x|), 1) / (exp(-|x|) + 1)"""
    x, g.needs_float = g.value(sigmoid.inputs[0]), True
    odds = (-x.apply(ops.Abs)).apply(ops.Exp)
    total = odds + 1
    total.tensor.limits = 1, 2
    return (g.where(x < 0, odds, 1.0) / total).encoded_as(sigmoid)


def _spans_too_much(g: Rewriter, node: Node) -> bool:
    given = node.inputs[0].encoding
    return isinstance(given, Encoding) and given.bits > 8 and given.scale * 2**16 > _WIDEST_TABLE


@rewrite(Match(lambda op: op.tabulated), when=_spans_too_much)
def wide_tables_in_float(g: Rewriter, node: Node) -> None:
    """Over a wide range, a 16-bit table misses the function's bend."""
    node.needs_float = True


def _is_safe_divisor(tensor: Tensor) -> bool:
    low, high = tensor.limits or (0, 0)
    return 1 / _LARGEST_DIVISOR <= low <= high <= _LARGEST_DIVISOR


@rewrite(Match(lambda op: op.domain or op.periodic or op is ops.Divide), when=in_fp16)
def within_domain(g: Rewriter, node: Node) -> Value | None:
    """f(x)  =>  f of x clamped, reduced by whole turns, or scaled."""
    x = g.value(node.inputs[-1])
    if node.op.domain:
        result = x.clamped(*node.op.domain).apply(node.op)
    elif node.op.periodic:
        turns = (x / math.tau).apply(ops.Round)
        result = (x - turns * _TURN - turns * (math.tau - _TURN)).apply(node.op)
    elif x.is_constant or _is_safe_divisor(x.tensor):
        return None
    else:
        size = x.apply(ops.Abs)
        raised = g.where(size < 1 / _LARGEST_DIVISOR, 1024.0, 1.0)
        scale = g.where(size > _LARGEST_DIVISOR, 1 / 16, raised)
        result = g.value(node.inputs[0]) / (x * scale) * scale
    return result.encoded_as(node)


def _would_swamp_the_bias(g: Rewriter, clamp: Node, layer: Node) -> bool:
    has_bias = bool(layer.inputs[2].data.any())
    return in_fp16(g, clamp) and ops.clamp_limits(clamp)[0] < -1 and has_bias


_LAYER = Match(lambda op: op.weight_axes, anything, anything, constant, past_views=True)


@rewrite(Match(ops.ReluMinMax, _LAYER), when=_would_swamp_the_bias)
def clamp_apart(g: Rewriter, clamp: Node, layer: Node) -> Value:
    """Fused with a layer, a clamp's floor is taken off the bias in fp16, which rounds that away."""
    (low, high), x = ops.clamp_limits(clamp), g.value(clamp.inputs[0])
    return x.combine(ops.Maximum, low).combine(ops.Minimum, high).encoded_as(clamp)


def _is_a_risky_swish(g: Rewriter, product: Node, sigmoid: Node) -> bool:
    *_, height, width, depth = 1, 1, *product.output.shape
    is_narrow = width <= 8 and depth <= costs.BLOCK_DEPTH
    is_risky = height > costs.BLOCK_HEIGHT and (is_narrow or height <= 12)
    return is_risky and costs.bits_of(product) == 16 and sigmoid.inputs[0] in product.inputs


@rewrite(Match(ops.Multiply, anything, Match(ops.Sigmoid), either_way=True), _is_a_risky_swish)
def unfuse_swish(g: Rewriter, product: Node, sigmoid: Node) -> Value:
    """Fused in 16 bits, x * sigmoid(x) is 0.28 off on a tall, narrow image or one of 9 to 12 rows.

    A change of scale between the two keeps them apart.
    """
    gate = g.emit(ops.Cast, sigmoid.output, dtype=FLOAT, encoding=Encoding.covering(0, 1.01, 16))
    return g.value(g.again(product, sigmoid.inputs[0], gate))


def ends_in_slow_rows(g: Rewriter, node: Node) -> bool:
    """Its rows have thousands of elements, and no layer follows that would want them so."""
    result = node.output
    is_slow = result.shape[-1] >= _SLOW_ROW and result.shape[-1] % 4 == 0
    return is_slow and result.dtype == FLOAT and result not in g.before_layers


def folded_row(length: int) -> tuple[int, int]:
    depth = costs.nearest((n for n in range(1, _DEEPEST_FOLD + 1) if length % n == 0), _BEST_FOLD)
    return length // depth, depth


def _has_very_long_rows(g: Rewriter, node: Node) -> bool:
    shape = node.output.shape
    is_simple = all(t.shape[:-1] == shape[:-1] or t.size == t.shape[-1] for t in node.inputs)
    is_worth = ends_in_slow_rows(g, node) and not node.op.activation
    return (shape[-1] >= _LONGEST_ROW or is_worth) and is_simple and not node.op.converts


@rewrite(Match(lambda op: op.elementwise), when=_has_very_long_rows)
def fold_long_rows(g: Rewriter, node: Node) -> Value:
    """To the compiler a row's elements are channels. Thousands are slow, and more hang it."""
    operands = (g.view(t).reshape(1, -1, *folded_row(t.shape[-1])) for t in node.inputs)
    return g.value(g.again(node, *(each.stored() for each in operands)))


def _is_on_awkward_image(g: Rewriter, norm: Node) -> bool:
    shape = norm.output.shape
    return len(shape) > 2 and (shape[-1] <= 32 or (shape[-3] > 1 and shape[-3] % 8 > 0))


@rewrite(Match(ops.RmsNorm), when=_is_on_awkward_image)
def norm_as_rows(g: Rewriter, norm: Node) -> Value:
    """RmsNorm is right on rows, and wrong on an image that is shallow or ends mid-block."""
    x, *others = norm.inputs
    return g.value(g.again(norm, g.value(x).reshape(-1, x.shape[-1]).stored(), *others, axes=[1]))
