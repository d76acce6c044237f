"""Quantizes the plans of `hexport.lower`. It works on the IR, so nothing is traced again."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch

from hexport.backend import reference
from hexport.backend.accuracy import worst_sqnr
from hexport.backend.ir import Graph
from hexport.partitioner.grouping import Partition
from hexport.partitioner.plan import Plan, RunPartition
from hexport.quantizer.batches import Batches, Sample
from hexport.quantizer.encoder import Encoder
from hexport.quantizer.equalization import Equalizer
from hexport.quantizer.integer_io import make_ends_integer
from hexport.quantizer.recipe import Recipe
from hexport.quantizer.simulation import Simulator
from hexport.quantizer.statistics import Statistics

_SAMPLES_TO_EQUALIZE = 2
_SAMPLES_TO_PREDICT = 2


class Session:
    def __init__(
        self,
        plans: Mapping[str, Plan],
        batches: Mapping[str, Batches],
        per_channel: bool,
        thorough: bool,
    ) -> None:
        self.plans, self.batches, self.thorough = plans, batches, thorough
        self.encoder = Encoder(per_channel, shares_weights=len(plans) > 1)
        self.statistics: dict[Partition, Statistics] = {}
        self._expected: list[list[Any]] = []

    @property
    def partitions(self) -> list[Partition]:
        return [partition for plan in self.plans.values() for partition in plan.partitions]

    def run(
        self, run_partition: RunPartition, samples: Callable[[Batches], Iterable[Sample]]
    ) -> Iterator[list[Any]]:
        """Each method in turn, on its samples. What one leaves in the buffers, the next finds."""
        state: dict[int, torch.Tensor] = {}
        for method, plan in self.plans.items():
            for sample in samples(self.batches[method]):
                yield plan.run(sample, run_partition, state)

    def _observe(
        self, steps: Mapping[Partition, Any], samples: Callable[[Batches], Iterable[Sample]]
    ) -> None:
        for _ in self.run(lambda part, x: reference.run(part.graph, x, steps[part]), samples):
            pass

    def calibrate(self) -> None:
        if all(partition in self.statistics for partition in self.partitions):
            return
        import os

        if (
            len(self.plans) == 1 and os.environ.get("EQ") != "0"
        ):  # Each method would scale its copy of the weights its own way.
            equalizers = {part: Equalizer(part.graph) for part in self.partitions}
            if any(equalizer.links for equalizer in equalizers.values()):
                self._observe(equalizers, lambda batches: batches.kept[:_SAMPLES_TO_EQUALIZE])
            for equalizer in equalizers.values():
                equalizer.apply()
        self.statistics = {part: Statistics(part.graph) for part in self.partitions}
        self._expected = []
        state: dict[int, torch.Tensor] = {}
        for method, plan in self.plans.items():
            held_out = len(self.batches[method].kept) > 2 * _SAMPLES_TO_PREDICT
            for number, sample in enumerate(self.batches[method]):
                predicts = number < _SAMPLES_TO_PREDICT
                for statistics in self.statistics.values():
                    # Rounding that is fitted to a sample would flatter a prediction from it.
                    statistics.with_covariance = self.thorough and not (predicts and held_out)
                outputs = plan.run(
                    sample,
                    lambda part, x: reference.run(part.graph, x, self.statistics[part]),
                    state,
                )
                if predicts:
                    self._expected.append(outputs)

    def encoded(self, recipe: Recipe) -> dict[Partition, Graph]:
        graphs = {}
        for plan in self.plans.values():
            nodes = {node.name: node for node in plan.program.graph.nodes}
            scheme_of = functools.cache(lambda name, nodes=nodes: recipe.scheme_of(nodes[name]))
            for part in plan.partitions:
                graphs[part] = self.encoder.encode(self.statistics[part], scheme_of)
        return graphs

    def apply(self, recipe: Recipe, integer_io: bool) -> None:
        for part, graph in self.encoded(recipe).items():
            part.graph = graph
        if integer_io:
            for plan in self.plans.values():
                make_ends_integer(plan)

    def predict(self, finished: Mapping[Partition, Graph]) -> float:
        """The SQNR of the worst output, over the first samples."""
        simulators = {
            part: Simulator(graph, self.statistics[part].graph) for part, graph in finished.items()
        }
        samples = lambda batches: batches.kept[:_SAMPLES_TO_PREDICT]
        actual = list(self.run(lambda part, x: simulators[part](x), samples))
        return worst_sqnr(self._expected, actual)
