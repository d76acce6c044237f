"""What calibration learns about a graph."""

from collections import defaultdict

import torch
import torch.nn.functional as F

from hexport.backend.analysis.values import Trait, Values, before_layers
from hexport.backend.frontend.value_survey import Survey
from hexport.backend.ir import interpreter
from hexport.backend.ir.encoding import Encoding
from hexport.backend.ir.graph import FLOAT, HALF_MAX, Node, Tensor
from hexport.backend.ir.kinds import CHANNEL_AXES, CLAMPS, MOVES
from hexport.partitioner.grouping import Partition
from hexport.quantizer.ranges import OutputRange, Range, SoftmaxRange

_WIDEST_COVARIANCE = 8192


def _patches(node: Node, x: torch.Tensor) -> torch.Tensor | None:
    """A row for each place where the layer applies its weights, in the order of `weight_matrix`."""
    if node.op == "FullyConnected":
        return x.reshape(-1, x.shape[-1])
    if node.op != "Conv2d" or node.params["group"] > 1:
        return None
    (top, bottom), (left, right) = node.params["pad_amount"]
    x = F.pad(x, (0, 0, left, right, top, bottom))
    settings = zip(
        node.inputs[1].shape, node.params["stride"], node.params["dilation"], strict=False
    )
    for axis, (taps, stride, gap) in enumerate(settings, start=1):
        x = x.unfold(axis, (taps - 1) * gap + 1, stride)[..., ::gap]
    return x.reshape(-1, node.inputs[1].size // node.inputs[1].shape[-1])


class Moments:
    """Of a layer's input."""

    def __init__(self) -> None:
        self.rows = self.patches = 0
        self.total: torch.Tensor = torch.zeros(())
        self.patch_total: torch.Tensor = torch.zeros(())
        self.products: torch.Tensor | None = None

    def observe(self, x: torch.Tensor) -> None:
        self.rows += x.numel() // x.shape[-1]
        self.total = self.total + x.sum(tuple(range(x.dim() - 1)))

    def observe_patches(self, patches: torch.Tensor) -> None:
        if self.products is None:
            self.products = torch.zeros(patches.shape[1], patches.shape[1])
        self.products.addmm_(patches.T, patches)
        self.patches += len(patches)
        self.patch_total = self.patch_total + patches.sum(0)

    @property
    def mean(self) -> torch.Tensor:
        return self.total / self.rows

    @property
    def patch_mean(self) -> torch.Tensor:
        return self.patch_total / self.patches

    def covariance(self) -> torch.Tensor | None:
        if self.products is None:
            return None
        return self.products / self.patches - torch.outer(self.patch_mean, self.patch_mean)


class Statistics:
    def __init__(
        self, part: Partition, survey: Survey, with_covariance: bool, with_room: bool
    ) -> None:
        """`with_room` gives the tensors that no layer follows more than the range that was seen."""
        self.graph = graph = part.graph
        self.consumers, self._producers = graph.consumers(), graph.producers()
        self.with_covariance = with_covariance
        self.values = Values(
            graph, dict(zip(graph.inputs, map(survey.facts, part.inputs), strict=True))
        )
        inner = [
            t
            for t, node in zip(graph.outputs, part.outputs, strict=True)
            if survey.feeds_layer(node)
        ]
        feeding = before_layers(graph, inner)
        self.tail = [
            n for n in graph.nodes if with_room and n.origin and feeding.isdisjoint(n.outputs)
        ]
        self.ranges: dict[Tensor, Range] = {}
        self.encodings: dict[Tensor, Encoding] = {}
        """As they were last chosen from the ranges."""
        self.moments: defaultdict[object, Moments] = defaultdict(Moments)
        tail = set(self.tail)
        for node in graph.nodes:
            result, users = node.output, self.consumers[node.output]
            if result.dtype != FLOAT or result.name or result.encoding:
                continue
            shares = node.op in MOVES and node.inputs[0].data is None
            is_clamped = len(users) == 1 and users[0].op in CLAMPS and not users[0].needs_float
            facts = self.values[result]
            if (
                self._feeds_only_softmax(result)
                and not shares
                and (facts.has(Trait.MASK) or node not in tail)
            ):
                self.ranges[result] = SoftmaxRange()
            elif not shares and not is_clamped and not facts.has(Trait.MASK):
                self.ranges[result] = OutputRange() if node in tail else Range()
                # A count can be anything within its bounds, whatever calibration happens to see.
                if facts.has(Trait.COUNTED) and facts.bounds.size <= HALF_MAX and node not in tail:
                    self.ranges[result].observe(torch.tensor(facts.bounds[:2]))

    def extremes(self, tensor: Tensor) -> tuple[float, float]:
        """As calibration saw them, or none where it kept no range."""
        while (
            tensor not in self.ranges
            and (source := self._producers.get(tensor))
            and source.op in MOVES
        ):
            tensor = source.inputs[0]
        seen = self.ranges.get(tensor)
        is_plain = seen and not isinstance(seen, SoftmaxRange)
        return seen.extremes if seen and is_plain else self.values[tensor].bounds[:2]

    def _feeds_only_softmax(self, tensor: Tensor) -> bool:
        users = self.consumers[tensor]
        return (
            bool(users)
            and all(
                (user.op == "Softmax" and user.params.get("beta", 1) == 1)
                or (user.op == "Reshape" and self._feeds_only_softmax(user.output))
                for user in users
            )
            and all(user.output.shape[-1] == tensor.shape[-1] for user in users)
        )

    @staticmethod
    def key(layer: Node) -> object:
        """Linear layers that read one tensor share its moments."""
        return layer.inputs[0] if layer.op == "FullyConnected" else layer

    def observe(self, held_out: bool, node: Node, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        """A step for `interpreter.run`. Weights are not fitted to a sample that is held out."""
        results = interpreter.evaluate(node, inputs)
        if node.output in self.ranges:
            self.ranges[node.output].observe(results[0], held_out)
        if node.op in CHANNEL_AXES and node.inputs[1].data is not None and not held_out:
            first = next(n for n in self.consumers[node.inputs[0]] if self.key(n) is self.key(node))
            if first is node:
                moments = self.moments[self.key(node)]
                moments.observe(inputs[0])
                patches = _patches(node, inputs[0]) if self.with_covariance else None
                if patches is not None and patches.shape[1] <= _WIDEST_COVARIANCE:
                    moments.observe_patches(patches)
        return results
