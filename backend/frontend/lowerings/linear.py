"""Matrix products."""

import math
from collections.abc import Sequence

import numpy as np

from hexport.backend.frontend import Builder, Frame, Value, aten, lowers
from hexport.backend.frontend.lowerings.reduction import total
from hexport.backend.ir import FLOAT, ops


def bias_or_zeros(g: Builder, bias: Value | None, channels: int) -> Value:
    return g.constant(np.zeros(channels, FLOAT)) if bias is None else bias.expand(channels)


@lowers(aten.linear, keep_whole=True)
def linear(g: Builder, x: Value, weight: Value, bias: Value | None = None) -> Value:
    if not weight.is_constant or weight.rank != 2 or x.dtype != FLOAT:
        product = matmul(g, x, weight.transpose() if weight.rank > 1 else weight)
        return product if bias is None else product + bias
    if bias is not None and not (bias.is_constant and bias.rank <= 1):
        return linear(g, x, weight) + bias
    if x.rank == 1:
        return linear(g, x.unsqueeze(0), weight, bias).squeeze(0)
    frame, bias = Frame(x, [-1], last=True), bias_or_zeros(g, bias, weight.shape[0])
    return frame.leave(g.op(ops.FullyConnected, frame.enter(x), weight, bias))


def _constant_matrix(x: Value) -> Value | None:
    matrix = x.compact()
    if x.is_constant and math.prod(matrix.shape[:-2]) == 1:
        return matrix.reshape(*matrix.shape[-2:]).expand(*x.shape[-2:])
    return None


def _operand(x: Value, batch: Sequence[int]) -> tuple[Value, bool]:
    """The matrices under at most two batch axes, and whether MatMul is to transpose them."""
    rows, columns = x.shape[-2:]
    if len(batch) > 2:
        x = x.expand(*batch, rows, columns).reshape(-1, batch[-1], rows, columns)
    else:
        x = x.reshape(*[1] * (len(batch) + 2 - x.rank), *x.shape)
    if not x.is_constant and not x.layout.is_dense and x.transpose().layout.is_dense:
        return x.transpose(), True
    return x, False


@lowers(aten.matmul, keep_whole=True)
@lowers(aten.mm, aten.bmm, aten.mv, aten.dot)
def matmul(g: Builder, a: Value, b: Value) -> Value:
    if b.rank == 1:
        return matmul(g, a, b.unsqueeze(1)).squeeze(-1)
    if a.rank == 1:
        return matmul(g, a.unsqueeze(0), b).squeeze(-2)
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    shape = (*batch, a.shape[-2], b.shape[-1])
    if a.shape[-1] == 1:
        return a * b
    if a.dtype != FLOAT:
        return total(g, a.unsqueeze(-1) * b.unsqueeze(-3), -2)
    if weight := _constant_matrix(b):
        return linear(g, a, weight.transpose()).expand(*shape)
    if weight := _constant_matrix(a):
        return linear(g, b.transpose(), weight).transpose().expand(*shape)
    (a, flip_a), (b, flip_b) = _operand(a, batch), _operand(b, batch)
    return g.op(ops.MatMul, a, b, transpose_in0=flip_a, transpose_in1=flip_b).reshape(*shape)


@lowers(aten.addmm, aten.baddbmm, aten.addmv)
def addmm(g: Builder, bias: Value, a: Value, b: Value, beta: float = 1, alpha: float = 1) -> Value:
    if beta == alpha == 1 and b.rank == 2:
        return linear(g, a, b.transpose(), bias)
    product = matmul(g, a, b) * alpha
    return product + bias * beta if beta else product


@lowers(aten.outer)
def outer(g: Builder, a: Value, b: Value) -> Value:
    return a.unsqueeze(1) * b
