"""The back end as ExecuTorch sees it."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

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
from hexport.backend.frontend.translate import edge_name, objection, translate
from hexport.backend.ir.graph import Graph
from hexport.backend.passes import simplify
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
        graph.inputs = [graph.inputs[self.inputs.index(name)] for name in wanted[0]]
        graph.outputs = [graph.outputs[self.outputs.index(name)] for name in wanted[1]]
        for side, tensors, names in zip(
            ("input", "output"), (graph.inputs, graph.outputs), wanted, strict=True
        ):
            for position, (tensor, name) in enumerate(zip(tensors, names, strict=True)):
                tensor.name = edge_name(side, position, name)
        return graph


def _graph_of(exported: ExportedProgram) -> tuple[Graph, process.Cache | None]:
    signature, nodes = exported.graph_signature, exported.graph.nodes
    inputs = [n for n in nodes if n.op == "placeholder" and n.name in signature.user_inputs]
    outputs = list(exported.graph.output_node().args[0])
    draft = next((node.meta[DRAFT] for node in nodes if DRAFT in node.meta), None)
    if draft and (graph := draft.take(inputs, outputs)):
        cache, draft.cache = draft.cache, None
        return graph, cache
    if signature.buffers_to_mutate or signature.user_inputs_to_mutate:
        raise LoweringError("A delegate cannot change its buffers or inputs. Use HtpPartitioner.")
    program = Program(exported)
    reasons = {node.name: why for node in program.operators if (why := objection(program, node))}
    if reasons:
        raise RefusedError(reasons)
    graph = translate(program, program.operators, inputs, outputs, edge=True)
    simplify(graph)
    return graph, None


def debug_handles(finished: Graph, handles: dict[str, int]) -> dict[str, tuple[int, ...]]:
    """From each name in a device profile to the handle of the node that it computes."""
    return {
        op_name(index, node): (handles[node.origin],)
        for index, node in enumerate(finished.nodes)
        if node.origin in handles
    }


def _compile(programs: dict[str, ExportedProgram], options: Options) -> dict[str, PreprocessResult]:
    try:
        drafts = {method: _graph_of(program) for method, program in programs.items()}
        cache = next(iter(drafts.values()))[1]
        built = compilation.build({m: g for m, (g, _) in drafts.items()}, options, {}, cache)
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
        """The k-th partitions of all methods go into one context, where they can share weights."""
        contexts: defaultdict[tuple[int, Options], dict[str, ExportedProgram]] = defaultdict(dict)
        results = {}
        for method, programs in edge_programs.items():
            for index, program in enumerate(programs):
                if ready := precompiled.found_in(program, method):
                    results[method, index] = PreprocessResult(*ready)
                else:
                    contexts[index, Options.from_specs(compile_specs[method][index])][method] = (
                        program
                    )
        for (index, options), members in contexts.items():
            results |= {(m, index): result for m, result in _compile(members, options).items()}
        return {m: [results[m, i] for i in range(len(ps))] for m, ps in edge_programs.items()}


HtpBackend.__name__ = BACKEND_ID  # ExecuTorch finds a back end by its class's name.
