"""A context binary from anywhere, as a module."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from hexport.backend import precompiled
from hexport.backend.errors import InvalidInputError
from hexport.backend.formats import blob, files
from hexport.backend.formats.specs import Options
from hexport.backend.ir.conversion import torch_dtype
from hexport.backend.ir.graph import Tensor
from hexport.backend.qnn.description import ContextInfo
from hexport.backend.qnn.emulator import describe_blob
from hexport.backend.socs import soc_by_id
from hexport.runtime.contexts import arguments_of


class ContextBinary(torch.nn.Module):
    """Call it from any model, and `lower` or `HtpPartitioner` makes it a delegate as it is.

    It takes and gives the graph's own types. `inputs` and `outputs` have their scales.
    """

    def __init__(
        self, source: files.PathLike | blob.Bytes, graph: str | None = None, **options: Any
    ) -> None:
        """`graph` picks one of several. The `options` are those of `compile_specs`."""
        super().__init__()
        data = files.read(source)
        self.info: ContextInfo = describe_blob(data)
        if graph is None and len(self.info.graphs) == 1:
            (graph,) = self.info.graphs
        if graph not in self.info.graphs:
            raise InvalidInputError(f"Name one of the binary's graphs: {list(self.info.graphs)}.")
        chip = soc_by_id(self.info.soc_id, self.info.arch, self.info.graphs[graph].vtcm_mb)
        settings = replace(Options.create(chip, **options), foreign=True)
        self._stored_order, self.outputs = arguments_of(self.info.graphs[graph], settings)
        self.inputs: Sequence[Tensor] = sorted(self._stored_order, key=_position)
        for tensor in self.outputs:
            if tensor.name.find("output_") > 0:
                raise InvalidInputError(f"The stock runtime would skip the output {tensor.name}.")
        results = [(tensor.shape, tensor.dtype.name) for tensor in self.outputs]
        names = [tensor.name for tensor in self._stored_order]
        self._call = str(precompiled.Call(graph, names, results, precompiled.spec_text(settings)))
        binary = bytearray(blob.unwrap(data))
        self.binary = torch.nn.Buffer(torch.frombuffer(binary, dtype=torch.uint8))

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor | tuple[torch.Tensor, ...]:
        wanted = [(list(tensor.shape), torch_dtype(tensor.dtype)) for tensor in self.inputs]
        if (given := [(list(x.shape) or [1], x.dtype) for x in inputs]) != wanted:
            raise InvalidInputError(f"The context takes {wanted}, and was given {given}.")
        by_tensor = dict(zip(self.inputs, inputs, strict=True))
        ordered = [by_tensor[tensor].contiguous() for tensor in self._stored_order]
        results = precompiled.run_context(ordered, self.binary, self._call)
        return results[0] if len(results) == 1 else tuple(results)


def _position(tensor: Tensor) -> int:
    """ExecuTorch's back ends number their inputs. Others keep the binary's order."""
    found = re.match(r"input_(\d+)", tensor.name)
    return int(found[1]) if found else 0
