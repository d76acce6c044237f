"""Quantizes the plans of `hexport.lower`. It works on the IR, so nothing is traced again."""

import copy
import functools
import itertools
import math
from collections.abc import Container, Iterator, Mapping
from typing import Any

import torch

from hexport.backend.analysis.accuracy import combined, worst_sqnr
from hexport.backend.compile import audit, process
from hexport.backend.compile.emulation import emulate
from hexport.backend.compile.simulation import simulate
from hexport.backend.execution import Partition, RunPart, State, run_exactly
from hexport.backend.ir import Encoding, Graph, Node, Tensor, interpreter
from hexport.backend.ir.interpreter import evaluate
from hexport.partitioner.integer_outputs import Judge, reals_only
from hexport.partitioner.plan import Plan
from hexport.quantizer import policy
from hexport.quantizer.batches import Batches, Sample
from hexport.quantizer.encoder import Encoder
from hexport.quantizer.equalization import Equalizer
from hexport.quantizer.integer_io import make_ends_integer
from hexport.quantizer.moments import LayerInputs
from hexport.quantizer.recipe import Recipe
from hexport.quantizer.rotation import rotate_streams
from hexport.quantizer.statistics import Statistics

_BEST_SIMULATED_DB = 60.0
"""Past this, the error is that of HTP's own arithmetic, which is not simulated."""

_MOST_READY = 2**25
"""In elements: this much of the weights is derived once, and not for each batch."""

Outputs = list[list[Any]]


class Calibration:
    def __init__(
        self,
        plans: Mapping[str, Plan],
        batches: Mapping[str, Batches],
        per_channel: bool,
        thorough: bool,
        integer_io: bool,
    ) -> None:
        self.plans, self.batches = plans, batches
        self.integer_io = integer_io
        self._inputs = LayerInputs(with_covariance=thorough)
        self.encoder = Encoder(per_channel, len(plans) > 1, self._inputs)
        self._fitted: set[Node] = set()
        self.favourite: dict[str, dict[Partition, Graph]] = {}
        """A search's best recipe, with the graphs that it has already had compiled."""
        self._applied: Recipe | None = None
        self._encodings: dict[Partition, dict[Tensor, Encoding]] = {}
        """As they were last chosen."""
        self.statistics: dict[Partition, Statistics] = {}
        self._expected: Outputs = []
        self._judges: list[Judge] = []

    @property
    def partitions(self) -> list[Partition]:
        return [partition for plan in self.plans.values() for partition in plan.partitions]

    def _trials(self) -> Iterator[tuple[Plan, Sample]]:
        for method, plan in self.plans.items():
            yield from ((plan, sample) for sample in self.batches[method].for_prediction)

    def run(self, run_part: RunPart) -> Outputs:
        """Each method on the samples to predict on. Each finds the state that the last left."""
        state: State = {}
        return [plan.execution.run(x, run_part, state) for plan, x in self._trials()]

    def _equalize(self, fresh: list[Partition]) -> None:
        equalizers = {part: Equalizer(part.graph) for part in fresh}

        def run(part: Partition, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
            return interpreter.run(part.graph, inputs, equalizers.get(part, evaluate))

        for method, plan in self.plans.items():
            has_links = any(equalizer.links for equalizer in equalizers.values())
            for sample in self.batches[method].for_equalizing if has_links else ():
                plan.execution.run(sample, run)
        for equalizer in equalizers.values():
            equalizer.apply()

    def _observed(self, plan: Plan, part: Partition) -> Statistics:
        graph, survey = part.graph, plan.survey
        given = dict(zip(graph.inputs, map(survey.facts, part.inputs), strict=True))
        inner = itertools.compress(graph.outputs, map(survey.feeds_layer, part.outputs))
        return Statistics(graph, given, inner, with_room=not self.integer_io)

    def _relate(self) -> set[Tensor]:
        """Let some tensors take over the ranges of others. Returns them."""
        return set()

    def of(self, method: str) -> Calibration:
        """One method's part of it."""
        part = copy.copy(self)
        part.plans = {method: self.plans[method]}
        return part

    def rotate(self, adds_layers: bool = False) -> None:
        """The partitions that are yet to be observed."""
        for plan in self.plans.values():
            for part in (part for part in plan.partitions if part not in self.statistics):
                rotate_streams(part.graph, process.has_fp16(plan.options.target), adds_layers)

    def calibrate(self, equalize: bool) -> None:
        """Observe the partitions that are new."""
        owners = {part: plan for plan in self.plans.values() for part in plan.partitions}
        fresh = [part for part in owners if part not in self.statistics]
        if not fresh:
            return
        if equalize and len(self.plans) == 1:  # Methods would each scale shared weights their way.
            self._equalize(fresh)
        self.statistics = {
            p: self.statistics.get(p) or self._observed(owners[p], p) for p in owners
        }
        taught = self._relate()
        constants = [t for part in fresh for t in part.graph.tensors() if t.is_constant]
        totals = zip(constants, itertools.accumulate(t.size for t in constants), strict=True)
        ready = {t: interpreter.value_of(t) for t, total in totals if total <= _MOST_READY}

        def observe(held_out: bool, part: Partition, inputs: list[torch.Tensor]) -> Any:
            def step(node: Node, operands: list[torch.Tensor]) -> list[torch.Tensor]:
                results, ranges = evaluate(node, operands), self.statistics[part].ranges
                if node.output in ranges and node.output not in taught:
                    ranges[node.output].observe(results[0], held_out)
                # Weights are not fitted to a sample that is held out.
                if node.op.weight_axes and not held_out and node not in self.encoder.alike:
                    self._inputs.observe(node, operands[0])
                return results

            return interpreter.run(part.graph, inputs, step if part in fresh else evaluate, ready)

        state: State = {}
        self._expected, self._judges = [], []
        for method, plan in self.plans.items():
            batches = self.batches[method]
            for number, sample in enumerate(batches.with_blanks_filled(plan.survey)):
                observing = functools.partial(observe, number < batches.held_out)
                outputs = plan.execution.run(sample, observing, state)
                self._expected += [outputs] * (number < len(batches.for_prediction))
        self._expect(state)

    def _prepare_gptq(self, recipe: Recipe) -> None:
        """A second look at the data, for the layers that are to have 4 bits."""
        for method, plan in self.plans.items():
            scheme_of, batches = recipe.by_name(plan.program.graph.nodes), self.batches[method]
            layers = (n for part in plan.partitions for n in part.graph.steps if n.op.weight_axes)
            narrow = (n for n in layers if scheme_of(n.origin).weight_bits == 4)
            wanted = self._inputs.lacking_covariance(n for n in narrow if n not in self._fitted)
            self._fitted |= wanted

            def step(node: Node, operands: list[torch.Tensor], wanted: Any = wanted) -> Any:
                if node in wanted:
                    self._inputs.observe_covariance(node, operands[0])
                return evaluate(node, operands)

            state: State = {}
            samples = batches.with_blanks_filled(plan.survey) if wanted else ()
            for sample in itertools.islice(samples, batches.held_out, None):
                plan.execution.run(sample, lambda p, x: interpreter.run(p.graph, x, step), state)

    def _expect(self, state: State) -> None:
        """What a prediction is compared with."""
        if state:  # Prediction skips the other samples, so it finds other values in the buffers.
            self._expected, state = [], {}
        for plan, sample in self._trials():
            self._judges.append(Judge(plan.program, sample, state))
            if len(self._expected) < len(self._judges):
                self._expected.append(plan.execution.run(sample, run_exactly, state))

    def encoded(
        self, recipe: Recipe, narrow_factors: bool = True, only: Container[Partition] | None = None
    ) -> dict[Partition, Graph]:
        if recipe.gptq:
            self._prepare_gptq(recipe)
        graphs = {}
        for plan in self.plans.values():
            scheme_of = recipe.by_name(plan.program.graph.nodes)
            has_fp16 = process.has_fp16(plan.options.target)
            for part in (part for part in plan.partitions if only is None or part in only):
                decision = policy.decide(self.statistics[part], scheme_of, has_fp16)
                decision = decision if narrow_factors else decision._replace(narrowed={})
                graphs[part] = self.encoder.encode(part.graph, decision, scheme_of)
                self._encodings[part] = decision.encodings
        return graphs

    def apply(self, recipe: Recipe) -> None:
        is_same = recipe is self._applied and not self.integer_io
        stale = [part for part in self.partitions if not (is_same and part.encoded.nodes)]
        ready, self.favourite = {} if self.integer_io else self.favourite, {}
        for part, graph in self.encoded(recipe, only=stale).items():
            part.restart(ready.get(str(recipe), {}).get(part, graph))
        for plan in self.plans.values() if self.integer_io else ():
            make_ends_integer(plan)
        self._applied = recipe

    def _accuracy(self, outputs: Outputs) -> float:
        reals = list(map(reals_only, self._expected))
        if any(isinstance(x, torch.Tensor) for run in reals for x in run):
            return worst_sqnr(reals, outputs)
        runs = zip(self._judges, self._expected, outputs, strict=True)
        return min(judge.level(expected, found) for judge, expected, found in runs)

    def _unflattered(self) -> float:
        """What clipping alone would leave, had the held-out samples not widened any range."""
        limits: dict[Tensor, tuple[float, float]] = {}
        for part, statistics in self.statistics.items():
            for tensor, encoding in self._encodings[part].items():
                if found := statistics.ranges[tensor].without_held_out(encoding):
                    limits[tensor] = found

        def step(node: Node, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
            first, *others = evaluate(node, inputs)
            return [first.clamp(*limits[node.output]) if node.output in limits else first, *others]

        # With state, the first calls are unlike the others, and every use begins with them.
        if not limits or any(plan.program.updates() for plan in self.plans.values()):
            return math.inf
        return self._accuracy(self.run(lambda p, x: interpreter.run(p.graph, x, step)))

    def predict(self, finished: Mapping[Partition, Graph] | None = None) -> float:
        """The SQNR of the worst output on the held-out samples, for the graphs last `encoded`.

        By default those are the compiled ones. Small ones are emulated, and others simulated.
        """
        runners, best = dict[Partition, Any](), math.inf
        for method, plan in self.plans.items():
            for part in plan.partitions:
                graph = finished[part] if finished else part.finished
                compiled = None if finished else part.compiled
                if not audit.is_small(graph):
                    runners[part], best = functools.partial(simulate, graph), _BEST_SIMULATED_DB
                    continue
                if not compiled or len(compiled.info.graphs) > 1:
                    compiled = process.compile_graphs({method: graph}, plan.options)
                runners[part] = functools.partial(emulate, graph, compiled, method)
        rounded = self._accuracy(self.run(lambda part, x: runners[part](x)))
        return min(combined(rounded, self._unflattered()), best)
