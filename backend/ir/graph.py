"""The graph IR: operators on tensors of static shape.

A graph is first built in real numbers. Its float tensors are float32, and may carry the encoding
that they are to be stored in. `stored_types.assign` then gives every tensor its stored type.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from hexport.backend.ir.definition import DATA, INDEX, Operator
from hexport.backend.ir.encoding import AnyEncoding, Array

Shape = tuple[int, ...]
Refusals = dict[str, str]
"""Why some FX nodes, by name, cannot run on the NPU."""
MAX_RANK = 5

FLOAT = np.dtype("float32")
HALF = np.dtype("float16")
INT = np.dtype("int32")
BOOL = np.dtype("bool")
HALF_MAX = 65504.0
HALF_TINY = 2.0**-24


def resized(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


class Constant(NamedTuple):
    """The model owns its weights. This is only how to derive one, in the type that it has there."""

    held: Callable[[], Any]
    """Gives a PyTorch tensor, which must not be written to."""
    encoding: AnyEncoding | None = None
    """Set if it holds integers that stand for real numbers."""
    real: Callable[[], Any] | None = None
    """Gives those numbers, if it can do without the integers."""


@dataclass(eq=False)
class Tensor:
    shape: Shape
    dtype: np.dtype[Any] = FLOAT
    encoding: AnyEncoding | None = None
    constant: Constant | None = field(default=None, repr=False)
    name: str = ""
    """Set on a graph's inputs and outputs only."""
    limits: tuple[float, float] | None = None
    """Bounds that the lowering knows, and that its steps would not prove."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def kind(self) -> np.dtype[Any]:
        """FLOAT, INT or BOOL, however it is stored."""
        is_real = self.encoding or self.dtype.kind == "f"
        return FLOAT if is_real else BOOL if self.dtype == BOOL else INT

    @property
    def is_constant(self) -> bool:
        return self.constant is not None

    @property
    def data(self) -> Array:
        """A constant's values, of its `kind`. A large one's are worked out anew each time."""
        assert self.constant
        make, encoding, real = self.constant
        held, encoding = (real(), None) if real else (make(), encoding)
        array = (held.float() if held.is_floating_point() else held).numpy()
        return encoding.dequantize(array) if encoding else array.astype(self.kind, copy=False)


@dataclass(eq=False)
class Node:
    op: Operator
    inputs: list[Tensor]
    outputs: list[Tensor]
    params: dict[str, Any] = field(default_factory=dict)
    origin: str = ""
    """The name of the FX node that this one computes."""
    needs_float: bool = False
    """It is never quantized."""
    steps: list[Node] = field(default_factory=list)
    """What an operator that QNN lacks consists of. The last gives the node's own result."""

    @property
    def output(self) -> Tensor:
        return self.outputs[0]

    @property
    def computed(self) -> list[Tensor]:
        return [tensor for tensor in self.inputs if not tensor.is_constant]

    @property
    def data_operands(self) -> list[Tensor]:
        """The inputs that the result is made of, without indices and conditions."""
        roles = self.op.operands or [DATA] * len(self.inputs)
        return [tensor for tensor, role in zip(self.inputs, roles, strict=False) if role == DATA]

    @property
    def index(self) -> Tensor | None:
        return self.inputs[1] if INDEX in (self.op.operands or ()) else None

    @property
    def weight_axes(self) -> tuple[int, int]:
        """The weights' input and output channels. A norm has only the one."""
        return self.op.weight_axes or (0, 0)

    @property
    def multiplications(self) -> int:
        return self.op.multiplications(self)


@dataclass(eq=False)
class Graph:
    inputs: list[Tensor] = field(default_factory=list)
    outputs: list[Tensor] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    refusals: Refusals = field(default_factory=dict)
    """If there are any, the graph is incomplete."""
    replacements: dict[Tensor, Tensor] = field(default_factory=dict)
    """What rewrites have put in the place of earlier results."""
    on_trial: dict[str, set[str]] = field(default_factory=dict)
    """The passes that changed it and may not pay, with the origins of the nodes that they made."""

    @property
    def weight_bytes(self) -> int:
        return sum(t.size * t.dtype.itemsize for t in self.tensors() if t.is_constant)

    @property
    def steps(self) -> list[Node]:
        return [step for node in self.nodes for step in node.steps or [node]]

    def spelled_out(self) -> Graph:
        """For analysis: the very same nodes and tensors, with attention as its steps."""
        return Graph(self.inputs, self.outputs, self.steps, self.refusals)

    def producers(self) -> dict[Tensor, Node]:
        return {tensor: node for node in self.nodes for tensor in node.outputs}

    def consumers(self) -> defaultdict[Tensor, list[Node]]:
        consumers = defaultdict(list)
        for node in self.nodes:
            for tensor in dict.fromkeys(node.inputs):
                consumers[tensor].append(node)
        return consumers

    def tensors(self) -> list[Tensor]:
        used = (tensor for node in self.steps for tensor in (*node.inputs, *node.outputs))
        return list(dict.fromkeys([*self.inputs, *used]))

    def blame(self, nodes: Iterable[Node], reason: str) -> Refusals:
        """By the FX nodes that answer for these. For an input's conversion, those that read it."""
        pending = list(nodes)
        consumers = {} if all(node.origin for node in pending) else self.consumers()
        for node in pending:
            pending += [] if node.origin else consumers[node.output]
        return {node.origin: reason for node in pending if node.origin}

    def needed_for(self, tensors: Iterable[Tensor]) -> list[Node]:
        """The nodes that these depend on, in order."""
        needed, kept = set(tensors), []
        for node in reversed(self.nodes):
            if not needed.isdisjoint(node.outputs):
                needed.update(node.inputs)
                kept.append(node)
        return kept[::-1]

    def prune(self) -> None:
        self.nodes = self.needed_for(self.outputs)

    def copy(self) -> Graph:
        """A graph that can be rewritten without touching this one. Constants are shared."""
        twins = {tensor: Tensor(**vars(tensor)) for tensor in self.tensors()}

        def mapped(tensors: list[Tensor]) -> list[Tensor]:
            return [twins[tensor] for tensor in tensors]

        def twin(node: Node) -> Node:
            ends, steps = (mapped(node.inputs), mapped(node.outputs)), list(map(twin, node.steps))
            return Node(node.op, *ends, dict(node.params), node.origin, node.needs_float, steps)

        return Graph(mapped(self.inputs), mapped(self.outputs), list(map(twin, self.nodes)))

    def excerpt(self, nodes: list[Node], consumers: Mapping[Tensor, list[Node]]) -> Graph:
        """A copy of some of its nodes, as a graph of their own."""
        inside, made = set(nodes), dict.fromkeys(t for node in nodes for t in node.outputs)
        inputs = dict.fromkeys(t for node in nodes for t in node.computed if t not in made)
        outputs = [t for t in made if t.name or not inside.issuperset(consumers.get(t, ()))]
        part = Graph([*inputs], outputs, nodes).copy()
        for kind, ends in ("input", part.inputs), ("output", part.outputs):
            for index, tensor in enumerate(ends):
                tensor.name = f"{kind}_{index}"
        return part

    def __str__(self) -> str:
        numbers = {tensor: number for number, tensor in enumerate(self.tensors())}

        def show(tensors: list[Tensor]) -> str:
            return ", ".join(
                f"{'const' if t.is_constant else '%'}{numbers[t]}:{t.dtype}"
                f"{f'/q{t.encoding.bits}' if t.encoding else ''}{list(t.shape)}"
                for t in tensors
            )

        def line(node: Node) -> str:
            params = "".join(f", {k}={np.asarray(v).tolist()}" for k, v in node.params.items())
            call = f"{show(node.outputs)} = {node.op}({show(node.inputs)}{params})  # {node.origin}"
            return "\n    ".join([call, *map(line, node.steps)])

        lines = [f"inputs {show(self.inputs)}", *map(line, self.nodes)]
        lines.append(f"outputs {show(self.outputs)}")
        return "\n".join(lines)
