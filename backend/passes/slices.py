"""Undoes joins that are only cut apart again, or transposed, as in the head of a detector."""

import itertools
from dataclasses import replace

from hexport.backend.analysis import costs
from hexport.backend.frontend.value import Value
from hexport.backend.ir import Node, Tensor, ops
from hexport.backend.passes.engine import Match, Rewriter, rewrite

_LARGE = 2**15


def _whole_parts(g: Rewriter, tensor: Tensor, start: int, stop: int) -> Value | None:
    """These channels, if they are those of whole parts that were joined."""
    view, depth = g.view(tensor), tensor.shape[-1]
    if (start, stop) == (0, depth):
        return g.value(tensor)
    join = g.producer(view.tensor, ops.Concat)
    if not join or not view.layout.is_dense or view.tensor.shape[-1] != depth:
        return None
    parts: list[Value | None]
    if join.params["axis"] < len(view.tensor.shape) - 1:
        parts = [_whole_parts(g, part, start, stop) for part in join.inputs]
    else:
        edges = [0, *itertools.accumulate(part.shape[-1] for part in join.inputs)]
        are_edges = start in edges and stop in edges
        kept = join.inputs[edges.index(start) : edges.index(stop)] if are_edges else []
        parts = list(map(g.value, kept))
    found = [part.stored() for part in parts if part]
    if not found or len(found) < len(parts):
        return None
    joined = g.again(join, *found) if found[1:] else found[0]
    return g.value(joined).reshape(*tensor.shape[:-1], -1)


def _cuts_only_channels(g: Rewriter, cut: Node) -> bool:
    return cut.output.shape[:-1] == cut.inputs[0].shape[:-1] and cut.params["ranges"][-1, 2] == 1


@rewrite(Match(ops.StridedSlice), when=_cuts_only_channels, optional=True)
def cancel_join(g: Rewriter, cut: Node) -> Value | None:
    """concat(a, b)[..., :depth of a]  =>  a, through reshapes and joins along other axes."""
    start = int(cut.params["ranges"][-1, 0])
    return _whole_parts(g, cut.inputs[0], start, start + cut.output.shape[-1])


def _joins_mid_block(g: Rewriter, transpose: Node, join: Node) -> bool:
    last = len(join.output.shape) - 1
    is_uneven = any(part.shape[-1] % costs.BLOCK_DEPTH for part in join.inputs[:-1])
    moves_it = join.params["axis"] == last != transpose.params["perm"][-1]
    return is_uneven and moves_it and join.output.size >= _LARGE


@rewrite(Match(ops.Transpose, Match(ops.Concat, sole=True)), when=_joins_mid_block, optional=True)
def join_after_transpose(g: Rewriter, transpose: Node, join: Node) -> Tensor:
    """Transpose(concat(a, b))  =>  concat(Transpose(a), Transpose(b)), if a ends within a block."""
    order = list(transpose.params["perm"])
    parts = (g.view(part).permute(*order).stored() for part in join.inputs)
    return g.again(join, *parts, axis=order.index(len(order) - 1))


def _joins_layers(g: Rewriter, curve: Node, join: Node) -> bool:
    sources = (g.sole_producer(g.view(part, sole=True).tensor) for part in join.inputs)
    is_plain = not g.view(curve.inputs[0]).layout.repeats and not join.output.encoding
    return is_plain and all(source and source.op.weight_axes for source in sources)


_JOINED = Match(ops.Concat, sole=True, past_views=True)


@rewrite(Match(lambda op: op.tabulated, _JOINED), when=_joins_layers, optional=True)
def activate_before_join(g: Rewriter, curve: Node, join: Node) -> Value:
    """sigmoid(concat(conv(a), conv(b)))  =>  concat(sigmoid(conv(a)), ...), where it is free."""
    views = (g.view(part, sole=True) for part in join.inputs)
    parts = (replace(view, tensor=g.again(curve, view.tensor)).stored() for view in views)
    joined = g.again(join, *parts, encoding=curve.output.encoding)
    return replace(g.view(curve.inputs[0], sole=True), tensor=joined)
