"""Runs a finished graph on real numbers: on the emulator, or in PyTorch rounded as HTP rounds."""

from collections.abc import Sequence

import numpy as np
import torch

from hexport.backend.compile import process
from hexport.backend.ir import interpreter
from hexport.backend.ir.conversion import as_real, as_stored
from hexport.backend.ir.encoding import Array, Encoding
from hexport.backend.ir.graph import FLOAT, HALF, HALF_MAX, Graph, Node, Tensor
from hexport.backend.ir.kinds import MOVES
from hexport.backend.qnn.compiler import Compiled


def rounded(x: torch.Tensor, encoding: Encoding | None) -> torch.Tensor:
    """To the encoding's steps, or to fp16."""
    if encoding is None:
        return x.clamp(-HALF_MAX, HALF_MAX).half().float()
    low, high = (limit - encoding.zero_point for limit in encoding.limits)
    return (x * (1 / encoding.scale)).round_().clamp_(low, high).mul_(encoding.scale)


class _InRealNumbers:
    def __init__(self, finished: Graph, original: Graph | None) -> None:
        """It takes and gives real numbers, except where `original` has integers at its ends."""
        ends = (*original.inputs, *original.outputs) if original else ()
        self._integer_ends = {tensor.name for tensor in ends if tensor.dtype != FLOAT}
        self._input_encodings, self._output_encodings = (
            [tensor.encoding if tensor.name in self._integer_ends else None for tensor in side]
            for side in (finished.inputs, finished.outputs)
        )

    def run(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        raise NotImplementedError

    def __call__(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        return as_stored(self.run(as_real(inputs, self._input_encodings)), self._output_encodings)


class Emulation(_InRealNumbers):
    def __init__(self, finished: Graph, original: Graph, compiled: Compiled) -> None:
        super().__init__(finished, original)
        self._finished, self._compiled = finished, compiled

    def run(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        (name,) = self._compiled.info.graphs
        return run_on_reals(self._finished, self._compiled, name, inputs)[1]


class Simulator(_InRealNumbers):
    def __init__(self, finished: Graph, original: Graph | None = None) -> None:
        super().__init__(finished, original)
        self.graph = finished.copy()
        self._stored: dict[Tensor, Encoding | None] = {}
        for tensor in self.graph.tensors():
            if not (
                tensor.encoding or (tensor.dtype == HALF and tensor.name not in self._integer_ends)
            ):
                continue
            if tensor.data is None:
                assert tensor.encoding is None or isinstance(tensor.encoding, Encoding)
                self._stored[tensor] = tensor.encoding
            elif tensor.encoding:
                tensor.data = tensor.encoding.dequantize(tensor.data)
            else:
                tensor.data = interpreter.as_torch(tensor.data).float().numpy()
            tensor.dtype, tensor.encoding = FLOAT, None

    def step(self, node: Node, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        first, *others = interpreter.evaluate(node, inputs)
        if node.output in self._stored and node.op not in MOVES:
            first = rounded(first, self._stored[node.output])
        return [first, *others]

    def run(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        return interpreter.run(self.graph, inputs, self.step)


def _real(stored: Array, tensor: Tensor) -> torch.Tensor:
    real = tensor.encoding.dequantize(stored) if tensor.encoding else stored
    return torch.from_numpy(np.array(real, FLOAT if real.dtype == HALF else None))


def run_on_reals(
    finished: Graph, compiled: Compiled, name: str, inputs: Sequence[torch.Tensor]
) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    """What `Simulator` does, on the emulator. Gives the inputs as they were stored, too."""
    arrays = {}
    for tensor, x in zip(finished.inputs, inputs, strict=True):
        stored = (x.float() if x.is_floating_point() else x).numpy(force=True).reshape(tensor.shape)
        if tensor.encoding and x.is_floating_point():
            stored = tensor.encoding.quantize(stored)
        arrays[tensor.name] = stored.astype(tensor.dtype)
    results = process.run(compiled, name, arrays)
    taken = list(map(_real, arrays.values(), finished.inputs))
    return taken, list(map(_real, results, finished.outputs))
