"""Runs a program here: its CPU nodes in PyTorch, and its partitions as the caller likes."""

import operator
import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Node

from hexport.backend.frontend.program import Program, call, is_integer, is_random
from hexport.backend.frontend.value_survey import made_up
from hexport.backend.ir import Graph, Tensor, interpreter
from hexport.backend.ir.conversion import as_real, as_stored, in_reals
from hexport.backend.qnn.compiler import Compiled


@dataclass(eq=False)
class Partition:
    """FX nodes that become one delegate, and each form that they take on the way."""

    nodes: list[Node]
    inputs: list[Node]
    outputs: list[Node]
    graph: Graph = field(default_factory=Graph)
    """Simplified, and exact."""
    examples: list[torch.Tensor] | None = None
    """What it is given when the program runs on its example inputs."""
    encoded: Graph = field(default_factory=Graph)
    """A copy with the encodings that the quantizer chose."""
    finished: Graph = field(default_factory=Graph)
    """As QNN receives it."""
    compiled: Compiled | None = None
    is_tuned: bool = True
    setbacks: list[str] = field(default_factory=list)
    """What had to be given up to compile it, and why."""

    def restart(self, encoded: Graph) -> None:
        self.encoded, self.compiled, self.is_tuned, self.setbacks = encoded, None, True, []


State = dict[int, torch.Tensor]
"""Each buffer that has been changed, by the address of the model's own."""
RunPart = Callable[[Partition, list[torch.Tensor]], Sequence[torch.Tensor]]


def run_exactly(partition: Partition, inputs: list[torch.Tensor]) -> Sequence[torch.Tensor]:
    return interpreter.run(partition.graph, inputs)


def _schedule(program: Program, partitions: Sequence[Partition]) -> list[Node | Partition]:
    """Each CPU node comes straight after the last partition that it waits for."""
    after = {node: index for index, part in enumerate(partitions, 1) for node in part.nodes}
    on_cpu = defaultdict[int, list[Node]](list)
    for node in program.operators:
        if node not in after:
            sources = (s for s in node.all_input_nodes if not program.is_constant(s))
            after[node] = max((after.get(source, 0) for source in sources), default=0)
            on_cpu[after[node]].append(node)
    steps: list[Node | Partition] = [*on_cpu[0]]
    for index, part in enumerate(partitions, 1):
        steps += [part, *on_cpu[index]]
    return steps


def _as_given(node: Node, end: Tensor, result: torch.Tensor) -> torch.Tensor:
    """A partition's result in the node's own type. Whatever runs a graph works in real numbers."""
    fake, like = node.meta["val"], in_reals(node.meta["val"])
    (stored,) = as_stored([result], [end.encoding if is_integer(fake) else None])
    value = stored.reshape(like.shape).to(like.dtype).contiguous()
    return torch.view_as_complex(value) if fake.is_complex() else value


class Execution:
    def __init__(self, program: Program, partitions: Sequence[Partition] = ()) -> None:
        self.program, self.steps = program, _schedule(program, partitions)
        self.partitions = partitions
        self.stored_state: dict[Node, Tensor] = {}
        """For each buffer that is not kept in its own type, a tensor of the type that it has."""
        self.unrunnable: set[Node] = set()
        """Custom operators with no kernel in this process. Noise stands in for their results."""

    def _call(self, node: Node, value_of: Callable[[Node], Any]) -> Any:
        try:
            with torch.random.fork_rng([], is_random(node)):  # Every run draws the same numbers.
                return call(node, value_of)
        except NotImplementedError:
            if node not in self.unrunnable:
                warnings.warn(f"{node.target} cannot run here, so noise stands in.", stacklevel=2)
            self.unrunnable.add(node)
            return made_up(node)

    @torch.no_grad()
    def evaluate(
        self, inputs: Sequence[Any], run_part: RunPart = run_exactly, state: State | None = None
    ) -> dict[Node, Any]:
        """What each CPU node and each partition gives."""
        program = self.program
        values: dict[Node, Any] = dict(zip(program.user_inputs, inputs, strict=True))
        for node, (_, first) in program.initial_state().items():
            values[node] = (state or {}).get(first.data_ptr(), first)

        def value_of(node: Node) -> Any:
            if node.op == "get_attr":
                return operator.attrgetter(str(node.target))(program.exported.graph_module)
            return values[node] if node in values else program.value(node)

        for step in self.steps:
            if isinstance(step, Partition):
                given = [in_reals(value_of(node)) for node in step.inputs]
                reals = as_real(given, [end.encoding for end in step.graph.inputs])
                ends = zip(step.outputs, step.graph.outputs, run_part(step, reals), strict=True)
                values |= {node: _as_given(node, end, result) for node, end, result in ends}
            else:
                values[step] = self._call(step, value_of)
        return values | {n: value_of(n) for n in program.graph.output_node().all_input_nodes}

    def outputs_in(self, values: dict[Node, Any], state: State | None = None) -> list[Any]:
        """The user's outputs among the values of a run. `state` is updated."""
        if state is not None:
            buffers = self.program.initial_state()
            for node, result in self.program.updates().items():
                state[buffers[node][1].data_ptr()] = values[result]
        return [values[x] if isinstance(x, Node) else x for x in self.program.user_outputs]

    def run(
        self, inputs: Sequence[Any], run_part: RunPart = run_exactly, state: State | None = None
    ) -> list[Any]:
        """The program's outputs. `state` is read and updated."""
        return self.outputs_in(self.evaluate(inputs, run_part, state), state)


class Executions(list[Execution]):
    """Those of a file's methods."""

    def __str__(self) -> str:
        return "\n\n".join(str(part.encoded) for each in self for part in each.partitions)
