"""Quantizes the plans of `hexport.lower`. It works on the IR, so nothing is traced again."""

import functools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from hexport.backend.analysis.accuracy import combined, worst_sqnr
from hexport.backend.compile import audit, process
from hexport.backend.compile.simulation import Emulation, Simulator
from hexport.backend.ir import interpreter
from hexport.backend.ir.graph import Graph, Node, Tensor
from hexport.partitioner.execution import RunPartition, State, run_exactly
from hexport.partitioner.grouping import Partition
from hexport.partitioner.integer_outputs import Judge, reals_only
from hexport.partitioner.plan import Plan
from hexport.quantizer import encoder
from hexport.quantizer.batches import Batches, Sample
from hexport.quantizer.equalization import Equalizer
from hexport.quantizer.integer_io import make_ends_integer
from hexport.quantizer.recipe import Recipe
from hexport.quantizer.statistics import Statistics

_BEST_SIMULATED_DB = 60.0
"""Past this, the error is that of HTP's own arithmetic, which is not simulated."""

Outputs = list[list[Any]]


class Session:
    def __init__(
        self,
        plans: Mapping[str, Plan],
        batches: Mapping[str, Batches],
        per_channel: bool,
        thorough: bool,
        integer_io: bool,
    ) -> None:
        self.plans, self.batches = plans, batches
        self.thorough, self.integer_io = thorough, integer_io
        self.encoder = encoder.Encoder(per_channel, shares_weights=len(plans) > 1)
        self.statistics: dict[Partition, Statistics] = {}
        self._expected: Outputs = []
        self._judges: list[Judge] = []

    @property
    def partitions(self) -> list[Partition]:
        return [partition for plan in self.plans.values() for partition in plan.partitions]

    def _trials(self) -> Iterator[tuple[Plan, Sample]]:
        for method, plan in self.plans.items():
            yield from ((plan, sample) for sample in self.batches[method].for_prediction)

    def run(self, run_partition: RunPartition) -> Outputs:
        """Each method on the samples to predict on. Each finds the state that the last left."""
        state: State = {}
        return [plan.execution.run(x, run_partition, state) for plan, x in self._trials()]

    def _equalize(self) -> None:
        equalizers = {part: Equalizer(part.graph) for part in self.partitions}
        for method, plan in self.plans.items():
            has_links = any(equalizers[part].links for part in plan.partitions)
            for sample in self.batches[method].for_equalizing if has_links else ():
                plan.execution.run(sample, lambda p, x: interpreter.run(p.graph, x, equalizers[p]))
        for equalizer in equalizers.values():
            equalizer.apply()

    def _observe(
        self, held_out: bool, part: Partition, inputs: list[torch.Tensor]
    ) -> list[torch.Tensor]:
        return interpreter.run(
            part.graph, inputs, functools.partial(self.statistics[part].observe, held_out)
        )

    def calibrate(self, equalize: bool) -> None:
        if all(partition in self.statistics for partition in self.partitions):
            return
        # Methods would each scale their shared weights in their own way.
        if equalize and len(self.plans) == 1:
            self._equalize()
        self.statistics = {
            part: Statistics(part, plan.survey, self.thorough, with_room=not self.integer_io)
            for plan in self.plans.values()
            for part in plan.partitions
        }
        state: State = {}
        self._expected, self._judges = [], []
        for method, plan in self.plans.items():
            batches = self.batches[method]
            for number, sample in enumerate(batches.with_blanks_filled(plan.survey)):
                observe = functools.partial(self._observe, number < batches.held_out)
                outputs = plan.execution.run(sample, observe, state)
                self._expected += [outputs] * (number < len(batches.for_prediction))
        if state:  # Prediction skips the other samples, so it finds other values in the buffers.
            self._expected, state = [], {}
        for plan, sample in self._trials():
            self._judges.append(Judge(plan.program, sample, state))
            if len(self._expected) < len(self._judges):
                self._expected.append(plan.execution.run(sample, run_exactly, state))

    def encoded(self, recipe: Recipe, narrow_factors: bool = True) -> dict[Partition, Graph]:
        graphs = {}
        for plan in self.plans.values():
            schemes = {node.name: recipe.scheme_of(node) for node in plan.program.graph.nodes}
            has_fp16 = process.has_fp16(plan.options.target)
            for part in plan.partitions:
                statistics = self.statistics[part]
                graphs[part] = self.encoder.encode(statistics, schemes.__getitem__, has_fp16)
                if narrow_factors:
                    encoder.narrow_factors(graphs[part], statistics, schemes.__getitem__)
        return graphs

    def apply(self, recipe: Recipe) -> None:
        for part, graph in self.encoded(recipe).items():
            part.graph = graph
        if self.integer_io:
            for plan in self.plans.values():
                make_ends_integer(plan)

    def _accuracy(self, outputs: Outputs) -> float:
        reals = list(map(reals_only, self._expected))
        if any(isinstance(x, torch.Tensor) for run in reals for x in run):
            return worst_sqnr(reals, outputs)
        runs = zip(self._judges, self._expected, outputs, strict=True)
        return min(judge.level(expected, found) for judge, expected, found in runs)

    def _unflattered(self) -> float:
        """What clipping alone would leave, had the held-out samples not widened any range."""
        limits: dict[Tensor, tuple[float, float]] = {}
        for statistics in self.statistics.values():
            for tensor, encoding in statistics.encodings.items():
                if found := statistics.ranges[tensor].without_held_out(encoding):
                    limits[tensor] = found

        def step(node: Node, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
            first, *others = interpreter.evaluate(node, inputs)
            return [first.clamp(*limits[node.output]) if node.output in limits else first, *others]

        # With state, the first calls are unlike the others, and every use begins with them.
        if not limits or any(plan.program.updates() for plan in self.plans.values()):
            return math.inf
        return self._accuracy(
            self.run(lambda p, x: interpreter.run(self.statistics[p].graph, x, step))
        )

    def predict(self, finished: Mapping[Partition, Graph]) -> float:
        """The SQNR of the worst output on the held-out samples, for the graphs last `encoded`.

        Small graphs run on the emulator, and the others in a simulation.
        """
        runners: dict[Partition, Any] = {}
        best = math.inf
        for plan in self.plans.values():
            for part in plan.partitions:
                graph, original = finished[part], self.statistics[part].graph
                if audit.is_small(graph):
                    compiled = process.compile_graphs({"forward": graph}, plan.options)
                    runners[part] = Emulation(graph, original, compiled)
                else:
                    runners[part], best = Simulator(graph, original), _BEST_SIMULATED_DB
        rounded = self._accuracy(self.run(lambda part, x: runners[part](x)))
        return min(combined(rounded, self._unflattered()), best)
