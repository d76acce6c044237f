"""Judges a quantized language model, by simulating its teacher's graph beside the exact one."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F

from hexport.backend import passes
from hexport.backend.compile import trials
from hexport.backend.compile.simulation import simulate, step_with_tables
from hexport.backend.errors import LoweringError
from hexport.backend.execution import Partition
from hexport.backend.ir import Graph
from hexport.backend.progress import counting
from hexport.llm.decoder import Decoder
from hexport.llm.passages import Passage
from hexport.llm.teacher import Teacher
from hexport.lowering.capture import quiet
from hexport.partitioner.plan import Plan
from hexport.report.language import Perplexity


class Scorer:
    def __init__(self, plan: Plan, decoder: Decoder) -> None:
        self.plan, self._decoder = plan, decoder
        self.length: int = plan.program.user_inputs[0].meta["val"].shape[1]

    def _finished(self, graph: Graph) -> Graph:
        plain = trials.without(replace(self.plan.choices, printing=False), *passes.TUNING)
        finished = trials.finish(graph, self.plan.options, plain)
        if finished.refusals:
            raise LoweringError(f"The model cannot be scored: {finished.refusals}")
        return finished

    def simulation(self, encoded: Mapping[Partition, Graph] | None = None) -> Callable[..., Any]:
        """From a passage to its logits."""
        graphs = {
            p: self._finished(encoded[p] if encoded else p.encoded) for p in self.plan.partitions
        }
        steps = {p: step_with_tables(graph, self.plan.options) for p, graph in graphs.items()}

        def run(passage: Passage) -> torch.Tensor:
            execution = self.plan.execution
            (logits,) = execution.run(passage, lambda p, x: simulate(graphs[p], x, steps[p]))
            return logits

        return run

    def exact(self, passage: Passage) -> torch.Tensor:
        with quiet(), self._decoder.exactly():
            return Teacher(self._decoder)(*passage)

    def __call__(
        self, passages: Iterable[Passage], encoded: Mapping[Partition, Graph] | None = None
    ) -> Perplexity:
        simulated = self.simulation(encoded)
        ours = exact = divergence = 0.0
        count = 0
        for passage in counting(passages, "Scoring", "passage"):
            tokens = passage[0]
            found, wanted = (
                run(passage)[0, :-1].log_softmax(-1) for run in (simulated, self.exact)
            )
            ours += F.nll_loss(found, tokens[0, 1:], reduction="sum").item()
            exact += F.nll_loss(wanted, tokens[0, 1:], reduction="sum").item()
            divergence += F.kl_div(found, wanted, reduction="sum", log_target=True).item()
            count += len(found)
        means = (math.exp(min(total / count, 700)) for total in (ours, exact, divergence))
        return Perplexity(count, *means)
