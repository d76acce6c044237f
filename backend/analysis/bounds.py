"""The least and the greatest value that each operator can give, from those of its operands."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from hexport.backend.analysis.cost import multiplications
from hexport.backend.ir import kinds
from hexport.backend.ir.encoding import Array
from hexport.backend.ir.graph import BOOL, INT, Node


class Bounds(NamedTuple):
    low: float = -math.inf
    high: float = math.inf
    grain: float = 0.0
    """Every value is a multiple of this power of two: 1 for whole numbers, 0 if there is none."""

    @classmethod
    def of(cls, data: Array) -> "Bounds":
        grain = 1.0
        if data.dtype.kind == "f":
            fractions, exponents = np.frexp(data[np.isfinite(data) & (data != 0)])
            bits = (fractions * 2.0**24).astype(np.int64)
            grain = float(np.ldexp(bits & -bits, exponents - 24).min(initial=1.0))
        return cls(float(data.min()), float(data.max()), grain)

    @property
    def size(self) -> float:
        return max(-self.low, self.high)

    def within(self, low: float, high: float) -> "Bounds":
        return Bounds(min(max(self.low, low), high), max(min(self.high, high), low), self.grain)

    def plus(self, other: "Bounds") -> "Bounds":
        low, high = self.low + other.low, self.high + other.high
        return Bounds(
            -math.inf if math.isnan(low) else low,
            math.inf if math.isnan(high) else high,
            min(self.grain, other.grain),
        )

    def times(self, other: "Bounds") -> "Bounds":
        corners = [a * b if a and b else 0.0 for a in self[:2] for b in other[:2]]
        return Bounds(min(corners), max(corners), self.grain * other.grain)

    def through(self, monotonic: Callable[[float], float], grain: float = 0.0) -> "Bounds":
        with np.errstate(all="ignore"):
            ends = [float(monotonic(np.float64(end))) for end in self[:2]]
        return Bounds(min(ends), max(ends), grain)


ANY, FLAG, MINUS_ONE = Bounds(), Bounds(0, 1, 1), Bounds(-1, -1, 1)


def either(*choices: Bounds) -> Bounds:
    lows, highs, grains = zip(*choices, strict=True)
    return Bounds(min(lows), max(highs), min(grains))


def _magnitude(x: Bounds) -> Bounds:
    return Bounds(max(x.low, -x.high, 0), x.size, x.grain)


def _product(node: Node, a: Bounds, b: Bounds) -> Bounds:
    is_square = node.inputs[0] is node.inputs[1]
    return _magnitude(a).times(_magnitude(a)) if is_square else a.times(b)


def _quotient(node: Node, a: Bounds, b: Bounds) -> Bounds:
    if b.low > 0 or b.high < 0:
        found = a.times(b.through(np.reciprocal))
    else:  # Dividing by zero is the model's own fault.
        found = a.times(Bounds(-1 / b.grain, 1 / b.grain)) if b.grain else ANY
    return found.through(np.trunc, 1) if node.output.dtype == INT else found


def _summed(node: Node, x: Bounds) -> Bounds:
    if node.op == "CumulativeSum":
        return x.times(Bounds(1, node.output.shape[node.params["axis"]], 1))
    count = node.inputs[0].size // node.output.size
    return x.times(Bounds(count, count, 1))


def _clamped(node: Node, x: Bounds) -> Bounds:
    low, high = kinds.clamp_limits(node)
    grain = min(x.grain, Bounds.of(np.array([low, high], np.float64)).grain)
    return x.within(low, high)._replace(grain=grain)


def _affine(gains: Array, bias: Array, x: Bounds) -> Bounds:
    """`gains` has a row for each channel of the result."""
    rising, falling = gains.clip(min=0).sum(1), gains.clip(max=0).sum(1)
    low, high = (
        rising * first + falling * second + bias for first, second in (x[:2], (x.high, x.low))
    )
    return Bounds(float(low.min()), float(high.max()))


def _layer(node: Node, x: Bounds, *_: Bounds) -> Bounds:
    weight, bias = (tensor.data for tensor in node.inputs[1:])
    if weight is None or bias is None or not math.isfinite(x.size):
        return ANY
    rows = np.moveaxis(weight, kinds.CHANNEL_AXES[node.op][1], 0)
    return _affine(rows.reshape(len(rows), -1), bias, either(x, Bounds(0, 0)))  # Padding is zero.


def _norm(node: Node, *_: Bounds) -> Bounds:
    x, gain, bias = node.inputs
    if gain.data is None or bias.data is None:
        return ANY
    count = x.size // x.shape[0] // node.params["group"] if "group" in node.params else x.shape[-1]
    return _affine(gain.data.reshape(-1, 1), bias.data, Bounds(-(count**0.5), count**0.5))


def _matrix_product(node: Node, a: Bounds, b: Bounds) -> Bounds:
    count = multiplications(node) // node.output.size
    return a.times(b).times(Bounds(count, count, 1))


def _index(node: Node, x: Bounds) -> Bounds:
    return Bounds(0, node.inputs[0].shape[node.params.get("axis", -1)] - 1, 1)


def _monotonic(
    function: Callable[[float], float], least: float = -math.inf, grain: float = 0
) -> "Rule":
    return lambda node, x: x.within(least, math.inf).through(function, grain)


Rule = Callable[..., Bounds]

_RULES: dict[str, Rule] = {
    **dict.fromkeys(kinds.MOVES | kinds.CONVERSIONS, lambda node, x, *_: x),
    **dict.fromkeys(("ReduceMean", "ResizeBilinear"), lambda node, x: Bounds(*x[:2])),
    **dict.fromkeys(("GridSample", "PoolAvg2d"), lambda node, x, *_: either(x, Bounds(0, 0))),
    **dict.fromkeys(kinds.PERIODIC, lambda node, x: Bounds(-1, 1)),
    **dict.fromkeys(kinds.CLAMPS, _clamped),
    **dict.fromkeys(kinds.CHANNEL_AXES, _layer),
    **dict.fromkeys(kinds.NORMS, _norm),
    **dict.fromkeys(("Argmax", "Argmin"), _index),
    **dict.fromkeys(("ReduceSum", "CumulativeSum"), _summed),
    **dict.fromkeys(("Gelu", "HardSwish"), lambda node, x: Bounds(-0.375, max(x.high, 0))),
    **dict.fromkeys(("ScatterNd", "ScatterElements"), lambda node, x, _, new: either(x, new)),
    kinds.ADD: lambda node, a, b: a.plus(b),
    kinds.SUBTRACT: lambda node, a, b: a.plus(b.times(MINUS_ONE)),
    kinds.MULTIPLY: _product,
    kinds.DIVIDE: _quotient,
    kinds.SELECT: lambda node, _, a, b: either(a, b),
    "Concat": lambda node, *parts: either(*parts),
    "ElementWiseAbs": lambda node, x: _magnitude(x),
    "ElementWiseAtan": _monotonic(np.arctan),
    "ElementWiseCeil": _monotonic(np.ceil, grain=1),
    "ElementWiseExp": _monotonic(np.exp),
    "ElementWiseFloor": _monotonic(np.floor, grain=1),
    # Nor is the logarithm of zero ours to get right.
    "ElementWiseLog": lambda node, x: x.within(x.grain or 1e-45, math.inf).through(np.log),
    "ElementWiseMaximum": lambda node, a, b: either(a, b)._replace(low=max(a.low, b.low)),
    "ElementWiseMinimum": lambda node, a, b: either(a, b)._replace(high=min(a.high, b.high)),
    "ElementWiseRound": _monotonic(np.rint, grain=1),
    "ElementWiseRsqrt": lambda node, x: x.within(x.grain, math.inf).through(lambda v: v**-0.5),
    "ElementWiseSign": _monotonic(np.sign, grain=1),
    "ElementWiseSquareRoot": _monotonic(np.sqrt, least=0),
    "MatMul": _matrix_product,
    "Pad": lambda node, x: either(x, Bounds(0, 0, 1)),
    "Prelu": lambda node, x, slope: either(x, x.within(-math.inf, 0).times(slope)),
    "Sigmoid": _monotonic(lambda x: 1 / (1 + np.exp(-x))),
    "Softmax": lambda node, x: Bounds(0, 1),
    "Tanh": _monotonic(np.tanh),
}


def of_results(node: Node, operands: list[Bounds]) -> list[Bounds]:
    if node.output.dtype == BOOL:
        return [FLAG] * len(node.outputs)
    first = _RULES[node.op](node, *operands) if node.op in _RULES else ANY
    if node.output.limits:
        first = first.within(*node.output.limits)
    if node.output.dtype.kind != "f":
        first = first._replace(grain=max(first.grain, 1))
    return [first, *(_index(node, first) if node.op == "TopK" else ANY for _ in node.outputs[1:])]
