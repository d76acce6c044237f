"""Lays a sequence of tokens out as an image.

HTP works on blocks 8 rows high, so a tensor one row high wastes seven eighths of each. Operators
that treat every token alike do not care where the tokens are.
"""

import math
from typing import Any, NamedTuple

from hexport.backend.analysis import costs
from hexport.backend.frontend.value import Value
from hexport.backend.ir import Graph, Node, Shape, Tensor, ops
from hexport.backend.passes.engine import Choices, Match, Rewriter, rewrite, whole_pass

_BLOCK_HEIGHT, _BLOCK_WIDTH = costs.BLOCK_HEIGHT, 4
_SHORT_ROWS, _COST_OF_A_DOUBLING = 256, 0.03
_FEWEST_TOKENS, _LONG_ROW = 16, 2**18
_FEWEST_READERS, _LARGEST_SPREAD = 4, 2**18
_GO_WITH_A_LEADER = ops.Add, ops.Multiply, ops.Select, ops.Reshape


class Grid(NamedTuple):
    batch: int
    tokens: int
    height: int
    width: int


def _best_height(tokens: int, wanted_width: int) -> int:
    """The image of the fewest blocks, with a little more allowed for one near that width."""

    def cost(height: int) -> float:
        width = -(-tokens // height)
        doublings = abs(math.log2(width / wanted_width))
        return height * -(-width // _BLOCK_WIDTH) * (1 + _COST_OF_A_DOUBLING * doublings)

    return min(range(_BLOCK_HEIGHT, max(tokens // 8, _BLOCK_HEIGHT) + 1, _BLOCK_HEIGHT), key=cost)


def _by_token(node: Node) -> list[Tensor]:
    """The operands that have the result's tokens."""
    return node.inputs[:1] if node.op.by_token else node.inputs


def _along_last_axis(node: Node) -> bool:
    """Whether each token's result depends on that token alone."""
    last = len(node.output.shape) - 1
    if node.op in (ops.Softmax, ops.Concat):
        return bool(node.params["axis"] == last)
    if node.op in (ops.StridedSlice, ops.Reshape):
        kept = slice(-1) if node.op is ops.StridedSlice else slice(-1, None)
        return node.inputs[0].shape[kept] == node.output.shape[kept]
    if node.op is ops.MatMul:
        a, b = node.inputs
        same_rows = a.shape[:-1] == node.output.shape[:-1]
        return same_rows and not node.params["transpose_in0"] and math.prod(b.shape[1:-2]) == 1
    return node.op.elementwise or node.op.by_token


def as_convolution(g: Rewriter, node: Node, image: Tensor) -> Tensor:
    weight = g.value(node.inputs[1]).transpose().unsqueeze(0).unsqueeze(0).stored()
    params: dict[str, Any] = {"stride": [1, 1], "pad_amount": [[0, 0]] * 2, "dilation": [1, 1]}
    params |= {"group": 1, "encoding": node.output.encoding}
    return g.emit(ops.Conv2d, image, weight, node.inputs[2], **params)


def _is_short_8_bit(product: Node) -> bool:
    """Between such products, the compiler picks a far faster softmax for an image 4 rows high."""
    encoding = product.output.encoding
    is_short = max(product.inputs[1].shape[-2:]) <= _SHORT_ROWS
    return bool(encoding and encoding.bits == 8) and is_short


class Tiler:
    def __init__(self, graph: Graph, choices: Choices) -> None:
        self.g, self.height = Rewriter(graph, choices), choices.tile_height
        self.consumers = graph.consumers()
        softmaxes = (node for node in graph.nodes if node.op is ops.Softmax)
        self.longest_scores = max((node.output.shape[-1] for node in softmaxes), default=0)
        self.tiled: dict[Tensor, tuple[Grid, Tensor]] = {}
        """The results that were computed as images."""
        self.leaders: set[Node] = set()
        """The nodes that are worth starting an image for."""
        read: set[Tensor] = set()
        for node in reversed(graph.nodes):
            feeds_leader = node.output in read and node.op in _GO_WITH_A_LEADER
            if (node.op.by_token or feeds_leader) and _along_last_axis(node):
                self.leaders.add(node)
                read.update(
                    t for t in _by_token(node) if node.op.by_token or t.size == node.output.size
                )

    def wanted_width(self, tokens: int) -> int:
        """The compiler cuts an image by height. Scores over a long cache need small pieces."""
        return 8 if self.longest_scores >= 4 * tokens else 16

    def grid_for(self, node: Node) -> Grid | None:
        shape = node.output.shape
        rows = math.prod(shape[:-1])
        inherited = [self.tiled[t][0] for t in _by_token(node) if t in self.tiled]
        matrices = math.prod(node.inputs[1].shape[:-2]) if node.op is ops.MatMul else 1
        fitting = (g for g in inherited if g.batch * g.tokens == rows and matrices in (1, g.batch))
        if grid := next(fitting, None):
            if node.op is ops.StridedSlice and self._is_integer_multiplier(node.output):
                return None  # Dropping the padding once, before the heads part, costs less.
            if node.op not in (ops.FullyConnected, ops.MatMul):
                return grid
            batch = grid.batch
        elif node not in self.leaders or node.op is ops.Reshape or math.prod(shape[1:-2]) > 1:
            return None
        else:
            batch = shape[0] if matrices > 1 or (len(shape) > 2 and shape[-2] >= 64) else 1
        if (tokens := rows // batch) < _FEWEST_TOKENS:
            return None
        height = min(self.height or _best_height(tokens, self.wanted_width(tokens)), tokens)
        width = -(-tokens // height)
        if node.op is ops.MatMul and _is_short_8_bit(node) and height % 4 == 0:
            height, width = 4, width * height // 4
        return Grid(batch, tokens, height, width)

    def _is_integer_multiplier(self, tensor: Tensor) -> bool:
        return bool(tensor.encoding) and all(
            self._is_integer_multiplier(node.output)
            if node.op is ops.Reshape
            else node.op is ops.MatMul and node.inputs[0] is not tensor
            for node in self.consumers[tensor]
        )

    def plain(self, tensor: Tensor) -> Tensor:
        if tensor not in self.tiled:
            return tensor
        grid, image = self.tiled[tensor]
        rows = self.g.value(image).reshape(grid.batch, 1, -1, image.shape[-1]).stored()
        return self.g.value(rows).narrow(2, 0, grid.tokens).reshape(*tensor.shape).stored()

    def image(self, tensor: Tensor, grid: Grid, shape: Shape) -> Tensor:
        """The tensor on the grid. `shape` is that of the result, to which it broadcasts."""
        g = self.g
        if tensor in self.tiled:
            old, image = self.tiled[tensor]
            if old[:2] == grid[:2] and old.height * old.width == grid.height * grid.width:
                return g.value(image).reshape(grid.batch, grid.height, grid.width, -1).stored()
        rows = g.value(self.plain(tensor)).expand(*shape[:-1], tensor.shape[-1])
        rows = rows.reshape(grid.batch, 1, grid.tokens, -1).compact()
        if rows.shape[2] == 1:
            return rows.stored()
        if grid.height * grid.width > grid.tokens:
            return self._filled_out(rows.stored(), grid)
        return rows.reshape(rows.shape[0], grid.height, grid.width, -1).stored()

    def _filled_out(self, row: Tensor, grid: Grid) -> Tensor:
        """With copies of real tokens, since made-up ones might overflow."""
        g, spare = self.g, grid.height * grid.width - grid.tokens

        def as_image(x: Value) -> Value:
            return x.reshape(row.shape[0], -1, grid.width, row.shape[3])

        block = _BLOCK_HEIGHT * grid.width  # A long row is not copied whole to make it longer.
        whole = (grid.tokens - 1) // block * block if row.size >= _LONG_ROW else 0
        parts = g.value(row).narrow(2, whole, grid.tokens - whole), g.value(row).narrow(2, 0, spare)
        image = as_image(g.op(ops.Concat, *parts, axis=2, encoding=row.encoding))
        if whole:
            first = as_image(g.value(row).narrow(2, 0, whole))
            image = g.op(ops.Concat, first, image, axis=1, encoding=row.encoding)
        return image.stored()

    def add(self, node: Node) -> None:
        g = self.g
        g.origin, g.needs_float = node.origin, node.needs_float
        is_edge = bool(node.output.name or node.inputs[0].name)
        grid = self.grid_for(node) if _along_last_axis(node) and not is_edge else None
        if grid is None:
            node.inputs = [self.plain(tensor) for tensor in node.inputs]
            g.add(node)
            return
        if node.op is ops.Reshape:
            self.tiled[node.output] = self.tiled[node.inputs[0]]
            return
        operands = [self.image(tensor, grid, node.output.shape) for tensor in _by_token(node)]
        operands += [self.plain(tensor) for tensor in node.inputs[len(operands) :]]
        if node.op is ops.StridedSlice:
            start, _, step = node.params["ranges"][-1].tolist()
            result = g.slice(operands[0], 3, start, node.output.shape[-1], step)
            result.encoding = node.output.encoding
        elif node.op is ops.FullyConnected:
            result = as_convolution(g, node, operands[0])
        else:
            if node.op is ops.MatMul:
                operands[1] = g.value(operands[1]).reshape(-1, 1, *operands[1].shape[-2:]).stored()
            moved = {key: last for key, last in (("axis", 3), ("axes", [3])) if key in node.params}
            result = g.again(node, *operands, **moved)
        self.tiled[node.output] = grid, result

    def run(self, graph: Graph) -> None:
        for node in graph.nodes:
            self.add(node)
        graph.nodes = self.g.nodes
        graph.prune()


@whole_pass(optional=True)
def tile_tokens(graph: Graph, choices: Choices) -> None:
    """linear(x[tokens, depth])  =>  conv(x[height, width, depth]), and what follows it alike."""
    Tiler(graph, choices).run(graph)


def _in_blocks(layer: Node) -> bool:
    return costs.is_in_blocks(layer.inputs[1])


@rewrite(Match(ops.FullyConnected), when=lambda g, n: len(n.output.shape) != 2 or _in_blocks(n))
def linear_for_qnn(g: Rewriter, layer: Node) -> Value:
    """HTP's FullyConnected takes only a matrix. On an image, it is a 1x1 convolution."""
    x = g.value(layer.inputs[0])
    if _in_blocks(layer) or (x.rank == 4 and x.shape[1] > 1):
        return g.value(as_convolution(g, layer, x.reshape(*[1] * (4 - x.rank), *x.shape).stored()))
    return g.value(g.again(layer, x.reshape(-1, x.shape[-1]).stored(), *layer.inputs[1:]))


def _adds_a_shared_row(g: Rewriter, add: Node) -> bool:
    row, result = add.inputs[1], add.output
    is_row = row.size == row.shape[-1] == result.shape[-1]
    is_image = _FEWEST_TOKENS * row.size <= result.size <= _LARGEST_SPREAD
    is_shared = g.uses[row] >= _FEWEST_READERS and not row.is_constant
    return is_row and is_image and is_shared and costs.bits_of(add) == 16


@rewrite(Match(ops.Add), when=_adds_a_shared_row, optional=True)
def spread_mask(g: Rewriter, add: Node) -> Tensor:
    """Broadcasting is slow in 16 bits, so a row that every head adds is repeated once for all."""
    (x, row), shape = add.inputs, add.output.shape
    spread = g.memory.setdefault(row, {})
    if shape not in spread:
        spread[shape] = g.value(row).expand(*shape).stored()
    return g.again(add, x, spread[shape])
