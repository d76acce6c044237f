"""Decides where each node runs. A node is on the NPU if it lowers, is safe, and compiles."""

import functools
import operator
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from hexport.backend import precompiled
from hexport.backend.analysis.hazards import ACCUMULATES
from hexport.backend.compat.pytorch import OpOverload
from hexport.backend.compile import compilation, process
from hexport.backend.errors import LoweringError, RefusedError
from hexport.backend.formats.specs import Options
from hexport.backend.frontend import node_marks
from hexport.backend.frontend.decompose import is_index_cast
from hexport.backend.frontend.fx_edits import scale_across
from hexport.backend.frontend.program import innermost_module, source_of
from hexport.backend.frontend.registry import target_of
from hexport.backend.frontend.selectors import Selector, selects
from hexport.backend.frontend.state import IN_PLACE
from hexport.backend.frontend.translate import objection
from hexport.backend.frontend.value_survey import Scenario, Survey
from hexport.backend.passes import fp16
from hexport.partitioner.execution import Execution
from hexport.partitioner.grouping import Partition, group

INDEX_CAST = "casting the indices here spares the NPU from streaming the whole embedding table"
ROW_WRITE = "writing only the new rows here spares copying the whole buffer back"

_EXEMPT_FROM_STRICT = ACCUMULATES, fp16.SCALES_AN_END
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


class Plan:
    def __init__(
        self,
        survey: Survey,
        options: Options,
        keep_on_cpu: Collection[Selector] = (),
        edge: bool = False,
        strict: bool = False,
        bytes_per_weight: float = 2,
        in_fp16: bool = True,
    ) -> None:
        """`edge` is for a program that ExecuTorch itself will cut up, so that must not be edited.

        Unless it is `in_fp16`, calibration and not the example will say how large its inputs are.
        """
        self.survey, self.options, self.edge, self.strict = survey, options, edge, strict
        self.program = program = survey.program
        self.in_fp16 = in_fp16 and not program.is_quantized
        self.most_weights = options.max_context_mb * 2**20 / bytes_per_weight
        self.partitions: list[Partition] = []
        self.reasons: dict[Node, str] = {}
        self.taps: set[Node] = set()
        self.execution = Execution(program)
        self._drafted = False
        self._for_any_chip: dict[Node, str] | None = None
        self._scalings_left = 0 if edge else _MOST_SCALINGS
        self._notes: list[str] = []
        for node in program.operators:
            if any(selects(selector, node) for selector in keep_on_cpu):
                self._leave(node, "you asked to keep it on the CPU")
            elif IN_PLACE in node.meta:
                self._leave(node, ROW_WRITE)
            elif reason := node_marks.why_on_cpu(node) or objection(program, node, edge):
                self._leave(node, reason)
            elif node in survey.reasons:
                self._leave(node, survey.reasons[node])
            elif options.rewrites and not strict and is_index_cast(node):
                self._leave(node, INDEX_CAST)

    def _leave(self, node: Node, reason: str) -> None:
        """An operator and the nodes that pick out its results go together."""
        while node.target is operator.getitem:
            node = node.args[0]  # type: ignore[assignment]
        if node not in self.reasons:
            items = [user for user in node.users if user.target is operator.getitem]
            self.reasons |= dict.fromkeys([node, *items], reason)

    def refuse(self, reasons: Mapping[str, str]) -> None:
        before = len(self.reasons)
        for node in self.program.graph.nodes:
            if node.name in reasons:
                pending = [node]
                for culprit in pending:  # A constant is folded anyway, so its users take the blame.
                    if self.program.is_constant(culprit):
                        pending += culprit.users
                    elif culprit.op == "call_function":
                        self._leave(culprit, reasons[node.name])
        if len(self.reasons) == before:
            raise LoweringError(f"No operator answers for this failure: {dict(reasons)}")
        self.invalidate()

    def retarget(self, options: Options) -> None:
        """Forget what only the last chip's compiler refused."""
        self.options = options
        if self._for_any_chip is not None and self._for_any_chip != self.reasons:
            self.reasons = dict(self._for_any_chip)
            self.invalidate()

    def invalidate(self) -> None:
        self._drafted = False

    def draft(self) -> None:
        """Build every partition's graph, moving nodes to the CPU until all are sound."""
        while not self._drafted:
            accepted = {node for node in self.program.operators if node not in self.reasons}
            self.partitions = group(self.program, accepted, self.most_weights, self.edge)
            for part in self.partitions:
                part.outputs += [n for n in part.nodes if n in self.taps and n not in part.outputs]
            self.execution = Execution(self.program, self.partitions)
            try:
                self._try_out(self._translate())
                self._drafted = True
            except RefusedError as error:
                self.refuse(error.reasons)
            except fp16.EndsOutOfRange as error:
                self._scale_ends(error)
        self._enforce_strictness()
        if self._for_any_chip is None:
            self._for_any_chip = dict(self.reasons)

    def _translate(self) -> dict[Partition, fp16.Guard]:
        guards, reasons = {}, dict[str, str]()
        uses_cpu = any(map(_is_listed, self.reasons))
        for part in self.partitions:
            try:
                guards[part] = fp16.guarded(
                    self.survey,
                    part.nodes,
                    part.inputs,
                    part.outputs,
                    self.edge,
                    self.in_fp16,
                )
            except RefusedError as error:
                reasons |= error.reasons
                continue
            part.graph = guards[part].graph
            idle = all(
                n.op in ("Cast", "Reshape") and not n.output.encoding for n in part.graph.nodes
            )
            reads_input = any(tensor.name for n in part.graph.nodes for tensor in n.inputs)
            if not reads_input or (idle and uses_cpu):
                reason = (
                    "it only passes data between CPU operators, so the NPU would add a round trip"
                )
                reasons |= {n.name: reason for n in part.nodes if not self.program.is_constant(n)}
        if reasons:
            raise RefusedError(reasons)
        return guards

    def _try_out(self, guards: Mapping[Partition, fp16.Guard]) -> None:
        def run(scenario: Scenario, part: Partition, inputs: list[Any]) -> list[torch.Tensor]:
            outputs = guards[part].run(scenario, inputs)
            part.examples = part.examples or inputs
            return outputs

        for scenario in self.survey.scenarios(self.in_fp16) if guards else ():
            with fp16.unless_out_of_domain(scenario):
                self.execution.evaluate(scenario.inputs, functools.partial(run, scenario))
        self._notes, reasons = [], dict[str, str]()
        wanted = fp16.Ends.ALWAYS if self.strict else fp16.Ends.FOR_LAYERS
        ends = wanted if self._scalings_left else fp16.Ends.NEVER
        for guard in guards.values():
            try:
                self._notes += guard.settle(ends, self.survey.has_cpu)
            except RefusedError as error:
                reasons |= error.reasons
        if reasons:
            raise RefusedError(reasons)

    def _scale_ends(self, error: fp16.EndsOutOfRange) -> None:
        part = next(part for part in self.partitions if part.graph is error.graph)
        ends = [*part.graph.inputs, *part.graph.outputs], [*part.inputs, *part.outputs]
        members = set(part.nodes)
        for tensor, node in zip(*ends, strict=True):
            if tensor in error.factors:
                across = [user for user in node.users if (user in members) != (node in members)]
                before, after = scale_across(node, across, error.factors[tensor])
                on_cpu = after if node in members else before
                node_marks.keep_on_cpu(on_cpu, fp16.SCALES_AN_END)
                self._leave(on_cpu, fp16.SCALES_AN_END)
        self._scalings_left -= 1
        self.survey = self.survey.renewed()

    @property
    def notes(self) -> list[str]:
        """What was assumed, and what went wrong without costing the answer."""
        unrunnable = [
            f"{operator_name(node)} has no kernel in this process, so noise stood in for its "
            "result in the checks of what follows it."
            for node in self.execution.unrunnable
        ]
        setbacks = [setback for part in self.partitions for setback in part.setbacks]
        return list(dict.fromkeys([*self.survey.notes, *self._notes, *unrunnable, *setbacks]))

    @property
    def fallbacks(self) -> list[Fallback]:
        return [
            Fallback(
                node.name,
                operator_name(node),
                innermost_module(node),
                source_of(node),
                self.reasons[node],
            )
            for node in self.program.graph.nodes
            if node in self.reasons and _is_listed(node)
        ]

    def _enforce_strictness(self) -> None:
        if self.strict and (
            listed := [f for f in self.fallbacks if f.reason not in _EXEMPT_FROM_STRICT]
        ):
            lines = "\n".join(map(str, listed))
            raise LoweringError(f"With strict=True, nothing may run on the CPU:\n{lines}")


def is_delegate(node: Node) -> bool:
    return (
        precompiled.is_call(node) or node.target is torch.ops.higher_order.executorch_call_delegate
    )


def _is_listed(node: Node) -> bool:
    return node.target is not operator.getitem and not is_delegate(node)


def operator_name(node: Node) -> str:
    target = target_of(node)
    return str(target) if isinstance(target, OpOverload) else target.__name__


def _contexts(plans: Mapping[str, Plan]) -> list[dict[str, Partition]]:
    """Methods that share weights have their k-th partitions in one context."""
    contexts = defaultdict[tuple[int, str], dict[str, Partition]](dict)
    for method, plan in plans.items():
        for index, part in enumerate(plan.partitions):
            contexts[index, "" if plan.options.share_weights else method][method] = part
    return list(contexts.values())


def settle(
    plans: Mapping[str, Plan],
    quantize: Callable[[], None] = lambda: None,
    cache: process.Cache | None = None,
) -> None:
    """Draft, quantize and compile the plans of a file's methods, until nothing is refused."""
    while True:
        for plan in plans.values():
            plan.draft()
        quantize()
        try:
            for parts in _contexts(plans):
                graphs = {method: part.graph for method, part in parts.items()}
                examples = {method: part.examples for method, part in parts.items()}
                built = compilation.build(graphs, plans[next(iter(parts))].options, examples, cache)
                for method, part in parts.items():
                    part.finished, part.compiled = built.finished[method], built.compiled
                    part.setbacks = built.setbacks
            return
        except RefusedError as error:
            plans[error.graph].refuse(error.reasons)
            for plan in plans.values():
                plan.invalidate()
