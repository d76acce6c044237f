"""Steps through one method's instructions, in the memory that the file plans for it."""

import contextlib
import warnings
from collections.abc import Sequence
from operator import le
from typing import Any

import numpy as np
import torch

from hexport.backend.errors import HexportError, InvalidInputError
from hexport.runtime import kernels
from hexport.runtime.delegates import Delegates
from hexport.runtime.pte import SHARED_BUFFER, Indices, MethodSpec, Step, TensorSpec
from hexport.runtime.tensors import in_dim_order


def _zeros(size: int) -> torch.Tensor:
    return torch.zeros(size, dtype=torch.uint8)


def _bytes(data: memoryview) -> torch.Tensor:
    return torch.from_numpy(np.array(data, np.uint8))


def _viewed(memory: torch.Tensor, spec: TensorSpec) -> torch.Tensor:
    return in_dim_order(memory.view(getattr(torch, spec.dtype)), spec.shape, spec.dim_order)


def _resizing() -> Any:
    """PyTorch warns when it resizes an out tensor, which is how dynamic shapes work."""
    return warnings.catch_warnings(action="ignore", category=UserWarning)


def _check_input(position: int, given: Any, spec: Any) -> None:
    """The stock runtime's delegate checks nothing, and would read rubbish."""
    if not isinstance(spec, TensorSpec):
        if isinstance(given, torch.Tensor) or given != spec:
            raise InvalidInputError(f"Input {position} was fixed to {spec!r} when it was exported.")
        return
    if not isinstance(given, torch.Tensor):
        raise InvalidInputError(f"Input {position} must be a tensor, not {type(given).__name__}.")
    if given.dtype != getattr(torch, spec.dtype):
        raise InvalidInputError(
            f"Input {position} must be torch.{spec.dtype}, not {given.dtype}. "
            f"Convert it with .to(torch.{spec.dtype})."
        )
    may_be_less = spec.dynamic and given.dim() == len(spec.shape)
    if given.shape != spec.shape and not (
        may_be_less and all(map(le, given.shape, spec.shape, strict=True))
    ):
        raise InvalidInputError(
            f"Input {position} must have {'at most ' if spec.dynamic else ''}the shape "
            f"{list(spec.shape)}, not {list(given.shape)}."
        )


def check_inputs(method: MethodSpec, inputs: Sequence[Any]) -> None:
    if len(inputs) != len(method.inputs):
        raise InvalidInputError(f"Expected {len(method.inputs)} inputs, and got {len(inputs)}.")
    for position, index in enumerate(method.inputs):
        _check_input(position, inputs[position], method.values[index])


class Executor:
    def __init__(
        self, name: str, spec: MethodSpec, delegates: Delegates, shared: dict[int, torch.Tensor]
    ) -> None:
        """`shared` holds the buffers of state that are common to the file's methods, by size."""
        self.spec = spec
        self._buffers = [_zeros(size) for size in spec.buffer_sizes]
        if spec.shares_state:
            own = self._buffers[SHARED_BUFFER]
            self._buffers[SHARED_BUFFER] = shared.setdefault(len(own), own)
        self._values = [self._allocated(value) for value in spec.values]
        self.initialize()
        self._dynamic = {n for n, x in enumerate(spec.values) if getattr(x, "dynamic", False)}
        self._changed_inputs = spec.changed_inputs
        self._steps = self._prepared(name, delegates)

    def _allocated(self, value: Any) -> Any:
        if not isinstance(value, TensorSpec):
            return value
        if not value.nbytes:
            return torch.empty(value.shape, dtype=getattr(torch, value.dtype))
        if value.place:
            buffer, offset = value.place
            return _viewed(self._buffers[buffer][offset : offset + value.nbytes], value)
        return _viewed(_zeros(value.nbytes) if value.data is None else _bytes(value.data), value)

    def initialize(self) -> None:
        for value in self.spec.values:
            if isinstance(value, TensorSpec) and value.place and value.data:
                buffer, offset = value.place
                self._buffers[buffer][offset : offset + value.nbytes] = _bytes(value.data)

    def clear(self) -> None:
        for buffer in self._buffers:
            buffer.zero_()

    def _prepared(self, name: str, delegates: Delegates) -> list[Any]:
        spec, steps = self.spec, []
        for step, subject, arguments in spec.instructions:
            function: Any = None
            if step == Step.KERNEL:
                function = kernels.find(*spec.operators[subject])
            elif step == Step.DELEGATE:
                if not all(isinstance(spec.values[index], TensorSpec) for index in arguments):
                    raise InvalidInputError("A delegate is given something other than tensors.")
                function = delegates.prepare(name, spec, subject, arguments)
            steps.append((step, subject, arguments, function))
        return steps

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        spec, values = self.spec, self._values
        check_inputs(spec, inputs)
        for index, given in zip(spec.inputs, inputs, strict=True):
            if isinstance(given, torch.Tensor):
                if index in self._dynamic:
                    values[index].resize_(given.shape)
                values[index].copy_(given.detach() if given.requires_grad else given)
        try:
            self._execute()
        except HexportError:
            raise
        except (RuntimeError, TypeError, ValueError, IndexError, AttributeError) as error:
            raise InvalidInputError(f"An operator on the CPU failed: {error}") from error
        for position in self._changed_inputs:
            inputs[position].detach().copy_(values[spec.inputs[position]])
        results = (values[index] for index in spec.outputs)
        return [x.clone() if isinstance(x, torch.Tensor) else x for x in results]

    def _execute(self) -> None:
        values, steps, position = self._values, self._steps, 0
        while position < len(steps):
            step, subject, arguments, function = steps[position]
            position += 1
            if step == Step.DELEGATE:
                function([values[index] for index in arguments])
            elif step == Step.KERNEL:
                operands = [self._argument(index) for index in arguments]
                out = arguments[-1]  # It is listed as the result too.
                if out in self._dynamic and arguments.index(out) == len(arguments) - 2:
                    values[out].resize_(0)  # PyTorch complains when it must resize any other.
                with _resizing() if self._dynamic else contextlib.nullcontext():
                    result = function(operands)
                if result is not None:
                    values[arguments[-1]] = result
            elif step == Step.MOVE:
                values[arguments[0]] = values[subject]
            elif step == Step.JUMP_IF_FALSE and not torch.as_tensor(values[subject]).all():
                position = arguments[0]

    def _argument(self, index: int) -> Any:
        value = self._values[index]
        if isinstance(value, Indices):
            return [None if item < 0 else self._values[item] for item in value]
        return value
