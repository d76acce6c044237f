"""Spares a cache from being copied or converted as a whole on every call."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.export.graph_signature import OutputKind
from torch.fx import Node

from hexport.backend.execution import Execution, Executions, Partition
from hexport.backend.frontend import aten, node_marks
from hexport.backend.frontend.program import Program, argument, is_static, results_of
from hexport.backend.ir import Encoding, ops
from hexport.backend.ir import graph as ir
from hexport.backend.passes.engine import Choices, whole_pass

ROW_WRITE = "writing only the new rows here spares copying the whole buffer back"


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


@whole_pass(optional=True)
def write_rows_in_place(program: Program, choices: Choices) -> None:
    """Have only a cache's new rows leave the NPU, which keeps its own updated copy to itself."""
    graph, results = program.graph, [result for _, result in program.outputs]
    names = {node: name for node, (name, _) in program.initial_state().items()}
    for position, (spec, node) in enumerate(program.outputs if choices.owns_file else ()):
        write = spec.kind == OutputKind.BUFFER_MUTATION and _row_write(node)
        if write and names.get(node.args[0]) == spec.target:
            axis, index, rows = write
            with graph.inserting_before(graph.output_node()):
                arguments = node.args[0], [*[None] * axis, index], rows
                results[position] = graph.call_function(aten.index_put.default, arguments)
            results[position].meta = dict(node.meta)
            node_marks.keep_on_cpu(results[position], ROW_WRITE)
            graph.output_node().args = (tuple(results),)
            if not node.users:
                graph.erase_node(node)


def written(update: Any) -> Any:
    """What goes into a buffer: only the new rows, or else all of it."""
    return update.args[2] if node_marks.why_on_cpu(update) == ROW_WRITE else update


def given_rows(program: Program, part: Partition) -> Iterator[Node]:
    """The partition's inputs that go into a cache as they are. It can give them its stored type."""
    for buffer, update in program.updates().items():
        rows = written(update)
        if rows is not update and rows in part.inputs and buffer in part.inputs:
            if {*buffer.users, *rows.users} <= {*part.nodes, update} and not program.shares_state:
                yield rows


def _carriers(graph: ir.Graph, end: ir.Tensor) -> tuple[list[ir.Node], list[ir.Node]]:
    """The nodes that pass the state's own elements on, and those that compute with them."""
    carriers, readers, held = list[ir.Node](), list[ir.Node](), {end}
    for node in graph.steps:
        if not held.isdisjoint(node.inputs) and not node.output.name:
            op = node.op
            passes_on = op.moves or op is ops.Cast or (op.picks and not op.saturates)
            (carriers if passes_on and node.output.dtype == ir.FLOAT else readers).append(node)
            held.update(carrier.output for carrier in carriers[-1:])
    return carriers, readers


class Access(NamedTuple):
    """The ends through which graphs read and write one stored tensor."""

    reads: list[tuple[ir.Graph, ir.Tensor]]
    writes: list[ir.Tensor]

    def _nodes(self) -> tuple[list[ir.Node], list[ir.Node]]:
        found = [_carriers(*read) for read in self.reads]
        return [n for each, _ in found for n in each], [n for _, each in found for n in each]

    def encoding(self) -> Encoding | None:
        """One that holds all that passes through it, if it is read in integers."""
        carriers, _ = self._nodes()
        found = {n: e for n in carriers if isinstance(e := n.output.encoding, Encoding)}
        if not carriers or carriers[0] not in found:
            return None
        narrowed = [each for node, each in found.items() if node.op is ops.Cast and node.origin]
        bits = min((each.bits for each in narrowed), default=max(e.bits for e in found.values()))
        deciding = [each for each in narrowed if each.bits == bits] or [*found.values()]
        lows, highs = zip(*(each.range for each in deciding), strict=True)
        symmetric = any(each.is_symmetric for each in deciding)
        return Encoding.covering(min(lows), max(highs), bits, symmetric)

    def store(self, encoding: Encoding | None) -> None:
        """In that encoding, or in fp16."""
        carriers, readers = self._nodes()
        for node in carriers:
            node.output.encoding = node.output.encoding and encoding
        for node in () if encoding else (*carriers, *readers):
            node.needs_float = True
        for end in (*(end for _, end in self.reads), *self.writes):
            end.dtype, end.encoding = encoding.dtype if encoding else ir.HALF, encoding


def _access(execution: Execution, buffer: Node) -> Access | None:
    """The ends through which a method uses a buffer, unless the CPU computes with it too."""
    program, access, on_npu = execution.program, Access([], []), set[Node]()
    update = program.updates().get(buffer)
    new, results = update and written(update), [result for _, result in program.outputs]
    for part in execution.partitions:
        graph, on_npu = part.encoded, on_npu.union(part.nodes)
        if buffer in part.inputs:
            access.reads.append((graph, graph.inputs[part.inputs.index(buffer)]))
        is_only_written = (
            results.count(update) == 1 == len(set(new.users) - on_npu) if new else False
        )
        if is_only_written and new in part.outputs:
            access.writes.append(graph.outputs[part.outputs.index(new)])
    is_read_on_cpu = set(buffer.users) - on_npu - {None if new is update else update}
    return None if is_read_on_cpu or (update and not access.writes) else access


@whole_pass(optional=True)
def store_state(executions: Executions, choices: Choices) -> None:
    """A float32 buffer that only the NPU computes with  =>  one in fp16, or in its encoding.

    What methods share must start as zero bytes, which are no zeros in an encoding. So it is kept in
    fp16, and read so.
    """
    users = defaultdict[int, dict[Execution, Node]](dict)
    for execution in executions if choices.owns_file else ():
        execution.stored_state = {}
        for buffer, (_, initial) in execution.program.initial_state().items():
            if initial.is_floating_point() and initial.dtype != torch.float16:
                users[initial.data_ptr()][execution] = buffer
    for buffers in users.values():
        accesses = list(filter(None, map(_access, buffers, buffers.values(), strict=True)))
        reads = [read for access in accesses for read in access.reads]
        whole = Access(reads, [end for access in accesses for end in access.writes])
        encoding = whole.encoding() if len(buffers) == 1 else None
        if len(accesses) < len(buffers) or not reads or not (encoding or choices.has_fp16):
            continue
        whole.store(encoding)
        for execution, buffer in buffers.items():
            execution.stored_state[buffer] = reads[0][1]
