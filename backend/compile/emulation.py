"""Runs a piece of the IR on Qualcomm's emulator."""

from collections.abc import Sequence

import torch

from hexport.backend.compile import compilation, process
from hexport.backend.formats.specs import Options
from hexport.backend.ir.graph import Graph, Node, Tensor
from hexport.backend.socs import DEFAULT_SOC


def run_finished(
    graph: Graph, options: Options, inputs: Sequence[torch.Tensor]
) -> list[torch.Tensor]:
    compiled = process.compile_graphs({"forward": graph}, options)
    arrays = {tensor.name: x.numpy() for tensor, x in zip(graph.inputs, inputs, strict=True)}
    return list(map(torch.from_numpy, process.run(compiled, "forward", arrays)))


def emulate(node: Node, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """One node, in fp16."""
    graph, operands, given = Graph(), [], list[torch.Tensor]()
    for tensor, value in zip(node.inputs, inputs, strict=True):
        operands.append(Tensor(tensor.shape, tensor.dtype, data=tensor.data))
        if tensor.data is None:
            graph.inputs.append(Tensor(tensor.shape, tensor.dtype, name=f"input_{len(given)}"))
            graph.nodes.append(Node("Cast", graph.inputs[-1:], operands[-1:]))
            given.append(value)
    results = [Tensor(tensor.shape, tensor.dtype) for tensor in node.outputs]
    graph.nodes.append(Node(node.op, operands, results, node.params, node.origin))
    for index, result in enumerate(results):
        graph.outputs.append(Tensor(result.shape, result.dtype, name=f"output_{index}"))
        graph.nodes.append(Node("Cast", [result], graph.outputs[-1:], origin=node.origin))
    options = Options.create(DEFAULT_SOC)
    return run_finished(compilation.finish(graph, options, None), options, given)
