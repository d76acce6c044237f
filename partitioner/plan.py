"""Decides where each node runs. A node is on the NPU if it lowers, is safe, and compiles."""

import contextlib
import itertools
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.export.graph_signature import OutputKind
from torch.fx import Node

from hexport.backend import precompiled
from hexport.backend.compile import compilation, process
from hexport.backend.errors import LoweringError, RefusedError
from hexport.backend.formats.specs import Options
from hexport.backend.frontend.decompose import is_index_cast
from hexport.backend.frontend.program import Program, call, innermost_module, source_of
from hexport.backend.frontend.registry import target_of
from hexport.backend.frontend.selection import Selector, selects
from hexport.backend.frontend.state import IN_PLACE
from hexport.backend.frontend.translate import objection, translate
from hexport.backend.ir import reference
from hexport.backend.passes import half, simplify
from hexport.partitioner.grouping import Partition, group

INDEX_CAST = "casting the indices here spares the NPU from streaming the whole embedding table"
ROW_WRITE = "writing only the new rows here spares copying the whole buffer back"

State = dict[int, torch.Tensor]
"""Each buffer that has been changed, by the address of the model's own."""
RunPartition = Callable[[Partition, list[torch.Tensor]], Sequence[torch.Tensor]]


@dataclass(frozen=True)
class Fallback:
    """An operator that stays on the CPU."""

    node: str
    operator: str
    module: str
    source: str
    reason: str

    def __str__(self) -> str:
        where = f"({self.source})" if self.source else ""
        return "  ".join(filter(None, ["CPU", self.module, self.operator, where, self.reason]))


def _run_exactly(partition: Partition, inputs: list[torch.Tensor]) -> Sequence[torch.Tensor]:
    return reference.run(partition.graph, inputs)


def _try_out(partition: Partition, inputs: list[torch.Tensor]) -> Sequence[torch.Tensor]:
    partition.examples = inputs
    return half.try_out(partition.graph, inputs)


class Plan:
    def __init__(
        self,
        program: Program,
        options: Options,
        keep_on_cpu: Collection[Selector] = (),
        examples: Sequence[Any] | None = None,
        edge: bool = False,
        strict: bool = False,
        bytes_per_weight: float = 2,
    ) -> None:
        """`edge` is for a program that ExecuTorch itself will cut up."""
        self.program, self.options, self.examples, self.edge = program, options, examples, edge
        self.most_weights = options.max_context_mb * 2**20 / bytes_per_weight
        self.partitions: list[Partition] = []
        self.reasons: dict[Node, str] = {}
        self.taps: set[Node] = set()
        self._drafted = False
        self._for_any_chip: dict[Node, str] | None = None
        for node in program.operators:
            if any(selects(selector, node) for selector in keep_on_cpu):
                self._leave(node, "you asked to keep it on the CPU")
            elif IN_PLACE in node.meta:
                self._leave(node, ROW_WRITE)
            elif reason := objection(program, node, edge):
                self._leave(node, reason)
            elif options.rewrites and not strict and is_index_cast(node):
                self._leave(node, INDEX_CAST)
        self.strict = strict

    def _leave(self, node: Node, reason: str) -> None:
        """An operator and the nodes that pick out its results go together."""
        while node.target is operator.getitem:
            node = node.args[0]  # type: ignore[assignment]
        items = [user for user in node.users if user.target is operator.getitem]
        for member in (node, *items):
            self.reasons.setdefault(member, reason)

    def refuse(self, reasons: Mapping[str, str]) -> None:
        before = len(self.reasons)
        for node in self.program.graph.nodes:
            if node.name in reasons:
                pending = [node]
                for culprit in pending:  # A constant is folded anyway, so its users take the blame.
                    if self.program.is_constant(culprit):
                        pending += culprit.users
                    elif culprit.op == "call_function":
                        self._leave(culprit, reasons[node.name])
        if len(self.reasons) == before:
            raise LoweringError(f"No operator answers for this failure: {dict(reasons)}")
        self.invalidate()

    def retarget(self, options: Options) -> None:
        """Forget what only the last chip's compiler refused."""
        self.options = options
        if self._for_any_chip is not None and self._for_any_chip != self.reasons:
            self.reasons = dict(self._for_any_chip)
            self.invalidate()

    def invalidate(self) -> None:
        self._drafted = False

    def draft(self) -> None:
        """Build every partition's graph, moving nodes to the CPU until all are sound."""
        while not self._drafted:
            accepted = {node for node in self.program.operators if node not in self.reasons}
            self.partitions = group(self.program, accepted, self.most_weights, self.edge)
            for part in self.partitions:
                part.outputs += [n for n in part.nodes if n in self.taps and n not in part.outputs]
            try:
                self._translate()
                self._try_examples()
                self._drafted = True
            except RefusedError as error:
                self.refuse(error.reasons)
        self._enforce_strictness()
        if self._for_any_chip is None:
            self._for_any_chip = dict(self.reasons)

    def _translate(self) -> None:
        reasons: dict[str, str] = {}
        given = zip(self.program.user_inputs, self.examples or (), strict=False)
        finite = {node for node, x in given if isinstance(x, torch.Tensor) and x.isfinite().all()}
        for part in self.partitions:
            try:
                part.graph = translate(
                    self.program, part.nodes, part.inputs, part.outputs, self.edge, finite
                )
                simplify(part.graph)
                half.check(part.graph)
            except RefusedError as error:
                reasons |= error.reasons
                continue
            idle = all(
                n.op in ("Cast", "Reshape") and not n.output.encoding for n in part.graph.nodes
            )
            reads_input = any(t in part.graph.inputs for n in part.graph.nodes for t in n.inputs)
            if not reads_input or (idle and self.fallbacks):
                reason = (
                    "it only passes data between CPU operators, so the NPU would add a round trip"
                )
                reasons |= {n.name: reason for n in part.nodes if not self.program.is_constant(n)}
        if reasons:
            raise RefusedError(reasons)

    def _try_examples(self) -> None:
        if self.examples is not None and self.partitions:
            # A custom operator may have no kernel in this process. The checks then end at it.
            with contextlib.suppress(NotImplementedError):
                self.run(self.examples, _try_out)

    @classmethod
    def on_cpu(cls, program: Program, options: Options) -> "Plan":
        """A plan that leaves everything to PyTorch."""
        plan = cls(program, options)
        plan.reasons = dict.fromkeys(program.operators, "")
        return plan

    @torch.no_grad()
    def evaluate(
        self,
        inputs: Sequence[Any],
        run_partition: RunPartition = _run_exactly,
        state: State | None = None,
    ) -> dict[Node, Any]:
        """What each CPU node and each partition gives. PyTorch runs the CPU nodes."""
        program = self.program
        values: dict[Node, Any] = dict(zip(program.user_inputs, inputs, strict=True))
        values |= {
            n: (state or {}).get(x.data_ptr(), x) for n, (_, x) in program.initial_state().items()
        }

        def value_of(node: Node) -> Any:
            if node.op == "get_attr":
                return operator.attrgetter(str(node.target))(program.exported.graph_module)
            return values[node] if node in values else program.value(node)

        for step in self.schedule():
            if isinstance(step, Partition):
                results = run_partition(step, [value_of(node) for node in step.inputs])
                for node, result in zip(step.outputs, results, strict=True):
                    fake = node.meta["val"]
                    values[node] = result.reshape(fake.shape).to(fake.dtype).contiguous()
            else:
                with torch.random.fork_rng(devices=[]):  # Every run draws the same numbers.
                    values[step] = call(step, value_of)
        return values | {
            node: value_of(node) for node in program.graph.output_node().all_input_nodes
        }

    def run(
        self,
        inputs: Sequence[Any],
        run_partition: RunPartition = _run_exactly,
        state: State | None = None,
    ) -> list[Any]:
        """The program's outputs. `state` is read and updated."""
        values, results = self.evaluate(inputs, run_partition, state), []
        addresses = {name: x.data_ptr() for name, x in self.program.initial_state().values()}
        for spec, output in self.program.outputs:
            value = values[output] if isinstance(output, Node) else output
            if spec.kind == OutputKind.USER_OUTPUT:
                results.append(value)
            elif state is not None and spec.target in addresses:
                state[addresses[spec.target]] = value
        return results

    def schedule(self) -> list[Node | Partition]:
        """The CPU nodes and the partitions, in an order in which they can run."""
        steps: list[Node | Partition] = []
        waiting = [node for node in self.program.operators if node in self.reasons]
        unknown = set(self.program.operators)
        for partition in (*self.partitions, None):
            for node in waiting:
                if unknown.isdisjoint(node.all_input_nodes):
                    steps.append(node)
                    unknown.discard(node)
            waiting = [node for node in waiting if node in unknown]
            if partition:
                steps.append(partition)
                unknown.difference_update(partition.nodes)
        return steps

    @property
    def fallbacks(self) -> list[Fallback]:
        return [
            Fallback(
                node.name,
                operator_name(node),
                innermost_module(node),
                source_of(node),
                self.reasons[node],
            )
            for node in self.program.graph.nodes
            if node in self.reasons
            and node.target is not operator.getitem
            and not is_delegate(node)
        ]

    def _enforce_strictness(self) -> None:
        if self.strict and (fallbacks := self.fallbacks):
            listed = "\n".join(map(str, fallbacks))
            raise LoweringError(f"With strict=True, nothing may run on the CPU:\n{listed}")


def is_delegate(node: Node) -> bool:
    return (
        precompiled.is_call(node) or node.target is torch.ops.higher_order.executorch_call_delegate
    )


def operator_name(node: Node) -> str:
    target = target_of(node)
    return str(target) if isinstance(target, torch._ops.OpOverload) else target.__name__


def settle(
    plans: Mapping[str, Plan],
    quantize: Callable[[], None] = lambda: None,
    cache: process.Cache | None = None,
) -> None:
    """Draft, quantize and compile the plans of a file's methods, until nothing is refused."""
    while True:
        for plan in plans.values():
            plan.draft()
        quantize()
        try:
            for row in itertools.zip_longest(*(plan.partitions for plan in plans.values())):
                parts = {method: part for method, part in zip(plans, row, strict=True) if part}
                options = plans[next(iter(parts))].options
                graphs = {method: part.graph for method, part in parts.items()}
                built = compilation.build(
                    graphs, options, {m: part.examples for m, part in parts.items()}, cache
                )
                for method, part in parts.items():
                    part.finished, part.compiled = built.finished[method], built.compiled
                    part.setbacks = built.setbacks
            return
        except RefusedError as error:
            plans[error.graph].refuse(error.reasons)
            for plan in plans.values():
                plan.invalidate()
