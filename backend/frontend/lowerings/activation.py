"""Activation functions."""

from typing import Any

from hexport.backend.frontend import Builder, Frame, Role, Value, aten, lowers
from hexport.backend.frontend.lowerings.arithmetic import abs_, clamp
from hexport.backend.frontend.lowerings.reduction import amax, total
from hexport.backend.frontend.lowerings.transcendental import exp, expm1, log, log1p
from hexport.backend.ir import FLOAT, Operator, ops

_SELU = 1.6732632423543772, 1.0507009873554805


@lowers(aten.relu)
def relu(g: Builder, x: Value) -> Value:
    return clamp(g, x, 0)


@lowers(aten.hardtanh)
def hardtanh(g: Builder, x: Value, low: float = -1, high: float = 1) -> Value:
    return clamp(g, x, low, high)


@lowers(aten.relu6)
def relu6(g: Builder, x: Value) -> Value:
    return clamp(g, x, 0, 6)


@lowers(aten.leaky_relu)
def leaky_relu(g: Builder, x: Value, negative_slope: float = 0.01) -> Value:
    return x.broadcast(ops.Prelu, g.constant(float(negative_slope)))


@lowers(aten.prelu, keep_whole=True)
def prelu(g: Builder, x: Value, weight: Value) -> Value:
    if weight.size == 1 and weight.is_constant:
        return leaky_relu(g, x, weight.array().item())
    if not weight.is_constant:
        slope = weight.reshape(-1, *[1] * (x.rank - 2)) if x.rank else weight.reshape()
        return g.where(x < 0, x * slope, x)
    frame = Frame(x, [1], last=True)
    return frame.leave(g.op(ops.Prelu, frame.enter(x), weight))


@lowers(aten.sigmoid, aten.special_expit)
def sigmoid(g: Builder, x: Value) -> Value:
    return x.to(FLOAT).apply(ops.Sigmoid)


@lowers(aten.silu, keep_whole=True)
def silu(g: Builder, x: Value) -> Value:
    return x * sigmoid(g, x)


@lowers(aten.gelu)
def gelu(g: Builder, x: Value, approximate: str = "none") -> Value:
    """The two forms differ by less than 5e-4, which is below HTP's own error."""
    return x.apply(ops.Gelu)


@lowers(aten.hardsigmoid, keep_whole=True)
def hardsigmoid(g: Builder, x: Value) -> Value:
    return clamp(g, x / 6 + 0.5, 0, 1)


@lowers(aten.hardswish, keep_whole=True)
def hardswish(g: Builder, x: Value) -> Value:
    return x.apply(ops.HardSwish)


@lowers(aten.elu, role=Role.FLOAT)
def elu(g: Builder, x: Value, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Value:
    if input_scale == 1:
        return x.apply(ops.Elu, alpha=float(alpha)) * scale
    return (relu(g, x) + expm1(g, clamp(g, x, None, 0) * input_scale) * alpha) * scale


@lowers(aten.selu, role=Role.FLOAT)
def selu(g: Builder, x: Value) -> Value:
    return elu(g, x, *_SELU)


@lowers(aten.celu, role=Role.FLOAT)
def celu(g: Builder, x: Value, alpha: float = 1) -> Value:
    return elu(g, x, alpha, 1, 1 / alpha)


@lowers(aten.softplus, role=Role.FLOAT, keep_whole=True)
def softplus(g: Builder, x: Value, beta: float = 1, threshold: float = 20) -> Value:
    scaled = x * beta
    smooth = (relu(g, scaled) + log1p(g, exp(g, -abs_(g, scaled)))) / beta
    # Past 8, the curve and the line are the same number in fp16.
    return smooth if threshold >= 8 else g.where(scaled > threshold, x, smooth)


@lowers(aten.mish, role=Role.FLOAT, keep_whole=True)
def mish(g: Builder, x: Value) -> Value:
    grown = exp(g, clamp(g, x, -16.0, 5.0))
    ratio = grown * (grown + 2)  # tanh(softplus(x)) is ratio / (ratio + 2).
    return clamp(g, x, -16.0) * (ratio / (ratio + 2))


@lowers(aten.log_sigmoid, role=Role.FLOAT, keep_whole=True)
def log_sigmoid(g: Builder, x: Value) -> Value:
    return softplus(g, x, beta=-1)


@lowers(aten.threshold, role=Role.FLOAT)
def threshold(g: Builder, x: Value, limit: float, value: float) -> Value:
    return g.where(x <= limit, value, x)


@lowers(aten.hardshrink, role=Role.FLOAT)
def hardshrink(g: Builder, x: Value, limit: float = 0.5) -> Value:
    return g.where(abs_(g, x) <= limit, 0.0, x)


@lowers(aten.softshrink)
def softshrink(g: Builder, x: Value, limit: float = 0.5) -> Value:
    return x - clamp(g, x, -limit, limit)


@lowers(aten.glu)
def glu(g: Builder, x: Value, dim: int = -1) -> Value:
    half = x.shape[dim] // 2
    return x.narrow(dim, 0, half) * sigmoid(g, x.narrow(dim, half, half))


def _normalized(g: Builder, op: Operator, x: Value, dim: int) -> Value:
    if not x.rank:
        return _normalized(g, op, x.reshape(1), 0).reshape()
    frame = Frame(x, [dim], last=True)
    return frame.leave(g.op(op, frame.enter(x.to(FLOAT)), axis=frame.axis(dim)))


@lowers(aten.softmax.int, aten._softmax, aten.special_softmax)
def softmax(g: Builder, x: Value, dim: int, *_: Any, **__: Any) -> Value:
    return _normalized(g, ops.Softmax, x, dim)


@lowers(aten.log_softmax.int, aten._log_softmax, role=Role.FLOAT)
def log_softmax(g: Builder, x: Value, dim: int, *_: Any, **__: Any) -> Value:
    """HTP's own is wrong by a constant on rows that hold very negative numbers."""
    shifted = x - amax(g, x.to(FLOAT), [dim], keepdim=True)
    return shifted - log(g, total(g, exp(g, shifted), [dim], keepdim=True))
