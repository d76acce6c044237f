"""Folds a long signal into rows. As one row, it would fill an eighth of each of HTP's blocks.

Before a convolution, each row is given the end of the row above and the start of the one below.
"""

import math

import numpy as np

from hexport.backend.analysis import costs
from hexport.backend.frontend.value import Value
from hexport.backend.ir import FLOAT, Graph, Node, Tensor, ops, weights
from hexport.backend.passes.engine import Choices, whole_pass
from hexport.backend.passes.tiling import Grid, Tiler

_ALIGNED = 8
"""Columns. Joining whole blocks moves nothing."""
_SHORTEST, _WIDEST_ROW = 128, 128
_ON_TOKENS = ops.MatMul, ops.FullyConnected


def _span(layer: Node) -> int:
    return ops.reach(layer.inputs[1].shape[:2], layer.params.get("dilation"))[1]


def _margins(layer: Node) -> tuple[int, int]:
    """The columns that a row needs of its neighbours, on the left and on the right."""
    step, before = layer.params["stride"][1], layer.params["pad_amount"][1][0]
    left = before if step > 1 else -(-before // _ALIGNED) * _ALIGNED
    return left, max(_span(layer) - step - before, 0)


def _is_along_a_signal(node: Node) -> bool:
    if node.op not in (ops.Conv2d, ops.DepthWiseConv2d) or any(node.params["pad_amount"][0]):
        return False
    x, weight, _ = node.inputs
    return x.shape[1] == weight.shape[0] == 1 and node.output.shape[2] >= _SHORTEST


def _fits(layer: Node, grid: Grid) -> bool:
    step = layer.params["stride"][1]
    has_room = grid.height * grid.width >= max(grid.tokens, layer.output.shape[2] * step)
    return has_room and grid.width % step == 0 and grid.width >= max(*_margins(layer), 8 * step)


def _best_grid(layer: Node) -> Grid | None:
    """Of the fewest blocks, with margins. Spare places cost a pass, and so does too long a row."""
    (batch, _, length, _), step = layer.inputs[0].shape, layer.params["stride"][1]
    needed = max(-(-length // step), layer.output.shape[2])

    def cost(grid: Grid) -> float:
        row = -(-grid.width // step // _ALIGNED) * _ALIGNED * step + 2 * _ALIGNED
        is_slower = grid.height * grid.width > length, grid.width > _WIDEST_ROW * step
        return row * -(-grid.height // costs.BLOCK_HEIGHT) * math.prod(1 + x / 4 for x in is_slower)

    heights = range(4, needed // _ALIGNED + 1)
    widths = {w for n in heights for w in (-(-needed // n), -(-needed // n // _ALIGNED) * _ALIGNED)}
    grids = (Grid(batch, length, -(-needed // width), width * step) for width in sorted(widths))
    return min((grid for grid in grids if _fits(layer, grid)), key=cost, default=None)


def _keeps_its_groups(norm: Node, grid: Grid) -> bool:
    is_by_channel = norm.params["group"] == norm.output.shape[-1] and len(norm.computed) == 1
    is_whole = grid.tokens == grid.height * grid.width
    return norm.output.shape[0] == grid.batch and (is_by_channel or is_whole)


class _Folder(Tiler):
    def __init__(self, graph: Graph, choices: Choices) -> None:
        super().__init__(graph, choices)
        self.wanted: dict[Tensor, Grid] = {}
        """The grids on which convolutions will read these, or what is made of them."""
        for node in reversed(graph.nodes):
            if _is_along_a_signal(node) and (grid := _best_grid(node)):
                self.wanted[node.inputs[0]] = grid
            elif node.op.elementwise and (grid := self.wanted.get(node.output)):
                alike = (t for t in node.computed if t.shape == node.output.shape)
                self.wanted |= dict.fromkeys(alike, grid)

    def grid_for(self, node: Node) -> Grid | None:
        rows = math.prod(node.output.shape[:-1])
        grids = (self.tiled[tensor][0] for tensor in node.inputs if tensor in self.tiled)
        inherited = next((grid for grid in grids if grid.batch * grid.tokens == rows), None)
        sources = (self.g.producer(self.g.view(tensor).tensor) for tensor in node.inputs)
        if any(each and each.op in _ON_TOKENS for each in (node, *sources)):
            return None  # From here on it is a sequence of tokens, which has other needs.
        return inherited or (self.wanted.get(node.output) if node.op.elementwise else None)

    def _with_spare(self, image: Tensor, grid: Grid, filler: Value | None = None) -> Value:
        """With zeros, or that, in the places past the signal's end. Other columns are not read."""
        g, x, places = self.g, self.g.value(image), np.arange(grid.height * grid.width)
        if grid.tokens == len(places):
            return x
        axis = 1 if grid.height > 2 * costs.BLOCK_HEIGHT else 2
        is_real = (places < grid.tokens).reshape(1, grid.height, grid.width, 1).astype(FLOAT)
        first = int((is_real == 0).nonzero()[axis].min()) // _ALIGNED * _ALIGNED
        end = x.narrow(axis, first, x.shape[axis] - first)
        is_real = is_real.take(range(first, x.shape[axis]), axis).repeat(image.shape[3], 3)
        kept = {"encoding": image.encoding}
        end = g.op(ops.Multiply, end, g.value(weights.constant(is_real)), **kept)
        if filler:
            spare = g.op(ops.Multiply, g.value(weights.constant(1 - is_real)), filler, **kept)
            end = g.op(ops.Add, end, spare, **kept)
        return g.joined([x.narrow(axis, 0, first), end] if first else [end], axis, image)

    def _with_margins(self, layer: Node, image: Tensor, grid: Grid) -> Tensor:
        g, (left, right) = self.g, _margins(layer)
        last_read = (layer.output.shape[2] - 1) * layer.params["stride"][1] + _span(layer)
        reads_spare = last_read - layer.params["pad_amount"][1][0] > grid.tokens
        x = self._with_spare(image, grid) if reads_spare else g.value(image)

        def margin(start: int, count: int, above: bool) -> Value:
            """Its zeros are computed: of constant ones, the compiler makes a far slower Pad."""
            columns, nothing = x.narrow(2, start, count), g.constant([[[[0.0]]]])
            zeros = g.op(ops.Multiply, columns.narrow(1, 0, 1), nothing, encoding=image.encoding)
            rows = columns.narrow(1, int(not above), grid.height - 1)
            return g.joined([zeros, rows] if above else [rows, zeros], 1, image)

        before = [margin(grid.width - left, left, True)] if left else []
        after = [margin(0, right, False)] if right else []
        return g.joined([*before, x, *after], 2, image).stored()

    def _convolve(self, layer: Node, grid: Grid) -> None:
        g, x, step = self.g, layer.inputs[0], layer.params["stride"][1]
        image = self._with_margins(layer, self.image(x, grid, x.shape), grid)
        window = {"stride": [1, step], "pad_amount": [[0, 0], [0, 0]]}
        result = g.value(g.again(layer, image, *map(self.plain, layer.inputs[1:]), **window))
        unwanted = _margins(layer)[0] - layer.params["pad_amount"][1][0]
        smaller = Grid(grid.batch, layer.output.shape[2], grid.height, grid.width // step)
        self.tiled[layer.output] = smaller, result.narrow(2, unwanted, smaller.width).stored()

    def _normalize(self, norm: Node, grid: Grid, image: Tensor) -> None:
        """Spare places hold the mean. They lessen the variance, which the gain makes up for."""
        g, (_, gain, bias) = self.g, norm.inputs
        share, kept = grid.tokens / (grid.height * grid.width), {"encoding": image.encoding}
        if share < 1:
            over = {"axes": [1, 2], "keep_dims": True}
            mean = g.op(ops.ReduceMean, self._with_spare(image, grid), **over, **kept)
            mean = g.op(ops.Multiply, mean, g.constant([[[[1 / share]]]]), **kept)
            image = self._with_spare(image, grid, mean).stored()
            gain = weights.scaled(gain, 0, np.array([math.sqrt(share)]))
        result = g.again(norm, image, gain, bias, epsilon=norm.params["epsilon"] * share)
        self.tiled[norm.output] = grid, result

    def add(self, node: Node) -> None:
        self.g.origin, self.g.needs_float = node.origin, node.needs_float
        x = node.inputs[0]
        known = self.tiled.get(x)
        if _is_along_a_signal(node) and known and _fits(node, known[0]):
            self._convolve(node, known[0])
        elif _is_along_a_signal(node) and (grid := _best_grid(node)):
            self._convolve(node, grid)
        elif node.op is ops.GroupNorm and known and _keeps_its_groups(node, known[0]):
            self._normalize(node, *known)
        else:
            super().add(node)


@whole_pass(optional=True)
def fold_signals(graph: Graph, choices: Choices) -> None:
    """conv(x[1, length, depth])  =>  conv(x[height, width, depth]), and what follows it alike."""
    if any(map(_is_along_a_signal, graph.nodes)):
        _Folder(graph, choices).run(graph)
