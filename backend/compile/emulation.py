"""Runs a finished graph on Qualcomm's emulator. Like a simulation, it takes and gives reals."""

import torch

from hexport.backend.compile import process
from hexport.backend.execution import RunPart
from hexport.backend.formats.specs import Options
from hexport.backend.ir.conversion import Tensors, as_real, as_stored, torch_dtype
from hexport.backend.ir.graph import Graph
from hexport.backend.qnn.compiler import Compiled


def emulate(finished: Graph, compiled: Compiled, name: str, inputs: Tensors) -> list[torch.Tensor]:
    stored = as_stored(inputs, [end.encoding for end in finished.inputs])
    ends = zip(finished.inputs, stored, strict=True)
    arrays = {end.name: x.to(torch_dtype(end.dtype)).numpy(force=True) for end, x in ends}
    results = map(torch.from_numpy, process.run(compiled, name, arrays))
    reals = as_real(list(results), [end.encoding for end in finished.outputs])
    return [x.float() if x.is_floating_point() else x for x in reals]


def run_finished(graph: Graph, options: Options, inputs: Tensors) -> list[torch.Tensor]:
    return emulate(graph, process.compile_graphs({"forward": graph}, options), "forward", inputs)


def on_emulator(options: Options) -> RunPart:
    return lambda part, inputs: run_finished(part.finished, options, inputs)
