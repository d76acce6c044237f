"""Takes programs through ExecuTorch's pipeline, to the bytes of a .pte."""

import importlib
import operator
from collections.abc import Collection, Mapping
from typing import Any

import torch
from executorch.exir import EdgeProgramManager, ExecutorchBackendConfig, to_edge_transform_and_lower
from executorch.exir.passes import MemoryPlanningPass
from executorch.exir.tensor import TensorSpec
from torch.export import ExportedProgram

from hexport.backend.compat.export import any_operator_config, initialize_on_load, to_edge_untraced
from hexport.backend.compat.pytorch import pytree
from hexport.backend.precompiled import RUN_CONTEXT
from hexport.partitioner.htp import PrecompiledPartitioner

_AROUND_A_CONTEXT = RUN_CONTEXT, operator.getitem, torch.ops.aten._to_copy.default


class _ContiguousPlanning(MemoryPlanningPass):
    """PyTorch gives some results, such as `nonzero`'s, strides that no portable kernel writes."""

    def run(self, graph_module: torch.fx.GraphModule, graph_signature: Any = None) -> Any:
        modules = (m for m in graph_module.modules() if isinstance(m, torch.fx.GraphModule))
        nodes = [node for module in modules for node in module.graph.nodes]
        if all(x.is_contiguous() for x in _given(graph_module)):
            for node in nodes:
                for spec in pytree.tree_leaves(node.meta.get("spec")):
                    if isinstance(spec, TensorSpec):
                        spec.dim_order = tuple(range(len(spec.shape)))
                        spec.stride = torch.empty(spec.shape, device="meta").stride()
                if node.kwargs.get("dim_order"):
                    node.update_kwarg("dim_order", sorted(node.kwargs["dim_order"]))
        return super().run(graph_module, graph_signature)


def _given(module: torch.fx.GraphModule) -> list[torch.Tensor]:
    values = (node.meta.get("val") for node in module.graph.find_nodes(op="placeholder"))
    return [value for value in values if isinstance(value, torch.Tensor)]


def _xnnpack(wanted: bool) -> list[Any]:
    """It takes a second to load."""
    module = "executorch.backends.xnnpack.partition.xnnpack_partitioner"
    return [importlib.import_module(module).XnnpackPartitioner()] if wanted else []


def _only_calls_contexts(program: ExportedProgram) -> bool:
    """And gives each of their results once, so that tracing it would change nothing."""
    steps = (node for node in program.graph.nodes if node.op == "call_function")
    results = program.graph.output_node().args[0]
    are_own = all(getattr(x, "target", None) in _AROUND_A_CONTEXT for x in (*steps, *results))
    has_state = any(spec.target for spec in program.graph_signature.output_specs)
    return are_own and len(set(results)) == len(results) and not has_state


def _delegated(
    programs: dict[str, ExportedProgram],
    xnnpack: Collection[str],
    constant_methods: Mapping[str, Any] | None,
) -> EdgeProgramManager:
    if all(map(_only_calls_contexts, programs.values())):  # A trace costs half a second at least.
        return to_edge_untraced(programs, constant_methods).to_backend(PrecompiledPartitioner())
    return to_edge_transform_and_lower(
        programs,
        partitioner={m: [PrecompiledPartitioner(), *_xnnpack(m in xnnpack)] for m in programs},
        constant_methods=constant_methods,
        compile_config=any_operator_config(),
    )


def write(
    programs: dict[str, ExportedProgram],
    xnnpack: Collection[str],
    constant_methods: Mapping[str, Any] | None = None,
    shared_state: Collection[str] = (),
    in_place: bool = False,
    unplanned_ends: bool = False,
) -> bytes:
    """`programs` is emptied, to free its weights. `xnnpack` names the methods that may use it.

    Buffers start from their values in PyTorch, except the `shared_state`, which starts as zeros.
    """
    edge = _delegated(programs, xnnpack, constant_methods or None)
    programs.clear()
    for program in map(edge.exported_program, edge.methods):
        signature = program.graph_signature
        for node in program.graph.find_nodes(op="placeholder"):
            name = signature.inputs_to_buffers.get(node.name)
            if name in signature.buffers_to_mutate.values() and name not in shared_state:
                initialize_on_load(node)
    planning = _ContiguousPlanning(
        share_mutable_buffers=bool(shared_state),
        alloc_graph_input=not unplanned_ends,
        alloc_graph_output=not unplanned_ends,
    )
    config = ExecutorchBackendConfig(memory_planning_pass=planning, run_reinplace_pass=in_place)
    return edge.to_executorch(config).buffer
