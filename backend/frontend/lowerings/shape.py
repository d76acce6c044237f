"""Operators that rearrange or repeat elements. Most only change a value's layout."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import executorch.exir.passes.dim_order_ops_registry  # noqa: F401 - defines the operators
import numpy as np
import torch

from hexport.backend.frontend import Builder, Frame, Role, Unsupported, Value, aten, lowers
from hexport.backend.ir import INT, ops, resized

moves = partial(lowers, role=Role.MOVE)
_MOST_SLICES, _MOST_SLICES_ROUND_ONE = 4, 17


@moves(
    aten.view.default, aten.view_copy.default, aten._unsafe_view, aten.reshape, aten.view_as,
    aten.reshape_as, aten.flatten.using_ints, aten.unflatten.int, aten.ravel,
)  # fmt: skip
def reshape(g: Builder, x: Value, *_: Any) -> Value:
    return x.reshape(*g.expected.shape)


@moves(
    aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims,
    aten.squeeze_copy.default, aten.squeeze_copy.dim, aten.squeeze_copy.dims,
)  # fmt: skip
def squeeze(g: Builder, x: Value, dims: int | Sequence[int] | None = None) -> Value:
    chosen = range(x.rank) if dims is None else [dims] if isinstance(dims, int) else dims
    return x.squeeze(*(dim for dim in chosen if x.rank and x.shape[dim] == 1))


@moves(aten.unsqueeze, aten.unsqueeze_copy)
def unsqueeze(g: Builder, x: Value, dim: int) -> Value:
    return x.unsqueeze(dim)


@moves(
    aten.alias, aten.alias_copy, aten.clone, aten.contiguous, aten.detach, aten.detach_copy,
    aten.lift_fresh_copy, aten.positive, torch.ops.dim_order_ops._clone_dim_order,
)  # fmt: skip
def identity(g: Builder, x: Value, **_: Any) -> Value:
    return x


@moves(aten.view_as_real, aten.view_as_real_copy, aten.view_as_complex, aten.view_as_complex_copy)
def same_memory(g: Builder, x: Value) -> Value:
    """A complex input or output of a delegate is a real one, with a last axis of two."""
    return x


@moves(aten.dropout, aten.feature_dropout, aten.alpha_dropout, aten.feature_alpha_dropout)
def dropout(g: Builder, x: Value, p: float, train: bool) -> Value:
    if train and p:
        raise Unsupported("dropout in training mode is random")
    return x


@moves(
    aten._to_copy, aten.to.dtype, aten.to.dtype_layout, aten.to.device, aten.to.other,
    aten.type_as, torch.ops.dim_order_ops._to_dim_order_copy,
)  # fmt: skip
def cast(g: Builder, x: Value, *_: Any, **__: Any) -> Value:
    """Every result is cast to the type that PyTorch expects, so there is nothing to add."""
    return x


@moves(aten.permute, aten.permute_copy)
def permute(g: Builder, x: Value, dims: Sequence[int]) -> Value:
    return x.permute(*dims)


@moves(aten.transpose.int, aten.transpose_copy.int, aten.swapaxes, aten.swapdims, aten.mT.default)
def transpose(g: Builder, x: Value, first: int = -2, second: int = -1) -> Value:
    return x.transpose(first, second)


@moves(aten.t, aten.t_copy, aten.numpy_T)
def reverse_axes(g: Builder, x: Value) -> Value:
    return x.permute(*reversed(range(x.rank)))


@moves(aten.movedim.int)
def movedim(g: Builder, x: Value, source: int, destination: int) -> Value:
    return x.movedim(source, destination) if x.rank else x


@moves(aten.expand, aten.expand_copy, aten.expand_as, aten.broadcast_to)
def expand(g: Builder, x: Value, *_: Any, **__: Any) -> Value:
    return x.expand(*g.expected.shape)


@lowers(aten.copy.default, aten.fill.Tensor)
def copy(g: Builder, x: Value, source: Value, non_blocking: bool = False) -> Value:
    return source.expand(*x.shape)


@moves(aten.repeat, aten.tile)
def repeat(g: Builder, x: Value, repeats: Sequence[int]) -> Value:
    shape = g.expected.shape
    for dim, size in enumerate((x := x.expand(*[1] * (len(shape) - x.rank), *x.shape)).shape):
        x = _repeated(x, dim, dim, shape[dim] // size)
    return x


def _repeated(x: Value, dim: int, new_dim: int, times: int) -> Value:
    spread = x.unsqueeze(new_dim)
    spread = spread.expand(*resized(spread.shape, new_dim, times))
    return spread.reshape(*resized(x.shape, dim, x.shape[dim] * times))


@moves(aten.repeat_interleave.self_int)
def repeat_interleave(g: Builder, x: Value, times: int, dim: int | None = None, **_: Any) -> Value:
    if dim is None or not x.rank:
        x, dim = x.reshape(-1), 0
    return _repeated(x, x.axis(dim), x.axis(dim) + 1, times)


@moves(aten.slice.Tensor, aten.slice_copy.Tensor)
def slice_(
    g: Builder, x: Value, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Value:
    kept = range(x.shape[dim])[start:end:step]
    return x.narrow(dim, kept.start, len(kept), step)


@moves(aten.narrow.default, aten.narrow_copy)
def narrow(g: Builder, x: Value, dim: int, start: int, length: int) -> Value:
    return x.narrow(dim, start % x.shape[dim], length)


@moves(aten.select.int, aten.select_copy.int)
def select(g: Builder, x: Value, dim: int, index: int) -> Value:
    return x.select(dim, index)


@moves(
    aten.split.Tensor, aten.split_copy.Tensor, aten.split_with_sizes, aten.split_with_sizes_copy,
    aten.chunk, aten.unsafe_chunk, aten.unsafe_split.Tensor, aten.tensor_split.sections,
)  # fmt: skip
def split(g: Builder, x: Value, _: Any, dim: int = 0) -> list[Value]:
    lengths = [piece.shape[dim] for piece in g.expected]
    return [
        x.narrow(dim, sum(lengths[:index]), length) if length else g.constant(np.empty(piece.shape))
        for index, (length, piece) in enumerate(zip(lengths, g.expected, strict=True))
    ]


@moves(aten.unbind.int, aten.unbind_copy.int)
def unbind(g: Builder, x: Value, dim: int = 0) -> list[Value]:
    return [x.select(dim, index) for index in range(x.shape[dim])]


@lowers(aten.cat.default, aten.concat.default, aten.concatenate.default)
def cat(g: Builder, tensors: Sequence[Value], dim: int = 0) -> Value:
    return g.concat(tensors, dim)


@lowers(aten.stack)
def stack(g: Builder, tensors: Sequence[Value], dim: int = 0) -> Value:
    return g.concat([tensor.unsqueeze(dim) for tensor in tensors], dim)


def gather_along(g: Builder, x: Value, dim: int, index: Value) -> Value:
    """`x[..., index, ...]`, for a flat index with no negative entry."""
    frame = Frame(x, [dim])
    return frame.leave(g.op(ops.Gather, frame.enter(x), index, axis=np.int32(frame.axis(dim))))


def take(g: Builder, x: Value, dim: int, indices: Any) -> Value:
    """Pick positions that are known now. A few slices are cheaper than a gather."""
    indices = np.asarray(indices, INT).ravel()
    steps = set(np.diff(indices).tolist())
    if len(steps) == 1 and min(steps) > 0:
        return x.narrow(dim, int(indices[0]), len(indices), min(steps))
    stretches = np.split(indices, np.flatnonzero(np.diff(indices) != 1) + 1)
    is_mostly_one = 2 * max(map(len, stretches)) > len(indices) > 32
    if len(stretches) > (_MOST_SLICES_ROUND_ONE if is_mostly_one else _MOST_SLICES):
        return gather_along(g, x, dim, g.constant(indices))
    return g.concat([x.narrow(dim, int(stretch[0]), len(stretch)) for stretch in stretches], dim)


@moves(aten.flip)
def flip(g: Builder, x: Value, dims: Sequence[int]) -> Value:
    for dim in dims if x.rank else ():
        x = take(g, x, dim, np.arange(x.shape[dim])[::-1])
    return x


@moves(aten.roll, keep_whole=True)
def roll(g: Builder, x: Value, shifts: Sequence[int], dims: Sequence[int] = ()) -> Value:
    if not dims:
        return roll(g, x.reshape(-1), shifts, [0]).reshape(*x.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        x = take(g, x, dim, np.roll(np.arange(x.shape[dim]), shift))
    return x


@moves(aten.unfold, aten.unfold_copy)
def unfold(g: Builder, x: Value, dim: int, size: int, step: int) -> Value:
    if not x.rank:
        return x.reshape(1)
    dim = x.axis(dim)
    windows = torch.arange(x.shape[dim]).unfold(0, size, step)
    picked = take(g, x, dim, windows).reshape(*x.shape[:dim], *windows.shape, *x.shape[dim + 1 :])
    return picked.movedim(dim + 1, -1)


@moves(aten.diagonal.default, aten.diagonal_copy)
def diagonal(g: Builder, x: Value, offset: int = 0, first: int = 0, second: int = 1) -> Value:
    pair = x.axis(first), x.axis(second)
    x = x.permute(*(axis for axis in range(x.rank) if axis not in pair), *pair)
    positions = np.arange(math.prod(x.shape[-2:])).reshape(x.shape[-2:]).diagonal(offset)
    return take(g, x.reshape(*x.shape[:-2], -1), -1, positions)


@moves(aten.as_strided_copy)
def as_strided(g: Builder, x: Value, size: Any, stride: Any, offset: int | None = None) -> Value:
    positions = torch.arange(x.size).as_strided(size, stride, offset)
    return take(g, x.reshape(-1), 0, positions).reshape(*size)


@moves(aten.pixel_shuffle, keep_whole=True)
def pixel_shuffle(g: Builder, x: Value, factor: int) -> Value:
    channels, height, width = g.expected.shape[-3:]
    blocks = x.reshape(-1, channels, factor, factor, *x.shape[-2:]).permute(0, 1, 4, 2, 5, 3)
    return blocks.reshape(*x.shape[:-3], channels, height, width)


@moves(aten.pixel_unshuffle, keep_whole=True)
def pixel_unshuffle(g: Builder, x: Value, factor: int) -> Value:
    height, width = g.expected.shape[-2:]
    blocks = x.reshape(-1, x.shape[-3], height, factor, width, factor).permute(0, 1, 3, 5, 2, 4)
    return blocks.reshape(*g.expected.shape)


@moves(aten.channel_shuffle)
def channel_shuffle(g: Builder, x: Value, groups: int) -> Value:
    return x.reshape(x.shape[0], groups, -1, *x.shape[2:]).transpose(1, 2).reshape(*x.shape)
