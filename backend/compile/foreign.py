"""Gives a kernel to a QNN operator that only a user's lowering knows: the emulator's own."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from hexport.backend.compile import trials
from hexport.backend.compile.emulation import run_finished
from hexport.backend.formats.specs import Options
from hexport.backend.ir import Graph, Node, Tensor, ops
from hexport.backend.passes.engine import Choices
from hexport.backend.socs import DEFAULT_SOC


def _on_emulator(node: Node, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    graph = Graph(nodes=[node]).copy()
    (twin,) = graph.nodes
    for tensor in graph.tensors():
        tensor.dtype, tensor.encoding = tensor.kind, None
    for index, tensor in enumerate(dict.fromkeys(twin.computed)):
        graph.inputs.append(Tensor(tensor.shape, tensor.dtype, name=f"input_{index}"))
        graph.nodes.insert(index, Node(ops.Cast, graph.inputs[-1:], [tensor]))
    for index, tensor in enumerate(twin.outputs):
        graph.outputs.append(Tensor(tensor.shape, tensor.dtype, name=f"output_{index}"))
        graph.nodes.append(Node(ops.Cast, [tensor], graph.outputs[-1:], origin=node.origin))
    options, given = Options.create(DEFAULT_SOC), dict(zip(node.inputs, inputs, strict=True))
    if (finished := trials.finish(graph, options, Choices())).refusals:
        raise RuntimeError(*finished.refusals.values())
    return run_finished(finished, options, [given[t] for t in dict.fromkeys(node.computed)])


def give_kernels(graph: Graph) -> None:
    for node in graph.nodes:
        if not node.op.is_defined:
            node.op = replace(node.op, evaluate=_on_emulator)
