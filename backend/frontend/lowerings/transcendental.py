"""Exponentials, logarithms and their kin, composed so as to be accurate in fp16."""

import math
from collections.abc import Callable, Sequence
from functools import partial

from hexport.backend.frontend import Builder, Role, Unsupported, Value, aten, lowers
from hexport.backend.frontend.lowerings.arithmetic import abs_, clamp, sign, sqrt
from hexport.backend.ir import FLOAT, HALF_TINY, ops

formula = partial(lowers, role=Role.FLOAT)

# Least-squares fits of atanh(erf(x)) / x in x², and of erfinv(x) / x in -log(1 - x²) / 8.
_ERF = (1.127618, 0.10599, -0.002531, 0.000036)
_ERFINV = (0.885324, 1.879728, 0.629921, -1.250508, 0.519823)


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    total = x * coefficients[-1]
    for coefficient in reversed(coefficients[1:-1]):
        total = (total + coefficient) * x
    return total + coefficients[0]


@formula(aten.exp)
def exp(g: Builder, x: Value) -> Value:
    return x.to(FLOAT).apply(ops.Exp)


@formula(aten.exp2)
def exp2(g: Builder, x: Value) -> Value:
    return exp(g, x * math.log(2))


@formula(aten.pow.Scalar)
def power_of(g: Builder, base: float, exponent: Value) -> Value:
    if base <= 0 or not g.expected.dtype.is_floating_point:
        raise Unsupported("HTP can raise only a positive real number to a tensor's power")
    return exp(g, exponent * math.log(base))


@formula(aten.expm1)
def expm1(g: Builder, x: Value) -> Value:
    half = tanh(g, clamp(g, x * 0.5, -0.25, 0.25))
    return g.where(abs_(g, x) < 0.5, half * 2 / (1 - half), exp(g, x) - 1)


@formula(aten.log)
def log(g: Builder, x: Value) -> Value:
    return x.to(FLOAT).apply(ops.Log)


@formula(aten.log2)
def log2(g: Builder, x: Value) -> Value:
    return log(g, x) / math.log(2)


@formula(aten.log10)
def log10(g: Builder, x: Value) -> Value:
    return log(g, x) / math.log(10)


@formula(aten.log1p)
def log1p(g: Builder, x: Value) -> Value:
    ratio = x / (x + 2.0)
    series = ratio * _polynomial(ratio * ratio, (2, 2 / 3, 2 / 5))
    return g.where(abs_(g, x) < 0.5, series, log(g, x + 1))


@formula(aten.logit)
def logit(g: Builder, x: Value, eps: float | None = None) -> Value:
    if eps is not None:
        x = clamp(g, x, eps, 1 - eps)
    return log(g, x) - log(g, 1 - x)


@formula(aten.logaddexp)
def logaddexp(g: Builder, x: Value, y: Value) -> Value:
    return x.combine(ops.Maximum, y) + log1p(g, exp(g, -abs_(g, x - y)))


@formula(aten.sin)
def sin(g: Builder, x: Value) -> Value:
    return x.to(FLOAT).apply(ops.Sin)


@formula(aten.cos)
def cos(g: Builder, x: Value) -> Value:
    return x.to(FLOAT).apply(ops.Cos)


@formula(aten.tan)
def tan(g: Builder, x: Value) -> Value:
    """HTP's cosine is off by 1e-3, too much near a pole. Each constant is split to be exact."""
    turns = (x / math.pi).apply(ops.Round)
    rest = x - turns * 3.140625
    angle = rest - turns * (math.pi - 3.140625)
    side = sign(g, angle)
    to_pole = 1.5703125 - rest * side + (turns * side + 0.5) * (math.pi - 3.140625)
    terms = 1, -1 / 6, 1 / 120, -1 / 5040
    sine, cosine = (a * _polynomial(a * a, terms) for a in (angle, to_pole))
    return sine / cosine


@formula(aten.atan, aten.arctan)
def atan(g: Builder, x: Value) -> Value:
    """HTP's own is off by 1e-4 near zero."""
    native = x.to(FLOAT).apply(ops.Atan)
    near = clamp(g, x.to(FLOAT), -0.25, 0.25)
    series = near * _polynomial(near * near, (1, -1 / 3, 1 / 5))
    return g.where(abs_(g, x) < 0.25, series, native)


@formula(aten.atan2, aten.arctan2)
def atan2(g: Builder, y: Value, x: Value) -> Value:
    rise, run = abs_(g, y.to(FLOAT)), abs_(g, x.to(FLOAT))
    larger = clamp(g, rise.combine(ops.Maximum, run), HALF_TINY)
    angle = atan(g, rise.combine(ops.Minimum, run) / larger)
    angle = g.where(rise > run, math.pi / 2 - angle, angle)
    angle = g.where(x < 0, math.pi - angle, angle)
    return g.where(y < 0, -angle, angle)


@formula(aten.asin, aten.arcsin)
def asin(g: Builder, x: Value) -> Value:
    return atan(g, x / (sqrt(g, (1 - x) * (1 + x)) + 1)) * 2


@formula(aten.acos, aten.arccos)
def acos(g: Builder, x: Value) -> Value:
    return atan2(g, sqrt(g, (1 - x) * (1 + x)), x)


@lowers(aten.tanh)
def tanh(g: Builder, x: Value) -> Value:
    return x.to(FLOAT).apply(ops.Tanh)


@formula(aten.cosh)
def cosh(g: Builder, x: Value) -> Value:
    root = exp(g, abs_(g, x) * 0.5)
    return root * (root * 0.5) + exp(g, -abs_(g, x)) * 0.5


@formula(aten.sinh)
def sinh(g: Builder, x: Value) -> Value:
    return tanh(g, x) * cosh(g, x)


def _log_of_double_if_large(g: Builder, x: Value, exact: Callable[[Value], Value]) -> Value:
    large = log(g, clamp(g, x, 64.0)) + math.log(2)
    return g.where(x > 64, large, exact(clamp(g, x, None, 64.0)))


@formula(aten.asinh, aten.arcsinh)
def asinh(g: Builder, x: Value) -> Value:
    def exact(a: Value) -> Value:
        return log1p(g, a + a * a / (sqrt(g, a * a + 1) + 1))

    return _log_of_double_if_large(g, abs_(g, x.to(FLOAT)), exact) * sign(g, x)


@formula(aten.acosh, aten.arccosh)
def acosh(g: Builder, x: Value) -> Value:
    def exact(a: Value) -> Value:
        return log1p(g, a - 1 + sqrt(g, (a - 1) * (a + 1)))

    return _log_of_double_if_large(g, x.to(FLOAT), exact)


@formula(aten.atanh, aten.arctanh)
def atanh(g: Builder, x: Value) -> Value:
    return (log1p(g, x) - log1p(g, -x)) * 0.5


def _atanh_of_erf(g: Builder, x: Value) -> Value:
    x = clamp(g, x.to(FLOAT), -3.5, 3.5)
    return x * _polynomial(x * x, _ERF)


@formula(aten.erf, aten.special_erf)
def erf(g: Builder, x: Value) -> Value:
    return tanh(g, _atanh_of_erf(g, x))


@formula(aten.erfc, aten.special_erfc)
def erfc(g: Builder, x: Value) -> Value:
    odds = exp(g, _atanh_of_erf(g, abs_(g, x)) * -2)
    tail = odds * 2 / (odds + 1)
    return g.where(x < 0, 2 - tail, tail)


@formula(aten.erfinv, aten.special_erfinv)
def erfinv(g: Builder, x: Value) -> Value:
    return x * _polynomial(log(g, (1 - x) * (1 + x)) * -0.125, _ERFINV)
