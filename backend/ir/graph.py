"""The graph IR: QNN operators on tensors of static shape.

A graph is first built in real numbers. Its float tensors are float32, and may carry the encoding
that they are to be stored in. `precision.assign` then gives every tensor its stored type.
"""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from hexport.backend.ir.encoding import AnyEncoding, Array

Shape = tuple[int, ...]
MAX_RANK = 5

FLOAT = np.dtype("float32")
HALF = np.dtype("float16")
INT = np.dtype("int32")
BOOL = np.dtype("bool")
HALF_MAX = 65504.0
HALF_TINY = 2.0**-24


@dataclass(eq=False)
class Tensor:
    shape: Shape
    dtype: np.dtype[Any] = FLOAT
    encoding: AnyEncoding | None = None
    data: Array | None = field(default=None, repr=False)
    name: str = ""
    """Set on a graph's inputs and outputs only."""
    limits: tuple[float, float] | None = None
    """Bounds that the lowering knows, and that its steps would not prove."""

    @classmethod
    def of(cls, data: Array, encoding: AnyEncoding | None = None) -> "Tensor":
        data = np.atleast_1d(data)
        return cls(data.shape, data.dtype, encoding, data)

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(eq=False)
class Node:
    op: str
    inputs: list[Tensor]
    outputs: list[Tensor]
    params: dict[str, Any] = field(default_factory=dict)
    origin: str = ""
    """The name of the FX node that this one computes."""
    needs_float: bool = False
    """A step of a formula that needs floating point, so is never quantized."""

    @property
    def output(self) -> Tensor:
        return self.outputs[0]


@dataclass(eq=False)
class Graph:
    inputs: list[Tensor] = field(default_factory=list)
    outputs: list[Tensor] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)

    @property
    def weight_bytes(self) -> int:
        return sum(tensor.data.nbytes for tensor in self.tensors() if tensor.data is not None)

    def producers(self) -> dict[Tensor, Node]:
        return {tensor: node for node in self.nodes for tensor in node.outputs}

    def consumers(self) -> defaultdict[Tensor, list[Node]]:
        consumers = defaultdict(list)
        for node in self.nodes:
            for tensor in dict.fromkeys(node.inputs):
                consumers[tensor].append(node)
        return consumers

    def tensors(self) -> list[Tensor]:
        used = (tensor for node in self.nodes for tensor in (*node.inputs, *node.outputs))
        return list(dict.fromkeys([*self.inputs, *used]))

    def blame(self, nodes: Iterable[Node], reason: str) -> dict[str, str]:
        """By the FX nodes that answer for these. For an input's conversion, those that read it."""
        pending = list(nodes)
        consumers = {} if all(node.origin for node in pending) else self.consumers()
        for node in pending:
            pending += [] if node.origin else consumers[node.output]
        return {node.origin: reason for node in pending if node.origin}

    def prune(self) -> None:
        """Drop the nodes that no output depends on."""
        needed, kept = set(self.outputs), []
        for node in reversed(self.nodes):
            if not needed.isdisjoint(node.outputs):
                needed.update(node.inputs)
                kept.append(node)
        self.nodes = kept[::-1]

    def copy(self) -> "Graph":
        """A graph that can be rewritten without touching this one. Constant data is shared."""
        twins = {tensor: Tensor(**vars(tensor)) for tensor in self.tensors()}

        def mapped(tensors: list[Tensor]) -> list[Tensor]:
            return [twins[tensor] for tensor in tensors]

        nodes = [
            Node(n.op, mapped(n.inputs), mapped(n.outputs), dict(n.params), n.origin, n.needs_float)
            for n in self.nodes
        ]
        return Graph(mapped(self.inputs), mapped(self.outputs), nodes)

    def verify(self) -> None:
        """Raise AssertionError unless the graph is legal. A failure is a bug in hexport."""

        def check(holds: bool, rule: str, node: Node | None = None) -> None:
            if not holds:
                where = f" at {node.op} from {node.origin}" if node else ""
                raise AssertionError(f"Illegal graph{where}: {rule}")

        defined = set(self.inputs)
        for node in self.nodes:
            for tensor in node.inputs:
                check(tensor in defined or tensor.data is not None, "use before definition", node)
                check(tensor.data is None or tensor.data.shape == tensor.shape, "bad data", node)
            for tensor in node.outputs:
                check(tensor not in defined and tensor.data is None, "second definition", node)
                defined.add(tensor)
            for tensor in (*node.inputs, *node.outputs):
                check(1 <= len(tensor.shape) <= MAX_RANK, f"rank of {tensor.shape}", node)
                check(tensor.size > 0, "empty tensor", node)
            if node.op in ("Reshape", "Transpose"):
                check(node.inputs[0].size == node.output.size, "size changes", node)
        check(defined.difference(self.inputs).issuperset(self.outputs), "an output is not computed")
        check(len(set(self.outputs)) == len(self.outputs), "an output is listed twice")

    def __str__(self) -> str:
        numbers = {tensor: number for number, tensor in enumerate(self.tensors())}

        def show(tensors: list[Tensor]) -> str:
            return ", ".join(
                f"{'%' if t.data is None else 'const'}{numbers[t]}:{t.dtype}"
                f"{f'/q{t.encoding.bits}' if t.encoding else ''}{list(t.shape)}"
                for t in tensors
            )

        lines = [f"{show(n.outputs)} = {n.op}({show(n.inputs)})  # {n.origin}" for n in self.nodes]
        return "\n".join([f"inputs {show(self.inputs)}", *lines, f"outputs {show(self.outputs)}"])
