"""The back end as ExecuTorch sees it."""

import warnings
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from executorch.exir.backend.backend_details import BackendDetails, PreprocessResult
from executorch.exir.backend.compile_spec_schema import CompileSpec
from torch.export import ExportedProgram
from torch.fx import Node

from hexport.backend import precompiled
from hexport.backend.compile import process
from hexport.backend.errors import LoweringError
from hexport.backend.execution import Partition
from hexport.backend.formats import blob
from hexport.backend.formats.specs import Options
from hexport.backend.frontend.program import Program
from hexport.backend.frontend.translate import edge_name
from hexport.backend.frontend.value_survey import Survey
from hexport.backend.ir.graph import Graph, Refusals
from hexport.backend.passes import choices_for
from hexport.backend.pipeline import Method, settle
from hexport.backend.qnn.compiler import op_name
from hexport.backend.qnn.description import to_json

HANDOVER, PORT = "hexport_handover", "hexport_port"
"""Keys of `node.meta` through which the partitioner passes on what it has compiled."""
_HANDLE = "debug_handle"
Specs = list[CompileSpec]


class _BackendId(str):
    """Equal to "QnnBackend" in a file, but not to the incumbent's class of that name."""

    __slots__ = ()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _BackendId)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return str.__hash__(self)

    def __deepcopy__(self, memo: Any) -> _BackendId:
        return self


BACKEND_ID: str = _BackendId("QnnBackend")


@dataclass
class Handover:
    """A partition that the partitioner has compiled, on its way to the back end."""

    part: Partition | None

    def __deepcopy__(self, memo: Any) -> Handover:
        return self

    def take(self, inputs: Sequence[Node], outputs: Sequence[Node]) -> Partition | None:
        """The partition, once, with its ends in the order that ExecuTorch chose."""
        part, self.part = self.part, None
        if part is None:
            return None
        graph = part.finished
        sides = [("input", inputs, part.inputs, graph.inputs)]
        sides += [("output", outputs, part.outputs, graph.outputs)]
        for side, wanted, nodes, ends in sides:
            names = [node.meta.get(PORT, "") for node in wanted]
            by_name = {node.name: end for node, end in zip(nodes, ends, strict=True)}
            if sorted(names) != sorted(by_name):
                return None
            part.compiled = part.compiled if names == list(by_name) else None
            ends[:] = map(by_name.__getitem__, names)
            for position, name in enumerate(names):
                by_name[name].name = edge_name(side, position, name)
        return part


class _WholeProgram(Method):
    """One that no partitioner has seen, and that has no CPU to turn to."""

    def cut(self) -> list[Partition]:
        operators = self.program.operators
        if refusals := {node.name: why for node in operators if (why := self.objection(node))}:
            self.refuse(refusals)
        results = [result for _, result in self.program.outputs]
        return [Partition(operators, self.program.user_inputs, results)]

    def refuse(self, refusals: Refusals) -> None:
        listed = "; ".join(f"{name}: {reason}" for name, reason in refusals.items())
        raise LoweringError(
            f"HTP cannot run the whole program: {listed}. "
            "Lower it with HtpPartitioner, which leaves such operators on the CPU."
        )


def _partition_of(exported: ExportedProgram, name: str, options: Options) -> Partition:
    signature, graph = exported.graph_signature, exported.graph
    inputs = [n for n in graph.find_nodes(op="placeholder") if n.name in signature.user_inputs]
    handover = next((node.meta[HANDOVER] for node in graph.nodes if HANDOVER in node.meta), None)
    if handover and (part := handover.take(inputs, graph.output_node().args[0])):
        return part
    if signature.buffers_to_mutate or signature.user_inputs_to_mutate:
        raise LoweringError("A delegate cannot change its buffers or inputs. Use HtpPartitioner.")
    process.start(options)
    given = (program := Program(exported)).example_inputs()
    survey = Survey(program, [given] if given else [], has_cpu=False)
    method = _WholeProgram(survey, options, choices_for(options), edge=True)
    settle({name: method})
    for note in method.notes:
        warnings.warn(note, stacklevel=2)
    return method.partitions[0]


def debug_handles(finished: Graph, handles: dict[str, int]) -> dict[str, tuple[int, ...]]:
    """From each name in a device profile to the handle of the node that it computes."""
    named = ((op_name(index, node), node.origin) for index, node in enumerate(finished.nodes))
    return {name: (handles[origin],) for name, origin in named if origin in handles}


def _compile(programs: dict[str, ExportedProgram], options: Options) -> dict[str, PreprocessResult]:
    parts = {name: _partition_of(program, name, options) for name, program in programs.items()}
    compiled = next(iter(parts.values())).compiled
    if not compiled or compiled.info.graphs.keys() != parts.keys():  # Graphs are named by method.
        compiled = process.compile_graphs({name: p.finished for name, p in parts.items()}, options)
    data, results = blob.wrap(compiled.binary, to_json(compiled.info)), {}
    for method, program in programs.items():
        handles = {n.name: n.meta[_HANDLE] for n in program.graph.nodes if _HANDLE in n.meta}
        results[method] = PreprocessResult(data, debug_handles(parts[method].finished, handles))
    return results


class HtpBackend(BackendDetails):
    @classmethod
    def copy_exported_program_for_preprocess(
        cls, edge_program: ExportedProgram, compile_specs: Specs
    ) -> ExportedProgram:
        return edge_program  # It is only read, so its weights need no copy.

    @staticmethod
    def preprocess(edge_program: ExportedProgram, compile_specs: Specs) -> PreprocessResult:
        alone = {"forward": [edge_program]}, {"forward": [compile_specs]}
        results = HtpBackend.preprocess_multimethod(*alone)
        return results["forward"][0]

    @classmethod
    def preprocess_multimethod(
        cls, edge_programs: dict[str, list[ExportedProgram]], compile_specs: dict[str, list[Specs]]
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
