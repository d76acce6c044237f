"""Reductions, running sums and ranking."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from hexport.backend.frontend import Builder, Frame, Role, Unsupported, Value, aten, lowers
from hexport.backend.frontend.lowerings.arithmetic import abs_, clamp, power, sqrt
from hexport.backend.frontend.lowerings.shape import take
from hexport.backend.frontend.lowerings.transcendental import exp, log
from hexport.backend.ir import BOOL, FLOAT, INT, Operator, Tensor, ops

Dims = int | Sequence[int] | None

_LONGEST_RANKED = 2**15
"""Along a longer axis, HTP does not give the first of equal values."""


def axes_of(x: Value, dims: Dims) -> list[int]:
    """PyTorch reduces every axis when given none."""
    listed = [dims] if isinstance(dims, int) else dims or range(x.rank)
    return sorted({x.axis(dim) for dim in listed}) if x.rank else []


def _kept(x: Value, axes: Sequence[int], keepdim: bool) -> Value:
    return x if keepdim else x.squeeze(*axes)


def _reduce(g: Builder, op: Operator, x: Value, dims: Dims, keepdim: bool) -> Value:
    axes = axes_of(x, dims)
    full = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    x = x.compact()
    if long := [axis for axis in axes if x.shape[axis] > 1]:
        for batch in [long] if x.rank <= 4 else [[axis] for axis in long]:
            frame = Frame(x, batch)
            x, stored = frame.enter(x), sorted(frame.axis(axis) for axis in batch)
            x = frame.leave(g.op(op, x, axes=stored, keep_dims=True))
    return _kept(x.expand(*full), axes, keepdim)


def _fold(g: Builder, op: Operator, x: Value, dims: Dims, keepdim: bool) -> Value:
    """Combine halves until one element is left: exact for integers, unlike HTP's reductions."""
    axes = axes_of(x, dims)
    for axis in axes:
        while half := x.shape[axis] // 2:
            paired = x.narrow(axis, 0, half).combine(op, x.narrow(axis, half, half))
            odd = [x.narrow(axis, 2 * half, 1)] if x.shape[axis] % 2 else []
            x = g.concat([paired, *odd], axis)
    return _kept(x, axes, keepdim)


def _as(x: Value, dtype: torch.dtype | None) -> Value:
    return x if dtype is None else x.to(FLOAT if dtype.is_floating_point else INT)


@lowers(aten.sum.default, aten.sum.dim_IntList)
def total(g: Builder, x: Value, dims: Dims = (), keepdim: bool = False, dtype: Any = None) -> Value:
    x = _as(x, dtype)
    if x.dtype == INT:
        return _fold(g, ops.Add, x, dims, keepdim)
    copies = math.prod(x.shape[axis] // x.compact().shape[axis] for axis in axes_of(x, dims))
    return _reduce(g, ops.ReduceSum, x.to(INT) if x.dtype == BOOL else x, dims, keepdim) * copies


@lowers(aten.mean.default, aten.mean.dim)
def mean(g: Builder, x: Value, dims: Dims = (), keepdim: bool = False, dtype: Any = None) -> Value:
    return _reduce(g, ops.ReduceMean, x.to(FLOAT), dims, keepdim)


@lowers(aten.prod.default, aten.prod.dim_int, role=Role.FLOAT)
def prod(g: Builder, x: Value, dims: Dims = (), keepdim: bool = False, dtype: Any = None) -> Value:
    return _fold(g, ops.Multiply, _as(x, dtype), dims, keepdim)


@lowers(aten.amax, aten.max.default, role=Role.MOVE)
def amax(g: Builder, x: Value, dims: Dims = None, keepdim: bool = False) -> Value:
    if x.dtype == INT:
        return _fold(g, ops.Maximum, x, dims, keepdim)
    return _reduce(g, ops.ReduceMax, x.to(FLOAT), dims, keepdim)


@lowers(aten.amin, aten.min.default, role=Role.MOVE)
def amin(g: Builder, x: Value, dims: Dims = None, keepdim: bool = False) -> Value:
    if x.dtype == INT:
        return _fold(g, ops.Minimum, x, dims, keepdim)
    return _reduce(g, ops.ReduceMin, x.to(FLOAT), dims, keepdim)


def _counted(g: Builder, op: Operator, x: Value, dims: Dims, keepdim: bool) -> Value:
    x = x.to(BOOL)
    return x if dims == [] else _reduce(g, op, x.to(FLOAT), dims, keepdim) > 0


@lowers(aten.any.default, aten.any.dim, aten.any.dims, role=Role.FLOAT)
def any_(g: Builder, x: Value, dims: Dims = None, keepdim: bool = False) -> Value:
    return _counted(g, ops.ReduceMax, x, dims, keepdim)


@lowers(aten.all.default, aten.all.dim, aten.all.dims, role=Role.FLOAT)
def all_(g: Builder, x: Value, dims: Dims = None, keepdim: bool = False) -> Value:
    return _counted(g, ops.ReduceMin, x, dims, keepdim)


def _position(g: Builder, largest: bool, x: Value, dim: int | None, keepdim: bool) -> Value:
    if dim is None or not x.rank:
        flat = _position(g, largest, x.reshape(-1), 0, keepdim=False)
        return flat.reshape(*[1] * (x.rank if keepdim else 0))
    if x.dtype != FLOAT:  # Integers past 2048 would tie in fp16; a match with the extreme cannot.
        x, largest = x.eq((amax if largest else amin)(g, x, dim, True)).to(FLOAT), True
    if x.shape[dim] > _LONGEST_RANKED:
        return _kept(_position_by_halves(g, largest, x, dim), [dim], keepdim)
    frame = Frame(x, [dim], last=True)
    rows, axis = frame.enter(x), frame.axis(dim)
    found = g.op(ops.Argmax if largest else ops.Argmin, rows, axis=axis, keep_dims=True)
    return _kept(frame.leave(found), [dim], keepdim)


def _position_by_halves(g: Builder, largest: bool, x: Value, dim: int) -> Value:
    half = x.shape[dim] // 2
    parts = x.narrow(dim, 0, half), x.narrow(dim, half, x.shape[dim] - half)
    first, second = (_position(g, largest, part, dim, True) for part in parts)
    a, b = ((amax if largest else amin)(g, part, dim, True) for part in parts)
    return g.where(b > a if largest else b < a, second + half, first)


@lowers(aten.argmax)
def argmax(g: Builder, x: Value, dim: int | None = None, keepdim: bool = False) -> Value:
    return _position(g, True, x, dim, keepdim)


@lowers(aten.argmin)
def argmin(g: Builder, x: Value, dim: int | None = None, keepdim: bool = False) -> Value:
    return _position(g, False, x, dim, keepdim)


@lowers(aten.max.dim, role=Role.MOVE)
def max_with_index(g: Builder, x: Value, dim: int, keepdim: bool = False) -> tuple[Value, Value]:
    return amax(g, x, dim, keepdim), argmax(g, x, dim, keepdim)


@lowers(aten.min.dim, role=Role.MOVE)
def min_with_index(g: Builder, x: Value, dim: int, keepdim: bool = False) -> tuple[Value, Value]:
    return amin(g, x, dim, keepdim), argmin(g, x, dim, keepdim)


@lowers(aten.topk, role=Role.MOVE)
def topk(
    g: Builder, x: Value, k: int, dim: int = -1, largest: bool = True, ordered: bool = True
) -> list[Value]:
    if x.dtype != FLOAT:
        raise Unsupported("HTP ranks integers in fp16, where large ones tie")
    if not x.rank:
        return [x, g.constant(0)]
    frame, direction = Frame(x, [dim], last=True), 1 if largest else -1
    rows = frame.enter(x * direction).stored()
    results = [Tensor((*rows.shape[:-1], k), dtype) for dtype in (FLOAT, INT)]
    values, indices = (frame.leave(g.value(t)) for t in g.emit_many(ops.TopK, [rows], results, k=k))
    return [values * direction, indices]


@lowers(aten.sort.default, role=Role.MOVE)
def sort(g: Builder, x: Value, dim: int = -1, descending: bool = False) -> list[Value]:
    return topk(g, x, x.shape[dim] if x.rank else 1, dim, descending)


@lowers(aten.cumsum.default, role=Role.FLOAT)
def cumsum(g: Builder, x: Value, dim: int, dtype: Any = None) -> Value:
    counts, (x,) = x.dtype == BOOL, _as(x, dtype).promoted(at_least=INT)
    if not x.rank:
        return x
    if x.dtype == INT and not counts:  # HTP's own rounds integers to 24 bits.
        size = x.shape[dim]
        for shift in (2**step for step in range((size - 1).bit_length())):
            later = x.narrow(dim, shift, size - shift) + x.narrow(dim, 0, size - shift)
            x = g.concat([x.narrow(dim, 0, shift), later], dim)
        return x
    frame = Frame(x, [dim])
    params: dict[str, Any] = {"axis": frame.axis(dim), "exclusive": False, "reverse": False}
    return frame.leave(g.op(ops.CumulativeSum, frame.enter(x), **params))


@lowers(aten.var.correction, role=Role.FLOAT)
def var(
    g: Builder, x: Value, dims: Dims = None, correction: float | None = None, keepdim: bool = False
) -> Value:
    count = math.prod(x.shape[axis] for axis in axes_of(x, dims))
    freedom = count - (1 if correction is None else correction)
    if freedom <= 0:
        raise Unsupported("the variance has no degrees of freedom, and HTP has no NaN")
    centred = x - mean(g, x, dims, keepdim=True)
    return mean(g, centred * centred, dims, keepdim) * (count / freedom)


@lowers(aten.var.dim, role=Role.FLOAT)
def var_dim(
    g: Builder, x: Value, dims: Dims, unbiased: bool = True, keepdim: bool = False
) -> Value:
    return var(g, x, dims, unbiased, keepdim)


@lowers(aten.std.correction, role=Role.FLOAT)
def std(g: Builder, x: Value, *arguments: Any, **options: Any) -> Value:
    return sqrt(g, var(g, x, *arguments, **options))


@lowers(aten.var_mean.correction, role=Role.FLOAT)
def var_mean(
    g: Builder, x: Value, dims: Dims = None, correction: float | None = None, keepdim: bool = False
) -> tuple[Value, Value]:
    return var(g, x, dims, correction, keepdim), mean(g, x, dims, keepdim)


@lowers(aten.logsumexp.default, role=Role.FLOAT)
def logsumexp(g: Builder, x: Value, dims: Dims, keepdim: bool = False) -> Value:
    peak = amax(g, x.to(FLOAT), dims, keepdim=True)
    result = log(g, total(g, exp(g, x - peak), dims, keepdim=True)) + peak
    return _kept(result, axes_of(x, dims), keepdim)


@lowers(aten.linalg_vector_norm, role=Role.FLOAT, keep_whole=True)
def vector_norm(
    g: Builder, x: Value, order: float = 2, dims: Dims = None, keepdim: bool = False, **_: Any
) -> Value:
    size = abs_(g, x)
    if math.isinf(order):
        return (amax if order > 0 else amin)(g, size, dims, keepdim)
    if order in (0, 1):
        return total(g, size if order else x.ne(0).to(FLOAT), dims, keepdim)
    if order < 0:
        raise Unsupported("a norm of negative order divides by zero, and HTP has no infinity")
    if order == 2:
        return sqrt(g, total(g, x * x, dims, keepdim))
    # Dividing by the largest element first keeps the powers within fp16.
    peak = clamp(g, amax(g, size, dims, keepdim=True), 2.0**-14)
    powers = total(g, power(g, size / peak, order), dims, keepdim=True)
    return _kept(power(g, powers, 1 / order) * peak, axes_of(x, dims), keepdim)


@lowers(aten._cdist_forward, aten.cdist, role=Role.FLOAT)
def cdist(g: Builder, x: Value, y: Value, order: float = 2, mode: Any = None) -> Value:
    return vector_norm(g, x.unsqueeze(-2) - y.unsqueeze(-3), order, -1)


@lowers(aten._pdist_forward, aten.pdist, role=Role.FLOAT)
def pdist(g: Builder, x: Value, order: float = 2) -> Value:
    first, second = (take(g, x, 0, rows) for rows in np.triu_indices(x.shape[0], 1))
    return vector_norm(g, first - second, order, -1)
