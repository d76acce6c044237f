"""What a lowering receives as its first argument."""

from collections.abc import Collection, Sequence
from typing import Any

from hexport.backend.frontend.emitter import Emitter
from hexport.backend.frontend.layout import Layout
from hexport.backend.frontend.value import Frame, Operand, Value, leader
from hexport.backend.ir import AnyEncoding, Operator, Tensor, ops


class Builder(Emitter):
    def __init__(self) -> None:
        super().__init__()
        self.expected: Any = None
        """PyTorch's result for the node being lowered, with shapes and types but no data."""
        self.used: Collection[int] = ()
        """Which of the node's results are read, if it has several. The others may be None."""
        self.finite: set[Tensor] = set()
        """The masks among the inputs that have not been seen to hold -inf."""

    def value(self, tensor: Tensor) -> Value:
        return Value.of(self, tensor)

    def constant(self, data: Any, held_in: AnyEncoding | None = None) -> Value:
        """A value from a number, a list, an array or a PyTorch tensor. A value stays as it is."""
        return Value.constant(self, data, held_in)

    def op(self, op: Operator | str, *inputs: Value, **settings: Any) -> Value:
        """Any QNN operator, on its inputs in their logical order. The settings are `emit`'s."""
        result = self.emit(op, *(value.stored() for value in inputs), **settings)
        shape = settings.get("shape", result.shape if inputs[0].rank or result.size > 1 else ())
        return Value(self, result, Layout.dense(shape))

    def concat(self, values: Sequence[Value], dim: int) -> Value:
        values = Value.promoted(*(value for value in values if value.size))
        if len(values) == 1:
            return values[0]
        frame = Frame(leader(values), [dim])
        return frame.leave(self.op(ops.Concat, *map(frame.enter, values), axis=frame.axis(dim)))

    def where(self, condition: Value, chosen: Operand, otherwise: Operand) -> Value:
        return condition.choose(chosen, otherwise)
