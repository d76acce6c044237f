"""Applies one rule to every node of a graph."""

import functools
from collections import Counter
from collections.abc import Callable
from typing import Any

from hexport.backend.frontend.builder import Builder
from hexport.backend.frontend.value import Value
from hexport.backend.ir.graph import Graph, Node, Tensor
from hexport.backend.ir.kinds import MOVES


class Rewriter(Builder):
    """What a rule receives: a builder that also knows the graph so far."""

    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self.graph = graph
        self.uses = Counter(tensor for node in graph.nodes for tensor in set(node.inputs))

    @functools.cached_property
    def readers(self) -> dict[Tensor, list[Node]]:
        """As they were when first asked for."""
        return self.graph.consumers()

    def add(self, node: Node) -> None:
        """Moved elements keep their encoding. That is written down, for the rules to see."""
        if node.op in MOVES and node.inputs[0].data is None and not node.output.encoding:
            node.output.encoding = node.inputs[0].encoding
        super().add(node)

    def producer(self, tensor: Tensor, *ops: str) -> Node | None:
        node = self.producers.get(tensor)
        return node if node and node.op in ops else None

    def sole_producer(self, tensor: Tensor, *ops: str) -> Node | None:
        """The producer, if nothing else reads the tensor, so that it may be replaced."""
        return self.producer(tensor, *ops) if self.uses[tensor] <= 1 else None

    def view(self, tensor: Tensor, sole: bool = False) -> Value:
        """The tensor as a view of what it was before any reshapes, transposes and repeats."""
        find = self.sole_producer if sole else self.producer
        node = find(tensor, "Reshape", "Transpose", "Tile")
        if node is None or (tensor.encoding and not node.inputs[0].encoding):
            return self.value(tensor)
        source = self.view(node.inputs[0], sole)
        if node.op == "Transpose":
            return source.permute(*node.params["perm"])
        if node.op == "Tile":
            return source.expand(*tensor.shape)
        if source.layout.reshape(tensor.shape) is None:
            source = self.value(node.inputs[0])
        return source.reshape(*tensor.shape)

    def again(self, node: Node, *inputs: Tensor, **changes: object) -> Tensor:
        """The node's operator on other inputs. `shape` and `encoding` may be among the changes."""
        settings: dict[str, Any] = {
            "shape": node.output.shape,
            "encoding": node.output.encoding,
        } | changes
        origin, needs_float = self.origin, self.needs_float
        self.origin, self.needs_float = node.origin, node.needs_float
        result = self.emit(node.op, inputs, dtype=node.output.dtype, **node.params | settings)
        self.origin, self.needs_float = origin, needs_float
        return result


Rule = Callable[[Rewriter, Node], Tensor | Value | None]
"""Returns what is to replace the node's result, or None to keep the node."""


def apply(graph: Graph, rule: Rule) -> None:
    g, replaced, outputs = Rewriter(graph), dict[Tensor, Tensor](), set(graph.outputs)
    for node in graph.nodes:
        node.inputs = [replaced.get(tensor, tensor) for tensor in node.inputs]
        g.origin, g.needs_float = node.origin, node.needs_float
        result = None if node.output in outputs else rule(g, node)
        if isinstance(result, Value):
            result = result.reshape(*node.output.shape).stored()
        if result is None:
            g.add(node)
        else:
            replaced[node.output] = result
            g.uses[result] += g.uses[node.output] - (result in node.inputs)
    graph.nodes = g.nodes
    graph.prune()
