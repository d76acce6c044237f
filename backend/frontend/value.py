"""The tensor-like object that lowerings compute with."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from hexport.backend.errors import Unsupported
from hexport.backend.frontend.emitter import Emitter
from hexport.backend.frontend.layout import Layout, Run, inverse, joined
from hexport.backend.ir import ops, weights
from hexport.backend.ir.definition import CONDITION, Operator
from hexport.backend.ir.encoding import AnyEncoding, Array
from hexport.backend.ir.graph import BOOL, FLOAT, INT, Node, Shape, Tensor, resized

type Operand = Value | float
WORTH_SCANNING = 1 << 20
"""Larger constants are not searched for repeats."""


@dataclass(frozen=True, eq=False)
class Value:
    """A view of a stored tensor, with PyTorch's axes. Views emit nothing until `stored`."""

    emitter: Emitter
    tensor: Tensor
    layout: Layout

    @classmethod
    def of(cls, emitter: Emitter, tensor: Tensor) -> Value:
        return cls(emitter, tensor, Layout.dense(tensor.shape))

    @classmethod
    def constant(cls, emitter: Emitter, data: Any, held_in: AnyEncoding | None = None) -> Value:
        if isinstance(data, Value):
            return data
        whole = _as_tensor(data)
        core = whole[tuple(slice(None if stride else 1) for stride in whole.stride())]
        if not held_in and 1 < core.numel() <= WORTH_SCANNING and core.min() == core.max():
            core = core[(slice(1),) * core.dim()]
        tensor = weights.constant(core, held_in)
        layout = Layout.dense(core.shape).expand(whole.shape)
        return cls(emitter, emitter.shared(tensor) if tensor.size == 1 else tensor, layout)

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
        return self.tensor.is_constant

    @property
    def scalar(self) -> float | None:
        """The number that fills a constant of one value."""
        if not self.is_constant or not 0 < self.tensor.size <= WORTH_SCANNING:
            return None
        data = self.tensor.data
        return None if (data != data.flat[0]).any() else data.flat[0].item()

    def array(self, role: str = "an operand") -> Array:
        """The elements of a constant. Refuses the node if `role` is only known at run time."""
        if not self.is_constant:
            raise Unsupported(f"HTP needs {role} to be constant")
        return self.stored().data.reshape(self.shape)

    def _in_order(self) -> Tensor:
        return self.emitter.in_order(self.tensor, self.layout)

    def stored(self) -> Tensor:
        """A tensor of this shape that holds the elements in logical order."""
        return self.emitter.reshaped(self._in_order(), self.shape or (1,))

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
        return Value(self.emitter, self._in_order(), Layout.dense(shape))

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
        if step == 1 and (in_place := self._narrow_in_place(dim, start, length)):
            return in_place
        frame = Frame(self, [dim])
        sliced = self.emitter.slice(
            frame.enter(self).stored(), frame.axis(dim), start, length, step
        )
        return frame.leave(Value.of(self.emitter, sliced))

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
        sliced = self.emitter.slice(self.tensor, axis, start * inner, length * inner)
        return Value(self.emitter, sliced, self.layout.shortened(dim, length))

    def over(self, other: Value) -> Value:
        """This same view, of another's elements in place of its tensor's."""
        runs = self.layout.runs
        own = Layout(tuple((run,) for run in runs if run.stride))
        order = own.storage_order()
        placed = other.reshape(*(own.shape[axis] for axis in order)).permute(*inverse(order))
        spread = placed.reshape(*(run.size if run.stride else 1 for run in runs))
        return spread.expand(*(run.size for run in runs)).reshape(*self.shape)

    def select(self, dim: int, index: int) -> Value:
        return self.narrow(dim, index % self.shape[dim], 1).squeeze(dim)

    def to(self, dtype: np.dtype[Any]) -> Value:
        if dtype == self.dtype:
            return self
        if dtype == BOOL:  # HTP's own cast turns negatives and fractions into false.
            return self.ne(0)
        # Whether HTP's cast rounds or truncates depends on what comes after it.
        return (self.truncated() if self.dtype == FLOAT else self).apply(ops.Cast, dtype=dtype)

    def truncated(self) -> Value:
        self.emitter.needs_float = True  # Quantized, a whole number can fall just short of itself.
        down, up = self.apply(ops.Floor), self.apply(ops.Ceil)
        return (self < 0).choose(up, down)

    def clamped(self, low: float, high: float = math.inf) -> Value:
        return self.apply(ops.ReluMinMax, min_value=float(low), max_value=float(high))

    def apply(self, op: Operator | str, **settings: Any) -> Value:
        """A QNN operator that works on each element alone."""
        x = self.tensor
        if len(x.shape) > 4:  # Many kernels stop at four axes.
            x = Value.of(self.emitter, x).reshape(-1, *x.shape[-3:]).stored()
        return replace(self, tensor=self.emitter.emit(op, x, **settings))

    def encoded_as(self, replaced: Node) -> Value:
        """A rewrite's result takes over the encoding of the one that it stands for."""
        self.tensor.encoding = replaced.output.encoding or self.tensor.encoding
        return self

    def _beside(self, other: Operand) -> Value:
        return Value.constant(self.emitter, other)

    def promoted(self, *others: Operand, at_least: np.dtype[Any] = BOOL) -> list[Value]:
        values = [self, *map(self._beside, others)]
        dtype = max(at_least, *(value.dtype for value in values), key=(BOOL, INT, FLOAT).index)
        return [value.to(dtype) for value in values]

    def broadcast(self, op: Operator, *others: Value) -> Value:
        """An elementwise operator, computed in the layout that its main operand already has."""
        full = np.broadcast_shapes(*(value.shape for value in (self, *others)))
        values = [value.expand(*full).compact() for value in (self, *others)]
        shape, main = np.broadcast_shapes(*(value.shape for value in values)), leader(values)
        order = main.layout.storage_order()
        values = [value.expand(*shape).permute(*order) for value in values]
        stored = _common_shape(values, main.tensor.shape)
        tensors = [value.reshape(*stored).compact().stored() for value in values]
        if values[0].dtype == INT and all(tensor.shape != stored for tensor in tensors):
            tensors[0] = values[0].reshape(*stored).stored()  # HTP misreads two repeated integers.
        result = Value.of(self.emitter, self.emitter.emit(op, *tensors, shape=stored))
        return result.reshape(*values[0].shape).permute(*inverse(order)).expand(*full)

    def combine(self, op: Operator, other: Operand) -> Value:
        """An operator of two operands, with PyTorch's broadcasting and type promotion."""
        if is_logic := op.operands == (CONDITION, CONDITION):
            a, b = self.to(BOOL), self._beside(other).to(BOOL)
        else:
            a, b = self.promoted(other, at_least=INT)
        if op.commutes and a.is_constant and not b.is_constant:
            a, b = b, a
        if op.neutral is not None and b.scalar is not None and (is_logic or b.scalar == op.neutral):
            shape = np.broadcast_shapes(a.shape, b.shape)
            return (a if b.scalar == op.neutral else b).expand(*shape)
        if op.compares and a.dtype == FLOAT and not b.scalar:
            # HTP's test for equality takes -0 to differ from 0. Its strict comparisons are right.
            if op in (ops.LessEqual, ops.GreaterEqual):
                return ~(a > b if op is ops.LessEqual else a < b)
            if op in (ops.Equal, ops.NotEqual):
                a, b = (a - b).apply(ops.Abs), self._beside(0.0)
        return a.broadcast(op, b)

    def choose(self, chosen: Operand, otherwise: Operand) -> Value:
        """`torch.where`, with this as the condition."""
        a, b = self._beside(chosen).promoted(otherwise)
        if self.scalar is not None:
            shape = np.broadcast_shapes(self.shape, a.shape, b.shape)
            return (a if self.scalar else b).expand(*shape)
        return self.to(BOOL).broadcast(ops.Select, a, b)

    def __add__(self, other: Operand) -> Value:
        return self.combine(ops.Add, other)

    def __sub__(self, other: Operand) -> Value:
        return self.combine(ops.Subtract, other)

    def __rsub__(self, other: Operand) -> Value:
        return self._beside(other) - self

    def __mul__(self, other: Operand) -> Value:
        return self.combine(ops.Multiply, other)

    def __truediv__(self, other: Operand) -> Value:
        divisor = self._beside(other).to(FLOAT)
        if divisor.is_constant and divisor.compact().array().all():
            return self * (1 / divisor)
        return self.combine(ops.Divide, divisor)

    def __rtruediv__(self, other: Operand) -> Value:
        return self._beside(other).combine(ops.Divide, self.to(FLOAT))

    def __neg__(self) -> Value:
        return self * -1

    def __lt__(self, other: Operand) -> Value:
        return self.combine(ops.Less, other)

    def __le__(self, other: Operand) -> Value:
        return self.combine(ops.LessEqual, other)

    def __gt__(self, other: Operand) -> Value:
        return self.combine(ops.Greater, other)

    def __ge__(self, other: Operand) -> Value:
        return self.combine(ops.GreaterEqual, other)

    def eq(self, other: Operand) -> Value:
        return self.combine(ops.Equal, other)

    def ne(self, other: Operand) -> Value:
        return self.combine(ops.NotEqual, other)

    def __and__(self, other: Operand) -> Value:
        return self.combine(ops.And, other)

    def __or__(self, other: Operand) -> Value:
        return self.combine(ops.Or, other)

    def __xor__(self, other: Operand) -> Value:
        return self.combine(ops.Xor, other)

    def __invert__(self) -> Value:
        return self.to(BOOL).apply(ops.Not)

    __radd__, __rmul__ = __add__, __mul__


def _as_tensor(data: Any) -> torch.Tensor:
    x = data.detach().resolve_neg() if torch.is_tensor(data) else torch.from_numpy(np.array(data))
    if x.is_complex():
        raise Unsupported("HTP has no complex numbers")
    if x.dtype in (torch.int64, torch.uint64) and not torch.equal(x.int().to(x.dtype), x):
        raise Unsupported("an integer constant needs more than HTP's 32 bits")
    return x.int() if x.dtype in (torch.uint16, torch.uint32, torch.uint64) else x


def leader(values: Sequence[Value]) -> Value:
    """The operand whose layout the others adopt: the largest, and one already permuted if tied."""
    return max(values, key=lambda v: (not v.is_constant, v.tensor.size, not v.layout.is_dense))


def _common_shape(values: Sequence[Value], preferred: Shape) -> Shape:
    """A stored shape for operands of one logical shape, in which broadcasting stays free."""
    shape = values[0].shape
    if math.prod(preferred) == math.prod(shape) and len(preferred) <= 4:
        layouts = [value.layout.reshape(preferred) for value in values]
        if all(layout and not layout.compact().repeats for layout in layouts):
            return preferred
    if len(shape) <= 4:
        return shape or (1,)
    merged: list[int] = []
    previous = None
    for size, *sizes in zip(shape, *(value.compact().shape for value in values), strict=True):
        if size > 1:
            pattern = [n == 1 for n in sizes]
            merged.append(size * merged.pop() if pattern == previous else size)
            previous = pattern
    return (math.prod(merged[:-3]), *merged[-3:])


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
        changed = {axis: result.shape[self.axis(axis)] for axis in self._dims if self._shape}
        sizes = (changed.get(axis, self._shape[axis]) for axis in self._order)
        return result.reshape(*sizes).permute(*inverse(self._order))
