"""Comparisons, logic and selection."""

import math
from functools import partial

import numpy as np
import torch

from hexport.backend.frontend import Builder, Operand, Role, Unsupported, Value, aten, lowers
from hexport.backend.ir import BOOL, FLOAT, HALF_MAX, Operator, ops

exact = partial(lowers, role=Role.FLOAT)


def is_minus_infinity(g: Builder, x: Value) -> Value:
    """Traces a mask back to where it was made: there it is small, and still exactly infinite."""
    if x.is_constant:
        return x <= -math.inf
    if x.tensor in g.finite:  # In fp16, its -inf could not be told from its finfo.min anyway.
        return g.constant(False).expand(*x.shape)
    node = g.producers.get(x.tensor)
    if node is None or not x.layout.is_dense or x.layout.repeats:
        return x <= -math.inf
    operands = [g.value(tensor) for tensor in node.inputs]
    if node.op in (ops.Cast, ops.Reshape):
        if operands[0].dtype != FLOAT:
            return g.constant(False).expand(*x.shape)
        return is_minus_infinity(g, operands[0]).reshape(*x.shape)
    if node.op is ops.Add:
        found = is_minus_infinity(g, operands[0]) | is_minus_infinity(g, operands[1])
    elif node.op is ops.Select:
        chosen, otherwise = (is_minus_infinity(g, value) for value in operands[1:])
        found = operands[0] & chosen | ~operands[0] & otherwise
    elif node.op in (ops.MatMul, ops.FullyConnected, ops.Multiply, ops.Tanh):
        found = g.constant(False)
    else:
        return x <= -math.inf
    return found.expand(*x.tensor.shape).reshape(*x.shape)


@exact(aten.eq.Tensor, aten.eq.Scalar)
def eq(g: Builder, x: Value, y: Operand) -> Value:
    if isinstance(y, Value) or y >= -HALF_MAX or x.dtype != FLOAT:
        return x.eq(y)
    # Only masks are compared with such a number here, and fp16 has one value for all of them.
    is_decomposed_softmax = y == -math.inf and x.tensor not in g.finite
    return is_minus_infinity(g, x) if is_decomposed_softmax else x <= y


@exact(aten.ne.Tensor, aten.ne.Scalar)
def ne(g: Builder, x: Value, y: Operand) -> Value:
    return x.ne(y) if isinstance(y, Value) or y >= -HALF_MAX else ~eq(g, x, y)


@exact(aten.lt.Tensor, aten.lt.Scalar, aten.less.Tensor)
def lt(g: Builder, x: Value, y: Operand) -> Value:
    return x < y


@exact(aten.le.Tensor, aten.le.Scalar, aten.less_equal.Tensor)
def le(g: Builder, x: Value, y: Operand) -> Value:
    return x <= y


@exact(aten.gt.Tensor, aten.gt.Scalar, aten.greater.Tensor)
def gt(g: Builder, x: Value, y: Operand) -> Value:
    return x > y


@exact(aten.ge.Tensor, aten.ge.Scalar, aten.greater_equal.Tensor)
def ge(g: Builder, x: Value, y: Operand) -> Value:
    return x >= y


@exact(aten.isnan, aten.isinf)
def is_not_finite(g: Builder, x: Value) -> Value:
    if x.dtype == FLOAT:
        raise Unsupported("HTP cannot tell infinity, NaN and a large number apart")
    return x.ne(x)


@exact(aten.logical_and)
def logical_and(g: Builder, x: Value, y: Value) -> Value:
    return x & y


@exact(aten.logical_or)
def logical_or(g: Builder, x: Value, y: Value) -> Value:
    return x | y


@exact(aten.logical_xor)
def logical_xor(g: Builder, x: Value, y: Value) -> Value:
    return x ^ y


@exact(aten.logical_not)
def logical_not(g: Builder, x: Value) -> Value:
    return ~x


def _bitwise(g: Builder, op: Operator, x: Value, y: Operand) -> Value:
    if g.expected.dtype != torch.bool:
        raise Unsupported("HTP has bitwise operators for bool only")
    return x.combine(op, y)


@exact(aten.bitwise_and.Tensor, aten.bitwise_and.Scalar, aten.__and__.Tensor)
def bitwise_and(g: Builder, x: Value, y: Operand) -> Value:
    return _bitwise(g, ops.And, x, y)


@exact(aten.bitwise_or.Tensor, aten.bitwise_or.Scalar, aten.__or__.Tensor)
def bitwise_or(g: Builder, x: Value, y: Operand) -> Value:
    return _bitwise(g, ops.Or, x, y)


@exact(aten.bitwise_xor.Tensor, aten.bitwise_xor.Scalar, aten.__xor__.Tensor)
def bitwise_xor(g: Builder, x: Value, y: Operand) -> Value:
    return _bitwise(g, ops.Xor, x, y)


@exact(aten.bitwise_not)
def bitwise_not(g: Builder, x: Value) -> Value:
    return ~x if x.dtype == BOOL else -1 - x


@lowers(aten.where.self, aten.where.ScalarSelf, aten.where.ScalarOther, aten.where.Scalar)
def where(g: Builder, condition: Value, chosen: Operand, otherwise: Operand) -> Value:
    return g.where(condition, chosen, otherwise)


@lowers(aten.masked_fill.Scalar, aten.masked_fill.Tensor)
def masked_fill(g: Builder, x: Value, mask: Value, value: Operand) -> Value:
    return g.where(mask, g.constant(value).to(x.dtype), x)


@lowers(aten.tril)
def tril(g: Builder, x: Value, diagonal: int = 0) -> Value:
    return g.where(g.constant(np.tri(x.shape[-2], x.shape[-1], diagonal, dtype=bool)), x, False)


@lowers(aten.triu)
def triu(g: Builder, x: Value, diagonal: int = 0) -> Value:
    return g.where(g.constant(np.tri(x.shape[-2], x.shape[-1], diagonal - 1, dtype=bool)), False, x)
