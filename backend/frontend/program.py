"""An exported program, with everything in it that is constant already worked out."""

import copy
import operator
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch.export import ExportedProgram, ModuleCallEntry
from torch.export import graph_signature as signatures
from torch.export.graph_signature import InputKind, InputSpec, OutputKind, OutputSpec
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from hexport.backend.compat.pytorch import OpOverload, pytree, real_tensors, schema
from hexport.backend.errors import LoweringError
from hexport.backend.frontend import lowerings  # noqa: F401 - ExecuTorch's own operators come with it
from hexport.backend.frontend.lowerings.quantization import DEQUANTIZE, DEQUANTIZE_WEIGHTS, QUANTIZE
from hexport.backend.frontend.registry import aten, target_of
from hexport.backend.ir.conversion import Tensors

_UNDEFINED = {
    aten.empty.memory_format,
    aten.empty_like.default,
    aten.empty_permuted.default,
    aten.empty_strided.default,
    aten.new_empty.default,
    torch.ops.dim_order_ops._empty_dim_order.default,
}
"""Their memory might hold anything, NaN included, so zeros stand in."""
_NEEDS_ONLY_SHAPES = {
    aten.fill.Scalar,
    aten.full_like.default,
    aten.new_full.default,
    aten.new_ones.default,
    aten.new_zeros.default,
    aten.ones_like.default,
    aten.zero.default,
    aten.zeros_like.default,
}


def results_of(node: Node) -> list[torch.Tensor]:
    """The node's tensors as export traced them: shapes and types with no data."""
    return list(filter(torch.is_tensor, pytree.tree_leaves(node.meta.get("val"))))


def is_integer(value: Any) -> bool:
    """Whether it is a tensor of whole numbers or of flags."""
    return isinstance(value, torch.Tensor) and not (value.is_floating_point() or value.is_complex())


def is_static(node: Node) -> bool:
    tensors = results_of(node)
    return bool(tensors) and all(isinstance(size, int) for t in tensors for size in t.shape)


def argument(node: Node, name: str) -> Any:
    """The node's argument of that name in its operator's schema, or None."""
    for index, parameter in enumerate(schema(target_of(node)).arguments):
        if parameter.name == name:
            given = node.args[index] if index < len(node.args) else node.kwargs.get(name)
            return parameter.default_value if given is None else given
    return None


def is_random(node: Node) -> bool:
    if torch.Tag.nondeterministic_seeded not in getattr(target_of(node), "tags", ()):
        return False
    switches = (argument(node, name) for name in ("train", "training", "dropout_p", "dropout"))
    return all(switch is None or switch for switch in switches)


def mutates(node: Node) -> bool:
    return isinstance(node.target, OpOverload) and schema(node.target).is_mutable


def module_of(node: Node) -> tuple[str, ...]:
    """The paths of the modules that the node is in, outermost first."""
    return tuple(path for path, _ in node.meta.get("nn_module_stack", {}).values())


def innermost_module(node: Node) -> str:
    """The path of the module that the node is directly in; empty for the model itself."""
    return (module_of(node) or ("",))[-1]


def source_of(node: Node) -> str:
    """`file.py:line` of the innermost frame outside PyTorch."""
    frames = re.findall(r'File "([^"]+)", line (\d+)', node.meta.get("stack_trace") or "")
    own = [frame for frame in frames if "/torch/" not in frame[0]] or frames
    return f"{own[-1][0].rsplit('/', 1)[-1]}:{own[-1][1]}" if own else ""


def call(node: Node, value_of: Any) -> Any:
    """Run the node in PyTorch."""
    return node.target(*map_arg(node.args, value_of), **map_arg(node.kwargs, value_of))  # type: ignore[operator]


class Program:
    def __init__(
        self, exported: ExportedProgram, graph: Graph | None = None, changed_elsewhere: Tensors = ()
    ) -> None:
        """`graph` is an edited copy of the program's own, with the same placeholders."""
        self.exported = exported
        self.graph = graph or exported.graph
        self.shares_state = bool(changed_elsewhere)
        self.constants: dict[Node, Any] = {}
        self.encoded: set[Node] = set()
        """Dequantized constants. They are lowered like operators, to keep their encodings."""
        self._specs = self._input_specs(self.graph)
        self._state = real_tensors({**exported.constants, **exported.state_dict})
        signature = exported.graph_signature
        mutated = {*signature.buffers_to_mutate.values(), *signature.parameters_to_mutate.values()}
        addresses = {tensor.data_ptr() for tensor in changed_elsewhere}
        mutated |= {
            name for name, x in self._state.items() if addresses and x.data_ptr() in addresses
        }
        with torch.no_grad():
            for node in self.graph.nodes:
                if node.op == "call_function":
                    self._fold(node)
                elif node.op == "placeholder" and self._specs[node].target not in mutated:
                    self._load(node)

    def __str__(self) -> str:
        return str(self.graph)

    def _input_specs(self, graph: Graph) -> dict[Node, InputSpec]:
        specs = self.exported.graph_signature.input_specs
        return dict(zip(graph.find_nodes(op="placeholder"), specs, strict=True))

    def _load(self, node: Node) -> None:
        spec = self._specs[node]
        if spec.kind in (InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR):
            if spec.target not in self._state:
                raise LoweringError(f"{spec.target} has no data. Load the model's weights first.")
            self.constants[node] = self._state[spec.target].detach()

    def _fold(self, node: Node) -> None:
        target, inputs = target_of(node), node.all_input_nodes
        is_operator = isinstance(target, OpOverload)
        if not (is_operator or target is operator.getitem) or not is_static(node):
            return
        if is_operator and (schema(target).is_mutable or is_random(node)):
            return
        if target in _UNDEFINED or not any(tensor.numel() for tensor in results_of(node)):
            self.constants[node] = _blank(node)
        elif all(self.is_constant(source) or self._is_empty(source) for source in inputs):
            if target in (*DEQUANTIZE, *DEQUANTIZE_WEIGHTS) or self.encoded.intersection(inputs):
                self.encoded.add(node)
            elif not is_operator or target.namespace in _PURE_NAMESPACES:
                self.constants[node] = call(node, self.value)
        elif target in _NEEDS_ONLY_SHAPES and all(map(is_static, inputs)):
            self.constants[node] = call(node, _blank)

    @staticmethod
    def _is_empty(node: Node) -> bool:
        value = node.meta.get("val")  # A list is not walked, or each of its readers would walk it.
        return isinstance(value, torch.Tensor) and is_static(node) and not value.numel()

    def is_constant(self, node: Node) -> bool:
        return node in self.constants or node in self.encoded

    def value(self, node: Node) -> Any:
        if node in self.encoded:
            return call(node, self.value)
        return self.constants[node] if node in self.constants else _blank(node)

    @property
    def operators(self) -> list[Node]:
        """The nodes that have work to do at run time."""
        nodes = self.graph.nodes
        return [n for n in nodes if n.op == "call_function" and not self.is_constant(n)]

    @property
    def is_quantized(self) -> bool:
        """Whether its activations already have ranges, from PT2E."""
        return any(target_of(node) in QUANTIZE for node in self.operators)

    @property
    def user_inputs(self) -> list[Node]:
        placeholders = self.graph.find_nodes(op="placeholder")
        return [node for node in placeholders if self._specs[node].kind == InputKind.USER_INPUT]

    @property
    def outputs(self) -> list[tuple[OutputSpec, Any]]:
        """New values of buffers and inputs, then the user's outputs, as nodes or literals."""
        given = self.graph.output_node().args[0]
        results = pytree.tree_leaves(given, lambda item: not isinstance(item, tuple | list))
        return list(zip(self.exported.graph_signature.output_specs, results, strict=True))

    @property
    def user_outputs(self) -> list[Any]:
        return [result for spec, result in self.outputs if spec.kind == OutputKind.USER_OUTPUT]

    def initial_state(self) -> dict[Node, tuple[str, torch.Tensor]]:
        """The buffers that the program changes, named and as they are before its first call."""
        placeholders = self.graph.find_nodes(op="placeholder")
        targets = {n: self._specs[n].target or "" for n in placeholders if n not in self.constants}
        return {n: (name, self._state[name]) for n, name in targets.items() if name in self._state}

    def updates(self) -> dict[Node, Node]:
        """For each buffer that the program changes, the node that gives its new value."""
        buffers = {name: node for node, (name, _) in self.initial_state().items()}
        changes = ((s.target, x) for s, x in self.outputs if s.kind != OutputKind.USER_OUTPUT)
        return {buffers[name]: result for name, result in changes if name in buffers}

    def random_outputs(self) -> set[int]:
        """The positions of the outputs that no two runs agree on."""
        random: set[Node] = set()
        for node in self.graph.nodes:
            if is_random(node) or not random.isdisjoint(node.all_input_nodes):
                random.add(node)
        return {position for position, result in enumerate(self.user_outputs) if result in random}

    def example_inputs(self) -> list[Any] | None:
        if self.exported.example_inputs is not None:
            return pytree.tree_leaves(self.exported.example_inputs)
        found = real_tensors({node: node.meta.get("val") for node in self.user_inputs})
        return list(found.values()) if len(found) == len(self.user_inputs) else None

    def export(
        self, source: Graph | None = None, folded: Mapping[Node, Any] | None = None
    ) -> ExportedProgram:
        """A program of the graph as it now stands, with each folded constant as an input.

        `source` and `folded` give another graph, with the same placeholders and outputs.
        """
        source, folded = source or self.graph, self.constants if folded is None else folded
        graph, old = Graph(), self.exported
        given = self._input_specs(source)
        optional = {n for n, own in zip(given, self._specs, strict=True) if own in self.constants}
        kept = [node for node in source.nodes if node not in folded and node not in optional]
        needed = {operand for node in kept for operand in node.all_input_nodes}.union(kept)
        state, constants = dict[Any, Any](), dict[Any, Any]()
        copies, specs = {}, {}
        for node in filter(needed.__contains__, source.nodes):
            if node.op == "placeholder":
                specs[node] = spec = copy.deepcopy(given[node])
                if spec.target in old.state_dict:
                    state[spec.target] = old.state_dict[spec.target]
                elif spec.target in old.constants:
                    constants[spec.target] = old.constants[spec.target]
            elif node in folded:
                name = f"folded_{node.name}"
                specs[node] = InputSpec(
                    InputKind.CONSTANT_TENSOR, signatures.TensorArgument(name), name
                )
                constants[name] = folded[node].resolve_conj().resolve_neg().contiguous()
        order = sorted(specs, key=lambda node: _INPUT_ORDER.index(specs[node].kind))
        for node in order:
            copies[node] = graph.placeholder(specs[node].arg.name)
            copies[node].name = specs[node].arg.name  # FX would rename one called "input".
            if node.op == "placeholder":
                copies[node].meta = dict(node.meta)
            else:
                copies[node].meta["val"] = node.meta["val"].new_empty(node.meta["val"].shape)
        for node in kept:
            if node not in copies:
                copies[node] = graph.node_copy(node, copies.__getitem__)
        _spell_out_remainders(graph)
        outputs = copy.deepcopy(old.graph_signature.output_specs)
        results = pytree.tree_leaves(graph.output_node().args[0])
        for output, result in zip(outputs, results, strict=True):
            if isinstance(result, Node):
                output.arg.name = result.name
        return ExportedProgram(
            root=torch.fx.GraphModule(old.graph_module, graph),
            graph=graph,
            graph_signature=signatures.ExportGraphSignature(
                [specs[node] for node in order], outputs
            ),
            state_dict=state,
            range_constraints=old.range_constraints,
            module_call_graph=[_with_plain_tuples(entry) for entry in old.module_call_graph[:1]],
            example_inputs=old.example_inputs,
            constants=constants,
            verifiers=old.verifiers,
        )


def _spell_out_remainders(graph: Graph) -> None:
    """ExecuTorch's kernel gives an integer remainder the sign of the dividend, as C does."""
    for node in graph.nodes:
        if node.target in (aten.remainder.Scalar, aten.remainder.Tensor):
            if is_integer(node.meta["val"]):
                dividend, divisor = node.args
                with graph.inserting_before(node):
                    whole = graph.call_function(aten.div.Tensor_mode, node.args, _FLOOR)
                    nearest = graph.call_function(aten.mul.Tensor, (whole, divisor))
                whole.meta, nearest.meta = dict(node.meta), dict(node.meta)
                node.target, node.args = aten.sub.Tensor, (dividend, nearest)


def _with_plain_tuples(entry: ModuleCallEntry) -> ModuleCallEntry:
    """ExecuTorch cannot store the named tuples that operators such as `topk` return."""

    def plain(spec: pytree.TreeSpec) -> pytree.TreeSpec:
        if spec.is_leaf():
            return spec
        kind = tuple if spec.type.__module__ == "torch.return_types" else spec.type
        return pytree.TreeSpec(kind, spec.context, list(map(plain, spec.children())))

    old = entry.signature
    signature = old and replace(old, out_spec=plain(old.out_spec))
    return replace(entry, signature=signature)


_FLOOR: dict[str, Any] = {"rounding_mode": "floor"}
# Other operators may print, count or draw numbers without saying so in their schema.
_PURE_NAMESPACES = {"aten", "prims", "dim_order_ops", "quantized_decomposed", "torchao"}
_INPUT_ORDER = (
    InputKind.TOKEN,
    InputKind.PARAMETER,
    InputKind.BUFFER,
    InputKind.CUSTOM_OBJ,
    InputKind.CONSTANT_TENSOR,
    InputKind.USER_INPUT,
)


def _blank(node: Node) -> Any:
    def zeros(fake: torch.Tensor) -> torch.Tensor:
        return torch.zeros(fake.shape, dtype=fake.dtype)

    return pytree.tree_map_only(torch.Tensor, zeros, node.meta["val"])
