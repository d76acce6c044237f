"""Reading elements by index."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from hexport.backend.frontend import Builder, Frame, Role, Value, aten, lowers
from hexport.backend.frontend.lowerings.shape import gather_along, take
from hexport.backend.ir import BOOL, ops

moves = partial(lowers, role=Role.MOVE)


def wrapped(g: Builder, index: Value, size: int) -> Value:
    """HTP reads zeros at a negative index, where PyTorch counts from the end."""
    index.tensor.limits = -size, size - 1
    return g.where(index < 0, index + size, index)


@moves(aten.index_select.default)
def index_select(g: Builder, x: Value, dim: int, index: Value) -> Value:
    if not x.rank:
        return x
    if index.is_constant:
        return take(g, x, dim, index.array())
    return gather_along(g, x, dim, index.reshape(-1))


@lowers(aten.embedding)
def embedding(g: Builder, weight: Value, index: Value, *_: Any) -> Value:
    return index_select(g, weight, 0, index).reshape(*index.shape, weight.shape[1])


def cropped_to(x: Value, index: Value, dim: int | None = None) -> Value:
    """An index may be smaller than the tensor that it addresses, along the other axes."""
    for axis, size in enumerate(index.shape):
        if axis != dim:
            x = x.narrow(axis, 0, size)
    return x


@moves(aten.gather.default)
def gather(g: Builder, x: Value, dim: int, index: Value, sparse_grad: bool = False) -> Value:
    if not x.rank or not index.rank:
        return gather(g, x.reshape(-1), 0, index.reshape(-1)).reshape(*index.shape)
    x = cropped_to(x, index, x.axis(dim))
    if index.compact().size == index.shape[dim]:
        return index_select(g, x, dim, index.compact().reshape(-1).expand(index.shape[dim]))
    frame = Frame(x, [dim])
    x, index = frame.enter(x), frame.enter(index)
    return frame.leave(g.op(ops.GatherElements, x, index, axis=frame.axis(dim)))


@moves(aten.take)
def take_flat(g: Builder, x: Value, index: Value) -> Value:
    return index_select(g, x.reshape(-1), 0, wrapped(g, index, x.size)).reshape(*index.shape)


class AdvancedIndex:
    """PyTorch's `x[i, :, j]`, as one flat index into the indexed axes merged at the front."""

    def __init__(self, g: Builder, x: Value, indices: Sequence[Value | None]) -> None:
        expanded: list[Value | None] = []
        for index in indices:
            if index is not None and index.dtype == BOOL:
                mask = index.array("a mask that picks elements")
                expanded += [g.constant(positions) for positions in mask.nonzero()]
            else:
                expanded.append(index)
        given = {axis: index for axis, index in enumerate(expanded) if index is not None}
        self.order = [*given, *(axis for axis in range(x.rank) if axis not in given)]
        self.indexed = [x.shape[axis] for axis in given]
        self.rest = [x.shape[axis] for axis in self.order[len(given) :]]
        self.flat = g.constant(0)
        for axis, index in given.items():
            self.flat = self.flat * x.shape[axis] + wrapped(g, index, x.shape[axis])
        # The index's axes replace the indexed ones if those are adjacent, and else come first.
        self.place = min(given) if max(given) - min(given) < len(given) else 0
        self.rows = x.permute(*self.order).reshape(math.prod(self.indexed), *self.rest)


@moves(aten.index.Tensor, aten._unsafe_index.Tensor)
def index(g: Builder, x: Value, indices: Sequence[Value | None]) -> Value:
    found = AdvancedIndex(g, x, indices)
    flat, rest, place = found.flat.compact(), found.rest, found.place
    picked = index_select(g, found.rows, 0, flat).movedim(0, place)
    picked = picked.reshape(*rest[:place], *flat.shape, *rest[place:])
    return picked.expand(*rest[:place], *found.flat.shape, *rest[place:])
