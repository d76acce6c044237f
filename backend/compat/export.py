"""The private names of PyTorch's export and of ExecuTorch's compiler, which load slowly."""

from collections.abc import Mapping
from typing import Any

import executorch.exir.passes._quant_patterns_and_replacements  # noqa: F401 - defines operators
from executorch.exir import EdgeCompileConfig, EdgeProgramManager
from executorch.exir._serialize._program import PTEFile as PTEFile
from executorch.exir._serialize._program import deserialize_pte_binary as deserialize_pte_binary
from executorch.exir._serialize._program import serialize_pte_binary as serialize_pte_binary
from executorch.exir.dialects.edge._ops import EdgeOpOverload as EdgeOpOverload
from executorch.exir.program._program import _generate_edge_program
from torch._decomp import decomposition_table as decomposition_table
from torch._export.verifier import SpecViolationError as SpecViolationError
from torch.export import ExportedProgram
from torch.fx import Graph, Node
from torchao.quantization.pt2e.quantizer import QuantizationAnnotation


def without_edge_wrapper(target: Any) -> Any:
    return target._op if isinstance(target, EdgeOpOverload) else target


def any_operator_config() -> EdgeCompileConfig:
    """Lets through operators that are outside ExecuTorch's core set."""
    return EdgeCompileConfig(_check_ir_validity=False)


def to_edge_untraced(
    programs: Mapping[str, ExportedProgram], constant_methods: Mapping[str, Any] | None
) -> EdgeProgramManager:
    """`to_edge`, for programs that have nothing to decompose or to make functional."""
    config = any_operator_config()
    edges = {name: _generate_edge_program(config, program) for name, program in programs.items()}
    return EdgeProgramManager(edges, constant_methods, config)


def initialize_on_load(buffer: Node) -> None:
    """Else ExecuTorch leaves a buffer that the program changes uninitialized."""
    buffer.meta["et_init_buffer"] = True


def caller_of(member: Node, host: Graph) -> Node:
    """What stands in the host for the partition that a tagged node was moved to."""
    (caller,) = host.find_nodes(op="call_module", target=f"fused_{member.meta['delegation_tag']}")
    return caller


def annotation_of(node: Node) -> QuantizationAnnotation:
    return node.meta.setdefault("quantization_annotation", QuantizationAnnotation(_annotated=True))
