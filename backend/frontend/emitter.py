"""Emits IR nodes: folds constants, reuses equal nodes, and moves data into the order asked for."""

import math
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from hexport.backend.errors import Unsupported
from hexport.backend.frontend.layout import Layout, Run, inverse, joined
from hexport.backend.ir import ops, weights
from hexport.backend.ir.definition import DATA, DEFINITIONS, Operator
from hexport.backend.ir.encoding import AnyEncoding
from hexport.backend.ir.graph import INT, MAX_RANK, Node, Tensor


def _hashable(value: Any) -> Hashable:
    return value.tobytes() if isinstance(value, np.ndarray) else repr(value)


class Emitter:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.origin, self.needs_float = "", False
        self.producers: dict[Tensor, Node] = {}
        self._known: dict[Hashable, list[Tensor]] = {}

    def forget(self) -> None:
        """From here on, reuse no node that has been emitted so far."""
        self._known.clear()

    def add(self, node: Node) -> None:
        self.nodes.append(node)
        self.producers.update(dict.fromkeys(node.outputs, node))

    def shared(self, number: Tensor) -> Tensor:
        """One tensor for each number, so that nodes which differ only in their copy are reused."""
        key = number.shape, number.dtype, number.encoding, _hashable(number.data)
        return self._known.setdefault(key, [number])[0]

    def emit_many(
        self, op: Operator, inputs: Sequence[Tensor], outputs: list[Tensor], **params: Any
    ) -> list[Tensor]:
        results = tuple((t.shape, t.dtype, t.encoding) for t in outputs)
        key = (op, *inputs, results, *((name, _hashable(v)) for name, v in params.items()))
        if key not in self._known:
            node = Node(op, list(inputs), outputs, params, self.origin, self.needs_float)
            if op.is_defined and not node.computed:
                outputs = weights.folded(node)
            elif any(len(tensor.shape) > MAX_RANK for tensor in outputs):
                raise Unsupported(f"it needs more than HTP's {MAX_RANK} axes")
            else:
                self.add(node)
            self._known[key] = outputs
        return self._known[key]

    def emit(
        self,
        op: Operator | str,
        *inputs: Tensor,
        shape: Sequence[int] | None = None,
        dtype: np.dtype[Any] | None = None,
        encoding: AnyEncoding | None = None,
        **params: Any,
    ) -> Tensor:
        """The definition gives the result's shape and type. With none, the first input does."""
        if isinstance(op, str):
            known = DEFINITIONS.get(op)
            fits = known and known.takes(len(inputs), params)
            op = known if known and fits else Operator(op, operands=None)
        if shape is None:
            shape = op.shape(*(t.shape for t in inputs), **params) if op.shape else inputs[0].shape
        if dtype is None:
            roles = op.operands or (DATA,)
            dtype = inputs[roles.index(DATA)].dtype if op.gives is None else op.gives
        result = Tensor(tuple(shape) or (1,), dtype, encoding)
        return self.emit_many(op, inputs, [result], **params)[0]

    def slice(self, x: Tensor, axis: int, start: int, length: int, step: int = 1) -> Tensor:
        ranges = np.array([(0, size, 1) for size in x.shape], INT)
        ranges[axis] = start, start + (length - 1) * step + 1, step
        return self.emit(ops.StridedSlice, x, ranges=ranges)

    def in_order(self, source: Tensor, layout: Layout) -> Tensor:
        """A tensor, of whatever shape, that holds the view's elements in logical order."""
        if not math.prod(layout.shape):
            raise Unsupported("HTP has no empty tensors")
        if not layout.repeats:
            return self.transposed(source, layout.runs)
        runs = layout.runs if len(layout.runs) <= 4 else joined(layout.runs)
        tensor = self.transposed(source, [run for run in runs if run.stride])
        sizes = [run.size if run.stride else 1 for run in runs]
        if len(runs) <= 4:
            return self._tiled(tensor, sizes, [run.size for run in runs])
        for index, run in enumerate(runs):
            around = math.prod(sizes[:index]), math.prod(sizes[index + 1 :])
            if not run.stride:
                sizes[index] = run.size
                outer, inner = around
                tensor = self._tiled(tensor, (outer, 1, inner), (outer, run.size, inner))
        return tensor

    def _tiled(self, tensor: Tensor, before: Sequence[int], after: Sequence[int]) -> Tensor:
        multiples = [new // old for old, new in zip(before, after, strict=True)]
        return self.emit(ops.Tile, self.reshaped(tensor, before), multiples=multiples)

    def reshaped(self, x: Tensor, shape: Sequence[int]) -> Tensor:
        return x if x.shape == tuple(shape) else self.emit(ops.Reshape, x, shape=shape)

    def transposed(self, tensor: Tensor, runs: list[Run], most_axes: int = MAX_RANK) -> Tensor:
        """Its elements in the order of the runs, in whatever shape."""
        if len(joined(runs)) <= 1:
            return tensor
        if len(runs) > 4:
            runs = [run for run in runs if run.size > 1]
        if len(runs) > 4:
            runs = joined(runs)
        stored = Layout(tuple((run,) for run in runs)).storage_order()
        sizes, wanted = [runs[index].size for index in stored], inverse(stored)
        if len(runs) <= most_axes:
            return self.emit(ops.Transpose, self.reshaped(tensor, sizes), perm=wanted)
        # Too many axes for one Transpose: join the first two that belong together, and go on.
        step = [axis for axis in range(len(sizes)) if axis != wanted[1]]
        step.insert(step.index(wanted[0]) + 1, wanted[1])
        tensor = self.transposed(tensor, Layout.dense(sizes).permute(step).runs)
        rest = Layout.dense([sizes[axis] for axis in step]).permute([*map(step.index, wanted)])
        return self.transposed(tensor, rest.runs, most_axes)
