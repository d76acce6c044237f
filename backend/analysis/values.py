"""What is known of each tensor's values. fp16 safety, masks and the ranges of outputs read it.

Bounds are proved, from types, constants, operators and what the user declares. A tensor without
them has only been seen, on the example or in calibration.
"""

import enum
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from hexport.backend.analysis import bounds
from hexport.backend.analysis.bounds import ANY, Bounds
from hexport.backend.analysis.cost import multiplications
from hexport.backend.ir import kinds
from hexport.backend.ir.graph import BOOL, FLOAT, HALF_MAX, INT, Graph, Node, Tensor

EXACT_INTEGERS = 2048
"""fp16 holds every whole number up to this."""
MASKED = -9e3
"""A score at or below this is masked, where a softmax follows."""
OPAQUE = "Opaque"
"""The operator of a node that has no lowering. `pointwise` is its parameter."""

_LARGEST_SCANNED = 2**22
_NARROWEST_LAYER = 8


class Trait(enum.Flag):
    NONE = 0
    COUNTED = enum.auto()
    """It comes from integers, so an example says nothing of its size: only its bounds do."""
    POSITION = enum.auto()
    """It depends on a position, an index or a time."""
    TOTAL = enum.auto()
    """It depends on state that accumulates from call to call."""
    ROUNDED = enum.auto()
    """In fp16 it would not be exact."""
    GIVEN = enum.auto()
    """No layer lies between it and the inputs."""
    WIDE = enum.auto()
    """It is an integer that may need more than 32 bits."""
    SPECTRUM = enum.auto()
    """It holds the bins of a Fourier transform."""
    HUGE = enum.auto()
    """It may hold a constant past fp16, such as -inf."""
    MASK = enum.auto()
    """It masks the scores of a softmax, or holds scores that are already masked."""


@dataclass(frozen=True)
class Facts:
    bounds: Bounds = ANY
    traits: Trait = Trait.NONE

    def has(self, traits: Trait) -> bool:
        """Any of them."""
        return bool(self.traits & traits)

    @property
    def is_exact(self) -> bool:
        return not self.has(Trait.ROUNDED)


def _fits_exactly(known: Bounds) -> bool:
    return known.size <= EXACT_INTEGERS * known.grain


def is_narrow_layer(node: Node) -> bool:
    """A layer of so few inputs that it is only arithmetic, such as positions times frequencies."""
    return 0 < multiplications(node) <= _NARROWEST_LAYER * node.output.size


def before_layers(graph: Graph, later: Iterable[Tensor] = ()) -> set[Tensor]:
    """The tensors that a layer depends on. `later` are outputs that another graph's layer reads."""
    feeding = set(later)
    for node in reversed(graph.nodes):
        if node.op in kinds.LAYERS or not feeding.isdisjoint(node.outputs):
            feeding.update(node.inputs)
    return feeding


def _mask_builders(graph: Graph) -> tuple[set[Tensor], set[Tensor]]:
    """What leads to a softmax, and of that what is added to the scores of attention."""
    scores: set[Tensor] = set()
    for node in graph.nodes:
        carries = node.op in kinds.MASK_CARRIERS or node.op in ("Tanh", kinds.DIVIDE)
        if node.op == "MatMul" or (carries and not scores.isdisjoint(node.inputs)):
            scores.add(node.output)
    to_softmax, added = set[Tensor](), set[Tensor]()
    for node in reversed(graph.nodes):
        if node.op == "Softmax" or (node.op in kinds.MASK_CARRIERS and node.output in to_softmax):
            to_softmax.update(node.inputs)
            if node.output in added or (node.op == kinds.ADD and node.output in scores):
                added.update(set(node.inputs) - scores)
    return to_softmax, added


class Values(dict[Tensor, Facts]):
    """The facts of a graph's tensors, from those that are `given`."""

    def __init__(self, graph: Graph, given: Mapping[Tensor, Facts]) -> None:
        super().__init__()
        self.graph = graph
        self.to_softmax, self._added_to_scores = _mask_builders(graph)
        self.before_layers = before_layers(graph)
        for tensor in graph.inputs:
            self[tensor] = self._marked(tensor, given.get(tensor, Facts()))
        for node in graph.nodes:
            found = bounds.of_results(node, self._operands(node))
            for tensor, known in zip(node.outputs, found, strict=True):
                facts = Facts(known, self._traits(node, tensor, known))
                if extra := given.get(tensor):
                    facts = Facts(
                        extra.bounds if extra.bounds != ANY else known, facts.traits | extra.traits
                    )
                self[tensor] = self._marked(tensor, facts)

    def __missing__(self, constant: Tensor) -> Facts:
        data, facts = constant.data, Facts()
        if data is not None and 0 < data.size <= _LARGEST_SCANNED and not np.isnan(data).any():
            known = Bounds.of(data)
            is_huge = constant.dtype == FLOAT and known.size > HALF_MAX
            is_mask = (
                constant in self.to_softmax and constant.dtype == FLOAT and known.size >= -MASKED
            )
            traits = (Trait.HUGE if is_huge else Trait.NONE) | (
                Trait.MASK if is_mask else Trait.NONE
            )
            facts = Facts(known, traits)
        self[constant] = facts = self._marked(constant, facts)
        return facts

    def _marked(self, tensor: Tensor, facts: Facts) -> Facts:
        traits = facts.traits
        if tensor.dtype == FLOAT and not _fits_exactly(facts.bounds):
            traits |= Trait.ROUNDED
        if tensor in self._added_to_scores and tensor.dtype.kind == "f" and tensor.data is None:
            traits |= Trait.MASK
        elif tensor not in self.to_softmax and not tensor.name:
            traits &= ~Trait.MASK
        return Facts(facts.bounds, traits)

    def _operands(self, node: Node) -> list[Bounds]:
        if node.op in kinds.CHANNEL_AXES:
            # Bounds through a wide layer are too loose to be worth reading its weights for.
            return [self[node.inputs[0]].bounds if is_narrow_layer(node) else ANY]
        is_table = node.op == "Gather" and node.inputs[0].data is not None
        if node.op in kinds.NORMS or (
            is_table
            and node.inputs[0].shape[-1] > 1 < len(node.inputs[0].shape)
            and node.output.dtype == FLOAT
        ):
            return [ANY]
        return [self[tensor].bounds for tensor in node.inputs]

    def is_signal(self, tensor: Tensor) -> bool:
        """Whether an example is a fair guide to its size."""
        return tensor.data is None and not self[tensor].has(Trait.COUNTED)

    def _inherited(self, node: Node) -> Trait:
        traits = Trait.NONE
        operands = kinds.data_operands(node)
        for tensor in operands:
            traits |= self[tensor].traits
        if not any(map(self.is_signal, operands)):
            return traits
        counts = [t for t in operands if self[t].has(Trait.COUNTED)]
        largest = max((self[tensor].bounds.size for tensor in counts), default=0)
        if largest > 1:
            traits |= Trait.POSITION
        only_divides = node.op == kinds.DIVIDE and self.is_signal(operands[0])
        if largest <= EXACT_INTEGERS or only_divides or self.must_fit_anyway(node):
            traits &= ~(Trait.COUNTED | Trait.TOTAL)
        return traits

    def must_fit_anyway(self, node: Node) -> bool:
        """Whether it only joins its operands to a signal, on their way into a layer."""
        joins = node.op in kinds.PICKS or node.op in (kinds.ADD, kinds.SUBTRACT)
        meets_signal = any(map(self.is_signal, kinds.data_operands(node)))
        return joins and meets_signal and node.output in self.before_layers

    def _traits(self, node: Node, result: Tensor, known: Bounds) -> Trait:
        first = node.inputs[0] if node.inputs else result
        if result.dtype == BOOL or (node.op in kinds.RANKINGS and result.dtype == INT):
            return Trait.COUNTED
        if node.op == "Gather" and first.data is not None:
            is_list = first.size == first.shape[node.params["axis"]]
            return (
                Trait.COUNTED if result.dtype == INT else Trait.POSITION if is_list else Trait.NONE
            )
        if node.op == OPAQUE and not node.params["pointwise"]:
            return Trait.NONE if result.dtype == FLOAT else Trait.COUNTED
        if node.op in kinds.LAYERS:
            return self._through_layer(node)
        if node.op not in kinds.ARITHMETIC and node.op != OPAQUE:
            return Trait.NONE
        traits = self._inherited(node)
        if node.op == kinds.MULTIPLY and self._spreads_an_input(node):
            traits |= Trait.POSITION
        if node.op in kinds.PERIODIC:
            traits &= ~Trait.POSITION
        if node.op in kinds.STEPS or result.dtype != FLOAT:
            traits &= ~Trait.ROUNDED
        if node.op not in kinds.MASK_CARRIERS or node.op in kinds.SWALLOW_MASKS:
            traits &= ~(Trait.HUGE | Trait.MASK)
        if result.dtype == FLOAT or known.size < 2**31:
            traits &= ~Trait.WIDE
        if node.op in ("ElementWiseLog", "ElementWiseExp"):
            traits &= ~Trait.SPECTRUM
        return traits

    def _spreads_an_input(self, node: Node) -> bool:
        """Each of an input's values meets a list of constants: a time, and its frequencies."""
        x, *others = node.inputs
        is_constant = all(other.data is not None for other in others)
        is_outer = multiplications(node) == node.output.size or node.op == kinds.MULTIPLY
        return is_constant and is_outer and x.size < node.output.size and self[x].has(Trait.GIVEN)

    def _through_layer(self, node: Node) -> Trait:
        traits = Trait.NONE
        for operand in (self[tensor] for tensor in node.inputs if tensor.data is None):
            if is_narrow_layer(node) and operand.has(Trait.POSITION | Trait.COUNTED):
                traits |= Trait.POSITION if operand.bounds.size > 1 else Trait.NONE
            weights = node.inputs[1].data
            if operand.has(Trait.SPECTRUM) and weights is not None and node.op not in kinds.NORMS:
                traits |= Trait.SPECTRUM if weights.min() >= 0 else Trait.NONE  # A filter bank.
        if node.op in kinds.CHANNEL_AXES and self._spreads_an_input(node):
            traits |= Trait.POSITION
        return traits
