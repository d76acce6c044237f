"""Writes compiled plans as a .pte. Only what stays on the CPU goes through ExecuTorch."""

import importlib
import operator
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from executorch.exir import EdgeCompileConfig, ExecutorchBackendConfig, to_edge_transform_and_lower
from executorch.exir.passes import MemoryPlanningPass
from executorch.exir.passes.init_mutable_pass import InitializedMutableBufferPass
from executorch.runtime import Runtime
from torch.export import ExportedProgram
from torch.fx import Graph, Node

from hexport.backend import precompiled
from hexport.backend.delegate import debug_handles
from hexport.backend.errors import LoweringError
from hexport.backend.formats import blob
from hexport.backend.frontend.program import call, results_of
from hexport.backend.frontend.registry import aten
from hexport.backend.frontend.state import SHARED_PREFIX, name_by_identity
from hexport.backend.ir.reference import torch_dtype
from hexport.partitioner.grouping import Partition
from hexport.partitioner.htp import PrecompiledPartitioner
from hexport.partitioner.plan import INDEX_CAST, ROW_WRITE, Plan
from hexport.runtime import pte


class _Outline:
    """The program with each partition replaced by one call to its context."""

    def __init__(self, method: str, plan: Plan, blobs: dict[int, torch.Tensor]) -> None:
        self.method, self.plan, self.blobs = method, plan, blobs
        self.graph, self.copies = Graph(), dict[Node, Node]()
        self.constants: dict[Node, Any] = {}
        nodes = plan.program.graph.nodes
        self.mode = next(t for node in nodes for t in results_of(node)).fake_mode  # type: ignore[attr-defined]
        for node in plan.program.graph.find_nodes(op="placeholder"):
            self.copies[node] = self.graph.node_copy(node)
        spill_fill = [
            p.compiled.info.graphs[method].spill_fill_bytes for p in plan.partitions if p.compiled
        ]
        shared = max(spill_fill) if len(spill_fill) > 1 else 0
        self.spec = precompiled.spec_text(replace(plan.options, spill_fill_bytes=shared))
        self.handles = {node.name: index for index, node in enumerate(nodes, start=1)}
        for step in plan.schedule():
            if isinstance(step, Partition):
                self._call(step)
            else:
                self.copies[step] = self.graph.node_copy(step, self._copy_of)
                if "memory_format" in step.kwargs:  # Delegates take their inputs contiguous.
                    self.copies[step].update_kwarg("memory_format", torch.contiguous_format)
        self.graph.node_copy(plan.program.graph.output_node(), self._copy_of)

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
        is_right = node.meta["val"].dtype == dtype
        return node if is_right else self._add(aten._to_copy.default, node, dtype=dtype)

    def _call(self, part: Partition) -> None:
        assert part.compiled
        if id(part.compiled) not in self.blobs:
            data = bytearray(blob.wrap(part.compiled.binary))
            self.blobs[id(part.compiled)] = torch.frombuffer(data, dtype=torch.uint8)
        for node, tensor in zip(part.inputs, part.finished.inputs, strict=True):
            if (
                tensor.encoding and node.meta["val"].is_floating_point()
            ):  # Integer inputs were asked for.
                self.copies[node].meta["val"] = node.meta["val"].to(torch_dtype(tensor.dtype))
        inputs = [
            self._as_type(self._copy_of(node), torch_dtype(tensor.dtype))
            for node, tensor in zip(part.inputs, part.finished.inputs, strict=True)
        ]
        fakes = [node.meta["val"] for node in part.outputs]
        described = precompiled.Call(
            self.method,
            [tensor.name for tensor in part.finished.inputs],
            [
                (tuple(fake.shape), tensor.dtype.name)
                for tensor, fake in zip(part.finished.outputs, fakes, strict=True)
            ],
            self.spec,
            debug_handles(part.finished, self.handles),
        )
        stored = self._constant("context", self.blobs[id(part.compiled)])
        results = self._add(precompiled.RUN_CONTEXT, inputs, stored, str(described))
        for index, (node, fake) in enumerate(zip(part.outputs, fakes, strict=True)):
            result = self._add(operator.getitem, results, index)
            dtype = (
                result.meta["val"].dtype if part.finished.outputs[index].encoding else fake.dtype
            )
            self.copies[node] = self._as_type(result, dtype)

    def export(self) -> ExportedProgram:
        return self.plan.program.export(self.graph, self.constants)


def _xnnpack() -> Any:
    module = importlib.import_module("executorch.backends.xnnpack.partition.xnnpack_partitioner")
    return module.XnnpackPartitioner()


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
        + "\n".join(map(str, named))
        + "\nRewrite it with other operators, or give it a lowering with hexport.lowers."
    )


def assemble(
    plans: Mapping[str, Plan],
    xnnpack: bool,
    cpu_copies: Mapping[str, ExportedProgram],
    constant_methods: dict[str, str],
) -> bytes:
    blobs: dict[int, torch.Tensor] = {}
    programs = {method: _Outline(method, plan, blobs).export() for method, plan in plans.items()}
    stateful = {method: plan.program.initial_state() for method, plan in plans.items()}
    shares_state = sum(map(bool, stateful.values())) > 1
    if shares_state:
        name_by_identity((plan.program, programs[method]) for method, plan in plans.items())
    partitioners = {method: [PrecompiledPartitioner()] for method in plans}
    for method, plan in plans.items():
        if xnnpack and any(f.reason not in (INDEX_CAST, ROW_WRITE) for f in plan.fallbacks):
            partitioners[method].append(_xnnpack())
    partitioners |= {method: [_xnnpack()] for method in cpu_copies}
    buffers = [node.name for state in stateful.values() for node in state]
    config = ExecutorchBackendConfig(
        passes=[InitializedMutableBufferPass([*buffers, SHARED_PREFIX])] if buffers else [],
        memory_planning_pass=MemoryPlanningPass(share_mutable_buffers=shares_state),
        run_reinplace_pass=any(ROW_WRITE in plan.reasons.values() for plan in plans.values()),
    )
    try:
        edge = to_edge_transform_and_lower(
            {**programs, **cpu_copies},
            partitioner=partitioners,
            constant_methods=constant_methods or None,
            compile_config=EdgeCompileConfig(_check_ir_validity=False),
        )
        del programs, blobs
        data: bytes = edge.to_executorch(config).buffer
    except LoweringError:
        raise
    except Exception as error:
        if "out variant" in str(error).lower() or "MissingOutVariant" in type(error).__name__:
            raise _no_kernel(str(error), plans) from error
        raise LoweringError(f"ExecuTorch cannot write what stays on the CPU: {error}") from error
    _require_kernels(data, plans)
    return data
