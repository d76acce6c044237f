"""Brings operands into the ranges where HTP's fp16 kernels are right.

Outside them, exp(-300) is NaN, log(0) is -7.6, 20000 / 20000 is 0, sin(7) is off by 0.01, and tanh
by several percent near zero.
"""

import math

from hexport.backend.analysis.values import before_layers
from hexport.backend.frontend.value import Value
from hexport.backend.ir.encoding import Encoding
from hexport.backend.ir.graph import FLOAT, HALF_MAX, HALF_TINY, Graph, Node
from hexport.backend.ir.kinds import DIVIDE, PERIODIC
from hexport.backend.passes.engine import Rewriter, Rule

_BOUNDS = {
    "ElementWiseExp": (-18.0, 11.08),
    "ElementWiseLog": (HALF_TINY, HALF_MAX),
    "ElementWiseAtan": (-4096.0, 4096.0),
}
_TURN = 6.28125  # 2 pi to eight bits, so that its multiples are exact.
_TABULATED, _WIDEST_TABLE = {"Gelu", "Sigmoid", "Tanh"}, 256
"""On 16-bit integers these interpolate in a table, which over a wide range misses their bend."""


def _tanh(g: Rewriter, x: Value) -> Value:
    near = x.apply("ReluMinMax", min_value=-1.0, max_value=1.0)
    square = near * near
    series = near + near * (square * (square * (square * -0.0261 + 0.1179) - 0.3304))
    return g.where(square < 1.0, series, x.apply("Tanh"))


def precise_sigmoids(graph: Graph) -> Rule:
    """HTP's fp16 sigmoid is off by 6e-4. A gate can bear that, and a small probability cannot."""
    feeding = before_layers(graph)

    def rule(g: Rewriter, node: Node) -> Value | None:
        if node.op != "Sigmoid" or (node.output.encoding and not node.needs_float):
            return None
        readers = g.readers[node.output]
        is_swish = all(node.inputs[0] in reader.inputs for reader in readers)
        is_magnified = any(reader.op in ("ElementWiseLog", DIVIDE) for reader in readers)
        if not is_magnified and (node.output in feeding or is_swish):
            return None
        x, g.needs_float = g.value(node.inputs[0]), True
        odds = (-x.apply("ElementWiseAbs")).apply("ElementWiseExp")
        result = g.where(x < 0, odds, 1.0) / (odds + 1)
        result.tensor.encoding = node.output.encoding
        return result

    return rule


def within_domain(g: Rewriter, node: Node) -> Value | None:
    if node.op in _TABULATED and isinstance(given := node.inputs[0].encoding, Encoding):
        node.needs_float |= given.bits > 8 and given.scale * 2**given.bits > _WIDEST_TABLE
    on_integers = node.output.encoding and not node.needs_float
    if node.output.dtype != FLOAT or on_integers:
        return None
    x = g.value(node.inputs[-1])
    if node.op in _BOUNDS:
        low, high = _BOUNDS[node.op]
        result = x.apply("ReluMinMax", min_value=low, max_value=high).apply(node.op)
    elif node.op == "Tanh":
        result = _tanh(g, x)
    elif node.op in PERIODIC:
        turns = (x / math.tau).apply("ElementWiseRound")
        result = (x - turns * _TURN - turns * (math.tau - _TURN)).apply(node.op)
    elif node.op == DIVIDE and not x.is_constant:
        size = x.apply("ElementWiseAbs")
        scale = g.where(size > 4096, 1 / 16, g.where(size < 2.0**-12, 1024.0, 1.0))
        result = g.value(node.inputs[0]) / (x * scale) * scale
    else:
        return None
    result.tensor.encoding = node.output.encoding
    return result


def norm_as_rows(g: Rewriter, node: Node) -> Value | None:
    """RmsNorm is right on rows, and wrong on an image that is shallow or ends mid-block."""
    x, *others = node.inputs
    if node.op != "RmsNorm" or len(x.shape) < 3 or len(others[0].shape) > 1:
        return None
    height = x.shape[-3]
    if x.shape[-1] > 32 and (height == 1 or height % 8 == 0):
        return None
    rows = g.value(x).reshape(-1, x.shape[-1])
    return g.value(g.again(node, rows.stored(), *others, shape=rows.shape, axes=[1]))
