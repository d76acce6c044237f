"""Quantizes the plans of `hexport.lower`. It works on the IR, so nothing is traced again."""

from collections.abc import Mapping
from typing import Any

import torch

from hexport.backend.analysis.accuracy import worst_sqnr
from hexport.backend.compile.simulation import Simulator
from hexport.backend.ir import reference
from hexport.backend.ir.graph import Graph
from hexport.partitioner.grouping import Partition
from hexport.partitioner.plan import Plan, RunPartition
from hexport.quantizer import encoder
from hexport.quantizer.batches import Batches
from hexport.quantizer.equalization import Equalizer
from hexport.quantizer.integer_io import make_ends_integer
from hexport.quantizer.recipe import Recipe
from hexport.quantizer.statistics import Statistics

_FIRST_SAMPLES = 2
"""How many samples equalization and prediction look at."""
_BEST_DB = 60.0
"""Past this, the error is that of HTP's own arithmetic, which is not simulated."""


class Session:
    def __init__(
        self,
        plans: Mapping[str, Plan],
        batches: Mapping[str, Batches],
        per_channel: bool,
        thorough: bool,
    ) -> None:
        self.plans, self.batches, self.thorough = plans, batches, thorough
        self.encoder = encoder.Encoder(per_channel, shares_weights=len(plans) > 1)
        self.statistics: dict[Partition, Statistics] = {}
        self._expected: list[list[Any]] = []

    @property
    def partitions(self) -> list[Partition]:
        return [partition for plan in self.plans.values() for partition in plan.partitions]

    def run(self, run_partition: RunPartition) -> list[list[Any]]:
        """Each method on its first samples. What one leaves in the buffers, the next finds."""
        state: dict[int, torch.Tensor] = {}
        return [
            plan.run(sample, run_partition, state)
            for method, plan in self.plans.items()
            for sample in self.batches[method].kept[:_FIRST_SAMPLES]
        ]

    def _equalize(self) -> None:
        equalizers = {part: Equalizer(part.graph) for part in self.partitions}
        if any(equalizer.links for equalizer in equalizers.values()):
            self.run(lambda part, inputs: reference.run(part.graph, inputs, equalizers[part]))
        for equalizer in equalizers.values():
            equalizer.apply()

    def _observe(self, part: Partition, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        return reference.run(part.graph, inputs, self.statistics[part])

    def calibrate(self, equalize: bool) -> None:
        if all(partition in self.statistics for partition in self.partitions):
            return
        # Methods would each scale their shared weights in their own way.
        if equalize and len(self.plans) == 1:
            self._equalize()
        self.statistics = {part: Statistics(part.graph) for part in self.partitions}
        state: dict[int, torch.Tensor] = {}
        for method, plan in self.plans.items():
            has_plenty = len(self.batches[method].kept) > 2 * _FIRST_SAMPLES
            for number, sample in enumerate(self.batches[method]):
                # Rounding that is fitted to a sample would flatter a prediction from it.
                held_out = has_plenty and number < _FIRST_SAMPLES
                for statistics in self.statistics.values():
                    statistics.with_covariance = self.thorough and not held_out
                plan.run(sample, self._observe, state)
        self._expected = self.run(lambda part, x: reference.run(part.graph, x))

    def encoded(self, recipe: Recipe, narrow_factors: bool = True) -> dict[Partition, Graph]:
        graphs = {}
        for plan in self.plans.values():
            schemes = {node.name: recipe.scheme_of(node) for node in plan.program.graph.nodes}
            for part in plan.partitions:
                graphs[part] = self.encoder.encode(self.statistics[part], schemes.__getitem__)
                if narrow_factors:
                    encoder.narrow_factors(graphs[part], self.statistics[part], schemes.__getitem__)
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
        outputs = self.run(lambda part, x: simulators[part](x))
        return min(worst_sqnr(self._expected, outputs), _BEST_DB)
