"""Keeps attention's masks in integers, so that no layer converts one."""

import math

from hexport.backend.ir import FLOAT, Encoding, Graph, Node, Tensor

_TOP = 2**16 - 1


def mask_encoding(graphs: list[Graph]) -> Encoding | None:
    """Its largest integer adds nothing, and its 0 takes any score to the bottom of its range."""
    attentions = (node.steps for graph in graphs for node in graph.nodes if node.steps)
    scores = [step.output for steps in attentions for step in steps[:-1] if not step.op.moves]
    ranges = [t.encoding.range for t in scores if isinstance(t.encoding, Encoding)]
    if not scores or len(ranges) < len(scores):
        return None
    reach = 2 * max(max(map(abs, ends)) for ends in ranges)
    return Encoding(16, 2 ** math.ceil(math.log2(reach)) / _TOP, _TOP)


def _builders(tensor: Tensor, producers: dict[Tensor, Node]) -> list[Node] | None:
    """The nodes that make it, if they only pick among constants."""
    if tensor.is_constant or tensor.dtype != FLOAT:
        return []
    node = producers.get(tensor)
    if not node or tensor.encoding or not (node.op.moves or node.op.picks):
        return None
    earlier = [_builders(operand, producers) for operand in node.inputs]
    return None if None in earlier else [node, *(n for each in earlier for n in each or ())]


def encode_built_masks(graph: Graph) -> None:
    encoding, producers = mask_encoding([graph]), graph.producers()
    masks = {mask for node in graph.nodes if node.steps for mask in node.inputs[3:]}
    for builders in [_builders(mask, producers) for mask in masks] if encoding else ():
        for node in builders or ():
            node.output.encoding, node.needs_float = encoding, False
