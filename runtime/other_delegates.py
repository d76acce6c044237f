"""Runs the delegates of other back ends, such as XNNPACK, on ExecuTorch's own runtime."""

import copy
from collections.abc import Callable, Sequence

import torch
from executorch.exir import schema
from executorch.runtime import Runtime

from hexport.backend.compat.export import PTEFile, deserialize_pte_binary, serialize_pte_binary
from hexport.backend.errors import InvalidInputError
from hexport.backend.formats.blob import Bytes
from hexport.runtime.pte import MethodSpec

_ALIGNMENT = 64


class OtherDelegates:
    def __init__(self, data: Bytes) -> None:
        self._whole = deserialize_pte_binary(bytes(data))

    def prepare(
        self, name: str, method: MethodSpec, index: int, arguments: Sequence[int]
    ) -> Callable[[Sequence[torch.Tensor]], None]:
        """Cut the one call out as a program of its own.

        A call does not say which of its tensors are results, so all go in and all come back.
        """
        delegate, program = method.delegates[index], copy.copy(self._whole.program)
        if not Runtime.get().backend_registry.is_available(delegate.backend):
            raise InvalidInputError(f"The installed ExecuTorch has no {delegate.backend}.")
        plan = copy.copy(next(p for p in program.execution_plan if p.name == name))
        plan.values, size = [copy.deepcopy(plan.values[value]) for value in arguments], 0
        for value, slot in zip(plan.values, arguments, strict=True):
            value.val.allocation_info = schema.AllocationDetails(1, size % 2**32, size >> 32)
            value.val.data_buffer_idx = 0
            size += -(-method.values[slot].nbytes // _ALIGNMENT) * _ALIGNMENT + _ALIGNMENT
        plan.inputs = plan.outputs = slots = list(range(len(arguments)))
        call = schema.Instruction(schema.DelegateCall(0, slots))
        plan.chains = [schema.Chain(slots, slots, [call], None)]
        plan.delegates, plan.operators = [copy.deepcopy(plan.delegates[index])], []
        plan.delegates[0].processed.index, plan.non_const_buffer_sizes = 0, [0, size]
        program.execution_plan, program.constant_buffer = [plan], [schema.Buffer(b"")]
        program.backend_delegate_data = [schema.BackendDelegateInlineData(bytes(delegate.data))]
        alone = PTEFile(program, None, self._whole.named_data)
        data = serialize_pte_binary(alone, extract_delegate_segments=True)
        loaded = Runtime.get().load_program(bytes(data))

        def run(tensors: Sequence[torch.Tensor]) -> None:
            results = loaded.load_method(name).execute(list(tensors))
            for target, result in zip(tensors, results, strict=True):
                target.resize_(result.shape).copy_(result)

        return run
