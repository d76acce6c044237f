"""Judges a quantized language model, by simulating its teacher's graph beside the exact one."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace

import torch.nn.functional as F

from hexport.backend import passes
from hexport.backend.compile import trials
from hexport.backend.compile.simulation import simulate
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

    def __call__(
        self, passages: Iterable[Passage], encoded: Mapping[Partition, Graph] | None = None
    ) -> Perplexity:
        parts = self.plan.partitions
        graphs = {
            part: self._finished(encoded[part] if encoded else part.encoded) for part in parts
        }
        ours = exact = divergence = 0.0
        count = 0
        for tokens, positions in counting(passages, "Scoring", "passage"):
            (logits,) = self.plan.execution.run(
                [tokens, positions], lambda p, x: simulate(graphs[p], x)
            )
            found = logits[0, :-1].log_softmax(-1)
            with quiet(), self._decoder.exactly():
                wanted = Teacher(self._decoder)(tokens, positions)[0, :-1].log_softmax(-1)
            ours += F.nll_loss(found, tokens[0, 1:], reduction="sum").item()
            exact += F.nll_loss(wanted, tokens[0, 1:], reduction="sum").item()
            divergence += F.kl_div(found, wanted, reduction="sum", log_target=True).item()
            count += len(found)
        means = (math.exp(min(total / count, 700)) for total in (ours, exact, divergence))
        return Perplexity(count, *means)
