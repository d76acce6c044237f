"""Buffers that a program changes: how they are written, and how methods come to share them."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import (
    InputKind,
    InputSpec,
    OutputKind,
    OutputSpec,
    TensorArgument,
)

from hexport.backend.frontend.fx_edits import insert
from hexport.backend.frontend.program import Program
from hexport.backend.frontend.registry import aten


def _rename(exported: ExportedProgram, name: str, new: str) -> None:
    for store in (exported.state_dict, exported.constants):
        if name in store:
            store[new] = store.pop(name)
    signature = exported.graph_signature
    for spec in (*signature.input_specs, *signature.output_specs):
        if spec.target == name:
            spec.target = new


def _start_on_first_use(exported: ExportedProgram, name: str, first: torch.Tensor) -> str:
    """Read `first` in the buffer's place until some method has written it. Returns the flag."""
    graph, signature, flag = exported.graph, exported.graph_signature, f"{name}_written"
    position = next(n for n, spec in enumerate(signature.input_specs) if spec.target == name)
    placeholders = graph.find_nodes(op="placeholder")
    buffer, readers, added = placeholders[position], list(placeholders[position].users), []
    for target, value in ((flag, torch.zeros((), dtype=torch.bool)), (f"{name}_first", first)):
        with graph.inserting_after(buffer):
            added.append(graph.placeholder(f"b_{target}"))
        added[-1].meta["val"] = buffer.meta["val"].new_empty(value.shape, dtype=value.dtype)
        spec = InputSpec(InputKind.BUFFER, TensorArgument(added[-1].name), target, persistent=True)
        signature.input_specs.insert(position + 1, spec)
        exported.state_dict[target] = value.detach().clone()
    last = added[0] if placeholders[-1] is buffer else placeholders[-1]
    with graph.inserting_before(last.next):
        current = insert(buffer, aten.where.self, added[0], buffer, added[1])
        written = insert(buffer, aten.full_like.default, added[0], True)
    for reader in readers:
        reader.replace_input_with(buffer, current)
    if name in signature.buffers_to_mutate.values():
        graph.output_node().args = ((written, *graph.output_node().args[0]),)
        update = OutputSpec(OutputKind.BUFFER_MUTATION, TensorArgument(written.name), flag)
        signature.output_specs.insert(0, update)
    for spec, result in zip(signature.output_specs, graph.output_node().args[0], strict=True):
        if result is current:
            spec.arg.name = current.name
    exported.graph_module.recompile()
    return flag


def share_state(
    methods: Mapping[str, tuple[Program, ExportedProgram]], prefix: str
) -> tuple[set[str], set[str]]:
    """ExecuTorch shares the buffers that have one name, and PyTorch those that are one tensor.

    Returns the shared buffers, and the methods that use one after an earlier method does. A method
    that is loaded late must not reset them, so they start as zeros, as planned memory does.
    """
    users = defaultdict[int, list[Any]](list)
    for method, (program, exported) in methods.items():
        stored = exported.constants | exported.state_dict
        for name, tensor in program.initial_state().values():
            users[tensor.data_ptr()] += [(method, name, stored[name])] if name in stored else []
    shared, followers = set(), set()
    for number, uses in enumerate(users.values()):
        new, sharing = f"{prefix}_{number}", list(dict.fromkeys(method for method, *_ in uses))
        for method, name, tensor in uses:
            _rename(methods[method][1], name, new)
            if len(sharing) > 1 and tensor.any():
                shared.add(_start_on_first_use(methods[method][1], new, tensor))
        shared.update([new] * (len(sharing) > 1))
        followers.update(sharing[1:])
    return shared, followers
