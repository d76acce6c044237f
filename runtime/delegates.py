"""Runs a file's delegates: QNN's through our binding, and others on ExecuTorch's own runtime."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from hexport.backend.errors import InvalidInputError
from hexport.backend.formats.blob import Bytes
from hexport.backend.formats.specs import Options
from hexport.backend.host import is_emulated
from hexport.backend.ir.encoding import Array
from hexport.backend.qnn.context import Context
from hexport.backend.qnn.emulator import EmulatedContext, open_blob
from hexport.runtime.contexts import QNN, arguments_of, tie
from hexport.runtime.pte import Delegate, MethodSpec

Run = Callable[[Sequence[torch.Tensor]], None]
"""Takes the delegate's inputs, then the tensors that receive its outputs."""


def _memory(tensor: torch.Tensor) -> Array:
    """Its bytes in the order in which they are stored, which is how a delegate takes them."""
    return tensor.as_strided([tensor.numel()], [1]).view(torch.uint8).numpy()


def _require_32_bits(integers: torch.Tensor) -> None:
    if not torch.equal(integers.int().long(), integers.long()):
        raise InvalidInputError(
            "An int64 for the NPU does not fit the 32 bits that it computes in. Lower with the "
            "input's range in input_ranges, which moves its arithmetic to the CPU."
        )


class Delegates:
    """Owns all that a file's delegates hold."""

    def __init__(self, data: Bytes) -> None:
        self._data = data
        self._contexts: dict[tuple[int, int], Context | EmulatedContext] = {}
        self._buffers: list[torch.Tensor] = []
        self._others: Any = None

    def prepare(self, name: str, method: MethodSpec, index: int, arguments: Sequence[int]) -> Run:
        delegate = method.delegates[index]
        if delegate.backend == QNN:
            return self._qnn(name, delegate, len(arguments))
        if self._others is None:
            from hexport.runtime.other_delegates import OtherDelegates  # It takes seconds to load.

            self._others = OtherDelegates(self._data)
        return self._others.prepare(name, method, index, arguments)

    def _qnn(self, method: str, delegate: Delegate, count: int) -> Run:
        options = Options.from_specs(delegate.specs)
        if options.protection_domain == "signed" and not is_emulated():
            warnings.warn("hexport.load runs the file in the unsigned domain.", stacklevel=2)
        if delegate.location not in self._contexts:
            self._contexts[delegate.location] = open_blob(delegate.data, options.performance_mode)
        context = self._contexts[delegate.location]
        if method not in context.info.graphs:
            raise InvalidInputError(
                f"The method {method} has a delegate whose graphs are {list(context.info.graphs)}."
            )
        graph = context.info.graphs[method]
        passed = [tensor for side in arguments_of(graph, options) for tensor in side]
        if len(passed) != count:
            raise InvalidInputError(f"A delegate has {len(passed)} tensors, and is given {count}.")
        own = {
            tie(t) or t.name: torch.zeros(t.size * t.dtype.itemsize, dtype=torch.uint8)
            for t in graph.inputs + graph.outputs
            if t not in passed
        }
        self._buffers += own.values()
        ends = graph.inputs + graph.outputs
        sources: list[Any] = [
            passed.index(t) if t in passed else own[tie(t) or t.name] for t in ends
        ]
        wide = [passed.index(t) for t in graph.inputs if t in passed and t.dtype == np.int64]

        def run(tensors: Sequence[torch.Tensor]) -> None:
            for position in wide:
                _require_32_bits(tensors[position])
            bound = [tensors[source] if isinstance(source, int) else source for source in sources]
            memory = dict(zip(graph.inputs + graph.outputs, map(_memory, bound), strict=True))
            results = context.run(method, {tensor.name: memory[tensor] for tensor in graph.inputs})
            for tensor, result in zip(graph.outputs, results, strict=True):
                if result.nbytes != memory[tensor].nbytes:
                    raise InvalidInputError(
                        f"A delegate gives {result.nbytes} bytes, not {memory[tensor].nbytes}."
                    )
                memory[tensor][:] = result.ravel().view(np.uint8)

        return run

    def reset(self) -> None:
        for buffer in self._buffers:
            buffer.zero_()

    def close(self) -> None:
        for context in self._contexts.values():
            context.close()
        self._contexts, self._others, self._data = {}, None, b""
