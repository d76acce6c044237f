"""Buffers that a program changes: how they are written, and how methods come to share them."""

from collections.abc import Iterable
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind
from torch.fx import Node

from hexport.backend.frontend.program import Program, argument, is_static, results_of
from hexport.backend.frontend.registry import aten

SHARED_PREFIX = "shared_state_"
IN_PLACE = "hexport_in_place"
"""In `node.meta`: the node writes rows into a buffer, and nothing else reads its result."""


def _row_write(node: Node) -> tuple[int, Any, Any] | None:
    """The axis, indices and rows, if ExecuTorch's in-place kernel can do what the node does."""
    if node.target == aten.index_copy.default:
        _, axis, index, rows = node.args
    elif node.target == aten.index_put.default and not argument(node, "accumulate"):
        *skipped, index = argument(node, "indices")
        axis, rows = len(skipped), argument(node, "values")
        if any(skipped):
            return None
    else:
        return None
    if not all(isinstance(x, Node) and is_static(x) for x in (node, index, rows)):
        return None
    whole, places, part = (results_of(x)[0] for x in (node, index, rows))  # type: ignore[arg-type]
    assert isinstance(axis, int)
    shape = list(whole.shape)
    if places.dim() != 1 or places.dtype != torch.int64 or not shape:
        return None
    shape[axis] = len(places)
    return (axis % len(shape), index, rows) if list(part.shape) == shape else None


def write_rows_in_place(program: Program) -> None:
    """Have only a cache's new rows leave the NPU, which keeps its own updated copy to itself."""
    graph = program.graph
    names = {node: name for node, (name, _) in program.initial_state().items()}
    results = [result for _, result in program.outputs]
    for position, (spec, node) in enumerate(program.outputs):
        if spec.kind != OutputKind.BUFFER_MUTATION or not (write := _row_write(node)):
            continue
        if names.get(node.args[0]) == spec.target:
            axis, index, rows = write
            with graph.inserting_before(graph.output_node()):
                arguments = node.args[0], [*[None] * axis, index], rows
                results[position] = graph.call_function(aten.index_put.default, arguments)
            results[position].meta = node.meta | {IN_PLACE: True}
            graph.output_node().args = (tuple(results),)
            if not node.users:
                graph.erase_node(node)


def name_by_identity(methods: Iterable[tuple[Program, ExportedProgram]]) -> None:
    """ExecuTorch shares the buffers that have one name, and PyTorch those that are one tensor."""
    numbers: dict[int, int] = {}
    for program, exported in methods:
        signature = exported.graph_signature
        for name, tensor in program.initial_state().values():
            shared = f"{SHARED_PREFIX}{numbers.setdefault(tensor.data_ptr(), len(numbers))}"
            for store in (exported.state_dict, exported.constants):
                if name in store:
                    store[shared] = store.pop(name)
            for spec in (*signature.input_specs, *signature.output_specs):
                if spec.target == name:
                    spec.target = shared
