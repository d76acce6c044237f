"""Runs a graph exactly, to see which of its values fp16 could not hold, and at what cost."""

import math
from collections.abc import Collection, Sequence

import torch

from hexport.backend.analysis.accuracy import sqnr
from hexport.backend.analysis.hazards import WIDEST_ANGLE
from hexport.backend.ir import FLOAT, Graph, Node, Tensor, interpreter, ops
from hexport.backend.ir.conversion import rounded

SMALLEST_PRECISE = 2.0**-14

_GOOD_ENOUGH_DB = 30
_MOST_CANCELLED = 16


class Trial:
    """One run. With `forgiving`, a NaN only shows that the inputs left the model's domain."""

    def __init__(self, graph: Graph, inputs: Sequence[torch.Tensor], forgiving: bool) -> None:
        self.graph, self.inputs, self.forgiving = graph, inputs, forgiving
        self.peaks: dict[Tensor, float] = {}
        self.faint: set[Tensor] = set()
        """They hold numbers too small for fp16 where that may matter."""
        self.cancelling: list[Node] = []
        self.wide_angles: list[Node] = []
        self.roundings: dict[Node, torch.Tensor] = {}
        self.outputs = interpreter.run(graph, inputs, self._observe)

    def _peak(self, value: torch.Tensor) -> float:
        peak = max(-value.min().item(), value.max().item())
        if math.isnan(peak):
            numbers = value.nan_to_num(0, math.inf, -math.inf)
            return self._peak(numbers) if self.forgiving else math.inf
        return peak

    def _observe(self, node: Node, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        try:
            results = interpreter.evaluate(node, inputs)
        except (RuntimeError, IndexError) as error:
            if self.forgiving:
                raise
            self.graph.refusals[node.origin] = f"it failed on the example: {error}"
            results = [torch.zeros(tensor.shape, dtype=inputs[0].dtype) for tensor in node.outputs]
        tensor, operands = node.output, [self.peaks.get(t, 0) for t in node.inputs]
        if tensor.dtype != FLOAT or tensor.encoding:
            return results
        is_view = node.op.views and node.inputs[0] in self.peaks
        peak = self.peaks[tensor] = operands[0] if is_view else self._peak(results[0])
        if 0 < peak < SMALLEST_PRECISE * 16:
            self.faint.add(tensor)
        if node.op.has_pole and (inputs[-1].abs() < SMALLEST_PRECISE).any():
            self.faint.add(node.inputs[-1])
        if node.op is ops.Multiply and node.inputs[1].is_constant:
            if 0 < self._peak(inputs[1]) < SMALLEST_PRECISE:
                self.faint.add(node.inputs[1])
        if node.op.adds and not node.needs_float:
            self.cancelling += [node] * (peak * _MOST_CANCELLED < max(operands) < math.inf)
        if node.op.periodic and operands[0] > WIDEST_ANGLE:
            self.wide_angles.append(node)
        if node.op.rounds and not self.forgiving:
            self.roundings[node] = results[0]
        return results

    def above(self, limit: float) -> set[Tensor]:
        return {tensor for tensor, peak in self.peaks.items() if peak > limit}

    def _in_half(self, spoiled: Collection[Tensor]) -> tuple[list[torch.Tensor], list[Node]]:
        """The outputs with only these tensors in fp16, and the roundings that then go otherwise."""
        flipped = []

        def stored(tensor: Tensor, value: torch.Tensor) -> torch.Tensor:
            if tensor not in spoiled or tensor.dtype != FLOAT or tensor.encoding:
                return value
            return rounded(value.nan_to_num(), None)

        def step(node: Node, values: list[torch.Tensor]) -> list[torch.Tensor]:
            operands = zip(node.inputs, values, strict=True)
            given = [stored(t, x) if t.is_constant else x for t, x in operands]
            results = interpreter.evaluate(node, given)
            if node in self.roundings and not torch.equal(results[0], self.roundings[node]):
                flipped.append(node)
            return list(map(stored, node.outputs, results, strict=True))

        return interpreter.run(self.graph, self.inputs, step), flipped

    def flipped_roundings(self) -> list[Node]:
        everything = self.graph.tensors() if self.roundings else []
        return self._in_half(set(everything))[1] if everything else []

    def is_spoiled_by(self, tensors: Collection[Tensor]) -> bool:
        """Whether an output goes wrong when these, and nothing else, are in fp16."""
        if not tensors:
            return False
        for exact, found in zip(self.outputs, self._in_half(tensors)[0], strict=True):
            judged = exact.isfinite() | (not self.forgiving)
            if sqnr(exact[judged], found[judged]) < _GOOD_ENOUGH_DB:
                return True
        return False
