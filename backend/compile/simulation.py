"""Runs a finished graph in PyTorch, rounded as HTP rounds."""

import math
from collections.abc import Mapping, Sequence

import torch

from hexport.backend.analysis.values import MASKED
from hexport.backend.compile.curves import table_errors
from hexport.backend.formats.specs import Options
from hexport.backend.ir import (
    HALF,
    HALF_MAX,
    ChannelEncoding,
    Encoding,
    Graph,
    Node,
    Tensor,
    interpreter,
    ops,
)
from hexport.backend.ir.conversion import rounded


def as_held_by(tensor: Tensor, x: torch.Tensor) -> torch.Tensor:
    assert not isinstance(tensor.encoding, ChannelEncoding)
    return rounded(x.float(), tensor.encoding) if tensor.encoding or tensor.dtype == HALF else x


def rounding_step(node: Node, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
    first, *others = interpreter.evaluate(node, inputs)
    return [first if node.op.moves else as_held_by(node.output, first), *others]


def step_with_tables(finished: Graph, options: Options) -> interpreter.Step:
    """It also errs as the tables of curves do."""
    errors = table_errors(finished, options)

    def step(node: Node, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        if node not in errors:
            return rounding_step(node, inputs)
        error = errors[node][inputs[0].half().view(torch.int16).int()]
        return [as_held_by(node.output, interpreter.evaluate(node, inputs)[0] + error)]

    return step


def simulate(
    finished: Graph,
    inputs: Sequence[torch.Tensor],
    step: interpreter.Step = rounding_step,
    ready: Mapping[Tensor, torch.Tensor] | None = None,
) -> list[torch.Tensor]:
    return interpreter.run(
        finished, list(map(as_held_by, finished.inputs, inputs, strict=True)), step, ready
    )


class Simulator:
    """For many calls: it holds the weights in float32, in the order that PyTorch reads fastest."""

    def __init__(self, finished: Graph, options: Options) -> None:
        self._graph, self._step = finished, step_with_tables(finished, options)
        self._ready = {t: interpreter.value_of(t) for t in finished.tensors() if t.is_constant}
        for kernel in {node.inputs[1] for node in finished.nodes if node.op is ops.Conv2d}:
            if kernel in self._ready:
                self._ready[kernel] = self._ready[kernel].movedim(3, 0).contiguous().movedim(0, 3)

    def __call__(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        return simulate(self._graph, inputs, self._step, self._ready)


def clipped_shares(
    encoded: Graph, inputs: Sequence[torch.Tensor]
) -> tuple[list[torch.Tensor], dict[str, float]]:
    """The outputs, and by origin the share of a result's power that lies past its range."""
    shares, readers = dict[str, float](), encoded.spelled_out().consumers()

    def is_scores(tensor: Tensor) -> bool:
        """Low ones are cut off by design."""
        viewed = (each.output for each in readers[tensor] if each.op.views)
        return any(each.op is ops.Softmax for each in readers[tensor]) or any(
            map(is_scores, viewed)
        )

    def step(node: Node, operands: list[torch.Tensor]) -> list[torch.Tensor]:
        x, *others = interpreter.evaluate(node, operands)
        if not x.is_floating_point():
            return [x, *others]
        encoding, real = node.output.encoding, x.where(x > MASKED, 0)
        low, high = encoding.range if isinstance(encoding, Encoding) else (-HALF_MAX, HALF_MAX)
        low = -math.inf if is_scores(node.output) else low
        if lost := (real - real.clamp(low, high)).square().sum().item():
            share = lost / real.square().sum().item()
            shares[node.origin] = max(shares.get(node.origin, 0), share)
        return [x.where(x <= MASKED, x.clamp(low, high)), *others]

    return interpreter.run(encoded, inputs, step), shares
