"""The private names of PyTorch's export and of ExecuTorch's compiler, which load slowly."""

from typing import Any

import executorch.exir.passes._quant_patterns_and_replacements  # noqa: F401 - defines operators
from executorch.exir import EdgeCompileConfig
from executorch.exir._serialize._program import PTEFile as PTEFile
from executorch.exir._serialize._program import deserialize_pte_binary as deserialize_pte_binary
from executorch.exir._serialize._program import serialize_pte_binary as serialize_pte_binary
from executorch.exir.dialects.edge._ops import EdgeOpOverload as EdgeOpOverload
from torch._decomp import decomposition_table as decomposition_table
from torch._export.verifier import SpecViolationError as SpecViolationError
from torch.fx import Node
from torchao.quantization.pt2e.quantizer import QuantizationAnnotation


def without_edge_wrapper(target: Any) -> Any:
    return target._op if isinstance(target, EdgeOpOverload) else target


def any_operator_config() -> EdgeCompileConfig:
    """Lets through operators that are outside ExecuTorch's core set."""
    return EdgeCompileConfig(_check_ir_validity=False)


def initialize_on_load(buffer: Node) -> None:
    """Else ExecuTorch leaves a buffer that the program changes uninitialized."""
    buffer.meta["et_init_buffer"] = True


def annotation_of(node: Node) -> QuantizationAnnotation:
    return node.meta.setdefault("quantization_annotation", QuantizationAnnotation(_annotated=True))
