"""Emits IR nodes for values: folds constants, reuses equal nodes, and moves data only on demand."""

import math
from collections.abc import Collection, Hashable, Sequence
from typing import Any

import numpy as np
import torch

from hexport.backend.errors import Unsupported
from hexport.backend.frontend.layout import Layout, Run, inverse, joined
from hexport.backend.frontend.value import WORTH_SCANNING, Frame, Operand, Value, resized
from hexport.backend.ir import interpreter
from hexport.backend.ir.encoding import AnyEncoding, Array, ChannelEncoding
from hexport.backend.ir.graph import BOOL, FLOAT, INT, MAX_RANK, Node, Shape, Tensor
from hexport.backend.ir.kinds import COMPARISONS, LOGIC, MOVES

_NEUTRAL = {"Add": 0, "Subtract": 0, "Multiply": 1, "And": True, "Or": False}
_COMMUTES = {"Add", "Multiply", "And", "Or", "Maximum", "Minimum"}


def _hashable(value: Any) -> Hashable:
    return value.tobytes() if isinstance(value, np.ndarray) else repr(value)


def _narrowed(data: Array) -> Array:
    """The data in the one type that HTP has for its kind."""
    if data.dtype.kind == "c":
        raise Unsupported("HTP has no complex numbers")
    if data.dtype.kind == "f":
        with np.errstate(over="ignore"):
            return data.astype(FLOAT, copy=False)
    if data.dtype.kind in "iu":
        if data.size and not -(2**31) <= data.min() <= data.max() < 2**31:
            raise Unsupported("an integer constant needs more than HTP's 32 bits")
        return data.astype(INT, copy=False)
    return data


def _moved(encoding: AnyEncoding | None, node: Node) -> AnyEncoding | None:
    """A constant's encoding after a node that only moves its elements."""
    if not isinstance(encoding, ChannelEncoding):
        return encoding
    before, after = node.inputs[0].shape, node.output.shape

    def follow(axis: int) -> int | None:
        if node.op == "Transpose":
            return int(node.params["perm"].index(axis))
        place = before[axis], math.prod(before[:axis])
        places = [(size, math.prod(after[:index])) for index, size in enumerate(after)]
        return places.index(place) if node.op == "Reshape" and place in places else None

    axis = follow(encoding.axis)
    block_axis = 0 if encoding.multipliers is None else follow(encoding.block_axis)
    if axis is None or block_axis is None:
        return None
    return ChannelEncoding(encoding.bits, encoding.scales, axis, encoding.multipliers, block_axis)


class Builder:
    """What a lowering receives as its first argument."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.origin = ""
        self.needs_float = False
        self.expected: Any = None
        """PyTorch's result for the node being lowered, with shapes and types but no data."""
        self.used: Collection[int] = ()
        """Which of the node's results are read, if it has several. The others may be None."""
        self.finite: set[Tensor] = set()
        """The masks among the inputs that have not been seen to hold -inf."""
        self.producers: dict[Tensor, Node] = {}
        self._known: dict[Hashable, list[Tensor]] = {}

    def forget(self) -> None:
        """From here on, reuse no node that has been emitted so far."""
        self._known.clear()

    def value(self, tensor: Tensor) -> Value:
        return Value(self, tensor, Layout.dense(tensor.shape))

    def constant(self, data: Any, encoding: AnyEncoding | None = None) -> Value:
        """A value from a number, a list, an array or a PyTorch tensor."""
        if isinstance(data, torch.Tensor):
            data = (data.float() if data.dtype == torch.bfloat16 else data).numpy(force=True)
        array = np.asarray(data)
        if not array.size:
            return Value(self, Tensor.of(_narrowed(array)), Layout.dense(array.shape))
        core = array[tuple(slice(None if stride else 1) for stride in array.strides)]
        if encoding is None and core.size <= WORTH_SCANNING and (core == core.flat[0]).all():
            core = core[(slice(1),) * core.ndim]
        tensor = Tensor.of(_narrowed(np.asarray(core)), encoding)
        if (
            tensor.size == 1
        ):  # So that nodes which differ only in their copy of a number are reused.
            key = tensor.shape, tensor.dtype, encoding, _hashable(tensor.data)
            (tensor,) = self._known.setdefault(key, [tensor])
        return Value(self, tensor, Layout.dense(core.shape).expand(array.shape))

    def operand(self, operand: Operand) -> Value:
        return operand if isinstance(operand, Value) else self.constant(operand)

    def add(self, node: Node) -> None:
        self.nodes.append(node)
        self.producers.update(dict.fromkeys(node.outputs, node))

    def emit_many(
        self, op: str, inputs: Sequence[Tensor], outputs: list[Tensor], **params: Any
    ) -> list[Tensor]:
        results = tuple((t.shape, t.dtype, t.encoding) for t in outputs)
        key = (op, *inputs, results, *((name, _hashable(v)) for name, v in params.items()))
        if key in self._known:
            return self._known[key]
        node = Node(op, list(inputs), outputs, params, self.origin, self.needs_float)
        if op in interpreter.KERNELS and all(tensor.data is not None for tensor in inputs):
            for tensor, data in zip(outputs, interpreter.fold(node), strict=True):
                tensor.data = data
            if op in MOVES:
                node.output.encoding = _moved(inputs[0].encoding, node)
        else:
            if any(len(tensor.shape) > MAX_RANK for tensor in outputs):
                raise Unsupported(f"it needs more than HTP's {MAX_RANK} axes")
            self.add(node)
        self._known[key] = outputs
        return outputs

    def emit(
        self,
        op: str,
        inputs: Sequence[Tensor],
        shape: Sequence[int],
        dtype: np.dtype[Any] | None = None,
        encoding: AnyEncoding | None = None,
        **params: Any,
    ) -> Tensor:
        result = Tensor(tuple(shape) or (1,), inputs[0].dtype if dtype is None else dtype, encoding)
        return self.emit_many(op, inputs, [result], **params)[0]

    def op(
        self,
        op: str,
        *inputs: Value,
        shape: Sequence[int] | None = None,
        dtype: np.dtype[Any] | None = None,
        **params: Any,
    ) -> Value:
        """Any QNN operator, on its inputs in their logical order.

        The result has the first input's shape and type unless told otherwise.
        """
        shape = inputs[0].shape if shape is None else shape
        result = self.emit(op, [value.stored() for value in inputs], shape, dtype, **params)
        return Value(self, result, Layout.dense(shape))

    def slice(self, x: Tensor, axis: int, start: int, length: int, step: int = 1) -> Value:
        ranges = np.array([(0, size, 1) for size in x.shape], INT)
        ranges[axis] = start, start + (length - 1) * step + 1, step
        shape = resized(x.shape, axis, length)
        return self.value(self.emit("StridedSlice", [x], shape, ranges=ranges))

    def concat(self, values: Sequence[Value], dim: int) -> Value:
        values = self.promoted(*(value for value in values if value.size))
        if len(values) == 1:
            return values[0]
        frame = Frame(_leader(values), [dim])
        parts, axis = [frame.enter(value) for value in values], frame.axis(dim)
        shape = resized(parts[0].shape, axis, sum(part.shape[axis] for part in parts))
        return frame.leave(self.op("Concat", *parts, shape=shape, axis=axis))

    def promoted(self, *operands: Operand, at_least: np.dtype[Any] = BOOL) -> list[Value]:
        values = [self.operand(operand) for operand in operands]
        dtype = max(at_least, *(value.dtype for value in values), key=(BOOL, INT, FLOAT).index)
        return [value.to(dtype) for value in values]

    def binary(self, name: str, left: Operand, right: Operand) -> Value:
        """QNN's ElementWise<name>, with PyTorch's broadcasting and type promotion."""
        op = f"ElementWise{name}"
        if op in LOGIC:
            a, b = self.operand(left).to(BOOL), self.operand(right).to(BOOL)
        else:
            a, b = self.promoted(left, right, at_least=INT)
        if name in _COMMUTES and a.is_constant and not b.is_constant:
            a, b = b, a
        if b.scalar is not None and (b.scalar == _NEUTRAL.get(name) or name in ("And", "Or")):
            kept = a if b.scalar == _NEUTRAL[name] else b
            return kept.expand(*np.broadcast_shapes(a.shape, b.shape))
        if op in COMPARISONS and a.dtype == FLOAT and not b.scalar:
            # HTP's test for equality takes -0 to differ from 0. Its strict comparisons are right.
            if name in ("LessEqual", "GreaterEqual"):
                return ~(a > b if name == "LessEqual" else a < b)
            if name in ("Equal", "NotEqual"):
                a, b = (a - b).apply("ElementWiseAbs"), self.constant(0.0)
        return self.map(op, a, b, dtype=BOOL if op in COMPARISONS else a.dtype)

    def where(self, condition: Value, chosen: Operand, otherwise: Operand) -> Value:
        a, b = self.promoted(chosen, otherwise)
        if condition.scalar is not None:
            shape = np.broadcast_shapes(condition.shape, a.shape, b.shape)
            return (a if condition.scalar else b).expand(*shape)
        return self.map("ElementWiseSelect", condition.to(BOOL), a, b, dtype=a.dtype)

    def map(self, op: str, *operands: Value, dtype: np.dtype[Any] | None = None) -> Value:
        """A broadcasting QNN operator, computed in the layout that its main operand already has."""
        full = np.broadcast_shapes(*(value.shape for value in operands))
        values = [value.expand(*full).compact() for value in operands]
        shape, leader = np.broadcast_shapes(*(value.shape for value in values)), _leader(values)
        order = leader.layout.storage_order()
        values = [value.expand(*shape).permute(*order) for value in values]
        stored = _common_shape(values, leader.tensor.shape)
        tensors = [value.reshape(*stored).compact().stored() for value in values]
        if values[0].dtype == INT and all(tensor.shape != stored for tensor in tensors):
            tensors[0] = values[0].reshape(*stored).stored()  # HTP misreads two repeated integers.
        result = self.value(self.emit(op, tensors, stored, dtype))
        return result.reshape(*values[0].shape).permute(*inverse(order)).expand(*full)

    def store(self, value: Value) -> Tensor:
        return self._reshaped(self.in_order(value), value.shape or (1,))

    def in_order(self, value: Value) -> Tensor:
        """A tensor, of whatever shape, that holds the value's elements in logical order."""
        if not value.size:
            raise Unsupported("HTP has no empty tensors")
        if not value.layout.repeats:
            return self._transposed(value.tensor, value.layout.runs)
        runs = value.layout.runs if len(value.layout.runs) <= 4 else joined(value.layout.runs)
        tensor = self._transposed(value.tensor, [run for run in runs if run.stride])
        sizes = [run.size if run.stride else 1 for run in runs]
        if len(runs) <= 4:
            return self._tiled(tensor, sizes, [run.size for run in runs])
        for index, run in enumerate(runs):
            around = math.prod(sizes[:index]), math.prod(sizes[index + 1 :])
            if not run.stride:
                sizes[index] = run.size
                tensor = self._tiled(
                    tensor, (around[0], 1, around[1]), (around[0], run.size, around[1])
                )
        return tensor

    def _tiled(self, tensor: Tensor, before: Sequence[int], after: Sequence[int]) -> Tensor:
        multiples = [new // old for old, new in zip(before, after, strict=True)]
        return self.emit("Tile", [self._reshaped(tensor, before)], after, multiples=multiples)

    def _reshaped(self, tensor: Tensor, shape: Sequence[int]) -> Tensor:
        return tensor if tensor.shape == tuple(shape) else self.emit("Reshape", [tensor], shape)

    def _transposed(self, tensor: Tensor, runs: list[Run]) -> Tensor:
        if len(joined(runs)) <= 1:
            return tensor
        if len(runs) > 4:
            runs = [run for run in runs if run.size > 1]
        if len(runs) > 4:
            runs = joined(runs)
        stored = Layout(tuple((run,) for run in runs)).storage_order()
        sizes, wanted = [runs[index].size for index in stored], inverse(stored)
        if len(runs) <= MAX_RANK:
            shape = [run.size for run in runs]
            return self.emit("Transpose", [self._reshaped(tensor, sizes)], shape, perm=wanted)
        # Too many axes for one Transpose: join the first two that belong together, and go on.
        step = [axis for axis in range(len(sizes)) if axis != wanted[1]]
        step.insert(step.index(wanted[0]) + 1, wanted[1])
        tensor = self._transposed(tensor, Layout.dense(sizes).permute(step).runs)
        moved = Layout.dense([sizes[axis] for axis in step])
        return self._transposed(tensor, moved.permute([step.index(a) for a in wanted]).runs)


def _leader(values: Sequence[Value]) -> Value:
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
