"""The tensor-like object that lowerings compute with."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Union

import numpy as np

from hexport.backend.errors import Unsupported
from hexport.backend.frontend.layout import Layout, Run, inverse, joined
from hexport.backend.ir.encoding import Array
from hexport.backend.ir.graph import BOOL, FLOAT, Shape, Tensor

if TYPE_CHECKING:
    from hexport.backend.frontend.builder import Builder

Operand = Union["Value", float]
WORTH_SCANNING = 1 << 20
"""Larger constants are not searched for repeats."""


@dataclass(frozen=True, eq=False)
class Value:
    """A view of a stored tensor, with PyTorch's axes. Views emit nothing until `stored`."""

    builder: Builder
    tensor: Tensor
    layout: Layout

    @property
    def shape(self) -> Shape:
        return self.layout.shape

    @property
    def rank(self) -> int:
        return len(self.layout.axes)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        """FLOAT, INT or BOOL: HTP has one type of each kind."""
        return self.tensor.dtype

    @property
    def is_constant(self) -> bool:
        return self.tensor.data is not None

    @property
    def scalar(self) -> float | None:
        """The number that fills a constant of one value."""
        data = self.tensor.data
        if data is None or not 0 < data.size <= WORTH_SCANNING or (data != data.flat[0]).any():
            return None
        return data.flat[0].item()

    def array(self, role: str = "an operand") -> Array:
        """The elements of a constant. Refuses the node if `role` is only known at run time."""
        if not self.is_constant:
            raise Unsupported(f"HTP needs {role} to be constant")
        data = self.reshape(self.size).stored().data
        assert data is not None
        return data.reshape(self.shape)

    def stored(self) -> Tensor:
        """A tensor of this shape that holds the elements in logical order."""
        return self.builder.store(self)

    def axis(self, dim: int) -> int:
        return dim % max(self.rank, 1)

    def permute(self, *order: int) -> Value:
        return replace(self, layout=self.layout.permute(order))

    def transpose(self, first: int = -2, second: int = -1) -> Value:
        order = list(range(self.rank))
        if order:
            order[first], order[second] = order[second], order[first]
        return self.permute(*order)

    def movedim(self, source: int, destination: int) -> Value:
        order = list(range(self.rank))
        order.insert(self.axis(destination), order.pop(source))
        return self.permute(*order)

    def reshape(self, *shape: int) -> Value:
        if -1 in shape:
            shape = tuple(self.size // -math.prod(shape) if n == -1 else n for n in shape)
        if shape == self.shape:
            return self
        assert math.prod(shape) == self.size, f"cannot reshape {self.shape} to {shape}"
        if layout := self.layout.reshape(shape):
            return replace(self, layout=layout)
        return Value(self.builder, self.builder.in_order(self), Layout.dense(shape))

    def unsqueeze(self, dim: int) -> Value:
        axes = list(self.layout.axes)
        axes.insert(dim % (self.rank + 1), (Run(1, 0),))
        return replace(self, layout=Layout(tuple(axes)))

    def squeeze(self, *dims: int) -> Value:
        dropped = {self.axis(dim) for dim in dims}
        return self.permute(*(axis for axis in range(self.rank) if axis not in dropped))

    def expand(self, *shape: int) -> Value:
        return replace(self, layout=self.layout.expand(shape))

    def compact(self) -> Value:
        return replace(self, layout=self.layout.compact())

    def narrow(self, dim: int, start: int, length: int, step: int = 1) -> Value:
        """`length` elements along `dim`, `step` apart."""
        dim = self.axis(dim)
        if length == self.shape[dim]:
            return self
        if not any(run.stride for run in self.layout.axes[dim]):
            return self.compact().expand(*resized(self.shape, dim, length))
        if step == 1 and (sliced := self._narrow_in_place(dim, start, length)):
            return sliced
        frame = Frame(self, [dim])
        x = frame.enter(self).stored()
        return frame.leave(self.builder.slice(x, frame.axis(dim), start, length, step))

    def _narrow_in_place(self, dim: int, start: int, length: int) -> Value | None:
        """Slice the stored tensor as it is, if `dim` is the slow part of one of its axes."""
        (size, stride), *others = joined(self.layout.axes[dim])
        stored = Layout.dense(self.tensor.shape).runs
        found = [
            (axis, stride // run.stride)
            for axis, run in enumerate(stored)
            if run.size * run.stride == size * stride and stride % run.stride == 0
        ]
        if others or not found:
            return None
        axis, inner = found[-1]
        axes = [
            tuple(Run(n, s // size * length) if s >= size * stride else Run(n, s) for n, s in runs)
            for runs in self.layout.axes
        ]
        axes[dim] = (Run(length, stride),)
        sliced = self.builder.slice(self.tensor, axis, start * inner, length * inner)
        return Value(self.builder, sliced.tensor, Layout(tuple(axes)))

    def select(self, dim: int, index: int) -> Value:
        return self.narrow(dim, index % self.shape[dim], 1).squeeze(dim)

    def to(self, dtype: np.dtype[Any]) -> Value:
        if dtype == self.dtype:
            return self
        if dtype == BOOL:  # HTP's own cast turns negatives and fractions into false.
            return self.ne(0)
        # Whether HTP's cast rounds or truncates depends on what comes after it.
        return (self.truncated() if self.dtype == FLOAT else self).apply("Cast", dtype=dtype)

    def truncated(self) -> Value:
        self.builder.needs_float = True  # Quantized, a whole number can fall just short of itself.
        down, up = self.apply("ElementWiseFloor"), self.apply("ElementWiseCeil")
        return self.builder.where(self < 0, up, down)

    def apply(self, op: str, dtype: np.dtype[Any] | None = None, **params: Any) -> Value:
        """A QNN operator that works on each element alone."""
        x = self.tensor
        if len(x.shape) > 4:  # Many kernels stop at four axes.
            x = self.builder.value(x).reshape(-1, *x.shape[-3:]).stored()
        result = self.builder.emit(op, [x], x.shape, dtype, **params)
        return replace(self, tensor=result)

    def __add__(self, other: Operand) -> Value:
        return self.builder.binary("Add", self, other)

    def __sub__(self, other: Operand) -> Value:
        return self.builder.binary("Subtract", self, other)

    def __rsub__(self, other: Operand) -> Value:
        return self.builder.binary("Subtract", other, self)

    def __mul__(self, other: Operand) -> Value:
        return self.builder.binary("Multiply", self, other)

    def __truediv__(self, other: Operand) -> Value:
        divisor = self.builder.operand(other).to(FLOAT)
        if divisor.is_constant and divisor.compact().array().all():
            return self * (1 / divisor)
        return self.builder.binary("Divide", self, divisor)

    def __rtruediv__(self, other: Operand) -> Value:
        return self.builder.binary("Divide", other, self.to(FLOAT))

    def __neg__(self) -> Value:
        return self * -1

    def __lt__(self, other: Operand) -> Value:
        return self.builder.binary("Less", self, other)

    def __le__(self, other: Operand) -> Value:
        return self.builder.binary("LessEqual", self, other)

    def __gt__(self, other: Operand) -> Value:
        return self.builder.binary("Greater", self, other)

    def __ge__(self, other: Operand) -> Value:
        return self.builder.binary("GreaterEqual", self, other)

    def eq(self, other: Operand) -> Value:
        return self.builder.binary("Equal", self, other)

    def ne(self, other: Operand) -> Value:
        return self.builder.binary("NotEqual", self, other)

    def __and__(self, other: Operand) -> Value:
        return self.builder.binary("And", self, other)

    def __or__(self, other: Operand) -> Value:
        return self.builder.binary("Or", self, other)

    def __xor__(self, other: Operand) -> Value:
        return self.builder.binary("Xor", self, other)

    def __invert__(self) -> Value:
        return self.to(BOOL).apply("ElementWiseNot")

    __radd__, __rmul__ = __add__, __mul__


def resized(shape: Shape, dim: int, size: int) -> Shape:
    return (*shape[:dim], size, *shape[dim + 1 :])


class Frame:
    """A value's axes in stored order and merged down to four, for an operator along `dims`.

    With `last`, the `dims` are moved to the end, where some of HTP's operators need them.
    """

    def __init__(self, like: Value, dims: Sequence[int], last: bool = False) -> None:
        self._shape, self._dims = like.shape, [like.axis(dim) for dim in dims]
        self._order = like.layout.storage_order()
        if last:
            self._order = [axis for axis in self._order if axis not in self._dims] + self._dims
        self._groups: list[list[int]] = []
        excess = like.rank - 4
        for axis in self._order:
            if excess > 0 and self._groups and not {axis, self._groups[-1][0]} & {*self._dims}:
                self._groups[-1].append(axis)
                excess -= 1
            else:
                self._groups.append([axis])

    def axis(self, dim: int) -> int:
        return self._groups.index([dim % len(self._shape)]) if self._shape else 0

    def enter(self, value: Value) -> Value:
        sizes = (math.prod(value.shape[axis] for axis in group) for group in self._groups)
        return value.permute(*self._order).reshape(*sizes)

    def leave(self, result: Value) -> Value:
        """The way back, for a result whose sizes differ along `dims` at most."""
        sizes = (
            result.shape[self.axis(axis)] if axis in self._dims else self._shape[axis]
            for axis in self._order
        )
        return result.reshape(*sizes).permute(*inverse(self._order))
