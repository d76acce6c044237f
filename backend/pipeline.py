"""The one road from a program to context binaries, for `lower`, the partitioner and `to_backend`.

    translate -> simplify -> make safe in fp16 -> quantize -> finish -> compile -> audit

Each step gathers all that it refuses. After a refusal, only the partitions that change are redone.
"""

import functools
import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from torch.fx import Node

from hexport.backend import passes
from hexport.backend.compile import compilation, foreign, process
from hexport.backend.execution import Execution, Executions, Partition, run_exactly
from hexport.backend.formats.specs import SHARED_BUFFER_NEEDS, Options
from hexport.backend.frontend import node_marks
from hexport.backend.frontend.translate import objection, translate
from hexport.backend.frontend.value_survey import Scenario, Survey
from hexport.backend.ir.graph import Graph, Refusals, Tensor
from hexport.backend.passes.engine import Choices
from hexport.backend.passes.fp16 import Ends, Guard

_NO_KERNEL = "has no kernel here, so noise stood in for its result in the checks that follow it."


class Method:
    """A program on its way. A subclass says how it is cut, and what becomes of a refused node."""

    def __init__(self, survey: Survey, options: Options, choices: Choices, edge: bool) -> None:
        """`edge` is for a program that ExecuTorch itself will cut up: it is not edited."""
        self.survey, self.program, self.options, self.edge = survey, survey.program, options, edge
        self.choices = replace(choices, in_fp16=choices.in_fp16 and not self.program.is_quantized)
        self.execution, self.partitions = Execution(self.program), list[Partition]()
        self.scales_ends = Ends.NEVER
        self.is_drafted = self.is_encoded = False
        self._unchecked: dict[Partition, Guard] = {}
        self._notes: dict[Partition, list[str]] = {}

    def cut(self) -> list[Partition]:
        raise NotImplementedError

    def refuse(self, refusals: Refusals) -> None:
        raise NotImplementedError

    def scale_ends(self, part: Partition, factors: Mapping[Tensor, float]) -> None:
        raise NotImplementedError

    def objection(self, node: Node) -> str | None:
        """What is known against the node before anything is tried."""
        plain = node_marks.why_on_cpu(node) or objection(self.program, node, self.edge)
        return plain or self.survey.reasons.get(node)

    def refusals(self) -> Refusals:
        return {name: why for p in self.partitions for name, why in p.graph.refusals.items()}

    @property
    def notes(self) -> list[str]:
        """What was assumed, and what went wrong without costing the answer."""
        own = [note for p in self.partitions for note in (*self._notes.get(p, ()), *p.setbacks)]
        unrunnable = [f"{node.target} {_NO_KERNEL}" for node in self.execution.unrunnable]
        sharing = [SHARED_BUFFER_NEEDS] * self.options.shared_buffer
        return list(dict.fromkeys([*self.survey.notes, *own, *unrunnable, *sharing]))

    def _translate(self, part: Partition) -> Partition:
        ends, survey = (part.inputs, part.outputs), self.survey
        graph = translate(self.program, part.nodes, *ends, self.edge, survey.finite_masks)
        part.graph = graph
        if not graph.refusals:
            foreign.give_kernels(graph)
            passes.show("translating", graph, self.choices)
            passes.run(passes.Stage.SIMPLIFY, graph, self.choices)
            given = dict(zip(graph.inputs, map(survey.facts, part.inputs), strict=True))
            final = self.program.graph.output_node().all_input_nodes
            results = {t for t, n in zip(graph.outputs, part.outputs, strict=True) if n in final}
            self._unchecked[part] = Guard(graph, given, results)
        return part

    def _make_safe(self) -> bool:
        """Try the new partitions in fp16. False if the program had to be edited for it."""

        def run(scenario: Scenario, part: Partition, inputs: list[Any]) -> Any:
            if part not in guards:
                return run_exactly(part, inputs)
            part.examples = part.examples or inputs
            return guards[part].run(scenario, inputs)

        guards = {p: self._unchecked[p] for p in self.partitions if p in self._unchecked}
        for scenario in self.survey.scenarios(self.choices.in_fp16) if guards else ():
            with scenario.forgiving():
                self.execution.evaluate(scenario.inputs, functools.partial(run, scenario))
        self._unchecked = {}
        for part, guard in guards.items():
            self._notes[part] = guard.settle(self.scales_ends, self.survey.has_cpu)
            if self.choices.in_fp16 and not (part.graph.refusals or guard.end_factors):
                guard.refine()
            passes.show("making it safe in fp16", part.graph, self.choices)
        scaled = {part: guard.end_factors for part, guard in guards.items() if guard.end_factors}
        for part, factors in scaled.items():
            self.scale_ends(part, factors)
            self.partitions.remove(part)
        return not scaled

    def draft(self) -> bool:
        """One try at giving every partition a sound graph. Returns whether it has succeeded."""
        if self.is_drafted:
            return True

        def outline(part: Partition) -> tuple[tuple[Node, ...], ...]:
            return tuple(map(tuple, (part.nodes, part.inputs, part.outputs)))

        kept = {outline(part): part for part in self.partitions if not part.graph.refusals}
        self.partitions = [kept.get(outline(part)) or self._translate(part) for part in self.cut()]
        self.execution, self.is_encoded = Execution(self.program, self.partitions), False
        self.is_drafted = not self.refusals() and self._make_safe()
        if refusals := self.refusals():
            self.refuse(refusals)
        return self.is_drafted


def _encode(methods: list[Method], quantize: Callable[[], None]) -> None:
    parts = [part for method in methods for part in method.partitions]
    if any(method.program.updates() for method in methods):  # State ties them all together.
        for part in parts:
            part.restart(Graph())
    quantize()
    for part in parts:
        part.encoded = part.encoded if part.encoded.nodes else part.graph.copy()
    executions, choices = Executions(method.execution for method in methods), methods[0].choices
    passes.show("quantizing", executions, choices)
    has_fp16 = not parts or process.has_fp16(methods[0].options.target)
    passes.run(passes.Stage.STATE, executions, replace(choices, has_fp16=has_fp16))
    for method in methods:
        method.is_encoded = True


def _compile(methods: Mapping[str, Method]) -> bool:
    """One try at what is not yet compiled. Methods that share weights share their contexts."""
    contexts = defaultdict[tuple[int, str], dict[str, Partition]](dict)
    for name, method in methods.items():
        for index, part in enumerate(method.partitions):
            contexts[index, "" if method.options.share_weights else name][name] = part
    is_done, refused = True, defaultdict[str, Refusals](dict)
    for parts in contexts.values():
        first, compiled = methods[next(iter(parts))], next(iter(parts.values())).compiled
        if compiled and compiled.info.graphs.keys() == parts.keys():
            if all(part.compiled is compiled for part in parts.values()):
                continue
        for name, refusals in compilation.build(parts, first.options, first.choices).items():
            is_done &= not refusals
            if refusals and not compilation.concede(parts[name], refusals, first.options):
                refused[name] |= refusals
    for name, refusals in refused.items():
        methods[name].refuse(refusals)
    return is_done


def settle(methods: Mapping[str, Method], quantize: Callable[[], None] = lambda: None) -> None:
    """Take a file's methods down the road, until nothing is refused."""
    every, is_done = list(methods.values()), False
    while not is_done:
        drafted = [method.draft() for method in every]
        if all(drafted) and not all(method.is_encoded for method in every):
            _encode(every, quantize)
        is_done = all(drafted) and _compile(methods)
    for setback in (s for method in every for part in method.partitions for s in part.setbacks):
        warnings.warn(setback, stacklevel=2)
