"""Walks FX nodes once, calling each one's lowering, to build a graph in the IR."""

import contextlib
import math
import operator
import traceback
import warnings
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.fx import Node
from torch.fx.node import map_arg

from hexport.backend.compat.pytorch import HigherOrderOperator
from hexport.backend.errors import HexportError, Unsupported
from hexport.backend.frontend import lowerings, node_marks  # noqa: F401 - registers the lowerings
from hexport.backend.frontend.builder import Builder
from hexport.backend.frontend.layout import Layout, inverse
from hexport.backend.frontend.lowerings.quantization import DEQUANTIZE, QUANTIZE, encoding_of
from hexport.backend.frontend.lowerings.shape import same_memory
from hexport.backend.frontend.program import Program, is_integer, is_random, is_static, results_of
from hexport.backend.frontend.registry import Role, lowering_of, target_of
from hexport.backend.frontend.value import Value
from hexport.backend.ir import Encoding, Graph, Tensor, ops
from hexport.backend.ir import Node as IrNode
from hexport.backend.ir.conversion import in_reals, kind_of

_COMPUTED = {torch.float32, torch.float16, torch.int32, torch.int64, torch.bool}
_ONLY_CARRIED = {torch.uint8, torch.int8, torch.uint16, torch.int16}


def objection(program: Program, node: Node, edge: bool = True) -> str | None:
    """Why the node cannot be lowered, as far as is plain before trying."""
    target, lowering = target_of(node), lowering_of(node)
    if target is operator.getitem:
        return None
    if isinstance(target, HigherOrderOperator):
        return "control flow runs on the CPU"
    if is_random(node):
        return "it is random, and HTP has no random numbers"
    if not all(map(is_static, [node, *node.all_input_nodes])):
        return "it depends on a size or a number that is only known at run time"
    if lowering is None:
        return "hexport has no lowering for this operator"
    sources = [source for source in node.all_input_nodes if not program.is_constant(source)]
    for tensor in (tensor for item in (node, *sources) for tensor in results_of(item)):
        if lowering.function is same_memory and tensor.dtype == torch.complex64:
            continue
        if (tensor.dtype if edge else crossing_type(tensor)) not in _COMPUTED | _ONLY_CARRIED:
            return f"HTP has no {tensor.dtype}"
    narrow = {tensor.dtype for tensor in results_of(node)} & _ONLY_CARRIED
    read = {tensor.dtype for source in sources for tensor in results_of(source)}
    if narrow and target not in QUANTIZE and (lowering.role != Role.MOVE or read != narrow):
        return f"HTP would not wrap around as {narrow.pop()} does"
    if target not in DEQUANTIZE and any(target_of(source) in QUANTIZE for source in sources):
        return "it works on the integers inside a quantized tensor"
    return None


def crossing_type(tensor: torch.Tensor) -> torch.dtype:
    """The type in which the tensor can enter or leave a delegate."""
    return torch.float32 if tensor.dtype in (torch.float64, torch.bfloat16) else tensor.dtype


def numpy_dtype(dtype: torch.dtype) -> np.dtype[Any]:
    return np.dtype(str(dtype).removeprefix("torch."))


class _Translator:
    def __init__(self, program: Program, edge: bool) -> None:
        self.program, self.edge = program, edge
        self.builder = Builder()
        self.values: dict[Node, Any] = {}

    def _edge_tensor(self, node: Node, name: str) -> tuple[Tensor, list[int]]:
        """The node's tensor as the runtime holds it, and the order of its axes in memory."""
        fake = in_reals(node.meta["val"])
        dtype = torch.is_tensor(fake) and (fake.dtype if self.edge else crossing_type(fake))
        if dtype not in _COMPUTED | _ONLY_CARRIED:
            raise Unsupported(f"a delegate cannot take or give {node.name}, for its type")
        if not fake.numel():
            raise Unsupported(f"a delegate cannot take or give the shape {list(fake.shape)}")
        order = list(range(fake.dim()))
        if self.edge and not fake.is_contiguous():
            order.sort(key=lambda axis: -fake.stride(axis))
        # Many kernels stop at four axes. The stock runtime lets a tensor's rank differ.
        shape = tuple(fake.shape) or (1,)
        # Where the ranks agree it copies the sizes, and a complex tensor's are not its pairs'.
        kept = 2 if node.meta["val"].is_complex() and fake.dim() == 5 else 3
        shape = (math.prod(shape[:-kept]), *shape[-kept:]) if len(shape) > 4 else shape
        return Tensor(shape, numpy_dtype(dtype), name=name), order

    def take(self, node: Node, position: int) -> Tensor:
        tensor, order = self._edge_tensor(node, edge_name("input", position, node.name))
        if not self.program.is_constant(node):
            fake, g = in_reals(node.meta["val"]), self.builder
            g.origin, g.needs_float = "", False
            encoding = encoding_of(node) if target_of(node) in DEQUANTIZE else None
            inner = g.emit(ops.Cast, tensor, dtype=kind_of(fake.dtype), encoding=encoding)
            stored = g.value(inner).reshape(*(fake.shape[axis] for axis in order))
            self.values[node] = stored.permute(*inverse(order))
        return tensor

    def give(self, node: Node, position: int) -> Tensor:
        tensor, order = self._edge_tensor(node, edge_name("output", position, node.name))
        value, g = self.value(node), self.builder
        g.origin, g.needs_float = node.name, False
        if target_of(node) in QUANTIZE:
            stored = value.tensor.encoding
            assert isinstance(stored, Encoding)
            if tensor.dtype.itemsize * 8 != stored.bits:
                raise Unsupported(f"HTP cannot give {stored.bits}-bit values as {tensor.dtype}")
            shift = 2 ** (stored.bits - 1) if tensor.dtype.kind == "i" else 0
            tensor.encoding = replace(
                stored, zero_point=stored.zero_point - shift, signed=shift > 0
            )
        inner = value.permute(*order).reshape(*tensor.shape).stored()
        g.add(IrNode(ops.Cast, [inner], [tensor], origin=node.name))
        return tensor

    def value(self, node: Node) -> Any:
        if node not in self.values:
            if node in self.program.encoded and lowering_of(node):
                self.lower(node)
            else:
                self.values[node] = self.builder.constant(self.program.value(node))
        return self.values[node]

    def lower(self, node: Node) -> None:
        arguments: Any = map_arg(node.args, self.value)
        options = map_arg(node.kwargs, self.value)
        if node.target is operator.getitem:
            self.values[node] = arguments[0][arguments[1]]
            if self.values[node] is None:
                raise Unsupported("HTP cannot give this result of the operator")
            return
        lowering, g = lowering_of(node), self.builder
        assert lowering
        g.origin, g.expected = node.name, node.meta["val"]
        is_exact = all(is_integer(x) for n in (node, *node.all_input_nodes) for x in results_of(n))
        g.needs_float = is_exact or lowering.role == Role.FLOAT or node_marks.needs_float(node)
        g.used = {user.args[1] for user in node.users if user.target is operator.getitem}  # type: ignore[misc]
        result = lowering.function(g, *arguments, **options)
        if isinstance(result, Value):
            quantized = target_of(node) in QUANTIZE
            self.values[node] = result if quantized else _conformed(result, in_reals(g.expected))
        else:
            pairs = zip(result, g.expected, strict=True)
            self.values[node] = [value and _conformed(value, fake) for value, fake in pairs]

    def stand_in(self, node: Node) -> list[Tensor]:
        """Let the walk go on past the node, with tensors of which nothing is known."""
        results = []
        for fake in map(in_reals, results_of(node)):
            shape = fake.shape if is_static(node) else ()
            flat = Tensor((math.prod(shape),), kind_of(fake.dtype))
            results.append(Value(self.builder, flat, Layout.dense(shape)))
        if results:
            is_one = isinstance(node.meta["val"], torch.Tensor)
            self.values[node] = results[0] if is_one else results
        return [value.tensor for value in results]


def edge_name(side: str, position: int, name: str) -> str:
    """The stock runtime sorts inputs by this position, and gives "mutbuf_" a meaning of its own."""
    return f"{side}_{position}_{name.replace('mutbuf_', 'mutbuf')}"


def _conformed(value: Value, expected: torch.Tensor) -> Value:
    if value.shape != tuple(expected.shape):
        raise AssertionError(f"it gave the shape {value.shape}, not {tuple(expected.shape)}")
    return value.to(kind_of(expected.dtype))


def _describe_fault(error: Exception) -> str:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    place = f"{Path(frame.filename).name}:{frame.lineno}"
    return f"its lowering has a bug ({type(error).__name__} at {place}: {error})"


def translate(
    program: Program,
    nodes: Sequence[Node],
    inputs: Sequence[Node],
    outputs: Sequence[Node],
    edge: bool = False,
    finite: Collection[Node] = (),
) -> Graph:
    """With `edge`, inputs and outputs are exactly as ExecuTorch's edge program describes them.

    Without, they are contiguous, and of their `crossing_type`.
    """
    translator, graph, reasons = _Translator(program, edge), Graph(), {}
    members = set(nodes)

    def attempt(step: Any, node: Node, blamed: Sequence[Node], *arguments: Any) -> Any:
        try:
            return step(node, *arguments)
        except Unsupported as refusal:
            reason = str(refusal)
        except HexportError, MemoryError:
            raise
        except Exception as error:  # A fault in one lowering must not stop the whole model.
            reason = _describe_fault(error)
            warnings.warn(f"{node.name} stays on the CPU: {reason}", stacklevel=2)
        reasons.update({culprit.name: reason for culprit in blamed if culprit.name not in reasons})
        translator.stand_in(node)
        return None

    for position, node in enumerate(inputs):
        users = [user for user in node.users if user in members]
        graph.inputs.append(attempt(translator.take, node, users, position))
        if node in finite and node in translator.values:
            translator.builder.finite.add(translator.values[node].tensor)
    for node in nodes:
        if not program.is_constant(node):
            attempt(translator.lower, node, [node])
    for position, node in enumerate(outputs):
        graph.outputs.append(attempt(translator.give, node, [node], position))
    if reasons:
        return Graph(refusals=reasons)
    graph.nodes = translator.builder.nodes
    graph.prune()
    return graph


class _Sketcher(_Translator):
    """Goes on past any node, since only what the values can be is of interest."""

    def tensor_of(self, node: Node) -> Tensor | None:
        value = self.values.get(node)
        return value.tensor if isinstance(value, Value) else None

    def add(self, node: Node) -> None:
        self.builder.forget()  # Each of two equal nodes must answer for itself.
        # Rows that the CPU looks up in a table of integers are a signal, and no count.
        is_signal = node_marks.is_on_cpu_by_design(node) and not is_integer(node.meta.get("val"))
        if not is_signal and not objection(self.program, node, edge=False):
            with contextlib.suppress(Exception):  # `translate` says why.
                self.lower(node)
                return
        sources = list(filter(None, map(self.tensor_of, node.all_input_nodes)))
        pointwise = torch.Tag.pointwise in getattr(target_of(node), "tags", ())
        is_view = (lowering := lowering_of(node)) and lowering.role == Role.MOVE
        if results := self.stand_in(node):
            keeps_counts = pointwise or is_view or target_of(node) in _WHOLE_QUOTIENTS
            params = {"pointwise": bool(keeps_counts) and not is_signal}
            self.builder.add(IrNode(ops.Opaque, sources, results, params, node.name))


_WHOLE_QUOTIENTS = {torch.ops.aten.floor_divide.default, torch.ops.aten.div.Tensor_mode}


def sketch(program: Program) -> tuple[Graph, dict[Node, Value]]:
    """The whole program as one graph, for analysis only, and the value of each node."""
    sketcher, graph = _Sketcher(program, edge=False), Graph()
    for node in program.graph.nodes:
        if node.op in ("placeholder", "get_attr") and not program.is_constant(node):
            graph.inputs += sketcher.stand_in(node)
    for node in program.operators:
        sketcher.add(node)
    for node in program.graph.output_node().all_input_nodes:
        if (tensor := sketcher.tensor_of(node)) and node.op == "call_function":
            graph.outputs.append(Tensor(tensor.shape, tensor.dtype, name=node.name))
            sketcher.builder.add(IrNode(ops.Cast, [tensor], graph.outputs[-1:], origin=node.name))
    graph.nodes = sketcher.builder.nodes
    graph.prune()
    live = set(graph.tensors())
    return graph, {n: x for n, x in sketcher.values.items() if sketcher.tensor_of(n) in live}
