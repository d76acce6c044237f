"""Applies the policy to a module for PT2E, and finds the FX node behind each tensor of the IR."""

import torch
from torch.fx import GraphModule, Node

from hexport.backend import passes
from hexport.backend.frontend.program import results_of
from hexport.backend.frontend.value_survey import Survey
from hexport.backend.ir import graph as ir
from hexport.backend.ir import ops
from hexport.backend.passes.engine import Choices
from hexport.quantizer import policy
from hexport.quantizer.module_program import ModuleProgram
from hexport.quantizer.recipe import Recipe
from hexport.quantizer.statistics import Statistics


class ModuleRanges:
    """All of a model's observers share one. It holds nothing of the module, which may be copied."""

    def __init__(self, statistics: Statistics, scheme_of: policy.SchemeOf, has_fp16: bool) -> None:
        self.statistics, self.scheme_of, self.has_fp16 = statistics, scheme_of, has_fp16
        self.in_float, self.widths = policy.widths(statistics, scheme_of)
        self._decision: policy.Decision | None = None

    def observe(self, tensor: ir.Tensor, x: torch.Tensor) -> None:
        self.statistics.ranges[tensor].observe(x)
        self._decision = None

    @property
    def decision(self) -> policy.Decision:
        if self._decision is None:
            self._decision = policy.decide(self.statistics, self.scheme_of, self.has_fp16)
        return self._decision


class ModuleGraph:
    """The module in the IR, simplified as `lower` would have it."""

    def __init__(self, module: GraphModule, recipe: Recipe) -> None:
        self.program = program = ModuleProgram(module)
        survey = Survey(program)
        given, on_cpu = dict(survey.values), {node.name for node in survey.reasons}
        graph, self._values = survey.graph, survey.sketched
        self.nodes = {node.name: node for node in program.graph.nodes}
        self.scheme_of = recipe.by_name(self.nodes.values())
        is_in_fp16 = not any(scheme.activation_bits for scheme in recipe.schemes)
        passes.run(passes.Stage.SIMPLIFY, graph, Choices(in_fp16=is_in_fp16))
        graph.nodes[:0] = [ir.Node(ops.Opaque, [], [x], {"pointwise": False}) for x in graph.inputs]
        for step in graph.steps:
            step.needs_float |= step.op is ops.Opaque or step.origin in on_cpu
        self.statistics = Statistics(graph, {tensor: given[tensor] for tensor in graph.inputs})
        self.holders = self._holders(graph.replacements)
        """For each tensor with a range: the node that holds its values, and their stored order."""

    def _holders(
        self, later: dict[ir.Tensor, ir.Tensor]
    ) -> dict[ir.Tensor, tuple[Node, list[int]]]:
        producers, found = self.statistics.producers, dict[ir.Tensor, Node]()
        for node, value in self._values.items():
            tensor = value.tensor
            while tensor in later or (tensor in producers and producers[tensor].op.views):
                tensor = later.get(tensor) or producers[tensor].inputs[0]
            found.setdefault(tensor, node)
        taken = {node for tensor, node in found.items() if tensor in producers}
        for tensor, step in reversed(producers.items()):  # A fold has scaled what its node holds.
            maker = self.nodes.get(step.origin)
            if tensor not in found and maker in self._values and maker not in taken:
                taken.add(found.setdefault(tensor, maker))
        return {
            tensor: (self.program.originals[node], self._values[node].layout.storage_order())
            for tensor, node in found.items()
            if tensor in self.statistics.ranges and results_of(node)[0].dtype == torch.float32
        }
