"""Packs neighbouring columns of a thin image into its channels, which fills HTP's blocks.

Tensors that elementwise operators link are a region, and are packed alike. Convolutions and
reshapes lead from one region to another. The factors are those of the fewest modelled cycles.
"""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

from networkx.utils import UnionFind

from hexport.backend.analysis import costs
from hexport.backend.frontend.value import Value
from hexport.backend.ir import FLOAT, Graph, Node, Shape, Tensor, ops
from hexport.backend.passes.engine import Choices, Match, Rewriter, rewrite, whole_pass
from hexport.backend.passes.kernels import Packed, can_be_packed

_FACTORS = 1, 2, 4, 8, 16, 32
_FEWEST_PIXELS = 256
_DEEPEST = 256
_MARGIN = 0.85
"""The model is rough, so packing must promise to cost at most this share."""

Factors = dict[Tensor, int]
"""By the tensor that stands for a region."""


def _packed(shape: Shape, factor: int) -> Shape:
    return (*shape[:-2], shape[-2] // factor, shape[-1] * factor) if factor > 1 else shape


def _factors_for(tensor: Tensor) -> list[int]:
    *_, width, depth = tensor.shape
    return [n for n in _FACTORS if n == 1 or (width % n == 0 and n * depth <= _DEEPEST)]


def _is_image(tensor: Tensor) -> bool:
    is_large = tensor.size >= _FEWEST_PIXELS * tensor.shape[-1]
    return len(tensor.shape) == 4 and is_large and tensor.dtype == FLOAT and not tensor.name


def _by_column(node: Node) -> list[Tensor] | None:
    """If it treats each element alone, the operands that have the result's columns."""
    result = node.output
    is_pointwise = node.op.elementwise or node.op in (ops.Concat, ops.StridedSlice)
    if not is_pointwise or not _is_image(result) or any(t.name for t in node.inputs):
        return None
    wide = [t for t in node.inputs if t.shape[-2:] == result.shape[-2:]]
    is_spread = (
        node.op.elementwise and t.size == t.shape[-1] for t in node.inputs if t not in wide
    )
    computed = [tensor for tensor in wide if not tensor.is_constant]
    fits = computed and all(is_spread) and all(len(t.shape) == 4 for t in wide)
    return computed if fits and all(t.dtype == FLOAT for t in node.inputs) else None


class _Term(NamedTuple):
    tensors: list[Tensor]
    cycles: Callable[..., float]
    """Of the factors of those tensors."""


def _reshaping(tensor: Tensor, bits: int, before: int, after: int) -> float:
    return costs.reshaping(_packed(tensor.shape, before), _packed(tensor.shape, after), bits)


class _Layer:
    """A convolution, which may work in other factors than the regions on either side."""

    def __init__(self, node: Node) -> None:
        self.node, self.bits, (x, weight, _) = node, costs.bits_of(node), node.inputs
        is_dilated = node.params.get("dilation", [1, 1])[1] > 1
        self.ways = {
            (1, 1): costs.convolution(weight.shape, node.output.shape, self.bits, is_dilated)
        }
        for way in itertools.product(_factors_for(x), _factors_for(node.output)):
            packed, result = Packed(node, *way), _packed(node.output.shape, way[1])
            is_deep = packed.read * x.shape[-1] % costs.BLOCK_DEPTH == 0  # Else a stride is slow.
            if way != (1, 1) and packed.stride in ((1, 2) if is_deep else (1,)):
                cycles = costs.convolution(packed.kernel_shape, result, self.bits)
                self.ways[way] = cycles / _MARGIN

    def _cycles(self, before: int, after: int, way: tuple[int, int]) -> float:
        entry = _reshaping(self.node.inputs[0], self.bits, before, way[0])
        return entry + self.ways[way] + _reshaping(self.node.output, self.bits, way[1], after)

    def best_way(self, before: int, after: int) -> tuple[int, int]:
        return min(self.ways, key=functools.partial(self._cycles, before, after))

    def cycles(self, before: int, after: int) -> float:
        return self._cycles(before, after, self.best_way(before, after))


class _Plan:
    def __init__(self, graph: Graph) -> None:
        self.regions, self.pointwise, self.layers = UnionFind(), set[Node](), dict[Node, _Layer]()
        self.terms = [term for node in graph.nodes for term in self._terms(node)]
        self.terms_of = defaultdict[Tensor, list[_Term]](list)
        self.choices: dict[Tensor, list[int]] = {}
        for term, tensor in ((each, end) for each in self.terms for end in each.tensors):
            region = self.regions[tensor]
            self.terms_of[region].append(term)
            is_thin = _is_image(tensor) and tensor.shape[-1] < costs.BLOCK_DEPTH
            self.choices[region] = _factors_for(tensor) if is_thin else [1]
        self.factors = self._search()

    def _terms(self, node: Node) -> Iterator[_Term]:
        x, result, bits = node.inputs[0], node.output, costs.bits_of(node)
        if operands := _by_column(node):
            self.pointwise.add(node)
            self.regions.union(result, *operands)
            yield _Term([result], lambda n: costs.vector_work(_packed(result.shape, n), bits))
        elif node.op is ops.Conv2d and can_be_packed(node) and _is_image(x) and _is_image(result):
            self.layers[node] = _Layer(node)
            yield _Term([x, result], functools.cache(self.layers[node].cycles))
        elif node.op is ops.Reshape and not result.name:
            yield _Term(
                [x, result],
                lambda m, n: costs.reshaping(_packed(x.shape, m), _packed(result.shape, n), bits),
            )
        else:
            for tensor in filter(_is_image, [*node.computed, *node.outputs]):
                yield _Term([tensor], functools.partial(_reshaping, tensor, bits, 1))

    def _cycles(self, terms: list[_Term], factors: Factors) -> float:
        return sum(t.cycles(*(factors.get(self.regions[x], 1) for x in t.tensors)) for t in terms)

    def _descend(self, factors: Factors) -> Factors:
        """Change one region at a time, while that pays."""
        before = None
        while factors != before:
            before = dict(factors)
            for region in before:
                found = {}
                for factor in dict.fromkeys([before[region], *self.choices[region]]):
                    factors[region] = factor
                    found[factor] = self._cycles(self.terms_of[region], factors)
                factors[region] = min(found, key=found.__getitem__)
        return factors

    def _search(self) -> Factors:
        """A chain of thin layers pays only if all are packed, so one start has them so."""
        free = {region for region, factors in self.choices.items() if factors[1:]}
        chains, chosen = UnionFind(), Factors()
        for term in self.terms:
            chains.union(*free.intersection(self.regions[tensor] for tensor in term.tensors))
        for chain in chains.to_sets():
            regions = [region for region in self.choices if region in chain]
            terms = [*{id(t): t for region in regions for t in self.terms_of[region]}.values()]
            filled = {
                r: max(n for n in self.choices[r] if n * r.shape[-1] <= costs.BLOCK_DEPTH)
                for r in regions
            }
            found = map(self._descend, (dict.fromkeys(regions, 1), filled))
            best = min(found, key=functools.partial(self._cycles, terms))
            if self._cycles(terms, best) < _MARGIN * self._cycles(terms, {}):
                chosen |= best
        return chosen

    def factor(self, tensor: Tensor) -> int:
        return self.factors.get(self.regions[tensor], 1)


def _operand(g: Rewriter, tensor: Tensor, result: Tensor, factor: int) -> Tensor:
    if tensor.shape[-2:] == result.shape[-2:]:
        return g.view(tensor).reshape(*_packed(tensor.shape, factor)).stored()
    if tensor.size == 1:
        return tensor
    by_channel = g.value(tensor).reshape(1, 1, 1, -1)
    return by_channel.expand(1, 1, factor, tensor.size).reshape(1, 1, 1, -1).stored()


def _pointwise(g: Rewriter, node: Node, factor: int) -> Value:
    operands = [_operand(g, tensor, node.output, factor) for tensor in node.inputs]
    if node.op is not ops.StridedSlice:
        return g.value(g.again(node, *operands))
    ranges = node.params["ranges"].copy()
    ranges[2:, 1] = operands[0].shape[2:]
    return g.value(g.again(node, *operands, ranges=ranges))


@whole_pass(optional=True)
def pack_columns(graph: Graph, choices: Choices) -> None:
    """conv(x[height, width, 16])  =>  conv(x[height, width / 2, 32]), and all around it alike."""
    plan = _Plan(graph)
    factors = {node: plan.factor(node.output) for node in plan.pointwise}
    ways = {
        n: x.best_way(*map(plan.factor, (n.inputs[0], n.output))) for n, x in plan.layers.items()
    }

    def packed(g: Rewriter, node: Node) -> Value | None:
        if math.prod(ways.get(node, ())) > 1:
            return Packed(node, *ways[node]).emit(g)
        return _pointwise(g, node, factors[node]) if factors.get(node, 1) > 1 else None

    if plan.factors or any(way != (1, 1) for way in ways.values()):
        rewrite(Match(lambda op: True))(packed).run(graph, choices)
