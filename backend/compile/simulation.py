"""Runs a finished graph in PyTorch, rounded as HTP rounds."""

from collections.abc import Sequence

import torch

from hexport.backend.ir import HALF, ChannelEncoding, Graph, Node, Tensor, interpreter
from hexport.backend.ir.conversion import rounded


def as_held_by(tensor: Tensor, x: torch.Tensor) -> torch.Tensor:
    assert not isinstance(tensor.encoding, ChannelEncoding)
    return rounded(x.float(), tensor.encoding) if tensor.encoding or tensor.dtype == HALF else x


def rounding_step(node: Node, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
    first, *others = interpreter.evaluate(node, inputs)
    return [first if node.op.moves else as_held_by(node.output, first), *others]


def simulate(
    finished: Graph, inputs: Sequence[torch.Tensor], step: interpreter.Step = rounding_step
) -> list[torch.Tensor]:
    return interpreter.run(finished, list(map(as_held_by, finished.inputs, inputs)), step)
