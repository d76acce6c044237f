"""Operators that work on each element alone, and broadcast."""

import math
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from hexport.backend.ir.bounds import ANY, Bounds, either, monotonic, unchanged
from hexport.backend.ir.definition import CONDITION, DATA, define
from hexport.backend.ir.encoding import Encoding
from hexport.backend.ir.graph import BOOL, HALF_MAX, HALF_TINY, INT, Node


def clamp_limits(node: Node) -> tuple[float, float]:
    return node.params.get("min_value", 0.0), node.params.get("max_value", math.inf)


def _clamped(node: Node, x: Bounds) -> Bounds:
    limits = clamp_limits(node)
    return x.within(*limits)._replace(grain=min(x.grain, Bounds.of(np.array(limits)).grain))


def _product(node: Node, a: Bounds, b: Bounds) -> Bounds:
    return a.magnitude.times(a.magnitude) if node.inputs[0] is node.inputs[1] else a.times(b)


def _quotient(node: Node, a: Bounds, b: Bounds) -> Bounds:
    if b.low > 0 or b.high < 0:
        found = a.times(b.through(np.reciprocal))
    else:  # Dividing by zero is the model's own fault.
        found = a.times(Bounds(-1 / b.grain, 1 / b.grain)) if b.grain else ANY
    return found.through(np.trunc, 1) if node.output.dtype == INT else found


def _divide(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return torch.div(a, b, rounding_mode=None if a.is_floating_point() else "trunc")


def _gated(node: Node, x: Bounds) -> Bounds:
    return Bounds(-0.375, max(x.high, 0))


def _broadcast(*shapes: tuple[int, ...], **_: Any) -> tuple[int, ...]:
    return shapes[0] if len(set(shapes)) == 1 else np.broadcast_shapes(*shapes)


_unary = partial(define, shape=_broadcast, elementwise=True)
_binary = partial(_unary, operands=(DATA, DATA))

_conversion = partial(define, kernel=lambda x: x, bounds=unchanged, shape=_broadcast, converts=True)
Cast = _conversion("Cast", elementwise=True, carries_mask=True)
Convert = _conversion("Convert")
Dequantize = _conversion("Dequantize")
Quantize = _conversion("Quantize")

_sum = partial(_binary, adds=True, neutral=0, carries_mask=True, proportional=True)
Add = _sum("ElementWiseAdd", torch.add, lambda _, a, b: a.plus(b), commutes=True)
Subtract = _sum("ElementWiseSubtract", torch.sub, lambda _, a, b: a.plus(b.negated))
Multiply = _binary(
    "ElementWiseMultiply", torch.mul, _product,
    commutes=True, neutral=1, carries_mask=True, degrees=(1, 1),
)  # fmt: skip
Abs = _unary("ElementWiseAbs", torch.abs, lambda _, x: x.magnitude, proportional=True)

_singular = partial(_unary, needs_positive=True, has_pole=True, explodes=True)
Divide = _singular("ElementWiseDivide", _divide, _quotient, operands=(DATA, DATA), degrees=(1, -1))
Rsqrt = _singular(
    "ElementWiseRsqrt", torch.rsqrt, lambda _, x: x.above_zero().through(lambda v: v**-0.5),
    degrees=(-0.5,),
)  # fmt: skip
Log = _unary(
    "ElementWiseLog", torch.log, lambda _, x: x.above_zero(1e-45).through(np.log),
    needs_positive=True, has_pole=True, domain=(HALF_TINY, HALF_MAX),
)  # fmt: skip
Sqrt = _unary(
    "ElementWiseSquareRoot", torch.sqrt, monotonic(np.sqrt, 0), needs_positive=True, degrees=(0.5,)
)
Power = _binary("ElementWisePower", torch.pow, needs_positive=True, explodes=True)
Exp = _unary(
    "ElementWiseExp", torch.exp, monotonic(np.exp),
    explodes=True, swallows_mask=True, domain=(-18.0, 11.08),
)  # fmt: skip
Atan = _unary(
    "ElementWiseAtan", torch.atan, monotonic(np.arctan), saturates=True, domain=(-4096.0, 4096.0)
)
Cos = _unary("ElementWiseCos", torch.cos, lambda *_: Bounds(-1, 1), periodic=True)
Sin = _unary("ElementWiseSin", torch.sin, lambda *_: Bounds(-1, 1), periodic=True)

_step = partial(_unary, discontinuous=True)
Ceil = _step("ElementWiseCeil", torch.ceil, monotonic(np.ceil, grain=1), rounds=True)
Floor = _step("ElementWiseFloor", torch.floor, monotonic(np.floor, grain=1), rounds=True)
Round = _step("ElementWiseRound", torch.round, monotonic(np.rint, grain=1), rounds=True)
Sign = _step("ElementWiseSign", torch.sign, monotonic(np.sign, grain=1), saturates=True)

_comparison = partial(_binary, gives=BOOL, compares=True, discontinuous=True, swallows_mask=True)
Equal = _comparison("ElementWiseEqual", torch.eq)
NotEqual = _comparison("ElementWiseNotEqual", torch.ne)
Less = _comparison("ElementWiseLess", torch.lt)
LessEqual = _comparison("ElementWiseLessEqual", torch.le)
Greater = _comparison("ElementWiseGreater", torch.gt)
GreaterEqual = _comparison("ElementWiseGreaterEqual", torch.ge)

_logic = partial(_unary, operands=(CONDITION, CONDITION), gives=BOOL)
And = _logic("ElementWiseAnd", torch.logical_and, commutes=True, neutral=True)
Or = _logic("ElementWiseOr", torch.logical_or, commutes=True, neutral=False)
Xor = _logic("ElementWiseXor", torch.logical_xor)
Not = _logic("ElementWiseNot", torch.logical_not, operands=(CONDITION,))

_choice = partial(_binary, picks=True, carries_mask=True, proportional=True)
_extreme = partial(_choice, commutes=True, saturates=True, swallows_mask=True)
Maximum = _extreme("ElementWiseMaximum", torch.maximum, lambda _, a, b: a.larger(b))
Minimum = _extreme("ElementWiseMinimum", torch.minimum, lambda _, a, b: a.smaller(b))
Select = _choice(
    "ElementWiseSelect", torch.where, lambda _, condition, a, b: either(a, b),
    operands=(CONDITION, DATA, DATA),
)  # fmt: skip

_saturating = partial(_unary, saturates=True, swallows_mask=True)
_clamp = partial(_saturating, bounds=_clamped, clamps=True, proportional=True)
Relu = _clamp("Relu", torch.relu, activation=True, keeps_channels=True)
ReluMinMax = _clamp(
    "ReluMinMax", lambda x, min_value, max_value: x.clamp(min_value, max_value),
    parameters=("min_value", "max_value"),
)  # fmt: skip

_squashing = partial(_saturating, activation=True, tabulated=True, fixed_steps=True)
Sigmoid = _squashing(
    "Sigmoid", torch.sigmoid, monotonic(lambda x: 1 / (1 + np.exp(-x))),
    encodes=lambda node, x, y: Encoding(y.bits, 2.0**-y.bits),
)  # fmt: skip
Tanh = _squashing(
    "Tanh", torch.tanh, monotonic(np.tanh),
    encodes=lambda node, x, y: Encoding(y.bits, 2.0 ** (1 - y.bits), 2 ** (y.bits - 1)),
)  # fmt: skip
Elu = _unary("Elu", F.elu, activation=True, optional_parameters=("alpha",))
Gelu = _unary("Gelu", F.gelu, _gated, activation=True, tabulated=True)
HardSwish = _unary("HardSwish", F.hardswish, _gated, activation=True)
Prelu = _binary(
    "Prelu", lambda x, slope: torch.where(x < 0, x * slope, x),
    lambda _, x, slope: either(x, x.within(-math.inf, 0).times(slope)),
    activation=True, proportional=True,
)  # fmt: skip
