"""What is known of each tensor's values. fp16 safety, masks and the ranges of outputs read it.

Bounds are proved, from types, constants, operators and what the user declares. A tensor without
them has only been seen, on the example or in calibration.
"""

import enum
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from hexport.backend.ir import ops
from hexport.backend.ir.bounds import ANY, FLAG, Bounds
from hexport.backend.ir.graph import BOOL, FLOAT, HALF_MAX, INT, Graph, Node, Tensor

EXACT_INTEGERS = 2048
"""fp16 holds every whole number up to this."""
MASKED = -9e3
"""A score at or below this is masked, where a softmax follows."""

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

    def where(self, holds: object) -> Trait:
        return self if holds else Trait.NONE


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


def result_bounds(node: Node, operands: list[Bounds]) -> list[Bounds]:
    if node.output.dtype == BOOL:
        return [FLAG] * len(node.outputs)
    first = node.op.bounds(node, *operands)
    if node.output.limits:
        first = first.within(*node.output.limits)
    if node.output.dtype.kind != "f":
        first = first._replace(grain=max(first.grain, 1))
    return [first, *(ops.positions(node) if node.op.ranks else ANY for _ in node.outputs[1:])]


def is_narrow_layer(node: Node) -> bool:
    """A layer of so few inputs that it is only arithmetic, such as positions times frequencies."""
    return 0 < node.multiplications <= _NARROWEST_LAYER * node.output.size


def before_layers(graph: Graph, later: Iterable[Tensor] = ()) -> set[Tensor]:
    """The tensors that a layer depends on. `later` are outputs that another graph's layer reads."""
    feeding = set(later)
    for node in reversed(graph.steps):
        if node.op.is_layer or not feeding.isdisjoint(node.outputs):
            feeding.update(node.inputs)
    return feeding


def _mask_builders(graph: Graph) -> tuple[set[Tensor], set[Tensor]]:
    """What leads to a softmax, and of that what is added to the scores of attention."""
    scores: set[Tensor] = set()
    for node in graph.nodes:
        carries = node.op.carries_mask or node.op in (ops.Tanh, ops.Divide)
        if node.op is ops.MatMul or (carries and not scores.isdisjoint(node.inputs)):
            scores.add(node.output)
    to_softmax, added = set[Tensor](), set[Tensor]()
    for node in reversed(graph.nodes):
        if node.op is ops.Softmax or (node.op.carries_mask and node.output in to_softmax):
            to_softmax.update(node.inputs)
            if node.output in added or (node.op is ops.Add and node.output in scores):
                added.update(set(node.inputs) - scores)
    return to_softmax, added


class Values(dict[Tensor, Facts]):
    """The facts of a graph's tensors, from those that are `given`."""

    def __init__(self, graph: Graph, given: Mapping[Tensor, Facts]) -> None:
        super().__init__()
        self.graph = graph = graph.spelled_out()
        self.to_softmax, self._added_to_scores = _mask_builders(graph)
        self.before_layers = before_layers(graph)
        for tensor in graph.inputs:
            self[tensor] = self._marked(tensor, given.get(tensor, Facts()))
        for node in graph.nodes:
            found = result_bounds(node, self._operands(node))
            for tensor, known in zip(node.outputs, found, strict=True):
                facts = Facts(known, self._traits(node, tensor, known))
                if extra := given.get(tensor):
                    known = known if extra.bounds == ANY else extra.bounds
                    facts = Facts(known, facts.traits | extra.traits)
                self[tensor] = self._marked(tensor, facts)

    def __missing__(self, constant: Tensor) -> Facts:
        facts, is_scanned = Facts(), constant.is_constant and 0 < constant.size <= _LARGEST_SCANNED
        if is_scanned and not np.isnan(data := constant.data).any():
            known = Bounds.of(data)
            is_huge = constant.dtype == FLOAT and known.size > HALF_MAX
            is_mask = constant in self.to_softmax and known.size >= -MASKED
            traits = Trait.HUGE.where(is_huge) | Trait.MASK.where(is_mask and data.dtype == FLOAT)
            facts = Facts(known, traits)
        self[constant] = facts = self._marked(constant, facts)
        return facts

    def _marked(self, tensor: Tensor, facts: Facts) -> Facts:
        traits = facts.traits
        if tensor.dtype == FLOAT and not _fits_exactly(facts.bounds):
            traits |= Trait.ROUNDED
        if tensor in self._added_to_scores and tensor.dtype.kind == "f" and not tensor.is_constant:
            traits |= Trait.MASK
        elif tensor not in self.to_softmax and not tensor.name:
            traits &= ~Trait.MASK
        return Facts(facts.bounds, traits)

    def _operands(self, node: Node) -> list[Bounds]:
        if node.op.weight_axes:
            # Bounds through a wide layer are too loose to be worth reading its weights for.
            return [self[node.inputs[0]].bounds if is_narrow_layer(node) else ANY]
        is_table = node.op is ops.Gather and node.inputs[0].is_constant
        has_rows = is_table and node.inputs[0].shape[-1] > 1 < len(node.inputs[0].shape)
        if node.op.normalizes or (has_rows and node.output.dtype == FLOAT):
            return [ANY]
        return [self[tensor].bounds for tensor in node.inputs]

    def is_signal(self, tensor: Tensor) -> bool:
        """Whether an example is a fair guide to its size."""
        return not tensor.is_constant and not self[tensor].has(Trait.COUNTED)

    def _inherited(self, node: Node) -> Trait:
        traits = Trait.NONE
        operands = node.data_operands
        for tensor in operands:
            traits |= self[tensor].traits
        if not any(map(self.is_signal, operands)):
            return traits
        counts = [t for t in operands if self[t].has(Trait.COUNTED)]
        largest = max((self[tensor].bounds.size for tensor in counts), default=0)
        if largest > 1:
            traits |= Trait.POSITION
        only_divides = node.op is ops.Divide and self.is_signal(operands[0])
        if largest <= EXACT_INTEGERS or only_divides or self.must_fit_anyway(node):
            traits &= ~(Trait.COUNTED | Trait.TOTAL)
        return traits

    def must_fit_anyway(self, node: Node) -> bool:
        """Whether it only joins its operands to a signal, on their way into a layer."""
        joins = node.op.picks or node.op.adds
        meets_signal = any(map(self.is_signal, node.data_operands))
        return joins and meets_signal and node.output in self.before_layers

    def _traits(self, node: Node, result: Tensor, known: Bounds) -> Trait:
        first = node.inputs[0] if node.inputs else result
        if result.dtype == BOOL or (node.op.ranks and result.dtype == INT):
            return Trait.COUNTED
        if node.op is ops.Gather and first.is_constant:
            is_list = first.size == first.shape[node.params["axis"]]
            return Trait.COUNTED if result.dtype == INT else Trait.POSITION.where(is_list)
        if node.op is ops.Opaque and not node.params["pointwise"]:
            return Trait.NONE if result.dtype == FLOAT else Trait.COUNTED
        if node.op.is_layer:
            return self._through_layer(node)
        if not node.op.is_arithmetic and node.op is not ops.Opaque:
            return Trait.NONE
        traits = self._inherited(node)
        if node.op is ops.Multiply and self._spreads_an_input(node):
            traits |= Trait.POSITION
        if node.op.periodic:
            traits &= ~Trait.POSITION
        if node.op.rounds or result.dtype != FLOAT:
            traits &= ~Trait.ROUNDED
        if not node.op.carries_mask or node.op.swallows_mask:
            traits &= ~(Trait.HUGE | Trait.MASK)
        if result.dtype == FLOAT or known.size < 2**31:
            traits &= ~Trait.WIDE
        if node.op in (ops.Log, ops.Exp):
            traits &= ~Trait.SPECTRUM
        return traits

    def _spreads_an_input(self, node: Node) -> bool:
        """Each of an input's values meets a list of constants: a time, and its frequencies."""
        x, *others = node.inputs
        is_constant = all(other.is_constant for other in others)
        is_outer = node.multiplications == node.output.size or node.op is ops.Multiply
        return is_constant and is_outer and x.size < node.output.size and self[x].has(Trait.GIVEN)

    def _through_layer(self, node: Node) -> Trait:
        traits = Trait.NONE
        for operand in map(self.__getitem__, node.computed):
            if is_narrow_layer(node) and operand.has(Trait.POSITION | Trait.COUNTED):
                traits |= Trait.POSITION.where(operand.bounds.size > 1)
            if operand.has(Trait.SPECTRUM) and node.op.weight_axes and node.inputs[1].is_constant:
                traits |= Trait.SPECTRUM.where(node.inputs[1].data.min() >= 0)  # A filter bank.
        if node.op.weight_axes and self._spreads_an_input(node):
            traits |= Trait.POSITION
        return traits
