"""How much arithmetic a node does."""

from hexport.backend.ir.graph import Node
from hexport.backend.ir.kinds import CHANNEL_AXES


def multiplications(node: Node) -> int:
    """Of a layer or a matrix product. Any other node has none that count."""
    if node.op in CHANNEL_AXES:
        return node.output.size * node.inputs[1].size // node.output.shape[-1]
    if node.op == "MatMul":
        return node.output.size * node.inputs[0].shape[-2 if node.params["transpose_in0"] else -1]
    return 0
