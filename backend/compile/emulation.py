"""Runs a finished graph on Qualcomm's emulator. Like a simulation, it takes and gives reals."""

from collections.abc import Sequence

import torch

from hexport.backend.compile import process
from hexport.backend.formats.specs import Options
from hexport.backend.ir.conversion import as_real, as_stored, torch_dtype
from hexport.backend.ir.graph import Graph
from hexport.backend.qnn.compiler import Compiled


def emulate(
    finished: Graph, compiled: Compiled, name: str, inputs: Sequence[torch.Tensor]
) -> list[torch.Tensor]:
    ends = zip(
        finished.inputs, as_stored(inputs, [t.encoding for t in finished.inputs]), strict=True
    )
    arrays = {end.name: x.to(torch_dtype(end.dtype)).numpy(force=True) for end, x in ends}
    results = map(torch.from_numpy, process.run(compiled, name, arrays))
    reals = as_real(list(results), [end.encoding for end in finished.outputs])
    return [x.float() if x.is_floating_point() else x for x in reals]


def run_finished(
    graph: Graph, options: Options, inputs: Sequence[torch.Tensor]
) -> list[torch.Tensor]:
    return emulate(graph, process.compile_graphs({"forward": graph}, options), "forward", inputs)
