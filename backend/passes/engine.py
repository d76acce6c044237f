"""What a pass is, and how a rewrite's pattern is found and replaced."""

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from hexport.backend.analysis.values import before_layers
from hexport.backend.frontend import Builder, Value
from hexport.backend.ir import Graph, Node, Operator, Tensor, ops


@dataclass(frozen=True)
class Choices:
    """What the passes are told."""

    skipped: frozenset[str] = frozenset()
    printing: bool = False
    in_fp16: bool = True
    """If not, calibration and not the example will say how large the values are."""
    has_fp16: bool = True
    owns_file: bool = False
    """hexport writes the file, and so decides how ExecuTorch keeps its state."""
    tile_height: int | None = None
    """Of the image that tokens are laid out as. None lets the pass choose."""


class Pass(NamedTuple):
    name: str
    run: Callable[[Any, Choices], None]
    optional: bool
    """It is only for speed."""


def whole_pass(optional: bool = False) -> Callable[[Callable[[Any, Choices], None]], Pass]:
    return lambda function: Pass(function.__name__, function, optional)


def _pass_encoding_on(node: Node) -> None:
    """Moved elements keep their encoding. That is written down, for the rewrites to see."""
    if node.op.moves and not node.output.encoding and not node.inputs[0].is_constant:
        node.output.encoding = node.inputs[0].encoding


class Rewriter(Builder):
    """What a rewrite receives: a builder that also knows the graph so far."""

    def __init__(self, graph: Graph, choices: Choices) -> None:
        super().__init__()
        self.graph, self.choices = graph, choices
        self.uses = Counter(tensor for node in graph.nodes for tensor in set(node.inputs))
        self.memory: dict[Tensor, Any] = {}
        """For what a rewrite learns of one tensor and needs for the next."""

    @functools.cached_property
    def readers(self) -> dict[Tensor, list[Node]]:
        """As they were when first asked for."""
        return self.graph.consumers()

    @functools.cached_property
    def before_layers(self) -> set[Tensor]:
        return before_layers(self.graph)

    def add(self, node: Node) -> None:
        _pass_encoding_on(node)
        super().add(node)

    def producer(self, tensor: Tensor, *among: Operator) -> Node | None:
        node = self.producers.get(tensor)
        return node if node and (node.op in among or not among) else None

    def sole_producer(self, tensor: Tensor, *among: Operator) -> Node | None:
        """The producer, if nothing else reads the tensor, so that it may be replaced."""
        return self.producer(tensor, *among) if self.uses[tensor] <= 1 else None

    def view(self, tensor: Tensor, sole: bool = False) -> Value:
        """The tensor as a view of what it was before any reshapes, transposes and repeats."""
        find = self.sole_producer if sole else self.producer
        node = find(tensor, ops.Reshape, ops.Transpose, ops.Tile)
        if node is None or (tensor.encoding and not node.inputs[0].encoding):
            return self.value(tensor)
        source = self.view(node.inputs[0], sole)
        if node.op is ops.Transpose:
            return source.permute(*node.params["perm"])
        if node.op is ops.Tile:
            return source.expand(*tensor.shape)
        if source.layout.reshape(tensor.shape) is None:
            source = self.value(node.inputs[0])
        return source.reshape(*tensor.shape)

    def joined(self, parts: Sequence[Value], axis: int, like: Tensor) -> Value:
        """One part or more along a stored axis, in the encoding of `like`."""
        if len(parts) == 1:
            return parts[0]
        return self.op(ops.Concat, *parts, axis=axis, encoding=like.encoding)

    def again(self, node: Node, *inputs: Tensor, **changes: Any) -> Tensor:
        """The node's operator on other inputs. `encoding` may be among the changes."""
        result, before = node.output, (self.origin, self.needs_float)
        kept: dict[str, Any] = {"encoding": result.encoding}
        kept["shape"] = None if node.op.shape else result.shape
        self.origin, self.needs_float = node.origin, node.needs_float
        result = self.emit(node.op, *inputs, dtype=result.dtype, **node.params | kept | changes)
        self.origin, self.needs_float = before
        return result


def anything(tensor: Tensor) -> bool:
    return True


def constant(tensor: Tensor) -> bool:
    return tensor.is_constant


def scalar(tensor: Tensor) -> bool:
    return tensor.is_constant and tensor.size == 1


class Match:
    """A node, by its operator and by its first operands."""

    def __init__(
        self,
        op: Operator | tuple[Operator, ...] | Callable[[Operator], Any],
        *operands: Match | Callable[[Tensor], bool],
        sole: bool = False,
        past_views: bool = False,
        either_way: bool = False,
    ) -> None:
        """A `sole` one has no other reader. With `past_views`, views may lie on the way to it."""
        self.fits = op if callable(op) else (op if isinstance(op, tuple) else (op,)).__contains__
        self.operands, self.sole, self.past_views = operands, sole, past_views
        self.either_way = either_way

    def at(self, g: Rewriter, node: Node | None) -> list[Node] | None:
        """The nodes that match, in the order in which the pattern names them."""
        if node is None or not self.fits(node.op):
            return None
        found = self._operands(g, node, node.inputs)
        return found or (self._operands(g, node, node.inputs[::-1]) if self.either_way else None)

    def _operands(self, g: Rewriter, node: Node, inputs: list[Tensor]) -> list[Node] | None:
        found = [node]
        for wanted, tensor in zip(self.operands, inputs, strict=False):
            inner = wanted.behind(g, tensor) if isinstance(wanted, Match) else wanted(tensor)
            if not inner:
                return None
            found += inner if isinstance(inner, list) else []
        return found

    def behind(self, g: Rewriter, tensor: Tensor) -> list[Node] | None:
        source = g.view(tensor, self.sole).tensor if self.past_views else tensor
        return self.at(g, g.sole_producer(source) if self.sole else g.producer(source))


Replacement = Callable[..., Tensor | Value | None]


def rewrite(
    pattern: Match, when: Callable[..., Any] = lambda *_: True, optional: bool = False
) -> Callable[[Replacement], Pass]:
    """A pass that replaces the result of each match for which `when` holds.

    The condition and the function both take the rewriter, then the matching nodes. The function
    gives the new result, or None if it finds on the way that it has none.
    """

    def run(replacement: Replacement, graph: Graph, choices: Choices) -> None:
        if not any(map(pattern.fits, {node.op for node in graph.nodes})):
            for node in graph.nodes:
                _pass_encoding_on(node)
            return
        g, replaced, outputs = Rewriter(graph, choices), graph.replacements, set(graph.outputs)
        for node in graph.nodes:
            for each in (node, *node.steps):
                each.inputs = [replaced.get(tensor, tensor) for tensor in each.inputs]
            g.origin, g.needs_float = node.origin, node.needs_float
            found = None if node.output in outputs else pattern.at(g, node)
            result = replacement(g, *found) if found and when(g, *found) else None
            if isinstance(result, Value):
                result = result.reshape(*node.output.shape).stored()
            if result is None:
                g.add(node)
            elif result is not node.output:
                replaced[node.output] = result
                g.uses[result] += g.uses[node.output] - (result in node.inputs)
        graph.nodes = g.nodes
        graph.prune()

    return lambda function: Pass(function.__name__, functools.partial(run, function), optional)
