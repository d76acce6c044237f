"""The partitioner for ExecuTorch's own pipeline."""

import warnings
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import torch
from executorch.exir.backend.compile_spec_schema import CompileSpec
from executorch.exir.backend.partitioner import DelegationSpec, Partitioner, PartitionResult
from executorch.exir.backend.utils import tag_constant_data
from torch.export import ExportedProgram

from hexport.backend import passes, precompiled
from hexport.backend.compat.export import EdgeOpOverload, initialize_on_load
from hexport.backend.compile import audit, process
from hexport.backend.delegate import BACKEND_ID, HANDOVER, PORT, Handover
from hexport.backend.errors import InvalidInputError
from hexport.backend.formats.specs import KEY, Options
from hexport.backend.frontend.decompose import inline, is_irreducible, normalized
from hexport.backend.frontend.program import Program, results_of
from hexport.backend.frontend.registry import LOWERINGS, aten, target_of
from hexport.backend.frontend.selectors import Selector, require_matches
from hexport.backend.frontend.value_survey import InputRanges, Survey
from hexport.backend.pipeline import settle
from hexport.partitioner.plan import Fallback, Plan

_TAG = "delegation_tag"
_ALIASES = {
    aten.conv1d.default, aten.conv2d.default, aten.layer_norm.default, aten.softmax.int,
    aten.transpose.int, aten.t.default, aten.max_pool2d.default, aten.adaptive_avg_pool2d.default,
}  # fmt: skip
"""Each is one core operator. With none of them left, ExecuTorch traces a program once less."""


def _inputs_key(exported: ExportedProgram) -> tuple[Any, ...]:
    names = set(exported.graph_signature.user_inputs)
    given = (node for node in exported.graph.find_nodes(op="placeholder") if node.name in names)
    fakes = [tensor for node in given for tensor in results_of(node)]
    return tuple((str(fake.shape), fake.dtype) for fake in fakes)


class PrecompiledPartitioner(Partitioner):
    """Makes a delegate of each call to a context that is already compiled."""

    def partition(self, exported_program: ExportedProgram) -> PartitionResult:
        tags = {}
        for node in filter(precompiled.is_call, exported_program.graph.nodes):
            spec = bytes.fromhex(precompiled.Call.parse(node.args[2]).spec)
            tags[node.name] = DelegationSpec(BACKEND_ID, [CompileSpec(KEY, spec)])
            node.meta[precompiled.HOST] = exported_program.graph
            for member in (node, node.args[1], *node.users):
                member.meta[_TAG] = node.name
        return PartitionResult(exported_program, tags)


class HtpPartitioner(PrecompiledPartitioner):
    """Tags the nodes that the NPU can run. Afterwards, `fallbacks` says why the others stay."""

    def __init__(
        self,
        compile_specs: Sequence[CompileSpec],
        keep_on_cpu: Collection[Selector] = (),
        strict: bool = False,
        input_ranges: InputRanges = None,
    ) -> None:
        super().__init__()
        self.options = Options.from_specs(compile_specs)
        self._choices = passes.choices_for(self.options)
        self.keep_on_cpu = [keep_on_cpu] if isinstance(keep_on_cpu, str) else list(keep_on_cpu)
        self.strict, self.input_ranges = strict, input_ranges
        self.fallbacks: list[Fallback] = []
        self.notes: list[str] = []
        self._examples: dict[tuple[Any, ...], list[Any] | None] = {}
        self._whole: dict[tuple[Any, ...], list[Any]] = {}
        self._kept_whole: set[Any] = set()
        process.start(self.options)

    def _examples_for(self, program: Program) -> list[Any] | None:
        """ExecuTorch drops the example inputs on the way to `partition`, so they are kept here."""
        key = _inputs_key(program.exported)
        self._examples[key] = self._examples.get(key) or program.example_inputs()
        return self._examples[key]

    def _plan(self, program: Program, edge: bool) -> Plan:
        examples = self._examples_for(program)
        samples = [examples] if examples else []
        survey = Survey(program, samples, self.input_ranges, has_cpu=not self.strict)
        choices = self._choices if edge else replace(self._choices, printing=False)
        return Plan(survey, self.options, choices, self.keep_on_cpu, edge)

    def transform_for_pre_decomposition(self, exported_program: ExportedProgram) -> ExportedProgram:
        """Fold constants and drop checks, which ExecuTorch would trace many times over."""
        program = normalized(exported_program)
        passes.run(passes.Stage.PROGRAM, program, self._choices)
        key = _inputs_key(exported_program)
        self._examples.pop(key, None)
        plan = self._plan(program, edge=False)
        while not plan.draft():
            pass
        present = LOWERINGS.keys() & {target_of(node) for node in program.graph.nodes}
        whole = {op for op in present if LOWERINGS[op].keep_whole or is_irreducible(op)}
        if whole and all(audit.is_small(part.graph) for part in plan.partitions):
            settle({"forward": plan})  # Quick enough to ask the compiler as well.
        # An operator may stay whole only if it is sure to be delegated: the CPU may lack it.
        whole -= {target_of(node) for node in (*plan.reasons, *program.encoded)}
        self._whole[key] = list(whole)
        self._kept_whole |= whole
        inline(program.graph, lambda n: n.target in _ALIASES and not program.is_constant(n))
        return program.export()

    def ops_to_not_decompose(self, ep: ExportedProgram) -> tuple[list[Any], Any]:
        has_edge_ops = any(isinstance(node.target, EdgeOpOverload) for node in ep.graph.nodes)
        is_edge = ep.dialect == "EDGE" or has_edge_ops
        whole = [] if is_edge else self._whole.get(_inputs_key(ep), [])
        # Only given a filter does ExecuTorch let through an operator that it cannot decompose.
        return whole, (lambda node: True) if any(map(is_irreducible, whole)) else None

    def partition(self, exported_program: ExportedProgram) -> PartitionResult:
        plan = self._plan(Program(exported_program), edge=True)
        try:
            require_matches(self.keep_on_cpu, exported_program.graph.nodes, "keep_on_cpu")
        except InvalidInputError as error:  # It may be meant for another of the file's methods.
            warnings.warn(str(error), stacklevel=2)
        settle({"forward": plan})
        self.fallbacks, self.notes = plan.fallbacks, plan.notes
        refused = {target_of(node) for node in plan.reasons}
        for op in self._kept_whole & refused:
            if torch.Tag.core not in op.tags:
                warnings.warn(
                    f"The compiler refused an {op}, and ExecuTorch may have no kernel for it. "
                    "Name its module in keep_on_cpu, or use hexport.lower, which decomposes it.",
                    stacklevel=2,
                )
        tags = {}
        for index, part in enumerate(plan.partitions):
            tag = f"htp_{index}"
            tags[tag] = DelegationSpec(BACKEND_ID, self.options.to_specs())
            for node in part.nodes:
                node.meta[_TAG] = tag
            for node in (*part.inputs, *part.outputs):
                node.meta[PORT] = node.name
            inner = next((node for node in part.nodes if node not in part.outputs), part.nodes[0])
            inner.meta[HANDOVER] = Handover(part)
        for node in plan.program.initial_state():
            initialize_on_load(node)
        tag_constant_data(exported_program)
        tags |= super().partition(exported_program).partition_tags
        return PartitionResult(exported_program, tags)
