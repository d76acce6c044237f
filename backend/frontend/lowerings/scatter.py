"""Writing elements by index."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from hexport.backend.frontend import Builder, Frame, Operand, Role, Unsupported, Value, aten, lowers
from hexport.backend.frontend.layout import inverse
from hexport.backend.frontend.lowerings.indexing import AdvancedIndex, cropped_to, wrapped
from hexport.backend.frontend.lowerings.linear import matmul
from hexport.backend.frontend.lowerings.padding import pad_axis
from hexport.backend.frontend.lowerings.reduction import total
from hexport.backend.frontend.lowerings.shape import take
from hexport.backend.ir import BOOL, INT, ops, resized

_LARGEST_ONE_HOT = 1 << 22


def _one_hot(g: Builder, index: Value, size: int, dtype: np.dtype[Any]) -> Value:
    """HTP cannot add while it scatters, so sums go through a table of which goes where."""
    if index.size * size > _LARGEST_ONE_HOT:
        raise Unsupported("HTP cannot add while it scatters, and this is too large to work around")
    return index.unsqueeze(-1).eq(g.constant(np.arange(size))).to(INT if dtype == BOOL else dtype)


def put_along(g: Builder, x: Value, dim: int, index: Value, rows: Value, add: bool) -> Value:
    """`x[..., index, ...] = rows`, or `+=`, for a flat index with no negative entry."""
    size = x.shape[dim]
    if index.is_constant and not add:
        positions = np.arange(size)
        positions[index.array()] = size + np.arange(index.size)
        return _mixed(g, x, rows, dim, positions)
    if index.size == 1 and not add:  # A cache's usual update: a select is faster than a scatter.
        here = g.constant(np.arange(size)).eq(index)
        here = here.reshape(size, *[1] * (x.rank - 1 - x.axis(dim)))
        return g.where(here, rows, x)
    moved = x.movedim(dim, 0)
    table, rows = moved.reshape(size, -1), rows.movedim(dim, 0).reshape(index.size, -1)
    if add:
        result = table + matmul(g, _one_hot(g, index, size, x.dtype).transpose(), rows)
    else:
        result = g.op(ops.ScatterNd, table, index.reshape(-1, 1), rows)
    return result.reshape(*moved.shape).movedim(0, dim)


def _mixed(g: Builder, x: Value, rows: Value, dim: int, positions: Any) -> Value:
    """Take from `x`, or from `rows` at positions past its end."""
    size = x.shape[dim]
    stretches = np.split(positions, np.flatnonzero(np.diff(positions >= size)) + 1)
    if len(stretches) > 3:
        return take(g, g.concat([x, rows], dim), dim, positions)
    parts = [take(g, x, dim, s) if s[0] < size else take(g, rows, dim, s - size) for s in stretches]
    return g.concat(parts, dim)


@lowers(aten.index_put.default, aten._unsafe_index_put)
def index_put(
    g: Builder, x: Value, indices: Sequence[Value | None], values: Value, accumulate: bool = False
) -> Value:
    mask = indices[-1]
    if mask is not None and mask.dtype == BOOL and values.size == 1 and not any(indices[:-1]):
        mask = mask.reshape(*mask.shape, *[1] * (x.rank - mask.rank - len(indices) + 1))
        return g.where(mask, x + values.reshape() if accumulate else values.reshape(), x)
    found = AdvancedIndex(g, x, indices)
    flat, before, after = found.flat, found.rest[: found.place], found.rest[found.place :]
    if not flat.size:
        return x
    shape = (*before, *flat.shape, *after)
    values = values.reshape(*values.shape[max(values.rank - len(shape), 0) :]).expand(*shape)
    rows = values.reshape(*before, flat.size, *after).movedim(found.place, 0)
    result = put_along(g, found.rows, 0, flat.reshape(-1), rows, accumulate)
    return result.reshape(*found.indexed, *found.rest).permute(*inverse(found.order))


def _write(g: Builder, x: Value, dim: int, index: Value, source: Value, add: bool) -> Value:
    if not index.size:
        return x
    if not x.rank:
        return _write(g, x.reshape(1), 0, index, source.reshape(-1), add).reshape()
    source = source.reshape(*resized(x.shape, x.axis(dim), index.size))
    return put_along(g, x, dim, wrapped(g, index.reshape(-1), x.shape[dim]), source, add)


@lowers(aten.index_copy.default, keep_whole=True)
def index_copy(g: Builder, x: Value, dim: int, index: Value, source: Value) -> Value:
    return _write(g, x, dim, index, source, add=False)


@lowers(aten.index_add.default)
def index_add(g: Builder, x: Value, dim: int, index: Value, source: Value, alpha: Any = 1) -> Value:
    return _write(g, x, dim, index, source * alpha, add=True)


@lowers(aten.slice_scatter)
def slice_scatter(
    g: Builder,
    x: Value,
    src: Value,
    dim: int = 0,
    start: Any = None,
    end: Any = None,
    step: Any = 1,
) -> Value:
    index = g.constant(np.arange(x.shape[dim])[start:end:step])
    return index_copy(g, x, dim, index, src.to(x.dtype))


@lowers(aten.select_scatter)
def select_scatter(g: Builder, x: Value, source: Value, dim: int, index: int) -> Value:
    return index_copy(g, x, dim, g.constant([index]), source.to(x.dtype).unsqueeze(dim))


def _scatter(g: Builder, x: Value, dim: int, index: Value, source: Operand, add: bool) -> Value:
    if not index.size:
        return x
    if not x.rank or not index.rank:
        flat = source.reshape(-1) if isinstance(source, Value) else source
        return _scatter(g, x.reshape(-1), 0, index.reshape(-1), flat, add).reshape(*x.shape)
    dim = x.axis(dim)
    source = cropped_to(source, index) if isinstance(source, Value) else g.constant(source)
    source, corner = source.to(x.dtype).expand(*index.shape), cropped_to(x, index, dim)
    if add:
        spread = _one_hot(g, index, x.shape[dim], x.dtype) * source.unsqueeze(-1)
        written = corner + total(g, spread, dim).movedim(-1, dim)
    else:
        frame = Frame(corner, [dim])
        operands = (frame.enter(value) for value in (corner, index, source))
        written = frame.leave(g.op(ops.ScatterElements, *operands, axis=frame.axis(dim)))
    inside = g.constant(True).expand(*written.shape)
    for axis, size in enumerate(x.shape):
        missing = size - written.shape[axis]
        written, inside = (pad_axis(g, value, axis, 0, missing) for value in (written, inside))
    return g.where(inside, written, x)


@lowers(aten.scatter.src, aten.scatter.value)
def scatter(g: Builder, x: Value, dim: int, index: Value, source: Operand) -> Value:
    return _scatter(g, x, dim, index, source, add=False)


@lowers(aten.scatter_add.default, role=Role.FLOAT)
def scatter_add(g: Builder, x: Value, dim: int, index: Value, source: Value) -> Value:
    return _scatter(g, x, dim, index, source, add=True)
