"""HTP fetches single rows of a table only for indices that are int32 inputs of the delegate.

If it casts them itself, it streams the whole table on every run.
"""

import torch
from torch.fx import Node

from hexport.backend.frontend import aten, fx_edits, lowering_of, node_marks, target_of
from hexport.backend.frontend.lowerings.shape import cast, reshape
from hexport.backend.frontend.program import Program, is_static, results_of
from hexport.backend.passes.engine import Choices, whole_pass

INDEX_CAST = "casting the indices here spares the NPU from streaming the whole embedding table"

_LARGE_TABLE = 1 << 20


def _table_lookups(node: Node) -> list[Node]:
    """The embeddings in large tables that take the node, or a reshape of it, as their indices."""
    found = []
    for user in node.users:
        if target_of(user) == aten.embedding.default and user.args[1] is node:
            found += [user] if results_of(user.args[0])[0].numel() >= _LARGE_TABLE else []  # type: ignore[arg-type]
        elif (lowering := lowering_of(user)) and lowering.function is reshape:
            found += _table_lookups(user)
    return found


@whole_pass(optional=True)
def cast_indices(program: Program, choices: Choices) -> None:
    """embedding(table, ids)  =>  embedding(table, ids.int()), with the cast on the CPU."""
    for source in program.user_inputs:
        if not is_static(source) or results_of(source)[0].dtype != torch.int64:
            continue
        for lookup in _table_lookups(source):
            with program.graph.inserting_before(lookup):
                narrow = fx_edits.insert(lookup, aten._to_copy.default, source, dtype=torch.int32)
                shape = list(results_of(lookup)[0].shape[:-1])
                lookup.update_arg(1, fx_edits.insert(lookup, aten.view.default, narrow, shape))
        for user in source.users:
            is_cast = (lowering := lowering_of(user)) and lowering.function is cast
            if is_cast and results_of(user)[0].dtype == torch.int32 and _table_lookups(user):
                node_marks.keep_on_cpu(user, INDEX_CAST)
    fx_edits.prune(program.graph)
