"""Writes compiled plans as a .pte. Only what stays on the CPU goes through ExecuTorch."""

import operator
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from executorch.runtime import Runtime
from torch.export import ExportedProgram
from torch.fx import Graph, Node

from hexport.backend import precompiled
from hexport.backend.compat.pytorch import fake_mode
from hexport.backend.delegate import debug_handles
from hexport.backend.errors import LoweringError
from hexport.backend.execution import Execution, Partition
from hexport.backend.formats.blob import wrap
from hexport.backend.frontend.decompose import may_alias
from hexport.backend.frontend.program import call, results_of
from hexport.backend.frontend.registry import aten
from hexport.backend.frontend.state import share_state
from hexport.backend.ir import weights
from hexport.backend.ir.conversion import in_reals, torch_dtype
from hexport.backend.passes.state import ROW_WRITE, written
from hexport.backend.qnn.description import to_json
from hexport.lowering.cpu_check import rehearse
from hexport.lowering.writing import write
from hexport.partitioner.plan import Plan
from hexport.runtime import pte, pte_edits
from hexport.runtime.model import CPU_SUFFIX

_StandIns = dict[int, tuple[bytes, tuple[Any, bytes]]]
"""ExecuTorch would copy a context binary several times, so it gets a few bytes for each."""


class _Outline:
    """The program with each partition replaced by one call to its context."""

    def __init__(self, method: str, plan: Plan, blobs: _StandIns, on_cpu: bool = False) -> None:
        self.method, self.plan, self.blobs = method, plan, blobs
        self.graph, self.copies = Graph(), dict[Node, Node]()
        self.constants: dict[Node, Any] = {}
        nodes = plan.program.graph.nodes
        self.mode = fake_mode(next(t for node in nodes for t in results_of(node)))
        for node in plan.program.graph.find_nodes(op="placeholder"):
            self.copies[node] = self.graph.node_copy(node)
        graphs = (part.compiled.info.graphs[method] for part in plan.partitions if part.compiled)
        spill_fill = [graph.spill_fill_bytes for graph in graphs]
        shared = max(spill_fill) if len(spill_fill) > 1 and plan.options.share_spill_fill else 0
        self.spec = precompiled.spec_text(replace(plan.options, spill_fill_bytes=shared))
        self.handles = {node.name: index for index, node in enumerate(nodes, start=1)}
        execution = Execution(plan.program) if on_cpu else plan.execution
        updates = plan.program.updates()
        self.stored_state, self.stored = execution.stored_state, dict[Node, torch.dtype]()
        for buffer, end in self.stored_state.items():
            # ExecuTorch only moves its bytes, and has no kernel that moves uint16.
            dtype = torch.int16 if end.dtype == "uint16" else torch_dtype(end.dtype)
            update = [updates[buffer], written(updates[buffer])] if buffer in updates else []
            self.stored |= dict.fromkeys([buffer, *update], dtype)
            self._retype(buffer, dtype)
        for step in execution.steps:
            if isinstance(step, Partition):
                self._call(step)
            elif step.target == aten.view_as_complex.default:
                self.copies[step] = self._as_complex(self._copy_of(step.args[0]))  # type: ignore[arg-type]
            else:
                self.copies[step] = self.graph.node_copy(step, self._copy_of)
                if step in self.stored:
                    self._retype(step, self.stored[step])
                if "memory_format" in step.kwargs:  # Delegates take their inputs contiguous.
                    self.copies[step].update_kwarg("memory_format", torch.contiguous_format)
        self._finish()

    def _finish(self) -> None:
        """State is written back a buffer at a time, so a result must not be a view of one."""
        program = self.plan.program
        changed = {spec.target for spec, _ in program.outputs if spec.target}
        inputs = (node for node in program.user_inputs if node.name in changed)
        changing = {self.copies[node] for node in (*program.updates(), *inputs)}

        def result(node: Node) -> Node:
            source = copy = self._copy_of(node)
            while source.op == "call_function" and may_alias(source):
                source = source.args[0]  # type: ignore[assignment]
            return self._add(aten.clone.default, copy) if source in changing else copy

        self.graph.node_copy(program.graph.output_node(), result)

    def _retype(self, node: Node, dtype: torch.dtype) -> None:
        self.copies[node].meta["val"] = node.meta["val"].to(dtype)

    def _copy_of(self, node: Node) -> Node:
        if node.op == "get_attr":
            return self.graph.node_copy(node)
        if node not in self.copies:
            self.copies[node] = self._constant(node.name, self.plan.program.value(node))
        return self.copies[node]

    def _constant(self, name: str, value: torch.Tensor) -> Node:
        node = self.graph.create_node("call_function", aten.empty.memory_format, name=name)
        with self.mode:
            node.meta["val"] = torch.empty(value.shape, dtype=value.dtype)
        self.constants[node] = value
        return node

    def _add(self, target: Any, *arguments: Any, **options: Any) -> Node:
        node = self.graph.call_function(target, arguments, options)
        with self.mode:
            node.meta["val"] = call(node, lambda source: source.meta["val"])
        return node

    def _as_type(self, node: Node, dtype: torch.dtype) -> Node:
        is_right = in_reals(node.meta["val"]).dtype == dtype.to_real()
        return node if is_right else self._add(aten._to_copy.default, node, dtype=dtype)

    def _as_complex(self, pairs: Node) -> Node:
        """ExecuTorch has no kernel for view_as_complex, and multiplies only equal shapes."""
        dtype = pairs.meta["val"].dtype.to_complex()
        parts = (self._add(aten.select.int, pairs, -1, n) for n in (0, 1))
        real, imag = (self._add(aten._to_copy.default, part, dtype=dtype) for part in parts)
        unit = self._constant("imaginary_unit", torch.full(real.meta["val"].shape, 1j, dtype=dtype))
        return self._add(aten.add.Tensor, real, self._add(aten.mul.Tensor, imag, unit))

    def _call(self, part: Partition) -> None:
        assert part.compiled
        content = part.compiled.binary, to_json(part.compiled.info)
        stand_in, _ = self.blobs.setdefault(id(part.compiled), (wrap(b""), content))
        inputs, outputs = [], {}
        for node, end in zip(part.inputs, part.finished.inputs, strict=True):
            dtype = self.stored[node] if node in self.stored_state else torch_dtype(end.dtype)
            if end.encoding and node.meta["val"].is_floating_point():  # Integers were asked for.
                self._retype(node, dtype)
            inputs.append(self._as_type(self._copy_of(node), dtype))
        for node, end in zip(part.outputs, part.finished.outputs, strict=True):
            own = torch.complex64 if node.meta["val"].is_complex() else torch_dtype(end.dtype)
            type_name = str(self.stored.get(node, own)).removeprefix("torch.")
            outputs[node] = tuple(node.meta["val"].shape), type_name
        names = [end.name for end in part.finished.inputs]
        handles = debug_handles(part.finished, self.handles)
        described = precompiled.Call(self.method, names, list(outputs.values()), self.spec, handles)
        context = self._constant("context", torch.tensor(list(stand_in), dtype=torch.uint8))
        results = self._add(precompiled.RUN_CONTEXT, inputs, context, str(described))
        for index, (node, end) in enumerate(zip(part.outputs, part.finished.outputs, strict=True)):
            result = self._add(operator.getitem, results, index)
            stays = end.encoding or node in self.stored
            self.copies[node] = result if stays else self._as_type(result, node.meta["val"].dtype)

    def export(self) -> ExportedProgram:
        exported = self.plan.program.export(self.graph, self.constants)
        for buffer, end in self.stored_state.items():
            name, initial = self.plan.program.initial_state()[buffer]
            first = weights.stored_as(weights.constant(initial), end.encoding).constant
            assert first
            for store in (exported.state_dict, exported.constants):
                if name in store:
                    store[name] = first.held().view(self.stored[buffer]).view(initial.shape)
        return exported


def _require_kernels(data: bytes, plans: Mapping[str, Plan]) -> None:
    """A file that needs a kernel which ExecuTorch lacks would fail only when the app loads it."""
    available = Runtime.get().operator_registry.operator_names
    needed = {kernel for method in pte.read(data).values() for kernel in method.kernels}
    # An operator outside ATen comes with a kernel of the app's own.
    if missing := sorted(k for k in needed - set(available) if k.startswith("aten::")):
        raise _no_kernel(", ".join(missing), plans)


def _no_kernel(cause: str, plans: Mapping[str, Plan]) -> LoweringError:
    fallbacks = [fallback for plan in plans.values() for fallback in plan.fallbacks]
    named = [f for f in fallbacks if f.operator.split(".")[-2:][0] in cause] or fallbacks
    return LoweringError(
        f"ExecuTorch has no CPU kernel for an operator that the NPU cannot run: {cause}\n"
        + "\n".join(dict.fromkeys(map(str, named)))
        + "\nRewrite it with other operators, or give it a lowering with hexport.lowers."
    )


def _has_cpu_work(plan: Plan) -> bool:
    return any(f.reason not in plan.by_design for f in plan.fallbacks)


def assemble(
    plans: Mapping[str, Plan],
    xnnpack: bool,
    cpu_copy: bool,
    constant_methods: Mapping[str, Any],
    unplanned_ends: bool = False,
) -> bytes:
    blobs: _StandIns = {}
    sides = [{m: (plan.program, _Outline(m, plan, blobs).export()) for m, plan in plans.items()}]
    if cpu_copy:
        sides.append({
            method + CPU_SUFFIX: (plan.program, _Outline(method, plan, blobs, on_cpu=True).export())
            for method, plan in plans.items()
        })  # fmt: skip
    shared, followers = set[str](), set[str]()
    for number, side in enumerate(sides):
        names, later = share_state(side, f"state_{number}")
        shared, followers = shared | names, followers | later
    programs = {method: exported for side in sides for method, (_, exported) in side.items()}
    busy = [method for method, plan in plans.items() if _has_cpu_work(plan)]
    with_xnnpack = [m for m in programs if m not in plans or (xnnpack and m in busy)]
    in_place = any(ROW_WRITE in plan.reasons.values() for plan in plans.values())
    del sides, side
    try:
        data = write(programs, with_xnnpack, constant_methods, shared, in_place, unplanned_ends)
    except LoweringError:
        raise
    except Exception as error:
        if "out variant" in str(error).lower() or "MissingOutVariant" in type(error).__name__:
            raise _no_kernel(str(error), plans) from error
        raise LoweringError(f"ExecuTorch cannot write what stays on the CPU: {error}") from error
    _require_kernels(data, plans)
    for method in busy:
        rehearse(plans[method], xnnpack)
    shared_aloud = pte_edits.requiring_shared_state(data, followers)
    return pte_edits.with_contexts(shared_aloud, dict(blobs.values()))
