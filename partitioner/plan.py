"""Decides where each node runs. A node is on the NPU if it lowers, is safe, and compiles."""

import functools
import operator
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import torch
from torch.fx import Node

from hexport.backend import precompiled
from hexport.backend.analysis.hazards import ACCUMULATES
from hexport.backend.compat.pytorch import OpOverload
from hexport.backend.errors import LoweringError
from hexport.backend.execution import Partition
from hexport.backend.formats.specs import Options
from hexport.backend.frontend import node_marks, target_of
from hexport.backend.frontend.fx_edits import scale_across
from hexport.backend.frontend.program import innermost_module, source_of
from hexport.backend.frontend.selectors import Selector, selects
from hexport.backend.frontend.value_survey import Survey
from hexport.backend.ir import Graph, Refusals, Tensor, ops
from hexport.backend.passes import indices, state
from hexport.backend.passes.engine import Choices
from hexport.backend.passes.fp16 import SCALES_AN_END, Ends
from hexport.backend.pipeline import Method
from hexport.partitioner.grouping import group

FOR_SPEED = indices.INDEX_CAST, state.ROW_WRITE

_IDLE = "it only passes data between CPU operators, so the NPU would add a round trip"
_MOST_SCALINGS = 4


@dataclass(frozen=True)
class Fallback:
    """An operator that stays on the CPU."""

    node: str
    operator: str
    module: str
    source: str
    reason: str

    def __str__(self) -> str:
        where = f"({self.source})" if self.source else ""
        return "  ".join(filter(None, ["CPU", self.module, self.operator, where, self.reason]))


class Plan(Method):
    """A method that leaves on the CPU what the NPU refuses, unless it is `strict`."""

    def __init__(
        self,
        survey: Survey,
        options: Options,
        choices: Choices,
        keep_on_cpu: Collection[Selector] = (),
        edge: bool = False,
        bytes_per_weight: float = 2,
    ) -> None:
        super().__init__(survey, options, choices, edge)
        self.most_weights = options.max_context_mb * 2**20 / bytes_per_weight
        self.reasons: dict[Node, str] = {}
        self.taps: set[Node] = set()
        self._for_any_chip: dict[Node, str] | None = None
        self._rounds_of_scaling = 0
        if not edge:
            self.scales_ends = Ends.FOR_LAYERS if survey.has_cpu else Ends.ALWAYS
        for node in self.program.operators:
            if any(selects(selector, node) for selector in keep_on_cpu):
                self._leave(node, "you asked to keep it on the CPU")
            elif reason := self.objection(node):
                self._leave(node, reason)

    def _leave(self, node: Node, reason: str) -> None:
        """An operator and the nodes that pick out its results go together."""
        while node.target is operator.getitem:
            node = node.args[0]  # type: ignore[assignment]
        if node not in self.reasons:
            items = [user for user in node.users if user.target is operator.getitem]
            self.reasons |= dict.fromkeys([node, *items], reason)

    def cut(self) -> list[Partition]:
        accepted = {node for node in self.program.operators if node not in self.reasons}
        parts = group(self.program, accepted, self.most_weights, self.edge)
        for part in parts:
            part.outputs += [n for n in part.nodes if n in self.taps and n not in part.outputs]
            if state.store_state.name not in self.choices.skipped:
                part.outputs += state.given_rows(self.program, part)
        return parts

    def refusals(self) -> Refusals:
        found, uses_cpu = super().refusals(), any(map(_is_listed, self.reasons))
        for part in (part for part in self.partitions if not part.graph.refusals):
            steps = part.graph.nodes
            is_idle = all(n.op in (ops.Cast, ops.Reshape) and not n.output.encoding for n in steps)
            if (is_idle and uses_cpu) or not any(t.name for n in steps for t in n.inputs):
                found |= {n.name: _IDLE for n in part.nodes if not self.program.is_constant(n)}
        return found

    def refuse(self, refusals: Refusals) -> None:
        before, self.is_drafted = len(self.reasons), False
        for node in self.program.graph.nodes:
            pending = [node] * (node.name in refusals)
            for culprit in pending:  # A constant is folded anyway, so its users take the blame.
                if self.program.is_constant(culprit):
                    pending += culprit.users
                elif culprit.op == "call_function":
                    self._leave(culprit, refusals[node.name])
        if len(self.reasons) == before:
            raise LoweringError(f"No operator answers for this failure: {refusals}")

    def scale_ends(self, part: Partition, factors: Mapping[Tensor, float]) -> None:
        ends = [*part.graph.inputs, *part.graph.outputs], [*part.inputs, *part.outputs]
        members = set(part.nodes)
        for tensor, node in zip(*ends, strict=True):
            if tensor in factors:
                across = [user for user in node.users if (user in members) != (node in members)]
                before, after = scale_across(node, across, factors[tensor])
                on_cpu = after if node in members else before
                node_marks.keep_on_cpu(on_cpu, SCALES_AN_END)
                self._leave(on_cpu, SCALES_AN_END)
        self.survey, self._rounds_of_scaling = self.survey.renewed(), self._rounds_of_scaling + 1
        if self._rounds_of_scaling >= _MOST_SCALINGS * len(self.partitions):
            self.scales_ends = Ends.NEVER

    def draft(self) -> bool:
        if not super().draft():
            return False
        listed = [] if self.survey.has_cpu else self.fallbacks
        exempt = *self.by_design, ACCUMULATES, SCALES_AN_END
        if lines := "\n".join(str(f) for f in listed if f.reason not in exempt):
            raise LoweringError(f"With strict=True, nothing may run on the CPU:\n{lines}")
        if self._for_any_chip is None:
            self._for_any_chip = dict(self.reasons)
        return True

    def retarget(self, options: Options) -> None:
        """Forget what only the last chip's compiler refused, and all that was built for it."""
        self.options, self.is_drafted = options, False
        self.reasons = dict(self.reasons if self._for_any_chip is None else self._for_any_chip)
        for part in self.partitions:
            part.restart(Graph())

    @functools.cached_property
    def by_design(self) -> set[str]:
        """The reasons for the small jobs that the CPU was meant to have."""
        marked = filter(node_marks.is_on_cpu_by_design, self.reasons)
        return {*FOR_SPEED, *(self.reasons[node] for node in marked)}

    @property
    def fallbacks(self) -> list[Fallback]:
        listed = (n for n in self.program.graph.nodes if n in self.reasons and _is_listed(n))
        return [Fallback(node.name, *whereabouts(node), self.reasons[node]) for node in listed]


def is_delegate(node: Node) -> bool:
    is_lowered = node.target is torch.ops.higher_order.executorch_call_delegate
    return is_lowered or precompiled.is_call(node)


def _is_listed(node: Node) -> bool:
    return node.target is not operator.getitem and not is_delegate(node)


def whereabouts(node: Node) -> tuple[str, str, str]:
    """Its operator, its module and its line of source."""
    target = target_of(node)
    name = str(target) if isinstance(target, OpOverload) else target.__name__
    return name, innermost_module(node), source_of(node)
