"""Sums, products, powers, extremes and rounding."""

import math

import numpy as np

from hexport.backend.frontend import Builder, Operand, Role, Unsupported, Value, aten, lowers
from hexport.backend.ir import BOOL, FLOAT, INT, Operator, ops

_LARGEST_UNROLLED_POWER = 16


@lowers(aten.add.Tensor, aten.add.Scalar)
def add(g: Builder, x: Operand, y: Operand, alpha: float = 1) -> Value:
    return g.constant(y) * alpha + x


@lowers(aten.sub.Tensor, aten.sub.Scalar, aten.subtract.Tensor)
def sub(g: Builder, x: Operand, y: Operand, alpha: float = 1) -> Value:
    y = g.constant(y)
    return x + y * -alpha if y.is_constant else x - y * alpha


@lowers(aten.rsub.Tensor, aten.rsub.Scalar)
def rsub(g: Builder, x: Value, y: Operand, alpha: float = 1) -> Value:
    return sub(g, y, x, alpha)


@lowers(aten.mul.Tensor, aten.mul.Scalar, aten.multiply.Tensor)
def mul(g: Builder, x: Operand, y: Operand) -> Value:
    return g.constant(x) * y


@lowers(aten.neg, aten.negative)
def neg(g: Builder, x: Value) -> Value:
    return -x


@lowers(aten.abs, aten.absolute)
def abs_(g: Builder, x: Value) -> Value:
    return x.to(INT if x.dtype == BOOL else x.dtype).apply(ops.Abs)


def _divide_whole(g: Builder, x: Operand, y: Operand, floor: bool) -> tuple[Value, Value]:
    """The quotient, rounded down or towards zero, and the remainder."""
    a, b = g.constant(x).promoted(y, at_least=INT)
    if a.dtype != INT:
        raise Unsupported("in fp16, a whole quotient of real numbers is often off by one")
    # By a constant, HTP divides approximately, and may round away from zero.
    quotient = a.combine(ops.Divide, b)
    quotient -= ((quotient * b - a) * sign(g, a) > 0).to(INT) * sign(g, quotient)
    rest = a - quotient * b
    if floor:
        wrong_side = (rest * sign(g, b) < 0).to(a.dtype)
        quotient, rest = quotient - wrong_side, rest + wrong_side * b
    if b.scalar:
        largest = abs(b.scalar) - 1
        rest.tensor.limits = 0 if floor and b.scalar > 0 else -largest, largest
    return quotient, rest


@lowers(aten.div.Tensor_mode, aten.div.Scalar_mode, role=Role.FLOAT)
@lowers(aten.div.Tensor, aten.div.Scalar, aten.divide.Tensor, aten.true_divide.Tensor)
def div(g: Builder, x: Operand, y: Operand, rounding_mode: str | None = None) -> Value:
    if rounding_mode is None:
        return g.constant(x) / y
    return _divide_whole(g, x, y, floor=rounding_mode == "floor")[0]


@lowers(aten.floor_divide.default, role=Role.FLOAT)
def floor_divide(g: Builder, x: Value, y: Operand) -> Value:
    return _divide_whole(g, x, y, floor=True)[0]


@lowers(aten.remainder.Tensor, aten.remainder.Scalar, role=Role.FLOAT)
def remainder(g: Builder, x: Value, y: Operand) -> Value:
    return _divide_whole(g, x, y, floor=True)[1]


@lowers(aten.fmod.Tensor, aten.fmod.Scalar, role=Role.FLOAT)
def fmod(g: Builder, x: Value, y: Operand) -> Value:
    return _divide_whole(g, x, y, floor=False)[1]


@lowers(aten.reciprocal, role=Role.FLOAT)
def reciprocal(g: Builder, x: Value) -> Value:
    return 1 / x


@lowers(aten.sqrt)
def sqrt(g: Builder, x: Value) -> Value:
    return x.to(FLOAT).apply(ops.Sqrt)


@lowers(aten.rsqrt, role=Role.FLOAT)
def rsqrt(g: Builder, x: Value) -> Value:
    return x.to(FLOAT).apply(ops.Rsqrt)


@lowers(aten.square)
def square(g: Builder, x: Value) -> Value:
    return x * x


@lowers(aten.pow.Tensor_Scalar)
@lowers(aten.pow.Tensor_Tensor, role=Role.FLOAT)
def power(g: Builder, x: Value, exponent: Operand) -> Value:
    x, exponent = x.promoted(exponent)
    known = exponent.scalar
    if known is None or exponent.size > 1:
        if x.dtype != FLOAT:
            raise Unsupported("HTP has no integer power")
        return g.where(exponent.eq(0), 1.0, x.combine(ops.Power, exponent))
    x = x.expand(*np.broadcast_shapes(x.shape, exponent.shape))
    if abs(known) == 0.5:
        return sqrt(g, x) if known > 0 else rsqrt(g, x)
    if known % 1 or abs(known) > _LARGEST_UNROLLED_POWER:
        return x.combine(ops.Power, known)
    if known < 0:
        return power(g, 1 / x, -known)
    if known <= 1:
        return x if known else x * 0 + 1
    half = power(g, x, int(known) // 2)
    return half * half * x if known % 2 else half * half


@lowers(aten.maximum, aten.max.other)
def maximum(g: Builder, x: Value, y: Operand) -> Value:
    return x.combine(ops.Maximum, y)


@lowers(aten.minimum, aten.min.other)
def minimum(g: Builder, x: Value, y: Operand) -> Value:
    return x.combine(ops.Minimum, y)


@lowers(
    aten.clamp.default, aten.clamp.Tensor, aten.clip.default,
    aten.clamp_min.default, aten.clamp_min.Tensor,
)  # fmt: skip
def clamp(g: Builder, x: Value, low: Operand | None = None, high: Operand | None = None) -> Value:
    if x.dtype == FLOAT and not isinstance(low, Value) and not isinstance(high, Value):
        high = math.inf if high is None else float(high)
        low = -math.inf if low is None else min(float(low), high)
        return x.apply(ops.Relu) if (low, high) == (0, math.inf) else x.clamped(low, high)
    x = x if low is None else maximum(g, x, low)
    return x if high is None else minimum(g, x, high)


@lowers(aten.clamp_max.default, aten.clamp_max.Tensor)
def clamp_max(g: Builder, x: Value, high: Operand) -> Value:
    return clamp(g, x, None, high)


def _rounded(x: Value, op: Operator) -> Value:
    return x.apply(op) if x.dtype == FLOAT else x


@lowers(aten.floor.default, role=Role.FLOAT)
def floor(g: Builder, x: Value) -> Value:
    return _rounded(x, ops.Floor)


@lowers(aten.ceil.default, role=Role.FLOAT)
def ceil(g: Builder, x: Value) -> Value:
    return _rounded(x, ops.Ceil)


@lowers(aten.round.default, role=Role.FLOAT)
def round_(g: Builder, x: Value) -> Value:
    return _rounded(x, ops.Round)


@lowers(aten.trunc, aten.fix, role=Role.FLOAT)
def trunc(g: Builder, x: Value) -> Value:
    return x.truncated() if x.dtype == FLOAT else x


@lowers(aten.frac, role=Role.FLOAT)
def frac(g: Builder, x: Value) -> Value:
    return x - trunc(g, x)


@lowers(aten.sign, aten.sgn, role=Role.FLOAT)
def sign(g: Builder, x: Value) -> Value:
    return x.apply(ops.Sign) if x.dtype == FLOAT else clamp(g, x, -1, 1)


@lowers(aten.lerp.Scalar, aten.lerp.Tensor)
def lerp(g: Builder, start: Value, end: Value, weight: Operand) -> Value:
    return start + (end - start) * weight


@lowers(aten.addcmul)
def addcmul(g: Builder, x: Value, first: Value, second: Value, value: float = 1) -> Value:
    return x + first * second * value


@lowers(aten.addcdiv, role=Role.FLOAT)
def addcdiv(g: Builder, x: Value, first: Value, second: Value, value: float = 1) -> Value:
    return x + first / second * value
