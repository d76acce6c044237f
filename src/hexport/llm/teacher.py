"""Calibrates on whole passages, in a graph that is never compiled.

A method that takes a token or a chunk would read all the weights for each. So one pass over a
passage measures the ranges and rounds the weights, and the real methods take those over.
"""

from collections import defaultdict
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import torch

from hexport.backend.errors import LoweringError
from hexport.backend.execution import Partition, State
from hexport.backend.frontend.program import innermost_module
from hexport.backend.ir import Node, Tensor
from hexport.llm.decoder import Decoder, Step, added_mask
from hexport.llm.interception import View
from hexport.partitioner.plan import Plan
from hexport.quantizer.calibration import Calibration
from hexport.quantizer.statistics import Statistics

TEACHER = "whole_passage"


class Teacher(View):
    def __init__(self, decoder: Decoder) -> None:
        super().__init__(decoder.model)
        self.step = decoder

    def forward(self, tokens: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        """With a past of one hidden token, its operators are those of the real methods."""
        rows, anatomy = torch.arange(tokens.shape[1], dtype=torch.int32), self.step.anatomy
        distances = rows[:, None] - torch.cat([rows[-1:] + 1, rows])
        masks = {window: added_mask(distances, window) for window in anatomy.windows}
        state = Step(anatomy, masks, *self.step.blank_cache(1), distances.clamp(min=0))
        return self.step(tokens, positions, state)


def _by_place(plan: Plan, statistics: Mapping[Partition, Statistics]) -> dict[Hashable, list[Any]]:
    """The nodes that have a range or weights, in order, by their module and their operator."""
    modules = {node.name: innermost_module(node) for node in plan.program.graph.nodes}
    found = defaultdict[Hashable, list[Any]](list)
    for part in plan.partitions:
        origins = {end: node.name for end, node in zip(part.graph.inputs, part.inputs, strict=True)}
        for node in part.graph.steps:
            origin = origins[node.output] = node.origin or origins[node.computed[0]]
            if node.output in statistics[part].ranges and modules[origin]:
                found[modules[origin], node.op].append((node, statistics[part].ranges))
    return found


class Unlike(LoweringError):
    """A method has other weights than the teacher."""


def _require_same_weights(node: Node, other: Node) -> None:
    """They would differ had the graphs been rescaled or turned differently, as would the ranges."""
    if node.op.weight_axes and not node.inputs[1].encoding:
        if not np.array_equal(node.inputs[1].data, other.inputs[1].data):
            raise Unlike(f"{node.origin} is not scaled alike in every method. Use fp16.")


class Taught(Calibration):
    """The first method is the teacher."""

    def _expect(self, state: State) -> None:
        """Perplexity is the judge."""
        self._expected = []

    def _relate(self) -> set[Tensor]:
        teacher, *pupils = (_by_place(plan, self.statistics) for plan in self.plans.values())
        taught, self.encoder.shares_weights = set[Tensor](), False
        for pupil in pupils:
            for place in (place for place in pupil if len(pupil[place]) == len(teacher[place])):
                for (node, ranges), (like, known) in zip(pupil[place], teacher[place], strict=True):
                    _require_same_weights(node, like)
                    self.encoder.alike[node], ranges[node.output] = like, known[like.output]
                    taught.add(node.output)
        return taught
