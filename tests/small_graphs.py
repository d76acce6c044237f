"""IR graphs for the tests of single passes."""

import numpy as np
import torch

from hexport.backend import passes
from hexport.backend.frontend.builder import Builder
from hexport.backend.ir import interpreter, ops
from hexport.backend.ir.graph import Graph, Node, Tensor
from hexport.backend.ir.verifier import verify
from hexport.backend.passes.engine import Choices

BY_NAME = {each.name: each for stage in passes.PASSES.values() for each in stage}


def graph_of(function, inputs):
    g, graph = Builder(), Graph()
    graph.inputs = [Tensor(tuple(x.shape), x.numpy().dtype, name="input") for x in inputs]
    kinds = (np.dtype("int32") if end.dtype == "uint8" else end.dtype for end in graph.inputs)
    values = [
        g.value(g.emit(ops.Cast, end, dtype=kind))
        for end, kind in zip(graph.inputs, kinds, strict=True)
    ]
    result = function(g, *values).stored()
    graph.outputs = [Tensor(result.shape, result.dtype, name="output")]
    graph.nodes = [*g.nodes, Node(ops.Cast, [result], graph.outputs[:])]
    graph.prune()
    return graph


def spelling(graph):
    """Its operators, but for the casts at its ends and reshapes, which cost nothing."""
    inner = (
        n for n in graph.nodes if not (n.inputs[0].name or n.output.name or n.op is ops.Reshape)
    )
    return " ".join(node.op.name.removeprefix("ElementWise") for node in inner)


def check_pass(name, graph, inputs):
    """Whether it changed the graph. It must not change the values."""
    expected, before = interpreter.run(graph, inputs), str(graph)
    BY_NAME[name].run(graph, Choices())
    verify(graph)
    torch.testing.assert_close(interpreter.run(graph, inputs), expected, rtol=1e-4, atol=6e-4)
    return str(graph) != before
