"""The back end as ExecuTorch sees it."""

import warnings
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from executorch.exir.backend.backend_details import BackendDetails, PreprocessResult
from executorch.exir.backend.compile_spec_schema import CompileSpec
from torch.export import ExportedProgram
from torch.fx import Node

from hexport.backend import precompiled
from hexport.backend.compile import compilation, process
from hexport.backend.errors import LoweringError, RefusedError
from hexport.backend.formats import blob
from hexport.backend.formats.specs import Options
from hexport.backend.frontend.program import Program
from hexport.backend.frontend.translate import edge_name, objection
from hexport.backend.frontend.value_survey import Survey
from hexport.backend.ir.conversion import in_reals
from hexport.backend.ir.graph import Graph
from hexport.backend.passes import fp16
from hexport.backend.qnn.compiler import op_name

DRAFT, PORT = "hexport_draft", "hexport_port"
"""Keys of `node.meta` through which the partitioner passes on the graph that it has checked."""


class _BackendId(str):
    """Equal to "QnnBackend" in a file, but not to the incumbent's class of that name."""

    __slots__ = ()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _BackendId)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return str.__hash__(self)

    def __deepcopy__(self, memo: Any) -> "_BackendId":
        return self


BACKEND_ID: str = _BackendId("QnnBackend")


@dataclass
class Draft:
    """A partition's graph, with the names of the nodes that feed it and that it computes."""

    graph: Graph | None
    inputs: list[str]
    outputs: list[str]
    cache: process.Cache | None
    examples: list[torch.Tensor] | None

    def __deepcopy__(self, memo: Any) -> "Draft":
        return self

    def take(self, inputs: Sequence[Node], outputs: Sequence[Node]) -> Graph | None:
        """The graph, once, with its ends in the order that ExecuTorch chose."""
        graph, self.graph = self.graph, None
        wanted = [[node.meta.get(PORT, "") for node in side] for side in (inputs, outputs)]
        if graph is None or list(map(sorted, wanted)) != [
            sorted(self.inputs),
            sorted(self.outputs),
        ]:
            return None
        order = [self.inputs.index(name) for name in wanted[0]]
        graph.inputs = [graph.inputs[index] for index in order]
        self.examples = self.examples and [self.examples[index] for index in order]
        graph.outputs = [graph.outputs[self.outputs.index(name)] for name in wanted[1]]
        for side, tensors, names in zip(
            ("input", "output"), (graph.inputs, graph.outputs), wanted, strict=True
        ):
            for position, (tensor, name) in enumerate(zip(tensors, names, strict=True)):
                tensor.name = edge_name(side, position, name)
        return graph


class _Ready(NamedTuple):
    graph: Graph
    examples: Sequence[torch.Tensor] | None
    cache: process.Cache | None = None


def _whole(program: Program, inputs: Sequence[Node], outputs: Sequence[Node]) -> _Ready:
    """A program that no partitioner has seen gets the same checks, but has no CPU to turn to."""
    given = program.example_inputs()
    survey = Survey(program, [given] if given else [], has_cpu=False)
    reasons = {node: why for node in program.operators if (why := objection(program, node))}
    if reasons := survey.reasons | reasons:
        raise RefusedError({node.name: why for node, why in reasons.items()})
    in_fp16, examples = not program.is_quantized, None
    guard = fp16.guarded(survey, program.operators, inputs, outputs, True, in_fp16)
    for scenario in survey.scenarios(in_fp16):
        with fp16.unless_out_of_domain(scenario):
            reals = list(map(in_reals, scenario.inputs))
            guard.run(scenario, reals)
            examples = examples or reals
    for note in guard.settle(fp16.Ends.NEVER, has_cpu=False):
        warnings.warn(note, stacklevel=2)
    return _Ready(guard.graph, examples)


def _graph_of(exported: ExportedProgram) -> _Ready:
    signature, nodes = exported.graph_signature, exported.graph.nodes
    given = set(signature.user_inputs)
    inputs = [n for n in nodes if n.op == "placeholder" and n.name in given]
    outputs = list(exported.graph.output_node().args[0])
    draft = next((node.meta[DRAFT] for node in nodes if DRAFT in node.meta), None)
    if draft and (graph := draft.take(inputs, outputs)):
        ready, draft.cache, draft.examples = _Ready(graph, draft.examples, draft.cache), None, None
        return ready
    if signature.buffers_to_mutate or signature.user_inputs_to_mutate:
        raise LoweringError("A delegate cannot change its buffers or inputs. Use HtpPartitioner.")
    return _whole(Program(exported), inputs, outputs)


def debug_handles(finished: Graph, handles: dict[str, int]) -> dict[str, tuple[int, ...]]:
    """From each name in a device profile to the handle of the node that it computes."""
    return {
        op_name(index, node): (handles[node.origin],)
        for index, node in enumerate(finished.nodes)
        if node.origin in handles
    }


def _compile(programs: dict[str, ExportedProgram], options: Options) -> dict[str, PreprocessResult]:
    try:
        ready = {method: _graph_of(program) for method, program in programs.items()}
        graphs = {method: each.graph for method, each in ready.items()}
        examples = {method: each.examples for method, each in ready.items()}
        built = compilation.build(graphs, options, examples, next(iter(ready.values())).cache)
    except RefusedError as error:
        raise LoweringError(
            f"HTP cannot run the whole program: {error}. "
            "Lower it with HtpPartitioner, which leaves such operators on the CPU."
        ) from None
    data, results = blob.wrap(built.compiled.binary), {}
    for method, program in programs.items():
        handles = {
            n.name: n.meta["debug_handle"] for n in program.graph.nodes if "debug_handle" in n.meta
        }
        results[method] = PreprocessResult(data, debug_handles(built.finished[method], handles))
    return results


class HtpBackend(BackendDetails):
    @classmethod
    def copy_exported_program_for_preprocess(
        cls, edge_program: ExportedProgram, compile_specs: list[CompileSpec]
    ) -> ExportedProgram:
        return edge_program  # It is only read, so its weights need no copy.

    @staticmethod
    def preprocess(
        edge_program: ExportedProgram, compile_specs: list[CompileSpec]
    ) -> PreprocessResult:
        results = HtpBackend.preprocess_multimethod(
            {"forward": [edge_program]}, {"forward": [compile_specs]}
        )
        return results["forward"][0]

    @classmethod
    def preprocess_multimethod(
        cls,
        edge_programs: dict[str, list[ExportedProgram]],
        compile_specs: dict[str, list[list[CompileSpec]]],
    ) -> dict[str, list[PreprocessResult]]:
        """To share weights, the k-th partitions of all methods go into one context."""
        contexts = defaultdict[tuple[int, Options, str], dict[str, ExportedProgram]](dict)
        results = {}
        for method, programs in edge_programs.items():
            for index, program in enumerate(programs):
                if ready := precompiled.found_in(program, method):
                    results[method, index] = PreprocessResult(*ready)
                else:
                    options = Options.from_specs(compile_specs[method][index])
                    owner = "" if options.share_weights else method
                    contexts[index, options, owner][method] = program
        for (index, options, _), members in contexts.items():
            results |= {(m, index): result for m, result in _compile(members, options).items()}
        return {m: [results[m, i] for i in range(len(ps))] for m, ps in edge_programs.items()}


HtpBackend.__name__ = BACKEND_ID  # ExecuTorch finds a back end by its class's name.
