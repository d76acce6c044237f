"""Runs the IR in PyTorch, in real numbers: for folding, range checks and calibration."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from hexport.backend.ir.conversion import Tensors, torch_dtype
from hexport.backend.ir.graph import FLOAT, Graph, Node, Tensor

Step = Callable[[Node, list[torch.Tensor]], Tensors]


def _conformed(x: torch.Tensor, tensor: Tensor) -> torch.Tensor:
    return x.reshape(tensor.shape).to(torch_dtype(FLOAT if tensor.kind == FLOAT else tensor.dtype))


def value_of(constant: Tensor) -> torch.Tensor:
    return torch.from_numpy(constant.data)


def evaluate(node: Node, inputs: Tensors) -> list[torch.Tensor]:
    kernel, whole = node.op.kernel, node.op.evaluate
    results: Any = kernel(*inputs, **node.params) if kernel else whole and whole(node, inputs)
    listed = results if isinstance(results, Sequence) else [results]
    return [_conformed(*pair) for pair in zip(listed, node.outputs, strict=True)]


@torch.no_grad()
def run(
    graph: Graph, inputs: Tensors, step: Step = evaluate, ready: Mapping[Tensor, Any] | None = None
) -> list[torch.Tensor]:
    """`step` computes each node, and may watch or disturb it. `ready` spares deriving constants."""
    values = {t: _conformed(x, t) for t, x in zip(graph.inputs, inputs, strict=True)}
    values |= ready or {}
    last_use = {t: node for node in graph.steps for t in node.inputs if t not in graph.outputs}
    for node in graph.steps:
        arguments = [values[t] if t in values else value_of(t) for t in node.inputs]
        values.update(zip(node.outputs, step(node, arguments), strict=True))
        for tensor in node.inputs:
            if last_use.get(tensor) is node:
                values.pop(tensor, None)
    return [values[tensor] for tensor in graph.outputs]
