"""Finds the nodes that fp16, or 32 bits, would get wrong on some input. Nothing is run."""

import functools
from collections.abc import Callable, Collection, Iterable, Iterator

from hexport.backend.analysis.values import EXACT_INTEGERS, Facts, Trait, Values, is_narrow_layer
from hexport.backend.ir import FLOAT, HALF_MAX, HALF_TINY, INT, Node, Tensor, ops

ACCUMULATES = "it keeps or reads a running total, which fp16 would round on every call"
WIDEST_ANGLE = 64

_COUNTS = Trait.COUNTED | Trait.POSITION
_LONGEST_RANKED = 1024
_QUIETEST_SAFE_BIN = 0.5
_USUAL_INTEGER = 2**20
"""An int64 of no known bound is taken to fit 32 bits, and as a factor to be no larger than this."""


class _Finder:
    def __init__(self, values: Values) -> None:
        self.values, self.graph = values, values.graph
        self.producers = self.graph.producers()
        self.read = {tensor for node in self.graph.nodes for tensor in node.inputs}
        self.guilty: dict[Node, str] = {}
        self._walked: set[tuple[Tensor, str]] = set()

    def blame(self, node: Node, reason: str, follows: Callable[[Tensor, Node], bool]) -> None:
        """The node, and those before it that it `follows` to, which would spoil its operands."""
        pending = [node]
        for each in pending:
            self.guilty.setdefault(each, reason)
            for tensor in each.inputs:
                source = self.producers.get(tensor)
                if source and source.origin and (tensor, reason) not in self._walked:
                    if follows(tensor, source):
                        self._walked.add((tensor, reason))
                        pending.append(source)

    def _is_inexact(self, traits: Trait, tensor: Tensor, source: Node) -> bool:
        facts = self.values[tensor]
        is_small = source.op.is_arithmetic or is_narrow_layer(source)
        return is_small and facts.has(traits) and tensor.dtype == FLOAT and not facts.is_exact

    def _is_plain_count(self, tensor: Tensor) -> bool:
        """Only cast and moved since it was exact, so that rounding has kept it in order."""
        source = self.producers.get(tensor)
        while source and source.op.views:
            source = self.producers.get(source.inputs[0])
        return not source or source.op is ops.Cast or source in self.guilty

    def _tolerates_any_size(self, node: Node, tensor: Tensor) -> bool:
        if (node.op.moves and not node.op.ranks) or node.op in (ops.Concat, ops.Cast):
            return not node.output.name
        others = [self.values[t].bounds.size for t in node.inputs if t is not tensor]
        compares = node.op.compares and max(others, default=0) < EXACT_INTEGERS
        saturates = node.op.saturates and self.values[node.output].bounds.size < HALF_MAX
        keeps_order = (compares or saturates) and self._is_plain_count(tensor)
        return keeps_order or self.values.must_fit_anyway(node)

    def _cancels(self, node: Node) -> bool:
        if not node.op.adds or any(map(self.values.is_signal, node.inputs)):
            return False
        a, b = (self.values[tensor].bounds for tensor in node.inputs)
        lowest, highest = (b.low, b.high) if node.op is ops.Add else (-b.high, -b.low)
        return max(min(a.high, -lowest), min(-a.low, highest)) > EXACT_INTEGERS / 2

    def _spoils(self, node: Node, tensor: Tensor, facts: Facts) -> str | None:
        """Why the node cannot read this count or position in fp16."""
        size = facts.bounds.size
        if node.op.periodic and size > WIDEST_ANGLE:
            return "its angle depends on a position or a time, and fp16 is too coarse for that"
        if facts.is_exact:
            return None
        if node.op.rounds or (node.op is ops.Opaque and node.params["pointwise"]):
            return "it needs its integers exact, and fp16 rounds them past 2048"
        if not facts.has(Trait.COUNTED) or node.op.is_layer or node.op is ops.Softmax:
            return None
        if size > EXACT_INTEGERS and not self._tolerates_any_size(node, tensor):
            if size > HALF_MAX:
                return "it comes from integers that nothing bounds, and fp16 ends at 65504"
            gives_integers = bool(node.output.name and facts.bounds.grain >= 1)
            if gives_integers or node.op.discontinuous or self._cancels(node):
                return "it needs its integers exact, and fp16 rounds them past 2048"
        return None

    def counts(self, node: Node) -> None:
        for tensor in node.data_operands:
            if tensor.dtype != FLOAT or tensor.is_constant:
                continue
            facts = self.values[tensor]
            if facts.has(_COUNTS) and not facts.has(Trait.HUGE | Trait.MASK):
                if reason := self._spoils(node, tensor, facts):
                    reason = ACCUMULATES if facts.has(Trait.TOTAL) else reason
                    magnifies = node.op.periodic or node.op.rounds or node.op is ops.Opaque
                    sources = _COUNTS | (Trait.GIVEN if magnifies else Trait.NONE)
                    self.blame(node, reason, functools.partial(self._is_inexact, sources))
                    if node.op is ops.Divide:  # The sum of a mean can be as large as its count.
                        self.blame(node, reason, lambda _, each: each.op.sums or each.op.views)

    def wide_integers(self, node: Node) -> None:
        operands = [*node.data_operands, node.output]
        if any(t.dtype != FLOAT and self.values[t].has(Trait.WIDE) for t in operands):
            reason = "its integers may need more than HTP's 32 bits, unless input_ranges says not"
            self.guilty.setdefault(node, reason)

    def close_ranks(self, node: Node) -> None:
        if not node.op.ranks or node.inputs[0].dtype != FLOAT:
            return
        facts = self.values[node.inputs[0]]
        is_long = node.inputs[0].shape[node.params.get("axis", -1)] > _LONGEST_RANKED
        is_rounded = facts.has(Trait.GIVEN) and not facts.is_exact
        if is_long and is_rounded and node.outputs[-1] in self.read:
            reason = "among this many inputs, the best often differ by less than fp16 can tell"
            self.blame(node, reason, lambda tensor, _: self.values[tensor].has(Trait.GIVEN))

    def huge_comparisons(self, node: Node) -> None:
        if not node.op.compares:
            return
        is_huge = _any_huge(self.values, (t for t in node.inputs if t.is_constant))
        if is_huge and self.values.to_softmax.isdisjoint(node.computed):
            reason = "it compares with a number past fp16's 65504"
            self.blame(node, reason, lambda tensor, _: self.values[tensor].has(Trait.GIVEN))

    def logarithms(self, node: Node) -> None:
        if node.op is not ops.Log:
            return
        facts = self.values[node.inputs[0]]
        if facts.has(Trait.SPECTRUM) and not self._floor(node.inputs[0]) >= _QUIETEST_SAFE_BIN:
            reason = "it leads to the logarithm of a spectrum, whose quiet bins fp16 would drown"
            self.blame(node, reason, lambda t, s: self.values[t].has(Trait.SPECTRUM | Trait.GIVEN))
        elif 0 < self._floor(node.inputs[0]) < HALF_TINY:
            source = self.producers[node.inputs[0]]
            reason = "the epsilon under this logarithm is too small for fp16"
            self.blame(node, reason, lambda _, each: each is source)

    def _floor(self, tensor: Tensor) -> float:
        """The constant that keeps it from zero, if what that is added to is never negative."""
        source = self.producers.get(tensor)
        if source is None or source.op not in (ops.Add, ops.Maximum, ops.ReluMinMax):
            return self.values[tensor].bounds.low
        constants = [self.values[t].bounds.low for t in source.inputs if t.is_constant]
        return max([source.params.get("min_value", 0), *constants])


def overflowing_products(values: Values, in_64_bits: Collection[str]) -> Iterator[Tensor]:
    """Of the nodes whose origins are `in_64_bits`, the products that may not fit in 32."""
    for node in values.graph.nodes:
        if node.op is ops.Multiply and node.output.dtype == INT and node.origin in in_64_bits:
            sizes = (values[tensor].bounds.size for tensor in node.inputs)
            a, b = (size if size < 2**31 else _USUAL_INTEGER for size in sizes)
            if a * b >= 2**31 and min(a, b) > 1:
                yield node.output


def of_program(values: Values) -> dict[str, str]:
    """By FX node, why it must run on the CPU."""
    finder = _Finder(values)
    for node in values.graph.nodes:
        if node.origin:
            finder.counts(node)
            finder.wide_integers(node)
            finder.close_ranks(node)
            finder.huge_comparisons(node)
            finder.logarithms(node)
    return {node.origin: reason for node, reason in finder.guilty.items()}


def escaping_constants(values: Values) -> dict[str, str]:
    """A constant may be cut down to fp16 only if something like a softmax swallows it."""
    finder, reason = _Finder(values), "a constant past fp16's 65504 would reach the result"
    for node in values.graph.nodes:
        swallows = (node.op.carries_mask or node.op.swallows_mask) and not node.output.name
        if not swallows and _any_huge(values, _operands_that_matter(node)):
            finder.blame(node, reason, lambda tensor, _: values[tensor].has(Trait.HUGE))
    return values.graph.blame(finder.guilty, reason)


def _operands_that_matter(node: Node) -> Iterable[Tensor]:
    return (t for t in node.inputs if not t.is_constant or node.op.elementwise)


def _any_huge(values: Values, tensors: Iterable[Tensor]) -> bool:
    return any(values[tensor].has(Trait.HUGE) for tensor in tensors)
