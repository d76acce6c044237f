"""Which of a graph's tensors have a range of their own, and of what kind."""

from collections.abc import Iterable, Mapping

import torch

from hexport.backend.analysis.values import Facts, Trait, Values, before_layers
from hexport.backend.ir import FLOAT, HALF_MAX, Graph, Tensor, ops
from hexport.quantizer.ranges import OutputRange, Range, SoftmaxRange

Given = Mapping[Tensor, Facts]


class Statistics:
    def __init__(
        self, graph: Graph, given: Given, inner: Iterable[Tensor] = (), with_room: bool = True
    ) -> None:
        """`inner` are the outputs that a later graph's layers read.

        `with_room` gives the tensors that no layer follows more than the range that was seen.
        """
        self.graph = graph = graph.spelled_out()
        self.consumers, self.producers = graph.consumers(), graph.producers()
        self.values, feeding = Values(graph, given), before_layers(graph, inner)
        last = (node for node in graph.nodes if node.origin and feeding.isdisjoint(node.outputs))
        self.tail = list(last) if with_room else []
        self.ranges: dict[Tensor, Range] = {}
        tail = set(self.tail)
        for node in graph.nodes:
            result, users = node.output, self.consumers[node.output]
            if result.dtype != FLOAT or result.name or result.encoding:
                continue
            shares = node.op.moves and not node.inputs[0].is_constant
            is_clamped = len(users) == 1 and users[0].op.clamps and not users[0].needs_float
            facts = self.values[result]
            is_scores = not shares and self._feeds_only_softmax(result)
            if is_scores and (facts.has(Trait.MASK) or node not in tail):
                self.ranges[result] = SoftmaxRange()
            elif not shares and not is_clamped and not facts.has(Trait.MASK):
                self.ranges[result] = OutputRange() if node in tail else Range()
                # A count can be anything within its bounds, whatever calibration happens to see.
                if facts.has(Trait.COUNTED) and facts.bounds.size <= HALF_MAX and node not in tail:
                    self.ranges[result].observe(torch.tensor(facts.bounds[:2]))

    def extremes(self, tensor: Tensor) -> tuple[float, float]:
        """As calibration saw them, or none where it kept no range."""
        while (
            tensor not in self.ranges and (source := self.producers.get(tensor)) and source.op.moves
        ):
            tensor = source.inputs[0]
        seen = self.ranges.get(tensor)
        is_plain = seen and not isinstance(seen, SoftmaxRange)
        return seen.extremes if seen and is_plain else self.values[tensor].bounds[:2]

    def _feeds_only_softmax(self, tensor: Tensor) -> bool:
        users = self.consumers[tensor]
        is_softmax = (
            (user.op is ops.Softmax and user.params.get("beta", 1) == 1)
            or (user.op is ops.Reshape and self._feeds_only_softmax(user.output))
            for user in users
        )
        return {user.output.shape[-1] for user in users} == {tensor.shape[-1]} and all(is_softmax)
